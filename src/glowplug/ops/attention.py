"""Causal attention over a paged KV cache."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from glowplug._util.checks import (
    MAX_COUNT,
    check_cache_dtype,
    check_count,
    check_dtype,
    check_flag,
    check_positive,
)
from glowplug.ops.limits import Limits
from glowplug.ops.spec import Spec


@dataclass(frozen=True)
class AttentionSpec(Spec):
    """`kv_dtype` defaults to `dtype`, and the softmax `scale` to `head_dim ** -0.5`.

    window: how many keys a query sees, its own included.
    softcap: scaled scores become `softcap * tanh(score / softcap)`.
    sinks: each head has a logit that joins the softmax and has no value.
    """

    op = "attention"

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

    def __post_init__(self) -> None:
        self._check(check_count, "num_heads", "num_kv_heads", "head_dim", "page_size")
        if self.num_heads % self.num_kv_heads:
            raise ValueError(
                f"num_heads ({self.num_heads}) must be a multiple of num_kv_heads "
                f"({self.num_kv_heads})"
            )
        if self.kv_dtype is None:
            object.__setattr__(self, "kv_dtype", self.dtype)
        self._check(check_dtype, "dtype")
        self._check(check_cache_dtype, "kv_dtype")
        self._check(check_flag, "sinks")
        for check, name in (
            (check_positive, "scale"),
            (check_positive, "softcap"),
            (check_count, "window"),
        ):
            if getattr(self, name) is not None:
                self._check(check, name)

    @property
    def fp8_cache(self) -> bool:
        return self.kv_dtype == torch.float8_e4m3fn

    @property
    def group_size(self) -> int:
        """Query heads per KV head."""
        return self.num_heads // self.num_kv_heads

    @property
    def softmax_scale(self) -> float:
        return self.head_dim**-0.5 if self.scale is None else self.scale

    def limits_of_call(self, *inputs: Any) -> Limits:
        q, _, _, page_table, *_ = inputs
        num_seqs, num_pages = page_table.shape
        longest = min(num_pages * self.page_size, MAX_COUNT)
        return Limits(max_tokens=len(q), max_seqs=num_seqs, max_seq_len=longest)

    def __str__(self) -> str:
        extras: dict[str, object] = {" fp8": self.fp8_cache, f" window-{self.window}": self.window}
        extras |= {" softcap": self.softcap, " sinks": self.sinks}
        shown = "".join(text for text, present in extras.items() if present)
        return f"attention {self.num_heads}/{self.num_kv_heads}x{self.head_dim}{shown}"


def reference(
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
        if start >= stop:
            continue
        first_query = length - (stop - start)
        position = torch.arange(
            max(0, first_query + 1 - (window or length)), length, device=q.device
        )
        where = page_table[seq, position // page_size].long(), position % page_size
        k, v = (
            (cache[where].float() * factor).repeat_interleave(q.shape[1] // num_kv_heads, dim=1)
            for cache, factor in ((k_cache, k_scale), (v_cache, v_scale))
        )
        scores = torch.einsum("qhd,khd->hqk", q[start:stop].float(), k) * scale
        if softcap is not None:
            scores = softcap * torch.tanh(scores / softcap)
        age = position[start - stop :, None] - position[None, :]
        scores = scores.masked_fill((age < 0) | (age >= (window or length)), -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand(-1, stop - start, 1)], -1)
        weights = scores.softmax(-1)[..., : len(position)]
        out[start:stop] = torch.einsum("hqk,khd->qhd", weights, v)
    return out
