"""Find bad scales quickly."""

import math

import torch
from torch import Tensor

from glowplug.formats.base import FP8, FP8_MAX
from glowplug.formats.mx import NAN_SCALE


def scale_range(scale: Tensor) -> tuple[float, float]:
    """Return bounds on some scales, which are finite and not negative if all of the scales are."""
    if 0 in scale.stride():
        scale = scale[tuple(slice(None) if step else 0 for step in scale.stride())]
    if scale.itemsize == 1:
        # Bytes are ordered as their numbers are, up to NaN, and are far quicker to search.
        top = int(scale.view(torch.uint8).amax())
        if scale.dtype != FP8:
            return 0.0, math.nan if top == NAN_SCALE else 2.0 ** (top - 127)
        if top < 127:
            return 0.0, FP8_MAX
    low, high = scale.float().aminmax() if scale.numel() > 1 else (scale.float(),) * 2
    return low.item(), high.item()
