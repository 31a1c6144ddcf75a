"""Nemotron-H. Each of its blocks has a single "mixer": Mamba, attention, an MLP or experts."""

from collections.abc import Sequence

from glowplug.models.attention import grouped_query
from glowplug.models.block import Block
from glowplug.models.config_values import MAX_WORD_LENGTH, ConfigValues
from glowplug.models.feed_forward import experts
from glowplug.models.layer_types import FULL, LINEAR
from glowplug.models.shapes import Part

# The letters of `hybrid_override_pattern`, and older words, as layer types.
_LAYER_TYPES = {"m": LINEAR, "mamba": LINEAR, "*": FULL, "attention": FULL, "-": "mlp", "e": "moe"}


def _listed_types(config: ConfigValues) -> Sequence[object]:
    """Return an entry per block: from a list of words, or from a string of letters."""
    words = config.entries("layers_block_type") or config.entries("layer_types")
    if words:
        return words
    letters = config.raw.get("hybrid_override_pattern")
    if not isinstance(letters, str):
        raise ValueError("the config lacks layers_block_type or hybrid_override_pattern")
    return letters


def count_blocks(config: ConfigValues) -> int:
    return len(_listed_types(config))


def layer_type(block: Block) -> str:
    listed = _listed_types(block.config)
    # The block's entry in `per_layer_config` may have replaced the list with a shorter one.
    if block.index >= len(listed):
        return "unknown"
    word = str(listed[block.index]).lower()[:MAX_WORD_LENGTH]
    return _LAYER_TYPES.get(word, word)


def mixer(block: Block, layer_type: str) -> None:
    if layer_type == FULL:
        grouped_query(block, layer_type, parent="mixer")
    elif layer_type == LINEAR:
        _mamba(block)
    elif layer_type == "mlp":
        _ungated_mlp(block, "mixer", block.config.size("intermediate_size"))
    elif layer_type == "moe":
        _moe(block)
    else:
        block.unsupported["mixer"] = f"blocks of the kind {layer_type} are not known"


def _mamba(block: Block) -> None:
    config, hidden = block.config, block.hidden_size
    heads = config.size("mamba_num_heads")
    inner_size = heads * config.size("mamba_head_dim")
    groups = config.size("mamba_n_groups", "n_groups")
    state_size = config.size("ssm_state_size")
    # `in_proj` gives z, x and dt, which are sharded by head, and B and C, which are by group.
    by_head = Part(2 * inner_size + heads, heads)
    by_group = Part(2 * groups * state_size, groups)
    block.add_linear(
        "mixer.in_proj",
        n=by_head.n + by_group.n,
        k=hidden,
        name="mamba.in_proj",
        shard="n",
        parts=(by_head, by_group),
    )
    block.unsupported["mamba"] = "Mamba's scan is not supported; its projections are listed"
    block.add_linear("mixer.out_proj", n=hidden, k=inner_size, name="mamba.out_proj", shard="k")


def _ungated_mlp(block: Block, parent: str, width: int) -> None:
    block.add_linear(f"{parent}.up_proj", n=width, k=block.hidden_size, shard="n")
    block.add_linear(f"{parent}.down_proj", n=block.hidden_size, k=width, shard="k")


def _moe(block: Block) -> None:
    """The routed experts may work in a latent space that is smaller than the hidden size."""
    config, hidden = block.config, block.hidden_size
    latent_size = config.count("moe_latent_size")
    if latent_size:
        block.add_linear("mixer.fc1_latent_proj", n=latent_size, k=hidden)
        block.add_linear("mixer.fc2_latent_proj", n=hidden, k=latent_size)
    experts(
        block,
        parent="mixer.experts",
        router="mixer.gate",
        projections=("up_proj", "down_proj"),
        hidden_size=latent_size or hidden,
        gated=False,
    )
    _ungated_mlp(block, "mixer.shared_experts", config.size("moe_shared_expert_intermediate_size"))
