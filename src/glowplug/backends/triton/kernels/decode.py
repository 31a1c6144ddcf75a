"""Turn packed weights into 16-bit ones, in registers and without rounding.

The bit positions here are set by `layout.TiledLayout`.
"""

import triton
import triton.language as tl


@triton.jit
def _scale_pair(pair: tl.tensor, scale: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Multiply both 16-bit floats of a word by `scale` in one instruction; return (low, high)."""
    if scale.dtype == tl.bfloat16:
        # SM89 has no bf16 multiply, so add minus zero.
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
def _fp4_pair(words: tl.tensor, scale: tl.tensor, AT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Decode the nibbles at bits AT and AT + 16, where AT is 0 or 4.

    With its sign in the sign bit and its other three bits astride the exponent's low end, an E2M1
    code reads as its value times 2**-126 in bf16 or 2**-14 in fp16. 0.5 becomes a subnormal.
    """
    if scale.dtype == tl.bfloat16:
        # One multiply makes both shifted copies, and the mask keeps the wanted bits of each.
        pair = (words & (0x000F000F << AT)) * (0x1040 >> AT) & 0x81C081C0
    else:
        pair = (words << (12 - AT)) & 0x80008000 | (words << (9 - AT)) & 0x0E000E00
    return _scale_pair(pair, scale)


@triton.jit
def _repeat(values: tl.tensor, TIMES: tl.constexpr) -> tl.tensor:
    ROWS: tl.constexpr = values.shape[0]
    COLUMNS: tl.constexpr = values.shape[1]
    return tl.broadcast_to(values[:, :, None], (ROWS, COLUMNS, TIMES)).reshape(
        ROWS, COLUMNS * TIMES
    )


@triton.jit
def nvfp4_factors(scales: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Turn E4M3 scales into the factors with which `decode_fp4` gives value * scale / 256.

    The product has at most six significant bits and stays in range, so it is exact.
    """
    if tl.bfloat16 == DTYPE:
        return (scales.to(tl.float16).to(tl.float32) * 2.0**118).to(tl.bfloat16)
    else:
        return scales.to(tl.float16) * 64.0


@triton.jit
def mx_factors(exponents: tl.tensor, DTYPE: tl.constexpr, FP4: tl.constexpr) -> tl.tensor:
    """Turn relative exponents, 254 for a row's largest, into the factors that decoding takes.

    The largest factor keeps every value in range. `mx_remainder` is what they leave out.
    """
    if tl.bfloat16 == DTYPE:
        bits = tl.maximum(exponents.to(tl.int32) - (1 if FP4 else 7), 0) << 7
    else:
        bits = tl.maximum(exponents.to(tl.int32) - (224 if FP4 else 232), 0) << 10
    return bits.to(tl.int16).to(DTYPE, bitcast=True)


@triton.jit
def mx_remainder(top_scales: tl.tensor, DTYPE: tl.constexpr, FP4: tl.constexpr) -> tl.tensor:
    if tl.float16 == DTYPE:
        top_scales *= 0.5 if FP4 else 2.0**-7
    return top_scales


@triton.jit
def decode_fp4(words: tl.tensor, factors: tl.tensor, WGMMA_ORDER: tl.constexpr) -> tl.tensor:
    """words: uint32 [N, K / 8]; factors: [N, K / 16] or [N, K / 32] -> [N, K] in their dtype."""
    N: tl.constexpr = words.shape[0]
    K: tl.constexpr = words.shape[1] * 8
    if WGMMA_ORDER and factors.shape[1] == K // 16:
        first, second = factors.reshape(N, K // 32, 2).split()
        first, second = _repeat(first, 4), _repeat(second, 4)
    else:
        first = _repeat(factors, words.shape[1] // factors.shape[1])
        second = first
    w0, w1 = _fp4_pair(words, first, 0)
    w2, w3 = _fp4_pair(words, first, 4)
    w4, w5 = _fp4_pair(words >> 8, second, 0)
    w6, w7 = _fp4_pair(words >> 8, second, 4)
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
    if tl.float16 == DTYPE:
        weights = values.to(DTYPE)
        if factors is not None:
            weights *= _repeat(factors, 32)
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
        weights = tl.inline_asm_elementwise(
            """{ .reg .b32 a, b, z; mov.b32 z, 0x80008000;
            prmt.b32 a, $2, $2, 0x9180; shl.b32 a, a, 4; and.b32 a, a, 0x87F087F0;
            prmt.b32 b, $2, $2, 0xB3A2; shl.b32 b, b, 4; and.b32 b, b, 0x87F087F0;
            fma.rn.bf16x2 a, a, $3, z; fma.rn.bf16x2 $1, b, $4, z; mov.b32 $0, a; }""",
            "=r,=r,r,r,r",
            [values.to(tl.uint8, bitcast=True), _repeat(factors, 32)],
            tl.bfloat16,
            is_pure=True,
            pack=4,
        )
    if WGMMA_ORDER:
        weights = weights.reshape(N, K // 16, 4, 2, 2).permute(0, 1, 3, 2, 4).reshape(N, K)
    return weights
