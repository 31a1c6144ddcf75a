"""The two steps of an RMS norm, for a row that is held in chunks as `operands.py` describes."""

import triton
import triton.language as tl

from glowplug.backends.triton.kernels.operands import narrow


@triton.jit
def inverse_rms(chunks: tl.tuple, size: tl.tensor, eps: tl.tensor) -> tl.tensor:
    """Return `1 / rms` as `[1, 1]`, for a row of `size` values that is padded with zeros."""
    squares = tl.zeros(chunks[0].shape, tl.float32)
    for chunk in tl.static_range(len(chunks)):
        x = chunks[chunk].to(tl.float32)
        squares += x * x
    return tl.rsqrt(tl.sum(squares, 1) / size + eps)[:, None]


@triton.jit
def normalize(
    x: tl.tensor, factor: tl.tensor, weight: tl.tensor, rounds_twice: tl.tensor
) -> tl.tensor:
    """Return `x * factor * weight` in the dtype of `x`. `factor` comes from `inverse_rms`.

    With `rounds_twice`, the row is also rounded before the float32 `weight` is applied.
    """
    y = x.to(tl.float32) * factor
    if rounds_twice != 0:
        y = narrow(y, x.dtype).to(tl.float32)
    return narrow(y * weight, x.dtype)
