"""Who takes part in tuning: groups of equal layers, and the plans that compete to run them."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from glowplug.backends.base import Plan
from glowplug.backends.choices import Choice, Contest
from glowplug.backends.registry import AUTO
from glowplug.backends.units import LoadBinaries, WarmupUnit
from glowplug.jit.runtime import Runtime
from glowplug.ops.limits import Limits
from glowplug.selection import Selection, select_on


class Entrant(NamedTuple):
    """The layers that have one `selection.subject` on one kind of GPU."""

    selection: Selection
    runtime: Runtime
    num_layers: int

    @property
    def name(self) -> str:
        """What reports call these layers."""
        selection = self.selection
        pin = f", pinned to {selection.backend}" if selection.subject.pinned else ""
        return selection.spec.full_name + pin

    @property
    def backend_choice(self) -> str:
        """A `backend` argument that gives a layer the same subject."""
        return self.selection.backend if self.selection.subject.pinned else AUTO

    def moved_to(self, runtime: Runtime) -> "Entrant":
        """Return the same layers on an equal GPU."""
        if runtime is self.runtime:
            return self
        selection = select_on(self.selection.spec, runtime, self.backend_choice)
        return Entrant(selection, runtime, self.num_layers)


@dataclass(frozen=True)
class Candidate:
    """A choice, with the plan that follows it and the unit that readies that plan for a contest."""

    choice: Choice
    plan: Plan
    unit: WarmupUnit

    @classmethod
    def of(cls, choice: Choice, untuned: Plan, contest: Contest, limits: Limits) -> "Candidate":
        """Compile nothing yet. Raise `Refusal` if the plan cannot follow `choice`."""
        if not same_calls(choice, contest.default):
            raise ValueError("a challenger must be for the calls of the choice that it challenges")
        plan = untuned if choice == contest.default else untuned.with_choices([choice])
        # Larger calls are no part of the contest, and their trials would take the longest.
        tokens = max(size.total_tokens for size in contest.sizes)
        narrowed = replace(limits, max_tokens=tokens, cudagraph_capture_sizes=())
        return cls(choice, plan, plan.warmup_unit(narrowed))

    @property
    def load(self) -> LoadBinaries | None:
        """What the unit needs, if it says so."""
        return self.unit.compile if isinstance(self.unit.compile, LoadBinaries) else None


class Rejected(Exception):
    """A candidate is unfit or wrong. The message is the reason that the report gives."""


def same_calls(one: Choice, other: Choice) -> bool:
    return (one.first, one.last, one.phase) == (other.first, other.last, other.phase)
