"""Paged attention on b12x. Our own Triton kernels write the cache and pad each batch."""

import copy
from typing import Any, Self

import torch
from torch import Tensor

from glowplug._util.integers import ceil_div
from glowplug.backends.b12x.attention_details.buckets import (
    MAX_EXTEND_SEQS,
    decode_bucket,
    decode_buckets,
    extend_bucket,
    extend_buckets,
    is_decode,
)
from glowplug.backends.b12x.attention_details.kv_cache import (
    KvCache,
    find_page_step,
    view_as_contiguous,
)
from glowplug.backends.b12x.attention_details.padding import Batch, Padding
from glowplug.backends.b12x.base import B12xPlan, Bucket, compact, ladder
from glowplug.backends.b12x.library import get_b12x_paged_attention
from glowplug.backends.b12x.trials import Trial
from glowplug.backends.b12x.trials.attention import AttentionTrial
from glowplug.backends.base import Route
from glowplug.backends.triton.attention import TritonAttention
from glowplug.backends.triton.base import aligned
from glowplug.backends.triton.tables import load_table
from glowplug.jit.binary import Binary
from glowplug.jit.runtime import Runtime
from glowplug.ops import AttentionSpec
from glowplug.ops.base import Buffers
from glowplug.ops.limits import Limits

_DECODE_ROUTE = Route(1, 1, activations="a16", method="decode, padded to a power of two sequences")
# b12x's `window_left` for a query that sees all earlier keys.
_NO_WINDOW = -1


class B12xAttention(B12xPlan[AttentionSpec]):
    """Runs a call in the smallest warm bucket that holds it.

    Unless the plan is pinned, three kinds of call go to Triton's attention instead:

    - a few queries per sequence, as in speculative decoding. On a long context they need the keys
      split across SMs, which b12x's extend never does;
    - caches whose strides b12x cannot take;
    - calls beyond the warmed limits, for which b12x would compile.
    """

    # A fused block's kernels may write the cache in place of `write`.
    uses_triton_write = True

    def __init__(self, spec: AttentionSpec, runtime: Runtime) -> None:
        super().__init__(spec, runtime)
        self._api: Any = get_b12x_paged_attention()
        self._triton = TritonAttention(spec, runtime, load_table(runtime.target.arch))
        self._decode_padding = Padding(spec, runtime, decode=True)
        self._extend_padding = Padding(spec, runtime, decode=False)
        self._pinned = False
        # Our window counts the query's own key, and b12x's does not.
        self._window_left = _NO_WINDOW if spec.window is None else spec.window - 1
        self.write = self._triton.write
        self.routes = self._unpinned_routes()
        self.notes = (
            "Triton takes caches whose pages are not contiguous, and calls beyond warmup",
        )

    def _unpinned_routes(self) -> tuple[Route, ...]:
        split_len = self._triton.split_len
        if split_len <= 1:
            return _DECODE_ROUTE, Route(2, None, activations="a16", method="extend")
        return (
            _DECODE_ROUTE,
            Route(2, split_len, activations="a16", method="Triton's decode, keys split across SMs"),
            Route(split_len + 1, None, activations="a16", method="extend"),
        )

    def pin(self) -> Self:
        # The copy is shallow, so both plans share their prepared and warm buckets.
        pinned = copy.copy(self)
        pinned._pinned = True
        pinned.routes = _DECODE_ROUTE, Route(2, None, activations="a16", method="extend")
        pinned.notes = ()
        return pinned

    def _table_width(self, limits: Limits) -> int:
        return ceil_div(limits.max_seq_len, self.spec.page_size)

    def buckets(self, limits: Limits) -> list[Bucket]:
        pages = self._table_width(limits)
        buckets = decode_buckets(limits, pages)
        if limits.tokens > 1:
            buckets += extend_buckets(limits, pages)
        return buckets

    def helpers(self, limits: Limits) -> list[Binary]:
        binaries = list(self._decode_padding.binaries)
        if limits.tokens > 1:
            binaries += self._extend_padding.binaries
        if self._pinned:
            binaries.append(self._triton.writer)
        else:
            binaries += self._triton.binaries(limits)
        return binaries

    def scratch_bytes(self, bucket: Bucket) -> int:
        spec = self.spec
        # The padded page table, with a column each for the lengths and the query offsets.
        table_bytes = (bucket.seqs + 1) * (bucket.pages + 2) * torch.int32.itemsize
        # Decode has padded queries and padded outputs. Extend may copy its queries.
        num_rows = 2 * bucket.seqs if is_decode(bucket) else bucket.tokens
        row_bytes = spec.num_heads * spec.head_dim * spec.dtype.itemsize
        b12x_plan = self._prepared.get(bucket)
        b12x_bytes = 0 if b12x_plan is None else b12x_plan.layout.nbytes
        return table_bytes + num_rows * row_bytes + b12x_bytes

    def trial(self, checks: bool) -> Trial:
        return AttentionTrial(self, checks)

    def _prepare(self, bucket: Bucket) -> Any:
        if is_decode(bucket):
            return self._prepare_decode(bucket)
        return self._prepare_extend(bucket)

    def _prepare_decode(self, bucket: Bucket) -> Any:
        capacity = self._api.decode_graph_capacity(
            **self._layer_arguments(),
            q_dtype=self.spec.dtype,
            batch=bucket.seqs,
            max_cache_page_count=bucket.pages,
            window_left=self._window_left,
        )
        b12x_plan = self._make_b12x_plan(
            bucket,
            mode="decode",
            max_work_items=capacity.max_work_items,
            max_partial_rows=capacity.max_partial_rows,
        )
        b12x_plan.prepare_decode_graph_replay_state(
            batch=bucket.seqs, max_page_table_width=bucket.pages, window_left=self._window_left
        )
        return b12x_plan

    def _prepare_extend(self, bucket: Bucket) -> Any:
        capacity = self._api.extend_graph_capacity(
            **self._layer_arguments(),
            q_dtype=self.spec.dtype,
            batch=bucket.seqs,
            max_cache_page_count=bucket.pages,
            window_left=self._window_left,
            total_q_capacity=bucket.tokens,
        )
        b12x_plan = self._make_b12x_plan(
            bucket, mode="extend", max_work_items=capacity.max_work_items, max_partial_rows=0
        )
        # b12x sizes its state from the batch with the most work. There, every context is full, and
        # every sequence has one query except the last, which has all the rest.
        query_offsets = [*range(bucket.seqs), bucket.tokens]
        cu_seqlens_q = torch.tensor(query_offsets, dtype=torch.int32, device=self.runtime.device)
        full_length = bucket.pages * self.spec.page_size
        b12x_plan.prepare_graph_replay_state(
            page_table=cu_seqlens_q.new_zeros((bucket.seqs, bucket.pages)),
            cache_seqlens=cu_seqlens_q.new_full((bucket.seqs,), full_length),
            cu_seqlens_q=cu_seqlens_q,
            active_total_q=bucket.tokens,
            window_left=self._window_left,
        )
        return b12x_plan

    def _make_b12x_plan(
        self, bucket: Bucket, *, mode: str, max_work_items: int, max_partial_rows: int
    ) -> Any:
        caps = self._api.Caps(
            **self._layer_arguments(),
            mode=mode,
            dtype=self.spec.dtype,
            max_total_q=bucket.tokens,
            max_batch=bucket.seqs,
            max_page_table_width=bucket.pages,
            max_work_items=max_work_items,
            max_partial_rows=max_partial_rows,
            num_cache_pages=bucket.pages,
            # Even for eager calls: without this, b12x reads the lengths on the host.
            use_cuda_graph=True,
            copy_runtime_metadata=False,
        )
        return self._api.plan(caps)

    def _layer_arguments(self) -> dict[str, Any]:
        """Return the description of the layer that all of b12x's planning functions take."""
        spec = self.spec
        return {
            "device": self.runtime.device,
            "kv_dtype": spec.kv_dtype,
            "num_q_heads": spec.num_heads,
            "num_kv_heads": spec.num_kv_heads,
            "head_dim_qk": spec.head_dim,
            "head_dim_vo": spec.head_dim,
            "page_size": spec.page_size,
        }

    def _warm_bucket(self, decode: bool, tokens: int, seqs: int, pages: int) -> Bucket | None:
        """Return the smallest warm bucket that holds a call, if there is one."""
        if not decode:
            seqs = min(seqs, MAX_EXTEND_SEQS)
        for bucket in self._warm:
            if seqs > bucket.seqs or pages > bucket.pages or is_decode(bucket) != decode:
                continue
            # Decode copies one query for each sequence, so the call's token count does not matter.
            if decode or tokens <= bucket.tokens:
                return bucket
        return None

    def _new_bucket(self, decode: bool, tokens: int, seqs: int, pages: int) -> Bucket:
        """Return the bucket to compile for a call that no warm bucket holds."""
        # Start from the default width and double it, so that a growing table seldom compiles.
        pages = ladder(self._table_width(Limits()), 2, pages)[-1]
        if decode:
            return decode_bucket(seqs=seqs, pages=pages)
        return extend_bucket(tokens=tokens, seqs=seqs, pages=pages)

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
        tokens = q.shape[0]
        seqs, pages = page_table.shape
        longest_query = min(max_query_len, tokens)
        decode = longest_query == 1
        page_step = find_page_step(k_cache, v_cache)
        bucket = self._warm_bucket(decode, tokens, seqs, pages)

        if not self._pinned:
            needs_split_keys = 1 < longest_query <= self._triton.split_len
            beyond_warmup = bucket is None and len(self._warm) > 0
            if needs_split_keys or page_step is None or beyond_warmup:
                return self._triton.run(
                    buffers, q, k_cache, v_cache, page_table, seq_lens, cu_seqlens_q, max_query_len
                )

        if page_step is None:
            raise ValueError(
                "b12x needs k_cache and v_cache to have equal strides and contiguous, aligned "
                f"pages that lie whole pages apart; got {k_cache.stride()} and {v_cache.stride()}"
            )
        if bucket is None:
            bucket = self._new_bucket(decode, tokens, seqs, pages)
        batch = Batch(q, page_table, seq_lens, cu_seqlens_q)
        cache = view_as_contiguous(k_cache, v_cache, page_step)
        return self.run_in_bucket(bucket, buffers, batch, cache)

    def run_in_bucket(
        self, bucket: Bucket, buffers: Buffers, batch: Batch, cache: KvCache
    ) -> Tensor:
        """Pad `batch` to `bucket`, run b12x on it, and return the rows of the original batch."""
        decode = is_decode(bucket)
        padding = self._decode_padding if decode else self._extend_padding
        num_seqs = batch.page_table.shape[0]
        with self.on_device():
            b12x_plan = self.prepared(bucket, batch.q.shape[0])
            batch = _with_supported_strides(batch, decode)
            padded = padding.allocate(bucket, batch)
            out = batch.q.new_empty(batch.q.shape)
            padded_out = out.new_empty(padded.q.shape) if decode else out
            # There is one pass, unless an extend batch has more than `MAX_EXTEND_SEQS` sequences.
            for first_seq in range(0, num_seqs, bucket.seqs):
                padding.pad(batch, padded, cache, first_seq)
                if not self.offline:
                    self._run_b12x(b12x_plan, buffers, padded, cache, out=padded_out)
            padding.unpad(batch, padded_out, out)
        return out

    def _run_b12x(
        self, b12x_plan: Any, buffers: Buffers, padded: Batch, cache: KvCache, *, out: Tensor
    ) -> None:
        cache_scales = {}
        if self.spec.fp8_cache:
            # b12x takes a scale for each sequence.
            num_seqs = padded.seq_lens.shape[0]
            cache_scales["k_descale"] = buffers["k_scale"].expand(num_seqs)
            cache_scales["v_descale"] = buffers["v_scale"].expand(num_seqs)
        binding = b12x_plan.bind(
            scratch=out.new_empty((b12x_plan.layout.nbytes,), dtype=torch.uint8),
            q=padded.q,
            k_cache=cache.k,
            v_cache=cache.v,
            output=out,
            page_table=padded.page_table,
            cache_seqlens=padded.seq_lens,
            cu_seqlens_q=padded.cu_seqlens_q,
            attention_sink_bias=buffers.get("sinks"),
            window_left=self._window_left,
            **cache_scales,
        )
        self._api.run(binding=binding)


def _with_supported_strides(batch: Batch, decode: bool) -> Batch:
    """Copy those tensors of `batch` that the kernels could not read as they are."""
    page_table = batch.page_table
    if page_table.stride(1) != 1:
        page_table = page_table.contiguous()
    # Decode's queries are read by our padding kernel, which takes strides. b12x itself does not.
    q = aligned(batch.q) if decode else compact(batch.q)
    return Batch(q, page_table, batch.seq_lens.contiguous(), batch.cu_seqlens_q.contiguous())
