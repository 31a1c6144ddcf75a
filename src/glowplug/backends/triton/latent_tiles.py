"""The tiles of latent attention."""

from typing import NamedTuple

from glowplug.ops import LatentAttentionSpec
from glowplug.target import Target


class LatentTile(NamedTuple):
    """One way to build the kernel.

    Attributes:
        rows: The (token, head) pairs of a tile.
        keys: The keys of one step of the loop.
        swapped: The kernel's `SWAPPED`.
        programs_per_sm: How many programs an SM holds. Keys are split until there are so many.
    """

    rows: int
    keys: int
    warps: int
    stages: int
    swapped: bool = False
    programs_per_sm: int = 1


class LatentTiles(NamedTuple):
    """The tile for one new token of each sequence, for a few, and for more."""

    decode: LatentTile
    verify: LatentTile
    prefill: LatentTile


def choose_tiles(spec: LatentAttentionSpec, target: Target) -> LatentTiles:
    tile = LatentTile(16, 32, 4, 3)
    return LatentTiles(tile, tile, tile)
