"""From timings to a short list of variants.

A cost is the mean logarithm of a variant's times at one size. Differences of costs are thus ratios
of times, and a small case counts as much as a large one.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from glowplug._util.checks import MAX_COUNT
from glowplug.backends.triton.tables import Variant, variant_at
from glowplug.tuning.timing import LEAST_GAIN

MAX_VARIANTS = 4
# One more variant is one more binary to warm, so it must save this much, summed over its sizes.
_COST_OF_A_BINARY = math.log(1.05)
# A change must beat what it replaces by more than the noise of a timing.
_COST_OF_A_CHANGE = math.log(LEAST_GAIN)

# By size, the cost of each variant that works there.
Costs = Mapping[int, Mapping[Variant, float]]


class _Choice(NamedTuple):
    """Variants that cover the smallest sizes, and their total cost."""

    cost: float
    variants: tuple[Variant, ...]


def choose(costs: Costs, current: Sequence[Variant]) -> tuple[Variant, ...]:
    """Cut the sizes into ranges with one variant each, at the least total cost.

    This is dynamic programming: the best choice for the first `end` sizes is the best for some
    fewer, followed by one variant for the rest.
    """
    sizes = sorted(costs)
    # By the number of sizes covered and the number of variants used.
    best = {(0, 0): _Choice(0.0, ())}
    for end in range(1, len(sizes) + 1):
        up_to = sizes[end - 1] if end < len(sizes) else None
        for (start, used), prefix in list(best.items()):
            if used == MAX_VARIANTS:
                continue
            for variant in costs[sizes[start]]:
                cost = prefix.cost + _cost_of_range(variant, sizes[start:end], costs, current)
                rival = best.get((end, used + 1))
                cost_to_beat = math.inf if rival is None else rival.cost
                if cost < cost_to_beat:
                    variants = (*prefix.variants, replace(variant, up_to=up_to))
                    best[end, used + 1] = _Choice(cost, variants)

    complete = [choice for (covered, _), choice in best.items() if covered == len(sizes)]
    if not complete:
        raise RuntimeError(f"no {MAX_VARIANTS} working variants cover the sizes {sizes}")
    return min(complete, key=lambda choice: choice.cost).variants


def _cost_of_range(
    variant: Variant, sizes: Sequence[int], costs: Costs, current: Sequence[Variant]
) -> float:
    """Return the cost of serving `sizes` with one variant. It is infinite if that fails at any."""
    total = _COST_OF_A_BINARY
    for size in sizes:
        total += costs[size].get(variant, math.inf)
        if variant != variant_at(current, size):
            total += _COST_OF_A_CHANGE
    return total


def crossover(a16: Mapping[int, float], quantized: Mapping[int, float]) -> int:
    """Return the size above which to quantize activations, given each way's cost by size."""

    def total_cost(limit: int) -> float:
        total = 0.0
        for size in a16:
            total += a16[size] if size <= limit else quantized[size] + _COST_OF_A_CHANGE
        return total

    # From never quantizing to always. In a tie `min` takes the first, which is the more exact.
    all_but_largest_size = sorted(a16, reverse=True)[1:]
    return min([MAX_COUNT, *all_but_largest_size, 0], key=total_cost)
