"""Do GPU work in a process that is replaced after a sticky CUDA error, a crash or a hang.

A service is an object whose methods take JSON values, and return or yield them. The caller keeps
the list of cases and their results, so a lost process costs only the call that it was running.
`worker_main.py` is the other side.
"""

import json
import os
import signal
import socket
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch

PROGRAM = "from glowplug.bench.worker_main import main; main()"
# For a process to put the terminal back after Ctrl-C, and for the driver to let go of a killed one.
_TIDY_SECONDS = 2
_EXIT_SECONDS = 10


class WorkerError(RuntimeError):
    """The worker could not start, or its service raised an exception."""


class WorkerLost(Exception):
    """The process ended during a call. `variants` names the binaries that may be to blame."""

    def __init__(self, fault: str, running: str | None, variants: list[str]) -> None:
        if running is not None:
            fault += f", in {running}"
        elif variants:
            fault += f", after launches of {' and '.join(variants)}"
        super().__init__(fault)
        self.variants = variants


class Worker(ABC):
    @abstractmethod
    def stream(self, method: str, /, **arguments: Any) -> Iterator[Any]:
        """Yield what a method of the service yields. It must be read to its end."""

    @abstractmethod
    def close(self) -> None: ...

    def call(self, method: str, /, **arguments: Any) -> Any:
        """Return what a method of the service returns."""
        (value,) = self.stream(method, **arguments)
        return value


def needs_own_process(device: torch.device) -> bool:
    return device.type == "cuda"


def start_worker(
    device: torch.device, service: Callable[..., Any], settings: Mapping[str, Any]
) -> Worker:
    """Return a worker for `service(**settings)`. Work on the CPU stays in this process."""
    if needs_own_process(device):
        return WorkerProcess(service, settings)
    return LocalWorker(service(**settings))


class LocalWorker(Worker):
    def __init__(self, service: Any) -> None:
        self._service = service

    def stream(self, method: str, /, **arguments: Any) -> Iterator[Any]:
        result = getattr(self._service, method)(**arguments)
        return result if isinstance(result, Iterator) else iter([result])

    def close(self) -> None:
        pass


class WorkerProcess(Worker):
    """A call raises `WorkerLost` if the process ends. The next call starts a new one."""

    def __init__(
        self,
        service: Callable[..., Any],
        settings: Mapping[str, Any],
        environment: Mapping[str, str] | None = None,
        log: int = 2,
    ) -> None:
        """`log` is the file descriptor for whatever the process prints."""
        self._arguments = f"{service.__module__}:{service.__name__}", json.dumps(settings)
        path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        self._environment = {**os.environ, **(environment or {}), "PYTHONPATH": path}
        self._log = log
        self._start()

    def _start(self) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            # In a group of its own, so that its compilers can be ended with it.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", PROGRAM, str(theirs.fileno()), *self._arguments],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                env=self._environment,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        self._lines = self._socket.makefile("rb")
        self._is_ready = self._is_busy = False

    def stream(self, method: str, /, **arguments: Any) -> Iterator[Any]:
        if self._lines.closed:
            self._start()
        if not self._is_ready:
            try:
                list(self._answers())
            except WorkerLost as loss:
                raise WorkerError(f"the worker process did not start: {loss}") from None
            self._is_ready = True
        self._is_busy = True
        request = json.dumps({"method": method, "arguments": arguments})
        # If the process has ended, reading finds that out.
        with suppress(ConnectionError):
            self._socket.sendall(request.encode() + b"\n")
        yield from self._answers()

    def _answers(self) -> Iterator[Any]:
        """Yield the values of one call, and keep track of what a fault would be blamed on."""
        fault, running, variants, unwaited = None, None, [], []
        while fault is None and (message := self._read()) is not None:
            if "value" in message:
                yield message["value"]
            elif "running" in message:
                running, variants = message["running"], message["variants"]
            elif "unwaited" in message:
                unwaited.append(message["unwaited"])
            elif "fault" in message:
                fault = message["fault"]
            else:
                self._is_busy = False
                if message["error"] is not None:
                    raise WorkerError(message["error"])
                return
        self._is_busy = False
        if fault is None:
            self._wait(_EXIT_SECONDS)
            fault = _describe_exit(self._process.returncode)
        self.close()
        raise WorkerLost(fault, running, variants if running else list(dict.fromkeys(unwaited)))

    def _read(self) -> dict[str, Any] | None:
        """Return the next message, or None if the process has ended."""
        with suppress(ConnectionError):
            if (line := self._lines.readline()).endswith(b"\n"):
                return json.loads(line)
        return None

    def kill(self) -> None:
        """End the process and its children at once. Another thread may be inside a call."""
        if not self._lines.closed:
            self._signal(signal.SIGKILL)

    def close(self) -> None:
        if self._lines.closed:
            return
        try:
            if self._is_busy:
                self._signal(signal.SIGINT)
                self._wait(_TIDY_SECONDS)
        finally:
            self.kill()
            self._wait(_EXIT_SECONDS)
            self._lines.close()
            self._socket.close()

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def _wait(self, seconds: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)


def _describe_exit(status: int | None) -> str:
    if status is not None and status < 0:
        return f"crash: the process got signal {-status} ({signal.strsignal(-status)})"
    return f"crash: the process ended with status {status}"
