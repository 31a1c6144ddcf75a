"""Gated DeltaNet in chunks of tokens, for all sequences at once.

Lengths and slots are never read on the host. So every sequence is padded to `max_query_len`, with
tokens that neither decay its state nor add to it.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from glowplug.backends.base import Route
from glowplug.backends.torch.base import TorchPlan, without_autocast
from glowplug.ops import OPS
from glowplug.ops.base import Buffers
from glowplug.ops.delta_net import UNIT_LENGTH_EPS, DeltaNetCall, DeltaNetPlan, DeltaNetSpec
from glowplug.ops.limits import Limits
from glowplug.ops.samples import CallSize, RandomTensors

_CHUNK_TOKENS = 64


class TorchDeltaNet(TorchPlan[DeltaNetSpec], DeltaNetPlan):
    routes = (Route(1, None, activations="a16", method="padded chunks in float32"),)

    @without_autocast
    def run(self, buffers: Buffers, *inputs: Any) -> Tensor:
        call = DeltaNetCall(*inputs)
        out, history, state = advance(self.spec, call)
        store_states(call, history, state)
        return out

    def load_kernels(self, limits: Limits, buffers: Buffers | None, device: torch.device) -> None:
        """A prefill takes kernels that a decode does not."""
        for tokens in (1, _CHUNK_TOKENS):
            size = CallSize(tokens)
            self.run({}, *OPS[self.spec.op].sample_inputs(self.spec, size, RandomTensors(device)))


def advance(spec: DeltaNetSpec, call: DeltaNetCall) -> tuple[Tensor, Tensor, Tensor]:
    """Return the result, and each sequence's new history and state.

    It changes no argument, and autograd can follow it.
    """
    num_tokens, heads = len(call.q), spec.num_value_heads
    starts, lengths = _token_ranges(call)
    slots = call.slots.clamp(0, len(call.state) - 1)
    history, state = call.history[slots].float(), call.state[slots]

    key_channels = spec.num_key_heads * spec.key_dim
    conv_parts = call.conv.T.tensor_split([key_channels, 2 * key_channels], dim=1)
    taps = _join_by_value_head(spec, *conv_parts).float()
    inputs = _join_by_value_head(spec, call.q, call.k, call.v)
    beta = call.b.reshape(num_tokens, heads, 1).float().sigmoid()
    step_size = F.softplus(call.a.reshape(num_tokens, heads).float() + call.dt_bias.float())
    log_decay = (-call.a_log.float().exp() * step_size)[:, :, None]

    # Padding goes to one more row.
    out = state.new_zeros(num_tokens + 1, heads, spec.value_dim)
    longest = min(call.max_query_len, num_tokens)
    for first in range(0, longest, _CHUNK_TOKENS):
        positions = torch.arange(first, min(first + _CHUNK_TOKENS, longest), device=starts.device)
        live = positions < lengths[:, None]
        rows = torch.where(live, starts[:, None] + positions, num_tokens)
        chunk = [_gather_chunk(each, rows, live) for each in (inputs, beta, log_decay)]
        chunk_inputs, chunk_beta, chunk_log_decay = chunk
        q, k, v, history = _convolve(spec, chunk_inputs, history, taps, live.sum(1))
        chunk_out, state = _delta_rule(q, k, v, chunk_beta, chunk_log_decay, state)
        out[rows] = chunk_out.transpose(1, 2)

    out = out[:num_tokens] * spec.key_dim**-0.5
    normed = out * torch.rsqrt(out.square().mean(-1, keepdim=True) + spec.eps)
    # The gate of a token of no sequence may hold NaN, which its zeros would not cancel.
    z = torch.where(_is_in_a_sequence(starts, lengths, num_tokens)[:, None, None], call.z, 0)
    result = normed * call.norm.float() * F.silu(z.reshape(out.shape).float())
    return result.to(spec.dtype), history.to(spec.dtype), state


def store_states(call: DeltaNetCall, history: Tensor, state: Tensor) -> None:
    """Write what `advance` has returned to the call's `new_slots`."""
    _, lengths = _token_ranges(call)
    is_stored = (lengths > 0) & (call.new_slots >= 0) & (call.new_slots < len(call.state))
    # Dropping the other sequences would need their count on the host. So each of them repeats the
    # write of the first that is stored or, if none is, puts back what slot 0 holds.
    seqs = torch.arange(len(lengths), device=lengths.device)
    sources = torch.where(is_stored, seqs, is_stored.int().argmax())
    any_is_stored = is_stored.any()
    targets = torch.where(any_is_stored, call.new_slots[sources], 0)
    for pool, new in ((call.history, history), (call.state, state)):
        pool[targets] = torch.where(any_is_stored, new.detach()[sources], pool[0])


def _token_ranges(call: DeltaNetCall) -> tuple[Tensor, Tensor]:
    """Return each sequence's first token and number of tokens. One without a slot has none."""
    offsets = call.cu_seqlens_q.long().clamp(0, len(call.q))
    has_slot = (call.slots >= 0) & (call.slots < len(call.state))
    return offsets[:-1], torch.where(has_slot, offsets.diff().clamp(min=0), 0)


def _is_in_a_sequence(starts: Tensor, lengths: Tensor, num_tokens: int) -> Tensor:
    positions = torch.arange(num_tokens, device=starts.device)[:, None] - starts
    return ((positions >= 0) & (positions < lengths)).any(1)


def _join_by_value_head(spec: DeltaNetSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Return `[rows, num_value_heads, 2 * key_dim + value_dim]`, as in the history."""
    shape = len(q), spec.num_key_heads, spec.group_size, -1
    q, k = (each.reshape(len(q), -1, 1, spec.key_dim).expand(shape) for each in (q, k))
    return torch.cat([q, k, v.reshape(shape)], dim=-1).flatten(1, 2)


def _gather_chunk(values: Tensor, rows: Tensor, live: Tensor) -> Tensor:
    """values: [tokens, heads, width] -> float32 [seqs, heads, chunk, width], padded with zeros."""
    gathered = values[rows.clamp(max=len(values) - 1)].float()
    return torch.where(live[:, :, None, None], gathered, 0).transpose(1, 2)


def _convolve(
    spec: DeltaNetSpec, inputs: Tensor, history: Tensor, taps: Tensor, counts: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return a chunk's q, k and v, and the history after each sequence's first `counts` tokens."""
    chunk_tokens = inputs.shape[2]
    window = torch.cat([history, inputs], dim=2)
    mixed = torch.zeros_like(inputs)
    for index, tap in enumerate(taps):
        mixed = mixed + window[:, :, index : index + chunk_tokens] * tap[:, None]
    q, k, v = F.silu(mixed).split([spec.key_dim, spec.key_dim, spec.value_dim], dim=-1)
    q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + UNIT_LENGTH_EPS) for x in (q, k))
    kept = counts[:, None] + torch.arange(spec.conv_size - 1, device=counts.device)
    return q, k, v, window.gather(2, kept[:, None, :, None].expand(history.shape))


def _delta_rule(
    q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Return `q @ state` after each of a chunk's tokens, and the last state.

    A token's correction depends on those of the tokens before it. That is a triangular system.
    """
    total = log_decay.cumsum(2)
    # The decay from the token of a column to that of a row. Above the diagonal it would overflow.
    between = (total - total.mT).tril().exp().tril()
    corrections = beta * (v - total.exp() * (k @ state))
    if q.shape[2] > 1:
        overlaps = beta * between * (k @ k.mT)
        corrections = torch.linalg.solve_triangular(
            overlaps, corrections, upper=False, unitriangular=True
        )
    out = total.exp() * (q @ state) + (between * (q @ k.mT)) @ corrections
    last = total[:, :, -1:]
    return out, last.exp() * state + k.mT @ ((last - total).exp() * corrections)
