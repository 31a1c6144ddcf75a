"""The layer whose back end decides whether a kernel normalizes the rows that stay in 16 bits.

Such rows may have no Glowplug layer before or after them, as between an embedding and a router.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from glowplug.formats import get_format
from glowplug.layers import Linear, MoE
from glowplug.layers.custom_ops import layer_key
from glowplug.selection import BackendChoice


@dataclass(frozen=True)
class LeadingLayer:
    """What a graph needs of that layer. It does not keep the layer's weights alive.

    Attributes:
        widths: Those of the model's sums, for which the layer's warmup builds the kernel.
    """

    spec: Any
    backend: BackendChoice
    widths: tuple[int, ...]

    def key_for(self, total: Tensor) -> str | None:
        """Return the layer's key, or None if warmup builds no kernel for this sum."""
        if int(total.shape[-1]) not in self.widths or total.dtype != self.spec.dtype:
            return None
        return layer_key(self.spec, self.backend, [])


def find_leading_layer(model: nn.Module) -> Linear | MoE | None:
    """Return the first layer with quantized weights. Any other is left to torch on every device."""
    for layer in model.modules():
        if isinstance(layer, Linear | MoE) and get_format(layer.spec.format).quantized:
            return layer
    return None


def summed_widths(model: nn.Module) -> tuple[int, ...]:
    """Return how many values a token may have in the results that the model sums over ranks.

    If no module says that it sums, any width counts that one layer gives and another takes.
    """
    widths = set()
    for module in model.modules():
        if getattr(module, "sum_over", None) is None:
            continue
        if isinstance(module, MoE):
            widths.add(module.spec.hidden_size)
        elif isinstance(module, nn.Linear):
            widths.add(module.out_features)
        elif isinstance(module, nn.Embedding):
            widths.add(module.embedding_dim)
    if not widths:
        linears = [module for module in model.modules() if isinstance(module, nn.Linear)]
        widths = {each.out_features for each in linears} & {each.in_features for each in linears}
        widths |= {each.spec.hidden_size for each in model.modules() if isinstance(each, MoE)}
    return tuple(sorted(widths))
