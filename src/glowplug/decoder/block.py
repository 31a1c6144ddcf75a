"""`DecoderBlock`: attention and an MLP, on kernels that also do the work between the layers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from glowplug._util.checks import check_count, dtype_name
from glowplug._util.messages import give_warning
from glowplug._util.modules import has_global_hook
from glowplug.backends.base import Plan
from glowplug.backends.block import SplitBlockPlan
from glowplug.backends.providers import WarmupProvider
from glowplug.backends.units import WarmupUnit
from glowplug.decoder import checks, splitting, unfused
from glowplug.decoder.planning import BlockSelection, select_for_plans, select_with_choices
from glowplug.errors import UnsupportedWarning
from glowplug.jit.guard import record_late_call, this_thread
from glowplug.jit.runtime import Runtime, runtime_for
from glowplug.layers import Linear, MoE, PagedAttention
from glowplug.layers.base import Layer
from glowplug.layers.lookahead import check_takes_lookahead
from glowplug.ops import Spec
from glowplug.ops.block import (
    Batch,
    BlockFeatures,
    BlockSpec,
    BlockTensors,
    Norm,
    Residual,
    Rotation,
    Router,
    SplitBranch,
)
from glowplug.ops.limits import Limits

# The fused kernels take the place of exactly these classes' `forward`.
_LAYER_TYPES = (Linear, PagedAttention, MoE)


class BlockWarmupProvider(WarmupProvider):
    """Offers the unit of a block's fused kernels. Its layers offer their own."""

    def get_unit_within(
        self, block: "DecoderBlock", limits: Limits, meta: Runtime | None = None
    ) -> WarmupUnit | None:
        return self._selection(block, meta).warmup_unit(limits)

    def joined_specs(self, block: "DecoderBlock", meta: Runtime | None = None) -> Sequence[Spec]:
        plan = self._selection(block, meta).plan
        return () if plan is None else plan.joined_specs

    def _selection(self, block: "DecoderBlock", meta: Runtime | None) -> BlockSelection:
        device = block.attention.device
        if device.type != "meta":
            return block.selection
        choices = tuple(layer.requested_backend for layer in block.layers())
        runtime = meta or runtime_for(device)
        return select_with_choices(block.spec, runtime, choices)


class DecoderBlock(nn.Module):
    """Attention and an MLP, each with its norm and its residual connection, in few launches.

    The block copies nothing. Its layers keep their weights, and are saved and reloaded as usual.
    Where the fused kernels cannot run, it calls the layers one by one: see `why_unfused`.

    A norm is any module with a `weight`, such as `nn.RMSNorm`. The block reads only that weight,
    and `features` says what to do with it. Likewise it reads the router's `weight` and `bias`.

    In a model that is split over ranks, `output` and `down` or `moe` have a `sum_over`. The block
    then makes their collectives itself, and all ranks must call it alike: see `collective_kinds`.

    Args:
        features: What the block computes between its layers.
        attention_norm: The norm before attention.
        qkv: The layers for q, k and v, or a list of one layer that holds them in that order. With
            `features.k_is_v`, only q and k.
        attention: The paged attention.
        output: The layer after attention.
        mlp_norm: The norm before the MLP.
        gate_up: For a dense MLP, the layers for gate and up, or a list of one that holds both.
        down: For a dense MLP, its last layer.
        router: For experts, a module such as `nn.Linear`, with a weight `[experts, hidden_size]`.
        moe: The experts.
        q_norm: With `features.qk_norm`, the norm of each head of q.
        k_norm: The same for k.
        attention_post_norm: With `features.post_norms`, the norm after `output`.
        mlp_post_norm: With `features.post_norms`, the norm after the MLP.
        stream_scale: With `features.scales_stream`, a module whose `weight: [1]` is the factor.

    Raises:
        TypeError: A module has a wrong type.
        ValueError: The modules do not fit each other, or `features`.
    """

    b12x_warmup_provider = BlockWarmupProvider()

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
        stream_scale: nn.Module | None = None,
    ) -> None:
        checks.check_type("features", features, BlockFeatures)
        checks.check_all_types("qkv", qkv, Linear)
        checks.check_type("attention", attention, PagedAttention)
        checks.check_type("output", output, Linear)
        checks.check_all_types("gate_up", gate_up, Linear)
        if down is not None:
            checks.check_type("down", down, Linear)
        if moe is not None:
            checks.check_type("moe", moe, MoE)

        super().__init__()
        self._features = features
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
        self.stream_scale = stream_scale
        # The layers' plans and `sum_over`s at the last call, and the selection for them.
        self._last_selection: tuple[tuple[Plan, ...], object, BlockSelection] | None = None
        # The shapes of the norms and the router that were last found to fit that selection.
        self._checked_shapes: list[torch.Size] = []
        checks.check_norms_and_router(self, self.spec)

    def __getstate__(self) -> dict[str, Any]:
        # A plan holds loaded binaries, which can be neither copied nor pickled.
        return {**super().__getstate__(), "_last_selection": None}

    @property
    def features(self) -> BlockFeatures:
        """What the block computes between its layers."""
        return self._features

    @property
    def spec(self) -> BlockSpec:
        """The block without its tensors. `warm_up` takes it, as it takes a layer's spec."""
        modules: Any = self._modules
        attention_sum, mlp_sum = self._sums()
        return BlockSpec(
            features=self._features,
            qkv=tuple(layer.spec for layer in modules["qkv"]),
            attention=self.attention.spec,
            output=self.output.spec,
            gate_up=tuple(layer.spec for layer in modules["gate_up"]),
            down=None if self.down is None else self.down.spec,
            moe=None if self.moe is None else self.moe.spec,
            attention_ranks=1 if attention_sum is None else attention_sum.size,
            mlp_ranks=1 if mlp_sum is None else mlp_sum.size,
        )

    def _sums(self) -> splitting.Sums:
        modules: Any = self._modules
        # A block that has neither is refused by its spec.
        last = modules.get("down") or modules.get("moe")
        return modules["output"].sum_over, None if last is None else last.sum_over

    def layers(self) -> list[Layer]:
        """Return the block's `Linear`, `PagedAttention` and `MoE` layers, in the order they run."""
        # Here and in `_tensors`, `_modules` is read directly: each `self.name` takes a microsecond.
        modules: Any = self._modules
        last = modules.get("down") or modules["moe"]
        return [*modules["qkv"], modules["attention"], modules["output"], *modules["gate_up"], last]

    @property
    def selection(self) -> BlockSelection:
        """The fused kernels for the layers' present back ends, or why there are none."""
        return self._select(self.layers())

    def _select(self, layers: list[Layer]) -> BlockSelection:
        plans = tuple(layer.get_plan() for layer in layers)
        sums = self._sums()
        last = self._last_selection
        if last is None or last[0] != plans or last[1] != sums:
            splitting.check_sums(sums, [*self.qkv, *self.gate_up])
            devices = {layer.device for layer in layers}
            if len(devices) > 1:
                found = ", ".join(sorted(map(str, devices)))
                raise ValueError(f"the layers of a block must be on one device, got {found}")
            choices = tuple(layer.requested_backend for layer in layers)
            selection = select_for_plans(self.spec, runtime_for(devices.pop()), choices, plans)
            last = self._last_selection = plans, sums, selection
            self._checked_shapes = []
        return last[2]

    def why_unfused(self) -> str | None:
        """Return why a call would now run the layers one by one, or None if it would be fused.

        That happens on a CPU, where a layer has a hook, and where the weights of the norms or the
        router are not in the layers' dtype. It also happens under `torch.compile`.
        """
        layers = self.layers()
        return _why_not_callable_directly(layers) or _why_unfit(
            self._select(layers), self._tensors(), self.attention.device
        )

    def collective_kinds(self, tokens: int) -> tuple[str, ...]:
        """Return how a fused step of this many tokens communicates. It asks no other rank.

        That is `("all_reduce_norm",)`, `("sequence_parallel",)` or `("sequence_parallel",
        "async_tp")`. It is `()` if the block is not split, or runs unfused.
        """
        tokens = check_count("tokens", tokens)
        plan = self.selection.plan
        if not isinstance(plan, SplitBlockPlan) or self.why_unfused() is not None:
            return ()
        return splitting.kinds_at(plan, self._sums(), self.output, tokens)

    def _norm(self, module: Any) -> Norm | None:
        if module is None:
            return None
        return Norm(module.weight, self._features.norm, self._features.norm_eps)

    def _tensors(self) -> BlockTensors:
        modules: Any = self._modules
        norm: Any = self._norm
        down, router, moe = modules.get("down"), modules.get("router"), modules.get("moe")
        stream_scale = modules.get("stream_scale")
        return BlockTensors(
            attention_norm=norm(modules["attention_norm"]),
            qkv=tuple(layer._buffers for layer in modules["qkv"]),
            q_norm=norm(modules.get("q_norm")),
            k_norm=norm(modules.get("k_norm")),
            attention=modules["attention"]._buffers,
            output=modules["output"]._buffers,
            attention_post_norm=norm(modules.get("attention_post_norm")),
            mlp_norm=norm(modules["mlp_norm"]),
            gate_up=tuple(layer._buffers for layer in modules["gate_up"]),
            down=None if down is None else down._buffers,
            router=None if router is None else Router(router.weight, getattr(router, "bias", None)),
            moe=None if moe is None else moe._buffers,
            mlp_post_norm=norm(modules.get("mlp_post_norm")),
            stream_scale=None if stream_scale is None else stream_scale.weight,
        )

    def forward(
        self,
        residual: Residual,
        k_cache: Tensor,
        v_cache: Tensor,
        batch: Batch,
        rotation: Rotation | None = None,
    ) -> Residual:
        """Run the block on the new tokens of all sequences, and store their keys and values.

        Args:
            residual: `Residual(embeddings)`, or what the block before this one has returned.
            k_cache: `[pages, page_size, num_kv_heads, head_dim]`, as for `PagedAttention`.
            v_cache: The same for values.
            batch: Where the tokens lie in the caches. With `max_query_len=1`, keys are stored and
                read in one launch, so no sequence may read a slot that another sequence fills.
            rotation: RoPE's angles, unless `features.rope` is "none".

        Returns:
            The stream for the next block. After the last block, give it to `finish`.

        Raises:
            TypeError, ValueError: An input has another shape, dtype or device.
            ReloadError: A reload has failed midway.
        """
        tensors = self._tensors()
        if is_compiling():
            return unfused.run(self, tensors, residual, k_cache, v_cache, batch, rotation)

        layers = self.layers()
        for layer in layers:
            layer.check_usable()
        attention: Any = self._modules["attention"]
        device = attention.device
        selection = None if _why_not_callable_directly(layers) else self._select(layers)
        spec = self.spec if selection is None else selection.spec
        num_tokens = checks.check_residual(spec, device, residual)
        checks.check_batch(spec, device, num_tokens, batch)
        checks.check_rotation(spec, device, num_tokens, rotation)
        attention.check_caches(k_cache, v_cache)
        # A norm or the router may have been replaced, and a kernel would read past a short one.
        shapes = [tensor.shape for tensor in tensors.plain()]
        if shapes != self._checked_shapes:
            checks.check_norms_and_router(self, spec)
            self._checked_shapes = shapes

        # The layers answer empty inputs themselves, and refuse to be differentiated.
        is_empty = num_tokens == 0 or batch.page_table.numel() == 0 or k_cache.shape[0] == 0
        needs_layers = is_empty or _needs_gradient(residual)
        if selection is None or needs_layers or _why_unfit(selection, tensors, device):
            if spec.batch_invariant and not is_empty:
                reason = self.why_unfused() or "its input needs a gradient"
                message = f"not batch invariant: {spec} takes torch's norms, since {reason}"
                give_warning(message, UnsupportedWarning, stacklevel=2)
            return unfused.run(self, tensors, residual, k_cache, v_cache, batch, rotation)

        plan = selection.plan
        assert plan is not None
        if batch.lookahead is not None:
            check_takes_lookahead(attention.get_plan())
        earlier_misses = this_thread.misses
        try:
            if spec.ranks > 1:
                assert isinstance(plan, SplitBlockPlan)
                inputs = k_cache, v_cache, batch, rotation
                residual = splitting.run(self, plan, self._sums(), tensors, residual, *inputs)
            else:
                if isinstance(residual.pending, SplitBranch):
                    residual = Residual(self.finish(residual))
                residual = plan.run(tensors, residual, k_cache, v_cache, batch, rotation)
            if tensors.stream_scale is None:
                return residual
            return _with_stream_scale(residual, tensors.stream_scale)
        finally:
            if this_thread.misses != earlier_misses:
                # A stream that is split by tokens has fewer rows than the batch has slots.
                limits = spec.attention.limits_of_call(
                    batch.slots, k_cache, v_cache, batch.page_table
                )
                record_late_call(spec, limits)

    def finish(self, residual: Residual, norm: nn.Module | None = None) -> Tensor:
        """Return the value of the stream that this block has returned, in one launch.

        Under sequence parallelism it also gathers the tokens, so all ranks must call it.

        Args:
            residual: The result of `forward`.
            norm: The model's final norm, which is applied as the block's own norms are.

        Returns:
            `[tokens, hidden_size]`.

        Raises:
            TypeError, ValueError: An input has another shape, dtype or device.
        """
        if is_compiling():
            return unfused.finish(residual, self._norm(norm))
        selection = self.selection
        spec, device = selection.spec, self.attention.device
        num_tokens = checks.check_residual(spec, device, residual)
        final_norm = None
        if norm is not None:
            checks.check_weight("norm", norm, (spec.hidden_size,))
            final_norm = self._norm(norm)
        elif residual.pending is None:
            return residual.hidden

        weight = None if final_norm is None else final_norm.weight
        suits_kernel = weight is None or (weight.dtype == spec.dtype and weight.device == device)
        if (
            selection.plan is None
            or num_tokens == 0
            or _needs_gradient(residual)
            or not suits_kernel
        ):
            return unfused.finish(residual, final_norm)
        earlier_misses = this_thread.misses
        try:
            rows = selection.plan.finish(residual, final_norm)
            if isinstance(residual.pending, SplitBranch):
                rows = residual.pending.split.all_gather(rows)
            return rows
        finally:
            if this_thread.misses != earlier_misses:
                record_late_call(spec, Limits(max_tokens=num_tokens, max_seqs=1, max_seq_len=1))


def _with_stream_scale(residual: Residual, scale: Tensor) -> Residual:
    """Leave the multiplication to the kernel that adds the pending branch."""
    hidden, pending = residual
    if pending is None:
        return Residual(hidden * scale)
    return Residual(hidden, pending._replace(stream_scale=scale))


def _needs_gradient(residual: Residual) -> bool:
    return residual.hidden.requires_grad and torch.is_grad_enabled()


def _why_not_callable_directly(layers: list[Layer]) -> str | None:
    """The fused kernels read a layer's buffers, and skip whatever else a call of it would do."""
    if has_global_hook():
        return "a hook is registered for all modules"
    for layer in layers:
        if type(layer) not in _LAYER_TYPES:
            return f"{type(layer).__name__} is not one of Glowplug's own layers"
        if layer._forward_hooks or layer._forward_pre_hooks:
            return f"its layer {layer.spec} has a hook"
        if "forward" in vars(layer):
            return f"the forward of its layer {layer.spec} has been replaced"
    return None


def _why_unfit(
    selection: BlockSelection, tensors: BlockTensors, device: torch.device
) -> str | None:
    """Return why the block has no fused kernels, or why they cannot read its plain tensors."""
    if selection.plan is None:
        return selection.refusal
    dtype = selection.spec.dtype
    for tensor in tensors.plain():
        if tensor.dtype != dtype or tensor.device != device:
            return (
                f"its norms and router must be {dtype_name(dtype)} on {device}; "
                f"one is {dtype_name(tensor.dtype)} on {tensor.device}"
            )
    return None
