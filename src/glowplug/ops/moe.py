"""A mixture of gated experts, with the routing already chosen."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from glowplug.checks import check_choice, check_count
from glowplug.formats import QuantizedWeight, get_format
from glowplug.ops import gemm
from glowplug.ops.spec import WeightedSpec

ACT_FNS = ("silu",)


@dataclass(frozen=True)
class MoeSpec(WeightedSpec):
    """Gate and up are `[num_experts, intermediate_size, hidden_size]`; down is their transpose."""

    op = "moe"

    num_experts: int
    hidden_size: int
    intermediate_size: int
    top_k: int
    act_fn: str = "silu"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check(check_count, "num_experts", "hidden_size", "intermediate_size", "top_k")
        check_choice("act_fn", self.act_fn, ACT_FNS)
        get_format(self.format).check_k(self.hidden_size)
        get_format(self.format).check_k(self.intermediate_size)

    def __str__(self) -> str:
        shape = f"{self.num_experts}x{self.intermediate_size}x{self.hidden_size}"
        return f"moe {shape} top-{self.top_k} {self.format}"


def reference(
    x: Tensor,
    gate: QuantizedWeight,
    up: QuantizedWeight,
    down: QuantizedWeight,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    quantized: bool = False,
) -> Tensor:
    """x: [num_tokens, hidden_size] -> the same in float32. Reads the ids on the host.

    `quantized` rounds the input of each product to the format. The activation passes through the
    dtype of `x` on its way there, as it does between the layers of an unfused model.
    """
    if gate.input_scale is not None and up.input_scale is not None:
        # A token is quantized once for all of its experts, so they share the largest scale.
        shared = torch.maximum(gate.input_scale, up.input_scale).max()
        gate, up = replace(gate, input_scale=shared), replace(up, input_scale=shared)
    out = torch.zeros(x.shape, dtype=torch.float32, device=x.device)
    for expert in range(gate.shape[0]):
        tokens, choices = torch.where(topk_ids == expert)
        if len(tokens) == 0:
            continue
        g, u, d = (weight[expert] for weight in (gate, up, down))
        hidden = F.silu(gemm.reference(x[tokens], g, quantized=quantized))
        hidden = hidden * gemm.reference(x[tokens], u, quantized=quantized)
        y = gemm.reference(hidden.to(x.dtype) if quantized else hidden, d, quantized=quantized)
        out.index_add_(0, tokens, y * topk_weights[tokens, choices, None])
    return out
