"""The MX formats: E4M3 or E2M1 values, and a power of two (E8M0) for each 32 of them."""

import math
from abc import abstractmethod
from typing import ClassVar

import torch
from torch import Tensor

from glowplug._util.integers import ceil_div
from glowplug.formats.base import (
    EXPONENT_DTYPES,
    FP8,
    FP8_MAX,
    PACKED_DTYPES,
    DeclaredWeights,
    Encoded,
    Format,
)
from glowplug.formats.fp4 import FP4_MAX, from_e2m1, pack_nibbles, to_e2m1, unpack_nibbles
from glowplug.formats.search import E2M1, E4M3, SmallFloat, best_scales

GROUP = 32
# A scale byte `b` stands for `2 ** (b - EXPONENT_BIAS)`, except that `NAN_SCALE` is NaN.
EXPONENT_BIAS = 127
NAN_SCALE = 255
_LARGEST_SCALE = 254

_FLOAT32_MANTISSA_BITS = 23
# The byte 0 stands for 2 ** -127, which float32 holds as this subnormal.
_BITS_OF_SMALLEST_SCALE = 1 << (_FLOAT32_MANTISSA_BITS - 1)


def powers_of_two(scales: Tensor) -> Tensor:
    """Return the float32 value of each scale byte."""
    bits = (scales.int() << _FLOAT32_MANTISSA_BITS).clamp_min(_BITS_OF_SMALLEST_SCALE)
    return bits.view(torch.float32).masked_fill(scales == NAN_SCALE, torch.nan)


class _Mx(Format):
    """The scales, which both MX formats choose and apply in the same way."""

    k_multiple = GROUP
    scale_dtype = torch.uint8
    block = (1, GROUP)
    exponent_scales = True
    checkpoint_scale_dtypes = EXPONENT_DTYPES
    _codes: ClassVar[SmallFloat]

    @abstractmethod
    def _to_values(self, scaled: Tensor) -> Tensor:
        """Round float32 numbers that were divided by their scales."""

    @abstractmethod
    def _from_values(self, values: Tensor) -> Tensor:
        """Return the float32 numbers that are to be multiplied by their scales."""

    def encode(self, dense: Tensor, global_scale: Tensor | None) -> tuple[Tensor, Tensor]:
        groups = dense.float().unflatten(-1, (-1, GROUP))
        scales = self._choose_scales(groups.abs().amax(-1), dense.dtype)
        return self._encode_groups(groups, scales), scales

    def encode_by_search(self, dense: Tensor, global_scale: Tensor | None) -> Encoded:
        groups = dense.float().unflatten(-1, (-1, GROUP))
        first = self._choose_scales(groups.abs().amax(-1), dense.dtype)
        # Half the scale clips the largest values, and is finer for the rest. Twice the scale is
        # no candidate, since it has no value in the group's range that the first lacks.
        candidates = torch.stack([first, first.clamp_min(1) - 1])
        multipliers = powers_of_two(candidates)
        scales = best_scales(groups, candidates, multipliers, self._codes, dense.dtype)
        return self._encode_groups(groups, scales), scales, None

    def _encode_groups(self, groups: Tensor, scales: Tensor) -> Tensor:
        # To invert a power of two, mirror its byte around the bias.
        reciprocals = powers_of_two(2 * EXPONENT_BIAS - scales.clamp_max(_LARGEST_SCALE))
        scaled = groups * reciprocals[..., None]
        return self._to_values(scaled.flatten(-2))

    def _choose_scales(self, amax: Tensor, dtype: torch.dtype) -> Tensor:
        """Return for each group the smallest scale byte under which nothing is clipped.

        The exception is values near the largest of `dtype`. Those are clipped, since they could
        otherwise round up to infinity.
        """
        # `frexp` gives a fraction in [0.5, 1), so an exact power of two needs one step less.
        fraction, exponent = torch.frexp(amax.double() / self.largest)
        exponent = torch.where(fraction == 0.5, exponent - 1, exponent)
        scales = torch.where(amax > 0, exponent + EXPONENT_BIAS, 0)
        largest_exponent = math.floor(math.log2(torch.finfo(dtype).max / self.largest))
        scales = scales.clamp(0, largest_exponent + EXPONENT_BIAS)
        return scales.masked_fill(~amax.isfinite(), NAN_SCALE).to(torch.uint8)

    def decode(self, values: Tensor, scales: Tensor | None, global_scale: Tensor | None) -> Tensor:
        assert scales is not None
        groups = self._from_values(values).unflatten(-1, (-1, GROUP))
        return (groups * powers_of_two(scales)[..., None]).flatten(-2)


def _declares_mx_scales(declared: DeclaredWeights) -> bool:
    """Groups of 32 are MX only if their scales are exponents, which is the default."""
    dtype = declared.scale_dtype
    has_exponents = not dtype or "uint8" in dtype or "e8m0" in dtype
    return declared.strategy == "group" and declared.group_size == GROUP and has_exponents


class Mxfp8(_Mx):
    name = "mxfp8"
    tile_loader = "mxfp8"
    value_dtypes = (FP8,)
    largest = FP8_MAX
    _codes = E4M3
    checkpoint_value_dtypes = (FP8,)
    modelopt_algorithm = "MXFP8"

    def _to_values(self, scaled: Tensor) -> Tensor:
        return scaled.clamp(-FP8_MAX, FP8_MAX).to(FP8)

    def _from_values(self, values: Tensor) -> Tensor:
        return values.float()

    def matches_config(self, declared: DeclaredWeights) -> bool:
        return declared.is_float(8) and _declares_mx_scales(declared)

    def matches_tensors(self, values: Tensor, scale: Tensor) -> bool:
        if values.dtype != FP8 or scale.dtype not in EXPONENT_DTYPES:
            return False
        return scale.shape == (*values.shape[:-1], ceil_div(values.shape[-1], GROUP))


class Mxfp4(_Mx):
    name = "mxfp4"
    tile_loader = "mxfp4"
    value_dtypes = (torch.uint8,)
    weights_per_value = 2
    largest = FP4_MAX
    _codes = E2M1
    needs_calibration = True
    checkpoint_value_dtypes = PACKED_DTYPES
    modelopt_algorithm = "MXFP4"
    modelopt_weight_only_algorithm = "W4A16_MXFP4"

    def _to_values(self, scaled: Tensor) -> Tensor:
        return pack_nibbles(to_e2m1(scaled))

    def _from_values(self, values: Tensor) -> Tensor:
        return from_e2m1(unpack_nibbles(values))

    def matches_config(self, declared: DeclaredWeights) -> bool:
        return declared.is_float(4) and _declares_mx_scales(declared)

    def matches_tensors(self, values: Tensor, scale: Tensor) -> bool:
        return values.dtype in PACKED_DTYPES and scale.dtype in EXPONENT_DTYPES
