"""Add the fused kernels to the warmup unit of a `Linear`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from glowplug.backends.units import LoadBinaries, LoadBuckets, WarmupUnit
from glowplug.errors import TrialError
from glowplug.fusion.kinds import KINDS
from glowplug.jit.runtime import Runtime
from glowplug.layers.base import Layer, LayerWarmupProvider
from glowplug.ops.limits import Limits
from glowplug.selection import select_on


@dataclass(frozen=True)
class FusedWarmupProvider(LayerWarmupProvider):
    """Only a graph shows what feeds a layer, so each is warmed for all `kinds`."""

    kinds: tuple[str, ...]

    def get_unit_within(
        self, layer: Layer, limits: Limits, meta: Runtime | None = None
    ) -> WarmupUnit:
        return self._extend(super().get_unit_within(layer, limits, meta), layer, limits)

    def _extend(self, unit: WarmupUnit, layer: Layer, limits: Limits) -> WarmupUnit:
        load = unit.compile
        if not isinstance(load, LoadBinaries):
            return unit
        plan = select_on(layer.spec, load.runtime, layer._requested).plan
        quantizers = [
            (kind.quantizer(plan, route.min_tokens), route.max_tokens or limits.tokens)
            for name, kind in KINDS.items()
            if name in self.kinds and kind.why_not(layer.spec, plan) is None
            for route in plan.routes
            if route.min_tokens <= limits.tokens
        ]
        binaries = tuple(dict.fromkeys(quantizer.binary for quantizer, _ in quantizers))
        extra = max((q.extra_bytes(min(last, limits.tokens)) for q, last in quantizers), default=0)
        changes: dict[str, Any] = {
            "binaries": (*load.binaries, *binaries),
            "scratch_bytes": load.scratch_bytes + extra,
        }
        if isinstance(load, LoadBuckets) and load.recover is not None:
            changes["recover"] = partial(self._recover, load.recover, layer, limits)
        return WarmupUnit(unit.name, (unit.key, self.kinds), replace(load, **changes))

    def _recover(
        self, recover: Callable[[TrialError], WarmupUnit], layer: Layer, limits: Limits,
        error: TrialError,
    ) -> WarmupUnit:  # fmt: skip
        """The back end that takes over from b12x reads its operands in another layout."""
        return self._extend(recover(error), layer, limits)
