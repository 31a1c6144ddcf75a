"""Normalize and rotate a token's heads of q or k, as a tile `[heads, BLOCK_D]` of 16-bit values.

Each step rounds where eager PyTorch does. Loading is apart from computing, so that a kernel can
issue all its loads before it waits for any.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from glowplug.backends.triton.kernels.operands import narrow
from glowplug.backends.triton.kernels.rms import inverse_rms, normalize


class HeadNorm(NamedTuple):
    """An RMS norm with a `weight: [HEAD_DIM]`. `rope.NORM_KINDS` numbers the kinds; 0 is none."""

    weight_ptr: tl.tensor
    kind: tl.tensor
    eps: tl.tensor


class Angles(NamedTuple):
    """RoPE's `cos` and `sin: [tokens, ROTARY_DIM / 2]`, whose rows may have any alignment.

    Unless pairs are interleaved, the angle of a pair's second value comes `second_offset` columns
    after that of its first. With 0 they share one, and with ROTARY_DIM / 2 each has its own.
    """

    cos_ptr: tl.tensor
    sin_ptr: tl.tensor
    stride_cos: tl.tensor
    stride_sin: tl.tensor
    second_offset: tl.tensor


class HeadShape(NamedTuple):
    """The first ROTARY_DIM values of a head are rotated. BLOCK_D is HEAD_DIM or more."""

    HEAD_DIM: tl.constexpr
    BLOCK_D: tl.constexpr
    ROTARY_DIM: tl.constexpr
    INTERLEAVED: tl.constexpr


@triton.jit
def load_weight(norm: HeadNorm, shape: HeadShape) -> tl.tensor:
    """Return the norm's weight `[1, BLOCK_D]`. With no norm, nothing is read."""
    dims = tl.arange(0, shape.BLOCK_D)[None, :]
    return tl.load(norm.weight_ptr + dims, (dims < shape.HEAD_DIM) & (norm.kind != 0), other=0.0)


@triton.jit
def load_angles(angles: Angles, token: tl.tensor, shape: HeadShape) -> tl.tuple:
    """Return cos and sin `[1, BLOCK_D]` for each value of a head, or nothing without RoPE."""
    if shape.ROTARY_DIM == 0:
        cos_and_sin = ()
    else:
        dims = tl.arange(0, shape.BLOCK_D)[None, :]
        if shape.INTERLEAVED:
            columns = dims // 2
        else:
            PAIRS: tl.constexpr = shape.ROTARY_DIM // 2
            columns = dims % PAIRS + tl.where(dims < PAIRS, 0, angles.second_offset)
        is_rotated = dims < shape.ROTARY_DIM
        row = tl.cast(token, tl.int64)
        cos = tl.load(angles.cos_ptr + row * angles.stride_cos + columns, is_rotated, other=0.0)
        sin = tl.load(angles.sin_ptr + row * angles.stride_sin + columns, is_rotated, other=0.0)
        cos_and_sin = cos, sin  # type: ignore[assignment]
    return cos_and_sin


@triton.jit
def finish_heads(
    x: tl.tensor, norm: HeadNorm, weight: tl.tensor, cos_and_sin: tl.tuple, shape: HeadShape
) -> tl.tensor:
    """Apply the norm and RoPE. `x` has zeros from HEAD_DIM on, and so has the result."""
    if norm.kind != 0:
        x = _normalize(x, weight, norm, shape.HEAD_DIM)
    if shape.ROTARY_DIM > 0:
        x = _rotate(x, cos_and_sin[0], cos_and_sin[1], shape)
    return x


@triton.jit
def normalize_values(v: tl.tensor, eps: tl.tensor, HEAD_DIM: tl.constexpr) -> tl.tensor:
    """Apply an RMS norm that has no weight."""
    return narrow(v.to(tl.float32) * inverse_rms((v,), HEAD_DIM, eps), v.dtype)


@triton.jit
def _normalize(
    x: tl.tensor, weight: tl.tensor, norm: HeadNorm, HEAD_DIM: tl.constexpr
) -> tl.tensor:
    RMS: tl.constexpr = 1
    RMS_PLUS_ONE: tl.constexpr = 3
    weight_offset = tl.where(norm.kind == RMS_PLUS_ONE, 1.0, 0.0)
    factor = inverse_rms((x,), HEAD_DIM, norm.eps)
    return normalize(x, factor, weight.to(tl.float32) + weight_offset, norm.kind == RMS)


@triton.jit
def _rotate(x: tl.tensor, cos: tl.tensor, sin: tl.tensor, shape: HeadShape) -> tl.tensor:
    """Turn each pair `(a, b)` into `(a * cos - b * sin, b * cos + a * sin)`."""
    DISTANCE: tl.constexpr = 1 if shape.INTERLEAVED else shape.ROTARY_DIM // 2
    dims = tl.arange(0, shape.BLOCK_D)[None, :]
    is_first = dims // DISTANCE % 2 == 0
    is_rotated = dims < shape.ROTARY_DIM
    values = x.to(tl.float32)
    if DISTANCE & (DISTANCE - 1) == 0:
        # As integers, the sum of a pair less one of them is exactly the other. This takes at most
        # one shuffle for a value, where a gather takes several.
        bits = values.to(tl.int32, bitcast=True)
        bits = bits.reshape(x.shape[0], shape.BLOCK_D // (2 * DISTANCE), 2, DISTANCE)
        others = tl.sum(bits, 2, keep_dims=True) - bits
        partners = others.reshape(x.shape).to(tl.float32, bitcast=True)
    else:
        other_dims = tl.where(is_rotated, tl.where(is_first, dims + DISTANCE, dims - DISTANCE), 0)
        partners = tl.gather(values, tl.broadcast_to(other_dims, x.shape), 1)

    signed_sin = sin.to(tl.float32) * tl.where(is_first, -1.0, 1.0)
    own = narrow(values * cos.to(tl.float32), x.dtype).to(tl.float32)
    crossed = narrow(partners * signed_sin, x.dtype).to(tl.float32)
    return tl.where(is_rotated, narrow(own + crossed, x.dtype), x)
