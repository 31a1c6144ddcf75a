"""Find the parts of a transformers model, by the rules that describe an unknown family too."""

from glowplug.models.describing.structure import (
    block_index,
    is_attention,
    is_llama4_experts,
    is_plain_linear,
    is_router,
    is_unconverted_experts,
    is_unknown_layer,
    text_decoder,
)

__all__ = [
    "IMPLEMENTATION",
    "block_index",
    "is_attention",
    "is_llama4_experts",
    "is_plain_linear",
    "is_router",
    "is_unconverted_experts",
    "is_unknown_layer",
    "text_decoder",
]

# The name under which Glowplug's attention and experts are registered with transformers.
IMPLEMENTATION = "glowplug"
