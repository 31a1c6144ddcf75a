"""Give one candidate its turn: load it, check it, time it, and compare it with the leader."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from glowplug._util.text import describe_error, one_line
from glowplug.backends.choices import Choice, Subject
from glowplug.errors import DeviceFaultError
from glowplug.ops.limits import Limits
from glowplug.tuning.building import Builder
from glowplug.tuning.entrants import Candidate, Entrant, Rejected
from glowplug.tuning.gains import Roofline
from glowplug.tuning.instruments import Instruments
from glowplug.tuning.report import DroppedCandidate, TuningReport, describe_choice
from glowplug.tuning.standing import Score, Standing
from glowplug.tuning.workbench import Workbench

# A challenger that wins is scored, then the leader, and then the challenger again.
_SCORINGS_OF_A_WIN = 3


class Judge:
    """Runs candidates. One that fails in any way is dropped, with its reason in `report`.

    Attributes:
        roofline: The best rates of all calls that it has timed.
        faulted: The layers whose candidate has left the GPU unusable, if one has.
    """

    def __init__(
        self, builder: Builder, instruments: Instruments, limits: Limits, report: TuningReport
    ) -> None:
        self.roofline = Roofline()
        self.faulted: Subject | None = None
        self._builder = builder
        self._instruments = instruments
        self._limits = limits
        self._report = report
        self._workbenches: dict[Subject, Workbench] = {}
        # The longest that making a workbench has taken, and by kernel the time of the last load.
        self._setup_seconds = 0.0
        self._load_seconds: dict[str, float] = {}

    def close(self) -> None:
        """Let go of all weights."""
        self._workbenches.clear()

    def candidate(self, standing: Standing, choice: Choice) -> Candidate | None:
        """Return the plan for a choice, or None if that has been dropped."""
        if choice not in standing.candidates:
            with self._dropping(standing, choice):
                untuned = standing.entrant.selection.untuned_plan
                planned = Candidate.of(choice, untuned, standing.contest, self._limits)
                # This asks the candidate's build jobs for their names, which may raise too.
                self._builder.missing(planned)
                standing.candidates[choice] = planned
        return standing.candidates[choice]

    def seconds_for_turn(self, standing: Standing, choice: Choice) -> float:
        """Estimate how long a built candidate's turn takes at most."""
        scorings = 1 if standing.leader is None else _SCORINGS_OF_A_WIN
        seconds = self._load_seconds.get(choice.kernel, 0.0) + scorings * standing.seconds
        if standing.entrant.selection.subject not in self._workbenches:
            seconds += self._setup_seconds
        return seconds

    def give_turn(self, standing: Standing, candidate: Candidate) -> None:
        """Make a built candidate the leader if it is the first, or faster beyond the noise."""
        standing.take(candidate.choice)
        standing.misses += 1
        score = self._load_and_score(standing, candidate)
        if score is None:
            return
        self._report.timed += 1
        leader = standing.leader
        if leader is None:
            self._promote(standing, score)
        elif candidate.choice == standing.earlier_winner:
            # It has proved itself before, so noise does not unseat it.
            if not leader.beats(score):
                self._promote(standing, score)
        elif score.beats(leader):
            self._confirm(standing, score, leader)

    def _confirm(self, standing: Standing, first_score: Score, old_leader: Score) -> None:
        """Time both again, back to back, since the GPU's clock rate may have changed."""
        leader = self._score(standing, old_leader.candidate)
        if leader is not None:
            standing.set_leader(leader)
        score = self._score(standing, first_score.candidate)
        if score is None:
            return
        # A leader that has now failed is not kept, whatever its time.
        if leader is None or (first_score.beats(leader) and score.beats(leader)):
            self._promote(standing, score)

    def _promote(self, standing: Standing, score: Score) -> None:
        standing.set_leader(score)
        standing.misses = 0
        choice = score.candidate.choice
        try:
            standing.put_first(standing.entrant.selection.untuned_plan.challengers(choice))
        except Exception as error:
            reason = f"its challengers, since listing them raised {describe_error(error)}"
            self._report.dropped.append(DroppedCandidate(standing.entrant.name, choice, reason))

    def _load_and_score(self, standing: Standing, candidate: Candidate) -> Score | None:
        clock = self._instruments.clock
        with self._dropping(standing, candidate.choice):
            start = clock()
            self._builder.load(candidate)
            self._load_seconds[candidate.choice.kernel] = clock() - start
            return self._score(standing, candidate)
        return None

    def _score(self, standing: Standing, candidate: Candidate) -> Score | None:
        with self._dropping(standing, candidate.choice):
            try:
                return self._measure(standing, candidate)
            except torch.OutOfMemoryError:
                if self._workbenches.keys() <= {standing.entrant.selection.subject}:
                    raise
            # The other layers' weights may be in the way. They are made again when they are needed.
            self._workbenches.clear()
            return self._measure(standing, candidate)
        return None

    def _measure(self, standing: Standing, candidate: Candidate) -> Score:
        workbench, contest = self._workbench(standing.entrant), standing.contest
        start = self._instruments.clock()
        calls = [
            workbench.measure(candidate.plan, size, contest.quantized) for size in contest.sizes
        ]
        standing.seconds = self._instruments.clock() - start
        for call in calls:
            self.roofline.add(call, standing.product)
        return Score(candidate, calls)

    def _workbench(self, entrant: Entrant) -> Workbench:
        subject = entrant.selection.subject
        if subject not in self._workbenches:
            start = self._instruments.clock()
            try:
                self._workbenches[subject] = Workbench(entrant, self._instruments.timer)
            finally:
                self._setup_seconds = max(self._setup_seconds, self._instruments.clock() - start)
        return self._workbenches[subject]

    @contextmanager
    def _dropping(self, standing: Standing, choice: Choice) -> Iterator[None]:
        """Drop `choice` if the block raises, and go on. Raise only if the GPU cannot."""
        try:
            yield
        except DeviceFaultError:
            raise
        except Exception as error:
            standing.take(choice)
            standing.candidates[choice] = None
            if isinstance(error, torch.OutOfMemoryError):
                standing.cut_short = True
            reason = one_line(str(error)) if isinstance(error, Rejected) else describe_error(error)
            self._report.dropped.append(DroppedCandidate(standing.entrant.name, choice, reason))
            try:
                self._instruments.synchronize()
            except RuntimeError as fault:
                self.faulted = standing.entrant.selection.subject
                raise DeviceFaultError(
                    f"tuning stopped, since the GPU faulted in {standing.entrant.name}, "
                    f"{describe_choice(choice)}: {describe_error(fault)}. This process cannot use "
                    "it any more. What was measured is stored, and the next start leaves these "
                    "layers as they are."
                ) from error
