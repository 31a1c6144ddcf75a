"""Make `os.fork` wait until our threads are between jobs.

A forked child has only the thread that forked. A lock that another thread held stays locked there
for good, and a module that it was importing stays half made. Warmup's threads take many locks that
we cannot reset, in Python's imports and inside Triton's compiler, so no fork may happen meanwhile.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module

# After this long a fork goes ahead, since a user's unit may be waiting for the thread that forks.
_FORK_WAIT_SECONDS = 60


class _Gate:
    """A fork waits for the threads that are working, and no thread begins work meanwhile."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        # Both hold thread ids.
        self._working: set[int] = set()
        self._forking: set[int] = set()

    def begin_work(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._forking)
            self._working.add(threading.get_ident())

    def end_work(self) -> None:
        with self._changed:
            self._working.discard(threading.get_ident())
            self._changed.notify_all()

    def is_working(self) -> bool:
        return threading.get_ident() in self._working

    def before_fork(self) -> None:
        with self._changed:
            self._forking.add(threading.get_ident())
            self._changed.notify_all()
            # A working thread may fork too, and must not wait for itself.
            self._changed.wait_for(lambda: self._working <= self._forking, _FORK_WAIT_SECONDS)

    def after_fork_in_parent(self) -> None:
        with self._changed:
            self._forking.discard(threading.get_ident())
            self._changed.notify_all()

    def after_fork_in_child(self) -> None:
        self._changed = threading.Condition()
        self._working &= {threading.get_ident()}
        self._forking.clear()


_gate = _Gate()


@cache
def watch_forks() -> None:
    """Install the hooks of `os.fork`. Call this before starting a thread that delays forks."""
    # Hooks run newest first. Ours must run before filelock's, which stops every thread that takes
    # or releases a file lock, so that it would never end its job.
    import_module("filelock")
    os.register_at_fork(
        before=_gate.before_fork,
        after_in_parent=_gate.after_fork_in_parent,
        after_in_child=_gate.after_fork_in_child,
    )


@contextmanager
def delaying_forks() -> Iterator[None]:
    """Make other threads' forks wait for the end of the block, or for an `allowing_forks` in it."""
    _gate.begin_work()
    try:
        yield
    finally:
        _gate.end_work()


@contextmanager
def allowing_forks() -> Iterator[None]:
    """Let forks happen during a wait, in which this thread holds no lock that a child needs."""
    was_working = _gate.is_working()
    if was_working:
        _gate.end_work()
    try:
        yield
    finally:
        if was_working:
            _gate.begin_work()


def pause_for_forks() -> None:
    """Let a fork that is waiting happen now. Call this between two jobs."""
    with allowing_forks():
        pass
