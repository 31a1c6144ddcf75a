"""The order in which Triton kernels read weights. `kernels/loaders.py` is the other side."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from glowplug._util.integers import ceil_div
from glowplug.backends.layout import Layout
from glowplug.formats import QuantizedWeight, get_format
from glowplug.formats.mx import powers_of_two

TILE = 128
# Each is a distance in bits and a mask, for `_swap_bits`. Together they gather the even nibbles of
# a word in its low half.
_NIBBLE_SWAPS = ((4, 0x00F000F0), (8, 0x0000FF00))
# One thread loads this many bytes at once, and `wgmma_order` rearranges values within them.
_VECTOR_BYTES = 16
# Rearranging works on this many vectors at a time, or on a GPU on an eighth if that is more.
_PIECE_VECTORS = 2**16
_GPU_PIECES = 8
# The exponent that a row's largest MX scale is shifted to. It is the largest finite one of E8M0.
_TOP_EXPONENT = 254
_FLOAT32_FRACTION_BITS = 23


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _tile(matrix: Tensor, width: int) -> Tensor:
    """[..., rows, columns] -> new [..., panels, k_tiles, 128, width], padded with zeros."""
    data = matrix.contiguous().view(torch.uint8)
    width *= matrix.itemsize
    missing_columns = -data.shape[-1] % width
    missing_rows = -data.shape[-2] % TILE
    if missing_columns or missing_rows:
        data = F.pad(data, (0, missing_columns, 0, missing_rows))
    word_bytes = torch.int32.itemsize
    if width % word_bytes == 0 and data.storage_offset() % word_bytes == 0:
        # Words move faster than bytes.
        data = data.view(torch.int32)
        width //= word_bytes
    # [..., panels, 128, k_tiles, width]
    split = data.unflatten(-1, (-1, width)).unflatten(-3, (-1, TILE))
    return _copy(split.transpose(-3, -2)).view(matrix.dtype)


def _untile(tiles: Tensor, rows: int, columns: int) -> Tensor:
    """Undo `_tile`."""
    padded = tiles.transpose(-3, -2).flatten(-2).flatten(-3, -2)
    return padded[..., :rows, :columns].contiguous()


def _pieces(tiles: Tensor, dtype: torch.dtype) -> Sequence[Tensor]:
    """View `tiles` as rows of 16 bytes of `dtype`, in several pieces.

    Working on a piece at a time keeps temporaries small, and on a CPU within its cache.
    """
    if tiles.is_meta:
        return ()
    vectors = tiles.view(dtype).view(-1, _VECTOR_BYTES // dtype.itemsize)
    if tiles.is_cpu:
        return vectors.split(_PIECE_VECTORS)
    return vectors.split(max(_PIECE_VECTORS, len(vectors) // _GPU_PIECES))


def _swap_bits(tiles: Tensor, swaps: Sequence[tuple[int, int]]) -> None:
    """In each 32-bit word, exchange the bits of a mask with those that lie some places higher."""
    for words in _pieces(tiles, torch.int32):
        for places, mask in swaps:
            # Flipping both bits of each pair that differs exchanges them.
            differs = words >> places
            differs ^= words
            differs &= mask
            words ^= differs
            differs <<= places
            words ^= differs


def _transpose_vectors(tiles: Tensor, dtype: torch.dtype, rows: int) -> None:
    """Transpose each 16 bytes in place, taken as a matrix of `dtype` with this many rows."""
    for vectors in _pieces(tiles, dtype):
        transposed = _copy(vectors.unflatten(1, (rows, -1)).mT)
        vectors.copy_(transposed.flatten(1))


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
    # Scales that a format shares between rows differ by row here: see `WeightedSpec`.
    row_scales: bool

    @property
    def _has_scales_per_row(self) -> bool:
        """Whether each row has block scales of its own, which are then tiled as the values are."""
        return get_format(self.format).block[0] == 1 or self.row_scales

    @property
    def _is_fp4(self) -> bool:
        return get_format(self.format).weights_per_value == 2

    def pack(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        codec = get_format(self.format)
        if self._has_scales_per_row:
            weight = weight.with_row_scales()
        packed = weight.tensors()
        packed["values"] = self._pack_values(weight.values)
        if codec.exponent_scales:
            row_largest = packed["scales"].amax(-1).clamp_min(1)
            packed["scales"] = packed["scales"] + (_TOP_EXPONENT - row_largest)[..., None]
            packed["global_scale"] = powers_of_two(row_largest)
        if "scales" in packed and self._has_scales_per_row:
            packed["scales"] = _tile(packed["scales"], TILE // codec.block[1])
        if "global_scale" in packed:
            missing_rows = -weight.shape[-2] % TILE
            packed["global_scale"] = F.pad(packed["global_scale"], (0, missing_rows))
        # No result may share storage with `weight`. The values are new already.
        for name, tensor in packed.items():
            if name != "values":
                packed[name] = _copy(tensor)
        return packed

    def unpack(self, packed: Mapping[str, Tensor], shape: torch.Size) -> dict[str, Tensor]:
        codec = get_format(self.format)
        n, k = shape[-2:]
        fields = dict(packed)
        fields["values"] = self._unpack_values(fields["values"], n, k)
        if "scales" in fields and self._has_scales_per_row:
            fields["scales"] = _untile(fields["scales"], n, ceil_div(k, codec.block[1]))
        if "global_scale" in fields:
            fields["global_scale"] = fields["global_scale"][..., :n].contiguous()
        if codec.exponent_scales:
            bits = fields.pop("global_scale").view(torch.int32)
            row_largest = (bits >> _FLOAT32_FRACTION_BITS).to(torch.uint8)
            fields["scales"] = fields["scales"] - (_TOP_EXPONENT - row_largest)[..., None]
        return fields

    def _pack_values(self, values: Tensor) -> Tensor:
        tiles = _tile(values, TILE // get_format(self.format).weights_per_value)
        # A pair of weights is one byte in FP4, and two in FP8.
        if self.wgmma_order and self._is_fp4:
            _transpose_vectors(tiles, torch.uint8, rows=4)
        elif self.wgmma_order:
            _transpose_vectors(tiles, torch.int16, rows=2)
        if self._is_fp4:
            _swap_bits(tiles, _NIBBLE_SWAPS)
        return tiles

    def _unpack_values(self, tiles: Tensor, n: int, k: int) -> Tensor:
        if self._is_fp4 or self.wgmma_order:
            # The steps below work in place.
            tiles = _copy(tiles)
        if self._is_fp4:
            _swap_bits(tiles, _NIBBLE_SWAPS[::-1])
        if self.wgmma_order:
            _transpose_vectors(tiles, torch.uint8 if self._is_fp4 else torch.int16, rows=4)
        return _untile(tiles, n, k // get_format(self.format).weights_per_value)
