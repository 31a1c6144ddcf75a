"""An RMS norm in two halves, on either side of a product, so that it needs no launch.

A row's `1 / rms` is one number, so it can be applied after the product. Before it, each program
only adds the branch to the stream and applies the norm's weight, for its own range of K. The kernel
that reads the product's parts adds up the ranges' sums of squares, and applies the factor.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from glowplug.backends.triton.kernels.add_norm import add_branch
from glowplug.backends.triton.kernels.operands import narrow
from glowplug.backends.triton.kernels.parts import Parts, load_sums


class Stream(NamedTuple):
    """`hidden: [tokens, k]`, and where its sum with the branch goes, which is contiguous."""

    hidden_ptr: tl.tensor
    stride_hidden: tl.tensor
    sum_ptr: tl.tensor
    branch_scale: tl.tensor


class EarlyHalf(NamedTuple):
    """The norm's `weight: [k]` and what is added to it, and the results of the first half."""

    weight_ptr: tl.tensor
    weight_offset: tl.tensor
    # Contiguous [tokens, k]. No other program touches this program's range of them.
    rows_ptr: tl.tensor
    # Float32 [tokens, splits of K].
    squares_ptr: tl.tensor


class LateHalf(NamedTuple):
    """`squares: [tokens, splits]`, of rows of `width` values. With no splits, no norm is due."""

    squares_ptr: tl.tensor
    splits: tl.tensor
    width: tl.tensor
    eps: tl.tensor


@triton.jit
def add_and_weigh(
    stream: Stream,
    parts: Parts,
    norm: EarlyHalf,
    num_tokens: tl.tensor,
    k: tl.tensor,
    first_column: tl.tensor,
    end_column: tl.tensor,
    reports: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Store a range of `(hidden + branch_scale * sum of parts) * weight`, and pass a barrier.

    The grid's second axis splits K. For each split, one program `reports`: it also stores the new
    stream and the sums of its squares.
    """
    DTYPE: tl.constexpr = stream.hidden_ptr.dtype.element_ty
    # There are one or two tokens, and a range is seldom over BLOCK columns. So neither loop has
    # anything to gain from a pipeline, or from moving addresses out of it.
    for token in tl.range(0, num_tokens, num_stages=1, disable_licm=True):
        row = tl.cast(token, tl.int64)
        squares = tl.zeros((1, BLOCK), tl.float32)
        for first in tl.range(first_column, end_column, BLOCK, num_stages=1, disable_licm=True):
            columns = first + tl.arange(0, BLOCK)[None, :]
            mask = columns < end_column
            # All these loads wait for memory together.
            hidden_ptrs = stream.hidden_ptr + row * stream.stride_hidden + columns
            hidden = tl.load(hidden_ptrs, mask, other=0.0)
            weight = tl.load(norm.weight_ptr + columns, mask, other=0.0)
            (branch,) = load_sums((parts,), row, (columns,), (mask,), AT_ONCE=8)

            total = add_branch(hidden, narrow(branch, DTYPE), stream.branch_scale)
            x = total.to(tl.float32)
            weighed = narrow(x * (weight.to(tl.float32) + norm.weight_offset), DTYPE)
            tl.store(norm.rows_ptr + row * k + columns, weighed, mask)
            tl.store(stream.sum_ptr + row * k + columns, total, mask & reports)
            squares += x * x
        if reports:
            index = row * tl.num_programs(1) + tl.program_id(1)
            tl.store(norm.squares_ptr + index, tl.sum(tl.sum(squares, 1), 0))
    # The threads that load the rows are not those that stored them.
    tl.debug_barrier()


@triton.jit
def load_squares(norm: LateHalf, token: tl.tensor) -> tl.tensor:
    """Return a token's sums of squares. Call it beside a kernel's other first loads."""
    # This is `block.joined.MAX_PARTS`.
    MAX_SPLITS: tl.constexpr = 8
    splits = tl.arange(0, MAX_SPLITS)
    return tl.load(norm.squares_ptr + token * norm.splits + splits, splits < norm.splits, other=0.0)


@triton.jit
def late_factor(norm: LateHalf, squares: tl.tensor) -> tl.tensor:
    """Return the token's `1 / rms`, or exactly 1 if no norm is due."""
    factor = tl.rsqrt(tl.sum(squares, 0) / norm.width.to(tl.float32) + norm.eps)
    return tl.where(norm.splits > 0, factor, 1.0)
