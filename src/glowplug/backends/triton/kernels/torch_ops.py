"""A matrix product and a row sum for plain tensors. A row's bits are the same in any batch."""

import triton
import triton.language as tl

from glowplug.backends.triton.kernels.tiles import grouped_tile
from glowplug.jit.binary import Kernel


@triton.jit
def dense_gemm(
    x_ptr: tl.tensor,
    w_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_tokens: tl.int32,
    n: tl.int32,
    k: tl.int32,
    stride_x: tl.int64,
    stride_w: tl.int64,
    bias_size: tl.int32,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """`out: [num_tokens, n] = x @ w.T + bias`, for an unpacked `w: [n, k]`. Grid: (output tiles,).

    K is never split, and the weights are always the left operand. Without a bias, `bias_size` is 0.
    """
    tile_m, tile_n = grouped_tile(
        tl.program_id(0), tl.cdiv(num_tokens, BLOCK_M), tl.cdiv(n, BLOCK_N)
    )
    tokens = (tile_m * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    outputs = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)
    columns = tl.arange(0, BLOCK_K)[None, :]
    x_ptrs = x_ptr + tokens * stride_x + columns
    w_ptrs = w_ptr + outputs[:, None] * stride_w + columns
    acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    # `tiles.multiply` says why the compiler must see that the loop runs at least once.
    for step in range(tl.maximum(tl.cdiv(k, BLOCK_K), 1)):
        first = step * BLOCK_K
        within_k = columns < k - first
        x = tl.load(x_ptrs + first, (tokens < num_tokens) & within_k, other=0.0)
        w = tl.load(w_ptrs + first, (outputs < n)[:, None] & within_k, other=0.0)
        # The precision concerns only float32, which would otherwise be rounded to TF32.
        acc = tl.dot(w, x.T, acc, input_precision="ieee")
    bias = tl.load(bias_ptr + outputs, outputs < bias_size, other=0.0)
    out = (acc.T + bias.to(tl.float32)[None, :]).to(out_ptr.dtype.element_ty)
    mask = (tokens < num_tokens) & (outputs < n)[None, :]
    tl.store(out_ptr + tokens * n + outputs[None, :], out, mask)


@triton.jit
def sum_rows(
    x_ptr: tl.tensor, out_ptr: tl.tensor, width: tl.int32, stride_x: tl.int64, BLOCK: tl.constexpr
) -> None:
    """`out: [rows]`, the sums of float32 `x: [rows, width]`. Grid: (rows,)."""
    row = tl.program_id(0)
    lanes = tl.arange(0, BLOCK)
    totals = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, width, BLOCK):
        totals += tl.load(x_ptr + row * stride_x + first + lanes, first + lanes < width, other=0.0)
    tl.store(out_ptr + row, tl.sum(totals))


# 16 bytes hold 8 values of 16 bits, and 4 of float32.
DENSE_GEMM = {
    itemsize: Kernel(
        dense_gemm,
        multiples=dict.fromkeys(("k", "stride_x", "stride_w"), 16 // itemsize),
        unaligned=("bias_ptr",),
    )
    for itemsize in (2, 4)
}
SUM_ROWS = Kernel(sum_rows, multiples={"width": 4, "stride_x": 4})
