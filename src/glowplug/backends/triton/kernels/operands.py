"""Quantize a row while it is still in registers, and store it as the operand of a product.

A program holds its part of one row as CHUNKS tensors of `[1, BLOCK]`, so that a width need not be
rounded up to a power of two. The row gets the very codes, scales and layout that `quantize.py`
would give it.

FORMAT is a quantizer in `formats.TILE_LOADERS`, or `a16` for none. `_store_operand` has a branch
for each. A new kernel computes its chunks and hands them to `store_operands`. Its launcher is an
`operands.OperandWriter`, which lists the parameters that the kernel must end with.
"""

# mypy cannot type a tuple whose length is decided while compiling.
# mypy: disable-error-code="assignment"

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


class Outputs(NamedTuple):
    """Where a GEMM's operand `[num_rows, k]` goes. Scales that it lacks are None."""

    value_ptr: tl.tensor
    scale_ptr: tl.tensor
    row_scale_ptr: tl.tensor
    num_rows: tl.tensor
    k: tl.tensor


class Copies(NamedTuple):
    """Up to three layers that store input scales, which each get an operand of their own."""

    # From `load_input_scales`.
    scales: tl.tuple
    number: tl.tensor
    # From one copy's values to the next's, and from its block scales to the next's.
    stride_values: tl.tensor
    stride_scales: tl.tensor


class Encoding(NamedTuple):
    """The constexprs that say how an operand is stored: see `encode.py`."""

    FORMAT: tl.constexpr
    WGMMA_ORDER: tl.constexpr
    PLAIN: tl.constexpr


@triton.jit
def narrow(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Round to 16 bits. Each `mov` only steers the compiler, and the assembler removes it."""
    # Without this one, a product of 16-bit values is computed in 16 bits. The assembler may then
    # fuse it with the sum that follows, and skip this rounding.
    x = tl.inline_asm_elementwise(
        "mov.b32 $0, $1;", "=r,r", [x.to(tl.float32)], tl.float32, is_pure=True, pack=1
    )
    # This one makes Triton convert pairs, where single values are slow.
    bits = x.to(DTYPE).to(tl.uint16, bitcast=True)
    bits = tl.inline_asm_elementwise(
        "mov.b32 $0, $1;", "=r,r", [bits], tl.uint16, is_pure=True, pack=2
    )
    return bits.to(DTYPE, bitcast=True)


@triton.jit
def load_input_scales(
    first_ptr: tl.tensor, second_ptr: tl.tensor, third_ptr: tl.tensor
) -> tl.tuple:
    """Return the three stored scales, or no scale if the pointers are None.

    Call it beside the kernel's first loads, so that they all wait for memory together.
    """
    if first_ptr is None:
        scales = ()
    else:
        scales = tl.load(first_ptr), tl.load(second_ptr), tl.load(third_ptr)
    return scales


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
    row: tl.tensor,
    start: tl.tensor,
    row_scale: tl.tensor,
    out_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    outputs: Outputs,
    encoding: Encoding,
) -> None:
    """Quantize this program's chunks into one copy of the operand."""
    CHUNKS: tl.constexpr = len(chunks)
    BLOCK: tl.constexpr = chunks[0].shape[1]
    rows = row + tl.arange(0, 1)
    width = tl.cdiv(outputs.k, 128) * 128
    for chunk in tl.static_range(CHUNKS):
        x = chunks[chunk].to(tl.float32)
        first_column = start + chunk * BLOCK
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
def store_operands(
    chunks: tl.tuple,
    row: tl.tensor,
    start: tl.tensor,
    outputs: Outputs,
    copies: Copies,
    encoding: Encoding,
) -> None:
    """Store a program's part of a row in one operand, or in one for each stored input scale.

    Args:
        chunks: 16-bit tensors of `[1, BLOCK]` that lie side by side, with zeros from column `k` on.
            128 divides BLOCK. A scale that comes from the row's maximum needs the whole row.
        row: The int32 index of the row.
        start: The column of the first chunk, a multiple of BLOCK.
    """
    if len(copies.scales) == 0:
        scale = 1.0
        if outputs.row_scale_ptr is not None:
            scale = scale_for_peak(_peak_of_row(chunks), NVFP4=encoding.FORMAT == "nvfp4")
            tl.store(outputs.row_scale_ptr + row, scale)
        _store_operand(
            chunks, row, start, scale, outputs.value_ptr, outputs.scale_ptr, outputs, encoding
        )
    else:
        first, second, third = copies.scales
        for copy in range(copies.number):
            scale = positive(tl.where(copy == 0, first, tl.where(copy == 1, second, third)))
            # Each copy's row scales start on a 16-byte boundary, which is 4 of them.
            offset = copy * tl.cdiv(outputs.num_rows, 4) * 4 + row
            tl.store(outputs.row_scale_ptr + offset, scale, start == 0)
            out_ptr = outputs.value_ptr + copy * copies.stride_values
            if outputs.scale_ptr is None:
                scale_ptr = None
            else:
                scale_ptr = outputs.scale_ptr + copy * copies.stride_scales
            _store_operand(chunks, row, start, scale, out_ptr, scale_ptr, outputs, encoding)


# What `Kernel` may assume of the parameters that a kernel passes on to `store_operands`.
OPERAND_MULTIPLES = {"k": 8, "stride_out": 16, "stride_scale": 16}
