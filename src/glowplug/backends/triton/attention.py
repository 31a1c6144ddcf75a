"""The attention plan and launcher."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from glowplug._util.checks import MAX_COUNT, dtype_name
from glowplug.backends.base import Buffers, Refusal, Route
from glowplug.backends.triton.base import VECTOR, TritonPlan, aligned, index_words, is_aligned
from glowplug.backends.triton.kernels.attention import ATTENTION, MERGE_SPLITS
from glowplug.backends.triton.kernels.kv_cache import WRITE_KV
from glowplug.backends.triton.tables import Table, Variant
from glowplug.formats.base import ceil_div
from glowplug.jit.binary import Binary
from glowplug.jit.runtime import Runtime
from glowplug.ops import AttentionSpec
from glowplug.ops.limits import Limits

MAX_HEAD_DIM = 256
MAX_PAGE_SIZE = 256
MAX_SPLITS = 64
_MAX_DECODE_ROWS = 32
# Speculative decoding verifies a few tokens at once, and still needs its keys split.
_VERIFY_TOKENS = 8
# An unmeasured default: a split of fewer keys would spend its time filling the pipeline.
_MIN_SPLIT_KEYS = 256
_WRITE_BLOCK = 1024


def _power_of_two(size: int) -> int:
    """Round up to a size that a tensor-core tile can have."""
    return max(16, 1 << (size - 1).bit_length())


def _cache_strides(k_cache: Tensor, v_cache: Tensor) -> tuple[int, ...]:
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


class TritonAttention(TritonPlan[AttentionSpec]):
    def __init__(self, spec: AttentionSpec, runtime: Runtime, table: Table) -> None:
        super().__init__(spec, runtime, table)
        assert spec.kv_dtype is not None
        self._cache_dtype = spec.kv_dtype
        self._refuse_unsupported()
        scale = torch.float32 if spec.fp8_cache else None
        self._scale_pointers = {"k_scale_ptr": scale, "v_scale_ptr": scale}
        self._block_d = _power_of_two(spec.head_dim)
        lists = table.sections["attention"].lists
        decode, self._tall = (
            next(v for v in variants if v.up_to is None or spec.head_dim <= v.up_to)
            for variants in (lists["decode"], lists["prefill"])
        )
        # These instructions take 64 rows or more, and keys and values from shared memory.
        self._has_tall_mma = runtime.target.arch in (90, 100, 103, 110)
        if spec.fp8_cache and self._block_d > 128:
            # Widening the cache takes the registers that a taller tile would need.
            if not self._has_tall_mma:
                self._tall = replace(self._tall, block_m=32, block_n=32, warps=4)
            elif runtime.target.arch != 90:
                # SM100 and its kin spill above 64 rows. Hopper holds the full tile.
                self._tall = replace(self._tall, block_m=min(self._tall.block_m, 64))
        rows = max(decode.block_m, min(_power_of_two(spec.group_size), _MAX_DECODE_ROWS))
        # Sequences with at most this many new tokens take the decode kernel.
        self._decode_len = rows // spec.group_size
        self._decode = self._attention(replace(decode, block_m=rows), torch.float32)
        # A batch whose sequences all have at most `split_len` takes a taller tile of that kernel.
        tallest = 64 if self._block_d <= 128 else 32
        rows = max(rows, min(_power_of_two(_VERIFY_TOKENS * spec.group_size), tallest))
        self.split_len = rows // spec.group_size
        self._verify = self._attention(replace(decode, block_m=rows), torch.float32)
        self._prefill = self._attention(self._tall, None)
        self._merge = MERGE_SPLITS.binary(
            partial_ptr=torch.float32,
            lse_ptr=torch.float32,
            out_ptr=spec.dtype,
            starts_ptr=torch.int32,
            GROUP=spec.group_size,
            HEAD_DIM=spec.head_dim,
            MAX_SPLITS=MAX_SPLITS,
            BLOCK_D=self._block_d,
            warps=4 if self._block_d <= 128 else 8,
        )
        self.writer = WRITE_KV[self._cache_dtype.itemsize].binary(
            **dict.fromkeys(("k_ptr", "v_ptr"), spec.dtype),
            **dict.fromkeys(("k_cache_ptr", "v_cache_ptr"), self._cache_dtype),
            **self._scale_pointers,
            slots_ptr=torch.int32,
            HEAD_DIM=spec.head_dim,
            PAGE_SIZE=spec.page_size,
            BLOCK=_WRITE_BLOCK,
            warps=4,
        )
        self._programs = decode.programs_per_sm * runtime.target.sm_count
        self._scale = spec.softmax_scale * math.log2(math.e)
        routes = (
            Route(1, self._decode_len, "a16", "decode, keys split across SMs"),
            Route(self._decode_len + 1, self.split_len, "a16", f"the same, in {rows}-row tiles"),
            Route(self.split_len + 1, None, "a16", f"prefill, {self._tall.block_m}-row tiles"),
        )
        self.routes = tuple(
            r for r in routes if r.max_tokens is None or r.min_tokens <= r.max_tokens
        )

    def _refuse_unsupported(self) -> None:
        spec = self.spec
        if spec.kv_dtype != spec.dtype and not spec.fp8_cache:
            raise Refusal(
                f"Triton needs a cache in FP8 or the queries' {dtype_name(spec.dtype)}; "
                f"it is {dtype_name(self._cache_dtype)}"
            )
        multiple = 2 * VECTOR // self._cache_dtype.itemsize
        if spec.head_dim % multiple or spec.head_dim > MAX_HEAD_DIM:
            raise Refusal(
                f"Triton needs a head size that is a multiple of {multiple} and at most "
                f"{MAX_HEAD_DIM}; it is {spec.head_dim}"
            )
        if spec.page_size > MAX_PAGE_SIZE:
            raise Refusal(
                f"Triton needs pages of at most {MAX_PAGE_SIZE}; they are {spec.page_size}"
            )

    def _attention(self, variant: Variant, partial: torch.dtype | None) -> Binary:
        spec = self.spec
        return ATTENTION[self._cache_dtype.itemsize].binary(
            **dict.fromkeys(("q_ptr", "out_ptr"), spec.dtype),
            **dict.fromkeys(("k_ptr", "v_ptr"), self._cache_dtype),
            **self._scale_pointers,
            sinks_ptr=torch.float32 if spec.sinks else None,
            WINDOWED=spec.window is not None,
            SOFTCAP=spec.softcap is not None,
            SHARE_FP8=spec.fp8_cache and not (self._has_tall_mma and variant.block_m >= 64),
            **dict.fromkeys(("table_ptr", "lens_ptr", "starts_ptr"), torch.int32),
            partial_ptr=partial,
            lse_ptr=partial,
            GROUP=spec.group_size,
            HEAD_DIM=spec.head_dim,
            PAGE_SIZE=spec.page_size,
            BLOCK_M=variant.block_m,
            BLOCK_N=variant.block_n,
            BLOCK_D=self._block_d,
            warps=variant.warps,
            stages=variant.stages,
            all_registers=partial is None and self._block_d > 128,
        )

    def binaries(self, limits: Limits) -> list[Binary]:
        binaries = [self.writer]
        if self._decode_len:
            binaries += [self._decode, self._merge]
        if min(limits.tokens, self.split_len) > self._decode_len:
            binaries += [self._verify, self._merge]
        if limits.tokens > self.split_len:
            binaries.append(self._prefill)
        return binaries

    def _splits(self, num_seqs: int, max_keys: int) -> int:
        wanted = self._programs // (num_seqs * self.spec.num_kv_heads)
        return max(1, min(wanted, max_keys // _MIN_SPLIT_KEYS, MAX_SPLITS))

    def scratch_bytes(self, limits: Limits) -> int:
        # Splits never make more programs than `_programs`, and each writes its rows once.
        rows = self._programs * self.split_len * self.spec.group_size
        return 4 * rows * (self.spec.head_dim + 1)

    def write(
        self,
        buffers: Buffers,
        k: Tensor,
        v: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        slots: Tensor,
    ) -> None:
        spec, strides = self.spec, _cache_strides(k_cache, v_cache)
        k, v = aligned(k), aligned(v)
        words, stride_slots = index_words(slots)
        grid = k.shape[0], ceil_div(spec.num_kv_heads * spec.head_dim, _WRITE_BLOCK), 1
        self.runtime.launch(
            self.writer, grid, k, v, k_cache, v_cache, words,
            buffers.get("k_scale"), buffers.get("v_scale"),
            k_cache.shape[0] * spec.page_size, spec.num_kv_heads, stride_slots,
            *k.stride()[:2], *v.stride()[:2], *strides,
        )  # fmt: skip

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
        spec, launch = self.spec, self.runtime.launch
        cache_strides = _cache_strides(k_cache, v_cache)
        q = aligned(q)
        if page_table.stride(1) != 1:
            page_table = page_table.contiguous()
        tokens, (seqs, width), heads = q.shape[0], page_table.shape, spec.num_kv_heads
        max_keys = min(width * spec.page_size, MAX_COUNT)
        longest = min(max_query_len, tokens)
        window = min(spec.window or max_keys, max_keys)
        has_prefill = longest > self.split_len
        verifies = self._decode_len < longest <= self.split_len
        decode_rows = (longest if verifies else min(longest, self._decode_len)) * spec.group_size
        # A mixed batch launches both kernels, and each skips the other's sequences.
        if has_prefill and seqs == 1:
            decode_rows = 0
        out = q.new_empty(q.shape)
        starts = cu_seqlens_q.contiguous()
        shared = (
            page_table, seq_lens.contiguous(), starts,
            buffers.get("k_scale"), buffers.get("v_scale"), buffers.get("sinks"),
            tokens, seqs, heads, k_cache.shape[0], max_keys, decode_rows, window,
            self._scale, spec.softcap or 0.0,
            *q.stride()[:2], *cache_strides, page_table.stride(0),
        )  # fmt: skip
        if has_prefill:
            items = tokens * spec.group_size // self._tall.block_m + seqs
            grid = (items + 1) * heads, 1, 1
            launch(self._prefill, grid, q, k_cache, v_cache, out, None, None, *shared)
        if decode_rows:
            splits = self._splits(seqs, window)
            parts = seqs * heads * decode_rows * splits if splits > 1 else 1
            partial = q.new_empty((parts, spec.head_dim), dtype=torch.float32)
            lse = partial.new_empty((parts,))
            grid = (seqs + 1) * heads, splits, 1
            binary = self._verify if verifies else self._decode
            launch(binary, grid, q, k_cache, v_cache, out, partial, lse, *shared)
            if splits > 1:
                grid = seqs * heads, decode_rows, 1
                launch(self._merge, grid, partial, lse, out, starts, tokens, heads, splits)
        return out
