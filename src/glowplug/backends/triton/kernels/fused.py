"""Kernels that compute a row and quantize it while it is still in registers.

A program holds its part of one row as CHUNKS tensors of `[1, BLOCK]`, so that a width need not be
rounded up to a power of two. The row is rounded to 16 bits wherever eager PyTorch rounds it, and
then gets the very codes, scales and layout that `quantize.py` would give it.

FORMAT is `fp8_block`, `fp8_row`, `nvfp4`, `mxfp8`, `mxfp4`, or `a16` for no quantization.
"""

# mypy cannot type the tuples that grow in unrolled loops.
# mypy: disable-error-code="assignment, var-annotated"

import triton
import triton.language as tl

from glowplug.backends.triton.kernels.quantize import (
    _peak_bits,
    _positive,
    _round_to_e2m1,
    _store_block_scales,
    _store_fp4,
    _store_fp8,
    _store_rounded,
    divide,
    to_e4m3,
)
from glowplug.jit.binary import Kernel


@triton.jit
def _narrow(x: tl.tensor, like_ptr: tl.tensor) -> tl.tensor:
    """Round to 16 bits. The move has pairs converted at once, where single values are slow."""
    dtype: tl.constexpr = like_ptr.dtype.element_ty
    bits = x.to(dtype).to(tl.uint16, bitcast=True)
    bits = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [bits], tl.uint16, True, 2)
    return bits.to(dtype, bitcast=True)


@triton.jit
def _store_fp8_blocks(
    x: tl.tensor, out_ptr: tl.tensor, scale_ptr: tl.tensor, rows: tl.tensor, num_rows: tl.tensor,
    first: tl.tensor, width: tl.tensor, WGMMA_ORDER: tl.constexpr, PLAIN: tl.constexpr,
) -> None:  # fmt: skip
    blocks = x.reshape(1, x.shape[1] // 128, 128)
    scales = _positive(tl.div_rn(tl.max(tl.abs(blocks), 2), 448.0))
    tile = first // 128 + tl.arange(0, x.shape[1] // 128)[None, :]
    if PLAIN:
        at = rows[:, None] * (width // 128) + tile
    else:
        at = tile * num_rows + rows[:, None]
    tl.store(scale_ptr + at, scales, tile < width // 128)
    scaled = divide(blocks, scales[:, :, None]).reshape(x.shape)
    _store_fp8(scaled, out_ptr, rows, rows < num_rows, first, width, WGMMA_ORDER)


@triton.jit
def _store_nvfp4(
    x: tl.tensor, row_scale: tl.tensor, out_ptr: tl.tensor, scale_ptr: tl.tensor, rows: tl.tensor,
    num_rows: tl.tensor, first: tl.tensor, width: tl.tensor, PLAIN: tl.constexpr,
) -> None:  # fmt: skip
    live, groups = rows < num_rows, x.reshape(1, x.shape[1] // 16, 16)
    peak = _peak_bits(groups).to(tl.float32, bitcast=True)
    scale = to_e4m3(tl.div_rn(peak, 6.0 * row_scale))
    step = scale.to(tl.float32) * row_scale
    # A group whose scale is zero is divided by a huge number, so its codes are zero too.
    step = tl.where(step > 0, _positive(step), 1e37)
    size = _round_to_e2m1(divide(tl.abs(groups), step[:, :, None]))
    if scale_ptr is None:
        value = tl.where(groups < 0, -size, size) * scale.to(tl.float32)[:, :, None]
        _store_rounded(value, out_ptr, rows, live, first + tl.arange(0, x.shape[1]), width)
    else:
        _store_fp4(groups, size, out_ptr, rows, live, first, width, PLAIN)
        _store_block_scales(scale, scale_ptr, rows, live, num_rows, first, width, 16, PLAIN)


@triton.jit
def _store_mx(
    x: tl.tensor, out_ptr: tl.tensor, scale_ptr: tl.tensor, rows: tl.tensor, num_rows: tl.tensor,
    first: tl.tensor, width: tl.tensor, FP4: tl.constexpr, PLAIN: tl.constexpr,
) -> None:  # fmt: skip
    live, groups = rows < num_rows, x.reshape(1, x.shape[1] // 32, 32)
    peak = _peak_bits(groups)
    # The largest values are 1.5 * 2**2 and 1.75 * 2**8. A larger fraction carries over.
    exponent = ((peak + (0x3FFFFF if FP4 else 0x1FFFFF)) >> 23) - (2 if FP4 else 8)
    # Under a larger scale, the largest code would overflow float32. Values saturate instead.
    exponent = tl.minimum(exponent, 252 if FP4 else 246)
    exponent = tl.where(peak < 0x7F800000, tl.maximum(exponent, 0), 255)
    groups *= ((254 - exponent) << 23).to(tl.float32, bitcast=True)[:, :, None]
    if FP4:
        size = _round_to_e2m1(tl.abs(groups))
    if scale_ptr is None:
        if FP4:
            value = tl.where(groups < 0, -size, size)
        else:
            value = to_e4m3(groups).to(tl.float16).to(tl.float32)
        value *= (exponent << 23).to(tl.float32, bitcast=True)[:, :, None]
        _store_rounded(value, out_ptr, rows, live, first + tl.arange(0, x.shape[1]), width)
    else:
        if FP4:
            _store_fp4(groups, size, out_ptr, rows, live, first, width, PLAIN)
        else:
            _store_fp8(groups.reshape(x.shape), out_ptr, rows, live, first, width, False)
        scales = exponent.to(tl.uint8)
        _store_block_scales(scales, scale_ptr, rows, live, num_rows, first, width, 32, PLAIN)


@triton.jit
def _store_operand(
    chunks: tl.tuple, row_scale: tl.tensor, out_ptr: tl.tensor, scale_ptr: tl.tensor,
    num_rows: tl.tensor, k: tl.tensor, FORMAT: tl.constexpr, WGMMA_ORDER: tl.constexpr,
    PLAIN: tl.constexpr, CHUNKS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    rows, width = tl.program_id(0) + tl.arange(0, 1), tl.cdiv(k, 128) * 128
    for chunk in tl.static_range(CHUNKS):
        x, first = chunks[chunk].to(tl.float32), (tl.program_id(1) * CHUNKS + chunk) * BLOCK
        if FORMAT == "a16":
            columns = first + tl.arange(0, BLOCK)[None, :]
            tl.store(out_ptr + rows[:, None].to(tl.int64) * k + columns, chunks[chunk], columns < k)
        elif FORMAT == "fp8_block":
            _store_fp8_blocks(
                x, out_ptr, scale_ptr, rows, num_rows, first, width, WGMMA_ORDER, PLAIN
            )
        elif FORMAT == "fp8_row":
            # Under a stored scale a quotient may overflow, and `divide` would give NaN.
            limit = row_scale * 448.0
            x = tl.clamp(x, -limit, limit, tl.PropagateNan.ALL)
            scaled = divide(x, tl.broadcast_to(row_scale, (1, 1)))
            _store_fp8(scaled, out_ptr, rows, rows < num_rows, first, width, WGMMA_ORDER)
        elif FORMAT == "nvfp4":
            _store_nvfp4(x, row_scale, out_ptr, scale_ptr, rows, num_rows, first, width, PLAIN)
        else:
            _store_mx(x, out_ptr, scale_ptr, rows, num_rows, first, width, FORMAT == "mxfp4", PLAIN)


@triton.jit
def _store_operands(
    chunks: tl.tuple, out_ptr: tl.tensor, scale_ptr: tl.tensor, row_scale_ptr: tl.tensor,
    input_scale_ptr: tl.tensor, second_scale_ptr: tl.tensor, third_scale_ptr: tl.tensor,
    copies: tl.tensor, stride_out: tl.tensor, stride_scale: tl.tensor, num_rows: tl.tensor,
    k: tl.tensor, FORMAT: tl.constexpr, WGMMA_ORDER: tl.constexpr, PLAIN: tl.constexpr,
    CHUNKS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Store one operand, or one for each of `copies` stored scales, the strides apart.

    The copies of the row scales lie `num_rows` apart, rounded up to a multiple of 4.
    """
    if input_scale_ptr is None:
        row_scale = 1.0
        if row_scale_ptr is not None:
            largest = tl.abs(chunks[0].to(tl.float32))
            for chunk in tl.static_range(1, CHUNKS):
                largest = tl.maximum(largest, tl.abs(chunks[chunk].to(tl.float32)))
            peak = tl.max(tl.max(largest, 1), 0)
            row_scale = _positive(tl.div_rn(peak, 2688.0 if FORMAT == "nvfp4" else 448.0))
            tl.store(row_scale_ptr + tl.program_id(0), row_scale)
        _store_operand(
            chunks, row_scale, out_ptr, scale_ptr, num_rows, k,
            FORMAT, WGMMA_ORDER, PLAIN, CHUNKS, BLOCK,
        )  # fmt: skip
    else:
        stored = tl.load(input_scale_ptr)
        second, third = tl.load(second_scale_ptr), tl.load(third_scale_ptr)
        for copy in range(copies):
            scale = _positive(tl.where(copy == 0, stored, tl.where(copy == 1, second, third)))
            at = copy * tl.cdiv(num_rows, 4) * 4 + tl.program_id(0)
            tl.store(row_scale_ptr + at, scale, tl.program_id(1) == 0)
            _store_operand(
                chunks, scale, out_ptr + copy * stride_out,
                scale_ptr if scale_ptr is None else scale_ptr + copy * stride_scale,
                num_rows, k, FORMAT, WGMMA_ORDER, PLAIN, CHUNKS, BLOCK,
            )  # fmt: skip


@triton.jit
def rms_norm_quantize(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    sum_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    wide_weight_ptr: tl.tensor,
    stride_x: tl.int64,
    stride_residual: tl.int64,
    adds: tl.int32,
    weight_bytes: tl.int32,
    weight_offset: tl.float32,
    eps: tl.float32,
    size: tl.float32,
    rounds_twice: tl.int32,
    out_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    row_scale_ptr: tl.tensor,
    input_scale_ptr: tl.tensor,
    second_scale_ptr: tl.tensor,
    third_scale_ptr: tl.tensor,
    copies: tl.int32,
    stride_out: tl.int64,
    stride_scale: tl.int64,
    num_rows: tl.int32,
    k: tl.int32,
    FORMAT: tl.constexpr,
    WGMMA_ORDER: tl.constexpr,
    PLAIN: tl.constexpr,
    CHUNKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`x / rms(x) * (weight + weight_offset)`, over the `size` real columns. Grid: (rows,).

    With `adds`, x is first added to the residual, and `sum: [num_rows, k]` gets that. The weight is
    `weight`, `wide_weight` or zero as `weight_bytes` is 2, 4 or 0. These are run-time arguments
    because warmup knows a layer, but not the norm before it.
    """
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    inputs, residuals, weights = (), (), ()
    # Every load is issued before the first store or barrier, which none could be moved across.
    for chunk in tl.static_range(CHUNKS):
        columns = chunk * BLOCK + lanes
        live = columns < k
        inputs += (tl.load(x_ptr + row * stride_x + columns, live, 0.0),)
        at = row * stride_residual + columns
        residuals += (tl.load(residual_ptr + at, live & (adds != 0), 0.0),)
        weights += (tl.load(weight_ptr + columns, live & (weight_bytes == 2), 0.0),)

    sums, squares = (), tl.zeros((1, BLOCK), tl.float32)
    for chunk in tl.static_range(CHUNKS):
        columns, x = chunk * BLOCK + lanes, inputs[chunk]
        if adds != 0:
            x += residuals[chunk]
            tl.store(sum_ptr + row * k + columns, x, columns < k)
        sums += (x,)
        squares += x.to(tl.float32) * x.to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum(squares, 1) / size + eps)[:, None]

    chunks = ()
    for chunk in tl.static_range(CHUNKS):
        columns, weight = chunk * BLOCK + lanes, weights[chunk].to(tl.float32)
        if weight_bytes == 4:
            weight = tl.load(wide_weight_ptr + columns, columns < k, 0.0)
        y = sums[chunk].to(tl.float32) * inverse_rms
        if rounds_twice != 0:
            y = _narrow(y, x_ptr).to(tl.float32)
        chunks += (_narrow(y * (weight + weight_offset), x_ptr),)
    _store_operands(
        chunks, out_ptr, scale_ptr, row_scale_ptr, input_scale_ptr, second_scale_ptr,
        third_scale_ptr, copies, stride_out, stride_scale, num_rows, k,
        FORMAT, WGMMA_ORDER, PLAIN, CHUNKS, BLOCK,
    )  # fmt: skip


@triton.jit
def silu_mul_quantize(
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    stride_gate: tl.int64,
    stride_up: tl.int64,
    rounds_twice: tl.int32,
    out_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    row_scale_ptr: tl.tensor,
    input_scale_ptr: tl.tensor,
    second_scale_ptr: tl.tensor,
    third_scale_ptr: tl.tensor,
    copies: tl.int32,
    stride_out: tl.int64,
    stride_scale: tl.int64,
    num_rows: tl.int32,
    k: tl.int32,
    FORMAT: tl.constexpr,
    WGMMA_ORDER: tl.constexpr,
    PLAIN: tl.constexpr,
    CHUNKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`silu(gate) * up`. Grid: (rows, parts of a row); a row's own scale allows only one part."""
    row, gates, ups, chunks = tl.program_id(0).to(tl.int64), (), (), ()
    for chunk in tl.static_range(CHUNKS):
        columns = (tl.program_id(1) * CHUNKS + chunk) * BLOCK + tl.arange(0, BLOCK)[None, :]
        gates += (tl.load(gate_ptr + row * stride_gate + columns, columns < k, 0.0),)
        ups += (tl.load(up_ptr + row * stride_up + columns, columns < k, 0.0),)
    for chunk in tl.static_range(CHUNKS):
        gate = gates[chunk].to(tl.float32)
        # `tl.exp` and division would each spend three more instructions on subnormal numbers.
        root = tl.rsqrt(1.0 + tl.exp2(gate * -1.4426950408889634))
        y = gate * root * root
        if rounds_twice != 0:
            y = _narrow(y, gate_ptr).to(tl.float32)
        chunks += (_narrow(y * ups[chunk].to(tl.float32), gate_ptr),)
    _store_operands(
        chunks, out_ptr, scale_ptr, row_scale_ptr, input_scale_ptr, second_scale_ptr,
        third_scale_ptr, copies, stride_out, stride_scale, num_rows, k,
        FORMAT, WGMMA_ORDER, PLAIN, CHUNKS, BLOCK,
    )  # fmt: skip


_MULTIPLES = {"k": 8, "stride_out": 16, "stride_scale": 16}
RMS_NORM_QUANTIZE = Kernel(rms_norm_quantize, _MULTIPLES | {"stride_x": 8, "stride_residual": 8})
SILU_MUL_QUANTIZE = Kernel(silu_mul_quantize, _MULTIPLES | {"stride_gate": 8, "stride_up": 8})
