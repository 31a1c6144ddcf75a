"""Paged attention and the cache write.

The query heads of one KV head share a tile: row `r` of a sequence is query `r // GROUP` of head
`r % GROUP`. Scores are kept in base 2, so `scale` includes log2(e).
"""

from typing import Any

import triton
import triton.language as tl

from glowplug.backends.triton.kernels.indices import (
    clamp_count,
    clamp_page,
    find_sequence,
    largest_offset,
    load_indices,
    token_range,
)
from glowplug.backends.triton.kernels.quantize import saturating_divide, to_e4m3
from glowplug.jit.binary import Kernel


@triton.jit
def write_kv(
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    k_cache_ptr: tl.tensor,
    v_cache_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    k_scale_ptr: tl.tensor,
    v_scale_ptr: tl.tensor,
    num_slots: tl.int64,
    num_kv_heads: tl.int32,
    stride_slots: tl.int32,
    stride_kt: tl.int64,
    stride_kh: tl.int64,
    stride_vt: tl.int64,
    stride_vh: tl.int64,
    stride_page: tl.int64,
    stride_slot: tl.int32,
    stride_head: tl.int64,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Grid: (tokens, blocks of num_kv_heads * HEAD_DIM). A slot outside the cache is skipped."""
    token = tl.program_id(0).to(tl.int64)
    slot = load_indices(slots_ptr, token, stride_slots, True)
    index = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    head, dim = index // HEAD_DIM, index % HEAD_DIM
    mask = (head < num_kv_heads) & (slot >= 0) & (slot < num_slots)
    k = tl.load(k_ptr + token * stride_kt + head * stride_kh + dim, mask)
    v = tl.load(v_ptr + token * stride_vt + head * stride_vh + dim, mask)
    if k_scale_ptr is not None:
        k = to_e4m3(saturating_divide(k.to(tl.float32), tl.load(k_scale_ptr + tl.arange(0, 1))))
        v = to_e4m3(saturating_divide(v.to(tl.float32), tl.load(v_scale_ptr + tl.arange(0, 1))))
    at = (slot // PAGE_SIZE).to(tl.int64) * stride_page + slot % PAGE_SIZE * stride_slot
    at += head * stride_head + dim
    tl.store(k_cache_ptr + at, k, mask)
    tl.store(v_cache_ptr + at, v, mask)


@triton.jit
def _row_offsets(
    rows: tl.tensor,
    first_token: tl.tensor,
    kv_head: tl.tensor,
    stride_token: tl.tensor,
    stride_head: tl.tensor,
    GROUP: tl.constexpr,
) -> tl.tensor:
    token = (first_token + rows // GROUP).to(tl.int64)
    return token * stride_token + (kv_head * GROUP + rows % GROUP) * stride_head


@triton.jit
def _zero_padding(
    out_ptr: tl.tensor, first_token: tl.tensor, end_token: tl.tensor, width: tl.tensor
) -> None:
    """Clear the rows of tokens that belong to no sequence."""
    out_ptr += tl.cast(first_token, tl.int64) * width
    size = (end_token - first_token).to(tl.int64) * width
    for start in range(0, size, 4096):
        at = start + tl.arange(0, 4096)
        tl.store(out_ptr + at, 0.0, at < size)


@triton.jit
def _load_cache(ptrs: tl.tensor, mask: tl.tensor, SHARE: tl.constexpr) -> tl.tensor:
    """With SHARE, FP8 is widened once for all warps, and reaches them through shared memory.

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


@triton.jit
def _attend(
    acc: tl.tensor,
    total: tl.tensor,
    peak: tl.tensor,
    q: tl.tensor,
    positions: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    table_ptr: tl.tensor,
    first_tile: tl.tensor,
    num_tiles: tl.tensor,
    gap_start: tl.tensor,
    gap_size: tl.tensor,
    first_key: tl.tensor,
    num_keys: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    tanh_scale: tl.tensor,
    num_pages: tl.tensor,
    stride_page: tl.tensor,
    stride_slot: tl.tensor,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    WINDOWED: tl.constexpr,
    SOFTCAP: tl.constexpr,
    SHARE_FP8: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Fold key tiles into an online softmax. Unless MASKED, every row sees every key of them.

    If WINDOWED, the tiles of the gap are passed over, so one loop takes both edges of the window.
    """
    lanes = tl.arange(0, BLOCK_N)
    dims = tl.arange(0, q.shape[1])[None, :]
    # The caller rules out an empty range; `tiles.multiply` says why the compiler must know it.
    for index in range(tl.maximum(num_tiles, 1)):
        tile = first_tile + index
        if WINDOWED:
            tile += tl.where(tile >= gap_start, gap_size, 0)
        keys = tile * BLOCK_N + lanes
        stored = keys < num_keys
        if WINDOWED:
            # Pages that have left the window may have been freed.
            stored &= keys >= first_key
        if PAGE_SIZE % BLOCK_N == 0:
            TILES: tl.constexpr = PAGE_SIZE // BLOCK_N
            page = clamp_page(tl.load(table_ptr + tile // TILES), num_pages)
            # Page offsets pass 2**31 in a large cache, so widen before multiplying.
            base = page.to(tl.int64) * stride_page + tile % TILES * BLOCK_N * stride_slot
            at = base + (lanes[:, None] * stride_slot + dims)
        else:
            page = clamp_page(tl.load(table_ptr + keys // PAGE_SIZE, stored, other=0), num_pages)
            at = (page.to(tl.int64) * stride_page + keys % PAGE_SIZE * stride_slot)[:, None] + dims
        mask = dims < HEAD_DIM
        if MASKED:
            # Unused slots may hold NaN, which a weight of zero would not cancel.
            mask &= stored[:, None]
        scores = tl.dot(q, _load_cache(k_ptr + at, mask, SHARE_FP8 and q.shape[0] > 32).T)
        if SOFTCAP:
            scores = 1.0 - 2.0 / (tl.exp2(scores * tanh_scale[:, None]) + 1.0)
        if MASKED:
            seen = keys[None, :] <= positions[:, None]
            if WINDOWED:
                seen &= keys[None, :] > (positions - window)[:, None]
            scores = tl.where(seen, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale[:, None] - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        v = _load_cache(v_ptr + at, mask, SHARE_FP8)
        acc = tl.dot(weights.to(v.dtype), v, acc * decay[:, None])
        peak = new_peak
    return acc, total, peak


@triton.jit
def attention(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    out_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    table_ptr: tl.tensor,
    lens_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    k_scale_ptr: tl.tensor,
    v_scale_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    num_tokens: tl.int32,
    num_seqs: tl.int32,
    num_kv_heads: tl.int32,
    num_pages: tl.int32,
    max_keys: tl.int32,
    decode_rows: tl.int32,
    window: tl.int32,
    scale: tl.float32,
    softcap: tl.float32,
    stride_qt: tl.int64,
    stride_qh: tl.int64,
    stride_page: tl.int64,
    stride_slot: tl.int32,
    stride_head: tl.int64,
    stride_table: tl.int64,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    WINDOWED: tl.constexpr,
    SOFTCAP: tl.constexpr,
    SHARE_FP8: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Grid: ((items + 1) * num_kv_heads, splits). The extra item clears padding tokens.

    With `partial_ptr` this is decode. An item is a sequence of at most `decode_rows` rows, whose
    keys are split evenly. Several splits write `partial: [items, kv heads, decode_rows, splits,
    HEAD_DIM]` and its log-sum-exp for `merge_splits`.

    Otherwise it is prefill, for the longer sequences. An item is a tile of rows, and sequence `s`
    owns the items from `starts[s] * GROUP // BLOCK_M + s`.
    """
    DECODE: tl.constexpr = partial_ptr is not None
    kv_head, item = tl.program_id(0) % num_kv_heads, tl.program_id(0) // num_kv_heads
    items = tl.num_programs(0) // num_kv_heads - 1
    split, splits = tl.program_id(1), tl.num_programs(1)
    width = num_kv_heads * (GROUP * HEAD_DIM)
    if item == items:
        if (kv_head == 0) & (split == 0):
            _zero_padding(out_ptr, 0, clamp_count(tl.load(starts_ptr), num_tokens), width)
            end_token = largest_offset(starts_ptr, num_seqs, num_tokens)
            _zero_padding(out_ptr, end_token, num_tokens, width)
        return
    if DECODE:
        seq = item
    else:
        item = items - 1 - item  # Late rows see the most keys, so start them first.
        seq = find_sequence(starts_ptr, item, num_seqs, num_tokens, GROUP, BLOCK_M)
    first_token, queries = token_range(starts_ptr, seq, num_tokens)
    num_keys = clamp_count(tl.load(lens_ptr + seq), max_keys)
    num_rows = queries * GROUP
    if DECODE:
        first_row = 0
    else:
        first_row = (item - first_token * GROUP // BLOCK_M - seq) * BLOCK_M
    if (first_row < 0) | (first_row >= num_rows) | ((num_rows <= decode_rows) != DECODE):
        return

    rows = first_row + tl.arange(0, BLOCK_M)
    dims = tl.arange(0, BLOCK_D)[None, :]
    mask = (rows < num_rows)[:, None] & (dims < HEAD_DIM)
    q_at = _row_offsets(rows, first_token, kv_head, stride_qt, stride_qh, GROUP)
    q = tl.load(q_ptr + q_at[:, None] + dims, mask, other=0.0)
    positions = num_keys - queries + rows // GROUP
    k_ptr += kv_head * stride_head
    v_ptr += kv_head * stride_head
    table_ptr += seq * stride_table
    acc = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)
    # A finite start keeps a row that sees no key free of NaN.
    peak = tl.full((BLOCK_M,), -1e30, tl.float32)
    if sinks_ptr is not None:
        # As the start of the first split, a sink is counted once.
        sink = tl.load(sinks_ptr + kv_head * GROUP + rows % GROUP) * 1.4426950408889634
        sink = tl.where(split == 0, sink, float("-inf"))
        peak = tl.maximum(peak, sink)
        total = tl.exp2(sink - peak)
    scales = tl.broadcast_to(scale, (BLOCK_M,))
    if k_scale_ptr is not None:
        scales *= tl.load(k_scale_ptr)
        if q.dtype == tl.bfloat16:
            # FP8 turns into float16 in a quarter of the instructions, so both products use that.
            # Each query is brought into its range by a power of two.
            wide = q.to(tl.float32)
            top = tl.max(wide.to(tl.int32, bitcast=True) & 0x7F800000, 1)
            top = tl.minimum(tl.maximum(top, 64 << 23), 253 << 23) - (14 << 23)
            q = (wide * ((254 << 23) - top).to(tl.float32, bitcast=True)[:, None]).to(tl.float16)
            scales *= top.to(tl.float32, bitcast=True)
    # tanh(x) is 1 - 2 / (exp(2x) + 1), and the softcap then takes the place of the scale.
    tanh_scale = scales
    if SOFTCAP:
        tanh_scale = 2.0 * scales / softcap
        scales = tl.broadcast_to(softcap * 1.4426950408889634, (BLOCK_M,))
    first_position = num_keys - queries + first_row // GROUP
    first_key = 0
    if WINDOWED:
        first_key = tl.maximum(first_position + 1 - window, 0)
    first_tile = first_key // BLOCK_N
    gap_start, gap_size = 0, 0
    if DECODE:
        tiles = tl.maximum(tl.cdiv(num_keys, BLOCK_N) - first_tile, 0)
        end_tile = first_tile + tiles * (split + 1) // splits
        first_tile += tiles * split // splits
    else:
        last_row = tl.minimum(first_row + BLOCK_M, num_rows) - 1
        end_key = tl.maximum(num_keys - queries + last_row // GROUP + 1, 0)
        end_tile = tl.cdiv(end_key, BLOCK_N)
        # The tiles that need no mask lie between the edge of the window and the diagonal.
        if WINDOWED:
            gap_start = tl.cdiv(tl.maximum(end_key - window, 0), BLOCK_N)
        gap_size = tl.maximum(tl.maximum(first_position + 1, 0) // BLOCK_N - gap_start, 0)
        if gap_size > 0:
            acc, total, peak = _attend(
                acc, total, peak, q, positions, k_ptr, v_ptr, table_ptr, gap_start, gap_size, 0, 0,
                first_key, num_keys, window, scales, tanh_scale,
                num_pages, stride_page, stride_slot,
                HEAD_DIM, PAGE_SIZE, BLOCK_N, False, SOFTCAP, SHARE_FP8, False,
            )  # fmt: skip
    num_tiles = end_tile - first_tile - gap_size
    if not WINDOWED:
        first_tile += gap_size
    if num_tiles > 0:
        acc, total, peak = _attend(
            acc, total, peak, q, positions, k_ptr, v_ptr, table_ptr, first_tile, num_tiles,
            gap_start, gap_size, first_key, num_keys, window, scales, tanh_scale,
            num_pages, stride_page, stride_slot,
            HEAD_DIM, PAGE_SIZE, BLOCK_N, WINDOWED, SOFTCAP, SHARE_FP8, True,
        )  # fmt: skip

    total = tl.where(total == 0, 1.0, total)
    if v_scale_ptr is None:
        acc *= (1.0 / total)[:, None]
    else:
        acc *= (tl.load(v_scale_ptr) / total)[:, None]
    if DECODE:
        part = (tl.program_id(0).to(tl.int64) * decode_rows + rows) * splits + split
        tl.store(lse_ptr + part, peak + tl.log2(total), (rows < num_rows) & (splits > 1))
        tl.store(partial_ptr + part[:, None] * HEAD_DIM + dims, acc, mask & (splits > 1))
        mask &= splits == 1
    out_at = _row_offsets(rows, first_token, kv_head, width, HEAD_DIM, GROUP)
    tl.store(out_ptr + out_at[:, None] + dims, acc.to(out_ptr.dtype.element_ty), mask)


@triton.jit
def merge_splits(
    partial_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    out_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    num_tokens: tl.int32,
    num_kv_heads: tl.int32,
    splits: tl.int32,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Weigh decode's splits by their log-sum-exp. Grid: (num_seqs * num_kv_heads, decode_rows)."""
    kv_head, seq = tl.program_id(0) % num_kv_heads, tl.program_id(0) // num_kv_heads
    row, decode_rows = tl.program_id(1), tl.num_programs(1)
    first_token, queries = token_range(starts_ptr, seq, num_tokens)
    num_rows = queries * GROUP
    if (row >= num_rows) | (num_rows > decode_rows):
        return
    split, dims = tl.arange(0, MAX_SPLITS), tl.arange(0, BLOCK_D)
    part = (tl.program_id(0).to(tl.int64) * decode_rows + row) * splits + split
    lse = tl.load(lse_ptr + part, split < splits, other=float("-inf"))
    mask = (split < splits)[:, None] & (dims < HEAD_DIM)[None, :]
    partial = tl.load(partial_ptr + part[:, None] * HEAD_DIM + dims[None, :], mask, other=0.0)
    weights = tl.exp2(lse - tl.max(lse))
    out = tl.sum(partial * weights[:, None], 0) / tl.sum(weights)
    at = _row_offsets(row, first_token, kv_head, num_kv_heads * (GROUP * HEAD_DIM), HEAD_DIM, GROUP)
    tl.store(out_ptr + at + dims, out.to(out_ptr.dtype.element_ty), dims < HEAD_DIM)


def _with_cache(
    function: Any, strides: tuple[str, ...], unaligned: tuple[str, ...]
) -> dict[int, Kernel]:
    """Return a kernel for each element size of the cache, whose strides are whole 16 bytes."""
    cache = "stride_page", "stride_slot", "stride_head"
    return {
        size: Kernel(
            function, dict.fromkeys(cache, 16 // size) | dict.fromkeys(strides, 8), unaligned
        )
        for size in (1, 2)
    }


WRITE_KV = _with_cache(
    write_kv, ("stride_kt", "stride_kh", "stride_vt", "stride_vh"), ("slots_ptr",)
)
ATTENTION = _with_cache(
    attention, ("stride_qt", "stride_qh"), ("lse_ptr", "table_ptr", "lens_ptr", "starts_ptr")
)
MERGE_SPLITS = Kernel(merge_splits, unaligned=("lse_ptr", "starts_ptr"))
