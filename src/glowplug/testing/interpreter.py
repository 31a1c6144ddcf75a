"""The runtime that launches kernels in Triton's interpreter, checking every memory access."""

import threading
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from operator import index
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from glowplug.jit.binary import Binary
from glowplug.jit.runtime import Grid, Launcher, Runtime
from glowplug.target import Target
from glowplug.testing import numerics

_SCALARS = {
    "i32": (np.int32, tl.int32),
    "i64": (np.int64, tl.int64),
    "fp32": (np.float32, tl.float32),
}
# The interpreter keeps the program id in a global, so launches take turns.
_launch_lock = threading.Lock()
# First and last byte of each tensor of the launch in progress.
_extents: list[tuple[int, int]] = []


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (reach + 1) * tensor.itemsize - 1


def _within_arguments(access: Callable[..., Any], mask_at: int) -> Callable[..., Any]:
    def checked(builder: Any, *arguments: Any) -> Any:
        touched = arguments[0].data[arguments[mask_at].data.astype(bool)] if _extents else ()
        if len(touched):
            low, high = int(np.min(touched)), int(np.max(touched))
            if not any(first <= low and high <= last for first, last in _extents):
                raise IndexError("the kernel touches memory outside its tensors")
        return access(builder, *arguments)

    return checked


def _by_element_type(lookup: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Memoise a lookup that builds its table at each call."""
    remembered = cache(lookup)
    return lambda kind: remembered(tl.uint64 if kind.scalar.is_ptr() else kind.scalar)


def _reuse_shapes() -> None:
    """Triton works out a type and a shape afresh for every value, which takes half of the time."""
    make_type, make_tensor = tl.block_type.__init__, tl.tensor.__init__
    types: dict[tuple[Any, ...], dict[str, Any]] = {}
    sizes: dict[str, dict[str, Any]] = {}

    def block_type(self: Any, element_ty: Any, shape: Any) -> None:
        if (key := (element_ty.name, *map(index, shape))) not in types:
            make_type(self, element_ty, shape)
            types[key] = vars(self).copy()
        vars(self).update(types[key], element_ty=element_ty)

    def tensor(self: Any, handle: Any, type: Any) -> None:
        if type.name not in sizes:
            make_tensor(self, handle, type)
            sizes[type.name] = {"shape": self.shape, "numel": self.numel}
        vars(self).update(sizes[type.name], handle=handle, type=type, dtype=type.scalar)

    tl.block_type.__init__, tl.tensor.__init__ = block_type, tensor


@cache
def _install() -> None:
    numerics.install()
    _reuse_shapes()
    builder = InterpreterBuilder
    builder.create_masked_load = _within_arguments(builder.create_masked_load, mask_at=1)
    builder.create_masked_store = _within_arguments(builder.create_masked_store, mask_at=2)
    # Overflow checks take a third of the time, and outside debug mode their verdict is dropped.
    state = interpreter.interpreter_builder
    state.options = replace(state.options, sanitize_overflow=False)
    interpreter._get_np_dtype = _by_element_type(interpreter._get_np_dtype)
    # Triton redirects all of `triton.language` again at every call of a jitted helper, which takes
    # most of the time. This process compiles nothing, so once is enough.
    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    interpreter._patch_lang = lambda function: SimpleNamespace(restore=lambda: None)


def _typed(value: Any, kind: str) -> Any:
    """Give a scalar its declared type, so that it overflows where the compiled kernel's would."""
    if kind not in _SCALARS:
        return value
    storage, dtype = _SCALARS[kind]
    return tl.tensor(TensorHandle(np.array([value], storage), dtype), dtype)


class InterpreterRuntime(Runtime):
    compiles = False

    def is_ready(self, binary: Binary) -> bool:
        return True

    def _make_launcher(self, binary: Binary, kernel: Any) -> Launcher:
        def launch(grid: Grid, arguments: tuple[Any, ...]) -> None:
            binary.check_arguments(grid, arguments)
            detached = [a.detach() if isinstance(a, torch.Tensor) else a for a in arguments]
            typed = map(_typed, detached, binary.signature.values())
            # NumPy warns of the NaN in unused rows, which a GPU computes with in silence.
            with _launch_lock, warnings.catch_warnings(action="ignore", category=RuntimeWarning):
                _extents.extend(_extent(a) for a in arguments if isinstance(a, torch.Tensor))
                try:
                    binary.kernel.function[grid](*typed, **binary.constants)
                finally:
                    _extents.clear()

        return launch


@cache
def interpreter_runtime(target: Target) -> Runtime:
    _install()
    return InterpreterRuntime(target, torch.device("cpu"))
