"""Paged attention by gathering each sequence's pages."""

import torch
from torch import Tensor

from glowplug.backends.base import Buffers, Route
from glowplug.backends.torch.base import TorchPlan, without_autocast
from glowplug.formats.base import FP8_MAX
from glowplug.ops import AttentionSpec
from glowplug.ops.limits import Limits

# Queries are taken in chunks whose scores hold about this many values.
_CHUNK_SCORES = 2**25


class TorchAttention(TorchPlan[AttentionSpec]):
    routes = (Route(1, None, "a16", "pages gathered at each call"),)

    def write(
        self,
        buffers: Buffers,
        k: Tensor,
        v: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        slots: Tensor,
    ) -> None:
        pages, page_size = k_cache.shape[:2]
        valid = (slots >= 0) & (slots < pages * page_size)
        # Dropping tokens would need their count on the host. So a skipped token repeats a real
        # token's write or, if there is none, puts back what slot 0 holds.
        token = torch.arange(len(slots), device=slots.device)
        source = torch.where(valid, token, valid.int().argmax())
        real = valid[source]
        slot = torch.where(real, slots[source], 0)
        where = slot // page_size, slot % page_size
        for new, cache, name in (k, k_cache, "k_scale"), (v, v_cache, "v_scale"):
            if self.spec.fp8_cache:
                new = (new.float() / buffers[name]).clamp(-FP8_MAX, FP8_MAX)
            cache[where] = torch.where(
                real[:, None, None], new[source].to(cache.dtype), cache[where]
            )

    @without_autocast
    def run(
        self,
        buffers: Buffers,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        page_table: Tensor,
        seq_lens: Tensor,
        cu_seqlens_q: Tensor,
        max_query_len: int,
    ) -> Tensor:
        spec, num_tokens = self.spec, len(q)
        key = torch.arange(page_table.shape[1] * spec.page_size, device=q.device)
        offsets = torch.arange(min(max_query_len, num_tokens), device=q.device)
        chunks = offsets.split(max(1, _CHUNK_SCORES // (len(key) * spec.num_heads)))
        grouped = q.unflatten(1, (spec.num_kv_heads, -1))
        # Offsets past a sequence's own queries land in a spare last row.
        out = q.new_zeros(num_tokens + 1, *q.shape[1:])
        # Metadata is never read on the host, so it is clamped and not checked.
        starts = cu_seqlens_q.clamp(0, num_tokens)
        for seq, length in enumerate(seq_lens.clamp(0, len(key))):
            start, stop = starts[seq], starts[seq + 1]
            pages = page_table[seq].clamp(0, len(k_cache) - 1)
            window = min(spec.window or len(key), len(key))
            stored = (key < length) & (key > length - (stop - start) - window)
            k, v = (
                torch.where(stored[:, None, None], cache[pages].flatten(0, 1).float(), 0)
                * buffers.get(name, 1.0)
                for cache, name in ((k_cache, "k_scale"), (v_cache, "v_scale"))
            )
            for offset in chunks:
                token = start + offset
                queries = grouped[token.clamp_max(num_tokens - 1)].float()
                scores = torch.einsum("qhgd,khd->hgqk", queries, k) * spec.softmax_scale
                if spec.softcap is not None:
                    scores = (scores / spec.softcap).tanh() * spec.softcap
                position = (length - (stop - token))[:, None]
                visible = (key <= position) & (key > position - window)
                scores = torch.where(visible, scores, -torch.inf)
                total = scores.logsumexp(-1, keepdim=True)
                if spec.sinks:
                    total = total.logaddexp(buffers["sinks"].view(spec.num_kv_heads, -1, 1, 1))
                weights = torch.where(visible, (scores - total).exp(), 0)
                rows = torch.einsum("hgqk,khd->qhgd", weights, v).flatten(1, 2)
                out[torch.where(token < stop, token, num_tokens)] = rows.to(q.dtype)
        return out[:num_tokens]

    def rehearse(self, limits: Limits, buffers: Buffers | None, device: torch.device) -> None:
        spec = self.spec
        q = torch.zeros(1, spec.num_heads, spec.head_dim, dtype=spec.dtype, device=device)
        cache = q.new_zeros(
            1, spec.page_size, spec.num_kv_heads, spec.head_dim, dtype=spec.kv_dtype
        )
        ends = torch.arange(2, dtype=torch.int32, device=device)
        new = q[:, : spec.num_kv_heads]
        ones = torch.ones(spec.num_heads, device=device)
        buffers = {"k_scale": ones[0], "v_scale": ones[0], "sinks": ones}
        self.write(buffers, new, new, cache, cache, ends[:1])
        self.run(buffers, q, cache, cache, ends[None, :1], ends[1:], ends, 1)
