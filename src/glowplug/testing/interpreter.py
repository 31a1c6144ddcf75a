"""The runtime that launches kernels in Triton's interpreter.

Its patches to the interpreter are in `numerics.py`, `bounds.py`, `dependent.py` and `speedups.py`.
"""

import threading
import warnings
from functools import cache, partial
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from glowplug.jit.binary import Binary
from glowplug.jit.runtime import Grid, Launcher, Runtime
from glowplug.target import Target
from glowplug.testing import bounds, dependent, numerics, speedups

# By a scalar's type in a kernel's signature: how NumPy stores it, and its type in Triton.
_SCALAR_TYPES = {
    "i32": (np.int32, tl.int32),
    "i64": (np.int64, tl.int64),
    "fp32": (np.float32, tl.float32),
}
# The interpreter keeps the program id in a global, so launches take turns.
_launch_lock = threading.Lock()


class InterpreterRuntime(Runtime):
    """Runs a binary's Python source on CPU tensors, so there is nothing to compile or load."""

    compiles = False

    def is_ready(self, binary: Binary) -> bool:
        return True

    def _make_launcher(self, binary: Binary, kernel: Any) -> Launcher:
        return partial(_interpret, binary)


@cache
def interpreter_runtime(target: Target) -> Runtime:
    _patch_triton_once()
    return InterpreterRuntime(target, torch.device("cpu"))


@cache
def _patch_triton_once() -> None:
    numerics.install()
    bounds.install()
    dependent.install()
    speedups.install()


def _interpret(binary: Binary, grid: Grid, arguments: tuple[Any, ...]) -> None:
    binary.check_arguments(grid, arguments)
    prepared = list(map(_prepare_argument, arguments, binary.signature.values()))
    tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
    with (
        _launch_lock,
        bounds.confined_to(tensors),
        dependent.checking_waits(binary),
        # NumPy warns of the NaN in unused rows, which a GPU computes with in silence.
        warnings.catch_warnings(action="ignore", category=RuntimeWarning),
    ):
        binary.kernel.function[grid](*prepared, **binary.constants)


def _prepare_argument(value: Any, declared_type: str) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach()
    if declared_type not in _SCALAR_TYPES:
        return value
    # With its declared type, a scalar overflows where the compiled kernel's would.
    numpy_dtype, triton_dtype = _SCALAR_TYPES[declared_type]
    return tl.tensor(TensorHandle(np.array([value], numpy_dtype), triton_dtype), triton_dtype)
