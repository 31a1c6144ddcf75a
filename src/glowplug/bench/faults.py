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
from typing import Any, NoReturn

import torch

from glowplug.jit.isolation import abandon_compiles

# Once the main thread has stood still for STILL_SECONDS, the GPU has HANG_SECONDS to finish.
STILL_SECONDS = 5.0
HANG_SECONDS = 25.0
# The limit on a call that holds the GIL, during which the watchdog thread cannot run.
_GIL_SECONDS = 300
_SAMPLES_WHILE_STILL = 10

Message = dict[str, Any]

# None outside a worker process.
_send: Callable[[Message], None] | None = None
_running: Message = {"running": None, "variants": []}
_checks_passed = 0


def start_reporting(send: Callable[[Message], None]) -> None:
    """Make this process a worker, which a fault ends."""
    global _send
    _send = send
    # A copy, since pytest redirects the original.
    stderr = os.dup(2)
    faulthandler.enable(stderr)
    threading.Thread(target=_watch_for_hangs, args=(stderr,), daemon=True).start()


def synchronize() -> None:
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
        _exit_with(str(error).strip().partition("\n")[0])
    _checks_passed += 1


@contextmanager
def running(name: str, variants: Sequence[str] = ()) -> Iterator[None]:
    """Blame `name`, and the binaries named in `variants`, for a fault in the block's work.

    CUDA reports errors late, so this waits for the GPU at both ends of the block.
    """
    check_device()
    outer = _running
    _announce({"running": name, "variants": list(variants)})
    try:
        yield
    finally:
        check_device()
        _announce(outer)


def note_unwaited(variant: str) -> None:
    """Name a binary that is launched with no wait, and so is a suspect for any later fault."""
    if _send is not None:
        _send({"unwaited": variant})


def _announce(message: Message) -> None:
    global _running
    _running = message
    if _send is not None:
        _send(message)


def _exit_with(fault: str) -> NoReturn:
    assert _send is not None
    _send({"fault": fault})
    abandon_compiles()
    # An orderly exit would call CUDA again.
    os._exit(1)


def _watch_for_hangs(stderr: int) -> None:
    """A main thread that stands still may be compiling. It hangs only if the GPU stays busy too.

    The GPU is not asked sooner, since waiting for it from here would break a graph capture.
    """
    last_position, samples = None, 0
    while True:
        faulthandler.dump_traceback_later(_GIL_SECONDS, exit=True, file=stderr)
        time.sleep(STILL_SECONDS / _SAMPLES_WHILE_STILL)
        position = _main_thread_position()
        samples = samples + 1 if position == last_position else 0
        last_position = position
        if samples == _SAMPLES_WHILE_STILL:
            if not _device_finishes() and _main_thread_position() == position:
                faulthandler.dump_traceback(stderr)
                _exit_with(f"hang: the GPU did not finish within {HANG_SECONDS:g} s")
            samples = 0


def _main_thread_position() -> tuple[object, ...]:
    """Return what changes as the main thread advances. A frame itself would keep tensors alive."""
    frame = sys._current_frames()[threading.main_thread().ident or 0]
    return _checks_passed, frame.f_code, frame.f_lasti


def _device_finishes() -> bool:
    def wait() -> None:
        # The main thread will meet the same error.
        with suppress(RuntimeError):
            synchronize()

    waiter = threading.Thread(target=wait, daemon=True)
    waiter.start()
    waiter.join(HANG_SECONDS)
    return not waiter.is_alive()
