"""Round float32 activations to FP8 or FP4 and store them, for `quantize.py` and `operands.py`.

Rows are padded with zeros to whole tiles of 128. Block scales are `[k_tiles, num_rows, ...]`, so
that the scales of one K step lie together. With PLAIN, float32 scales are row-major, for b12x,
and one-byte scales are swizzled as in `backends/swizzle.py`, for any product on row-major weights.

A float32 is a sign bit, 8 bits of exponent with a bias of 127, and 23 bits of fraction.
"""

from typing import NamedTuple

import triton
import triton.language as tl


class Region(NamedTuple):
    """The part of an output `[num_rows, width]` to write: some rows, from `first_column` on."""

    rows: tl.tensor
    live: tl.tensor
    num_rows: tl.tensor
    first_column: tl.tensor
    width: tl.tensor


@triton.jit
def exponent_bits(x: tl.tensor) -> tl.tensor:
    """Return the bits of float32 values as int32, with all but the exponent cleared."""
    EXPONENT_MASK: tl.constexpr = 0x7F800000
    return x.to(tl.int32, bitcast=True) & EXPONENT_MASK


@triton.jit
def power_of_two(biased_exponent: tl.tensor) -> tl.tensor:
    """Return the float32 `2 ** (biased_exponent - 127)`."""
    FRACTION_BITS: tl.constexpr = 23
    return (biased_exponent << FRACTION_BITS).to(tl.float32, bitcast=True)


@triton.jit
def inverse_power_of_two(biased_exponent: tl.tensor) -> tl.tensor:
    """Return `1 / power_of_two(biased_exponent)` with no division."""
    BIAS: tl.constexpr = 127
    return power_of_two(2 * BIAS - biased_exponent)


@triton.jit
def divide(x: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """Divide by a broadcast value in three instructions, landing on ties as true division does."""
    inverse = tl.div_rn(tl.full(divisor.shape, 1.0, tl.float32), divisor)
    quotient = x * inverse
    divisor = tl.broadcast_to(divisor, x.shape)
    inverse = tl.broadcast_to(inverse, x.shape)
    remainder = tl.fma(-quotient, divisor, x)
    return tl.fma(remainder, inverse, quotient)


@triton.jit
def clamp_magnitude(x: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """Bring `x` into the range from `-limit` to `limit`. NaN stays NaN."""
    return tl.where(x > limit, limit, tl.where(x < -limit, -limit, x))


@triton.jit
def saturating_divide(x: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """Divide by a stored FP8 scale, under which a quotient may overflow and `divide` give NaN."""
    E4M3_MAX: tl.constexpr = 448.0
    return divide(clamp_magnitude(x, divisor * E4M3_MAX), divisor)


@triton.jit
def positive(scale: tl.tensor) -> tl.tensor:
    """Make a scale safe to divide by."""
    SMALLEST_NORMAL: tl.constexpr = 2.0**-126
    return tl.maximum(scale, SMALLEST_NORMAL)


@triton.jit
def scale_for_peak(peak: tl.tensor, NVFP4: tl.constexpr) -> tl.tensor:
    """Return the scale that maps `peak` to the largest magnitude of FP8, or of NVFP4."""
    E4M3_MAX: tl.constexpr = 448.0
    E2M1_MAX: tl.constexpr = 6.0
    return positive(tl.div_rn(peak, E2M1_MAX * E4M3_MAX if NVFP4 else E4M3_MAX))


@triton.jit
def to_e4m3(x: tl.tensor) -> tl.tensor:
    """Round to FP8 once. On SM89, Triton's own cast first truncates to float16."""
    codes = tl.inline_asm_elementwise(
        """{ .reg .b16 a, b; cvt.rn.satfinite.e4m3x2.f32 a, $2, $1;
        cvt.rn.satfinite.e4m3x2.f32 b, $4, $3; mov.b32 $0, {a, b}; }""",
        "=r,r,r,r,r",
        [x],
        tl.uint8,
        is_pure=True,
        pack=4,
    )
    return codes.to(tl.float8e4nv, bitcast=True)


@triton.jit
def store_fp8(x: tl.tensor, out_ptr: tl.tensor, region: Region, WGMMA_ORDER: tl.constexpr) -> None:
    """Store `x: [rows, columns]`, which is already scaled, as FP8."""
    ROWS: tl.constexpr = x.shape[0]
    COLUMNS: tl.constexpr = x.shape[1]
    values = to_e4m3(x)
    columns = region.first_column + tl.arange(0, COLUMNS)[None, :]
    if WGMMA_ORDER:
        # Columns go in the order that `backends/wgmma_order.py` gives the weights.
        values = values.reshape(ROWS, COLUMNS // 16, 2, 4, 2)
        values = values.permute(0, 1, 3, 2, 4).reshape(ROWS, COLUMNS)
    mask = region.live[:, None]
    if COLUMNS > 128:
        # Only a block of several tiles can reach past the padded width.
        mask &= columns < region.width
    row_ptrs = out_ptr + region.rows[:, None].to(tl.int64) * region.width
    tl.store(row_ptrs + columns, values, mask)


@triton.jit
def store_fp8_tile(
    x: tl.tensor,
    out_ptr: tl.tensor,
    scale_ptrs: tl.tensor,
    region: Region,
    WGMMA_ORDER: tl.constexpr,
) -> None:
    """Quantize `x: [rows, 128]` to FP8, with one float32 scale for each row of it."""
    scale = scale_for_peak(tl.max(tl.abs(x), 1), NVFP4=False)
    tl.store(scale_ptrs, scale, region.live)
    store_fp8(divide(x, scale[:, None]), out_ptr, region, WGMMA_ORDER)


@triton.jit
def store_nvfp4(
    x: tl.tensor,
    row_scale: tl.tensor,
    out_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    region: Region,
    PLAIN: tl.constexpr,
) -> None:
    """Quantize `x: [rows, columns]` to NVFP4 under `row_scale`, a scalar or `[rows]`.

    Without `scale_ptr` the format is emulated: `out` gets value * block scale, exact in 16 bits.
    """
    GROUP: tl.constexpr = 16
    E2M1_MAX: tl.constexpr = 6.0
    HUGE: tl.constexpr = 1e37
    groups = x.reshape(x.shape[0], x.shape[1] // GROUP, GROUP)
    peak = peak_bits_of(groups).to(tl.float32, bitcast=True)
    if len(row_scale.shape) == 1:
        row_scale = row_scale[:, None]
    scale = to_e4m3(tl.div_rn(peak, E2M1_MAX * row_scale))
    divisor = scale.to(tl.float32) * row_scale
    # A group whose scale is zero is divided by a huge number, so its codes are zero too.
    divisor = tl.where(divisor > 0, positive(divisor), HUGE)
    magnitudes = _round_to_e2m1(divide(tl.abs(groups), divisor[:, :, None]))
    if scale_ptr is None:
        signed = tl.where(groups < 0, -magnitudes, magnitudes)
        _store_emulated(signed * scale.to(tl.float32)[:, :, None], out_ptr, region)
    else:
        _store_fp4(groups, magnitudes, out_ptr, region)
        _store_block_scales(scale, scale_ptr, region, GROUP, PLAIN)


@triton.jit
def store_mx(
    x: tl.tensor,
    out_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    region: Region,
    FP4: tl.constexpr,
    PLAIN: tl.constexpr,
) -> None:
    """Quantize `x: [rows, columns]` to MXFP4 or MXFP8.

    Without `scale_ptr` the format is emulated: `out` gets value * scale.
    """
    GROUP: tl.constexpr = 32
    groups = x.reshape(x.shape[0], x.shape[1] // GROUP, GROUP)
    exponent = mx_exponent(peak_bits_of(groups), FP4)
    groups *= inverse_power_of_two(exponent)[:, :, None]
    if FP4:
        magnitudes = _round_to_e2m1(tl.abs(groups))
    if scale_ptr is None:
        if FP4:
            rounded = tl.where(groups < 0, -magnitudes, magnitudes)
        else:
            rounded = to_e4m3(groups).to(tl.float16).to(tl.float32)
        _store_emulated(rounded * power_of_two(exponent)[:, :, None], out_ptr, region)
    else:
        if FP4:
            _store_fp4(groups, magnitudes, out_ptr, region)
        else:
            store_fp8(groups.reshape(x.shape), out_ptr, region, WGMMA_ORDER=False)
        _store_block_scales(exponent.to(tl.uint8), scale_ptr, region, GROUP, PLAIN)


@triton.jit
def mx_exponent(peak_bits: tl.tensor, FP4: tl.constexpr) -> tl.tensor:
    """Return the least power of two, as E8M0, under which a group's peak is not clipped."""
    FRACTION_BITS: tl.constexpr = 23
    INFINITY_BITS: tl.constexpr = 0x7F800000
    E8M0_LARGEST: tl.constexpr = 254
    E8M0_NAN: tl.constexpr = 255
    # The largest E2M1 value is 1.5 * 2**2, and the largest E4M3 value is 1.75 * 2**8.
    TOP_EXPONENT: tl.constexpr = 2 if FP4 else 8
    TOP_FRACTION: tl.constexpr = 0x400000 if FP4 else 0x600000
    # Adding this carries into the exponent exactly if the peak's fraction is above TOP_FRACTION.
    CARRY: tl.constexpr = (1 << FRACTION_BITS) - 1 - TOP_FRACTION

    exponent = ((peak_bits + CARRY) >> FRACTION_BITS) - TOP_EXPONENT
    # Under a larger scale, the largest code would overflow float32. Values saturate instead.
    exponent = tl.minimum(exponent, E8M0_LARGEST - TOP_EXPONENT)
    is_finite = peak_bits < INFINITY_BITS
    return tl.where(is_finite, tl.maximum(exponent, 0), E8M0_NAN)


@triton.jit
def peak_bits_of(groups: tl.tensor) -> tl.tensor:
    """Return the bits of each group's largest magnitude.

    A float maximum would drop NaN, which the scale must keep.
    """
    ALL_BUT_SIGN: tl.constexpr = 0x7FFFFFFF
    return tl.max(groups.to(tl.int32, bitcast=True) & ALL_BUT_SIGN, 2)


@triton.jit
def _round_to_e2m1(magnitudes: tl.tensor) -> tl.tensor:
    """Round to the nearest FP4 magnitude, with ties to even.

    Adding a number whose last bit is worth one FP4 step makes float32 itself do the rounding.
    """
    E2M1_MAX: tl.constexpr = 6.0
    EXPONENT_MASK: tl.constexpr = 0x7F800000
    FRACTION_BITS: tl.constexpr = 23
    # E2M1 keeps one bit of fraction.
    DROPPED_BITS: tl.constexpr = FRACTION_BITS - 1
    magnitudes = tl.minimum(magnitudes, E2M1_MAX)
    # Below 1, the step is the same as from 1 to 2.
    exponent = tl.maximum(magnitudes, 1.0).to(tl.uint32, bitcast=True) & EXPONENT_MASK
    big = (exponent + (DROPPED_BITS << FRACTION_BITS)).to(tl.float32, bitcast=True)
    return magnitudes + big - big


@triton.jit
def _store_fp4(x: tl.tensor, magnitudes: tl.tensor, out_ptr: tl.tensor, region: Region) -> None:
    """Store the E2M1 `magnitudes: [rows, groups, group]` with the signs of `x`."""
    PER_WORD: tl.constexpr = 8
    WORDS: tl.constexpr = x.shape[1] * x.shape[2] // PER_WORD
    SMALLEST_NORMAL: tl.constexpr = 2.0**-126
    SIGN_BIT: tl.constexpr = 0b1000
    # Scaled down to float32's least exponents, a magnitude has its code in bits 22 to 24.
    codes = (magnitudes * SMALLEST_NORMAL).to(tl.uint32, bitcast=True) >> 22
    codes |= (x.to(tl.uint32, bitcast=True) >> 28) & SIGN_BIT
    nibbles = tl.arange(0, PER_WORD)
    words = tl.sum(codes.reshape(x.shape[0], WORDS, PER_WORD) << (nibbles * 4).to(tl.uint32), 2)
    columns = region.first_column // PER_WORD + tl.arange(0, WORDS)
    offsets = region.rows[:, None].to(tl.int64) * (region.width // PER_WORD) + columns
    word_ptrs = out_ptr.to(tl.pointer_type(tl.uint32)) + offsets
    tl.store(word_ptrs, words, region.live[:, None] & (columns < region.width // PER_WORD))


@triton.jit
def _store_emulated(groups: tl.tensor, out_ptr: tl.tensor, region: Region) -> None:
    """Store the rounded values `groups: [rows, groups, group]` in 16 bits."""
    FLOAT16_MAX: tl.constexpr = 65504
    COLUMNS: tl.constexpr = groups.shape[1] * groups.shape[2]
    columns = region.first_column + tl.arange(0, COLUMNS)
    if out_ptr.dtype.element_ty == tl.float16:
        # A finite value may have been rounded up past the largest that float16 holds.
        groups = clamp_magnitude(groups, FLOAT16_MAX)
    values = groups.reshape(groups.shape[0], COLUMNS).to(out_ptr.dtype.element_ty)
    offsets = region.rows[:, None].to(tl.int64) * region.width + columns
    tl.store(out_ptr + offsets, values, region.live[:, None] & (columns < region.width))


@triton.jit
def _store_block_scales(
    scales: tl.tensor,
    scale_ptr: tl.tensor,
    region: Region,
    GROUP: tl.constexpr,
    PLAIN: tl.constexpr,
) -> None:
    """Store `scales: [rows, groups]`, one byte for each GROUP values."""
    PER_TILE: tl.constexpr = 128 // GROUP
    row = region.rows[:, None]
    group = region.first_column // GROUP + tl.arange(0, scales.shape[1])
    if PLAIN:
        # A block of 128 rows and 4 groups is stored as [row % 32, row // 32, group].
        block = row // 128 * (region.width // GROUP // 4) + group // 4
        offsets = block * (128 * 4)
        offsets += row % 32 * 16 + row % 128 // 32 * 4 + group % 4
    else:
        offsets = (group // PER_TILE * region.num_rows + row) * PER_TILE + group % PER_TILE
    tl.store(scale_ptr + offsets, scales, region.live[:, None] & (group < region.width // GROUP))
