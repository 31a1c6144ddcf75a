"""Inside a worker process: notice a sticky CUDA error or a hang, and say what was running.

After an illegal access, every later CUDA call of the process fails, and a kernel that hangs cannot
be stopped. So the worker tells its parent and exits. It also announces work before starting it,
since a crash leaves no time to say anything. `workers.py` is the parent's side.
"""

import faulthandler
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NoReturn

import torch

from glowplug.bench.messages import AsyncLaunch, Fault, Message, Running
from glowplug.jit.isolation import abandon_compiles

# Once the main thread has made no progress for STILL_SECONDS, the GPU has HANG_SECONDS to finish.
STILL_SECONDS = 5.0
HANG_SECONDS = 25.0
_SAMPLES_WHILE_STILL = 10
# The limit on a call that holds the GIL, during which the watchdog thread cannot run.
_GIL_SECONDS = 300
_STDERR = 2

# Sends a message to the parent. None outside a worker process.
_send: Callable[[Message], None] | None = None
_current_work = Running()
# The number of times that `check_device` has found the GPU healthy.
_checks_passed = 0


def start_reporting(send: Callable[[Message], None]) -> None:
    """Make this process a worker: from now on, a fault is passed to `send` and ends it."""
    global _send
    _send = send
    # A copy, since pytest redirects the original.
    stderr = os.dup(_STDERR)
    faulthandler.enable(stderr)
    threading.Thread(target=_watch_for_hangs, args=(stderr,), daemon=True).start()


def synchronize() -> None:
    """Wait for the GPU, if this process has used one."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def can_synchronize() -> bool:
    """Waiting is an error during graph capture, and where the caller has forbidden it."""
    if not torch.cuda.is_initialized():
        return True
    return not (torch.cuda.is_current_stream_capturing() or torch.cuda.get_sync_debug_mode())


def check_device() -> None:
    """Wait for the GPU. A sticky error ends a worker process, and is raised in any other."""
    global _checks_passed
    try:
        synchronize()
    except RuntimeError as error:
        if _send is None:
            raise
        # The other lines are torch's general advice on debugging.
        first_line = str(error).strip().partition("\n")[0]
        _report_and_exit(first_line)
    _checks_passed += 1


@contextmanager
def running(name: str, variants: Sequence[str] = ()) -> Iterator[None]:
    """Blame `name`, and the binaries named in `variants`, for a fault in the block's work.

    CUDA reports errors late, so this waits for the GPU at both ends of the block.
    """
    check_device()
    outer_work = _current_work
    _announce(Running(name, list(variants)))
    try:
        yield
    finally:
        check_device()
        _announce(outer_work)


def note_async_launch(variant: str) -> None:
    """Name a binary that is launched with no wait, and so is a suspect for any later fault."""
    if _send is not None:
        _send(AsyncLaunch(variant))


def _announce(work: Running) -> None:
    global _current_work
    _current_work = work
    if _send is not None:
        _send(work)


def _report_and_exit(description: str) -> NoReturn:
    assert _send is not None
    _send(Fault(description))
    abandon_compiles()
    # An orderly exit would call CUDA again.
    os._exit(1)


def _watch_for_hangs(stderr: int) -> NoReturn:
    """End the process once both its main thread and the GPU are stuck.

    A main thread that makes no progress may only be compiling, so the GPU is asked too. It is not
    asked sooner, since waiting for it from this thread would break a graph capture.
    """
    while True:
        position = _wait_until_main_thread_is_still(stderr)
        if not _device_finishes_in_time() and _main_thread_position() == position:
            faulthandler.dump_traceback(stderr)
            _report_and_exit(f"hang: the GPU did not finish within {HANG_SECONDS:g} s")


def _wait_until_main_thread_is_still(stderr: int) -> tuple[object, ...]:
    """Return the main thread's position once it has stayed there for `STILL_SECONDS`."""
    position = _main_thread_position()
    unchanged_samples = 0
    while unchanged_samples < _SAMPLES_WHILE_STILL:
        # Each call restarts faulthandler's timer, so it fires only if this thread cannot run.
        faulthandler.dump_traceback_later(_GIL_SECONDS, exit=True, file=stderr)
        time.sleep(STILL_SECONDS / _SAMPLES_WHILE_STILL)
        latest = _main_thread_position()
        if latest == position:
            unchanged_samples += 1
        else:
            position = latest
            unchanged_samples = 0
    return position


def _main_thread_position() -> tuple[object, ...]:
    """Return a value that changes as the main thread advances, to compare with an earlier one.

    It holds the current bytecode instruction but not the frame, which would keep tensors alive.
    """
    thread_id = threading.main_thread().ident
    assert thread_id is not None
    frame = sys._current_frames()[thread_id]
    return _checks_passed, frame.f_code, frame.f_lasti


def _device_finishes_in_time() -> bool:
    def wait() -> None:
        # The main thread will meet the same error, and report it.
        with suppress(RuntimeError):
            synchronize()

    waiter = threading.Thread(target=wait, daemon=True)
    waiter.start()
    waiter.join(HANG_SECONDS)
    return not waiter.is_alive()
