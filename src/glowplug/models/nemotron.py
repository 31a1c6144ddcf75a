"""Nemotron-H, each of whose blocks is only one of Mamba, attention, an MLP or experts."""

from glowplug.models.attention import FULL, LINEAR, grouped
from glowplug.models.block import Block, Config
from glowplug.models.feed_forward import experts

_KINDS = {"m": LINEAR, "mamba": LINEAR, "*": FULL, "attention": FULL, "-": "mlp", "e": "moe"}


def _listed(config: Config) -> list[str] | str:
    pattern = config.values.get("hybrid_override_pattern")
    if kinds := config.listed("layers_block_type") or config.listed("layer_types"):
        return kinds
    if not isinstance(pattern, str):
        raise ValueError("the config lacks layers_block_type or hybrid_override_pattern")
    return pattern


def depth(config: Config) -> int:
    return len(_listed(config))


def kind_of(block: Block) -> str:
    kinds = _listed(block.config)
    # A block's own overrides may have shortened the list.
    word = str(kinds[block.index]).lower()[:60] if block.index < len(kinds) else "unknown"
    return _KINDS.get(word, word)


def mixer(block: Block, kind: str) -> None:
    if kind == FULL:
        grouped(block, kind, parent="mixer")
    elif kind == LINEAR:
        _mamba(block)
    elif kind == "mlp":
        _mlp(block, "mixer", block.config.size("intermediate_size"))
    elif kind == "moe":
        _moe(block)
    else:
        block.unsupported["mixer"] = f"blocks of the kind {kind} are not known"


def _mamba(block: Block) -> None:
    config = block.config
    heads = config.size("mamba_num_heads")
    inner = heads * config.size("mamba_head_dim")
    groups, state = config.size("mamba_n_groups", "n_groups"), config.size("ssm_state_size")
    parts = (2 * inner + heads, heads), (2 * groups * state, groups)
    n = sum(size for size, _ in parts)
    block.linear("mixer.in_proj", n, block.hidden, "mamba.in_proj", shard="n", parts=parts)
    block.unsupported["mamba"] = "Mamba's scan is not supported; its projections are listed"
    block.linear("mixer.out_proj", block.hidden, inner, "mamba.out_proj", shard="k")


def _mlp(block: Block, parent: str, width: int) -> None:
    block.linear(f"{parent}.up_proj", width, block.hidden, shard="n")
    block.linear(f"{parent}.down_proj", block.hidden, width, shard="k")


def _moe(block: Block) -> None:
    config, hidden = block.config, block.hidden
    if latent := config.count("moe_latent_size"):
        block.linear("mixer.fc1_latent_proj", latent, hidden)
        block.linear("mixer.fc2_latent_proj", hidden, latent)
    experts(
        block,
        "mixer.experts",
        "mixer.gate",
        parts=("up_proj", "down_proj"),
        hidden_size=latent or hidden,
        gated=False,
    )
    _mlp(block, "mixer.shared_experts", config.size("moe_shared_expert_intermediate_size"))
