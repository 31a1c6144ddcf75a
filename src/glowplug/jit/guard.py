"""What `freeze` does: turn a compile into an error or a warning."""

import asyncio
import inspect
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from glowplug._util.counters import count
from glowplug.errors import LateCompileError, LateCompileWarning
from glowplug.jit.isolation import is_our_compile
from glowplug.ops import Spec
from glowplug.ops.limits import Limits, widest

_LIBRARIES = ("glowplug", "b12x", "torch", "triton", "contextlib")


def _current_holder() -> object:
    """Return the running asyncio task, or else this thread. Only its own freezes can nest."""
    try:
        task = asyncio.current_task()
    except RuntimeError:
        task = None
    return task or threading.current_thread()


@dataclass(eq=False)
class Freeze:
    """One active `freeze`. `misses` describes each late compile that it has seen."""

    on_miss: str
    misses: list[str] = field(default_factory=list)
    _holder: object = field(default_factory=_current_holder, init=False, repr=False)

    # By spec, the least limits that cover the layers' calls that compiled late.
    _calls: dict[Spec, Limits] = field(default_factory=dict, repr=False)


class _ThreadState(threading.local):
    misses = 0


this_thread = _ThreadState()


def record_late_call(spec: Spec, limits: Limits) -> None:
    for state in tuple(_active):
        state._calls[spec] = widest([limits, state._calls.get(spec, limits)])


class _Hook:
    """Takes the place of one of Triton's or b12x's callbacks, and calls what was there before."""

    def __init__(self, knobs: Any, name: str, report: Callable[..., None]) -> None:
        self._knobs, self.name, self._report = knobs, name, report
        self._previous = getattr(knobs, name)
        self._live = True
        setattr(knobs, name, self)

    def __call__(self, *arguments: Any, **event: Any) -> Any:
        handled = self._previous(*arguments, **event) if self._previous else None
        if self._live:
            self._report(handled, *arguments, **event)
        return handled

    def remove(self) -> None:
        # A hook that was buried under someone else's outlives its freeze, and only passes calls on.
        self._live = False
        if getattr(self._knobs, self.name) is self:
            setattr(self._knobs, self.name, self._previous)


def _before_jit(handled: Any, fn: Any, repr: str, **_: Any) -> None:
    if not handled:
        report_miss(fn.name, repr)
        _announced.add(getattr(fn, "jit_function", None))


def _after_compile(handled: Any, src: Any, **_: Any) -> None:
    """Catch direct calls of `triton.compile`, which has no hook that runs before it."""
    function = getattr(src, "fn", src)
    if function in _announced:
        _announced.discard(function)
    elif not is_our_compile():
        report_miss(src.name, "triton.compile")


def _before_b12x(handled: Any, kind: str, target: Any = None, **_: Any) -> None:
    """b12x announces each kernel that it is about to compile or load, its Triton ones too."""
    if "cute" in kind.lower():
        name = getattr(target, "__name__", type(target).__name__) if target else "kernel"
        report_miss(f"b12x's {name}", kind)


def _hook_b12x() -> None:
    """Cover b12x in the present freeze, if there is one and b12x has been imported."""
    module, name = sys.modules.get("b12x._lib.runtime_control"), "raise_if_kernel_resolution_frozen"
    with _lock:
        if _active and hasattr(module, name) and not any(hook.name == name for hook in _hooks):
            _hooks.append(_Hook(module, name, _before_b12x))


_lock = threading.Lock()
_active: list[Freeze] = []
_hooks: list[_Hook] = []
# Jitted functions that were reported as they began to compile.
_announced: set[Any] = set()


@contextmanager
def enforcing(state: Freeze) -> Iterator[None]:
    """Report every Triton or b12x compile of this process to `state`."""
    from triton import knobs

    with _lock:
        if not _active:
            _hooks.append(_Hook(knobs.runtime, "jit_cache_hook", _before_jit))
            _hooks.append(_Hook(knobs.compilation, "listener", _after_compile))
        _active.append(state)
    _hook_b12x()
    try:
        yield
    finally:
        with _lock:
            _active.remove(state)
            while _hooks and not _active:
                _hooks.pop().remove()
                _announced.clear()


_excused = ContextVar("excused", default=False)


@contextmanager
def excused() -> Iterator[None]:
    """Let this thread compile, whatever `freeze` another begins."""
    token = _excused.set(True)
    try:
        yield
    finally:
        _excused.reset(token)


def is_frozen() -> bool:
    return bool(_active) and not _excused.get()


def report_miss(kernel: str, call: str) -> None:
    """Announce that `kernel` is about to be compiled or loaded for `call`."""
    active = tuple(_active)
    if not active or _excused.get():
        return
    depth, place = _caller()
    message = f"late compile of {kernel} for the call with {call} at {place}"
    count("late_compiles")
    this_thread.misses += 1
    for state in active:
        state.misses.append(message)
    if _should_raise(active):
        raise LateCompileError(f"{message}; warm it up before freeze")
    warnings.warn(message, LateCompileWarning, stacklevel=depth)


def _should_raise(active: Sequence[Freeze]) -> bool:
    """A thread or task follows its own innermost freeze, or else the strictest of the others'."""
    innermost = {state._holder: state for state in active}
    own = innermost.get(_current_holder())
    if own is not None:
        return own.on_miss == "raise"
    return any(state.on_miss == "raise" for state in innermost.values())


def _caller() -> tuple[int, str]:
    """Find the innermost frame of the user's own code."""
    frame, depth = inspect.currentframe(), 0
    while frame is not None:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            return depth, f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
        frame, depth = frame.f_back, depth + 1
    return 1, "an unknown place"
