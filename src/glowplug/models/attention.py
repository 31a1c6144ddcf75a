"""Add the attention half of a block, in each of its forms.

Each function takes the block and its layer type. Where Glowplug has no kernel for the attention
itself, the projections around it are still added.
"""

from typing import Any

from glowplug.models.block import Block, BlockLayer
from glowplug.models.latent import add_latent_attention
from glowplug.models.layer_types import FULL, LINEAR, SLIDING
from glowplug.models.shapes import Part, Shape

# transformers' defaults for keys that a config may leave out.
_GEMMA_QUERY_PRE_ATTN_SCALAR = 256
_GEMMA4_GLOBAL_HEAD_DIM = 512
_QWEN_CONV_SIZE = 4
_QWEN_NORM_EPS = 1e-6


def grouped_query(
    block: Block,
    layer_type: str,
    *,
    parent: str = "self_attn",
    joined_qkv: bool = False,
    output_gate: bool = False,
    kv_projections: tuple[str, ...] = ("k_proj", "v_proj"),
    kv_heads: int | None = None,
    head_dim: int | None = None,
    **spec_fields: Any,
) -> None:
    """Add grouped-query attention and its projections.

    Args:
        parent: The attention module's name within the block.
        joined_qkv: The checkpoint stores q, k and v as one matrix.
        output_gate: `q_proj` also gives a gate for the output, and so is twice as large.
        kv_projections: Those of `k_proj` and `v_proj` that this block has.
        kv_heads: The number of KV heads, if it is not the config's.
        head_dim: The size of a head, if it is not the config's.
        **spec_fields: Further fields of `AttentionSpec`.
    """
    config, hidden = block.config, block.hidden_size
    heads = config.size("num_attention_heads")
    # Null means as many as query heads. If the key is absent, the default differs by family.
    if "num_key_value_heads" not in config.raw:
        raise ValueError("the config lacks num_key_value_heads")
    if kv_heads is None:
        kv_heads = config.size("num_key_value_heads", default=heads)
    if head_dim is None:
        head_dim = config.size("head_dim", default=hidden // heads)
    q_size, kv_size = heads * head_dim, kv_heads * head_dim

    if joined_qkv:
        parts = (Part(q_size, heads), Part(kv_size, kv_heads), Part(kv_size, kv_heads))
        n = q_size + 2 * kv_size
        block.add_linear(f"{parent}.qkv_proj", n=n, k=hidden, shard="n", parts=parts)
    else:
        n = 2 * q_size if output_gate else q_size
        block.add_linear(f"{parent}.q_proj", n=n, k=hidden, shard="n", fuse="qkv_proj")
        for projection in kv_projections:
            path = f"{parent}.{projection}"
            block.add_linear(
                path, n=kv_size, k=hidden, shard="n", kv_heads=kv_heads, fuse="qkv_proj"
            )
    sizes = {"num_heads": heads, "num_kv_heads": kv_heads, "head_dim": head_dim}
    _add_paged_attention(block, layer_type, {**sizes, **spec_fields}, is_own=bool(kv_projections))
    block.add_linear(f"{parent}.o_proj", n=hidden, k=q_size, shard="k")


def _add_paged_attention(
    block: Block, layer_type: str, spec_fields: dict[str, Any], *, is_own: bool = True
) -> None:
    """is_own: False if the block attends with an earlier block's layer and cache."""
    config = block.config
    is_bidirectional = config.raw.get("use_bidirectional_attention") in (True, "all")
    if is_bidirectional or config.raw.get("is_causal") is False:
        block.unsupported["self_attn"] = "attention that is not causal is not supported"
    elif layer_type not in (FULL, SLIDING):
        block.unsupported["self_attn"] = f"{layer_type.replace('_', ' ')} is not supported"
    else:
        window = config.sliding_window() if layer_type == SLIDING else None
        shape = Shape("self_attn", "attention", {**spec_fields, "window": window})
        if is_own:
            block.layers.append(BlockLayer(shape))
        else:
            block.shared_attention = shape


def granite(block: Block, layer_type: str) -> None:
    scale = block.config.number("attention_multiplier")
    grouped_query(block, layer_type, scale=1.0 if scale is None else scale)


def gemma(block: Block, layer_type: str, *, has_softcap: bool = False) -> None:
    """Gemma 2, which caps the attention scores, and Gemma 3, which does not."""
    scalar = block.config.number("query_pre_attn_scalar") or _GEMMA_QUERY_PRE_ATTN_SCALAR
    softcap = block.config.number("attn_logit_softcapping") if has_softcap else None
    grouped_query(block, layer_type, scale=scalar**-0.5, softcap=softcap)


def gemma4_shares_kv(block: Block) -> bool:
    """Whether this is one of the last blocks, which read the KV cache of an earlier one."""
    config = block.config
    return block.index >= config.size("num_hidden_layers") - config.count("num_kv_shared_layers")


def gemma4(block: Block, layer_type: str) -> None:
    """Gemma 4's blocks with full attention have heads of their own size, and may use k as v."""
    config = block.config
    is_last_block = block.index + 1 == config.size("num_hidden_layers")
    if is_last_block:
        layer_type = FULL
    k_is_v = layer_type == FULL and config.flag("attention_k_eq_v")

    kv_heads, head_dim = None, None
    # Newer files give these two sizes in `per_layer_config` instead.
    if layer_type == FULL and "per_layer_config" not in config.raw:
        if k_is_v:
            kv_heads = config.size("num_global_key_value_heads", "num_key_value_heads")
        else:
            kv_heads = config.size("num_key_value_heads")
        head_dim = config.size("global_head_dim", default=_GEMMA4_GLOBAL_HEAD_DIM)

    kv_projections: tuple[str, ...] = ("k_proj", "v_proj")
    if gemma4_shares_kv(block):
        kv_projections = ()
    elif k_is_v:
        kv_projections = ("k_proj",)
    grouped_query(
        block,
        layer_type,
        kv_projections=kv_projections,
        kv_heads=kv_heads,
        head_dim=head_dim,
        scale=1.0,
    )


def qwen_hybrid(block: Block, layer_type: str, *, joined_inputs: bool) -> None:
    """Qwen3-Next, which joins the inputs of its linear attention, and Qwen3.5, which does not."""
    if layer_type == LINEAR:
        _gated_delta_net(block, joined_inputs=joined_inputs)
    else:
        grouped_query(block, layer_type, output_gate=True)


def _gated_delta_net(block: Block, *, joined_inputs: bool) -> None:
    config, hidden = block.config, block.hidden_size
    heads = config.size("linear_num_value_heads")
    key_size = config.size("linear_num_key_heads") * config.size("linear_key_head_dim")
    value_size = heads * config.size("linear_value_head_dim")
    qkv_size = 2 * key_size + value_size

    def add_input(part: str, n: int, *, fuse: str | None = None, keep: bool = False) -> None:
        path = f"linear_attn.in_proj_{part}"
        block.add_linear(path, n=n, k=hidden, shard="n", fuse=fuse, keep=keep)

    # b and a are gates with one value per head, and stay unquantized.
    if joined_inputs:
        add_input("qkvz", qkv_size + value_size)
        add_input("ba", 2 * heads, keep=True)
    else:
        add_input("qkv", qkv_size, fuse="linear_attn.in_proj_qkvz")
        add_input("z", value_size, fuse="linear_attn.in_proj_qkvz")
        add_input("b", heads, fuse="linear_attn.in_proj_ba", keep=True)
        add_input("a", heads, fuse="linear_attn.in_proj_ba", keep=True)
    activation = config.word("hidden_act") or "silu"
    if activation in ("silu", "swish"):
        fields = {
            "num_key_heads": config.size("linear_num_key_heads"),
            "num_value_heads": heads,
            "key_dim": config.size("linear_key_head_dim"),
            "value_dim": config.size("linear_value_head_dim"),
            "conv_size": config.size("linear_conv_kernel_dim", default=_QWEN_CONV_SIZE),
            "eps": config.number("rms_norm_eps") or _QWEN_NORM_EPS,
        }
        block.layers.append(BlockLayer(Shape("linear_attn", "delta_net", fields)))
    else:
        block.unsupported["linear_attn"] = f"gated DeltaNet with {activation} is not supported"
    block.add_linear("linear_attn.out_proj", n=hidden, k=value_size, shard="k")


def latent(block: Block, layer_type: str) -> None:
    """DeepSeek's MLA. The projections into the latent space are not sharded."""
    config, hidden = block.config, block.hidden_size
    heads = config.size("num_attention_heads")
    kv_rank = config.size("kv_lora_rank")
    nope_dim = config.size("qk_nope_head_dim")
    rope_dim = config.size("qk_rope_head_dim")
    value_dim = config.size("v_head_dim")
    q_rank = config.count("q_lora_rank")
    q_size = heads * (nope_dim + rope_dim)

    if q_rank:
        fuse = "fused_qkv_a_proj"
        block.add_linear("self_attn.q_a_proj", n=q_rank, k=hidden, fuse=fuse)
        block.add_linear("self_attn.q_b_proj", n=q_size, k=q_rank, shard="n")
    else:
        fuse = None
        block.add_linear("self_attn.q_proj", n=q_size, k=hidden, shard="n")
    block.add_linear("self_attn.kv_a_proj_with_mqa", n=kv_rank + rope_dim, k=hidden, fuse=fuse)
    add_latent_attention(block, layer_type)
    if config.count("index_topk"):
        block.unsupported["indexer"] = "sparse attention's indexer is not read, nor its projections"
    block.add_linear("self_attn.o_proj", n=hidden, k=heads * value_dim, shard="k")


def deepseek_v4(block: Block, layer_type: str) -> None:
    config, hidden = block.config, block.hidden_size
    q_rank = config.size("q_lora_rank")
    head_dim = config.size("head_dim")
    q_size = config.size("num_attention_heads") * head_dim
    output_rank = config.size("o_groups") * config.size("o_lora_rank")
    paths = _deepseek_v4_paths(block)

    def add(name: str, **arguments: Any) -> None:
        block.add_linear(paths[name], name=name, **arguments)

    add("q_a_proj", n=q_rank, k=hidden, fuse="fused_qkv_a_proj")
    add("kv_proj", n=head_dim, k=hidden, fuse="fused_qkv_a_proj")
    add("q_b_proj", n=q_size, k=q_rank, shard="n")
    add("o_b_proj", n=hidden, k=output_rank, shard="k")
    block.unsupported |= {
        "self_attn": "compressed latent attention (a kind of MLA) is not supported",
        "compressor": "attention's compressor and indexer are not read, nor their projections",
        "o_a_proj": "a product with a weight for each group of heads is not supported",
        "hyper_connections": "the mixing of residual streams is not supported",
    }


def _deepseek_v4_paths(block: Block) -> dict[str, str]:
    """Map transformers' names to the export's, which may be those, DeepSeek's or vLLM's."""
    paths = {
        "q_a_proj": "attn.wq_a",
        "kv_proj": "attn.wkv",
        "q_b_proj": "attn.wq_b",
        "o_b_proj": "attn.wo_b",
    }
    if block.export_names.mentions("self_attn"):
        return {name: f"self_attn.{name}" for name in paths}
    if block.export_names.mentions("fused_wqa_wkv"):
        paths["q_a_proj"] = paths["kv_proj"] = "attn.fused_wqa_wkv"
    return paths
