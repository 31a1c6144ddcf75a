"""What the trials of GEMM and MoE share: random quantized weights, and repeated tokens."""

import math
from typing import Any

import torch
from torch import Tensor

from glowplug.backends.b12x.base import B12xPlan, Bucket
from glowplug.backends.b12x.trials.base import Trial
from glowplug.formats import QuantizedWeight, get_format
from glowplug.formats.base import FP8

# Every call repeats this many distinct tokens, so that one small reference serves all buckets.
DISTINCT_TOKENS = 8
# Few values of a standard normal distribution are larger.
LARGEST_NORMAL_INPUT = 5

# With the top bit of its exponent cleared, an E4M3 value is below 2 and is not NaN.
_E4M3_BELOW_TWO_MASK = 0xBF
# The E4M3 codes of the block scales from 64 to 448. The end, which is excluded, is NaN.
_E4M3_SCALE_CODES = (0x68, 0x7F)
# A power-of-two scale is stored as its exponent plus this.
_EXPONENT_BIAS = 127
# Float32 scales are random bytes in this range, times a constant.
_MIN_SCALE_BYTE = 64
_MEAN_SCALE_BYTE = 96
_END_SCALE_BYTE = 128

# Typical magnitudes of what is drawn here.
_TYPICAL_FP4_VALUE = 3.0
_TYPICAL_FP8_VALUE = 0.6
_TYPICAL_E4M3_SCALE = 230


class WeightedTrial(Trial):
    def __init__(self, plan: B12xPlan[Any], checks: bool) -> None:
        super().__init__(plan, checks)
        self._format = get_format(plan.spec.format)
        self._calibrated = plan.spec.calibrated
        self._layout = plan.layout
        self._routes = plan.routes

    def _random_weight(self, shape: tuple[int, ...], *, largest_input: float) -> QuantizedWeight:
        """Return a weight `[..., N, K]` whose product with normal inputs is of the order of 1.

        Its codes and scales are drawn directly, which is much faster than quantizing. The scales
        differ by block and by expert, so that a misplaced one shows in the result.
        """
        codec = self._format
        experts_shape, k = shape[:-2], shape[-1]
        values, magnitude = self._random_values(shape)
        scales = self._random_block_scales(shape, magnitude)
        if codec.scale_dtype == FP8:
            # These block scales are large, and the global scale has to make up for them.
            magnitude *= _TYPICAL_E4M3_SCALE

        global_scale = None
        if codec.has_global_scale:
            global_scale = self._random_float_scales(experts_shape, magnitude, k)

        input_scale = None
        if self._calibrated:
            # From once to twice the scale that just avoids clipping `largest_input`.
            scale_bytes = self._random_bytes(_MIN_SCALE_BYTE, _END_SCALE_BYTE, experts_shape)
            input_scale = scale_bytes * (largest_input / _MIN_SCALE_BYTE / codec.largest)
        return QuantizedWeight(codec.name, values, scales, global_scale, input_scale)

    def _random_values(self, shape: tuple[int, ...]) -> tuple[Tensor, float]:
        """Return a weight's values, and their typical magnitude."""
        codec = self._format
        codes = self._random_bytes(0, 256, codec.values_shape(shape))
        if codec.name in ("nvfp4", "mxfp4"):
            return codes, _TYPICAL_FP4_VALUE
        if codec.name in ("fp8_tensor", "fp8_block", "mxfp8"):
            return codes.bitwise_and_(_E4M3_BELOW_TWO_MASK).view(FP8), _TYPICAL_FP8_VALUE
        raise ValueError(f"there is no trial for {codec.name} weights")

    def _random_block_scales(self, shape: tuple[int, ...], magnitude: float) -> Tensor | None:
        """Return the block scales for values of a typical `magnitude`, if the format has any."""
        codec = self._format
        if codec.scale_dtype is None:
            return None
        k = shape[-1]
        scales_shape = codec.scales_shape(shape)
        if codec.exponent_scales:
            middle = _EXPONENT_BIAS - round(math.log2(magnitude * k**0.5))
            return self._random_bytes(middle - 2, middle + 2, scales_shape)
        if codec.scale_dtype == FP8:
            return self._random_bytes(*_E4M3_SCALE_CODES, scales_shape).view(FP8)
        return self._random_float_scales(scales_shape, magnitude, k)

    def _random_float_scales(self, shape: tuple[int, ...], magnitude: float, k: int) -> Tensor:
        """Return scales that bring a sum of `k` random terms of this `magnitude` to about 1."""
        scale_bytes = self._random_bytes(_MIN_SCALE_BYTE, _END_SCALE_BYTE, shape)
        return scale_bytes / (_MEAN_SCALE_BYTE * magnitude * k**0.5)

    def _random_bytes(self, low: int, high: int, shape: tuple[int, ...]) -> Tensor:
        if not self.checks:
            return torch.empty(shape, dtype=torch.uint8, device="meta")
        return self._random.bytes(low, high, shape)

    def _pack(self, weights: dict[str, QuantizedWeight]) -> dict[str, Tensor]:
        """Return the buffers that a layer with these weights would have."""
        packed = self._layout.pack_layer(weights)
        if self.checks:
            return packed
        return {name: torch.empty_like(meta, device=self.device) for name, meta in packed.items()}

    def _quantizes_activations(self, tokens: int) -> bool:
        reached = [route for route in self._routes if route.min_tokens <= tokens]
        return reached[-1].activations == "quantized"

    def _repeat_tokens(self, distinct_tokens: Tensor, token_ids: Tensor) -> Tensor:
        """Return the input whose row `i` is `distinct_tokens[token_ids[i]]`."""
        if not self.checks:
            return distinct_tokens.new_empty(len(token_ids), distinct_tokens.shape[1])
        return distinct_tokens[token_ids]

    def _compare_tokens(
        self, bucket: Bucket, out: Tensor, expected: Tensor, token_ids: Tensor
    ) -> None:
        """Compare a result for repeated tokens. `expected` has one row for each distinct token."""
        rows = self._rows_to_compare(len(out))
        self._compare(bucket, out[rows], expected[token_ids[rows]])
