"""Activation quantizers. A row's scales depend on that row alone.

Rows are padded with zeros to whole tiles of 128. Block scales are `[k_tiles, num_rows, ...]`, so
that the scales of one K step lie together. With PLAIN, values are in the order of a checkpoint and
scales as b12x takes them: row-major for FP8, and swizzled as in `b12x.layout` for FP4.
"""

import triton
import triton.language as tl

from glowplug.jit.binary import Kernel


@triton.jit
def _divide(x: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """Divide by a broadcast value in three instructions, landing on ties as true division does."""
    inverse = tl.div_rn(tl.full(divisor.shape, 1.0, tl.float32), divisor)
    quotient = x * inverse
    divisor, inverse = tl.broadcast_to(divisor, x.shape), tl.broadcast_to(inverse, x.shape)
    return tl.fma(tl.fma(-quotient, divisor, x), inverse, quotient)


@triton.jit
def _positive(scale: tl.tensor) -> tl.tensor:
    return tl.maximum(scale, 1.1754943508222875e-38)  # The smallest normal float32.


@triton.jit
def _to_e4m3(x: tl.tensor) -> tl.tensor:
    """Round once. On SM89, Triton's own cast first truncates to float16."""
    codes = tl.inline_asm_elementwise(
        """{ .reg .b16 a, b; cvt.rn.satfinite.e4m3x2.f32 a, $2, $1;
        cvt.rn.satfinite.e4m3x2.f32 b, $4, $3; mov.b32 $0, {a, b}; }""",
        "=r,r,r,r,r",
        [x],
        tl.uint8,
        is_pure=True,
        pack=4,
    )
    return codes.to(tl.float8e4nv, bitcast=True)


@triton.jit
def store_fp8_tile(
    x: tl.tensor,
    out_ptr: tl.tensor,
    scale_ptrs: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    tile: tl.tensor,
    width: tl.tensor,
    WGMMA_ORDER: tl.constexpr,
) -> None:
    """Quantize float32 `x: [rows, 128]` into column tile `tile` of `out: [num_rows, width]`."""
    scale = _positive(tl.div_rn(tl.max(tl.abs(x), 1), 448.0))
    tl.store(scale_ptrs, scale, live)
    at = rows[:, None].to(tl.int64) * width + (tile * 128 + tl.arange(0, 128))[None, :]
    values = _to_e4m3(_divide(x, scale[:, None]))
    if WGMMA_ORDER:
        # Columns go in the order that `layout.TiledLayout` gives the weights.
        values = values.reshape(x.shape[0], 8, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(x.shape)
    tl.store(out_ptr + at, values, live[:, None])


@triton.jit
def _load_rows(
    x_ptr: tl.tensor, rows: tl.tensor, live: tl.tensor, columns: tl.tensor, k: tl.tensor,
    stride_x: tl.tensor,
) -> tl.tensor:  # fmt: skip
    at = rows[:, None].to(tl.int64) * stride_x + columns[None, :]
    return tl.load(x_ptr + at, live[:, None] & (columns < k)[None, :], other=0.0).to(tl.float32)


@triton.jit
def quantize_fp8(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    num_rows: tl.int32,
    k: tl.int32,
    stride_x: tl.int64,
    WGMMA_ORDER: tl.constexpr,
    PLAIN: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """One float32 scale per 128 values. Grid: (row blocks * k_tiles,)."""
    k_tiles = tl.cdiv(k, 128)
    tile = tl.program_id(0) % k_tiles
    rows = tl.program_id(0) // k_tiles * ROWS + tl.arange(0, ROWS)
    live = rows < num_rows
    x = _load_rows(x_ptr, rows, live, tile * 128 + tl.arange(0, 128), k, stride_x)
    if PLAIN:
        at = rows * k_tiles + tile
    else:
        at = tile * num_rows + rows
    store_fp8_tile(x, out_ptr, scale_ptr + at, rows, live, tile, k_tiles * 128, WGMMA_ORDER)


@triton.jit
def _round_to_e2m1(size: tl.tensor) -> tl.tensor:
    """Round magnitudes, ties to even, by adding a number whose last bit is worth one step."""
    size = tl.minimum(size, 6.0)
    binade = tl.maximum(size, 1.0).to(tl.uint32, bitcast=True) & 0x7F800000
    big = (binade + (22 << 23)).to(tl.float32, bitcast=True)
    return size + big - big


@triton.jit
def quantize_nvfp4(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    row_scale_ptr: tl.tensor,
    input_scale_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    num_rows: tl.int32,
    k: tl.int32,
    stride_x: tl.int64,
    stride_ids: tl.int32,
    num_experts: tl.int32,
    PLAIN: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """An E4M3 scale per 16 values, under `row_scale: [num_rows]`. Grid: (row blocks, splits of K).

    The row scale is `input_scale`, indexed by `ids` if given, or else comes from the row's maximum.
    Without `scale_ptr` the format is emulated: `out` gets value * scale, exact in 16 bits.
    """
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live = rows < num_rows
    if input_scale_ptr is None:
        largest = tl.zeros((ROWS, BLOCK), tl.float32)
        for start in range(0, k, BLOCK):
            x = _load_rows(x_ptr, rows, live, start + tl.arange(0, BLOCK), k, stride_x)
            largest = tl.maximum(largest, tl.abs(x))
        row_scale = tl.div_rn(tl.max(largest, 1), 2688.0)
    elif ids_ptr is None:
        row_scale = tl.broadcast_to(tl.load(input_scale_ptr), (ROWS,))
    else:
        expert = tl.load(ids_ptr + rows * stride_ids, live, other=-1)
        row_scale = tl.load(input_scale_ptr + expert, (expert >= 0) & (expert < num_experts), 1.0)
    row_scale = _positive(row_scale)
    tl.store(row_scale_ptr + rows, row_scale, live & (tl.program_id(1) == 0))

    GROUPS: tl.constexpr = BLOCK // 16
    width = tl.cdiv(k, 128) * 128
    starts = rows[:, None].to(tl.int64) * width
    for block in range(tl.program_id(1), tl.cdiv(width, BLOCK), tl.num_programs(1)):
        columns = block * BLOCK + tl.arange(0, BLOCK)
        x = _load_rows(x_ptr, rows, live, columns, k, stride_x).reshape(ROWS, GROUPS, 16)
        # No code stands for NaN, so the scale must. A float maximum would drop it.
        peak = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 2).to(tl.float32, bitcast=True)
        scale = _to_e4m3(tl.div_rn(peak, 6.0 * row_scale[:, None]))
        step = scale.to(tl.float32) * row_scale[:, None]
        # A group whose scale is zero is divided by a huge number, so that its codes are zero too.
        size = _round_to_e2m1(
            _divide(tl.abs(x), tl.where(step > 0, _positive(step), 1e37)[:, :, None])
        )
        if scale_ptr is None:
            value = tl.where(x < 0, -size, size) * scale.to(tl.float32)[:, :, None]
            value = value.reshape(ROWS, BLOCK).to(out_ptr.dtype.element_ty)
            tl.store(out_ptr + starts + columns, value, live[:, None] & (columns < width))
        else:
            # Scaled down to float32's least exponents, a magnitude's top bits are its code.
            code = (size * 1.1754943508222875e-38).to(tl.uint32, bitcast=True) >> 22
            code |= x.to(tl.uint32, bitcast=True) >> 28 & 8
            nibble = tl.arange(0, 8)
            if not PLAIN:
                # Nibbles go in the order that `layout.TiledLayout` gives the weights.
                nibble = nibble // 2 + nibble % 2 * 4
            words = tl.sum(code.reshape(ROWS, BLOCK // 8, 8) << (nibble * 4).to(tl.uint32), 2)
            word = block * (BLOCK // 8) + tl.arange(0, BLOCK // 8)
            word_ptr = out_ptr.to(tl.pointer_type(tl.uint32))
            tl.store(word_ptr + (starts >> 3) + word, words, live[:, None] & (word < width // 8))
            group = block * GROUPS + tl.arange(0, GROUPS)
            row = rows[:, None]
            if PLAIN:
                at = (row // 128 * (width // 64) + group // 4) * 512
                at += row % 32 * 16 + row % 128 // 32 * 4 + group % 4
            else:
                at = (group // 8 * num_rows + row) * 8 + group % 8
            tl.store(scale_ptr + at, scale, live[:, None] & (group < width // 16))


QUANTIZE_FP8 = Kernel(quantize_fp8, multiples={"k": 8, "stride_x": 8})
QUANTIZE_NVFP4 = Kernel(quantize_nvfp4, multiples={"k": 16, "stride_x": 8}, unaligned=("ids_ptr",))
