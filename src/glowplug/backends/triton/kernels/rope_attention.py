"""Decode attention that first does the work of `norm_rope`, and so spares its launch."""

import triton
import triton.language as tl

from glowplug.backends.triton.kernels.attention import (
    Cache,
    Results,
    Scoring,
    Work,
    attend_and_store,
    fill_rows,
)
from glowplug.backends.triton.kernels.dependent import wait_for_inputs
from glowplug.backends.triton.kernels.heads import (
    Angles,
    HeadNorm,
    HeadShape,
    finish_heads,
    load_angles,
    load_weight,
    normalize_values,
)
from glowplug.backends.triton.kernels.indices import (
    clamp_count,
    largest_offset,
    load_indices,
    token_range,
)
from glowplug.backends.triton.kernels.kv_cache import (
    CacheLayout,
    kernels_by_itemsize,
    store_in_slot,
)
from glowplug.backends.triton.kernels.late_norm import LateHalf, late_factor, load_squares
from glowplug.backends.triton.kernels.parts import Parts, load_sums
from glowplug.backends.triton.kernels.rope import HEAD_MULTIPLES, UNALIGNED_HEAD_POINTERS
from glowplug.backends.triton.kernels.softmax import LoopConfig
from glowplug.backends.triton.kernels.splits import SplitRule, count_splits


@triton.jit
def _strays_with_slots(
    slots_ptr: tl.tensor,
    stride_slots: tl.tensor,
    num_tokens: tl.tensor,
    first_owned: tl.tensor,
    end_owned: tl.tensor,
) -> tl.tensor:
    """Return the end of the tokens that belong to no sequence and yet have a slot, or 0."""
    BLOCK: tl.constexpr = 128
    ends = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, num_tokens, BLOCK):
        tokens = first + tl.arange(0, BLOCK)
        is_stray = (tokens < first_owned) | ((tokens >= end_owned) & (tokens < num_tokens))
        slots = load_indices(slots_ptr, tokens, stride_slots, is_stray)
        ends = tl.where(slots >= 0, tokens + 1, ends)
    return tl.max(ends)


@triton.jit
def rope_attention(
    q_ptr: tl.tensor,
    q_wide_ptr: tl.tensor,
    q_num_narrow: tl.int32,
    q_num_wide: tl.int32,
    stride_q_part: tl.int64,
    stride_q_token: tl.int64,
    k_ptr: tl.tensor,
    k_wide_ptr: tl.tensor,
    k_num_narrow: tl.int32,
    k_num_wide: tl.int32,
    stride_k_part: tl.int64,
    stride_k_token: tl.int64,
    v_ptr: tl.tensor,
    v_wide_ptr: tl.tensor,
    v_num_narrow: tl.int32,
    v_num_wide: tl.int32,
    stride_v_part: tl.int64,
    stride_v_token: tl.int64,
    q_weight_ptr: tl.tensor,
    q_norm_kind: tl.int32,
    q_eps: tl.float32,
    k_weight_ptr: tl.tensor,
    k_norm_kind: tl.int32,
    k_eps: tl.float32,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    stride_cos: tl.int64,
    stride_sin: tl.int64,
    squares_ptr: tl.tensor,
    num_squares: tl.int32,
    hidden_size: tl.int32,
    hidden_eps: tl.float32,
    k_cache_ptr: tl.tensor,
    v_cache_ptr: tl.tensor,
    out_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    slots_ptr: tl.tensor,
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
    window: tl.int32,
    short_splits: tl.int32,
    scale: tl.float32,
    softcap: tl.float32,
    stride_slots: tl.int32,
    stride_page: tl.int64,
    stride_slot: tl.int32,
    stride_head: tl.int64,
    stride_table: tl.int64,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    V_NORM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    WINDOWED: tl.constexpr,
    SOFTCAP: tl.constexpr,
    SHARE_FP8: tl.constexpr,
    SHORT_KEYS: tl.constexpr,
    LONG_KEYS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`norm_rope` and then `attention`, for a batch with at most one new token in each sequence.

    Grid: ((num_seqs + 1) * num_kv_heads, splits), as for `attention`. BLOCK_HEADS holds a GROUP.

    Every split makes its own queries. A sequence's last split is the only one that reads the new
    key and value, so it writes them first, and no program reads what another writes. That holds
    unless a sequence's page table leads to a slot that another token of this batch fills.

    With `num_squares`, q, k and v still lack the factor of the norm before their product: see
    `late_norm.py`.
    """
    wait_for_inputs(PDL)
    kv_head = tl.program_id(0) % num_kv_heads
    item = tl.program_id(0) // num_kv_heads
    split = tl.program_id(1)
    width = num_kv_heads * (GROUP * HEAD_DIM)
    seq = tl.minimum(item, num_seqs - 1)
    token, num_queries = token_range(starts_ptr, seq, num_tokens)
    num_keys = clamp_count(tl.load(lens_ptr + seq), max_keys)
    used_splits = count_splits(
        num_keys, SplitRule(window, tl.num_programs(1), short_splits, SHORT_KEYS, LONG_KEYS)
    )
    attends = (item < num_seqs) & (num_queries == 1) & (split < used_splits)

    # A program that attends prepares its sequence's token. The extra item goes through the tokens
    # of no sequence instead, if any of them has a slot.
    first_new = token
    end_new = tl.where(attends, token + 1, token)
    writes = split == used_splits - 1
    first_skipped = 0
    end_skipped = 0
    if (item == num_seqs) & (split == 0):
        first_skipped = clamp_count(tl.load(starts_ptr), num_tokens)
        end_skipped = largest_offset(starts_ptr, num_seqs, num_tokens)
        if kv_head == 0:
            fill_rows(out_ptr, 0, first_skipped, width, 0.0)
            fill_rows(out_ptr, end_skipped, num_tokens, width, 0.0)
        first_new = 0
        end_new = _strays_with_slots(
            slots_ptr, stride_slots, num_tokens, first_skipped, end_skipped
        )
        writes = end_new > 0
    if first_new == end_new:
        return

    SHAPE: tl.constexpr = HeadShape(HEAD_DIM, BLOCK_D, ROTARY_DIM, INTERLEAVED)
    DTYPE: tl.constexpr = q_ptr.dtype.element_ty
    parts = (
        Parts(q_ptr, q_wide_ptr, q_num_narrow, q_num_wide, stride_q_part, stride_q_token),
        Parts(k_ptr, k_wide_ptr, k_num_narrow, k_num_wide, stride_k_part, stride_k_token),
        Parts(v_ptr, v_wide_ptr, v_num_narrow, v_num_wide, stride_v_part, stride_v_token),
    )
    late_norm = LateHalf(squares_ptr, num_squares, hidden_size, hidden_eps)
    q_norm = HeadNorm(q_weight_ptr, q_norm_kind, q_eps)
    k_norm = HeadNorm(k_weight_ptr, k_norm_kind, k_eps)
    angles = Angles(cos_ptr, sin_ptr, stride_cos, stride_sin, 0)
    layout = CacheLayout(num_pages.to(tl.int64) * PAGE_SIZE, stride_page, stride_slot, stride_head)
    heads = tl.arange(0, BLOCK_HEADS)[:, None]
    dims = tl.arange(0, BLOCK_D)[None, :]
    in_head = dims < HEAD_DIM
    kv_columns = kv_head * HEAD_DIM + dims
    columns = (kv_head * GROUP + heads) * HEAD_DIM + dims, kv_columns, kv_columns
    masks = (heads < GROUP) & in_head, in_head & writes, in_head & writes

    q = tl.zeros((BLOCK_HEADS, BLOCK_D), DTYPE)
    # This nearly always runs once, so moving addresses out of it would only cost registers.
    for new in tl.range(first_new, end_new, disable_licm=True):
        # All these loads wait for memory together.
        is_skipped = (new >= first_skipped) & (new < end_skipped)
        slot = load_indices(slots_ptr, new, stride_slots, writes & ~is_skipped)
        q_weight = load_weight(q_norm, SHAPE)
        k_weight = load_weight(k_norm, SHAPE)
        cos_and_sin = load_angles(angles, new, SHAPE)
        squares = load_squares(late_norm, new)
        q_sum, k_sum, v_sum = load_sums(parts, tl.cast(new, tl.int32), columns, masks, AT_ONCE=4)
        factor = late_factor(late_norm, squares)
        q_sum, k_sum, v_sum = q_sum * factor, k_sum * factor, v_sum * factor
        if writes:
            k = finish_heads(k_sum.to(DTYPE), k_norm, k_weight, cos_and_sin, SHAPE)
            v = v_sum.to(DTYPE)
            if V_NORM:
                v = normalize_values(v, k_eps, HEAD_DIM)
            store_in_slot(
                k, k_cache_ptr, k_scale_ptr, slot, kv_head, dims, in_head, layout, PAGE_SIZE
            )
            store_in_slot(
                v, v_cache_ptr, v_scale_ptr, slot, kv_head, dims, in_head, layout, PAGE_SIZE
            )
        q = finish_heads(q_sum.to(DTYPE), q_norm, q_weight, cos_and_sin, SHAPE)
    if not attends:
        return

    # Repeats fill the tensor cores' tile. Their results are not stored.
    q = tl.broadcast_to(q[None, :, :], (BLOCK_M // BLOCK_HEADS, BLOCK_HEADS, BLOCK_D))
    # The threads that load the new key and value are not those that stored them.
    tl.debug_barrier()
    attend_and_store(
        q.reshape(BLOCK_M, BLOCK_D),
        Work(kv_head, token, num_queries, num_keys, 0, used_splits),
        Cache(
            k_ptr=k_cache_ptr,
            v_ptr=v_cache_ptr,
            k_scale_ptr=k_scale_ptr,
            v_scale_ptr=v_scale_ptr,
            table_ptr=table_ptr + seq * stride_table,
            num_pages=num_pages,
            stride_page=stride_page,
            stride_slot=stride_slot,
            stride_head=stride_head,
        ),
        Scoring(sinks_ptr, window, scale, softcap),
        Results(out_ptr, partial_ptr, lse_ptr, width, GROUP, out_lse_ptr=None, store_lse=0),
        LoopConfig(HEAD_DIM, PAGE_SIZE, BLOCK_N, SOFTCAP, SHARE_FP8),
        GROUP,
        WINDOWED,
    )


ROPE_ATTENTION = kernels_by_itemsize(
    rope_attention,
    multiples=HEAD_MULTIPLES,
    unaligned=(
        *UNALIGNED_HEAD_POINTERS,
        *("lse_ptr", "slots_ptr", "table_ptr", "lens_ptr", "starts_ptr"),
    ),
)
