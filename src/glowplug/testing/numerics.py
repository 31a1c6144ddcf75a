"""Corrections that make Triton's interpreter compute what a GPU computes.

The interpreter holds bf16 and FP8 as raw bits, and then adds, multiplies and rounds them wrongly.
Here each such operation goes through float32, with torch doing the rounding.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from glowplug.jit.compiler import triton_version
from glowplug.testing import ptx

_BIT_TYPES = {"bf16": (torch.bfloat16, torch.uint16), "fp8e4nv": (torch.float8_e4m3fn, torch.uint8)}
_E2M1 = np.array([s * v for s in (1.0, -1.0) for v in (0, 0.5, 1, 1.5, 2, 3, 4, 6)], np.float32)


def _as_number(handle: Any) -> Any:
    if handle.dtype.scalar.name not in _BIT_TYPES:
        return handle
    bits = torch.from_numpy(np.array(handle.data))
    return TensorHandle(
        bits.view(_BIT_TYPES[handle.dtype.scalar.name][0]).float().numpy(), tl.float32
    )


def _as_bits(data: np.ndarray, dtype: Any) -> Any:
    real, storage = _BIT_TYPES[dtype.name]
    values = torch.from_numpy(np.array(data, np.float32))
    if real == torch.float8_e4m3fn:
        values = values.clamp(-448, 448)  # The instruction saturates; torch would give NaN.
    return TensorHandle(values.to(real).view(storage).numpy(), dtype)


def _through_float32(operation: Callable[..., Any], operands: int) -> Callable[..., Any]:
    def corrected(builder: Any, *arguments: Any) -> Any:
        dtype = arguments[0].dtype.scalar
        if dtype.name not in _BIT_TYPES:
            return operation(builder, *arguments)
        result = operation(builder, *map(_as_number, arguments[:operands]), *arguments[operands:])
        return result if result.data.dtype == np.bool_ else _as_bits(result.data, dtype)

    return corrected


def _fused_multiply_add(builder: Any, x: Any, y: Any, z: Any) -> Any:
    exact = x.data.astype(np.float64) * y.data + z.data
    return TensorHandle(exact.astype(z.data.dtype), z.dtype.scalar)


def _scaled_rows(operand: Any, scales: Any, element: Any, k_axis: int) -> np.ndarray:
    """Return one operand of a scaled dot as float32 [rows, K]."""
    rows = np.moveaxis(_as_number(operand).data, k_axis, 1)
    if element.name == "E2M1":
        rows = _E2M1[np.stack([rows & 15, rows >> 4], axis=2)].reshape(len(rows), -1)
    if scales is None:
        return rows
    factors = _as_number(scales).data
    if scales.dtype.scalar.is_int():
        factors = np.exp2(factors.astype(np.float32) - 127)
    return (rows.reshape(*factors.shape, -1) * factors[:, :, None]).reshape(rows.shape)


def _dot_scaled(builder: Any, *arguments: Any) -> Any:
    left, right, (_, *k_packed, acc) = arguments[:3], arguments[3:6], arguments[6:]
    if not all(k_packed):
        raise NotImplementedError("only operands packed along K are emulated")
    product = _scaled_rows(*left, k_axis=1) @ _scaled_rows(*right, k_axis=0).T  # type: ignore[misc]
    return TensorHandle(product + acc.data, tl.float32)


def _inline_asm(
    builder: Any, text: str, constraints: str, inputs: Any, types: Any, pure: bool, pack: int
) -> Any:
    dtypes = [kind.scalar for kind in types]
    storage = [interpreter._get_np_dtype(dtype) for dtype in dtypes]
    outputs = ptx.evaluate(text, [handle.data for handle in inputs], storage, pack)
    return SimpleNamespace(get_result=lambda index: TensorHandle(outputs[index], dtypes[index]))


def _mend_triton_3_6() -> None:
    patch_tensor, check_dot_scaled = interpreter._patch_lang_tensor, TritonSemantic.dot_scaled

    def patch_with_index(tensor: Any, scope: Any) -> None:
        # 3.6 calls int() on a one-element array, which NumPy 2.4 refuses.
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    def check_with_constexprs(semantic: Any, *arguments: Any) -> Any:
        wrapped = (tl.constexpr(a) if isinstance(a, str) else a for a in arguments)
        return check_dot_scaled(semantic, *wrapped)

    interpreter._patch_lang_tensor = patch_with_index
    TritonSemantic.dot_scaled = check_with_constexprs


def install() -> None:
    builder = InterpreterBuilder
    cast, dot = builder.cast_impl, builder.create_dot

    def convert(self: Any, source: Any, to: Any, rounding: Any = None) -> Any:
        source = _as_number(source)
        return (
            _as_bits(source.data, to.scalar)
            if to.scalar.name in _BIT_TYPES
            else cast(self, source, to)
        )

    builder.cast_impl = builder.create_fp_to_fp = convert
    builder.unary_op = _through_float32(builder.unary_op, 1)
    builder.binary_op = _through_float32(builder.binary_op, 2)
    builder.create_fma = _through_float32(_fused_multiply_add, 3)
    builder.create_dot = lambda self, a, b, *rest: dot(self, _as_number(a), _as_number(b), *rest)
    builder.create_dot_scaled = _dot_scaled
    builder.create_inline_asm = _inline_asm
    builder.get_bf16 = lambda self, value: _as_bits(np.array([value]), tl.bfloat16)
    if triton_version() < (3, 8):
        _mend_triton_3_6()
