"""Add the fused kernels to the warmup unit of a `Linear`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from glowplug.backends.units import LoadBinaries, WarmupUnit
from glowplug.errors import TrialError
from glowplug.fusion.kinds import KINDS
from glowplug.jit.runtime import Runtime
from glowplug.layers.base import Layer, LayerWarmupProvider
from glowplug.ops.limits import Limits
from glowplug.selection import select_on


@dataclass(frozen=True)
class FusedWarmupProvider(LayerWarmupProvider):
    """Warms a layer for all `kinds` of fusion, since only a traced graph shows which it gets."""

    kinds: tuple[str, ...]

    def get_unit_within(
        self, layer: Layer, limits: Limits, meta: Runtime | None = None
    ) -> WarmupUnit:
        unit = super().get_unit_within(layer, limits, meta)
        return self._with_fused_kernels(unit, layer, limits)

    def _with_fused_kernels(self, unit: WarmupUnit, layer: Layer, limits: Limits) -> WarmupUnit:
        load = unit.compile
        if not isinstance(load, LoadBinaries):
            return unit
        plan = select_on(layer.spec, load.runtime, layer.requested_backend).plan
        routes = [route for route in plan.routes if route.min_tokens <= limits.tokens]
        binaries = list(load.binaries)
        extra_bytes = 0
        for name, kind in KINDS.items():
            if name not in self.kinds or kind.why_not(layer.spec, plan) is not None:
                continue
            for route in routes:
                quantizer = kind.quantizer(plan, route.min_tokens)
                most_tokens = min(route.max_tokens or limits.tokens, limits.tokens)
                binaries.append(quantizer.binary)
                extra_bytes = max(extra_bytes, quantizer.extra_bytes(most_tokens))

        load = replace(
            load,
            binaries=tuple(dict.fromkeys(binaries)),
            scratch_bytes=load.scratch_bytes + extra_bytes,
        )
        if load.recover is not None:
            load = replace(load, recover=partial(self._recover, load.recover, layer, limits))
        return WarmupUnit(unit.name, (unit.key, self.kinds), load)

    def _recover(
        self,
        recover: Callable[[TrialError], WarmupUnit],
        layer: Layer,
        limits: Limits,
        error: TrialError,
    ) -> WarmupUnit:
        """The back end that takes over reads another layout, and so needs other fused kernels."""
        return self._with_fused_kernels(recover(error), layer, limits)
