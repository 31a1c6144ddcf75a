"""GEMM, and the sum that ends split-K."""

import triton
import triton.language as tl

from glowplug.backends.triton.kernels.loaders import Inputs, TileConfig, Weights
from glowplug.backends.triton.kernels.tiles import grouped_tile, multiply
from glowplug.jit.binary import Kernel


@triton.jit
def gemm(
    x_ptr: tl.tensor,
    x_scale_ptr: tl.tensor,
    row_scale_ptr: tl.tensor,
    w_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    global_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    num_tokens: tl.int32,
    n: tl.int32,
    k: tl.int32,
    stride_x: tl.int64,
    bias_size: tl.int32,
    FORMAT: tl.constexpr,
    WGMMA_ORDER: tl.constexpr,
    ROW_SCALES: tl.constexpr,
    RAGGED_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SWAP: tl.constexpr,
    STAGES: tl.constexpr,
    WAIT_EACH_STEP: tl.constexpr,
) -> None:
    """`out: [num_tokens, n] = x @ w.T + bias`. Grid: (output tiles, splits of K).

    With several splits, each writes float32 `partial: [splits, num_tokens, n]` instead. A layer
    without a bias passes a `bias_size` of 0. `loaders.TileConfig` explains the constexprs.
    """
    tile_m, tile_n = grouped_tile(
        tl.program_id(0), tl.cdiv(num_tokens, BLOCK_M), tl.cdiv(n, BLOCK_N)
    )
    rows = tile_m * BLOCK_M + tl.arange(0, BLOCK_M)
    live = rows < num_tokens
    split = tl.program_id(1)
    splits = tl.num_programs(1)
    steps = tl.cdiv(k, BLOCK_K)
    acc, _ = multiply(
        inputs=Inputs(
            value_ptr=x_ptr,
            scale_ptr=x_scale_ptr,
            row_scale_ptr=row_scale_ptr,
            stride=stride_x,
            num_rows=num_tokens,
            rows=rows,
            live=live,
        ),
        weights=Weights(w_ptr, scale_ptr, global_ptr),
        second_weights=Weights(None, None, None),
        first_row=tile_n * BLOCK_N,
        k=k,
        first_step=steps * split // splits,
        end_step=steps * (split + 1) // splits,
        config=TileConfig(
            FORMAT=FORMAT,
            WGMMA_ORDER=WGMMA_ORDER,
            ROW_SCALES=ROW_SCALES,
            RAGGED_K=RAGGED_K,
            BLOCK_N=BLOCK_N,
            BLOCK_K=BLOCK_K,
            SWAP=SWAP,
            STAGES=STAGES,
            WAIT_EACH_STEP=WAIT_EACH_STEP,
        ),
    )

    columns = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)
    # Only the first split adds the bias.
    bias = tl.load(bias_ptr + columns, mask=(columns < bias_size) & (split == 0), other=0.0)
    acc += bias.to(tl.float32)[None, :]
    mask = live[:, None] & (columns < n)[None, :]
    offsets = rows[:, None].to(tl.int64) * n + columns[None, :]
    if partial_ptr is not None:
        split_ptr = partial_ptr + split.to(tl.int64) * num_tokens * n
        tl.store(split_ptr + offsets, acc, mask & (splits > 1))
        mask &= splits == 1
    tl.store(out_ptr + offsets, acc.to(out_ptr.dtype.element_ty), mask)


@triton.jit
def sum_splits(
    partial_ptr: tl.tensor,
    out_ptr: tl.tensor,
    size: tl.int32,
    splits: tl.int32,
    MAX_SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """out: [size], the sum of `partial: [splits, size]` in a fixed order."""
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for split in tl.static_range(MAX_SPLITS):
        ptrs = partial_ptr + split * size + offsets
        total += tl.load(ptrs, mask=(offsets < size) & (split < splits), other=0.0)
    tl.store(out_ptr + offsets, total.to(out_ptr.dtype.element_ty), offsets < size)


GEMM = Kernel(gemm, multiples={"n": 8, "k": 8, "stride_x": 8})
SUM_SPLITS = Kernel(sum_splits, multiples={"size": 8})
