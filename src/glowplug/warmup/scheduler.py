"""Build the binaries of a set of units, and then run each unit."""

import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from glowplug.backends.b12x.cache import b12x_folder, library_folder
from glowplug.backends.units import AfterKernels, LoadBinaries, LoadBuckets, WarmupUnit
from glowplug.cache.entries import LAYOUT, writable
from glowplug.cache.items import Cache, describe, differences
from glowplug.jit import compiler
from glowplug.warmup.building import Task, Work
from glowplug.warmup.progress import progress_bar
from glowplug.warmup.report import UnitReport, WarmupError, WarmupReport
from glowplug.warmup.run import Run
from glowplug.warmup.sharing import share

Counted = Sequence[tuple[WarmupUnit, int]]


def _begin(units: Counted) -> tuple[list[Task], WarmupReport]:
    tasks = [(unit, UnitReport(unit.name, count)) for unit, count in units]
    runtimes = [unit.compile.runtime for unit, _ in tasks if isinstance(unit.compile, LoadBinaries)]
    target = ", ".join(dict.fromkeys(runtime.target.name for runtime in runtimes)) or None
    on_gpu = any(runtime.on_gpu for runtime in runtimes)
    return tasks, WarmupReport(target, on_gpu, [report for _, report in tasks], 0, 0.0)


def list_units(units: Counted) -> WarmupReport:
    """Return what `run_units` would build. b12x's binaries are known only once they are built."""
    tasks, result = _begin(units)
    result.binaries, result.dry_run = len(Work(tasks).seen), True
    return result


def run_units(units: Counted, run: Run) -> WarmupReport:
    """Run (unit, layer count) pairs. If any fails, raise `WarmupError` once the rest are done."""
    start, team = time.perf_counter(), run.team
    tasks, result = _begin(units)
    last = [task for task in tasks if isinstance(task[0].compile, AfterKernels)]
    tasks = [task for task in tasks if not isinstance(task[0].compile, AfterKernels)]
    run.total, work = len(last), Work(tasks)
    with ExitStack() as stack:
        with team.together():
            cache = stack.enter_context(_round(work, tasks, run))
        binaries, buckets = work.binaries, list(work.buckets)
        if team.size > 1:
            binaries, buckets, result.received = share(work, cache, run)
        with team.together():
            work.build(binaries, buckets, cache, run)
            _explain_misses(work, cache)
            seen, tasks = set(work.seen), _run_all(tasks, run)
            stack.close()
            # These take the place of units whose back end has failed its check.
            while tasks:
                with _round(work := Work(tasks), tasks, run) as cache:
                    work.build(work.binaries, list(work.buckets), cache, run)
                    seen, tasks = seen | work.seen, _run_all(tasks, run)
    if not _agree(result, run):
        with team.together():
            _run_all(last, run)
        _agree(result, run)
    result.binaries, result.seconds = len(seen), time.perf_counter() - start
    if result.failed:
        raise WarmupError(result) from next(r.error for r in result.units if r.error is not None)
    return result


@contextmanager
def _round(work: Work, tasks: list[Task], run: Run) -> Iterator[Cache]:
    """Yield the folders to build in, while progress is shown."""
    if run.frozen:
        work.report_misses()
    steps = len(work.binaries) + len(work.buckets) + len(tasks)
    run.total += steps
    with ExitStack() as stack:
        run.show = stack.enter_context(progress_bar(steps, run.progress))
        stack.callback(setattr, run, "show", lambda name: None)
        folder, library = run.folder, library_folder(run.folder)
        if work.buckets:
            library = stack.enter_context(b12x_folder(folder))
        if run.team.size > 1:
            # Binaries are sent from the folder, and received into it.
            folder = stack.enter_context(writable(folder, f"{LAYOUT}/[0-9a-f]*"))
        compiler.warming.append(run.folder)
        stack.callback(compiler.warming.remove, run.folder)
        yield Cache(folder, library)


def _run_all(tasks: list[Task], run: Run) -> list[Task]:
    """In this thread, since a unit may launch kernels and expects its caller's CUDA state."""
    others = []
    for unit, report in () if run.builds_only else tasks:
        run.check_cancelled()
        if report.error is None and (other := _run(unit, report)):
            report.name = other.name
            others.append((other, report))
        run.advance(unit.name)
    return others


def _run(unit: WarmupUnit, report: UnitReport) -> WarmupUnit | None:
    start, other = time.perf_counter(), None
    try:
        if isinstance(unit.compile, LoadBuckets):
            other = unit.compile.attempt()
        else:
            unit.compile()
    except Exception as error:
        report.error = error
    report.seconds += time.perf_counter() - start
    return other


def _agree(result: WarmupReport, run: Run) -> bool:
    """Add the other ranks' failures to the report. Return whether there are any at all."""
    own = [(unit.name, unit.to_dict()["error"]) for unit in result.units if unit.error is not None]
    for rank, failures in enumerate(run.team.gather(own)):
        for name, error in failures if rank != run.team.rank else ():
            result.units.append(UnitReport(f"{name} on rank {rank}", error=RuntimeError(error)))
    return bool(result.failed)


def _explain_misses(work: Work, cache: Cache) -> None:
    """Warn if the cache had the binaries that were compiled, but from another toolchain."""
    items = cache.items() if work.missed else []
    namesakes = (item for item in items if (item.about["arch"], item.about["name"]) in work.missed)
    if found := differences(namesakes):
        reasons = "; ".join(map(describe, found[:5]))
        message = f"{cache.folder} holds binaries that had to be compiled again: {reasons}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
