"""The paged attention layer."""

from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling

from glowplug._util.checks import (
    check_count,
    check_flag,
    check_tensor,
)
from glowplug.checkpoints.sources import SOURCE_FLOATS
from glowplug.layers import custom_ops
from glowplug.layers.batch_checks import check_sequences, check_slots
from glowplug.layers.calls import attend_into, attend_with_lse, has_no_keys, run_plan, write_cache
from glowplug.layers.lookahead import (
    attend_with_lookahead,
    attention_with_lookahead,
    check_lookahead,
)
from glowplug.layers.outputs import check_out, needs_autograd
from glowplug.layers.paged import PagedLayer, as_scale
from glowplug.layers.staging.attention import AttentionUpdate, describe_attention
from glowplug.layers.storage import (
    CheckpointModule,
    FusedNames,
    LoadOptions,
    Part,
    StagedUpdate,
    StorageDescription,
)
from glowplug.ops import AttentionSpec
from glowplug.selection import BackendChoice


class PagedAttention(PagedLayer[AttentionSpec]):
    """Causal attention over a paged KV cache, for inference.

    One call takes any mix of prefill and decode sequences. The caller owns the caches, which are
    `[pages, page_size, num_kv_heads, head_dim]`. Store new keys and values with `write`, and then
    call the layer.

    Args:
        num_heads: The number of query heads, a multiple of `num_kv_heads`.
        num_kv_heads: The number of key and value heads.
        head_dim: The size of each head.
        page_size: The number of tokens in a page.
        dtype: The dtype of queries, of new keys and values, and of the output.
        kv_dtype: The dtype of the caches, if it is not `dtype`. It may be FP8.
        k_scale: An FP8 cache holds each key divided by this. It defaults to 1.
        v_scale: The same for values.
        scale: Multiplies the logits. It defaults to `head_dim ** -0.5`.
        window: For a sliding window, how many keys a token sees, counting its own.
        softcap: Limits each logit to `softcap * tanh(logit / softcap)`.
        sinks: `[num_heads]`: for each head, one more logit that takes part in the softmax.
        bidirectional: Calls may give a `lookahead`, as for the tokens of an image, which see each
            other. Warmup then builds one more kernel.
        device: Defaults to that of `sinks`, `k_scale` or `v_scale`, else to torch's default.
        backend: "auto" takes the first back end that can run the layer. A list of names is an
            order of preference. One name pins that back end, and never falls back.
        batch_invariant: A token's result has the same bits in any batch, and in prefill, chunked
            prefill or decode, at a cost in speed.

    Raises:
        TypeError, ValueError: An argument has a wrong type, shape or value.
        NoBackendError: None of the requested back ends can run the layer.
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
        bidirectional: bool = False,
        device: torch.device | str | int | None = None,
        backend: BackendChoice = "auto",
        batch_invariant: bool = False,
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
            bidirectional=bidirectional,
            batch_invariant=batch_invariant,
        )
        super().__init__(
            spec,
            backend,
            device,
            scales={"k_scale": k_scale, "v_scale": v_scale},
            tensors={} if sinks is None else {"sinks": sinks},
            cache_follows_dtype=kv_dtype is None,
        )

    def write(self, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
        """Store new keys and values in the caches, quantizing them if those are FP8.

        Args:
            k: `[tokens, num_kv_heads, head_dim]`, of the layer's dtype.
            v: The same.
            k_cache: `[pages, page_size, num_kv_heads, head_dim]`.
            v_cache: The same.
            slots: int32 or int64 `[tokens]`: for each token, `page * page_size + offset`. A slot of
                -1, or any other outside the cache, is skipped.

        Raises:
            TypeError, ValueError: An input has another shape, dtype or device.
            ReloadError: A reload has failed midway.
        """
        if self.reload_error is not None:
            self.check_usable()
        spec, device = self.spec, self._device
        token_shape = spec.num_kv_heads, spec.head_dim
        check_tensor("k", k, ("tokens", *token_shape), (spec.dtype,), device)
        num_tokens = k.shape[0]
        check_tensor("v", v, (num_tokens, *token_shape), (spec.dtype,), device)
        check_slots(slots, num_tokens, device)
        self.check_caches(k_cache, v_cache)

        if k.requires_grad or v.requires_grad:
            k, v = k.detach(), v.detach()
        if is_compiling():
            custom_ops.write_kv(k, v, k_cache, v_cache, slots, list(self.buffers()), self.op_key)
            return
        plan = self._plan
        if plan is None:
            plan = self.get_plan()
        if num_tokens > 0 and k_cache.shape[0] > 0:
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
        *,
        out: Tensor | None = None,
        return_lse: bool = False,
        lookahead: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Attend from each sequence's new tokens to its cached keys and values.

        Args:
            q: `[tokens, num_heads, head_dim]`: the new tokens of all sequences, end to end.
            k_cache: `[pages, page_size, num_kv_heads, head_dim]`, with the new keys written.
            v_cache: The same for values.
            page_table: int32 `[seqs, width]`: each sequence's pages, in order.
            seq_lens: int32 `[seqs]`: each sequence's length, counting its new tokens.
            cu_seqlens_q: int32 `[seqs + 1]`: where each sequence starts in `q`, and the last ends.
            max_query_len: An upper bound on any one sequence's new tokens. Pass 1 for a decode
                batch to spare it the prefill launch. A sequence over the bound gets undefined
                values.
            out: Where to write the result. It may be strided, and may overlap an input.
            return_lse: Also return the log-sum-exp, by which results over disjoint keys are merged.
            lookahead: int32 `[tokens]`, for a `bidirectional` layer: how many of the tokens after
                it each token sees too, up to the end of its sequence. A window still counts back
                from the token itself. It cannot be combined with `return_lse`.

        Returns:
            A tensor like `q`: `out` itself, if that is given. Tokens that see no key, or belong to
            no sequence, get zeros.

            With `return_lse`, that and float32 `[tokens, num_heads]`: the natural log of the sum of
            `exp(score)` over a token's keys and its sink. The scores are scaled and soft-capped. It
            is minus infinity if there is nothing to sum, and for tokens of no sequence.

        Raises:
            TypeError, ValueError: An input or `out` has another shape, dtype or device. Or
                `return_lse` is set, and the layer's back end cannot give the log-sum-exp. Or
                the layer or its back end takes no `lookahead`.
            ReloadError: A reload has failed midway.
        """
        if self.reload_error is not None:
            self.check_usable()
        spec, device = self.spec, self._device
        check_tensor("q", q, ("tokens", spec.num_heads, spec.head_dim), (spec.dtype,), device)
        self.check_caches(k_cache, v_cache)
        check_sequences(page_table, seq_lens, cu_seqlens_q, device)
        num_tokens = q.shape[0]
        if max_query_len is None:
            max_query_len = num_tokens

        inputs = q, k_cache, v_cache, page_table, seq_lens, cu_seqlens_q
        if lookahead is not None:
            return self._forward_with_lookahead(inputs, max_query_len, lookahead, out, return_lse)
        if out is not None or return_lse is not False:
            return self._forward_with_options(inputs, max_query_len, out, return_lse)
        if is_compiling():
            return custom_ops.attention(*inputs, max_query_len, list(self.buffers()), self.op_key)
        max_query_len = check_count("max_query_len", max_query_len, minimum=min(num_tokens, 1))
        plan = self._plan
        if plan is None:
            plan = self.get_plan()
        if has_no_keys(q, k_cache, page_table):
            return q.new_zeros(q.shape)
        if q.requires_grad or k_cache.requires_grad or v_cache.requires_grad:
            return custom_ops.InferenceOnly.apply(
                run_plan, plan, self._buffers, *inputs, max_query_len
            )
        return run_plan(plan, self._buffers, *inputs, max_query_len)

    def _forward_with_lookahead(
        self,
        inputs: tuple[Any, ...],
        max_query_len: int,
        lookahead: Tensor,
        out: Tensor | None,
        return_lse: bool,
    ) -> Tensor:
        q, k_cache, v_cache, *_metadata = inputs
        check_lookahead(self.spec, lookahead, q.shape[0], self._device)
        if check_flag("return_lse", return_lse):
            raise ValueError("return_lse=True cannot be combined with a lookahead")
        if out is not None:
            check_out(out, q.shape, like=q)
        inputs = *inputs, max_query_len, lookahead
        if is_compiling():
            result = attention_with_lookahead(*inputs, list(self.buffers()), self.op_key)
        elif needs_autograd(q, k_cache, v_cache):
            result = custom_ops.InferenceOnly.apply(
                attend_with_lookahead, self.get_plan(), self._buffers, *inputs
            )
        else:
            result = attend_with_lookahead(self.get_plan(), self._buffers, *inputs)
        return result if out is None else out.copy_(result)

    def _forward_with_options(
        self, inputs: tuple[Any, ...], max_query_len: int, out: Tensor | None, return_lse: bool
    ) -> Tensor | tuple[Tensor, Tensor]:
        q, k_cache, v_cache, *_metadata = inputs
        check_flag("return_lse", return_lse)
        if not is_compiling():
            max_query_len = check_count("max_query_len", max_query_len, minimum=min(len(q), 1))
        inputs = *inputs, max_query_len
        if out is None:
            return self._attend_with_lse(inputs)

        check_out(out, q.shape, like=q)
        if needs_autograd(out, q, k_cache, v_cache):
            if not return_lse:
                return out.copy_(cast(Tensor, PagedAttention.forward(self, *inputs)))
            result, lse = self._attend_with_lse(inputs)
            return out.copy_(result), lse
        if is_compiling():
            buffers = list(self.buffers())
            lse = custom_ops.attention_into(out, *inputs, buffers, self.op_key, return_lse)
            return (out, lse) if return_lse else out
        if return_lse:
            return attend_with_lse(out, self.get_plan(), self._buffers, *inputs)
        attend_into(out, self.get_plan(), self._buffers, *inputs)
        return out

    def _attend_with_lse(self, inputs: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
        """Return both results in new tensors."""
        if is_compiling():
            return custom_ops.attention_with_lse(*inputs, list(self.buffers()), self.op_key)
        q, k_cache, v_cache, *_others = inputs
        plan = self.get_plan()
        if needs_autograd(q, k_cache, v_cache):
            return custom_ops.InferenceOnly.apply(
                attend_with_lse, None, plan, self._buffers, *inputs
            )
        return attend_with_lse(None, plan, self._buffers, *inputs)

    def check_caches(self, k_cache: Tensor, v_cache: Tensor) -> None:
        """Raise `TypeError` or `ValueError` unless the caches suit this layer."""
        spec, device = self.spec, self._device
        assert spec.kv_dtype is not None
        page_shape = spec.page_size, spec.num_kv_heads, spec.head_dim
        check_tensor("k_cache", k_cache, ("pages", *page_shape), (spec.kv_dtype,), device)
        check_tensor("v_cache", v_cache, (k_cache.shape[0], *page_shape), (spec.kv_dtype,), device)

    # Storage of the scales and sinks

    def check_tensors(self, tensors: Mapping[str, Any]) -> dict[str, Tensor]:
        checked = {}
        for name, value in tensors.items():
            if name == "sinks":
                checked[name] = _as_sinks(value, self.spec.num_heads)
            else:
                checked[name] = as_scale(name, value)
        return checked

    def describe_weights(self, path: str, fused: FusedNames) -> StorageDescription:
        return describe_attention(self, path)

    def stage_weights(
        self, path: str, modules: Mapping[Part, CheckpointModule], options: LoadOptions
    ) -> StagedUpdate:
        return AttentionUpdate(self, path, modules, options)


def _as_sinks(sinks: Tensor, num_heads: int) -> Tensor:
    """Check the sinks, and return them as float32."""
    # Any device will do. What is no tensor at all is refused by `check_tensor`.
    device = getattr(sinks, "device", torch.device("cpu"))
    check_tensor("sinks", sinks, (num_heads,), SOURCE_FLOATS, device)
    if not sinks.is_meta and not (sinks < torch.inf).all():
        raise ValueError("sinks must not hold NaN or infinity; minus infinity means no sink")
    return sinks.detach().float().contiguous()
