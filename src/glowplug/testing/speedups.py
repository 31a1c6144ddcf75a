"""Patches that make Triton's interpreter several times faster, and change no result."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter


def install() -> None:
    # Triton works out a type and a shape afresh for every value, which takes half of the time.
    _memoize_block_types()
    _memoize_tensor_shapes()
    _memoize_numpy_dtypes()
    _skip_overflow_checks()
    _redirect_language_only_once()


def _memoize_block_types() -> None:
    original_init = tl.block_type.__init__
    # By the element type's name and then the sizes.
    known_attributes: dict[tuple[str | int, ...], dict[str, Any]] = {}

    def init(self: tl.block_type, element_ty: tl.dtype, shape: Sequence[Any]) -> None:
        # A size may be a `tl.constexpr`.
        key = (element_ty.name, *map(operator.index, shape))
        if key not in known_attributes:
            original_init(self, element_ty, shape)
            known_attributes[key] = vars(self).copy()
        vars(self).update(known_attributes[key], element_ty=element_ty)

    tl.block_type.__init__ = init


def _memoize_tensor_shapes() -> None:
    original_init = tl.tensor.__init__
    # By the type's name, which includes its shape.
    known_attributes: dict[str, dict[str, Any]] = {}

    def init(self: tl.tensor, handle: interpreter.TensorHandle, type: tl.dtype) -> None:
        if type.name not in known_attributes:
            original_init(self, handle, type)
            known_attributes[type.name] = {"shape": self.shape, "numel": self.numel}
        vars(self).update(known_attributes[type.name], handle=handle, type=type, dtype=type.scalar)

    tl.tensor.__init__ = init


def _memoize_numpy_dtypes() -> None:
    """Triton's lookup of the NumPy dtype for a type builds its table at each call."""
    lookup = cache(interpreter._get_np_dtype)

    def numpy_dtype(triton_type: tl.dtype) -> np.dtype:
        # A pointer is held as an address.
        element_type = triton_type.scalar
        return lookup(tl.uint64 if element_type.is_ptr() else element_type)

    interpreter._get_np_dtype = numpy_dtype


def _skip_overflow_checks() -> None:
    """They take a third of the time, and outside debug mode their verdict is dropped."""
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)


def _redirect_language_only_once() -> None:
    """Point `triton.language` at the interpreter for good, since this process compiles nothing.

    Triton does that, and undoes it, at every call of a jitted helper, which takes most of the time.
    """
    # `_patch_lang` looks for the modules to redirect among a function's globals.
    function_that_uses_both = SimpleNamespace(__globals__={"tl": tl, "core": tl.core})
    interpreter._patch_lang(function_that_uses_both)
    nothing_to_undo = SimpleNamespace(restore=lambda: None)
    interpreter._patch_lang = lambda function: nothing_to_undo
