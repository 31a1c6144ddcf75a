"""The plan of batch-invariant attention. `kernels/segments.py` says why its bits are the same."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from glowplug._util.integers import ceil_div
from glowplug.backends.base import Refusal, Route
from glowplug.backends.choices import Choice, Contest
from glowplug.backends.triton.attention import TritonAttention, cache_strides
from glowplug.backends.triton.base import aligned
from glowplug.backends.triton.kernels.segments import MERGE_SEGMENTS, SEGMENT_ATTENTION
from glowplug.backends.triton.splits import MAX_SPLITS
from glowplug.backends.triton.tables import Table
from glowplug.jit.binary import Binary
from glowplug.jit.dependent import has_dependent_launch
from glowplug.jit.runtime import Runtime
from glowplug.ops import AttentionSpec
from glowplug.ops.base import Buffers
from glowplug.ops.limits import Limits

# None of the numbers here is measured.

# Shorter segments would give decode more programs. But prefill fills its pipeline again for each.
SEGMENT_KEYS = 512
# One tile serves decode and prefill. It holds two accumulators, so some layers need a short one.
_TILE_ROWS = 64
_SHORT_TILE_ROWS = 32
_WARPS = 4
# A batch whose stored segments would take more than this is not split.
_MAX_SCRATCH_BYTES = 64 * 2**20
# Beside its HEAD_DIM sums, a stored segment has a total and a peak.
_STATS = 2


class _Split(NamedTuple):
    """The grid's splits, and the kernels' `split_rows` and `max_segments`."""

    splits: int
    rows: int
    max_segments: int


_NO_SPLIT = _Split(splits=1, rows=0, max_segments=0)


class InvariantAttention(TritonAttention):
    """Runs every call on one binary. It shares its checks and its cache write with the base."""

    batch_invariant = True

    def __init__(self, spec: AttentionSpec, runtime: Runtime, table: Table) -> None:
        super().__init__(spec, runtime, table)
        variant = self._decode_variant
        # `mma.sync` takes a widened FP8 cache from registers.
        lacks_registers = self._wide_head or (spec.fp8_cache and not self._has_tall_mma)
        self._tile_rows = _SHORT_TILE_ROWS if lacks_registers else _TILE_ROWS
        warps = _WARPS
        if not self._uses_table:
            self._tile_rows, warps = variant.block_m, 2 * _WARPS
        self._wanted_programs = variant.programs_per_sm * runtime.target.sm_count
        uses_tall_mma = self._has_tall_mma and not self._wide_head
        shared: dict[str, Any] = {
            "lens_ptr": torch.int32,
            "starts_ptr": torch.int32,
            "v_scale_ptr": self._cache_scale_dtype,
            "sinks_ptr": torch.float32 if spec.sinks else None,
            "partial_ptr": torch.float32,
            "stats_ptr": torch.float32,
            "out_ptr": spec.dtype,
            "lse_ptr": torch.float32,
            "GROUP": spec.group_size,
            "HEAD_DIM": spec.head_dim,
            "SEGMENT_KEYS": SEGMENT_KEYS,
            "BLOCK_D": self._block_d,
            "PDL": has_dependent_launch(runtime),
            "all_registers": True,
        }
        self._attention = SEGMENT_ATTENTION[self._cache_dtype.itemsize].binary(
            **shared,
            q_ptr=spec.dtype,
            k_ptr=self._cache_dtype,
            v_ptr=self._cache_dtype,
            table_ptr=torch.int32,
            k_scale_ptr=self._cache_scale_dtype,
            lookahead_ptr=torch.int32 if spec.bidirectional else None,
            PAGE_SIZE=spec.page_size,
            WINDOWED=spec.window is not None,
            SOFTCAP=spec.softcap is not None,
            SHARE_FP8=spec.fp8_cache and not uses_tall_mma,
            BLOCK_M=self._tile_rows,
            BLOCK_N=variant.block_n,
            warps=warps,
            stages=variant.stages,
        )
        self._merge = MERGE_SEGMENTS.binary(**shared, warps=1)
        method = f"{self._tile_rows}-row tiles, keys in fixed segments of {SEGMENT_KEYS}"
        self.routes = (Route(1, None, activations="a16", method=method),)

    def binaries(self, limits: Limits) -> list[Binary]:
        return [self.writer, self._attention, self._merge]

    def scratch_bytes(self, limits: Limits) -> int:
        return _MAX_SCRATCH_BYTES

    def contests(self, limits: Limits) -> Sequence[Contest]:
        """Another tile would add in another order, so there is nothing to tune."""
        return ()

    def with_choices(self, choices: Sequence[Choice]) -> Self:
        raise Refusal("batch-invariant attention has one tile")

    def _choose_split(self, num_seqs: int, longest: int, window: int, max_keys: int) -> _Split:
        """Share out the segments if the batch has few rows. That changes no bit of the result."""
        spec = self.spec
        rows = longest * spec.group_size
        programs = num_seqs * spec.num_kv_heads
        # The keys that a sequence's queries see may start in the middle of a segment.
        in_window = ceil_div(window + longest - 2, SEGMENT_KEYS) + 1
        max_segments = min(in_window, ceil_div(max_keys, SEGMENT_KEYS))
        splits = min(max_segments, self._wanted_programs // programs, MAX_SPLITS)
        values = programs * rows * max_segments * (spec.head_dim + _STATS)
        fits = rows <= self._tile_rows and values * torch.float32.itemsize <= _MAX_SCRATCH_BYTES
        return _Split(splits, rows, max_segments) if fits and splits > 1 else _NO_SPLIT

    def run_unmerged(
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
        out: Tensor | None = None,
        lse: Tensor | None = None,
    ) -> tuple[Tensor, None]:
        """As in the base class, but nothing is left for the caller to merge."""
        spec = self.spec
        stride_page, stride_slot, stride_head = cache_strides(k_cache, v_cache)
        q = aligned(q)
        stride_q_token, stride_q_head, _ = q.stride()
        if page_table.stride(1) != 1:
            page_table = page_table.contiguous()
        tokens = q.shape[0]
        kv_heads = spec.num_kv_heads
        num_seqs, pages_per_seq = page_table.shape
        max_keys, window = self.key_limits(pages_per_seq)
        seq_lens = seq_lens.contiguous()
        has_lookahead = lookahead is not None
        if lookahead is not None:
            split = _NO_SPLIT
            lookahead = lookahead.contiguous()
        else:
            split = self._choose_split(num_seqs, min(max_query_len, tokens), window, max_keys)
            # A lookahead that is not read still needs a tensor of its dtype.
            lookahead = seq_lens if spec.bidirectional else None

        if out is None:
            out = q.new_empty(q.shape)
        # With no split, the kernel stores no segment but still needs the pointers.
        parts = max(1, num_seqs * kv_heads * split.rows * split.max_segments)
        partial = q.new_empty((parts, spec.head_dim), dtype=torch.float32)
        stats = partial.new_empty((parts, _STATS))
        # All arguments of the merge. Attention takes the same, in the middle of its own.
        batch = (
            tokens,
            kv_heads,
            max_keys,
            window,
            split.rows,
            split.max_segments,
            seq_lens,
            cu_seqlens_q.contiguous(),
            buffers.get("v_scale"),
            buffers.get("sinks"),
            partial,
            stats,
            out,
            stats if lse is None else lse,
            0 if lse is None else 1,  # store_lse
        )
        # Each sequence may end in one tile that is not full. One more item clears the padding.
        items = tokens * spec.group_size // self._tile_rows + num_seqs + 1
        self.runtime.launch(
            self._attention,
            (items * kv_heads, split.splits, 1),
            q,
            k_cache,
            v_cache,
            page_table,
            buffers.get("k_scale"),
            lookahead,
            int(has_lookahead),
            *batch,
            num_seqs,
            k_cache.shape[0],  # num_pages
            self.score_scale,
            self.softcap,
            stride_q_token,
            stride_q_head,
            stride_page,
            stride_slot,
            stride_head,
            page_table.stride(0),
        )
        if split.splits > 1:
            self.runtime.launch(self._merge, (num_seqs * kv_heads, split.rows, 1), *batch)
        return out, None
