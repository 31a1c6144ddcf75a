"""Describe multi-head latent attention (MLA), from a config or from transformers' module."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from glowplug.models.block import Block, BlockLayer
from glowplug.models.config_values import ConfigValues
from glowplug.models.layer_types import FULL
from glowplug.models.shapes import Shape
from glowplug.ops import LatentAttentionSpec

# The projection from the latent to each head's key and value, which is absorbed.
KV_PROJECTION = "kv_b_proj"
NOT_BATCH_INVARIANT = "latent attention (MLA) is not batch invariant"
# All the parts that latent attention is known to have. Any other, such as the indexer of sparse
# attention, may keep a cache of its own or change which keys a query sees.
_KNOWN_PARTS = frozenset(
    {"q_proj", "q_a_proj", "q_a_layernorm", "q_b_proj", "kv_a_proj_with_mqa", "kv_a_layernorm"}
    | {KV_PROJECTION, "g_proj", "o_proj", "paged"}
)
_SIZES = ("num_heads", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")


def add_latent_attention(block: Block, layer_type: str) -> None:
    """Add the attention itself and `kv_b_proj`, which stays dense so that it can be absorbed."""
    config = block.config
    heads, latent_dim = config.size("num_attention_heads"), config.size("kv_lora_rank")
    nope_dim, rope_dim = config.size("qk_nope_head_dim"), config.size("qk_rope_head_dim")
    sizes = {"n": heads * (nope_dim + config.size("v_head_dim")), "k": latent_dim}
    path = f"self_attn.{KV_PROJECTION}"

    reason = _why_config_is_not_paged(config, layer_type)
    if reason is not None:
        block.add_linear(path, n=sizes["n"], k=sizes["k"], shard="n")
        block.unsupported["self_attn"] = reason
        return
    projection = Shape(KV_PROJECTION, "gemm", sizes, shard="n", keep=True)
    modules = [f"{block.prefix}.{path}"]
    block.layers.append(BlockLayer(projection, modules, quantized_only_if_named=True))
    scale = _softmax_scale(config, head_dim=nope_dim + rope_dim)
    fields = {"num_heads": heads, "latent_dim": latent_dim, "rope_dim": rope_dim, "scale": scale}
    block.layers.append(BlockLayer(Shape("self_attn", LatentAttentionSpec.op, fields)))


def _why_config_is_not_paged(config: ConfigValues, layer_type: str) -> str | None:
    if config.count("index_topk"):
        return "sparse latent attention (MLA with an indexer) is not supported"
    if config.raw.get("is_causal") is False:
        return "attention that is not causal is not supported"
    if layer_type != FULL:
        return f"latent attention (MLA) as {layer_type.replace('_', ' ')} is not supported"
    return None


def _softmax_scale(config: ConfigValues, head_dim: int) -> float:
    """A RoPE that is stretched, as by YaRN, may come with larger scores."""
    scale = head_dim**-0.5
    # Older files call the table `rope_scaling`. Where both are set, transformers takes that.
    table = config.raw.get("rope_scaling") or config.raw.get("rope_parameters")
    rope = ConfigValues(table if isinstance(table, Mapping) else {})
    if rope.word("rope_type", "type") in ("", "default") or not rope.raw.get("mscale_all_dim"):
        return scale
    strength, factor = rope.number("mscale_all_dim"), rope.number("factor")
    if strength is None or factor is None or factor <= 1:
        return scale
    gain = 0.1 * strength * math.log(factor) + 1.0
    return scale * gain * gain


def is_latent_attention(module: nn.Module) -> bool:
    """Whether an attention module of transformers makes its keys and values from a latent."""
    return isinstance(getattr(module, KV_PROJECTION, None), nn.Module)


def latent_fields(module: Any) -> dict[str, Any]:
    """Return the fields of `LatentAttentionSpec` for a module that `why_not_absorbed` accepts."""
    return {
        "num_heads": module.num_heads,
        "latent_dim": module.kv_lora_rank,
        "rope_dim": module.qk_rope_head_dim,
        "scale": module.scaling,
    }


def why_not_absorbed(module: Any) -> str | None:
    """Return why `LatentAttention` cannot compute what this module does, or None if it can.

    The module may be on the meta device. Its class's name does not matter: it must be built like
    DeepSeek-V3's, and its `expand_kv` must give the same keys and values.
    """
    name = type(module).__name__
    unknown_parts = sorted(dict(module.named_children()).keys() - _KNOWN_PARTS)
    unknown_parts += sorted(dict(module.named_parameters(recurse=False)))
    if unknown_parts:
        return f"latent attention (MLA) with a part named {unknown_parts[0]} is not supported"
    if getattr(module, "sliding_window", None) or not getattr(module, "is_causal", True):
        return "latent attention (MLA) is supported only if it is causal and has no window"
    sizes = [getattr(module, size, None) for size in _SIZES]
    has_sizes = all(isinstance(size, int) and size > 0 for size in sizes)
    if not has_sizes or not isinstance(getattr(module, "scaling", None), float):
        return f"{name} does not state its sizes and its scale as DeepSeek-V3's attention does"
    if not hasattr(type(module), "expand_kv"):
        return f"{name} has no expand_kv, in whose place its latents would be cached"
    if getattr(module.kv_b_proj, "bias", None) is not None:
        return f"a {KV_PROJECTION} with a bias cannot be absorbed"
    if not _expands_like_deepseek(module):
        return f"{name} makes its keys and values from the latent in a way that is not known"
    return None


def _expands_like_deepseek(module: Any) -> bool:
    """Run `expand_kv` on two random tokens, with a stand-in for the projection."""
    heads, latent_dim, nope_dim, rope_dim, value_dim = (getattr(module, each) for each in _SIZES)
    generator = torch.Generator().manual_seed(0)
    latent, k_rope, projected = (
        torch.randn(1, 1, 2, width, generator=generator, dtype=torch.float32, device="cpu")
        for width in (latent_dim, rope_dim, heads * (nope_dim + value_dim))
    )
    by_head = projected.view(1, 2, heads, nope_dim + value_dim).transpose(1, 2)
    expected_keys = torch.cat([by_head[..., :nope_dim], k_rope.expand(-1, heads, -1, -1)], dim=-1)
    expected_values = by_head[..., nope_dim:]

    projection_inputs = []

    def project(x: torch.Tensor) -> torch.Tensor:
        projection_inputs.append(x)
        return projected.clone().view(*x.shape[:-1], -1)

    stand_in = copy.copy(module)
    vars(stand_in)[KV_PROJECTION] = project
    try:
        keys, values = type(module).expand_kv(stand_in, latent.clone(), k_rope.clone())
        (given,) = projection_inputs
        takes_latent = given.flatten().equal(latent.flatten())
        return takes_latent and keys.equal(expected_keys) and values.equal(expected_values)
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return False
