"""Turn INT4 weights into 16-bit ones, in registers. `int4_layout.py` is the other side.

A code that is put in the low bits of a "base", 128 in bfloat16 or 1024 in float16, reads as the
base plus the code. Adding the group's "offset", minus the base and the zero point, then leaves
`code - zero point` with no rounding. The product with the scale is rounded to 16 bits, as the
producers round it. Each instruction works on two weights.
"""

import triton
import triton.language as tl

from glowplug.backends.triton.kernels.addresses import TileConfig, Weights
from glowplug.backends.triton.kernels.decode import join_weights, repeat_columns, scale_pair


@triton.jit
def load_layout_hint(weights: Weights) -> tl.tensor:
    """Load any one byte, as `[1, 1]`. `decode_int4` says why."""
    return tl.load(weights.value_ptr + tl.arange(0, 1)[:, None]).to(tl.uint32)


@triton.jit
def decode_int4(
    words: tl.tensor, groups: tl.tensor, hint: tl.tensor, DTYPE: tl.constexpr, config: TileConfig
) -> tl.tensor:
    """words: uint32 [N, K / 8]; groups: uint32 [N, groups] -> [N, K] in DTYPE.

    In either order of K, a word's weights lie within 32 columns, and so within one group.
    """
    WORDS_PER_GROUP: tl.constexpr = words.shape[1] // groups.shape[1]
    MINUS_BASE: tl.constexpr = 0xC300C300 if tl.bfloat16 == DTYPE else 0xE400E400
    BOTH_HALVES: tl.constexpr = 0x00010001
    # Triton gives each thread of `mma.sync` whole words to decode only if they depend on a load of
    # bytes. This copy makes it seem so. The assembler removes both the copy and the load.
    words = tl.inline_asm_elementwise(
        "mov.b32 $0, $1;", "=r,r,r", [words, hint], tl.uint32, is_pure=True, pack=1
    )
    if config.ZERO_POINTS:
        offsets = repeat_columns((groups & 0xF) * BOTH_HALVES + MINUS_BASE, WORDS_PER_GROUP)
    else:
        offsets = tl.full(words.shape, 8 * BOTH_HALVES + MINUS_BASE, tl.uint32)
    # This rounds away the zero point in a scale's lowest bits.
    factors = repeat_columns(groups.to(tl.float32, bitcast=True).to(DTYPE), WORDS_PER_GROUP)
    w0, w1 = _decode_pair(words, offsets, factors)
    w2, w3 = _decode_pair(words >> 4, offsets, factors)
    w4, w5 = _decode_pair(words >> 8, offsets, factors)
    w6, w7 = _decode_pair(words >> 12, offsets, factors)
    return join_weights((w0, w1, w2, w3, w4, w5, w6, w7), config.WGMMA_ORDER)


@triton.jit
def _decode_pair(
    words: tl.tensor, offsets: tl.tensor, factors: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Decode the lowest nibble of both halves of each word."""
    # `lop3` with the table 0xEA is `a & b | c`. SM89 has no bf16 add, so multiply by 1 and add.
    BF16_CODE: tl.constexpr = """{ .reg .b32 a, one; mov.b32 one, 0x3F803F80;
        lop3.b32 a, $1, 0x000F000F, 0x43004300, 0xEA; fma.rn.bf16x2 $0, a, one, $2; }"""
    FP16_CODE: tl.constexpr = """{ .reg .b32 a;
        lop3.b32 a, $1, 0x000F000F, 0x64006400, 0xEA; add.rn.f16x2 $0, a, $2; }"""
    pair = tl.inline_asm_elementwise(
        BF16_CODE if factors.dtype == tl.bfloat16 else FP16_CODE,
        "=r,r,r",
        [words, offsets],
        tl.uint32,
        is_pure=True,
        pack=1,
    )
    return scale_pair(pair, factors)
