"""The kernel between the products of a dense MLP: `act(gate) * up`, and quantizing."""

# mypy cannot type the tuples that grow in unrolled loops.
# mypy: disable-error-code="assignment, var-annotated"

import triton
import triton.language as tl

from glowplug.backends.triton.kernels.activations import activate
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
from glowplug.backends.triton.kernels.parts import Parts, load_sums
from glowplug.jit.binary import Kernel


@triton.jit
def _round(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Round float32 values to DTYPE, and keep them in float32."""
    return narrow(x, DTYPE).to(tl.float32)


@triton.jit
def gated_activation(
    narrow_gate_ptr: tl.tensor,
    wide_gate_ptr: tl.tensor,
    num_narrow_gate: tl.int32,
    num_wide_gate: tl.int32,
    stride_gate_part: tl.int64,
    stride_gate_token: tl.int64,
    narrow_up_ptr: tl.tensor,
    wide_up_ptr: tl.tensor,
    num_narrow_up: tl.int32,
    num_wide_up: tl.int32,
    stride_up_part: tl.int64,
    stride_up_token: tl.int64,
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
    ACT_FN: tl.constexpr,
    FORMAT: tl.constexpr,
    WGMMA_ORDER: tl.constexpr,
    PLAIN: tl.constexpr,
    CHUNKS: tl.constexpr,
    BLOCK: tl.constexpr,
    PARTS_AT_ONCE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Store `act(gate) * up` as an operand. Gate and up come in parts, and each step rounds.

    Grid: (rows, pieces of a row). A scale that comes from the row's maximum allows only one piece.
    """
    DTYPE: tl.constexpr = narrow_gate_ptr.dtype.element_ty
    row = tl.program_id(0)
    start = tl.program_id(1) * CHUNKS * BLOCK
    gate_parts = Parts(
        narrow_gate_ptr,
        wide_gate_ptr,
        num_narrow_gate,
        num_wide_gate,
        stride_gate_part,
        stride_gate_token,
    )
    up_parts = Parts(
        narrow_up_ptr, wide_up_ptr, num_narrow_up, num_wide_up, stride_up_part, stride_up_token
    )
    wait_for_inputs(PDL)

    input_scales = load_input_scales(input_scale_ptr, second_scale_ptr, third_scale_ptr)
    chunks = ()
    # One chunk after the other, since the float32 sums of a whole row would not fit in registers.
    for chunk in tl.static_range(CHUNKS):
        columns = start + chunk * BLOCK + tl.arange(0, BLOCK)[None, :]
        live = columns < k
        gate, up = load_sums(
            (gate_parts, up_parts), row, (columns, columns), (live, live), PARTS_AT_ONCE
        )
        activated = activate(_round(gate, DTYPE), None, ACT_FN)
        chunks += (narrow(_round(activated, DTYPE) * _round(up, DTYPE), DTYPE),)
    store_operands(
        chunks,
        row,
        start,
        Outputs(out_ptr, scale_ptr, row_scale_ptr, num_rows, k),
        Copies(input_scales, copies, stride_out, stride_scale),
        Encoding(FORMAT, WGMMA_ORDER, PLAIN),
    )


_STRIDES = ("stride_gate_part", "stride_gate_token", "stride_up_part", "stride_up_token")
GATED_ACTIVATION = Kernel(gated_activation, OPERAND_MULTIPLES | dict.fromkeys(_STRIDES, 8))
