"""Add the feed-forward half of a block: an MLP, experts, or both."""

from collections.abc import Sequence
from typing import Any

from glowplug.models.attention import gemma4_shares_kv
from glowplug.models.block import Block, BlockLayer
from glowplug.models.shapes import Part, Shape
from glowplug.ops.moe import SWIGLUOAI_ALPHA, check_act_fn

MAX_EXPERTS_IN_ALL = 2**16

# The names of an MLP's projections, in the order gate, up, down.
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_NUMBERED_PROJECTIONS = ("w1", "w3", "w2")
# The names of experts that are stored stacked, with gate and up in one matrix.
_STACKED_PROJECTIONS = ("gate_up_proj", "down_proj")

# The keys that may hold an expert's intermediate size. Some families use the MLP's key for it.
_EXPERT_WIDTH_KEYS = ("moe_intermediate_size", "expert_intermediate_size")
_MLP_WIDTH_KEYS = ("intermediate_size",)
_GPT_OSS_SWIGLU_LIMIT = 7.0


def mlp(
    block: Block,
    parent: str = "mlp",
    *,
    width: int | None = None,
    projections: Sequence[str] = _PROJECTIONS,
) -> None:
    """Add a gated MLP. `parent` is its name within the block, and `width` its intermediate size."""
    hidden = block.hidden_size
    if width is None:
        width = block.config.size("intermediate_size")
    # Reports show `mlp.up_proj` as `up_proj`, and `mlp.shared.up_proj` as `shared.up_proj`.
    _, _, inner_name = parent.partition(".")
    prefix = f"{inner_name}." if inner_name else ""
    gate, up, down = (f"{parent}.{projection}" for projection in projections)
    fuse = f"{prefix}gate_up_proj"
    block.add_linear(gate, n=width, k=hidden, name=f"{prefix}gate_proj", shard="n", fuse=fuse)
    block.add_linear(up, n=width, k=hidden, name=f"{prefix}up_proj", shard="n", fuse=fuse)
    block.add_linear(down, n=hidden, k=width, name=f"{prefix}down_proj", shard="k")


def joined_mlp(
    block: Block,
    *,
    gate_up: str = "mlp.gate_up_proj",
    down: str = "mlp.down_proj",
    width: int | None = None,
) -> None:
    """Add a gated MLP whose gate and up are stored as one matrix."""
    if width is None:
        width = block.config.size("intermediate_size")
    hidden = block.hidden_size
    block.add_linear(gate_up, n=2 * width, k=hidden, shard="n", parts=(Part(width), Part(width)))
    block.add_linear(down, n=hidden, k=width, shard="k")


def experts(
    block: Block,
    *,
    parent: str = "mlp.experts",
    router: str = "mlp.gate",
    width_keys: Sequence[str] = _EXPERT_WIDTH_KEYS,
    projections: Sequence[str] = _PROJECTIONS,
    refusal: str | None = None,
    **spec_fields: Any,
) -> None:
    """Add a router and its experts.

    Args:
        parent: The name of the experts' container within the block.
        router: The router's name within the block.
        width_keys: The config's keys for an expert's intermediate size.
        projections: The names of an expert's projections.
        refusal: Why the experts are not supported, if they are not. The router is still added.
        **spec_fields: Fields of `MoeSpec` that are not to be read from the config.
    """
    config = block.config
    num_experts = config.size("num_experts", "num_local_experts", "n_routed_experts")
    top_k = config.size("num_experts_per_tok", "experts_per_token", "top_k_experts")
    if num_experts * config.size("num_hidden_layers") > MAX_EXPERTS_IN_ALL:
        raise ValueError(f"more than the limit of {MAX_EXPERTS_IN_ALL} experts in all layers")
    if top_k > num_experts:
        raise ValueError(f"each token is to take {top_k} experts, of only {num_experts}")
    block.add_router(router, n=num_experts)

    fields = {
        "num_experts": num_experts,
        "hidden_size": block.hidden_size,
        "intermediate_size": config.size(*width_keys),
        "top_k": top_k,
        **spec_fields,
    }
    if "act_fn" not in fields:
        activation = config.word("mlp_hidden_act", "hidden_activation", "hidden_act") or "silu"
        fields.setdefault("gated", True)
        try:
            fields["act_fn"] = check_act_fn("act_fn", activation)
        except ValueError:
            refusal = f"experts with the activation {activation} are not supported"
    if refusal:
        block.unsupported["experts"] = refusal
        return

    if block.export_names.mentions("experts.gate_up_proj"):
        projections = _STACKED_PROJECTIONS
    container = f"{block.prefix}.{parent}"
    # Gated experts with only two projections have gate and up in one, and are then stacked too.
    if fields.get("gated", True) and len(projections) == len(_STACKED_PROJECTIONS):
        holders = [container]
    else:
        holders = [f"{container}.{expert}" for expert in range(num_experts)]
    layer = BlockLayer(
        Shape("experts", "moe", fields),
        modules=[f"{holder}.{projection}" for holder in holders for projection in projections],
        separate_gate_and_up=len(projections) == len(_PROJECTIONS),
    )
    block.layers.append(layer)


def olmoe(block: Block) -> None:
    experts(block, width_keys=_MLP_WIDTH_KEYS)


def mixtral(block: Block) -> None:
    """transformers 5 renamed these modules, and most checkpoints have the older names."""
    names = block.export_names
    if names.mentions("mlp.") and not names.mentions("block_sparse_moe"):
        experts(block, width_keys=_MLP_WIDTH_KEYS)
    else:
        experts(
            block,
            parent="block_sparse_moe.experts",
            router="block_sparse_moe.gate",
            width_keys=_MLP_WIDTH_KEYS,
            projections=_NUMBERED_PROJECTIONS,
        )


def qwen_moe(block: Block, *, shared_expert: bool) -> None:
    config = block.config
    has_experts = block.is_last_of_every(config.size("decoder_sparse_step", default=1))
    if not has_experts or block.index in config.entries("mlp_only_layers"):
        mlp(block)
        return
    experts(block)
    if shared_expert:
        width = config.size("shared_expert_intermediate_size", minimum=0)
        if width:
            mlp(block, "mlp.shared_expert", width=width)
        block.add_router("mlp.shared_expert_gate", n=1, name="shared_expert_gate")


def deepseek(block: Block) -> None:
    if not _deepseek_has_experts(block):
        mlp(block)
        return
    experts(block)
    num_shared = block.config.count("n_shared_experts")
    if num_shared:
        width = num_shared * block.config.size(*_EXPERT_WIDTH_KEYS)
        mlp(block, "mlp.shared_experts", width=width)


def _deepseek_has_experts(block: Block) -> bool:
    config = block.config
    has_experts = (
        block.index >= config.count("first_k_dense_replace")
        and block.index % config.size("moe_layer_freq", default=1) == 0
    )
    listed_type = config.layer_entry("mlp_layer_types", block.index)
    return listed_type != "dense" if listed_type else has_experts


def deepseek_v4(block: Block) -> None:
    """An export may have transformers' names or DeepSeek's own."""
    parent = "mlp" if block.export_names.mentions("mlp") else "ffn"
    projections = _PROJECTIONS if block.export_names.mentions("_proj") else _NUMBERED_PROJECTIONS
    refusal = None
    clamping: dict[str, Any] = {}
    if limit := block.config.number("swiglu_limit"):
        clamping = {"act_fn": "clamped_silu", "swiglu_limit": limit}
        activation = block.config.word("hidden_act") or "silu"
        if activation != "silu":
            refusal = f"experts with a clamped {activation} are not supported"
    experts(
        block,
        parent=f"{parent}.experts",
        router=f"{parent}.gate",
        projections=projections,
        refusal=refusal,
        **clamping,
    )
    width = block.config.size(*_EXPERT_WIDTH_KEYS)
    mlp(block, f"{parent}.shared_experts", width=width, projections=projections)


def gpt_oss(block: Block) -> None:
    """Its config says "silu", which its experts do not use."""
    alpha = block.config.number("swiglu_alpha") or SWIGLUOAI_ALPHA
    experts(
        block,
        router="mlp.router",
        width_keys=_MLP_WIDTH_KEYS,
        projections=_STACKED_PROJECTIONS,
        refusal=None if alpha == SWIGLUOAI_ALPHA else f"swiglu_alpha must be {SWIGLUOAI_ALPHA}",
        act_fn="swigluoai",
        bias=True,
        swiglu_limit=block.config.number("swiglu_limit") or _GPT_OSS_SWIGLU_LIMIT,
    )


def granite_moe(block: Block, *, shared_expert: bool = False) -> None:
    """An export may have the older names, in which no module is called `experts`."""
    if block.export_names.mentions("experts"):
        parent, router = "block_sparse_moe.experts", "block_sparse_moe.router"
        projections = _STACKED_PROJECTIONS
    else:
        parent, router = "block_sparse_moe", "block_sparse_moe.router.layer"
        projections = ("input_linear", "output_linear")
    experts(
        block, parent=parent, router=router, width_keys=_MLP_WIDTH_KEYS, projections=projections
    )
    shared_width = block.config.count("shared_intermediate_size") if shared_expert else 0
    if shared_width:
        joined_mlp(
            block,
            gate_up="shared_mlp.input_linear",
            down="shared_mlp.output_linear",
            width=shared_width,
        )


def llama4(block: Block) -> None:
    config = block.config
    has_experts = block.is_last_of_every(config.size("interleave_moe_layer_step", default=1))
    if config.raw.get("moe_layers") is not None:
        has_experts = block.index in config.entries("moe_layers")
    if not has_experts:
        mlp(block, "feed_forward", width=config.size("intermediate_size_mlp"))
        return
    experts(
        block,
        parent="feed_forward.experts",
        router="feed_forward.router",
        width_keys=_MLP_WIDTH_KEYS,
        projections=_PROJECTIONS if block.export_names.mentions("_proj") else _STACKED_PROJECTIONS,
        # The routing weight scales an expert's input, so each of a token's experts gets a row.
        top_k=1,
    )
    mlp(block, "feed_forward.shared_expert")


def gemma4(block: Block) -> None:
    config = block.config
    width = config.size("intermediate_size")
    if config.flag("use_double_wide_mlp") and gemma4_shares_kv(block):
        width *= 2
    mlp(block, width=width)
    if config.flag("enable_moe_block"):
        experts(block, parent="experts", router="router.proj")
    per_layer_size = config.count("hidden_size_per_layer_input")
    if per_layer_size:
        _gemma4_per_layer_inputs(block, per_layer_size)


def _gemma4_per_layer_inputs(block: Block, size: int) -> None:
    hidden = block.hidden_size
    block.add_linear("per_layer_input_gate", n=size, k=hidden)
    block.add_linear("per_layer_projection", n=hidden, k=size)
    if block.index == 0:
        # The decoder has one projection for all blocks. It is listed with the first.
        name = "per_layer_model_projection"
        n = size * block.config.size("num_hidden_layers")
        decoder = block.prefix.removesuffix(".layers.0")
        shape = Shape(name, "gemm", {"n": n, "k": hidden})
        block.layers.append(BlockLayer(shape, modules=[f"{decoder}.{name}"]))
