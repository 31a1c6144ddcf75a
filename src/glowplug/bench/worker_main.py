"""The program of a worker process, which `workers.py` starts.

Both sides write lines of JSON to one socket. A request names a `method` and its `arguments`. The
answer is any number of `value` messages, and then an `error` message, which is null after success.
In between come the messages of `faults.py`.
"""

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
from typing import Any, NoReturn

from glowplug._util.text import printable
from glowplug.bench import faults
from glowplug.bench.results import reason
from glowplug.bench.workers import LocalWorker
from glowplug.jit.isolation import abandon_compiles


class _Connection:
    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._lock = threading.Lock()
        self.requests: SimpleQueue[dict[str, Any]] = SimpleQueue()
        threading.Thread(target=self._read, daemon=True).start()

    def send(self, message: dict[str, Any]) -> None:
        line = json.dumps(message).encode() + b"\n"
        with self._lock, suppress(ConnectionError):
            self._socket.sendall(line)

    def _read(self) -> None:
        """In a thread, so that even a busy worker notices at once that its parent was killed."""
        with suppress(ConnectionError):
            for line in self._socket.makefile("rb"):
                self.requests.put(json.loads(line))
        _exit()


_connection: _Connection


def main() -> NoReturn:
    global _connection
    descriptor, service, settings = sys.argv[1:]
    _connection = _Connection(int(descriptor))
    faults.start_reporting(_connection.send)
    warnings.showwarning = _show_warning
    try:
        serve(pkgutil.resolve_name(service)(**json.loads(settings)))
    except Exception as error:
        _connection.send({"fault": reason(error)})
    except KeyboardInterrupt:
        pass
    _exit()


def serve(service: Any) -> NoReturn:
    """Say that the worker is ready, and answer requests until the parent ends it."""
    worker = LocalWorker(service)
    _connection.send({"error": None})
    with suppress(KeyboardInterrupt):
        while True:
            request, failure = _connection.requests.get(), None
            try:
                for value in worker.stream(request["method"], **request["arguments"]):
                    # The service may have taken a sticky error for an ordinary failure.
                    faults.check_device()
                    _connection.send({"value": value})
            except Exception as error:
                faults.check_device()
                failure = reason(error)
            _connection.send({"error": failure})
    _exit()


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(printable(f"warning: {message}"), file=sys.stderr)


def _exit() -> NoReturn:
    """End this process and its children, which are its process group."""
    abandon_compiles()
    os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(1)
