"""The main loop that GEMM and MoE share. `loaders.py` has what differs between formats."""

import triton
import triton.language as tl

from glowplug.backends.triton.kernels.dependent import prefetch_to_l2
from glowplug.backends.triton.kernels.loaders import (
    Inputs,
    Position,
    TileConfig,
    Weights,
    accumulate,
    load_input_scales,
    restore_global_scales,
    tile_bytes,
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
) -> tuple[tl.tensor, tl.tensor]:
    """Return float32 `x[rows] @ w[first_row : first_row + BLOCK_N].T` over a range of K steps.

    The second result is the same for `second_weights`, so that gate and up share each load of `x`.
    Their rows start `second_offset` later. If their pointers are None, that result means nothing.
    """
    BLOCK_M: tl.constexpr = inputs.rows.shape[0]
    BLOCK_K: tl.constexpr = config.BLOCK_K
    STEPS_PER_TILE: tl.constexpr = 128 // BLOCK_K
    X_DTYPE: tl.constexpr = inputs.value_ptr.dtype.element_ty
    # The elements of `x` in one step. A uint8 holds two FP4 values.
    X_COLUMNS: tl.constexpr = BLOCK_K // 2 if tl.uint8 == X_DTYPE else BLOCK_K
    HAS_SECOND: tl.constexpr = second_weights.value_ptr is not None

    second_row = first_row + second_offset
    k_tiles = tl.cdiv(k, 128)
    columns = tl.arange(0, X_COLUMNS)[None, :]
    if X_DTYPE.primitive_bitwidth == 8:
        # This equals `inputs.stride`, but the compiler can see that it is aligned.
        stride_x = k_tiles * (STEPS_PER_TILE * X_COLUMNS)
    else:
        stride_x = inputs.stride
    x_ptrs = inputs.value_ptr + inputs.rows[:, None].to(tl.int64) * stride_x + columns
    if config.SWAP:
        acc = tl.zeros((config.BLOCK_N, BLOCK_M), tl.float32)
    else:
        acc = tl.zeros((BLOCK_M, config.BLOCK_N), tl.float32)
    second_acc = acc

    # The compiler must see that the loop runs at least once. A path around it would write `acc`
    # while products may be in flight, and ptxas would answer by waiting after every `wgmma`.
    num_steps = tl.maximum(end_step - first_step, 1)
    # With the stages named here, Triton also prefetches the scales, not only the operands.
    for index in tl.range(0, num_steps, num_stages=config.STAGES):
        step = first_step + index
        mask = inputs.live[:, None]
        if config.RAGGED_K:
            mask &= columns < k - step * BLOCK_K
        x = tl.load(x_ptrs + step * X_COLUMNS, mask=mask, other=0.0)
        if inputs.scale_ptr is None:
            x_scales = None
        else:
            x_scales = load_input_scales(inputs, step, config)
        position = Position(first_row, k_tiles, step)
        acc = accumulate(acc, x, x_scales, weights, position, config)
        if HAS_SECOND:
            position = Position(second_row, k_tiles, step)
            second_acc = accumulate(second_acc, x, x_scales, second_weights, position, config)
        if config.WAIT_EACH_STEP:
            acc = _wait_for(acc)
            if HAS_SECOND:
                second_acc = _wait_for(second_acc)
    return (
        _apply_row_scales(acc, inputs, weights, first_row, config),
        _apply_row_scales(second_acc, inputs, second_weights, second_row, config),
    )


@triton.jit
def prefetch_weights(
    weights: Weights,
    first_row: tl.tensor,
    k: tl.tensor,
    first_step: tl.tensor,
    end_step: tl.tensor,
    config: TileConfig,
    PDL: tl.constexpr,
) -> None:
    """Start to fetch into L2 what `multiply` reads first, and the row scales that it reads last.

    This is safe before `wait_for_inputs`. `first_row` must be a row of the matrix.
    """
    if PDL:
        STEPS_PER_TILE: tl.constexpr = 128 // config.BLOCK_K
        PROGRAMS_PER_PANEL: tl.constexpr = 128 // config.BLOCK_N
        FLOAT32_BYTES: tl.constexpr = 4
        # As many steps as the pipeline holds. Once those are under way, it loads ahead by itself.
        end_step = tl.minimum(end_step, first_step + config.STAGES)
        num_tiles = tl.cdiv(end_step, STEPS_PER_TILE) - first_step // STEPS_PER_TILE
        first_tile = (first_row // 128).to(tl.int64) * tl.cdiv(k, 128)
        first_tile += first_step // STEPS_PER_TILE
        value_bytes, scale_bytes = tile_bytes(config)

        # A panel's tiles are contiguous, but one program's rows of them are not. So the programs
        # of a panel, which run together, each fetch an equal share of the whole range.
        share = num_tiles * (value_bytes // PROGRAMS_PER_PANEL)
        start = first_tile * value_bytes + first_row % 128 // config.BLOCK_N * share
        _prefetch(weights.value_ptr, start, share)
        if weights.scale_ptr is not None:
            _prefetch(weights.scale_ptr, first_tile * scale_bytes, num_tiles * scale_bytes)
        if weights.global_ptr is not None:
            _prefetch(weights.global_ptr, first_row * FLOAT32_BYTES, config.BLOCK_N * FLOAT32_BYTES)


@triton.jit
def _prefetch(ptr: tl.tensor, first_byte: tl.tensor, num_bytes: tl.tensor) -> None:
    """Prefetch a range that is known to lie within its tensor, which is aligned."""
    UNIT: tl.constexpr = 16
    # Only whole units are fetched, and a few scales may not span one.
    start = first_byte & -UNIT
    end = first_byte + num_bytes
    prefetch_to_l2(ptr, start, end - start, tensor_bytes=end, PDL=True)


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
        scales = tl.load(weights.global_ptr + first_row + tl.arange(0, config.BLOCK_N))
        scales = restore_global_scales(scales, inputs.value_ptr.dtype.element_ty, config.FORMAT)
        acc *= scales[None, :]
    if inputs.row_scale_ptr is not None:
        acc *= tl.load(inputs.row_scale_ptr + inputs.rows, mask=inputs.live, other=0.0)[:, None]
    return acc
