"""A block's dense MLP: gate and up, the activation, and down."""

from collections.abc import Sequence

from torch import Tensor

from glowplug._util.checks import MAX_COUNT
from glowplug.backends.base import Plan
from glowplug.backends.triton.activations import Activations, Operand
from glowplug.backends.triton.block.activation import GatedActivation
from glowplug.backends.triton.block.base import Reader
from glowplug.backends.triton.block.products import gated_product_for, product_for, why_not_gated
from glowplug.jit.binary import Binary
from glowplug.jit.runtime import Runtime
from glowplug.ops.base import Buffers
from glowplug.ops.limits import Limits


class DenseMlp(Reader):
    """Takes two launches in decode, where the first product applies the activation itself.

    With more tokens, a third launch applies it, and quantizes the result for the last product.

    Attributes:
        down: The last product, which takes the result of `activate`.
    """

    def __init__(
        self, gate_up: Sequence[Plan], down: Plan, act_fn: str, runtime: Runtime, ranks: int = 1
    ) -> None:
        self._gate_up = product_for(gate_up, runtime)
        self._gated = gated_product_for(gate_up, act_fn, runtime, ranks)
        self.down = product_for([down], runtime)
        every_form = self.down.activations_within(Limits(max_tokens=MAX_COUNT))
        self._activations = {
            form: GatedActivation(self.down.input_spec, form, act_fn) for form in every_form
        }
        self.input_spec = self._gate_up.input_spec
        self.joined_specs = self._gate_up.joined_specs
        self.notes = self._gate_up.notes + self.down.notes
        if self._gated is None:
            reason = why_not_gated(gate_up)
            self.notes += (f"the MLP's activation takes a launch of its own: {reason}",)
        else:
            self.notes += self._gated.notes
        for activation in self._activations.values():
            self.notes += activation.notes

    def activations_at(self, tokens: int) -> Activations:
        return self._gate_up.activations_at(tokens)

    def activations_within(self, limits: Limits) -> list[Activations]:
        return self._gate_up.activations_within(limits)

    def input_scales(self, buffers: Sequence[Buffers], tokens: int) -> list[Tensor]:
        return self._gate_up.input_scales(buffers, tokens)

    def binaries(self, limits: Limits) -> list[Binary]:
        binaries = self.down.binaries(limits)
        if self._gated is not None:
            binaries += self._gated.binaries(limits)
        if self._gated is None or not self._gated.always_covers(limits):
            binaries += self._gate_up.binaries(limits)
            for form in self.down.activations_within(limits):
                binaries += self._activations[form].binaries
        return binaries

    def scratch_bytes(self, limits: Limits) -> int:
        forms = self.down.activations_within(limits)
        activated = max(self._activations[form].scratch_bytes(limits.tokens) for form in forms)
        return self._gate_up.scratch_bytes(limits) + activated + self.down.scratch_bytes(limits)

    def activate(
        self, gate_up: Sequence[Buffers], down: Buffers, operands: Sequence[Operand]
    ) -> Operand:
        """Return `act(gate) * up` as the operand of `down`."""
        rows, _, _ = operands[0]
        tokens = rows.shape[0]
        form = self.down.activations_at(tokens)
        input_scales = self.down.input_scales([down], tokens)
        if self._gated is not None and self._gated.covers(tokens):
            activated = self._gated.run(gate_up, rows)
            # This launches nothing, unless only `down` quantizes its input.
            return form.prepare(activated, input_scales[0] if input_scales else None)
        projected = self._gate_up.run(gate_up, operands)
        # One layer may hold both.
        gate, up = projected if len(projected) > 1 else projected[0].chunk(2, 2)
        return self._activations[form].run(gate, up, input_scales)
