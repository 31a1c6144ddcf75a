"""Causal attention over a paged KV cache."""

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from glowplug._util.checks import (
    MAX_COUNT,
    check_cache_dtype,
    check_count,
    check_dtype,
    check_flag,
    check_positive,
    dtype_name,
)
from glowplug._util.integers import ceil_div
from glowplug.formats import QuantizedWeight
from glowplug.formats.base import FP8
from glowplug.ops.base import TOLERANCE, Buffers, Op
from glowplug.ops.limits import Limits
from glowplug.ops.samples import MAX_SAMPLE_TOKENS, CallSize, RandomTensors, Sample
from glowplug.ops.spec import Spec

# A typical step with up to this many tokens is a decode batch, whose sequences have this context.
_LARGEST_DECODE_BATCH = 256
_TYPICAL_DECODE_CONTEXT = 4096


@dataclass(frozen=True)
class AttentionSpec(Spec):
    """Describes a `PagedAttention` layer without its tensors, for `warm_up` and `select`.

    Args:
        num_heads: The number of query heads: a multiple of `num_kv_heads`.
        num_kv_heads: The number of key and value heads.
        head_dim: The size of each head.
        page_size: The number of tokens in a page of the cache.
        dtype: The dtype of the queries and the result, or its name.
        kv_dtype: The dtype of the cache, which may be `torch.float8_e4m3fn`. By default `dtype`.
        scale: The factor on the scores before the softmax. By default `head_dim ** -0.5`.
        window: How many keys a query sees, its own included. By default all earlier ones.
        softcap: If given, scaled scores become `softcap * tanh(score / softcap)`.
        sinks: Each head has a logit that joins the softmax and has no value.
        bidirectional: A call may give a `lookahead`, with which tokens also see later ones.
        batch_invariant: A token's result has the same bits in any batch.

    Raises:
        TypeError: A field has the wrong type.
        ValueError: A field is out of range, or `num_kv_heads` does not divide `num_heads`.
    """

    op = "attention"
    fields_not_in_str = ("dtype", "page_size", "scale")

    num_heads: int
    num_kv_heads: int
    head_dim: int
    _: KW_ONLY
    page_size: int = 64
    kv_dtype: torch.dtype | None = None
    scale: float | None = None
    window: int | None = None
    softcap: float | None = None
    sinks: bool = False
    # These are not in the `repr`, under which tuning records are stored: see `Subject.of`.
    bidirectional: bool = field(default=False, repr=False)
    batch_invariant: bool = field(default=False, repr=False)

    def __post_init__(self) -> None:
        self._check(check_count, "num_heads", "num_kv_heads", "head_dim", "page_size")
        if self.num_heads % self.num_kv_heads != 0:
            raise ValueError(
                f"num_heads ({self.num_heads}) must be a multiple of num_kv_heads "
                f"({self.num_kv_heads})"
            )
        if self.kv_dtype is None:
            object.__setattr__(self, "kv_dtype", self.dtype)
        self._check(check_dtype, "dtype")
        self._check(check_cache_dtype, "kv_dtype")
        self._check(check_flag, "sinks", "bidirectional", "batch_invariant")
        if self.scale is not None:
            self._check(check_positive, "scale")
        if self.softcap is not None:
            self._check(check_positive, "softcap")
        if self.window is not None:
            self._check(check_count, "window")

    @property
    def fp8_cache(self) -> bool:
        """Whether the cache holds FP8 values."""
        return self.kv_dtype == FP8

    @property
    def group_size(self) -> int:
        """The number of query heads per KV head."""
        return self.num_heads // self.num_kv_heads

    @property
    def softmax_scale(self) -> float:
        """`scale`, or its default."""
        return self.head_dim**-0.5 if self.scale is None else self.scale

    def cache_shapes(self, num_pages: int) -> tuple[tuple[int, ...], ...]:
        """Return the shapes of the cache of keys and of the cache of values."""
        shape = num_pages, self.page_size, self.num_kv_heads, self.head_dim
        return shape, shape

    def to_dict(self) -> dict[str, Any]:
        values = super().to_dict()
        if not self.bidirectional:
            # The keys and files of causal layers stay as they were before this field existed.
            values.pop("bidirectional", None)
        return values

    def limits_of_call(self, *inputs: Any) -> Limits:
        q, _k_cache, _v_cache, page_table, *_others = inputs
        num_seqs, pages_per_seq = page_table.shape
        max_seq_len = min(pages_per_seq * self.page_size, MAX_COUNT)
        return Limits(max_tokens=len(q), max_seqs=num_seqs, max_seq_len=max_seq_len)

    def __str__(self) -> str:
        words = ["attention", f"{self.num_heads}/{self.num_kv_heads}x{self.head_dim}"]
        if self.fp8_cache:
            words.append("fp8")
        if self.window is not None:
            words.append(f"window-{self.window}")
        if self.softcap is not None:
            words.append("softcap")
        if self.sinks:
            words.append("sinks")
        if self.bidirectional:
            words.append("bidirectional")
        if self.batch_invariant:
            words.append("batch-invariant")
        return " ".join(words)


class AttentionPlan(Protocol):
    """Both caches are `[pages, page_size, num_kv_heads, head_dim]`.

    `buffers` holds "sinks" if the spec has them, and "k_scale" and "v_scale" for an FP8 cache.

    A plan may also have `run_with_lse(buffers, *inputs, out=None) -> (out, lse)`, which
    `return_lse=True` needs. `out` is as for `Plan.run_into`, and `lse` as `reference_with_lse`'s.

    A plan with `takes_lookahead = True` may get one more input in `run`, if its spec is
    `bidirectional`: the `lookahead` of `PagedAttention.forward`.
    """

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
        /,
    ) -> Tensor:
        """q: [num_tokens, num_heads, head_dim] -> the same shape.

        page_table: int32 [num_seqs, pages_per_seq].
        seq_lens: int32 [num_seqs], counting the new tokens.
        cu_seqlens_q: int32 [num_seqs + 1], where each sequence's tokens start in `q`.
        max_query_len: an upper bound on any one sequence's new tokens.
        """
        ...

    def write(
        self,
        buffers: Buffers,
        k: Tensor,
        v: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        slots: Tensor,
        /,
    ) -> None:
        """Store `k, v: [num_tokens, num_kv_heads, head_dim]` at `page * page_size + offset`.

        A token whose slot is outside the cache is skipped.
        """
        ...


def reference(*arguments: Any, **options: Any) -> Tensor:
    """Return the first result of `reference_with_lse`."""
    return reference_with_lse(*arguments, **options)[0]


def reference_with_lse(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    cu_seqlens_q: Tensor,
    scale: float | None = None,
    *,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    k_scale: Tensor | float = 1.0,
    v_scale: Tensor | float = 1.0,
    lookahead: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """q: [num_tokens, num_heads, head_dim] -> the same in float32. Reads lengths on the host.

    Also return the log-sum-exp, float32 `[num_tokens, num_heads]`: the natural log of the softmax's
    denominator. A sink counts for every token of a sequence, even one that sees no key. With
    nothing to sum, as for a token of no sequence, it is minus infinity.
    """
    _, page_size, num_kv_heads, head_dim = k_cache.shape
    group_size = q.shape[1] // num_kv_heads
    if scale is None:
        scale = head_dim**-0.5
    out = torch.zeros(q.shape, dtype=torch.float32, device=q.device)
    lse = out.new_full(q.shape[:2], -torch.inf)
    query_starts = cu_seqlens_q.tolist()
    for seq, seq_len in enumerate(seq_lens.tolist()):
        # The last query is at the last key. A query that would see no key keeps its zeros.
        stop = query_starts[seq + 1]
        if sinks is not None and stop > query_starts[seq]:
            lse[query_starts[seq] : stop] = sinks
        start = max(query_starts[seq], stop - seq_len)
        num_queries = stop - start
        if num_queries <= 0:
            continue
        seq_window = seq_len if window is None else window
        first_query = seq_len - num_queries
        first_key = max(0, first_query + 1 - seq_window)
        query_positions = torch.arange(first_query, seq_len, device=q.device)
        key_positions = torch.arange(first_key, seq_len, device=q.device)

        pages = page_table[seq, key_positions // page_size].long()
        offsets = key_positions % page_size
        k = (k_cache[pages, offsets].float() * k_scale).repeat_interleave(group_size, dim=1)
        v = (v_cache[pages, offsets].float() * v_scale).repeat_interleave(group_size, dim=1)

        scores = torch.einsum("qhd,khd->hqk", q[start:stop].float(), k) * scale
        if softcap is not None:
            scores = softcap * torch.tanh(scores / softcap)
        distance = query_positions[:, None] - key_positions[None, :]
        later_keys = 0 if lookahead is None else lookahead[start:stop, None].clamp_min(0)
        is_hidden = (distance < -later_keys) | (distance >= seq_window)
        scores = scores.masked_fill(is_hidden, -torch.inf)
        out[start:stop] = torch.einsum("hqk,khd->qhd", _softmax_with_sinks(scores, sinks), v)
        lse[start:stop] = lse[start:stop].logaddexp(scores.logsumexp(-1).T)
    return out, lse


def _softmax_with_sinks(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """scores: [heads, queries, keys]. A head's sink takes its share as one more key would."""
    if sinks is None:
        return scores.softmax(-1)
    num_heads, num_queries, num_keys = scores.shape
    sink_scores = sinks[:, None, None].expand(num_heads, num_queries, 1)
    return torch.cat([scores, sink_scores], -1).softmax(-1)[..., :num_keys]


class AttentionInputs(NamedTuple):
    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    page_table: Tensor
    seq_lens: Tensor
    cu_seqlens_q: Tensor
    max_query_len: int


class AttentionOp(Op[AttentionSpec]):
    spec_type = AttentionSpec
    plan_type = AttentionPlan
    sizes_key = "batches"

    def layer_arguments(
        self, spec: AttentionSpec, weights: Mapping[str, QuantizedWeight], random: RandomTensors
    ) -> dict[str, Any]:
        arguments = super().layer_arguments(spec, weights, random)
        # The spec says whether there are sinks, and the layer takes their values.
        arguments["sinks"] = random.normal(spec.num_heads) if spec.sinks else None
        if spec.fp8_cache:
            # Neither is 1 and they differ, so a kernel that drops or swaps them fails.
            arguments |= {"k_scale": 0.75, "v_scale": 1.5}
        return arguments

    def sample_inputs(
        self, spec: AttentionSpec, size: CallSize, random: RandomTensors
    ) -> AttentionInputs:
        """The sequences have equal lengths, and their pages are in random order."""
        num_pages = size.seqs * ceil_div(size.context, spec.page_size)
        cache_shape = num_pages, spec.page_size, spec.num_kv_heads, spec.head_dim
        q = random.normal(size.total_tokens, spec.num_heads, spec.head_dim, dtype=spec.dtype)
        k_cache = random.normal(*cache_shape, dtype=spec.dtype).to(spec.kv_dtype)
        v_cache = random.normal(*cache_shape, dtype=spec.dtype).to(spec.kv_dtype)
        page_table = random.normal(num_pages).argsort().int().view(size.seqs, -1)
        seq_numbers = torch.arange(size.seqs + 1, dtype=torch.int32, device=random.device)
        return AttentionInputs(
            q=q,
            k_cache=k_cache,
            v_cache=v_cache,
            page_table=page_table,
            seq_lens=page_table.new_full((size.seqs,), size.context),
            cu_seqlens_q=seq_numbers * size.tokens,
            max_query_len=size.tokens,
        )

    def reference(self, sample: Sample[AttentionSpec], rows: Tensor, quantized: bool) -> Tensor:
        """Each of the rows becomes a decode step of its own, on the keys that it may see."""
        size, inputs = sample.size, sample.inputs
        seq_of_row = rows // size.tokens
        position_of_row = size.context - size.tokens + rows % size.tokens
        return reference(
            inputs.q[rows],
            k_cache=inputs.k_cache,
            v_cache=inputs.v_cache,
            page_table=inputs.page_table[seq_of_row],
            seq_lens=position_of_row + 1,
            cu_seqlens_q=torch.arange(len(rows) + 1),
            **_reference_options(sample),
        )

    def specs_to_check(self, dtype: torch.dtype) -> list[AttentionSpec]:
        return [
            AttentionSpec(8, 2, head_dim=128, dtype=dtype),
            AttentionSpec(4, 1, head_dim=64, page_size=16, dtype=dtype),
            AttentionSpec(8, 2, head_dim=128, kv_dtype=FP8, window=100, sinks=True, dtype=dtype),
            AttentionSpec(4, 2, head_dim=256, softcap=2.0, scale=0.1, dtype=dtype),
        ]

    def sizes_to_check(self, route_starts: Iterable[int]) -> list[CallSize]:
        """Return a long and a short decode, a step of a few tokens, and a prefill."""
        return [
            CallSize(seqs=2, tokens=1, context=700),
            CallSize(seqs=3, tokens=1, context=17),
            CallSize(seqs=2, tokens=8, context=600),
            CallSize(seqs=2, tokens=70, context=150),
        ]

    def check_other_methods(self, layer: Any, sample: Sample[AttentionSpec]) -> None:
        self._check_write(layer, sample)
        if hasattr(layer.selection.plan, "run_with_lse"):
            self._check_lse(layer, sample)

    def _check_lse(self, layer: Any, sample: Sample[AttentionSpec]) -> None:
        """Compare both results of `return_lse=True` with the reference. The first goes to `out`."""
        *tensors, _max_query_len = sample.inputs
        expected, expected_lse = reference_with_lse(*tensors, **_reference_options(sample))
        out = torch.full_like(sample.inputs.q, torch.nan)
        _, lse = layer(*sample.inputs, out=out, return_lse=True)
        if lse.shape != expected_lse.shape or lse.dtype != torch.float32:
            raise RuntimeError(
                f"the log-sum-exp must be float32 {list(expected_lse.shape)}, "
                f"got {dtype_name(lse.dtype)} {list(lse.shape)}"
            )
        allowed = layer.selection.plan.tolerance or TOLERANCE
        row_errors = (out - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)
        # A difference of logs is a relative error of the sum.
        for name, errors in (("answer", row_errors), ("log-sum-exp", (lse - expected_lse).abs())):
            error = errors.max().item()
            # Written so that an error of NaN fails too.
            if not error <= allowed:
                raise RuntimeError(
                    f"wrong {name} with return_lse=True: error {error:.3g}, "
                    f"where {allowed} is allowed"
                )

    def _check_write(self, layer: Any, sample: Sample[AttentionSpec]) -> None:
        """Copy the sample's caches through `layer.write`, last token first, and compare."""
        k_cache, v_cache = sample.inputs.k_cache, sample.inputs.v_cache

        def tokens_in_reverse(cache: Tensor, scale_name: str) -> Tensor:
            values = cache.float() * sample.layer_arguments.get(scale_name, 1.0)
            return values.flatten(0, 1).flip(0).to(sample.spec.dtype)

        k = tokens_in_reverse(k_cache, "k_scale")
        v = tokens_in_reverse(v_cache, "v_scale")
        slots = torch.arange(len(k), device=k.device).flip(0)
        k_copy, v_copy = torch.zeros_like(k_cache), torch.zeros_like(v_cache)
        layer.write(k, v, k_copy, v_copy, slots)
        if not (k_copy.float().equal(k_cache.float()) and v_copy.float().equal(v_cache.float())):
            raise RuntimeError("the cache write stored wrong values")

    def parse_size(self, entry: Any) -> CallSize:
        match entry:
            case [seqs, tokens, context]:
                return CallSize(seqs=seqs, tokens=tokens, context=context)
        raise ValueError("a batch must be [sequences, new tokens, context]")

    def check_size(self, size: CallSize) -> None:
        check_count("context", size.context, minimum=size.tokens, maximum=MAX_SAMPLE_TOKENS)

    def typical_size(self, num_tokens: int) -> CallSize:
        """A few tokens are a decode batch, and many are the prefill of one prompt."""
        if num_tokens <= _LARGEST_DECODE_BATCH:
            return CallSize(seqs=num_tokens, tokens=1, context=_TYPICAL_DECODE_CONTEXT)
        return CallSize(seqs=1, tokens=num_tokens, context=num_tokens)

    def count_bytes(self, sample: Sample[AttentionSpec]) -> int:
        """Only the keys and values within some query's window are read."""
        size, inputs = sample.size, sample.inputs
        keys_per_seq = min(size.context, _window_of(sample) + size.tokens - 1)
        bytes_per_key = inputs.k_cache[0, 0].nbytes
        key_and_value_bytes = 2 * size.seqs * keys_per_seq * bytes_per_key
        query_and_output_bytes = 2 * inputs.q.nbytes
        return key_and_value_bytes + query_and_output_bytes

    def count_flops(self, sample: Sample[AttentionSpec]) -> int:
        spec, size, window = sample.spec, sample.size, _window_of(sample)
        query_positions = range(size.context - size.tokens, size.context)
        scores_per_head = sum(min(window, position + 1) for position in query_positions)
        # A score takes one dot product with its key, and weighs one value.
        flops_per_score = 2 * 2 * spec.head_dim
        return size.seqs * spec.num_heads * scores_per_head * flops_per_score


def _reference_options(sample: Sample[AttentionSpec]) -> dict[str, Any]:
    """Return the keywords that make the reference compute what the sample's layer does."""
    spec, layer = sample.spec, sample.layer_arguments
    return {
        "scale": spec.scale,
        "window": spec.window,
        "softcap": spec.softcap,
        "sinks": layer["sinks"],
        "k_scale": layer.get("k_scale", 1.0),
        "v_scale": layer.get("v_scale", 1.0),
    }


def _window_of(sample: Sample[AttentionSpec]) -> int:
    return sample.size.context if sample.spec.window is None else sample.spec.window
