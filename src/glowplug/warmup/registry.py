"""The set of units that one warmup runs."""

import os
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from itertools import chain
from typing import Any

import torch

from glowplug.backends.units import WarmupUnit
from glowplug.jit.runtime import Runtime
from glowplug.ops.limits import Limits
from glowplug.parallel.ranks import RankGroup
from glowplug.warmup.report import WarmupReport
from glowplug.warmup.run import Run
from glowplug.warmup.scheduler import run_units


class WarmupRegistry:
    """Warmup units in the order they came, one per key."""

    def __init__(self, units: Iterable[Any] = ()) -> None:
        self._units: dict[Hashable, WarmupUnit] = {}
        self._counts: Counter[Hashable] = Counter()
        for unit in units:
            self.add(unit)

    def add(self, unit: Any, count: int = 1) -> bool:
        """Add any object with `name`, `key` and `compile`. Return False if its key is known."""
        if missing := [field for field in ("name", "key", "compile") if not hasattr(unit, field)]:
            raise TypeError(
                f"a warmup unit needs `{missing[0]}`, which {type(unit).__name__} lacks"
            )
        if not callable(unit.compile):
            raise TypeError(f"`compile` of the warmup unit {unit.name} is not callable")
        try:
            is_new = unit.key not in self._units
        except TypeError as error:
            raise TypeError(f"the key of the warmup unit {unit.name} is not hashable") from error
        if is_new:
            self._units[unit.key] = WarmupUnit(str(unit.name), unit.key, unit.compile)
        self._counts[unit.key] += count
        return is_new

    def update(self, other: "WarmupRegistry") -> None:
        for unit in other:
            self.add(unit, other._counts[unit.key])

    def collect(self, model: torch.nn.Module, limits: Limits, meta: Runtime | None = None) -> None:
        """Add the unit of each submodule that has a `b12x_warmup_provider`.

        Layers on the meta device are warmed for the runtime `meta`. A provider that raises becomes
        a failing unit, so that it stops no other.
        """
        for name, module in model.named_modules():
            provider = getattr(module, "b12x_warmup_provider", None)
            if provider is None:
                continue
            try:
                if hasattr(provider, "get_unit_within"):
                    unit = provider.get_unit_within(module, limits, meta)
                else:
                    dtype = _output_dtype(module, model)
                    unit = provider.get_b12x_warmup_unit(module, limits.token_counts, dtype)
                if unit is not None:
                    self.add(unit)
            except Exception as error:
                self.add(_failing(name or type(module).__name__, error))

    def run(
        self,
        *,
        jobs: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        progress: bool | None = None,
    ) -> WarmupReport:
        """Run every unit. The options are those of `warm_up`."""
        return run_units(self.counted(), Run.of(jobs, cache_dir, progress, RankGroup(None)))

    def counted(self) -> list[tuple[WarmupUnit, int]]:
        """Return each unit with the number of layers that it stands for."""
        return [(unit, self._counts[unit.key]) for unit in self]

    def __iter__(self) -> Iterator[WarmupUnit]:
        return iter(list(self._units.values()))

    def __len__(self) -> int:
        return len(self._units)


def _output_dtype(*modules: torch.nn.Module) -> torch.dtype:
    """Return the first 16-bit dtype that the modules state or that a parameter has, else bf16."""
    stated = (getattr(m, name, None) for m in modules for name in ("params_dtype", "dtype"))
    held = (parameter.dtype for module in modules[::-1] for parameter in module.parameters())
    halves = (torch.bfloat16, torch.float16)
    return next(
        (half for dtype in chain(stated, held) for half in halves if dtype is half), halves[0]
    )


def _failing(name: str, error: Exception) -> WarmupUnit:
    def fail() -> None:
        raise error

    # Equal layers fail alike, and are reported once.
    return WarmupUnit(name, (_failing, repr(error)), fail)
