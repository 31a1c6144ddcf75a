"""Which type of attention each block has. The words are those of transformers' `layer_types`."""

from collections.abc import Callable

from glowplug.models.block import Block

FULL = "full_attention"
SLIDING = "sliding_attention"
LINEAR = "linear_attention"
CHUNKED = "chunked_attention"

# Returns a block's layer type.
LayerTypeRule = Callable[[Block], str]


def all_full(block: Block) -> str:
    return FULL


def all_sliding(block: Block) -> str:
    """In a config that has no `sliding_window`, this comes to the same as full attention."""
    return SLIDING


def listed_or(fallback: LayerTypeRule) -> LayerTypeRule:
    """Follow the config's `layer_types` if it has them, and otherwise `fallback`."""

    def rule(block: Block) -> str:
        return block.config.layer_entry("layer_types", block.index) or fallback(block)

    return rule


def full_every(period: int, *, key: str | None = None, others: str = SLIDING) -> LayerTypeRule:
    """The last of every `period` blocks has full attention. The config's `key` may set `period`."""

    def rule(block: Block) -> str:
        configured = period if key is None else block.config.size(key, default=period)
        return FULL if block.is_last_of_every(configured) else others

    return listed_or(rule)


def sliding_if_enabled(slides: Callable[[Block], bool]) -> LayerTypeRule:
    """For families whose configs always have a window, which `use_sliding_window` turns on."""
    rule_if_enabled = listed_or(lambda block: SLIDING if slides(block) else FULL)

    def rule(block: Block) -> str:
        layer_type = rule_if_enabled(block)
        if layer_type == SLIDING and not block.config.flag("use_sliding_window"):
            return FULL
        return layer_type

    return rule


def _is_past_max_window_layers(block: Block) -> bool:
    return block.index >= block.config.count("max_window_layers")


def _qwen2_moe_slides(block: Block) -> bool:
    return block.index % 2 == 0 and not _is_past_max_window_layers(block)


def has_rope(block: Block) -> bool:
    """In spite of its name, `no_rope_layers` holds 1 for a block that has rotary embeddings."""
    entry = block.config.layer_entry("no_rope_layers", block.index)
    if entry is not None:
        return entry not in ("0", "false")
    return not block.is_last_of_every(block.config.size("no_rope_layer_interval", default=4))


def _llama4_default(block: Block) -> str:
    if has_rope(block) and block.config.raw["attention_chunk_size"] is not None:
        return CHUNKED
    return FULL


llama4 = listed_or(_llama4_default)
qwen2 = sliding_if_enabled(_is_past_max_window_layers)
qwen2_moe = sliding_if_enabled(_qwen2_moe_slides)
qwen3_moe = sliding_if_enabled(lambda block: True)
smollm3 = sliding_if_enabled(lambda block: not has_rope(block))
