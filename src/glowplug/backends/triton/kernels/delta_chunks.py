"""Gated DeltaNet's prefill, in chunks of tokens and on tensor cores.

Within a chunk, let `g` be the running sum of the log decays, `D[i, j] = exp(g[i] - g[j])` for
`j <= i`, and `S` the state before the chunk. The tokens' corrections `C` then solve the triangular
system `(I + A) C = beta * (V - exp(g) * K S)`, where `A` is `beta * D * (K K^T)` below the
diagonal. So:

    C   = T (V - exp(g) * (K S)),  where T = inverse(I + A) diag(beta)
    out = exp(g) * (Q S) + P C,  where P = D * (Q K^T)
    S  <- exp(g[last]) * S + K^T (exp(g[last] - g) * C)

`delta_convolve` and `delta_prepare` compute all that does not depend on `S`, for every chunk.
`delta_scan` then carries `S` through each sequence's chunks, and `delta_norm` applies the gated
norm. They skip the sequences of up to `max_steps` tokens, which `delta_step` runs.

Their scratch tensors are contiguous: Q and K `[num_key_heads, tokens, KEY_DIM]`, and V, T, P and
`g` `[num_heads, tokens, ...]`.
"""

import triton
import triton.language as tl

from glowplug.backends.triton.kernels.delta_inputs import (
    Channels,
    Heads,
    Input,
    find_channels,
    gated_norm,
    history_of,
    load_positions,
    log_decay,
    silu,
    to_unit_length,
    value_head_of,
)
from glowplug.backends.triton.kernels.indices import find_sequence, token_range
from glowplug.jit.binary import Kernel


@triton.jit
def delta_convolve(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    conv_ptr: tl.tensor,
    history_ptr: tl.tensor,
    unit_q_ptr: tl.tensor,
    unit_k_ptr: tl.tensor,
    mixed_v_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    num_tokens: tl.int32,
    num_seqs: tl.int32,
    num_slots: tl.int32,
    num_heads: tl.int32,
    max_steps: tl.int32,
    stride_qt: tl.int64,
    stride_qh: tl.int64,
    stride_kt: tl.int64,
    stride_kh: tl.int64,
    stride_vt: tl.int64,
    stride_vh: tl.int64,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    CONV_SIZE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Write one head of Q, K or V for one chunk, whose size need not be that of the other kernels.

    Grid: (tokens // CHUNK + num_seqs, the heads of Q, then those of K, then those of V).
    """
    heads: tl.constexpr = Heads(GROUP, KEY_DIM, VALUE_DIM, CONV_SIZE)
    start, count, first, slot = _find_chunk(
        starts_ptr, slots_ptr, num_tokens, num_seqs, num_slots, max_steps, CHUNK
    )
    if first >= count:
        return
    index, num_key_heads = tl.program_id(1), num_heads // GROUP
    is_value = index >= 2 * num_key_heads
    own_head = tl.where(is_value, index - 2 * num_key_heads, index % num_key_heads)
    # Q and K start from the history of their group's first value head.
    head = tl.where(is_value, own_head, own_head * GROUP)
    q_channels, k_channels, v_channels = find_channels(
        Input(q_ptr, stride_qt, stride_qh),
        Input(k_ptr, stride_kt, stride_kh),
        Input(v_ptr, stride_vt, stride_vh),
        conv_ptr,
        history_of(history_ptr, slot, head, num_heads, heads),
        start,
        head,
        num_heads,
        heads,
    )
    positions = first + tl.arange(0, CHUNK)
    live = positions < count
    rows = own_head.to(tl.int64) * num_tokens + start + positions
    if is_value:
        v = _convolve(v_channels, positions, live, tl.arange(0, BLOCK_V), VALUE_DIM, heads)
        _store_rows(mixed_v_ptr, rows, live, v, VALUE_DIM)
    elif index >= num_key_heads:
        k = _convolve(k_channels, positions, live, tl.arange(0, BLOCK_K), KEY_DIM, heads)
        _store_rows(unit_k_ptr, rows, live, to_unit_length(k), KEY_DIM)
    else:
        q = _convolve(q_channels, positions, live, tl.arange(0, BLOCK_K), KEY_DIM, heads)
        _store_rows(unit_q_ptr, rows, live, to_unit_length(q), KEY_DIM)


@triton.jit
def delta_prepare(
    b_ptr: tl.tensor,
    a_ptr: tl.tensor,
    a_log_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    unit_q_ptr: tl.tensor,
    unit_k_ptr: tl.tensor,
    t_ptr: tl.tensor,
    p_ptr: tl.tensor,
    g_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    num_tokens: tl.int32,
    num_seqs: tl.int32,
    num_slots: tl.int32,
    num_heads: tl.int32,
    max_steps: tl.int32,
    stride_bt: tl.int64,
    stride_bh: tl.int64,
    stride_at: tl.int64,
    stride_ah: tl.int64,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Write one chunk's T, P and `g`. Grid: (tokens // CHUNK + num_seqs, num_heads)."""
    head = tl.program_id(1)
    start, count, first, _slot = _find_chunk(
        starts_ptr, slots_ptr, num_tokens, num_seqs, num_slots, max_steps, CHUNK
    )
    if first >= count:
        return
    lanes, keys = tl.arange(0, CHUNK), tl.arange(0, BLOCK_K)
    positions = first + lanes
    live = positions < count
    key_rows = (head // GROUP).to(tl.int64) * num_tokens + start + positions
    key_offsets = key_rows[:, None] * KEY_DIM + keys[None, :]
    key_mask = live[:, None] & (keys < KEY_DIM)[None, :]
    q = tl.load(unit_q_ptr + key_offsets, key_mask, other=0.0)
    k = tl.load(unit_k_ptr + key_offsets, key_mask, other=0.0)

    # Rows past the sequence's end neither decay the state nor add to it.
    b_ptr = value_head_of(Input(b_ptr, stride_bt, stride_bh), start, head, GROUP, 1)
    a_ptr = value_head_of(Input(a_ptr, stride_at, stride_ah), start, head, GROUP, 1)
    b = tl.load(b_ptr + positions * stride_bt, live, other=0.0)
    a = tl.load(a_ptr + positions * stride_at, live, other=0.0)
    beta = tl.where(live, tl.sigmoid(b.to(tl.float32)), 0.0)
    log_decays = log_decay(a, tl.load(a_log_ptr + head), tl.load(dt_bias_ptr + head))
    g = tl.cumsum(tl.where(live, log_decays, 0.0), 0)
    rows = head.to(tl.int64) * num_tokens + start + positions
    tl.store(g_ptr + rows, g, live)

    # Above the diagonal the exponent is positive, and could overflow.
    is_causal = lanes[:, None] >= lanes[None, :]
    decays = tl.exp(tl.where(is_causal, g[:, None] - g[None, :], float("-inf")))
    _store_rows(p_ptr, rows, live, decays * _dot(q, k.T), CHUNK)
    inverse = _invert(beta[:, None] * decays * _dot(k, k.T), CHUNK)
    _store_rows(t_ptr, rows, live, inverse * beta[None, :], CHUNK)


@triton.jit
def delta_scan(
    unit_q_ptr: tl.tensor,
    unit_k_ptr: tl.tensor,
    mixed_v_ptr: tl.tensor,
    t_ptr: tl.tensor,
    p_ptr: tl.tensor,
    g_ptr: tl.tensor,
    state_ptr: tl.tensor,
    out_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    new_slots_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    num_tokens: tl.int32,
    num_slots: tl.int32,
    num_heads: tl.int32,
    max_steps: tl.int32,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Write `q @ state` for each token, and the last state. Grid: (seqs, heads, blocks of values).

    Every product is transposed. Each result is then the left operand of the next product, and can
    stay in registers.
    """
    dtype: tl.constexpr = out_ptr.dtype.element_ty
    seq, head = tl.program_id(0), tl.program_id(1)
    start, count = token_range(starts_ptr, seq, num_tokens)
    slot, new_slot = tl.load(slots_ptr + seq), tl.load(new_slots_ptr + seq)
    if (slot < 0) | (slot >= num_slots) | (count <= max_steps):
        return
    lanes, keys = tl.arange(0, CHUNK), tl.arange(0, BLOCK_K)
    values = tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V)
    is_key, is_value = keys < KEY_DIM, values < VALUE_DIM
    state_offsets = keys[None, :] * VALUE_DIM + values[:, None]
    in_state = is_key[None, :] & is_value[:, None]
    own_state = (slot.to(tl.int64) * num_heads + head) * (KEY_DIM * VALUE_DIM)
    state = tl.load(state_ptr + own_state + state_offsets, in_state, other=0.0)

    key_offsets = lanes[:, None] * KEY_DIM + keys[None, :]
    v_offsets = lanes[:, None] * VALUE_DIM + values[None, :]
    square_offsets = lanes[:, None] * CHUNK + lanes[None, :]
    out_offsets = (lanes[:, None] * num_heads + head) * VALUE_DIM + values[None, :]
    for first in range(0, count, CHUNK):
        live = lanes < count - first
        key_mask, value_mask = live[:, None] & is_key[None, :], live[:, None] & is_value[None, :]
        token = (start + first).to(tl.int64)
        row = head.to(tl.int64) * num_tokens + token
        key_row = (head // GROUP).to(tl.int64) * num_tokens + token
        k = tl.load(unit_k_ptr + key_row * KEY_DIM + key_offsets, key_mask, other=0.0)
        v = tl.load(mixed_v_ptr + row * VALUE_DIM + v_offsets, value_mask, other=0.0)
        t = tl.load(t_ptr + row * CHUNK + square_offsets, live[:, None], other=0.0)
        q = tl.load(unit_q_ptr + key_row * KEY_DIM + key_offsets, key_mask, other=0.0)
        p = tl.load(p_ptr + row * CHUNK + square_offsets, live[:, None], other=0.0)
        g = tl.load(g_ptr + row + lanes, live, other=0.0)
        # `g` only falls, from zero.
        g_last = tl.min(g)

        rounded_state = state.to(dtype)
        decay = tl.exp(g)[None, :]
        # T comes after the subtraction. Its rounding errors, which add up where tokens repeat,
        # then multiply only what the state does not know yet.
        misses = v.T.to(tl.float32) - _dot(rounded_state, k.T) * decay
        corrections = _dot(misses.to(dtype), t.T)
        recalled = _dot(rounded_state, q.T) * decay
        recalled = _dot(corrections.to(dtype), p.T, recalled)
        out_ptrs = out_ptr + token * num_heads * VALUE_DIM + out_offsets
        tl.store(out_ptrs, recalled.to(dtype).T, value_mask)
        corrections *= tl.exp(g_last - g)[None, :]
        state = _dot(corrections.to(dtype), k, state * tl.exp(g_last))

    is_stored = (new_slot >= 0) & (new_slot < num_slots)
    new_state = (new_slot.to(tl.int64) * num_heads + head) * (KEY_DIM * VALUE_DIM)
    tl.store(state_ptr + new_state + state_offsets, state, in_state & is_stored)


@triton.jit
def delta_norm(
    out_ptr: tl.tensor,
    z_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    num_tokens: tl.int32,
    num_seqs: tl.int32,
    num_slots: tl.int32,
    num_heads: tl.int32,
    max_steps: tl.int32,
    stride_zt: tl.int64,
    stride_zh: tl.int64,
    eps: tl.float32,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_V: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Apply the gated norm in place. Grid: as for `delta_prepare`."""
    head = tl.program_id(1)
    start, count, first, _slot = _find_chunk(
        starts_ptr, slots_ptr, num_tokens, num_seqs, num_slots, max_steps, CHUNK
    )
    if first >= count:
        return
    positions = first + tl.arange(0, CHUNK)[:, None]
    values = tl.arange(0, BLOCK_V)[None, :]
    mask = (positions < count) & (values < VALUE_DIM)
    out_ptrs = out_ptr + ((start + positions).to(tl.int64) * num_heads + head) * VALUE_DIM + values
    z_ptr = value_head_of(Input(z_ptr, stride_zt, stride_zh), start, head, GROUP, VALUE_DIM)
    recalled = tl.load(out_ptrs, mask, other=0.0).to(tl.float32)
    z = tl.load(z_ptr + positions * stride_zt + values, mask, other=0.0)
    norm = tl.load(norm_ptr + values, values < VALUE_DIM, other=0.0)
    result = gated_norm(recalled, z, norm, eps, Heads(GROUP, KEY_DIM, VALUE_DIM, None))
    tl.store(out_ptrs, result, mask)


@triton.jit
def _find_chunk(
    starts_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    num_tokens: tl.tensor,
    num_seqs: tl.tensor,
    num_slots: tl.tensor,
    max_steps: tl.tensor,
    CHUNK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return the start and length of this program's sequence, its chunk's position, and the slot.

    Sequence `seq` has the chunks from `start // CHUNK + seq` on, which leaves each enough. For a
    program that has nothing to do, the position is not below the length.
    """
    item = tl.program_id(0)
    seq = find_sequence(starts_ptr, item, num_seqs, num_tokens, 1, CHUNK)
    start, count = token_range(starts_ptr, seq, num_tokens)
    slot = tl.load(slots_ptr + seq)
    first = (item - (start // CHUNK + seq)) * CHUNK
    has_work = (first >= 0) & (count > max_steps) & (slot >= 0) & (slot < num_slots)
    return start, count, tl.where(has_work, first, count), slot


@triton.jit
def _convolve(
    channels: Channels,
    positions: tl.tensor,
    live: tl.tensor,
    dims: tl.tensor,
    WIDTH: tl.constexpr,
    heads: Heads,
) -> tl.tensor:
    """Return SiLU of the convolution, `[positions, dims]`, with zeros outside the sequence."""
    is_dim = (dims < WIDTH)[None, :]
    total = tl.zeros((positions.shape[0], dims.shape[0]), tl.float32)
    for tap in tl.static_range(heads.CONV_SIZE):
        seen = positions - (heads.CONV_SIZE - 1) + tap
        inputs = load_positions(channels, seen, dims, live[:, None] & is_dim, heads)
        weights = tl.load(channels.conv_ptr + dims[None, :] * heads.CONV_SIZE + tap, is_dim, 0.0)
        total += inputs.to(tl.float32) * weights.to(tl.float32)
    return silu(total)


@triton.jit
def _store_rows(
    ptr: tl.tensor, rows: tl.tensor, live: tl.tensor, tile: tl.tensor, WIDTH: tl.constexpr
) -> None:
    """Store the first `WIDTH` columns of a tile in a scratch tensor of that width."""
    columns = tl.arange(0, tile.shape[1])[None, :]
    tl.store(ptr + rows[:, None] * WIDTH + columns, tile, live[:, None] & (columns < WIDTH))


@triton.jit
def _invert(matrix: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """Return the inverse of the identity plus what `matrix` has below its diagonal.

    Each round joins pairs of inverted blocks on the diagonal: the block below and between `T1` and
    `T2` becomes `-T2 @ A @ T1`. A power series would take no more products, but its terms grow
    huge when tokens repeat. Here no entry exceeds 1, so float16 serves for any layer's dtype.
    """
    lanes = tl.arange(0, CHUNK)
    rows, columns = lanes[:, None], lanes[None, :]
    # Its highest bit is the size of the two blocks that an entry lies between.
    level = tl.where(rows > columns, rows ^ columns, 0)
    inverse = tl.where(rows == columns, 1.0, tl.where(level == 1, -matrix, 0.0))
    below = matrix.to(tl.float16)
    for bit in tl.static_range(1, CHUNK.bit_length() - 1):
        blocks = inverse.to(tl.float16)
        between = tl.where(level >> bit == 1, below, 0.0).to(tl.float16)
        inverse -= _dot(_dot(blocks, between).to(tl.float16), blocks)
    return inverse


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, acc: tl.tensor = None) -> tl.tensor:
    """Multiply, and wait for the result by using it. The assembler removes the copy.

    Hopper's assembler may otherwise reuse the registers of `left` while the product still runs.
    """
    product = tl.dot(left, right, acc)
    return tl.inline_asm_elementwise(
        "mov.b32 $0, $1;", "=r,r", [product], tl.float32, is_pure=True, pack=1
    )


_METADATA = ("slots_ptr", "starts_ptr")

DELTA_CONVOLVE = Kernel(
    delta_convolve,
    multiples={f"stride_{name}{axis}": 8 for name in "qkv" for axis in "th"},
    unaligned=_METADATA,
)
DELTA_PREPARE = Kernel(
    delta_prepare, unaligned=("b_ptr", "a_ptr", "a_log_ptr", "dt_bias_ptr", *_METADATA)
)
DELTA_SCAN = Kernel(delta_scan, unaligned=("new_slots_ptr", *_METADATA))
DELTA_NORM = Kernel(delta_norm, multiples={"stride_zt": 8, "stride_zh": 8}, unaligned=_METADATA)
