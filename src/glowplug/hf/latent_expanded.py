"""Latent attention on each head's keys and values, as transformers computes it.

This is for the steps in which `kv_b_proj` is not absorbed. See `latent.py`.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from glowplug.hf.step import Step

# cuDNN is left out because it builds a plan for each new length, which is a stall.
_PREBUILT_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def expand(module: Any, latent: Tensor, k_rope: Tensor) -> tuple[Tensor, Tensor]:
    """`[batch, 1, positions, size]` -> keys and values, `[batch, heads, positions, size]`."""
    keys, values = type(module).expand_kv(module, latent, k_rope)
    return keys, values


def attend_to_whole_sequences(
    q: Tensor, keys: Tensor, values: Tensor, lengths: tuple[int, ...], scale: float, dropout: float
) -> Tensor:
    """Run torch's fused attention on each sequence. Autograd can follow it.

    The tensors and the result are `[tokens, heads, size]`, with the sequences end to end.
    """
    # The flash kernels need queries and values of one width, and zeros change neither product.
    value_dim = values.shape[-1]
    width = max(q.shape[-1], value_dim)
    sizes = [length for length in lengths if length > 0]
    by_sequence = [
        F.pad(each.to(q.dtype), (0, width - each.shape[-1])).transpose(0, 1)[None].split(sizes, 2)
        for each in (q, keys, values)
    ]
    with sdpa_kernel(_PREBUILT_KERNELS):
        results = [
            F.scaled_dot_product_attention(
                query, key, value, dropout_p=dropout, is_causal=True, scale=scale
            )
            for query, key, value in zip(*by_sequence, strict=True)
        ]
    return torch.cat([each[0, :, :, :value_dim].transpose(0, 1) for each in results])


def attend_to_expanded_cache(module: Any, q: Tensor, cache: Tensor, step: Step) -> Tensor:
    """Expand all that the step's sequences have cached, and attend to it. It is slow.

    `kv_b_proj` is called once, with a row for each sequence. Nothing is read on the host.

    q: `[tokens, heads, nope_dim + rope_dim]` -> `[tokens, heads, value_dim]`.
    """
    layer, seq_lens = module.paged, step.seq_lens[:, None]
    spec = layer.spec
    entries = cache[step.page_table_of(layer).clamp(0, len(cache) - 1)].flatten(1, 2)
    if spec.fp8_cache:
        entries = entries.float() * layer.k_scale
    key_positions = torch.arange(entries.shape[1], device=q.device)
    # Unused slots may hold NaN, which a weight of zero would not cancel.
    entries = torch.where((key_positions < seq_lens)[..., None], entries.to(q.dtype), 0)
    keys, values = expand(module, *entries[:, None].split([spec.latent_dim, spec.rope_dim], -1))

    # `[sequences, max_query_len]`: each query's token. Padding gets a spare one after the last.
    starts, ends = step.cu_seqlens_q[:-1, None], step.cu_seqlens_q[1:, None]
    tokens = starts + torch.arange(step.max_query_len, device=q.device)
    # Every query sees at least the first key, so that no row of the softmax is empty.
    last_keys = (seq_lens - ends + tokens).clamp_min(0)
    tokens = torch.where(tokens < ends, tokens, len(q))
    queries = F.pad(q, (0, 0, 0, 0, 0, 1))[tokens].transpose(1, 2)
    visible = key_positions <= last_keys[:, None, :, None]
    with sdpa_kernel(_PREBUILT_KERNELS):
        results = F.scaled_dot_product_attention(
            queries, keys.to(q.dtype), values.to(q.dtype), visible, scale=spec.scale
        )
    out = results.new_zeros(len(q) + 1, spec.num_heads, values.shape[-1])
    out[tokens] = results.transpose(1, 2)
    return out[:-1]
