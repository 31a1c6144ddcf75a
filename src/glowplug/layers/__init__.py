"""The three layers."""

from glowplug.layers.attention import PagedAttention
from glowplug.layers.linear import Linear
from glowplug.layers.moe import MoE

__all__ = ["Linear", "MoE", "PagedAttention"]
