"""Arithmetic that gives the bits of `gp.quantize`. `formats/search.py` defines the search's steps.

The compiler may fuse any product with a sum that follows it, which skips a rounding. So here a
product that is added to something is either exact, or comes from `_rounded_product`.
"""

import triton
import triton.language as tl

from glowplug.backends.triton.kernels.encode import exponent_bits


@triton.jit
def divide_exactly(x: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """Divide by a broadcast value that is not negative. Dividing by zero gives zero.

    One step of correction makes the product with the rounded reciprocal a correctly rounded
    quotient, in less than half the instructions of a division. Unlike `encode.divide`, this keeps
    the sign of zero, and takes subnormal divisors.
    """
    TINY: tl.constexpr = 2.0**-60
    LIFT: tl.constexpr = 2.0**64
    # Under a tiny divisor, the correction would underflow. Both sides are then scaled up.
    lift = tl.where(divisor < TINY, LIFT, 1.0)
    minus_x = x * tl.where(divisor > 0, -lift, 0.0)
    divisor = tl.where(divisor > 0, divisor * lift, 1.0)
    minus_inverse = tl.div_rn(tl.full(divisor.shape, -1.0, tl.float32), divisor)
    quotient = minus_x * minus_inverse
    excess = tl.fma(quotient, tl.broadcast_to(divisor, x.shape), minus_x)
    return tl.fma(excess, tl.broadcast_to(minus_inverse, x.shape), quotient)


@triton.jit
def round_to_codes(magnitudes: tl.tensor, FP4: tl.constexpr) -> tl.tensor:
    """Round to the nearest magnitude of E2M1 or of E4M3, with ties to even."""
    LARGEST: tl.constexpr = 6.0 if FP4 else 448.0
    SMALLEST_NORMAL: tl.constexpr = 1.0 if FP4 else 2.0**-6
    # Beside a number this much larger, float32 has room for just the code's bits of fraction.
    SHIFT: tl.constexpr = 2.0**22 if FP4 else 2.0**20
    magnitudes = tl.minimum(magnitudes, LARGEST)
    powers = exponent_bits(tl.maximum(magnitudes, SMALLEST_NORMAL)).to(tl.float32, bitcast=True)
    big = powers * SHIFT
    return magnitudes + big - big


@triton.jit
def exponent_value(biased_exponent: tl.tensor) -> tl.tensor:
    """Return `2 ** (biased_exponent - 127)`. Unlike `encode.power_of_two`, this takes zero."""
    FRACTION_BITS: tl.constexpr = 23
    BITS_FOR_ZERO: tl.constexpr = 1 << (FRACTION_BITS - 1)
    return tl.maximum(biased_exponent << FRACTION_BITS, BITS_FOR_ZERO).to(tl.float32, bitcast=True)


@triton.jit
def error_terms(
    x: tl.tensor, peak: tl.tensor, multiplier: tl.tensor, FP4: tl.constexpr
) -> tl.tensor:
    """Steps 1 and 2 of the search: each weight's squared error. The others broadcast to `x`."""
    FRACTION_BITS: tl.constexpr = 23
    BIAS: tl.constexpr = 127
    unit_exponent = tl.maximum(exponent_bits(peak) >> FRACTION_BITS, 1)
    inverse_unit = exponent_value(2 * BIAS - unit_exponent)
    magnitudes = tl.abs(x)
    errors = (_decoded(magnitudes, multiplier, FP4) - magnitudes) * inverse_unit
    return _rounded_product(errors, errors)


@triton.jit
def sum_by_halves(terms: tl.tensor) -> tl.tensor:
    """Step 3: add the second half of each row to its first, until `[rows, 1]` is left.

    `tl.sum` would choose its order by how the terms lie in registers.
    """
    if terms.shape[1] == 1:
        return terms
    else:
        halves = terms.reshape(terms.shape[0], 2, terms.shape[1] // 2)
        return sum_by_halves(tl.sum(halves, 1))


@triton.jit
def ranked_error(
    error: tl.tensor,
    is_first: tl.tensor,
    peak: tl.tensor,
    multiplier: tl.tensor,
    dtype_max: tl.tensor,
    FP4: tl.constexpr,
) -> tl.tensor:
    """Steps 4 and 5: favour the first candidate, and rule out any other that would overflow."""
    HEAD_START: tl.constexpr = 1 - 2.0**-16
    overflows = _decoded(peak, multiplier, FP4) > dtype_max
    return tl.where(is_first, error * HEAD_START, tl.where(overflows, float("inf"), error))


@triton.jit
def _decoded(magnitudes: tl.tensor, multiplier: tl.tensor, FP4: tl.constexpr) -> tl.tensor:
    codes = round_to_codes(divide_exactly(magnitudes, multiplier), FP4)
    return _rounded_product(codes, tl.broadcast_to(multiplier, codes.shape))


@triton.jit
def _rounded_product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Multiply in a way that cannot be fused with a later sum: it has a sum of its own."""
    return tl.fma(a, b, tl.zeros(a.shape, tl.float32))
