"""Read a result that its kernel left in parts: the splits of split-K, or a token's experts.

The kernel that needs the result adds the parts up, which spares a launch that would only do that.
Its binary should have `all_registers`: left to itself, the assembler saves registers by waiting for
each part before it loads the next.
"""

# mypy cannot type the tuples that grow in unrolled loops.
# mypy: disable-error-code="assignment, var-annotated"

from typing import NamedTuple

import triton
import triton.language as tl


class Parts(NamedTuple):
    """`[count, tokens, width]`, either in 16 bits or in float32. The other count is 0.

    The choice is made at run time, so that one binary reads both.
    """

    narrow_ptr: tl.tensor
    wide_ptr: tl.tensor
    num_narrow: tl.tensor
    num_wide: tl.tensor
    stride_part: tl.tensor
    stride_token: tl.tensor


@triton.jit
def load_sums(
    parts: tl.tuple, token: tl.tensor, columns: tl.tuple, masks: tl.tuple, AT_ONCE: tl.constexpr
) -> tl.tuple:
    """Add up some columns of a token's parts in a fixed order, for each entry of the three tuples.

    An entry is a `Parts`, its columns and their mask. Its sum is float32, has the shape of the
    columns, and is zero where the mask is false.

    A round loads AT_ONCE parts of every entry, and so waits for memory only once. More of them take
    more registers, but do not change the result.
    """
    narrow, wide, totals = (), (), ()
    for entry in tl.static_range(len(parts)):
        # Triton 3.6 loses the field names of a tuple inside another, so these go by position.
        narrow_ptr, wide_ptr, num_narrow, num_wide, stride_part, stride_token = parts[entry]
        offsets = token.to(tl.int64) * stride_token + columns[entry]
        narrow += ((narrow_ptr + offsets, num_narrow, stride_part),)
        wide += ((wide_ptr + offsets, num_wide, stride_part),)
        totals += (tl.zeros(columns[entry].shape, tl.float32),)
    totals = _add_parts(totals, narrow, masks, AT_ONCE)
    return _add_parts(totals, wide, masks, AT_ONCE)


@triton.jit
def _add_parts(
    totals: tl.tuple, sources: tl.tuple, masks: tl.tuple, AT_ONCE: tl.constexpr
) -> tl.tuple:
    """A source is the pointers into its first part, the number of parts, and their stride."""
    most = 0
    for entry in tl.static_range(len(sources)):
        _ptrs, count, _stride = sources[entry]
        most = tl.maximum(most, count)
    for first in range(0, most, AT_ONCE):
        totals = _add_round(totals, sources, masks, first, AT_ONCE)
    return totals


@triton.jit
def _add_round(
    totals: tl.tuple, sources: tl.tuple, masks: tl.tuple, first: tl.tensor, AT_ONCE: tl.constexpr
) -> tl.tuple:
    loaded = ()
    for entry in tl.static_range(len(sources)):
        ptrs, count, stride = sources[entry]
        for index in tl.static_range(AT_ONCE):
            part = first + index
            mask = masks[entry] & (part < count)
            loaded += (tl.load(ptrs + part * stride, mask, other=0.0),)

    new_totals = ()
    for entry in tl.static_range(len(sources)):
        total = totals[entry]
        for index in tl.static_range(AT_ONCE):
            total += loaded[entry * AT_ONCE + index].to(tl.float32)
        new_totals += (total,)
    return new_totals
