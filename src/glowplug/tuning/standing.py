"""The state of one contest: who leads, and who has yet to be tried."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from glowplug.backends.choices import Choice, Contest
from glowplug.tuning.entrants import Candidate, Entrant
from glowplug.tuning.record_format import Finding
from glowplug.tuning.timing import Timing
from glowplug.tuning.workbench import Measurement


@dataclass(frozen=True)
class Score:
    """A candidate, and its time at each size of a contest."""

    candidate: Candidate
    calls: Sequence[Measurement]

    @property
    def timing(self) -> Timing:
        return Timing.geometric_mean([call.timing for call in self.calls])

    def beats(self, other: "Score") -> bool:
        return self.timing.beats(other.timing)


@dataclass(eq=False)
class Standing:
    """One contest of one entrant.

    Attributes:
        earlier_winner: The choice that an earlier warmup has stored for these calls.
        leader: The best so far. It is None until the default has been timed.
        default_us: The default's latest time.
        queue: The challengers to try, the most promising first.
        candidates: By choice, each that has been planned, or None if it was dropped.
        misses: How many challengers have failed to take the lead since the last that did.
        seconds: How long the last scoring of a candidate took.
        cut_short: Something was left out for lack of time or memory.
    """

    entrant: Entrant
    contest: Contest
    earlier_winner: Choice | None
    leader: Score | None = None
    default_us: float = 0.0
    queue: list[Choice] = field(default_factory=list)
    candidates: dict[Choice, Candidate | None] = field(default_factory=dict)
    misses: int = 0
    seconds: float = 0.0
    cut_short: bool = False
    _tried: set[Choice] = field(default_factory=set)

    @property
    def product(self) -> Hashable:
        """A key that is equal for calls which the tensor cores run at one rate."""
        spec = self.entrant.selection.spec
        return getattr(spec, "format", None) if self.contest.quantized else None

    @property
    def is_finished(self) -> bool:
        return not (self.queue or self.cut_short)

    def untried_kernels(self) -> list[Choice]:
        """Return the first challenger of each kernel that has had no turn yet."""
        tried = {choice.kernel for choice in self._tried}
        first_of_kernel: dict[str, Choice] = {}
        for choice in self.queue:
            if choice.kernel not in tried:
                first_of_kernel.setdefault(choice.kernel, choice)
        return list(first_of_kernel.values())

    def take(self, choice: Choice) -> None:
        """Note that `choice` has its turn, so that it never gets another."""
        self._tried.add(choice)
        self.queue = [each for each in self.queue if each != choice]

    def put_first(self, challengers: Sequence[Choice]) -> None:
        """Queue those that are new. Pinned layers take only their own back end's kernels."""
        subject = self.entrant.selection.subject
        if subject.pinned:
            challengers = [choice for choice in challengers if choice.kernel == subject.backend]
        in_order = dict.fromkeys([*challengers, *self.queue])
        self.queue = [choice for choice in in_order if choice not in self._tried]

    def set_leader(self, score: Score) -> None:
        self.leader = score
        if score.candidate.choice == self.contest.default:
            self.default_us = score.timing.time_us

    def finding(self) -> Finding | None:
        """Return the result so far, unless there is no leader or it has since been dropped."""
        if self.leader is None or self.candidates[self.leader.candidate.choice] is None:
            return None
        time_us = self.leader.timing.time_us
        return Finding(self.leader.candidate.choice, round(time_us, 3), round(self.default_us, 3))
