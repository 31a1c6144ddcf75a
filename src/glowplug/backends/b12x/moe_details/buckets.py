"""The token counts at which b12x's MoE kernels change.

b12x picks a bucket's kernel for its largest call. So a bucket ends wherever that choice changes,
and every call gets the kernel that b12x would pick for it alone. A route is one token's use of one
expert.
"""

import math
from fractions import Fraction

from glowplug._util.integers import ceil_div
from glowplug.backends.b12x.base import ladder
from glowplug.backends.b12x.moe_details.recipes import (
    MAX_UNGROUPED_ROUTES,
    MXFP4_A8,
    NVFP4,
    Recipe,
)
from glowplug.ops import MoeSpec

# In the largest models, more tokens would overflow the 32-bit offsets of one of b12x's kernels.
MAX_TOKENS_PER_CALL = 16384
# Up to this many tokens, b12x picks its kernel by the exact count, so each count is a bucket.
MAX_EXACT_TOKENS = 8

# With NVFP4 activations, tiles have 32, 64 and 128 rows from these routes per expert on.
_NVFP4_ROUTES_PER_EXPERT = (15, 48, 96)
# With MXFP8 activations, they have 32 rows above the first of these, and 64 from the second on.
_A8_ROUTES_PER_EXPERT = (16, 36)
# Up to this many routes, the MXFP8 kernel for small tiles quantizes each token only once.
_A8_MAX_DECODE_ROUTES = 64
# The 16-bit kernels take the smallest block of rows that an average expert fills to less than this.
_A16_BLOCK_ROWS = (8, 16, 32, 48, 64)
_A16_FILL = Fraction(9, 10)
# Their widest tile, when routes are grouped.
_A16_TILE_COLUMNS = 256
# Triton compiles an integer argument in one way if it is a multiple of this, and in another if not.
_TRITON_DIVISIBILITY = 16


def bucket_ends(recipe: Recipe, spec: MoeSpec) -> list[int]:
    """Return the most tokens of each bucket, in rising order.

    The powers of two keep a call's scratch memory within twice what it needs.
    """
    ends = {*range(1, MAX_EXACT_TOKENS), *ladder(MAX_EXACT_TOKENS, 2, MAX_TOKENS_PER_CALL)}
    ends.update(routes // spec.top_k for routes in _last_route_counts(recipe, spec))
    return sorted(end for end in ends if 1 <= end <= MAX_TOKENS_PER_CALL)


def _last_route_counts(recipe: Recipe, spec: MoeSpec) -> list[int]:
    """Return each number of routes after which b12x changes kernel."""
    experts = spec.num_experts
    if recipe is NVFP4:
        if not spec.gated:
            # These have one kernel.
            return []
        return [MAX_UNGROUPED_ROUTES, *(each * experts - 1 for each in _NVFP4_ROUTES_PER_EXPERT)]
    if recipe is MXFP4_A8:
        last_with_16_rows, first_with_64_rows = (each * experts for each in _A8_ROUTES_PER_EXPERT)
        return [
            MAX_UNGROUPED_ROUTES,
            _A8_MAX_DECODE_ROUTES,
            last_with_16_rows,
            first_with_64_rows - 1,
        ]
    return [_most_a16_routes(block_rows, experts) for block_rows in _A16_BLOCK_ROWS[:-1]]


def _most_a16_routes(block_rows: int, num_experts: int) -> int:
    return math.ceil(_A16_FILL * block_rows * num_experts) - 1


def a16_block_rows(spec: MoeSpec, tokens: int) -> int:
    """Return the rows in a block of the 16-bit kernels: b12x's `w4a16_block_size_m`."""
    for block_rows in _A16_BLOCK_ROWS[:-1]:
        if tokens * spec.top_k <= _most_a16_routes(block_rows, spec.num_experts):
            return block_rows
    return _A16_BLOCK_ROWS[-1]


def counts_to_warm(recipe: Recipe, spec: MoeSpec, bucket: range, sm_count: int) -> list[int]:
    """Return token counts from `bucket` that together launch all of its binaries."""
    # A count that leaves the bucket's last row free shows more faults than a full one.
    counts = {bucket[-2] if len(bucket) > 1 else bucket[-1]}
    if recipe.quant_mode != "w4a16":
        return sorted(counts)

    # b12x groups the routes with Triton kernels, which take their number as an argument.
    count_by_divisibility = {
        tokens * spec.top_k % _TRITON_DIVISIBILITY == 0: tokens
        for tokens in (*bucket[-_TRITON_DIVISIBILITY:], *counts)
    }
    counts.update(count_by_divisibility.values())

    if a16_block_rows(spec, bucket[-1]) > _A16_BLOCK_ROWS[0]:
        # b12x fits these kernels to the call while it has fewer tiles than SMs. Only very small
        # layers get here with so few.
        first_width = spec.intermediate_size * (2 if spec.gated else 1)
        tiles_per_route = ceil_div(min(first_width, spec.hidden_size), _A16_TILE_COLUMNS)
        filling_tokens = ceil_div(sm_count, tiles_per_route * spec.top_k)
        counts.update(range(bucket.start, min(bucket.stop, filling_tokens + 1)))
    return sorted(counts)
