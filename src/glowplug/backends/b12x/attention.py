"""Paged attention on b12x. Our own Triton kernels write the cache and pad each batch."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from glowplug._util.integers import ceil_div
from glowplug.backends.b12x.attention_details import contests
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
from glowplug.backends.b12x.attention_details.padding import Batch, Padding, Rows
from glowplug.backends.b12x.attention_details.planning import Planner
from glowplug.backends.b12x.attention_details.routing import (
    DECODE,
    PREFILL,
    SHORT_PREFILL_TOKENS,
    Routing,
    check_choice,
    most_split_seqs,
)
from glowplug.backends.b12x.base import B12X, B12xPlan, Bucket, compact, ladder
from glowplug.backends.b12x.library import get_b12x_paged_attention
from glowplug.backends.b12x.trials import Trial
from glowplug.backends.b12x.trials.attention import AttentionTrial
from glowplug.backends.base import Refusal, Route
from glowplug.backends.choices import TRITON, Choice, Contest
from glowplug.backends.triton.attention import TritonAttention
from glowplug.backends.triton.base import aligned
from glowplug.backends.triton.tables import load_table
from glowplug.jit.binary import Binary
from glowplug.jit.runtime import Runtime
from glowplug.ops import AttentionSpec
from glowplug.ops.base import Buffers
from glowplug.ops.limits import Limits

_PINNED_ROUTES = (
    Route(1, 1, activations="a16", method="decode, padded to a power of two sequences"),
    Route(2, None, activations="a16", method="extend"),
)


class B12xAttention(B12xPlan[AttentionSpec]):
    """Runs a call in the smallest warm bucket that holds it.

    Unless the plan is pinned, these calls go to Triton's attention instead:

    - decode and short prefills outside a CUDA graph, where b12x's host code would set the pace;
    - the sizes that `Routing` gives to Triton;
    - a few queries per sequence, as in speculative decoding. On a long context they need the keys
      split across SMs, which b12x's extend never does;
    - calls with a lookahead, since b12x's kernels are causal;
    - caches whose strides b12x cannot take;
    - calls that no warm bucket holds. So a capture never meets work that b12x does at first use,
      although the run before it went to Triton.

    Attributes:
        triton_plan: The plan that takes those calls, or None if this one is pinned.
    """

    # A fused block's kernels may write the cache in place of `write`.
    uses_triton_write = True
    takes_lookahead = True

    def __init__(self, spec: AttentionSpec, runtime: Runtime) -> None:
        super().__init__(spec, runtime)
        self._api: Any = get_b12x_paged_attention()
        self._planner = Planner(self._api, spec, runtime.device)
        self._decode_padding = Padding(spec, runtime, decode=True)
        self._extend_padding = Padding(spec, runtime, decode=False)
        self._pinned = False
        self._share_calls(
            TritonAttention(spec, runtime, load_table(runtime.target.arch)),
            Routing(most_split_seqs(spec, runtime.target.sm_count)),
        )

    def _share_calls(self, triton: TritonAttention, routing: Routing) -> None:
        self._triton = triton
        self._routing = routing
        self.write = triton.write
        self.routes = routing.routes(triton.split_len)
        self.notes = routing.notes()

    @property
    def triton_plan(self) -> TritonAttention | None:
        return None if self._pinned else self._triton

    def pin(self) -> Self:
        # The copy is shallow, so both plans share their prepared and warm buckets.
        pinned = copy.copy(self)
        pinned._pinned = True
        pinned.routes = _PINNED_ROUTES
        pinned.notes = ()
        return pinned

    def contests(self, limits: Limits) -> Sequence[Contest]:
        if self._pinned:
            return ()
        return contests.list_contests(self._routing, self._triton, limits)

    def challengers(self, choice: Choice) -> Sequence[Choice]:
        if self._pinned:
            return ()
        if contests.is_for_triton(choice):
            variants = self._triton.challengers(contests.to_triton(choice))
            return [replace(variant, phase=choice.phase) for variant in variants]
        return [replace(choice, kernel=TRITON if choice.kernel == B12X else B12X)]

    def with_choices(self, choices: Sequence[Choice]) -> Self:
        if self._pinned:
            for choice in choices:
                if choice.kernel != B12X:
                    raise Refusal(f"a layer pinned to b12x cannot run on {choice.kernel!r:.40}")
                check_choice(choice)
            return self
        tiles = [contests.to_triton(each) for each in choices if contests.is_for_triton(each)]
        moves = [each for each in choices if not contests.is_for_triton(each)]
        triton = self._triton.with_choices(tiles) if tiles else self._triton
        # As in `pin`, both plans share their buckets.
        tuned = copy.copy(self)
        tuned._share_calls(triton, self._routing.with_choices(moves))
        return tuned

    def _table_width(self, limits: Limits) -> int:
        return ceil_div(limits.max_seq_len, self.spec.page_size)

    def buckets(self, limits: Limits) -> list[Bucket]:
        pages = self._table_width(limits)
        buckets = decode_buckets(limits, pages)
        if limits.tokens > 1:
            buckets += extend_buckets(limits, pages)
        return [bucket for bucket in buckets if self._may_use(bucket)]

    def _may_use(self, bucket: Bucket) -> bool:
        phase = DECODE if is_decode(bucket) else PREFILL
        return self._pinned or self._routing.kernel_at(phase, bucket.tokens) == B12X

    def helpers(self, limits: Limits) -> list[Binary]:
        binaries: list[Binary] = []
        for bucket in self.buckets(limits):
            binaries += self._padding_for(bucket).binaries
        if self._pinned:
            binaries.append(self._triton.writer)
        else:
            binaries += self._triton.binaries(limits)
        return binaries

    def _padding_for(self, bucket: Bucket) -> Padding:
        return self._decode_padding if is_decode(bucket) else self._extend_padding

    def other_scratch_bytes(self, limits: Limits) -> int:
        return 0 if self._pinned else self._triton.scratch_bytes(limits)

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
        return self._planner.prepare(bucket)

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

    def hands_to_triton(self, tokens: int, page_table: Tensor, max_query_len: int) -> bool:
        """Whether a call of these sizes, made now, would go to `triton_plan` with any cache."""
        if self._pinned:
            return False
        longest_query = min(max_query_len, tokens)
        decode = longest_query == 1
        is_short = decode or tokens <= SHORT_PREFILL_TOKENS
        if is_short and (self.offline or not torch.cuda.is_current_stream_capturing()):
            return True
        if 1 < longest_query <= self._triton.split_len:
            return True
        seqs, pages = page_table.shape
        phase, size = (DECODE, seqs) if decode else (PREFILL, tokens)
        if self._routing.kernel_at(phase, size) != B12X:
            return True
        return self._warm_bucket(decode, tokens, seqs, pages) is None

    def run(self, buffers: Buffers, *inputs: Any) -> Tensor:
        """q: [tokens, num_heads, head_dim] -> the same shape. See `AttentionPlan.run`."""
        call = self._as_b12x_call(*inputs)
        if call is None:
            return self._triton.run(buffers, *inputs)
        bucket, batch, cache = call
        out = batch.q.new_empty(batch.q.shape)
        self.run_in_bucket(bucket, buffers, batch, cache, out)
        return out

    def run_into(self, out: Tensor, buffers: Buffers, *inputs: Any) -> None:
        call = self._as_b12x_call(*inputs)
        if call is None:
            self._triton.run_into(out, buffers, *inputs)
            return
        bucket, batch, cache = call
        self.run_in_bucket(bucket, buffers, batch, cache, out)

    def run_with_lse(
        self, buffers: Buffers, *inputs: Any, out: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the result of `run`, and its float32 log-sum-exp `[tokens, num_heads]`."""
        call = self._as_b12x_call(*inputs)
        if call is None:
            return self._triton.run_with_lse(buffers, *inputs, out=out)
        bucket, batch, cache = call
        if out is None:
            out = batch.q.new_empty(batch.q.shape)
        lse = batch.q.new_empty(batch.q.shape[:2], dtype=torch.float32)
        self.run_in_bucket(bucket, buffers, batch, cache, out, lse)
        return out, lse

    def _as_b12x_call(
        self,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        page_table: Tensor,
        seq_lens: Tensor,
        cu_seqlens_q: Tensor,
        max_query_len: int,
        lookahead: Tensor | None = None,
    ) -> tuple[Bucket, Batch, KvCache] | None:
        """Return the inputs in the form that `run_in_bucket` takes, or None if Triton runs them."""
        if lookahead is not None:
            if not self._pinned:
                return None
            raise ValueError(
                "b12x's attention is causal, so a layer that is pinned to it takes no lookahead, "
                'which images need. With backend="auto", such calls run on Triton'
            )
        tokens = q.shape[0]
        if self.hands_to_triton(tokens, page_table, max_query_len):
            return None
        page_step = find_page_step(k_cache, v_cache)
        if page_step is None:
            if not self._pinned:
                return None
            raise ValueError(
                "b12x needs k_cache and v_cache to have equal strides and contiguous, aligned "
                f"pages that lie whole pages apart; got {k_cache.stride()} and {v_cache.stride()}"
            )
        seqs, pages = page_table.shape
        decode = min(max_query_len, tokens) == 1
        bucket = self._warm_bucket(decode, tokens, seqs, pages)
        if bucket is None:
            bucket = self._new_bucket(decode, tokens, seqs, pages)
        batch = Batch(q, page_table, seq_lens, cu_seqlens_q)
        return bucket, batch, view_as_contiguous(k_cache, v_cache, page_step)

    def run_in_bucket(
        self,
        bucket: Bucket,
        buffers: Buffers,
        batch: Batch,
        cache: KvCache,
        out: Tensor,
        lse: Tensor | None = None,
    ) -> None:
        """Pad `batch` to `bucket`, run b12x on it, and write the rows of the original batch."""
        decode = is_decode(bucket)
        padding = self._padding_for(bucket)
        num_seqs = batch.page_table.shape[0]
        with self.on_device():
            b12x_plan = self.prepared(bucket, batch.q.shape[0])
            batch = _with_supported_strides(batch, decode)
            padded = padding.allocate(bucket, batch)
            padded_out = out.new_empty(padded.q.shape) if decode else out.detach()
            # b12x leaves its log-sum-exp in the scratch, so all passes must use the same one.
            scratch_bytes = 0 if self.offline else b12x_plan.layout.nbytes
            scratch = out.new_empty((scratch_bytes,), dtype=torch.uint8)
            # There is one pass, unless an extend batch has more than `MAX_EXTEND_SEQS` sequences.
            for first_seq in range(0, num_seqs, bucket.seqs):
                padding.pad(batch, padded, cache, first_seq)
                b12x_lse = self._run_b12x(b12x_plan, buffers, padded, cache, scratch, padded_out)
            padding.unpad(batch, Rows(padded_out, b12x_lse), out, lse, buffers.get("sinks"))

    def _run_b12x(
        self,
        b12x_plan: Any,
        buffers: Buffers,
        padded: Batch,
        cache: KvCache,
        scratch: Tensor,
        out: Tensor,
    ) -> Tensor:
        """Fill `out`, and return a view of the log-sum-exp `[rows, num_heads]`, in base 2."""
        if self.offline:
            return out.new_empty(out.shape[:2], dtype=torch.float32)
        k_descale = v_descale = None
        if self.spec.fp8_cache:
            # b12x takes a scale for each sequence.
            num_seqs = padded.seq_lens.shape[0]
            k_descale = buffers["k_scale"].expand(num_seqs)
            v_descale = buffers["v_scale"].expand(num_seqs)
        binding = b12x_plan.bind(
            scratch=scratch,
            q=padded.q,
            k_cache=cache.k,
            v_cache=cache.v,
            output=out,
            page_table=padded.page_table,
            cache_seqlens=padded.seq_lens,
            cu_seqlens_q=padded.cu_seqlens_q,
            attention_sink_bias=buffers.get("sinks"),
            window_left=self._planner.window_left,
            k_descale=k_descale,
            v_descale=v_descale,
        )
        _, lse = self._api.run(binding=binding)
        return lse


def _with_supported_strides(batch: Batch, decode: bool) -> Batch:
    """Copy those tensors of `batch` that the kernels could not read as they are."""
    page_table = batch.page_table
    if page_table.stride(1) != 1:
        page_table = page_table.contiguous()
    # Decode's queries are read by our padding kernel, which takes strides. b12x itself does not.
    q = aligned(batch.q) if decode else compact(batch.q)
    return Batch(q, page_table, batch.seq_lens.contiguous(), batch.cu_seqlens_q.contiguous())
