"""Kernels that compute a row and quantize it while it is still in registers: see `operands.py`.

The row is rounded to 16 bits wherever eager PyTorch rounds it. These serve `glowplug.fusion`, whose
inputs are never in parts. `add_norm.py` and `gated_activation.py` are built from the same helpers,
but their loops over parts take registers and instructions that these need not spend.
"""

# mypy cannot type the tuples that grow in unrolled loops.
# mypy: disable-error-code="assignment, var-annotated"

import triton
import triton.language as tl

from glowplug.backends.triton.kernels.dependent import wait_for_inputs
from glowplug.backends.triton.kernels.operands import (
    OPERAND_MULTIPLES,
    Copies,
    Encoding,
    Outputs,
    load_input_scales,
    narrow,
    store_operands,
)
from glowplug.backends.triton.kernels.rms import inverse_rms, normalize
from glowplug.jit.binary import Kernel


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
    PDL: tl.constexpr,
) -> None:
    """`x / rms(x) * (weight + weight_offset)`, over the `size` real columns. Grid: (rows,).

    With `adds`, x is first added to the residual, and `sum: [num_rows, k]` gets that. The weight is
    `weight`, `wide_weight` or zero as `weight_bytes` is 2, 4 or 0. With `rounds_twice`, the row is
    also rounded before the weight is applied. These are run-time arguments because warmup knows a
    layer, but not the norm before it.
    """
    wait_for_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, BLOCK)[None, :]

    # The compiler moves no load across a store or a barrier, so issue them all first.
    input_scales = load_input_scales(input_scale_ptr, second_scale_ptr, third_scale_ptr)
    inputs, residuals, weights = (), (), ()
    for chunk in tl.static_range(CHUNKS):
        columns = chunk * BLOCK + lanes
        live = columns < k
        inputs += (tl.load(x_ptr + row * stride_x + columns, live, other=0.0),)
        offsets = row * stride_residual + columns
        residuals += (tl.load(residual_ptr + offsets, live & (adds != 0), other=0.0),)
        weights += (tl.load(weight_ptr + columns, live & (weight_bytes == 2), other=0.0),)

    sums = ()
    for chunk in tl.static_range(CHUNKS):
        columns = chunk * BLOCK + lanes
        x = inputs[chunk]
        if adds != 0:
            x += residuals[chunk]
            tl.store(sum_ptr + row * k + columns, x, columns < k)
        sums += (x,)
    factor = inverse_rms(sums, size, eps)

    chunks = ()
    for chunk in tl.static_range(CHUNKS):
        columns = chunk * BLOCK + lanes
        weight = weights[chunk].to(tl.float32)
        if weight_bytes == 4:
            weight = tl.load(wide_weight_ptr + columns, columns < k, other=0.0)
        chunks += (normalize(sums[chunk], factor, weight + weight_offset, rounds_twice),)
    store_operands(
        chunks,
        tl.program_id(0),
        0,
        Outputs(out_ptr, scale_ptr, row_scale_ptr, num_rows, k),
        Copies(input_scales, copies, stride_out, stride_scale),
        Encoding(FORMAT, WGMMA_ORDER, PLAIN),
    )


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
    PDL: tl.constexpr,
) -> None:
    """`silu(gate) * up`. With `rounds_twice`, `silu(gate)` is rounded before it is multiplied.

    Grid: (rows, parts of a row). A scale that comes from the row's maximum allows only one part.
    """
    DTYPE: tl.constexpr = gate_ptr.dtype.element_ty
    LOG2_E: tl.constexpr = 1.4426950408889634
    wait_for_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)

    input_scales = load_input_scales(input_scale_ptr, second_scale_ptr, third_scale_ptr)
    gates, ups = (), ()
    for chunk in tl.static_range(CHUNKS):
        columns = (tl.program_id(1) * CHUNKS + chunk) * BLOCK + tl.arange(0, BLOCK)[None, :]
        gates += (tl.load(gate_ptr + row * stride_gate + columns, columns < k, other=0.0),)
        ups += (tl.load(up_ptr + row * stride_up + columns, columns < k, other=0.0),)

    chunks = ()
    for chunk in tl.static_range(CHUNKS):
        gate = gates[chunk].to(tl.float32)
        # `tl.exp` and division would each spend three more instructions on subnormal numbers.
        sqrt_sigmoid = tl.rsqrt(1.0 + tl.exp2(gate * -LOG2_E))
        y = gate * sqrt_sigmoid * sqrt_sigmoid
        if rounds_twice != 0:
            y = narrow(y, DTYPE).to(tl.float32)
        chunks += (narrow(y * ups[chunk].to(tl.float32), DTYPE),)
    store_operands(
        chunks,
        tl.program_id(0),
        tl.program_id(1) * CHUNKS * BLOCK,
        Outputs(out_ptr, scale_ptr, row_scale_ptr, num_rows, k),
        Copies(input_scales, copies, stride_out, stride_scale),
        Encoding(FORMAT, WGMMA_ORDER, PLAIN),
    )


RMS_NORM_QUANTIZE = Kernel(
    rms_norm_quantize, OPERAND_MULTIPLES | {"stride_x": 8, "stride_residual": 8}
)
SILU_MUL_QUANTIZE = Kernel(
    silu_mul_quantize, OPERAND_MULTIPLES | {"stride_gate": 8, "stride_up": 8}
)
