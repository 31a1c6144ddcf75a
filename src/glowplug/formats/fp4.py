"""4-bit floats (E2M1), and NVFP4: an E4M3 scale per 16 of them, under a float32 global scale.

An E2M1 code is a sign bit and three bits that index the magnitudes 0, 0.5, 1, 1.5, 2, 3, 4, 6.
"""

import torch
from torch import Tensor

from glowplug.formats.base import (
    EXPONENT_DTYPES,
    FP8,
    FP8_MAX,
    PACKED_DTYPES,
    DeclaredWeights,
    Encoded,
    Format,
    positive,
)
from glowplug.formats.search import E2M1, best_scales

FP4_MAX = 6.0
GROUP = 16

_SIGN_BIT = 0b1000
_MAGNITUDE_BITS = 0b0111
# The exponent bias is 7 in E4M3 and 1 in E2M1, so equal bits differ in value by this factor.
_BIAS_FACTOR = 2**6
# The candidates of a search, as steps from one E4M3 scale to the next. They take a group's largest
# value from about 7, where it is clipped, to below 4, where the codes are closer together.
_SEARCH_STEPS = (0, -2, -1, 1, 2, 3, 4, 5, 6)
_FP8_MAX_BYTE = 0x7E


def pack_nibbles(codes: Tensor) -> Tensor:
    """Pack uint8 codes two to a byte along the last dimension, the even one in the low bits."""
    return codes[..., 0::2] | (codes[..., 1::2] << 4)


def unpack_nibbles(packed: Tensor) -> Tensor:
    """Undo `pack_nibbles`."""
    return torch.stack([packed & 0x0F, packed >> 4], dim=-1).flatten(-2)


def to_e2m1(values: Tensor) -> Tensor:
    """Round to the nearest code, with ties to the even one."""
    magnitude = values.abs()
    # Codes are 0.5 apart below 2, 1 apart from 2 to 4, and 2 apart above.
    code = torch.where(magnitude < 4, magnitude.round() + 2, (magnitude / 2).round() + 4)
    code = torch.where(magnitude < 2, (magnitude * 2).round(), code)
    code = code.clamp_max(_MAGNITUDE_BITS).to(torch.uint8)
    return torch.where(values < 0, code | _SIGN_BIT, code)


def from_e2m1(codes: Tensor) -> Tensor:
    """Return the float32 value of each code."""
    # Move the bits to their places in an E4M3 byte. A lookup table would need a copy from the host.
    as_e4m3 = ((codes & _SIGN_BIT) << 4) | ((codes & _MAGNITUDE_BITS) << 2)
    return as_e4m3.view(FP8).float() * _BIAS_FACTOR


def _max_scales(groups: Tensor, row_scale: Tensor) -> Tensor:
    """Return the E4M3 scales that take each group's largest value nearest to the largest code."""
    return (groups.abs().amax(-1) / (FP4_MAX * row_scale)).clamp_max(FP8_MAX).to(FP8)


def _encode_groups(groups: Tensor, scales: Tensor, row_scale: Tensor) -> Tensor:
    # Divide by the scales as they were rounded, since decoding multiplies by those.
    divisor = (scales.float() * row_scale)[..., None]
    codes = to_e2m1(torch.where(divisor > 0, groups / divisor, 0.0))
    return pack_nibbles(codes.flatten(-2))


class Nvfp4(Format):
    name = "nvfp4"
    tile_loader = "nvfp4"

    value_dtypes = (torch.uint8,)
    weights_per_value = 2
    k_multiple = GROUP

    scale_dtype = FP8
    block = (1, GROUP)
    has_global_scale = True
    shares_global_scale = True
    largest = FP4_MAX * FP8_MAX
    needs_calibration = True

    checkpoint_value_dtypes = PACKED_DTYPES
    checkpoint_scale_dtypes = (FP8,)
    modelopt_algorithm = "NVFP4"
    modelopt_weight_only_algorithm = "W4A16_NVFP4"

    def encode(self, dense: Tensor, global_scale: Tensor | None) -> tuple[Tensor, Tensor]:
        assert global_scale is not None
        groups = dense.float().unflatten(-1, (-1, GROUP))
        row_scale = positive(global_scale[..., None])
        scales = _max_scales(groups, row_scale)
        return _encode_groups(groups, scales, row_scale), scales

    def encode_by_search(self, dense: Tensor, global_scale: Tensor | None) -> Encoded:
        assert global_scale is not None
        groups = dense.float().unflatten(-1, (-1, GROUP))
        row_scale = positive(global_scale[..., None])
        # E4M3 bytes are ordered as their numbers are. As int8, a step below zero does not wrap.
        first = _max_scales(groups, row_scale).view(torch.int8)
        steps = [first.clamp_max(_FP8_MAX_BYTE - max(step, 0)) + step for step in _SEARCH_STEPS]
        candidates = torch.stack(steps).clamp_min_(0)
        multipliers = candidates.view(FP8).float() * row_scale
        scales = best_scales(groups, candidates, multipliers, E2M1, dense.dtype).view(FP8)
        return _encode_groups(groups, scales, row_scale), scales, global_scale

    def decode(self, values: Tensor, scales: Tensor | None, global_scale: Tensor | None) -> Tensor:
        assert scales is not None
        assert global_scale is not None
        groups = from_e2m1(unpack_nibbles(values)).unflatten(-1, (-1, GROUP))
        factors = scales.float() * global_scale[..., None]
        return (groups * factors[..., None]).flatten(-2)

    def matches_config(self, declared: DeclaredWeights) -> bool:
        is_grouped = declared.strategy in ("group", "tensor_group")
        return declared.is_float(4) and is_grouped and declared.group_size == GROUP

    def matches_tensors(self, values: Tensor, scale: Tensor) -> bool:
        return values.dtype in PACKED_DTYPES and scale.dtype not in EXPONENT_DTYPES
