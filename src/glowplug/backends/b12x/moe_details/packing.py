"""The orders in which b12x's MoE kernels read weights, each with its exact inverse.

b12x's own packing works in place, loses bits and has no inverse. Tests hold these functions to its
results. Values are FP4 pairs, uint8 `[experts, N, K / 2]`, and scales are `[experts, N, blocks]`.
Every result is a new tensor.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from glowplug.formats.base import FP8, FP8_MAX

# Bit operations go over this many words at a time, which keeps their temporaries small.
_WORDS_PER_PIECE = 2**24
# The 16-bit kernels leave FP4 values 2 ** 126 too small, and read scales 2 ** 7 too large.
A16_NVFP4_RESULT_FACTOR = 2.0**119
# The E4M3 codes that are positive and normal, and what adding 15 to their exponent adds to them.
_FIRST_NORMAL_CODE = 8
_FIRST_NEGATIVE_CODE = 128
_CODE_OFFSET = 120


class _Tiling(NamedTuple):
    """Split a tensor's axes into `sizes`, then arrange those in `order`."""

    sizes: tuple[int, ...]
    order: tuple[int, ...]

    def apply(self, tensor: Tensor) -> Tensor:
        tiled = tensor.reshape(self.sizes).permute(self.order)
        return tiled.clone(memory_format=torch.contiguous_format)

    def undo(self, tiled: Tensor) -> Tensor:
        tiled_sizes = tuple(self.sizes[axis] for axis in self.order)
        inverse_order = tuple(self.order.index(axis) for axis in range(len(self.order)))
        return _Tiling(tiled_sizes, inverse_order).apply(tiled)


# For 16-bit activations


def _a16_value_tiling(experts: int, n: int, k: int) -> _Tiling:
    """Tiles of 64 rows by 16 columns, in which a word holds one thread's part of an MMA operand."""
    # [expert, row tile, warp, row half, row, column tile, column half, byte]
    return _Tiling((experts, n // 64, 4, 2, 8, k // 16, 2, 4), (0, 5, 1, 4, 7, 2, 6, 3))


def _exchange_nibbles_(words: Tensor) -> None:
    """In each int32, exchange nibble 1 with nibble 4, and 3 with 6. This is its own inverse."""
    if words.is_meta:
        return
    for piece in words.view(-1).split(_WORDS_PER_PIECE):
        differing_bits = (piece >> 12).bitwise_xor_(piece).bitwise_and_(0xF0F0)
        piece ^= differing_bits
        piece ^= differing_bits.bitwise_left_shift_(12)


def pack_a16_values(values: Tensor) -> Tensor:
    """Return int32 `[experts, K / 16, 2 * N]`."""
    experts, n, k = len(values), values.shape[1], 2 * values.shape[2]
    tiled = _a16_value_tiling(experts, n, k).apply(values)
    words = tiled.view(experts, k // 16, -1).view(torch.int32)
    _exchange_nibbles_(words)
    return words


def unpack_a16_values(packed: Tensor, shape: torch.Size) -> Tensor:
    experts, n, k = shape
    words = packed.clone()
    _exchange_nibbles_(words)
    return _a16_value_tiling(experts, n, k).undo(words.view(torch.uint8)).view(experts, n, k // 2)


def _a16_scale_tiling(experts: int, n: int, blocks: int) -> _Tiling:
    """Transposed, and each run of 64 rows is reordered.

    Taken as an 8 x 8 matrix the run is transposed, and then the two low bits of each index change
    places.
    """
    # [expert, run, the three bits of the matrix's row, its column, block]
    return _Tiling((experts, n // 64, 2, 2, 2, 8, blocks), (0, 6, 1, 5, 2, 4, 3))


def pack_a16_scales(scales: Tensor) -> Tensor:
    """Return `[experts, blocks, N]`."""
    experts, n, blocks = scales.shape
    return _a16_scale_tiling(experts, n, blocks).apply(scales).view(experts, blocks, n)


def unpack_a16_scales(packed: Tensor) -> Tensor:
    experts, blocks, n = packed.shape
    return _a16_scale_tiling(experts, n, blocks).undo(packed).view(experts, n, blocks)


def _exchange_scale_codes(codes: Tensor) -> Tensor:
    """Turn E4M3 codes into the unsigned E5M3 that the kernels read, or back.

    Normal numbers move to the upper half of the codes. The kernels take the lower half for zero, so
    subnormal numbers can stay there for the way back. b12x's own packing writes zero for them.
    """
    is_normal = (codes >= _FIRST_NORMAL_CODE) & (codes < _FIRST_NEGATIVE_CODE)
    is_moved = (codes >= _FIRST_NEGATIVE_CODE) & (codes < _FIRST_NEGATIVE_CODE + _CODE_OFFSET)
    moved_up = torch.where(is_normal, codes + _CODE_OFFSET, codes)
    return torch.where(is_moved, codes - _CODE_OFFSET, moved_up)


def encode_a16_nvfp4_scales(scales: Tensor) -> tuple[Tensor, Tensor]:
    """Return uint8 codes for E4M3 `scales`, and the factor by which each expert's are too large.

    The factor is the largest power of two that overflows no scale. So only scales below 2 ** -13
    of their expert's largest can remain subnormal, and count as zero.
    """
    # bfloat16 holds every E4M3 number, and multiplies it by a power of two exactly.
    wide = scales.bfloat16()
    largest = wide.amax((1, 2)).float()
    headroom = torch.where(largest > 0, FP8_MAX / largest, 1.0)
    # `frexp` gives a fraction in [0.5, 1).
    fraction, _ = torch.frexp(headroom)
    factors = headroom / (2 * fraction)
    raised = wide.mul_(factors.bfloat16()[:, None, None]).to(FP8)
    return _exchange_scale_codes(raised.view(torch.uint8)), factors


def decode_a16_nvfp4_scales(codes: Tensor, factors: Tensor) -> Tensor:
    raised = _exchange_scale_codes(codes).view(FP8).bfloat16()
    return raised.div_(factors.bfloat16()[:, None, None]).to(FP8)


# For MXFP8 activations. Both values and scales are in tiles of 256 rows by 128 columns.


def _a8_value_tiling(experts: int, n: int, k: int) -> _Tiling:
    # [expert, row tile, 32 rows, 8 rows, row, column tile, block of 32 columns, word, byte]
    return _Tiling((experts, n // 256, 8, 4, 8, k // 128, 4, 4, 4), (0, 1, 5, 6, 2, 4, 7, 3, 8))


def pack_a8_values(values: Tensor) -> Tensor:
    """Return int32 `[experts, N / 256, K / 128, 4, 8, 32, 4]`."""
    experts, n, k = len(values), values.shape[1], 2 * values.shape[2]
    tiled = _a8_value_tiling(experts, n, k).apply(values)
    return tiled.view(torch.int32).view(experts, n // 256, k // 128, 4, 8, 32, 4)


def unpack_a8_values(packed: Tensor, shape: torch.Size) -> Tensor:
    experts, n, k = shape
    return _a8_value_tiling(experts, n, k).undo(packed.view(torch.uint8)).view(experts, n, k // 2)


def _a8_scale_tiling(experts: int, n: int, k: int) -> _Tiling:
    # [expert, row tile, 8 rows, row, column tile, block]
    return _Tiling((experts, n // 256, 32, 8, k // 128, 4), (0, 1, 4, 2, 3, 5))


def pack_a8_scales(scales: Tensor) -> Tensor:
    """Return int32 `[experts, N / 256, K / 128, 32, 8]`."""
    experts, n, blocks = scales.shape
    return _a8_scale_tiling(experts, n, 32 * blocks).apply(scales).view(torch.int32).squeeze(-1)


def unpack_a8_scales(packed: Tensor, shape: torch.Size) -> Tensor:
    experts, n, k = shape
    return _a8_scale_tiling(experts, n, k).undo(packed.view(torch.uint8)).view(experts, n, k // 32)
