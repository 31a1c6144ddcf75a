"""A main loop for a few tokens, whose warps split K among themselves. It takes INT4 weights.

Decoding needs many warps on each SM, and a warp of `wgmma` takes 16 rows of weights. A layer has
too few rows for that. Split-K makes up for it, but then needs a second launch to add the parts.

So the loop takes STACK tiles along K, and stacks them into one taller left operand. It stacks the
matching slices of `x` into the right one. The blocks on the product's diagonal then add up to the
result. The others are thrown away, which costs only tensor cores that would be idle.
"""

import triton
import triton.language as tl

from glowplug.backends.triton.kernels.addresses import Inputs, TileConfig, Weights
from glowplug.backends.triton.kernels.decode_int4 import decode_int4, load_layout_hint
from glowplug.backends.triton.kernels.tiles import wait_for_product


@triton.jit
def multiply_stacked(
    inputs: Inputs,
    weights: Weights,
    first_row: tl.tensor,
    k: tl.tensor,
    first_step: tl.tensor,
    end_step: tl.tensor,
    config: TileConfig,
) -> tl.tensor:
    """Return the first result of `tiles.multiply`. BLOCK_K must divide `k`."""
    TILE: tl.constexpr = 128
    STACK: tl.constexpr = config.STACK
    STACKS_PER_STEP: tl.constexpr = config.BLOCK_K // (STACK * TILE)
    BLOCK_M: tl.constexpr = inputs.rows.shape[0]
    BLOCK_N: tl.constexpr = config.BLOCK_N
    WORDS: tl.constexpr = TILE // 8
    GROUPS: tl.constexpr = TILE // config.GROUP
    DTYPE: tl.constexpr = inputs.value_ptr.dtype.element_ty
    k_tiles = tl.cdiv(k, TILE)

    # Each row of both operands has a place in the stack: which of the tiles it is from.
    w_rows = tl.arange(0, STACK * BLOCK_N)[:, None]
    w_places = w_rows // BLOCK_N
    x_places = tl.arange(0, STACK * BLOCK_M) // BLOCK_M

    # A panel's tiles follow one another, so they can be counted in rows of 128 weights.
    start = (first_row // TILE).to(tl.int64) * k_tiles * TILE + first_row % TILE
    stored_rows = w_places * TILE + w_rows % BLOCK_N
    word_ptr = weights.value_ptr.to(tl.pointer_type(tl.uint32)) + start * WORDS
    word_offsets = stored_rows * WORDS + tl.arange(0, WORDS)[None, :]
    group_ptr = weights.scale_ptr.to(tl.pointer_type(tl.uint32)) + start * GROUPS
    group_offsets = stored_rows * GROUPS + tl.arange(0, GROUPS)[None, :]
    # Loaded ahead of the loop, so that nothing waits for memory after it.
    row_scales = tl.load(weights.global_ptr + first_row + w_rows % BLOCK_N)
    hint = load_layout_hint(weights)

    x_rows = _once_for_each_place(inputs.rows, STACK)[:, None]
    x_columns = x_places[:, None] * TILE + tl.arange(0, TILE)[None, :]
    x_ptrs = inputs.value_ptr + x_rows.to(tl.int64) * inputs.stride + x_columns

    acc = tl.zeros((STACK * BLOCK_N, STACK * BLOCK_M), tl.float32)
    # As in `multiply`, the compiler must see that the loop runs at least once.
    for index in tl.range(0, tl.maximum(end_step - first_step, 1), num_stages=config.STAGES):
        for part in tl.static_range(STACKS_PER_STEP):
            tile = ((first_step + index) * STACKS_PER_STEP + part) * STACK
            x = tl.load(x_ptrs + tile * TILE, x_rows < inputs.num_rows, other=0.0)
            groups = tl.load(group_ptr + tile * (TILE * GROUPS) + group_offsets)
            words = tl.load(word_ptr + tile * (TILE * WORDS) + word_offsets)
            acc = tl.dot(decode_int4(words, groups, hint, DTYPE, config), x.T, acc)
        if config.WAIT_EACH_STEP:
            acc = wait_for_product(acc)

    diagonal = tl.where(w_places == x_places[None, :], acc, 0.0)
    by_place = tl.sum(diagonal.reshape(STACK * BLOCK_N, STACK, BLOCK_M), 1)
    return tl.sum((by_place * row_scales).reshape(STACK, BLOCK_N, BLOCK_M), 0).T


@triton.jit
def _once_for_each_place(rows: tl.tensor, STACK: tl.constexpr) -> tl.tensor:
    ROWS: tl.constexpr = rows.shape[0]
    return tl.broadcast_to(rows[None, :], (STACK, ROWS)).reshape(STACK * ROWS)
