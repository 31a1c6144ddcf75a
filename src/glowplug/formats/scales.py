"""Find negative and non-finite scales quickly."""

import math

import torch
from torch import Tensor

from glowplug.formats.base import FP8, FP8_MAX
from glowplug.formats.mx import EXPONENT_BIAS, NAN_SCALE

# In E4M3, this byte is NaN, and all bytes above it have the sign bit set.
_FP8_NAN_BYTE = 0x7F


def scale_range(scale: Tensor) -> tuple[float, float]:
    """Return a lower and an upper bound on the scales, for `is_valid_range`.

    The bounds may be loose, but they are valid exactly if every scale is.
    """
    scale = _without_broadcast_dimensions(scale)
    if scale.itemsize == 1:
        # Bytes are ordered as their numbers are, up to NaN, and are far quicker to search.
        largest_byte = int(scale.view(torch.uint8).amax())
        if scale.dtype != FP8:
            return 0.0, _exponent_value(largest_byte)
        if largest_byte < _FP8_NAN_BYTE:
            return 0.0, FP8_MAX
    if scale.numel() == 1:
        value = scale.float().item()
        return value, value
    low, high = scale.float().aminmax()
    return low.item(), high.item()


def is_valid_range(low: float, high: float) -> bool:
    """Whether scales within these bounds are finite and not negative. NaN bounds are not."""
    return 0 <= low <= high < math.inf


def _exponent_value(byte: int) -> float:
    return math.nan if byte == NAN_SCALE else 2.0 ** (byte - EXPONENT_BIAS)


def _without_broadcast_dimensions(tensor: Tensor) -> Tensor:
    """Drop the dimensions along which an expanded tensor only repeats itself."""
    if 0 not in tensor.stride():
        return tensor
    index = tuple(0 if stride == 0 else slice(None) for stride in tensor.stride())
    return tensor[index]
