"""A warmup with `tune`: warm the defaults, search, and then warm the winners and all else."""

import json
import math
from collections import defaultdict
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace

from glowplug._util.messages import give_warning
from glowplug._util.resources import default_jobs
from glowplug.backends.units import LoadBinaries
from glowplug.jit import compiler
from glowplug.ops.limits import Limits
from glowplug.target import Target
from glowplug.tuning.entrants import Entrant
from glowplug.tuning.instruments import instruments_for
from glowplug.tuning.report import TuningReport
from glowplug.tuning.search import is_tuned
from glowplug.tuning.session import Session
from glowplug.warmup.measured import MeasuredChoices, Records, key_of
from glowplug.warmup.progress import countdown
from glowplug.warmup.report import WarmupError, WarmupReport, add_earlier_rounds
from glowplug.warmup.run import Run
from glowplug.warmup.scheduler import CountedUnits, run_units
from glowplug.warmup.sharing import assign


class Tuning:
    """The tuning of one warmup. All ranks of a group take the same steps, and split the layers.

    Args:
        seconds: The budget.
        collect_units: Returns the warmup's units, for the plans that the layers have by then.
    """

    def __init__(
        self,
        seconds: float,
        choices: MeasuredChoices,
        limits: Limits,
        run: Run,
        collect_units: Callable[[], CountedUnits],
    ) -> None:
        self._report = TuningReport(budget=seconds)
        # What all ranks have measured.
        self._found: Records = {}
        self._seconds = seconds
        self._choices = choices
        self._limits = limits
        self._run = run
        self._collect_units = collect_units
        # The reports of the rounds that warmed only kernels.
        self._rounds: list[WarmupReport] = []

    def warm(self, units: CountedUnits) -> WarmupReport:
        """Do what `run_units` does, and tune in between if any rank has layers left to tune."""
        ranks = self._run.ranks
        with ranks.together():
            has_work = bool(self._timeable(warn=True))
        if not any(ranks.gather(has_work)):
            return run_units(units, self._run)

        # If a default fails, the last round fails too, once the other units have had their turn.
        if self._warm_kernels(units) is None:
            self._search()
            units = self._settle_on_winners()
        return run_units(units, self._run)

    def add_to(self, report: WarmupReport) -> None:
        """Complete the report of the last round, which `warm` has returned or raised."""
        add_earlier_rounds(report, self._rounds)
        report.seconds += self._report.seconds
        # No budget could find anything more within these limits.
        self._report.complete = bool(self._choices.roster.runtimes) and not self._pending(math.inf)
        self._report.choices = list(self._choices.describe(self._limits, self._found))
        report.tuning = self._report

    def _warm_kernels(self, units: CountedUnits) -> WarmupError | None:
        """Warm the units that only load kernels. Return the error, if one fails on any rank.

        Any other unit is to run only once, and may capture graphs, so it waits for the last round.
        """
        kernel_units = [each for each in units if isinstance(each[0].compile, LoadBinaries)]
        try:
            self._rounds.append(run_units(kernel_units, self._run))
        except WarmupError as error:
            self._rounds.append(error.report)
            return error
        return None

    def _pending(self, seconds: float) -> list[Entrant]:
        """Return the entrants for which a budget and these limits could find something new."""
        return [
            entrant
            for entrant in self._choices.roster.entrants()
            if not is_tuned(self._choices.followed_by(entrant), seconds, self._limits)
            and entrant.selection.untuned_plan.contests(self._limits)
        ]

    def _timeable(self, warn: bool) -> list[Entrant]:
        """Return the pending entrants that can be timed here, and note why others cannot."""
        pending = self._pending(self._seconds)
        timeable: list[Entrant] = []
        if self._run.frozen:
            reason = "a freeze is active, and candidates have to be compiled"
        elif self._run.in_background:
            reason = "the GPU may be in use during a warmup in the background"
        else:
            timeable = [each for each in pending if instruments_for(each.runtime) is not None]
            reason = "it needs the GPU that the layers are for"
        if warn and (len(timeable) < len(pending) or not self._choices.roster.runtimes):
            self._report.not_timed = reason
            message = f"tune={self._seconds:g} is ignored, since {reason}"
            give_warning(message, RuntimeWarning, stacklevel=2)
        return timeable

    # Searching

    def _search(self) -> None:
        ranks = self._run.ranks
        own_share = self._own_share()
        own_results: Records = {}
        try:
            with ranks.together(), compiler.warming_into(self._run.folder):
                self._search_each_gpu(own_share, own_results)
        except RuntimeError:
            # A GPU has faulted, on this rank or on another. What was measured is not lost.
            self._choices.add(own_results)
            self._choices.store(own_results)
            raise
        for results in self._choices.exchange(own_results):
            for target, tuned in results.items():
                self._found.setdefault(target, {}).update(tuned)

    def _own_share(self) -> dict[Target, list[Entrant]]:
        """Give each entrant to one of the ranks that have it on an equal GPU."""
        ranks = self._run.ranks
        with ranks.together():
            # A failed trial may have changed the subjects since the defaults were warmed.
            entrants = {
                json.dumps([key_of(each.runtime.target), *each.selection.subject]): each
                for each in self._timeable(warn=False)
            }
            needs = {
                key: (len(each.selection.untuned_plan.contests(self._limits)), False)
                for key, each in entrants.items()
            }
        rank_of = assign(ranks.gather(needs))
        share = defaultdict(list)
        for key, entrant in entrants.items():
            if rank_of[key] == ranks.rank:
                share[entrant.runtime.target].append(entrant)
        return share

    def _search_each_gpu(self, share: dict[Target, list[Entrant]], results: Records) -> None:
        """Fill in `results`, even if a GPU faults. Unequal GPUs of one process split the budget."""
        for target, entrants in share.items():
            earlier = {each.selection.subject: self._choices.followed_by(each) for each in entrants}
            session = Session(
                entrants=entrants,
                earlier={subject: tuned for subject, tuned in earlier.items() if tuned},
                limits=self._limits,
                seconds=self._seconds,
                seconds_here=self._seconds / len(share),
                cache_folder=self._run.folder,
                workers=self._run.jobs or default_jobs(),
                report=self._report,
            )
            try:
                with countdown(session.seconds_here, self._run.progress) as show_time_left:
                    session.run(show_time_left)
            finally:
                results[target] = session.results

    # After the search

    def _settle_on_winners(self) -> CountedUnits:
        """Put the winners in force, and store them once their kernels load. Return all units."""
        before = deepcopy(self._choices.records)
        with self._run.ranks.together():
            self._choices.add(self._found)
            self._choices.put_in_force()
            units = self._collect_units()
        # A fused kernel takes a winner's tiles, but is not the binary that was timed.
        failure = self._warm_kernels(units)
        with self._run.ranks.together():
            if failure is not None:
                self._give_up_winners(before, failure)
            # A trial may have withdrawn a winner's kernel just now.
            self._choices.put_in_force()
            self._choices.store(self._found)
            return self._collect_units()

    def _give_up_winners(self, before: Records, failure: WarmupError) -> None:
        """Go back to the earlier choices. The search still counts, so no later start repeats it."""
        message = f"tuning's new choices are dropped, since with them the {failure}"
        give_warning(message, RuntimeWarning, stacklevel=2)
        for found in self._found.values():
            for subject, tuned in found.items():
                found[subject] = replace(tuned, findings=())
        self._choices.records = before
        self._choices.add(self._found)
