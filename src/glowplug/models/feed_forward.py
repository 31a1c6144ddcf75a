"""The feed-forward half of a block: an MLP, experts, or both."""

from collections.abc import Sequence
from typing import Any

from glowplug.models.attention import shares_kv
from glowplug.models.block import Block, Layer
from glowplug.models.shapes import Shape
from glowplug.ops.moe import SWIGLUOAI_ALPHA, check_act_fn

MAX_EXPERTS_IN_ALL = 2**16
_PARTS = ("gate_proj", "up_proj", "down_proj")
_NUMBERED = ("w1", "w3", "w2")
_STACKED = ("gate_up_proj", "down_proj")
_WIDTH_KEYS = ("moe_intermediate_size", "expert_intermediate_size")


def mlp(
    block: Block, parent: str = "mlp", width: int | None = None, parts: Sequence[str] = _PARTS
) -> None:
    hidden, width = block.hidden, width or block.config.size("intermediate_size")
    shown = parent.partition(".")[2] + "." if "." in parent else ""
    column: dict[str, Any] = {"shard": "n", "fuse": f"{shown}gate_up_proj"}
    gate, up, down = (f"{parent}.{part}" for part in parts)
    block.linear(gate, width, hidden, f"{shown}gate_proj", **column)
    block.linear(up, width, hidden, f"{shown}up_proj", **column)
    block.linear(down, hidden, width, f"{shown}down_proj", shard="k")


def joined_mlp(block: Block, paths: Sequence[str] = ("mlp.gate_up_proj", "mlp.down_proj")) -> None:
    _joined(block, paths, block.config.size("intermediate_size"))


def _joined(block: Block, paths: Sequence[str], width: int) -> None:
    halves = (width, None), (width, None)
    block.linear(paths[0], 2 * width, block.hidden, shard="n", parts=halves)
    block.linear(paths[1], block.hidden, width, shard="k")


def experts(
    block: Block,
    parent: str = "mlp.experts",
    router: str = "mlp.gate",
    *,
    width_keys: Sequence[str] = _WIDTH_KEYS,
    parts: Sequence[str] = _PARTS,
    refusal: str | None = None,
    **features: Any,
) -> None:
    """A router and its experts. `parts` name the products, and `features` are spec fields."""
    config = block.config
    count = config.size("num_experts", "num_local_experts", "n_routed_experts")
    top_k = config.size("num_experts_per_tok", "experts_per_token", "top_k_experts")
    if count * config.size("num_hidden_layers") > MAX_EXPERTS_IN_ALL:
        raise ValueError(f"more than the limit of {MAX_EXPERTS_IN_ALL} experts in all layers")
    if top_k > count:
        raise ValueError(f"each token is to take {top_k} experts, of only {count}")
    block.gate(router, count)
    fields = {"num_experts": count, "hidden_size": block.hidden, "top_k": top_k}
    fields |= {"intermediate_size": config.size(*width_keys)}
    if "act_fn" not in features:
        activation = config.word("mlp_hidden_act", "hidden_activation", "hidden_act") or "silu"
        try:
            features = {"gated": True, **features, "act_fn": check_act_fn("act_fn", activation)}
        except ValueError:
            refusal = f"experts with the activation {activation} are not supported"
    if refusal:
        block.unsupported["experts"] = refusal
        return
    if "experts.gate_up_proj" in block.spelling:
        parts = _STACKED
    # With gate and up in one matrix, the experts are stacked too.
    stacked = len(parts) == 2 and features.get("gated", True)
    names = parts if stacked else [f"{e}.{part}" for e in range(count) for part in parts]
    modules = [f"{block.prefix}.{parent}.{name}" for name in names]
    shape = Shape("experts", "moe", fields | features)
    block.layers.append(Layer(shape, modules, split=len(parts) == 3))


def mixtral(block: Block) -> None:
    """transformers 5 renamed these modules, and most checkpoints have the older names."""
    renamed = "mlp." in block.spelling and "block_sparse_moe" not in block.spelling
    parent = "mlp" if renamed else "block_sparse_moe"
    parts = _PARTS if renamed else _NUMBERED
    experts(
        block, f"{parent}.experts", f"{parent}.gate", width_keys=["intermediate_size"], parts=parts
    )


def qwen(block: Block, shared: bool) -> None:
    config = block.config
    sparse = (block.index + 1) % config.size("decoder_sparse_step", default=1) == 0
    if not sparse or block.index in config.listed("mlp_only_layers"):
        return mlp(block)
    experts(block)
    if shared:
        if width := config.size("shared_expert_intermediate_size", minimum=0):
            mlp(block, "mlp.shared_expert", width)
        block.gate("mlp.shared_expert_gate", 1, "shared_expert_gate")


def deepseek(block: Block) -> None:
    config = block.config
    sparse = block.index >= config.count("first_k_dense_replace")
    sparse = sparse and block.index % config.size("moe_layer_freq", default=1) == 0
    if kind := config.of_layer("mlp_layer_types", block.index):
        sparse = kind != "dense"
    if not sparse:
        return mlp(block)
    experts(block)
    if shared := config.count("n_shared_experts"):
        mlp(block, "mlp.shared_experts", shared * config.size(*_WIDTH_KEYS))


def deepseek_v4(block: Block) -> None:
    parent = "mlp" if "mlp" in block.spelling else "ffn"
    parts = _PARTS if "_proj" in block.spelling else _NUMBERED
    limit = block.config.number("swiglu_limit")
    refusal = f"experts with SiLU clamped at {limit} are not supported" if limit else None
    experts(block, f"{parent}.experts", f"{parent}.gate", parts=parts, refusal=refusal)
    mlp(block, f"{parent}.shared_experts", block.config.size(*_WIDTH_KEYS), parts)


def gpt_oss(block: Block) -> None:
    """Its config says "silu", which its experts do not use."""
    alpha = block.config.number("swiglu_alpha") or SWIGLUOAI_ALPHA
    experts(
        block,
        router="mlp.router",
        width_keys=["intermediate_size"],
        parts=_STACKED,
        refusal=None if alpha == SWIGLUOAI_ALPHA else f"swiglu_alpha must be {SWIGLUOAI_ALPHA}",
        act_fn="swigluoai",
        bias=True,
        swiglu_limit=block.config.number("swiglu_limit") or 7.0,
    )


def granite(block: Block, shared: bool = False) -> None:
    renamed, parent = "experts" in block.spelling, "block_sparse_moe"
    experts(
        block,
        f"{parent}.experts" if renamed else parent,
        f"{parent}.router" if renamed else f"{parent}.router.layer",
        width_keys=["intermediate_size"],
        parts=_STACKED if renamed else ("input_linear", "output_linear"),
    )
    if shared and (width := block.config.count("shared_intermediate_size")):
        _joined(block, ("shared_mlp.input_linear", "shared_mlp.output_linear"), width)


def llama4(block: Block) -> None:
    config = block.config
    sparse = (block.index + 1) % config.size("interleave_moe_layer_step", default=1) == 0
    if config.values.get("moe_layers") is not None:
        sparse = block.index in config.listed("moe_layers")
    if not sparse:
        return mlp(block, "feed_forward", config.size("intermediate_size_mlp"))
    # The routing weight scales an expert's input, which a caller can do for only one per token.
    several = config.size("num_experts_per_tok") > 1
    experts(
        block,
        "feed_forward.experts",
        "feed_forward.router",
        width_keys=["intermediate_size"],
        parts=_PARTS if "_proj" in block.spelling else _STACKED,
        refusal="weights on the inputs of several experts are not supported" if several else None,
    )
    mlp(block, "feed_forward.shared_expert")


def gemma4(block: Block) -> None:
    config, hidden = block.config, block.hidden
    doubled = config.flag("use_double_wide_mlp") and shares_kv(block)
    mlp(block, width=config.size("intermediate_size") * (2 if doubled else 1))
    if config.flag("enable_moe_block"):
        experts(block, "experts", "router.proj")
    if width := config.count("hidden_size_per_layer_input"):
        block.linear("per_layer_input_gate", width, hidden)
        block.linear("per_layer_projection", hidden, width)
        if block.index == 0:
            # One for the whole model.
            name, n = "per_layer_model_projection", width * config.size("num_hidden_layers")
            module = f"{block.prefix.removesuffix('.layers.0')}.{name}"
            block.layers.append(Layer(Shape(name, "gemm", {"n": n, "k": hidden}), [module]))
