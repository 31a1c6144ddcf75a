"""The tiles of latent attention."""

from typing import NamedTuple

from glowplug.backends.triton.base import HOPPER
from glowplug.ops import LatentAttentionSpec
from glowplug.target import Target


class LatentTile(NamedTuple):
    """One way to build the kernel.

    Attributes:
        rows: The (token, head) pairs of a tile.
        keys: The keys of one step of the loop.
    """

    rows: int
    keys: int
    warps: int
    stages: int


class LatentTiles(NamedTuple):
    """The tile for one new token of each sequence, for a few, and for more."""

    decode: LatentTile
    verify: LatentTile
    prefill: LatentTile


class _TileSet(NamedTuple):
    """The tiles of one kind of GPU, from the shortest to the tallest."""

    short: LatentTile
    medium: LatentTile
    tall: LatentTile


# With a latent of 512, the accumulator takes 2 KB of registers for each row, and a key or a query
# takes 1.1 KB of shared memory. These are the largest tiles that fit, and do not spill in the loop.
# Those for SM90 were timed on an H100, with 16 to 128 heads. The others are unmeasured.
_SMALL_SHARED = _TileSet(
    short=LatentTile(rows=16, keys=32, warps=4, stages=3),
    medium=LatentTile(rows=32, keys=32, warps=8, stages=2),
    tall=LatentTile(rows=32, keys=32, warps=8, stages=2),
)
_LARGE_SHARED = _TileSet(
    short=_SMALL_SHARED.short,
    medium=LatentTile(rows=32, keys=64, warps=8, stages=3),
    tall=LatentTile(rows=32, keys=64, warps=8, stages=3),
)
# Only `wgmma` holds 64 rows, and only if it reads the cache as it is, without widening FP8.
_HOPPER_16_BIT = _LARGE_SHARED._replace(tall=LatentTile(rows=64, keys=64, warps=8, stages=2))
_HOPPER_FP8 = _LARGE_SHARED._replace(short=LatentTile(rows=16, keys=64, warps=4, stages=3))
# A step that spans pages keeps a page number for each key, and those two have no room for 64.
_HOPPER_16_BIT_SMALL_PAGES = _LARGE_SHARED._replace(
    tall=LatentTile(rows=64, keys=32, warps=8, stages=3)
)
_LARGE_SHARED_BYTES = 227 * 1024


def choose_tiles(spec: LatentAttentionSpec, target: Target) -> LatentTiles:
    """Decode gets the shortest tile that holds a token's heads, since each tile reads all keys."""
    tiles = _tile_set(spec, target)
    decode = next((tile for tile in tiles if spec.num_heads <= tile.rows), tiles.tall)
    return LatentTiles(decode, verify=tiles.tall, prefill=tiles.tall)


def _tile_set(spec: LatentAttentionSpec, target: Target) -> _TileSet:
    if target.shared_bytes < _LARGE_SHARED_BYTES:
        return _SMALL_SHARED
    if target.arch != HOPPER:
        return _LARGE_SHARED
    has_small_pages = spec.page_size % 64 != 0
    if spec.fp8_cache:
        return _LARGE_SHARED if has_small_pages else _HOPPER_FP8
    return _HOPPER_16_BIT_SMALL_PAGES if has_small_pages else _HOPPER_16_BIT
