"""Threads for compiling, which do not hold up Ctrl-C or the end of the process."""

import atexit
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import CancelledError
from queue import Empty, SimpleQueue
from typing import TypeVar

from glowplug._util.forks import allowing_forks, delaying_forks, pause_for_forks, watch_forks

Item = TypeVar("Item")
Result = TypeVar("Result")

# How long the end of the process waits for a thread. One that waits for other ranks may never end.
_EXIT_SECONDS = 30
_CANCEL_POLL_SECONDS = 0.05
# Each running thread, with the event that asks it to stop.
_running: dict[threading.Thread, threading.Event] = {}


class Busy(Exception):
    """Another process is doing this work, so it is best put off."""


def start_thread(run: Callable[[], object], stop: threading.Event) -> threading.Thread:
    """Call `run` on a new thread. When the process exits, it sets `stop` and waits for the thread.

    A `ThreadPoolExecutor` would first finish all of its queue, and a plain daemon thread could
    crash in the compiler while its libraries are unloaded.

    `os.fork` waits for `run` to end, to enter `allowing_forks` or to call `pause_for_forks`.
    """

    def main() -> None:
        try:
            with delaying_forks():
                run()
        finally:
            _running.pop(thread, None)

    watch_forks()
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
            thread.join(_EXIT_SECONDS)


def in_parallel(
    work: Callable[[Item, bool], Result],
    items: Iterable[Item],
    num_threads: int,
    cancelled: threading.Event,
) -> Generator[tuple[Item, Result | Exception], None, None]:
    """Call `work(item, wait)` for the items in order, and yield each with its result or its error.

    `wait` is False at first. If `work` then raises `Busy`, the item goes to the back of the queue,
    and is tried again with `wait` set.

    On Ctrl-C or `cancelled`, this ends at once. The items that have begun run on in the background.
    """
    queued: SimpleQueue[tuple[Item, bool]] = SimpleQueue()
    finished: SimpleQueue[tuple[Item, Result | Exception]] = SimpleQueue()
    stop = threading.Event()
    for item in items:
        queued.put((item, False))

    def take_items() -> None:
        while not (stop.is_set() or cancelled.is_set()):
            pause_for_forks()
            try:
                item, wait = queued.get_nowait()
            except Empty:
                return
            try:
                finished.put((item, work(item, wait)))
            except Busy:
                queued.put((item, True))
            except Exception as error:
                finished.put((item, error))
            except BaseException as error:
                # Such as `SystemExit`. The caller must get an answer for every item.
                finished.put((item, RuntimeError(repr(error))))

    num_unfinished = queued.qsize()
    try:
        for _ in range(min(num_threads, num_unfinished)):
            start_thread(take_items, stop)
        while num_unfinished:
            if cancelled.is_set() or stop.is_set():
                raise CancelledError("the warmup was cancelled")
            try:
                with allowing_forks():
                    outcome = finished.get(timeout=_CANCEL_POLL_SECONDS)
            except Empty:
                continue
            num_unfinished -= 1
            yield outcome
    finally:
        stop.set()
