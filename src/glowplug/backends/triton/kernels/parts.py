"""Read a result that its kernel left in parts: the splits of split-K, or a token's experts.

The kernel that needs the result adds the parts up, which spares a launch that would only do that.
"""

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
def load_sum(parts: Parts, token: tl.tensor, columns: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Add up `columns` of a token's parts in a fixed order, and round the sum to 16 bits.

    The result has the shape of `columns`, and is zero where `mask` is false.
    """
    offsets = token.to(tl.int64) * parts.stride_token + columns
    total = tl.zeros(columns.shape, tl.float32)
    total = _add_parts(total, parts.narrow_ptr + offsets, parts.num_narrow, parts.stride_part, mask)
    total = _add_parts(total, parts.wide_ptr + offsets, parts.num_wide, parts.stride_part, mask)
    return total.to(parts.narrow_ptr.dtype.element_ty)


@triton.jit
def _add_parts(
    total: tl.tensor, ptrs: tl.tensor, count: tl.tensor, stride: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    # The loads of one round are in flight together, so a round waits for memory only once.
    AT_ONCE: tl.constexpr = 4
    for first in range(0, count, AT_ONCE):
        for index in tl.static_range(AT_ONCE):
            part = first + index
            total += tl.load(ptrs + part * stride, mask & (part < count), other=0.0).to(tl.float32)
    return total
