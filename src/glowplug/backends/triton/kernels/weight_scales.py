"""Choose the scales of a dense weight, as the codecs in `formats/` do, by either method."""

from typing import NamedTuple

import triton
import triton.language as tl

from glowplug.backends.triton.kernels.encode import (
    exponent_bits,
    inverse_power_of_two,
    mx_exponent,
    scale_for_peak,
    to_e4m3,
)
from glowplug.backends.triton.kernels.weight_io import DenseRows, load_dense
from glowplug.backends.triton.kernels.weight_rounding import (
    divide_exactly,
    error_terms,
    exponent_value,
    ranked_error,
    sum_by_halves,
)


class Method(NamedTuple):
    """Whether to search, and the largest number of the weight's dtype, which no code may pass."""

    search: tl.tensor
    dtype_max: tl.tensor


@triton.jit
def scale_nvfp4(x: tl.tensor, global_scale: tl.tensor, method: Method) -> tuple:
    """Return `x: [rows, columns]` divided by its scales, and their bytes `[rows, groups]`."""
    GROUP: tl.constexpr = 16
    E2M1_MAX: tl.constexpr = 6.0
    LARGEST_BYTE: tl.constexpr = 0x7E
    CANDIDATES: tl.constexpr = 9
    groups = x.reshape(x.numel // GROUP, GROUP)
    peak = tl.max(tl.abs(groups), 1, keep_dims=True)
    first = to_e4m3(divide_exactly(peak, E2M1_MAX * global_scale))
    first = first.to(tl.uint8, bitcast=True).to(tl.int32)

    best = first
    least_error = tl.full(peak.shape, float("inf"), tl.float32)
    for index in range(tl.where(method.search, CANDIDATES, 0)):
        # The steps of `formats/fp4.py`: 0, -2, -1, and then 1 to 6.
        step = tl.where(index == 0, 0, tl.where(index < 3, index - 3, index - 2))
        candidate = tl.minimum(tl.maximum(first + step, 0), LARGEST_BYTE)
        multiplier = _e4m3_value(candidate) * global_scale
        error = sum_by_halves(error_terms(groups, peak, multiplier, FP4=True))
        error = ranked_error(error, index == 0, peak, multiplier, method.dtype_max, FP4=True)
        best = tl.where(error < least_error, candidate, best)
        least_error = tl.minimum(error, least_error)

    scaled = divide_exactly(groups, _e4m3_value(best) * global_scale)
    return scaled.reshape(x.shape), best.reshape(x.shape[0], x.shape[1] // GROUP)


@triton.jit
def _e4m3_value(byte: tl.tensor) -> tl.tensor:
    """Move the bits to their places in a float32, and make up for its other exponent bias."""
    EXTRA_FRACTION_BITS: tl.constexpr = 23 - 3
    BIAS_FACTOR: tl.constexpr = 2.0 ** (127 - 7)
    return (byte << EXTRA_FRACTION_BITS).to(tl.float32, bitcast=True) * BIAS_FACTOR


@triton.jit
def scale_mx(x: tl.tensor, method: Method, FP4: tl.constexpr) -> tuple:
    """Return `x: [rows, columns]` divided by its scales, and their bytes `[rows, groups]`."""
    GROUP: tl.constexpr = 32
    FRACTION_BITS: tl.constexpr = 23
    # The exponent of the largest code.
    TOP_EXPONENT: tl.constexpr = 2 if FP4 else 8
    CANDIDATES: tl.constexpr = 2
    groups = x.reshape(x.numel // GROUP, GROUP)
    peak = tl.max(tl.abs(groups), 1, keep_dims=True)
    # Under a larger scale, the largest code would overflow the weight's dtype.
    limit = (exponent_bits(method.dtype_max) >> FRACTION_BITS) - TOP_EXPONENT
    first = tl.minimum(mx_exponent(peak.to(tl.int32, bitcast=True), FP4), limit)

    best = first
    least_error = tl.full(peak.shape, float("inf"), tl.float32)
    for index in range(tl.where(method.search, CANDIDATES, 0)):
        candidate = tl.maximum(first - index, 0)
        multiplier = exponent_value(candidate)
        error = sum_by_halves(error_terms(groups, peak, multiplier, FP4))
        error = ranked_error(error, index == 0, peak, multiplier, method.dtype_max, FP4)
        best = tl.where(error < least_error, candidate, best)
        least_error = tl.minimum(error, least_error)

    scaled = groups * inverse_power_of_two(best)
    return scaled.reshape(x.shape), best.reshape(x.shape[0], x.shape[1] // GROUP)


@triton.jit
def fp8_block_scale(block: tl.tensor, method: Method) -> tl.tensor:
    """Return the one scale of `block: [128, 128]`."""
    weights = block.reshape(1, block.numel)
    peak = tl.max(tl.abs(weights))
    return _fp8_scale(weights, peak, method, IN_MEMORY=False)


@triton.jit
def fp8_row_scale(row: DenseRows, method: Method, COLUMNS: tl.constexpr) -> tl.tensor:
    """Return the scale of a single row, which is read COLUMNS at a time."""
    largest = tl.zeros((1, COLUMNS), tl.float32)
    for first in range(0, row.k, COLUMNS):
        largest = tl.maximum(largest, tl.abs(load_dense(row, first, COLUMNS, FP4=False)))
    return _fp8_scale(row, tl.max(largest), method, IN_MEMORY=True)


@triton.jit
def _fp8_scale(
    weights: tl.tensor, peak: tl.tensor, method: Method, IN_MEMORY: tl.constexpr
) -> tl.tensor:
    """Return the scale of `weights: [1, size]`. With IN_MEMORY, they are a `DenseRows` of one."""
    # The factors of `formats/fp8.py`: 1, 1.125 and so on.
    CANDIDATES: tl.constexpr = 8
    FACTOR_STEP: tl.constexpr = 0.125
    # A row is searched in chunks. `weight_quantizer.py` keeps longer rows from the kernel.
    CHUNK: tl.constexpr = 256
    MAX_K: tl.constexpr = 2**17
    first = scale_for_peak(peak, NVFP4=False)

    best = first
    least_error = tl.full((), float("inf"), tl.float32)
    for index in range(tl.where(method.search, CANDIDATES, 0)):
        candidate = first * (1.0 + FACTOR_STEP * index)
        if IN_MEMORY:
            terms = sum_of_chunks(weights, 0, peak, candidate, CHUNK, CHUNK, MAX_K)
        else:
            terms = error_terms(weights, peak, candidate, FP4=False)
        error = tl.sum(sum_by_halves(terms))
        error = ranked_error(error, index == 0, peak, candidate, method.dtype_max, FP4=False)
        best = tl.where(error < least_error, candidate, best)
        least_error = tl.minimum(error, least_error)
    return best


@triton.jit
def sum_of_chunks(
    row: DenseRows,
    first: tl.tensor,
    peak: tl.tensor,
    scale: tl.tensor,
    CHUNK: tl.constexpr,
    STRIDE: tl.constexpr,
    MAX_K: tl.constexpr,
) -> tl.tensor:
    """Add the error terms `[1, CHUNK]` of the chunks at `first`, `first + STRIDE` and so on.

    Summing by halves ends by adding the sum of the odd chunks to that of the even ones, and each of
    those is made in the same way. So this recursion, which compiles to nested loops, keeps that
    order for a row of any length, with one partial sum for each level.
    """
    if STRIDE == MAX_K:
        return error_terms(load_dense(row, first, CHUNK, FP4=False), peak, scale, FP4=False)
    else:
        total = tl.zeros((1, CHUNK), tl.float32)
        for start in range(first, tl.minimum(first + 2 * STRIDE, row.k), STRIDE):
            total += sum_of_chunks(row, start, peak, scale, CHUNK, 2 * STRIDE, MAX_K)
        return total
