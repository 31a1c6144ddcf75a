"""Speed targets that a suite sets for a card, and whether a run met them."""

import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from glowplug._util.checks import check_flag, check_positive
from glowplug._util.files import check_table
from glowplug.bench.cases import Case, Generation
from glowplug.bench.results import Result


@dataclass(frozen=True)
class Goal:
    """On a card whose name holds `on`, cases that match `where` reach `at_least` of `against`.

    `against` is a peer's name or "bandwidth". With `mean`, the geometric mean counts, and
    otherwise the worst case. A value in `where` is exact, or a list of the least and the most.
    """

    name: str
    against: str
    at_least: float
    on: str = ""
    where: Mapping[str, Any] = field(default_factory=dict)
    mean: bool = False

    def __post_init__(self) -> None:
        if not all(isinstance(text, str) for text in (self.name, self.against, self.on)):
            raise TypeError("a goal's name, against and on must be text")
        check_positive("at_least", self.at_least)
        check_flag("mean", self.mean)
        for key, wanted in check_table("where", self.where).items():
            if isinstance(wanted, list) and [type(end) for end in wanted] != [int, int]:
                raise ValueError(f"where.{key} must be one value, or [least, most]")

    def applies_to(self, card: str) -> bool:
        return self.on.lower() in card.lower()

    def covers(self, case: Case | Generation) -> bool:
        facts = case.facts
        return all(_matches(facts.get(key), wanted) for key, wanted in self.where.items())

    def judge(self, results: Iterable[Result | None]) -> dict[str, Any]:
        """`results` has an entry for each case that the goal covers: None if it was not run."""
        figures = [result and result.figure(self.against) for result in results]
        known = [figure for figure in figures if figure]
        measured = (statistics.geometric_mean if self.mean else min)(known) if known else None
        # Missing cases leave a goal open, unless one that was measured already breaks it.
        met = None if measured is None else measured >= self.at_least
        if len(known) < len(figures) and (met or self.mean):
            met = None
        goal = {"name": self.name, "against": self.against, "at_least": self.at_least}
        return goal | {"measured": measured, "cases": [len(known), len(figures)], "met": met}


def _matches(found: Any, wanted: Any) -> bool:
    if isinstance(wanted, list):
        return isinstance(found, int) and wanted[0] <= found <= wanted[1]
    return found == wanted
