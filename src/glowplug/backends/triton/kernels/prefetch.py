"""Ask L2 for a product's first weights while the kernel before it is still running."""

import triton
import triton.language as tl

from glowplug.backends.triton.kernels.addresses import TileConfig, Weights, padded_rows
from glowplug.backends.triton.kernels.dependent import prefetch_lines_to_l2, prefetch_to_l2
from glowplug.backends.triton.kernels.loaders import tile_bytes


@triton.jit
def prefetch_weights(
    weights: Weights,
    first_row: tl.tensor,
    k: tl.tensor,
    first_step: tl.tensor,
    end_step: tl.tensor,
    starts_early: tl.tensor,
    config: TileConfig,
    PDL: tl.constexpr,
) -> None:
    """Start to fetch into L2 what `multiply` reads first, and the row scales that it reads last.

    This is safe before `wait_for_inputs`. `first_row` must be a row of the matrix. Unless the
    launch `starts_early`, the loop's own loads follow at once, and prefetching would hold them up.
    """
    FLOAT32_BYTES: tl.constexpr = 4
    if PDL:
        if starts_early != 0:
            _prefetch_steps(weights, first_row, k, first_step, end_step, config)
        if weights.global_ptr is not None:
            _prefetch(weights.global_ptr, first_row * FLOAT32_BYTES, config.BLOCK_N * FLOAT32_BYTES)


@triton.jit
def _prefetch_steps(
    weights: Weights,
    first_row: tl.tensor,
    k: tl.tensor,
    first_step: tl.tensor,
    end_step: tl.tensor,
    config: TileConfig,
) -> None:
    """Prefetch the values and the block scales of the first steps."""
    PROGRAMS_PER_PANEL: tl.constexpr = 128 // config.BLOCK_N
    FLOAT32_BYTES: tl.constexpr = 4
    # As many steps as the pipeline holds. Once those are under way, it loads ahead by itself.
    end_step = tl.minimum(end_step, first_step + config.STAGES)
    first_k_tile = first_step * config.BLOCK_K // 128
    num_tiles = tl.cdiv(end_step * config.BLOCK_K, 128) - first_k_tile
    first_tile = (first_row // 128).to(tl.int64) * tl.cdiv(k, 128) + first_k_tile
    value_bytes, scale_bytes = tile_bytes(config)

    if config.ROW_MAJOR:
        _prefetch_rows(weights.value_ptr, first_row, k, first_step, end_step, config)
    else:
        # A panel's tiles are contiguous, but one program's rows of them are not. So the
        # programs of a panel, which run together, each fetch an equal share of the whole range.
        share = num_tiles * (value_bytes // PROGRAMS_PER_PANEL)
        start = first_tile * value_bytes + first_row % 128 // config.BLOCK_N * share
        _prefetch(weights.value_ptr, start, share)
    if config.ROW_MAJOR and config.ROW_SCALES:
        for k_tile in range(first_k_tile, first_k_tile + num_tiles):
            start = (k_tile * padded_rows(weights) + first_row) * FLOAT32_BYTES
            _prefetch(weights.scale_ptr, start, config.BLOCK_N * FLOAT32_BYTES)
    elif weights.scale_ptr is not None:
        _prefetch(weights.scale_ptr, first_tile * scale_bytes, num_tiles * scale_bytes)


@triton.jit
def _prefetch_rows(
    ptr: tl.tensor,
    first_row: tl.tensor,
    k: tl.tensor,
    first_step: tl.tensor,
    end_step: tl.tensor,
    config: TileConfig,
) -> None:
    """Prefetch up to STAGES steps of BLOCK_N rows of one-byte elements, which lie by rows."""
    # Half a cache line, which is all that a step of 128 takes from a row of FP4.
    PIECE: tl.constexpr = 64
    # A uint8 holds two FP4 values.
    PER_BYTE: tl.constexpr = 2 if tl.uint8 == ptr.dtype.element_ty else 1
    STEP_BYTES: tl.constexpr = config.BLOCK_K // PER_BYTE
    PIECES: tl.constexpr = (STEP_BYTES + PIECE - 1) // PIECE
    rows = first_row + tl.arange(0, config.BLOCK_N)[:, None]
    ptrs = ptr + rows.to(tl.int64) * (k // PER_BYTE) + tl.arange(0, PIECES)[None, :] * PIECE
    for index in tl.static_range(config.STAGES):
        # A program with fewer steps asks for its last one again, and so stays within its rows.
        step = tl.maximum(tl.minimum(first_step + index, end_step - 1), 0)
        prefetch_lines_to_l2(ptrs + step * STEP_BYTES)


@triton.jit
def _prefetch(ptr: tl.tensor, first_byte: tl.tensor, num_bytes: tl.tensor) -> None:
    """Prefetch a range that is known to lie within its tensor, which is aligned."""
    UNIT: tl.constexpr = 16
    # Only whole units are fetched, and a few scales may not span one.
    start = first_byte & -UNIT
    end = first_byte + num_bytes
    prefetch_to_l2(ptr, start, end - start, tensor_bytes=end, PDL=True)
