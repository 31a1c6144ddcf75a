"""Fused MoE on b12x."""

import sys
import weakref
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from glowplug.backends.b12x import template
from glowplug.backends.b12x.base import B12xPlan, Bucket, compact, ladder
from glowplug.backends.b12x.layout import ExpertLayout
from glowplug.backends.b12x.library import get_b12x_fused_moe
from glowplug.backends.b12x.limits import ACT_FNS
from glowplug.backends.b12x.trials import MoeTrial, Trial
from glowplug.backends.base import Buffers, Route
from glowplug.backends.triton.moe import MAP_BINARY, local_ids
from glowplug.jit.binary import Binary
from glowplug.jit.runtime import Runtime
from glowplug.ops import MoeSpec
from glowplug.ops.limits import Limits

# Up to here b12x picks its kernel by the exact token count.
_EXACT_TOKENS = 8
# More would pass the 32-bit offsets of one of its launches in the largest models.
_MOST_TOKENS = 16384
# Its quantizers break ties the other way, and the second product spreads that: its own CPU
# references are up to 0.14 from ours. Swapping gate and up gives more than 0.5.
_QUANTIZED_TOLERANCE = 0.3


class _Fields(NamedTuple):
    """What b12x's objects call one product's tensors."""

    values: tuple[str, ...]
    scales: tuple[str, ...]
    global_scales: tuple[str, ...]
    alpha: str
    quantizer_scale: str


_FIELDS = {
    role: _Fields(
        (f"w{number}_fp4", inner),
        (f"w{number}_blockscale", f"{inner}_scale", f"micro_{inner}_scale"),
        (f"{inner}_global_scale", f"micro_{inner}_global_scale"),
        f"w{number}_alphas",
        f"a{number}_gscale",
    )
    for role, number, inner in (("first", 1, "w13"), ("down", 2, "w2"))
}
_SHARED_FIELDS = {"workspace"}.union(
    *({*names.global_scales, names.alpha, names.quantizer_scale} for names in _FIELDS.values())
)


class B12xMoe(B12xPlan[MoeSpec]):
    def __init__(self, spec: MoeSpec, runtime: Runtime) -> None:
        super().__init__(spec, runtime)
        self._api: Any = get_b12x_fused_moe()
        self.layout = ExpertLayout(spec.format)
        self._quantizes = spec.why_16_bit is None
        self._mode = "nvfp4" if self._quantizes else "w4a16"
        if self._quantizes:
            self.tolerance = _QUANTIZED_TOLERANCE
            self.routes = (Route(1, None, "quantized", "fused, block-scaled FP4 MMA", "nvfp4"),)
        else:
            self.routes = (Route(1, None, "a16", "fused, weights decoded in registers"),)
        self.notes = spec.notes
        self._blank: Any = None
        # Each layer's largest buffer, from its first call until it is freed.
        self._watched = WeakIdKeyDictionary()
        self._expert_maps: dict[Bucket, Tensor] = {}

    @staticmethod
    def _bucket(tokens: int) -> Bucket:
        return Bucket(tokens if tokens <= _EXACT_TOKENS else 1 << (tokens - 1).bit_length())

    def buckets(self, limits: Limits) -> list[Bucket]:
        few = range(1, min(limits.tokens, _EXACT_TOKENS) + 1)
        many = ladder(_EXACT_TOKENS, 2, min(limits.tokens, _MOST_TOKENS))[1:]
        return [Bucket(size) for size in (*few, *many)]

    def helpers(self, limits: Limits) -> list[Binary]:
        return [MAP_BINARY] if self.spec.global_experts else []

    def scratch_bytes(self, bucket: Bucket) -> int:
        plan = self._prepared.get(bucket)
        row = 16 * self.spec.top_k + (0 if self._quantizes else 4 * self.spec.hidden_size)
        return bucket.tokens * row + (_scratch_size(plan) if plan else 0)

    def trial(self, checks: bool) -> Trial:
        return MoeTrial(self, checks)

    @cached_property
    def _weight_plan(self) -> Any:
        spec, nvfp4 = self.spec, self.spec.format == "nvfp4"
        return self._api.plan_weights(
            # Planned alone, 16-bit activations would overwrite the weights with a repacked form.
            quant_modes=tuple(dict.fromkeys(("nvfp4", self._mode))) if nvfp4 else self._mode,
            w4a16_layout=None if self._quantizes else "source_native",
            source_format="modelopt_nvfp4" if nvfp4 else "fp4_e8m0_k32",
            activation=ACT_FNS[spec.act_fn, bool(spec.gated)],
            params_dtype=spec.dtype,
            num_experts=spec.num_experts,
            hidden_size=spec.hidden_size,
            intermediate_size=spec.intermediate_size,
            w13_layout="w13" if nvfp4 else "w31",
        )

    def _prepare(self, bucket: Bucket) -> Any:
        caps = self._api.Caps(
            max_tokens=bucket.tokens,
            num_topk=self.spec.top_k,
            device=self.runtime.device,
            weight_plan=self._weight_plan,
            quant_mode=self._mode,
            core_token_counts=(bucket.tokens,),
            route_num_experts=0,
            swiglu_limit=self.spec.swiglu_limit if self.spec.act_fn == "swigluoai" else None,
        )
        if caps.decode_config.w4a16_route_mode == "packed":
            # Without a map, these kernels would sum stale scratch memory for a route to no expert.
            count, device = self.spec.num_experts, self.runtime.device
            self._expert_maps[bucket] = torch.arange(count, dtype=torch.int32, device=device)
        return self._api.plan(caps)

    def _describe(self, buffers: Buffers) -> Any:
        """Return b12x's object for a layer's weights. It points into the layer's buffers."""
        if (owner := buffers["first_values"]) not in self._watched:
            self._watched[owner] = weakref.finalize(owner, _forget, owner.data_ptr())
        own: dict[str, Any] = {}
        for role, names in _FIELDS.items():
            # b12x keeps views of what it is given, which would keep the buffer itself alive.
            own |= dict.fromkeys(names.values, buffers[f"{role}_values"].detach())
            own |= dict.fromkeys(names.scales, buffers[f"{role}_scales"])
            if self._quantizes:
                own[names.alpha] = buffers[f"{role}_alpha"]
                own[names.quantizer_scale] = buffers[f"{role}_quantizer_scale"]
            elif (scale := buffers.get(f"{role}_global_scale")) is not None:
                own |= dict.fromkeys((*names.global_scales, names.alpha), scale)
        if self._blank is None:
            # What remains is scales of 1, and the barriers of the 16-bit kernels.
            with torch.inference_mode(False):
                self._blank = template.blank(self._prepare_weights(buffers), own, _SHARED_FIELDS)
        return template.fill(self._blank, own)

    def _prepare_weights(self, buffers: Buffers) -> Any:
        arguments: dict[str, Tensor] = {}
        for number, role in enumerate(_FIELDS, 1):
            values, scales = buffers[f"{role}_values"], buffers[f"{role}_scales"]
            ones = values.new_ones(len(values), dtype=torch.float32)
            arguments |= {
                f"w{number}_fp4": values,
                f"w{number}_blockscale": scales
                if self.spec.format == "nvfp4"
                else scales.mT.contiguous(),
                f"w{number}_global_scale": ones,
                f"a{number}_gscale": ones,
            }
        dtype = self.spec.dtype
        return self._api.prepare_weights(plan=self._weight_plan, params_dtype=dtype, **arguments)

    def run(self, buffers: Buffers, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        if x.shape[0] > _MOST_TOKENS:
            pieces = (tensor.split(_MOST_TOKENS) for tensor in (x, topk_ids, topk_weights))
            return torch.cat([self.run(buffers, *piece) for piece in zip(*pieces, strict=True)])
        if self.spec.global_experts:
            topk_ids = local_ids(self.runtime, topk_ids, buffers["expert_map"])
        tokens = x.shape[0]
        bucket = self._bucket(tokens)
        with self.on_device():
            plan = self.prepared(bucket, tokens)
            if self.offline:
                return x.new_empty(x.shape)
            if topk_ids.dtype != torch.int32:
                # b12x would compile again for int64. It skips ids outside the experts, as we do.
                topk_ids = topk_ids.clamp(-1, self.spec.num_experts).int()
            if not self._quantizes and tokens < bucket.tokens:
                # These kernels specialise on the token count.
                more = 0, 0, 0, bucket.tokens - tokens
                x, topk_weights = F.pad(x, more), F.pad(topk_weights, more)
                topk_ids = F.pad(topk_ids, more, value=-1)
            out = x.new_empty(x.shape)
            binding = self._api.bind(
                plan,
                scratch=x.new_empty((_scratch_size(plan),), dtype=torch.uint8),
                a=compact(x),
                experts=self._describe(buffers),
                topk_weights=compact(topk_weights),
                topk_ids=compact(topk_ids),
                output=out,
                route_expert_map=self._expert_maps.get(bucket),
            )
            self._api.run(binding=binding)
        return out if len(out) == tokens else out[:tokens]


def _scratch_size(plan: Any) -> int:
    (scratch,) = plan.scratch_specs()
    return scratch.shape[0]


def _forget(address: int) -> None:
    """b12x keeps all weights that it has run. Its way to drop them would drop its kernels too."""
    state: Any = sys.modules.get("b12x.moe.fused_moe._impl")
    views = getattr(state, "_WEIGHT_CACHE", {})
    for key in [key for key in list(views) if key[0] == address]:
        views.pop(key, None)
        state._LAST_WEIGHTS = None, None
