"""Add the fused kernels to the warmup units of `Linear` and `PagedAttention` layers.

Only a traced graph shows which kernels a layer gets, so warmup builds all that it may get.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import nn

from glowplug.backends.base import Plan, Refusal
from glowplug.backends.units import LoadBinaries, WarmupUnit
from glowplug.errors import TrialError
from glowplug.fusion.attention_quant_op import Heads, heads_of, merge_launcher
from glowplug.fusion.kinds import KINDS, why_takes_no_operand
from glowplug.fusion.norm_rope_op import rope_launcher, writes_with_triton
from glowplug.fusion.split.leading import LeadingLayer, find_leading_layer, summed_widths
from glowplug.fusion.split.rows import rows_launcher
from glowplug.jit.binary import Binary
from glowplug.jit.runtime import Runtime
from glowplug.layers import Linear, PagedAttention
from glowplug.layers.base import Layer, LayerWarmupProvider
from glowplug.ops.limits import Limits
from glowplug.selection import select_on


class _AddsFusedKernels(LayerWarmupProvider):
    def _fused_kernels(self, plan: Plan, limits: Limits) -> Iterator[tuple[Binary, int]]:
        """Yield each binary, and the memory that it needs beyond the plan's own."""
        raise NotImplementedError

    def get_unit_within(
        self, layer: Layer, limits: Limits, meta: Runtime | None = None
    ) -> WarmupUnit:
        unit = super().get_unit_within(layer, limits, meta)
        return self._with_fused_kernels(unit, layer, limits)

    def _with_fused_kernels(self, unit: WarmupUnit, layer: Layer, limits: Limits) -> WarmupUnit:
        load = unit.compile
        if not isinstance(load, LoadBinaries):
            return unit
        plan = select_on(layer.spec, load.runtime, layer.requested_backend).plan
        binaries = list(load.binaries)
        extra_bytes = 0
        for binary, size in self._fused_kernels(plan, limits):
            binaries.append(binary)
            extra_bytes = max(extra_bytes, size)

        load = replace(
            load,
            binaries=tuple(dict.fromkeys(binaries)),
            scratch_bytes=load.scratch_bytes + extra_bytes,
        )
        if load.recover is not None:
            load = replace(load, recover=partial(self._recover, load.recover, layer, limits))
        return WarmupUnit(unit.name, (unit.key, self), load)

    def _recover(
        self,
        recover: Callable[[TrialError], WarmupUnit],
        layer: Layer,
        limits: Limits,
        error: TrialError,
    ) -> WarmupUnit:
        """The back end that takes over reads another layout, and so needs other fused kernels."""
        return self._with_fused_kernels(recover(error), layer, limits)


@dataclass(frozen=True)
class FusedWarmupProvider(_AddsFusedKernels):
    """Warms a `Linear`, or the `MoE` that is a split model's leading layer.

    Attributes:
        kinds: Keys of `KINDS`.
        attention_heads: Those of the attention layers whose result is as wide as the layer's input.
        summed_widths: For the leading layer, the widths of the sums that are normalized in 16 bits.
        ranks: How many ranks may gather the layer's operands.
    """

    kinds: tuple[str, ...] = ()
    attention_heads: tuple[Heads, ...] = ()
    summed_widths: tuple[int, ...] = ()
    ranks: int = 1

    def _fused_kernels(self, plan: Plan, limits: Limits) -> Iterator[tuple[Binary, int]]:
        for width in self.summed_widths:
            launcher = rows_launcher(plan, width)
            if launcher is not None and not isinstance(launcher, str):
                yield launcher.binary, launcher.extra_bytes(limits.tokens)
        if plan.is_fallback or why_takes_no_operand(plan.spec, plan) is not None:
            return
        kinds = [KINDS[name] for name in self.kinds if KINDS[name].why_not(plan.spec, plan) is None]
        for route in plan.routes:
            if route.min_tokens > limits.tokens:
                break
            most_tokens = min(route.max_tokens or limits.tokens, limits.tokens)
            for kind in kinds:
                quantizer = kind.quantizer(plan, route.min_tokens)
                size = quantizer.extra_bytes(most_tokens)
                if self.ranks > 1 and kind.takes_residual:
                    size += quantizer.gathering_bytes(most_tokens, self.ranks)
                yield quantizer.binary, size
            for heads in self.attention_heads:
                merge = merge_launcher(heads, plan, route.min_tokens)
                if merge is not None:
                    yield merge.binary, 0


@dataclass(frozen=True)
class RopeWarmupProvider(_AddsFusedKernels):
    """Warms a `PagedAttention` for RoPE over each of `rotary_dims` values of a head."""

    rotary_dims: tuple[int, ...]

    def _fused_kernels(self, plan: Plan, limits: Limits) -> Iterator[tuple[Binary, int]]:
        if not writes_with_triton(plan):
            return
        for rotary_dim in self.rotary_dims:
            # A graph leaves such a layer unfused, and reports the refusal.
            with suppress(Refusal):
                launcher = rope_launcher(plan, rotary_dim)
                yield launcher.binary, launcher.scratch_bytes(limits.tokens)


def set_up_linears(model: nn.Module, kinds: Collection[str]) -> None:
    """Give each `Linear` the provider for those of `kinds` that may compute its input."""
    row_kinds = {kind for kind in kinds if kind in KINDS}
    all_heads = set()
    if "attention_quant" in kinds:
        all_heads = {heads_of(layer.spec) for layer in _attention_layers(model)}
    for layer in model.modules():
        if not isinstance(layer, Linear):
            continue
        heads = {each for each in all_heads if each.width == layer.spec.k}
        if row_kinds or heads:
            earlier = _provider_of(layer)
            layer.b12x_warmup_provider = replace(
                earlier,
                kinds=_merged(row_kinds, earlier.kinds),
                attention_heads=_merged(heads, earlier.attention_heads),
            )


def set_up_sums(model: nn.Module, gathering_ranks: int) -> LeadingLayer | None:
    """Set up a split model for `all_reduce_norm`, and return its leading layer if it has one.

    gathering_ranks: how many ranks share the tokens, which is 1 without `sequence_parallel`.
    """
    widths = summed_widths(model)
    for layer in model.modules():
        if isinstance(layer, Linear) and layer.spec.k in widths and gathering_ranks > 1:
            layer.b12x_warmup_provider = replace(_provider_of(layer), ranks=gathering_ranks)
    leading = find_leading_layer(model)
    if leading is None:
        return None
    leading.b12x_warmup_provider = replace(_provider_of(leading), summed_widths=widths)
    return LeadingLayer(leading.spec, leading.requested_backend, widths)


def _provider_of(layer: Any) -> FusedWarmupProvider:
    """An earlier `Fusion` of the same model may still be in use, so its provider is added to."""
    provider = layer.b12x_warmup_provider
    return provider if isinstance(provider, FusedWarmupProvider) else FusedWarmupProvider()


def set_up_attention(model: nn.Module, rotary_dims: Mapping[int, Collection[int]]) -> None:
    """Give each `PagedAttention` the provider for the `rotary_dims` of its head size."""
    for layer in _attention_layers(model):
        earlier = getattr(layer.b12x_warmup_provider, "rotary_dims", ())
        layer.b12x_warmup_provider = RopeWarmupProvider(
            _merged(rotary_dims[layer.spec.head_dim], earlier)
        )


def rotary_dims_by_head_dim(model: nn.Module, declared: int | None) -> dict[int, set[int]]:
    """Return for each head size how many of its values RoPE is expected to rotate.

    That only decides what warmup builds. What a graph computes is read from the graph.

    Raises:
        ValueError: `declared` is odd, or fits none of the model's heads.
    """
    head_dims = {layer.spec.head_dim for layer in _attention_layers(model)}
    if declared is not None and (declared % 2 or declared > max(head_dims, default=0)):
        raise ValueError(
            "rotary_dim must be even, and at most the head size of one of the model's "
            f"PagedAttention layers; got {declared} for heads of {sorted(head_dims)}"
        )
    shares = _partial_rotary_factors(model)
    found = {}
    for head_dim in head_dims:
        candidates = {head_dim, *(int(head_dim * share) for share in shares)}
        if declared is not None:
            candidates.add(declared)
        found[head_dim] = {dim for dim in candidates if 0 < dim <= head_dim and dim % 2 == 0}
    return found


def _partial_rotary_factors(model: nn.Module) -> set[float]:
    """Return the shares of a head that the transformers configs in `model` have RoPE rotate."""
    shares = set()
    for module in model.modules():
        parameters = getattr(getattr(module, "config", None), "rope_parameters", None)
        if not isinstance(parameters, Mapping):
            continue
        # There may be one set of parameters for each type of layer.
        for each in (parameters, *parameters.values()):
            if isinstance(each, Mapping) and each.get("partial_rotary_factor") is not None:
                shares.add(each["partial_rotary_factor"])
    return shares


def _attention_layers(model: nn.Module) -> list[PagedAttention]:
    return [module for module in model.modules() if isinstance(module, PagedAttention)]


def _merged(first: Collection[Any], second: Collection[Any]) -> tuple[Any, ...]:
    return tuple(sorted({*first, *second}))
