"""The attention half of a block, in each of its forms."""

from collections.abc import Callable
from typing import Any

from glowplug.models.block import Block, Layer
from glowplug.models.shapes import Shape

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
# Gives a block's kind of attention.
Pattern = Callable[[Block], str]


def all_full(block: Block) -> str:
    return FULL


def listed_or(pattern: Pattern) -> Pattern:
    """`layer_types` has the last word in the families that read it."""
    return lambda block: block.config.of_layer("layer_types", block.index) or pattern(block)


def all_sliding(block: Block) -> str:
    return SLIDING


def full_every(period: int, key: str = "", others: str = SLIDING) -> Pattern:
    """The last block of each `period`, which the config's `key` may change, has full attention."""

    def pattern(block: Block) -> str:
        return others if (block.index + 1) % block.config.size(key, default=period) else FULL

    return listed_or(pattern)


def if_enabled(slides: Callable[[Block], bool]) -> Pattern:
    """In these families a window is in every config, and `use_sliding_window` turns it on."""
    chosen = listed_or(lambda block: SLIDING if slides(block) else FULL)

    def pattern(block: Block) -> str:
        kind = chosen(block)
        return FULL if kind == SLIDING and not block.config.flag("use_sliding_window") else kind

    return pattern


def has_rope(block: Block) -> bool:
    """`no_rope_layers` holds 1 for a block that does have rotary embeddings."""
    if (entry := block.config.of_layer("no_rope_layers", block.index)) is not None:
        return entry not in ("0", "false")
    return (block.index + 1) % block.config.size("no_rope_layer_interval", default=4) != 0


def grouped(
    block: Block,
    kind: str,
    *,
    parent: str = "self_attn",
    joined: bool = False,
    gated: bool = False,
    projects: str = "kv",
    sizes: tuple[int, int] | None = None,
    **features: Any,
) -> None:
    """Grouped-query attention. `features` are fields of `AttentionSpec`.

    joined: q, k and v are stored as one matrix.
    gated: q_proj also gives a gate for the output.
    projects: which of k and v the block computes for itself.
    sizes: the KV heads and the head size, if they are not the config's.
    """
    config, hidden = block.config, block.hidden
    heads = config.size("num_attention_heads")
    if "num_key_value_heads" not in config.values:
        raise ValueError("the config lacks num_key_value_heads")
    kv_heads, dim = sizes or (
        config.size("num_key_value_heads", default=heads),
        config.size("head_dim", default=hidden // heads),
    )
    if joined:
        parts = (heads * dim, heads), (kv_heads * dim, kv_heads), (kv_heads * dim, kv_heads)
        block.linear(f"{parent}.qkv_proj", sum(n for n, _ in parts), hidden, shard="n", parts=parts)
    else:
        column: dict[str, Any] = {"shard": "n", "fuse": "qkv_proj"}
        block.linear(f"{parent}.q_proj", heads * dim * (2 if gated else 1), hidden, **column)
        for part in projects:
            path = f"{parent}.{part}_proj"
            block.linear(path, kv_heads * dim, hidden, kv_heads=kv_heads, **column)
    both_ways = config.values.get("use_bidirectional_attention") in (True, "all")
    if both_ways or config.values.get("is_causal") is False:
        block.unsupported["self_attn"] = "attention that is not causal is not supported"
    elif kind not in (FULL, SLIDING):
        block.unsupported["self_attn"] = f"{kind.replace('_', ' ')} is not supported"
    else:
        fields = {"num_heads": heads, "num_kv_heads": kv_heads, "head_dim": dim, **features}
        fields["window"] = config.window() if kind == SLIDING else None
        block.layers.append(Layer(Shape("self_attn", "attention", fields)))
    block.linear(f"{parent}.o_proj", hidden, heads * dim, shard="k")


def granite(block: Block, kind: str) -> None:
    grouped(block, kind, scale=block.config.number("attention_multiplier") or 1.0)


def gemma(block: Block, kind: str, capped: bool = False) -> None:
    scale = (block.config.number("query_pre_attn_scalar") or 256) ** -0.5
    softcap = block.config.number("attn_logit_softcapping") if capped else None
    grouped(block, kind, scale=scale, softcap=softcap)


def shares_kv(block: Block) -> bool:
    """Gemma 4's last blocks may read the cache of an earlier one."""
    config = block.config
    return block.index >= config.size("num_hidden_layers") - config.count("num_kv_shared_layers")


def gemma4(block: Block, kind: str) -> None:
    config, sizes = block.config, None
    if block.index + 1 == config.size("num_hidden_layers"):
        kind = FULL
    k_is_v = kind == FULL and config.flag("attention_k_eq_v")
    # Newer files give these two in `per_layer_config`.
    if kind == FULL and "per_layer_config" not in config.values:
        keys = ["num_global_key_value_heads"] * k_is_v + ["num_key_value_heads"]
        sizes = config.size(*keys), config.size("global_head_dim", default=512)
    projects = "" if shares_kv(block) else "k" if k_is_v else "kv"
    grouped(block, kind, projects=projects, sizes=sizes, scale=1.0)


def hybrid(block: Block, kind: str, joined: bool) -> None:
    """Qwen3-Next, which joins the inputs of its linear attention, and Qwen3.5, which does not."""
    if kind != LINEAR:
        return grouped(block, kind, gated=True)
    config, hidden = block.config, block.hidden
    heads = config.size("linear_num_value_heads")
    keys = config.size("linear_num_key_heads") * config.size("linear_key_head_dim")
    values = heads * config.size("linear_value_head_dim")
    wide = {"qkvz": 2 * (keys + values)} if joined else {"qkv": 2 * keys + values, "z": values}
    narrow = {"ba": 2 * heads} if joined else {"b": heads, "a": heads}
    for whole, parts in ("qkvz", wide), ("ba", narrow):
        for part, n in parts.items():
            fuse = None if joined else f"linear_attn.in_proj_{whole}"
            path = f"linear_attn.in_proj_{part}"
            block.linear(path, n, hidden, shard="n", fuse=fuse, keep=parts is narrow)
    block.unsupported["linear_attn"] = (
        "linear attention (gated DeltaNet) is not supported; its projections are listed"
    )
    block.linear("linear_attn.out_proj", hidden, values, shard="k")


def latent(block: Block, kind: str) -> None:
    """DeepSeek's MLA. Every rank holds the projections into the latent space."""
    config, hidden = block.config, block.hidden
    heads, rank = config.size("num_attention_heads"), config.size("kv_lora_rank")
    plain, rotary, value = (config.size(f"{part}_head_dim") for part in ("qk_nope", "qk_rope", "v"))
    fuse = None
    if q_rank := config.count("q_lora_rank"):
        fuse = "fused_qkv_a_proj"
        block.linear("self_attn.q_a_proj", q_rank, hidden, fuse=fuse)
        block.linear("self_attn.q_b_proj", heads * (plain + rotary), q_rank, shard="n")
    else:
        block.linear("self_attn.q_proj", heads * (plain + rotary), hidden, shard="n")
    block.linear("self_attn.kv_a_proj_with_mqa", rank + rotary, hidden, fuse=fuse)
    block.linear("self_attn.kv_b_proj", heads * (plain + value), rank, shard="n")
    block.unsupported["self_attn"] = (
        "multi-head latent attention (MLA) is not supported; its projections are listed"
    )
    if config.count("index_topk"):
        block.unsupported["indexer"] = "sparse attention's indexer is not read, nor its projections"
    block.linear("self_attn.o_proj", hidden, heads * value, shard="k")


def compressed(block: Block, kind: str) -> None:
    """DeepSeek-V4. Its exports use its makers' names, transformers' or vLLM's."""
    config, hidden = block.config, block.hidden
    rank, dim = config.size("q_lora_rank"), config.size("head_dim")
    queries = config.size("num_attention_heads") * dim
    outputs = config.size("o_groups") * config.size("o_lora_rank")

    def linear(name: str, own: str, n: int, k: int, **hints: Any) -> None:
        path = f"self_attn.{name}" if "self_attn" in block.spelling else f"attn.{own}"
        block.linear(path, n, k, name, **hints)

    joined = "fused_wqa_wkv" * ("fused_wqa_wkv" in block.spelling)
    linear("q_a_proj", joined or "wq_a", rank, hidden, fuse="fused_qkv_a_proj")
    linear("kv_proj", joined or "wkv", dim, hidden, fuse="fused_qkv_a_proj")
    linear("q_b_proj", "wq_b", queries, rank, shard="n")
    linear("o_b_proj", "wo_b", hidden, outputs, shard="k")
    block.unsupported |= {
        "self_attn": "compressed latent attention (a kind of MLA) is not supported",
        "compressor": "attention's compressor and indexer are not read, nor their projections",
        "o_a_proj": "a product with a weight for each group of heads is not supported",
        "hyper_connections": "the mixing of residual streams is not supported",
    }
