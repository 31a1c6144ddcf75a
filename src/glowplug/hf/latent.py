"""Run the attention of DeepSeek-V2, DeepSeek-V3 and their kin on `LatentAttention`.

The module keeps its own `forward`, and so its family's projections, norms and RoPE. Only its
`expand_kv` is replaced. That would multiply the latents by `kv_b_proj`, to make each head's keys
and values. Now it hands them on as they are, and `attend_to_latents` applies `kv_b_proj` to the
queries and to the result instead: it is absorbed.

`kv_b_proj` stays a dense `nn.Linear`, and is decoded on loading if it is stored quantized. Each
call takes views of its weight, so there is no copy that a reload or an optimizer could outdate.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from glowplug._util.autograd import is_recomputing
from glowplug.hf.hooks import has_user_hook
from glowplug.hf.step import Step
from glowplug.hf.training_attention import takes_training_path
from glowplug.layers import LatentAttention
from glowplug.layers.custom_ops import with_failing_backward
from glowplug.models.latent import KV_PROJECTION

# From this many tokens on, a prompt with nothing cached is attended to by its expanded keys and
# values. With DeepSeek's sizes, a score then takes 320 multiplications instead of 1088. On an H100
# with 16 heads, 256 tokens took 19 us instead of 24, and 4096 took 429 us instead of 906.
_LEAST_EXPANDED_TOKENS = 256
# cuDNN is left out because it builds a plan for each new length, which is a stall.
_PREBUILT_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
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
    if len(q) > 0 and (trains or _are_long_prompts(step, layer)):
        out = _attend_expanded(module, q, latent, k_rope, step, dropout)
    else:
        out = _attend_absorbed(module, q, cache, step)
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


def _projection_weight(projection: nn.Module, latent_dim: int, like: Tensor) -> Tensor:
    """Return the matrix `[outputs, latent_dim]` that `kv_b_proj` multiplies by in this call."""
    is_plain = type(projection) is nn.Linear and "forward" not in vars(projection)
    if is_plain and not has_user_hook(projection):
        return projection.get_parameter("weight").to(like.dtype)
    # An adapter wraps it, or it has been converted, or a hook fetches its weight. Whatever it has
    # become, it maps the rows of the identity to the columns of its matrix.
    if any(getattr(projection, "lora_bias", {}).values()):
        raise ValueError(f"an adapter with a bias on {KV_PROJECTION} cannot be absorbed")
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


def _attend_expanded(
    module: Any, q: Tensor, latent: Tensor, k_rope: Tensor, step: Step, dropout: float
) -> Tensor:
    """As `_attend_absorbed`, for sequences with nothing cached. Autograd can follow it.

    It makes each head's keys and values, and runs torch's fused attention on each sequence.
    """
    assert step.query_lens is not None
    keys, values = type(module).expand_kv(
        module, latent[None, None].to(q.dtype), k_rope[None, None].to(q.dtype)
    )
    # The flash kernels need queries and values of one width, and zeros change neither product.
    value_dim = values.shape[-1]
    width = max(q.shape[-1], value_dim)
    lengths = [length for length in step.query_lens if length > 0]
    by_sequence = [
        F.pad(each.to(q.dtype), (0, width - each.shape[-1])).split(lengths, dim=2)
        for each in (q.transpose(0, 1)[None], keys, values)
    ]
    scale = module.paged.spec.scale
    with sdpa_kernel(_PREBUILT_KERNELS):
        results = [
            F.scaled_dot_product_attention(
                query, key, value, dropout_p=dropout, is_causal=True, scale=scale
            )
            for query, key, value in zip(*by_sequence, strict=True)
        ]
    return torch.cat([each[0, :, :, :value_dim].transpose(0, 1) for each in results])
