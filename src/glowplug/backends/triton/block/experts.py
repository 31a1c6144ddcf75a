"""The router and the experts of a fused block."""

from collections.abc import Sequence

from torch import Tensor

from glowplug.backends.base import Plan
from glowplug.backends.triton.activations import Activations, Operand
from glowplug.backends.triton.base import aligned
from glowplug.backends.triton.block.base import Reader
from glowplug.backends.triton.block.router import MAX_TOKENS_WITH_NORM, TokenRouter
from glowplug.backends.triton.moe import TritonMoe
from glowplug.jit.binary import Binary
from glowplug.jit.runtime import Runtime
from glowplug.ops import GemmSpec, MoeSpec
from glowplug.ops.base import Buffers
from glowplug.ops.block import BlockFeatures, Norm, Residual, Router
from glowplug.ops.limits import Limits


class BlockExperts(Reader):
    """Routes each token and runs its experts, whose results the next kernel adds up.

    Triton's experts take rows that the kernel before has quantized. Those of another back end take
    16-bit rows, and give their sum as one part.

    Attributes:
        are_split_by_expert: Other ranks have other experts.
    """

    def __init__(self, plan: Plan, features: BlockFeatures, runtime: Runtime) -> None:
        spec: MoeSpec = plan.spec
        self._plan = plan
        self.are_split_by_expert = spec.global_experts is not None
        self._router = TokenRouter(spec, features.renormalize, runtime)
        self.input_spec = GemmSpec(
            n=spec.intermediate_size,
            k=spec.hidden_size,
            dtype=spec.dtype,
            format=spec.format,
            activations=spec.activations,
            calibrated=spec.calibrated,
            weight_only=spec.weight_only,
        )
        self._16_bit = Activations(spec, runtime)
        # A subclass may run in another way.
        self._triton_plan = plan if type(plan) is TritonMoe else None
        if self._triton_plan is None:
            self.notes = ("the experts are on another back end, which takes launches of its own",)
        elif self._triton_plan.why_routes_are_summed is not None:
            reason = self._triton_plan.why_routes_are_summed
            self.notes = (f"a launch of its own adds up the experts' results: {reason}",)

    def activations_at(self, tokens: int) -> Activations:
        if self._triton_plan is None:
            return self._16_bit
        return self._triton_plan.inputs_at(tokens)

    def activations_within(self, limits: Limits) -> list[Activations]:
        if self._triton_plan is None:
            return [self._16_bit]
        return self._triton_plan.inputs_within(limits)

    def input_scales(self, buffers: Sequence[Buffers], tokens: int) -> list[Tensor]:
        if not self.input_spec.calibrated or self.activations_at(tokens).quantizer is None:
            return []
        scale = buffers[0]["shared_input_scale"]
        assert scale is not None
        return [scale]

    def binaries(self, limits: Limits) -> list[Binary]:
        return [self._router.binary]

    def scratch_bytes(self, limits: Limits) -> int:
        """Another back end's temporaries are left out, since its own warmup unit counts them."""
        spec = self._plan.spec
        rows_bytes = limits.tokens * spec.hidden_size * spec.dtype.itemsize
        # The rows that the router reads, and the sum of the routes if that is formed.
        size = 2 * rows_bytes + self._router.scratch_bytes(limits.tokens)
        if self._triton_plan is not None:
            size += self._triton_plan.scratch_bytes(limits)
            # The caller still holds the block before's result, which has a part for each route.
            size += spec.top_k * rows_bytes
        return size

    def run(
        self,
        buffers: Buffers,
        router: Router,
        rows: Tensor,
        operands: Sequence[Operand],
        summed: bool = False,
    ) -> Tensor:
        """Return the parts of the layer's result: `[top_k or 1, tokens, hidden_size]`.

        rows: `[tokens, hidden_size]` in 16 bits, aligned.
        operands: The same rows as one operand, in the form of `activations_at(tokens)`.
        summed: Give only one part, in the layer's dtype.
        """
        ids, route_weights = self.route(router, rows)
        return self._run_experts(buffers, operands[0], ids, route_weights, summed)

    def route(self, router: Router, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return each row's experts and their weights, `[tokens, top_k]` each."""
        return self._router.run(router, rows)

    def run_summed(
        self,
        buffers: Buffers,
        operand: Operand,
        ids: Tensor,
        route_weights: Tensor,
        out: Tensor | None = None,
    ) -> Tensor:
        """Return the result `[tokens, hidden_size]` for routed tokens, in `out` if given."""
        if self._triton_plan is not None:
            return self._triton_plan.run_summed(buffers, operand, ids, route_weights, out)
        rows, _, _ = operand
        if out is None:
            return aligned(self._plan.run(buffers, rows, ids, route_weights))
        self._plan.run_into(out, buffers, rows, ids, route_weights)
        return out

    def takes_norm(self, tokens: int) -> bool:
        """Whether `run_with_norm` is possible at this token count, and worth it."""
        if self._plan.batch_invariant:
            # Every batch then takes its norm from the same binary.
            return False
        return tokens <= MAX_TOKENS_WITH_NORM and self.activations_at(tokens).quantizer is None

    def run_with_norm(
        self, buffers: Buffers, router: Router, residual: Residual, norm: Norm, summed: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Return the stream and the parts. The router's launch does the work of `AddNorm` too."""
        stream, rows, ids, route_weights = self._router.run_with_norm(router, residual, norm)
        return stream, self._run_experts(buffers, (rows, None, None), ids, route_weights, summed)

    def _run_experts(
        self, buffers: Buffers, operand: Operand, ids: Tensor, route_weights: Tensor, summed: bool
    ) -> Tensor:
        if summed or self._triton_plan is None:
            return self.run_summed(buffers, operand, ids, route_weights)[None]
        return self._triton_plan.run_as_parts(buffers, operand, ids, route_weights)
