"""A mixture of experts, with the routing already chosen."""

from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from glowplug._util.checks import check_choice, check_count, check_flag, check_positive
from glowplug.formats import QuantizedWeight, get_format
from glowplug.ops import gemm
from glowplug.ops.spec import WeightedSpec

ACT_FNS = ("silu", "gelu", "gelu_tanh", "relu2", "swigluoai")
# Other libraries' names for them.
_ALIASES = {"swish": "silu", "swiglu_oai": "swigluoai", "relu_squared": "relu2"}
_ALIASES |= dict.fromkeys(("gelu_new", "gelu_pytorch_tanh"), "gelu_tanh")
SWIGLUOAI_ALPHA = 1.702


def check_act_fn(name: str, value: Any) -> str:
    if isinstance(value, str):
        value = _ALIASES.get(value.lower(), value.lower())
    return check_choice(name, value, ACT_FNS)


@dataclass(frozen=True)
class MoeSpec(WeightedSpec):
    """Gate and up are `[num_experts, intermediate_size, hidden_size]`; down is their transpose.

    gated: there is a gate. By default there is, except with "relu2".
    bias: the products have biases.
    swiglu_limit: where "swigluoai" clamps.
    global_experts: the length of the expert map, if ids name more experts than this rank holds.
    """

    op = "moe"

    num_experts: int
    hidden_size: int
    intermediate_size: int
    top_k: int
    act_fn: str = "silu"
    _: KW_ONLY
    gated: bool | None = None
    bias: bool = False
    swiglu_limit: float = 7.0
    global_experts: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check(check_count, "num_experts", "hidden_size", "intermediate_size", "top_k")
        self._check(check_act_fn, "act_fn")
        if self.gated is None:
            object.__setattr__(self, "gated", self.act_fn != "relu2")
        self._check(check_flag, "gated", "bias")
        self._check(check_positive, "swiglu_limit")
        if self.act_fn == "swigluoai" and not self.gated:
            raise ValueError("swigluoai needs a gate")
        if self.global_experts is not None:
            self._check(check_count, "global_experts")
        get_format(self.format).check_k(self.hidden_size)
        get_format(self.format).check_k(self.intermediate_size)

    def __str__(self) -> str:
        shape = f"{self.num_experts}x{self.intermediate_size}x{self.hidden_size}"
        activation = "" if self.act_fn == "silu" else f" {self.act_fn}"
        return f"moe {shape} top-{self.top_k} {self.format}{activation}"


def activation_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype of the activation between the two products of quantized experts.

    The product of gate and up can pass float16's largest value where the layer's result does not.
    """
    return torch.bfloat16 if dtype == torch.float16 else dtype


def activate(act_fn: str, gate: Tensor | None, up: Tensor, swiglu_limit: float = 7.0) -> Tensor:
    if act_fn == "swigluoai":
        assert gate is not None
        gate, up = gate.clamp_max(swiglu_limit), up.clamp(-swiglu_limit, swiglu_limit)
        return (up + 1) * gate * torch.sigmoid(SWIGLUOAI_ALPHA * gate)
    x = up if gate is None else gate
    if act_fn == "silu":
        x = F.silu(x)
    elif act_fn == "relu2":
        x = F.relu(x).square()
    else:
        x = F.gelu(x, approximate="tanh" if act_fn == "gelu_tanh" else "none")
    return x if gate is None else x * up


def reference(
    x: Tensor,
    gate: QuantizedWeight | None,
    up: QuantizedWeight,
    down: QuantizedWeight,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    quantized: bool = False,
    act_fn: str = "silu",
    swiglu_limit: float = 7.0,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    expert_map: Tensor | None = None,
) -> Tensor:
    """x: [num_tokens, hidden_size] -> the same in float32. Reads the ids on the host.

    `quantized` rounds the input of each product to the format. The activation passes through the
    dtype that `activation_dtype` names on its way there, as between the layers of an unfused model.
    """
    if up.input_scale is not None:
        # A token is quantized once for all of its experts, so they share the largest scale.
        shared = max(w.tensors()["input_scale"].max() for w in (gate or up, up))
        gate, up = gate and replace(gate, input_scale=shared), replace(up, input_scale=shared)
    act_fn = check_act_fn("act_fn", act_fn)
    out = torch.zeros(x.shape, dtype=torch.float32, device=x.device)
    local_ids = range(up.shape[0]) if expert_map is None else expert_map.tolist()
    for named, expert in enumerate(local_ids):
        tokens, choices = torch.where(topk_ids == named)
        if len(tokens) == 0 or expert < 0:
            continue
        product = partial(_product, expert=expert, quantized=quantized)
        gated = None if gate is None else product(x[tokens], gate, gate_bias)
        hidden = activate(act_fn, gated, product(x[tokens], up, up_bias), swiglu_limit)
        if quantized:
            hidden = hidden.to(activation_dtype(x.dtype))
        y = product(hidden, down, down_bias)
        out.index_add_(0, tokens, y * topk_weights[tokens, choices, None])
    return out


def _product(
    x: Tensor, weight: QuantizedWeight, bias: Tensor | None, expert: int, quantized: bool
) -> Tensor:
    bias = None if bias is None else bias[expert]
    return gemm.reference(x, weight[expert], bias, quantized=quantized)
