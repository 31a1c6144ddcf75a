"""Run the attention of DeepSeek-V2, DeepSeek-V3 and their kin on `LatentAttention`.

The module keeps its own `forward`, and so its family's projections, norms and RoPE. Only its
`expand_kv` is replaced. That would multiply the latents by `kv_b_proj`, to make each head's keys
and values. Now it hands them on as they are, and `attend_to_latents` applies `kv_b_proj` to the
queries and to the result instead: it is absorbed.

`kv_b_proj` stays a dense `nn.Linear`, and is decoded on loading if it is stored quantized. Each
call takes views of its weight, so there is no copy that a reload or an optimizer could outdate.

Long prompts, steps that are trained on, and a `kv_b_proj` that may be more than a matrix are not
absorbed. They run in `latent_expanded.py`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from glowplug._util.autograd import is_recomputing
from glowplug.conversion.adapters import BASE_LAYER, is_adapter_wrapper
from glowplug.hf.adapters import can_capture_adapter
from glowplug.hf.hooks import has_user_hook
from glowplug.hf.latent_expanded import attend_to_expanded_cache, attend_to_whole_sequences, expand
from glowplug.hf.step import Step
from glowplug.hf.training_attention import takes_training_path
from glowplug.layers import LatentAttention, Linear
from glowplug.layers.custom_ops import with_failing_backward

# From this many tokens on, a prompt with nothing cached is attended to by its expanded keys and
# values. With DeepSeek's sizes, a score then takes 320 multiplications instead of 1088. On an H100
# with 16 heads, 256 tokens took 19 us instead of 24, and 4096 took 429 us instead of 906.
_LEAST_EXPANDED_TOKENS = 256
# A module and the layer hold the same scale, unless a user has changed the module's.
_RELATIVE_TOLERANCE = 1e-6


class Latents(NamedTuple):
    """What stands in for the keys and for the values: `[batch, 1, positions, size]` each.

    It is no tensor, so a `forward` that works on its keys or values fails, and cannot go wrong
    unnoticed.
    """

    latent: Tensor
    k_rope: Tensor


def keep_latents(latent: Tensor, k_rope: Tensor) -> tuple[Latents, Latents]:
    """Takes the place of a module's `expand_kv`."""
    latents = Latents(latent, k_rope)
    return latents, latents


def attend_to_latents(
    module: Any, query: Tensor, latents: Latents, step: Step, options: dict[str, Any]
) -> Tensor:
    """Write the new latents to the layer's pages, and attend over those pages.

    query: `[batch, heads, positions, qk_nope_head_dim + qk_rope_head_dim]`.

    Returns `[batch, positions, heads, v_head_dim]`.
    """
    layer = module.paged
    _check_options(layer, options)
    if step.lookahead is not None:
        raise ValueError("latent attention is causal, and cannot attend both ways within an image")
    dropout = options.get("dropout") or 0.0
    # An adapter on `kv_b_proj` may be all that is being trained.
    trains = takes_training_path(module, step, query, *latents, *module.kv_b_proj.parameters())
    if dropout and not trains:
        raise ValueError(f"attention is called with dropout={dropout}, but was made for 0")

    latent, k_rope = (_real_tokens(each[:, 0], step) for each in latents)
    (cache,) = step.pages_of(layer).tensors
    if not (trains and is_recomputing()):
        layer.write(latent.to(layer.dtype), k_rope.to(layer.dtype), cache, step.slots_of(layer))

    q = _real_tokens(query.transpose(1, 2), step)
    if len(q) == 0:
        out = q.new_zeros(0, layer.spec.num_heads, module.v_head_dim)
    elif trains or _are_long_prompts(step, layer):
        assert step.query_lens is not None
        # `kv_b_proj` gets the batch with its padding, as each row may have an adapter of its own.
        expanded = expand(module, *(each.to(q.dtype) for each in latents))
        keys, values = (_real_tokens(each.transpose(1, 2), step) for each in expanded)
        out = attend_to_whole_sequences(q, keys, values, step.query_lens, layer.spec.scale, dropout)
    else:
        if _is_only_a_matrix(module.kv_b_proj):
            out = _attend_absorbed(module, q, cache, step)
        else:
            out = attend_to_expanded_cache(module, q, cache, step)
        if latent.requires_grad or k_rope.requires_grad:
            # Autograd does not see the write to the cache, and would drop these gradients.
            out = with_failing_backward(out, latent, k_rope)

    batch, _, positions, _ = query.shape
    if step.token_indices is not None:
        padded = out.new_zeros(batch * positions, *out.shape[1:])
        out = padded.index_copy_(0, step.token_indices, out)
    return out.to(query.dtype).unflatten(0, (batch, positions))


def _check_options(layer: LatentAttention, options: dict[str, Any]) -> None:
    """Raise if the module asks for other attention than the layer computes."""
    given, scale = options.get("scaling"), layer.spec.scale
    if given is None or abs(given - scale) > _RELATIVE_TOLERANCE * scale:
        raise ValueError(f"attention is called with scaling={given}, but was made for {scale}")
    for name in ("sliding_window", "softcap", "s_aux", "indices"):
        if options.get(name) is not None:
            raise ValueError(f"attention is called with {name}, which latent attention lacks")


def _real_tokens(x: Tensor, step: Step) -> Tensor:
    """`[batch, positions, ...]` -> `[tokens, ...]`, without the padding."""
    tokens = x.flatten(0, 1)
    return tokens if step.token_indices is None else tokens[step.token_indices]


def _attend_absorbed(module: Any, q: Tensor, cache: Tensor, step: Step) -> Tensor:
    """q: `[tokens, heads, nope_dim + rope_dim]` -> `[tokens, heads, value_dim]`."""
    layer, nope_dim = module.paged, module.qk_nope_head_dim
    spec = layer.spec
    weight = _projection_weight(module.kv_b_proj, spec.latent_dim, like=q)
    by_head = weight.unflatten(0, (spec.num_heads, -1))
    key_weight, value_weight = by_head[:, :nope_dim], by_head[:, nope_dim:]

    q_latent = torch.bmm(q[..., :nope_dim].transpose(0, 1), key_weight).transpose(0, 1)
    absorbed = torch.cat([q_latent, q[..., nope_dim:]], dim=-1).to(spec.dtype)
    batch_layout = step.page_table_of(layer), step.seq_lens, step.cu_seqlens_q, step.max_query_len
    mean_latents = layer(absorbed, cache, *batch_layout).to(q.dtype)
    return torch.bmm(mean_latents.transpose(0, 1), value_weight.mT).transpose(0, 1)


def _is_only_a_matrix(projection: Any) -> bool:
    """Whether `kv_b_proj` is known to multiply every token by the same matrix, and do no more."""
    # PEFT passes the names of a batch's mixed adapters by a hook too.
    if has_user_hook(projection) or "forward" in vars(projection):
        return False
    if not is_adapter_wrapper(projection):
        return type(projection) in (nn.Linear, Linear)
    if not can_capture_adapter(projection) or not hasattr(projection, BASE_LAYER):
        return False
    factors = [*projection.lora_A.values(), *projection.lora_B.values()]
    has_bias = any(factor.bias is not None for factor in factors)
    return not has_bias and all(map(_is_only_a_matrix, [projection.base_layer, *factors]))


def _projection_weight(projection: nn.Module, latent_dim: int, like: Tensor) -> Tensor:
    """Return the matrix `[outputs, latent_dim]` that `kv_b_proj` multiplies by in this call."""
    if type(projection) is nn.Linear:
        return projection.weight.to(like.dtype)
    # LoRA wraps it, or it has been converted. It maps the identity's rows to its matrix's columns.
    identity = torch.eye(latent_dim, dtype=like.dtype, device=like.device)
    return projection(identity[None])[0].T.to(like.dtype)


def _are_long_prompts(step: Step, layer: LatentAttention) -> bool:
    """Whether the step's sequences have nothing cached, and are long enough to be expanded."""
    if not step.holds_whole_sequences or step.query_lens is None:
        return False
    if layer.spec.fp8_cache or torch.compiler.is_compiling():
        # A prompt must see its keys as rounded as a later chunk would. A compiled graph would hold
        # for only these lengths.
        return False
    return sum(step.query_lens) >= _LEAST_EXPANDED_TOKENS * len(step.query_lens)
