"""Warmup providers: how a module offers its unit, to Glowplug's scheduler or to vLLM's.

Both look for the attribute `b12x_warmup_provider` on each module. vLLM is never imported here.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from glowplug.backends.units import AfterKernels, LoadBinaries, WarmupUnit, waits_for_layers
from glowplug.jit.runtime import Runtime
from glowplug.ops import Spec
from glowplug.ops.limits import Limits

PROVIDER_ATTRIBUTE = "b12x_warmup_provider"


def vllm_unit_class() -> Any:
    """Return vLLM's `B12xWarmupUnit` if its module is imported, and otherwise None."""
    return getattr(sys.modules.get("vllm.utils.b12x"), "B12xWarmupUnit", None)


def is_vllm_unit(unit: object) -> bool:
    unit_class = vllm_unit_class()
    return unit_class is not None and isinstance(unit, unit_class)


class WarmupProvider(ABC):
    """The base of Glowplug's own providers. A subclass defines `get_unit_within`."""

    @abstractmethod
    def get_unit_within(
        self, layer: Any, limits: Limits, meta: Runtime | None = None
    ) -> WarmupUnit | None:
        """Return the module's unit for `limits`, if it has one. Glowplug's scheduler asks here.

        `meta` is the runtime to warm for if the module is on the meta device.
        """

    def modules_used(self, layer: Any) -> Iterable[nn.Module]:
        """Return the modules whose kernels must be ready before a unit that depends on layers."""
        return layer.modules()

    def joined_specs(self, layer: Any, meta: Runtime | None = None) -> Iterable[Spec]:
        """Return the `joined_specs` of the module's fused block, for tuning, if it has one."""
        return ()

    def limits_for(self, token_counts: tuple[int, ...]) -> Limits:
        """vLLM names only token counts, so the limits on sequences keep their defaults."""
        return Limits(max_tokens=1, cudagraph_capture_sizes=token_counts)

    def get_b12x_warmup_unit(
        self, layer: Any, token_counts: Iterable[int], output_dtype: torch.dtype | None
    ) -> Any:
        """vLLM's entry point. `output_dtype` is not needed: a layer returns its own dtype.

        vLLM's collector takes nothing but its own class, not even None. So once vLLM is imported,
        the result is of that class, and does nothing where the module has no unit.
        """
        limits = self.limits_for(tuple(token_counts))
        unit = self.get_unit_within(layer, limits)
        if unit is not None and (waits_for_layers(unit) or isinstance(unit.compile, AfterKernels)):
            layers_first = LayersFirst(tuple(self.modules_used(layer)), limits, unit.compile)
            unit = WarmupUnit(unit.name, unit.key, layers_first)

        unit_class = vllm_unit_class()
        if unit_class is None:
            return unit
        if unit is None:
            unit = WarmupUnit("empty", (WarmupProvider, None), LoadBinaries(runtime=None))
        return unit_class(name=unit.name, key=unit.key, compile=unit.compile)


@dataclass(frozen=True)
class LayersFirst:
    """A unit's `compile` that warms the layers which it depends on, and then does its own work.

    vLLM runs units in the order of `model.modules()`, so it reaches a block before its layers. A
    layer that fails its trial moves to another back end, and then needs other fused kernels and
    other CUDA graphs.
    """

    modules: tuple[nn.Module, ...]
    limits: Limits
    compile: Callable[[], object]

    def earlier_units(self) -> list[WarmupUnit]:
        """Return the distinct units of the modules' kernels, in the order to run them."""
        distinct = {unit.key: unit for unit in self._kernel_units()}
        return sorted(distinct.values(), key=waits_for_layers)

    def _kernel_units(self) -> Iterator[WarmupUnit]:
        for module in self.modules:
            provider = getattr(module, PROVIDER_ATTRIBUTE, None)
            if not isinstance(provider, WarmupProvider):
                continue
            unit = provider.get_unit_within(module, self.limits)
            if unit is not None and not isinstance(unit.compile, AfterKernels):
                yield unit

    def __call__(self) -> None:
        for unit in self.earlier_units():
            unit.compile()
        self.compile()
