"""The kernel between two branches of a decoder block: residual add, RMS norm and quantizing.

One program does a whole row, so in decode its latency is the kernel's. It therefore asks for all
its inputs before it uses any. The row is rounded to 16 bits wherever eager PyTorch rounds it.
"""

# mypy cannot type the tuples that grow in unrolled loops.
# mypy: disable-error-code="assignment, var-annotated"

from typing import NamedTuple

import triton
import triton.language as tl

from glowplug.backends.triton.kernels.dependent import prefetch_to_l2, wait_for_inputs
from glowplug.backends.triton.kernels.operands import (
    OPERAND_MULTIPLES,
    Copies,
    Encoding,
    Outputs,
    load_input_scales,
    narrow,
    store_operands,
)
from glowplug.backends.triton.kernels.parts import Parts, load_sums
from glowplug.backends.triton.kernels.rms import inverse_rms, normalize
from glowplug.jit.binary import Kernel


class _Norm(NamedTuple):
    """`x / rms(x) * (weight + weight_offset)`, with the weights in chunks like the row."""

    weights: tl.tuple
    weight_offset: tl.tensor
    eps: tl.tensor
    rounds_twice: tl.tensor


@triton.jit
def _apply_norm(chunks: tl.tuple, norm: _Norm, k: tl.tensor) -> tl.tuple:
    factor = inverse_rms(chunks, k.to(tl.float32), norm.eps)
    normalized = ()
    for chunk in tl.static_range(len(chunks)):
        weight = norm.weights[chunk].to(tl.float32) + norm.weight_offset
        normalized += (normalize(chunks[chunk], factor, weight, norm.rounds_twice),)
    return normalized


@triton.jit
def _load_row(ptr: tl.tensor, columns: tl.tuple, width: tl.tensor) -> tl.tuple:
    """Return a row's chunks, with zeros from column `width` on."""
    chunks = ()
    for chunk in tl.static_range(len(columns)):
        chunks += (tl.load(ptr + columns[chunk], columns[chunk] < width, other=0.0),)
    return chunks


@triton.jit
def _store_row(ptr: tl.tensor, chunks: tl.tuple, columns: tl.tuple, width: tl.tensor) -> None:
    for chunk in tl.static_range(len(columns)):
        tl.store(ptr + columns[chunk], chunks[chunk], columns[chunk] < width)


@triton.jit
def add_branch(hidden: tl.tensor, branch: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Return `hidden + branch * scale`. Both are in 16 bits, and so is each step's result."""
    return hidden + narrow(branch.to(tl.float32) * scale, hidden.dtype)


@triton.jit
def prefetch_norm_weight(weight_ptr: tl.tensor, width: tl.tensor, PDL: tl.constexpr) -> None:
    """All programs share the weight, so one program's request is enough."""
    ELEMENT_BYTES: tl.constexpr = 2
    num_bytes = width * ELEMENT_BYTES
    prefetch_to_l2(weight_ptr, 0, tl.where(tl.program_id(0) == 0, num_bytes, 0), num_bytes, PDL)


@triton.jit
def add_norm(
    hidden_ptr: tl.tensor,
    stride_hidden: tl.int64,
    sum_ptr: tl.tensor,
    adds: tl.int32,
    narrow_parts_ptr: tl.tensor,
    wide_parts_ptr: tl.tensor,
    num_narrow: tl.int32,
    num_wide: tl.int32,
    stride_part: tl.int64,
    stride_token: tl.int64,
    branch_scale: tl.float32,
    has_post_norm: tl.int32,
    post_weight_ptr: tl.tensor,
    post_weight_offset: tl.float32,
    post_eps: tl.float32,
    post_rounds_twice: tl.int32,
    weight_ptr: tl.tensor,
    weight_offset: tl.float32,
    eps: tl.float32,
    rounds_twice: tl.int32,
    stream_scale_ptr: tl.tensor,
    scales_stream: tl.int32,
    rows_ptr: tl.tensor,
    keeps_rows: tl.int32,
    out_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    row_scale_ptr: tl.tensor,
    input_scale_ptr: tl.tensor,
    second_scale_ptr: tl.tensor,
    third_scale_ptr: tl.tensor,
    copies: tl.int32,
    stride_out: tl.int64,
    stride_scale: tl.int64,
    num_rows: tl.int32,
    k: tl.int32,
    FORMAT: tl.constexpr,
    WGMMA_ORDER: tl.constexpr,
    PLAIN: tl.constexpr,
    CHUNKS: tl.constexpr,
    BLOCK: tl.constexpr,
    PARTS_AT_ONCE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Store `norm(hidden + branch_scale * post_norm(sum of parts))` as operands. Grid: (rows,).

    With `adds`, `sum: [num_rows, k]` gets the input of the norm. Without it, there are no parts.
    With `scales_stream`, that input is first multiplied by `stream_scale: [1]`. With `keeps_rows`,
    `rows: [num_rows, k]` gets the output of the norm in 16 bits. These are run-time arguments, so
    that one binary serves every place in a model.
    """
    DTYPE: tl.constexpr = hidden_ptr.dtype.element_ty
    row = tl.program_id(0)
    row_start = row.to(tl.int64) * k
    post_width = tl.where(has_post_norm != 0, k, 0)
    prefetch_norm_weight(weight_ptr, k, PDL)
    prefetch_norm_weight(post_weight_ptr, post_width, PDL)
    wait_for_inputs(PDL)

    parts, columns, masks = (), (), ()
    for chunk in tl.static_range(CHUNKS):
        parts += (
            Parts(
                narrow_parts_ptr, wide_parts_ptr, num_narrow, num_wide, stride_part, stride_token
            ),
        )
        columns += (chunk * BLOCK + tl.arange(0, BLOCK)[None, :],)
        masks += (columns[chunk] < k,)
    input_scales = load_input_scales(input_scale_ptr, second_scale_ptr, third_scale_ptr)
    hidden = _load_row(hidden_ptr + row * stride_hidden, columns, k)
    weights = _load_row(weight_ptr, columns, k)
    post_weights = _load_row(post_weight_ptr, columns, post_width)
    if stream_scale_ptr is not None:
        stream_scale = tl.load(stream_scale_ptr, scales_stream != 0, other=1.0)
    totals = load_sums(parts, row, columns, masks, PARTS_AT_ONCE)

    branch = ()
    for chunk in tl.static_range(CHUNKS):
        branch += (narrow(totals[chunk], DTYPE),)
    if has_post_norm != 0:
        post_norm = _Norm(post_weights, post_weight_offset, post_eps, post_rounds_twice)
        branch = _apply_norm(branch, post_norm, k)
    sums = ()
    for chunk in tl.static_range(CHUNKS):
        total = add_branch(hidden[chunk], branch[chunk], branch_scale)
        if stream_scale_ptr is not None:
            total *= stream_scale
        sums += (total,)
    if adds != 0:
        _store_row(sum_ptr + row_start, sums, columns, k)

    normalized = _apply_norm(sums, _Norm(weights, weight_offset, eps, rounds_twice), k)
    if rows_ptr is not None:
        _store_row(rows_ptr + row_start, normalized, columns, tl.where(keeps_rows != 0, k, 0))
    store_operands(
        normalized,
        row,
        0,
        Outputs(out_ptr, scale_ptr, row_scale_ptr, num_rows, k),
        Copies(input_scales, copies, stride_out, stride_scale),
        Encoding(FORMAT, WGMMA_ORDER, PLAIN),
    )


STREAM_MULTIPLES = {"stride_hidden": 8, "stride_part": 8, "stride_token": 8}
ADD_NORM = Kernel(add_norm, OPERAND_MULTIPLES | STREAM_MULTIPLES, ("stream_scale_ptr",))
