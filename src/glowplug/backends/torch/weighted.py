"""GEMM and MoE: expand the weights, then multiply."""

from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from glowplug.backends.base import Buffers, Route
from glowplug.backends.torch.base import TorchPlan, without_autocast
from glowplug.formats import get_format, quantize
from glowplug.jit.runtime import Runtime
from glowplug.ops import GemmSpec, MoeSpec
from glowplug.ops.limits import Limits
from glowplug.ops.moe import activate, activation_dtype
from glowplug.ops.spec import WeightedSpec

W = TypeVar("W", bound=WeightedSpec)


class _Weighted(TorchPlan[W]):
    def __init__(self, spec: W, runtime: Runtime | None) -> None:
        super().__init__(spec, runtime)
        self.format = get_format(spec.format)
        method = "weights expanded at each call" if self.format.quantized else "torch's matmul"
        self.routes = (Route(1, None, "quantized" if spec.always_quantizes else "a16", method),)

    def _round(self, x: Tensor, input_scale: Tensor | None) -> Tensor:
        if not self.spec.always_quantizes:
            return x.float()
        return self.format.round_activations(x.float(), input_scale)

    def _expand(self, buffers: Buffers, role: str, experts: slice | Tensor) -> Tensor:
        scales, global_scale = (
            None if tensor is None else tensor[experts]
            for tensor in (buffers.get(f"{role}_scales"), buffers.get(f"{role}_global_scale"))
        )
        return self.format.decode(buffers[f"{role}_values"][experts], scales, global_scale)

    def _blank(self, role: str, shape: tuple[int, ...], device: torch.device) -> Buffers:
        weight = quantize(
            torch.empty(shape, dtype=self.spec.dtype, device="meta"), self.spec.format
        )
        fields = weight.tensors().items()
        return {f"{role}_{name}": torch.zeros_like(t, device=device) for name, t in fields}


class TorchGemm(_Weighted[GemmSpec]):
    @without_autocast
    def run(self, buffers: Buffers, x: Tensor, rounded: Tensor | None = None) -> Tensor:
        """`rounded` is `x` as the activation quantizer leaves it, if the caller has that."""
        bias = buffers.get("bias")
        if not self.format.quantized:
            return F.linear(x, buffers["weight_values"], bias)
        if rounded is None:
            rounded = self._round(x, buffers.get("weight_input_scale"))
        weight = self._expand(buffers, "weight", slice(None))
        return F.linear(rounded, weight, None if bias is None else bias.float()).to(x.dtype)

    def rehearse(self, limits: Limits, buffers: Buffers | None, device: torch.device) -> None:
        spec = self.spec
        buffers = buffers or self._blank("weight", (spec.n, spec.k), device)
        # cuBLAS picks its kernel by size and bias. Stop where the output alone would pass 256 MiB.
        most = max(1, min(limits.tokens, 2**27 // spec.n))
        for tokens in {*limits.token_counts, *(2**i for i in range(most.bit_length()))}:
            x = torch.zeros(min(tokens, most), spec.k, dtype=spec.dtype, device=device)
            for bias in (None, x.new_zeros(spec.n)):
                self.run({**buffers, "bias": bias}, x)


class TorchMoe(_Weighted[MoeSpec]):
    @without_autocast
    def run(self, buffers: Buffers, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        spec = self.spec
        if spec.global_experts:
            named = (ids >= 0) & (ids < spec.global_experts)
            ids = torch.where(named, buffers["expert_map"][torch.where(named, ids, 0)], -1)
        rounded = self._round(x, buffers.get("shared_input_scale"))
        out = torch.zeros_like(rounded)
        # Which experts are in use is known only on the device. With few routes, each gathers its
        # expert by index. With many, every expert sees every token, and most results are dropped.
        if ids.numel() <= spec.num_experts:
            valid = (ids >= 0) & (ids < spec.num_experts)
            experts = torch.where(valid, ids, 0)
            for token in range(len(x)):
                for choice in range(spec.top_k):
                    y = self._expert(buffers, rounded[token, None], experts[token, choice, None])
                    out[token] += torch.where(
                        valid[token, choice], y[0] * weights[token, choice], 0
                    )
        else:
            for expert in range(spec.num_experts):
                chosen = ids == expert
                share = torch.where(chosen, weights, 0).sum(1, keepdim=True)
                y = self._expert(buffers, rounded, slice(expert, expert + 1))
                out += torch.where(chosen.any(1, keepdim=True), y * share, 0)
        return out.to(x.dtype)

    def _expert(self, buffers: Buffers, x: Tensor, expert: slice | Tensor) -> Tensor:
        def product(x: Tensor, role: str) -> Tensor:
            bias = buffers.get(f"{role}_bias")
            weight = self._expand(buffers, role, expert)[0]
            return F.linear(x, weight, None if bias is None else bias[expert][0].float())

        spec = self.spec
        gate = product(x, "gate") if spec.gated else None
        hidden = activate(spec.act_fn, gate, product(x, "up"), spec.swiglu_limit)
        if self.spec.always_quantizes:
            scale = buffers.get("down_input_scale")
            hidden = hidden.to(activation_dtype(spec.dtype))
            hidden = self._round(hidden, scale if scale is None else scale[expert])
        return product(hidden, "down")

    def rehearse(self, limits: Limits, buffers: Buffers | None, device: torch.device) -> None:
        spec = self.spec
        sizes = spec.intermediate_size, spec.hidden_size
        buffers = buffers or {
            **self._blank("gate", (1, *sizes), device),
            **self._blank("up", (1, *sizes), device),
            **self._blank("down", (1, *sizes[::-1]), device),
        }
        self._expert(buffers, torch.zeros(1, spec.hidden_size, device=device), slice(0, 1))
