"""Latent attention as plain attention with one KV head, whose keys are also its values."""

import torch
from torch import Tensor

from glowplug.backends.torch.attention import TorchAttention
from glowplug.backends.torch.base import TorchPlan
from glowplug.jit.runtime import Runtime
from glowplug.ops import AttentionSpec
from glowplug.ops.base import Buffers
from glowplug.ops.latent_attention import LatentAttentionPlan, LatentAttentionSpec
from glowplug.ops.limits import Limits


class TorchLatentAttention(TorchPlan[LatentAttentionSpec], LatentAttentionPlan):
    routes = TorchAttention.routes

    def __init__(self, spec: LatentAttentionSpec, runtime: Runtime | None) -> None:
        super().__init__(spec, runtime)
        plain = AttentionSpec(
            spec.num_heads,
            num_kv_heads=1,
            head_dim=spec.key_dim,
            page_size=spec.page_size,
            dtype=spec.dtype,
            kv_dtype=spec.kv_dtype,
            scale=spec.scale,
        )
        self._attention = TorchAttention(plain, runtime)

    def write(
        self, buffers: Buffers, latent: Tensor, k_rope: Tensor, cache: Tensor, slots: Tensor
    ) -> None:
        # The two parts of an entry take the places of a key and a value.
        one_head = cache[:, :, None]
        latent_dim = self.spec.latent_dim
        caches = one_head[..., :latent_dim], one_head[..., latent_dim:]
        self._attention.write(
            self._scales(buffers), latent[:, None], k_rope[:, None], *caches, slots
        )

    def run(
        self,
        buffers: Buffers,
        q: Tensor,
        cache: Tensor,
        page_table: Tensor,
        seq_lens: Tensor,
        cu_seqlens_q: Tensor,
        max_query_len: int,
    ) -> Tensor:
        one_head = cache[:, :, None]
        batch = page_table, seq_lens, cu_seqlens_q, max_query_len
        out = self._attention.run(self._scales(buffers), q, one_head, one_head, *batch)
        return out[..., : self.spec.latent_dim].contiguous()

    def _scales(self, buffers: Buffers) -> Buffers:
        if not self.spec.fp8_cache:
            return {}
        return dict.fromkeys(("k_scale", "v_scale"), buffers["k_scale"])

    def load_kernels(self, limits: Limits, buffers: Buffers | None, device: torch.device) -> None:
        self._attention.load_kernels(limits, None, device)
