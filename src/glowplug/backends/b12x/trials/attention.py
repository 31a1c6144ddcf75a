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
from glowplug.errors import TrialError
from glowplug.ops import attention

if TYPE_CHECKING:
    from glowplug.backends.b12x.attention import B12xAttention

# Unequal and far from 1, so that a swapped or dropped scale shows.
_FP8_CACHE_SCALES = {"k_scale": 0.7, "v_scale": 1.6}
# The sequence in the middle of the batch. It ends just past a page of 64 slots.
_SHORT_QUERIES = 9
_SHORT_LENGTH = 67
# The random keys that the last sequence has before its queries.
_CONTEXT = 1100
# K and V are the halves of one `[pages, 2, ...]` tensor.
_PAGE_STEP = 2
_NO_PAGE = -1
# The first element of every query, and the only one of a filler key. Their score is below -40.
_QUERY_MARK = 4
_FILLER_MARK = -256
_FILLER_PAGE = 0
# No filler goes among this many pages before the queries, so that a short window has random keys.
_RECENT_PAGES = 3
# An absolute error. A log-sum-exp in the wrong base is off by 2 or more.
_LSE_TOLERANCE = 0.1


class _Sequence(NamedTuple):
    """`length` counts the random keys, and `pages` holds them.

    `places` has each page's index in the page table. Any entries in between are the filler page.
    """

    queries: int
    length: int
    pages: list[int]
    places: list[int]


class AttentionTrial(Trial):
    """Runs up to three sequences: the bucket's first, middle and last. The others are empty.

    The cache is an awkward one: K and V are interleaved, and unused slots hold NaN.

    For the replay of the CUDA graph, the last sequence grows to the longest context of the bucket.
    Its pages are spread over the whole page table, and all other entries name one filler page whose
    keys get no weight. So the cache and the reference stay small, and each stretch of the context
    has keys that change the result.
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
        k_cache, v_cache = self._random_cache(sequences)
        cache = view_as_contiguous(k_cache, v_cache, _PAGE_STEP)
        batch = self._random_batch(sequences, bucket.pages)

        def call() -> tuple[Tensor, Tensor]:
            out = batch.q.new_empty(batch.q.shape)
            lse = batch.q.new_empty(batch.q.shape[:2], dtype=torch.float32)
            self._plan.run_in_bucket(bucket, self._buffers, batch, cache, out, lse)
            return out, lse

        def compare(result: tuple[Tensor, Tensor]) -> None:
            out, lse = result
            rows = self._rows_to_compare(len(out))
            expected, expected_lse = self._reference(sequences, batch.q, k_cache, v_cache, rows)
            self._compare(bucket, out[rows], expected)
            _compare_lse(bucket, lse[rows], expected_lse)

        def lengthen_the_context() -> None:
            sequences[-1] = self._spread(sequences[-1], bucket.pages)
            for old, new in zip(batch, self._random_batch(sequences, bucket.pages), strict=True):
                old.copy_(new)

        self._run_and_replay(call, compare, lengthen_the_context)

    def _sizes(self, bucket: Bucket) -> list[tuple[int, int]]:
        """Return each sequence's number of queries and its length."""
        max_length = bucket.pages * self._spec.page_size
        if is_decode(bucket):
            short_queries = long_queries = 1
        else:
            short_queries = _SHORT_QUERIES
            # A check fills the bucket. To make it compile, two queries are enough.
            spare_queries = bucket.tokens - 1 - short_queries
            long_queries = min(spare_queries if self.checks else 2, max_length)

        # In a bucket of one or two sequences, the later assignments replace the earlier.
        sizes = [(0, 0)] * bucket.seqs
        sizes[0] = 1, 1
        sizes[bucket.seqs // 2] = short_queries, min(_SHORT_LENGTH, max_length)
        sizes[-1] = long_queries, min(long_queries + _CONTEXT, max_length)
        return sizes

    def _sequences(self, bucket: Bucket) -> list[_Sequence]:
        """Each sequence's pages descend, so that ignoring the page table shows."""
        sequences = []
        last_used_page = _FILLER_PAGE
        for queries, length in self._sizes(bucket):
            count = ceil_div(length, self._spec.page_size)
            pages = list(range(last_used_page + count, last_used_page, -1))
            sequences.append(_Sequence(queries, length, pages, places=list(range(count))))
            last_used_page += count
        return sequences

    def _spread(self, sequence: _Sequence, table_width: int) -> _Sequence:
        """Put equal runs of filler between the early pages, until the page table is full."""
        fillers = table_width - len(sequence.pages)
        context_pages = (sequence.length - sequence.queries) // self._spec.page_size
        early_pages = context_pages - _RECENT_PAGES
        places = []
        for index in range(len(sequence.pages)):
            fillers_before = fillers * index // early_pages if index < early_pages else fillers
            places.append(index + fillers_before)
        return sequence._replace(places=places)

    def _filler_keys(self, sequence: _Sequence) -> int:
        table_entries = sequence.places[-1] + 1 if sequence.places else 0
        return (table_entries - len(sequence.pages)) * self._spec.page_size

    def _random_cache(self, sequences: list[_Sequence]) -> tuple[Tensor, Tensor]:
        spec = self._spec
        num_pages = 1 + sum(len(sequence.pages) for sequence in sequences)
        page_shape = (spec.page_size, spec.num_kv_heads, spec.head_dim)
        interleaved = self._random.normal(num_pages, _PAGE_STEP, *page_shape)
        filler_keys = interleaved[_FILLER_PAGE, 0]
        filler_keys.zero_()
        filler_keys[..., 0] = _FILLER_MARK
        for sequence in sequences:
            if sequence.pages:
                used_slots = sequence.length - (len(sequence.pages) - 1) * spec.page_size
                interleaved[sequence.pages[-1], :, used_slots:] = torch.nan
        k_cache, v_cache = interleaved.to(spec.kv_dtype).unbind(1)
        return k_cache, v_cache

    def _random_batch(self, sequences: list[_Sequence], table_width: int) -> Batch:
        query_counts = [sequence.queries for sequence in sequences]
        q = self._random.normal(sum(query_counts), self._spec.num_heads, self._spec.head_dim)
        q[..., 0] = _QUERY_MARK
        page_table = q.new_full((len(sequences), table_width), _NO_PAGE, dtype=torch.int32)
        for index, sequence in enumerate(sequences):
            if sequence.pages:
                page_table[index, : sequence.places[-1]] = _FILLER_PAGE
                page_table[index, sequence.places] = self._int32(sequence.pages)
        return Batch(
            q=q,
            page_table=page_table,
            seq_lens=self._int32([each.length + self._filler_keys(each) for each in sequences]),
            cu_seqlens_q=self._int32([0, *accumulate(query_counts)]),
        )

    def _int32(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def _reference(
        self, sequences: list[_Sequence], q: Tensor, k_cache: Tensor, v_cache: Tensor, rows: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the expected `rows` and their log-sum-exp. The filler keys are left out."""
        # For each query: its sequence, and the random keys up to and including its own.
        queries = [
            (sequence, sequence.length - later_queries)
            for sequence in sequences
            for later_queries in reversed(range(sequence.queries))
        ]
        outputs, lses = [], []
        for row in rows.tolist():
            sequence, num_keys = queries[row]
            out, lse = attention.reference_with_lse(
                q[row : row + 1],
                k_cache,
                v_cache,
                page_table=self._int32(sequence.pages)[None],
                seq_lens=torch.tensor([num_keys], device="cpu"),
                cu_seqlens_q=torch.arange(2, device="cpu"),
                window=num_keys - self._keys_before_window(sequence, num_keys),
                **self._buffers,
            )
            outputs.append(out)
            lses.append(lse)
        return torch.cat(outputs), torch.cat(lses)

    def _keys_before_window(self, sequence: _Sequence, num_keys: int) -> int:
        """Return how many of a query's `num_keys` random keys are too old for it to see."""
        spec = self._spec
        if spec.window is None:
            return 0
        window_start = num_keys + self._filler_keys(sequence) - spec.window
        page_starts = [place * spec.page_size for place in sequence.places]
        return sum(min(max(window_start - start, 0), spec.page_size) for start in page_starts)


def _compare_lse(bucket: Bucket, lse: Tensor, expected: Tensor) -> None:
    error = (lse - expected).abs().max().item()
    # Written so that an error of NaN fails too.
    if not error <= _LSE_TOLERANCE:
        raise TrialError(
            f"for {bucket} its log-sum-exp is off by {error:.2g} from the reference, "
            f"where {_LSE_TOLERANCE} is allowed"
        )
