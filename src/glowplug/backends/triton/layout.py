"""The layout of weights that only our kernels read. `kernels/addresses.py` is the other side."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from glowplug._util.integers import ceil_div
from glowplug.backends.row_layout import (
    TILE,
    PaddedLayout,
    contiguous_copy,
    largest_scales,
    pad_to_tiles,
)
from glowplug.backends.wgmma_order import from_wgmma_order, to_wgmma_order
from glowplug.formats import QuantizedWeight, get_format

__all__ = ["TILE", "TiledLayout", "from_tiles", "to_tiles"]


def to_tiles(matrix: Tensor, width: int) -> Tensor:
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
    return contiguous_copy(split.transpose(-3, -2)).view(matrix.dtype)


def from_tiles(tiles: Tensor, rows: int, columns: int) -> Tensor:
    """Undo `to_tiles`."""
    padded = tiles.transpose(-3, -2).flatten(-2).flatten(-3, -2)
    return padded[..., :rows, :columns].contiguous()


@dataclass(frozen=True)
class TiledLayout(PaddedLayout):
    """Rows in panels of 128, each a run of contiguous 128 x 128 tiles, padded with zeros.

    A program then streams its weights from one address range, with no mask and constant strides.

    The fields have the meanings that they have in `RowMajorLayout`.
    """

    format: str
    wgmma_order: bool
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
            packed["global_scale"] = largest_scales(packed["scales"])
        if "scales" in packed and self._has_scales_per_row:
            packed["scales"] = to_tiles(packed["scales"], TILE // codec.block[1])
        if "global_scale" in packed:
            packed["global_scale"] = pad_to_tiles(packed["global_scale"], dim=-1)
        # No result may share storage with `weight`. The values are new already.
        for name, tensor in packed.items():
            if name != "values":
                packed[name] = contiguous_copy(tensor)
        return packed

    def unpack(self, packed: Mapping[str, Tensor], shape: torch.Size) -> dict[str, Tensor]:
        codec = get_format(self.format)
        n, k = shape[-2:]
        fields = dict(packed)
        fields["values"] = self._unpack_values(fields["values"], n, k)
        if "scales" in fields and self._has_scales_per_row:
            fields["scales"] = from_tiles(fields["scales"], n, ceil_div(k, codec.block[1]))
        if codec.exponent_scales:
            del fields["global_scale"]
        elif "global_scale" in fields:
            fields["global_scale"] = fields["global_scale"][..., :n].contiguous()
        return fields

    def empty(self, shape: torch.Size, device: torch.device) -> dict[str, Tensor]:
        """Allocate what `pack` gives for a quantized weight of `shape` with no input scale."""
        codec = get_format(self.format)
        *experts, n, k = shape
        panels = ceil_div(n, TILE)
        tiles = *experts, panels, ceil_div(k, TILE)
        values_shape = *tiles, TILE, TILE // codec.weights_per_value
        packed = {"values": torch.empty(values_shape, dtype=codec.value_dtypes[0], device=device)}
        if codec.scale_dtype is not None:
            per_tile = (TILE, TILE // codec.block[1]) if self._has_scales_per_row else ()
            packed["scales"] = torch.empty(
                *tiles, *per_tile, dtype=codec.scale_dtype, device=device
            )
        if codec.has_global_scale or codec.exponent_scales:
            rows = *experts, panels * TILE
            packed["global_scale"] = torch.empty(rows, dtype=torch.float32, device=device)
        return packed

    def _pack_values(self, values: Tensor) -> Tensor:
        tiles = to_tiles(values, TILE // get_format(self.format).weights_per_value)
        if self.wgmma_order:
            to_wgmma_order(tiles, self._is_fp4)
        return tiles

    def _unpack_values(self, tiles: Tensor, n: int, k: int) -> Tensor:
        if self.wgmma_order:
            tiles = contiguous_copy(tiles)
            from_wgmma_order(tiles, self._is_fp4)
        return from_tiles(tiles, n, k // get_format(self.format).weights_per_value)
