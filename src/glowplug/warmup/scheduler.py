"""Build the distinct binaries of a set of units in parallel, then run each unit."""

import os
import time
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import nullcontext
from pathlib import Path

from glowplug.backends.b12x.cache import b12x_folder
from glowplug.backends.units import AfterKernels, B12xWarmupUnit, LoadBinaries, LoadBuckets
from glowplug.checks import check_count
from glowplug.jit import compiler
from glowplug.jit.binary import Binary
from glowplug.jit.cache import cache_folder
from glowplug.jit.guard import report_miss
from glowplug.jit.runtime import Runtime
from glowplug.warmup.buckets import Task, build_buckets, wanted_buckets
from glowplug.warmup.progress import Advance, progress_bar
from glowplug.warmup.report import UnitReport, WarmupError, WarmupReport

# Compiling releases the GIL, except in Triton's front end, which more threads would queue on.
_MAX_DEFAULT_JOBS = 16

# Per architecture and binary: a runtime that wants it, and the units that do.
_Wanted = dict[tuple[int, Binary], tuple[Runtime, list[UnitReport]]]


def default_jobs() -> int:
    return min(len(os.sched_getaffinity(0)), _MAX_DEFAULT_JOBS)


def run_units(
    units: Sequence[tuple[B12xWarmupUnit, int]],
    *,
    jobs: int | None,
    cache_dir: str | os.PathLike[str] | None,
    progress: bool | None,
) -> WarmupReport:
    """Run (unit, layer count) pairs. If any fails, raise `WarmupError` once the rest are done."""
    start = time.perf_counter()
    jobs = default_jobs() if jobs is None else check_count("jobs", jobs, maximum=1024)
    folder = cache_folder(cache_dir)
    tasks = [(unit, UnitReport(unit.name, count)) for unit, count in units]
    reports = [report for _, report in tasks]
    runtimes = [unit.compile.runtime for unit, _ in tasks if isinstance(unit.compile, LoadBinaries)]
    binaries: set[Hashable] = set()
    last = [task for task in tasks if isinstance(task[0].compile, AfterKernels)]
    tasks = [task for task in tasks if not isinstance(task[0].compile, AfterKernels)]
    while tasks:
        tasks = _run_all(tasks, binaries, jobs, folder, progress)
    for unit, report in () if any(report.error for report in reports) else last:
        _run(unit, report)
    result = WarmupReport(
        target=", ".join(dict.fromkeys(runtime.target.name for runtime in runtimes)) or None,
        on_gpu=any(runtime.on_gpu for runtime in runtimes),
        units=reports,
        binaries=len(binaries),
        seconds=time.perf_counter() - start,
    )
    if result.failed:
        raise WarmupError(result) from next(r.error for r in reports if r.error is not None)
    return result


def _run_all(
    tasks: list[Task], binaries: set[Hashable], jobs: int, folder: Path, progress: bool | None
) -> list[Task]:
    """Add what is built to `binaries`. Return the units that take the place of failed ones."""
    wanted: _Wanted = {}
    for unit, report in tasks:
        if isinstance(load := unit.compile, LoadBinaries):
            report.binaries = tuple(binary.name for binary in load.binaries)
            report.scratch_bytes = load.scratch_bytes
            for binary in load.binaries if load.runtime.compiles else ():
                key = load.runtime.target.arch, binary
                wanted.setdefault(key, (load.runtime, []))[1].append(report)
    binaries.update(wanted)
    buckets = wanted_buckets(tasks)
    others = []
    with (
        progress_bar(len(wanted) + len(buckets) + len(tasks), progress) as advance,
        b12x_folder(folder) if buckets else nullcontext(folder) as library_folder,
    ):
        _build(wanted, jobs, folder, advance)
        binaries.update(build_buckets(buckets, jobs, library_folder, advance))
        # In the calling thread: a unit may launch kernels, and expects the caller's CUDA state.
        for unit, report in tasks:
            if report.error is None and (other := _run(unit, report)):
                report.name = other.name
                others.append((other, report))
            advance(unit.name)
    return others


def _run(unit: B12xWarmupUnit, report: UnitReport) -> B12xWarmupUnit | None:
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


def _size(binary: Binary) -> int:
    """A guess at compile time. The slowest go first, so that none is left running alone."""
    return binary.constants.get("BLOCK_M", 0) * binary.constants.get("BLOCK_N", 0)


def _build(wanted: _Wanted, jobs: int, folder: Path, advance: Advance) -> None:
    for (_, binary), (runtime, users) in wanted.items():
        if not runtime.is_ready(binary):
            report_miss(binary.name, f"warm_up of {users[0].name}")
    pool = ThreadPoolExecutor(jobs, thread_name_prefix="glowplug-compile")
    try:
        futures = {
            pool.submit(compiler.build, key[1], wanted[key][0].target, folder): key
            for key in sorted(wanted, key=lambda key: -_size(key[1]))
        }
        for future in as_completed(futures):
            (_, binary), (runtime, users) = futures[future], wanted[futures[future]]
            try:
                build = future.result()
                runtime.load(binary)
            except Exception as error:
                for report in users:
                    report.error = report.error or error
            else:
                users[0].compiled += build.compiled
                users[0].cached += not build.compiled
                users[0].seconds += build.seconds
            advance(users[0].name)
    finally:
        # On Ctrl-C, finish only the compiles that have begun.
        pool.shutdown(cancel_futures=True)
