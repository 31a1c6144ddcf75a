"""What `freeze` does: turn a compile into an error or a warning."""

import asyncio
import inspect
import logging
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from glowplug._util.counters import count
from glowplug._util.messages import give_warning
from glowplug.errors import LateCompileError, LateCompileWarning
from glowplug.jit.hooks import CompileHook, InstalledHook
from glowplug.jit.isolation import is_our_compile
from glowplug.ops import Spec
from glowplug.ops.block import BlockSpec
from glowplug.ops.limits import Limits, widest

logger = logging.getLogger(__name__)

# A late compile is blamed on the innermost line outside these packages, and outside hooked ones.
_LIBRARIES = ("glowplug", "torch", "triton", "contextlib")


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
    # By spec, the least limits that cover the calls of layers and blocks that compiled late.
    _calls: dict[Spec | BlockSpec, Limits] = field(default_factory=dict, init=False, repr=False)
    _holder: object = field(default_factory=_current_holder, init=False, repr=False)


class _ThreadState(threading.local):
    """A layer compares `misses` before and after a call, to learn whether that compiled."""

    misses = 0


this_thread = _ThreadState()
_lock = threading.Lock()
_active: list[Freeze] = []
_installed: dict[CompileHook, InstalledHook] = {}
_excused = ContextVar("excused", default=False)
# Jitted functions that were reported as they began to compile, and must not be again at the end.
_reported_functions: set[Any] = set()


@contextmanager
def enforcing(state: Freeze, other_hooks: Iterable[CompileHook]) -> Iterator[None]:
    """Report to `state` every compile of this process by Triton, or that `other_hooks` see."""
    hooks = [*_triton_hooks(), *other_hooks]
    with _lock:
        _active.append(state)
        for hook in hooks:
            if hook not in _installed:
                _installed[hook] = InstalledHook(hook)
    try:
        yield
    finally:
        with _lock:
            _active.remove(state)
            if not _active:
                _remove_hooks()


def _remove_hooks() -> None:
    for hook in reversed(_installed.values()):
        hook.remove()
    _installed.clear()
    _reported_functions.clear()


def _triton_hooks() -> list[CompileHook]:
    from triton import knobs

    return [
        CompileHook(knobs.runtime, "jit_cache_hook", _before_jit, package="triton"),
        CompileHook(knobs.compilation, "listener", _after_compile, package="triton"),
    ]


def _before_jit(handled: Any, fn: Any, repr: str, **_: Any) -> None:
    """Triton skips the compile if an earlier hook has `handled` it."""
    if not handled:
        report_miss(fn.name, repr)
        _reported_functions.add(getattr(fn, "jit_function", None))


def _after_compile(handled: Any, src: Any, **_: Any) -> None:
    """Catch direct calls of `triton.compile`, which has no hook that runs before it."""
    function = getattr(src, "fn", src)
    if function in _reported_functions:
        _reported_functions.discard(function)
    elif not is_our_compile():
        report_miss(src.name, "triton.compile")


@contextmanager
def excused() -> Iterator[None]:
    """Let this thread compile, whatever `freeze` another begins."""
    token = _excused.set(True)
    try:
        yield
    finally:
        _excused.reset(token)


def is_frozen() -> bool:
    """Whether a compile in this thread would be a late one."""
    return bool(_active) and not _excused.get()


def report_miss(kernel: str, call: str) -> None:
    """Announce that a kernel is about to be compiled or loaded. Outside `freeze` this does nothing.

    Args:
        kernel: the kernel's name.
        call: what needs it, such as "tokens=17".

    Raises:
        LateCompileError: under `freeze`, unless that only warns.
    """
    active = tuple(_active)
    if not active or _excused.get():
        return
    stacklevel, line = _calling_line()
    message = f"late compile of {kernel} for the call with {call} at {line}"
    logger.info("%s", message)
    count("late_compiles")
    this_thread.misses += 1
    for state in active:
        state.misses.append(message)
    if _should_raise(active):
        raise LateCompileError(f"{message}; warm it up before freeze")
    give_warning(message, LateCompileWarning, stacklevel=stacklevel)


def record_late_call(spec: Spec | BlockSpec, limits: Limits) -> None:
    """Note the spec and the sizes of a call that compiled late, for `Freeze.save_profile`."""
    for state in tuple(_active):
        state._calls[spec] = widest([limits, state._calls.get(spec, limits)])


def _should_raise(active: Sequence[Freeze]) -> bool:
    """A thread or task follows its own innermost freeze, or else the strictest of the others'."""
    innermost = {state._holder: state for state in active}
    own = innermost.get(_current_holder())
    if own is not None:
        return own.on_miss == "raise"
    return any(state.on_miss == "raise" for state in innermost.values())


def _calling_line() -> tuple[int, str]:
    """Return the `stacklevel`, for `report_miss`, of the user's own code, and its "file:line".

    This is the search that `warnings.warn(skip_file_prefixes=...)` makes from Python 3.12 on.
    """
    libraries = {*_LIBRARIES, *(hook.package for hook in tuple(_installed))}
    frame, stacklevel = inspect.currentframe(), 0
    while frame is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in libraries:
            return stacklevel, f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
        frame, stacklevel = frame.f_back, stacklevel + 1
    return 1, "an unknown place"
