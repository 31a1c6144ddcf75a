"""The trial of a GEMM plan."""

from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from glowplug.backends.b12x.base import Bucket
from glowplug.backends.b12x.trials.weighted import (
    DISTINCT_TOKENS,
    LARGEST_NORMAL_INPUT,
    WeightedTrial,
)
from glowplug.formats import QuantizedWeight
from glowplug.ops import gemm

if TYPE_CHECKING:
    from glowplug.backends.b12x.gemm import B12xGemm

# The reference expands a weight to float32, so it is given this many rows at a time.
_REFERENCE_ROWS = 1024
# The bias stays small beside the product, so that it cannot hide an error there.
_BIAS_SIZE = 1 / 8


class GemmTrial(WeightedTrial):
    def __init__(self, plan: "B12xGemm", checks: bool) -> None:
        super().__init__(plan, checks)
        self._plan = plan
        spec = plan.spec
        weight = self._random_weight((spec.n, spec.k), largest_input=LARGEST_NORMAL_INPUT)
        self._x = self._random.normal(DISTINCT_TOKENS, spec.k)
        bias = self._random.normal(spec.n) * _BIAS_SIZE
        self._buffers = self._pack({"weight": weight})
        self._buffers["bias"] = bias

        # By whether the activations are quantized, which depends on the token count.
        self._expected: dict[bool, Tensor] = {}
        if checks:
            for quantized in {route.activations == "quantized" for route in plan.routes}:
                self._expected[quantized] = self._reference(weight, quantized) + bias

    def _reference(self, weight: QuantizedWeight, quantized: bool) -> Tensor:
        outputs = []
        for start in range(0, self._plan.spec.n, _REFERENCE_ROWS):
            part = weight.rows(slice(start, start + _REFERENCE_ROWS))
            outputs.append(gemm.reference(self._x, part, quantized=quantized))
        return torch.cat(outputs, dim=1)

    def run(self, bucket: Bucket) -> None:
        # The fewest tokens that use this bucket, which leaves its last tile partly empty.
        tokens = bucket.tokens // 2 + 1
        token_ids = self._random.integers(0, DISTINCT_TOKENS, (tokens,))
        x = self._repeat_tokens(self._x, token_ids)

        def compare(out: Tensor) -> None:
            expected = self._expected[self._quantizes_activations(tokens)]
            self._compare_tokens(bucket, out, expected, token_ids)

        def take_other_tokens() -> None:
            token_ids.add_(1).remainder_(DISTINCT_TOKENS)
            x.copy_(self._x[token_ids])

        self._run_and_replay(partial(self._plan.run, self._buffers, x), compare, take_other_tokens)
