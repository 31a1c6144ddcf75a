"""Speed targets that a suite sets for a GPU, and whether a run met them."""

import statistics
from collections.abc import Iterable
from typing import Any

import msgspec

from glowplug._util.checks import check_positive
from glowplug.bench.cases import Case, Generation
from glowplug.bench.results import Result


class Goal(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One `[[goals]]` table of a suite.

    Attributes:
        name: What the report calls the goal.
        against: A peer's name, or "bandwidth".
        at_least: The speedup over that peer, or the share of the bandwidth, that meets the goal.
        on: The goal applies to a GPU whose name contains this.
        where: Chooses the cases. Each value is exact, or a list of the least and the most.
        mean: The geometric mean of the cases counts, and not the worst case.
    """

    name: str
    against: str
    at_least: int | float
    on: str = ""
    where: dict[str, Any] = msgspec.field(default_factory=dict)
    mean: bool = False

    def __post_init__(self) -> None:
        check_positive("at_least", self.at_least)
        for key, wanted in self.where.items():
            if isinstance(wanted, list) and [type(end) for end in wanted] != [int, int]:
                raise ValueError(f"where.{key} must be one value, or [least, most]")

    def applies_to(self, card: str) -> bool:
        """Whether the goal is set for the GPU of this name."""
        return self.on.lower() in card.lower()

    def covers(self, case: Case | Generation) -> bool:
        facts = case.facts
        return all(_matches(facts.get(key), wanted) for key, wanted in self.where.items())

    def judge(self, results: Iterable[Result | None]) -> dict[str, Any]:
        """Return the goal's entry in a report. Its "met" is None while the goal is undecided.

        `results` has an entry for each case that the goal covers: None if it was not run.
        """
        figures = [None if each is None else each.own_figure(self.against) for each in results]
        known = [figure for figure in figures if figure]
        measured = self._summarize(known)
        return {
            "name": self.name,
            "against": self.against,
            "at_least": self.at_least,
            "measured": measured,
            "cases": [len(known), len(figures)],
            "met": self._is_met(measured, all_cases_known=len(known) == len(figures)),
        }

    def _summarize(self, figures: list[float]) -> float | None:
        if not figures:
            return None
        return statistics.geometric_mean(figures) if self.mean else min(figures)

    def _is_met(self, measured: float | None, all_cases_known: bool) -> bool | None:
        if measured is None:
            return None
        if all_cases_known:
            return measured >= self.at_least
        # The missing cases could raise a mean, but not the worst case.
        if not self.mean and measured < self.at_least:
            return False
        return None


def _matches(found: Any, wanted: Any) -> bool:
    if isinstance(wanted, list):
        least, most = wanted
        return isinstance(found, int) and least <= found <= most
    return found == wanted
