"""Attention's tiles for heads of up to 512 values, as in Gemma 4's layers with full attention.

The variant tables end with heads of 256. At twice that width, their tiles would fit neither shared
memory nor the registers. These were chosen from the machine code.
"""

from glowplug.backends.triton.base import HOPPER, TCGEN05_ARCHS
from glowplug.backends.triton.tables import Variant

LARGEST_TABLE_HEAD = 256


def widest_head_tiles(arch: int) -> tuple[Variant, Variant]:
    """Return the tiles for decode and for prefill. An SM has room for one program of either."""
    # Five stages keep two tiles of keys and values in flight. The 99 KB of shared memory of the
    # smaller architectures hold that for 16 keys.
    keys = 32 if arch in (HOPPER, *TCGEN05_ARCHS) else 16
    decode = Variant(block_m=16, block_n=keys, warps=8, stages=5, programs_per_sm=1)
    # With the 64 rows that `wgmma` and `tcgen05` need, the accumulator spills in the loop.
    prefill = Variant(block_m=32, block_n=keys, warps=8, stages=5)
    return decode, prefill
