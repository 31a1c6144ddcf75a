"""Set up a search on one GPU, and leave nothing of it behind but the results."""

import gc
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from glowplug._util.counters import counters
from glowplug.backends.choices import Subject
from glowplug.backends.units import LoadBinaries
from glowplug.jit.binary import Binary
from glowplug.ops.limits import Limits
from glowplug.tuning.building import Builder
from glowplug.tuning.entrants import Entrant
from glowplug.tuning.instruments import instruments_for
from glowplug.tuning.judge import Judge
from glowplug.tuning.record_format import Tuned
from glowplug.tuning.report import TuningReport
from glowplug.tuning.search import Search
from glowplug.tuning.timing import Budget


@dataclass(kw_only=True)
class Session:
    """The search for some entrants on equal GPUs.

    Attributes:
        earlier: What earlier searches have found.
        seconds: The budget that the records name.
        seconds_here: This search's part of it.
        workers: How many compiles run at once.
        report: Gets the counts and the dropped candidates.
        results: What it has found, even if `run` has raised `DeviceFaultError`.
    """

    entrants: Sequence[Entrant]
    earlier: Mapping[Subject, Tuned]
    limits: Limits
    seconds: float
    seconds_here: float
    cache_folder: Path
    workers: int
    report: TuningReport
    results: dict[Subject, Tuned] = field(default_factory=dict)

    def run(self, show_time_left: Callable[[str, float], None]) -> None:
        """Search, and free the memory that it took. Each step is shown with the seconds left."""
        device = self.entrants[0].runtime.device
        compiled_before = counters()["binaries_compiled"]
        with ExitStack() as stack:
            if device.type == "cuda":
                stack.enter_context(torch.cuda.device(device))
            # The reference is to be computed in float32, whatever the caller has turned on.
            stack.enter_context(torch.autocast(device.type, enabled=False))
            stack.enter_context(torch.no_grad())
            self._search(show_time_left)
        self.report.compiled += int(counters()["binaries_compiled"] - compiled_before)
        if device.type == "cuda":
            # The traceback of a candidate's error holds tensors in a reference cycle.
            gc.collect()
            torch.cuda.empty_cache()

    def _search(self, show_time_left: Callable[[str, float], None]) -> None:
        runtime = self.entrants[0].runtime
        instruments = instruments_for(runtime)
        assert instruments is not None
        budget = Budget(self.seconds_here, instruments.clock)
        builder = Builder(
            runtime,
            cache_folder=self.cache_folder,
            trusted=self._binaries_in_use(),
            workers=self.workers,
            budget=budget,
        )
        judge = Judge(builder, instruments, self.limits, self.report)
        with closing(builder), closing(judge):
            search = Search(
                self._on_one_gpu(),
                self.earlier,
                limits=self.limits,
                seconds=self.seconds,
                budget=budget,
                builder=builder,
                judge=judge,
                show_step=lambda step: show_time_left(step, budget.left),
            )
            try:
                search.run()
            finally:
                self.results = search.results()
                if judge.faulted is not None:
                    # That keeps the next start away from the candidate, whatever its budget.
                    faulted = self.results[judge.faulted]
                    self.results[judge.faulted] = replace(faulted, complete=True)
            for winner in search.winners():
                builder.keep(winner)
        self.report.seconds += self.seconds_here - budget.left

    def _on_one_gpu(self) -> list[Entrant]:
        """A model may be spread over equal GPUs. The first of them times all of its layers."""
        runtime = self.entrants[0].runtime
        return [entrant.moved_to(runtime) for entrant in self.entrants]

    def _binaries_in_use(self) -> set[Binary]:
        """Return the binaries of the defaults, and those of the choices that are in force."""
        binaries: set[Binary] = set()
        for entrant in self.entrants:
            for plan in entrant.selection.untuned_plan, entrant.selection.plan:
                load = plan.warmup_unit(self.limits).compile
                if isinstance(load, LoadBinaries):
                    binaries.update(load.binaries)
        return binaries
