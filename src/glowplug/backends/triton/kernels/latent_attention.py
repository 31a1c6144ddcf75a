"""Latent attention (MLA) in the absorbed form, and the write to its cache.

The cache is `[num_pages, PAGE_SIZE, LATENT_DIM + ROPE_DIM]`, and each page is contiguous. A tile of
it is loaded once, and is both the keys and the values. All heads share it, so a tile's rows are
(token, head) pairs: row `r` of a sequence is query `r // HEADS` of head `r % HEADS`. The softmax is
that of `softmax.py`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from glowplug.backends.triton.kernels.attention import fill_rows
from glowplug.backends.triton.kernels.dependent import wait_for_inputs
from glowplug.backends.triton.kernels.encode import exponent_bits
from glowplug.backends.triton.kernels.indices import (
    clamp_count,
    clamp_page,
    find_sequence,
    largest_offset,
    load_indices,
    token_range,
)
from glowplug.backends.triton.kernels.kv_cache import CacheLayout, store_in_slot
from glowplug.backends.triton.kernels.splits import SplitRule, count_splits
from glowplug.jit.binary import POINTER_ALIGNMENT, Kernel


class Queries(NamedTuple):
    """`latent: [BLOCK_M, BLOCK_L]` and `rope: [BLOCK_M, BLOCK_R]`. The rest is one value a row."""

    latent: tl.tensor
    rope: tl.tensor
    # A query's place in its sequence, which is also the last key that it sees.
    positions: tl.tensor
    # What a score is multiplied by before the softmax.
    scales: tl.tensor


class Keys(NamedTuple):
    """One sequence's part of the cache. `table_ptr` is its row of the page table."""

    cache_ptr: tl.tensor
    table_ptr: tl.tensor
    num_pages: tl.tensor
    stride_page: tl.tensor
    # No key from this one on is read.
    end: tl.tensor


class LoopConfig(NamedTuple):
    """The constexprs of the loop."""

    LATENT_DIM: tl.constexpr
    ROPE_DIM: tl.constexpr
    PAGE_SIZE: tl.constexpr
    BLOCK_N: tl.constexpr


@triton.jit
def _pages_of(keys: Keys, tile: tl.tensor, config: LoopConfig) -> tl.tensor:
    """Look a tile up in the page table: its one page if it lies in one, or else each key's."""
    first_key = tile * config.BLOCK_N
    if config.PAGE_SIZE % config.BLOCK_N == 0:
        return tl.load(
            keys.table_ptr + first_key // config.PAGE_SIZE, first_key < keys.end, other=0
        )
    else:
        positions = first_key + tl.arange(0, config.BLOCK_N)[:, None]
        return tl.load(
            keys.table_ptr + positions // config.PAGE_SIZE, positions < keys.end, other=0
        )


@triton.jit
def _load_columns(
    row_ptrs: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Load WIDTH values from each of `row_ptrs: [rows, 1]`, with zeros up to BLOCK."""
    columns = tl.arange(0, BLOCK)[None, :]
    return tl.load(row_ptrs + columns, live & (columns < WIDTH), other=0.0)


@triton.jit
def _widen(values: tl.tensor) -> tl.tensor:
    """Turn FP8 into float16, once for both products and all warps."""
    if values.dtype == tl.float8e4nv:
        # Triton moves no change of layout across an instruction with side effects.
        values = tl.inline_asm_elementwise(
            "mov.b32 $0, $1;", "=r,r", [values.to(tl.float16)], tl.float16, is_pure=False, pack=2
        )
    return values


@triton.jit
def _attend(
    queries: Queries, keys: Keys, first_tile: tl.tensor, end_tile: tl.tensor, config: LoopConfig
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Run the softmax over tiles of keys. Return `acc: [BLOCK_M, BLOCK_L]`, `total` and `peak`."""
    BLOCK_M: tl.constexpr = queries.latent.shape[0]
    BLOCK_L: tl.constexpr = queries.latent.shape[1]
    BLOCK_R: tl.constexpr = queries.rope.shape[1]
    # As a constant, this spares each thread a register for the offset of each key that it loads.
    STRIDE_SLOT: tl.constexpr = config.LATENT_DIM + config.ROPE_DIM
    acc = tl.zeros((BLOCK_M, BLOCK_L), tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)
    # A finite peak keeps a row that sees no key free of NaN.
    peak = tl.full((BLOCK_M,), -1e30, tl.float32)

    # Pages are looked up one step ahead. Triton would otherwise spend half of the pipeline's
    # stages on the page table.
    pages = _pages_of(keys, first_tile, config)
    # An empty range masks all its keys; `tiles.multiply` says why the loop must still run.
    for index in range(tl.maximum(end_tile - first_tile, 1)):
        tile = first_tile + index
        positions = tile * config.BLOCK_N + tl.arange(0, config.BLOCK_N)
        # Page offsets pass 2**31 in a large cache, so widen before multiplying.
        page_offsets = clamp_page(pages, keys.num_pages).to(tl.int64) * keys.stride_page
        if config.PAGE_SIZE % config.BLOCK_N == 0:
            first_slot = tile * config.BLOCK_N % config.PAGE_SIZE
            tile_ptr = keys.cache_ptr + page_offsets + first_slot * STRIDE_SLOT
            row_ptrs = tile_ptr + tl.arange(0, config.BLOCK_N)[:, None] * STRIDE_SLOT
        else:
            slot_offsets = positions[:, None] % config.PAGE_SIZE * STRIDE_SLOT
            row_ptrs = keys.cache_ptr + page_offsets + slot_offsets
        # Unused slots may hold NaN, which a weight of zero would not cancel.
        stored = (positions < keys.end)[:, None]
        latents = _widen(_load_columns(row_ptrs, stored, config.LATENT_DIM, BLOCK_L))
        k_rope = _widen(
            _load_columns(row_ptrs + config.LATENT_DIM, stored, config.ROPE_DIM, BLOCK_R)
        )
        pages = _pages_of(keys, tile + 1, config)

        scores = tl.dot(queries.latent, latents.T, tl.dot(queries.rope, k_rope.T))
        visible = positions[None, :] <= queries.positions[:, None]
        scores = tl.where(visible, scores * queries.scales[:, None], float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        acc = tl.dot(weights.to(latents.dtype), latents, acc * decay[:, None])
        peak = new_peak
    return acc, total, peak


@triton.jit
def _in_float16(latent: tl.tensor, rope: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return both parts of bf16 queries as float16, and the power of two that divided each row.

    That puts a row's largest value between 2**14 and 2**15, unless it is under 2**-63.
    """
    # These are float32 exponents, in their place above the 23 bits of fraction.
    LEAST: tl.constexpr = (127 - 63) << 23
    MOST: tl.constexpr = (127 + 126) << 23
    TARGET: tl.constexpr = 14 << 23
    TWICE_BIAS: tl.constexpr = (2 * 127) << 23
    latent, rope = latent.to(tl.float32), rope.to(tl.float32)
    peak_bits = tl.maximum(tl.max(exponent_bits(latent), 1), tl.max(exponent_bits(rope), 1))
    scale_bits = tl.minimum(tl.maximum(peak_bits, LEAST), MOST) - TARGET
    inverse = (TWICE_BIAS - scale_bits).to(tl.float32, bitcast=True)[:, None]
    divisors = scale_bits.to(tl.float32, bitcast=True)
    return (latent * inverse).to(tl.float16), (rope * inverse).to(tl.float16), divisors


@triton.jit
def latent_attention(
    q_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    out_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    short_splits: tl.int32,
    table_ptr: tl.tensor,
    lens_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    k_scale_ptr: tl.tensor,
    num_tokens: tl.int32,
    num_seqs: tl.int32,
    num_pages: tl.int32,
    max_keys: tl.int32,
    decode_rows: tl.int32,
    scale: tl.float32,
    stride_qt: tl.int64,
    stride_qh: tl.int64,
    stride_page: tl.int64,
    stride_table: tl.int64,
    HEADS: tl.constexpr,
    LATENT_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    SHORT_KEYS: tl.constexpr,
    LONG_KEYS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_L: tl.constexpr,
    BLOCK_R: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`q: [num_tokens, HEADS, LATENT_DIM + ROPE_DIM]` -> `out: [num_tokens, HEADS, LATENT_DIM]`.

    Grid: (items + 1, splits). An item is a tile of rows. The extra one clears the rows of padding
    tokens. `scale` includes log2(e), since scores are kept in base 2.

    With `partial_ptr` this is decode, for the sequences of at most `decode_rows` rows. Each has
    the items that so many rows need, and its keys are split as `splits.py` describes.

    Otherwise it is prefill, for the longer sequences. Sequence `s` owns the items from
    `starts[s] * HEADS // BLOCK_M + s`.
    """
    wait_for_inputs(PDL)
    DECODE: tl.constexpr = partial_ptr is not None
    item, split = tl.program_id(0), tl.program_id(1)
    num_items, splits = tl.num_programs(0) - 1, tl.num_programs(1)
    if item == num_items:
        if split == 0:
            first_owned = clamp_count(tl.load(starts_ptr), num_tokens)
            end_owned = largest_offset(starts_ptr, num_seqs, num_tokens)
            fill_rows(out_ptr, 0, first_owned, HEADS * LATENT_DIM, 0.0)
            fill_rows(out_ptr, end_owned, num_tokens, HEADS * LATENT_DIM, 0.0)
        return

    # Find this program's sequence and rows.
    if DECODE:
        items_per_seq = tl.cdiv(decode_rows, BLOCK_M)
        seq = item // items_per_seq
    else:
        item = num_items - 1 - item  # Late rows see the most keys, so start them first.
        seq = find_sequence(starts_ptr, item, num_seqs, num_tokens, HEADS, TILE_ROWS=BLOCK_M)
    first_token, num_queries = token_range(starts_ptr, seq, num_tokens)
    num_keys = clamp_count(tl.load(lens_ptr + seq), max_keys)
    num_rows = num_queries * HEADS
    if DECODE:
        first_row = item % items_per_seq * BLOCK_M
        used_splits = count_splits(
            num_keys, SplitRule(max_keys, splits, short_splits, SHORT_KEYS, LONG_KEYS)
        )
    else:
        first_row = (item - first_token * HEADS // BLOCK_M - seq) * BLOCK_M
        used_splits = 1
    has_no_rows = (first_row < 0) | (first_row >= num_rows)
    belongs_to_other_launch = (num_rows <= decode_rows) != DECODE
    if has_no_rows | belongs_to_other_launch | (split >= used_splits):
        return

    # Load the queries, and gather all that scales a score into one factor per row.
    rows = first_row + tl.arange(0, BLOCK_M)
    live = (rows < num_rows)[:, None]
    tokens = (first_token + rows // HEADS).to(tl.int64)
    q_ptrs = q_ptr + (tokens * stride_qt + rows % HEADS * stride_qh)[:, None]
    q_latent = _load_columns(q_ptrs, live, LATENT_DIM, BLOCK_L)
    q_rope = _load_columns(q_ptrs + LATENT_DIM, live, ROPE_DIM, BLOCK_R)
    k_scale = 1.0
    if k_scale_ptr is not None:
        k_scale = tl.load(k_scale_ptr)
    scales = tl.broadcast_to(scale * k_scale, (BLOCK_M,))
    if k_scale_ptr is not None and q_latent.dtype == tl.bfloat16:
        # FP8 turns into float16 in a quarter of the instructions, so both products use that.
        q_latent, q_rope, divisors = _in_float16(q_latent, q_rope)
        scales *= divisors

    # Attend to this split's share of the keys that the last of the rows sees.
    first_position = num_keys - num_queries
    last_row = tl.minimum(first_row + BLOCK_M, num_rows) - 1
    end_key = tl.maximum(first_position + last_row // HEADS + 1, 0)
    all_tiles = tl.cdiv(end_key, BLOCK_N)
    first_tile = (all_tiles.to(tl.int64) * split // used_splits).to(tl.int32)
    end_tile = (all_tiles.to(tl.int64) * (split + 1) // used_splits).to(tl.int32)
    end_key = tl.minimum(end_key, end_tile * BLOCK_N)
    last_visible = tl.minimum(first_position + rows // HEADS, end_key - 1)
    acc, total, peak = _attend(
        Queries(q_latent, q_rope, last_visible, scales),
        Keys(cache_ptr, table_ptr + seq * stride_table, num_pages, stride_page, end_key),
        first_tile,
        end_tile,
        LoopConfig(LATENT_DIM, ROPE_DIM, PAGE_SIZE, BLOCK_N),
    )

    # Normalise and store. A row that saw no key gives zeros. Addresses are made from scalars here,
    # since those of the queries would otherwise be kept in registers all through the loop.
    total = tl.where(total == 0, 1.0, total)
    acc *= (k_scale / total)[:, None]
    lanes, columns = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_L)[None, :]
    is_row = lanes < num_rows - first_row
    mask = is_row[:, None] & (columns < LATENT_DIM)
    if DECODE:  # noqa: SIM102
        if used_splits > 1:
            first_part = (seq.to(tl.int64) * decode_rows + first_row) * splits + split
            tl.store(lse_ptr + first_part + lanes * splits, peak + tl.log2(total), is_row)
            partial_ptr += first_part * LATENT_DIM
            tl.store(partial_ptr + (lanes[:, None] * (splits * LATENT_DIM) + columns), acc, mask)
            return
    out_ptr += (first_token.to(tl.int64) * HEADS + first_row) * LATENT_DIM
    out = acc.to(out_ptr.dtype.element_ty)
    tl.store(out_ptr + (lanes[:, None] * LATENT_DIM + columns), out, mask)


@triton.jit
def write_latent(
    latent_ptr: tl.tensor,
    rope_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    k_scale_ptr: tl.tensor,
    num_slots: tl.int64,
    stride_slots: tl.int32,
    stride_latent: tl.int64,
    stride_rope: tl.int64,
    stride_page: tl.int64,
    LATENT_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_L: tl.constexpr,
    BLOCK_R: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Copy each token's latent and RoPE key to its slot, in FP8 if there is a scale.

    Grid: (tokens,). A slot outside the cache is skipped.
    """
    wait_for_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    slot = load_indices(slots_ptr, token, stride_slots, mask=True)
    layout = CacheLayout(num_slots, stride_page, stride_slot=LATENT_DIM + ROPE_DIM, stride_head=0)
    dims, rope_dims = tl.arange(0, BLOCK_L)[None, :], tl.arange(0, BLOCK_R)[None, :]
    in_latent, in_rope = dims < LATENT_DIM, rope_dims < ROPE_DIM
    latent = tl.load(latent_ptr + token * stride_latent + dims, in_latent)
    k_rope = tl.load(rope_ptr + token * stride_rope + rope_dims, in_rope)
    store_in_slot(latent, cache_ptr, k_scale_ptr, slot, 0, dims, in_latent, layout, PAGE_SIZE)
    rope_cache_ptr = cache_ptr + LATENT_DIM
    store_in_slot(
        k_rope, rope_cache_ptr, k_scale_ptr, slot, 0, rope_dims, in_rope, layout, PAGE_SIZE
    )


@triton.jit
def tokens_as_sequences(
    table_ptr: tl.tensor,
    lens_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    new_table_ptr: tl.tensor,
    new_lens_ptr: tl.tensor,
    new_starts_ptr: tl.tensor,
    out_ptr: tl.tensor,
    first_token: tl.int32,
    num_tokens: tl.int32,
    num_seqs: tl.int32,
    num_pages: tl.int32,
    table_width: tl.int32,
    max_keys: tl.int32,
    stride_table: tl.int64,
    PAGE_SIZE: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
) -> None:
    """Describe each token from `first_token` on as a decode step of its own, for b12x's kernel.

    That kernel trusts its tables, so lengths and pages are brought into range. It leaves the row
    of a token that sees no key unwritten, so that row of `out` is cleared. Grid: (tokens,).
    """
    BLOCK: tl.constexpr = 512
    row = tl.program_id(0)
    token = first_token + row
    seq = find_sequence(starts_ptr, token, num_seqs, num_tokens, GROUP=1, TILE_ROWS=None)
    start, num_queries = token_range(starts_ptr, seq, num_tokens)
    later_queries = start + num_queries - 1 - token
    visible = tl.maximum(clamp_count(tl.load(lens_ptr + seq), max_keys) - later_queries, 0)
    visible = tl.where((token >= start) & (later_queries >= 0), visible, 0)
    tl.store(new_lens_ptr + row, visible)
    tl.store(new_starts_ptr + row + 1, row + 1)
    tl.store(new_starts_ptr + row, 0, row == 0)
    for first in range(0, tl.cdiv(visible, PAGE_SIZE), BLOCK):
        columns = first + tl.arange(0, BLOCK)
        pages = tl.load(table_ptr + seq * stride_table + columns, columns < table_width, other=0)
        pages = clamp_page(pages, num_pages).to(tl.int32)
        new_row_ptr = new_table_ptr + row.to(tl.int64) * table_width
        tl.store(new_row_ptr + columns, pages, columns < table_width)
    if visible == 0:
        fill_rows(out_ptr, token, token + 1, OUT_WIDTH, 0.0)


def _kernels_by_itemsize(
    function: triton.JITFunction, input_strides: tuple[str, ...], unaligned: tuple[str, ...]
) -> dict[int, Kernel]:
    """Return a kernel for each element size of the cache. All strides are multiples of 16 bytes."""
    kernels = {}
    for itemsize in (1, 2):
        multiples = {"stride_page": POINTER_ALIGNMENT // itemsize}
        kernels[itemsize] = Kernel(function, multiples | dict.fromkeys(input_strides, 8), unaligned)
    return kernels


LATENT_ATTENTION = _kernels_by_itemsize(
    latent_attention, ("stride_qt", "stride_qh"), ("lse_ptr", "table_ptr", "lens_ptr", "starts_ptr")
)
WRITE_LATENT = _kernels_by_itemsize(write_latent, ("stride_latent", "stride_rope"), ("slots_ptr",))
TOKENS_AS_SEQUENCES = Kernel(tokens_as_sequences, unaligned=("table_ptr", "lens_ptr", "starts_ptr"))
