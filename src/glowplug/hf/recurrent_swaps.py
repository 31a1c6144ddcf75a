"""Recognise transformers' Gated DeltaNet modules, and plan the swap of each."""

from typing import Any

import torch
from torch import nn

from glowplug.hf.recurrent import use_recurrent_layer
from glowplug.hf.swaps import Swap, SwapBuilder
from glowplug.layers.delta_net import GatedDeltaNet
from glowplug.models.shapes import Shape

# The classes that are known to compute what `GatedDeltaNet` does. Similar ones differ in a gate.
_KNOWN_CLASSES = (
    "transformers.models.qwen3_next.modeling_qwen3_next.Qwen3NextGatedDeltaNet",
    "transformers.models.qwen3_5.modeling_qwen3_5.Qwen3_5GatedDeltaNet",
    "transformers.models.qwen3_5_moe.modeling_qwen3_5_moe.Qwen3_5MoeGatedDeltaNet",
)


class RecurrentSwap(Swap):
    """The module stays, with its projections and parameters, and calls the layer between them."""

    def apply(self, model: nn.Module) -> None:
        assert isinstance(self.layer, GatedDeltaNet)
        use_recurrent_layer(self.module, self.layer)


def is_delta_net(module: nn.Module) -> bool:
    """Whether `module` is a Gated DeltaNet that Glowplug can run, or runs already."""
    if isinstance(getattr(module, "recurrent", None), GatedDeltaNet):
        return True
    cls = type(module)
    is_known = f"{cls.__module__}.{cls.__qualname__}" in _KNOWN_CLASSES
    return is_known and module.activation in ("silu", "swish")


def delta_net_fields(module: Any) -> dict[str, Any]:
    """Return the fields of a module's `DeltaNetSpec`, apart from those that settings decide."""
    return {
        "num_key_heads": module.num_k_heads,
        "num_value_heads": module.num_v_heads,
        "key_dim": module.head_k_dim,
        "value_dim": module.head_v_dim,
        "conv_size": module.conv_kernel_size,
        "eps": module.layer_norm_epsilon,
    }


def matches_shape(module: nn.Module, shape: Shape) -> bool:
    """Whether the module is what the config describes, and so what `glowplug warmup` builds."""
    return delta_net_fields(module) == shape.fields


def recurrent_swap(builder: SwapBuilder, path: str, module: nn.Module) -> Swap:
    """Plan the swap of a module that `is_delta_net`. Every rank runs all of its heads."""
    layer = GatedDeltaNet(
        **delta_net_fields(module),
        dtype=builder.settings.dtype,
        device=torch.device("meta"),
        backend=builder.backend,
        batch_invariant=builder.settings.batch_invariant,
    )
    return RecurrentSwap(path, module, layer, weights={})
