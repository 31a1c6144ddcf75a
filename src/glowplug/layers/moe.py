"""The mixture-of-experts layer."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.compiler import is_compiling

from glowplug._util.checks import FLOAT_DTYPES, check_count, check_tensor
from glowplug.formats import QuantizedWeight
from glowplug.layers import custom_ops
from glowplug.layers.calls import run_plan, run_plan_into
from glowplug.layers.gradients import MoeFunction
from glowplug.layers.outputs import check_out, needs_autograd
from glowplug.layers.storage import FusedNames, StackLayout
from glowplug.layers.weight_checks import Weights, as_weight, check_scales, spec_fields_of
from glowplug.layers.weighted import WeightedLayer
from glowplug.ops import MoeSpec
from glowplug.selection import BackendChoice

if TYPE_CHECKING:
    from glowplug.layers.staging.moe import MoeSlicer

_ID_DTYPES = (torch.int32, torch.int64)


class MoE(WeightedLayer[MoeSpec]):
    """A fused mixture of experts. The caller does the routing.

    For each token it returns the weighted sum of `down(act_fn(gate(x)) * up(x))` over the token's
    experts. The layer keeps its own copies of all tensors, on the weights' device. A backward pass
    gives gradients for `x` and the routing weights only.

    Args:
        gate: `[experts, intermediate, hidden]`. With None, the activation is applied to `up(x)`.
        up: `[experts, intermediate, hidden]`.
        down: `[experts, hidden, intermediate]`. All three must have the same format and device. A
            plain tensor counts as unquantized.
        top_k: The number of experts for each token.
        act_fn: "silu", "gelu", "gelu_tanh", "relu2", "swigluoai" or "clamped_silu".
        gate_bias: `[experts, intermediate]`. If any bias is given, the others default to zeros.
        up_bias: `[experts, intermediate]`.
        down_bias: `[experts, hidden]`.
        expert_map: For expert parallelism: for each id that the router gives, the index of that
            expert in this layer, or -1 if another rank has it.
        swiglu_limit: Where "swigluoai" and "clamped_silu" clamp.
        dtype: The dtype of the input and the output.
        backend: "auto" takes the first back end that can run the layer. A list of names is an
            order of preference. One name pins that back end, and never falls back.
        activations: "a16" never quantizes activations and "quantized" always does. "auto" does at
            the token counts where that is faster, if the checkpoint allows it.
        batch_invariant: A token's result has the same bits alone and in any batch, at a cost in
            speed. "auto" then quantizes activations at all token counts or at none.

    Raises:
        TypeError, ValueError: An argument has a wrong type, shape or value.
        NoBackendError: None of the requested back ends can run the layer.
    """

    takes_unread_tensors = True
    # How sources store stacked experts, if the model that the layer is in has said.
    stack_layout: StackLayout | None = None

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
        backend: BackendChoice = "auto",
        activations: str = "auto",
        batch_invariant: bool = False,
    ) -> None:
        weights = {}
        if gate is not None:
            weights["gate"] = as_weight("gate", gate, ndim=3)
        weights["up"] = as_weight("up", up, ndim=3)
        weights["down"] = as_weight("down", down, ndim=3)
        weights = check_scales(weights)
        _check_weights_agree(weights)
        num_experts, intermediate_size, hidden_size = weights["up"].shape

        biases = _complete_biases(weights, {"gate": gate_bias, "up": up_bias, "down": down_bias})
        extras = dict(biases)
        if expert_map is not None:
            expert_map = _as_expert_map(expert_map, num_experts)
            extras["expert_map"] = expert_map.to(weights["up"].device)

        spec = MoeSpec(
            num_experts=num_experts,
            hidden_size=hidden_size,
            intermediate_size=intermediate_size,
            top_k=top_k,
            act_fn=act_fn,
            gated=gate is not None,
            bias=bool(biases),
            swiglu_limit=swiglu_limit,
            global_experts=None if expert_map is None else len(expert_map),
            dtype=dtype,
            activations=activations,
            batch_invariant=batch_invariant,
            **spec_fields_of(weights),
        )
        super().__init__(spec, backend, weights, extras)

        # On the meta device the buffer has no values, and loading needs them.
        self._initial_expert_map: list[int] | None = None
        if expert_map is not None and not expert_map.is_meta:
            self._initial_expert_map = expert_map.tolist()

    def make_slicer(self, path: str, fused: FusedNames) -> "MoeSlicer":
        from glowplug.layers.staging.moe import MoeSlicer

        return MoeSlicer(self, path, fused)

    def forward(
        self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, *, out: Tensor | None = None
    ) -> Tensor:
        """Run each token through its experts, and sum their weighted outputs.

        Args:
            x: `[tokens, hidden]`, of the layer's dtype. Under autocast, any float is cast to that.
            topk_ids: int32 or int64 `[tokens, top_k]`. An id of -1, or any other that names no
                expert, adds nothing. A repeated id counts twice.
            topk_weights: float32 `[tokens, top_k]`.
            out: Where to write the result. It may be strided, and may be `x` itself.

        Returns:
            `[tokens, hidden]`: `out` itself, if that is given.

        Raises:
            TypeError, ValueError: An input or `out` has another shape, dtype or device.
            ReloadError: A reload has failed midway.
        """
        if self.reload_error is not None:
            self.check_usable()
        spec, device = self.spec, self._device
        if getattr(x, "dtype", None) != spec.dtype and out is None and self.casts_input(x):
            return self.cast_result(MoE.forward(self, x.to(spec.dtype), topk_ids, topk_weights), x)
        check_tensor("x", x, ("tokens", spec.hidden_size), (spec.dtype,), device)
        num_tokens = x.shape[0]
        routing_shape = num_tokens, spec.top_k
        check_tensor("topk_ids", topk_ids, routing_shape, _ID_DTYPES, device)
        check_tensor("topk_weights", topk_weights, routing_shape, (torch.float32,), device)
        if out is not None:
            return self._forward_into(out, x, topk_ids, topk_weights)

        if is_compiling():
            y = custom_ops.moe(x, topk_ids, topk_weights, list(self.buffers()), self.op_key)
        else:
            plan = self._plan
            if plan is None:
                plan = self.get_plan()
            if x.requires_grad or topk_weights.requires_grad:
                y = MoeFunction.apply(plan, self._buffers, x, topk_ids, topk_weights)
            elif num_tokens == 0:
                y = x.new_empty(x.shape)
            else:
                y = run_plan(plan, self._buffers, x, topk_ids, topk_weights)
        return y if self.sum_over is None else self.sum_over.all_reduce(y)

    def _forward_into(self, out: Tensor, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        check_out(out, x.shape, like=x)
        if needs_autograd(out, x, weights) or self.sum_over is not None:
            out.copy_(MoE.forward(self, x, ids, weights))
        elif is_compiling():
            custom_ops.moe_into(out, x, ids, weights, list(self.buffers()), self.op_key)
        else:
            plan = self.get_plan()
            if x.shape[0] > 0:
                run_plan_into(out, plan, self._buffers, x, ids, weights)
        return out

    def local_expert_ids(self) -> Sequence[int]:
        """Return, for each expert of a checkpoint, its index in this layer or -1."""
        expert_map = self._buffers.get("expert_map")
        if expert_map is None:
            return range(self.spec.num_experts)
        if not expert_map.is_meta:
            return expert_map.tolist()
        if self._initial_expert_map is None:
            raise ValueError("the layer's expert_map is on the meta device, so it has no values")
        return self._initial_expert_map

    def derived_buffers(self, input_scales: Mapping[str, Tensor]) -> dict[str, Tensor]:
        up_scale = input_scales.get("up")
        gate_scale = input_scales.get("gate", up_scale)
        if gate_scale is None or up_scale is None:
            return {}
        # A token is quantized once for all of its experts, so they share the largest scale.
        return {"shared_input_scale": torch.maximum(gate_scale, up_scale).amax()}

    def check_tensors(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if "expert_map" in tensors:
            _as_expert_map(tensors["expert_map"], self.spec.num_experts)
        return dict(tensors)


def _check_weights_agree(weights: Weights) -> None:
    """Check that gate, up and down agree in shape, format, device and calibration."""
    first_role, first = next(iter(weights.items()))
    num_experts, intermediate_size, hidden_size = first.shape
    for role, weight in weights.items():
        if role == "down":
            shape = (num_experts, hidden_size, intermediate_size)
        else:
            shape = (num_experts, intermediate_size, hidden_size)
        if weight.shape != shape:
            raise ValueError(f"{role} must be {list(shape)}, got {list(weight.shape)}")
        if (weight.format, weight.device) != (first.format, first.device):
            raise ValueError(
                f"{role} is {weight.format} on {weight.device}, "
                f"but {first_role} is {first.format} on {first.device}"
            )
        if (weight.input_scale is None) != (first.input_scale is None):
            raise ValueError(f"only one of {first_role} and {role} has an input scale")


def _complete_biases(weights: Weights, given: Mapping[str, Tensor | None]) -> dict[str, Tensor]:
    """Return a bias for every weight or for none, so that kernels need only two variants."""
    if "gate" not in weights and given["gate"] is not None:
        raise ValueError("gate_bias needs a gate")
    if all(bias is None for bias in given.values()):
        return {}
    biases = {}
    for role, weight in weights.items():
        name = f"{role}_bias"
        shape = tuple(weight.shape[:2])
        bias = given[role]
        if bias is None:
            bias = torch.zeros(shape, device=weight.device)
        check_tensor(name, bias, shape, tuple(FLOAT_DTYPES.values()), weight.device)
        biases[name] = bias
    return biases


def _as_expert_map(expert_map: Tensor | Sequence[int], num_experts: int) -> Tensor:
    """Check an expert map, and return it as an int32 tensor."""
    if isinstance(expert_map, Sequence):
        entries = [check_count("an entry of expert_map", i, minimum=-1) for i in expert_map]
        expert_map = torch.tensor(entries, dtype=torch.int64)
    # Any device will do. What is no tensor at all is refused by `check_tensor`.
    device = getattr(expert_map, "device", torch.device("cpu"))
    check_tensor("expert_map", expert_map, ("ids",), _ID_DTYPES, device)
    if not expert_map.is_meta and not ((expert_map >= -1) & (expert_map < num_experts)).all():
        raise ValueError(
            f"expert_map must hold -1 or experts of this layer, 0 to {num_experts - 1}"
        )
    return expert_map.int()
