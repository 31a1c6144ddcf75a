"""Climb from a table's variants to faster neighbours, one list at a time."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from glowplug.backends import triton
from glowplug.backends.base import Refusal
from glowplug.backends.triton.base import TritonPlan
from glowplug.backends.triton.tables import Section, Table, Variant
from glowplug.bench.cases import Case
from glowplug.bench.results import reason
from glowplug.bench.timing import Budget
from glowplug.bench.tuning.choose import choose, crossover, variant_at
from glowplug.bench.tuning.space import Space, section_name
from glowplug.bench.tuning.trials import FitTrial, OutOfTime
from glowplug.jit.runtime import Runtime
from glowplug.ops import Spec
from glowplug.ops.spec import WeightedSpec


@dataclass
class Search:
    """The state of one list. `dropped` gives a reason for each variant that failed anywhere."""

    space: Space
    before: tuple[Variant, ...]
    chosen: tuple[Variant, ...]
    tried: set[tuple[Variant, int]] = field(default_factory=set)
    dropped: dict[Variant, str] = field(default_factory=dict)
    costs: dict[int, dict[Variant, float]] = field(default_factory=dict)

    def cost_by_size(self, variants: Sequence[Variant]) -> dict[int, float]:
        return {s: row.get(variant_at(variants, s), math.inf) for s, row in self.costs.items()}

    def to_dict(self) -> dict:
        old, new = (self.cost_by_size(v).values() for v in (self.before, self.chosen))
        gain = statistics.fmean(old) - statistics.fmean(new) if self.costs else math.inf
        return {
            "list": str(self.space),
            "candidates": len({variant for variant, _ in self.tried}),
            "dropped": [{"variant": str(v), "reason": why} for v, why in self.dropped.items()],
            "variants": [str(variant) for variant in self.chosen],
            "speedup": math.exp(gain) if math.isfinite(gain) else None,
        }


def spaces_of(name: str, specs: Sequence[Spec], table: Table, runtime: Runtime) -> list[Space]:
    """Return the lists of a section that Triton can run here for some of `specs`."""
    found = []
    for kind in table.sections[name].lists:
        usable = []
        for spec in (spec for spec in specs if section_name(spec) == name):
            if isinstance(spec, WeightedSpec):
                spec = replace(spec, activations=kind)
            try:
                route = triton.plan(spec, runtime, table).routes[0]
            except Refusal:
                continue
            # An emulated format runs on the 16-bit list.
            if kind != "quantized" or route.product != "bf16":
                usable.append(spec)
        found += [Space(name, kind, tuple(usable))] if usable else []
    return found


@dataclass
class Tuner:
    """Without `speed`, candidates are only compiled and checked for fit."""

    table: Table
    runtime: Runtime
    fit: FitTrial
    speed: Callable[[Case, TritonPlan], float] | None
    budget: Budget
    searches: dict[Space, Search] = field(default_factory=dict)

    def tune(self, spaces: Sequence[Space], measured_on: str) -> list[Search]:
        """Take one step on each list of a section. On any error, `table` is unchanged."""
        name = spaces[0].section
        section = self.table.sections[name]
        searches = {space.kind: self._step(space, section.lists[space.kind]) for space in spaces}
        if self.speed is not None:
            lists = {**section.lists, **{kind: s.chosen for kind, s in searches.items()}}
            limit = section.quantize_above
            if "quantized" in searches:
                a16, quantized = (searches[k].cost_by_size(lists[k]) for k in ("a16", "quantized"))
                limit = crossover(a16, quantized)
            self.table = self.table.with_section(name, Section(lists, limit, measured_on))
        return list(searches.values())

    def _step(self, space: Space, variants: tuple[Variant, ...]) -> Search:
        search = self.searches.setdefault(space, Search(space, variants, variants))
        trials = self._fitting(search, list(self._untried(search)))
        if self.speed is not None and trials:
            self._time(search, trials, self.speed)
            search.chosen = self._choose(search)
        return search

    def _untried(self, search: Search) -> Iterator[tuple[int, Case, Variant]]:
        space = search.space
        centres = [replace(variant, up_to=None) for variant in search.chosen]
        pool = dict.fromkeys([*centres, *(near for v in centres for near in space.neighbours(v))])
        for size, case in space.cases():
            centre = variant_at(search.chosen, size)
            close = {centre, *space.neighbours(centre)}
            for variant in pool:
                wanted = variant in close or space.suits(variant, size)
                if wanted and (variant, size) not in search.tried:
                    yield size, case, variant

    def _fitting(
        self, search: Search, trials: list[tuple[int, Case, Variant]]
    ) -> list[tuple[int, Case, Variant]]:
        search.tried |= {(variant, size) for size, _, variant in trials}
        faults = self.fit.faults(self._plan(search, case.spec, v) for _, case, v in trials)
        unfit = set()
        for (size, _, variant), fault in zip(trials, faults, strict=True):
            # What the table holds now is the yardstick, whatever its machine code looks like.
            if fault and variant != variant_at(search.before, size):
                search.dropped.setdefault(variant, fault)
                unfit.add((variant, size))
        return [(size, case, v) for size, case, v in trials if (v, size) not in unfit]

    def _time(
        self,
        search: Search,
        trials: list[tuple[int, Case, Variant]],
        speed: Callable[[Case, TritonPlan], float],
    ) -> None:
        logs: dict[tuple[int, Variant], list[float]] = defaultdict(list)
        wrong = set()
        for size, case, variant in trials:
            if self.budget.spent:
                raise OutOfTime
            search.costs.setdefault(size, {})
            try:
                time_us = speed(case, self._plan(search, case.spec, variant))
                logs[size, variant].append(math.log(time_us))
            except Exception as error:
                search.dropped[variant] = reason(error)
                wrong.add(variant)
        for (size, variant), values in logs.items():
            search.costs[size][variant] = statistics.fmean(values)
        # A variant that was wrong once is trusted nowhere.
        for row in search.costs.values():
            for variant in wrong:
                row.pop(variant, None)
        search.tried |= {(variant, size) for variant in wrong for size in search.costs}

    def _choose(self, search: Search) -> tuple[Variant, ...]:
        """Choose, and choose again while a winner does not fit in some other dtype or shape."""
        space = search.space
        while True:
            try:
                chosen = choose(search.costs, search.before)
            except RuntimeError as error:
                reasons = "; ".join(list(dict.fromkeys(search.dropped.values()))[-3:])
                raise RuntimeError(f"{space}: {error}: {reasons}") from error
            forms = dict.fromkeys(
                (size, variant_at(chosen, size), spec)
                for size, case in space.cases()
                if variant_at(chosen, size) != variant_at(search.before, size)
                for spec in space.other_forms(case)
            )
            faults = self.fit.faults(self._plan(search, spec, v) for _, v, spec in forms)
            for (size, variant, _), fault in zip(forms, faults, strict=True):
                if fault:
                    search.dropped[variant] = f"{fault} in another dtype or shape"
                    search.costs[size].pop(variant, None)
            if not any(faults):
                return chosen

    def _plan(self, search: Search, spec: Spec, variant: Variant) -> TritonPlan:
        return search.space.plan(spec, variant, self.table, self.runtime)
