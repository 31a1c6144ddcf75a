"""The multimodal models whose attention masks are known, by the `model_type` of the outer config.

Such a model wraps a decoder, and may build the decoder's masks itself. Paged attention takes no
mask, so a wrapper that is not listed here keeps transformers' attention.

To add one, check that its `forward` hands `attention_mask` to the decoder unchanged, and that a
step without media reads no tensor on the host. `tests/hf/media/test_wrappers.py` tries both.
"""

from dataclasses import dataclass, replace

from glowplug.models.block import Block


@dataclass(frozen=True)
class ImageAttention:
    """How a wrapper lets the tokens of an image, a run of image tokens, see each other.

    Attributes:
        argument: The argument of its `forward` that holds each token's type.
        token_types: The types that count as image tokens.
        only_windowed: Layers without a sliding window stay causal.
        enabled_by: The `use_bidirectional_attention` that turns it on. None if it is always on.
    """

    argument: str
    token_types: tuple[int, ...]
    only_windowed: bool = False
    enabled_by: str | None = None

    def applies_to(self, window: int | None, use_bidirectional_attention: object) -> bool:
        """Whether a layer with this window attends both ways, given that key of its config."""
        if self.enabled_by not in (None, use_bidirectional_attention):
            return False
        return window is not None or not self.only_windowed


IMAGE_ATTENTION = {
    "gemma3": ImageAttention("token_type_ids", (1,)),
    "gemma4": ImageAttention("mm_token_type_ids", (1, 2), only_windowed=True, enabled_by="vision"),
}

# These leave the masks to their decoder.
CAUSAL_WRAPPERS = (
    "audioflamingo3",
    "aya_vision",
    "cohere2_vision",
    "deepseek_vl",
    "deepseek_vl_hybrid",
    "fast_vlm",
    "glm46v",
    "glm4v",
    "glm4v_moe",
    "glmasr",
    "got_ocr2",
    "idefics2",
    "idefics3",
    "internvl",
    "kimi_k25",
    "lighton_ocr",
    "llava",
    "llava_next",
    "llava_next_video",
    "llava_onevision",
    "mistral3",
    "ovis2",
    "perception_lm",
    "qwen2_5_vl",
    "qwen2_vl",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_vl",
    "qwen3_vl_moe",
    "smolvlm",
    "video_llava",
    "vipllava",
    "voxtral",
)
KNOWN_WRAPPERS = frozenset({*IMAGE_ATTENTION, *CAUSAL_WRAPPERS})


def why_masks_are_unknown(wrapper_type: str) -> str | None:
    """Return why the decoder in this type of multimodal model is not paged, or None if it is."""
    if wrapper_type in KNOWN_WRAPPERS:
        return None
    return f"the multimodal model {wrapper_type:.60} may need masks that are not causal"


def mark_bidirectional(block: Block, wrapper_type: str) -> None:
    """Make the block's attention `bidirectional`, if its wrapper's images need that."""
    images = IMAGE_ATTENTION.get(wrapper_type)
    if images is None:
        return
    setting = block.config.raw.get("use_bidirectional_attention")
    for index, layer in enumerate(block.layers):
        shape = layer.shape
        if shape.op == "attention" and images.applies_to(shape.fields.get("window"), setting):
            shape = replace(shape, fields={**shape.fields, "bidirectional": True})
            block.layers[index] = replace(layer, shape=shape)
