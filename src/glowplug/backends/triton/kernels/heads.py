"""Make a token's heads of q, k or v ready for attention: sum their parts, normalize and rotate.

Each step rounds to 16 bits where eager PyTorch does.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from glowplug.backends.triton.kernels.operands import narrow
from glowplug.backends.triton.kernels.parts import Parts, load_sum


class HeadNorm(NamedTuple):
    """An RMS norm with a `weight: [HEAD_DIM]`. `rope.NORM_KINDS` numbers the kinds; 0 is none."""

    weight_ptr: tl.tensor
    kind: tl.tensor
    eps: tl.tensor


class Angles(NamedTuple):
    """RoPE's `cos` and `sin: [tokens, ROTARY_DIM / 2]`, whose rows may have any alignment."""

    cos_ptr: tl.tensor
    sin_ptr: tl.tensor
    stride_cos: tl.tensor
    stride_sin: tl.tensor


class HeadShape(NamedTuple):
    """The first ROTARY_DIM values of a head are rotated. BLOCK_D is HEAD_DIM or more."""

    HEAD_DIM: tl.constexpr
    BLOCK_D: tl.constexpr
    ROTARY_DIM: tl.constexpr
    INTERLEAVED: tl.constexpr


@triton.jit
def load_heads(
    parts: Parts,
    token: tl.tensor,
    head_offsets: tl.tensor,
    live: tl.tensor,
    norm: HeadNorm,
    angles: Angles,
    rotates: tl.tensor,
    shape: HeadShape,
) -> tl.tensor:
    """Return finished heads `[heads, BLOCK_D]` in 16 bits, with zeros from HEAD_DIM on.

    `head_offsets` and `live` are `[heads, 1]`. An offset counts from the start of the token's row.
    """
    dims = tl.arange(0, shape.BLOCK_D)[None, :]
    in_head = dims < shape.HEAD_DIM
    # The compiler moves no load across the loop over the parts, so issue the others first.
    weight = tl.load(norm.weight_ptr + dims, in_head & (norm.kind != 0), other=0.0)
    if shape.ROTARY_DIM > 0:
        pairs = dims // 2 if shape.INTERLEAVED else dims % (shape.ROTARY_DIM // 2)
        has_angle = (dims < shape.ROTARY_DIM) & rotates
        row = token.to(tl.int64)
        cos = tl.load(angles.cos_ptr + row * angles.stride_cos + pairs, has_angle, other=0.0)
        sin = tl.load(angles.sin_ptr + row * angles.stride_sin + pairs, has_angle, other=0.0)
    x = load_sum(parts, token, head_offsets + dims, live & in_head)

    if norm.kind != 0:
        x = _normalize(x, weight, norm, shape.HEAD_DIM)
    if shape.ROTARY_DIM > 0:  # noqa: SIM102 (only this condition is decided while compiling)
        if rotates:
            x = _rotate(x, cos, sin, shape)
    return x


@triton.jit
def _normalize(
    x: tl.tensor, weight: tl.tensor, norm: HeadNorm, HEAD_DIM: tl.constexpr
) -> tl.tensor:
    RMS: tl.constexpr = 1
    RMS_PLUS_ONE: tl.constexpr = 3
    y = x.to(tl.float32)
    y *= tl.rsqrt(tl.sum(y * y, 1) * (1.0 / HEAD_DIM) + norm.eps)[:, None]
    if norm.kind == RMS:
        y = narrow(y, x.dtype).to(tl.float32)
    weight_offset = tl.where(norm.kind == RMS_PLUS_ONE, 1.0, 0.0)
    return narrow(y * (weight.to(tl.float32) + weight_offset), x.dtype)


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
