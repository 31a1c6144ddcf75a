"""Build the distinct binaries of a set of units in parallel, and account for each."""

from collections.abc import Hashable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from glowplug._util.counters import count
from glowplug._util.resources import default_jobs
from glowplug._util.threads import in_parallel
from glowplug.backends.b12x import pool
from glowplug.backends.units import LoadBinaries, LoadBuckets, WarmupUnit
from glowplug.cache.items import Cache
from glowplug.jit import compiler
from glowplug.jit.binary import Binary
from glowplug.jit.guard import report_miss
from glowplug.jit.runtime import Runtime
from glowplug.warmup.report import UnitReport
from glowplug.warmup.run import Run

Task = tuple[WarmupUnit, UnitReport]


@dataclass(eq=False)
class Wanted:
    """A Triton binary, a runtime that wants it, and the units that do."""

    binary: Binary
    runtime: Runtime
    users: list[UnitReport]
    decodes: bool = False

    @property
    def cost(self) -> int:
        """A guess at compile time."""
        constants = self.binary.constants
        return 2**12 + constants.get("BLOCK_M", 0) * constants.get("BLOCK_N", 0)


class Work:
    """binaries: those for decoding first, then the slowest, so that none is left running alone.

    buckets: b12x's, with the units that want each. Units take turns, since the buckets of one share
        binaries, and workers would wait for those.
    seen: the distinct binaries so far.
    missed: the names of those that had to be compiled.
    """

    def __init__(self, tasks: Iterable[Task]) -> None:
        wanted: dict[tuple[int, Binary], Wanted] = {}
        queues = []
        for unit, report in tasks:
            if not isinstance(load := unit.compile, LoadBinaries):
                continue
            report.binaries = tuple(binary.name for binary in load.binaries)
            report.scratch_bytes = load.scratch_bytes
            for binary in load.binaries if load.runtime.compiles else ():
                entry = wanted.setdefault(
                    (load.runtime.target.arch, binary), Wanted(binary, load.runtime, [])
                )
                entry.users.append(report)
                entry.decodes |= binary in load.decode
            if isinstance(load, LoadBuckets):
                report.buckets = len(load.buckets)
                gpu = pool.Gpu.of(load.runtime, load.spec)
                queues.append([(pool.Job(gpu, load.spec, size), report) for size in load.buckets])
        self.binaries = sorted(wanted.values(), key=lambda each: (not each.decodes, -each.cost))
        self.buckets: dict[pool.Job, list[UnitReport]] = {}
        for turn in zip_longest(*queues):
            for job, report in filter(None, turn):
                self.buckets.setdefault(job, []).append(report)
        self.seen: set[Hashable] = set(wanted)
        self.missed: set[tuple[int, str]] = set()

    def report_misses(self) -> None:
        for each in self.binaries:
            if not each.runtime.is_ready(each.binary):
                report_miss(each.binary.name, f"warm_up of {each.users[0].name}")

    def build(
        self, binaries: Sequence[Wanted], buckets: Sequence[pool.Job], cache: Cache, run: Run
    ) -> None:
        self._build_binaries(binaries, cache.folder, run)
        # Under `freeze`, the units report their own misses.
        self._build_buckets(() if run.frozen else buckets, cache.library, run)

    def _build_binaries(self, binaries: Sequence[Wanted], folder: Path, run: Run) -> None:
        def build(each: Wanted, wait: bool) -> compiler.Build:
            return compiler.build(each.binary, each.runtime.target, folder, wait)

        with closing(
            in_parallel(build, binaries, run.jobs or default_jobs(), run.cancelled)
        ) as builds:
            for each, result in builds:
                try:
                    if isinstance(result, Exception):
                        raise result
                    if not run.builds_only:
                        each.runtime.load(each.binary)
                except Exception as error:
                    for report in each.users:
                        report.error = report.error or error
                else:
                    each.users[0].compiled += result.compiled
                    each.users[0].cached += not result.compiled
                    each.users[0].seconds += result.seconds
                    if result.compiled:
                        self.missed.add((each.runtime.target.arch, each.binary.name))
                run.advance(each.users[0].name)

    def _build_buckets(self, jobs: Sequence[pool.Job], folder: Path, run: Run) -> None:
        first_users: dict[str, UnitReport] = {}
        compiled: set[str] = set()
        workers = run.jobs or (default_jobs(pool.WORKER_BYTES) if jobs else 1)
        for job, outcome in pool.build(jobs, workers, folder, run.cancelled):
            users = self.buckets[job]
            names = [f"{name}[{Path(path).stem:.12}]" for path, name in outcome.binaries.items()]
            for report in users:
                report.binaries = tuple(dict.fromkeys([*report.binaries, *names]))
                report.scratch_bytes = max(report.scratch_bytes, outcome.scratch_bytes)
                report.deferred = report.deferred or outcome.error
            for path in outcome.binaries.keys() - self.seen:
                first_users.setdefault(path, users[0])
            if outcome.compiled:
                compiled.update(outcome.compiled)
                self.missed.add((job.gpu.target.arch, job.name))
                count("compile_seconds", outcome.seconds)
            users[0].seconds += outcome.seconds
            run.advance(users[0].name)
        for path, report in first_users.items():
            report.compiled += path in compiled
            report.cached += path not in compiled
            count("binaries_compiled" if path in compiled else "binaries_from_cache")
        self.seen.update(first_users)
