"""Corrections that make Triton's interpreter compute what a GPU computes.

The interpreter holds bf16 and FP8 as raw bits, and then adds, multiplies and rounds them wrongly.
Here each such operation goes through float32, with torch doing the rounding. The functions that
take a `builder` replace methods of `InterpreterBuilder`, so Triton dictates their parameters.
"""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from glowplug.jit.toolchain import triton_version
from glowplug.testing import ptx

# The types that NumPy lacks, by their names in Triton: torch's dtype, and that of the raw bits.
_RAW_BIT_TYPES = {
    "bf16": (torch.bfloat16, torch.uint16),
    "fp8e4nv": (torch.float8_e4m3fn, torch.uint8),
}
# The value of each FP4 code. The top bit is the sign.
_E2M1_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_E2M1_VALUES = np.concatenate([_E2M1_MAGNITUDES, -_E2M1_MAGNITUDES])
_E8M0_BIAS = 127


def install() -> None:
    """Patch the interpreter. Call this once."""
    builder = InterpreterBuilder
    builder.cast_impl = builder.create_fp_to_fp = _corrected_cast(builder.cast_impl)
    builder.unary_op = _through_float32(builder.unary_op, operand_count=1)
    builder.binary_op = _through_float32(builder.binary_op, operand_count=2)
    builder.create_fma = _through_float32(_fused_multiply_add, operand_count=3)
    builder.create_dot = _corrected_dot(builder.create_dot)
    builder.create_dot_scaled = _dot_scaled
    builder.create_inline_asm = _inline_asm
    builder.get_bf16 = _bf16_constant
    if triton_version() < (3, 8):
        _fix_scalars_as_indices()
        _fix_dot_scaled_formats()


def _decode(handle: TensorHandle) -> TensorHandle:
    """Turn raw bits into float32. Values of any other type are returned as they are."""
    type_name = handle.dtype.scalar.name
    if type_name not in _RAW_BIT_TYPES:
        return handle
    float_dtype, _ = _RAW_BIT_TYPES[type_name]
    bits = torch.from_numpy(np.array(handle.data))
    return TensorHandle(bits.view(float_dtype).float().numpy(), tl.float32)


def _encode(data: np.ndarray, dtype: tl.dtype) -> TensorHandle:
    """Round values to one of `_RAW_BIT_TYPES`, and return their bits."""
    float_dtype, bits_dtype = _RAW_BIT_TYPES[dtype.name]
    values = torch.from_numpy(np.array(data, np.float32))
    if float_dtype == torch.float8_e4m3fn:
        # The GPU's instruction saturates, where torch would give NaN.
        values = values.clamp(-ptx.E4M3_MAX, ptx.E4M3_MAX)
    return TensorHandle(values.to(float_dtype).view(bits_dtype).numpy(), dtype)


def _corrected_cast(cast: Callable[..., TensorHandle]) -> Callable[..., TensorHandle]:
    def corrected(
        builder: InterpreterBuilder, source: TensorHandle, to: tl.dtype, rounding: object = None
    ) -> TensorHandle:
        source = _decode(source)
        if to.scalar.name in _RAW_BIT_TYPES:
            return _encode(source.data, to.scalar)
        return cast(builder, source, to)

    return corrected


def _through_float32(
    operation: Callable[..., TensorHandle], operand_count: int
) -> Callable[..., TensorHandle]:
    """Correct an elementwise operation, whose first `operand_count` arguments are tensors."""

    def corrected(builder: InterpreterBuilder, *arguments: Any) -> TensorHandle:
        dtype = arguments[0].dtype.scalar
        if dtype.name not in _RAW_BIT_TYPES:
            return operation(builder, *arguments)
        operands = [_decode(operand) for operand in arguments[:operand_count]]
        result = operation(builder, *operands, *arguments[operand_count:])
        is_comparison = result.data.dtype == np.bool_
        return result if is_comparison else _encode(result.data, dtype)

    return corrected


def _fused_multiply_add(
    builder: InterpreterBuilder, x: TensorHandle, y: TensorHandle, z: TensorHandle
) -> TensorHandle:
    """Compute in float64, so that the product is not rounded before the sum."""
    exact = x.data.astype(np.float64) * y.data + z.data
    return TensorHandle(exact.astype(z.data.dtype), z.dtype.scalar)


def _corrected_dot(dot: Callable[..., TensorHandle]) -> Callable[..., TensorHandle]:
    def corrected(
        builder: InterpreterBuilder, left: TensorHandle, right: TensorHandle, *others: Any
    ) -> TensorHandle:
        return dot(builder, _decode(left), _decode(right), *others)

    return corrected


def _dot_scaled(
    builder: InterpreterBuilder,
    left: TensorHandle,
    left_scales: TensorHandle | None,
    left_format: Any,
    right: TensorHandle,
    right_scales: TensorHandle | None,
    right_format: Any,
    fast_math: bool,
    left_packed_along_k: bool,
    right_packed_along_k: bool,
    accumulator: TensorHandle,
) -> TensorHandle:
    """`left` is [M, K] and `right` is [K, N]. Their scales are [M, blocks] and [N, blocks]."""
    if not (left_packed_along_k and right_packed_along_k):
        raise NotImplementedError("only operands packed along K are emulated")
    left_rows = _dequantize(_decode(left).data, left_scales, left_format.name)
    right_rows = _dequantize(_decode(right).data.T, right_scales, right_format.name)
    return TensorHandle(left_rows @ right_rows.T + accumulator.data, tl.float32)


def _dequantize(rows: np.ndarray, scales: TensorHandle | None, format_name: str) -> np.ndarray:
    """Return one operand of a scaled dot as float32 [rows, K]."""
    if format_name == "E2M1":
        # A byte holds two codes, the first in its low half.
        codes = np.stack([rows & 0xF, rows >> 4], axis=2).reshape(len(rows), -1)
        rows = _E2M1_VALUES[codes]
    if scales is None:
        return rows
    factors = _decode(scales).data
    if scales.dtype.scalar.is_int():
        # Integer scales are E8M0: a bare exponent.
        factors = np.exp2(factors.astype(np.float32) - _E8M0_BIAS)
    blocks = rows.reshape(*factors.shape, -1)
    return (blocks * factors[:, :, None]).reshape(rows.shape)


def _inline_asm(
    builder: InterpreterBuilder,
    text: str,
    constraints: str,
    inputs: Sequence[TensorHandle],
    output_types: Sequence[tl.dtype],
    is_pure: bool,
    pack: int,
) -> SimpleNamespace:
    """Return a stand-in for the operation, from which Triton takes the outputs one by one."""
    dtypes = [output_type.scalar for output_type in output_types]
    numpy_dtypes = [interpreter._get_np_dtype(dtype) for dtype in dtypes]
    outputs = ptx.evaluate(text, [handle.data for handle in inputs], numpy_dtypes, pack)
    return SimpleNamespace(get_result=lambda index: TensorHandle(outputs[index], dtypes[index]))


def _bf16_constant(builder: InterpreterBuilder, value: float) -> TensorHandle:
    return _encode(np.array([value]), tl.bfloat16)


def _fix_scalars_as_indices() -> None:
    """Triton 3.6 calls `int()` on a one-element array, which NumPy 2.4 refuses."""
    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_with_index(tensor_class: type, scope: Any) -> None:
        patch_tensor(tensor_class, scope)
        scope.set_attr(tensor_class, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = patch_tensor_with_index


def _fix_dot_scaled_formats() -> None:
    """Triton 3.6 expects the formats as `tl.constexpr`, but its interpreter passes bare strings."""
    dot_scaled = TritonSemantic.dot_scaled

    def dot_scaled_with_constexprs(semantic: TritonSemantic, *arguments: Any) -> tl.tensor:
        wrapped = [tl.constexpr(each) if isinstance(each, str) else each for each in arguments]
        return dot_scaled(semantic, *wrapped)

    TritonSemantic.dot_scaled = dot_scaled_with_constexprs
