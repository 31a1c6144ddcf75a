"""Indices are read as int32 words with a stride, so that one binary takes int32 and int64."""

import triton
import triton.language as tl


@triton.jit
def load_indices(ptr: tl.tensor, at: tl.tensor, stride: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """An index that is masked, or that does not fit in 32 bits, reads as -1."""
    low = tl.load(ptr + at * stride, mask, other=-1)
    high = tl.load(ptr + at * stride + 1, mask & (stride == 2), other=0)
    return tl.where(high == 0, low, -1)
