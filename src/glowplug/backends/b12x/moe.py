"""Fused MoE on b12x."""

import sys
import weakref
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from glowplug.backends.b12x.base import B12xPlan, Bucket, compact, ladder
from glowplug.backends.b12x.layout import ExpertLayout
from glowplug.backends.b12x.library import get_b12x_fused_moe
from glowplug.backends.b12x.trials import MoeTrial, Trial
from glowplug.backends.protocol import Buffers, Route
from glowplug.backends.units import Limits
from glowplug.jit.runtime import Runtime
from glowplug.ops import MoeSpec

# Up to here b12x picks its kernel by the exact token count.
_EXACT_TOKENS = 8
# Its quantizers break ties the other way, and the second product spreads that: its own CPU
# references are up to 0.14 from ours. Swapping gate and up gives more than 0.5.
_QUANTIZED_TOLERANCE = 0.3


class B12xMoe(B12xPlan[MoeSpec]):
    def __init__(self, spec: MoeSpec, runtime: Runtime) -> None:
        super().__init__(spec, runtime)
        self._api: Any = get_b12x_fused_moe()
        self.layout = ExpertLayout()
        self._quantizes = spec.why_16_bit is None
        self._mode = "nvfp4" if self._quantizes else "w4a16"
        if self._quantizes:
            self.tolerance = _QUANTIZED_TOLERANCE
            self.routes = (Route(1, None, "quantized", "fused, block-scaled FP4 MMA", "nvfp4"),)
        else:
            self.routes = (Route(1, None, "a16", "fused, weights decoded in registers"),)
        self.notes = spec.notes
        # By each layer's largest buffer: the addresses of all, and b12x's description of them.
        self._experts = WeakIdKeyDictionary()
        self._expert_maps: dict[Bucket, Tensor] = {}

    @staticmethod
    def _bucket(tokens: int) -> Bucket:
        return Bucket(tokens if tokens <= _EXACT_TOKENS else 1 << (tokens - 1).bit_length())

    def buckets(self, limits: Limits) -> list[Bucket]:
        few = range(1, min(limits.tokens, _EXACT_TOKENS) + 1)
        return [Bucket(size) for size in (*few, *ladder(_EXACT_TOKENS, 2, limits.tokens)[1:])]

    def scratch_bytes(self, bucket: Bucket) -> int:
        plan = self._prepared.get(bucket)
        row = 16 * self.spec.top_k + (0 if self._quantizes else 4 * self.spec.hidden_size)
        return bucket.tokens * row + (_scratch_size(plan) if plan else 0)

    def trial(self, checks: bool) -> Trial:
        return MoeTrial(self, checks)

    @cached_property
    def _weight_plan(self) -> Any:
        spec = self.spec
        return self._api.plan_weights(
            # Planned alone, 16-bit activations would overwrite the weights with a repacked form.
            quant_modes=tuple(dict.fromkeys(("nvfp4", self._mode))),
            source_format="modelopt_nvfp4",
            activation=spec.act_fn,
            params_dtype=spec.dtype,
            num_experts=spec.num_experts,
            hidden_size=spec.hidden_size,
            intermediate_size=spec.intermediate_size,
            w13_layout="w13",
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
        )
        if caps.decode_config.w4a16_route_mode == "packed":
            # Without a map, these kernels would sum stale scratch memory for a route to no expert.
            count, device = self.spec.num_experts, self.runtime.device
            self._expert_maps[bucket] = torch.arange(count, dtype=torch.int32, device=device)
        return self._api.plan(caps)

    def _describe(self, buffers: Buffers) -> Any:
        """Return b12x's description of a layer's weights. It points into the layer's buffers."""
        owner = buffers["both_values"]
        own = {name: t for name, t in buffers.items() if name.startswith(("both_", "down_"))}
        addresses = [tensor.data_ptr() for tensor in own.values()]
        known = self._experts.get(owner)
        if known is None or known[0] != addresses:
            # Aliases, or the entry would keep its own key alive.
            experts = self._wrap({name: tensor.detach() for name, tensor in own.items()})
            known = self._experts[owner] = addresses, experts
            weakref.finalize(owner, _forget, owner.data_ptr()).atexit = False
        return known[1]

    def _wrap(self, buffers: Buffers) -> Any:
        arguments: dict[str, Tensor] = {}
        for number, role in (1, "both"), (2, "down"):
            global_scale = buffers[f"{role}_global_scale"]
            arguments |= {
                f"w{number}_fp4": buffers[f"{role}_values"],
                f"w{number}_blockscale": buffers[f"{role}_scales"],
                f"w{number}_global_scale": global_scale,
                # 16-bit activations have no scale, but b12x wants the argument.
                f"a{number}_gscale": buffers[f"{role}_quantizer_scale"]
                if self._quantizes
                else torch.ones_like(global_scale),
            }
        experts = self._api.prepare_weights(
            plan=self._weight_plan, params_dtype=self.spec.dtype, **arguments
        )
        if not self._quantizes:
            return experts
        # b12x has just derived these into tensors of its own, which a reload would not reach.
        return replace(experts, w1_alphas=buffers["both_alpha"], w2_alphas=buffers["down_alpha"])

    def run(self, buffers: Buffers, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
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
