"""The trial of a fused MoE plan."""

from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from glowplug.backends.b12x.base import Bucket
from glowplug.backends.b12x.trials.weighted import (
    DISTINCT_TOKENS,
    LARGEST_NORMAL_INPUT,
    WeightedTrial,
)
from glowplug.formats import QuantizedWeight
from glowplug.ops import moe

if TYPE_CHECKING:
    from glowplug.backends.b12x.moe import B12xMoe

# The down projection's input is a product of two values, so it can be about the square of one.
_LARGEST_DOWN_INPUT = 24
_NO_EXPERT = -1


class MoeTrial(WeightedTrial):
    def __init__(self, plan: "B12xMoe", checks: bool) -> None:
        super().__init__(plan, checks)
        self._plan = plan
        spec = plan.spec
        weights = self._random_experts()
        self._buffers = self._pack(weights)
        num_ids = spec.num_experts
        if spec.global_experts:
            num_ids = spec.global_experts
            self._buffers["expert_map"] = self._expert_map(spec.global_experts)
        self._x = self._random.normal(DISTINCT_TOKENS, spec.hidden_size)
        self._topk_ids, self._topk_weights = self._random_routing(num_ids)
        if checks:
            kinds = {route.activations == "quantized" for route in plan.routes}
            # By whether the activations are quantized.
            self._expected = {quantized: self._reference(weights, quantized) for quantized in kinds}

    def _reference(self, weights: dict[str, QuantizedWeight], quantized: bool) -> Tensor:
        spec = self._plan.spec
        return moe.reference(
            self._x,
            gate=weights.get("gate"),
            up=weights["up"],
            down=weights["down"],
            topk_ids=self._topk_ids,
            topk_weights=self._topk_weights,
            quantized=quantized,
            activation_format=spec.activation_format,
            act_fn=spec.act_fn,
            swiglu_limit=spec.swiglu_limit,
            expert_map=self._buffers.get("expert_map"),
        )

    def _random_experts(self) -> dict[str, QuantizedWeight]:
        spec = self._plan.spec
        up_shape = (spec.num_experts, spec.intermediate_size, spec.hidden_size)
        down_shape = (spec.num_experts, spec.hidden_size, spec.intermediate_size)
        weights = {"up": self._random_weight(up_shape, largest_input=LARGEST_NORMAL_INPUT)}
        if spec.gated:
            gate = self._random_weight(up_shape, largest_input=LARGEST_NORMAL_INPUT)
            # b12x keeps gate and up as one matrix, with one global scale.
            weights["gate"] = replace(gate, global_scale=weights["up"].global_scale)
        weights["down"] = self._random_weight(down_shape, largest_input=_LARGEST_DOWN_INPUT)
        return weights

    def _expert_map(self, global_experts: int) -> Tensor:
        """Return a map that cycles through -1, for another rank's expert, and all local experts."""
        global_ids = torch.arange(global_experts, dtype=torch.int32, device=self.device)
        return global_ids % (self._plan.spec.num_experts + 1) - 1

    def _random_routing(self, num_ids: int) -> tuple[Tensor, Tensor]:
        """Return expert ids, and routing weights from 1/4 to 1, for the distinct tokens."""
        shape = (DISTINCT_TOKENS, self._plan.spec.top_k)
        topk_ids = self._random.integers(0, num_ids, shape)
        topk_weights = self._random.integers(32, 128, shape).float() / 128
        # Token 1 names an expert twice, token 2 names only one, and token 3 names none.
        topk_ids[1, -1] = topk_ids[1, 0]
        topk_ids[2, 1:] = _NO_EXPERT
        topk_ids[3] = _NO_EXPERT
        return topk_ids, topk_weights

    def run(self, bucket: Bucket) -> None:
        for tokens in self._plan.counts_to_warm(bucket):
            self._run_tokens(bucket, tokens)

    def _run_tokens(self, bucket: Bucket, tokens: int) -> None:
        token_ids = torch.arange(tokens, device=self.device) % DISTINCT_TOKENS
        x = self._repeat_tokens(self._x, token_ids)
        topk_ids = self._topk_ids[token_ids]
        topk_weights = self._topk_weights[token_ids]

        def call() -> Tensor:
            return self._plan.run(self._buffers, x, topk_ids, topk_weights)

        def compare(out: Tensor) -> None:
            expected = self._expected[self._quantizes_activations(tokens)]
            self._compare_tokens(bucket, out, expected, token_ids)

        def take_other_tokens() -> None:
            token_ids.add_(1).remainder_(DISTINCT_TOKENS)
            x.copy_(self._x[token_ids])
            topk_ids.copy_(self._topk_ids[token_ids])
            topk_weights.copy_(self._topk_weights[token_ids])

        self._run_and_replay(call, compare, take_other_tokens)
