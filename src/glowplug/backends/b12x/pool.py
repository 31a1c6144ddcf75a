"""Build b12x's binaries in worker processes. Needs no GPU.

b12x compiles in Python, so threads would only take turns.
"""

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from queue import Empty, SimpleQueue
from tempfile import TemporaryFile
from typing import Any, NamedTuple

from glowplug._util.threads import in_parallel
from glowplug.backends.b12x.cache import VARIABLE, read_receipt, write_receipt
from glowplug.jit.runtime import Runtime
from glowplug.ops import MoeSpec, Spec
from glowplug.target import Target

MAX_WORKERS = 8
# Each worker holds torch and CUTLASS.
WORKER_BYTES = 3 * 2**29
# A worker that dies, as for lack of memory, is replaced this many times in all.
_MAX_RESTARTS = 2


class Gpu(NamedTuple):
    """The device's number is part of the key of b12x's attention and 16-bit MoE binaries."""

    target: Target
    number: int

    @classmethod
    def of(cls, runtime: Runtime, spec: Spec) -> "Gpu":
        numbered = spec.op == "attention" or (isinstance(spec, MoeSpec) and spec.why_16_bit)
        return cls(runtime.target, (runtime.device.index or 0) if numbered else 0)


@dataclass(frozen=True)
class Job:
    gpu: Gpu
    spec: Spec
    bucket: tuple[int, ...]

    def to_dict(self) -> dict[str, Any]:
        # b12x's binaries depend on the card's architecture and SM count, not on its name.
        gpu = asdict(replace(self.gpu.target, name="")), self.gpu.number
        return {"gpu": gpu, "op": self.spec.op, "spec": self.spec.to_dict(), "bucket": self.bucket}

    @property
    def name(self) -> str:
        return f"{self.spec} {[size for size in self.bucket if size]}"

    @property
    def about(self) -> dict[str, Any]:
        return {"name": self.name, "arch": self.gpu.target.arch, "sms": self.gpu.target.sm_count}


@dataclass(frozen=True)
class Outcome:
    """`binaries` maps files to kernel names. With an `error`, the bucket is left to the GPU."""

    binaries: dict[str, str] = field(default_factory=dict)
    compiled: Sequence[str] = ()
    scratch_bytes: int = 0
    seconds: float = 0.0
    error: str | None = None


class _Worker:
    def __init__(self, gpu: Gpu, folder: Path) -> None:
        arguments = json.dumps(asdict(gpu.target)), str(gpu.number)
        command = sys.executable, "-P", "-m", f"{__package__}.worker", *arguments
        path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        self._log = TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={
                **os.environ,
                "PYTHONPATH": path,
                "CUDA_VISIBLE_DEVICES": "",
                VARIABLE: str(folder),
            },
            bufsize=0,
        )

    def ask(self, job: dict[str, Any]) -> dict[str, Any]:
        process = self._process
        assert process.stdin is not None
        assert process.stdout is not None
        with suppress(OSError):
            process.stdin.write(json.dumps(job).encode() + b"\n")
        # Whatever the interpreter printed as it started is no answer.
        for line in process.stdout:
            if line.startswith((b'{"binaries"', b'{"error"')):
                return json.loads(line)
        status = process.wait()
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines() or ["no message"]
        return {"error": f"its compile worker ended with status {status}: {lines[-1]:.300}"}

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        with self._process, self._log:
            self.kill()


def build(
    jobs: Sequence[Job], workers: int, folder: Path, cancelled: threading.Event
) -> Iterator[tuple[Job, Outcome]]:
    """Yield each job's outcome as it is known. Jobs are started in order."""
    missing: dict[Gpu, list[Job]] = {}
    for job in jobs:
        if answer := read_receipt(folder, job.to_dict()):
            yield job, Outcome(**answer)
        else:
            missing.setdefault(job.gpu, []).append(job)
    for gpu, group in missing.items():
        yield from _build_for(gpu, group, min(workers, MAX_WORKERS), folder, cancelled)


def _build_for(
    gpu: Gpu, jobs: list[Job], workers: int, folder: Path, cancelled: threading.Event
) -> Iterator[tuple[Job, Outcome]]:
    started: list[_Worker] = []
    idle: SimpleQueue[_Worker] = SimpleQueue()
    lock, stopping = threading.Lock(), threading.Event()

    def take() -> _Worker:
        """Return an idle worker or a new one. If all are dead, one of them gives the reason."""
        while True:
            with lock:
                alive = sum(worker.is_alive() for worker in started)
                may_start = len(started) - alive <= _MAX_RESTARTS and not stopping.is_set()
                if idle.empty() and alive < workers and may_start:
                    started.append(_Worker(gpu, folder))
                    return started[-1]
                if not alive:
                    return started[-1]
            with suppress(Empty):
                return idle.get(timeout=0.1)

    def run(job: Job, _: bool) -> Outcome:
        try:
            worker = take()
        except OSError as error:
            return Outcome(error=f"its compile worker cannot start: {error}")
        start = time.perf_counter()
        answer = worker.ask(job.to_dict())
        if worker.is_alive():
            idle.put(worker)
        if "error" not in answer:
            write_receipt(folder, job.to_dict(), answer, job.about)
        return Outcome(**answer, seconds=time.perf_counter() - start)

    try:
        with closing(in_parallel(run, jobs, workers, cancelled)) as outcomes:
            for job, outcome in outcomes:
                yield (
                    job,
                    Outcome(error=f"{outcome!r:.300}")
                    if isinstance(outcome, Exception)
                    else outcome,
                )
    finally:
        # On Ctrl-C, a compile that has begun could take many seconds more.
        with lock:
            stopping.set()
            for worker in started:
                worker.kill()
        for worker in started:
            worker.close()
