"""Read a dense weight, and write its codes to a layer's buffers, for `quantize_weight.py`.

The buffers are in `TiledLayout` or in `RowMajorLayout`, which is told at run time. Both pad each
matrix to whole tiles of 128 x 128. So stacked experts are addressed as one tall matrix, whose rows
are called stored rows here. `addresses.py` is the side that reads them.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from glowplug.backends.triton.kernels.encode import to_e4m3
from glowplug.backends.triton.kernels.weight_rounding import round_to_codes


class DenseRows(NamedTuple):
    """Some rows of a dense weight.

    Attributes:
        ptr: The weight, whatever its dtype.
        dtype: Its index in `weight_quantizer.DENSE_DTYPES`.
        offsets: Where each row starts.
        live: The rows that exist. The others read as zeros, and so do the columns from `k` on.
    """

    ptr: tl.tensor
    dtype: tl.tensor
    offsets: tl.tensor
    live: tl.tensor
    k: tl.tensor


class StoredRows(NamedTuple):
    """The same rows in the layer's buffers.

    Attributes:
        rows: Their numbers among the stored rows, in int64.
        live: The rows to write, which may include the layout's padding.
        k_tiles: The tiles in a row.
        row_major: Whether the layout is `RowMajorLayout`.
    """

    rows: tl.tensor
    live: tl.tensor
    k_tiles: tl.tensor
    row_major: tl.tensor


@triton.jit
def load_dense(
    dense: DenseRows, first_column: tl.tensor, COLUMNS: tl.constexpr, FP4: tl.constexpr
) -> tl.tensor:
    """Return `[rows, COLUMNS]` in float32. One binary reads all three dtypes."""
    BFLOAT16: tl.constexpr = 0
    FLOAT16: tl.constexpr = 1
    if dense.dtype == BFLOAT16:
        x = _load_as(tl.bfloat16, dense, first_column, COLUMNS, FP4)
    elif dense.dtype == FLOAT16:
        x = _load_as(tl.float16, dense, first_column, COLUMNS, FP4)
    else:
        x = _load_as(tl.float32, dense, first_column, COLUMNS, FP4)
    return x


@triton.jit
def _load_as(
    DTYPE: tl.constexpr,
    dense: DenseRows,
    first_column: tl.tensor,
    COLUMNS: tl.constexpr,
    FP4: tl.constexpr,
) -> tl.tensor:
    """Give each thread the weights of 16 bytes of codes, so that threads need exchange little.

    For FP8, Triton does that by itself: it suits a load to a store of the same shape.
    """
    ptr = dense.ptr.to(tl.pointer_type(DTYPE))
    if FP4:
        RUN: tl.constexpr = 32
        columns = first_column + tl.arange(0, COLUMNS // RUN)[None, :, None] * RUN
        lengths = tl.where(dense.live[:, None, None], dense.k - columns, 0)
        runs = _load_runs(ptr, dense.offsets[:, None, None] + columns, lengths, RUN)
        x = runs.reshape(runs.shape[0], COLUMNS)
    else:
        columns = first_column + tl.arange(0, COLUMNS)[None, :]
        mask = dense.live[:, None] & (columns < dense.k)
        x = tl.load(ptr + dense.offsets[:, None] + columns, mask, other=0.0).to(tl.float32)
    return x


@triton.jit
def _load_runs(
    ptr: tl.tensor, starts: tl.tensor, lengths: tl.tensor, RUN: tl.constexpr
) -> tl.tensor:
    """Return `[rows, runs, RUN]`, with zeros from each run's length on.

    Triton would spread a run of more than 16 bytes over threads, so this joins shorter ones.
    """
    if RUN * ptr.dtype.element_ty.primitive_bitwidth <= 128:
        offsets = starts + tl.arange(0, RUN)[None, None, :]
        return tl.load(ptr + offsets, lengths > 0, other=0.0).to(tl.float32)
    else:
        HALF: tl.constexpr = RUN // 2
        first = _load_runs(ptr, starts, lengths, HALF)
        second = _load_runs(ptr, starts + HALF, lengths - HALF, HALF)
        halves = tl.join(first, second).permute(0, 1, 3, 2)
        return halves.reshape(starts.shape[0], starts.shape[1], RUN)


@triton.jit
def store_values(
    scaled: tl.tensor,
    values_ptr: tl.tensor,
    stored: StoredRows,
    first_column: tl.tensor,
    FP4: tl.constexpr,
    WGMMA_ORDER: tl.constexpr,
) -> None:
    """Round `scaled: [rows, columns]`, which was divided by its scales, and store the codes."""
    TILE: tl.constexpr = 128
    VECTOR_BYTES: tl.constexpr = 16
    PER_BYTE: tl.constexpr = 2 if FP4 else 1
    TILE_BYTES: tl.constexpr = TILE // PER_BYTE
    ROWS: tl.constexpr = scaled.shape[0]
    BYTES: tl.constexpr = scaled.shape[1] // PER_BYTE

    codes = _to_e2m1_pairs(scaled) if FP4 else to_e4m3(scaled)
    if WGMMA_ORDER:
        # As in `backends/wgmma_order.py`, each word of a vector gets every fourth pair.
        PAIR_BYTES: tl.constexpr = 2 // PER_BYTE
        codes = codes.reshape(ROWS, BYTES // VECTOR_BYTES, 4 // PAIR_BYTES, 4, PAIR_BYTES)
        codes = codes.permute(0, 1, 3, 2, 4).reshape(ROWS, BYTES)

    # Offsets are counted in a tile's rows, and multiplied last. The compiler then sees that they
    # are aligned.
    tiled_rows = stored.rows // TILE * TILE * stored.k_tiles + stored.rows % TILE
    row_starts = tl.where(stored.row_major, stored.rows * stored.k_tiles, tiled_rows)
    columns = tl.arange(0, BYTES)
    tiles = first_column // TILE + columns // TILE_BYTES
    tile_starts = tiles * tl.where(stored.row_major, 1, TILE)
    column_offsets = tile_starts * TILE_BYTES + columns % TILE_BYTES
    offsets = row_starts[:, None] * TILE_BYTES + column_offsets[None, :]
    tl.store(values_ptr + offsets, codes, stored.live[:, None] & (tiles < stored.k_tiles)[None, :])


@triton.jit
def _to_e2m1_pairs(scaled: tl.tensor) -> tl.tensor:
    """Round `[rows, columns]` to FP4, and return two codes in each byte, the even one low."""
    SMALLEST_NORMAL: tl.constexpr = 2.0**-126
    SIGN_BIT: tl.constexpr = 0b1000
    magnitudes = round_to_codes(tl.abs(scaled), FP4=True)
    # Scaled down to float32's least exponents, a magnitude has its code in bits 22 to 24.
    codes = (magnitudes * SMALLEST_NORMAL).to(tl.int32, bitcast=True) >> 22
    # As in `formats/fp4.py`, minus zero gets no sign.
    codes = tl.where(scaled < 0, codes | SIGN_BIT, codes)
    even, odd = codes.reshape(scaled.shape[0], scaled.shape[1] // 2, 2).split()
    return (even | (odd << 4)).to(tl.uint8)


@triton.jit
def store_group_scales(
    scales: tl.tensor,
    scale_ptr: tl.tensor,
    stored: StoredRows,
    first_column: tl.tensor,
    GROUP: tl.constexpr,
) -> None:
    """Store the bytes `scales: [rows, groups]`, one for each GROUP weights."""
    TILE: tl.constexpr = 128
    PER_TILE: tl.constexpr = TILE // GROUP
    row = (stored.rows % TILE).to(tl.int32)[:, None]
    group = first_column // GROUP + tl.arange(0, scales.shape[1])[None, :]
    tiled = (group // PER_TILE * TILE + row) * PER_TILE + group % PER_TILE
    # As in `backends/swizzle.py`, 128 rows and 4 groups are stored as [row % 32, row // 32, group].
    swizzled = group // 4 * (TILE * 4) + row % 32 * 16 + row // 32 * 4 + group % 4
    groups_per_row = stored.k_tiles * PER_TILE
    panel_starts = stored.rows // TILE * TILE * groups_per_row
    offsets = panel_starts[:, None] + tl.where(stored.row_major, swizzled, tiled)
    values = scales.to(tl.uint8).to(scale_ptr.dtype.element_ty, bitcast=True)
    tl.store(scale_ptr + offsets, values, stored.live[:, None] & (group < groups_per_row))


@triton.jit
def store_block_scale(
    scales: tl.tensor,
    scale_ptr: tl.tensor,
    stored: StoredRows,
    tile: tl.tensor,
    padded_rows: tl.tensor,
    row_scales: tl.tensor,
) -> None:
    """Store `scales: [128]` of one block of `fp8_block`: all with `row_scales`, else the first."""
    TILE: tl.constexpr = 128
    blocks = stored.rows // TILE * stored.k_tiles + tile
    tiled = blocks * TILE + stored.rows % TILE
    transposed = tile.to(tl.int64) * padded_rows + stored.rows
    offsets = tl.where(row_scales, tl.where(stored.row_major, transposed, tiled), blocks)
    tl.store(scale_ptr + offsets, scales, stored.live & (row_scales | (tl.arange(0, TILE) == 0)))
