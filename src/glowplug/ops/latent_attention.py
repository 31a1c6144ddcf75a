"""Multi-head latent attention (MLA) over a paged cache, in the absorbed form.

A token's cache entry is its latent followed by its RoPE key. All heads share it: the whole entry is
their key, and the latent alone is their value.
"""

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from glowplug._util.checks import (
    MAX_COUNT,
    check_cache_dtype,
    check_count,
    check_dtype,
    check_positive,
)
from glowplug._util.integers import ceil_div
from glowplug.formats import QuantizedWeight
from glowplug.formats.base import FP8
from glowplug.ops.attention import AttentionOp
from glowplug.ops.base import Buffers, Op
from glowplug.ops.limits import Limits
from glowplug.ops.samples import CallSize, RandomTensors, Sample
from glowplug.ops.spec import Spec


@dataclass(frozen=True)
class LatentAttentionSpec(Spec):
    """Describes a `LatentAttention` layer without its tensors, for `warm_up` and `select`.

    Args:
        num_heads: The number of query heads.
        latent_dim: The size of a token's latent: `kv_lora_rank` in a DeepSeek config.
        rope_dim: The size of a token's RoPE key: `qk_rope_head_dim` there.
        scale: The factor on the scores before the softmax.
        page_size: The number of tokens in a page of the cache.
        dtype: The dtype of the queries and the result, or its name.
        kv_dtype: The dtype of the cache, which may be `torch.float8_e4m3fn`. By default `dtype`.

    Raises:
        TypeError: A field has the wrong type.
        ValueError: A field is out of range.
    """

    op = "latent_attention"
    fields_not_in_str = ("dtype", "page_size", "scale")

    num_heads: int
    latent_dim: int
    rope_dim: int
    _: KW_ONLY
    scale: float
    page_size: int = 64
    kv_dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        self._check(check_count, "num_heads", "latent_dim", "rope_dim", "page_size")
        if self.kv_dtype is None:
            object.__setattr__(self, "kv_dtype", self.dtype)
        self._check(check_dtype, "dtype")
        self._check(check_cache_dtype, "kv_dtype")
        self._check(check_positive, "scale")

    @property
    def fp8_cache(self) -> bool:
        """Whether the cache holds FP8 values."""
        return self.kv_dtype == FP8

    @property
    def key_dim(self) -> int:
        """The size of a query head, and of a token's entry in the cache."""
        return self.latent_dim + self.rope_dim

    @property
    def window(self) -> None:
        """None, as for an `AttentionSpec` whose queries see all earlier keys."""
        return None

    def cache_shapes(self, num_pages: int) -> tuple[tuple[int, ...], ...]:
        """Return the shape of each tensor of a cache with so many pages. There is only one."""
        return ((num_pages, self.page_size, self.key_dim),)

    def limits_of_call(self, *inputs: Any) -> Limits:
        q, _cache, page_table, *_others = inputs
        num_seqs, pages_per_seq = page_table.shape
        max_seq_len = min(pages_per_seq * self.page_size, MAX_COUNT)
        return Limits(max_tokens=len(q), max_seqs=num_seqs, max_seq_len=max_seq_len)

    def __str__(self) -> str:
        name = f"latent_attention {self.num_heads}x{self.latent_dim}+{self.rope_dim}"
        return f"{name} fp8" if self.fp8_cache else name


class LatentAttentionPlan(Protocol):
    """The cache is `[pages, page_size, key_dim]`. If it is FP8, `buffers` holds "k_scale"."""

    def run(
        self,
        buffers: Buffers,
        q: Tensor,
        cache: Tensor,
        page_table: Tensor,
        seq_lens: Tensor,
        cu_seqlens_q: Tensor,
        max_query_len: int,
        /,
    ) -> Tensor:
        """q: [num_tokens, num_heads, key_dim] -> [num_tokens, num_heads, latent_dim].

        The other arguments are as for `AttentionPlan.run`.
        """
        ...

    def write(
        self, buffers: Buffers, latent: Tensor, k_rope: Tensor, cache: Tensor, slots: Tensor, /
    ) -> None:
        """Store `latent: [num_tokens, latent_dim]` and `k_rope: [num_tokens, rope_dim]`.

        A slot is `page * page_size + offset`. A token whose slot is outside the cache is skipped.
        """
        ...


def reference(
    q: Tensor,
    cache: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    cu_seqlens_q: Tensor,
    *,
    latent_dim: int,
    scale: float,
    k_scale: Tensor | float = 1.0,
) -> Tensor:
    """Return float32 `[num_tokens, num_heads, latent_dim]`. Reads the lengths on the host."""
    page_size = cache.shape[1]
    out = torch.zeros(*q.shape[:2], latent_dim, dtype=torch.float32, device=q.device)
    query_starts = cu_seqlens_q.tolist()
    for seq, seq_len in enumerate(seq_lens.tolist()):
        # The last query is at the last key. A query that would see no key keeps its zeros.
        stop = query_starts[seq + 1]
        start = max(query_starts[seq], stop - seq_len)
        if start >= stop:
            continue
        positions = torch.arange(seq_len, device=q.device)
        pages = page_table[seq, positions // page_size].long()
        keys = cache[pages, positions % page_size].float() * k_scale
        scores = torch.einsum("qhd,kd->hqk", q[start:stop].float(), keys) * scale
        query_positions = positions[seq_len - (stop - start) :]
        scores = scores.masked_fill(positions[None, :] > query_positions[:, None], -torch.inf)
        out[start:stop] = torch.einsum("hqk,kd->qhd", scores.softmax(-1), keys[:, :latent_dim])
    return out


class LatentAttentionInputs(NamedTuple):
    q: Tensor
    cache: Tensor
    page_table: Tensor
    seq_lens: Tensor
    cu_seqlens_q: Tensor
    max_query_len: int


class LatentAttentionOp(Op[LatentAttentionSpec]):
    spec_type = LatentAttentionSpec
    plan_type = LatentAttentionPlan
    sizes_key = "batches"
    # Calls have the sizes that those of plain attention have.
    _attention = AttentionOp()

    def layer_arguments(
        self,
        spec: LatentAttentionSpec,
        weights: Mapping[str, QuantizedWeight],
        random: RandomTensors,
    ) -> dict[str, Any]:
        arguments = super().layer_arguments(spec, weights, random)
        if spec.fp8_cache:
            # It is not 1, so a kernel that drops it fails.
            arguments["k_scale"] = 0.75
        return arguments

    def sample_inputs(
        self, spec: LatentAttentionSpec, size: CallSize, random: RandomTensors
    ) -> LatentAttentionInputs:
        """The sequences have equal lengths, and their pages are in random order."""
        num_pages = size.seqs * ceil_div(size.context, spec.page_size)
        (cache_shape,) = spec.cache_shapes(num_pages)
        page_table = random.normal(num_pages).argsort().int().view(size.seqs, -1)
        seq_numbers = torch.arange(size.seqs + 1, dtype=torch.int32, device=random.device)
        return LatentAttentionInputs(
            q=random.normal(size.total_tokens, spec.num_heads, spec.key_dim, dtype=spec.dtype),
            cache=random.normal(*cache_shape, dtype=spec.dtype).to(spec.kv_dtype),
            page_table=page_table,
            seq_lens=page_table.new_full((size.seqs,), size.context),
            cu_seqlens_q=seq_numbers * size.tokens,
            max_query_len=size.tokens,
        )

    def reference(
        self, sample: Sample[LatentAttentionSpec], rows: Tensor, quantized: bool
    ) -> Tensor:
        """Each of the rows becomes a decode step of its own, on the keys that it may see."""
        spec, size, inputs = sample.spec, sample.size, sample.inputs
        position_of_row = size.context - size.tokens + rows % size.tokens
        return reference(
            inputs.q[rows],
            inputs.cache,
            page_table=inputs.page_table[rows // size.tokens],
            seq_lens=position_of_row + 1,
            cu_seqlens_q=torch.arange(len(rows) + 1),
            latent_dim=spec.latent_dim,
            scale=spec.scale,
            k_scale=sample.layer_arguments.get("k_scale", 1.0),
        )

    def specs_to_check(self, dtype: torch.dtype) -> list[LatentAttentionSpec]:
        return [
            LatentAttentionSpec(16, 512, 64, scale=0.07, dtype=dtype),
            LatentAttentionSpec(20, 96, 32, scale=0.1, page_size=16, kv_dtype=FP8, dtype=dtype),
        ]

    def sizes_to_check(self, route_starts: Iterable[int]) -> list[CallSize]:
        """Return a long and a short decode, a step of a few tokens, and a chunk of a prefill."""
        return [
            CallSize(seqs=1, tokens=1, context=600),
            CallSize(seqs=3, tokens=1, context=17),
            CallSize(seqs=1, tokens=3, context=520),
            CallSize(seqs=2, tokens=9, context=70),
        ]

    def check_other_methods(self, layer: Any, sample: Sample[LatentAttentionSpec]) -> None:
        """Copy the sample's first page through `layer.write`, last token first, and compare."""
        spec, page = sample.spec, sample.inputs.cache[:1]
        entries = page[0].float().flip(0) * sample.layer_arguments.get("k_scale", 1.0)
        latent, k_rope = entries.to(spec.dtype).split([spec.latent_dim, spec.rope_dim], dim=1)
        slots = torch.arange(spec.page_size, device=page.device).flip(0)
        copy = torch.zeros_like(page)
        layer.write(latent, k_rope, copy, slots)
        if not copy.float().equal(page.float()):
            raise RuntimeError("the cache write stored wrong values")

    def parse_size(self, entry: Any) -> CallSize:
        return self._attention.parse_size(entry)

    def check_size(self, size: CallSize) -> None:
        self._attention.check_size(size)

    def typical_size(self, num_tokens: int) -> CallSize:
        return self._attention.typical_size(num_tokens)

    def count_bytes(self, sample: Sample[LatentAttentionSpec]) -> int:
        """An entry of the cache counts once, although it is both a key and a value."""
        spec, size, inputs = sample.spec, sample.size, sample.inputs
        cache_bytes = size.seqs * size.context * inputs.cache[0, 0].nbytes
        output_bytes = inputs.q[..., : spec.latent_dim].nbytes
        return cache_bytes + inputs.q.nbytes + output_bytes

    def count_flops(self, sample: Sample[LatentAttentionSpec]) -> int:
        spec, size = sample.spec, sample.size
        scores_per_head = sum(range(size.context - size.tokens + 1, size.context + 1))
        # A score takes one dot product with a whole entry, and weighs one latent.
        flops_per_score = 2 * (spec.key_dim + spec.latent_dim)
        return size.seqs * spec.num_heads * scores_per_head * flops_per_score
