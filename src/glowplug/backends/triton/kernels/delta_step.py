"""Gated DeltaNet a token at a time: the whole of a decode step in one kernel.

A program keeps one head's state in registers, and so reads and writes it once.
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
    rounded_product,
    silu,
    to_unit_length,
    value_head_of,
)
from glowplug.backends.triton.kernels.dependent import wait_for_inputs
from glowplug.backends.triton.kernels.indices import clamp_count, largest_offset, token_range
from glowplug.jit.binary import Kernel


@triton.jit
def delta_step(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    z_ptr: tl.tensor,
    b_ptr: tl.tensor,
    a_ptr: tl.tensor,
    conv_ptr: tl.tensor,
    a_log_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    history_ptr: tl.tensor,
    state_ptr: tl.tensor,
    out_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    new_slots_ptr: tl.tensor,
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
    stride_zt: tl.int64,
    stride_zh: tl.int64,
    stride_bt: tl.int64,
    stride_bh: tl.int64,
    stride_at: tl.int64,
    stride_ah: tl.int64,
    eps: tl.float32,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    CONV_SIZE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_TAPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Run the sequences of up to `max_steps` tokens, and update the history of all sequences.

    Grid: (num_seqs + 1, num_heads). The kernels of `delta_chunks.py` have run the longer sequences
    already. The last row of programs writes the zeros of the tokens that are in no sequence.
    """
    wait_for_inputs(PDL)
    heads: tl.constexpr = Heads(GROUP, KEY_DIM, VALUE_DIM, CONV_SIZE)
    seq, head = tl.program_id(0), tl.program_id(1)
    out_ptr += head * VALUE_DIM
    stride_out = num_heads.to(tl.int64) * VALUE_DIM
    if seq == num_seqs:
        first = clamp_count(tl.load(starts_ptr), num_tokens)
        _write_zeros(out_ptr, stride_out, 0, first, VALUE_DIM, BLOCK_V)
        last = largest_offset(starts_ptr, num_seqs, num_tokens)
        _write_zeros(out_ptr, stride_out, last, num_tokens, VALUE_DIM, BLOCK_V)
        return
    start, count = token_range(starts_ptr, seq, num_tokens)
    slot, new_slot = tl.load(slots_ptr + seq), tl.load(new_slots_ptr + seq)
    if (slot < 0) | (slot >= num_slots) | (count == 0):
        _write_zeros(out_ptr, stride_out, start, start + count, VALUE_DIM, BLOCK_V)
        return
    is_stored = (new_slot >= 0) & (new_slot < num_slots)

    keys, values = tl.arange(0, BLOCK_K), tl.arange(0, BLOCK_V)
    is_key, is_value = keys < KEY_DIM, values < VALUE_DIM
    state_offsets = keys[:, None] * VALUE_DIM + values[None, :]
    in_state = is_key[:, None] & is_value[None, :] & (count <= max_steps)
    own_state = (slot.to(tl.int64) * num_heads + head) * (KEY_DIM * VALUE_DIM)
    state = tl.load(state_ptr + own_state + state_offsets, in_state, other=0.0)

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
    # The new history is the last inputs, of which some may be in the old one.
    taps = tl.arange(0, BLOCK_TAPS)
    kept = count - (CONV_SIZE - 1) + taps
    is_kept = (taps < CONV_SIZE - 1)[:, None] & is_stored
    keeps_key, keeps_value = is_kept & is_key[None, :], is_kept & is_value[None, :]
    q_history = load_positions(q_channels, kept, keys, keeps_key, heads)
    k_history = load_positions(k_channels, kept, keys, keeps_key, heads)
    v_history = load_positions(v_channels, kept, values, keeps_value, heads)

    q_taps = _load_taps(q_channels, taps, keys, is_key, CONV_SIZE)
    k_taps = _load_taps(k_channels, taps, keys, is_key, CONV_SIZE)
    v_taps = _load_taps(v_channels, taps, values, is_value, CONV_SIZE)
    a_log, dt_bias = tl.load(a_log_ptr + head), tl.load(dt_bias_ptr + head)
    norm = tl.load(norm_ptr + values, is_value, other=0.0)
    z_ptr = value_head_of(Input(z_ptr, stride_zt, stride_zh), start, head, GROUP, VALUE_DIM)
    b_ptr = value_head_of(Input(b_ptr, stride_bt, stride_bh), start, head, GROUP, 1)
    a_ptr = value_head_of(Input(a_ptr, stride_at, stride_ah), start, head, GROUP, 1)

    for position in range(tl.where(count <= max_steps, count, 0)):
        # All loads come first, so that they wait for memory together.
        window = position - (CONV_SIZE - 1) + taps
        is_tap = (taps < CONV_SIZE)[:, None]
        q_window = load_positions(q_channels, window, keys, is_tap & is_key[None, :], heads)
        k_window = load_positions(k_channels, window, keys, is_tap & is_key[None, :], heads)
        v_window = load_positions(v_channels, window, values, is_tap & is_value[None, :], heads)
        z = tl.load(z_ptr + position * stride_zt + values, is_value, other=0.0)
        b = tl.load(b_ptr + position * stride_bt)
        a = tl.load(a_ptr + position * stride_at)

        q = to_unit_length(_convolve(q_window, q_taps))
        k = to_unit_length(_convolve(k_window, k_taps))
        v = _convolve(v_window, v_taps)
        state *= tl.exp(log_decay(a, a_log, dt_bias))
        correction = tl.sigmoid(b.to(tl.float32)) * (v - _recall(k, state))
        state += k[:, None] * correction[None, :]
        result = gated_norm(_recall(q, state), z, norm, eps, heads)
        tl.store(out_ptr + (start + position) * stride_out + values, result, is_value)

    new_state = (new_slot.to(tl.int64) * num_heads + head) * (KEY_DIM * VALUE_DIM)
    tl.store(state_ptr + new_state + state_offsets, state, in_state & is_stored)
    # The history moves up in place, so every warp must have read the old one.
    tl.debug_barrier()
    rows = history_of(history_ptr, new_slot, head, num_heads, heads)
    rows += taps[:, None] * (2 * KEY_DIM + VALUE_DIM)
    tl.store(rows + keys[None, :], q_history, keeps_key)
    tl.store(rows + KEY_DIM + keys[None, :], k_history, keeps_key)
    tl.store(rows + 2 * KEY_DIM + values[None, :], v_history, keeps_value)


@triton.jit
def _load_taps(
    channels: Channels, taps: tl.tensor, dims: tl.tensor, live: tl.tensor, CONV_SIZE: tl.constexpr
) -> tl.tensor:
    """Return the convolution's weights as `[taps, dims]`."""
    mask = (taps < CONV_SIZE)[:, None] & live[None, :]
    return tl.load(channels.conv_ptr + dims[None, :] * CONV_SIZE + taps[:, None], mask, other=0.0)


@triton.jit
def _convolve(window: tl.tensor, weights: tl.tensor) -> tl.tensor:
    return silu(tl.sum(window.to(tl.float32) * weights.to(tl.float32), 0))


@triton.jit
def _recall(key: tl.tensor, state: tl.tensor) -> tl.tensor:
    """Return `key @ state`. Only in a small state does a thread have just one of a sum's terms."""
    SMALL_STATE: tl.constexpr = 32 * 32
    if state.numel <= SMALL_STATE:
        return tl.sum(rounded_product(key[:, None], state), 0)
    else:
        return tl.sum(key[:, None] * state, 0)


@triton.jit
def _write_zeros(
    out_ptr: tl.tensor,
    stride_out: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    VALUE_DIM: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """Clear one head of the tokens from `start` to `end`."""
    ROWS: tl.constexpr = 16
    values = tl.arange(0, BLOCK_V)[None, :]
    for first in range(start, end, ROWS):
        tokens = first + tl.arange(0, ROWS)[:, None]
        tl.store(out_ptr + tokens * stride_out + values, 0.0, (tokens < end) & (values < VALUE_DIM))


DELTA_STEP = Kernel(
    delta_step,
    multiples={f"stride_{name}{axis}": 8 for name in "qkvz" for axis in "th"},
    unaligned=(
        "b_ptr",
        "a_ptr",
        "a_log_ptr",
        "dt_bias_ptr",
        "slots_ptr",
        "new_slots_ptr",
        "starts_ptr",
    ),
)
