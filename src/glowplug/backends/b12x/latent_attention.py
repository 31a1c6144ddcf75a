"""Latent attention (MLA) on b12x. Our own Triton kernels write the cache and prepare its tables.

b12x's kernel takes one token and 8 of its heads in each program. So every token is given to it as a
decode step of its own, and a long batch runs in passes.
"""

import copy
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from glowplug._util.checks import MAX_COUNT
from glowplug._util.integers import ceil_div
from glowplug.backends.b12x.base import B12xPlan, Bucket, compact, ladder
from glowplug.backends.b12x.library import get_b12x_dense_mla
from glowplug.backends.b12x.requirements import LATENT_ATTENTION_CALLS, first_missing
from glowplug.backends.b12x.trials import Trial
from glowplug.backends.b12x.trials.latent_attention import LatentAttentionTrial
from glowplug.backends.base import Refusal, Route
from glowplug.backends.triton.base import is_aligned
from glowplug.backends.triton.kernels.latent_attention import TOKENS_AS_SEQUENCES
from glowplug.backends.triton.latent_attention import TritonLatentAttention
from glowplug.backends.triton.tables import load_table
from glowplug.jit.binary import Binary
from glowplug.jit.runtime import Runtime
from glowplug.ops import LatentAttentionSpec
from glowplug.ops.base import Buffers
from glowplug.ops.latent_attention import LatentAttentionInputs
from glowplug.ops.limits import Limits

# A bucket only fixes how far the keys are split, so buckets can be far apart.
_BUCKET_GROWTH = 4
_MAX_PASS_TOKENS = 256
# b12x's own limit on a sequence, and more pages than any GPU's memory holds.
_MAX_KEYS = 2**20
_MAX_CACHE_PAGES = 2**24
# Unmeasured. b12x reads the cache once for every 8 heads, and Triton once for up to 32.
_MOST_UNPINNED_HEADS = 16


class _Prepared(NamedTuple):
    """b12x's plan for a bucket. It is usable for as long as its session is open."""

    session: Any
    plan: Any
    scratch_bytes: int


class B12xLatentAttention(B12xPlan[LatentAttentionSpec]):
    """Unless the plan is pinned, b12x takes only decode of a few heads inside a CUDA graph.

    Triton takes the rest, as it does for `B12xAttention`: calls outside a graph, where b12x's host
    code would set the pace, and those that no warm bucket holds.
    """

    def __init__(self, spec: LatentAttentionSpec, runtime: Runtime) -> None:
        super().__init__(spec, runtime)
        missing = first_missing(LATENT_ATTENTION_CALLS)
        if missing is not None:
            raise Refusal(f"this version of b12x lacks {missing}")
        self._api: Any = get_b12x_dense_mla()
        self._triton = TritonLatentAttention(spec, runtime, load_table(runtime.target.arch))
        self._pinned = False
        self._tables_binary = TOKENS_AS_SEQUENCES.binary(
            table_ptr=torch.int32,
            lens_ptr=torch.int32,
            starts_ptr=torch.int32,
            new_table_ptr=torch.int32,
            new_lens_ptr=torch.int32,
            new_starts_ptr=torch.int32,
            out_ptr=spec.dtype,
            PAGE_SIZE=spec.page_size,
            OUT_WIDTH=spec.num_heads * spec.latent_dim,
            warps=4,
        )
        self.write = self._triton.write

        decode = "decode on Triton"
        note = f"Triton takes all calls with over {_MOST_UNPINNED_HEADS} heads, since b12x reads "
        note += "the cache once for every 8"
        if spec.num_heads <= _MOST_UNPINNED_HEADS:
            decode = "decode on b12x in a CUDA graph, otherwise on Triton"
            note = "Triton takes prefill, and decode outside a CUDA graph or beyond warmup"
        self.routes = (
            Route(1, 1, activations="a16", method=decode),
            Route(2, None, activations="a16", method="Triton's verify and prefill"),
        )
        self.notes = (note,)

    def pin(self) -> Self:
        # The copy is shallow, so both plans share their prepared and warm buckets.
        pinned = copy.copy(self)
        pinned._pinned = True
        pinned.routes = (Route(1, None, activations="a16", method="each token as a decode step"),)
        pinned.notes = ()
        return pinned

    def _table_width(self, limits: Limits) -> int:
        page_size = self.spec.page_size
        return min(ceil_div(limits.max_seq_len, page_size), _MAX_KEYS // page_size)

    def buckets(self, limits: Limits) -> list[Bucket]:
        if not self._pinned and self.spec.num_heads > _MOST_UNPINNED_HEADS:
            return []
        tokens = limits.tokens if self._pinned else min(limits.tokens, limits.max_seqs)
        sizes = ladder(1, _BUCKET_GROWTH, min(tokens, _MAX_PASS_TOKENS))
        return [Bucket(tokens=size, pages=self._table_width(limits)) for size in sizes]

    def helpers(self, limits: Limits) -> list[Binary]:
        binaries = [self._triton.writer] if self._pinned else self._triton.binaries(limits)
        return [*binaries, self._tables_binary] if self.buckets(limits) else binaries

    def other_scratch_bytes(self, limits: Limits) -> int:
        if not self._pinned:
            return self._triton.scratch_bytes(limits)
        # Strided queries are copied.
        return limits.tokens * self.spec.num_heads * self.spec.key_dim * self.spec.dtype.itemsize

    def scratch_bytes(self, bucket: Bucket) -> int:
        # The page table, with a column each for the lengths and the query offsets.
        table_bytes = (bucket.tokens + 1) * (bucket.pages + 2) * torch.int32.itemsize
        prepared = self._prepared.get(bucket)
        return table_bytes + (0 if prepared is None else prepared.scratch_bytes)

    def trial(self, checks: bool) -> Trial:
        return LatentAttentionTrial(self, checks)

    def _prepare(self, bucket: Bucket) -> _Prepared:
        from b12x.preparation import PreparationSession, PreparedCall

        spec, device = self.spec, self.runtime.device
        caps = self._api.Caps(
            device=device,
            mode="decode",
            kv_dtype=spec.kv_dtype,
            num_q_heads=spec.num_heads,
            page_size=spec.page_size,
            max_total_q=bucket.tokens,
            max_batch=bucket.tokens,
            max_cache_tokens=bucket.pages * spec.page_size,
            max_page_table_width=bucket.pages,
            num_cache_pages=_MAX_CACHE_PAGES,
            use_cuda_graph=True,
        )
        scratch_sizes = []

        def prepare_call(state: Any) -> Any:
            """b12x loads its kernels by running them, here on one token that sees one key."""
            (scratch,) = state.scratch_specs()
            scratch_sizes.append(scratch.shape[0])
            q = torch.zeros((1, spec.num_heads, spec.key_dim), dtype=spec.dtype, device=device)
            starts = torch.arange(2, dtype=torch.int32, device=device)
            binding = state.bind(
                scratch=q.new_empty(scratch.shape, dtype=torch.uint8),
                q=q,
                kv_cache=q.new_zeros(spec.cache_shapes(1)[0]),
                output=q.new_empty((1, spec.num_heads, spec.latent_dim)),
                page_table=starts.new_zeros((1, 1)),
                cache_seqlens=starts.new_ones((1,)),
                cu_seqlens_q=starts,
            )
            state.prime(binding)
            return PreparedCall(run=lambda: state.run(binding))

        plan = self._api.plan(caps)
        session = PreparationSession(device=device, autotune=False, compile_workers=0)
        session.prepare([plan.request(name="latent_attention", prepare_call=prepare_call)])
        return _Prepared(session, plan, scratch_sizes[-1])

    def run(self, buffers: Buffers, *inputs: Any) -> Tensor:
        """See `LatentAttention.forward`."""
        call = LatentAttentionInputs(*inputs)
        bucket = self._pinned_bucket(call) if self._pinned else self._unpinned_bucket(call)
        if bucket is None:
            return self._triton.run(buffers, *inputs)
        return self.run_in_bucket(bucket, call)

    def _warm_bucket(self, tokens: int, pages: int) -> Bucket | None:
        """Return the smallest warm bucket that holds a call, if there is one."""
        holding = (each for each in self._warm if tokens <= each.tokens and pages <= each.pages)
        return next(holding, None)

    def _unpinned_bucket(self, call: LatentAttentionInputs) -> Bucket | None:
        """Return None for a call that Triton takes."""
        is_decode = min(call.max_query_len, len(call.q)) == 1
        if not is_decode or self.spec.num_heads > _MOST_UNPINNED_HEADS:
            return None
        if self.offline or not torch.cuda.is_current_stream_capturing():
            return None
        if not _is_readable(call.cache):
            return None
        return self._warm_bucket(len(call.q), call.page_table.shape[1])

    def _pinned_bucket(self, call: LatentAttentionInputs) -> Bucket:
        tokens, pages = min(len(call.q), _MAX_PASS_TOKENS), call.page_table.shape[1]
        if not _is_readable(call.cache):
            raise ValueError(
                "b12x needs a latent cache that is contiguous and aligned to 16 bytes; "
                f"got strides {call.cache.stride()}"
            )
        most_pages = _MAX_KEYS // self.spec.page_size
        if pages > most_pages:
            raise ValueError(f"b12x needs a page table at most {most_pages} wide; it is {pages}")
        # Start from the default width and double it, so that a growing table seldom compiles.
        new_pages = min(ladder(self._table_width(Limits()), 2, pages)[-1], most_pages)
        new_bucket = Bucket(tokens=ladder(1, _BUCKET_GROWTH, tokens)[-1], pages=new_pages)
        return self._warm_bucket(tokens, pages) or new_bucket

    def run_in_bucket(self, bucket: Bucket, call: LatentAttentionInputs) -> Tensor:
        """Run b12x on each `bucket.tokens` tokens in turn."""
        spec, cache = self.spec, call.cache.detach()
        # The views give a single token the usual strides too, which b12x has compiled for.
        q = compact(call.q).view(-1).view(call.q.shape)
        page_table = call.page_table
        if page_table.stride(1) != 1:
            page_table = page_table.contiguous()
        tables = page_table, call.seq_lens.contiguous(), call.cu_seqlens_q.contiguous()
        num_tokens, (num_seqs, width) = len(q), page_table.shape
        max_keys = min(width * spec.page_size, MAX_COUNT)
        sizes = num_tokens, num_seqs, len(cache), width, max_keys, page_table.stride(0)

        with self.on_device():
            prepared = self.prepared(bucket, num_tokens)
            out = q.new_empty((num_tokens, spec.num_heads, spec.latent_dim))
            scratch_bytes = 0 if self.offline else prepared.scratch_bytes
            scratch = q.new_empty((scratch_bytes,), dtype=torch.uint8)
            for first in range(0, num_tokens, bucket.tokens):
                count = min(bucket.tokens, num_tokens - first)
                own_pages = page_table.new_empty((count, width))
                lengths, starts = page_table.new_empty((count,)), page_table.new_empty((count + 1,))
                pointers = *tables, own_pages, lengths, starts, out
                self.runtime.launch(self._tables_binary, (count, 1, 1), *pointers, first, *sizes)
                if self.offline:
                    continue
                binding = self._api.bind(
                    prepared.plan,
                    scratch=scratch,
                    q=q[first : first + count],
                    kv_cache=cache,
                    output=out[first : first + count],
                    page_table=own_pages,
                    cache_seqlens=lengths,
                    cu_seqlens_q=starts,
                    sm_scale=spec.scale,
                )
                self._api.run(binding=binding)
        return out


def _is_readable(cache: Tensor) -> bool:
    """b12x compiles for the cache's strides, even for that of a single page."""
    _, page_size, width = cache.shape
    return cache.stride() == (page_size * width, width, 1) and is_aligned(cache)
