"""Estimate how much of a step tuning could save in each contest."""

import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from functools import lru_cache

import numpy as np

from glowplug.tuning.workbench import Measurement

# An unmeasured default. The fastest call seen need not be at the card's limit, so every call is
# taken to be able to lose this share of its time.
_LEAST_HEADROOM = 0.1


class Roofline:
    """The best rates that any call has reached so far. They stand for the card's limits.

    A `product` is any key for calls that the tensor cores run at one rate.
    """

    def __init__(self) -> None:
        self._bytes_per_us = 0.0
        self._flops_per_us: dict[Hashable, float] = defaultdict(float)

    def add(self, call: Measurement, product: Hashable) -> None:
        time_us = call.timing.time_us
        self._bytes_per_us = max(self._bytes_per_us, call.bytes / time_us)
        self._flops_per_us[product] = max(self._flops_per_us[product], call.flops / time_us)

    def headroom_us(self, call: Measurement, product: Hashable) -> float:
        """Return the time by which a call, which has been added, is above the roofline."""
        memory_us = call.bytes / self._bytes_per_us if call.bytes else 0.0
        compute_us = call.flops / self._flops_per_us[product] if call.flops else 0.0
        time_us = call.timing.time_us
        return max(time_us - max(memory_us, compute_us), _LEAST_HEADROOM * time_us)


class Gains:
    """Weighs a call's headroom against a whole step with as many tokens.

    So decode counts as much as prefill, although its calls are a thousand times shorter.

    Args:
        layers: For each entrant, its number of layers and the calls of it that were timed.
    """

    def __init__(
        self, roofline: Roofline, layers: Iterable[tuple[int, Sequence[Measurement]]]
    ) -> None:
        self._roofline = roofline
        self._curves = []
        for count, calls in layers:
            points = sorted((call.tokens, count * call.timing.time_us) for call in calls)
            self._curves.append(np.log(points).T)
        self._step_us = lru_cache(maxsize=None)(self._estimate_step_us)

    def _estimate_step_us(self, tokens: int) -> float:
        """Add up all layers. Between two timed sizes, a layer's time follows a power law."""
        logs = [np.interp(np.log(tokens), *curve) for curve in self._curves]
        return float(np.exp(logs).sum())

    def share_of_step(
        self, calls: Sequence[Measurement], product: Hashable, num_layers: int
    ) -> float:
        """Return the share of a step that these calls of so many layers may be able to save."""
        return num_layers * statistics.fmean(
            self._roofline.headroom_us(call, product) / self._step_us(call.tokens) for call in calls
        )
