"""b12x's object for a layer's experts, pointed at the layer's buffers. See `template`."""

import sys
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from glowplug.backends.b12x.limits import ACT_FNS
from glowplug.backends.b12x.moe_details.recipes import Recipe
from glowplug.backends.b12x.template import fill_template, make_template
from glowplug.backends.swizzle import swizzle
from glowplug.formats import get_format
from glowplug.ops import MoeSpec
from glowplug.ops.base import Buffers

# The template is made from this many experts. With one, b12x would not check the input scales.
_TEMPLATE_EXPERTS = 2


class _FieldNames(NamedTuple):
    """The fields of b12x's weight object that hold one projection. Many are aliases."""

    values: tuple[str, ...]
    scales: tuple[str, ...]
    alpha: tuple[str, ...]
    quantizer_scale: str


_FIELD_NAMES = {
    "first": _FieldNames(
        values=("w1_fp4", "w13", "w13_rp"),
        scales=("w1_blockscale", "w13_scale", "micro_w13_scale", "w13_sfb"),
        alpha=("w1_alphas", "w13_global_scale", "micro_w13_global_scale"),
        quantizer_scale="a1_gscale",
    ),
    "down": _FieldNames(
        values=("w2_fp4", "w2", "w2_rp"),
        scales=("w2_blockscale", "w2_scale", "micro_w2_scale", "w2_sfb"),
        alpha=("w2_alphas", "w2_global_scale", "micro_w2_global_scale"),
        quantizer_scale="a2_gscale",
    ),
}
# All layers of a plan share the barriers of the 16-bit kernels.
_SHARED_FIELD_NAMES = ("workspace",)


class ExpertWeights:
    """Gives b12x the weights of any layer with one spec, and holds none of them.

    Attributes:
        plan: b12x's plan for such weights.
    """

    def __init__(self, api: Any, recipe: Recipe, spec: MoeSpec, device: torch.device) -> None:
        self._api = api
        self._recipe = recipe
        self._spec = spec
        self._device = device
        self.plan = self._plan_weights(spec.num_experts)
        # In place of the scales that a layout does not have.
        self._ones = torch.ones(spec.num_experts, dtype=torch.float32, device=device)
        self._template: Any = None
        # For the `first_values` of each layer that has run, what evicts it from b12x's cache.
        self._finalizers = WeakIdKeyDictionary()

    def of_layer(self, buffers: Buffers) -> Any:
        """Return b12x's object for a layer's weights. It points into the layer's buffers."""
        first_values = buffers["first_values"]
        if first_values not in self._finalizers:
            self._finalizers[first_values] = weakref.finalize(
                first_values, _evict_from_b12x_cache, first_values.data_ptr()
            )
        tensors = self._tensors_by_field(buffers)
        if self._template is None:
            # The template outlives this call, and may next be used outside inference mode.
            with torch.inference_mode(False):
                template = make_template(self._prepare_blank(), tensors, _SHARED_FIELD_NAMES)
            full_size = {"plan": self.plan, "num_experts": self._spec.num_experts}
            self._template = fill_template(template, full_size)
        return fill_template(self._template, tensors)

    def _tensors_by_field(self, buffers: Buffers) -> dict[str, Tensor]:
        """Return a layer's buffers under the names of the fields where b12x looks for them."""
        tensors: dict[str, Any] = {}
        for role, names in _FIELD_NAMES.items():
            # b12x keeps views of the values. Undetached, those would keep the buffer itself alive,
            # and its finalizer would never run.
            tensors |= dict.fromkeys(names.values, buffers[f"{role}_values"].detach())
            tensors |= dict.fromkeys(names.scales, buffers[f"{role}_scales"])
            tensors |= dict.fromkeys(names.alpha, buffers.get(f"{role}_alpha", self._ones))
            tensors[names.quantizer_scale] = buffers.get(f"{role}_quantizer_scale", self._ones)
        return tensors

    def _plan_weights(self, num_experts: int) -> Any:
        spec, recipe = self._spec, self._recipe
        return self._api.plan_weights(
            quant_modes=recipe.quant_mode,
            w4a16_layout=recipe.w4a16_layout,
            source_format=recipe.source_format,
            activation=ACT_FNS[spec.act_fn, bool(spec.gated)],
            params_dtype=spec.dtype,
            num_experts=num_experts,
            hidden_size=spec.hidden_size,
            intermediate_size=spec.intermediate_size,
            w13_layout="w31" if recipe.layout.gate_first else "w13",
        )

    def _prepare_blank(self) -> Any:
        """Let b12x build its object for a few experts of zeros, which it may repack in place."""
        spec = self._spec
        first_rows = spec.intermediate_size * (2 if spec.gated else 1)
        first_values, first_scales = self._blank_matrices(first_rows, spec.hidden_size)
        down_values, down_scales = self._blank_matrices(spec.hidden_size, spec.intermediate_size)
        # b12x shares a quantized input only if the input scales are equal, as ours are after every
        # reload. Given an inference tensor it checks that once, and then does not watch for writes.
        with torch.inference_mode():
            ones = torch.ones(_TEMPLATE_EXPERTS, dtype=torch.float32, device=self._device)
        return self._api.prepare_weights(
            plan=self._plan_weights(_TEMPLATE_EXPERTS),
            params_dtype=spec.dtype,
            w1_fp4=first_values,
            w1_blockscale=first_scales,
            w1_global_scale=ones,
            a1_gscale=ones,
            w2_fp4=down_values,
            w2_blockscale=down_scales,
            w2_global_scale=ones,
            a2_gscale=ones,
            immutable_input_scales=True,
        )

    def _blank_matrices(self, n: int, k: int) -> tuple[Tensor, Tensor]:
        """Return values and block scales, as b12x's `prepare_weights` takes them."""
        codec, shape = get_format(self._spec.format), (_TEMPLATE_EXPERTS, n, k)
        values = torch.zeros(codec.values_shape(shape), dtype=torch.uint8, device=self._device)
        scales = values.new_zeros(codec.scales_shape(shape), dtype=codec.scale_dtype)
        return values, scales if codec.exponent_scales else swizzle(scales)


def _evict_from_b12x_cache(address: int) -> None:
    """Drop b12x's views of the weights at `address`, so that their memory is freed.

    b12x keeps all weights that it has run. Its own `clear_caches` would drop its kernels too.
    """
    b12x_state: Any = sys.modules.get("b12x.moe.fused_moe._impl")
    cached_weights = getattr(b12x_state, "_WEIGHT_CACHE", {})
    for key in list(cached_weights):
        if key[0] == address:
            cached_weights.pop(key, None)
            b12x_state._LAST_WEIGHTS = None, None
