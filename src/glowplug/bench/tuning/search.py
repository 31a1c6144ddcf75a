"""Hill climbing from a table's variants to faster neighbours, one list at a time."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from glowplug.backends import triton
from glowplug.backends.base import Refusal
from glowplug.backends.triton.base import TritonPlan
from glowplug.backends.triton.tables import Section, Table, Variant, variant_at
from glowplug.bench.cases import Case
from glowplug.bench.results import reason
from glowplug.bench.tuning.choose import choose, crossover
from glowplug.bench.tuning.space import SPACES, Space, section_name
from glowplug.jit.runtime import Runtime
from glowplug.ops import Spec
from glowplug.ops.spec import WeightedSpec
from glowplug.tuning.fit import FitTrial, OutOfTime
from glowplug.tuning.timing import Budget

# How many reasons for dropping variants an error quotes.
_QUOTED_REASONS = 3


class _Trial(NamedTuple):
    """A variant to try on a case. `size` is the case's, in the table's units."""

    size: int
    case: Case
    variant: Variant


@dataclass
class Search:
    """The state of the search for one list of variants.

    before: the list in the table when the search began.
    chosen: the best list so far.
    tried: the pairs of a variant and a size that need no more trials.
    dropped: a reason for each variant that failed at any size.
    costs: by size, the cost of each variant that works there. `choose.py` defines a cost.
    """

    space: Space
    before: tuple[Variant, ...]
    chosen: tuple[Variant, ...]
    tried: set[tuple[Variant, int]] = field(default_factory=set)
    dropped: dict[Variant, str] = field(default_factory=dict)
    costs: dict[int, dict[Variant, float]] = field(default_factory=dict)

    def cost_by_size(self, variants: Sequence[Variant]) -> dict[int, float]:
        """Return the costs of a list. One is infinite where the list's variant failed."""
        return {
            size: cost_by_variant.get(variant_at(variants, size), math.inf)
            for size, cost_by_variant in self.costs.items()
        }

    def is_original(self, variant: Variant, size: int) -> bool:
        """Whether the table already had `variant` at `size`."""
        return variant == variant_at(self.before, size)

    def speedup(self) -> float | None:
        """Return the geometric mean of the gain over all sizes, if both lists have been timed."""
        if not self.costs:
            return None
        cost_before = statistics.fmean(self.cost_by_size(self.before).values())
        cost_now = statistics.fmean(self.cost_by_size(self.chosen).values())
        gain = cost_before - cost_now
        return math.exp(gain) if math.isfinite(gain) else None

    def to_dict(self) -> dict[str, Any]:
        dropped = [{"variant": str(each), "reason": why} for each, why in self.dropped.items()]
        return {
            "list": str(self.space),
            "candidates": len({variant for variant, _ in self.tried}),
            "dropped": dropped,
            "variants": [str(variant) for variant in self.chosen],
            "speedup": self.speedup(),
        }


def spaces_of(section: str, specs: Sequence[Spec], table: Table, runtime: Runtime) -> list[Space]:
    """Return a space for each list of a section that some of `specs` would run on."""
    specs = [spec for spec in specs if spec.op in SPACES and section_name(spec) == section]
    spaces = []
    for kind in table.sections[section].lists:
        usable = tuple(_specs_that_run_on(kind, specs, table, runtime))
        if usable:
            space_type = SPACES[usable[0].op]
            spaces.append(space_type(section, kind, usable))
    return spaces


def _specs_that_run_on(
    kind: str, specs: Sequence[Spec], table: Table, runtime: Runtime
) -> Iterator[Spec]:
    """Yield each spec, set up to run on the list named `kind`, if Triton can do that here."""
    for spec in specs:
        if isinstance(spec, WeightedSpec):
            spec = replace(spec, activations=kind)
        try:
            route = triton.plan(spec, runtime, table).routes[0]
        except Refusal:
            continue
        # A card without a product in the format emulates one, with the variants of `a16`.
        is_emulated = kind == "quantized" and route.product == "bf16"
        if not is_emulated:
            yield spec


@dataclass(kw_only=True)
class Tuner:
    """Improves `table`, a section at a time. Without `speed`, it only checks what would fit."""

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
        search_by_kind = {}
        for space in spaces:
            variants = section.lists[space.kind]
            search = self.searches.setdefault(space, Search(space, variants, chosen=variants))
            self._step(search)
            search_by_kind[space.kind] = search
        if self.speed is not None:
            tuned = _tuned_section(section, search_by_kind, measured_on)
            self.table = self.table.with_section(name, tuned)
        return list(search_by_kind.values())

    def _step(self, search: Search) -> None:
        trials = list(_next_trials(search))
        search.tried.update((trial.variant, trial.size) for trial in trials)
        trials = self._keep_those_that_fit(search, trials)
        if self.speed is not None and trials:
            self._time(search, trials)
            search.chosen = self._choose(search)

    def _keep_those_that_fit(self, search: Search, trials: list[_Trial]) -> list[_Trial]:
        plans = [self._plan(search, trial.case.spec, trial.variant) for trial in trials]
        unfit = set()
        for trial, why_unfit in zip(trials, self.fit.why_unfit(plans), strict=True):
            # The table's own variant is the yardstick, whatever its machine code looks like.
            if why_unfit is not None and not search.is_original(trial.variant, trial.size):
                search.dropped.setdefault(trial.variant, why_unfit)
                unfit.add((trial.variant, trial.size))
        return [trial for trial in trials if (trial.variant, trial.size) not in unfit]

    def _time(self, search: Search, trials: list[_Trial]) -> None:
        """Add the trials' costs to the search."""
        assert self.speed is not None
        log_times: dict[tuple[int, Variant], list[float]] = defaultdict(list)
        failed = set()
        for size, case, variant in trials:
            if self.budget.spent:
                raise OutOfTime
            search.costs.setdefault(size, {})
            try:
                time_us = self.speed(case, self._plan(search, case.spec, variant))
                log_times[size, variant].append(math.log(time_us))
            except Exception as error:
                search.dropped[variant] = reason(error)
                failed.add(variant)
        for (size, variant), values in log_times.items():
            search.costs[size][variant] = statistics.fmean(values)
        # A variant that failed once, perhaps with a wrong answer, is trusted at no size.
        for variant in failed:
            for size, cost_by_variant in search.costs.items():
                cost_by_variant.pop(variant, None)
                search.tried.add((variant, size))

    def _choose(self, search: Search) -> tuple[Variant, ...]:
        """Choose, and choose again while a winner does not fit in some other dtype or shape."""
        while True:
            try:
                chosen = choose(search.costs, search.before)
            except RuntimeError as error:
                reasons = list(dict.fromkeys(search.dropped.values()))[-_QUOTED_REASONS:]
                raise RuntimeError(f"{search.space}: {error}: {'; '.join(reasons)}") from error
            if not self._drop_winners_unfit_elsewhere(search, chosen):
                return chosen

    def _drop_winners_unfit_elsewhere(self, search: Search, chosen: Sequence[Variant]) -> bool:
        """Check each new winner on the layers that were not timed. Return whether any failed."""
        checks = []
        for size, case in search.space.cases():
            winner = variant_at(chosen, size)
            if not search.is_original(winner, size):
                checks += [(size, winner, spec) for spec in search.space.related_specs(case.spec)]
        checks = list(dict.fromkeys(checks))

        plans = [self._plan(search, spec, winner) for _, winner, spec in checks]
        any_dropped = False
        for (size, winner, _), why_unfit in zip(checks, self.fit.why_unfit(plans), strict=True):
            if why_unfit is not None:
                search.dropped[winner] = f"{why_unfit} in another dtype or shape"
                search.costs[size].pop(winner, None)
                any_dropped = True
        return any_dropped

    def _plan(self, search: Search, spec: Spec, variant: Variant) -> TritonPlan:
        return search.space.plan(spec, variant, self.table, self.runtime)


def _next_trials(search: Search) -> Iterator[_Trial]:
    """Yield what has not been tried of the chosen variants and their neighbours.

    Each case gets its own variant and that one's neighbours, and of the others those that suit it.
    """
    space = search.space
    chosen = [replace(variant, up_to=None) for variant in search.chosen]
    candidates = list(chosen)
    for variant in chosen:
        candidates += space.neighbours(variant)

    for size, case in space.cases():
        current = variant_at(search.chosen, size)
        nearby = {current, *space.neighbours(current)}
        for variant in dict.fromkeys(candidates):
            is_wanted = variant in nearby or space.suits(variant, size)
            if is_wanted and (variant, size) not in search.tried:
                yield _Trial(size, case, variant)


def _tuned_section(old: Section, search_by_kind: dict[str, Search], measured_on: str) -> Section:
    lists = dict(old.lists)
    for kind, search in search_by_kind.items():
        lists[kind] = search.chosen
    quantize_above = old.quantize_above
    if "quantized" in search_by_kind:
        quantize_above = crossover(
            a16=search_by_kind["a16"].cost_by_size(lists["a16"]),
            quantized=search_by_kind["quantized"].cost_by_size(lists["quantized"]),
        )
    return Section(lists, quantize_above=quantize_above, measured_on=measured_on)
