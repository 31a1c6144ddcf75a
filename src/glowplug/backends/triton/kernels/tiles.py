"""The main loop that GEMM and MoE share. `loaders.py` has what differs between formats."""

import triton
import triton.language as tl

from glowplug.backends.triton.kernels.addresses import Inputs, Position, TileConfig, Weights
from glowplug.backends.triton.kernels.loaders import (
    accumulate,
    apply_global_scales,
    input_columns,
    load_input_scales,
    load_largest_exponents,
)


@triton.jit
def grouped_tile(
    index: tl.tensor, row_tiles: tl.tensor, column_tiles: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return the row and column of output tile number `index`.

    Tiles are numbered down bands of a few rows, so that programs which run together share their
    operands in L2.
    """
    BAND: tl.constexpr = 8
    first_row = index // (BAND * column_tiles) * BAND
    height = tl.minimum(row_tiles - first_row, BAND)
    index_in_band = index - first_row * column_tiles
    return first_row + index_in_band % height, index_in_band // height


@triton.jit
def multiply(
    inputs: Inputs,
    weights: Weights,
    second_weights: Weights,
    first_row: tl.tensor,
    k: tl.tensor,
    first_step: tl.tensor,
    end_step: tl.tensor,
    config: TileConfig,
    second_offset: tl.tensor = 0,
    SECOND_INPUT: tl.constexpr = False,
) -> tuple[tl.tensor, tl.tensor]:
    """Return float32 `x[rows] @ w[first_row : first_row + BLOCK_N].T` over a range of K steps.

    The second result is the same for `second_weights`, so that gate and up share each load of `x`.
    Their rows start `second_offset` later. If their pointers are None, that result means nothing.
    With SECOND_INPUT, they multiply a 16-bit `x` of their own, which follows the first in memory.
    """
    BLOCK_M: tl.constexpr = inputs.rows.shape[0]
    SLICE_K: tl.constexpr = config.SLICE_K
    SLICES_PER_STEP: tl.constexpr = config.BLOCK_K // SLICE_K
    X_DTYPE: tl.constexpr = inputs.value_ptr.dtype.element_ty
    # The elements of `x` in one slice. A uint8 holds two FP4 values.
    X_COLUMNS: tl.constexpr = SLICE_K // 2 if tl.uint8 == X_DTYPE else SLICE_K
    HAS_SECOND: tl.constexpr = second_weights.value_ptr is not None

    second_row = first_row + second_offset
    k_tiles = tl.cdiv(k, 128)
    columns = input_columns(X_COLUMNS, X_DTYPE, config)[None, :]
    if X_DTYPE.primitive_bitwidth == 8:
        # This equals `inputs.stride`, but the compiler can see that it is aligned.
        stride_x = k_tiles * (128 // SLICE_K * X_COLUMNS)
    else:
        stride_x = inputs.stride
    x_ptrs = inputs.value_ptr + inputs.rows[:, None].to(tl.int64) * stride_x + columns
    if config.SWAP:
        acc = tl.zeros((config.BLOCK_N, BLOCK_M), tl.float32)
    else:
        acc = tl.zeros((BLOCK_M, config.BLOCK_N), tl.float32)
    second_acc = acc
    largest = load_largest_exponents(weights, first_row, config)
    if HAS_SECOND:
        second_largest = load_largest_exponents(second_weights, second_row, config)

    # The compiler must see that the loop runs at least once. A path around it would write `acc`
    # while products may be in flight, and ptxas would answer by waiting after every `wgmma`.
    num_steps = tl.maximum(end_step - first_step, 1)
    # With the stages named here, Triton also prefetches the scales, not only the operands.
    for index in tl.range(0, num_steps, num_stages=config.STAGES):
        for part in tl.static_range(SLICES_PER_STEP):
            k_slice = (first_step + index) * SLICES_PER_STEP + part
            position = Position(first_row, k_tiles, k_slice)
            mask = inputs.live[:, None]
            if config.RAGGED_K:
                mask &= columns < k - k_slice * SLICE_K
            x = tl.load(x_ptrs + k_slice * X_COLUMNS, mask=mask, other=0.0)
            if inputs.scale_ptr is None:
                x_scales = None
            else:
                x_scales = load_input_scales(inputs, position, config)
            acc = accumulate(acc, x, x_scales, weights, largest, position, config)
            if HAS_SECOND:
                if SECOND_INPUT:
                    second_x_ptrs = x_ptrs + inputs.num_rows * stride_x
                    x = tl.load(second_x_ptrs + k_slice * X_COLUMNS, mask=mask, other=0.0)
                position = Position(second_row, k_tiles, k_slice)
                second_acc = accumulate(
                    second_acc, x, x_scales, second_weights, second_largest, position, config
                )
            if config.WAIT_EACH_STEP:
                acc = _wait_for(acc)
                if HAS_SECOND:
                    second_acc = _wait_for(second_acc)
    return (
        _apply_row_scales(acc, inputs, weights, first_row, config),
        _apply_row_scales(second_acc, inputs, second_weights, second_row, config),
    )


@triton.jit
def _wait_for(acc: tl.tensor) -> tl.tensor:
    """Make Triton wait for the product in `acc`, by using it. The assembler removes the copy."""
    return tl.inline_asm_elementwise(
        "mov.b32 $0, $1;", "=r,r", [acc], tl.float32, is_pure=True, pack=1
    )


@triton.jit
def _apply_row_scales(
    acc: tl.tensor, inputs: Inputs, weights: Weights, first_row: tl.tensor, config: TileConfig
) -> tl.tensor:
    """Apply the scales of whole rows of both operands, and return [BLOCK_M, BLOCK_N]."""
    if config.SWAP:
        acc = acc.T
    if weights.global_ptr is not None:
        ptrs = weights.global_ptr + first_row + tl.arange(0, config.BLOCK_N)
        acc = apply_global_scales(acc, ptrs, inputs.value_ptr.dtype.element_ty, config.FORMAT)
    if inputs.row_scale_ptr is not None:
        acc *= tl.load(inputs.row_scale_ptr + inputs.rows, mask=inputs.live, other=0.0)[:, None]
    return acc
