"""Causal attention over a paged KV cache."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from glowplug.checks import check_count, check_dtype, check_positive
from glowplug.ops.spec import Spec


@dataclass(frozen=True)
class AttentionSpec(Spec):
    """`kv_dtype` defaults to `dtype`, and the softmax `scale` to `head_dim ** -0.5`."""

    op = "attention"

    num_heads: int
    num_kv_heads: int
    head_dim: int
    _: KW_ONLY
    page_size: int = 64
    kv_dtype: torch.dtype | None = None
    scale: float | None = None

    def __post_init__(self) -> None:
        self._check(check_count, "num_heads", "num_kv_heads", "head_dim", "page_size")
        if self.num_heads % self.num_kv_heads:
            raise ValueError(
                f"num_heads ({self.num_heads}) must be a multiple of num_kv_heads "
                f"({self.num_kv_heads})"
            )
        if self.kv_dtype is None:
            object.__setattr__(self, "kv_dtype", self.dtype)
        self._check(check_dtype, "dtype", "kv_dtype")
        if self.scale is not None:
            self._check(check_positive, "scale")

    @property
    def group_size(self) -> int:
        """Query heads per KV head."""
        return self.num_heads // self.num_kv_heads

    @property
    def softmax_scale(self) -> float:
        return self.head_dim**-0.5 if self.scale is None else self.scale

    def __str__(self) -> str:
        return f"attention {self.num_heads}/{self.num_kv_heads}x{self.head_dim}"


def reference(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    cu_seqlens_q: Tensor,
    scale: float | None = None,
) -> Tensor:
    """q: [num_tokens, num_heads, head_dim] -> the same in float32. Reads lengths on the host."""
    _, page_size, num_kv_heads, head_dim = k_cache.shape
    scale = head_dim**-0.5 if scale is None else scale
    out = torch.zeros(q.shape, dtype=torch.float32, device=q.device)
    starts = cu_seqlens_q.tolist()
    for seq, length in enumerate(seq_lens.tolist()):
        # The last query sees every key. One that would see none keeps its zeros.
        stop = starts[seq + 1]
        start = max(starts[seq], stop - length)
        if start == stop:
            continue
        position = torch.arange(length, device=q.device)
        where = page_table[seq, position // page_size].long(), position % page_size
        k, v = (
            cache[where].float().repeat_interleave(q.shape[1] // num_kv_heads, dim=1)
            for cache in (k_cache, v_cache)
        )
        scores = torch.einsum("qhd,khd->hqk", q[start:stop].float(), k) * scale
        future = position[None, :] > position[length - (stop - start) :, None]
        weights = scores.masked_fill(future, -torch.inf).softmax(-1)
        out[start:stop] = torch.einsum("hqk,khd->qhd", weights, v)
    return out
