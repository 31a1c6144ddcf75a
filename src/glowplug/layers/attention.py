"""The paged attention layer."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from glowplug._util.checks import (
    FLOAT_DTYPES,
    check_count,
    check_device,
    check_positive,
    check_tensor,
)
from glowplug.errors import ReloadError
from glowplug.layers import custom_ops
from glowplug.layers.calls import run_plan, write_cache
from glowplug.layers.stateful import StatefulLayer
from glowplug.ops import AttentionSpec

_FLOATS = (*FLOAT_DTYPES.values(), torch.float64)


def _as_scale(name: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        value = torch.tensor(check_positive(name, value), device="cpu")
    check_tensor(name, value, (1,) * value.ndim, _FLOATS, value.device)
    value = value.detach().float().reshape(())
    if not value.is_meta:
        check_positive(name, value.item())
    return value


def _as_sinks(value: Any, spec: AttentionSpec) -> Tensor:
    place = getattr(value, "device", torch.device("cpu"))
    check_tensor("sinks", value, (spec.num_heads,), _FLOATS, place)
    if not value.is_meta and not (value < torch.inf).all():
        raise ValueError("sinks must not hold NaN or infinity; minus infinity means no sink")
    return value.detach().contiguous()


class PagedAttention(StatefulLayer[AttentionSpec]):
    """Causal attention over caches of `[pages, page_size, num_kv_heads, head_dim]`.

    The caller owns the caches. An FP8 cache holds each value divided by `k_scale` or `v_scale`,
    which default to 1. `sinks` has a logit per head. `device` defaults to that of those tensors,
    else to torch's default device.
    """

    def __init__(
        self,
        num_heads: int,
        num_kv_heads: int,
        head_dim: int,
        *,
        page_size: int = 64,
        dtype: torch.dtype = torch.bfloat16,
        kv_dtype: torch.dtype | None = None,
        k_scale: Tensor | float | None = None,
        v_scale: Tensor | float | None = None,
        scale: float | None = None,
        window: int | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        device: torch.device | str | int | None = None,
        backend: str = "auto",
    ) -> None:
        spec = AttentionSpec(
            num_heads,
            num_kv_heads,
            head_dim,
            page_size=page_size,
            dtype=dtype,
            kv_dtype=kv_dtype,
            scale=scale,
            window=window,
            softcap=softcap,
            sinks=sinks is not None,
        )
        places = (t.device for t in (sinks, k_scale, v_scale) if isinstance(t, Tensor))
        where = next(places, None) if device is None else check_device(device)
        # Empty, but it lets tools that look for a module's tensors find its device.
        anchor = torch.empty(0, dtype=torch.uint8, device=where)
        super().__init__(spec, backend, anchor.device)
        self.register_buffer("anchor", anchor, persistent=False)
        self._cache_follows_dtype = kv_dtype is None
        state: dict[str, Any] = {} if sinks is None else {"sinks": sinks}
        for name, value in ("k_scale", k_scale), ("v_scale", v_scale):
            if spec.fp8_cache:
                state[name] = 1.0 if value is None else value
            elif value is not None:
                raise ValueError(f"{name} applies only to an FP8 cache; set kv_dtype")
        self._first_selection(spec, anchor.device)
        self._load(state, anchor.device, assign=True)

    def _checked(self, tensors: dict[str, Any]) -> dict[str, Tensor]:
        return {
            name: _as_sinks(value, self.spec) if name == "sinks" else _as_scale(name, value)
            for name, value in tensors.items()
        }

    def _load(self, tensors: dict[str, Any], device: torch.device, assign: bool) -> None:
        checked = self._checked(tensors)
        if not assign:
            self._overwrite(checked)
            return
        self._replace_buffers(
            {n: t.to(device, torch.float32, copy=True) for n, t in checked.items()}
        )
        self._device, self.anchor = device, torch.empty(0, dtype=torch.uint8, device=device)
        self._rebind()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if self._device.type == "meta" and not self.packed_names:
            # No state dict holds anything of this layer, so only a move can take it off the meta
            # device. There is nothing to copy.
            with suppress(NotImplementedError):
                return super()._apply(fn, recurse)
            self._load({}, fn(torch.empty(0, device="cpu")).device, assign=True)
        return super()._apply(fn, recurse)

    def _with_dtype(self, dtype: torch.dtype) -> AttentionSpec:
        kv_dtype = None if self._cache_follows_dtype else self.spec.kv_dtype
        return replace(self.spec, dtype=dtype, kv_dtype=kv_dtype)

    def _check_caches(self, k_cache: Tensor, v_cache: Tensor) -> None:
        spec = self.spec
        assert spec.kv_dtype is not None
        page = spec.page_size, spec.num_kv_heads, spec.head_dim
        check_tensor("k_cache", k_cache, ("pages", *page), (spec.kv_dtype,), self._device)
        check_tensor("v_cache", v_cache, (k_cache.shape[0], *page), (spec.kv_dtype,), self._device)

    def write(self, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
        """Store `k, v: [tokens, num_kv_heads, head_dim]` at `slots = page * page_size + offset`.

        A slot of -1, or any other outside the cache, is skipped.
        """
        if self.reload_error is not None:
            raise ReloadError(self.reload_error)
        spec, device = self.spec, self._device
        heads = spec.num_kv_heads, spec.head_dim
        check_tensor("k", k, ("tokens", *heads), (spec.dtype,), device)
        check_tensor("v", v, (k.shape[0], *heads), (spec.dtype,), device)
        check_tensor("slots", slots, (k.shape[0],), (torch.int32, torch.int64), device)
        self._check_caches(k_cache, v_cache)
        if k.requires_grad or v.requires_grad:
            k, v = k.detach(), v.detach()
        if torch.compiler.is_compiling():
            custom_ops.write_kv(k, v, k_cache, v_cache, slots, list(self.buffers()), self.op_key)
            return
        plan = self._plan or self._bind()
        if k.shape[0] and k_cache.shape[0]:
            write_cache(plan, self._buffers, k, v, k_cache, v_cache, slots)

    def forward(
        self,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        page_table: Tensor,
        seq_lens: Tensor,
        cu_seqlens_q: Tensor,
        max_query_len: int | None = None,
    ) -> Tensor:
        """q: [tokens, num_heads, head_dim] -> the same shape.

        page_table: [seqs, width]; seq_lens: [seqs], counting the new tokens; cu_seqlens_q:
        [seqs + 1]; all int32. `max_query_len` is an upper bound on any one sequence's new tokens:
        pass 1 for a decode batch to spare it the prefill launch. Tokens that see no key, or
        belong to no sequence, get zeros. A sequence over the bound gets undefined values.
        """
        if self.reload_error is not None:
            raise ReloadError(self.reload_error)
        spec, device, index = self.spec, self._device, (torch.int32,)
        check_tensor("q", q, ("tokens", spec.num_heads, spec.head_dim), (spec.dtype,), device)
        self._check_caches(k_cache, v_cache)
        check_tensor("page_table", page_table, ("seqs", "width"), index, device)
        tokens, seqs = q.shape[0], page_table.shape[0]
        check_tensor("seq_lens", seq_lens, (seqs,), index, device)
        check_tensor("cu_seqlens_q", cu_seqlens_q, (seqs + 1,), index, device)
        longest = tokens if max_query_len is None else max_query_len
        inputs = q, k_cache, v_cache, page_table, seq_lens, cu_seqlens_q
        if torch.compiler.is_compiling():
            return custom_ops.attention(*inputs, longest, list(self.buffers()), self.op_key)
        longest = check_count("max_query_len", longest, minimum=min(tokens, 1))
        plan = self._plan or self._bind()
        if not (tokens and page_table.numel() and k_cache.shape[0]):
            return q.new_zeros(q.shape)
        if q.requires_grad or k_cache.requires_grad or v_cache.requires_grad:
            return custom_ops.InferenceOnly.apply(run_plan, plan, self._buffers, *inputs, longest)
        return run_plan(plan, self._buffers, *inputs, longest)
