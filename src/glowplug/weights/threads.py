"""Find other threads that are in the middle of a model's `forward`.

This looks at the threads' stacks. A lock or a counter would cost time in every call of every
layer, and hooks on the model would keep its steps out of CUDA graphs.
"""

import sys
import threading
from types import FrameType

from torch import nn

# torch's `_call_impl` is on the stack even where `forward` has been replaced by another callable.
_RUNNING_METHODS = ("_call_impl", "forward", "generate")


def check_no_other_thread_runs(model: nn.Module) -> None:
    """Raise `RuntimeError` if another thread is running `model`, or any module of it."""
    frames = sys._current_frames()  # noqa: SLF001
    # This frame must not refer to itself. The cycle would keep the callers' frames, and with them
    # the reload's source, until the collector runs.
    del frames[threading.get_ident()]
    modules: set[nn.Module] | None = None
    for thread, frame in frames.items():
        running = _running_modules(frame)
        if not running:
            continue
        modules = modules or set(model.modules())
        if not modules.isdisjoint(running):
            names = {each.ident: each.name for each in threading.enumerate()}
            raise RuntimeError(
                f"the thread {names.get(thread, thread)!r} is running the model, and would compute "
                "with a mix of old and new weights; let it finish first"
            )


def _running_modules(frame: FrameType | None) -> list[nn.Module]:
    modules = []
    while frame is not None:
        if frame.f_code.co_name in _RUNNING_METHODS:
            owner = frame.f_locals.get("self")
            if isinstance(owner, nn.Module):
                modules.append(owner)
        frame = frame.f_back
    return modules
