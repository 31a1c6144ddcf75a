"""Work on threads that a caller can walk away from."""

import atexit
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import CancelledError
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_EXIT_SECONDS = 30
_running: dict[threading.Thread, threading.Event] = {}


class Busy(Exception):
    """Another process is doing this work, so it is best put off."""


def start_thread(run: Callable[[], object], stop: threading.Event) -> threading.Thread:
    """When the process exits, `stop` is set and the thread is waited for.

    A standard pool would first finish all of its queue, and a bare daemon thread could crash in
    the compiler while its libraries are unloaded.
    """

    def main() -> None:
        try:
            run()
        finally:
            _running.pop(thread, None)

    thread = threading.Thread(target=main, name="glowplug-warmup", daemon=True)
    _running[thread] = stop
    thread.start()
    return thread


@atexit.register
def _stop_all() -> None:
    for stop in list(_running.values()):
        stop.set()
    for thread in list(_running):
        if thread.is_alive():
            # One that waits for other ranks might never end.
            thread.join(_EXIT_SECONDS)


def in_parallel(
    work: Callable[[T, bool], R], items: Iterable[T], jobs: int, cancelled: threading.Event
) -> Generator[tuple[T, R | Exception], None, None]:
    """Yield each item with its result or error. Items are begun in order.

    One whose `work(item, False)` raises `Busy` comes again after the others, as `work(item, True)`.
    On Ctrl-C or `cancelled`, this ends at once, and the items that have begun run on.
    """
    waiting: SimpleQueue[tuple[T, bool]] = SimpleQueue()
    finished: SimpleQueue[tuple[T, R | Exception]] = SimpleQueue()
    stop = threading.Event()
    for item in items:
        waiting.put((item, False))

    def serve() -> None:
        with suppress(Empty):
            while not (stop.is_set() or cancelled.is_set()):
                item, again = waiting.get_nowait()
                try:
                    finished.put((item, work(item, again)))
                except Busy:
                    waiting.put((item, True))
                except Exception as error:
                    finished.put((item, error))
                except BaseException as error:
                    finished.put((item, RuntimeError(repr(error))))

    left = waiting.qsize()
    try:
        for _ in range(min(jobs, left)):
            start_thread(serve, stop)
        while left:
            if cancelled.is_set() or stop.is_set():
                raise CancelledError("the warmup was cancelled")
            try:
                outcome = finished.get(timeout=0.05)
            except Empty:
                continue
            left -= 1
            yield outcome
    finally:
        stop.set()
