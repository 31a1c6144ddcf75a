"""Do GPU work in a process that is replaced after a sticky CUDA error, a crash or a hang.

A service is an object whose methods take JSON values, and return or yield them. The caller keeps
the list of cases and their results, so a lost process costs only the call that it was running.
`worker_main.py` is the other side, and `messages.py` has the protocol.
"""

import json
import logging
import os
import signal
import socket
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import IO, Any

import torch

from glowplug.bench.messages import (
    AsyncLaunch,
    Done,
    Fault,
    Message,
    Request,
    Running,
    Value,
    decode,
    encode,
)

logger = logging.getLogger(__name__)

PROGRAM = "from glowplug.bench.worker_main import main; main()"
# For an interrupted process to remove its progress bar from the terminal.
_INTERRUPT_SECONDS = 2
# For the driver to let go of a process that has ended.
_EXIT_SECONDS = 10
_STDERR = 2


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
    """Calls the methods of a service, in this process or in another."""

    @abstractmethod
    def stream(self, method: str, /, **arguments: Any) -> Iterator[Any]:
        """Yield what a method of the service yields. It must be read to its end."""

    @abstractmethod
    def close(self) -> None:
        """End the worker's process, if it has one."""

    def call(self, method: str, /, **arguments: Any) -> Any:
        """Return what a method of the service returns."""
        (value,) = self.stream(method, **arguments)
        return value


def needs_own_process(device: torch.device) -> bool:
    return device.type == "cuda"


def start_worker(
    device: torch.device, service: Callable[..., object], settings: Mapping[str, Any]
) -> Worker:
    """Return a worker for `service(**settings)`. Work on the CPU stays in this process."""
    if needs_own_process(device):
        return WorkerProcess(service, settings)
    return LocalWorker(service(**settings))


class LocalWorker(Worker):
    """A service in this process."""

    def __init__(self, service: object) -> None:
        self._service = service

    def stream(self, method: str, /, **arguments: Any) -> Iterator[Any]:
        result = getattr(self._service, method)(**arguments)
        return result if isinstance(result, Iterator) else iter([result])

    def close(self) -> None:
        pass


class WorkerProcess(Worker):
    """A service in a process of its own.

    A call raises `WorkerLost` if the process ends. The next call starts a new one.

    service: a class or a function that the process can import by its name.
    environment: variables for the process, on top of this one's.
    log: the file, or its descriptor, for whatever the process prints.
    """

    def __init__(
        self,
        service: Callable[..., object],
        settings: Mapping[str, Any],
        *,
        environment: Mapping[str, str] | None = None,
        log: IO[str] | int = _STDERR,
    ) -> None:
        self._service_name = f"{service.__module__}:{service.__name__}"
        self._settings_json = json.dumps(settings)
        self._environment = dict(os.environ)
        if environment is not None:
            self._environment.update(environment)
        # The process must find the same modules as this one.
        self._environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        self._log = log
        self._start()

    def _start(self) -> None:
        self._socket, worker_socket = socket.socketpair()
        with worker_socket:
            descriptor = worker_socket.fileno()
            arguments = [str(descriptor), self._service_name, self._settings_json]
            self._process = subprocess.Popen(
                # -P keeps the current folder off the module path.
                [sys.executable, "-P", "-c", PROGRAM, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                env=self._environment,
                pass_fds=[descriptor],
                # A group of its own, so that its compilers can be ended with it.
                process_group=0,
            )
        self._reader = self._socket.makefile("rb")
        self._is_ready = False
        self._is_busy = False
        logger.debug("Started the worker process %d for %s", self._process.pid, self._service_name)

    @property
    def _is_closed(self) -> bool:
        return self._reader.closed

    def stream(self, method: str, /, **arguments: Any) -> Iterator[Any]:
        if self._is_closed:
            self._start()
        if not self._is_ready:
            self._wait_until_ready()
        self._is_busy = True
        # If the process has ended, reading finds that out.
        with suppress(ConnectionError):
            self._socket.sendall(encode(Request(method, arguments)))
        yield from self._receive_values()

    def _wait_until_ready(self) -> None:
        try:
            # A new worker says that it is ready with an answer that has no values.
            list(self._receive_values())
        except WorkerLost as loss:
            raise WorkerError(f"the worker process did not start: {loss}") from None
        self._is_ready = True

    def _receive_values(self) -> Iterator[Any]:
        """Yield the values of one call, and keep track of what a fault would be blamed on."""
        work = Running()
        async_launches: list[str] = []
        while True:
            match self._read_message():
                case Value(value=value):
                    yield value
                case Running() as new_work:
                    work = new_work
                case AsyncLaunch(variant=variant):
                    async_launches.append(variant)
                case Done(error=error):
                    self._is_busy = False
                    if error is not None:
                        raise WorkerError(error)
                    return
                case Fault(description=fault):
                    self._is_busy = False
                    self.close()
                    suspects = work.variants if work.name else list(dict.fromkeys(async_launches))
                    logger.info("Lost the worker process %d: %s", self._process.pid, fault)
                    raise WorkerLost(fault, work.name, suspects)

    def _read_message(self) -> Message:
        """Return the next message. A process that ends without a word gives a `Fault` too."""
        with suppress(ConnectionError):
            line = self._reader.readline()
            if line.endswith(b"\n"):
                return decode(line)
        self._wait_for_exit(_EXIT_SECONDS)
        return Fault(_describe_exit(self._process.returncode))

    def kill(self) -> None:
        """End the process and its children at once. Another thread may be inside a call."""
        if not self._is_closed:
            self._signal_group(signal.SIGKILL)

    def close(self) -> None:
        if self._is_closed:
            return
        try:
            if self._is_busy:
                self._signal_group(signal.SIGINT)
                self._wait_for_exit(_INTERRUPT_SECONDS)
        finally:
            self.kill()
            self._wait_for_exit(_EXIT_SECONDS)
            self._reader.close()
            self._socket.close()

    def _signal_group(self, number: signal.Signals) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def _wait_for_exit(self, seconds: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)


def _describe_exit(status: int | None) -> str:
    # `subprocess` reports death by a signal as the negative of its number.
    if status is not None and status < 0:
        return f"crash: the process got signal {-status} ({signal.strsignal(-status)})"
    return f"crash: the process ended with status {status}"
