"""Turn packed weights into 16-bit ones, in registers and without rounding.

Values lie as in a checkpoint, or with WGMMA_ORDER as `backends/wgmma_order.py` describes.

Decoding moves a code's bits under the exponent of a 16-bit float, which gives its value times a
small power of two. One multiplication by a "factor" then undoes that power and applies the block
scale. Where the 16-bit range is too small for that, the factor leaves out a constant, the
"remainder", which is applied in float32 after the main loop.
"""

import triton
import triton.language as tl


@triton.jit
def scale_pair(pair: tl.tensor, scale: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Multiply both 16-bit floats of a word by `scale` in one instruction; return (low, high)."""
    if scale.dtype == tl.bfloat16:
        # SM89 has no bf16 multiply, so use a multiply-add that adds minus zero.
        return tl.inline_asm_elementwise(
            """{ .reg .b32 s, z; mov.b32 s, {$3, $3}; mov.b32 z, 0x80008000;
            fma.rn.bf16x2 s, $2, s, z; mov.b32 {$0, $1}, s; }""",
            "=h,=h,r,h",
            [pair, scale],
            (tl.bfloat16, tl.bfloat16),
            is_pure=True,
            pack=1,
        )
    else:
        return tl.inline_asm_elementwise(
            "{ .reg .b32 s; mov.b32 s, {$3, $3}; mul.rn.f16x2 s, $2, s; mov.b32 {$0, $1}, s; }",
            "=h,=h,r,h",
            [pair, scale],
            (tl.float16, tl.float16),
            is_pure=True,
            pack=1,
        )


@triton.jit
def _fp4_pair(
    words: tl.tensor, scale: tl.tensor, BYTE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Decode the low and the high nibble of one byte of each word.

    With its sign in the sign bit and its other three bits astride the exponent's low end, an E2M1
    code reads as its value times 2**-126 in bf16 or 2**-14 in fp16. 0.5 becomes a subnormal.
    """
    # Each half of the result gets a byte that has its nibble on top, under 8 copies of the sign.
    # Selectors 0 to 3 pick a byte of the first word, 4 to 7 of the second, and 8 more its sign.
    SELECTORS: tl.constexpr = 0xC480 + 0x1111 * BYTE
    pair = tl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, $3;",
        "=r,r,r,r",
        [words << 4, words, tl.full(words.shape, SELECTORS, tl.uint32)],
        tl.uint32,
        is_pure=True,
        pack=1,
    )
    # Each mask covers both halves of a word.
    SIGNS: tl.constexpr = 0x80008000
    BF16_MAGNITUDES: tl.constexpr = 0x01C001C0
    FP16_MAGNITUDES: tl.constexpr = 0x0E000E00
    if scale.dtype == tl.bfloat16:
        pair = (pair << 2) & (SIGNS | BF16_MAGNITUDES)
    else:
        pair = (pair << 5) & (SIGNS | FP16_MAGNITUDES)
    return scale_pair(pair, scale)


@triton.jit
def repeat_columns(values: tl.tensor, TIMES: tl.constexpr) -> tl.tensor:
    """Repeat each column, as `torch.repeat_interleave` does."""
    ROWS: tl.constexpr = values.shape[0]
    COLUMNS: tl.constexpr = values.shape[1]
    repeated = tl.broadcast_to(values[:, :, None], (ROWS, COLUMNS, TIMES))
    return repeated.reshape(ROWS, COLUMNS * TIMES)


@triton.jit
def nvfp4_factors(scales: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Turn E4M3 scales into the factors with which `decode_fp4` gives value * scale / 2**8.

    The product has at most six significant bits and stays in range, so it is exact.
    """
    if tl.bfloat16 == DTYPE:
        return (scales.to(tl.float16).to(tl.float32) * 2.0 ** (126 - 8)).to(tl.bfloat16)
    else:
        return scales.to(tl.float16) * 2.0 ** (14 - 8)


@triton.jit
def nvfp4_remainder(global_scales: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Apply what `nvfp4_factors` left out. With packed activations, nothing was decoded."""
    if DTYPE.primitive_bitwidth == 16:
        global_scales *= 2.0**8
    return global_scales


@triton.jit
def mx_factors(
    exponents: tl.tensor, largest: tl.tensor, DTYPE: tl.constexpr, FP4: tl.constexpr
) -> tl.tensor:
    """Turn E8M0 scales into the factors that decoding takes. `largest` is each row's largest.

    The row's largest scale becomes `2 ** TOP`. One that is too small for DTYPE becomes zero.
    """
    IS_BF16: tl.constexpr = tl.bfloat16 == DTYPE
    BIAS: tl.constexpr = 127 if IS_BF16 else 15
    FRACTION_BITS: tl.constexpr = 7 if IS_BF16 else 10
    # In bf16, FP4 codes read as value * 2**-126 and FP8 codes as value * 2**-120.
    BF16_TOP: tl.constexpr = 126 if FP4 else 120
    # In float16, the largest factor that keeps every weight in range leaves most room below it.
    FP16_TOP: tl.constexpr = 15 if FP4 else 7
    TOP: tl.constexpr = BF16_TOP if IS_BF16 else FP16_TOP
    biased = tl.maximum(exponents.to(tl.int32) + (BIAS + TOP - largest), 0)
    return (biased << FRACTION_BITS).to(tl.int16).to(DTYPE, bitcast=True)


@triton.jit
def mx_remainder(top_scales: tl.tensor, DTYPE: tl.constexpr, FP4: tl.constexpr) -> tl.tensor:
    """Apply what `mx_factors` left out: in float16, it makes weights 2 or 2**7 times too large."""
    if tl.float16 == DTYPE:
        top_scales *= 2.0**-1 if FP4 else 2.0**-7
    return top_scales


@triton.jit
def decode_fp4(words: tl.tensor, factors: tl.tensor, WGMMA_ORDER: tl.constexpr) -> tl.tensor:
    """words: uint32 [N, K / 8]; factors: [N, K / 16] or [N, K / 32] -> [N, K] in their dtype."""
    N: tl.constexpr = words.shape[0]
    K: tl.constexpr = words.shape[1] * 8
    if WGMMA_ORDER and factors.shape[1] == K // 16:
        # In this order, the first four weights of a word and the last four have different scales.
        first, second = factors.reshape(N, K // 32, 2).split()
        first = repeat_columns(first, 4)
        second = repeat_columns(second, 4)
    else:
        first = repeat_columns(factors, words.shape[1] // factors.shape[1])
        second = first
    w0, w1 = _fp4_pair(words, first, BYTE=0)
    w2, w3 = _fp4_pair(words, first, BYTE=1)
    w4, w5 = _fp4_pair(words, second, BYTE=2)
    w6, w7 = _fp4_pair(words, second, BYTE=3)
    return join_weights((w0, w1, w2, w3, w4, w5, w6, w7), WGMMA_ORDER)


@triton.jit
def join_weights(decoded: tl.tuple, WGMMA_ORDER: tl.constexpr) -> tl.tensor:
    """Turn the eight weights of each word, as eight tensors `[N, K / 8]`, into `[N, K]`."""
    w0, w1, w2, w3, w4, w5, w6, w7 = decoded
    N: tl.constexpr = w0.shape[0]
    K: tl.constexpr = w0.shape[1] * 8
    # Each join adds a last axis, so this nesting gives the order w0, w1, ..., w7.
    even = tl.join(tl.join(w0, w4), tl.join(w2, w6))
    odd = tl.join(tl.join(w1, w5), tl.join(w3, w7))
    weights = tl.join(even, odd)
    if WGMMA_ORDER:
        # This only renames registers: each thread already holds what `wgmma` wants from it.
        weights = weights.reshape(N, K // 32, 4, 4, 2).permute(0, 1, 3, 2, 4)
    return weights.reshape(N, K)


@triton.jit
def decode_fp8(
    values: tl.tensor, factors: tl.tensor, DTYPE: tl.constexpr, WGMMA_ORDER: tl.constexpr
) -> tl.tensor:
    """values: E4M3 [N, K] -> the same in DTYPE, times `factors` from `mx_factors` if given."""
    N: tl.constexpr = values.shape[0]
    K: tl.constexpr = values.shape[1]
    MX_GROUP: tl.constexpr = 32
    if tl.float16 == DTYPE:
        weights = values.to(DTYPE)
        if factors is not None:
            weights *= repeat_columns(factors, MX_GROUP)
    elif factors is None:
        # The hardware's conversion to bf16 is too slow to keep up with memory. Instead, extend each
        # byte's sign, move the rest under the exponent, and multiply by 2**120 to fix the bias.
        # No bit passes between bytes, so it does not matter which four share a register.
        weights = tl.inline_asm_elementwise(
            """{ .reg .b32 a, b, s, z; mov.b32 s, 0x7B807B80; mov.b32 z, 0x80008000;
            prmt.b32 a, $2, $2, 0x9180; shl.b32 a, a, 4; and.b32 a, a, 0x87F087F0;
            prmt.b32 b, $2, $2, 0xB3A2; shl.b32 b, b, 4; and.b32 b, b, 0x87F087F0;
            fma.rn.bf16x2 $0, a, s, z; fma.rn.bf16x2 $1, b, s, z; }""",
            "=r,=r,r",
            [values.to(tl.uint8, bitcast=True)],
            tl.bfloat16,
            is_pure=True,
            pack=4,
        )
    else:
        # The same, with the factors in place of 2**120.
        weights = tl.inline_asm_elementwise(
            """{ .reg .b32 a, b, z; mov.b32 z, 0x80008000;
            prmt.b32 a, $2, $2, 0x9180; shl.b32 a, a, 4; and.b32 a, a, 0x87F087F0;
            prmt.b32 b, $2, $2, 0xB3A2; shl.b32 b, b, 4; and.b32 b, b, 0x87F087F0;
            fma.rn.bf16x2 a, a, $3, z; fma.rn.bf16x2 $1, b, $4, z; mov.b32 $0, a; }""",
            "=r,=r,r,r,r",
            [values.to(tl.uint8, bitcast=True), repeat_columns(factors, MX_GROUP)],
            tl.bfloat16,
            is_pure=True,
            pack=4,
        )
    if WGMMA_ORDER:
        # As in `decode_fp4`, this only renames registers.
        weights = weights.reshape(N, K // 16, 4, 2, 2).permute(0, 1, 3, 2, 4).reshape(N, K)
    return weights
