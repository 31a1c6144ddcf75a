"""The tile loaders: for each weight format, load one slice of K and multiply by it.

`addresses.py` knows where the weights lie, so a loader serves both layouts. Each format's codec
names its `tile_loader`, and that name arrives here as FORMAT. To add a loader, write its `_step_`
function and list it in `accumulate` and `tile_bytes`.

A loader has up to two paths. With 8-bit elements in `x`, the tensor cores take the packed operands
as they are. With 16-bit elements, the weights are first decoded in registers.
"""

import triton
import triton.language as tl

from glowplug.backends.triton.kernels.addresses import (
    Inputs,
    Position,
    TileConfig,
    Weights,
    load_group_words,
    load_input_scale_words,
    load_input_tile_scales,
    load_scale_bytes,
    load_scale_words,
    load_tile_scale,
    load_values,
)
from glowplug.backends.triton.kernels.decode import (
    decode_fp4,
    decode_fp8,
    mx_factors,
    mx_remainder,
    nvfp4_factors,
    nvfp4_remainder,
)
from glowplug.backends.triton.kernels.decode_int4 import decode_int4, load_layout_hint


@triton.jit
def accumulate(
    acc: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    weights: Weights,
    largest: tl.tensor,
    position: Position,
    config: TileConfig,
) -> tl.tensor:
    """Add the product of one slice to `acc`, with the loader that FORMAT names.

    `largest` is what `load_largest_exponents` gave for these rows.
    """
    if config.FORMAT == "bf16":
        return _step_bf16(acc, x, weights, position, config)
    elif config.FORMAT == "fp8_channel":
        return _step_fp8_channel(acc, x, weights, position, config)
    elif config.FORMAT == "fp8_block":
        return _step_fp8_block(acc, x, x_scales, weights, position, config)
    elif config.FORMAT == "mxfp8":
        return _step_mxfp8(acc, x, x_scales, weights, largest, position, config)
    elif config.FORMAT == "mxfp4":
        return _step_mxfp4(acc, x, x_scales, weights, largest, position, config)
    elif config.FORMAT == "nvfp4":
        return _step_nvfp4(acc, x, x_scales, weights, position, config)
    elif config.FORMAT == "int4":
        return _step_int4(acc, x, weights, largest, position, config)
    else:
        tl.static_assert(False, "FORMAT names no tile loader")


@triton.jit
def load_input_scales(inputs: Inputs, position: Position, config: TileConfig) -> tl.tensor:
    """Load the block scales of packed activations for one slice."""
    if config.FORMAT == "fp8_block":
        return load_input_tile_scales(inputs, position, config)
    elif config.FORMAT == "mxfp8" or config.FORMAT == "mxfp4":
        return load_input_scale_words(inputs, position, config, WORDS=1)
    elif config.FORMAT == "nvfp4":
        scales = load_input_scale_words(inputs, position, config, WORDS=2)
        return scales.to(tl.float8e4nv, bitcast=True)
    else:
        tl.static_assert(False, "FORMAT names no tile loader that takes block-scaled activations")


@triton.jit
def load_largest_exponents(weights: Weights, first_row: tl.tensor, config: TileConfig) -> tl.tensor:
    """Return the exponent of each row's largest MX scale, `[BLOCK_N, 1]`.

    INT4 gets what `load_layout_hint` gives, and other formats get 0.
    """
    FRACTION_BITS: tl.constexpr = 23
    if config.FORMAT == "mxfp8" or config.FORMAT == "mxfp4":
        scales = tl.load(weights.global_ptr + first_row + tl.arange(0, config.BLOCK_N)[:, None])
        return scales.to(tl.int32, bitcast=True) >> FRACTION_BITS
    elif config.FORMAT == "int4":
        return load_layout_hint(weights)
    else:
        return 0


@triton.jit
def apply_global_scales(
    acc: tl.tensor, scale_ptrs: tl.tensor, X_DTYPE: tl.constexpr, FORMAT: tl.constexpr
) -> tl.tensor:
    """Multiply `acc: [BLOCK_M, BLOCK_N]` by what the loader left out of each row of weights."""
    if FORMAT == "fp8_channel" or FORMAT == "int4":
        acc *= tl.load(scale_ptrs)[None, :]
    elif FORMAT == "mxfp8" or FORMAT == "mxfp4":
        # The tensor cores take the true scales. Only decoding divides them by the row's largest.
        if X_DTYPE.primitive_bitwidth == 16:
            acc *= mx_remainder(tl.load(scale_ptrs), X_DTYPE, FP4=FORMAT == "mxfp4")[None, :]
    elif FORMAT == "nvfp4":
        acc *= nvfp4_remainder(tl.load(scale_ptrs), X_DTYPE)[None, :]
    else:
        tl.static_assert(False, "FORMAT names no tile loader that has global scales")
    return acc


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
    elif config.FORMAT == "int4":
        value_bytes, scale_bytes = 128 * 64, 128 * 4 * (128 // config.GROUP)
    else:
        tl.static_assert(False, "FORMAT names no tile loader")
    return value_bytes, scale_bytes


@triton.jit
def _step_bf16(
    acc: tl.tensor, x: tl.tensor, weights: Weights, position: Position, config: TileConfig
) -> tl.tensor:
    """Weights that are not quantized, in either 16-bit dtype."""
    w = load_values(weights.value_ptr, position, config, WIDTH=128)
    return _dot(x, w, acc, config.SWAP)


@triton.jit
def _step_fp8_channel(
    acc: tl.tensor, x: tl.tensor, weights: Weights, position: Position, config: TileConfig
) -> tl.tensor:
    """FP8 with one scale per row, which is applied after the loop."""
    w = load_values(weights.value_ptr, position, config, WIDTH=128)
    if x.dtype.primitive_bitwidth == 16:
        w = decode_fp8(w, None, x.dtype, config.WGMMA_ORDER)
        return _dot_decoded(x, w, acc, config)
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
    w = load_values(weights.value_ptr, position, config, WIDTH=128)
    scale = load_tile_scale(weights, position, config)
    if config.ROW_SCALES:
        scale = _per_output(scale, config.SWAP)
    if x.dtype.primitive_bitwidth == 8:
        scale *= _per_token(x_scales, config.SWAP)
        product = _dot_fp8(x, w, None, config)
    else:
        w = decode_fp8(w, None, x.dtype, config.WGMMA_ORDER)
        product = _dot_decoded(x, w, None, config)
    return acc + product * scale


@triton.jit
def _step_mxfp8(
    acc: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    weights: Weights,
    largest: tl.tensor,
    position: Position,
    config: TileConfig,
) -> tl.tensor:
    """FP8 with a power of two per 32 weights."""
    exponents = load_scale_words(weights, position, config, WORDS=1)
    if x.dtype.primitive_bitwidth == 8:
        w = load_values(weights.value_ptr, position, config, WIDTH=128)
        return _dot_scaled(x, x_scales, w, exponents, acc, KIND="e4m3", SWAP=config.SWAP)
    else:
        factors = mx_factors(exponents, largest, x.dtype, FP4=False)
        packed = load_values(weights.value_ptr, position, config, WIDTH=128)
        w = decode_fp8(packed, factors, x.dtype, config.WGMMA_ORDER)
        return _dot_decoded(x, w, acc, config)


@triton.jit
def _step_mxfp4(
    acc: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    weights: Weights,
    largest: tl.tensor,
    position: Position,
    config: TileConfig,
) -> tl.tensor:
    """FP4 with a power of two per 32 weights."""
    if x.dtype.primitive_bitwidth == 8:
        scales = load_scale_words(weights, position, config, WORDS=1)
        w = load_values(weights.value_ptr, position, config, WIDTH=64)
        return _dot_scaled(x, x_scales, w, scales, acc, KIND="e2m1", SWAP=config.SWAP)
    else:
        if config.WGMMA_ORDER:
            exponents = load_scale_words(weights, position, config, WORDS=1)
        else:
            exponents = _load_exponents_twice(weights, position, config)
        factors = mx_factors(exponents, largest, x.dtype, FP4=True)
        w = decode_fp4(_load_4_bit_words(weights, position, config), factors, config.WGMMA_ORDER)
        return _dot_decoded(x, w, acc, config)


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
        scales = load_scale_words(weights, position, config, WORDS=2)
        scales = scales.to(tl.float8e4nv, bitcast=True)
        w = load_values(weights.value_ptr, position, config, WIDTH=64)
        return _dot_scaled(x, x_scales, w, scales, acc, KIND="e2m1", SWAP=config.SWAP)
    else:
        scales = load_scale_bytes(weights, position, config, WORDS=2, COLUMNS=config.SLICE_K // 16)
        factors = nvfp4_factors(scales, x.dtype)
        w = decode_fp4(_load_4_bit_words(weights, position, config), factors, config.WGMMA_ORDER)
        return _dot_decoded(x, w, acc, config)


@triton.jit
def _step_int4(
    acc: tl.tensor,
    x: tl.tensor,
    weights: Weights,
    hint: tl.tensor,
    position: Position,
    config: TileConfig,
) -> tl.tensor:
    """INT4 with a float32 scale, and perhaps a zero point, per GROUP weights."""
    groups = load_group_words(weights, position, config)
    words = _load_4_bit_words(weights, position, config)
    return _dot_decoded(x, decode_int4(words, groups, hint, x.dtype, config), acc, config)


@triton.jit
def _load_4_bit_words(weights: Weights, position: Position, config: TileConfig) -> tl.tensor:
    """Load 4-bit weights as uint32, eight to a word."""
    word_ptr = weights.value_ptr.to(tl.pointer_type(tl.uint32))
    return load_values(word_ptr, position, config, WIDTH=16)


@triton.jit
def _load_exponents_twice(weights: Weights, position: Position, config: TileConfig) -> tl.tensor:
    """Load the four MX exponents of each row as [BLOCK_N, 8], with each one repeated.

    Reading each byte twice makes a load of bytes large enough to be prefetched.
    """
    BLOCK_N: tl.constexpr = config.BLOCK_N
    exponents = load_scale_bytes(weights, position, config, WORDS=1, COLUMNS=8)
    return exponents.reshape(BLOCK_N, 2, 4).permute(0, 2, 1).reshape(BLOCK_N, 8)


@triton.jit
def _dot(x: tl.tensor, w: tl.tensor, acc: tl.tensor, SWAP: tl.constexpr) -> tl.tensor:
    if SWAP:
        return tl.dot(w, x.T, acc)
    else:
        return tl.dot(x, w.T, acc)


@triton.jit
def input_columns(COLUMNS: tl.constexpr, X_DTYPE: tl.constexpr, config: TileConfig) -> tl.tensor:
    """Return the columns of a slice of `x`, in the order in which the loader takes them.

    Fewer than 64 rows of weights cannot use `wgmma`, and `mma.sync` wants them in the order of
    their bytes. Any order of K gives the same sum, so `x` is then loaded in WGMMA_ORDER too.
    """
    DECODES: tl.constexpr = X_DTYPE.primitive_bitwidth == 16
    columns = tl.arange(0, COLUMNS)
    if DECODES and config.WGMMA_ORDER and config.BLOCK_N < 64:
        # Each of four words in a row holds every fourth pair of weights.
        IS_FP4: tl.constexpr = config.FORMAT == "nvfp4" or config.FORMAT == "mxfp4"
        PAIRS: tl.constexpr = 4 if IS_FP4 or config.FORMAT == "int4" else 2
        pair = columns // 2
        word = pair // PAIRS
        pair_in_k = word // 4 * (4 * PAIRS) + pair % PAIRS * 4 + word % 4
        columns = tl.max_contiguous(tl.multiple_of(pair_in_k * 2 + columns % 2, 2), 2)
    return columns


@triton.jit
def _dot_decoded(x: tl.tensor, w: tl.tensor, acc: tl.tensor, config: TileConfig) -> tl.tensor:
    """Multiply 16-bit activations, in the order of `input_columns`, by decoded weights."""
    if config.WGMMA_ORDER and config.BLOCK_N < 64:
        # This undoes the last step of decoding, so neither costs an instruction.
        IS_FP4: tl.constexpr = config.FORMAT == "nvfp4" or config.FORMAT == "mxfp4"
        PAIRS: tl.constexpr = 4 if IS_FP4 or config.FORMAT == "int4" else 2
        pairs = w.reshape(config.BLOCK_N, config.SLICE_K // (8 * PAIRS), PAIRS, 4, 2)
        w = pairs.permute(0, 1, 3, 2, 4).reshape(config.BLOCK_N, config.SLICE_K)
    return _dot(x, w, acc, config.SWAP)


@triton.jit
def _dot_fp8(x: tl.tensor, w: tl.tensor, acc: tl.tensor, config: TileConfig) -> tl.tensor:
    """Multiply FP8 operands that have no scales along K. Both ways give the same bits."""
    if config.UNIT_SCALES:
        E8M0_ONE: tl.constexpr = 127
        BLOCKS: tl.constexpr = config.SLICE_K // 32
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
