"""b12x's build jobs, which run in worker processes. Needs no GPU.

b12x compiles in Python, so threads would only take turns.
"""

import time
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from glowplug._util.counters import count
from glowplug._util.resources import default_jobs
from glowplug._util.threads import in_parallel
from glowplug.backends.b12x.cache import B12xStore, read_receipt, receipt_name, write_receipt
from glowplug.backends.b12x.processes import WorkerPool
from glowplug.cache.base import BuildContext, BuildJob, BuildResult
from glowplug.jit.runtime import Runtime
from glowplug.ops import AttentionSpec, LatentAttentionSpec, MoeSpec, Spec
from glowplug.target import Target

MAX_WORKERS = 8
# Each worker holds torch and CUTLASS.
WORKER_BYTES = 3 * 2**29


class Gpu(NamedTuple):
    """What b12x builds for. `number` is the device's index."""

    target: Target
    number: int

    @classmethod
    def of(cls, runtime: Runtime, spec: Spec) -> "Gpu":
        """The index is part of the key only of b12x's attention and 16-bit MoE binaries."""
        is_16_bit_moe = isinstance(spec, MoeSpec) and spec.why_16_bit is not None
        if isinstance(spec, AttentionSpec | LatentAttentionSpec) or is_16_bit_moe:
            return cls(runtime.target, runtime.device.index or 0)
        return cls(runtime.target, 0)


@dataclass(frozen=True)
class BucketJob(BuildJob):
    """Build the binaries of one bucket. Which those are is known only afterwards."""

    store_type = B12xStore
    plural = "b12x buckets"

    gpu: Gpu
    spec: Spec
    bucket: tuple[int, ...]

    @property
    def name(self) -> str:
        return f"{self.spec} {[size for size in self.bucket if size]}"

    @property
    def arch(self) -> int:
        return self.gpu.target.arch

    def to_dict(self) -> dict[str, Any]:
        """Return what a worker is sent, which is also what keys the receipt."""
        # b12x's binaries depend on the card's architecture and SM count, not on its name.
        gpu = asdict(replace(self.gpu.target, name="")), self.gpu.number
        return {"gpu": gpu, "op": self.spec.op, "spec": self.spec.to_dict(), "bucket": self.bucket}

    def record_name(self) -> str:
        return f"{B12xStore.prefix}/{receipt_name(self.to_dict())}"

    def build(self, store: B12xStore, wait: bool) -> BuildResult:
        """Build this job alone. `build_all` is quicker, since it keeps its workers."""
        with closing(WorkerPool(*self.gpu, store.folder, size=1)) as workers:
            return self._from_receipt(store.folder) or self._ask(workers, store.folder)

    def load(self, store: B12xStore) -> None:
        """b12x loads a bucket when the plan tries it out, and compiles whatever is missing."""

    @classmethod
    def build_all(
        cls, jobs: Sequence["BucketJob"], context: BuildContext
    ) -> Iterator[tuple["BucketJob", BuildResult]]:
        binaries: set[Hashable] = set()
        compiled: set[Hashable] = set()
        for job, result in build(jobs, context):
            binaries.update(result.binaries)
            compiled.update(result.compiled)
            if result.compiled:
                count("compile_seconds", result.seconds)
            yield job, result
        for binary in binaries - context.counted:
            count("binaries_compiled" if binary in compiled else "binaries_from_cache")

    def _from_receipt(self, folder: Path) -> BuildResult | None:
        answer = read_receipt(folder, self.to_dict())
        return None if answer is None else _to_result(answer, seconds=0.0)

    def _ask(self, workers: WorkerPool, folder: Path) -> BuildResult:
        try:
            with workers.borrow() as worker:
                start = time.perf_counter()
                answer = worker.ask(self.to_dict())
        except OSError as error:
            return BuildResult(deferred=f"its compile worker cannot start: {error}")
        seconds = time.perf_counter() - start
        if "error" in answer:
            return BuildResult(deferred=answer["error"], seconds=seconds)
        about = {"name": self.name, "arch": self.arch, "sms": self.gpu.target.sm_count}
        write_receipt(folder, self.to_dict(), answer, about)
        return _to_result(answer, seconds)


def _to_result(answer: dict[str, Any], seconds: float) -> BuildResult:
    """A worker's answer identifies each binary by its path, whose stem is b12x's key."""
    return BuildResult(
        binaries={
            path: f"{kernel}[{Path(path).stem:.12}]" for path, kernel in answer["binaries"].items()
        },
        compiled=set(answer["compiled"]),
        seconds=seconds,
        scratch_bytes=answer["scratch_bytes"],
    )


def build(
    jobs: Sequence[BucketJob], context: BuildContext
) -> Iterator[tuple[BucketJob, BuildResult]]:
    """Yield each job's result as it is known. One that fails is left to the GPU, not raised."""
    missing: dict[Gpu, list[BucketJob]] = defaultdict(list)
    for job in jobs:
        result = job._from_receipt(context.store.folder)
        if result is None:
            missing[job.gpu].append(job)
        else:
            yield job, result
    # A worker poses as one GPU for its whole life.
    for gpu, jobs_for_gpu in missing.items():
        yield from _build_for(gpu, jobs_for_gpu, context)


def _build_for(
    gpu: Gpu, jobs: Sequence[BucketJob], context: BuildContext
) -> Iterator[tuple[BucketJob, BuildResult]]:
    folder = context.store.folder
    size = min(context.workers or default_jobs(WORKER_BYTES), MAX_WORKERS)
    workers = WorkerPool(gpu.target, gpu.number, folder, size)

    def ask(job: BucketJob, wait: bool) -> BuildResult:
        return job._ask(workers, folder)

    with closing(workers), closing(in_parallel(ask, jobs, size, context.cancelled)) as results:
        for job, result in results:
            if isinstance(result, Exception):
                result = BuildResult(deferred=f"{result!r:.300}")
            yield job, result
