"""The layout of INT4 weights. `kernels/decode_int4.py` is the other side."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from glowplug._util.integers import ceil_div
from glowplug.backends.layout import Fields, Layout
from glowplug.backends.row_layout import TILE, contiguous_copy, pad_to_tiles
from glowplug.backends.triton.layout import from_tiles, to_tiles
from glowplug.backends.wgmma_order import from_wgmma_order, to_wgmma_order, vector_pieces
from glowplug.formats import QuantizedWeight
from glowplug.formats.int4 import WHOLE_ROWS

_TILE_BYTES = TILE // 2
# The bits of a float32 scale in whose place kernels find the zero point.
_ZERO_POINT_BITS = 0xF
_FRACTION_BITS = 23
_EXPONENT_OF_ONE = 127
# That of a row's largest stored scale. With 15 steps of it, a weight still fits in float16.
_TOP_EXPONENT = 11
# Each exchanges the bits under a mask with those that lie so many places higher. Together they turn
# a word's nibbles 0 1 2 3 4 5 6 7 into 0 2 4 6 1 3 5 7.
_NIBBLE_EXCHANGES = ((0x00F000F0, 4), (0x0000FF00, 8))


def stored_group_size(group_size: int) -> int:
    """Return the columns that share a stored scale. A whole row has a copy in each tile."""
    return TILE if group_size == WHOLE_ROWS else group_size


@dataclass(frozen=True)
class Int4Layout(Layout):
    """The panels and tiles of `TiledLayout`, whichever producer wrote the weight.

    values: in each word, a pair of neighbours along K has the same nibble of both halves. So one
        mask takes the pair out, already placed as two 16-bit floats.
    scales: float32, divided by the global scale and tiled as the values are. With zero points, each
        has its group's in its lowest four bits, so that one load brings both.
    zero_points: the four bits that each zero point has displaced. Only `unpack` reads them.
    global_scale: float32 `[..., padded rows]`, a power of two. It lifts a row's scales to the top
        of float16's range, so that small ones keep their bits there.
    input_order: as in the weight.
    """

    group_size: int
    zero_points: bool
    wgmma_order: bool

    @property
    def _groups_per_tile(self) -> int:
        return TILE // stored_group_size(self.group_size)

    def pack(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        assert weight.scales is not None
        global_scale = _global_scales(weight.scales)
        packed = {
            "values": self._pack_values(weight.values),
            "global_scale": pad_to_tiles(global_scale, dim=-1),
        }
        words = (weight.scales / global_scale[..., None]).view(torch.int32)
        if self.zero_points:
            assert weight.zero_points is not None
            packed["zero_points"] = (words & _ZERO_POINT_BITS).to(torch.uint8).contiguous()
            words = words & ~_ZERO_POINT_BITS | weight.zero_points
        if self.group_size == WHOLE_ROWS:
            words = words.repeat_interleave(ceil_div(weight.shape[-1], TILE), dim=-1)
        # A single column may have any stride, and a view as bytes needs it to be 1.
        words = contiguous_copy(words)
        packed["scales"] = to_tiles(words, self._groups_per_tile).view(torch.float32)
        if weight.input_order is not None:
            packed["input_order"] = contiguous_copy(weight.input_order)
        return packed

    def unpack(self, packed: Mapping[str, Tensor], shape: torch.Size) -> Fields:
        n, k = shape[-2:]
        groups = 1 if self.group_size == WHOLE_ROWS else ceil_div(k, self.group_size)
        fields = {"values": self._unpack_values(packed["values"], n, k)}
        words = from_tiles(packed["scales"].view(torch.int32), n, groups)
        if self.zero_points:
            fields["zero_points"] = (words & _ZERO_POINT_BITS).to(torch.uint8)
            words = words & ~_ZERO_POINT_BITS | packed["zero_points"]
        fields["scales"] = words.view(torch.float32) * packed["global_scale"][..., :n, None]
        if "input_order" in packed:
            fields["input_order"] = contiguous_copy(packed["input_order"])
        return fields

    def _pack_values(self, values: Tensor) -> Tensor:
        tiles = to_tiles(values, _TILE_BYTES)
        if self.wgmma_order:
            to_wgmma_order(tiles, fp4=True)
        for mask, distance in _NIBBLE_EXCHANGES:
            _exchange_bits(tiles, mask, distance)
        return tiles

    def _unpack_values(self, tiles: Tensor, n: int, k: int) -> Tensor:
        tiles = contiguous_copy(tiles)
        for mask, distance in reversed(_NIBBLE_EXCHANGES):
            _exchange_bits(tiles, mask, distance)
        if self.wgmma_order:
            from_wgmma_order(tiles, fp4=True)
        return from_tiles(tiles, n, k // 2)


def _exchange_bits(tiles: Tensor, mask: int, distance: int) -> None:
    """In each word, exchange the bits under `mask` with those `distance` places higher."""
    for words in vector_pieces(tiles, torch.int32):
        differing = (words >> distance).bitwise_xor_(words).bitwise_and_(mask)
        words ^= differing
        words ^= differing.bitwise_left_shift_(distance)


def _global_scales(scales: Tensor) -> Tensor:
    """Return the power of two that brings each row's largest scale to just below 2**12.

    It is at most 1, since dividing by a larger one could round the row's smallest scales.
    """
    exponents = scales.abs().amax(-1).view(torch.int32) >> _FRACTION_BITS
    in_range = (exponents - _TOP_EXPONENT).clamp(1, _EXPONENT_OF_ONE)
    return (in_range << _FRACTION_BITS).view(torch.float32)
