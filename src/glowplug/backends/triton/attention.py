"""The attention plan and launcher.

One kernel is built three ways, which are chosen by a sequence's number of new tokens:

    decode    the fewest: one short tile per sequence, with its keys split across SMs
    verify    up to `split_len`: the same in a taller tile, for speculative decoding
    prefill   more than that: tall tiles, and no split

A `bidirectional` layer has a second prefill binary, which alone runs a call that has a lookahead.

A tile's rows are (token, query head) pairs of one KV head, so a token takes `group_size` of them.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from glowplug._util.checks import MAX_COUNT, dtype_name
from glowplug._util.integers import ceil_div, next_power_of_two
from glowplug.backends.base import Refusal, Route
from glowplug.backends.choices import Contest
from glowplug.backends.triton.base import (
    HOPPER,
    TCGEN05_ARCHS,
    TritonPlan,
    aligned,
    index_words,
    is_aligned,
)
from glowplug.backends.triton.kernels.attention import ATTENTION
from glowplug.backends.triton.kernels.kv_cache import WRITE_KV
from glowplug.backends.triton.splits import LONG_KEYS, SHORT_KEYS, KeySplitter, Splits
from glowplug.backends.triton.tables import Table, Variant, variant_at
from glowplug.backends.triton.widest_heads import LARGEST_TABLE_HEAD, widest_head_tiles
from glowplug.jit.binary import POINTER_ALIGNMENT, Binary
from glowplug.jit.dependent import has_dependent_launch
from glowplug.jit.runtime import Runtime
from glowplug.ops import AttentionSpec
from glowplug.ops.base import Buffers
from glowplug.ops.limits import Limits

MAX_HEAD_DIM = 512
MAX_PAGE_SIZE = 256
_MAX_DECODE_ROWS = 32
# Speculative decoding verifies a few tokens at once, and still needs its keys split.
_VERIFY_TOKENS = 8
_WRITE_BLOCK = 1024
# A tensor-core tile has at least this size on each side.
_MIN_TILE = 16
# Above this head size, the accumulator leaves few registers for anything else.
_WIDE_HEAD = 128
# `wgmma` and `tcgen05` take at least this many rows.
_TALL_MMA_ROWS = 64


def _tile_size(size: int) -> int:
    """Round up to a size that a tensor-core tile can have: a power of two."""
    return max(_MIN_TILE, next_power_of_two(size))


def cache_strides(k_cache: Tensor, v_cache: Tensor) -> tuple[int, ...]:
    """Return the strides of a page, a slot and a head. Raise if the kernels cannot take them."""
    strides = k_cache.stride()
    if strides != v_cache.stride() or not is_aligned(k_cache) or not is_aligned(v_cache):
        raise ValueError(
            "Triton needs k_cache and v_cache to have equal strides and contiguous heads that "
            f"start on 16-byte boundaries; got strides {strides} and {v_cache.stride()}, "
            f"storage offsets {k_cache.storage_offset()} and {v_cache.storage_offset()}"
        )
    if strides[1] * MAX_PAGE_SIZE > MAX_COUNT:
        raise ValueError(f"Triton needs the slots of a page closer than {strides[1]} values apart")
    return strides[:3]


def refuse_unsupported(spec: AttentionSpec) -> None:
    """Raise `Refusal` unless the kernels can read and write this layer's cache."""
    assert spec.kv_dtype is not None
    if spec.kv_dtype != spec.dtype and not spec.fp8_cache:
        raise Refusal(
            f"Triton needs a cache in FP8 or the queries' {dtype_name(spec.dtype)}; "
            f"it is {dtype_name(spec.kv_dtype)}"
        )
    multiple = POINTER_ALIGNMENT // spec.kv_dtype.itemsize
    if spec.head_dim % multiple or spec.head_dim > MAX_HEAD_DIM:
        raise Refusal(
            f"Triton needs a head size that is a multiple of {multiple} and at most "
            f"{MAX_HEAD_DIM}; it is {spec.head_dim}"
        )
    if spec.page_size > MAX_PAGE_SIZE:
        raise Refusal(f"Triton needs pages of at most {MAX_PAGE_SIZE}; they are {spec.page_size}")


class TritonAttention(TritonPlan[AttentionSpec]):
    """Paged attention, and the write to its cache.

    Attributes:
        split_len: The most new tokens of a sequence whose keys can be split across SMs.
        writer: The binary that `write` launches.
        decode_binary: The binary for sequences with the fewest new tokens.
        splitter: Merges what `run_unmerged` leaves.
        score_scale, softcap: The kernels' `scale` and `softcap`.
    """

    # A fused block's kernels may write the cache in place of `write`.
    uses_triton_write = True
    takes_lookahead = True

    def __init__(self, spec: AttentionSpec, runtime: Runtime, table: Table) -> None:
        super().__init__(spec, runtime, table)
        assert spec.kv_dtype is not None
        self._cache_dtype = spec.kv_dtype
        refuse_unsupported(spec)
        self._cache_scale_dtype = torch.float32 if spec.fp8_cache else None
        self._block_d = _tile_size(spec.head_dim)
        self._wide_head = self._block_d > _WIDE_HEAD
        # These instructions take keys and values from shared memory.
        self._has_tall_mma = runtime.target.arch in (HOPPER, *TCGEN05_ARCHS)
        # The kernel keeps scores in base 2.
        self.score_scale = spec.softmax_scale * math.log2(math.e)
        self.softcap = 0.0 if spec.softcap is None else spec.softcap

        self._uses_table = spec.head_dim <= LARGEST_TABLE_HEAD
        if self._uses_table:
            lists = table.sections["attention"].lists
            decode = verify = variant_at(lists["decode"], spec.head_dim)
            prefill = self._fit_prefill(variant_at(lists["prefill"], spec.head_dim))
        else:
            decode, verify, prefill = widest_head_tiles(spec, runtime.target.arch)
        self._decode_variant = decode
        decode_rows = max(decode.block_m, min(_tile_size(spec.group_size), _MAX_DECODE_ROWS))
        most_verify_rows = 32 if self._wide_head else 64
        verify_rows = min(_tile_size(_VERIFY_TOKENS * spec.group_size), most_verify_rows)
        verify_rows = max(verify_rows, decode_rows)
        # The most new tokens that fit in each tile. With a very large group, that may be none.
        self._decode_len = decode_rows // spec.group_size
        self.split_len = verify_rows // spec.group_size
        self._prefill_rows = prefill.block_m

        self.splitter = KeySplitter(spec, runtime, decode.programs_per_sm)
        self.decode_binary = self._attention_binary(
            replace(decode, block_m=decode_rows), split_kv=True
        )
        self._verify = self._attention_binary(replace(verify, block_m=verify_rows), split_kv=True)
        self._prefill = self._attention_binary(prefill, split_kv=False)
        self._prefill_with_lookahead = self._attention_binary(
            prefill, split_kv=False, lookahead=True
        )
        self.writer = self._write_binary()
        self.routes = self._routes(verify_rows)
        # Stands in for a log-sum-exp that is not stored. It is empty, and so holds no memory. The
        # first call makes it, since planning must not start CUDA.
        self._no_lse: Tensor | None = None

    def _fit_prefill(self, variant: Variant) -> Variant:
        """Shorten the tile for wide heads in FP8, where widening the cache takes many registers."""
        if not (self.spec.fp8_cache and self._wide_head):
            return variant
        arch = self.runtime.target.arch
        if arch == HOPPER:
            # Hopper holds the full tile without spilling, unless the keys must turn into bf16.
            return variant if self.spec.dtype == torch.float16 else replace(variant, block_n=16)
        if arch in TCGEN05_ARCHS:
            return replace(variant, block_m=min(variant.block_m, _TALL_MMA_ROWS))
        return replace(variant, block_m=32, block_n=32, warps=4)

    def _attention_binary(
        self, variant: Variant, *, split_kv: bool, lookahead: bool = False
    ) -> Binary:
        spec = self.spec
        partial_dtype = torch.float32 if split_kv else None
        uses_tall_mma = self._has_tall_mma and variant.block_m >= _TALL_MMA_ROWS
        return ATTENTION[self._cache_dtype.itemsize].binary(
            q_ptr=spec.dtype,
            k_ptr=self._cache_dtype,
            v_ptr=self._cache_dtype,
            out_ptr=spec.dtype,
            partial_ptr=partial_dtype,
            lse_ptr=partial_dtype,
            out_lse_ptr=torch.float32,
            table_ptr=torch.int32,
            lens_ptr=torch.int32,
            starts_ptr=torch.int32,
            k_scale_ptr=self._cache_scale_dtype,
            v_scale_ptr=self._cache_scale_dtype,
            sinks_ptr=torch.float32 if spec.sinks else None,
            lookahead_ptr=torch.int32 if lookahead else None,
            GROUP=spec.group_size,
            HEAD_DIM=spec.head_dim,
            PAGE_SIZE=spec.page_size,
            WINDOWED=spec.window is not None,
            SOFTCAP=spec.softcap is not None,
            SHARE_FP8=spec.fp8_cache and not uses_tall_mma,
            SHORT_KEYS=SHORT_KEYS,
            LONG_KEYS=LONG_KEYS,
            BLOCK_M=variant.block_m,
            BLOCK_N=variant.block_n,
            BLOCK_D=self._block_d,
            PDL=has_dependent_launch(self.runtime),
            warps=variant.warps,
            stages=variant.stages,
            # Shared memory leaves an SM room for only one program of the widest heads.
            all_registers=(self._wide_head and not split_kv) or not self._uses_table,
        )

    def _write_binary(self) -> Binary:
        return WRITE_KV[self._cache_dtype.itemsize].binary(
            k_ptr=self.spec.dtype,
            v_ptr=self.spec.dtype,
            k_cache_ptr=self._cache_dtype,
            v_cache_ptr=self._cache_dtype,
            slots_ptr=torch.int32,
            k_scale_ptr=self._cache_scale_dtype,
            v_scale_ptr=self._cache_scale_dtype,
            HEAD_DIM=self.spec.head_dim,
            PAGE_SIZE=self.spec.page_size,
            BLOCK=_WRITE_BLOCK,
            PDL=has_dependent_launch(self.runtime),
            warps=4,
        )

    def _routes(self, verify_rows: int) -> tuple[Route, ...]:
        routes = []
        if self._decode_len > 0:
            routes.append(
                Route(
                    1, self._decode_len, activations="a16", method="decode, keys split across SMs"
                )
            )
        if self.split_len > self._decode_len:
            method = f"the same, in {verify_rows}-row tiles"
            routes.append(
                Route(self._decode_len + 1, self.split_len, activations="a16", method=method)
            )
        method = f"prefill, {self._prefill_rows}-row tiles"
        routes.append(Route(self.split_len + 1, None, activations="a16", method=method))
        return tuple(routes)

    def binaries(self, limits: Limits) -> list[Binary]:
        binaries = [self.writer]
        if self._decode_len > 0:
            binaries += [self.decode_binary, self.splitter.binary]
        if min(limits.tokens, self.split_len) > self._decode_len:
            binaries += [self._verify, self.splitter.binary]
        if limits.tokens > self.split_len:
            binaries.append(self._prefill)
        if self.spec.bidirectional and limits.tokens > 1:
            binaries.append(self._prefill_with_lookahead)
        return binaries

    def contests(self, limits: Limits) -> Sequence[Contest]:
        """The widest heads have too few tiles that fit to be worth tuning."""
        return super().contests(limits) if self._uses_table else ()

    def scratch_bytes(self, limits: Limits) -> int:
        return self.splitter.scratch_bytes(self.split_len * self.spec.group_size)

    def write(
        self,
        buffers: Buffers,
        k: Tensor,
        v: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        slots: Tensor,
    ) -> None:
        """Copy `k, v: [tokens, num_kv_heads, head_dim]` into `slots: [tokens]` of the caches."""
        spec = self.spec
        layout = cache_strides(k_cache, v_cache)
        k = aligned(k)
        v = aligned(v)
        stride_k_token, stride_k_head, _ = k.stride()
        stride_v_token, stride_v_head, _ = v.stride()
        slot_words, stride_slots = index_words(slots)
        num_slots = k_cache.shape[0] * spec.page_size
        scales = buffers.get("k_scale"), buffers.get("v_scale")

        pointers = k, v, k_cache, v_cache, slot_words, *scales
        sizes = num_slots, spec.num_kv_heads
        strides = stride_slots, stride_k_token, stride_k_head, stride_v_token, stride_v_head
        grid = k.shape[0], ceil_div(spec.num_kv_heads * spec.head_dim, _WRITE_BLOCK), 1
        self.runtime.launch(self.writer, grid, *pointers, *sizes, *strides, *layout)

    def key_limits(self, pages_per_seq: int) -> tuple[int, int]:
        """Return the most keys that a sequence can hold, and the most that one query sees."""
        spec = self.spec
        max_keys = min(pages_per_seq * spec.page_size, MAX_COUNT)
        return max_keys, max_keys if spec.window is None else min(spec.window, max_keys)

    def _choose_decode(self, longest: int, num_seqs: int) -> tuple[Binary, int]:
        """Return the split-KV binary for a batch, and the most rows of a sequence that it takes.

        `longest` bounds a sequence's new tokens. With 0 rows, the binary need not be launched.
        """
        if longest <= self._decode_len:
            return self.decode_binary, longest * self.spec.group_size
        if longest <= self.split_len:
            return self._verify, longest * self.spec.group_size
        if num_seqs == 1:
            return self.decode_binary, 0
        # A mixed batch launches prefill too, and each kernel skips the other's sequences.
        return self.decode_binary, self._decode_len * self.spec.group_size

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
        lookahead: Tensor | None = None,
    ) -> Tensor:
        """q: [tokens, num_heads, head_dim] -> the same shape. See `PagedAttention.forward`."""
        out, pending = self.run_unmerged(
            buffers,
            q,
            k_cache,
            v_cache,
            page_table,
            seq_lens,
            cu_seqlens_q,
            max_query_len,
            lookahead,
        )
        if pending is not None:
            self.splitter.merge(out, pending)
        return out

    def run_into(self, out: Tensor, buffers: Buffers, *inputs: Any) -> None:
        _, pending = self.run_unmerged(buffers, *inputs, out=out)
        if pending is not None:
            self.splitter.merge(out, pending)

    def run_with_lse(
        self, buffers: Buffers, *inputs: Any, out: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the result of `run`, and its float32 log-sum-exp `[tokens, num_heads]`."""
        q = inputs[0]
        lse = q.new_empty((q.shape[0], self.spec.num_heads), dtype=torch.float32)
        out, pending = self.run_unmerged(buffers, *inputs, out=out, lse=lse)
        if pending is not None:
            self.splitter.merge(out, pending, lse)
        return out, lse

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
    ) -> tuple[Tensor, Splits | None]:
        """Run all but the merge. Return the result, and the splits that it still lacks, if any.

        Given `out`, the result goes there. Given `lse`, the log-sum-exp of the same rows does.
        """
        spec = self.spec
        launch = self.runtime.launch
        stride_page, stride_slot, stride_head = cache_strides(k_cache, v_cache)
        q = aligned(q)
        stride_q_token, stride_q_head, _ = q.stride()
        if page_table.stride(1) != 1:
            page_table = page_table.contiguous()
        seq_lens = seq_lens.contiguous()
        starts = cu_seqlens_q.contiguous()
        tokens = q.shape[0]
        kv_heads = spec.num_kv_heads
        num_seqs, pages_per_seq = page_table.shape
        max_keys, window = self.key_limits(pages_per_seq)
        longest = min(max_query_len, tokens)
        decode_binary, decode_rows = self._choose_decode(longest, num_seqs)
        prefill_binary = self._prefill if longest > self.split_len else None
        if lookahead is not None and longest > 1:
            lookahead = lookahead.contiguous()
            prefill_binary, decode_rows = self._prefill_with_lookahead, 0
        else:
            # A sequence's only new token has no later one.
            lookahead = None

        if out is None:
            out = q.new_empty(q.shape)
        pending = None
        if decode_rows > 0:
            pending = self.splitter.allocate(seq_lens, starts, decode_rows, window)
        store_lse = 1
        if lse is None:
            store_lse = 0
            if self._no_lse is None:
                self._no_lse = q.new_empty((0,), dtype=torch.float32)
            lse = self._no_lse
        # The kernel's arguments after `lse_ptr`, which are the same for prefill and decode.
        batch = (
            lse,
            store_lse,
            page_table,
            seq_lens,
            starts,
            buffers.get("k_scale"),
            buffers.get("v_scale"),
            buffers.get("sinks"),
            lookahead,
            tokens,
            num_seqs,
            kv_heads,
            k_cache.shape[0],  # num_pages
            max_keys,
            decode_rows,
            window,
            0 if pending is None else pending.short_splits,
            self.score_scale,
            self.softcap,
            stride_q_token,
            stride_q_head,
            stride_page,
            stride_slot,
            stride_head,
            page_table.stride(0),
        )
        # Each grid has one more item than its work needs, which clears the rows of padding tokens.
        if prefill_binary is not None:
            # Each sequence may end in one tile that is not full.
            row_tiles = tokens * spec.group_size // self._prefill_rows + num_seqs
            grid = (row_tiles + 1) * kv_heads, 1, 1
            launch(prefill_binary, grid, q, k_cache, v_cache, out, None, None, *batch)
        if pending is None:
            return out, None
        grid = (num_seqs + 1) * kv_heads, pending.splits, 1
        launch(decode_binary, grid, q, k_cache, v_cache, out, pending.partial, pending.lse, *batch)
        return out, pending if pending.splits > 1 else None
