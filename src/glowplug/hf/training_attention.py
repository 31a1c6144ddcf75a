"""Attention that autograd can follow, for a step that holds its sequences from their start.

Paged attention has no backward pass. Such a step needs no cached keys, so torch can attend over
the new ones.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from glowplug._util.autograd import is_recomputing
from glowplug.hf.paged_modules import lookahead_for, owns_cache
from glowplug.hf.step import Step
from glowplug.layers import PagedAttention
from glowplug.layers.custom_ops import NO_BACKWARD


def takes_training_path(module: nn.Module, step: Step, *inputs: Tensor) -> bool:
    """Whether a backward pass may go through this call of attention, or run it again, and can.

    Raises:
        RuntimeError: A backward pass is running the call again, and it has cached keys.
    """
    if not torch.is_grad_enabled():
        return False
    if not step.holds_whole_sequences:
        if is_recomputing():
            raise RuntimeError(NO_BACKWARD)
        return False
    # Checkpointing runs a block twice, and both runs must agree even where attention is frozen.
    return module.training or any(each.requires_grad for each in inputs) or is_recomputing()


def attend_for_training(
    module: Any, query: Tensor, key: Tensor, value: Tensor, step: Step, dropout: float
) -> Tensor:
    """Compute what `module.paged` would, but without rounding keys and values to the cache's dtype.

    query, key, value: `[batch, heads, positions, head_dim]`.

    Returns `[batch, positions, heads, head_dim]`, with zeros for padding.
    """
    layer: PagedAttention = module.paged
    if owns_cache(module) and not is_recomputing():
        _write_to_cache(layer, key, value, step)
    spec, result_dtype = layer.spec, value.dtype
    batch, _, positions, _ = query.shape
    query = query.to(spec.dtype)
    # With a mask, torch's fused kernels need as many key heads as query heads.
    key, value = (
        each.to(spec.dtype).repeat_interleave(spec.group_size, 1) for each in (key, value)
    )

    has_one_sequence_per_row = step.token_indices is None and len(step.seq_lens) == batch
    is_within_window = spec.window is None or positions <= spec.window
    lookahead = lookahead_for(layer, step)
    is_causal = has_one_sequence_per_row and is_within_window and lookahead is None
    if spec.softcap is not None or spec.sinks:
        mask = _visible_keys(step, batch, positions, spec.window, lookahead)
        out = _attend_in_steps(layer, query, key, value, mask, dropout)
    elif is_causal:
        out = F.scaled_dot_product_attention(
            query, key, value, dropout_p=dropout, is_causal=True, scale=spec.softmax_scale
        )
    else:
        mask = _visible_keys(step, batch, positions, spec.window, lookahead)
        out = F.scaled_dot_product_attention(
            query, key, value, mask, dropout_p=dropout, scale=spec.softmax_scale
        )

    out = out.transpose(1, 2)
    if step.token_indices is not None:
        is_token = _token_numbers(step, batch, positions) >= 0
        out = torch.where(is_token[:, :, None, None], out, 0)
    return out.to(result_dtype).contiguous()


def _write_to_cache(layer: PagedAttention, key: Tensor, value: Tensor, step: Step) -> None:
    """Later steps may go on from this one, as they do after any other."""
    k, v = (each.detach().transpose(1, 2).flatten(0, 1).to(layer.dtype) for each in (key, value))
    if step.token_indices is not None:
        k, v = k[step.token_indices], v[step.token_indices]
    pages = step.pages_of(layer)
    layer.write(k, v, pages.k, pages.v, step.slots_of(layer))


def _token_numbers(step: Step, batch: int, positions: int) -> Tensor:
    """Return `[batch, positions]`: each token's index among the step's, and -1 for padding."""
    numbers = torch.arange(len(step.slots), dtype=torch.int32, device=step.slots.device)
    if step.token_indices is not None:
        numbers = numbers.new_full((batch * positions,), -1).index_copy(
            0, step.token_indices, numbers
        )
    return numbers.view(batch, positions)


def _visible_keys(
    step: Step, batch: int, positions: int, window: int | None, lookahead: Tensor | None = None
) -> Tensor:
    """Return `[batch, 1, queries, keys]`, true where a query sees a key."""
    numbers = _token_numbers(step, batch, positions)
    # Padding counts as one more sequence, so that no row of the softmax is empty.
    sequence = torch.searchsorted(step.cu_seqlens_q, numbers, right=True)
    queries, keys = numbers[:, :, None], numbers[:, None, :]
    last_keys = queries
    if lookahead is not None:
        last_keys = queries + lookahead[queries.clamp_min(0)]
    visible = (sequence[:, :, None] == sequence[:, None, :]) & (keys <= last_keys)
    if window is not None:
        visible &= keys > queries - window
    return visible[:, None]


def _attend_in_steps(
    layer: PagedAttention, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, dropout: float
) -> Tensor:
    """torch's fused attention has neither a soft cap nor sinks, so this makes all the scores."""
    spec = layer.spec
    scores = (query @ key.mT).float() * spec.softmax_scale
    if spec.softcap is not None:
        scores = spec.softcap * torch.tanh(scores / spec.softcap)
    scores = scores.masked_fill(~mask, -torch.inf)
    num_keys = scores.shape[-1]
    if spec.sinks:
        sinks = layer.get_buffer("sinks")[:, None, None]
        scores = torch.cat([scores, sinks.expand(*scores.shape[:-1], 1)], dim=-1)
    probabilities = scores.softmax(-1)[..., :num_keys].to(value.dtype)
    return F.dropout(probabilities, dropout) @ value
