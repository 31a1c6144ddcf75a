"""Start, reuse and replace the processes that run `worker.py`."""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from queue import Empty, SimpleQueue
from tempfile import TemporaryFile
from typing import Any

from glowplug.backends.b12x.cache import VARIABLE
from glowplug.target import Target

# A worker that dies, as for lack of memory, is replaced this many times in all.
_MAX_RESTARTS = 2


class Worker:
    """One process, which poses as GPU number `device_index` and builds into `folder`."""

    def __init__(self, target: Target, device_index: int, folder: Path) -> None:
        program = [sys.executable, "-P", "-m", f"{__package__}.worker"]
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
            "CUDA_VISIBLE_DEVICES": "",
            VARIABLE: str(folder),
        }
        self._log = TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [*program, json.dumps(asdict(target)), str(device_index)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=environment,
            bufsize=0,
        )

    def ask(self, job: dict[str, Any]) -> dict[str, Any]:
        """Send a job and wait for its answer. That has the key "error" if the job failed."""
        process = self._process
        assert process.stdin is not None
        assert process.stdout is not None
        # If the process has died, the lines below say why.
        with suppress(OSError):
            process.stdin.write(json.dumps(job).encode() + b"\n")
        for line in process.stdout:
            # Whatever Python printed as it started is no answer.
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


class WorkerPool:
    """Up to `size` live workers, each started when it is first needed."""

    def __init__(self, target: Target, device_index: int, folder: Path, size: int) -> None:
        self._worker_arguments = target, device_index, folder
        self._size = size
        self._started: list[Worker] = []
        self._idle: SimpleQueue[Worker] = SimpleQueue()
        self._lock = threading.Lock()
        self._closed = False

    @contextmanager
    def borrow(self) -> Iterator[Worker]:
        worker = self._take()
        yield worker
        if worker.is_alive():
            self._idle.put(worker)

    def _take(self) -> Worker:
        while True:
            with self._lock:
                num_alive = len([worker for worker in self._started if worker.is_alive()])
                num_dead = len(self._started) - num_alive
                may_start = num_dead <= _MAX_RESTARTS and not self._closed
                if self._idle.empty() and num_alive < self._size and may_start:
                    self._started.append(Worker(*self._worker_arguments))
                    return self._started[-1]
                if num_alive == 0:
                    # Asked for a job, a dead worker answers with the cause of its death.
                    return self._started[-1]
            with suppress(Empty):
                return self._idle.get(timeout=0.1)

    def close(self) -> None:
        """Kill the workers. On Ctrl-C, a compile that has begun could take many seconds more."""
        with self._lock:
            self._closed = True
            for worker in self._started:
                worker.kill()
        for worker in self._started:
            worker.close()
