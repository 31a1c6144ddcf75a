"""The launcher that adds a branch to the residual stream, and prepares the next branch's input."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from glowplug.backends.base import Refusal
from glowplug.backends.triton.activations import Activations, Operand
from glowplug.backends.triton.base import VECTOR, aligned
from glowplug.backends.triton.block.base import parts_arguments
from glowplug.backends.triton.kernels.add_norm import ADD_NORM
from glowplug.backends.triton.operands import WARP_COLUMNS, WIDEST_NORM, OperandWriter, row_shape
from glowplug.jit.binary import POINTER_ALIGNMENT
from glowplug.jit.dependent import has_dependent_launch
from glowplug.ops import GemmSpec
from glowplug.ops.block import Branch, Norm, Residual, SplitBranch

# These were chosen from the machine code, not timed. With 8 warps an SM holds two programs, so in
# prefill one row loads while another is quantized.
_USUAL_WARPS = 8
_USUAL_CHUNKS = 3
# A round of the loop over parts loads up to this many parts, and up to this many values in all.
_MAX_PARTS_AT_ONCE = 4
_MAX_VALUES_AT_ONCE = 16384
# For each of `ops.block.NORMS`: what is added to the weight, and whether the row is rounded twice.
_NORM_KINDS = {"rms": (0.0, 1), "rms_float32": (0.0, 0), "rms_plus_one": (1.0, 0)}


class AddNorm(OperandWriter):
    """Residual add, RMS norm and quantizing in one launch.

    Args:
        spec: Its `k`, `dtype`, `format` and `calibrated` describe the rows that the reader takes.
        activations: The form of the reader's operands.

    Attributes:
        binary: What `run` launches. It depends on none of `run`'s arguments.

    Raises:
        Refusal: The kernel cannot hold rows of this width.
    """

    def __init__(self, spec: GemmSpec, activations: Activations) -> None:
        if spec.k > WIDEST_NORM:
            raise Refusal(f"the norm kernel holds rows of up to {WIDEST_NORM} values; got {spec.k}")
        if spec.k % VECTOR:
            raise Refusal(f"the norm kernel needs a width that {VECTOR} divides; got {spec.k}")
        super().__init__(spec, activations)
        self._quantizes = activations.quantizer is not None
        self.binary = ADD_NORM.binary(
            **add_norm_variant(spec.k, spec.dtype),
            stream_scale_ptr=spec.dtype,
            # A 16-bit operand is the rows already.
            rows_ptr=spec.dtype if self._quantizes else None,
            **self.operand_variant(),
            PDL=has_dependent_launch(self.runtime),
        )

    def run(
        self,
        residual: Residual,
        norm: Norm | None,
        input_scales: Sequence[Tensor],
        keep_rows: bool = False,
    ) -> tuple[Tensor, list[Operand], Tensor | None]:
        """Return the stream, the operands of its norm, and with `keep_rows` that norm in 16 bits.

        The stream is a new tensor, or `residual.hidden` itself if nothing is pending. There is an
        operand for each of `input_scales`, or one if the reader stores none. With `norm` None there
        are neither operands nor rows.
        """
        if norm is None and residual.pending is None:
            return residual.hidden, [], None
        stream, inputs = add_norm_arguments(residual, norm)
        tokens = stream.shape[0]
        operands, outputs = self.allocate(stream, tokens, input_scales)
        stored_rows = None
        if self._quantizes:
            # Rows that are not kept still need an aligned tensor of their dtype.
            stored_rows = stream.new_empty((tokens, self.k)) if keep_rows else inputs[0]

        stream_scale = None if residual.pending is None else residual.pending.stream_scale
        # So does a scale that is not read.
        scaling = (inputs[0], 0) if stream_scale is None else (stream_scale, 1)

        if tokens:
            arguments = *inputs, *scaling, stored_rows, int(keep_rows), *outputs
            self.runtime.launch(self.binary, (tokens, 1, 1), *arguments)
        if norm is None:
            return stream, [], None
        if not keep_rows:
            return stream, operands, None
        return stream, operands, stored_rows if self._quantizes else operands[0][0]


def add_norm_variant(width: int, dtype: torch.dtype, min_warps: int = 1) -> dict[str, Any]:
    """Return the arguments of `Kernel.binary` with which `add_norm` reads and holds a row.

    Warps that only `min_warps` asks for hold zeros, so up to 8 they change no bits.
    """
    warps, chunks = row_shape(width, _USUAL_WARPS, _USUAL_CHUNKS)
    warps = max(warps, min_warps)
    block = warps * WARP_COLUMNS
    return {
        "hidden_ptr": dtype,
        "sum_ptr": dtype,
        "narrow_parts_ptr": dtype,
        "wide_parts_ptr": torch.float32,
        "post_weight_ptr": dtype,
        "weight_ptr": dtype,
        "CHUNKS": chunks,
        "BLOCK": block,
        "PARTS_AT_ONCE": min(_MAX_PARTS_AT_ONCE, _MAX_VALUES_AT_ONCE // (chunks * block)),
        "warps": warps,
        # Otherwise the assembler saves registers by waiting for each part before the next.
        "all_registers": True,
    }


def add_norm_arguments(residual: Residual, norm: Norm | None) -> tuple[Tensor, tuple[Any, ...]]:
    """Return the stream that `add_norm` leaves, and its arguments up to `rounds_twice`."""
    stream, pending = residual
    hidden = aligned(stream)
    # A pointer that this call does not use still needs a tensor of its dtype: `hidden`.
    if pending is None:
        total, post_norm, branch_scale = hidden, None, 1.0
    else:
        post_norm, branch_scale = pending.norm, pending.scale
        stream = total = hidden.new_empty(hidden.shape)
    return stream, (
        hidden,
        hidden.stride(0),
        total,
        int(pending is not None),
        *branch_arguments(pending, hidden),
        branch_scale,
        int(post_norm is not None),
        *norm_arguments(post_norm, hidden),
        *norm_arguments(norm, hidden),
    )


def branch_arguments(
    branch: Branch | SplitBranch | None, hidden: Tensor
) -> tuple[Tensor, Tensor, int, int, int, int]:
    """Return `parts_arguments` of a branch, or no parts. `hidden` must be aligned."""
    if branch is None:
        return hidden, hidden.view(torch.float32), 0, 0, 0, 0
    return parts_arguments(_aligned_parts(branch.parts), hidden.dtype)


def _aligned_parts(parts: Tensor) -> Tensor:
    """Return `parts`, or a copy that `parts_arguments` takes. A user may make a `Branch` too."""
    stride_part, stride_token, stride_column = parts.stride()
    has_whole_vectors = stride_column == 1 and stride_part % VECTOR == stride_token % VECTOR == 0
    if has_whole_vectors and parts.data_ptr() % POINTER_ALIGNMENT == 0:
        return parts
    return parts.clone(memory_format=torch.contiguous_format)


def norm_arguments(norm: Norm | None, hidden: Tensor) -> tuple[Tensor, float, float, int]:
    """Return the weight, its offset, eps, and whether the row is rounded twice.

    With no norm, the first row of `hidden` stands in for the weight, and the result is not used.
    """
    if norm is None:
        return hidden, 0.0, 1.0, 0
    weight_offset, rounds_twice = _NORM_KINDS[norm.kind]
    return aligned(norm.weight), weight_offset, norm.eps, rounds_twice
