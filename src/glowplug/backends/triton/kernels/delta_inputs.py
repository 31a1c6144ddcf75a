"""What the kernels of Gated DeltaNet share: the short convolution, the gates and the norms.

`ops/delta_net.py` gives the formulas and the layout of the history. A position counts from a
sequence's first new token, and negative ones are in its history.
"""

from typing import NamedTuple

import triton
import triton.language as tl


class Heads(NamedTuple):
    """The constexprs of a layer. `GROUP` is the number of value heads per key head."""

    GROUP: tl.constexpr
    KEY_DIM: tl.constexpr
    VALUE_DIM: tl.constexpr
    CONV_SIZE: tl.constexpr


class Input(NamedTuple):
    """One of the layer's inputs, `[tokens, num_key_heads, width]`."""

    ptr: tl.tensor
    stride_token: tl.tensor
    stride_head: tl.tensor


class Channels(NamedTuple):
    """One value head's q, k or v, for one sequence.

    The pointers are at position 0, at the oldest row of the history, and at the first tap.
    """

    input_ptr: tl.tensor
    stride_token: tl.tensor
    history_ptr: tl.tensor
    conv_ptr: tl.tensor


@triton.jit
def value_head_of(
    values: Input, token: tl.tensor, head: tl.tensor, GROUP: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Return the pointer to a value head's `WIDTH` elements of v, z, b or a."""
    offset = token * values.stride_token + head // GROUP * values.stride_head
    return values.ptr + offset + head % GROUP * WIDTH


@triton.jit
def history_of(
    history_ptr: tl.tensor, slot: tl.tensor, head: tl.tensor, num_heads: tl.tensor, heads: Heads
) -> tl.tensor:
    SIZE: tl.constexpr = (heads.CONV_SIZE - 1) * (2 * heads.KEY_DIM + heads.VALUE_DIM)
    return history_ptr + (slot.to(tl.int64) * num_heads + head) * SIZE


@triton.jit
def find_channels(
    q: Input,
    k: Input,
    v: Input,
    conv_ptr: tl.tensor,
    history_ptr: tl.tensor,
    start: tl.tensor,
    head: tl.tensor,
    num_heads: tl.tensor,
    heads: Heads,
) -> tuple[Channels, Channels, Channels]:
    """Locate q, k and v for the sequence that begins at `start`. `history_ptr` is the head's."""
    KEY_TAPS: tl.constexpr = heads.KEY_DIM * heads.CONV_SIZE
    VALUE_TAPS: tl.constexpr = heads.VALUE_DIM * heads.CONV_SIZE
    key_head, num_key_heads = head // heads.GROUP, num_heads // heads.GROUP
    q_channels = Channels(
        q.ptr + start * q.stride_token + key_head * q.stride_head,
        q.stride_token,
        history_ptr,
        conv_ptr + key_head * KEY_TAPS,
    )
    k_channels = Channels(
        k.ptr + start * k.stride_token + key_head * k.stride_head,
        k.stride_token,
        history_ptr + heads.KEY_DIM,
        conv_ptr + (num_key_heads + key_head) * KEY_TAPS,
    )
    v_channels = Channels(
        value_head_of(v, start, head, heads.GROUP, heads.VALUE_DIM),
        v.stride_token,
        history_ptr + 2 * heads.KEY_DIM,
        conv_ptr + 2 * num_key_heads * KEY_TAPS + head * VALUE_TAPS,
    )
    return q_channels, k_channels, v_channels


@triton.jit
def load_positions(
    channels: Channels, positions: tl.tensor, dims: tl.tensor, mask: tl.tensor, heads: Heads
) -> tl.tensor:
    """Return `[positions, dims]` of the convolution's input, from the call or from the history."""
    HISTORY_WIDTH: tl.constexpr = 2 * heads.KEY_DIM + heads.VALUE_DIM
    rows, columns = positions[:, None], dims[None, :]
    in_call = channels.input_ptr + rows * channels.stride_token + columns
    in_history = channels.history_ptr + (rows + (heads.CONV_SIZE - 1)) * HISTORY_WIDTH + columns
    new = tl.load(in_call, mask & (rows >= 0), other=0.0)
    return new + tl.load(in_history, mask & (rows < 0), other=0.0)


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x)


@triton.jit
def rounded_product(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Return `x * y` in a form that is not fused with a later addition.

    In a sum across threads, each would add its own term unrounded and the others' rounded. Threads
    that stand for the same element would then disagree in its last bit.
    """
    return tl.fma(x, y, 0.0)


@triton.jit
def to_unit_length(x: tl.tensor) -> tl.tensor:
    """Scale along the last axis. The constant is `UNIT_LENGTH_EPS` of `ops/delta_net.py`."""
    return x * tl.rsqrt(tl.sum(rounded_product(x, x), -1, keep_dims=True) + 1e-6)


@triton.jit
def log_decay(a: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor) -> tl.tensor:
    """Return the log of the factor on the state, which is never positive."""
    x = a.to(tl.float32) + dt_bias.to(tl.float32)
    softplus = tl.maximum(x, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(x)))
    return -tl.exp(a_log.to(tl.float32)) * softplus


@triton.jit
def gated_norm(
    recalled: tl.tensor, z: tl.tensor, norm: tl.tensor, eps: tl.tensor, heads: Heads
) -> tl.tensor:
    """Return the layer's result from `q @ state`, where q has length 1. The last axis is a head."""
    QUERY_SCALE: tl.constexpr = heads.KEY_DIM**-0.5
    x = recalled * QUERY_SCALE
    mean_square = tl.sum(rounded_product(x, x), -1, keep_dims=True) / heads.VALUE_DIM
    return x * tl.rsqrt(mean_square + eps) * norm.to(tl.float32) * silu(z.to(tl.float32))
