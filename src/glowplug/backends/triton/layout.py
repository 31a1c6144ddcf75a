"""The order in which Triton kernels read weights. `kernels/tiles.py` is the other side."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from glowplug.backends.protocol import Layout
from glowplug.formats import QuantizedWeight, get_format
from glowplug.formats.fp4 import pack_nibbles, unpack_nibbles
from glowplug.formats.mx import powers_of_two

TILE = 128


def _tile(matrix: Tensor, width: int) -> Tensor:
    """[..., rows, columns] -> [..., panels, k_tiles, 128, width], padded with zeros."""
    data, width = matrix.contiguous().view(torch.uint8), width * matrix.itemsize
    data = F.pad(data, (0, -data.shape[-1] % width, 0, -data.shape[-2] % TILE))
    tiles = data.unflatten(-1, (-1, width)).unflatten(-3, (-1, TILE)).transpose(-3, -2)
    return tiles.contiguous().view(matrix.dtype)


def _untile(tiles: Tensor, rows: int, columns: int) -> Tensor:
    return tiles.transpose(-3, -2).flatten(-2).flatten(-3, -2)[..., :rows, :columns].contiguous()


def _reorder_nibbles(tiles: Tensor, digits: tuple[int, int, int], order: tuple[int, ...]) -> Tensor:
    """Write each index within a run of 32 nibbles as three digits, and reorder the digits."""
    out = torch.empty_like(tiles)
    # A piece at a time: unpacked nibbles and their copy take four times the weight's memory.
    pieces = zip(tiles.view(-1, 16).split(2**22), out.view(-1, 16).split(2**22), strict=True)
    for source, destination in pieces:
        codes = unpack_nibbles(source).unflatten(1, digits).permute(0, *(i + 1 for i in order))
        destination.copy_(pack_nibbles(codes.flatten(1)))
    return out


def _transpose_pairs(tiles: Tensor, rows: int, columns: int) -> Tensor:
    """Transpose each run of eight pairs of bytes, taken as a [rows, columns] matrix."""
    pairs = tiles.view(torch.int16).unflatten(-1, (-1, rows, columns))
    return pairs.transpose(-2, -1).flatten(-3).view(tiles.dtype)


@dataclass(frozen=True)
class TiledLayout(Layout):
    """Rows in panels of 128, each a run of contiguous 128 x 128 tiles, padded with zeros.

    A program then streams its weights from one address range, with no mask and constant strides.

    Kernels decode 32-bit words into pairs of neighbours along K. Pair `j` is bytes `2j` and
    `2j + 1` in FP8, and nibbles `j` and `j + 4` in FP4. A word holds consecutive pairs. With
    `wgmma_order`, four words hold every fourth pair each, which is one thread's share of a register
    operand on Hopper. The activation quantizers use the same order, so tensor cores take the tiles
    as they are.

    MX scales span more than 16 bits can hold. So each row's largest becomes its `global_scale`, and
    the row's exponents are shifted to make that one 254.
    """

    format: str
    wgmma_order: bool
    row_scales: bool

    @property
    def _nibble_order(self) -> tuple[int, int, int]:
        # K is the digits (t, j, half), or (j, t, half) for wgmma. Memory is always (t, half, j).
        return (1, 2, 0) if self.wgmma_order else (0, 2, 1)

    @property
    def _tiles_scales(self) -> bool:
        return get_format(self.format).block[0] == 1 or self.row_scales

    def pack(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        form = get_format(self.format)
        if self._tiles_scales:
            weight = weight.with_row_scales()
        packed = weight.tensors()
        packed["values"] = _tile(weight.values, TILE // form.weights_per_value)
        if form.weights_per_value == 2:
            packed["values"] = _reorder_nibbles(packed["values"], (4, 4, 2), self._nibble_order)
        elif self.wgmma_order:
            packed["values"] = _transpose_pairs(packed["values"], 2, 4)
        if form.exponent_scales:
            top = packed["scales"].amax(-1).clamp_min(1)
            packed["scales"] = packed["scales"] + (254 - top)[..., None]
            packed["global_scale"] = powers_of_two(top)
        if weight.scales is not None and self._tiles_scales:
            packed["scales"] = _tile(packed["scales"], TILE // form.block[1])
        if "global_scale" in packed:
            packed["global_scale"] = F.pad(packed["global_scale"], (0, -weight.shape[-2] % TILE))
        return {name: t.clone(memory_format=torch.contiguous_format) for name, t in packed.items()}

    def unpack(self, packed: Mapping[str, Tensor], shape: torch.Size) -> dict[str, Tensor]:
        form, (n, k) = get_format(self.format), shape[-2:]
        fields = dict(packed)
        if form.weights_per_value == 2:
            inverse = tuple(self._nibble_order.index(digit) for digit in range(3))
            fields["values"] = _reorder_nibbles(fields["values"], (4, 2, 4), inverse)
        elif self.wgmma_order:
            fields["values"] = _transpose_pairs(fields["values"], 4, 2)
        fields["values"] = _untile(fields["values"], n, k // form.weights_per_value)
        if "scales" in fields and self._tiles_scales:
            fields["scales"] = _untile(fields["scales"], n, -(-k // form.block[1]))
        if "global_scale" in fields:
            fields["global_scale"] = fields["global_scale"][..., :n].contiguous()
        if form.exponent_scales:
            top = (fields.pop("global_scale").view(torch.int32) >> 23).to(torch.uint8)
            fields["scales"] = fields["scales"] - (254 - top)[..., None]
        return fields
