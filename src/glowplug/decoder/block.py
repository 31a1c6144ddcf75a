"""`DecoderBlock`: attention and an MLP, on kernels that also do the work between the layers."""

from collections.abc import Sequence

from torch import Tensor, nn

from glowplug.backends.block import LayerPlans
from glowplug.decoder import unfused
from glowplug.decoder.planning import BlockSelection, select_for_plans
from glowplug.jit.runtime import runtime_for
from glowplug.layers import Linear, MoE, PagedAttention
from glowplug.ops.block import (
    Batch,
    BlockFeatures,
    BlockSpec,
    BlockTensors,
    Norm,
    Residual,
    Rotation,
    Router,
)


class DecoderBlock(nn.Module):
    """Attention and an MLP, each with its norm and its residual connection."""

    def __init__(
        self,
        features: BlockFeatures,
        *,
        attention_norm: nn.Module,
        qkv: Sequence[Linear],
        attention: PagedAttention,
        output: Linear,
        mlp_norm: nn.Module,
        gate_up: Sequence[Linear] = (),
        down: Linear | None = None,
        router: nn.Module | None = None,
        moe: MoE | None = None,
        q_norm: nn.Module | None = None,
        k_norm: nn.Module | None = None,
        attention_post_norm: nn.Module | None = None,
        mlp_post_norm: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.features = features
        self.attention_norm = attention_norm
        self.qkv = nn.ModuleList(qkv)
        self.q_norm = q_norm
        self.k_norm = k_norm
        self.attention = attention
        self.output = output
        self.attention_post_norm = attention_post_norm
        self.mlp_norm = mlp_norm
        self.gate_up = nn.ModuleList(gate_up)
        self.down = down
        self.router = router
        self.moe = moe
        self.mlp_post_norm = mlp_post_norm

    @property
    def spec(self) -> BlockSpec:
        return BlockSpec(
            features=self.features,
            qkv=tuple(layer.spec for layer in self.qkv),
            attention=self.attention.spec,
            output=self.output.spec,
            gate_up=tuple(layer.spec for layer in self.gate_up),
            down=None if self.down is None else self.down.spec,
            moe=None if self.moe is None else self.moe.spec,
        )

    @property
    def selection(self) -> BlockSelection:
        plans = LayerPlans(
            qkv=tuple(layer.get_plan() for layer in self.qkv),
            attention=self.attention.get_plan(),
            output=self.output.get_plan(),
            gate_up=tuple(layer.get_plan() for layer in self.gate_up),
            down=None if self.down is None else self.down.get_plan(),
            moe=None if self.moe is None else self.moe.get_plan(),
        )
        runtime = runtime_for(self.attention.device)
        return select_for_plans(self.spec, plans, runtime, self.attention.backend)

    def why_unfused(self) -> str | None:
        """Return why the block would call its layers one by one now, or None if it is fused."""
        return self.selection.refusal

    def _norm(self, module):
        if module is None:
            return None
        return Norm(module.weight, self.features.norm, self.features.norm_eps)

    def _tensors(self) -> BlockTensors:
        router = self.router
        return BlockTensors(
            attention_norm=self._norm(self.attention_norm),
            qkv=tuple(layer._buffers for layer in self.qkv),
            q_norm=self._norm(self.q_norm),
            k_norm=self._norm(self.k_norm),
            attention=self.attention._buffers,
            output=self.output._buffers,
            attention_post_norm=self._norm(self.attention_post_norm),
            mlp_norm=self._norm(self.mlp_norm),
            gate_up=tuple(layer._buffers for layer in self.gate_up),
            down=None if self.down is None else self.down._buffers,
            router=None if router is None else Router(router.weight, getattr(router, "bias", None)),
            moe=None if self.moe is None else self.moe._buffers,
            mlp_post_norm=self._norm(self.mlp_post_norm),
        )

    def forward(
        self,
        residual: Residual,
        k_cache: Tensor,
        v_cache: Tensor,
        batch: Batch,
        rotation: Rotation | None = None,
    ) -> Residual:
        plan = self.selection.plan
        if plan is None:
            return unfused.run(self, self._tensors(), residual, k_cache, v_cache, batch, rotation)
        return plan.run(self._tensors(), residual, k_cache, v_cache, batch, rotation)

    def finish(self, residual: Residual, norm: nn.Module | None = None) -> Tensor:
        plan = self.selection.plan
        if plan is None:
            return unfused.finish(residual, self._norm(norm))
        return plan.finish(residual, self._norm(norm))
