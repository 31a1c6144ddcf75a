"""The order in which Triton kernels read weights. `kernels/tiles.py` is the other side."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from glowplug.backends.base import Layout
from glowplug.formats import QuantizedWeight, get_format
from glowplug.formats.mx import powers_of_two

TILE = 128
# These gather the even nibbles of a word in its low half.
_NIBBLE_SWAPS = ((4, 0x00F000F0), (8, 0x0000FF00))


def _tile(matrix: Tensor, width: int) -> Tensor:
    """[..., rows, columns] -> new [..., panels, k_tiles, 128, width], padded with zeros."""
    data, width = matrix.contiguous().view(torch.uint8), width * matrix.itemsize
    if any(padding := (0, -data.shape[-1] % width, 0, -data.shape[-2] % TILE)):
        data = F.pad(data, padding)
    if width % 4 == 0 and data.storage_offset() % 4 == 0:
        # Words move faster than bytes.
        data, width = data.view(torch.int32), width // 4
    tiles = data.unflatten(-1, (-1, width)).unflatten(-3, (-1, TILE)).transpose(-3, -2)
    return _copy(tiles).view(matrix.dtype)


def _untile(tiles: Tensor, rows: int, columns: int) -> Tensor:
    return tiles.transpose(-3, -2).flatten(-2).flatten(-3, -2)[..., :rows, :columns].contiguous()


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _runs(tiles: Tensor, dtype: torch.dtype) -> Sequence[Tensor]:
    """Return runs of 16 bytes a piece at a time, to keep temporaries small, or in a CPU's cache."""
    runs = tiles.view(dtype).view(-1, 16 // dtype.itemsize)
    return (
        () if tiles.is_meta else runs.split(2**16 if tiles.is_cpu else max(2**16, len(runs) // 8))
    )


def _swap_bits(tiles: Tensor, swaps: Iterable[tuple[int, int]]) -> None:
    """In each 32-bit word, exchange the bits of a mask with those that lie some places higher."""
    for words in _runs(tiles, torch.int32):
        for places, mask in swaps:
            change = (words >> places).bitwise_xor_(words).bitwise_and_(mask)
            words.bitwise_xor_(change).bitwise_xor_(change.bitwise_left_shift_(places))


def _transpose_runs(tiles: Tensor, dtype: torch.dtype, rows: int) -> None:
    """Transpose each run of 16 bytes, taken as a matrix of `dtype`."""
    for runs in _runs(tiles, dtype):
        runs.copy_(_copy(runs.unflatten(1, (rows, -1)).mT).flatten(1))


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
    def _tiles_scales(self) -> bool:
        return get_format(self.format).block[0] == 1 or self.row_scales

    def pack(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        form = get_format(self.format)
        if self._tiles_scales:
            weight = weight.with_row_scales()
        packed = weight.tensors()
        packed["values"] = _tile(weight.values, TILE // form.weights_per_value)
        fp4 = form.weights_per_value == 2
        if self.wgmma_order:
            _transpose_runs(packed["values"], *((torch.uint8, 4) if fp4 else (torch.int16, 2)))
        if fp4:
            _swap_bits(packed["values"], _NIBBLE_SWAPS)
        if form.exponent_scales:
            top = packed["scales"].amax(-1).clamp_min(1)
            packed["scales"] = packed["scales"] + (254 - top)[..., None]
            packed["global_scale"] = powers_of_two(top)
        if weight.scales is not None and self._tiles_scales:
            packed["scales"] = _tile(packed["scales"], TILE // form.block[1])
        if "global_scale" in packed:
            packed["global_scale"] = F.pad(packed["global_scale"], (0, -weight.shape[-2] % TILE))
        return {name: t if name == "values" else _copy(t) for name, t in packed.items()}

    def unpack(self, packed: Mapping[str, Tensor], shape: torch.Size) -> dict[str, Tensor]:
        form, (n, k) = get_format(self.format), shape[-2:]
        fields = dict(packed)
        fp4 = form.weights_per_value == 2
        if fp4 or self.wgmma_order:
            fields["values"] = _copy(fields["values"])
        if fp4:
            _swap_bits(fields["values"], _NIBBLE_SWAPS[::-1])
        if self.wgmma_order:
            _transpose_runs(fields["values"], torch.uint8 if fp4 else torch.int16, 4)
        fields["values"] = _untile(fields["values"], n, k // form.weights_per_value)
        if "scales" in fields and self._tiles_scales:
            fields["scales"] = _untile(fields["scales"], n, -(-k // form.block[1]))
        if "global_scale" in fields:
            fields["global_scale"] = fields["global_scale"][..., :n].contiguous()
        if form.exponent_scales:
            top = (fields.pop("global_scale").view(torch.int32) >> 23).to(torch.uint8)
            fields["scales"] = fields["scales"] - (254 - top)[..., None]
        return fields
