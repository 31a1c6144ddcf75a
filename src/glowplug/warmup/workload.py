"""The distinct build jobs of a set of units: run them, and credit each result to a unit."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

from glowplug.backends.units import LoadBinaries, WarmupUnit
from glowplug.cache.base import BuildContext, BuildJob, BuildResult, Store
from glowplug.cache.contents import Cache
from glowplug.jit.guard import report_miss
from glowplug.jit.jobs import BinaryJob
from glowplug.jit.runtime import Runtime
from glowplug.warmup.report import UnitReport
from glowplug.warmup.run import Run


class Task(NamedTuple):
    """A unit, and the report that the scheduler fills in for it."""

    unit: WarmupUnit
    report: UnitReport


class Workload:
    """What has to be built for some tasks.

    Attributes:
        jobs: in the order to start them.
        store_types: the stores that the jobs write to.
        binaries: the keys of the distinct binaries that are known so far.
        compiled_jobs: the architecture and name of each job that had to compile.
    """

    def __init__(self, tasks: Iterable[Task], frozen: bool = False) -> None:
        # By job, the reports of the units that need it.
        self._reports: dict[BuildJob, list[UnitReport]] = defaultdict(list)
        # By Triton job, the runtime that loads its binary as soon as it is built.
        self._loaders: dict[BinaryJob, Runtime] = {}
        self._for_decode: set[BuildJob] = set()
        other_jobs = []
        for unit, report in tasks:
            if isinstance(unit.compile, LoadBinaries):
                self._add_binaries(unit.compile, report)
                other_jobs.append([(job, report) for job in unit.compile.jobs])
        # One unit's jobs often share binaries and would wait for each other, so units take turns.
        for job, report in _round_robin(other_jobs):
            self._reports[job].append(report)

        self.store_types: set[type[Store]] = {job.store_type for job in self._reports}
        # Decoding becomes possible first, and no slow job is left to run alone at the end.
        self.jobs = sorted(self._reports, key=lambda job: (job not in self._for_decode, -job.cost))
        if frozen:
            # Another compiler may work in other processes, where `freeze` cannot see it. So its
            # jobs are left to their units, which build them in this one.
            self.jobs = [job for job in self.jobs if job in self._loaders]
        self.binaries: set[Hashable] = set(self._loaders)
        self.compiled_jobs: set[tuple[int, str]] = set()
        self._credited: set[Hashable] = set()

    def _add_binaries(self, load: LoadBinaries, report: UnitReport) -> None:
        report.scratch_bytes = load.scratch_bytes
        report.buckets = len(load.jobs)
        if load.runtime is None:
            return
        report.binaries = tuple(binary.name for binary in load.binaries)
        if not load.runtime.compiles:
            return
        for binary in load.binaries:
            job = BinaryJob(binary, load.runtime.target)
            self._reports[job].append(report)
            self._loaders.setdefault(job, load.runtime)
            if binary in load.decode:
                self._for_decode.add(job)

    def other_jobs(self) -> list[BuildJob]:
        """Return the jobs that are not Triton's, whose binaries are known only once built."""
        return [job for job in self.jobs if job not in self._loaders]

    def report_misses(self) -> None:
        """Tell `freeze` of each Triton binary that is not loaded yet."""
        for job, runtime in self._loaders.items():
            if not runtime.is_ready(job.binary):
                report_miss(job.name, f"warm_up of {self._reports[job][0].name}")

    def build(self, jobs: Sequence[BuildJob], cache: Cache, run: Run) -> None:
        """Run some of `self.jobs`. A failure is put in the report of each unit that it concerns."""
        by_kind: dict[type[BuildJob], list[BuildJob]] = {BinaryJob: []}
        for job in jobs:
            by_kind.setdefault(type(job), []).append(job)
        for kind, jobs_of_kind in by_kind.items():
            if jobs_of_kind:
                self._build_kind(kind, jobs_of_kind, cache, run)

    def _build_kind(
        self, kind: type[BuildJob], jobs: Sequence[BuildJob], cache: Cache, run: Run
    ) -> None:
        context = BuildContext(
            store=cache.store_of(kind.store_type.prefix),
            workers=run.jobs,
            cancelled=run.cancelled,
            counted=frozenset(self._credited),
        )
        # Jobs may share a binary. One finds it in the cache, and may end before the one that
        # compiled it, so credit is given only at the end.
        first_reports: dict[Hashable, UnitReport] = {}
        compiled: set[Hashable] = set()
        for job, result in kind.build_all(jobs, context):
            reports = self._reports[job]
            if isinstance(result, BuildResult) and not run.builds_only:
                result = self._load(job) or result
            if isinstance(result, Exception):
                for report in reports:
                    report.error = report.error or result
            else:
                self._note_result(job, result)
                compiled |= result.compiled
                for key in result.binaries.keys() - self._credited:
                    first_reports.setdefault(key, reports[0])
            run.finish_step(reports[0].name)

        for key, report in first_reports.items():
            if key in compiled:
                report.compiled += 1
            else:
                report.cached += 1
        self._credited.update(first_reports)
        self.binaries.update(first_reports)

    def _load(self, job: BuildJob) -> Exception | None:
        """Load a Triton binary at once, so that a server can use it while the rest is built."""
        if isinstance(job, BinaryJob) and job in self._loaders:
            try:
                self._loaders[job].load(job.binary)
            except Exception as error:
                return error
        return None

    def _note_result(self, job: BuildJob, result: BuildResult) -> None:
        reports = self._reports[job]
        for report in reports:
            if job not in self._loaders:
                names = [*report.binaries, *result.binaries.values()]
                report.binaries = tuple(dict.fromkeys(names))
            report.scratch_bytes = max(report.scratch_bytes, result.scratch_bytes)
            report.deferred = report.deferred or result.deferred
        reports[0].seconds += result.seconds
        if result.compiled:
            self.compiled_jobs.add((job.arch, job.name))


def _round_robin(
    queues: Sequence[Sequence[tuple[BuildJob, UnitReport]]],
) -> Iterator[tuple[BuildJob, UnitReport]]:
    """Yield the first item of each queue, then the second of each, and so on."""
    for turn in zip_longest(*queues):
        yield from (item for item in turn if item is not None)
