"""Bring an attention batch to the fixed sizes that b12x compiled for, and its result back."""

import triton
import triton.language as tl

from glowplug.backends.triton.kernels.indices import (
    clamp_count,
    clamp_page,
    find_sequence,
    largest_offset,
    token_range,
)
from glowplug.jit.binary import Kernel


@triton.jit
def _load_pages(
    ptrs: tl.tensor, mask: tl.tensor, num_pages: tl.tensor, page_step: tl.tensor
) -> tl.tensor:
    """Return entries of the page table as b12x numbers them, all within the cache."""
    return clamp_page(tl.load(ptrs, mask, other=0), num_pages).to(tl.int32) * page_step


@triton.jit
def _is_not_finite(v: tl.tensor) -> tl.tensor:
    """For bf16 or FP8 E4M3, which has no infinity."""
    BF16_EXPONENT: tl.constexpr = 0x7F80
    E4M3_NAN: tl.constexpr = 0x7F
    if v.dtype == tl.bfloat16:
        return (v.to(tl.int16, bitcast=True) & BF16_EXPONENT) == BF16_EXPONENT
    else:
        return (v.to(tl.int8, bitcast=True) & E4M3_NAN) == E4M3_NAN


@triton.jit
def enter_bucket(
    table_ptr: tl.tensor,
    lens_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    q_ptr: tl.tensor,
    v_ptr: tl.tensor,
    new_table_ptr: tl.tensor,
    new_lens_ptr: tl.tensor,
    new_starts_ptr: tl.tensor,
    new_q_ptr: tl.tensor,
    first_seq: tl.int32,
    num_tokens: tl.int32,
    num_seqs: tl.int32,
    num_pages: tl.int32,
    max_keys: tl.int32,
    window: tl.int32,
    new_width: tl.int32,
    page_step: tl.int32,
    stride_table: tl.int64,
    stride_qt: tl.int64,
    stride_qh: tl.int64,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
) -> None:
    """Copy a batch's metadata into the `new_` tensors, which have the sizes of a bucket.

    Grid: (the bucket's sequences, num_kv_heads). `v` is contiguous, in renumbered pages. With
    `q_ptr` this is decode, where every sequence gets one query and at least one key.
    """
    BLOCK: tl.constexpr = 1024
    seq = tl.program_id(0)
    kv_head = tl.program_id(1)
    kv_heads = tl.num_programs(1)
    source = first_seq + seq
    # b12x trusts its offsets never to fall, so each is raised to the largest before it.
    start = largest_offset(starts_ptr, tl.minimum(source, num_seqs), num_tokens)
    end = tl.load(starts_ptr + source + 1, source < num_seqs, other=0)
    end = tl.maximum(clamp_count(end, num_tokens), start)
    length = clamp_count(tl.load(lens_ptr + source, end > start, other=0), max_keys)
    pages = tl.cdiv(length, PAGE_SIZE)
    table_ptr += source * stride_table
    last_page = _load_pages(table_ptr + pages - 1, pages > 0, num_pages, page_step)
    lanes = tl.arange(0, BLOCK)

    # One program of each sequence writes its page table, length and offset.
    if kv_head == 0:
        first_page = tl.maximum(length - (end - start) + 1 - window, 0) // PAGE_SIZE
        # A tile may reach past the window or the length, so those entries name a page that is safe.
        for first in range(0, new_width, BLOCK):
            entries = first + lanes
            visible = (entries >= first_page) & (entries < pages)
            page = _load_pages(table_ptr + entries, visible, num_pages, page_step)
            page = tl.where(visible, page, last_page)
            new_row_ptr = new_table_ptr + seq.to(tl.int64) * new_width
            tl.store(new_row_ptr + entries, page, entries < new_width)
        if q_ptr is None:
            tl.store(new_lens_ptr + seq, length)
            tl.store(new_starts_ptr + seq + 1, end)
            tl.store(new_starts_ptr, start, seq == 0)
        else:
            tl.store(new_lens_ptr + seq, tl.maximum(length, 1))
            tl.store(new_starts_ptr + seq + 1, seq + 1)
            tl.store(new_starts_ptr, 0, seq == 0)

    # b12x reads whole tiles and gives the unused slots a weight of zero, which cannot cancel a NaN.
    # So clear those in the last page. Finite values stay: a longer sequence may share the page.
    v_ptr += (last_page.to(tl.int64) * PAGE_SIZE * kv_heads + kv_head) * HEAD_DIM
    used_slots = length - (pages - 1) * PAGE_SIZE
    for first in range(used_slots * HEAD_DIM, PAGE_SIZE * HEAD_DIM, BLOCK):
        # b12x takes only head sizes that 64 divides.
        index = tl.multiple_of(first, 64) + lanes
        v_ptrs = v_ptr + index // HEAD_DIM * (kv_heads * HEAD_DIM) + index % HEAD_DIM
        v = tl.load(v_ptrs, index < PAGE_SIZE * HEAD_DIM, other=0.0)
        tl.store(v_ptrs, 0.0, _is_not_finite(v))

    # For decode, copy this KV head's queries. An empty sequence gets zeros.
    if q_ptr is not None:
        q_ptr += start * stride_qt + kv_head * GROUP * stride_qh
        new_q_ptr += (seq.to(tl.int64) * kv_heads + kv_head) * (GROUP * HEAD_DIM)
        for first in range(0, GROUP * HEAD_DIM, BLOCK):
            index = first + lanes
            inside = index < GROUP * HEAD_DIM
            q_ptrs = q_ptr + index // HEAD_DIM * stride_qh + index % HEAD_DIM
            tl.store(new_q_ptr + index, tl.load(q_ptrs, inside & (end > start), other=0.0), inside)


@triton.jit
def leave_bucket(
    rows_ptr: tl.tensor,
    rows_lse_ptr: tl.tensor,
    out_ptr: tl.tensor,
    out_lse_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    lens_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    num_seqs: tl.int32,
    max_keys: tl.int32,
    width: tl.int32,
    lse_heads: tl.int32,
    stride_lse_row: tl.int64,
    stride_lse_head: tl.int64,
) -> None:
    """Zero the rows of `out: [tokens, width]` whose tokens see no key. Grid: (tokens,).

    With `rows_ptr` this is decode, and every other token gets its sequence's row of b12x's result.
    `out_lse: [tokens, lse_heads]` gets b12x's base-2 log-sum-exp `rows_lse` as a natural one.
    """
    BLOCK: tl.constexpr = 1024
    BLOCK_HEADS: tl.constexpr = 128
    LN_2: tl.constexpr = 0.6931471805599453
    token = tl.program_id(0)
    num_tokens = tl.num_programs(0)
    seq = find_sequence(starts_ptr, token, num_seqs, num_tokens, GROUP=None, TILE_ROWS=None)
    start, count = token_range(starts_ptr, seq, num_tokens)
    end = start + count
    length = tl.minimum(tl.load(lens_ptr + seq), max_keys)
    in_sequence = (start <= token) & (token < end)
    live = in_sequence & (length >= end - token)
    out_ptr += token.to(tl.int64) * width
    for first in range(0, width, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        if rows_ptr is None:
            tl.store(out_ptr + columns, 0.0, (columns < width) & ~live)
        else:
            row_ptr = rows_ptr + tl.cast(seq, tl.int64) * width
            row = tl.load(row_ptr + columns, (columns < width) & live, other=0.0)
            tl.store(out_ptr + columns, row, columns < width)

    if rows_ptr is None:
        rows_lse_ptr += token * stride_lse_row
    else:
        rows_lse_ptr += seq * stride_lse_row
    out_lse_ptr += token.to(tl.int64) * lse_heads
    for first in range(0, lse_heads, BLOCK_HEADS):
        heads = first + tl.arange(0, BLOCK_HEADS)
        inside = heads < lse_heads
        lse_ptrs = rows_lse_ptr + heads * stride_lse_head
        lse = tl.load(lse_ptrs, inside & live, other=-float("inf")) * LN_2
        if sinks_ptr is not None:
            # b12x has added the sink, except for a token that sees no key.
            sinks = tl.load(sinks_ptr + heads, inside, other=0.0)
            lse = tl.where(in_sequence & ~live, sinks, lse)
        tl.store(out_lse_ptr + heads, lse, inside)


ENTER_BUCKET = Kernel(
    enter_bucket,
    multiples={"stride_qt": 8, "stride_qh": 8},
    unaligned=("table_ptr", "lens_ptr", "starts_ptr"),
)
LEAVE_BUCKET = Kernel(
    leave_bucket,
    multiples={"width": 8},
    unaligned=("rows_lse_ptr", "out_lse_ptr", "sinks_ptr", "lens_ptr", "starts_ptr"),
)
