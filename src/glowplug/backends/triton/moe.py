"""The MoE plan and launcher: sort, gate and up, down, sum."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from glowplug.backends.base import Buffers, Refusal, Route
from glowplug.backends.triton.activations import (
    Activations,
    Fp8Activations,
    Operand,
    ScaledFloat16,
)
from glowplug.backends.triton.base import VECTOR, aligned, index_words
from glowplug.backends.triton.kernels.moe import EXPERT_GEMM, MAP_ROUTES, SORT_ROUTES, SUM_ROUTES
from glowplug.backends.triton.layout import TILE
from glowplug.backends.triton.tables import Table
from glowplug.backends.triton.weighted import Span, WeightedPlan
from glowplug.formats import get_format
from glowplug.formats.base import FP8, ceil_div, round_up
from glowplug.jit.binary import Binary
from glowplug.jit.runtime import Runtime
from glowplug.ops import MoeSpec
from glowplug.ops.limits import Limits
from glowplug.ops.moe import activation_dtype

# Up to this many routes, each program finds its own rows and the sort is not launched.
UNSORTED_ROUTES = 128
MAX_TOP_K = 64
_SUM_BLOCK = _MAP_BLOCK = 1024
MAP_BINARY = MAP_ROUTES.binary(
    **dict.fromkeys(("ids_ptr", "map_ptr", "out_ptr"), torch.int32), BLOCK=_MAP_BLOCK, warps=4
)


def local_ids(runtime: Runtime, topk_ids: Tensor, expert_map: Tensor) -> Tensor:
    (ids, stride), routes = index_words(topk_ids), topk_ids.numel()
    out = ids.new_empty(topk_ids.shape)
    grid = ceil_div(routes, _MAP_BLOCK), 1, 1
    runtime.launch(MAP_BINARY, grid, ids, expert_map, out, routes, stride, len(expert_map))
    return out


@dataclass(frozen=True)
class _Step:
    span: Span
    inputs: Activations
    hidden: Activations
    gate_up: Binary
    down: Binary
    unsorted_routes: int
    # The first product's epilogue quantizes its result, as it can when a tile spans a scale block.
    fused_quantizer: bool


def _weight(buffers: Buffers, role: str) -> Iterator[Tensor | None]:
    return (buffers.get(f"{role}_{field}") for field in ("values", "scales", "global_scale"))


class TritonMoe(WeightedPlan[MoeSpec]):
    def __init__(self, spec: MoeSpec, runtime: Runtime, table: Table) -> None:
        if spec.hidden_size % VECTOR:
            raise Refusal(
                f"Triton's MoE needs a hidden size that is a multiple of {VECTOR}; "
                f"it is {spec.hidden_size}"
            )
        if spec.top_k > MAX_TOP_K:
            raise Refusal(f"Triton's MoE needs top_k of at most {MAX_TOP_K}; it is {spec.top_k}")
        # The table's sizes are the mean number of routes per expert.
        named = spec.global_experts or spec.num_experts
        super().__init__(spec, runtime, table, lambda size: size * named // spec.top_k)
        self._width = round_up(spec.intermediate_size, TILE)
        # The dtype of both products' results, for which float16 has too little range. Quantized
        # weights can be decoded to bfloat16. Float16 weights need rows that are scaled to fit.
        self._result_dtype = activation_dtype(spec.dtype)
        if spec.dtype == torch.float16 and not get_format(spec.format).quantized:
            self._result_dtype = torch.float32
        self._steps = [self._step(span) for span in self.spans]
        self._ends = [span.last for span in self.spans]
        self._sort = SORT_ROUTES.binary(
            ids_ptr=torch.int32, order_ptr=torch.int32, tiles_ptr=torch.int32, BLOCK=4096, warps=16
        )
        self._sum = SUM_ROUTES.binary(
            routed_ptr=self._result_dtype,
            ids_ptr=torch.int32,
            out_ptr=spec.dtype,
            TOP_K=spec.top_k,
            BLOCK=_SUM_BLOCK,
            warps=4,
        )
        self.routes = tuple(route for step in self._steps for route in self._routes(step))

    def _step(self, span: Span) -> _Step:
        spec, variant = self.spec, span.variant
        inputs, hidden = self.activations(span), self._hidden_activations(span)
        fused = isinstance(hidden, Fp8Activations) and variant.block_n == TILE
        unsorted = UNSORTED_ROUTES if variant.block_m == 16 else 0
        shared = {
            "bias_ptr": spec.dtype if spec.bias else None,
            "ids_ptr": torch.int32,
            "order_ptr": torch.int32,
            "tiles_ptr": torch.int32,
            "UNSORTED_ROUTES": unsorted,
        }
        first = self.product(variant, inputs, spec.hidden_size)
        second = first | shared if spec.gated else {}
        gate_up = EXPERT_GEMM.binary(
            **first,
            **shared,
            up_ptr=second.get("w_ptr"),
            up_scale_ptr=second.get("scale_ptr"),
            up_global_ptr=second.get("global_ptr"),
            up_bias_ptr=second.get("bias_ptr"),
            ACT_FN=spec.act_fn,
            out_ptr=FP8 if fused else self._result_dtype,
            out_scale_ptr=torch.float32 if fused else None,
            route_weight_ptr=None,
        )
        down = EXPERT_GEMM.binary(
            **self.product(variant.down or variant, hidden, self._width),
            **shared,
            **dict.fromkeys(("up_ptr", "up_scale_ptr", "up_global_ptr", "up_bias_ptr")),
            out_scale_ptr=None,
            ACT_FN=False,
            out_ptr=self._result_dtype,
            route_weight_ptr=torch.float32,
        )
        return _Step(span, inputs, hidden, gate_up, down, unsorted, fused)

    def _hidden_activations(self, span: Span) -> Activations:
        if self._result_dtype == torch.float32:
            return ScaledFloat16(self.spec, self.runtime)
        return self.activations(span, self._result_dtype, by_expert=True)

    def _routes(self, step: _Step) -> Iterator[Route]:
        span = step.span
        last_unsorted = min(span.last, step.unsorted_routes // self.spec.top_k)
        if span.first <= last_unsorted:
            yield self.route(span, span.first, last_unsorted, "no sort")
        if last_unsorted < span.last:
            yield self.route(
                span, max(span.first, last_unsorted + 1), span.last, "sorted by expert"
            )

    def _reachable(self, limits: Limits) -> Iterator[tuple[_Step, int]]:
        """Yield each step within `limits`, with its most tokens."""
        for step in self._steps:
            if step.span.first <= limits.tokens:
                yield step, min(step.span.last, limits.tokens)

    def binaries(self, limits: Limits) -> list[Binary]:
        binaries = [self._sum, *[MAP_BINARY] * bool(self.spec.global_experts)]
        for step, tokens in self._reachable(limits):
            binaries += [*step.inputs.binaries, step.gate_up, *step.hidden.binaries, step.down]
            if tokens * self.spec.top_k > step.unsorted_routes:
                binaries.append(self._sort)
        return binaries

    def scratch_bytes(self, limits: Limits) -> int:
        spec, most = self.spec, 0
        for step, tokens in self._reachable(limits):
            routes = tokens * spec.top_k
            size = 4 * (2 * routes + 3 * self._sorted_tiles(step, routes))
            size += step.inputs.scratch_bytes(tokens, spec.hidden_size)
            size += step.hidden.scratch_bytes(routes, self._width)
            results = spec.hidden_size + (0 if step.fused_quantizer else self._width)
            size += self._result_dtype.itemsize * routes * results
            most = max(most, size)
        return most

    def _sorted_tiles(self, step: _Step, routes: int) -> int:
        return routes // step.span.variant.block_m + self.spec.num_experts

    def run(self, buffers: Buffers, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        spec, launch, width = self.spec, self.runtime.launch, self._width
        tokens, size, experts = x.shape[0], spec.hidden_size, spec.num_experts
        routes = tokens * spec.top_k
        step = self._steps[bisect_left(self._ends, tokens)]
        variant = step.span.variant

        if spec.global_experts:
            topk_ids = local_ids(self.runtime, topk_ids, buffers["expert_map"])
        ids, stride_ids = index_words(topk_ids)
        order, tiles, num_tiles = ids, ids, routes
        if routes > step.unsorted_routes:
            num_tiles = self._sorted_tiles(step, routes)
            order, tiles = ids.new_empty((routes,)), ids.new_empty((num_tiles, 3))
            launch(
                self._sort, (experts, 1, 1), ids, order, tiles, routes, stride_ids, variant.block_m
            )

        inputs = step.inputs.prepare(aligned(x), buffers.get("shared_input_scale"))
        hidden: Operand
        if step.fused_quantizer:
            hidden = *Fp8Activations.allocate(x, routes, width), None
        else:
            hidden = x.new_empty((routes, width), dtype=self._result_dtype), None, None
        # An ungated layer has no gate buffers, so all of its second weight is None.
        first, second = ("gate", "up") if spec.gated else ("up", "gate")
        launch(
            step.gate_up, (num_tiles * (width // variant.block_n), 1, 1), *inputs,
            *_weight(buffers, first), *_weight(buffers, second),
            buffers.get(f"{first}_bias"), buffers.get(f"{second}_bias"), hidden[0], hidden[1], None,
            ids, order, tiles, routes, spec.top_k, experts, width, size,
            inputs[0].stride(0), stride_ids, spec.intermediate_size, spec.swiglu_limit,
        )  # fmt: skip
        if not step.fused_quantizer:
            scale = buffers.get("down_input_scale")
            hidden = step.hidden.prepare(hidden[0], scale, (ids, stride_ids, experts))

        routed = x.new_empty((routes, size), dtype=self._result_dtype)
        column_tiles = ceil_div(size, (variant.down or variant).block_n)
        launch(
            step.down, (num_tiles * column_tiles, 1, 1), *hidden,
            *_weight(buffers, "down"), None, None, None, buffers.get("down_bias"), None,
            routed, None, topk_weights.contiguous(), ids, order, tiles,
            routes, 1, experts, size, width, hidden[0].stride(0), stride_ids, size, 0.0,
        )  # fmt: skip
        out = x.new_empty((tokens, size))
        grid = tokens, ceil_div(size, _SUM_BLOCK), 1
        launch(self._sum, grid, routed, ids, out, size, stride_ids, experts)
        return out
