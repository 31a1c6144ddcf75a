"""`freeze`: turn a compile into an error or a warning."""

import inspect
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from glowplug.checks import check_choice
from glowplug.errors import LateCompileError, LateCompileWarning

_LIBRARIES = ("glowplug", "torch", "triton", "contextlib")


@dataclass(eq=False)
class Freeze:
    """One active `freeze`. `misses` describes each late compile that it has seen."""

    on_miss: str
    misses: list[str] = field(default_factory=list)


class _JitHook:
    """Reports other people's `@triton.jit` kernels, after the hook that was there before."""

    def __init__(self, previous: Callable[..., Any] | None) -> None:
        self.previous = previous

    def __call__(self, **event: Any) -> Any:
        handled = self.previous(**event) if self.previous else None
        # A hook that was buried under someone else's outlives its freeze, and only passes calls on.
        if not handled and self is _hook:
            report_miss(event["fn"].name, event["repr"])
        return handled


_lock = threading.Lock()
_active: list[Freeze] = []
_hook: _JitHook | None = None


@contextmanager
def freeze(on_miss: str = "raise") -> Iterator[Freeze]:
    """Make any Triton compile, in any thread, raise `LateCompileError`.

    With `on_miss="warn"` the compile goes ahead after a warning. Reading a binary from the disk
    cache counts too, since it stalls the call. When nested, the innermost `on_miss` holds.
    """
    from triton import knobs

    global _hook
    state = Freeze(check_choice("on_miss", on_miss, ("raise", "warn")))
    with _lock:
        if _hook is None:
            _hook = knobs.runtime.jit_cache_hook = _JitHook(knobs.runtime.jit_cache_hook)
        _active.append(state)
    try:
        yield state
    finally:
        with _lock:
            _active.remove(state)
            if not _active and _hook is not None:
                if knobs.runtime.jit_cache_hook is _hook:
                    knobs.runtime.jit_cache_hook = _hook.previous
                _hook = None


def report_miss(kernel: str, call: str) -> None:
    """Announce that `kernel` is about to be compiled or loaded for `call`."""
    active = tuple(_active)
    if not active:
        return
    depth, place = _caller()
    message = f"late compile of {kernel} for the call with {call} at {place}"
    for state in active:
        state.misses.append(message)
    if active[-1].on_miss == "raise":
        raise LateCompileError(f"{message}; warm it up before freeze")
    warnings.warn(message, LateCompileWarning, stacklevel=depth)


def _caller() -> tuple[int, str]:
    """Find the innermost frame of the user's own code."""
    frame, depth = inspect.currentframe(), 0
    while frame is not None:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            return depth, f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
        frame, depth = frame.f_back, depth + 1
    return 1, "an unknown place"
