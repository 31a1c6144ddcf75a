"""The layer for multi-head latent attention (MLA)."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.compiler import is_compiling

from glowplug._util.checks import check_count, check_tensor
from glowplug.layers import custom_ops
from glowplug.layers.batch_checks import check_sequences, check_slots
from glowplug.layers.calls import attend_to_latents, write_cache
from glowplug.layers.paged import PagedLayer
from glowplug.layers.staging.latent_attention import LatentUpdate, describe_latent_attention
from glowplug.layers.storage import (
    CheckpointModule,
    FusedNames,
    LoadOptions,
    Part,
    StagedUpdate,
    StorageDescription,
)
from glowplug.ops import LatentAttentionSpec
from glowplug.selection import BackendChoice


class LatentAttention(PagedLayer[LatentAttentionSpec]):
    """Causal multi-head latent attention (MLA) over a paged cache, for inference.

    The caller owns the cache, which is `[pages, page_size, latent_dim + rope_dim]`. It holds each
    token's latent and RoPE key, which all heads share. Store new ones with `write`, and then call
    the layer. One call takes any mix of prefill and decode sequences.

    The layer works in the absorbed form. Multiply each head's query by that head's key projection
    before the call, and its result by its value projection afterwards.

    Args:
        num_heads: The number of query heads.
        latent_dim: The size of a token's latent: `kv_lora_rank` in a DeepSeek config.
        rope_dim: The size of a token's RoPE key: `qk_rope_head_dim` there.
        scale: Multiplies the logits. It has no default, since it follows from the size of a head
            before it is absorbed.
        page_size: The number of tokens in a page.
        dtype: The dtype of queries, of new latents and RoPE keys, and of the output.
        kv_dtype: The dtype of the cache, if it is not `dtype`. It may be FP8.
        k_scale: An FP8 cache holds each value divided by this. It defaults to 1.
        device: Defaults to that of `k_scale`, else to torch's default.
        backend: "auto" takes the first back end that can run the layer. A list of names is an
            order of preference. One name pins that back end, and never falls back.

    Raises:
        TypeError, ValueError: An argument has a wrong type, shape or value.
        NoBackendError: None of the requested back ends can run the layer.
    """

    def __init__(
        self,
        num_heads: int,
        latent_dim: int,
        rope_dim: int,
        *,
        scale: float,
        page_size: int = 64,
        dtype: torch.dtype = torch.bfloat16,
        kv_dtype: torch.dtype | None = None,
        k_scale: Tensor | float | None = None,
        device: torch.device | str | int | None = None,
        backend: BackendChoice = "auto",
    ) -> None:
        spec = LatentAttentionSpec(
            num_heads,
            latent_dim,
            rope_dim,
            scale=scale,
            page_size=page_size,
            dtype=dtype,
            kv_dtype=kv_dtype,
        )
        super().__init__(
            spec,
            backend,
            device,
            scales={"k_scale": k_scale},
            tensors={},
            cache_follows_dtype=kv_dtype is None,
        )

    def write(self, latent: Tensor, k_rope: Tensor, cache: Tensor, slots: Tensor) -> None:
        """Store new tokens in the cache, quantizing them if that is FP8.

        Args:
            latent: `[tokens, latent_dim]`, after its norm, of the layer's dtype.
            k_rope: `[tokens, rope_dim]`, after its rotation.
            cache: `[pages, page_size, latent_dim + rope_dim]`.
            slots: int32 or int64 `[tokens]`: for each token, `page * page_size + offset`. A slot of
                -1, or any other outside the cache, is skipped.

        Raises:
            TypeError, ValueError: An input has another shape, dtype or device.
            ReloadError: A reload has failed midway.
        """
        if self.reload_error is not None:
            self.check_usable()
        spec, device = self.spec, self._device
        check_tensor("latent", latent, ("tokens", spec.latent_dim), (spec.dtype,), device)
        num_tokens = latent.shape[0]
        check_tensor("k_rope", k_rope, (num_tokens, spec.rope_dim), (spec.dtype,), device)
        check_slots(slots, num_tokens, device)
        self.check_caches(cache)

        if latent.requires_grad or k_rope.requires_grad:
            latent, k_rope = latent.detach(), k_rope.detach()
        if is_compiling():
            custom_ops.write_latent(latent, k_rope, cache, slots, list(self.buffers()), self.op_key)
            return
        plan = self.get_plan()
        if num_tokens > 0 and cache.shape[0] > 0:
            write_cache(plan, self._buffers, latent, k_rope, cache, slots)

    def forward(
        self,
        q: Tensor,
        cache: Tensor,
        page_table: Tensor,
        seq_lens: Tensor,
        cu_seqlens_q: Tensor,
        max_query_len: int | None = None,
    ) -> Tensor:
        """Attend from each sequence's new tokens to its cached ones.

        Args:
            q: `[tokens, num_heads, latent_dim + rope_dim]`: the new tokens of all sequences, end to
                end. A head is its absorbed query, and then its rotated part.
            cache: `[pages, page_size, latent_dim + rope_dim]`, with the new tokens written.
            page_table: int32 `[seqs, width]`: each sequence's pages, in order.
            seq_lens: int32 `[seqs]`: each sequence's length, counting its new tokens.
            cu_seqlens_q: int32 `[seqs + 1]`: where each sequence starts in `q`, and the last ends.
            max_query_len: An upper bound on any one sequence's new tokens. Pass 1 for a decode
                batch to spare it the prefill launch. A sequence over the bound gets undefined
                values.

        Returns:
            `[tokens, num_heads, latent_dim]`: each head's weighted mean of the latents. Tokens that
            see no key, or belong to no sequence, get zeros.

        Raises:
            TypeError, ValueError: An input has another shape, dtype or device.
            ReloadError: A reload has failed midway.
        """
        if self.reload_error is not None:
            self.check_usable()
        spec, device = self.spec, self._device
        check_tensor("q", q, ("tokens", spec.num_heads, spec.key_dim), (spec.dtype,), device)
        self.check_caches(cache)
        check_sequences(page_table, seq_lens, cu_seqlens_q, device)
        num_tokens = q.shape[0]
        if max_query_len is None:
            max_query_len = num_tokens

        tensors = q, cache, page_table, seq_lens, cu_seqlens_q
        if is_compiling():
            buffers = list(self.buffers())
            return custom_ops.latent_attention(*tensors, max_query_len, buffers, self.op_key)
        max_query_len = check_count("max_query_len", max_query_len, minimum=min(num_tokens, 1))
        arguments = self.get_plan(), self._buffers, *tensors, max_query_len
        if q.requires_grad or cache.requires_grad:
            return custom_ops.InferenceOnly.apply(attend_to_latents, *arguments)
        return attend_to_latents(*arguments)

    def check_caches(self, cache: Tensor) -> None:
        """Raise `TypeError` or `ValueError` unless the cache suits this layer."""
        spec = self.spec
        assert spec.kv_dtype is not None
        shape = "pages", spec.page_size, spec.key_dim
        check_tensor("cache", cache, shape, (spec.kv_dtype,), self._device)

    def describe_weights(self, path: str, fused: FusedNames) -> StorageDescription:
        return describe_latent_attention(self, path)

    def stage_weights(
        self, path: str, modules: Mapping[Part, CheckpointModule], options: LoadOptions
    ) -> StagedUpdate:
        return LatentUpdate(self, modules, options)
