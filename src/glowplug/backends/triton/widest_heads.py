"""Attention's tiles for heads of up to 512 values, as in Gemma 4's layers with full attention.

The variant tables end with heads of 256. At twice that width, their tiles would fit neither shared
memory nor the registers. With the 64 rows that `wgmma` and `tcgen05` need, the accumulator spills
in the loop, so all of these use `mma.sync`.

On an H100, with 32 query heads on 4 KV heads, they were the fastest of the tiles that were timed
and do not spill. The other architectures are not measured.
"""

from dataclasses import replace
from typing import NamedTuple

from glowplug.backends.triton.base import HOPPER, TCGEN05_ARCHS
from glowplug.backends.triton.tables import Variant
from glowplug.ops import AttentionSpec

LARGEST_TABLE_HEAD = 256
# Five stages keep two tiles of keys and values in flight. With its queries, this one just fits the
# 99 KB of shared memory of the smaller architectures.
_SMALL = Variant(block_m=32, block_n=16, warps=4, stages=5, programs_per_sm=1)


class AttentionTiles(NamedTuple):
    """The launcher sets the rows of the first two by the number of query heads per KV head."""

    decode: Variant
    verify: Variant
    prefill: Variant


def widest_head_tiles(spec: AttentionSpec, arch: int) -> AttentionTiles:
    """Return the tiles of a layer whose heads are wider than `LARGEST_TABLE_HEAD`."""
    decode = replace(_SMALL, block_m=16)
    # With a page for each tile of keys, four warps run out of registers.
    verify = prefill = _SMALL if spec.page_size > _SMALL.block_n else replace(_SMALL, warps=8)
    if arch in (HOPPER, *TCGEN05_ARCHS):
        if spec.group_size <= decode.block_m:
            decode = replace(decode, block_n=32)
        if spec.fp8_cache:
            # This one spills with a 16-bit cache.
            prefill = Variant(block_m=32, block_n=64, warps=8, stages=3)
    return AttentionTiles(decode, verify, prefill)
