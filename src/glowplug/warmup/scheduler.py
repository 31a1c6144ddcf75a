"""Build what a set of units needs, in parallel, and then run each unit."""

import logging
import time
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from glowplug._util.forks import pause_for_forks
from glowplug._util.messages import give_warning
from glowplug.backends import open_cache
from glowplug.backends.units import AfterKernels, LoadBinaries, WarmupUnit, waits_for_layers
from glowplug.cache.contents import Cache, differences
from glowplug.jit import compiler
from glowplug.warmup.report import UnitReport, WarmupError, WarmupReport
from glowplug.warmup.run import Run
from glowplug.warmup.sharing import share
from glowplug.warmup.workload import Task, Workload

logger = logging.getLogger(__name__)

# Each unit, with the number of layers that it stands for.
CountedUnits = Sequence[tuple[WarmupUnit, int]]
_MAX_DIFFERENCES_SHOWN = 5


def list_units(units: CountedUnits) -> WarmupReport:
    """Return what `run_units` would build, and build nothing."""
    tasks, report = _begin(units)
    workload = Workload(tasks)
    report.binaries = len(workload.binaries)
    report.other_jobs = dict(Counter(job.plural for job in workload.other_jobs()))
    report.dry_run = True
    return report


def run_units(units: CountedUnits, run: Run) -> WarmupReport:
    """Build and run the units. If any fails, raise `WarmupError` once the rest are done."""
    start = time.perf_counter()
    tasks, report = _begin(units)
    kernel_tasks = [task for task in tasks if not isinstance(task.unit.compile, AfterKernels)]
    final_tasks = [task for task in tasks if isinstance(task.unit.compile, AfterKernels)]
    run.total_steps = len(final_tasks)
    if final_tasks and run.model_is_split and run.in_background:
        raise ValueError(
            f"{final_tasks[0].unit.name} cannot be warmed in the background: the model is split "
            "over ranks, which must all run it in the same order. Use warm_up"
        )

    report.binaries, report.received = _warm_kernels(kernel_tasks, run)
    _add_failures_of_other_ranks(report, run)
    if not report.failed:
        if run.model_is_split:
            _run_tasks_in_step(final_tasks, run)
        else:
            with run.ranks.together():
                _run_tasks(final_tasks, open_cache(run.folder), run)
        _add_failures_of_other_ranks(report, run)

    report.seconds = time.perf_counter() - start
    logger.info("warmup: %s", report)
    if report.failed:
        first_error = next(unit.error for unit in report.units if unit.error is not None)
        raise WarmupError(report) from first_error
    return report


def _begin(units: CountedUnits) -> tuple[list[Task], WarmupReport]:
    tasks = [Task(unit, UnitReport(unit.name, count)) for unit, count in units]
    loads = [unit.compile for unit, _ in units if isinstance(unit.compile, LoadBinaries)]
    runtimes = [load.runtime for load in loads if load.runtime is not None]
    target_names = dict.fromkeys(runtime.target.name for runtime in runtimes)
    report = WarmupReport(
        target=", ".join(target_names) or None,
        on_gpu=any(runtime.on_gpu for runtime in runtimes),
        units=[task.report for task in tasks],
        binaries=0,
        seconds=0.0,
    )
    return tasks, report


def _warm_kernels(tasks: list[Task], run: Run) -> tuple[int, int]:
    """Return the number of distinct binaries, and of those that other ranks sent."""
    ranks = run.ranks
    workload = Workload(tasks, run.frozen)
    with ExitStack() as first_round:
        with ranks.together():
            cache = first_round.enter_context(_building(workload, tasks, run))
        jobs, num_received = workload.jobs, 0
        if ranks.size > 1:
            jobs, num_received = share(workload, cache, run)
        with ranks.together():
            workload.build(jobs, cache, run)
            _warn_of_stale_entries(workload, cache)
            replacements = _run_tasks(tasks, cache, run)
            first_round.close()
            binaries = workload.binaries | _warm_replacements(replacements, run)
    return len(binaries), num_received


def _warm_replacements(tasks: list[Task], run: Run) -> set[Hashable]:
    """Warm the units that stand in for failed back ends. Ranks may differ here, so none shares."""
    binaries: set[Hashable] = set()
    while tasks:
        workload = Workload(tasks, run.frozen)
        with _building(workload, tasks, run) as cache:
            workload.build(workload.jobs, cache, run)
            tasks = _run_tasks(tasks, cache, run)
        binaries |= workload.binaries
    return binaries


@contextmanager
def _building(workload: Workload, tasks: list[Task], run: Run) -> Iterator[Cache]:
    """Yield the cache to build in, with the workload's stores opened and progress shown."""
    if run.frozen:
        workload.report_misses()
    with ExitStack() as stack:
        stack.enter_context(run.showing_progress(len(workload.jobs) + len(tasks)))
        stores = open_cache(run.folder).stores
        for store_type in workload.store_types:
            opening = store_type(run.folder).opened(for_sharing=run.ranks.size > 1)
            stores.append(stack.enter_context(opening))
        stack.enter_context(compiler.warming_into(run.folder))
        # An opened store comes later in the list, and so replaces the plain one.
        yield Cache(run.folder, stores)


def _run_tasks(tasks: list[Task], cache: Cache, run: Run) -> list[Task]:
    """Run each unit, and return the tasks that replace those whose back end failed its check.

    Units run in this thread, since one may launch kernels and expects its caller's CUDA state.
    """
    if run.builds_only:
        return []
    replacements = []
    for unit, report in sorted(tasks, key=lambda task: waits_for_layers(task.unit)):
        pause_for_forks()
        run.check_cancelled()
        replacement = _run_unit(unit, report, cache) if report.error is None else None
        if replacement is not None:
            report.name = replacement.name
            replacements.append(Task(replacement, report))
        run.finish_step(unit.name)
    return replacements


def _run_tasks_in_step(tasks: list[Task], run: Run) -> None:
    """Run units that make collectives. After a failure on only some ranks, none can go on."""
    cache = open_cache(run.folder)
    for task in tasks:
        with run.ranks.reporting():
            _run_tasks([task], cache, run)
            if task.report.error is not None:
                run.ranks.health.report(task.report.error)
                return


def _run_unit(unit: WarmupUnit, report: UnitReport, cache: Cache) -> WarmupUnit | None:
    start = time.perf_counter()
    try:
        if isinstance(unit.compile, LoadBinaries):
            return unit.compile.load(cache)
        unit.compile()
    except Exception as error:
        report.error = error
    finally:
        report.seconds += time.perf_counter() - start
    return None


def _add_failures_of_other_ranks(report: WarmupReport, run: Run) -> None:
    own = [(unit.name, unit.error_text) for unit in report.units if unit.error is not None]
    for rank, failures in enumerate(run.ranks.gather(own)):
        if rank == run.ranks.rank:
            continue
        for name, error in failures:
            report.units.append(UnitReport(f"{name} on rank {rank}", error=RuntimeError(error)))


def _warn_of_stale_entries(workload: Workload, cache: Cache) -> None:
    """Warn if the cache had binaries that were compiled anyway, since their toolchain differs."""
    if not workload.compiled_jobs:
        return
    namesakes = [
        item
        for item in cache.items()
        if (item.about["arch"], item.about["name"]) in workload.compiled_jobs
    ]
    found = differences(namesakes)
    if found:
        reasons = "; ".join(str(difference) for difference in found[:_MAX_DIFFERENCES_SHOWN])
        message = f"{cache.folder} holds binaries that had to be compiled again: {reasons}"
        give_warning(message, RuntimeWarning, stacklevel=2)
