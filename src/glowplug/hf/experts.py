"""Fused MoE as an implementation for transformers' experts interface."""

from inspect import signature
from typing import Any

from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from glowplug.hf.structure import IMPLEMENTATION
from glowplug.layers import MoE


def run_experts(module: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
    """Run an experts module on its `MoE`, given hidden states, expert ids and routing weights."""
    layer = getattr(module, "moe", None)
    if not isinstance(layer, MoE):
        # The implementation is set for the whole model, so unconverted experts arrive here too.
        eager_forward = type(module).forward.__wrapped__  # type: ignore[attr-defined]
        return eager_forward(module, *args, **kwargs)
    if kwargs:
        # Model families name the arguments differently, but agree on their order.
        args = signature(module.forward).bind(*args, **kwargs).args
    x, topk_ids, topk_weights = args
    return layer(x, topk_ids, topk_weights.float())


ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, run_experts)
