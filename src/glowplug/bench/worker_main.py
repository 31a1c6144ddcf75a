"""The program of a worker process, which `workers.py` starts. `messages.py` has the protocol."""

import json
import os
import pkgutil
import signal
import socket
import sys
import threading
import warnings
from contextlib import suppress
from queue import SimpleQueue
from typing import NoReturn

from glowplug._util.text import printable
from glowplug.bench import faults
from glowplug.bench.messages import Done, Fault, Message, Request, Value, decode, encode
from glowplug.bench.results import reason
from glowplug.bench.workers import LocalWorker
from glowplug.jit.isolation import abandon_compiles


class _Connection:
    """The worker's end of the socket. Any thread may send."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        # A child that held it open would hide this process's death from the parent.
        self._socket.set_inheritable(False)
        self._send_lock = threading.Lock()
        self._requests: SimpleQueue[Request] = SimpleQueue()
        # A thread reads, so that even a busy worker notices at once that its parent is gone.
        threading.Thread(target=self._read_until_closed, daemon=True).start()

    def send(self, message: Message) -> None:
        line = encode(message)
        with self._send_lock, suppress(ConnectionError):
            self._socket.sendall(line)

    def next_request(self) -> Request:
        return self._requests.get()

    def _read_until_closed(self) -> NoReturn:
        with suppress(ConnectionError):
            for line in self._socket.makefile("rb"):
                request = decode(line)
                assert isinstance(request, Request)
                self._requests.put(request)
        _exit()


# Set by `main`.
_connection: _Connection


def main() -> NoReturn:
    """The command line gives a socket's descriptor, a service's name and its settings as JSON."""
    global _connection
    descriptor, service_name, settings = sys.argv[1:]
    _connection = _Connection(int(descriptor))
    faults.start_reporting(_connection.send)
    warnings.showwarning = _show_warning
    try:
        make_service = pkgutil.resolve_name(service_name)
        serve(make_service(**json.loads(settings)))
    except Exception as error:
        _connection.send(Fault(reason(error)))
    except KeyboardInterrupt:
        pass
    _exit()


def serve(service: object) -> NoReturn:
    """Say that the worker is ready, and answer requests until the parent ends it."""
    worker = LocalWorker(service)
    _connection.send(Done())
    with suppress(KeyboardInterrupt):
        while True:
            _answer(worker, _connection.next_request())
    _exit()


def _answer(worker: LocalWorker, request: Request) -> None:
    try:
        for value in worker.stream(request.method, **request.arguments):
            # The service may have taken a sticky error for an ordinary failure.
            faults.check_device()
            _connection.send(Value(value))
    except Exception as error:
        faults.check_device()
        _connection.send(Done(error=reason(error)))
    else:
        _connection.send(Done())


def _show_warning(message: Warning | str, *location: object, **keywords: object) -> None:
    print(printable(f"warning: {message}"), file=sys.stderr)


def _exit() -> NoReturn:
    """End this process and its children, which are its process group."""
    abandon_compiles()
    os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(1)
