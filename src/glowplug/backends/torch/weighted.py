"""GEMM and MoE: expand the weights to float32, then multiply."""

from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from glowplug.backends.base import Route
from glowplug.backends.torch.base import TorchPlan, without_autocast
from glowplug.formats.quantizer import empty_weight
from glowplug.formats.weight import TENSOR_FIELDS
from glowplug.jit.runtime import Runtime
from glowplug.ops.base import Buffers
from glowplug.ops.gemm import GemmPlan, GemmSpec
from glowplug.ops.limits import Limits
from glowplug.ops.moe import MoePlan, MoeSpec, activate, activation_dtype
from glowplug.ops.spec import WeightedSpec

W = TypeVar("W", bound=WeightedSpec)
# Chooses one expert and keeps its dimension: a slice, or a `[1]` tensor on the device.
Expert = slice | Tensor

# Warmup makes no GEMM output with more values than this, which is 256 MiB in 16 bits.
_MAX_WARMUP_OUTPUT = 2**27


class _WeightedPlan(TorchPlan[W]):
    def __init__(self, spec: W, runtime: Runtime | None) -> None:
        super().__init__(spec, runtime)
        self.format = spec.codec
        activations = "quantized" if spec.always_quantizes else "a16"
        method = "weights expanded at each call" if self.format.quantized else "torch's matmul"
        self.routes = (Route(1, None, activations=activations, method=method),)

    def _round(self, x: Tensor, input_scale: Tensor | None) -> Tensor:
        """Return `x` in float32, rounded to the weights' format if the spec asks for that."""
        if not self.spec.always_quantizes:
            return x.float()
        return self.format.round_activations(x.float(), input_scale)

    def _expand(self, buffers: Buffers, role: str, index: slice | Tensor) -> Tensor:
        """Return, in float32, the part of a weight that `index` takes of its first dimension."""
        fields = {}
        for field in TENSOR_FIELDS:
            tensor = buffers.get(f"{role}_{field}")
            if tensor is not None and field != "input_scale":
                fields[field] = tensor[index]
        return self.format.decode_fields(fields)

    def _zero_weight(self, role: str, shape: tuple[int, ...], device: torch.device) -> Buffers:
        """Return buffers that stand in for a weight during warmup."""
        spec, meta = self.spec, torch.device("meta")
        tensors = empty_weight(spec.format, shape, spec.dtype, meta, **spec.group_fields).tensors()
        return {
            f"{role}_{field}": torch.zeros_like(tensor, device=device)
            for field, tensor in tensors.items()
        }


class TorchGemm(_WeightedPlan[GemmSpec], GemmPlan):
    takes_quantized_input = True

    def run(self, buffers: Buffers, x: Tensor, rounded: Tensor | None = None) -> Tensor:
        """`rounded` is `x` as the activation quantizer leaves it, if the caller has that."""
        return self._multiply(buffers, x, rounded).to(x.dtype)

    def run_into(self, out: Tensor, buffers: Buffers, *inputs: Any) -> None:
        (x,) = inputs
        bias = buffers.get("bias")
        if self.format.quantized:
            # The copy is the cast that `run` makes too.
            out.copy_(self._multiply(buffers, x, None))
        elif bias is None:
            torch.mm(x, buffers["weight_values"].T, out=out)
        else:
            torch.addmm(bias, x, buffers["weight_values"].T, out=out)

    @without_autocast
    def _multiply(self, buffers: Buffers, x: Tensor, rounded: Tensor | None) -> Tensor:
        """Return the product, which for a quantized weight is still float32."""
        bias = buffers.get("bias")
        if not self.format.quantized:
            return F.linear(x, buffers["weight_values"], bias)
        if rounded is None:
            rounded = self._round(x, buffers.get("weight_input_scale"))
        weight = self._expand(buffers, "weight", slice(None))
        return F.linear(rounded, weight, None if bias is None else bias.float())

    def load_kernels(self, limits: Limits, buffers: Buffers | None, device: torch.device) -> None:
        """cuBLAS picks its kernel by size and bias, so run a range of sizes, with and without."""
        spec = self.spec
        if not buffers:
            buffers = self._zero_weight("weight", (spec.n, spec.k), device)
        max_tokens = max(1, min(limits.tokens, _MAX_WARMUP_OUTPUT // spec.n))
        powers_of_two = [2**exponent for exponent in range(max_tokens.bit_length())]
        for num_tokens in {*limits.token_counts, *powers_of_two}:
            x = torch.zeros(min(num_tokens, max_tokens), spec.k, dtype=spec.dtype, device=device)
            for bias in (None, x.new_zeros(spec.n)):
                self.run({**buffers, "bias": bias}, x)


class TorchMoe(_WeightedPlan[MoeSpec], MoePlan):
    """Which experts are in use is known only on the device, so the host cannot skip the others."""

    may_overwrite_first_input = True

    def run(self, buffers: Buffers, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        return self._float32_sum(buffers, x, topk_ids, topk_weights).to(x.dtype)

    def run_into(self, out: Tensor, buffers: Buffers, *inputs: Any) -> None:
        # The copy is the cast that `run` makes too.
        out.copy_(self._float32_sum(buffers, *inputs))

    @without_autocast
    def _float32_sum(
        self, buffers: Buffers, x: Tensor, topk_ids: Tensor, topk_weights: Tensor
    ) -> Tensor:
        experts = self._local_experts(buffers, topk_ids)
        rounded = self._round(x, buffers.get("shared_input_scale"))
        if experts.numel() <= self.spec.num_experts:
            return self._run_each_choice(buffers, rounded, experts, topk_weights)
        return self._run_each_expert(buffers, rounded, experts, topk_weights)

    def _local_experts(self, buffers: Buffers, topk_ids: Tensor) -> Tensor:
        """Send the ids through the expert map, if there is one. An id outside it becomes -1."""
        if self.spec.global_experts is None:
            return topk_ids
        in_map = (topk_ids >= 0) & (topk_ids < self.spec.global_experts)
        mapped = buffers["expert_map"][torch.where(in_map, topk_ids, 0)]
        return torch.where(in_map, mapped, -1)

    def _run_each_choice(
        self, buffers: Buffers, x: Tensor, experts: Tensor, topk_weights: Tensor
    ) -> Tensor:
        """For few tokens: each of a token's choices gathers its expert's weights by index."""
        is_valid = (experts >= 0) & (experts < self.spec.num_experts)
        experts = torch.where(is_valid, experts, 0)
        out = torch.zeros_like(x)
        for token in range(len(x)):
            for choice in range(self.spec.top_k):
                y = self._run_expert(buffers, x[token, None], experts[token, choice, None])
                weighted = y[0] * topk_weights[token, choice]
                out[token] += torch.where(is_valid[token, choice], weighted, 0)
        return out

    def _run_each_expert(
        self, buffers: Buffers, x: Tensor, experts: Tensor, topk_weights: Tensor
    ) -> Tensor:
        """For many tokens: every expert runs on every token, and most results are dropped."""
        out = torch.zeros_like(x)
        for expert in range(self.spec.num_experts):
            is_chosen = experts == expert
            token_weights = torch.where(is_chosen, topk_weights, 0).sum(1, keepdim=True)
            y = self._run_expert(buffers, x, slice(expert, expert + 1))
            out += torch.where(is_chosen.any(1, keepdim=True), y * token_weights, 0)
        return out

    def _run_expert(self, buffers: Buffers, x: Tensor, expert: Expert) -> Tensor:
        spec = self.spec
        gate_out = self._product(buffers, x, "gate", expert) if spec.gated else None
        up_out = self._product(buffers, x, "up", expert)
        activation = activate(spec.act_fn, gate_out, up_out, spec.swiglu_limit)
        if spec.always_quantizes:
            input_scales = buffers.get("down_input_scale")
            input_scale = None if input_scales is None else input_scales[expert]
            activation = self._round(activation.to(activation_dtype(spec.dtype)), input_scale)
        return self._product(buffers, activation, "down", expert)

    def _product(self, buffers: Buffers, x: Tensor, role: str, expert: Expert) -> Tensor:
        weight = self._expand(buffers, role, expert)[0]
        biases = buffers.get(f"{role}_bias")
        return F.linear(x, weight, None if biases is None else biases[expert][0].float())

    def load_kernels(self, limits: Limits, buffers: Buffers | None, device: torch.device) -> None:
        """Run one expert on one token."""
        hidden, intermediate = self.spec.hidden_size, self.spec.intermediate_size
        if not buffers:
            buffers = {
                **self._zero_weight("gate", (1, intermediate, hidden), device),
                **self._zero_weight("up", (1, intermediate, hidden), device),
                **self._zero_weight("down", (1, hidden, intermediate), device),
            }
        self._run_expert(buffers, torch.zeros(1, hidden, device=device), slice(0, 1))
