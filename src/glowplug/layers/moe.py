"""The mixture-of-experts layer."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from glowplug._util.checks import FLOAT_DTYPES, check_count, check_tensor
from glowplug.errors import ReloadError
from glowplug.formats import QuantizedWeight
from glowplug.layers import custom_ops
from glowplug.layers.calls import run_plan
from glowplug.layers.weighted import WeightedLayer, as_weight, checked, weight_facts
from glowplug.ops import MoeSpec


def _check_alike(weights: Mapping[str, QuantizedWeight]) -> None:
    name, first = next(iter(weights.items()))
    experts, width, hidden = first.shape
    for role, weight in weights.items():
        shape = (experts, hidden, width) if role == "down" else (experts, width, hidden)
        if weight.shape != shape:
            raise ValueError(f"{role} must be {list(shape)}, got {list(weight.shape)}")
        if (weight.format, weight.device) != (first.format, first.device):
            raise ValueError(
                f"{role} is {weight.format} on {weight.device}, "
                f"but {name} is {first.format} on {first.device}"
            )
        if (weight.input_scale is None) != (first.input_scale is None):
            raise ValueError(f"only one of {name} and {role} has an input scale")


def _biases(
    weights: Mapping[str, QuantizedWeight], given: Mapping[str, Tensor | None]
) -> dict[str, Tensor]:
    """Return all biases or none, so that kernels come in two kinds. Missing ones are zero."""
    if "gate" not in weights and given["gate"] is not None:
        raise ValueError("gate_bias needs a gate")
    if all(bias is None for bias in given.values()):
        return {}
    biases = {}
    for role, weight in weights.items():
        name, shape, bias = f"{role}_bias", tuple(weight.shape[:2]), given[role]
        biases[name] = torch.zeros(shape, device=weight.device) if bias is None else bias
        check_tensor(name, biases[name], shape, tuple(FLOAT_DTYPES.values()), weight.device)
    return biases


def _as_map(given: Tensor | Sequence[int], experts: int) -> Tensor:
    if isinstance(given, Sequence):
        given = torch.tensor([check_count("an entry of expert_map", i, -1) for i in given]).long()
    place = getattr(given, "device", torch.device("cpu"))
    check_tensor("expert_map", given, ("ids",), (torch.int32, torch.int64), place)
    if not given.is_meta and not ((given >= -1) & (given < experts)).all():
        raise ValueError(f"expert_map must hold -1 or experts of this layer, 0 to {experts - 1}")
    return given.int()


class MoE(WeightedLayer[MoeSpec]):
    """The weighted sum of `down(act_fn(gate(x)) * up(x))` over each token's experts.

    gate, up: [experts, intermediate, hidden]; down: [experts, hidden, intermediate]. With no
    gate, the activation is applied to `up(x)`. Biases are `[experts, outputs]`.
    expert_map: for each id, the expert of this rank that it names, or -1.
    """

    def __init__(
        self,
        gate: QuantizedWeight | Tensor | None,
        up: QuantizedWeight | Tensor,
        down: QuantizedWeight | Tensor,
        *,
        top_k: int,
        act_fn: str = "silu",
        gate_bias: Tensor | None = None,
        up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        expert_map: Tensor | Sequence[int] | None = None,
        swiglu_limit: float = 7.0,
        dtype: torch.dtype = torch.bfloat16,
        backend: str = "auto",
        activations: str = "auto",
    ) -> None:
        given = {"up": up, "down": down} if gate is None else {"gate": gate, "up": up, "down": down}
        weights = {role: as_weight(role, weight, ndim=3) for role, weight in given.items()}
        weights = checked(weights)
        _check_alike(weights)
        experts, width, hidden = weights["up"].shape
        extras = _biases(weights, {"gate": gate_bias, "up": up_bias, "down": down_bias})
        has_bias = bool(extras)
        if expert_map is not None:
            expert_map = _as_map(expert_map, experts)
            extras["expert_map"] = expert_map.to(weights["up"].device)
        spec = MoeSpec(
            experts,
            hidden,
            width,
            top_k,
            act_fn,
            gated=gate is not None,
            bias=has_bias,
            swiglu_limit=swiglu_limit,
            global_experts=None if expert_map is None else len(expert_map),
            dtype=dtype,
            activations=activations,
            **weight_facts(weights),
        )
        super().__init__(spec, backend, weights, extras)
        # On the meta device, the buffer has no values.
        self._given_map = None if expert_map is None or expert_map.is_meta else expert_map.tolist()

    def _derive(self, weights: Mapping[str, QuantizedWeight]) -> dict[str, Tensor]:
        gate, up = weights.get("gate", weights["up"]).input_scale, weights["up"].input_scale
        if gate is None or up is None:
            return {}
        # A token is quantized once for all of its experts, so they share the largest scale.
        return {"shared_input_scale": torch.maximum(gate, up).amax()}

    def _load(self, tensors: dict[str, Tensor], device: torch.device, assign: bool) -> None:
        if "expert_map" in tensors:
            _as_map(tensors["expert_map"], self.spec.num_experts)
        super()._load(tensors, device, assign)

    def forward(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        """x: [T, hidden]; topk_ids: int32 or int64 [T, top_k]; topk_weights: float32 [T, top_k].

        An id of -1, or any other that names no expert, adds nothing. A repeated id counts twice.
        """
        if self.reload_error is not None:
            raise ReloadError(self.reload_error)
        spec, device = self.spec, self._device
        check_tensor("x", x, ("tokens", spec.hidden_size), (spec.dtype,), device)
        routes = x.shape[0], spec.top_k
        check_tensor("topk_ids", topk_ids, routes, (torch.int32, torch.int64), device)
        check_tensor("topk_weights", topk_weights, routes, (torch.float32,), device)
        if torch.compiler.is_compiling():
            return custom_ops.moe(x, topk_ids, topk_weights, list(self.buffers()), self.op_key)
        plan = self._plan or self._bind()
        if x.shape[0] == 0:
            return x.new_empty(x.shape)
        if x.requires_grad or topk_weights.requires_grad:
            return custom_ops.InferenceOnly.apply(
                run_plan, plan, self._buffers, x, topk_ids, topk_weights
            )
        return run_plan(plan, self._buffers, x, topk_ids, topk_weights)
