"""Paged attention by gathering each sequence's pages.

Lengths and page numbers are never read on the host. So they are clamped instead of checked, and
masks take the place of slices.
"""

from typing import Any

import torch
from torch import Tensor

from glowplug.backends.base import Route
from glowplug.backends.torch.base import TorchPlan, without_autocast
from glowplug.formats.base import FP8_MAX
from glowplug.ops.attention import AttentionPlan, AttentionSpec
from glowplug.ops.base import Buffers
from glowplug.ops.limits import Limits

# Queries are taken in chunks whose scores hold about this many values.
_CHUNK_SCORES = 2**25


class TorchAttention(TorchPlan[AttentionSpec], AttentionPlan):
    routes = (Route(1, None, activations="a16", method="pages gathered at each call"),)
    takes_lookahead = True

    def write(
        self,
        buffers: Buffers,
        k: Tensor,
        v: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        slots: Tensor,
    ) -> None:
        num_pages, page_size = k_cache.shape[:2]
        in_cache = (slots >= 0) & (slots < num_pages * page_size)
        # Dropping the skipped tokens would need their count on the host. So each of them repeats
        # the write of the first token that is stored or, if none is, puts back what slot 0 holds.
        tokens = torch.arange(len(slots), device=slots.device)
        first_stored_token = in_cache.int().argmax()
        source_tokens = torch.where(in_cache, tokens, first_stored_token)
        is_stored = in_cache[source_tokens]
        target_slots = torch.where(is_stored, slots[source_tokens], 0)
        pages, offsets = target_slots // page_size, target_slots % page_size

        def store(values: Tensor, cache: Tensor, scale_name: str) -> None:
            if self.spec.fp8_cache:
                values = (values.float() / buffers[scale_name]).clamp(-FP8_MAX, FP8_MAX)
            new, old = values[source_tokens].to(cache.dtype), cache[pages, offsets]
            cache[pages, offsets] = torch.where(is_stored[:, None, None], new, old)

        store(k, k_cache, "k_scale")
        store(v, v_cache, "v_scale")

    def run(self, buffers: Buffers, *inputs: Any) -> Tensor:
        return self._attend(buffers, *inputs)[0]

    def run_with_lse(
        self, buffers: Buffers, *inputs: Any, out: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        result, lse = self._attend(buffers, *inputs, with_lse=True)
        assert lse is not None
        return (result if out is None else out.copy_(result)), lse

    @without_autocast
    def _attend(
        self,
        buffers: Buffers,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        page_table: Tensor,
        seq_lens: Tensor,
        cu_seqlens_q: Tensor,
        max_query_len: int,
        lookahead: Tensor | None = None,
        *,
        with_lse: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        spec, num_tokens = self.spec, len(q)
        max_keys = page_table.shape[1] * spec.page_size
        window = max_keys if spec.window is None else min(spec.window, max_keys)
        key_positions = torch.arange(max_keys, device=q.device)
        # Every sequence is run as if it had the most queries that any can have.
        query_offsets = torch.arange(min(max_query_len, num_tokens), device=q.device)
        offset_chunks = query_offsets.split(max(1, _CHUNK_SCORES // (max_keys * spec.num_heads)))
        grouped_q = q.unflatten(1, (spec.num_kv_heads, spec.group_size))
        # The results of offsets past a sequence's own queries land in a spare last row.
        spare_row = num_tokens
        out = q.new_zeros(num_tokens + 1, spec.num_heads, spec.head_dim)
        lse = q.new_full(out.shape[:2], -torch.inf, dtype=torch.float32) if with_lse else None

        query_starts = cu_seqlens_q.clamp(0, num_tokens)
        for seq, seq_len in enumerate(seq_lens.clamp(0, max_keys)):
            start, stop = query_starts[seq], query_starts[seq + 1]
            first_query_position = seq_len - (stop - start)
            pages = page_table[seq].clamp(0, len(k_cache) - 1)
            is_read = (key_positions < seq_len) & (key_positions > first_query_position - window)
            k = _gather(k_cache, pages, is_read) * buffers.get("k_scale", 1.0)
            v = _gather(v_cache, pages, is_read) * buffers.get("v_scale", 1.0)
            for offsets in offset_chunks:
                tokens = start + offsets
                read_tokens = tokens.clamp_max(num_tokens - 1)
                queries = grouped_q[read_tokens].float()
                positions = (first_query_position + offsets)[:, None]
                last_keys = positions
                if lookahead is not None:
                    last_keys = positions + lookahead[read_tokens, None].clamp_min(0)
                    last_keys = last_keys.minimum(seq_len - 1)
                visible = (key_positions <= last_keys) & (key_positions > positions - window)
                probabilities, log_sum = self._softmax(buffers, queries, k, visible)
                rows = torch.einsum("hgqk,khd->qhgd", probabilities, v).flatten(1, 2)
                targets = torch.where(tokens < stop, tokens, spare_row)
                out[targets] = rows.to(q.dtype)
                if lse is not None:
                    lse[targets] = log_sum.reshape(spec.num_heads, -1).T
        return out[:num_tokens], None if lse is None else lse[:num_tokens]

    def _softmax(
        self, buffers: Buffers, q: Tensor, k: Tensor, visible: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the softmax, `[kv_heads, group, queries, keys]`: zeros if a query sees no key.

        Also return its log-sum-exp, `[kv_heads, group, queries, 1]`.

        q: [queries, kv_heads, group, head_dim]; k: [keys, kv_heads, head_dim];
        visible: [queries, keys].
        """
        spec = self.spec
        scores = torch.einsum("qhgd,khd->hgqk", q, k) * spec.softmax_scale
        if spec.softcap is not None:
            scores = (scores / spec.softcap).tanh() * spec.softcap
        scores = torch.where(visible, scores, -torch.inf)
        log_sum = scores.logsumexp(-1, keepdim=True)
        if spec.sinks:
            sinks = buffers["sinks"].view(spec.num_kv_heads, spec.group_size, 1, 1)
            log_sum = log_sum.logaddexp(sinks)
        return torch.where(visible, (scores - log_sum).exp(), 0), log_sum

    def load_kernels(self, limits: Limits, buffers: Buffers | None, device: torch.device) -> None:
        """Write one token to a cache of one page, and attend to it."""
        spec = self.spec
        q = torch.zeros(1, spec.num_heads, spec.head_dim, dtype=spec.dtype, device=device)
        kv = q[:, : spec.num_kv_heads]
        cache_shape = 1, spec.page_size, spec.num_kv_heads, spec.head_dim
        cache = q.new_zeros(cache_shape, dtype=spec.kv_dtype)
        ones = torch.ones(spec.num_heads, device=device)
        stand_ins = {"k_scale": ones[0], "v_scale": ones[0], "sinks": ones}
        cu_seqlens_q = torch.arange(2, dtype=torch.int32, device=device)
        slots, seq_lens = cu_seqlens_q[:1], cu_seqlens_q[1:]
        page_table, max_query_len = slots[None], 1
        self.write(stand_ins, kv, kv, k_cache=cache, v_cache=cache, slots=slots)
        inputs = q, cache, cache, page_table, seq_lens, cu_seqlens_q, max_query_len
        # This launches all that `run` does.
        self.run_with_lse(stand_ins, *inputs)


def _gather(cache: Tensor, pages: Tensor, is_read: Tensor) -> Tensor:
    """Return a sequence's float32 `[keys, kv_heads, head_dim]`.

    Slots that no query reads become zero: they may hold NaN, which a probability of 0 would keep.
    """
    return torch.where(is_read[:, None, None], cache[pages].flatten(0, 1).float(), 0)
