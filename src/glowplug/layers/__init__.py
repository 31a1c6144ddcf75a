"""The three layers."""

from glowplug.layers.attention import PagedAttention
from glowplug.layers.base import Layer
from glowplug.layers.linear import Linear
from glowplug.layers.moe import MoE

# The layer class of each op, by the op's name.
LAYERS: dict[str, type[Layer]] = {"gemm": Linear, "attention": PagedAttention, "moe": MoE}

__all__ = ["LAYERS", "Linear", "MoE", "PagedAttention"]
