"""Split a test block over ranks by hand."""

import torch

import glowplug as gp
from glowplug.decoder import DecoderBlock

NORMS_AND_ROUTER = (
    *("attention_norm", "mlp_norm", "q_norm", "k_norm"),
    *("attention_post_norm", "mlp_post_norm", "router"),
)


def split_block(block, exchange, attention=True, mlp=True, by_expert=False):
    """Return this rank's share of `block`. Only the halves that are true are split."""
    modules = {name: getattr(block, name) for name in NORMS_AND_ROUTER}
    for name in ("qkv", "attention", "output", "gate_up", "down", "moe"):
        modules[name] = getattr(block, name)
    if attention:
        spec = block.attention.spec
        sizes = [heads * spec.head_dim for heads in (spec.num_heads, *[spec.num_kv_heads] * 2)]
        modules["qkv"] = _by_rows(block.qkv, sizes, exchange)
        modules["attention"] = gp.PagedAttention(
            spec.num_heads // exchange.size,
            spec.num_kv_heads // exchange.size,
            spec.head_dim,
            page_size=spec.page_size,
            device=block.attention.device,
            **_options(block.attention),
        )
        modules["output"] = _by_columns(block.output, exchange)
    if mlp and block.moe is None:
        modules["gate_up"] = _by_rows(block.gate_up, [block.down.in_features] * 2, exchange)
        modules["down"] = _by_columns(block.down, exchange)
    elif mlp:
        modules["moe"] = _experts(block.moe, exchange, by_expert)
    return DecoderBlock(block.features, **modules)


def _options(layer):
    spec = layer.spec
    options = {"dtype": spec.dtype, "batch_invariant": spec.batch_invariant}
    if not isinstance(layer, gp.PagedAttention):
        options["activations"] = spec.activations
    return options | {"backend": layer.requested_backend}


def _share(size, exchange, start=0):
    share = size // exchange.size
    return slice(start + exchange.rank * share, start + (exchange.rank + 1) * share)


def _by_rows(layers, sizes, exchange):
    if len(layers) > 1:
        shares = [[_share(size, exchange)] for size in sizes]
    else:
        shares = [[_share(size, exchange, sum(sizes[:i])) for i, size in enumerate(sizes)]]
    split = []
    for layer, ranges in zip(layers, shares, strict=True):
        whole = layer.unpack()["weight"]
        weight = gp.QuantizedWeight.cat([whole.rows(rows) for rows in ranges])
        bias = None if layer.bias is None else torch.cat([layer.bias[rows] for rows in ranges])
        split.append(gp.Linear(weight, bias, **_options(layer)))
    return split


def _by_columns(layer, exchange):
    weight = layer.unpack()["weight"].columns(_share(layer.in_features, exchange))
    own = gp.Linear(weight, layer.bias if exchange.rank == 0 else None, **_options(layer))
    own.sum_over = exchange
    return own


def _experts(moe, exchange, by_expert):
    gate, up, down = moe.unpack().values()
    options = _options(moe) | {"top_k": moe.spec.top_k}
    if by_expert:
        experts = _share(moe.spec.num_experts, exchange)
        expert_map = torch.full((moe.spec.num_experts,), -1)
        expert_map[experts] = torch.arange(experts.stop - experts.start)
        own = gp.MoE(gate[experts], up[experts], down[experts], expert_map=expert_map, **options)
    else:
        width = _share(moe.spec.intermediate_size, exchange)
        own = gp.MoE(gate.rows(width), up.rows(width), down.columns(width), **options)
    own.sum_over = exchange
    return own
