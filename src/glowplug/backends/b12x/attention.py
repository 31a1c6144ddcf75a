"""Paged attention on b12x. Our own kernels write the cache, and pad each batch to a bucket."""

import copy
from typing import Any, Self

import torch
from torch import Tensor

from glowplug.backends.b12x.base import B12xPlan, Bucket, compact, ladder
from glowplug.backends.b12x.library import get_b12x_paged_attention
from glowplug.backends.b12x.trials import AttentionTrial, Trial
from glowplug.backends.base import Buffers, Route
from glowplug.backends.triton.attention import TritonAttention
from glowplug.backends.triton.base import aligned
from glowplug.backends.triton.kernels.buckets import ENTER_BUCKET, LEAVE_BUCKET
from glowplug.backends.triton.tables import load_table
from glowplug.formats.base import ceil_div
from glowplug.jit.binary import POINTER_ALIGNMENT, Binary
from glowplug.jit.runtime import Runtime
from glowplug.ops import AttentionSpec
from glowplug.ops.limits import Limits

# Padding costs prefill only idle programs, so its buckets grow by four, and decode's by two.
_FEWEST_PREFILL_TOKENS = 128
# b12x unrolls a loop over an extend batch, which for 256 sequences takes minutes to compile. More
# than this many are run in groups.
_MOST_EXTEND_SEQS = 64


def _decodes(bucket: Bucket) -> bool:
    return bucket.tokens == bucket.seqs


def _bucket(decode: bool, tokens: int, seqs: int, pages: int) -> Bucket:
    if decode:
        seqs = ladder(1, 2, seqs)[-1]
        return Bucket(seqs, seqs, pages)
    seqs = ladder(1, 4, min(seqs, _MOST_EXTEND_SEQS))[-1]
    return Bucket(ladder(_FEWEST_PREFILL_TOKENS, 4, tokens)[-1], seqs, pages)


def _page_step(k_cache: Tensor, v_cache: Tensor) -> int | None:
    """Return how many pages apart the pages lie, if both caches are part of a contiguous one.

    b12x compiles for a cache's strides. It is shown the contiguous whole, with pages renumbered.
    """
    pages, size = k_cache.shape[0], k_cache.numel() // k_cache.shape[0]
    step, rest = divmod(k_cache.stride(0), size) if pages > 1 else (1, 0)
    regular = k_cache.stride() == v_cache.stride() and k_cache[0].is_contiguous()
    misaligned = (k_cache.data_ptr() | v_cache.data_ptr()) % POINTER_ALIGNMENT
    return step if regular and step and not rest and not misaligned else None


def _whole(cache: Tensor, step: int) -> Tensor:
    pages, slots, heads, dim = cache.shape
    shape = (pages - 1) * step + 1, slots, heads, dim
    return cache.detach().as_strided(shape, (slots * heads * dim, heads * dim, dim, 1))


_DECODE = Route(1, 1, "a16", "decode, padded to a power of two sequences")


class B12xAttention(B12xPlan[AttentionSpec]):
    def __init__(self, spec: AttentionSpec, runtime: Runtime) -> None:
        super().__init__(spec, runtime)
        self._api: Any = get_b12x_paged_attention()
        self._triton = TritonAttention(spec, runtime, load_table(runtime.target.arch))
        self._pinned = False
        # b12x's extend never splits the keys, which a few tokens on a long context need.
        split = max(self._triton.split_len, 1)
        verify = [Route(2, split, "a16", "Triton's decode, keys split across SMs")] * (split > 1)
        self.routes = _DECODE, *verify, Route(split + 1, None, "a16", "extend")
        self.notes = (
            "Triton takes caches whose pages are not contiguous, and calls beyond warmup",
        )
        self._window = {"window_left": -1 if spec.window is None else spec.window - 1}
        self.write = self._triton.write
        index = torch.int32
        self._enter, self._leave = {}, {}
        for decode in True, False:
            rows = spec.dtype if decode else None
            self._enter[decode] = ENTER_BUCKET.binary(
                **dict.fromkeys(("table_ptr", "lens_ptr", "starts_ptr"), index),
                **dict.fromkeys(("new_table_ptr", "new_lens_ptr", "new_starts_ptr"), index),
                q_ptr=rows,
                new_q_ptr=rows,
                v_ptr=spec.kv_dtype,
                GROUP=spec.group_size,
                HEAD_DIM=spec.head_dim,
                PAGE_SIZE=spec.page_size,
                warps=4,
            )
            self._leave[decode] = LEAVE_BUCKET.binary(
                rows_ptr=rows, out_ptr=spec.dtype, lens_ptr=index, starts_ptr=index, warps=4
            )

    def pin(self) -> Self:
        pinned = copy.copy(self)
        pinned._pinned, pinned.notes = True, ()
        pinned.routes = _DECODE, Route(2, None, "a16", "extend")
        return pinned

    def _pages(self, limits: Limits) -> int:
        return ceil_div(limits.max_seq_len, self.spec.page_size)

    def buckets(self, limits: Limits) -> list[Bucket]:
        pages = self._pages(limits)
        decode = [_bucket(True, 0, seqs, pages) for seqs in ladder(1, 2, limits.max_seqs)]
        extend = {
            _bucket(False, tokens, seqs, pages)
            for tokens in ladder(_FEWEST_PREFILL_TOKENS, 4, limits.tokens)
            for seqs in ladder(1, 4, limits.max_seqs)
        }
        return decode + sorted(extend) if limits.tokens > 1 else decode

    def helpers(self, limits: Limits) -> list[Binary]:
        modes = (True, False) if limits.tokens > 1 else (True,)
        own = [kernels[decode] for decode in modes for kernels in (self._enter, self._leave)]
        return own + ([self._triton.writer] if self._pinned else self._triton.binaries(limits))

    def scratch_bytes(self, bucket: Bucket) -> int:
        plan, spec = self._prepared.get(bucket), self.spec
        rows = 2 * bucket.seqs if _decodes(bucket) else bucket.tokens
        size = 4 * (bucket.seqs + 1) * (bucket.pages + 2)
        return (
            size + 2 * rows * spec.num_heads * spec.head_dim + (plan.layout.nbytes if plan else 0)
        )

    def trial(self, checks: bool) -> Trial:
        return AttentionTrial(self, checks)

    def _prepare(self, bucket: Bucket) -> Any:
        api, spec, device = self._api, self.spec, self.runtime.device
        (tokens, seqs, pages), decode = bucket, _decodes(bucket)
        layer = {
            "device": device,
            "kv_dtype": spec.kv_dtype,
            "num_q_heads": spec.num_heads,
            "num_kv_heads": spec.num_kv_heads,
            "head_dim_qk": spec.head_dim,
            "head_dim_vo": spec.head_dim,
            "page_size": spec.page_size,
        }
        size = {"q_dtype": spec.dtype, "batch": seqs, "max_cache_page_count": pages, **self._window}
        if decode:
            capacity = api.decode_graph_capacity(**layer, **size)
        else:
            capacity = api.extend_graph_capacity(**layer, **size, total_q_capacity=tokens)
        caps = api.Caps(
            **layer,
            mode="decode" if decode else "extend",
            dtype=spec.dtype,
            max_total_q=tokens,
            max_batch=seqs,
            max_page_table_width=pages,
            max_work_items=capacity.max_work_items,
            max_partial_rows=capacity.max_partial_rows if decode else 0,
            num_cache_pages=pages,
            # Even for eager calls: b12x's other mode reads the lengths on the host.
            use_cuda_graph=True,
            copy_runtime_metadata=False,
        )
        plan = api.plan(caps)
        if decode:
            plan.prepare_decode_graph_replay_state(
                batch=seqs, max_page_table_width=pages, **self._window
            )
            return plan
        # The batch with the most work: full contexts, and all spare tokens in one sequence.
        starts = torch.tensor([*range(seqs), tokens], dtype=torch.int32, device=device)
        plan.prepare_graph_replay_state(
            page_table=starts.new_zeros((seqs, pages)),
            cache_seqlens=starts.new_full((seqs,), pages * spec.page_size),
            cu_seqlens_q=starts,
            active_total_q=tokens,
            **self._window,
        )
        return plan

    def _warm_bucket(self, decode: bool, tokens: int, seqs: int, pages: int) -> Bucket | None:
        seqs = seqs if decode else min(seqs, _MOST_EXTEND_SEQS)
        for bucket in self._warm:
            fits = seqs <= bucket.seqs and pages <= bucket.pages
            if fits and _decodes(bucket) == decode and (decode or tokens <= bucket.tokens):
                return bucket
        return None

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
        inputs = buffers, q, k_cache, v_cache, page_table, seq_lens, cu_seqlens_q
        tokens, (seqs, pages) = q.shape[0], page_table.shape
        longest, step = min(max_query_len, tokens), _page_step(k_cache, v_cache)
        decode, verify = longest == 1, 1 < longest <= self._triton.split_len
        bucket = self._warm_bucket(decode, tokens, seqs, pages)
        if not self._pinned and (verify or step is None or (bucket is None and self._warm)):
            return self._triton.run(*inputs, max_query_len)
        if step is None:
            raise ValueError(
                "b12x needs k_cache and v_cache to have equal strides and contiguous, aligned "
                f"pages that lie whole pages apart; got {k_cache.stride()} and {v_cache.stride()}"
            )
        if bucket is None:
            bucket = _bucket(decode, tokens, seqs, ladder(self._pages(Limits()), 2, pages)[-1])
        return self.run_in(bucket, step, *inputs)

    def run_in(
        self,
        bucket: Bucket,
        page_step: int,
        buffers: Buffers,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        page_table: Tensor,
        seq_lens: Tensor,
        cu_seqlens_q: Tensor,
    ) -> Tensor:
        spec, launch, decode = self.spec, self.runtime.launch, _decodes(bucket)
        tokens, (seqs, pages) = q.shape[0], page_table.shape
        if page_table.stride(1) != 1:
            page_table = page_table.contiguous()
        lens, starts = seq_lens.contiguous(), cu_seqlens_q.contiguous()
        num_pages, max_keys = k_cache.shape[0], pages * spec.page_size
        window = min(spec.window or max_keys, max_keys)
        scales = {
            f"{c}_descale": buffers[f"{c}_scale"].expand(bucket.seqs)
            for c in "kv"
            if spec.fp8_cache
        }
        with self.on_device():
            plan = self.prepared(bucket, tokens)
            q, out = aligned(q) if decode else compact(q), q.new_empty(q.shape)
            # Decode takes one row per sequence of the bucket.
            shape = bucket.seqs, *q.shape[1:]
            new_q, rows = (q.new_empty(shape), q.new_empty(shape)) if decode else (None, None)
            k_cache, v_cache = _whole(k_cache, page_step), _whole(v_cache, page_step)
            table = lens.new_empty((bucket.seqs, bucket.pages))
            new_lens, new_starts = (lens.new_empty((bucket.seqs + extra,)) for extra in (0, 1))
            for first in range(0, seqs, bucket.seqs):
                launch(
                    self._enter[decode], (bucket.seqs, spec.num_kv_heads, 1),
                    page_table, lens, starts, q if decode else None, v_cache,
                    table, new_lens, new_starts, new_q,
                    first, tokens, seqs, num_pages, max_keys, window, bucket.pages, page_step,
                    page_table.stride(0), *(q.stride()[:2] if decode else (0, 0)),
                )  # fmt: skip
                if self.offline:
                    continue
                binding = plan.bind(
                    scratch=q.new_empty((plan.layout.nbytes,), dtype=torch.uint8),
                    q=new_q if decode else q,
                    k_cache=k_cache,
                    v_cache=v_cache,
                    output=rows if decode else out,
                    page_table=table,
                    cache_seqlens=new_lens,
                    cu_seqlens_q=new_starts,
                    attention_sink_bias=buffers.get("sinks"),
                    **self._window,
                    **scales,
                )
                self._api.run(binding=binding)
            launch(
                self._leave[decode], (tokens, 1, 1), rows, out, lens, starts,
                seqs, max_keys, spec.num_heads * spec.head_dim,
            )  # fmt: skip
        return out
