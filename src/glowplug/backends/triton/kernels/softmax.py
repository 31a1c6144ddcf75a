"""The main loop of attention: an online softmax over tiles of keys.

Its state is three tensors with one row per query row:

    peak    the largest scaled score so far
    total   the sum of `exp2(scaled score - peak)`
    acc     the sum of the values, each weighted in the same way
"""

from typing import NamedTuple

import triton
import triton.language as tl

from glowplug.backends.triton.kernels.indices import clamp_page


class Queries(NamedTuple):
    """A tile of queries `q: [BLOCK_M, BLOCK_D]`. The other fields have one value per row."""

    q: tl.tensor
    # A query's place in its sequence, which is also the last key that it sees.
    positions: tl.tensor
    # What a score is multiplied by before the softmax, and with SOFTCAP before the tanh.
    scales: tl.tensor
    tanh_scales: tl.tensor


class PagedKeys(NamedTuple):
    """One sequence's keys and values for one KV head. `table_ptr` is its row of the page table."""

    k_ptr: tl.tensor
    v_ptr: tl.tensor
    table_ptr: tl.tensor
    num_pages: tl.tensor
    stride_page: tl.tensor
    stride_slot: tl.tensor
    # The first key that any of the queries sees.
    first_key: tl.tensor
    num_keys: tl.tensor
    # One for all queries, or one for each.
    window: tl.tensor


class TileRange(NamedTuple):
    """`num_tiles` tiles of keys from `first_tile` on, not counting those of the gap.

    The gap applies only if WINDOWED. It lets one loop take both edges of the window.
    """

    first_tile: tl.tensor
    num_tiles: tl.tensor
    gap_start: tl.tensor
    gap_size: tl.tensor


class LoopConfig(NamedTuple):
    """The constexprs of the loop."""

    HEAD_DIM: tl.constexpr
    PAGE_SIZE: tl.constexpr
    BLOCK_N: tl.constexpr
    SOFTCAP: tl.constexpr
    # See `_load_cache`.
    SHARE_FP8: tl.constexpr


@triton.jit
def attend(
    acc: tl.tensor,
    total: tl.tensor,
    peak: tl.tensor,
    queries: Queries,
    cache: PagedKeys,
    tiles: TileRange,
    config: LoopConfig,
    MASKED: tl.constexpr,
    WINDOWED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Add tiles of keys to the softmax's state. Unless MASKED, every row sees every key of them."""
    BLOCK_M: tl.constexpr = queries.q.shape[0]
    BLOCK_D: tl.constexpr = queries.q.shape[1]
    SHARE_KEYS: tl.constexpr = config.SHARE_FP8 and BLOCK_M > 32
    lanes = tl.arange(0, config.BLOCK_N)
    dims = tl.arange(0, BLOCK_D)[None, :]
    # The caller rules out an empty range; `tiles.multiply` says why the compiler must know it.
    for index in range(tl.maximum(tiles.num_tiles, 1)):
        tile = tiles.first_tile + index
        if WINDOWED:
            tile += tl.where(tile >= tiles.gap_start, tiles.gap_size, 0)
        keys = tile * config.BLOCK_N + lanes
        stored = keys < cache.num_keys
        if WINDOWED:
            # Pages that have left the window may have been freed.
            stored &= keys >= cache.first_key
        offsets = _key_offsets(cache, tile, lanes, stored, dims, config)
        mask = dims < config.HEAD_DIM
        if MASKED:
            # Unused slots may hold NaN, which a weight of zero would not cancel.
            mask &= stored[:, None]

        k = _load_cache(cache.k_ptr + offsets, mask, SHARE_KEYS)
        scores = tl.dot(queries.q, k.to(queries.q.dtype).T)
        if config.SOFTCAP:
            # tanh(x) is 1 - 2 / (exp(2x) + 1).
            scores = 1.0 - 2.0 / (tl.exp2(scores * queries.tanh_scales[:, None]) + 1.0)
        if MASKED:
            visible = keys[None, :] <= queries.positions[:, None]
            if WINDOWED:
                visible &= keys[None, :] > (queries.positions - cache.window)[:, None]
            scores = tl.where(visible, scores, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1) * queries.scales)
        weights = tl.exp2(scores * queries.scales[:, None] - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        v = _load_cache(cache.v_ptr + offsets, mask, config.SHARE_FP8)
        acc = tl.dot(weights.to(v.dtype), v, acc * decay[:, None])
        peak = new_peak
    return acc, total, peak


@triton.jit
def natural_lse(base2_lse: tl.tensor) -> tl.tensor:
    """Return a log-sum-exp in base e. A row that saw nothing is still at its first peak, -1e30."""
    LN_2: tl.constexpr = 0.6931471805599453
    return tl.where(base2_lse <= -1e30, float("-inf"), base2_lse * LN_2)


@triton.jit
def _key_offsets(
    cache: PagedKeys,
    tile: tl.tensor,
    lanes: tl.tensor,
    stored: tl.tensor,
    dims: tl.tensor,
    config: LoopConfig,
) -> tl.tensor:
    """Look a tile's keys up in the page table, and return their offsets `[BLOCK_N, BLOCK_D]`.

    Page offsets pass 2**31 in a large cache, so pages are widened before they are multiplied.
    """
    BLOCK_N: tl.constexpr = config.BLOCK_N
    PAGE_SIZE: tl.constexpr = config.PAGE_SIZE
    if PAGE_SIZE % BLOCK_N == 0:
        # The whole tile lies in one page.
        TILES_PER_PAGE: tl.constexpr = PAGE_SIZE // BLOCK_N
        page = clamp_page(tl.load(cache.table_ptr + tile // TILES_PER_PAGE), cache.num_pages)
        page_offset = page.to(tl.int64) * cache.stride_page
        tile_offset = page_offset + tile % TILES_PER_PAGE * BLOCK_N * cache.stride_slot
        return tile_offset + (lanes[:, None] * cache.stride_slot + dims)
    else:
        keys = tile * BLOCK_N + lanes
        pages = tl.load(cache.table_ptr + keys // PAGE_SIZE, stored, other=0)
        page_offsets = clamp_page(pages, cache.num_pages).to(tl.int64) * cache.stride_page
        return (page_offsets + keys % PAGE_SIZE * cache.stride_slot)[:, None] + dims


@triton.jit
def _load_cache(ptrs: tl.tensor, mask: tl.tensor, SHARE: tl.constexpr) -> tl.tensor:
    """Load keys or values, and widen FP8 to float16.

    With SHARE, FP8 is widened once for all warps, and reaches them through shared memory.
    Otherwise each warp widens its own operand, which for V means gathering it byte by byte.
    """
    values = tl.load(ptrs, mask, other=0.0)
    if values.dtype == tl.float8e4nv:
        values = values.to(tl.float16)
        if SHARE:
            # Triton moves no change of layout across an instruction with side effects.
            values = tl.inline_asm_elementwise(
                "mov.b32 $0, $1;", "=r,r", [values], tl.float16, is_pure=False, pack=2
            )
    return values
