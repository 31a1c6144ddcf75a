"""Batch-invariant attention: a query's result has the same bits in prefill and in decode.

A sequence's keys are cut into segments, at multiples of SEGMENT_KEYS from its first key. Each
segment gets a softmax of its own, and a row's result is the fold of those, from first to last. A
segment or a tile in which a row sees no key leaves its state exactly as it is. So it does not
matter which other rows share a tile, or where a chunk of the prompt or a window starts.

One program may fold all segments as it goes. Or several programs each store some, and
`merge_segments` folds them with the same operations. Both ways give the same bits, so the host is
free to choose by the size of the batch.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from glowplug.backends.triton.kernels.attention import (
    _queries_in_float16,
    _row_offsets,
    fill_rows,
    load_lookahead,
)
from glowplug.backends.triton.kernels.dependent import wait_for_inputs
from glowplug.backends.triton.kernels.indices import (
    clamp_count,
    find_sequence,
    largest_offset,
    token_range,
)
from glowplug.backends.triton.kernels.kv_cache import kernels_by_itemsize
from glowplug.backends.triton.kernels.softmax import (
    LoopConfig,
    PagedKeys,
    Queries,
    TileRange,
    attend,
    natural_lse,
)
from glowplug.jit.binary import Kernel


class Softmax(NamedTuple):
    """The state that `softmax.py` describes: `acc: [rows, BLOCK_D]`, and two values per row."""

    acc: tl.tensor
    total: tl.tensor
    peak: tl.tensor


class Destination(NamedTuple):
    """`out: [num_tokens, num_heads, HEAD_DIM]`, and with `store_lse` `lse: [num_tokens, heads]`."""

    out_ptr: tl.tensor
    lse_ptr: tl.tensor
    store_lse: tl.tensor


@triton.jit
def _start(
    sinks_ptr: tl.tensor, heads: tl.tensor, BLOCK_D: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the state of rows that have seen no key. A finite peak keeps it free of NaN."""
    LOG2_E: tl.constexpr = 1.4426950408889634
    acc = tl.zeros((heads.shape[0], BLOCK_D), tl.float32)
    total = tl.zeros(heads.shape, tl.float32)
    peak = tl.full(heads.shape, -1e30, tl.float32)
    if sinks_ptr is not None:
        sink = tl.load(sinks_ptr + heads) * LOG2_E
        total = tl.where(sink > peak, 1.0, 0.0)
        peak = tl.maximum(peak, sink)
    return acc, total, peak


@triton.jit
def _fold(earlier: Softmax, segment: Softmax) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Add a segment to the state of those before it.

    The multiply-adds are spelled out. A compiler could fuse either product of `a * b + c * d`, and
    might not choose the same one in both kernels.
    """
    peak = tl.maximum(earlier.peak, segment.peak)
    decay = tl.exp2(earlier.peak - peak)
    weight = tl.exp2(segment.peak - peak)
    total = tl.fma(segment.total, weight, earlier.total * decay)
    weights = tl.broadcast_to(weight[:, None], segment.acc.shape)
    return tl.fma(segment.acc, weights, earlier.acc * decay[:, None]), total, peak


@triton.jit
def _finish(
    state: Softmax,
    v_scale_ptr: tl.tensor,
    destination: Destination,
    places: tl.tensor,
    live: tl.tensor,
    HEAD_DIM: tl.constexpr,
) -> None:
    """Normalise and store rows. A place is `token * num_heads + head`. No key gives zeros."""
    total = tl.where(state.total == 0, 1.0, state.total)
    factors = tl.div_rn(tl.full(total.shape, 1.0, tl.float32), total)
    if v_scale_ptr is not None:
        factors *= tl.load(v_scale_ptr)
    out = (state.acc * factors[:, None]).to(destination.out_ptr.dtype.element_ty)
    dims = tl.arange(0, out.shape[1])[None, :]
    out_ptrs = destination.out_ptr + places[:, None] * HEAD_DIM + dims
    tl.store(out_ptrs, out, live[:, None] & (dims < HEAD_DIM))
    lse = natural_lse(state.peak + tl.log2(total))
    tl.store(destination.lse_ptr + places, lse, live & (destination.store_lse != 0))


@triton.jit
def _count_segments(
    first_key: tl.tensor, end_key: tl.tensor, SEGMENT_KEYS: tl.constexpr
) -> tl.tensor:
    return tl.cdiv(end_key, SEGMENT_KEYS) - first_key // SEGMENT_KEYS


@triton.jit
def _is_split(
    num_rows: tl.tensor, num_segments: tl.tensor, split_rows: tl.tensor, max_segments: tl.tensor
) -> tl.tensor:
    """Whether a sequence's segments are stored for the merge. Bad metadata may not fit the room."""
    return (num_rows <= split_rows) & (num_segments > 1) & (num_segments <= max_segments)


@triton.jit
def segment_attention(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    table_ptr: tl.tensor,
    k_scale_ptr: tl.tensor,
    lookahead_ptr: tl.tensor,
    has_lookahead: tl.int32,
    num_tokens: tl.int32,
    num_kv_heads: tl.int32,
    max_keys: tl.int32,
    window: tl.int32,
    split_rows: tl.int32,
    max_segments: tl.int32,
    lens_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    v_scale_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    store_lse: tl.int32,
    num_seqs: tl.int32,
    num_pages: tl.int32,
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
    SEGMENT_KEYS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Causal attention over a paged cache. Grid: ((items + 1) * num_kv_heads, splits).

    Rows, items and the extra item are those of `attention` in prefill.

    A sequence of up to `split_rows` rows, which is at most BLOCK_M, shares its segments among the
    splits. Their states go to `partial: [seqs, kv heads, split_rows, max_segments, HEAD_DIM]`, and
    to `stats`, which has the total and the peak in place of HEAD_DIM. Any other sequence is done by
    the first split alone.

    `has_lookahead` is a run-time value, so that calls with and without one run the same machine
    code. With it, `split_rows` must be 0: the merge counts a sequence's segments without it.
    """
    LOG2_E: tl.constexpr = 1.4426950408889634
    TILES_PER_SEGMENT: tl.constexpr = SEGMENT_KEYS // BLOCK_N
    wait_for_inputs(PDL)
    kv_head = tl.program_id(0) % num_kv_heads
    item = tl.program_id(0) // num_kv_heads
    num_items = tl.num_programs(0) // num_kv_heads - 1
    split = tl.program_id(1)
    num_heads = num_kv_heads * GROUP
    if item == num_items:
        if (kv_head == 0) & (split == 0):
            first_owned = clamp_count(tl.load(starts_ptr), num_tokens)
            end_owned = largest_offset(starts_ptr, num_seqs, num_tokens)
            fill_rows(out_ptr, 0, first_owned, num_heads * HEAD_DIM, 0.0)
            fill_rows(out_ptr, end_owned, num_tokens, num_heads * HEAD_DIM, 0.0)
            if store_lse != 0:
                fill_rows(lse_ptr, 0, first_owned, num_heads, float("-inf"))
                fill_rows(lse_ptr, end_owned, num_tokens, num_heads, float("-inf"))
        return

    # Find this program's rows, and the keys that any of them sees.
    item = num_items - 1 - item  # Late rows see the most keys, so start them first.
    seq = find_sequence(starts_ptr, item, num_seqs, num_tokens, GROUP, TILE_ROWS=BLOCK_M)
    first_token, num_queries = token_range(starts_ptr, seq, num_tokens)
    num_keys = clamp_count(tl.load(lens_ptr + seq), max_keys)
    num_rows = num_queries * GROUP
    first_row = (item - first_token * GROUP // BLOCK_M - seq) * BLOCK_M
    last_row = tl.minimum(first_row + BLOCK_M, num_rows) - 1
    first_position = num_keys - num_queries
    first_key = tl.maximum(first_position + first_row // GROUP + 1 - window, 0)
    end_key = tl.maximum(first_position + last_row // GROUP + 1, 0)
    rows = first_row + tl.arange(0, BLOCK_M)
    positions = first_position + rows // GROUP
    windows = window
    if lookahead_ptr is not None:
        # As in `attend_and_store`. A first row below 0 ends the program just after this.
        reads = (has_lookahead != 0) & (first_row >= 0)
        lookahead = load_lookahead(lookahead_ptr, rows // GROUP, first_token, num_queries, reads)
        positions += lookahead
        windows += lookahead
        end_key = tl.maximum(tl.max(tl.where(rows < num_rows, positions, -1)) + 1, 0)
    num_segments = _count_segments(first_key, end_key, SEGMENT_KEYS)
    is_split = _is_split(num_rows, num_segments, split_rows, max_segments)
    has_no_rows = (first_row < 0) | (first_row >= num_rows)
    if has_no_rows | (split >= tl.where(is_split, num_segments, 1)):
        return

    heads = kv_head * GROUP + rows % GROUP
    live = rows < num_rows
    dims = tl.arange(0, BLOCK_D)[None, :]
    mask = live[:, None] & (dims < HEAD_DIM)
    q_offsets = _row_offsets(rows, first_token, kv_head, stride_qt, stride_qh, GROUP)
    q = tl.load(q_ptr + q_offsets[:, None] + dims, mask, other=0.0)

    # Gather all that scales a score into one factor per row, as `attend_and_store` does.
    scales = tl.broadcast_to(scale, (BLOCK_M,))
    if k_scale_ptr is not None:
        scales *= tl.load(k_scale_ptr)
        if q.dtype == tl.bfloat16:
            q, q_scales = _queries_in_float16(q)
            scales *= q_scales
    tanh_scales = scales
    if SOFTCAP:
        tanh_scales = 2.0 * scales / softcap
        scales = tl.broadcast_to(softcap * LOG2_E, (BLOCK_M,))
    queries = Queries(q, positions, scales, tanh_scales)
    keys = PagedKeys(
        k_ptr=k_ptr + kv_head * stride_head,
        v_ptr=v_ptr + kv_head * stride_head,
        table_ptr=table_ptr + seq * stride_table,
        num_pages=num_pages,
        stride_page=stride_page,
        stride_slot=stride_slot,
        first_key=first_key,
        num_keys=end_key,
        window=windows,
    )

    acc, total, peak = _start(sinks_ptr, heads, BLOCK_D)
    for index in range(split, num_segments, tl.where(is_split, tl.num_programs(1), 1)):
        segment_tile = (first_key // SEGMENT_KEYS + index) * TILES_PER_SEGMENT
        first_tile = tl.maximum(segment_tile, first_key // BLOCK_N)
        end_tile = tl.minimum(segment_tile + TILES_PER_SEGMENT, tl.cdiv(end_key, BLOCK_N))
        new_acc, new_total, new_peak = _start(None, heads, BLOCK_D)
        # Always the masked loop: a second one would be other machine code for the same key.
        new_acc, new_total, new_peak = attend(
            new_acc,
            new_total,
            new_peak,
            queries,
            keys,
            TileRange(first_tile, end_tile - first_tile, gap_start=0, gap_size=0),
            LoopConfig(HEAD_DIM, PAGE_SIZE, BLOCK_N, SOFTCAP, SHARE_FP8),
            MASKED=True,
            WINDOWED=WINDOWED,
        )
        if is_split:
            first_part = (seq * num_kv_heads + kv_head) * split_rows
            parts = (first_part + rows) * max_segments + index
            tl.store(partial_ptr + parts[:, None] * HEAD_DIM + dims, new_acc, mask)
            tl.store(stats_ptr + 2 * parts, new_total, live)
            tl.store(stats_ptr + 2 * parts + 1, new_peak, live)
        acc, total, peak = _fold(Softmax(acc, total, peak), Softmax(new_acc, new_total, new_peak))

    if not is_split:
        places = _row_offsets(rows, first_token, kv_head, num_heads, 1, GROUP)
        destination = Destination(out_ptr, lse_ptr, store_lse)
        _finish(Softmax(acc, total, peak), v_scale_ptr, destination, places, live, HEAD_DIM)


@triton.jit
def merge_segments(
    num_tokens: tl.int32,
    num_kv_heads: tl.int32,
    max_keys: tl.int32,
    window: tl.int32,
    split_rows: tl.int32,
    max_segments: tl.int32,
    lens_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    v_scale_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    store_lse: tl.int32,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    SEGMENT_KEYS: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Fold what `segment_attention` has stored. Grid: (seqs * kv heads, split_rows)."""
    # The loads of one round are in flight together, so a round waits for memory only once.
    AT_ONCE: tl.constexpr = 8
    wait_for_inputs(PDL)
    seq = tl.program_id(0) // num_kv_heads
    kv_head = tl.program_id(0) % num_kv_heads
    first_token, num_queries = token_range(starts_ptr, seq, num_tokens)
    num_keys = clamp_count(tl.load(lens_ptr + seq), max_keys)
    num_rows = num_queries * GROUP
    first_key = tl.maximum(num_keys - num_queries + 1 - window, 0)
    num_segments = _count_segments(first_key, num_keys, SEGMENT_KEYS)
    is_split = _is_split(num_rows, num_segments, split_rows, max_segments)
    if (tl.program_id(1) >= num_rows) | ~is_split:
        return

    rows = tl.program_id(1) + tl.arange(0, 1)
    dims = tl.arange(0, BLOCK_D)[None, :]
    first_parts = (tl.program_id(0) * split_rows + rows) * max_segments
    acc, total, peak = _start(sinks_ptr, kv_head * GROUP + rows % GROUP, BLOCK_D)
    for first in range(0, num_segments, AT_ONCE):
        for offset in tl.static_range(AT_ONCE):
            # What is loaded past the last segment is the state of one that has no key.
            exists = first + offset < num_segments
            parts = first_parts + first + offset
            acc_ptrs = partial_ptr + parts[:, None] * HEAD_DIM + dims
            segment = Softmax(
                acc=tl.load(acc_ptrs, exists & (dims < HEAD_DIM), other=0.0),
                total=tl.load(stats_ptr + 2 * parts, exists, other=0.0),
                peak=tl.load(stats_ptr + 2 * parts + 1, exists, other=-1e30),
            )
            acc, total, peak = _fold(Softmax(acc, total, peak), segment)

    places = _row_offsets(rows, first_token, kv_head, num_kv_heads * GROUP, 1, GROUP)
    destination = Destination(out_ptr, lse_ptr, store_lse)
    _finish(Softmax(acc, total, peak), v_scale_ptr, destination, places, rows < num_rows, HEAD_DIM)


SEGMENT_ATTENTION = kernels_by_itemsize(
    segment_attention,
    multiples={"stride_qt": 8, "stride_qh": 8},
    unaligned=("lse_ptr", "table_ptr", "lens_ptr", "starts_ptr", "lookahead_ptr"),
)
MERGE_SEGMENTS = Kernel(merge_segments, unaligned=("lse_ptr", "lens_ptr", "starts_ptr"))
