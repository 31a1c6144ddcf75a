"""Layers that cannot share a launch, or are on other back ends. Each runs through its own plan."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from glowplug.backends.base import Plan
from glowplug.backends.triton.activations import Activations, Operand
from glowplug.backends.triton.base import aligned
from glowplug.backends.triton.block.product import Product
from glowplug.backends.units import LoadBinaries
from glowplug.jit.binary import Binary
from glowplug.jit.runtime import Runtime
from glowplug.ops.base import Buffers
from glowplug.ops.limits import Limits


class SeparateProduct(Product):
    """Takes quantized operands where all layers want the same form, and 16-bit rows elsewhere."""

    def __init__(self, plans: Sequence[Plan], runtime: Runtime, notes: tuple[str, ...]) -> None:
        super().__init__(plans, runtime)
        self.notes = notes
        self._plans = tuple(plans)
        # A plan changes its form of input only where one of its routes starts.
        starts = {route.min_tokens for plan in plans for route in plan.routes}
        self._first_tokens = sorted({1, *starts})
        self._activations = [self._shared(self._common_form(first)) for first in self._first_tokens]

    def _common_form(self, tokens: int) -> Activations:
        plans: Sequence[Any] = self._plans
        if all(map(_takes_operands, plans)):
            first, *others = (plan.activations_at(tokens) for plan in plans)
            if all(other.binaries == first.binaries for other in others):
                return first
        return Activations(self.input_spec, self.runtime)

    def activations_at(self, tokens: int) -> Activations:
        return self._activations[bisect_right(self._first_tokens, tokens) - 1]

    def activations_within(self, limits: Limits) -> list[Activations]:
        count = bisect_right(self._first_tokens, limits.tokens)
        return list(dict.fromkeys(self._activations[:count]))

    def binaries(self, limits: Limits) -> list[Binary]:
        return []

    def scratch_bytes(self, limits: Limits) -> int:
        forms = self.activations_within(limits)
        operands = max(self._operand_bytes(form, limits.tokens) for form in forms)
        width = sum(plan.spec.n for plan in self._plans)
        results = limits.tokens * width * self.input_spec.dtype.itemsize
        return operands + results + max(_temporary_bytes(plan, limits) for plan in self._plans)

    def run(self, buffers: Sequence[Buffers], operands: Sequence[Operand]) -> list[Tensor]:
        x = operands[0][0]
        tokens = x.shape[0]
        is_quantized = self.activations_at(tokens).quantizer is not None
        if is_quantized:
            # Beside an operand, a plan reads only the shape and the dtype of its input.
            spec = self.input_spec
            x = x.new_empty_strided((tokens, spec.k), (0, 0), dtype=spec.dtype)
        results = []
        for index, plan in enumerate(self._plans):
            if is_quantized:
                result = plan.run(buffers[index], x, operands[index if len(operands) > 1 else 0])
            else:
                result = plan.run(buffers[index], x)
            results.append(aligned(result).unsqueeze(0))
        return results


def _takes_operands(plan: Plan) -> bool:
    """Whether a plan takes what our quantizers write, and says at which token counts."""
    has_forms = hasattr(plan, "activations_at") and len(plan.routes) > 0
    return plan.takes_quantized_input and not plan.is_fallback and has_forms


def _temporary_bytes(plan: Plan, limits: Limits) -> int:
    """Return the bound that a plan of any back end gives to warmup, or 0 if it gives none."""
    work = plan.warmup_unit(limits).compile
    return work.scratch_bytes if isinstance(work, LoadBinaries) else 0
