"""Fused MoE as an implementation for transformers' experts interface."""

from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from glowplug.hf.structure import IMPLEMENTATION
from glowplug.layers import MoE
from glowplug.models.describing.experts import has_norm_after_experts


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
    if has_norm_after_experts(module):
        return _run_with_norm(module, layer, x, topk_ids, topk_weights)
    return layer(x, topk_ids, topk_weights.float())


def _run_with_norm(
    module: Any, layer: MoE, x: Tensor, topk_ids: Tensor, topk_weights: Tensor
) -> Tensor:
    """The norm comes before the weighted sum, so each of a token's experts gets a row."""
    ids = topk_ids.reshape(-1, 1)
    rows = x.repeat_interleave(topk_ids.shape[1], dim=0)
    outputs = layer(rows, ids, torch.ones_like(ids, dtype=torch.float32))
    outputs = module._apply_post_expert_norm(outputs, ids[:, 0]).unflatten(0, topk_ids.shape)
    weighted: Tensor = outputs * topk_weights[..., None]
    return weighted.sum(1).to(x.dtype)


ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, run_experts)
