"""The set of units that one warmup runs."""

import os
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch

from glowplug.backends.providers import PROVIDER_ATTRIBUTE, LayersFirst
from glowplug.backends.units import WarmupUnit
from glowplug.jit.runtime import Runtime, runtime_for
from glowplug.ops.limits import Limits
from glowplug.warmup.foreign import foreign_unit, without_gradients
from glowplug.warmup.kernels import device_of, kernel_unit, kernels_of
from glowplug.warmup.report import WarmupReport
from glowplug.warmup.run import Run
from glowplug.warmup.scheduler import run_units


class WarmupRegistry:
    """Warmup units in the order that they were added, one for each key.

    Args:
        units: the first units; see `add`.
    """

    def __init__(self, units: Iterable[Any] = ()) -> None:
        self._units: dict[Hashable, WarmupUnit] = {}
        self._counts: Counter[Hashable] = Counter()
        for unit in units:
            self.add(unit)

    def add(self, unit: Any, count: int = 1) -> bool:
        """Add a unit, and return False if one with its key was already there.

        Args:
            unit: a `WarmupUnit`, or any object with a `name`, a `key` and a `compile`. Such an
                object, like the unit of vLLM's layers, runs with gradients off.
            count: the number of layers that it stands for, which the report shows.
        """
        for attribute in "name", "key", "compile":
            if not hasattr(unit, attribute):
                kind = type(unit).__name__
                raise TypeError(f"a warmup unit needs `{attribute}`, which {kind} lacks")
        if not callable(unit.compile):
            raise TypeError(f"`compile` of the warmup unit {unit.name} is not callable")
        try:
            is_new = unit.key not in self._units
        except TypeError as error:
            raise TypeError(f"the key of the warmup unit {unit.name} is not hashable") from error
        if is_new:
            self._insert(unit)
        self._counts[unit.key] += count
        return is_new

    def _insert(self, unit: Any) -> None:
        work = unit.compile
        if isinstance(work, LayersFirst):
            # This scheduler orders units by itself, and builds for all of them in parallel.
            for earlier in work.earlier_units():
                self._units.setdefault(earlier.key, earlier)
            work = work.compile
        elif not isinstance(unit, WarmupUnit):
            work = without_gradients(unit)
        self._units[unit.key] = WarmupUnit(str(unit.name), unit.key, work)

    def update(self, other: "WarmupRegistry") -> None:
        """Add all units of another registry."""
        for unit, count in other.counted():
            self.add(unit, count)

    def collect(self, model: torch.nn.Module, limits: Limits, meta: Runtime | None = None) -> None:
        """Add the units of each submodule with a `b12x_warmup_provider` or `glowplug_kernels`.

        A module whose provider raises gets a unit that fails, so that it stops no other.

        Args:
            model: the module to search.
            limits: the largest calls to prepare for.
            meta: what modules on the meta device are warmed for.
        """
        for name, module in model.named_modules():
            try:
                for unit in _units_of(module, model, limits, meta):
                    self.add(unit)
            except Exception as error:
                self.add(_failing_unit(name or type(module).__name__, error))

    def run(
        self,
        *,
        jobs: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        progress: bool | None = None,
    ) -> WarmupReport:
        """Run every unit. The arguments, the result and the errors are those of `warm_up`."""
        return run_units(self.counted(), Run(jobs=jobs, cache_dir=cache_dir, progress=progress))

    def counted(self) -> list[tuple[WarmupUnit, int]]:
        """Return each unit with the number of layers that it stands for."""
        return [(unit, self._counts.get(unit.key, 1)) for unit in self]

    def __iter__(self) -> Iterator[WarmupUnit]:
        return iter(list(self._units.values()))

    def __len__(self) -> int:
        return len(self._units)


def _units_of(
    module: torch.nn.Module, model: torch.nn.Module, limits: Limits, meta: Runtime | None
) -> Iterator[WarmupUnit]:
    # The attribute's name and its `get_b12x_warmup_unit` are vLLM's convention. Our own providers
    # also have `get_unit_within`, which takes all of the limits.
    provider = getattr(module, PROVIDER_ATTRIBUTE, None)
    if provider is None:
        unit = None
    elif hasattr(provider, "get_unit_within"):
        unit = provider.get_unit_within(module, limits, meta)
    else:
        unit = foreign_unit(provider, module, model, limits)
        if isinstance(unit, WarmupUnit) and callable(unit.compile):
            unit = replace(unit, compile=without_gradients(unit))
    if unit is not None:
        yield unit

    for kernel in kernels_of(module):
        device = device_of(module, model)
        runtime = meta if device.type == "meta" and meta is not None else runtime_for(device)
        # On a CPU there is nothing to build.
        if runtime is not None:
            yield kernel_unit(kernel, runtime)


def _failing_unit(name: str, error: Exception) -> WarmupUnit:
    def fail() -> None:
        raise error

    # Equal layers fail alike, and are reported once.
    return WarmupUnit(name, (_failing_unit, repr(error)), fail)
