"""The plan and launcher of latent attention (MLA).

One kernel is built three ways, which are chosen by a sequence's number of new tokens:

    decode    one: tiles that fit its heads, with its keys split across SMs
    verify    up to `SPLIT_LEN`: the same in taller tiles, for speculative decoding
    prefill   more than that: tall tiles, and no split
"""

import math
from typing import Any

import torch
from torch import Tensor

from glowplug._util.checks import MAX_COUNT, dtype_name
from glowplug._util.integers import ceil_div, next_power_of_two
from glowplug.backends.base import Refusal, Route
from glowplug.backends.triton.attention import MAX_PAGE_SIZE
from glowplug.backends.triton.base import TritonPlan, aligned, index_words, is_aligned
from glowplug.backends.triton.kernels.latent_attention import LATENT_ATTENTION, WRITE_LATENT
from glowplug.backends.triton.latent_tiles import LatentTile, LatentTiles, choose_tiles
from glowplug.backends.triton.splits import LONG_KEYS, MAX_SPLITS, SHORT_KEYS, KeySplitter, Splits
from glowplug.backends.triton.tables import Table
from glowplug.jit.binary import POINTER_ALIGNMENT, Binary
from glowplug.jit.dependent import has_dependent_launch
from glowplug.jit.runtime import Runtime
from glowplug.ops import AttentionSpec, LatentAttentionSpec
from glowplug.ops.base import Buffers
from glowplug.ops.limits import Limits

# A wider entry leaves too little of SM120's shared memory for a pipeline.
MAX_LATENT_DIM = 512
MAX_ROPE_DIM = 64
# The most new tokens of a sequence whose keys are split.
SPLIT_LEN = 8
# A tensor-core tile has at least this size on each side.
_MIN_TILE = 16


def _refuse_unsupported(spec: LatentAttentionSpec) -> None:
    assert spec.kv_dtype is not None
    if spec.kv_dtype != spec.dtype and not spec.fp8_cache:
        raise Refusal(
            f"Triton needs a cache in FP8 or the queries' {dtype_name(spec.dtype)}; "
            f"it is {dtype_name(spec.kv_dtype)}"
        )
    multiple = POINTER_ALIGNMENT // spec.kv_dtype.itemsize
    for name, size, most in (
        ("latent_dim", spec.latent_dim, MAX_LATENT_DIM),
        ("rope_dim", spec.rope_dim, MAX_ROPE_DIM),
    ):
        if size % multiple or size > most:
            raise Refusal(
                f"Triton needs a {name} that is a multiple of {multiple} and at most {most}; "
                f"it is {size}"
            )
    if spec.page_size > MAX_PAGE_SIZE:
        raise Refusal(f"Triton needs pages of at most {MAX_PAGE_SIZE}; they are {spec.page_size}")


def _page_stride(cache: Tensor) -> int:
    """Return the stride of the pages. Raise if the kernels cannot read the cache."""
    _, page_size, width = cache.shape
    stride_page, stride_slot, _ = cache.stride()
    if not is_aligned(cache) or (page_size > 1 and stride_slot != width):
        raise ValueError(
            "Triton needs a cache whose pages are contiguous and start on 16-byte boundaries; "
            f"got strides {cache.stride()} and storage offset {cache.storage_offset()}"
        )
    return stride_page


class TritonLatentAttention(TritonPlan[LatentAttentionSpec]):
    """Latent attention, and the write to its cache. `tiles` replaces those of `choose_tiles`."""

    def __init__(
        self,
        spec: LatentAttentionSpec,
        runtime: Runtime,
        table: Table,
        tiles: LatentTiles | None = None,
    ) -> None:
        super().__init__(spec, runtime, table)
        _refuse_unsupported(spec)
        assert spec.kv_dtype is not None
        self._itemsize = spec.kv_dtype.itemsize
        self.tiles = tiles or choose_tiles(spec, runtime.target)
        # The kernel keeps scores in base 2.
        self._score_scale = spec.scale * math.log2(math.e)
        # What both kernels are built with.
        self._cache_variant: dict[str, Any] = {
            "cache_ptr": spec.kv_dtype,
            "k_scale_ptr": torch.float32 if spec.fp8_cache else None,
            "LATENT_DIM": spec.latent_dim,
            "ROPE_DIM": spec.rope_dim,
            "PAGE_SIZE": spec.page_size,
            "BLOCK_L": max(_MIN_TILE, next_power_of_two(spec.latent_dim)),
            "BLOCK_R": max(_MIN_TILE, next_power_of_two(spec.rope_dim)),
            "PDL": has_dependent_launch(runtime),
        }
        self.writer = WRITE_LATENT[self._itemsize].binary(
            latent_ptr=spec.dtype,
            rope_ptr=spec.dtype,
            slots_ptr=torch.int32,
            **self._cache_variant,
            warps=2,
        )
        self._decode = self._attention_binary(self.tiles.decode, split_keys=True)
        self._verify = self._attention_binary(self.tiles.verify, split_keys=True)
        self._prefill = self._attention_binary(self.tiles.prefill, split_keys=False)
        # Splits are merged like those of plain attention with one KV head as wide as the latent.
        like_plain = AttentionSpec(spec.num_heads, 1, spec.latent_dim, dtype=spec.dtype)
        self._splitter = KeySplitter(like_plain, runtime, programs_per_sm=1)
        self.routes = (
            Route(1, 1, activations="a16", method="absorbed decode, keys split across SMs"),
            Route(
                2,
                SPLIT_LEN,
                activations="a16",
                method=f"the same, in {self.tiles.verify.rows}-row tiles",
            ),
            Route(
                SPLIT_LEN + 1,
                None,
                activations="a16",
                method=f"absorbed prefill, {self.tiles.prefill.rows}-row tiles",
            ),
        )

    def _attention_binary(self, tile: LatentTile, *, split_keys: bool) -> Binary:
        spec = self.spec
        partial_dtype = torch.float32 if split_keys else None
        return LATENT_ATTENTION[self._itemsize].binary(
            q_ptr=spec.dtype,
            out_ptr=spec.dtype,
            partial_ptr=partial_dtype,
            lse_ptr=partial_dtype,
            table_ptr=torch.int32,
            lens_ptr=torch.int32,
            starts_ptr=torch.int32,
            **self._cache_variant,
            HEADS=spec.num_heads,
            SHORT_KEYS=SHORT_KEYS,
            LONG_KEYS=LONG_KEYS,
            BLOCK_M=tile.rows,
            BLOCK_N=tile.keys,
            warps=tile.warps,
            stages=tile.stages,
            all_registers=True,
        )

    def binaries(self, limits: Limits) -> list[Binary]:
        binaries = [self.writer, self._decode, self._splitter.binary]
        if limits.tokens > 1:
            binaries.append(self._verify)
        if limits.tokens > SPLIT_LEN:
            binaries.append(self._prefill)
        return binaries

    def scratch_bytes(self, limits: Limits) -> int:
        # Splitting never makes more programs than there are SMs, and each writes its rows once.
        rows = self.runtime.target.sm_count * max(self.tiles.decode.rows, self.tiles.verify.rows)
        # A row is a partial result and its log-sum-exp.
        return rows * (self.spec.latent_dim + 1) * torch.float32.itemsize

    def write(
        self, buffers: Buffers, latent: Tensor, k_rope: Tensor, cache: Tensor, slots: Tensor
    ) -> None:
        stride_page = _page_stride(cache)
        latent, k_rope = aligned(latent), aligned(k_rope)
        slot_words, stride_slots = index_words(slots)
        pointers = latent, k_rope, cache, slot_words, buffers.get("k_scale")
        num_slots = cache.shape[0] * self.spec.page_size
        strides = stride_slots, latent.stride(0), k_rope.stride(0), stride_page
        self.runtime.launch(self.writer, (len(latent), 1, 1), *pointers, num_slots, *strides)

    def run(
        self,
        buffers: Buffers,
        q: Tensor,
        cache: Tensor,
        page_table: Tensor,
        seq_lens: Tensor,
        cu_seqlens_q: Tensor,
        max_query_len: int,
    ) -> Tensor:
        """See `LatentAttention.forward`."""
        spec, launch = self.spec, self.runtime.launch
        stride_page = _page_stride(cache)
        q = aligned(q)
        if page_table.stride(1) != 1:
            page_table = page_table.contiguous()
        seq_lens, starts = seq_lens.contiguous(), cu_seqlens_q.contiguous()
        tokens = q.shape[0]
        num_seqs, pages_per_seq = page_table.shape
        max_keys = min(pages_per_seq * spec.page_size, MAX_COUNT)
        longest = min(max_query_len, tokens)

        binary, tile, split_len = self._decode, self.tiles.decode, 1
        if 1 < longest <= SPLIT_LEN:
            binary, tile, split_len = self._verify, self.tiles.verify, longest
        elif longest > SPLIT_LEN and num_seqs == 1:
            split_len = 0
        decode_rows = split_len * spec.num_heads

        out = q.new_empty((tokens, spec.num_heads, spec.latent_dim))
        # The kernel's arguments after `short_splits`, which are the same for prefill and decode.
        batch = (
            page_table,
            seq_lens,
            starts,
            buffers.get("k_scale"),
            tokens,
            num_seqs,
            cache.shape[0],  # num_pages
            max_keys,
            decode_rows,
            self._score_scale,
            *q.stride()[:2],
            stride_page,
            page_table.stride(0),
        )
        # A mixed batch launches both, and each skips the other's sequences. Each grid has one more
        # item than its work needs, which clears the rows of padding tokens.
        if longest > SPLIT_LEN:
            # Each sequence may end in one tile that is not full.
            items = tokens * spec.num_heads // self.tiles.prefill.rows + num_seqs
            launch(self._prefill, (items + 1, 1, 1), q, cache, out, None, None, 0, *batch)
        if decode_rows > 0:
            items = num_seqs * ceil_div(decode_rows, tile.rows)
            # One program takes most of an SM's shared memory, so keys are split until each has one.
            short_splits = self.runtime.target.sm_count // items
            splits = max(1, min(short_splits, ceil_div(max_keys, SHORT_KEYS), MAX_SPLITS))
            # With one split the kernel stores no partial result, but still needs the pointers.
            partial_rows = num_seqs * decode_rows * splits if splits > 1 else 1
            partial = q.new_empty((partial_rows, spec.latent_dim), dtype=torch.float32)
            lse = partial.new_empty((partial_rows,))
            launch(
                binary, (items + 1, splits, 1), q, cache, out, partial, lse, short_splits, *batch
            )
            if splits > 1:
                pending = Splits(
                    partial, lse, seq_lens, starts, decode_rows, max_keys, splits, short_splits
                )
                self._splitter.merge(out, pending)
        return out
