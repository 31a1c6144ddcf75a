"""The method "search": of a few candidates for a block's scale, take the one with the least error.

Each codec lists its candidates, and the first is the scale of the method "max". The choice is
defined down to the bit, so that it is the same on every device, and a kernel can repeat it, as
`backends/triton/kernels/weight_scales.py` does. All arithmetic is in float32, rounded to nearest
after each step, with subnormals and with no fused multiply-add. For a block of magnitudes `x`, and
a candidate that multiplies codes by `m`:

1. `decoded = round_to_code(x / m) * m`, which is what dequantizing gives. It is zero if `m` is.
2. `term = ((decoded - x) / unit) ** 2`, where `unit` is the largest `x`, rounded down to a normal
   power of two. This keeps the squares of tiny and of huge blocks within range.
3. The terms, in row-major order, are padded with zeros to a power of two. The second half is added
   to the first until one number is left, which is the error.
4. The first candidate's error is multiplied by `1 - 2**-16`. That is more than rounding can add up
   to, so a block leaves the first candidate only for one that is truly better.
5. Any other candidate is out if it decodes a weight to more than the weight's dtype can hold.
6. The least error wins. Of equal errors, the earliest candidate's does.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from glowplug._util.checks import check_choice
from glowplug._util.integers import next_power_of_two
from glowplug._util.text import lower_if_text

METHODS = ("max", "search")

_HEAD_START = 1 - 2**-16
_FLOAT32_MANTISSA_BITS = 23
_FLOAT32_EXPONENT_MASK = 0x7F800000
_FLOAT32_SMALLEST_NORMAL = 2.0**-126
# Blocks up to this size are too short for a CPU's vector loops, which then run across blocks.
_SHORT_BLOCK = 32


def check_method(name: str, value: Any) -> str:
    """Return the one of `METHODS` that `value` names, in any letter case."""
    return check_choice(name, lower_if_text(value), METHODS)


@dataclass(frozen=True)
class SmallFloat:
    """The magnitudes that a format's codes stand for."""

    mantissa_bits: int
    smallest_normal: float
    largest: float

    def round_(self, magnitudes: Tensor) -> Tensor:
        """Round float32 magnitudes in place, with ties to even. This is quicker than a cast."""
        magnitudes.clamp_max_(self.largest)
        powers = _floor_power_of_two(magnitudes, at_least=self.smallest_normal)
        # Beside a number this much larger, float32 has room for just our mantissa's bits.
        shift = 2.0 ** (_FLOAT32_MANTISSA_BITS - self.mantissa_bits)
        return magnitudes.add_(powers, alpha=shift).sub_(powers, alpha=shift)

    def round_largest_(self, magnitudes: Tensor) -> Tensor:
        """Like `round_` for each block's largest magnitude."""
        return self.round_(magnitudes)


@dataclass(frozen=True)
class SmallInteger:
    """Whole numbers, whose range need not be the same on both sides of zero, or in all blocks.

    Attributes:
        limits: `[size, number of blocks]`: for each weight, the most steps in its direction.
    """

    limits: Tensor

    @classmethod
    def for_blocks(cls, blocks: Tensor, lowest: Tensor, highest: Tensor) -> "SmallInteger":
        """The codes of `blocks: [..., size]` stand for `lowest: [...]` to `highest: [...]`."""
        limits = torch.where(blocks < 0, lowest[..., None], highest[..., None])
        return cls(_magnitudes_by_column(limits))

    def round_(self, magnitudes: Tensor) -> Tensor:
        """Round all weights' magnitudes in place, with ties to even."""
        return magnitudes.round_().clamp_max_(self.limits)

    def round_largest_(self, magnitudes: Tensor) -> Tensor:
        """Like `round_` for each block's largest magnitude. It may err upwards."""
        return magnitudes.round_().clamp_max_(self.limits.amax(0))


E2M1 = SmallFloat(mantissa_bits=1, smallest_normal=1.0, largest=6.0)
E4M3 = SmallFloat(mantissa_bits=3, smallest_normal=2.0**-6, largest=448.0)


def best_scales(
    blocks: Tensor,
    candidates: Tensor,
    multipliers: Tensor,
    codes: SmallFloat | SmallInteger,
    dtype: torch.dtype,
) -> Tensor:
    """Return for each block the candidate with the least squared error.

    Args:
        blocks: Finite float32 weights, `[..., size]`.
        candidates: The scales as they are stored, `[count, ...]`.
        multipliers: For each of those, the float32 that decoding multiplies the codes by.
        codes: What the weights are rounded to.
        dtype: The dtype that the weights had.
    """
    magnitudes = _magnitudes_by_column(blocks)
    amax = magnitudes.amax(0)
    reciprocal_unit = _floor_power_of_two(amax, at_least=_FLOAT32_SMALLEST_NORMAL).reciprocal_()
    multipliers = multipliers.flatten(1)
    divisors = multipliers.masked_fill(multipliers == 0, 1.0)

    errors = torch.empty_like(multipliers)
    terms = torch.empty_like(magnitudes)
    for error, multiplier, divisor in zip(errors, multipliers, divisors, strict=True):
        codes.round_(torch.div(magnitudes, divisor, out=terms)).mul_(multiplier)
        terms.sub_(magnitudes).mul_(reciprocal_unit)
        error.copy_(_sum_by_halves_(terms.mul_(terms)))

    errors[0].mul_(_HEAD_START)
    decoded_amax = codes.round_largest_(amax / divisors[1:]).mul_(multipliers[1:])
    errors[1:].masked_fill_(decoded_amax > torch.finfo(dtype).max, torch.inf)
    # `min` gives the first of equal values, on every device.
    best = errors.min(0).indices
    return candidates.gather(0, best.view(1, *candidates.shape[1:]))[0]


def _magnitudes_by_column(blocks: Tensor) -> Tensor:
    """Return a new `[size, number of blocks]`, with whichever side is long contiguous."""
    size = blocks.shape[-1]
    columns = blocks.reshape(-1, size).T
    if size <= _SHORT_BLOCK:
        return columns.clone(memory_format=torch.contiguous_format).abs_()
    return columns.abs()


def _floor_power_of_two(magnitudes: Tensor, at_least: float) -> Tensor:
    exponent_bits = magnitudes.view(torch.int32) & _FLOAT32_EXPONENT_MASK
    return exponent_bits.view(torch.float32).clamp_min_(at_least)


def _sum_by_halves_(terms: Tensor) -> Tensor:
    """Sum the first dimension in place. `sum` would choose its order by device and by shape."""
    count = len(terms)
    while count > 1:
        half = next_power_of_two(count) // 2
        terms[: count - half].add_(terms[half:count])
        count = half
    return terms[0]
