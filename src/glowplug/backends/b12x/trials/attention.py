"""The trial of a paged attention plan."""

from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from glowplug._util.integers import ceil_div
from glowplug.backends.b12x.attention_details.buckets import is_decode
from glowplug.backends.b12x.attention_details.kv_cache import view_as_contiguous
from glowplug.backends.b12x.attention_details.padding import Batch
from glowplug.backends.b12x.base import Bucket
from glowplug.backends.b12x.trials.base import Trial
from glowplug.ops import attention

if TYPE_CHECKING:
    from glowplug.backends.b12x.attention import B12xAttention

# Unequal and far from 1, so that a swapped or dropped scale shows.
_FP8_CACHE_SCALES = {"k_scale": 0.7, "v_scale": 1.6}
# The sequence in the middle of the batch. It ends just past a page of 64 slots.
_SHORT_QUERIES = 9
_SHORT_LENGTH = 67
# The keys that the last sequence has before its queries.
_LONG_CONTEXT = 1100
# K and V are the halves of one `[pages, 2, ...]` tensor.
_PAGE_STEP = 2
_NO_PAGE = -1


class _Sequence(NamedTuple):
    queries: int
    length: int


class AttentionTrial(Trial):
    """Runs up to three sequences: the bucket's first, middle and last. The others are empty.

    The cache is an awkward one: K and V are interleaved, and unused slots hold NaN.
    """

    def __init__(self, plan: "B12xAttention", checks: bool) -> None:
        super().__init__(plan, checks)
        self._plan = plan
        self._spec = plan.spec
        self._buffers: dict[str, Any] = {}
        if self._spec.sinks:
            self._buffers["sinks"] = self._random.normal(self._spec.num_heads).float()
        if self._spec.fp8_cache:
            for name, scale in _FP8_CACHE_SCALES.items():
                self._buffers[name] = torch.tensor(scale, dtype=torch.float32, device=self.device)

    def run(self, bucket: Bucket) -> None:
        sequences = self._sequences(bucket)
        pages = self._assign_pages(sequences)
        k_cache, v_cache = self._random_cache(sequences, pages)
        batch = self._random_batch(sequences, pages)
        cache = view_as_contiguous(k_cache, v_cache, _PAGE_STEP)
        out = self._plan.run_in_bucket(bucket, self._buffers, batch, cache)
        if self.checks:
            rows = self._rows_to_compare(len(out))
            self._compare(bucket, out[rows], self._reference(batch, k_cache, v_cache, rows))

    def _sequences(self, bucket: Bucket) -> list[_Sequence]:
        max_length = bucket.pages * self._spec.page_size
        if is_decode(bucket):
            short_queries = long_queries = 1
        else:
            short_queries = _SHORT_QUERIES
            # A check fills the bucket. To make it compile, two queries are enough.
            spare_queries = bucket.tokens - 1 - short_queries
            long_queries = min(spare_queries if self.checks else 2, max_length)

        # In a bucket of one or two sequences, the later assignments replace the earlier.
        sequences = [_Sequence(queries=0, length=0)] * bucket.seqs
        sequences[0] = _Sequence(queries=1, length=1)
        sequences[bucket.seqs // 2] = _Sequence(short_queries, min(_SHORT_LENGTH, max_length))
        sequences[-1] = _Sequence(long_queries, min(long_queries + _LONG_CONTEXT, max_length))
        return sequences

    def _assign_pages(self, sequences: list[_Sequence]) -> list[list[int]]:
        """Return each sequence's pages. They descend, so that ignoring the page table shows."""
        page_counts = [ceil_div(sequence.length, self._spec.page_size) for sequence in sequences]
        free_pages = list(range(sum(page_counts)))
        pages = []
        for count in page_counts:
            pages.append([free_pages.pop() for _ in range(count)])
        return pages

    def _random_cache(
        self, sequences: list[_Sequence], pages: list[list[int]]
    ) -> tuple[Tensor, Tensor]:
        spec = self._spec
        num_pages = sum(len(own_pages) for own_pages in pages)
        page_shape = (spec.page_size, spec.num_kv_heads, spec.head_dim)
        interleaved = self._random.normal(num_pages, _PAGE_STEP, *page_shape)
        for sequence, own_pages in zip(sequences, pages, strict=True):
            if own_pages:
                used_slots = sequence.length - (len(own_pages) - 1) * spec.page_size
                interleaved[own_pages[-1], :, used_slots:] = torch.nan
        k_cache, v_cache = interleaved.to(spec.kv_dtype).unbind(1)
        return k_cache, v_cache

    def _random_batch(self, sequences: list[_Sequence], pages: list[list[int]]) -> Batch:
        width = max(len(own_pages) for own_pages in pages)
        page_table = [own_pages + [_NO_PAGE] * (width - len(own_pages)) for own_pages in pages]
        query_counts = [sequence.queries for sequence in sequences]
        return Batch(
            q=self._random.normal(sum(query_counts), self._spec.num_heads, self._spec.head_dim),
            page_table=self._int32(page_table),
            seq_lens=self._int32([sequence.length for sequence in sequences]),
            cu_seqlens_q=self._int32([0, *accumulate(query_counts)]),
        )

    def _int32(self, values: list[int] | list[list[int]]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def _reference(self, batch: Batch, k_cache: Tensor, v_cache: Tensor, rows: Tensor) -> Tensor:
        """Return the expected `rows`: each is a decode step on the keys that its query sees."""
        seq_of_row = torch.searchsorted(batch.cu_seqlens_q, rows, right=True) - 1
        last_row_of_seq = batch.cu_seqlens_q[seq_of_row + 1] - 1
        visible_keys = batch.seq_lens[seq_of_row] - (last_row_of_seq - rows)
        return attention.reference(
            batch.q[rows],
            k_cache,
            v_cache,
            page_table=batch.page_table[seq_of_row],
            seq_lens=visible_keys,
            cu_seqlens_q=torch.arange(len(rows) + 1, device="cpu"),
            window=self._spec.window,
            **self._buffers,
        )
