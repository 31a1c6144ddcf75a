"""From timings to a short list of variants. A cost is the mean logarithm of times."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from glowplug._util.checks import MAX_COUNT
from glowplug.backends.triton.tables import Variant

MAX_VARIANTS = 4
# One more variant is one more binary to warm, so it must save this much, summed over its sizes.
_WORTH_A_BINARY = math.log(1.05)
# A change must beat what it replaces by more than the noise of a timing.
_NOISE = math.log(1.02)

# By size, the cost of each variant that works there.
Costs = Mapping[int, Mapping[Variant, float]]


def variant_at(variants: Sequence[Variant], size: int) -> Variant:
    """Return the variant that takes `size`, without its range."""
    return replace(next(v for v in variants if v.up_to is None or size <= v.up_to), up_to=None)


def choose(costs: Costs, current: Sequence[Variant]) -> tuple[Variant, ...]:
    """Cut the sizes into runs with one variant each, at the least total cost."""
    sizes = sorted(costs)

    def run_cost(variant: Variant, run: Sequence[int]) -> float:
        return _WORTH_A_BINARY + sum(
            costs[size].get(variant, math.inf) + _NOISE * (variant != variant_at(current, size))
            for size in run
        )

    # By (sizes covered, variants used): the least cost, and the list that has it.
    best: dict[tuple[int, int], tuple[float, tuple[Variant, ...]]] = {(0, 0): (0.0, ())}
    for end in range(1, len(sizes) + 1):
        up_to = sizes[end - 1] if end < len(sizes) else None
        for (start, used), (before, chosen) in list(best.items()):
            for variant in costs[sizes[start]] if used < MAX_VARIANTS else ():
                total = before + run_cost(variant, sizes[start:end])
                if total < best.get((end, used + 1), (math.inf,))[0]:
                    best[end, used + 1] = total, (*chosen, replace(variant, up_to=up_to))
    complete = [entry for (covered, _), entry in best.items() if covered == len(sizes)]
    if not complete:
        raise RuntimeError(f"no {MAX_VARIANTS} working variants cover the sizes {sizes}")
    return min(complete, key=lambda entry: entry[0])[1]


def crossover(a16: Mapping[int, float], quantized: Mapping[int, float]) -> int:
    """Return the size above which to quantize activations. A tie keeps them, being more exact."""

    def total(limit: int) -> float:
        return sum(a16[size] if size <= limit else quantized[size] + _NOISE for size in a16)

    return min([MAX_COUNT, *sorted(a16)[-2::-1], 0], key=total)
