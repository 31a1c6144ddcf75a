"""Split-KV: how many programs share a sequence's keys, and the merge of their results.

The grid has room for the longest sequence that the page table allows, since a CUDA graph fixes it.
Each sequence uses only the first `count_splits` of those splits. If that is more than one, each
writes its rows to `partial: [seqs, kv heads, decode_rows, splits, HEAD_DIM]`, and their log-sum-exp
in base 2 to `lse`, which has the same shape without HEAD_DIM. A single split writes `out` itself.
"""

# mypy cannot type the tuples that grow in unrolled loops.
# mypy: disable-error-code="assignment, var-annotated"

from typing import NamedTuple

import triton
import triton.language as tl

from glowplug.backends.triton.kernels.dependent import wait_for_inputs
from glowplug.backends.triton.kernels.indices import clamp_count, find_sequence, token_range
from glowplug.backends.triton.kernels.operands import (
    OPERAND_MULTIPLES,
    Copies,
    Encoding,
    Outputs,
    load_input_scales,
    store_operands,
)
from glowplug.backends.triton.kernels.softmax import natural_lse
from glowplug.jit.binary import Kernel


class SplitRule(NamedTuple):
    """What `count_splits` goes by. `splits.py`, one folder up, chooses the numbers."""

    # The most keys that a query sees. It is at most what the page table holds.
    window: tl.tensor
    # The splits in the grid.
    splits: tl.tensor
    # Up to this many splits may be short.
    short_splits: tl.tensor
    SHORT_KEYS: tl.constexpr
    LONG_KEYS: tl.constexpr


@triton.jit
def count_splits(length: tl.tensor, rule: SplitRule) -> tl.tensor:
    """Return how many splits a sequence of this length uses: from 1 to all."""
    keys = clamp_count(length, rule.window)
    short = tl.minimum((keys - 1) // rule.SHORT_KEYS + 1, rule.short_splits)
    return tl.minimum(tl.maximum(tl.maximum(short, keys // rule.LONG_KEYS), 1), rule.splits)


@triton.jit
def _merge(
    partial_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    first_parts: tl.tensor,
    dims: tl.tensor,
    live: tl.tensor,
    used_splits: tl.tensor,
    HEAD_DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Weigh splits by their log-sum-exp, and return the values `dims: [vectors, 4]` in float32.

    Also return the log-sum-exp over all splits, in base 2, as `[vectors, 1]`.

    `first_parts: [vectors, 1]` numbers the first split of each vector's row. A thread takes one
    vector through all splits in order, so the bits do not depend on the shape of the tile.
    """
    # The loads of one round are in flight together, so a round waits for memory only once.
    AT_ONCE: tl.constexpr = 16
    lse_ptrs = lse_ptr + first_parts
    partial_ptrs = partial_ptr + first_parts * HEAD_DIM + dims
    acc = tl.zeros(dims.shape, tl.float32)
    total = tl.zeros(first_parts.shape, tl.float32)
    peak = tl.full(first_parts.shape, -1e30, tl.float32)
    for first in range(0, used_splits, AT_ONCE):
        lses, partials = (), ()
        remaining = tl.where(live, used_splits - first, 0)
        for index in tl.static_range(AT_ONCE):
            mask = index < remaining
            lses += (tl.load(lse_ptrs + index, mask, other=float("-inf")),)
            partials += (tl.load(partial_ptrs + index * HEAD_DIM, mask, other=0.0),)
        lse_ptrs += AT_ONCE
        partial_ptrs += AT_ONCE * HEAD_DIM

        old_peak = peak
        for index in tl.static_range(AT_ONCE):
            peak = tl.maximum(peak, lses[index])
        decay = tl.exp2(old_peak - peak)
        round_acc = tl.zeros(dims.shape, tl.float32)
        round_total = tl.zeros(first_parts.shape, tl.float32)
        for index in tl.static_range(AT_ONCE):
            weight = tl.exp2(lses[index] - peak)
            round_total += weight
            round_acc = tl.fma(partials[index], tl.broadcast_to(weight, dims.shape), round_acc)
        total = tl.fma(total, decay, round_total)
        acc = tl.fma(acc, tl.broadcast_to(decay, dims.shape), round_acc)
    total = tl.where(total == 0, 1.0, total)
    return acc * (1.0 / total), peak + tl.log2(total)


@triton.jit
def _vectors(SIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Cut SIZE values into 16-byte vectors. Return their starts `[vectors, 1]` and the lanes."""
    LANES: tl.constexpr = 4
    return tl.arange(0, SIZE // LANES)[:, None] * LANES, tl.arange(0, LANES)[None, :]


@triton.jit
def merge_splits(
    partial_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    lens_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    out_lse_ptr: tl.tensor,
    store_lse: tl.int32,
    num_tokens: tl.int32,
    num_kv_heads: tl.int32,
    window: tl.int32,
    splits: tl.int32,
    short_splits: tl.int32,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    SHORT_KEYS: tl.constexpr,
    LONG_KEYS: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Complete attention's result `rows`, and with `store_lse` its log-sum-exp `out_lse`.

    Grid: (num_seqs * num_kv_heads, decode_rows).
    """
    wait_for_inputs(PDL)
    kv_head = tl.program_id(0) % num_kv_heads
    seq = tl.program_id(0) // num_kv_heads
    row = tl.program_id(1)
    decode_rows = tl.num_programs(1)
    first_token, num_queries = token_range(starts_ptr, seq, num_tokens)
    used_splits = count_splits(
        tl.load(lens_ptr + seq), SplitRule(window, splits, short_splits, SHORT_KEYS, LONG_KEYS)
    )
    num_rows = num_queries * GROUP
    if (row >= num_rows) | (num_rows > decode_rows) | (used_splits == 1):
        return

    starts, lanes = _vectors(BLOCK_D)
    live = starts < HEAD_DIM
    first_part = (tl.program_id(0).to(tl.int64) * decode_rows + row) * splits
    first_parts = tl.broadcast_to(first_part, starts.shape)
    dims = starts + lanes
    merged, lse = _merge(partial_ptr, lse_ptr, first_parts, dims, live, used_splits, HEAD_DIM)
    token = (first_token + row // GROUP).to(tl.int64)
    out_row = (token * num_kv_heads + kv_head) * GROUP + row % GROUP
    tl.store(rows_ptr + out_row * HEAD_DIM + dims, merged.to(rows_ptr.dtype.element_ty), live)
    # Every vector has the row's log-sum-exp, and the first one stores it.
    tl.store(out_lse_ptr + out_row + starts, natural_lse(lse), (starts == 0) & (store_lse != 0))


@triton.jit
def merge_quantize(
    partial_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    lens_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    num_seqs: tl.int32,
    num_kv_heads: tl.int32,
    decode_rows: tl.int32,
    window: tl.int32,
    splits: tl.int32,
    short_splits: tl.int32,
    out_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    row_scale_ptr: tl.tensor,
    input_scale_ptr: tl.tensor,
    second_scale_ptr: tl.tensor,
    third_scale_ptr: tl.tensor,
    copies: tl.int32,
    stride_out: tl.int64,
    stride_scale: tl.int64,
    num_rows: tl.int32,
    k: tl.int32,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    SHORT_KEYS: tl.constexpr,
    LONG_KEYS: tl.constexpr,
    FORMAT: tl.constexpr,
    WGMMA_ORDER: tl.constexpr,
    PLAIN: tl.constexpr,
    CHUNKS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Quantize attention's result `[num_rows, k]`. Grid: (num_rows, parts of a row).

    A token whose keys were split is merged as `merge_splits` would. The others are in `rows`.
    """
    wait_for_inputs(PDL)
    DTYPE: tl.constexpr = rows_ptr.dtype.element_ty
    token = tl.program_id(0)
    first_column = tl.program_id(1) * (CHUNKS * BLOCK)
    input_scales = load_input_scales(input_scale_ptr, second_scale_ptr, third_scale_ptr)
    seq = find_sequence(starts_ptr, token, num_seqs, num_rows, GROUP, TILE_ROWS=None)
    first_token, num_queries = token_range(starts_ptr, seq, num_rows)
    used_splits = count_splits(
        tl.load(lens_ptr + seq), SplitRule(window, splits, short_splits, SHORT_KEYS, LONG_KEYS)
    )
    query = token - first_token
    in_sequence = (query >= 0) & (query < num_queries)
    is_split = in_sequence & (num_queries * GROUP <= decode_rows) & (used_splits > 1)

    starts, lanes = _vectors(BLOCK)
    chunks = ()
    for chunk in tl.static_range(CHUNKS):
        columns = first_column + chunk * BLOCK + starts
        live = columns < k
        if is_split:
            heads = columns // HEAD_DIM
            item = seq.to(tl.int64) * num_kv_heads + heads // GROUP
            first_parts = (item * decode_rows + query * GROUP + heads % GROUP) * splits
            # Triton 3.6 does not see that the remainder starts a vector.
            dims = tl.multiple_of(columns % HEAD_DIM, (4, 4)) + lanes
            x, _ = _merge(partial_ptr, lse_ptr, first_parts, dims, live, used_splits, HEAD_DIM)
            values = x.to(DTYPE)
        else:
            values = tl.load(rows_ptr + token.to(tl.int64) * k + columns + lanes, live, other=0.0)
        chunks += (values.reshape(1, BLOCK),)
    store_operands(
        chunks,
        token,
        first_column,
        Outputs(out_ptr, scale_ptr, row_scale_ptr, num_rows, k),
        Copies(input_scales, copies, stride_out, stride_scale),
        Encoding(FORMAT, WGMMA_ORDER, PLAIN),
    )


_UNALIGNED = ("lse_ptr", "lens_ptr", "starts_ptr")
MERGE_SPLITS = Kernel(merge_splits, unaligned=(*_UNALIGNED, "out_lse_ptr"))
MERGE_QUANTIZE = Kernel(merge_quantize, OPERAND_MULTIPLES, _UNALIGNED)
