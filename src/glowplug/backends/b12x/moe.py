"""Fused MoE on b12x.

An expert has two projections: `first`, which is gate and up as one matrix, and `down`. b12x numbers
them 1 and 2, and in places calls the first `w13`.
"""

import sys
import weakref
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from glowplug.backends.b12x.base import B12xPlan, Bucket, compact, ladder
from glowplug.backends.b12x.layout import ExpertLayout
from glowplug.backends.b12x.library import get_b12x_fused_moe
from glowplug.backends.b12x.limits import ACT_FNS, no_kernel_for
from glowplug.backends.b12x.template import fill_template, make_template
from glowplug.backends.b12x.trials import Trial
from glowplug.backends.b12x.trials.moe import MoeTrial
from glowplug.backends.base import Route
from glowplug.backends.triton.routing import ExpertMapper
from glowplug.jit.binary import Binary
from glowplug.jit.runtime import Runtime
from glowplug.ops import MoeSpec
from glowplug.ops.base import Buffers
from glowplug.ops.limits import Limits

# Up to this many tokens, b12x picks its kernel by the exact count, so each count is a bucket.
_MAX_EXACT_TOKENS = 8
# In the largest models, more tokens would overflow the 32-bit offsets of one of b12x's kernels.
_MAX_TOKENS_PER_CALL = 16384
# b12x's quantizers break ties the other way, and the down projection spreads the difference: its
# own CPU references are up to 0.14 from ours. Swapping gate and up gives more than 0.5.
_QUANTIZED_TOLERANCE = 0.3
# A bound on the copies that `run` makes of one expert id and its routing weight.
_COPIED_BYTES_PER_ID = 16
_NO_EXPERT = -1


class _Recipe(NamedTuple):
    """b12x's settings for one weight format and one kind of activations."""

    # The mode that runs, and the modes that the weights are planned for.
    quant_mode: str
    planned_modes: str | tuple[str, ...]
    source_format: str
    # "w13" has the up rows before the gate's, and "w31" after. This must match `ExpertLayout`.
    w13_layout: str
    # "source_native" makes the 16-bit kernels read the weights where they are.
    w4a16_layout: str | None


_RECIPES = {
    ("nvfp4", "quantized"): _Recipe(
        quant_mode="nvfp4",
        planned_modes=("nvfp4",),
        source_format="modelopt_nvfp4",
        w13_layout="w13",
        w4a16_layout=None,
    ),
    ("nvfp4", "a16"): _Recipe(
        quant_mode="w4a16",
        # Planned for "w4a16" alone, b12x would overwrite the weights with a repacked form.
        planned_modes=("nvfp4", "w4a16"),
        source_format="modelopt_nvfp4",
        w13_layout="w13",
        w4a16_layout="source_native",
    ),
    ("mxfp4", "a16"): _Recipe(
        quant_mode="w4a16",
        planned_modes="w4a16",
        source_format="fp4_e8m0_k32",
        w13_layout="w31",
        w4a16_layout="source_native",
    ),
}


class _FieldNames(NamedTuple):
    """The fields of b12x's weight object that hold one projection. Many are aliases."""

    values: tuple[str, ...]
    scales: tuple[str, ...]
    global_scales: tuple[str, ...]
    alpha: str
    quantizer_scale: str


_FIELD_NAMES = {
    "first": _FieldNames(
        values=("w1_fp4", "w13"),
        scales=("w1_blockscale", "w13_scale", "micro_w13_scale"),
        global_scales=("w13_global_scale", "micro_w13_global_scale"),
        alpha="w1_alphas",
        quantizer_scale="a1_gscale",
    ),
    "down": _FieldNames(
        values=("w2_fp4", "w2"),
        scales=("w2_blockscale", "w2_scale", "micro_w2_scale"),
        global_scales=("w2_global_scale", "micro_w2_global_scale"),
        alpha="w2_alphas",
        quantizer_scale="a2_gscale",
    ),
}


def _shared_field_names() -> set[str]:
    """Return the fields that may keep the template's tensor, if a layer has none of its own.

    They are the barriers of the 16-bit kernels, and the scales that are 1 where a recipe has none.
    """
    shared = {"workspace"}
    for names in _FIELD_NAMES.values():
        shared.update(names.global_scales, (names.alpha, names.quantizer_scale))
    return shared


class B12xMoe(B12xPlan[MoeSpec]):
    """b12x's fused kernels route the tokens, run both projections and sum the experts' results."""

    def __init__(self, spec: MoeSpec, runtime: Runtime) -> None:
        super().__init__(spec, runtime)
        self._quantizes = spec.why_16_bit is None
        activations = "quantized" if self._quantizes else "a16"
        if (spec.format, activations) not in _RECIPES:
            raise no_kernel_for(spec)
        self._recipe = _RECIPES[spec.format, activations]
        self._api: Any = get_b12x_fused_moe()
        self.layout = ExpertLayout(spec.format)
        if self._quantizes:
            self.tolerance = _QUANTIZED_TOLERANCE
            self.routes = (
                Route(
                    1,
                    None,
                    activations="quantized",
                    method="fused, block-scaled FP4 MMA",
                    product="nvfp4",
                ),
            )
        else:
            self.routes = (
                Route(1, None, activations="a16", method="fused, weights decoded in registers"),
            )
        self.notes = spec.notes
        self._mapper = ExpertMapper(runtime)
        # Made at the first call. See `template`.
        self._weights_template: Any = None
        # For the `first_values` of each layer that has run, what evicts it from b12x's cache.
        self._finalizers = WeakIdKeyDictionary()
        # For the buckets whose kernels need an expert map. See `_prepare`.
        self._identity_maps: dict[Bucket, Tensor] = {}

    @staticmethod
    def _bucket(tokens: int) -> Bucket:
        if tokens <= _MAX_EXACT_TOKENS:
            return Bucket(tokens)
        next_power_of_two = 1 << (tokens - 1).bit_length()
        return Bucket(next_power_of_two)

    def buckets(self, limits: Limits) -> list[Bucket]:
        max_tokens = min(limits.tokens, _MAX_TOKENS_PER_CALL)
        sizes = list(range(1, min(max_tokens, _MAX_EXACT_TOKENS) + 1))
        if max_tokens > _MAX_EXACT_TOKENS:
            sizes += ladder(2 * _MAX_EXACT_TOKENS, 2, max_tokens)
        return [Bucket(size) for size in sizes]

    def helpers(self, limits: Limits) -> list[Binary]:
        return [self._mapper.binary] if self.spec.global_experts else []

    def scratch_bytes(self, bucket: Bucket) -> int:
        spec = self.spec
        token_bytes = _COPIED_BYTES_PER_ID * spec.top_k
        if not self._quantizes:
            # The padded input and the padded output.
            token_bytes += 2 * spec.hidden_size * spec.dtype.itemsize
        b12x_plan = self._prepared.get(bucket)
        b12x_bytes = 0 if b12x_plan is None else _b12x_scratch_bytes(b12x_plan)
        return bucket.tokens * token_bytes + b12x_bytes

    def trial(self, checks: bool) -> Trial:
        return MoeTrial(self, checks)

    @cached_property
    def _weight_plan(self) -> Any:
        spec, recipe = self.spec, self._recipe
        return self._api.plan_weights(
            quant_modes=recipe.planned_modes,
            w4a16_layout=recipe.w4a16_layout,
            source_format=recipe.source_format,
            activation=ACT_FNS[spec.act_fn, bool(spec.gated)],
            params_dtype=spec.dtype,
            num_experts=spec.num_experts,
            hidden_size=spec.hidden_size,
            intermediate_size=spec.intermediate_size,
            w13_layout=recipe.w13_layout,
        )

    def _prepare(self, bucket: Bucket) -> Any:
        spec, device = self.spec, self.runtime.device
        caps = self._api.Caps(
            max_tokens=bucket.tokens,
            num_topk=spec.top_k,
            device=device,
            weight_plan=self._weight_plan,
            quant_mode=self._recipe.quant_mode,
            core_token_counts=(bucket.tokens,),
            route_num_experts=0,
            swiglu_limit=spec.swiglu_limit if spec.act_fn == "swigluoai" else None,
        )
        if caps.decode_config.w4a16_route_mode == "packed":
            # Without a map, these kernels would sum stale scratch memory for an id of no expert.
            identity = torch.arange(spec.num_experts, dtype=torch.int32, device=device)
            self._identity_maps[bucket] = identity
        return self._api.plan(caps)

    def run(self, buffers: Buffers, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        """x: [tokens, hidden_size], topk_ids and topk_weights: [tokens, top_k] -> like `x`."""
        tokens = x.shape[0]
        if tokens > _MAX_TOKENS_PER_CALL:
            return self._run_in_chunks(buffers, x, topk_ids, topk_weights)
        if self.spec.global_experts:
            topk_ids = self._mapper.local_ids(topk_ids, buffers["expert_map"])
        bucket = self._bucket(tokens)
        with self.on_device():
            b12x_plan = self.prepared(bucket, tokens)
            if self.offline:
                return x.new_empty(x.shape)
            if topk_ids.dtype != torch.int32:
                # b12x would compile again for int64. The clamp keeps an id of no expert from
                # wrapping around to a valid one, so b12x still skips it.
                topk_ids = topk_ids.clamp(_NO_EXPERT, self.spec.num_experts).int()
            # The 16-bit kernels would compile for each token count.
            needs_padding = not self._quantizes and tokens < bucket.tokens
            if needs_padding:
                rows_at_the_end = (0, 0, 0, bucket.tokens - tokens)
                x = F.pad(x, rows_at_the_end)
                topk_weights = F.pad(topk_weights, rows_at_the_end)
                topk_ids = F.pad(topk_ids, rows_at_the_end, value=_NO_EXPERT)
            out = x.new_empty(x.shape)
            binding = self._api.bind(
                b12x_plan,
                scratch=x.new_empty((_b12x_scratch_bytes(b12x_plan),), dtype=torch.uint8),
                a=compact(x),
                experts=self._b12x_weights(buffers),
                topk_weights=compact(topk_weights),
                topk_ids=compact(topk_ids),
                output=out,
                route_expert_map=self._identity_maps.get(bucket),
            )
            self._api.run(binding=binding)
        return out[:tokens] if needs_padding else out

    def _run_in_chunks(
        self, buffers: Buffers, x: Tensor, topk_ids: Tensor, topk_weights: Tensor
    ) -> Tensor:
        outputs = []
        for start in range(0, x.shape[0], _MAX_TOKENS_PER_CALL):
            rows = slice(start, start + _MAX_TOKENS_PER_CALL)
            outputs.append(self.run(buffers, x[rows], topk_ids[rows], topk_weights[rows]))
        return torch.cat(outputs)

    def _b12x_weights(self, buffers: Buffers) -> Any:
        """Return b12x's object for a layer's weights. It points into the layer's buffers."""
        first_values = buffers["first_values"]
        if first_values not in self._finalizers:
            self._finalizers[first_values] = weakref.finalize(
                first_values, _evict_from_b12x_cache, first_values.data_ptr()
            )
        tensors = self._tensors_by_field(buffers)
        if self._weights_template is None:
            # The template outlives this call, and may next be used outside inference mode.
            with torch.inference_mode(False):
                self._weights_template = make_template(
                    self._prepare_weights(buffers), per_layer=tensors, shared=_shared_field_names()
                )
        return fill_template(self._weights_template, tensors)

    def _tensors_by_field(self, buffers: Buffers) -> dict[str, Tensor]:
        """Return a layer's buffers under the names of the fields where b12x looks for them."""
        tensors = {}
        for role, names in _FIELD_NAMES.items():
            # b12x keeps views of the values. Undetached, those would keep the buffer itself alive,
            # and its finalizer would never run.
            values = buffers[f"{role}_values"].detach()
            for name in names.values:
                tensors[name] = values
            scales = buffers[f"{role}_scales"]
            for name in names.scales:
                tensors[name] = scales
            global_scale = buffers.get(f"{role}_global_scale")
            if self._quantizes:
                tensors[names.alpha] = buffers[f"{role}_alpha"]
                tensors[names.quantizer_scale] = buffers[f"{role}_quantizer_scale"]
            elif global_scale is not None:
                # With 16-bit activations there is no input scale, so alpha is the global scale.
                tensors[names.alpha] = global_scale
                for name in names.global_scales:
                    tensors[name] = global_scale
        return tensors

    def _prepare_weights(self, buffers: Buffers) -> Any:
        """Let b12x build the weight object that becomes the template, with global scales of 1."""
        first_values, down_values = buffers["first_values"], buffers["down_values"]
        first_ones = first_values.new_ones(len(first_values), dtype=torch.float32)
        down_ones = down_values.new_ones(len(down_values), dtype=torch.float32)
        return self._api.prepare_weights(
            plan=self._weight_plan,
            params_dtype=self.spec.dtype,
            w1_fp4=first_values,
            w1_blockscale=self._scales_in_source_shape(buffers["first_scales"]),
            w1_global_scale=first_ones,
            a1_gscale=first_ones,
            w2_fp4=down_values,
            w2_blockscale=self._scales_in_source_shape(buffers["down_scales"]),
            w2_global_scale=down_ones,
            a2_gscale=down_ones,
        )

    def _scales_in_source_shape(self, scales: Tensor) -> Tensor:
        """Return block scales in the shape that b12x's `prepare_weights` takes."""
        if self.spec.format == "nvfp4":
            return scales
        if self.spec.format == "mxfp4":
            # `ExpertLayout` stores them transposed, as the kernels read them.
            return scales.mT.contiguous()
        raise no_kernel_for(self.spec)


def _b12x_scratch_bytes(b12x_plan: Any) -> int:
    (scratch,) = b12x_plan.scratch_specs()
    return scratch.shape[0]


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
