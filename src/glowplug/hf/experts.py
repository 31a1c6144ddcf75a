"""Fused MoE behind transformers' experts interface."""

from inspect import signature
from typing import Any

from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from glowplug.hf.attention import NAME
from glowplug.layers import MoE


def run_experts(module: nn.Module, *arguments: Any, **named: Any) -> Tensor:
    if not isinstance(layer := getattr(module, "moe", None), MoE):
        # The setting covers the whole model, and so also experts that were left as they are.
        return type(module).forward.__wrapped__(module, *arguments, **named)  # type: ignore[attr-defined]
    if named:
        # Families name these arguments differently.
        arguments = signature(module.forward).bind(*arguments, **named).args
    x, ids, weights = arguments
    return layer(x, ids, weights.float())


ALL_EXPERTS_FUNCTIONS.register(NAME, run_experts)
