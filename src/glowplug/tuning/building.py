"""Compile and load candidates in a temporary cache, so that only winners reach the real one."""

import threading
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from glowplug._util.integers import ceil_div
from glowplug._util.text import describe_error
from glowplug.cache.base import BuildContext, BuildJob, BuildResult, Store
from glowplug.cache.contents import Cache
from glowplug.jit.binary import Binary
from glowplug.jit.jobs import BinaryJob
from glowplug.jit.runtime import Runtime
from glowplug.tuning.entrants import Candidate, Rejected
from glowplug.tuning.fit import FitTrial, OutOfTime
from glowplug.tuning.timing import Budget

# Unmeasured guesses at how long one wave of parallel jobs takes, until one has been timed.
_TRITON_WAVE_SECONDS = 4.0
_OTHER_WAVE_SECONDS = 20.0


class Builder:
    """Builds what candidates need, and says beforehand how long that may take.

    Attributes:
        workers: How many jobs run at once. So many make a wave.
    """

    def __init__(
        self,
        runtime: Runtime,
        *,
        cache_folder: Path,
        trusted: Collection[Binary],
        workers: int,
        budget: Budget,
    ) -> None:
        """`trusted` are the binaries that run without tuning, which are therefore not examined."""
        self.workers = workers
        self._runtime = runtime
        self._cache_folder = cache_folder
        self._trusted = trusted
        self._budget = budget
        self._cleanup = ExitStack()
        self._folder = Path(self._cleanup.enter_context(TemporaryDirectory(prefix="glowplug-")))
        self._fit = FitTrial(runtime.target, self._folder, workers, budget)
        # The stores of other compilers, opened in the temporary cache.
        self._stores: dict[type[Store], Store] = {}
        # For each finished job of another compiler: why it failed, or None.
        self._failures: dict[BuildJob, str | None] = {}
        self._wave_seconds: dict[type[BuildJob], float] = {BinaryJob: _TRITON_WAVE_SECONDS}

    def close(self) -> None:
        """Delete the temporary cache."""
        self._cleanup.close()

    def missing(self, candidate: Candidate) -> list[BuildJob]:
        """Return the jobs that have to run before the candidate can be loaded."""
        jobs: list[BuildJob] = [
            BinaryJob(binary, self._runtime.target)
            for binary in self._binaries_of(candidate)
            if not self._is_ready(binary)
        ]
        for job in _other_jobs_of(candidate):
            if job not in self._failures and self._fetch(job):
                self._failures[job] = None
            if job not in self._failures:
                jobs.append(job)
        return jobs

    def _binaries_of(self, candidate: Candidate) -> Sequence[Binary]:
        load = candidate.load
        return load.binaries if load is not None and self._runtime.compiles else ()

    def _is_ready(self, binary: Binary) -> bool:
        if binary in self._trusted and self._runtime.is_ready(binary):
            return True
        return self._fit.has_examined(binary)

    def seconds_for(self, jobs: Collection[BuildJob]) -> float:
        """Estimate how long `build` takes. Each compiler's jobs run in waves of their own."""
        return sum(
            ceil_div(count, self.workers) * self._wave_seconds.get(kind, _OTHER_WAVE_SECONDS)
            for kind, count in Counter(map(type, jobs)).items()
        )

    def build(self, jobs: Collection[BuildJob]) -> None:
        """Run the jobs, but begin none once the budget is spent. `load` reports their failures."""
        by_kind: dict[type[BuildJob], list[BuildJob]] = defaultdict(list)
        for job in jobs:
            by_kind[type(job)].append(job)
        for kind, jobs_of_kind in by_kind.items():
            start = self._budget.clock()
            uncached = [job for job in jobs_of_kind if not (job.is_in_memory() or self._fetch(job))]
            if kind is BinaryJob:
                with suppress(OutOfTime):
                    self._fit.examine(job.binary for job in jobs if isinstance(job, BinaryJob))
            else:
                self._build_others(kind, jobs_of_kind)
            # Reading from the cache says nothing about the time that compiling takes.
            if uncached:
                waves = ceil_div(len(uncached), self.workers)
                self._wave_seconds[kind] = (self._budget.clock() - start) / waves

    def _build_others(self, kind: type[BuildJob], jobs: Sequence[BuildJob]) -> None:
        if self._budget.spent:
            return
        context = BuildContext(self._store(kind.store_type), self.workers, threading.Event())
        unanswered: str | None = "its compiler gave no result"
        try:
            for job, result in kind.build_all(jobs, context):
                self._failures[job] = _why_failed(result)
                if self._budget.spent:
                    return
        except Exception as error:
            unanswered = _why_failed(error)
        for job in jobs:
            self._failures.setdefault(job, unanswered)

    def load(self, candidate: Candidate) -> None:
        """Run the unit of a candidate that has no `missing` jobs. Raise if it must not be timed."""
        new = [binary for binary in self._binaries_of(candidate) if binary not in self._trusted]
        failures = [self._failures[job] for job in _other_jobs_of(candidate)]
        for objection in self._fit.first_objection(new), *failures:
            if objection is not None:
                raise Rejected(objection)
        if candidate.load is None:
            candidate.unit.compile()
        else:
            candidate.load.load(Cache(self._folder, self._stores.values()))

    def keep(self, candidate: Candidate) -> None:
        """Copy a winner's files to the real cache. Its warmup saves Triton's, from memory."""
        for job in _other_jobs_of(candidate):
            _copy(job, source=self._scratch_cache(job), destination=self._real_cache(job))

    def _fetch(self, job: BuildJob) -> bool:
        """Copy a job's files from the real cache, and return whether they were there."""
        return _copy(job, source=self._real_cache(job), destination=self._scratch_cache(job))

    def _real_cache(self, job: BuildJob) -> Cache:
        return Cache(self._cache_folder, [job.store_type(self._cache_folder)])

    def _scratch_cache(self, job: BuildJob) -> Cache:
        return Cache(self._folder, [self._store(job.store_type)])

    def _store(self, kind: type[Store]) -> Store:
        if kind not in self._stores:
            opening = kind(self._folder).opened(for_sharing=False)
            self._stores[kind] = self._cleanup.enter_context(opening)
        return self._stores[kind]


def _other_jobs_of(candidate: Candidate) -> Sequence[BuildJob]:
    """Return the jobs of compilers other than Triton."""
    return () if candidate.load is None else candidate.load.jobs


def _why_failed(result: BuildResult | Exception) -> str | None:
    if isinstance(result, Exception):
        return f"does not compile: {describe_error(result)}"
    if result.deferred is not None:
        # It would compile as it is loaded, for a time that no budget could bound.
        return f"cannot be built ahead: {result.deferred}"
    return None


def _copy(job: BuildJob, source: Cache, destination: Cache) -> bool:
    """Return whether `destination` has the job's files afterwards."""
    record = job.record_name()
    if destination.holds(record):
        return True
    item = source.item(record)
    if item is None or not source.holds(record):
        return False
    try:
        files = {name: source.path(name).read_bytes() for name in item.files}
        destination.store_of(record).add(record, item.content, files)
    except OSError:
        # The job is then built again, and the warmup warns of a cache that it cannot write.
        return False
    return True
