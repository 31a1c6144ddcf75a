"""Kernels that compute a row and quantize it while it is still in registers.

A program holds its part of one row as CHUNKS tensors of `[1, BLOCK]`, so that a width need not be
rounded up to a power of two. The row is rounded to 16 bits wherever eager PyTorch rounds it, and
then gets the very codes, scales and layout that `quantize.py` would give it.

FORMAT is a quantizer in `formats.TILE_LOADERS`, or `a16` for none. `_store_operand` has a
branch for each. A new kernel computes its chunks and hands them to `_store_operands`.
"""

# mypy cannot type the tuples that grow in unrolled loops.
# mypy: disable-error-code="assignment, var-annotated"

from typing import NamedTuple

import triton
import triton.language as tl

from glowplug.backends.triton.kernels.encode import (
    Region,
    divide,
    positive,
    scale_for_peak,
    store_fp8,
    store_mx,
    store_nvfp4,
)
from glowplug.jit.binary import Kernel


class _Outputs(NamedTuple):
    """Where a GEMM's operand `[num_rows, k]` goes. Scales that it lacks are None."""

    value_ptr: tl.tensor
    scale_ptr: tl.tensor
    row_scale_ptr: tl.tensor
    num_rows: tl.tensor
    k: tl.tensor


class _Copies(NamedTuple):
    """The stored input scales of up to three layers, which each get an operand of their own.

    The pointers are None if the layers store no scale.
    """

    first_scale_ptr: tl.tensor
    second_scale_ptr: tl.tensor
    third_scale_ptr: tl.tensor
    number: tl.tensor
    # From one copy's values to the next's, and from its block scales to the next's.
    stride_values: tl.tensor
    stride_scales: tl.tensor


class _Encoding(NamedTuple):
    """The constexprs that say how an operand is stored: see `encode.py`."""

    FORMAT: tl.constexpr
    WGMMA_ORDER: tl.constexpr
    PLAIN: tl.constexpr


@triton.jit
def _narrow(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Round to 16 bits. The `mov` makes Triton convert pairs, where single values are slow."""
    bits = x.to(DTYPE).to(tl.uint16, bitcast=True)
    bits = tl.inline_asm_elementwise(
        "mov.b32 $0, $1;", "=r,r", [bits], tl.uint16, is_pure=True, pack=2
    )
    return bits.to(DTYPE, bitcast=True)


@triton.jit
def _scale_fp8_blocks(
    x: tl.tensor,
    scale_ptr: tl.tensor,
    rows: tl.tensor,
    num_rows: tl.tensor,
    first_column: tl.tensor,
    width: tl.tensor,
    PLAIN: tl.constexpr,
) -> tl.tensor:
    """Store a float32 scale for each 128 values of `x: [1, columns]`, and divide `x` by them."""
    TILE: tl.constexpr = 128
    NUM_TILES: tl.constexpr = x.shape[1] // TILE
    blocks = x.reshape(1, NUM_TILES, TILE)
    scales = scale_for_peak(tl.max(tl.abs(blocks), 2), NVFP4=False)
    tiles = first_column // TILE + tl.arange(0, NUM_TILES)[None, :]
    if PLAIN:
        offsets = rows[:, None] * (width // TILE) + tiles
    else:
        offsets = tiles * num_rows + rows[:, None]
    tl.store(scale_ptr + offsets, scales, tiles < width // TILE)
    return divide(blocks, scales[:, :, None]).reshape(x.shape)


@triton.jit
def _scale_fp8_row(x: tl.tensor, row_scale: tl.tensor) -> tl.tensor:
    """Divide `x: [1, columns]` by one scale."""
    E4M3_MAX: tl.constexpr = 448.0
    # Under a stored scale a quotient may overflow, and `divide` would give NaN.
    limit = row_scale * E4M3_MAX
    x = tl.clamp(x, -limit, limit, tl.PropagateNan.ALL)
    return divide(x, tl.broadcast_to(row_scale, (1, 1)))


@triton.jit
def _store_operand(
    chunks: tl.tuple,
    row_scale: tl.tensor,
    out_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    outputs: _Outputs,
    encoding: _Encoding,
) -> None:
    """Quantize this program's chunks into one copy of the operand."""
    CHUNKS: tl.constexpr = len(chunks)
    BLOCK: tl.constexpr = chunks[0].shape[1]
    rows = tl.program_id(0) + tl.arange(0, 1)
    width = tl.cdiv(outputs.k, 128) * 128
    for chunk in tl.static_range(CHUNKS):
        x = chunks[chunk].to(tl.float32)
        first_column = (tl.program_id(1) * CHUNKS + chunk) * BLOCK
        if encoding.FORMAT == "fp8_block":
            x = _scale_fp8_blocks(
                x,
                scale_ptr,
                rows=rows,
                num_rows=outputs.num_rows,
                first_column=first_column,
                width=width,
                PLAIN=encoding.PLAIN,
            )
        elif encoding.FORMAT == "fp8_row":
            x = _scale_fp8_row(x, row_scale)

        region = Region(rows, rows < outputs.num_rows, outputs.num_rows, first_column, width)
        if encoding.FORMAT == "a16":
            columns = first_column + tl.arange(0, BLOCK)[None, :]
            row_ptr = out_ptr + rows[:, None].to(tl.int64) * outputs.k
            tl.store(row_ptr + columns, chunks[chunk], columns < outputs.k)
        elif encoding.FORMAT == "fp8_block" or encoding.FORMAT == "fp8_row":
            store_fp8(x, out_ptr, region, encoding.WGMMA_ORDER)
        elif encoding.FORMAT == "nvfp4":
            store_nvfp4(x, row_scale, out_ptr, scale_ptr, region, encoding.PLAIN)
        elif encoding.FORMAT == "mxfp8":
            store_mx(x, out_ptr, scale_ptr, region, FP4=False, PLAIN=encoding.PLAIN)
        elif encoding.FORMAT == "mxfp4":
            store_mx(x, out_ptr, scale_ptr, region, FP4=True, PLAIN=encoding.PLAIN)
        else:
            tl.static_assert(False, "FORMAT names no fused quantizer")


@triton.jit
def _peak_of_row(chunks: tl.tuple) -> tl.tensor:
    largest = tl.abs(chunks[0].to(tl.float32))
    for chunk in tl.static_range(1, len(chunks)):
        largest = tl.maximum(largest, tl.abs(chunks[chunk].to(tl.float32)))
    return tl.max(tl.max(largest, 1), 0)


@triton.jit
def _store_operands(
    chunks: tl.tuple, outputs: _Outputs, copies: _Copies, encoding: _Encoding
) -> None:
    """Store one operand, or one for each stored input scale."""
    if copies.first_scale_ptr is None:
        row_scale = 1.0
        if outputs.row_scale_ptr is not None:
            row_scale = scale_for_peak(_peak_of_row(chunks), NVFP4=encoding.FORMAT == "nvfp4")
            tl.store(outputs.row_scale_ptr + tl.program_id(0), row_scale)
        _store_operand(chunks, row_scale, outputs.value_ptr, outputs.scale_ptr, outputs, encoding)
    else:
        first = tl.load(copies.first_scale_ptr)
        second = tl.load(copies.second_scale_ptr)
        third = tl.load(copies.third_scale_ptr)
        for copy in range(copies.number):
            scale = positive(tl.where(copy == 0, first, tl.where(copy == 1, second, third)))
            # Each copy's row scales start on a 16-byte boundary, which is 4 of them.
            offset = copy * tl.cdiv(outputs.num_rows, 4) * 4 + tl.program_id(0)
            tl.store(outputs.row_scale_ptr + offset, scale, tl.program_id(1) == 0)
            out_ptr = outputs.value_ptr + copy * copies.stride_values
            if outputs.scale_ptr is None:
                scale_ptr = None
            else:
                scale_ptr = outputs.scale_ptr + copy * copies.stride_scales
            _store_operand(chunks, scale, out_ptr, scale_ptr, outputs, encoding)


@triton.jit
def rms_norm_quantize(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    sum_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    wide_weight_ptr: tl.tensor,
    stride_x: tl.int64,
    stride_residual: tl.int64,
    adds: tl.int32,
    weight_bytes: tl.int32,
    weight_offset: tl.float32,
    eps: tl.float32,
    size: tl.float32,
    rounds_twice: tl.int32,
    out_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    row_scale_ptr: tl.tensor,
    input_scale_ptr: tl.tensor,
    second_scale_ptr: tl.tensor,
    third_scale_ptr: tl.tensor,
    copies: tl.int32,
    stride_out: tl.int64,
    stride_scale: tl.int64,
    num_rows: tl.int32,
    k: tl.int32,
    FORMAT: tl.constexpr,
    WGMMA_ORDER: tl.constexpr,
    PLAIN: tl.constexpr,
    CHUNKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`x / rms(x) * (weight + weight_offset)`, over the `size` real columns. Grid: (rows,).

    With `adds`, x is first added to the residual, and `sum: [num_rows, k]` gets that. The weight is
    `weight`, `wide_weight` or zero as `weight_bytes` is 2, 4 or 0. With `rounds_twice`, the row is
    also rounded before the weight is applied. These are run-time arguments because warmup knows a
    layer, but not the norm before it.
    """
    DTYPE: tl.constexpr = x_ptr.dtype.element_ty
    row = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, BLOCK)[None, :]

    # The compiler moves no load across a store or a barrier, so issue them all first.
    inputs, residuals, weights = (), (), ()
    for chunk in tl.static_range(CHUNKS):
        columns = chunk * BLOCK + lanes
        live = columns < k
        inputs += (tl.load(x_ptr + row * stride_x + columns, live, other=0.0),)
        offsets = row * stride_residual + columns
        residuals += (tl.load(residual_ptr + offsets, live & (adds != 0), other=0.0),)
        weights += (tl.load(weight_ptr + columns, live & (weight_bytes == 2), other=0.0),)

    sums = ()
    squares = tl.zeros((1, BLOCK), tl.float32)
    for chunk in tl.static_range(CHUNKS):
        columns = chunk * BLOCK + lanes
        x = inputs[chunk]
        if adds != 0:
            x += residuals[chunk]
            tl.store(sum_ptr + row * k + columns, x, columns < k)
        sums += (x,)
        squares += x.to(tl.float32) * x.to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum(squares, 1) / size + eps)[:, None]

    chunks = ()
    for chunk in tl.static_range(CHUNKS):
        columns = chunk * BLOCK + lanes
        weight = weights[chunk].to(tl.float32)
        if weight_bytes == 4:
            weight = tl.load(wide_weight_ptr + columns, columns < k, other=0.0)
        y = sums[chunk].to(tl.float32) * inverse_rms
        if rounds_twice != 0:
            y = _narrow(y, DTYPE).to(tl.float32)
        chunks += (_narrow(y * (weight + weight_offset), DTYPE),)
    _store_operands(
        chunks,
        _Outputs(out_ptr, scale_ptr, row_scale_ptr, num_rows, k),
        _Copies(
            first_scale_ptr=input_scale_ptr,
            second_scale_ptr=second_scale_ptr,
            third_scale_ptr=third_scale_ptr,
            number=copies,
            stride_values=stride_out,
            stride_scales=stride_scale,
        ),
        _Encoding(FORMAT, WGMMA_ORDER, PLAIN),
    )


@triton.jit
def silu_mul_quantize(
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    stride_gate: tl.int64,
    stride_up: tl.int64,
    rounds_twice: tl.int32,
    out_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    row_scale_ptr: tl.tensor,
    input_scale_ptr: tl.tensor,
    second_scale_ptr: tl.tensor,
    third_scale_ptr: tl.tensor,
    copies: tl.int32,
    stride_out: tl.int64,
    stride_scale: tl.int64,
    num_rows: tl.int32,
    k: tl.int32,
    FORMAT: tl.constexpr,
    WGMMA_ORDER: tl.constexpr,
    PLAIN: tl.constexpr,
    CHUNKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`silu(gate) * up`. With `rounds_twice`, `silu(gate)` is rounded before it is multiplied.

    Grid: (rows, parts of a row). A scale that comes from the row's maximum allows only one part.
    """
    DTYPE: tl.constexpr = gate_ptr.dtype.element_ty
    LOG2_E: tl.constexpr = 1.4426950408889634
    row = tl.program_id(0).to(tl.int64)

    gates, ups = (), ()
    for chunk in tl.static_range(CHUNKS):
        columns = (tl.program_id(1) * CHUNKS + chunk) * BLOCK + tl.arange(0, BLOCK)[None, :]
        gates += (tl.load(gate_ptr + row * stride_gate + columns, columns < k, other=0.0),)
        ups += (tl.load(up_ptr + row * stride_up + columns, columns < k, other=0.0),)

    chunks = ()
    for chunk in tl.static_range(CHUNKS):
        gate = gates[chunk].to(tl.float32)
        # `tl.exp` and division would each spend three more instructions on subnormal numbers.
        sqrt_sigmoid = tl.rsqrt(1.0 + tl.exp2(gate * -LOG2_E))
        y = gate * sqrt_sigmoid * sqrt_sigmoid
        if rounds_twice != 0:
            y = _narrow(y, DTYPE).to(tl.float32)
        chunks += (_narrow(y * ups[chunk].to(tl.float32), DTYPE),)
    _store_operands(
        chunks,
        _Outputs(out_ptr, scale_ptr, row_scale_ptr, num_rows, k),
        _Copies(
            first_scale_ptr=input_scale_ptr,
            second_scale_ptr=second_scale_ptr,
            third_scale_ptr=third_scale_ptr,
            number=copies,
            stride_values=stride_out,
            stride_scales=stride_scale,
        ),
        _Encoding(FORMAT, WGMMA_ORDER, PLAIN),
    )


_MULTIPLES = {"k": 8, "stride_out": 16, "stride_scale": 16}
RMS_NORM_QUANTIZE = Kernel(rms_norm_quantize, _MULTIPLES | {"stride_x": 8, "stride_residual": 8})
SILU_MUL_QUANTIZE = Kernel(silu_mul_quantize, _MULTIPLES | {"stride_gate": 8, "stride_up": 8})
