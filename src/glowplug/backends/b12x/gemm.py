"""GEMM on b12x, with activations quantized by our own kernels."""

from typing import Any

import torch
from torch import Tensor

from glowplug._util.checks import MAX_COUNT
from glowplug.backends.b12x import template
from glowplug.backends.b12x.base import B12xPlan, Bucket, compact, ladder
from glowplug.backends.b12x.layout import SwizzledLayout
from glowplug.backends.b12x.library import get_b12x_blockscaled
from glowplug.backends.b12x.limits import DECODED_FORMATS
from glowplug.backends.b12x.trials import GemmTrial, Trial
from glowplug.backends.base import Buffers, Route
from glowplug.backends.triton.activations import Activations, Operand, quantizer
from glowplug.backends.triton.base import aligned
from glowplug.backends.triton.weighted import native_product
from glowplug.jit.binary import Binary
from glowplug.jit.runtime import Runtime
from glowplug.ops import GemmSpec
from glowplug.ops.limits import Limits

# b12x's own choice of how many tokens are faster with 16-bit activations.
_MAX_16_BIT_TOKENS = 8
# It splits K only for few tokens, into float32 parts.
_MAX_SPLITS, _MAX_SPLIT_TOKENS = 8, 128


class B12xGemm(B12xPlan[GemmSpec]):
    """b12x rounds a token count up to a power of two itself, so calls need no padding."""

    def __init__(self, spec: GemmSpec, runtime: Runtime) -> None:
        super().__init__(spec, runtime)
        self._api: Any = get_b12x_blockscaled()
        self._activations = quantizer(spec, runtime, plain=True)
        self._unquantized = Activations(spec, runtime)
        if spec.format != "fp8_block":
            self.layout = SwizzledLayout(spec.format)
        self._blank: Any = None
        decodes = spec.format in DECODED_FORMATS and spec.dtype == torch.bfloat16
        last = _MAX_16_BIT_TOKENS if decodes and not spec.always_quantizes else 0
        last = self._last_16_bit = MAX_COUNT if spec.why_16_bit else last
        product = native_product(spec.format)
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
        size = self._split_bytes(bucket)
        if bucket.tokens > self._last_16_bit:
            size += self._activations.scratch_bytes(bucket.tokens, self.spec.k)
        return size

    def trial(self, checks: bool) -> Trial:
        return GemmTrial(self, checks)

    def _split_bytes(self, bucket: Bucket) -> int:
        return 4 * _MAX_SPLITS * min(bucket.tokens, _MAX_SPLIT_TOKENS) * self.spec.n

    def _packed(self, buffers: Buffers) -> Any:
        """Return b12x's object for a weight in one of the formats that it has one for."""
        spec, values, pack = self.spec, buffers["weight_values"], self._api.pack_weight
        if spec.format == "nvfp4":
            scale = buffers["weight_global_scale"].view(1)
            return pack(values, buffers["weight_scales"], recipe="nvfp4", global_scale=scale)
        if spec.format == "fp8_tensor":
            own = {"values": values, "output_scale": buffers["weight_alpha"].view(1)}
            if self._blank is None:
                # Its block scales are all 1.
                packed = pack(values, values.new_ones(1, dtype=torch.float32))
                self._blank = template.blank(packed, own, shared=("scale_mma", "block_scale"))
            return template.fill(self._blank, own)
        tiles = (
            buffers["weight_scales"].view(torch.float8_e8m0fnu).view(1, -1, spec.k // 128, 32, 4, 4)
        )
        own = {"values": values, "scale_mma": tiles.permute(3, 4, 1, 5, 2, 0), "scale_rows": None}
        if self._blank is None:
            scales = values.new_zeros((spec.n, spec.k // 32), dtype=torch.uint8)
            self._blank = template.blank(pack(values, scales), own)
        return template.fill(self._blank, own)

    def _multiply(self, buffers: Buffers, x: Tensor, x_scales: Any) -> Tensor:
        api, name, dtype = self._api, self.spec.format, self.spec.dtype
        if name == "fp8_tensor":
            return api.mm(x, self._packed(buffers), out_dtype=dtype)
        if name == "mxfp8":
            return api.mm((x, x_scales.view(-1)), self._packed(buffers), out_dtype=dtype)
        operands = x, x_scales, buffers["weight_values"], buffers["weight_scales"]
        if name == "nvfp4":
            return api.mm_nvfp4(*operands, buffers["weight_alpha"], out_dtype=dtype)
        return (api.mm_mxfp4 if name == "mxfp4" else api.mm_block_fp8)(*operands, out_dtype=dtype)

    def activations_at(self, tokens: int) -> Activations:
        return self._activations if tokens > self._last_16_bit else self._unquantized

    def run(self, buffers: Buffers, x: Tensor, operand: Operand | None = None) -> Tensor:
        """Given an `operand` in the form of `activations_at`, `x` gives only the token count."""
        tokens = x.shape[0]
        bucket, quantized = Bucket(1 << (tokens - 1).bit_length()), tokens > self._last_16_bit
        self.prepared(bucket, tokens)
        if operand is None:
            operand = x, None, None
            if quantized:
                operand = self._activations.prepare(aligned(x), buffers.get("weight_input_scale"))
        if self.offline:
            return x.new_empty((tokens, self.spec.n))
        if quantized:
            out = self._multiply(buffers, *operand[:2])
        else:
            # b12x's own workspace would be shared by all streams.
            scratch = x.new_empty((self._split_bytes(bucket),), dtype=torch.uint8)
            weight = self._packed(buffers)
            out = self._api.mm(compact(operand[0]), weight, required_mode="a16", workspace=scratch)
        bias = buffers.get("bias")
        return out if bias is None else out.add_(bias)
