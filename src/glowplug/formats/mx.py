"""The MX formats: E4M3 or E2M1 values, and a power of two for each 32 of them."""

import math

import torch
from torch import Tensor

from glowplug.formats.base import FP8, FP8_MAX, Format
from glowplug.formats.fp4 import FP4_MAX, from_e2m1, pack_nibbles, to_e2m1, unpack_nibbles

GROUP = 32
NAN_SCALE = 255


def powers_of_two(scales: Tensor) -> Tensor:
    """Return float32 `2 ** (scales - 127)`. The byte 0 is a subnormal, and 255 is NaN."""
    bits = (scales.int() << 23).clamp_min(1 << 22)
    return bits.view(torch.float32).masked_fill(scales == NAN_SCALE, torch.nan)


class Mxfp8(Format):
    name = "mxfp8"
    quantized = True
    value_dtypes = (FP8,)
    k_multiple = GROUP
    scale_dtype = torch.uint8
    block = (1, GROUP)
    exponent_scales = True
    largest = FP8_MAX

    def _to_values(self, scaled: Tensor) -> Tensor:
        return scaled.clamp(-FP8_MAX, FP8_MAX).to(FP8)

    def _from_values(self, values: Tensor) -> Tensor:
        return values.float()

    def _largest_scale(self, dtype: torch.dtype) -> int:
        """Return the largest scale byte under which every code is finite in `dtype`."""
        return math.floor(math.log2(torch.finfo(dtype).max / self.largest)) + 127

    def encode(self, dense: Tensor, global_scale: Tensor | None) -> tuple[Tensor, Tensor]:
        """Each scale is the smallest under which nothing is clipped.

        The exception is values near the largest of `dense.dtype`. Those are clipped, since they
        could otherwise round up to infinity.
        """
        groups = dense.float().unflatten(-1, (-1, GROUP))
        amax = groups.abs().amax(-1)
        fraction, exponent = torch.frexp(amax.double() / self.largest)
        scales = torch.where(amax > 0, exponent - (fraction == 0.5).int() + 127, 0)
        scales = scales.clamp(0, self._largest_scale(dense.dtype))
        scales = scales.masked_fill(~amax.isfinite(), NAN_SCALE).to(torch.uint8)
        scaled = groups * powers_of_two(254 - scales.clamp_max(254))[..., None]
        return self._to_values(scaled.flatten(-2)), scales

    def decode(self, values: Tensor, scales: Tensor | None, global_scale: Tensor | None) -> Tensor:
        assert scales is not None
        groups = self._from_values(values).unflatten(-1, (-1, GROUP))
        return (groups * powers_of_two(scales)[..., None]).flatten(-2)


class Mxfp4(Mxfp8):
    name = "mxfp4"
    value_dtypes = (torch.uint8,)
    weights_per_value = 2
    largest = FP4_MAX
    needs_calibration = True

    def _to_values(self, scaled: Tensor) -> Tensor:
        return pack_nibbles(to_e2m1(scaled))

    def _from_values(self, values: Tensor) -> Tensor:
        return from_e2m1(unpack_nibbles(values))
