"""The launcher that turns the results of gate and up into the input of `down`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from glowplug._util.integers import ceil_div
from glowplug.backends.base import Refusal
from glowplug.backends.triton.activations import Activations, Operand
from glowplug.backends.triton.base import VECTOR
from glowplug.backends.triton.block.base import parts_arguments
from glowplug.backends.triton.kernels.gated_activation import GATED_ACTIVATION
from glowplug.backends.triton.operands import WARP_COLUMNS, OperandWriter, row_shape, widest_row
from glowplug.jit.dependent import has_dependent_launch
from glowplug.ops import GemmSpec
from glowplug.ops.block import MLP_ACT_FNS

# These were chosen from the machine code, not timed. Where a row may be split, small programs
# spread one token over many SMs. Gate and up are wide, so their K is seldom split more than twice.
_SPLIT_ROW_WARPS = 4
_PARTS_AT_ONCE = 2


class GatedActivation:
    """`act(gate) * up` and quantizing, in one launch.

    A scale that comes from the row's maximum needs the row in one program. If it is too wide for
    that, the kernel writes 16-bit rows, and the ordinary quantizer follows it.

    Args:
        spec: Its `k`, `dtype`, `format` and `calibrated` describe the rows that `down` takes.
        activations: The form of `down`'s operand.
        act_fn: One of `MLP_ACT_FNS`.

    Attributes:
        binary: The activation's kernel.
        binaries: All that `run` launches, in order.
        notes: Why it takes a second launch, if it does.

    Raises:
        Refusal: The kernel lacks this function, or cannot read rows of this width.
    """

    def __init__(self, spec: GemmSpec, activations: Activations, act_fn: str) -> None:
        if act_fn not in MLP_ACT_FNS:
            raise Refusal(f"the activation kernel has {', '.join(MLP_ACT_FNS)}; got {act_fn}")
        if spec.k % VECTOR:
            raise Refusal(
                f"the activation kernel needs a width that {VECTOR} divides; got {spec.k}"
            )
        self.runtime = activations.runtime
        self.notes: tuple[str, ...] = ()
        self._dtype = spec.dtype
        self._writer = OperandWriter(spec, activations)
        self._quantizer: Activations | None = None
        if self._writer.needs_whole_rows and spec.k > widest_row(spec):
            self._writer = OperandWriter(spec, Activations(spec, self.runtime))
            self._quantizer = activations
            self.notes = (
                "the input of down is quantized in a launch of its own: its scale comes from a "
                f"row's maximum, and rows of {spec.k} values are wider than {widest_row(spec)}",
            )

        warps, chunks = _SPLIT_ROW_WARPS, 1
        if self._writer.needs_whole_rows:
            warps, chunks = row_shape(spec.k, usual_chunks=1)
        self._programs_per_row = ceil_div(spec.k, chunks * warps * WARP_COLUMNS)
        self.binary = GATED_ACTIVATION.binary(
            narrow_gate_ptr=spec.dtype,
            wide_gate_ptr=torch.float32,
            narrow_up_ptr=spec.dtype,
            wide_up_ptr=torch.float32,
            **self._writer.operand_variant(),
            ACT_FN=act_fn,
            CHUNKS=chunks,
            BLOCK=warps * WARP_COLUMNS,
            # Earlier chunks stay in registers, and leave no room for more parts.
            PARTS_AT_ONCE=_PARTS_AT_ONCE if chunks == 1 else 1,
            PDL=has_dependent_launch(self.runtime),
            warps=warps,
            # Otherwise the assembler saves registers by waiting for each part before the next.
            all_registers=True,
        )
        quantizers = () if self._quantizer is None else self._quantizer.binaries
        self.binaries = (self.binary, *quantizers)

    def scratch_bytes(self, tokens: int) -> int:
        """Return a bound on the memory of the operand and of any temporary."""
        total = self._writer.operand_bytes(tokens)
        if self._quantizer is not None:
            total += self._quantizer.scratch_bytes(tokens, self._writer.k)
        return total

    def run(self, gate_parts: Tensor, up_parts: Tensor, input_scales: Sequence[Tensor]) -> Operand:
        """Return the operand. The parts are `[count, tokens, k]`, of any two counts and dtypes.

        `input_scales` holds the scale that `down` stores, if this form of operand uses one.
        """
        tokens = gate_parts.shape[1]
        operands, outputs = self._writer.allocate(gate_parts, tokens, input_scales)
        if not tokens:
            return operands[0]
        self.runtime.launch(
            self.binary,
            (tokens, self._programs_per_row, 1),
            *parts_arguments(gate_parts, self._dtype),
            *parts_arguments(up_parts, self._dtype),
            *outputs,
        )
        if self._quantizer is None:
            return operands[0]
        return self._quantizer.prepare(operands[0][0], None)
