"""Paged attention. `softmax.py` has its main loop.

The query heads of one KV head share a tile: row `r` of a sequence is query `r // GROUP` of head
`r % GROUP`. Scores are kept in base 2, so `scale` includes log2(e).
"""

from typing import NamedTuple

import triton
import triton.language as tl

from glowplug.backends.triton.kernels.dependent import wait_for_inputs
from glowplug.backends.triton.kernels.encode import exponent_bits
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
from glowplug.backends.triton.kernels.splits import SplitRule, count_splits


class Work(NamedTuple):
    """One program's share: rows of a sequence from `first_row` on, and one split of its keys."""

    kv_head: tl.tensor
    first_token: tl.tensor
    num_queries: tl.tensor
    num_keys: tl.tensor
    first_row: tl.tensor
    used_splits: tl.tensor


class Cache(NamedTuple):
    """The KV cache, and the sequence's row of the page table. Only FP8 has scales."""

    k_ptr: tl.tensor
    v_ptr: tl.tensor
    k_scale_ptr: tl.tensor
    v_scale_ptr: tl.tensor
    table_ptr: tl.tensor
    num_pages: tl.tensor
    stride_page: tl.tensor
    stride_slot: tl.tensor
    stride_head: tl.tensor


class Scoring(NamedTuple):
    """What a layer does to its scores."""

    sinks_ptr: tl.tensor
    window: tl.tensor
    scale: tl.tensor
    softcap: tl.tensor


class Results(NamedTuple):
    """`out: [num_tokens, width]`. Decode also has the partial results of `splits.py`.

    `out_lse: [num_tokens, num_heads]` is written only if `store_lse` is not 0. That is a run-time
    value, so that one binary serves both kinds of call. A kernel that never stores it passes None.
    """

    out_ptr: tl.tensor
    partial_ptr: tl.tensor
    lse_ptr: tl.tensor
    width: tl.tensor
    decode_rows: tl.tensor
    out_lse_ptr: tl.tensor
    store_lse: tl.tensor


@triton.jit
def _row_offsets(
    rows: tl.tensor,
    first_token: tl.tensor,
    kv_head: tl.tensor,
    stride_token: tl.tensor,
    stride_head: tl.tensor,
    GROUP: tl.constexpr,
) -> tl.tensor:
    """Return where rows of a sequence start in a tensor `[num_tokens, num_heads, HEAD_DIM]`."""
    token = (first_token + rows // GROUP).to(tl.int64)
    return token * stride_token + (kv_head * GROUP + rows % GROUP) * stride_head


@triton.jit
def fill_rows(
    out_ptr: tl.tensor,
    first_token: tl.tensor,
    end_token: tl.tensor,
    width: tl.tensor,
    VALUE: tl.constexpr,
) -> None:
    """Set the results of these tokens, which belong to no sequence."""
    # A row of the float32 log-sum-exp is short, and cannot be stored in vectors.
    BLOCK: tl.constexpr = 1024 if out_ptr.dtype.element_ty == tl.float32 else 4096
    out_ptr += tl.cast(first_token, tl.int64) * width
    size = (end_token - first_token).to(tl.int64) * width
    for start in range(0, size, BLOCK):
        offsets = start + tl.arange(0, BLOCK)
        tl.store(out_ptr + offsets, VALUE, offsets < size)


@triton.jit
def _queries_in_float16(q: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return bf16 queries as float16, and the power of two that each row was divided by.

    That puts a row's largest value between 2**14 and 2**15, unless it is under 2**-63.
    """
    # These are float32 exponents, in their place above the 23 bits of fraction.
    LEAST: tl.constexpr = (127 - 63) << 23
    MOST: tl.constexpr = (127 + 126) << 23
    TARGET: tl.constexpr = 14 << 23
    TWICE_BIAS: tl.constexpr = (2 * 127) << 23
    wide = q.to(tl.float32)
    peak_bits = tl.max(exponent_bits(wide), 1)
    scale_bits = tl.minimum(tl.maximum(peak_bits, LEAST), MOST) - TARGET
    inverse = (TWICE_BIAS - scale_bits).to(tl.float32, bitcast=True)
    return (wide * inverse[:, None]).to(tl.float16), scale_bits.to(tl.float32, bitcast=True)


@triton.jit
def load_lookahead(
    lookahead_ptr: tl.tensor,
    queries: tl.tensor,
    first_token: tl.tensor,
    num_queries: tl.tensor,
    is_given: tl.tensor,
) -> tl.tensor:
    """Return how many later keys these queries of a sequence see. None lies past its end."""
    counts = tl.load(lookahead_ptr + first_token + queries, (queries < num_queries) & is_given, 0)
    return tl.maximum(tl.minimum(counts, num_queries - 1 - queries), 0)


@triton.jit
def attend_and_store(
    q: tl.tensor,
    work: Work,
    cache: Cache,
    scoring: Scoring,
    results: Results,
    config: LoopConfig,
    GROUP: tl.constexpr,
    WINDOWED: tl.constexpr,
    lookahead: tl.tensor = None,
) -> None:
    """Run `q: [BLOCK_M, BLOCK_D]` over this program's keys. The grid must be `attention`'s.

    In prefill, `lookahead: [BLOCK_M]` is what `load_lookahead` gives.
    """
    DECODE: tl.constexpr = results.partial_ptr is not None
    LOG2_E: tl.constexpr = 1.4426950408889634
    BLOCK_M: tl.constexpr = q.shape[0]
    BLOCK_D: tl.constexpr = q.shape[1]
    BLOCK_N: tl.constexpr = config.BLOCK_N
    HEAD_DIM: tl.constexpr = config.HEAD_DIM
    kv_head, first_token, num_queries, num_keys, first_row, used_splits = work
    split = tl.program_id(1)
    num_rows = num_queries * GROUP
    rows = first_row + tl.arange(0, BLOCK_M)
    positions = num_keys - num_queries + rows // GROUP

    # Start the softmax. A finite peak keeps a row that sees no key free of NaN.
    acc = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)
    peak = tl.full((BLOCK_M,), -1e30, tl.float32)
    if scoring.sinks_ptr is not None:
        # Only the first split starts from the sink, so that it is counted once.
        sink = tl.load(scoring.sinks_ptr + kv_head * GROUP + rows % GROUP) * LOG2_E
        sink = tl.where(split == 0, sink, float("-inf"))
        peak = tl.maximum(peak, sink)
        total = tl.exp2(sink - peak)

    # Gather all that scales a score into one factor per row.
    scales = tl.broadcast_to(scoring.scale, (BLOCK_M,))
    if cache.k_scale_ptr is not None:
        scales *= tl.load(cache.k_scale_ptr)
        # `wgmma` holds queries that were computed, and not just loaded, in registers. The largest
        # tile has none to spare, so there the keys turn into bf16 instead.
        IS_LARGEST_TILE: tl.constexpr = BLOCK_M > 64 and BLOCK_D > 128
        if q.dtype == tl.bfloat16 and not IS_LARGEST_TILE:
            # FP8 turns into float16 in a quarter of the instructions, so both products use that.
            q, q_scales = _queries_in_float16(q)
            scales *= q_scales
    tanh_scales = scales
    if config.SOFTCAP:
        # The scale moves inside the tanh, and the softcap takes its place outside.
        tanh_scales = 2.0 * scales / scoring.softcap
        scales = tl.broadcast_to(scoring.softcap * LOG2_E, (BLOCK_M,))
    # Seeing later keys is the same as standing at the last of them, with a window that much wider.
    windows = scoring.window
    if lookahead is not None:
        positions += lookahead
        windows += lookahead
    queries = Queries(q, positions, scales, tanh_scales)

    first_position = num_keys - num_queries + first_row // GROUP
    first_key = 0
    if WINDOWED:
        first_key = tl.maximum(first_position + 1 - scoring.window, 0)
    keys = PagedKeys(
        k_ptr=cache.k_ptr + kv_head * cache.stride_head,
        v_ptr=cache.v_ptr + kv_head * cache.stride_head,
        table_ptr=cache.table_ptr,
        num_pages=cache.num_pages,
        stride_page=cache.stride_page,
        stride_slot=cache.stride_slot,
        first_key=first_key,
        num_keys=num_keys,
        window=windows,
    )

    # Choose the tiles of keys. In prefill, those between the edge of the window and the diagonal
    # need no mask, and get a faster loop of their own.
    first_tile = first_key // BLOCK_N
    first_unmasked = 0
    num_unmasked = 0
    if DECODE:
        # The last split always gets the last tile, which holds the newest key.
        all_tiles = tl.maximum(tl.cdiv(num_keys, BLOCK_N) - first_tile, 0)
        end_tile = first_tile + all_tiles * (split + 1) // used_splits
        first_tile += all_tiles * split // used_splits
    else:
        last_row = tl.minimum(first_row + BLOCK_M, num_rows) - 1
        end_key = tl.maximum(num_keys - num_queries + last_row // GROUP + 1, 0)
        end_tile = tl.cdiv(end_key, BLOCK_N)
        if lookahead is not None:
            last_key = tl.max(tl.where(rows < num_rows, positions, -1))
            end_tile = tl.cdiv(tl.maximum(last_key + 1, 0), BLOCK_N)
        if WINDOWED:
            first_unmasked = tl.cdiv(tl.maximum(end_key - scoring.window, 0), BLOCK_N)
        end_unmasked = tl.maximum(first_position + 1, 0) // BLOCK_N
        num_unmasked = tl.maximum(end_unmasked - first_unmasked, 0)
        if num_unmasked > 0:
            acc, total, peak = attend(
                acc,
                total,
                peak,
                queries,
                keys,
                TileRange(first_unmasked, num_unmasked, gap_start=0, gap_size=0),
                config,
                MASKED=False,
                WINDOWED=False,
            )
    num_masked = end_tile - first_tile - num_unmasked
    if not WINDOWED:
        # With no window, all masked tiles come after the others.
        first_tile += num_unmasked
    if num_masked > 0:
        acc, total, peak = attend(
            acc,
            total,
            peak,
            queries,
            keys,
            TileRange(first_tile, num_masked, gap_start=first_unmasked, gap_size=num_unmasked),
            config,
            MASKED=True,
            WINDOWED=WINDOWED,
        )

    # Normalise and store. A row that saw no key gives zeros.
    total = tl.where(total == 0, 1.0, total)
    if cache.v_scale_ptr is None:
        acc *= (1.0 / total)[:, None]
    else:
        acc *= (tl.load(cache.v_scale_ptr) / total)[:, None]
    dims = tl.arange(0, BLOCK_D)[None, :]
    mask = (rows < num_rows)[:, None] & (dims < HEAD_DIM)
    if DECODE:
        is_split = used_splits > 1
        part = (tl.program_id(0).to(tl.int64) * results.decode_rows + rows) * tl.num_programs(1)
        part += split
        tl.store(results.lse_ptr + part, peak + tl.log2(total), (rows < num_rows) & is_split)
        tl.store(results.partial_ptr + part[:, None] * HEAD_DIM + dims, acc, mask & is_split)
        mask &= ~is_split
    out_offsets = _row_offsets(rows, first_token, kv_head, results.width, HEAD_DIM, GROUP)
    out = acc.to(results.out_ptr.dtype.element_ty)
    tl.store(results.out_ptr + out_offsets[:, None] + dims, out, mask)
    if results.out_lse_ptr is not None:
        # A mask and a branch do the same here, but the assembler allots the main loop's registers
        # differently. Each tile has the form that leaves its loop short and free of spills.
        FLAG_IN_MASK: tl.constexpr = DECODE or BLOCK_D > 128
        lse_mask = rows < num_rows
        if FLAG_IN_MASK:
            # A row that was split is left to the merge.
            lse_mask = lse_mask & (results.store_lse != 0) & (used_splits == 1)
        if FLAG_IN_MASK or results.store_lse != 0:
            num_heads = results.width // HEAD_DIM
            lse_offsets = _row_offsets(rows, first_token, kv_head, num_heads, 1, GROUP)
            lse_ptrs = results.out_lse_ptr + lse_offsets
            tl.store(lse_ptrs, natural_lse(peak + tl.log2(total)), lse_mask)


@triton.jit
def attention(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    out_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    out_lse_ptr: tl.tensor,
    store_lse: tl.int32,
    table_ptr: tl.tensor,
    lens_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    k_scale_ptr: tl.tensor,
    v_scale_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    lookahead_ptr: tl.tensor,
    num_tokens: tl.int32,
    num_seqs: tl.int32,
    num_kv_heads: tl.int32,
    num_pages: tl.int32,
    max_keys: tl.int32,
    decode_rows: tl.int32,
    window: tl.int32,
    short_splits: tl.int32,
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
    SHORT_KEYS: tl.constexpr,
    LONG_KEYS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Causal attention of `q: [num_tokens, num_kv_heads * GROUP, HEAD_DIM]` over a paged cache.

    Grid: ((items + 1) * num_kv_heads, splits). The extra item clears the rows of padding tokens.

    With `partial_ptr` this is decode. An item is a sequence of at most `decode_rows` rows, whose
    keys are split as `splits.py` describes.

    Otherwise it is prefill, for the longer sequences. An item is a tile of rows, and sequence `s`
    owns the items from `starts[s] * GROUP // BLOCK_M + s`. With `lookahead: [num_tokens]`, each
    token also sees that many of the keys after it.

    With `store_lse`, each row's log-sum-exp in base e goes to `out_lse: [num_tokens, num_heads]`.
    """
    wait_for_inputs(PDL)
    DECODE: tl.constexpr = partial_ptr is not None
    kv_head = tl.program_id(0) % num_kv_heads
    item = tl.program_id(0) // num_kv_heads
    num_items = tl.num_programs(0) // num_kv_heads - 1
    split = tl.program_id(1)
    splits = tl.num_programs(1)
    width = num_kv_heads * (GROUP * HEAD_DIM)
    if item == num_items:
        if (kv_head == 0) & (split == 0):
            first_owned = clamp_count(tl.load(starts_ptr), num_tokens)
            end_owned = largest_offset(starts_ptr, num_seqs, num_tokens)
            fill_rows(out_ptr, 0, first_owned, width, 0.0)
            fill_rows(out_ptr, end_owned, num_tokens, width, 0.0)
            if store_lse != 0:
                num_heads = num_kv_heads * GROUP
                fill_rows(out_lse_ptr, 0, first_owned, num_heads, float("-inf"))
                fill_rows(out_lse_ptr, end_owned, num_tokens, num_heads, float("-inf"))
        return

    # Find this program's sequence and rows.
    if DECODE:
        seq = item
    else:
        item = num_items - 1 - item  # Late rows see the most keys, so start them first.
        seq = find_sequence(starts_ptr, item, num_seqs, num_tokens, GROUP, TILE_ROWS=BLOCK_M)
    first_token, num_queries = token_range(starts_ptr, seq, num_tokens)
    num_keys = clamp_count(tl.load(lens_ptr + seq), max_keys)
    num_rows = num_queries * GROUP
    if DECODE:
        first_row = 0
        used_splits = count_splits(
            num_keys, SplitRule(window, splits, short_splits, SHORT_KEYS, LONG_KEYS)
        )
    else:
        used_splits = 1
        first_row = (item - first_token * GROUP // BLOCK_M - seq) * BLOCK_M
    has_no_rows = (first_row < 0) | (first_row >= num_rows)
    belongs_to_other_launch = (num_rows <= decode_rows) != DECODE
    if has_no_rows | belongs_to_other_launch | (split >= used_splits):
        return

    rows = first_row + tl.arange(0, BLOCK_M)
    dims = tl.arange(0, BLOCK_D)[None, :]
    mask = (rows < num_rows)[:, None] & (dims < HEAD_DIM)
    q_offsets = _row_offsets(rows, first_token, kv_head, stride_qt, stride_qh, GROUP)
    q = tl.load(q_ptr + q_offsets[:, None] + dims, mask, other=0.0)
    if lookahead_ptr is None:
        lookahead: tl.constexpr = None
    else:
        lookahead = load_lookahead(lookahead_ptr, rows // GROUP, first_token, num_queries, True)
    attend_and_store(
        q,
        Work(kv_head, first_token, num_queries, num_keys, first_row, used_splits),
        Cache(
            k_ptr=k_ptr,
            v_ptr=v_ptr,
            k_scale_ptr=k_scale_ptr,
            v_scale_ptr=v_scale_ptr,
            table_ptr=table_ptr + seq * stride_table,
            num_pages=num_pages,
            stride_page=stride_page,
            stride_slot=stride_slot,
            stride_head=stride_head,
        ),
        Scoring(sinks_ptr, window, scale, softcap),
        Results(out_ptr, partial_ptr, lse_ptr, width, decode_rows, out_lse_ptr, store_lse),
        LoopConfig(HEAD_DIM, PAGE_SIZE, BLOCK_N, SOFTCAP, SHARE_FP8),
        GROUP,
        WINDOWED,
        lookahead,
    )


ATTENTION = kernels_by_itemsize(
    attention,
    multiples={"stride_qt": 8, "stride_qh": 8},
    unaligned=("lse_ptr", "out_lse_ptr", "table_ptr", "lens_ptr", "starts_ptr", "lookahead_ptr"),
)
