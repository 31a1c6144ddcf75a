"""Quantize a dense weight straight into a layer's buffers, with the bits of `gp.quantize`.

`weight_scales.py` chooses the scales, and `weight_io.py` knows the layouts.
"""

import triton
import triton.language as tl

from glowplug.backends.triton.kernels.weight_io import (
    DenseRows,
    StoredRows,
    load_dense,
    store_block_scale,
    store_group_scales,
    store_values,
)
from glowplug.backends.triton.kernels.weight_rounding import divide_exactly, exponent_value
from glowplug.backends.triton.kernels.weight_scales import (
    Method,
    fp8_block_scale,
    fp8_row_scale,
    scale_mx,
    scale_nvfp4,
)
from glowplug.jit.binary import Kernel


@triton.jit
def quantize_weight(
    dense_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    global_ptr: tl.tensor,
    shared_ptr: tl.tensor,
    dense_dtype: tl.int32,
    dtype_max: tl.float32,
    num_rows: tl.int32,
    k: tl.int32,
    stride_matrix: tl.int64,
    stride_row: tl.int64,
    first_stored_row: tl.int64,
    padded_rows: tl.int32,
    rows_to_write: tl.int32,
    row_major: tl.int32,
    row_scales: tl.int32,
    search: tl.int32,
    FORMAT: tl.constexpr,
    WGMMA_ORDER: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Quantize the finite weights `dense: [matrices, num_rows, k]`.

    The dtype, the method and the layout are run-time arguments, so a format has one binary.
    In `fp8_block`, a program takes one block. Otherwise it takes ROWS rows, COLUMNS at a time.
    Grid: (matrices * blocks of ROWS rows * programs for those rows,).

    Args:
        dense_ptr: The weights, viewed as int16. Their strides count elements of their own dtype.
        values_ptr, scale_ptr, global_ptr: The layer's buffers, as far as it has them.
        shared_ptr: `[matrices]`, the global scales of a format in which rows share one.
        dense_dtype, dtype_max: The weights' dtype, as in `DenseRows`, and its largest number.
        first_stored_row: Where the first matrix goes.
        padded_rows: The stored rows of each of the layer's matrices.
        rows_to_write: `num_rows`, or more if the layout's padding follows. That gets zeros.
        row_major, row_scales: The layout.
        search: 1 for the method "search", and 0 for "max".
    """
    TILE: tl.constexpr = 128
    k_tiles = tl.cdiv(k, TILE)
    programs_per_row = k_tiles if FORMAT == "fp8_block" else 1
    row_block = tl.program_id(0) // programs_per_row
    row_blocks = tl.cdiv(rows_to_write, ROWS)
    matrix = (row_block // row_blocks).to(tl.int64)
    first_row = row_block % row_blocks * ROWS
    rows = first_row + tl.arange(0, ROWS)

    row_offsets = matrix * stride_matrix + rows.to(tl.int64) * stride_row
    dense = DenseRows(dense_ptr, dense_dtype, row_offsets, rows < num_rows, k)
    stored_rows = first_stored_row + matrix * padded_rows + rows
    stored = StoredRows(stored_rows, rows < rows_to_write, k_tiles, row_major != 0)
    # Padding has nothing to search for.
    method = Method((search != 0) & (first_row < num_rows), dtype_max)

    if FORMAT == "fp8_block":
        tile = tl.program_id(0) % k_tiles
        x = load_dense(dense, tile * TILE, TILE, FP4=False)
        scale = fp8_block_scale(x, method)
        store_values(divide_exactly(x, scale), values_ptr, stored, tile * TILE, False, WGMMA_ORDER)
        scales = tl.where(dense.live, scale, 0.0)
        store_block_scale(scales, scale_ptr, stored, tile, padded_rows, row_scales != 0)
    elif FORMAT == "fp8_channel":
        global_scale = fp8_row_scale(dense, method, COLUMNS)
        _write_fp8_rows(dense, stored, values_ptr, global_scale, WGMMA_ORDER, COLUMNS)
    elif FORMAT == "fp8_tensor":
        global_scale = tl.load(shared_ptr + matrix)
        _write_fp8_rows(dense, stored, values_ptr, global_scale, WGMMA_ORDER, COLUMNS)
    elif FORMAT == "nvfp4":
        global_scale = tl.load(shared_ptr + matrix)
        for first in range(0, k, COLUMNS):
            x = load_dense(dense, first, COLUMNS, FP4=True)
            scaled, scales = scale_nvfp4(x, global_scale, method)
            store_values(scaled, values_ptr, stored, first, True, WGMMA_ORDER)
            store_group_scales(scales, scale_ptr, stored, first, GROUP=16)
    else:
        tl.static_assert(FORMAT == "mxfp8" or FORMAT == "mxfp4")
        global_scale = _write_mx_rows(
            dense, stored, values_ptr, scale_ptr, method, FORMAT == "mxfp4", WGMMA_ORDER, COLUMNS
        )
    if global_ptr is not None:
        tl.store(global_ptr + stored.rows, tl.where(dense.live, global_scale, 0.0), stored.live)


@triton.jit
def _write_fp8_rows(
    dense: DenseRows,
    stored: StoredRows,
    values_ptr: tl.tensor,
    scale: tl.tensor,
    WGMMA_ORDER: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    for first in range(0, dense.k, COLUMNS):
        x = load_dense(dense, first, COLUMNS, FP4=False)
        store_values(divide_exactly(x, scale), values_ptr, stored, first, False, WGMMA_ORDER)


@triton.jit
def _write_mx_rows(
    dense: DenseRows,
    stored: StoredRows,
    values_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    method: Method,
    FP4: tl.constexpr,
    WGMMA_ORDER: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Write values and scales. Return for each row what `row_layout.largest_scales` gives."""
    GROUP: tl.constexpr = 32
    largest = tl.full((dense.live.shape[0], COLUMNS // GROUP), 1, tl.int32)
    for first in range(0, dense.k, COLUMNS):
        x = load_dense(dense, first, COLUMNS, FP4)
        scaled, scales = scale_mx(x, method, FP4)
        store_values(scaled, values_ptr, stored, first, FP4, WGMMA_ORDER)
        store_group_scales(scales, scale_ptr, stored, first, GROUP)
        largest = tl.maximum(largest, scales)
    return exponent_value(tl.max(largest, 1))


QUANTIZE_WEIGHT = Kernel(
    quantize_weight,
    multiples={"k": 8, "stride_matrix": 8, "stride_row": 8},
    unaligned=("shared_ptr",),
)
