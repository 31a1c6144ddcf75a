"""The order in which cuBLASLt and b12x read one-byte block scales."""

import torch
import torch.nn.functional as F
from torch import Tensor

from glowplug._util.integers import round_up

# NVIDIA's libraries store block scales in tiles of 128 rows and 4 columns. A tile's rows form
# 4 groups of 32, and its entries are ordered by row within the group, then group, then column.
_ROW_GROUPS = 4
_GROUP_ROWS = 32
_TILE_ROWS = _ROW_GROUPS * _GROUP_ROWS
TILE_COLUMNS = 4
TILE_SHAPE = (_GROUP_ROWS, _ROW_GROUPS, TILE_COLUMNS)


def swizzle(scales: Tensor) -> Tensor:
    """Pad one-byte scales `[..., rows, columns]` with zeros, and reorder them into tiles."""
    rows, columns = scales.shape[-2:]
    extra_rows = round_up(rows, _TILE_ROWS) - rows
    extra_columns = round_up(columns, TILE_COLUMNS) - columns
    padded = F.pad(scales.view(torch.uint8), (0, extra_columns, 0, extra_rows)).contiguous()
    column_tiles = padded.shape[-1] // TILE_COLUMNS
    by_row = padded.view(-1, _ROW_GROUPS, _GROUP_ROWS, column_tiles, TILE_COLUMNS)
    # [row tiles, column tiles, *TILE_SHAPE]
    by_tile = by_row.transpose(1, 3)
    return by_tile.reshape(padded.shape).view(scales.dtype)


def unswizzle(scales: Tensor, rows: int, columns: int) -> Tensor:
    """Undo `swizzle`, given the size of its input."""
    column_tiles = scales.shape[-1] // TILE_COLUMNS
    by_tile = scales.view(-1, column_tiles, *TILE_SHAPE)
    padded = by_tile.transpose(1, 3).reshape(scales.shape)
    return padded[..., :rows, :columns].contiguous()
