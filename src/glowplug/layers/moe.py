"""The mixture-of-experts layer."""

from collections.abc import Mapping

import torch
from torch import Tensor

from glowplug.checks import check_tensor
from glowplug.formats import QuantizedWeight
from glowplug.layers import custom_ops
from glowplug.layers.weighted import WeightedLayer, as_weight, weight_facts
from glowplug.ops import MoeSpec


class MoE(WeightedLayer[MoeSpec]):
    """The weighted sum of `down(act_fn(gate(x)) * up(x))` over each token's experts.

    gate, up: [experts, intermediate, hidden]; down: [experts, hidden, intermediate].
    """

    def __init__(
        self,
        gate: QuantizedWeight | Tensor,
        up: QuantizedWeight | Tensor,
        down: QuantizedWeight | Tensor,
        *,
        top_k: int,
        act_fn: str = "silu",
        dtype: torch.dtype = torch.bfloat16,
        backend: str = "auto",
        activations: str = "auto",
    ) -> None:
        given = {"gate": gate, "up": up, "down": down}
        weights = {role: as_weight(role, weight, ndim=3) for role, weight in given.items()}
        gate = weights["gate"]
        experts, width, hidden = gate.shape
        for role, shape in ("up", (experts, width, hidden)), ("down", (experts, hidden, width)):
            weight = weights[role]
            if weight.shape != shape:
                raise ValueError(f"{role} must be {list(shape)}, got {list(weight.shape)}")
            if (weight.format, weight.device) != (gate.format, gate.device):
                raise ValueError(
                    f"{role} is {weight.format} on {weight.device}, "
                    f"but gate is {gate.format} on {gate.device}"
                )
            if (weight.input_scale is None) != (gate.input_scale is None):
                raise ValueError(f"only one of gate and {role} has an input scale")
        facts = weight_facts(weights)
        spec = MoeSpec(
            experts, hidden, width, top_k, act_fn, dtype=dtype, activations=activations, **facts
        )
        super().__init__(spec, backend, weights, {})

    def _derive(self, weights: Mapping[str, QuantizedWeight]) -> dict[str, Tensor]:
        gate, up = weights["gate"].input_scale, weights["up"].input_scale
        if gate is None or up is None:
            return {}
        # A token is quantized once for all of its experts, so they share the largest scale.
        return {"shared_input_scale": torch.maximum(gate, up).amax()}

    def forward(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        """x: [T, hidden]; topk_ids: int32 or int64 [T, top_k]; topk_weights: float32 [T, top_k].

        An id of -1, or any other that names no expert, adds nothing. A repeated id counts twice.
        """
        spec, device = self.spec, self._device
        check_tensor("x", x, ("tokens", spec.hidden_size), (spec.dtype,), device)
        routes = x.shape[0], spec.top_k
        check_tensor("topk_ids", topk_ids, routes, (torch.int32, torch.int64), device)
        check_tensor("topk_weights", topk_weights, routes, (torch.float32,), device)
        if torch.compiler.is_compiling():
            return custom_ops.moe(x, topk_ids, topk_weights, list(self.buffers()), self._key)
        plan = self._plan or self._bind()
        if x.shape[0] == 0:
            return x.new_empty(x.shape)
        if x.requires_grad or topk_weights.requires_grad:
            return custom_ops.InferenceOnly.apply(
                plan.run, self._buffers, x, topk_ids, topk_weights
            )
        return plan.run(self._buffers, x, topk_ids, topk_weights)
