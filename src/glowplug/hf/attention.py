"""Paged attention as an implementation for transformers' `AttentionInterface`."""

from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from glowplug.hf.latent import Latents, attend_to_latents
from glowplug.hf.paged_modules import lookahead_for, owns_cache
from glowplug.hf.step import Step
from glowplug.hf.structure import IMPLEMENTATION
from glowplug.hf.training_attention import attend_for_training, takes_training_path
from glowplug.layers import PagedAttention
from glowplug.layers.custom_ops import with_failing_backward

# A module and the config reader may compute the same scale with different rounding.
_RELATIVE_TOLERANCE = 1e-6


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    glowplug_step: Step | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Write the new keys and values to the layer's pages, and attend over those pages.

    query, key, value: `[batch, heads, positions, head_dim]`, for the new positions only.
    attention_mask: unused. `PagedDecoder` has read the mask, and put the result in `glowplug_step`.

    Returns `[batch, positions, heads, head_dim]`, and None for the attention weights.
    """
    layer = getattr(module, "paged", None)
    step = glowplug_step
    if isinstance(key, Latents) and step is not None:
        return attend_to_latents(module, query, key, step, options), None
    if not isinstance(layer, PagedAttention) or step is None:
        raise ValueError("this attention runs only within a decoder that glowplug.hf has prepared")
    if takes_training_path(module, step, query, key, value):
        dropout = options.pop("dropout", None) or 0.0
        check_options(layer, options)
        return attend_for_training(module, query, key, value, step, dropout), None
    check_options(layer, options)

    # The layer takes `[tokens, heads, head_dim]`, without padding.
    batch, _, positions, _ = query.shape
    dtype = layer.dtype
    q = query.transpose(1, 2).flatten(0, 1).to(dtype)
    k = key.transpose(1, 2).flatten(0, 1).to(dtype)
    v = value.transpose(1, 2).flatten(0, 1).to(dtype)
    token_indices = step.token_indices
    if token_indices is not None:
        q, k, v = q[token_indices], k[token_indices], v[token_indices]

    pages = step.pages_of(layer)
    if owns_cache(module):
        layer.write(k, v, pages.k, pages.v, step.slots_of(layer))
    # By position, so that a user's forward hook on the layer sees all of them.
    batch_layout = step.page_table_of(layer), step.seq_lens, step.cu_seqlens_q, step.max_query_len
    lookahead = lookahead_for(layer, step)
    if lookahead is None:
        out = layer(q, pages.k, pages.v, *batch_layout)
    else:
        out = layer(q, pages.k, pages.v, *batch_layout, lookahead=lookahead)

    if (k.requires_grad or v.requires_grad) and not q.requires_grad:
        # Autograd does not see the write to the cache, and would drop these gradients in silence.
        out = with_failing_backward(out, k, v)

    if token_indices is not None:
        padded = out.new_zeros(batch * positions, *out.shape[1:])
        out = padded.index_copy_(0, token_indices, out)
    if value.dtype != dtype:
        # The modules around the layer have been cast to float32 for training, or autocast is on.
        out = out.to(value.dtype)
    return out.unflatten(0, (batch, positions)), None


def check_options(layer: PagedAttention, options: dict[str, Any]) -> None:
    """Raise if the module asks for other attention than its config described."""
    spec = layer.spec
    for name, expected in (
        ("scaling", spec.softmax_scale),
        ("sliding_window", spec.window),
        ("softcap", spec.softcap),
        ("dropout", 0),
    ):
        given = options.get(name)
        if not given:
            continue
        if expected is None or abs(given - expected) > _RELATIVE_TOLERANCE * given:
            raise ValueError(
                f"attention is called with {name}={given}, but was made for {expected}"
            )


AttentionInterface.register(IMPLEMENTATION, attend)
