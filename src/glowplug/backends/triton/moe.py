"""The MoE plan and launcher.

As in `kernels/moe.py`, a token's `top_k` choices of expert are its routes. They have nothing to do
with the `Route` objects that describe a plan in reports.
"""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from glowplug._util.integers import ceil_div, round_up
from glowplug.backends.base import Refusal, Route
from glowplug.backends.triton.activations import (
    Activations,
    Fp8Activations,
    Operand,
    ScaledFloat16,
)
from glowplug.backends.triton.base import VECTOR, aligned
from glowplug.backends.triton.invariant.variants import check_tuned_variants, invariant_table
from glowplug.backends.triton.kernels.moe import EXPERT_GEMM, SUM_ROUTES
from glowplug.backends.triton.layout import TILE
from glowplug.backends.triton.permuting import RoutePermuter
from glowplug.backends.triton.routing import ExpertMapper, RouteSorter, Routing
from glowplug.backends.triton.tables import Table, Variant
from glowplug.backends.triton.weighted import TokenRange, WeightedPlan
from glowplug.formats import get_format
from glowplug.formats.base import FP8
from glowplug.jit.binary import Binary
from glowplug.jit.dependent import has_dependent_launch
from glowplug.jit.runtime import Runtime
from glowplug.ops import MoeSpec
from glowplug.ops.base import Buffers
from glowplug.ops.limits import Limits
from glowplug.ops.moe import activation_dtype

# Up to this many routes, each program finds its own rows and the sort is not launched.
UNSORTED_ROUTES = 128
# Only the variants for decoding, whose tiles have up to this many rows, are built with that path.
_UNSORTED_BLOCK_M = 16
MAX_TOP_K = 64
_SUM_BLOCK = 1024


@dataclass(frozen=True)
class _Config:
    """What is launched for one range of token counts."""

    span: TokenRange
    variant: Variant
    # These prepare the inputs of the first product and of the second.
    inputs: Activations
    hidden: Activations
    gate_up: Binary
    down: Binary
    sorter: RouteSorter
    # The first product quantizes its own result, as it can when a tile spans a block of scales.
    fused_quantizer: bool


class _BufferNames(NamedTuple):
    """The names under which a layer holds one matrix."""

    values: str
    scales: str
    global_scale: str
    bias: str
    input_order: str


def _buffer_names(role: str) -> _BufferNames:
    return _BufferNames(*(f"{role}_{field}" for field in _BufferNames._fields))


def _refuse_unsupported(spec: MoeSpec) -> None:
    if spec.hidden_size % VECTOR:
        raise Refusal(
            f"Triton's MoE needs a hidden size that is a multiple of {VECTOR}; "
            f"it is {spec.hidden_size}"
        )
    if spec.top_k > MAX_TOP_K:
        raise Refusal(f"Triton's MoE needs top_k of at most {MAX_TOP_K}; it is {spec.top_k}")


def _result_dtype(spec: MoeSpec) -> torch.dtype:
    """Return the dtype of both products' results, for which float16 has too little range.

    Quantized weights can be decoded to bfloat16 instead. Float16 weights cannot, so their results
    are in float32, and `ScaledFloat16` narrows them for the second product.
    """
    if spec.dtype == torch.float16 and not get_format(spec.format).quantized:
        return torch.float32
    return activation_dtype(spec.dtype)


def _why_routes_are_summed(spec: MoeSpec) -> str | None:
    if spec.global_experts is not None:
        return "routes to another rank's experts have no result to read"
    if _result_dtype(spec) not in (spec.dtype, torch.float32):
        return "they are in bfloat16, and the layer is in float16"
    return None


class TritonMoe(WeightedPlan[MoeSpec]):
    """Sorts routes by expert, runs gate and up, then down, and sums each token's routes.

    With act-order, `permute_columns` comes before each product.

    Attributes:
        last_tokens: The largest token count of each span.
        why_routes_are_summed: The reason, if `run_as_parts` cannot leave that sum to its caller.
    """

    # Only the last launch writes the result, and it does not read `x`.
    may_overwrite_first_input = True

    def __init__(self, spec: MoeSpec, runtime: Runtime, table: Table) -> None:
        _refuse_unsupported(spec)
        if spec.batch_invariant:
            table = invariant_table(table, spec)
        # The table's sizes are the mean number of routes per expert, over all ranks.
        all_experts = spec.num_experts if spec.global_experts is None else spec.global_experts
        super().__init__(
            spec, runtime, table, tokens_for=lambda size: size * all_experts // spec.top_k
        )
        self.batch_invariant = spec.batch_invariant
        if spec.batch_invariant:
            check_tuned_variants(self)
        # The intermediate size, padded to whole tiles.
        self._width = round_up(spec.intermediate_size, TILE)
        self._result_dtype = _result_dtype(spec)
        # The first matrix goes through the activation function. An ungated layer has no gate
        # buffers, so all of its second matrix is None.
        self._first = _buffer_names("gate" if spec.gated else "up")
        self._second = _buffer_names("up" if spec.gated else "gate")
        # Gate and up each have an order of their own, and so a copy of the input.
        self._has_two_inputs = spec.act_order and spec.gated
        self.why_routes_are_summed = _why_routes_are_summed(spec)
        # Whether inputs are quantized decides their form, so ranges share these.
        self._inputs = {span.quantized: self.activations(span) for span in self.spans}
        self._configs = [self._config(span) for span in self.spans]
        self.last_tokens = [span.last for span in self.spans]
        self._mapper = ExpertMapper(runtime)
        self._input_permuter = self._hidden_permuter = None
        if spec.act_order:
            self._input_permuter = RoutePermuter(spec.dtype, runtime)
            self._hidden_permuter = RoutePermuter(self._result_dtype, runtime)
        self._sum_blocks = ceil_div(spec.hidden_size, _SUM_BLOCK)
        self._sum = SUM_ROUTES.binary(
            routed_ptr=self._result_dtype,
            ids_ptr=torch.int32,
            out_ptr=spec.dtype,
            TOP_K=spec.top_k,
            BLOCK=_SUM_BLOCK,
            PDL=has_dependent_launch(runtime),
            warps=4,
        )
        self.routes = tuple(self._routes())

    def _config(self, span: TokenRange) -> _Config:
        spec = self.spec
        variant = span.variant
        inputs = self._inputs[span.quantized]
        hidden = self._hidden_activations(span)
        fused_quantizer = isinstance(hidden, Fp8Activations) and variant.block_n == TILE
        unsorted_routes = UNSORTED_ROUTES if variant.block_m <= _UNSORTED_BLOCK_M else 0
        bias_dtype = spec.dtype if spec.bias else None
        shared: dict[str, Any] = {
            "bias_ptr": bias_dtype,
            "ids_ptr": torch.int32,
            "order_ptr": torch.int32,
            "tiles_ptr": torch.int32,
            "UNSORTED_ROUTES": unsorted_routes,
            "PDL": has_dependent_launch(self.runtime),
        }
        first_loop = self.main_loop_arguments(self._for_gate_up(variant), inputs, spec.hidden_size)
        gate_up = EXPERT_GEMM.binary(
            **first_loop,
            **shared,
            up_ptr=first_loop["w_ptr"] if spec.gated else None,
            up_scale_ptr=first_loop["scale_ptr"] if spec.gated else None,
            up_global_ptr=first_loop["global_ptr"] if spec.gated else None,
            up_bias_ptr=bias_dtype if spec.gated else None,
            out_ptr=FP8 if fused_quantizer else self._result_dtype,
            out_scale_ptr=torch.float32 if fused_quantizer else None,
            route_weight_ptr=None,
            ACT_FN=spec.act_fn,
            SECOND_INPUT=self._has_two_inputs,
        )
        down = EXPERT_GEMM.binary(
            **self.main_loop_arguments(variant.for_down, hidden, self._width),
            **shared,
            up_ptr=None,
            up_scale_ptr=None,
            up_global_ptr=None,
            up_bias_ptr=None,
            out_ptr=self._result_dtype,
            out_scale_ptr=None,
            route_weight_ptr=torch.float32,
            ACT_FN=False,
            SECOND_INPUT=False,
        )
        return _Config(
            span=span,
            variant=variant,
            inputs=inputs,
            hidden=hidden,
            gate_up=gate_up,
            down=down,
            sorter=RouteSorter(spec.num_experts, variant.block_m, unsorted_routes, self.runtime),
            fused_quantizer=fused_quantizer,
        )

    def _for_gate_up(self, variant: Variant) -> Variant:
        """Two tall tiles of inputs fit in the room of one if their steps are half as long."""
        is_tall = variant.block_m > _UNSORTED_BLOCK_M
        # Batch invariance needs one length of step for all heights.
        if self._has_two_inputs and (is_tall or self.batch_invariant):
            return replace(variant, block_k=TILE // 2)
        return variant

    def _hidden_activations(self, span: TokenRange) -> Activations:
        if self._result_dtype == torch.float32:
            return ScaledFloat16(self.spec, self.runtime)
        return self.activations(span, self._result_dtype, by_expert=True)

    def _routes(self) -> Iterator[Route]:
        for config in self._configs:
            span = config.span
            last_unsorted = min(span.last, config.sorter.unsorted_routes // self.spec.top_k)
            first_sorted = max(span.first, last_unsorted + 1)
            if span.first <= last_unsorted:
                yield self.route(span, span.first, last_unsorted, "no sort")
            if first_sorted <= span.last:
                yield self.route(span, first_sorted, span.last, "sorted by expert")

    def _configs_within(self, limits: Limits) -> Iterator[tuple[_Config, int]]:
        """Yield each config that a call within `limits` may take, with its largest token count."""
        for config in self._configs:
            if config.span.first <= limits.tokens:
                yield config, min(config.span.last, limits.tokens)

    def binaries(self, limits: Limits) -> list[Binary]:
        binaries = [self._sum]
        if self.spec.global_experts is not None:
            binaries.append(self._mapper.binary)
        for permuter in self._input_permuter, self._hidden_permuter:
            if permuter is not None:
                binaries.append(permuter.binary)
        for config, tokens in self._configs_within(limits):
            binaries += [*config.inputs.binaries, config.gate_up]
            if not config.fused_quantizer:
                binaries += config.hidden.binaries
            binaries.append(config.down)
            if tokens * self.spec.top_k > config.sorter.unsorted_routes:
                binaries.append(config.sorter.binary)
        return binaries

    def scratch_bytes(self, limits: Limits) -> int:
        spec = self.spec
        most = 0
        for config, tokens in self._configs_within(limits):
            num_routes = tokens * spec.top_k
            local_ids_bytes = num_routes * torch.int32.itemsize
            result_columns = spec.hidden_size
            if not config.fused_quantizer:
                result_columns += self._width
            if spec.act_order:
                result_columns += 2 * spec.hidden_size + self._width
            size = (
                local_ids_bytes
                + config.sorter.scratch_bytes(num_routes)
                + config.inputs.scratch_bytes(tokens, spec.hidden_size)
                + config.hidden.scratch_bytes(num_routes, self._width)
                + num_routes * result_columns * self._result_dtype.itemsize
            )
            most = max(most, size)
        return most

    def inputs_at(self, tokens: int) -> Activations:
        """Return the form in which the first product takes this many tokens."""
        return self._configs[bisect_left(self.last_tokens, tokens)].inputs

    def inputs_within(self, limits: Limits) -> list[Activations]:
        """Return each form that `inputs_at` gives within `limits`, once."""
        return list(dict.fromkeys(config.inputs for config, _ in self._configs_within(limits)))

    def run_into(self, out: Tensor, buffers: Buffers, *inputs: Any) -> None:
        x, topk_ids, topk_weights = inputs
        self.run(buffers, x, topk_ids, topk_weights, out)

    def run(
        self,
        buffers: Buffers,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        out: Tensor | None = None,
    ) -> Tensor:
        """x: [tokens, hidden_size]; topk_ids, topk_weights: [tokens, top_k] -> as `x`."""
        tokens = x.shape[0]
        config = self._configs[bisect_left(self.last_tokens, tokens)]
        if self.spec.global_experts is not None:
            topk_ids = self._mapper.local_ids(topk_ids, buffers["expert_map"])
        routing = config.sorter.group(topk_ids, tokens * self.spec.top_k)
        inputs = config.inputs.prepare(aligned(x), buffers.get("shared_input_scale"))
        hidden = self._run_gate_up(config, buffers, inputs, routing)
        # The down product can reuse the memory of quantized inputs.
        del inputs
        routed = self._run_down(config, buffers, hidden, routing, topk_weights)
        return self._sum_routes(routed, routing, tokens, out)

    def run_as_parts(
        self, buffers: Buffers, inputs: Operand, topk_ids: Tensor, topk_weights: Tensor
    ) -> Tensor:
        """Run on inputs in the form of `inputs_at`, for ids that all name an expert.

        Returns `[top_k, tokens, hidden_size]`, whose sum is the result of `run`. With a reason in
        `why_routes_are_summed`, it returns that sum as `[1, tokens, hidden_size]`.
        """
        tokens, top_k = topk_ids.shape
        routed, routing = self._run_routes(buffers, inputs, topk_ids, topk_weights)
        if self.why_routes_are_summed is not None:
            return self._sum_routes(routed, routing, tokens)[None]
        width = self.spec.hidden_size
        return routed.as_strided((top_k, tokens, width), (width, top_k * width, 1))

    def run_summed(
        self,
        buffers: Buffers,
        inputs: Operand,
        topk_ids: Tensor,
        topk_weights: Tensor,
        out: Tensor | None = None,
    ) -> Tensor:
        """Like `run_as_parts`, but return the sum `[tokens, hidden_size]`, in `out` if given."""
        tokens, top_k = topk_ids.shape
        routed, routing = self._run_routes(buffers, inputs, topk_ids, topk_weights)
        is_complete = self.why_routes_are_summed is None and routed.dtype == self.spec.dtype
        if top_k == 1 and is_complete and out is None:
            return routed
        return self._sum_routes(routed, routing, tokens, out)

    def _run_routes(
        self, buffers: Buffers, inputs: Operand, topk_ids: Tensor, topk_weights: Tensor
    ) -> tuple[Tensor, Routing]:
        tokens, top_k = topk_ids.shape
        config = self._configs[bisect_left(self.last_tokens, tokens)]
        if self.spec.global_experts is not None:
            topk_ids = self._mapper.local_ids(topk_ids, buffers["expert_map"])
        routing = config.sorter.group(topk_ids, tokens * top_k)
        hidden = self._run_gate_up(config, buffers, inputs, routing)
        return self._run_down(config, buffers, hidden, routing, topk_weights), routing

    def _sum_routes(
        self, routed: Tensor, routing: Routing, tokens: int, out: Tensor | None = None
    ) -> Tensor:
        spec = self.spec
        if out is None:
            out = routed.new_empty((tokens, spec.hidden_size), dtype=spec.dtype)
        self.runtime.launch(
            self._sum,
            (tokens, self._sum_blocks, 1),
            routed,
            routing.ids,
            out,
            spec.hidden_size,
            routing.stride_ids,
            spec.num_experts,
        )
        return out

    def _run_gate_up(
        self, config: _Config, buffers: Buffers, inputs: Operand, routing: Routing
    ) -> Operand:
        """Return the activated rows `[num_routes, width]`, prepared for the down product."""
        spec = self.spec
        first, second = self._first, self._second
        x_values, x_scales, x_row_scales = inputs
        routes_per_row = spec.top_k
        if self._input_permuter is not None:
            names = (first, second) if spec.gated else (first,)
            orders = [buffers[each.input_order] for each in names]
            x_values = self._input_permuter.run(x_values, orders, routing)
            routes_per_row = 1
        out_scales = None
        if config.fused_quantizer:
            out, out_scales = Fp8Activations.allocate(x_values, routing.num_routes, self._width)
        else:
            out = x_values.new_empty((routing.num_routes, self._width), dtype=self._result_dtype)
        column_tiles = self._width // config.variant.block_n
        # Both products spell their arguments out: building groups adds a tenth to the host time.
        self.runtime.launch(
            config.gate_up,
            (routing.num_tiles * column_tiles, 1, 1),
            x_values,
            x_scales,
            x_row_scales,
            buffers.get(first.values),
            buffers.get(first.scales),
            buffers.get(first.global_scale),
            buffers.get(second.values),
            buffers.get(second.scales),
            buffers.get(second.global_scale),
            buffers.get(first.bias),
            buffers.get(second.bias),
            out,
            out_scales,
            None,  # route_weight_ptr
            routing.ids,
            routing.order,
            routing.tiles,
            routing.num_routes,
            routes_per_row,
            spec.num_experts,
            self._width,  # n
            spec.hidden_size,  # k
            x_values.stride(0),
            routing.stride_ids,
            spec.intermediate_size,  # bias_size
            spec.swiglu_limit,
        )
        if config.fused_quantizer:
            return out, out_scales, None
        experts = routing.ids, routing.stride_ids, spec.num_experts
        return config.hidden.prepare(out, buffers.get("down_input_scale"), experts)

    def _run_down(
        self,
        config: _Config,
        buffers: Buffers,
        hidden: Operand,
        routing: Routing,
        topk_weights: Tensor,
    ) -> Tensor:
        """Return each route's weighted result, `[num_routes, hidden_size]`."""
        spec = self.spec
        x_values, x_scales, x_row_scales = hidden
        if self._hidden_permuter is not None:
            x_values = self._hidden_permuter.run(x_values, [buffers["down_input_order"]], routing)
        out = x_values.new_empty((routing.num_routes, spec.hidden_size), dtype=self._result_dtype)
        column_tiles = ceil_div(spec.hidden_size, config.variant.for_down.block_n)
        self.runtime.launch(
            config.down,
            (routing.num_tiles * column_tiles, 1, 1),
            x_values,
            x_scales,
            x_row_scales,
            buffers.get("down_values"),
            buffers.get("down_scales"),
            buffers.get("down_global_scale"),
            None,  # up_ptr
            None,  # up_scale_ptr
            None,  # up_global_ptr
            buffers.get("down_bias"),
            None,  # up_bias_ptr
            out,
            None,  # out_scale_ptr
            topk_weights.contiguous(),
            routing.ids,
            routing.order,
            routing.tiles,
            routing.num_routes,
            1,  # routes_per_row
            spec.num_experts,
            spec.hidden_size,  # n
            self._width,  # k
            x_values.stride(0),
            routing.stride_ids,
            spec.hidden_size,  # bias_size
            0.0,  # limit
        )
        return out
