"""Spend a time budget on the contests of some layers, largest expected gain first.

1. Time each contest's default, and the winner of an earlier search.
2. Try every challenger of another kernel, such as the vendor's, that needs no compiling.
3. Climb: try the challenger that promises the most for the time that it takes. If it has to be
   compiled, compile the next best ones beside it. A winner brings its own challengers.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from glowplug.backends.choices import Choice, Contest, Subject
from glowplug.cache.base import BuildJob
from glowplug.ops.limits import Limits
from glowplug.tuning.building import Builder
from glowplug.tuning.entrants import Candidate, Entrant, same_calls
from glowplug.tuning.gains import Gains
from glowplug.tuning.judge import Judge
from glowplug.tuning.record_format import Tuned
from glowplug.tuning.standing import Standing
from glowplug.tuning.timing import Budget

# Keeps the gain per second finite if a clock is too coarse to see a turn.
_SHORTEST_TURN_SECONDS = 1e-3
# How many challengers are planned to find a job for one worker. Many share their binaries.
_LOOK_AHEAD_PER_WORKER = 16


def is_tuned(earlier: Tuned | None, seconds: float, limits: Limits) -> bool:
    """Whether an earlier search has done all that one with this budget and these limits would."""
    if earlier is None or earlier.max_tokens < limits.tokens:
        return False
    return earlier.complete or earlier.budget >= seconds


class Search:
    """The search for some entrants on one GPU.

    Args:
        earlier: What earlier searches have found. This one goes on from there.
        seconds: The whole budget, as the records name it.
        budget: The part of it that is left for this GPU.
        show_step: Is told what the search is about to do.
    """

    def __init__(
        self,
        entrants: Sequence[Entrant],
        earlier: Mapping[Subject, Tuned],
        *,
        limits: Limits,
        seconds: float,
        budget: Budget,
        builder: Builder,
        judge: Judge,
        show_step: Callable[[str], None],
    ) -> None:
        self._earlier = earlier
        self._limits = limits
        self._seconds = seconds
        self._budget = budget
        self._builder = builder
        self._judge = judge
        self._show_step = show_step
        self._by_subject: dict[Subject, list[Standing]] = {}
        # If the budget does not even cover the defaults, the layers that a model has most of count.
        for entrant in sorted(entrants, key=lambda entrant: -entrant.num_layers):
            self._by_subject[entrant.selection.subject] = list(self._open_contests(entrant))
        self._standings = [each for group in self._by_subject.values() for each in group]

    def _open_contests(self, entrant: Entrant) -> Iterator[Standing]:
        earlier = self._earlier.get(entrant.selection.subject)
        for contest in entrant.selection.untuned_plan.contests(self._limits):
            stored = () if earlier is None else earlier.choices
            winner = next((each for each in stored if same_calls(each, contest.default)), None)
            if earlier is None or winner is None or not self._is_settled(contest, earlier):
                # It stays cut short until its default has had a turn.
                yield Standing(entrant, contest, earlier_winner=winner, cut_short=True)

    def _is_settled(self, contest: Contest, earlier: Tuned) -> bool:
        """Whether to leave alone a contest for which an earlier search has a winner."""
        tokens = min(contest.default.last, self._limits.tokens)
        if min(contest.default.last, earlier.max_tokens) > tokens:
            # It was timed on larger calls than these limits allow.
            return True
        return is_tuned(earlier, self._seconds, Limits(max_tokens=tokens))

    def run(self) -> None:
        """Search until nothing is left that is likely to end within the budget.

        Raises:
            DeviceFaultError: A candidate has left the GPU unusable. `results` still works.
        """
        self._time_defaults()
        layers = []
        for standings in self._by_subject.values():
            calls = [call for each in standings if each.leader for call in each.leader.calls]
            if calls:
                layers.append((standings[0].entrant.num_layers, calls))
        self._gains = Gains(self._judge.roofline, layers)
        while not self._budget.spent and (self._try_other_kernels() or self._climb()):
            pass

    def results(self) -> dict[Subject, Tuned]:
        """Return what this search has measured. A subject that it never reached has no findings."""
        results = {}
        for subject, standings in self._by_subject.items():
            findings = tuple(filter(None, (standing.finding() for standing in standings)))
            complete = all(standing.is_finished for standing in standings)
            tuned = Tuned(findings, self._seconds, self._limits.tokens, complete)
            earlier = self._earlier.get(subject)
            results[subject] = tuned if earlier is None else _following(earlier, tuned)
        return results

    def winners(self) -> list[Candidate]:
        return [each.leader.candidate for each in self._standings if each.leader is not None]

    # The defaults

    def _time_defaults(self) -> None:
        # A default is not built yet if an earlier winner has taken its place in this warmup.
        jobs = self._jobs_for([(each, each.contest.default) for each in self._standings])
        if jobs and self._builder.seconds_for(jobs[:1]) < self._budget.left:
            self._build(jobs)
        first_range_seconds = 0.0
        for standings in self._by_subject.values():
            # A first range is guessed to take as long as the last layer's did.
            guess = first_range_seconds
            for standing in standings:
                standing.seconds, standing.cut_short = guess, False
                self._try_if_built(standing, standing.contest.default)
                if standing is standings[0]:
                    first_range_seconds = standing.seconds
                # Ranges rise by about a factor of two, and so may the time that they take.
                guess = 2 * standing.seconds
                if standing.leader is not None and standing.earlier_winner is not None:
                    self._defend_earlier_winner(standing, standing.earlier_winner)

    def _defend_earlier_winner(self, standing: Standing, winner: Choice) -> None:
        if winner != standing.contest.default and not self._try_if_built(standing, winner):
            # The default must not take its place for lack of time alone.
            standing.leader = None
            standing.queue.clear()

    def _try_if_built(self, standing: Standing, choice: Choice) -> bool:
        """Give a choice its turn. Return False, and note it, if there is no time for that."""
        candidate = None if self._budget.spent else self._judge.candidate(standing, choice)
        if self._budget.spent or (candidate is not None and self._builder.missing(candidate)):
            standing.cut_short = True
            return False
        if candidate is None:
            return True
        if self._judge.seconds_for_turn(standing, choice) > self._budget.left:
            standing.cut_short = True
            return False
        self._show_step(f"timing {standing.entrant.name}")
        self._judge.give_turn(standing, candidate)
        return True

    # The challengers

    def _try_other_kernels(self) -> bool:
        """Give a turn to each built challenger of another kernel. Return whether there was any."""
        turns = [
            (standing, choice)
            for standing in self._standings
            for choice in standing.untried_kernels()
            if not self._jobs_for([(standing, choice)])
        ]
        for standing, choice in sorted(turns, key=lambda turn: -self._promise(turn[0])):
            self._try_if_built(standing, choice)
            standing.take(choice)
        return bool(turns)

    def _climb(self) -> bool:
        """Give one challenger its turn, or compile some. Return False if none is left."""
        open_standings = [standing for standing in self._standings if standing.queue]
        if not open_standings:
            return False
        standing = max(open_standings, key=self._promise_per_second)
        if not standing.queue:
            # Its last challenger was refused as it was planned.
            return True
        choice = standing.queue[0]
        jobs = self._jobs_for([(standing, choice)])
        turn_seconds = self._judge.seconds_for_turn(standing, choice)
        seconds_to_build = self._budget.left - turn_seconds
        if jobs and self._builder.seconds_for(jobs) <= seconds_to_build:
            self._build(self._fill_wave(jobs))
        else:
            self._try_if_built(standing, choice)
            standing.take(choice)
        return True

    def _promise(self, standing: Standing, turns_ahead: int = 0) -> float:
        """Return the expected gain of a turn. Each miss makes a win less likely."""
        assert standing.leader is not None
        calls, num_layers = standing.leader.calls, standing.entrant.num_layers
        gain = self._gains.share_of_step(calls, standing.product, num_layers)
        return gain / (1 + standing.misses + turns_ahead)

    def _promise_per_second(self, standing: Standing) -> float:
        """A challenger pays for its part of a wave of compiling, since others fill the rest."""
        jobs = self._jobs_for([(standing, standing.queue[0])])
        share_of_wave = min(1.0, len(jobs) / self._builder.workers)
        seconds = standing.seconds + share_of_wave * self._builder.seconds_for(jobs)
        return self._promise(standing) / max(seconds, _SHORTEST_TURN_SECONDS)

    def _fill_wave(self, jobs: list[BuildJob]) -> list[BuildJob]:
        """Add the jobs of the next best challengers, as long as that takes no more time."""
        workers, kinds = self._builder.workers, set(map(type, jobs))
        waiting = [
            (self._promise(standing, turns_ahead), standing, choice)
            for standing in self._standings
            for turns_ahead, choice in enumerate(standing.queue)
        ]
        waiting.sort(key=lambda each: -each[0])
        for _, standing, choice in waiting[: _LOOK_AHEAD_PER_WORKER * workers]:
            if len(jobs) >= workers:
                break
            more = list(dict.fromkeys([*jobs, *self._jobs_for([(standing, choice)])]))
            if len(more) <= workers and set(map(type, more)) == kinds:
                jobs = more
        return jobs

    def _jobs_for(self, turns: Sequence[tuple[Standing, Choice]]) -> list[BuildJob]:
        """Return what has to be built before these turns."""
        jobs = []
        for standing, choice in turns:
            candidate = self._judge.candidate(standing, choice)
            if candidate is not None:
                jobs += self._builder.missing(candidate)
        return list(dict.fromkeys(jobs))

    def _build(self, jobs: Sequence[BuildJob]) -> None:
        self._show_step(f"compiling candidates, such as {jobs[0].name}")
        self._builder.build(jobs)


def _following(earlier: Tuned, tuned: Tuned) -> Tuned:
    """Return `tuned`, with a budget and limits that stand for both searches."""
    covers_earlier = tuned.budget > earlier.budget and tuned.max_tokens >= earlier.max_tokens
    return replace(
        tuned,
        budget=max(tuned.budget, earlier.budget),
        max_tokens=max(tuned.max_tokens, earlier.max_tokens),
        complete=tuned.complete and (earlier.complete or covers_earlier),
    )
