"""Split-K on the host: how far a product's K is split, in a layer and in a fused block alike."""

from dataclasses import dataclass, field

import torch

from glowplug._util.integers import ceil_div
from glowplug.backends.triton.tables import Variant
from glowplug.jit.binary import Binary
from glowplug.jit.runtime import Grid, Runtime

# The numbers here are unmeasured defaults.
MAX_SPLITS = 16
# The most that the parts may move, relative to the bytes of the weights.
_PART_TRAFFIC_PER_WEIGHT_BYTE = 0.25
# Each value of a part is written once and read once.
_TRAFFIC_PER_VALUE = 2 * torch.float32.itemsize


def most_splits(variant: Variant, k: int) -> int:
    """Return the most splits that leave each one enough steps to fill its pipeline."""
    if not variant.split_k:
        return 1
    steps = ceil_div(k, variant.block_k)
    return max(1, min(steps // variant.stages, MAX_SPLITS))


@dataclass(frozen=True)
class Tiling:
    """Cuts the launches of one binary into programs.

    A grid depends on the token count only through its tiles of rows. So padding a batch within a
    tile changes neither the order of the sums nor any bit of the result.

    Attributes:
        weight_row_bytes: The size of the weights of one output.
        is_fixed: Every launch has `max_splits`, as batch invariance needs.
    """

    runtime: Runtime
    binary: Binary
    variant: Variant
    column_tiles: int
    max_splits: int
    weight_row_bytes: float
    is_fixed: bool = field(default=False, kw_only=True)
    # By the tiles of rows, for the few counts of them that leave the GPU room for a split.
    _splits: dict[int, int] = field(default_factory=dict, init=False, repr=False, compare=False)

    def grid(self, tokens: int) -> Grid:
        """Return the output tiles, the splits of K, and 1. Only a launch may ask for this."""
        row_tiles = ceil_div(tokens, self.variant.block_m)
        tiles = row_tiles * self.column_tiles
        if self.max_splits == 1 or self.is_fixed:
            return tiles, self.max_splits, 1
        splits = self._splits.get(row_tiles)
        if splits is None:
            if tiles >= self._most_programs:
                return tiles, 1, 1
            splits = self._splits[row_tiles] = self._splits_for_binary(row_tiles, tokens)
        return tiles, splits, 1

    def may_split(self, tokens: int) -> bool:
        """Whether K is split if an SM holds as many programs as the table wants. Builds nothing."""
        if self.is_fixed:
            return self.max_splits > 1
        row_tiles = ceil_div(tokens, self.variant.block_m)
        return self._splits_for(row_tiles, self.variant.programs_per_sm) > 1

    def part_bytes(self, tokens: int, width: int) -> int:
        """Bound the float32 parts of every call with up to `tokens` rows of `width` outputs."""
        values = self.max_splits * tokens * width
        if not self.is_fixed:
            values = min(values, self._most_programs * self.variant.block_m * self.variant.block_n)
        return values * torch.float32.itemsize

    @property
    def _most_programs(self) -> int:
        """A split never makes more programs than this."""
        return self.variant.programs_per_sm * self.runtime.target.sm_count

    def _splits_for_binary(self, row_tiles: int, tokens: int) -> int:
        """Aim at one wave: at no more programs for each SM than it holds at once."""
        splits = self._splits_for(row_tiles, self.variant.programs_per_sm)
        if splits == self._splits_for(row_tiles, programs_per_sm=1):
            # An SM holds one program of any binary.
            return splits
        resident = self.runtime.residency(self.binary, call=f"num_tokens={tokens}")
        if resident is None:
            return splits
        return min(splits, self._splits_for(row_tiles, resident))

    def _splits_for(self, row_tiles: int, programs_per_sm: int) -> int:
        sm_count = self.runtime.target.sm_count
        tiles = row_tiles * self.column_tiles
        within_one_wave = programs_per_sm * sm_count // tiles
        traffic_per_split = row_tiles * self.variant.block_m * _TRAFFIC_PER_VALUE
        budget = int(self.weight_row_bytes * _PART_TRAFFIC_PER_WEIGHT_BYTE)
        within_budget = budget // traffic_per_split
        # The parts stay in L2. They cost less than it does to leave most of the GPU idle.
        for_half_of_the_sms = ceil_div(sm_count, 2 * tiles)
        worthwhile = max(within_budget, for_half_of_the_sms)
        return max(1, min(self.max_splits, within_one_wave, worthwhile))
