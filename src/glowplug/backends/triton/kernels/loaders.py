"""The tile loaders: for each weight format, load one K step of weights and multiply by it.

Weights lie as `layout.TiledLayout` packs them: panels of 128 rows, each a run of 128 x 128 tiles.
Each format's codec names its `tile_loader`, and that name arrives here as FORMAT. To add a
loader, write its `_step_` function and list it in `accumulate` and `tile_bytes`.

A loader has up to two paths. With 8-bit elements in `x`, the tensor cores take the packed operands
as they are. With 16-bit elements, the weights are first decoded in registers.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from glowplug.backends.triton.kernels.decode import (
    decode_fp4,
    decode_fp8,
    mx_factors,
    mx_remainder,
    nvfp4_factors,
    nvfp4_remainder,
)


class Weights(NamedTuple):
    """A packed matrix: its values, block scales and row scales. Scales that it lacks are None."""

    value_ptr: tl.tensor
    scale_ptr: tl.tensor
    global_ptr: tl.tensor


class Inputs(NamedTuple):
    """The activations, and which of their rows a program multiplies.

    Packed activations are as `quantize.py` writes them. Scales that they lack are None.
    """

    value_ptr: tl.tensor
    scale_ptr: tl.tensor
    row_scale_ptr: tl.tensor
    stride: tl.tensor
    num_rows: tl.tensor
    # Both are [BLOCK_M]. A row that is not live counts as zero.
    rows: tl.tensor
    live: tl.tensor


class Position(NamedTuple):
    """Where in a matrix a step reads: at `first_row` and column `step * BLOCK_K`."""

    first_row: tl.tensor
    # The number of tiles in a panel.
    k_tiles: tl.tensor
    step: tl.tensor


class TileConfig(NamedTuple):
    """The constexprs of the main loop."""

    # The name of the tile loader.
    FORMAT: tl.constexpr
    # These two are the fields of the weights' `layout.TiledLayout`.
    WGMMA_ORDER: tl.constexpr
    ROW_SCALES: tl.constexpr
    # BLOCK_K does not divide K, so loads of activations need a mask along K.
    RAGGED_K: tl.constexpr
    BLOCK_N: tl.constexpr
    BLOCK_K: tl.constexpr
    # Make the weights the left operand, and the accumulator [BLOCK_N, BLOCK_M]. Only that operand
    # of `wgmma` may come from registers, and its side of an MMA is too tall for a few tokens.
    SWAP: tl.constexpr
    STAGES: tl.constexpr
    # Let no product run on into the next step: see `jit.toolchain.reuses_wgmma_registers`.
    WAIT_EACH_STEP: tl.constexpr
    # Multiply FP8 by FP8 with the block-scaled instruction, and scales that are all 1.
    UNIT_SCALES: tl.constexpr


@triton.jit
def accumulate(
    acc: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    weights: Weights,
    position: Position,
    config: TileConfig,
) -> tl.tensor:
    """Add the product of one K step to `acc`, with the loader that FORMAT names."""
    if config.FORMAT == "bf16":
        return _step_bf16(acc, x, weights, position, config)
    elif config.FORMAT == "fp8_channel":
        return _step_fp8_channel(acc, x, weights, position, config)
    elif config.FORMAT == "fp8_block":
        return _step_fp8_block(acc, x, x_scales, weights, position, config)
    elif config.FORMAT == "mxfp8":
        return _step_mxfp8(acc, x, x_scales, weights, position, config)
    elif config.FORMAT == "mxfp4":
        return _step_mxfp4(acc, x, x_scales, weights, position, config)
    elif config.FORMAT == "nvfp4":
        return _step_nvfp4(acc, x, x_scales, weights, position, config)
    else:
        tl.static_assert(False, "FORMAT names no tile loader")


@triton.jit
def load_input_scales(inputs: Inputs, step: tl.tensor, config: TileConfig) -> tl.tensor:
    """Load the block scales of packed activations for one K step."""
    STEPS_PER_TILE: tl.constexpr = 128 // config.BLOCK_K
    if config.FORMAT == "fp8_block":
        ptrs = inputs.scale_ptr + step // STEPS_PER_TILE * inputs.num_rows + inputs.rows
        return tl.load(ptrs, mask=inputs.live, other=0.0)
    elif config.FORMAT == "mxfp8" or config.FORMAT == "mxfp4":
        words = _load_input_scale_words(inputs, step, STEPS_PER_TILE, WORDS_PER_ROW=1)
        return _split_into_bytes(words)
    elif config.FORMAT == "nvfp4":
        words = _load_input_scale_words(inputs, step, STEPS_PER_TILE, WORDS_PER_ROW=2)
        return _split_into_bytes(words).to(tl.float8e4nv, bitcast=True)
    else:
        tl.static_assert(False, "FORMAT names no tile loader that takes block-scaled activations")


@triton.jit
def restore_global_scales(
    scales: tl.tensor, X_DTYPE: tl.constexpr, FORMAT: tl.constexpr
) -> tl.tensor:
    """Multiply the weights' row scales by whatever factor the loader left out of each weight."""
    if FORMAT == "fp8_channel":
        return scales
    elif FORMAT == "mxfp8":
        return mx_remainder(scales, X_DTYPE, FP4=False)
    elif FORMAT == "mxfp4":
        return mx_remainder(scales, X_DTYPE, FP4=True)
    elif FORMAT == "nvfp4":
        return nvfp4_remainder(scales, X_DTYPE)
    else:
        tl.static_assert(False, "FORMAT names no tile loader that has global scales")


@triton.jit
def tile_bytes(config: TileConfig) -> tuple[tl.tensor, tl.tensor]:
    """Return the bytes that a 128 x 128 tile takes in the values, and in the block scales."""
    if config.FORMAT == "bf16":
        value_bytes, scale_bytes = 128 * 256, 0
    elif config.FORMAT == "fp8_channel":
        value_bytes, scale_bytes = 128 * 128, 0
    elif config.FORMAT == "fp8_block":
        value_bytes, scale_bytes = 128 * 128, (128 * 4 if config.ROW_SCALES else 4)
    elif config.FORMAT == "mxfp8":
        value_bytes, scale_bytes = 128 * 128, 128 * 4
    elif config.FORMAT == "mxfp4":
        value_bytes, scale_bytes = 128 * 64, 128 * 4
    elif config.FORMAT == "nvfp4":
        value_bytes, scale_bytes = 128 * 64, 128 * 8
    else:
        tl.static_assert(False, "FORMAT names no tile loader")
    return value_bytes, scale_bytes


@triton.jit
def _step_bf16(
    acc: tl.tensor, x: tl.tensor, weights: Weights, position: Position, config: TileConfig
) -> tl.tensor:
    """Weights that are not quantized, in either 16-bit dtype."""
    w = _load_tile(weights.value_ptr, position, config, WIDTH=128)
    return _dot(x, w, acc, config.SWAP)


@triton.jit
def _step_fp8_channel(
    acc: tl.tensor, x: tl.tensor, weights: Weights, position: Position, config: TileConfig
) -> tl.tensor:
    """FP8 with one scale per row, which is applied after the loop."""
    w = _load_tile(weights.value_ptr, position, config, WIDTH=128)
    if x.dtype.primitive_bitwidth == 16:
        w = decode_fp8(w, None, x.dtype, config.WGMMA_ORDER)
        return _dot(x, w, acc, config.SWAP)
    elif config.WGMMA_ORDER:
        # Hopper's FP8 products keep only about 14 bits of a running sum, so end it each step.
        return acc + _dot_fp8(x, w, None, config)
    else:
        return _dot_fp8(x, w, acc, config)


@triton.jit
def _step_fp8_block(
    acc: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    weights: Weights,
    position: Position,
    config: TileConfig,
) -> tl.tensor:
    """FP8 with a float32 scale per tile, or with ROW_SCALES per row of a tile."""
    w = _load_tile(weights.value_ptr, position, config, WIDTH=128)
    STEPS_PER_TILE: tl.constexpr = 128 // config.BLOCK_K
    tile = _panel(position.first_row) * position.k_tiles + position.step // STEPS_PER_TILE
    if config.ROW_SCALES:
        first_scale_ptr = weights.scale_ptr + tile * 128 + _row_in_panel(position.first_row)
        scale = tl.load(first_scale_ptr + tl.arange(0, config.BLOCK_N))
        scale = _per_output(scale, config.SWAP)
    else:
        scale = tl.load(weights.scale_ptr + tile)
    if x.dtype.primitive_bitwidth == 8:
        scale *= _per_token(x_scales, config.SWAP)
        product = _dot_fp8(x, w, None, config)
    else:
        w = decode_fp8(w, None, x.dtype, config.WGMMA_ORDER)
        product = _dot(x, w, None, config.SWAP)
    return acc + product * scale


@triton.jit
def _step_mxfp8(
    acc: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    weights: Weights,
    position: Position,
    config: TileConfig,
) -> tl.tensor:
    """FP8 with a power of two per 32 weights."""
    exponents = _load_scale_bytes(weights, position, config, WORDS_PER_ROW=1)
    if x.dtype.primitive_bitwidth == 8:
        scales = _to_e8m0(exponents)
        w = _load_tile(weights.value_ptr, position, config, WIDTH=128)
        return _dot_scaled(x, x_scales, w, scales, acc, KIND="e4m3", SWAP=config.SWAP)
    else:
        factors = mx_factors(exponents, x.dtype, FP4=False)
        packed = _load_tile(weights.value_ptr, position, config, WIDTH=128)
        w = decode_fp8(packed, factors, x.dtype, config.WGMMA_ORDER)
        return _dot(x, w, acc, config.SWAP)


@triton.jit
def _step_mxfp4(
    acc: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    weights: Weights,
    position: Position,
    config: TileConfig,
) -> tl.tensor:
    """FP4 with a power of two per 32 weights."""
    if x.dtype.primitive_bitwidth == 8:
        scales = _to_e8m0(_load_scale_bytes(weights, position, config, WORDS_PER_ROW=1))
        w = _load_tile(weights.value_ptr, position, config, WIDTH=64)
        return _dot_scaled(x, x_scales, w, scales, acc, KIND="e2m1", SWAP=config.SWAP)
    else:
        if config.WGMMA_ORDER:
            exponents = _load_scale_bytes(weights, position, config, WORDS_PER_ROW=1)
        else:
            exponents = _load_exponents_twice(weights, position, config)
        factors = mx_factors(exponents, x.dtype, FP4=True)
        w = decode_fp4(_load_fp4_words(weights, position, config), factors, config.WGMMA_ORDER)
        return _dot(x, w, acc, config.SWAP)


@triton.jit
def _step_nvfp4(
    acc: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    weights: Weights,
    position: Position,
    config: TileConfig,
) -> tl.tensor:
    """FP4 with an E4M3 scale per 16 weights."""
    if x.dtype.primitive_bitwidth == 8:
        scales = _load_scale_bytes(weights, position, config, WORDS_PER_ROW=2)
        scales = scales.to(tl.float8e4nv, bitcast=True)
        w = _load_tile(weights.value_ptr, position, config, WIDTH=64)
        return _dot_scaled(x, x_scales, w, scales, acc, KIND="e2m1", SWAP=config.SWAP)
    else:
        scales = _load_tile(weights.scale_ptr, position, config, WIDTH=8)
        factors = nvfp4_factors(scales, x.dtype)
        w = decode_fp4(_load_fp4_words(weights, position, config), factors, config.WGMMA_ORDER)
        return _dot(x, w, acc, config.SWAP)


@triton.jit
def _panel(row: tl.tensor) -> tl.tensor:
    """`row // 128`. Triton's signed division would take more instructions."""
    return row >> 7


@triton.jit
def _row_in_panel(row: tl.tensor) -> tl.tensor:
    return row & 127


@triton.jit
def _step_offset(position: Position, BLOCK_K: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Where a step starts, in an array that has WIDTH elements for each row of a tile."""
    TILE_ROWS: tl.constexpr = 128
    STEPS_PER_TILE: tl.constexpr = 128 // BLOCK_K
    rows_before = _panel(position.first_row).to(tl.int64) * position.k_tiles * TILE_ROWS
    row_offset = (rows_before + _row_in_panel(position.first_row)) * WIDTH
    tile_offset = position.step // STEPS_PER_TILE * (TILE_ROWS * WIDTH)
    column_offset = position.step % STEPS_PER_TILE * (WIDTH // STEPS_PER_TILE)
    return row_offset + (tile_offset + column_offset)


@triton.jit
def _load_tile(
    ptr: tl.tensor, position: Position, config: TileConfig, WIDTH: tl.constexpr
) -> tl.tensor:
    """Load what belongs to [BLOCK_N, BLOCK_K] weights. WIDTH elements belong to 128 weights."""
    COLUMNS: tl.constexpr = WIDTH * config.BLOCK_K // 128
    ptr += _step_offset(position, config.BLOCK_K, WIDTH)
    offsets = tl.arange(0, config.BLOCK_N)[:, None] * WIDTH + tl.arange(0, COLUMNS)[None, :]
    return tl.load(ptr + offsets)


@triton.jit
def _load_fp4_words(weights: Weights, position: Position, config: TileConfig) -> tl.tensor:
    """Load FP4 weights as uint32, eight to a word."""
    word_ptr = weights.value_ptr.to(tl.pointer_type(tl.uint32))
    return _load_tile(word_ptr, position, config, WIDTH=16)


@triton.jit
def _load_scale_bytes(
    weights: Weights, position: Position, config: TileConfig, WORDS_PER_ROW: tl.constexpr
) -> tl.tensor:
    """Load one-byte scales as words: Triton prefetches only loads of 4 bytes or more per thread."""
    word_ptr = weights.scale_ptr.to(tl.pointer_type(tl.uint32))
    return _split_into_bytes(_load_tile(word_ptr, position, config, WIDTH=WORDS_PER_ROW))


@triton.jit
def _load_exponents_twice(weights: Weights, position: Position, config: TileConfig) -> tl.tensor:
    """Load the four MX exponents of each row as [BLOCK_N, 8], with each one repeated.

    Only a load of bytes makes Triton give each thread whole words of weights. Reading each byte
    twice makes the load large enough to be prefetched.
    """
    BLOCK_N: tl.constexpr = config.BLOCK_N
    row_offsets = _step_offset(position, config.BLOCK_K, WIDTH=4) + tl.arange(0, BLOCK_N) * 4
    columns = tl.arange(0, 8) % 4
    exponents = tl.load(weights.scale_ptr + row_offsets[:, None] + columns[None, :])
    return exponents.reshape(BLOCK_N, 2, 4).permute(0, 2, 1).reshape(BLOCK_N, 8)


@triton.jit
def _load_input_scale_words(
    inputs: Inputs, step: tl.tensor, STEPS_PER_TILE: tl.constexpr, WORDS_PER_ROW: tl.constexpr
) -> tl.tensor:
    """Load one step of the one-byte scales `[k_tiles, num_rows, 4 * WORDS_PER_ROW]` as words."""
    word_ptr = inputs.scale_ptr.to(tl.pointer_type(tl.uint32))
    tile_rows = step // STEPS_PER_TILE * inputs.num_rows + inputs.rows[:, None]
    offsets = tile_rows * WORDS_PER_ROW + step % STEPS_PER_TILE
    offsets += tl.arange(0, WORDS_PER_ROW // STEPS_PER_TILE)[None, :]
    return tl.load(word_ptr + offsets, mask=inputs.live[:, None], other=0)


@triton.jit
def _split_into_bytes(words: tl.tensor) -> tl.tensor:
    """uint32 [rows, n] -> uint8 [rows, 4 * n], lowest byte first."""
    even = tl.join(words, words >> 16)
    odd = tl.join(words >> 8, words >> 24)
    return tl.join(even, odd).to(tl.uint8).reshape(words.shape[0], words.shape[1] * 4)


@triton.jit
def _to_e8m0(exponents: tl.tensor) -> tl.tensor:
    """Turn the layout's exponents, 254 for a row's largest, into E8M0 scales of at most 1."""
    E8M0_BIAS: tl.constexpr = 127
    return (tl.maximum(exponents.to(tl.int32), E8M0_BIAS) - E8M0_BIAS).to(tl.uint8)


@triton.jit
def _dot(x: tl.tensor, w: tl.tensor, acc: tl.tensor, SWAP: tl.constexpr) -> tl.tensor:
    if SWAP:
        return tl.dot(w, x.T, acc)
    else:
        return tl.dot(x, w.T, acc)


@triton.jit
def _dot_fp8(x: tl.tensor, w: tl.tensor, acc: tl.tensor, config: TileConfig) -> tl.tensor:
    """Multiply FP8 operands that have no scales along K. Both ways give the same bits."""
    if config.UNIT_SCALES:
        E8M0_ONE: tl.constexpr = 127
        BLOCKS: tl.constexpr = config.BLOCK_K // 32
        x_scales = tl.full((x.shape[0], BLOCKS), E8M0_ONE, tl.uint8)
        w_scales = tl.full((config.BLOCK_N, BLOCKS), E8M0_ONE, tl.uint8)
        return _dot_scaled(x, x_scales, w, w_scales, acc, KIND="e4m3", SWAP=config.SWAP)
    else:
        return _dot(x, w, acc, config.SWAP)


@triton.jit
def _dot_scaled(
    x: tl.tensor,
    x_scales: tl.tensor,
    w: tl.tensor,
    w_scales: tl.tensor,
    acc: tl.tensor,
    KIND: tl.constexpr,
    SWAP: tl.constexpr,
) -> tl.tensor:
    if SWAP:
        return tl.dot_scaled(w, w_scales, KIND, x.T, x_scales, KIND, acc)
    else:
        return tl.dot_scaled(x, x_scales, KIND, w.T, w_scales, KIND, acc)


@triton.jit
def _per_token(values: tl.tensor, SWAP: tl.constexpr) -> tl.tensor:
    """Shape one value per token to broadcast over the accumulator."""
    if SWAP:
        return values[None, :]
    else:
        return values[:, None]


@triton.jit
def _per_output(values: tl.tensor, SWAP: tl.constexpr) -> tl.tensor:
    """Shape one value per row of weights to broadcast over the accumulator."""
    if SWAP:
        return values[:, None]
    else:
        return values[None, :]
