"""Layers and blocks for given specs, and the inputs of one decode step, all on the meta device."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from glowplug._util.integers import ceil_div
from glowplug.decoder import Batch, DecoderBlock, Rotation
from glowplug.layers import LAYERS, GatedDeltaNet, LatentAttention, Linear, MoE, PagedAttention
from glowplug.layers.weighted import WeightedLayer
from glowplug.models.memory import meta_weights
from glowplug.ops import OPS, AttentionSpec, LatentAttentionSpec, MoeSpec, Spec
from glowplug.ops.block import BlockSpec
from glowplug.ops.samples import CallSize, RandomTensors
from glowplug.ops.spec import WeightedSpec
from glowplug.parallel.exchange import Exchange
from glowplug.selection import BackendChoice

_META = torch.device("meta")


class MetaExchange(Exchange):
    """Stands for `size` ranks where there is no process group. Meta tensors need none.

    Attributes:
        collectives: How many all-reduces and all-gathers it has been asked for.
    """

    def __init__(self, size: int, *, in_rank_order: bool) -> None:
        super().__init__(None, f"meta/{size}", in_rank_order=in_rank_order and size > 2)
        # What ranks agree on is kept by group.
        self.group = self
        self.size = size
        self.collectives = 0

    def all_reduce(self, term: Tensor) -> Tensor:
        # In rank order it is an all-gather, which counts itself.
        if not self.in_rank_order:
            self.collectives += 1
        return super().all_reduce(term)

    def start_all_gather(self, own: Tensor) -> tuple[Tensor, Any]:
        self.collectives += 1
        return super().start_all_gather(own)


def empty(*shape: int, dtype: torch.dtype | None) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=_META)


def make_layer(spec: Spec, backend: BackendChoice) -> Any:
    """Return a layer that has exactly this spec."""
    weights = meta_weights(spec) if isinstance(spec, WeightedSpec) else {}
    if isinstance(spec, WeightedSpec):
        input_scale = empty(dtype=torch.float32) if spec.calibrated else None
        for role, weight in weights.items():
            weights[role] = replace(weight, input_scale=input_scale, weight_only=spec.weight_only)
    arguments = OPS[spec.op].layer_arguments(spec, weights, RandomTensors(_META))
    if isinstance(spec, MoeSpec) and spec.global_experts is not None:
        on_other_ranks = spec.global_experts - spec.num_experts
        arguments["expert_map"] = [*range(spec.num_experts), *[-1] * on_other_ranks]
    layer = LAYERS[spec.op](**arguments, backend=backend)
    # A layer reads `mixed_scales` from the scales' values, which meta tensors lack.
    if isinstance(layer, WeightedLayer) and layer.spec != spec:
        layer.replace_weights(weights, layer.extras(), spec=spec, device=_META)
    return layer


def make_block(spec: BlockSpec, backend: BackendChoice) -> DecoderBlock:
    def holder(*shape: int) -> nn.Module:
        module = nn.Module()
        module.register_buffer("weight", empty(*shape, dtype=spec.dtype))
        return module

    hidden_size, head_dim = spec.hidden_size, spec.attention.head_dim
    optional: dict[str, Any] = {}
    if spec.features.qk_norm:
        optional |= {"q_norm": holder(head_dim), "k_norm": holder(head_dim)}
    if spec.features.post_norms:
        optional["attention_post_norm"] = holder(hidden_size)
        optional["mlp_post_norm"] = holder(hidden_size)
    if spec.features.scales_stream:
        optional["stream_scale"] = holder(1)
    if spec.down is not None:
        optional["gate_up"] = [make_layer(layer, backend) for layer in spec.gate_up]
        optional["down"] = make_layer(spec.down, backend)
    if spec.moe is not None:
        optional["router"] = holder(spec.num_routed_experts, hidden_size)
        optional["moe"] = make_layer(spec.moe, backend)
    output = make_layer(spec.output, backend)
    exchange = MetaExchange(spec.ranks, in_rank_order=spec.batch_invariant)
    if spec.attention_ranks > 1:
        output.sum_over = exchange
    if spec.mlp_ranks > 1:
        optional["down" if spec.moe is None else "moe"].sum_over = exchange
    return DecoderBlock(
        spec.features,
        attention_norm=holder(hidden_size),
        qkv=[make_layer(layer, backend) for layer in spec.qkv],
        attention=make_layer(spec.attention, backend),
        output=output,
        mlp_norm=holder(hidden_size),
        **optional,
    )


def decode_batch(spec: AttentionSpec, context: int) -> tuple[Tensor, Tensor, Batch]:
    """Return the two caches and the batch for one sequence of `context` tokens."""
    pages = ceil_div(context, spec.page_size)
    cache_shape = pages, spec.page_size, spec.num_kv_heads, spec.head_dim
    k_cache, v_cache = (empty(*cache_shape, dtype=spec.kv_dtype) for _ in range(2))
    batch = Batch(
        slots=empty(1, dtype=torch.int32),
        page_table=empty(1, pages, dtype=torch.int32),
        seq_lens=empty(1, dtype=torch.int32),
        cu_seqlens_q=empty(2, dtype=torch.int32),
        max_query_len=1,
    )
    return k_cache, v_cache, batch


def decode_rotation(spec: BlockSpec) -> Rotation | None:
    pairs = spec.features.rotated_dim(spec.attention.head_dim) // 2
    if pairs == 0:
        return None
    return Rotation(empty(1, pairs, dtype=spec.dtype), empty(1, pairs, dtype=spec.dtype))


def decode_with(
    layer: Linear | PagedAttention | LatentAttention | GatedDeltaNet | MoE, context: int
) -> None:
    """Call a layer on one token. Attention first stores that token's key and value."""
    if isinstance(layer, Linear):
        layer(empty(1, layer.spec.k, dtype=layer.dtype))
    elif isinstance(layer, MoE):
        top_k = layer.spec.top_k
        ids, weights = empty(1, top_k, dtype=torch.int32), empty(1, top_k, dtype=torch.float32)
        layer(empty(1, layer.spec.hidden_size, dtype=layer.dtype), ids, weights)
    elif isinstance(layer, GatedDeltaNet):
        layer(*OPS[layer.spec.op].sample_inputs(layer.spec, CallSize(1), RandomTensors(_META)))
    elif isinstance(layer, LatentAttention):
        size = CallSize(tokens=1, context=context)
        inputs = OPS[LatentAttentionSpec.op].sample_inputs(layer.spec, size, RandomTensors(_META))
        latent, k_rope = (
            empty(1, width, dtype=layer.dtype)
            for width in (layer.spec.latent_dim, layer.spec.rope_dim)
        )
        layer.write(latent, k_rope, inputs[1], empty(1, dtype=torch.int32))
        layer(*inputs)
    else:
        spec = layer.spec
        k_cache, v_cache, batch = decode_batch(spec, context)
        k, v = (empty(1, spec.num_kv_heads, spec.head_dim, dtype=spec.dtype) for _ in range(2))
        layer.write(k, v, k_cache, v_cache, batch.slots)
        q = empty(1, spec.num_heads, spec.head_dim, dtype=spec.dtype)
        layer(q, k_cache, v_cache, batch.page_table, batch.seq_lens, batch.cu_seqlens_q, 1)
