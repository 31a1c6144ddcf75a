"""Launchers for the Triton kernels that pad a batch to a bucket's size, and unpad its result."""

from typing import NamedTuple

import torch
from torch import Tensor

from glowplug.backends.b12x.attention_details.kv_cache import KvCache
from glowplug.backends.b12x.base import Bucket
from glowplug.backends.triton.kernels.buckets import ENTER_BUCKET, LEAVE_BUCKET
from glowplug.jit.runtime import Runtime
from glowplug.ops import AttentionSpec


class Batch(NamedTuple):
    """The queries of one call, and the int32 tables that describe its sequences.

    q: [num_tokens, num_heads, head_dim]
    page_table: [num_seqs, pages]
    seq_lens: [num_seqs]
    cu_seqlens_q: [num_seqs + 1]
    """

    q: Tensor
    page_table: Tensor
    seq_lens: Tensor
    cu_seqlens_q: Tensor


class Rows(NamedTuple):
    """What b12x has computed: a row for each sequence in decode, and for each token in extend.

    out: [rows, num_heads, head_dim]
    lse: [rows, num_heads], in base 2
    """

    out: Tensor
    lse: Tensor


class Padding:
    """Pads batches for one of b12x's two modes.

    Decode needs exactly one query for each sequence of the bucket, so its queries and outputs are
    copied. Extend uses the caller's own, and only its tables are padded.
    """

    def __init__(self, spec: AttentionSpec, runtime: Runtime, *, decode: bool) -> None:
        self._spec = spec
        self._runtime = runtime
        self._decode = decode
        copied_rows_dtype = spec.dtype if decode else None
        self._pad = ENTER_BUCKET.binary(
            table_ptr=torch.int32,
            lens_ptr=torch.int32,
            starts_ptr=torch.int32,
            q_ptr=copied_rows_dtype,
            v_ptr=spec.kv_dtype,
            new_table_ptr=torch.int32,
            new_lens_ptr=torch.int32,
            new_starts_ptr=torch.int32,
            new_q_ptr=copied_rows_dtype,
            GROUP=spec.group_size,
            HEAD_DIM=spec.head_dim,
            PAGE_SIZE=spec.page_size,
            warps=4,
        )
        self._unpad = LEAVE_BUCKET.binary(
            rows_ptr=copied_rows_dtype,
            rows_lse_ptr=torch.float32,
            out_ptr=spec.dtype,
            out_lse_ptr=torch.float32,
            sinks_ptr=torch.float32 if spec.sinks else None,
            lens_ptr=torch.int32,
            starts_ptr=torch.int32,
            warps=4,
        )
        self.binaries = (self._pad, self._unpad)

    def allocate(self, bucket: Bucket, batch: Batch) -> Batch:
        """Return an unwritten batch of the bucket's size, for `pad` to fill."""
        q = batch.q
        if self._decode:
            q = q.new_empty((bucket.seqs, *q.shape[1:]))
        return Batch(
            q=q,
            page_table=batch.seq_lens.new_empty((bucket.seqs, bucket.pages)),
            seq_lens=batch.seq_lens.new_empty((bucket.seqs,)),
            cu_seqlens_q=batch.seq_lens.new_empty((bucket.seqs + 1,)),
        )

    def pad(self, batch: Batch, padded: Batch, cache: KvCache, first_seq: int) -> None:
        """Fill `padded` with as many sequences of `batch` as it holds, from `first_seq` on.

        This also zeroes any NaN or infinity in the unused slots of a sequence's last V page.
        """
        spec = self._spec
        num_tokens = batch.q.shape[0]
        num_seqs, table_width = batch.page_table.shape
        padded_seqs, padded_width = padded.page_table.shape
        max_keys = table_width * spec.page_size
        window = max_keys if spec.window is None else min(spec.window, max_keys)
        q = padded_q = None
        stride_q_token = stride_q_head = 0
        if self._decode:
            q, padded_q = batch.q, padded.q
            stride_q_token, stride_q_head, _ = batch.q.stride()
        inputs = batch.page_table, batch.seq_lens, batch.cu_seqlens_q, q, cache.v
        outputs = padded.page_table, padded.seq_lens, padded.cu_seqlens_q, padded_q
        batch_sizes = first_seq, num_tokens, num_seqs
        cache_sizes = cache.num_pages, max_keys, window, padded_width, cache.page_step
        strides = batch.page_table.stride(0), stride_q_token, stride_q_head
        grid = padded_seqs, spec.num_kv_heads, 1
        self._runtime.launch(
            self._pad, grid, *inputs, *outputs, *batch_sizes, *cache_sizes, *strides
        )

    def unpad(
        self, batch: Batch, rows: Rows, out: Tensor, lse: Tensor | None, sinks: Tensor | None
    ) -> None:
        """Copy decode's rows into `out`. In both modes, zero the rows of tokens that see no key.

        Given `lse: [num_tokens, num_heads]`, also write the natural log-sum-exp there.
        """
        spec = self._spec
        num_tokens = batch.q.shape[0]
        num_seqs, table_width = batch.page_table.shape
        max_keys = table_width * spec.page_size
        row_width = spec.num_heads * spec.head_dim
        # One binary serves both kinds of call. If it is given no heads, it stores no log-sum-exp.
        lse_heads = 0 if lse is None else spec.num_heads
        inputs = rows.out if self._decode else None, rows.lse
        outputs = out, rows.lse if lse is None else lse
        tables = sinks, batch.seq_lens, batch.cu_seqlens_q
        sizes = num_seqs, max_keys, row_width, lse_heads
        grid = num_tokens, 1, 1
        self._runtime.launch(
            self._unpad, grid, *inputs, *outputs, *tables, *sizes, *rows.lse.stride()
        )
