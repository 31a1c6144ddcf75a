"""Fused MoE on b12x. Its parts are in `moe_details`."""

from bisect import bisect_left
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from glowplug.backends.b12x.base import B12xPlan, Bucket, compact
from glowplug.backends.b12x.library import get_b12x_fused_moe
from glowplug.backends.b12x.moe_details import buckets, recipes
from glowplug.backends.b12x.moe_details.weights import ExpertWeights
from glowplug.backends.b12x.trials import Trial
from glowplug.backends.b12x.trials.moe import MoeTrial
from glowplug.backends.triton.routing import ExpertMapper
from glowplug.backends.triton.weight_quantizer import weight_quantizer
from glowplug.jit.binary import Binary
from glowplug.jit.runtime import Runtime
from glowplug.ops import MoeSpec
from glowplug.ops.base import Buffers
from glowplug.ops.limits import Limits
from glowplug.ops.moe import CLAMPED_ACT_FNS

# A bound on the copies that `run` makes of one expert id and its routing weight.
_COPIED_BYTES_PER_ID = 16


class _Prepared(NamedTuple):
    """What the calls of one bucket share."""

    plan: Any
    scratch_bytes: int
    # The expert map that leaves each valid id as it is, and whether b12x is to be given it.
    identity_map: Tensor
    needs_map: bool


class B12xMoe(B12xPlan[MoeSpec]):
    """b12x's fused kernels route the tokens, run both projections and sum the experts' results."""

    def __init__(self, spec: MoeSpec, runtime: Runtime) -> None:
        super().__init__(spec, runtime)
        self._recipe = recipes.choose_recipe(spec)
        self._api: Any = get_b12x_fused_moe()
        self.layout = self._recipe.layout
        self.weight_quantizer = weight_quantizer(spec, runtime, self.layout)
        self.routes = recipes.list_routes(self._recipe, spec)
        if self._recipe.tolerance is not None:
            self.tolerance = self._recipe.tolerance
        if self._recipe.quant_mode == "w4a16":
            self.notes = spec.notes
        self._bucket_ends = buckets.bucket_ends(self._recipe, spec)
        self._mapper = ExpertMapper(runtime)

    def _bucket(self, tokens: int) -> Bucket:
        return Bucket(self._bucket_ends[bisect_left(self._bucket_ends, tokens)])

    def buckets(self, limits: Limits) -> list[Bucket]:
        last = self._bucket(min(limits.tokens, self._bucket_ends[-1]))
        return [Bucket(end) for end in self._bucket_ends if end <= last.tokens]

    def counts_to_warm(self, bucket: Bucket) -> list[int]:
        """Return token counts that together launch all binaries of `bucket`."""
        previous_end = max((end for end in self._bucket_ends if end < bucket.tokens), default=0)
        counts = range(previous_end + 1, bucket.tokens + 1)
        return buckets.counts_to_warm(self._recipe, self.spec, counts, self.runtime.target.sm_count)

    def helpers(self, limits: Limits) -> list[Binary]:
        return [self._mapper.binary]

    def scratch_bytes(self, bucket: Bucket) -> int:
        prepared = self._prepared.get(bucket)
        b12x_bytes = 0 if prepared is None else prepared.scratch_bytes
        return bucket.tokens * self.spec.top_k * _COPIED_BYTES_PER_ID + b12x_bytes

    def trial(self, checks: bool) -> Trial:
        return MoeTrial(self, checks)

    @cached_property
    def _weights(self) -> ExpertWeights:
        return ExpertWeights(self._api, self._recipe, self.spec, self.runtime.device)

    def _prepare(self, bucket: Bucket) -> _Prepared:
        spec, recipe, device = self.spec, self._recipe, self.runtime.device
        block_rows = None
        if recipe.quant_mode == "w4a16":
            # Left open, b12x would pick it at each call, and need more scratch for some.
            block_rows = buckets.a16_block_rows(spec, bucket.tokens)
        caps = self._api.Caps(
            max_tokens=bucket.tokens,
            num_topk=spec.top_k,
            device=device,
            weight_plan=self._weights.plan,
            quant_mode=recipe.quant_mode,
            core_token_counts=(bucket.tokens,),
            route_num_experts=0,
            swiglu_limit=spec.swiglu_limit if spec.act_fn in CLAMPED_ACT_FNS else None,
            w4a16_block_size_m=block_rows,
        )
        config = recipes.adjust_config(caps.decode_config, recipe, spec, bucket.tokens)
        b12x_plan = self._api.plan(replace(caps, decode_config=config))
        (scratch,) = b12x_plan.scratch_specs()
        # The 16-bit kernels need an expert map to skip an id of no expert. One checks the ids
        # itself, and takes no map.
        checks_ids = recipe is recipes.MXFP4_NATIVE and config.w4a16_route_mode == "direct"
        return _Prepared(
            plan=b12x_plan,
            scratch_bytes=scratch.shape[0],
            identity_map=torch.arange(spec.num_experts, dtype=torch.int32, device=device),
            needs_map=recipe.quant_mode == "w4a16" and not checks_ids,
        )

    def run(self, buffers: Buffers, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        """x: [tokens, hidden_size], topk_ids and topk_weights: [tokens, top_k] -> like `x`."""
        out = x.new_empty(x.shape)
        self.run_into(out, buffers, x, topk_ids, topk_weights)
        return out

    def run_into(self, out: Tensor, buffers: Buffers, *inputs: Tensor) -> None:
        x, topk_ids, topk_weights = inputs
        tokens, most_tokens = x.shape[0], self._bucket_ends[-1]
        if tokens > most_tokens:
            for start in range(0, tokens, most_tokens):
                rows = slice(start, start + most_tokens)
                self.run_into(out[rows], buffers, x[rows], topk_ids[rows], topk_weights[rows])
            return
        with self.on_device():
            prepared = self.prepared(self._bucket(tokens), tokens)
            if self.offline:
                return
            binding = self._api.bind(
                prepared.plan,
                scratch=x.new_empty((prepared.scratch_bytes,), dtype=torch.uint8),
                a=compact(x),
                experts=self._weights.of_layer(buffers),
                topk_weights=compact(topk_weights),
                topk_ids=self._local_ids(topk_ids, buffers, prepared.identity_map),
                output=out,
                route_expert_map=prepared.identity_map if prepared.needs_map else None,
            )
            self._api.run(binding=binding)

    def _local_ids(self, topk_ids: Tensor, buffers: Buffers, identity_map: Tensor) -> Tensor:
        """Return int32 ids of this rank's experts, in one launch at most."""
        if self.spec.global_experts:
            return self._mapper.local_ids(topk_ids, buffers["expert_map"])
        if topk_ids.dtype == torch.int32:
            return compact(topk_ids)
        # Given int64, b12x would convert the ids itself or compile again. Either way it would keep
        # only their low bits, which can turn an id of no expert into a valid one.
        return self._mapper.local_ids(topk_ids, identity_map)
