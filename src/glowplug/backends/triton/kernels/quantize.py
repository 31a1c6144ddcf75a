"""Activation quantizers. A row's scales depend on that row alone.

Rows are padded with zeros to whole tiles of 128. Block scales are `[k_tiles, num_rows, ...]`, so
that the scales of one K step lie together. With PLAIN, values are in the order of a checkpoint and
scales as b12x takes them: row-major for FP8, and swizzled as in `b12x.layout` for FP4.
"""

import triton
import triton.language as tl

from glowplug.jit.binary import Kernel


@triton.jit
def divide(x: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """Divide by a broadcast value in three instructions, landing on ties as true division does."""
    inverse = tl.div_rn(tl.full(divisor.shape, 1.0, tl.float32), divisor)
    quotient = x * inverse
    divisor, inverse = tl.broadcast_to(divisor, x.shape), tl.broadcast_to(inverse, x.shape)
    return tl.fma(tl.fma(-quotient, divisor, x), inverse, quotient)


@triton.jit
def saturating_divide(x: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """For a stored scale, under which a quotient may overflow and `divide` would give NaN."""
    limit = divisor * 448.0
    return divide(tl.where(x > limit, limit, tl.where(x < -limit, -limit, x)), divisor)


@triton.jit
def _positive(scale: tl.tensor) -> tl.tensor:
    return tl.maximum(scale, 1.1754943508222875e-38)  # The smallest normal float32.


@triton.jit
def to_e4m3(x: tl.tensor) -> tl.tensor:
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
def _store_fp8(
    x: tl.tensor, out_ptr: tl.tensor, rows: tl.tensor, live: tl.tensor, first: tl.tensor,
    width: tl.tensor, WGMMA_ORDER: tl.constexpr,
) -> None:  # fmt: skip
    values, columns = to_e4m3(x), first + tl.arange(0, x.shape[1])[None, :]
    if WGMMA_ORDER:
        # Columns go in the order that `layout.TiledLayout` gives the weights.
        values = values.reshape(x.shape[0], x.shape[1] // 16, 2, 4, 2)
        values = values.permute(0, 1, 3, 2, 4).reshape(x.shape)
    mask = live[:, None]
    if x.shape[1] > 128:
        mask &= columns < width
    tl.store(out_ptr + rows[:, None].to(tl.int64) * width + columns, values, mask)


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
    _store_fp8(divide(x, scale[:, None]), out_ptr, rows, live, tile * 128, width, WGMMA_ORDER)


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
def _store_fp4(
    x: tl.tensor, size: tl.tensor, out_ptr: tl.tensor, rows: tl.tensor, live: tl.tensor,
    first: tl.tensor, width: tl.tensor, PLAIN: tl.constexpr,
) -> None:  # fmt: skip
    """Store the E2M1 magnitudes `size: [rows, groups, group]` with the signs of `x`."""
    WORDS: tl.constexpr = x.shape[1] * x.shape[2] // 8
    # Scaled down to float32's least exponents, a magnitude's top bits are its code.
    code = (size * 1.1754943508222875e-38).to(tl.uint32, bitcast=True) >> 22
    code |= x.to(tl.uint32, bitcast=True) >> 28 & 8
    nibble = tl.arange(0, 8)
    if not PLAIN:
        # Nibbles go in the order that `layout.TiledLayout` gives the weights.
        nibble = nibble // 2 + nibble % 2 * 4
    words = tl.sum(code.reshape(x.shape[0], WORDS, 8) << (nibble * 4).to(tl.uint32), 2)
    word = first // 8 + tl.arange(0, WORDS)
    at = rows[:, None].to(tl.int64) * (width // 8) + word
    tl.store(
        out_ptr.to(tl.pointer_type(tl.uint32)) + at, words, live[:, None] & (word < width // 8)
    )


@triton.jit
def _store_rounded(
    values: tl.tensor, out_ptr: tl.tensor, rows: tl.tensor, live: tl.tensor, columns: tl.tensor,
    width: tl.tensor,
) -> None:  # fmt: skip
    if out_ptr.dtype.element_ty == tl.float16:
        # A finite value may have been rounded up past the largest that float16 holds.
        values = tl.where(values > 65504, 65504, tl.where(values < -65504, -65504, values))
    values = values.reshape(rows.shape[0], columns.shape[0]).to(out_ptr.dtype.element_ty)
    at = rows[:, None].to(tl.int64) * width + columns
    tl.store(out_ptr + at, values, live[:, None] & (columns < width))


@triton.jit
def _store_block_scales(
    scales: tl.tensor, scale_ptr: tl.tensor, rows: tl.tensor, live: tl.tensor, num_rows: tl.tensor,
    first: tl.tensor, width: tl.tensor, GROUP: tl.constexpr, PLAIN: tl.constexpr,
) -> None:  # fmt: skip
    PER_TILE: tl.constexpr = 128 // GROUP
    row, group = rows[:, None], first // GROUP + tl.arange(0, scales.shape[1])
    if PLAIN:
        at = (row // 128 * (width // GROUP // 4) + group // 4) * 512
        at += row % 32 * 16 + row % 128 // 32 * 4 + group % 4
    else:
        at = (group // PER_TILE * num_rows + row) * PER_TILE + group % PER_TILE
    tl.store(scale_ptr + at, scales, live[:, None] & (group < width // GROUP))


@triton.jit
def _peak_bits(x: tl.tensor) -> tl.tensor:
    """Each group's largest magnitude. A float maximum would drop NaN, which the scale must keep."""
    return tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 2)


@triton.jit
def quantize_rows(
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
    NVFP4: tl.constexpr,
    WGMMA_ORDER: tl.constexpr,
    PLAIN: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """FP8 or NVFP4 under `row_scale: [num_rows]`. Grid: (row blocks, splits of K).

    The row scale is `input_scale`, indexed by `ids` if given, or else comes from the row's maximum.
    NVFP4 without `scale_ptr` is emulated: `out` gets value * block scale, exact in 16 bits.
    """
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live = rows < num_rows
    if input_scale_ptr is None:
        largest = tl.zeros((ROWS, BLOCK), tl.float32)
        for start in range(0, k, BLOCK):
            x = _load_rows(x_ptr, rows, live, start + tl.arange(0, BLOCK), k, stride_x)
            largest = tl.maximum(largest, tl.abs(x))
        row_scale = tl.div_rn(tl.max(largest, 1), 2688.0 if NVFP4 else 448.0)
    elif ids_ptr is None:
        row_scale = tl.broadcast_to(tl.load(input_scale_ptr), (ROWS,))
    else:
        expert = tl.load(ids_ptr + rows * stride_ids, live, other=-1)
        row_scale = tl.load(input_scale_ptr + expert, (expert >= 0) & (expert < num_experts), 1.0)
    row_scale = _positive(row_scale)
    tl.store(row_scale_ptr + rows, row_scale, live & (tl.program_id(1) == 0))

    width = tl.cdiv(k, 128) * 128
    for block in range(tl.program_id(1), tl.cdiv(width, BLOCK), tl.num_programs(1)):
        first = block * BLOCK
        columns = first + tl.arange(0, BLOCK)
        flat = _load_rows(x_ptr, rows, live, columns, k, stride_x)
        if NVFP4:
            groups = flat.reshape(ROWS, BLOCK // 16, 16)
            peak = _peak_bits(groups).to(tl.float32, bitcast=True)
            scale = to_e4m3(tl.div_rn(peak, 6.0 * row_scale[:, None]))
            step = scale.to(tl.float32) * row_scale[:, None]
            # A group whose scale is zero is divided by a huge number, so its codes are zero too.
            step = tl.where(step > 0, _positive(step), 1e37)
            size = _round_to_e2m1(divide(tl.abs(groups), step[:, :, None]))
            if scale_ptr is None:
                value = tl.where(groups < 0, -size, size) * scale.to(tl.float32)[:, :, None]
                _store_rounded(value, out_ptr, rows, live, columns, width)
            else:
                _store_fp4(groups, size, out_ptr, rows, live, first, width, PLAIN)
                _store_block_scales(scale, scale_ptr, rows, live, num_rows, first, width, 16, PLAIN)
        else:
            scaled = saturating_divide(flat, row_scale[:, None])
            _store_fp8(scaled, out_ptr, rows, live, first, width, WGMMA_ORDER)


@triton.jit
def quantize_mx(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    num_rows: tl.int32,
    k: tl.int32,
    stride_x: tl.int64,
    FP4: tl.constexpr,
    PLAIN: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The least power of two per 32 values that clips none. Grid: (row blocks, blocks of K).

    Without `scale_ptr` the format is emulated: `out` gets value * scale.
    """
    rows, first = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * BLOCK
    live, columns, width = rows < num_rows, first + tl.arange(0, BLOCK), tl.cdiv(k, 128) * 128
    x = _load_rows(x_ptr, rows, live, columns, k, stride_x).reshape(ROWS, BLOCK // 32, 32)
    peak = _peak_bits(x)
    # The largest values are 1.5 * 2**2 and 1.75 * 2**8. A larger fraction carries over.
    exponent = ((peak + (0x3FFFFF if FP4 else 0x1FFFFF)) >> 23) - (2 if FP4 else 8)
    # Under a larger scale, the largest code would overflow float32. Values saturate instead.
    exponent = tl.minimum(exponent, 252 if FP4 else 246)
    exponent = tl.where(peak < 0x7F800000, tl.maximum(exponent, 0), 255)
    x *= ((254 - exponent) << 23).to(tl.float32, bitcast=True)[:, :, None]
    if FP4:
        size = _round_to_e2m1(tl.abs(x))
    if scale_ptr is None:
        if FP4:
            value = tl.where(x < 0, -size, size)
        else:
            value = to_e4m3(x).to(tl.float16).to(tl.float32)
        value *= (exponent << 23).to(tl.float32, bitcast=True)[:, :, None]
        _store_rounded(value, out_ptr, rows, live, columns, width)
    else:
        if FP4:
            _store_fp4(x, size, out_ptr, rows, live, first, width, PLAIN)
        else:
            _store_fp8(x.reshape(ROWS, BLOCK), out_ptr, rows, live, first, width, False)
        scales = exponent.to(tl.uint8)
        _store_block_scales(scales, scale_ptr, rows, live, num_rows, first, width, 32, PLAIN)


@triton.jit
def scale_rows(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    row_scale_ptr: tl.tensor,
    k: tl.int32,
    stride_x: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    """Narrow float32 rows to float16 under `row_scale`, a power of two. Grid: (rows,).

    The scale puts a row's largest value between 2**14 and 2**15, unless that is under 2**-63.
    """
    row = tl.program_id(0).to(tl.int64)
    x_ptr += row * stride_x
    peak = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, k, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + columns, columns < k, other=0.0)
        peak = tl.maximum(peak, x.to(tl.int32, bitcast=True) & 0x7F800000)
    exponent = tl.maximum(tl.max(peak) >> 23, 64) - 14
    tl.store(row_scale_ptr + row, (exponent << 23).to(tl.float32, bitcast=True))
    inverse = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    for first in range(0, k, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + columns, columns < k, other=0.0)
        tl.store(out_ptr + row * k + columns, (x * inverse).to(tl.float16), columns < k)


_MULTIPLES = {"k": 8, "stride_x": 8}
QUANTIZE_FP8 = Kernel(quantize_fp8, _MULTIPLES)
QUANTIZE_ROWS = Kernel(quantize_rows, _MULTIPLES, unaligned=("ids_ptr",))
QUANTIZE_MX = Kernel(quantize_mx, _MULTIPLES)
SCALE_ROWS = Kernel(scale_rows, _MULTIPLES)
