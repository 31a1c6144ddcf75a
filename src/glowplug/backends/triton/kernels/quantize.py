"""Activation quantizers. A row's scales depend on that row alone.

The input is `x: [num_rows, k]`. `encode.py` describes the layout of the outputs.
"""

import triton
import triton.language as tl

from glowplug.backends.triton.kernels.dependent import wait_for_inputs
from glowplug.backends.triton.kernels.encode import (
    Region,
    exponent_bits,
    inverse_power_of_two,
    positive,
    power_of_two,
    saturating_divide,
    scale_for_peak,
    store_fp8,
    store_fp8_tile,
    store_mx,
    store_nvfp4,
)
from glowplug.jit.binary import Kernel


@triton.jit
def _load_rows(
    x_ptr: tl.tensor,
    stride_x: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    columns: tl.tensor,
    k: tl.tensor,
) -> tl.tensor:
    """Return `x[rows, columns]` in float32, with zeros outside `x`."""
    offsets = rows[:, None].to(tl.int64) * stride_x + columns[None, :]
    x = tl.load(x_ptr + offsets, live[:, None] & (columns < k)[None, :], other=0.0)
    return x.to(tl.float32)


@triton.jit
def quantize_fp8(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    num_rows: tl.int32,
    k: tl.int32,
    stride_x: tl.int64,
    WGMMA_ORDER: tl.constexpr,
    PLAIN: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """FP8 with one float32 scale per 128 values. Grid: (row blocks * k_tiles,)."""
    TILE: tl.constexpr = 128
    wait_for_inputs(PDL)
    k_tiles = tl.cdiv(k, TILE)
    tile = tl.program_id(0) % k_tiles
    rows = tl.program_id(0) // k_tiles * ROWS + tl.arange(0, ROWS)
    live = rows < num_rows
    first_column = tile * TILE
    x = _load_rows(x_ptr, stride_x, rows, live, first_column + tl.arange(0, TILE), k)
    if PLAIN:
        scale_ptrs = scale_ptr + (rows * k_tiles + tile)
    else:
        scale_ptrs = scale_ptr + (tile * num_rows + rows)
    region = Region(rows, live, num_rows, first_column, width=k_tiles * TILE)
    store_fp8_tile(x, out_ptr, scale_ptrs, region, WGMMA_ORDER)


@triton.jit
def quantize_rows(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    row_scale_ptr: tl.tensor,
    input_scale_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    num_rows: tl.int32,
    k: tl.int32,
    stride_x: tl.int64,
    stride_ids: tl.int32,
    num_experts: tl.int32,
    NVFP4: tl.constexpr,
    WGMMA_ORDER: tl.constexpr,
    PLAIN: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """FP8 or NVFP4 under `row_scale: [num_rows]`. Grid: (row blocks, splits of K).

    The row scale is `input_scale`, indexed by the expert `ids` if those are given. Without an input
    scale, it comes from the row's maximum.
    """
    wait_for_inputs(PDL)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live = rows < num_rows
    if input_scale_ptr is None:
        largest = tl.zeros((ROWS, BLOCK), tl.float32)
        for start in range(0, k, BLOCK):
            x = _load_rows(x_ptr, stride_x, rows, live, start + tl.arange(0, BLOCK), k)
            largest = tl.maximum(largest, tl.abs(x))
        row_scale = scale_for_peak(tl.max(largest, 1), NVFP4)
    elif ids_ptr is None:
        row_scale = positive(tl.broadcast_to(tl.load(input_scale_ptr), (ROWS,)))
    else:
        expert = tl.load(ids_ptr + rows * stride_ids, live, other=-1)
        stored_ptrs = input_scale_ptr + expert
        stored = tl.load(stored_ptrs, mask=(expert >= 0) & (expert < num_experts), other=1.0)
        row_scale = positive(stored)
    tl.store(row_scale_ptr + rows, row_scale, live & (tl.program_id(1) == 0))

    width = tl.cdiv(k, 128) * 128
    for block in range(tl.program_id(1), tl.cdiv(width, BLOCK), tl.num_programs(1)):
        first_column = block * BLOCK
        values = _load_rows(x_ptr, stride_x, rows, live, first_column + tl.arange(0, BLOCK), k)
        region = Region(rows, live, num_rows, first_column, width)
        if NVFP4:
            store_nvfp4(values, row_scale, out_ptr, scale_ptr, region, PLAIN)
        else:
            store_fp8(saturating_divide(values, row_scale[:, None]), out_ptr, region, WGMMA_ORDER)


@triton.jit
def quantize_mx(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    num_rows: tl.int32,
    k: tl.int32,
    stride_x: tl.int64,
    FP4: tl.constexpr,
    PLAIN: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """MXFP4 or MXFP8. Grid: (row blocks, blocks of K)."""
    wait_for_inputs(PDL)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    first_column = tl.program_id(1) * BLOCK
    live = rows < num_rows
    columns = first_column + tl.arange(0, BLOCK)
    region = Region(rows, live, num_rows, first_column, width=tl.cdiv(k, 128) * 128)
    x = _load_rows(x_ptr, stride_x, rows, live, columns, k)
    store_mx(x, out_ptr, scale_ptr, region, FP4, PLAIN)


@triton.jit
def scale_rows(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    row_scale_ptr: tl.tensor,
    k: tl.int32,
    stride_x: tl.int64,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Narrow float32 rows to float16 under `row_scale`, a power of two. Grid: (rows,).

    The scale puts a row's largest value between 2**14 and 2**15, unless that is under 2**-63.
    """
    FRACTION_BITS: tl.constexpr = 23
    LEAST_EXPONENT: tl.constexpr = 127 - 63
    TARGET_EXPONENT: tl.constexpr = 14
    wait_for_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    x_ptr += row * stride_x
    peak = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, k, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + columns, columns < k, other=0.0)
        peak = tl.maximum(peak, exponent_bits(x))
    exponent = tl.maximum(tl.max(peak) >> FRACTION_BITS, LEAST_EXPONENT) - TARGET_EXPONENT
    tl.store(row_scale_ptr + row, power_of_two(exponent))
    inverse = inverse_power_of_two(exponent)
    for first in range(0, k, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + columns, columns < k, other=0.0)
        tl.store(out_ptr + row * k + columns, (x * inverse).to(tl.float16), columns < k)


_MULTIPLES = {"k": 8, "stride_x": 8}
QUANTIZE_FP8 = Kernel(quantize_fp8, _MULTIPLES)
QUANTIZE_ROWS = Kernel(quantize_rows, _MULTIPLES, unaligned=("ids_ptr",))
QUANTIZE_MX = Kernel(quantize_mx, _MULTIPLES)
SCALE_ROWS = Kernel(scale_rows, _MULTIPLES)
