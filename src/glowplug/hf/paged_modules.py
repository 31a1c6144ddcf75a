"""What a step means for one attention module, on each of the paths that can run it."""

from torch import Tensor, nn

from glowplug.hf.step import Step
from glowplug.layers import PagedAttention


def owns_cache(module: nn.Module) -> bool:
    """Whether the module writes its layer's cache. Some of Gemma 4's only read an earlier one's."""
    return "paged" in module._modules


def lookahead_for(layer: PagedAttention, step: Step) -> Tensor | None:
    """Return the step's lookahead, unless this layer stays causal even within an image."""
    return step.lookahead if layer.spec.bidirectional else None
