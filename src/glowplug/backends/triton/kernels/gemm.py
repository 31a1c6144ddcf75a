"""GEMM, and the sum that ends split-K."""

from typing import NamedTuple

import triton
import triton.language as tl

from glowplug.backends.triton.kernels.addresses import Inputs, TileConfig, Weights
from glowplug.backends.triton.kernels.dependent import wait_for_inputs
from glowplug.backends.triton.kernels.prefetch import prefetch_weights
from glowplug.backends.triton.kernels.tiles import grouped_tile, multiply
from glowplug.jit.binary import Kernel


class Bias(NamedTuple):
    """A layer's bias. A layer without one has a `size` of 0, so that one binary serves both."""

    ptr: tl.tensor
    size: tl.tensor


class Output(NamedTuple):
    """Where a layer's result goes: `width` columns, from `first_column`, of rows `stride` apart."""

    # [num_tokens, stride], written if K is not split.
    ptr: tl.tensor
    # Float32 [splits, num_tokens, stride], written if it is. None in a variant that never splits.
    partial_ptr: tl.tensor
    first_column: tl.tensor
    width: tl.tensor
    stride: tl.tensor


@triton.jit
def start_tile(
    weights: Weights,
    tile_m: tl.tensor,
    tile_n: tl.tensor,
    k: tl.tensor,
    starts_early: tl.tensor,
    config: TileConfig,
    PDL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Wait for the inputs, and return this program's first and end step of K.

    The grid's second axis splits K.
    """
    split = tl.program_id(1)
    splits = tl.num_programs(1)
    steps = tl.cdiv(k, config.BLOCK_K)
    first_step = steps * split // splits
    end_step = steps * (split + 1) // splits
    # The tiles below the first read the same weights.
    if tile_m == 0:
        first_row = tile_n * config.BLOCK_N
        prefetch_weights(weights, first_row, k, first_step, end_step, starts_early, config, PDL)
    wait_for_inputs(PDL)
    return first_step, end_step


@triton.jit
def write_tile(
    inputs: Inputs,
    weights: Weights,
    bias: Bias,
    output: Output,
    tile_n: tl.tensor,
    k: tl.tensor,
    first_step: tl.tensor,
    end_step: tl.tensor,
    config: TileConfig,
) -> None:
    """Compute and store one tile of a layer's result, for the steps that `start_tile` gave."""
    split = tl.program_id(1)
    splits = tl.num_programs(1)
    first_row = tile_n * config.BLOCK_N
    acc, _ = multiply(
        inputs=inputs,
        weights=weights,
        second_weights=Weights(None, None, None, None),
        first_row=first_row,
        k=k,
        first_step=first_step,
        end_step=end_step,
        config=config,
    )

    columns = first_row + tl.arange(0, config.BLOCK_N)
    # Only the first split adds the bias.
    biases = tl.load(bias.ptr + columns, mask=(columns < bias.size) & (split == 0), other=0.0)
    acc += biases.to(tl.float32)[None, :]
    mask = inputs.live[:, None] & (columns < output.width)[None, :]
    offsets = inputs.rows[:, None].to(tl.int64) * output.stride + columns[None, :]
    if output.partial_ptr is not None:
        split_offset = split.to(tl.int64) * inputs.num_rows * output.stride
        split_ptr = output.partial_ptr + split_offset + output.first_column
        tl.store(split_ptr + offsets, acc, mask & (splits > 1))
        mask &= splits == 1
    out_ptr = output.ptr + output.first_column
    tl.store(out_ptr + offsets, acc.to(out_ptr.dtype.element_ty), mask)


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
    starts_early: tl.int32,
    FORMAT: tl.constexpr,
    ROW_MAJOR: tl.constexpr,
    WGMMA_ORDER: tl.constexpr,
    ROW_SCALES: tl.constexpr,
    RAGGED_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SWAP: tl.constexpr,
    STAGES: tl.constexpr,
    WAIT_EACH_STEP: tl.constexpr,
    UNIT_SCALES: tl.constexpr,
    GROUP: tl.constexpr,
    ZERO_POINTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`out: [num_tokens, n] = x @ w.T + bias`. Grid: (output tiles, splits of K).

    With several splits, each writes float32 `partial: [splits, num_tokens, n]` instead. A layer
    without a bias passes a `bias_size` of 0. `starts_early` tells that the launch is a dependent
    one. `addresses.TileConfig` explains the constexprs.
    """
    tile_m, tile_n = grouped_tile(
        tl.program_id(0), tl.cdiv(num_tokens, BLOCK_M), tl.cdiv(n, BLOCK_N)
    )
    CONFIG: tl.constexpr = TileConfig(
        FORMAT=FORMAT,
        ROW_MAJOR=ROW_MAJOR,
        WGMMA_ORDER=WGMMA_ORDER,
        ROW_SCALES=ROW_SCALES,
        RAGGED_K=RAGGED_K,
        BLOCK_N=BLOCK_N,
        BLOCK_K=BLOCK_K,
        SLICE_K=128 if BLOCK_K > 128 else BLOCK_K,
        SWAP=SWAP,
        STAGES=STAGES,
        WAIT_EACH_STEP=WAIT_EACH_STEP,
        UNIT_SCALES=UNIT_SCALES,
        GROUP=GROUP,
        ZERO_POINTS=ZERO_POINTS,
    )
    weights = Weights(w_ptr, scale_ptr, global_ptr, n)
    first_step, end_step = start_tile(weights, tile_m, tile_n, k, starts_early, CONFIG, PDL)
    rows = tile_m * BLOCK_M + tl.arange(0, BLOCK_M)
    write_tile(
        inputs=Inputs(
            value_ptr=x_ptr,
            scale_ptr=x_scale_ptr,
            row_scale_ptr=row_scale_ptr,
            stride=stride_x,
            num_rows=num_tokens,
            rows=rows,
            live=rows < num_tokens,
        ),
        weights=weights,
        bias=Bias(bias_ptr, bias_size),
        output=Output(out_ptr, partial_ptr, first_column=0, width=n, stride=n),
        tile_n=tile_n,
        k=k,
        first_step=first_step,
        end_step=end_step,
        config=CONFIG,
    )


@triton.jit
def sum_splits(
    partial_ptr: tl.tensor,
    out_ptr: tl.tensor,
    size: tl.int32,
    splits: tl.int32,
    MAX_SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """out: [size], the sum of `partial: [splits, size]` in a fixed order."""
    wait_for_inputs(PDL)
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for split in tl.static_range(MAX_SPLITS):
        ptrs = partial_ptr + split * size + offsets
        total += tl.load(ptrs, mask=(offsets < size) & (split < splits), other=0.0)
    tl.store(out_ptr + offsets, total.to(out_ptr.dtype.element_ty), offsets < size)


GEMM = Kernel(gemm, multiples={"n": 8, "k": 8, "stride_x": 8})
SUM_SPLITS = Kernel(sum_splits, multiples={"size": 8})
