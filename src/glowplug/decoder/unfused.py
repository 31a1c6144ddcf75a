"""A decoder block in plain torch, which calls its layers one by one.

This is what the fused kernels compute. It runs wherever they cannot, as on a CPU.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from glowplug.ops.block import (
    Batch,
    BlockFeatures,
    BlockTensors,
    Branch,
    Norm,
    Residual,
    Rotation,
    Router,
    SplitBranch,
)

if TYPE_CHECKING:
    from glowplug.decoder.block import DecoderBlock


def run(
    block: "DecoderBlock",
    tensors: BlockTensors,
    residual: Residual,
    k_cache: Tensor,
    v_cache: Tensor,
    batch: Batch,
    rotation: Rotation | None,
) -> Residual:
    scale = block.features.residual_scale
    hidden = finish(residual, None)
    x = rms_norm(hidden, tensors.attention_norm)
    attended = _attend(block, tensors, x, k_cache, v_cache, batch, rotation)
    hidden = _add(hidden, Branch(attended[None], tensors.attention_post_norm, scale))
    transformed = _feed_forward(block, tensors, rms_norm(hidden, tensors.mlp_norm))
    branch = Branch(transformed[None], tensors.mlp_post_norm, scale, tensors.stream_scale)
    return Residual(_add(hidden, branch))


def finish(residual: Residual, norm: Norm | None) -> Tensor:
    hidden, pending = residual
    if pending is not None:
        hidden = _add(hidden, pending)
    if isinstance(pending, SplitBranch):
        hidden = pending.split.all_gather(hidden)
    return rms_norm(hidden, norm)


def rms_norm(x: Tensor, norm: Norm | None) -> Tensor:
    """Normalize the last dimension of `x`. With None, return `x`."""
    if norm is None:
        return x
    normalized = F.rms_norm(x.float(), x.shape[-1:], eps=norm.eps)
    if norm.kind == "rms":
        return (normalized.to(x.dtype) * norm.weight).to(x.dtype)
    weight = norm.weight.float()
    if norm.kind == "rms_plus_one":
        weight = weight + 1
    return (normalized * weight).to(x.dtype)


def rotate(heads: Tensor, rotation: Rotation | None, rope: str) -> Tensor:
    """Apply RoPE to `heads: [tokens, heads, head_dim]`."""
    if rotation is None:
        return heads
    cos, sin = rotation.cos[:, None], rotation.sin[:, None]
    rotary_dim = 2 * cos.shape[-1]
    rotated, rest = heads[..., :rotary_dim], heads[..., rotary_dim:]
    if rope == "half":
        first, second = rotated.chunk(2, -1)
        rotated = torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
    else:
        first, second = rotated[..., 0::2], rotated[..., 1::2]
        pairs = torch.stack([first * cos - second * sin, second * cos + first * sin], -1)
        rotated = pairs.flatten(-2)
    return torch.cat([rotated, rest], -1)


def route(x: Tensor, router: Router, top_k: int, features: BlockFeatures) -> tuple[Tensor, Tensor]:
    """Return each token's experts and their float32 weights, `[tokens, top_k]` each."""
    logits = F.linear(x.to(router.weight.dtype), router.weight, router.bias).float()
    chosen_logits, ids = logits.topk(top_k)
    if features.renormalize:
        return ids, chosen_logits.softmax(-1)
    return ids, logits.softmax(-1).gather(1, ids)


def _add(hidden: Tensor, branch: Branch | SplitBranch) -> Tensor:
    value = branch.parts.sum(0, dtype=torch.float32).to(hidden.dtype)
    hidden = hidden + rms_norm(value, branch.norm) * branch.scale
    if branch.stream_scale is None:
        return hidden
    return (hidden * branch.stream_scale).to(hidden.dtype)


def _project(layers: Iterable[nn.Module], x: Tensor, sizes: list[int]) -> list[Tensor]:
    """Run each layer on `x`. The result of a single, joined layer is split into `sizes`."""
    results = [layer(x) for layer in layers]
    return results if len(results) > 1 else list(results[0].split(sizes, -1))


def _attend(
    block: "DecoderBlock",
    tensors: BlockTensors,
    x: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    batch: Batch,
    rotation: Rotation | None,
) -> Tensor:
    spec, features = block.attention.spec, block.features
    kv_sizes = [spec.num_kv_heads * spec.head_dim] * (1 if features.k_is_v else 2)
    projected = _project(block.qkv, x, [spec.num_heads * spec.head_dim, *kv_sizes])
    heads = [each.unflatten(1, (-1, spec.head_dim)) for each in projected]
    q, k, v = heads[0], heads[1], heads[-1]
    if features.v_norm:
        v = F.rms_norm(v.float(), v.shape[-1:], eps=features.norm_eps).to(v.dtype)
    q = rotate(rms_norm(q, tensors.q_norm), rotation, features.rope)
    k = rotate(rms_norm(k, tensors.k_norm), rotation, features.rope)
    layout = batch.page_table, batch.seq_lens, batch.cu_seqlens_q, batch.max_query_len
    block.attention.write(k, v, k_cache, v_cache, batch.slots)
    options = {} if batch.lookahead is None else {"lookahead": batch.lookahead}
    return block.output(block.attention(q, k_cache, v_cache, *layout, **options).flatten(1))


def _feed_forward(block: "DecoderBlock", tensors: BlockTensors, x: Tensor) -> Tensor:
    if block.moe is not None:
        assert tensors.router is not None
        return block.moe(x, *route(x, tensors.router, block.moe.spec.top_k, block.features))
    assert block.down is not None
    gate, up = _project(block.gate_up, x, [block.down.in_features] * 2)
    if block.features.act_fn == "silu":
        activated = F.silu(gate)
    elif block.features.act_fn == "gelu_tanh":
        activated = F.gelu(gate, approximate="tanh")
    else:
        activated = F.gelu(gate)
    return block.down(activated * up)
