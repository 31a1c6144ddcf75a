"""GEMM on b12x, with activations quantized by our own kernels."""

from typing import Any

import torch
from torch import Tensor

from glowplug.backends.b12x.base import B12xPlan, Bucket, compact, ladder
from glowplug.backends.b12x.layout import Nvfp4Layout
from glowplug.backends.b12x.library import get_b12x_blockscaled
from glowplug.backends.b12x.trials import GemmTrial, Trial
from glowplug.backends.protocol import Buffers, Route
from glowplug.backends.triton.activations import Activations, Fp8Activations, Nvfp4Activations
from glowplug.backends.triton.base import aligned
from glowplug.backends.units import Limits
from glowplug.checks import MAX_COUNT
from glowplug.jit.binary import Binary
from glowplug.jit.runtime import Runtime
from glowplug.ops import GemmSpec

# b12x's own choice of how many tokens are faster with 16-bit activations.
_MAX_16_BIT_TOKENS = 8
# It splits K only for few tokens, into float32 parts.
_MAX_SPLITS, _MAX_SPLIT_TOKENS = 8, 128


class B12xGemm(B12xPlan[GemmSpec]):
    """b12x rounds a token count up to a power of two itself, so calls need no padding."""

    def __init__(self, spec: GemmSpec, runtime: Runtime) -> None:
        super().__init__(spec, runtime)
        self._api: Any = get_b12x_blockscaled()
        self._last_16_bit = 0
        self._activations: Activations
        if spec.format == "nvfp4":
            self.layout = Nvfp4Layout()
            self._activations = Nvfp4Activations(spec, runtime, native=True, plain=True)
            if spec.why_16_bit:
                self._last_16_bit = MAX_COUNT
            elif not spec.always_quantizes and spec.dtype == torch.bfloat16:
                self._last_16_bit = _MAX_16_BIT_TOKENS
        else:
            self._activations = Fp8Activations(spec, runtime, plain=True)
        last = self._last_16_bit
        product = "block-scaled FP4 MMA" if spec.format == "nvfp4" else "FP8 MMA"
        if last:
            end = None if last == MAX_COUNT else last
            self.routes += (Route(1, end, "a16", "weights decoded in registers"),)
        if last < MAX_COUNT:
            self.routes += (Route(last + 1, None, "quantized", product, spec.format),)
        self.notes = spec.notes

    def buckets(self, limits: Limits) -> list[Bucket]:
        return [Bucket(tokens) for tokens in ladder(1, 2, limits.tokens)]

    def helpers(self, limits: Limits) -> list[Binary]:
        return list(self._activations.binaries) if limits.tokens > self._last_16_bit else []

    def scratch_bytes(self, bucket: Bucket) -> int:
        size = 4 * _MAX_SPLITS * min(bucket.tokens, _MAX_SPLIT_TOKENS) * self.spec.n
        if bucket.tokens > self._last_16_bit:
            size += self._activations.scratch_bytes(bucket.tokens, self.spec.k)
        return size

    def trial(self, checks: bool) -> Trial:
        return GemmTrial(self, checks)

    def run(self, buffers: Buffers, x: Tensor) -> Tensor:
        tokens, spec = x.shape[0], self.spec
        self.prepared(Bucket(1 << (tokens - 1).bit_length()), tokens)
        weight = buffers["weight_values"], buffers["weight_scales"]
        if tokens <= self._last_16_bit:
            if self.offline:
                return x.new_empty((tokens, spec.n))
            scale = buffers["weight_global_scale"].view(1)
            packed = self._api.pack_weight(*weight, recipe="nvfp4", global_scale=scale)
            out = self._api.mm(compact(x), packed, required_mode="a16")
        else:
            operand = self._activations.prepare(aligned(x), buffers.get("weight_input_scale"))[:2]
            if self.offline:
                return x.new_empty((tokens, spec.n))
            if spec.format == "nvfp4":
                alpha = buffers["weight_alpha"]
                out = self._api.mm_nvfp4(*operand, *weight, alpha, out_dtype=spec.dtype)
            else:
                out = self._api.mm_block_fp8(*operand, *weight, out_dtype=spec.dtype)
        bias = buffers.get("bias")
        return out if bias is None else out.add_(bias)
