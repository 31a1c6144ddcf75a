"""The gradients of `Linear` and `MoE` with respect to their inputs. Their weights get none.

Nothing dense is kept from the forward pass. The backward pass decodes a weight again, a piece at a
time, and multiplies with torch. It treats any rounding of activations as the identity.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from glowplug.backends.layout import Layout
from glowplug.formats import QuantizedWeight, get_format
from glowplug.layers.calls import run_plan
from glowplug.ops import GemmSpec, MoeSpec
from glowplug.ops.moe import CLAMPED_ACT_FNS, SWIGLUOAI_ALPHA, activate, activation_dtype

# A linear layer's weight is decoded in pieces of about this many values: 64 MiB in float32.
_VALUES_PER_PIECE = 2**24
# A piece starts at a multiple of this many columns, where the blocks of every format start.
_COLUMN_ALIGNMENT = 128

Buffers = Mapping[str, Tensor]


def linear_gradient(spec: GemmSpec, layout: Layout, buffers: Buffers, grad: Tensor) -> Tensor:
    """Return `grad @ weight`. grad: `[tokens, n]` -> `[tokens, k]`."""
    weight = _unpack(spec, layout, buffers, {"weight": (spec.n, spec.k)})["weight"]
    # Pieces of columns give separate columns of the result, so no sum is rounded twice.
    width = max(1, _VALUES_PER_PIECE // (spec.n * _COLUMN_ALIGNMENT)) * _COLUMN_ALIGNMENT
    grad_x = grad.new_empty((grad.shape[0], spec.k))
    with _without_autocast(grad):
        for start in range(0, spec.k, width):
            columns = slice(start, start + width)
            grad_x[:, columns] = grad @ _decode(weight.columns(columns), grad.dtype)
    return grad_x


def moe_gradients(
    spec: MoeSpec,
    layout: Layout,
    buffers: Buffers,
    grad: Tensor,
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
) -> tuple[Tensor, Tensor]:
    """Return the gradients of `x` and `topk_weights`. This reads the routing on the host."""
    inward = spec.num_experts, spec.intermediate_size, spec.hidden_size
    outward = spec.num_experts, spec.hidden_size, spec.intermediate_size
    shapes = ({"gate": inward} if spec.gated else {}) | {"up": inward, "down": outward}
    weights = _unpack(spec, layout, buffers, shapes)

    # A route is one of a token's choices.
    route_weights = topk_weights.flatten()
    grad_x = torch.zeros(x.shape, dtype=torch.float32, device=x.device)
    grad_route_weights = torch.zeros_like(route_weights, memory_format=torch.contiguous_format)
    with _without_autocast(x):
        for index, routes in enumerate(_routes_by_expert(spec, buffers, topk_ids)):
            if len(routes) == 0:
                continue
            tokens = routes // spec.top_k
            expert = _Expert(spec, weights, buffers, index)
            grad_rows, grad_route_weights[routes] = expert.gradients(
                grad[tokens], x[tokens], route_weights[routes]
            )
            grad_x.index_add_(0, tokens, grad_rows)
    return grad_x.to(x.dtype), grad_route_weights.view(topk_weights.shape)


def _routes_by_expert(spec: MoeSpec, buffers: Buffers, topk_ids: Tensor) -> tuple[Tensor, ...]:
    """Return for each of the layer's experts the places in the flattened ids that name it."""
    if topk_ids.is_meta:
        return ()
    experts = topk_ids.flatten().long()
    if spec.global_experts is not None:
        in_map = (experts >= 0) & (experts < spec.global_experts)
        experts = torch.where(in_map, buffers["expert_map"][experts * in_map].long(), -1)
    nobody = spec.num_experts
    experts = torch.where((experts >= 0) & (experts < nobody), experts, nobody)
    counts = experts.bincount(minlength=nobody + 1).tolist()
    return experts.argsort(stable=True).split(counts)[:nobody]


class _Expert:
    """One expert, decoded. Its products take 16-bit operands if the layer's do."""

    def __init__(
        self, spec: MoeSpec, weights: Mapping[str, QuantizedWeight], buffers: Buffers, index: int
    ) -> None:
        self._spec = spec
        self._dtype = activation_dtype(spec.dtype)
        self._matrices = {role: _decode(w[index], self._dtype) for role, w in weights.items()}
        self._biases = {role: buffers[f"{role}_bias"][index] for role in weights if spec.bias}

    def gradients(self, grad: Tensor, x: Tensor, route_weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return, in float32, the gradients of the routes' rows of `x` and of their weights."""
        spec = self._spec
        gate = self._forward("gate", x) if spec.gated else None
        up = self._forward("up", x)
        activation = activate(spec.act_fn, gate, up, spec.swiglu_limit)

        unweighted = self._backward("down", grad)
        # This is `grad` times the expert's output, without the down product that makes the output.
        grad_route_weights = (unweighted * activation).sum(1)
        if spec.bias:
            grad_route_weights += (grad.float() * self._biases["down"]).sum(1)

        grad_activation = unweighted * route_weights[:, None]
        if gate is None:
            grad_up = _act_fn_gradient(spec.act_fn, grad_activation, up)
            return self._backward("up", grad_up), grad_route_weights
        grad_gate, grad_up = _gated_gradients(spec, grad_activation, gate, up)
        return self._backward("gate", grad_gate) + self._backward("up", grad_up), grad_route_weights

    def _forward(self, role: str, x: Tensor) -> Tensor:
        product = (x.to(self._dtype) @ self._matrices[role].T).float()
        return product + self._biases[role] if self._biases else product

    def _backward(self, role: str, grad: Tensor) -> Tensor:
        return (grad.to(self._dtype) @ self._matrices[role]).float()


# Autograd is off inside a custom op, so the derivatives of `ops.moe.activate` are written out.


def _gated_gradients(
    spec: MoeSpec, grad: Tensor, gate: Tensor, up: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the gradients of `gate` and `up`, given that of the activation."""
    limit = spec.swiglu_limit if spec.act_fn in CLAMPED_ACT_FNS else torch.inf
    clamped_gate, factor = gate.clamp_max(limit), up.clamp(-limit, limit)
    if spec.act_fn == "swigluoai":
        factor = factor + 1
        activated_gate = clamped_gate * torch.sigmoid(SWIGLUOAI_ALPHA * clamped_gate)
    else:
        plain_act_fn = spec.act_fn.removeprefix("clamped_")
        activated_gate = activate(plain_act_fn, None, clamped_gate)
    grad_gate = _act_fn_gradient(spec.act_fn, grad * factor, clamped_gate)
    return grad_gate * (gate <= limit), grad * activated_gate * (up.abs() <= limit)


def _act_fn_gradient(act_fn: str, grad: Tensor, x: Tensor) -> Tensor:
    """Return `grad` times the derivative of the activation function at `x`."""
    if act_fn in ("silu", "clamped_silu"):
        return torch.ops.aten.silu_backward(grad, x)
    if act_fn == "swigluoai":
        # x * sigmoid(alpha * x) is silu(alpha * x) / alpha.
        return torch.ops.aten.silu_backward(grad, SWIGLUOAI_ALPHA * x)
    if act_fn == "relu2":
        return grad * 2 * x.relu()
    approximate = {"gelu": "none", "gelu_tanh": "tanh"}[act_fn]
    return torch.ops.aten.gelu_backward(grad, x, approximate=approximate)


def _unpack(
    spec: GemmSpec | MoeSpec, layout: Layout, buffers: Buffers, shapes: Mapping[str, Any]
) -> dict[str, QuantizedWeight]:
    sizes = {role: torch.Size(shape) for role, shape in shapes.items()}
    fields: Mapping[str, Any] = layout.unpack_layer(buffers, sizes)
    return {
        role: QuantizedWeight(spec.format, group_size=spec.group_size, **fields[role])
        for role in shapes
    }


def _decode(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    values = weight.dequantize() if get_format(weight.format).quantized else weight.values
    return values.to(dtype)


def _without_autocast(like: Tensor) -> torch.autocast:
    return torch.autocast("cpu" if like.is_meta else like.device.type, enabled=False)


# Eager calls. `custom_ops.py` has the same for `torch.compile`.


class _HeldBuffers:
    """A layer's buffers, from a forward pass to its backward pass.

    `save_for_backward` refuses buffers that were made in inference mode, and under
    `save_on_cpu` it would copy them.
    """

    def __init__(self, buffers: Buffers) -> None:
        self._buffers = dict(buffers)
        self._versions = self._read_versions()

    def _read_versions(self) -> list[int]:
        tensors = [tensor for tensor in self._buffers.values() if tensor is not None]
        return [tensor._version for tensor in tensors if not tensor.is_inference()]

    def unchanged(self) -> Buffers:
        if self._read_versions() != self._versions:
            raise RuntimeError(
                "the weights of a Glowplug layer have changed since the forward pass, as by a "
                "reload; call backward first"
            )
        return self._buffers


class LinearFunction(torch.autograd.Function):
    """`apply(plan, buffers, x)` is `run_plan` with a gradient for `x`."""

    @staticmethod
    def forward(ctx: Any, plan: Any, buffers: Buffers, x: Tensor) -> Tensor:
        ctx.plan, ctx.buffers = plan, _HeldBuffers(buffers)
        if x.shape[0] == 0:
            return x.new_empty((0, plan.spec.n))
        return _not_a_view(run_plan(plan, buffers, x.detach()))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, Tensor]:
        plan = ctx.plan
        return None, None, linear_gradient(plan.spec, plan.layout, ctx.buffers.unchanged(), grad)


class MoeFunction(torch.autograd.Function):
    """`apply(plan, buffers, x, ids, weights)` is `run_plan` with gradients for x and weights."""

    @staticmethod
    def forward(
        ctx: Any, plan: Any, buffers: Buffers, x: Tensor, ids: Tensor, weights: Tensor
    ) -> Tensor:
        ctx.plan, ctx.buffers = plan, _HeldBuffers(buffers)
        ctx.save_for_backward(x, ids, weights)
        if x.shape[0] == 0:
            return x.new_empty(x.shape)
        return _not_a_view(run_plan(plan, buffers, x.detach(), ids, weights.detach()))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, Tensor, None, Tensor]:
        plan, buffers = ctx.plan, ctx.buffers.unchanged()
        grad_x, grad_weights = moe_gradients(
            plan.spec, plan.layout, buffers, grad, *ctx.saved_tensors
        )
        return None, None, grad_x, None, grad_weights


def _not_a_view(result: Tensor) -> Tensor:
    """Autograd forbids changing a function's result in place if it is a view, as of padded rows."""
    return result.detach()
