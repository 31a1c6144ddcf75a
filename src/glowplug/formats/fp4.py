"""NVFP4: E2M1 values, an E4M3 scale per 16 of them, and a float32 global scale."""

import torch
from torch import Tensor

from glowplug.formats.base import FP8, FP8_MAX, Format, positive

FP4_MAX = 6.0
GROUP = 16


def pack_nibbles(codes: Tensor) -> Tensor:
    """Pack uint8 codes two to a byte along the last dimension, the even one in the low bits."""
    return codes[..., 0::2] | codes[..., 1::2] << 4


def unpack_nibbles(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)


def to_e2m1(values: Tensor) -> Tensor:
    """Round to the nearest code, ties to the even one. Magnitudes are 0 .5 1 1.5 2 3 4 6."""
    size = values.abs()
    steps = torch.where(size < 4, size.round() + 2, (size / 2).round() + 4)
    steps = torch.where(size < 2, (size * 2).round(), steps)
    return steps.clamp_max(7).to(torch.uint8) | (values < 0).to(torch.uint8) << 3


def from_e2m1(codes: Tensor) -> Tensor:
    # These are E4M3 bit patterns, 64 times too small. A lookup table would need a host copy.
    return ((codes & 8) << 4 | (codes & 7) << 2).view(FP8).float() * 64


class Nvfp4(Format):
    name = "nvfp4"
    quantized = True
    value_dtypes = (torch.uint8,)
    weights_per_value = 2
    k_multiple = GROUP
    scale_dtype = FP8
    block = (1, GROUP)
    has_global_scale = shares_global_scale = True
    largest = FP4_MAX * FP8_MAX
    needs_calibration = True

    def encode(self, dense: Tensor, global_scale: Tensor | None) -> tuple[Tensor, Tensor]:
        assert global_scale is not None
        groups = dense.float().unflatten(-1, (-1, GROUP))
        outer = positive(global_scale[..., None])
        scales = (groups.abs().amax(-1) / (FP4_MAX * outer)).clamp_max(FP8_MAX).to(FP8)
        step = (scales.float() * outer)[..., None]
        codes = to_e2m1(torch.where(step > 0, groups / step, 0.0))
        return pack_nibbles(codes.flatten(-2)), scales

    def decode(self, values: Tensor, scales: Tensor | None, global_scale: Tensor | None) -> Tensor:
        assert scales is not None
        assert global_scale is not None
        groups = from_e2m1(unpack_nibbles(values)).unflatten(-1, (-1, GROUP))
        return (groups * (scales.float() * global_scale[..., None])[..., None]).flatten(-2)
