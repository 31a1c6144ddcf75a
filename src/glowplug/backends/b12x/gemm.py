"""GEMM on b12x, with activations quantized by our own kernels."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from glowplug._util.checks import MAX_COUNT
from glowplug._util.integers import next_power_of_two
from glowplug.backends import triton, vendor
from glowplug.backends.b12x.base import B12X, B12xPlan, Bucket, compact, ladder
from glowplug.backends.b12x.library import get_b12x_blockscaled
from glowplug.backends.b12x.limits import A16_MULTIPLES, no_kernel_for
from glowplug.backends.b12x.template import fill_template, make_template
from glowplug.backends.b12x.trials import Trial
from glowplug.backends.b12x.trials.gemm import GemmTrial
from glowplug.backends.base import Plan, Refusal, Route
from glowplug.backends.choices import TRITON, VENDOR, Choice, Contest
from glowplug.backends.mixed import MixedGemm
from glowplug.backends.row_layout import RowMajorLayout
from glowplug.backends.swizzle import TILE_COLUMNS, TILE_SHAPE
from glowplug.backends.triton.activations import Activations, Operand, quantizer
from glowplug.backends.triton.base import aligned
from glowplug.backends.triton.tables import load_table
from glowplug.backends.triton.weight_quantizer import weight_quantizer
from glowplug.backends.triton.weighted import native_product
from glowplug.jit.binary import Binary
from glowplug.jit.runtime import Runtime
from glowplug.ops import GemmSpec
from glowplug.ops.base import Buffers
from glowplug.ops.limits import Limits

_FORMATS = ("fp8_tensor", "fp8_block", "mxfp8", "mxfp4", "nvfp4")
# Up to this many tokens, b12x itself prefers 16-bit activations to quantized ones.
_FAST_A16_TOKENS = 8
# b12x uses split-K only for few tokens. Each split writes a float32 partial result.
_MAX_SPLITS = 8
_MAX_SPLIT_K_TOKENS = 128
# The weights along K that share one MXFP8 scale.
_MX_BLOCK = 32


def _max_a16_tokens(spec: GemmSpec) -> int:
    """Return the most tokens for which activations stay in 16 bits. `MAX_COUNT` means always."""
    if spec.why_16_bit is not None:
        return MAX_COUNT
    has_a16_kernel = spec.format in A16_MULTIPLES and spec.dtype == torch.bfloat16
    if has_a16_kernel and not spec.always_quantizes:
        return _FAST_A16_TOKENS
    return 0


def _routes(spec: GemmSpec, max_a16_tokens: int) -> tuple[Route, ...]:
    a16_method = "weights decoded in registers"
    if max_a16_tokens == MAX_COUNT:
        return (Route(1, None, activations="a16", method=a16_method),)
    quantized = Route(
        min_tokens=max_a16_tokens + 1,
        max_tokens=None,
        activations="quantized",
        method=native_product(spec.format),
        product=spec.format,
    )
    if max_a16_tokens == 0:
        return (quantized,)
    return Route(1, max_a16_tokens, activations="a16", method=a16_method), quantized


class B12xGemm(B12xPlan[GemmSpec]):
    """b12x rounds a token count up to a power of two itself, so calls need no padding."""

    takes_quantized_input = True

    def __init__(self, spec: GemmSpec, runtime: Runtime) -> None:
        super().__init__(spec, runtime)
        if spec.format not in _FORMATS:
            raise no_kernel_for(spec)
        self.layout = RowMajorLayout(spec.format, one_scale=True)
        self.weight_quantizer = weight_quantizer(spec, runtime, self.layout)
        self._api: Any = get_b12x_blockscaled()
        self._quantizer = quantizer(spec, runtime, plain=True)
        self._unquantized = Activations(spec, runtime)
        self._max_a16_tokens = _max_a16_tokens(spec)
        # Made at the first call, for the formats that need one. See `template`.
        self._weight_template: Any = None
        self.routes = _routes(spec, self._max_a16_tokens)
        self.notes = spec.notes

    def buckets(self, limits: Limits) -> list[Bucket]:
        return [Bucket(tokens) for tokens in ladder(1, 2, limits.tokens)]

    def helpers(self, limits: Limits) -> list[Binary]:
        if limits.tokens > self._max_a16_tokens:
            return list(self._quantizer.binaries)
        return []

    def scratch_bytes(self, bucket: Bucket) -> int:
        size = self._split_k_bytes(bucket)
        if bucket.tokens > self._max_a16_tokens:
            size += self._quantizer.scratch_bytes(bucket.tokens, self.spec.k)
        return size

    def _split_k_bytes(self, bucket: Bucket) -> int:
        rows = min(bucket.tokens, _MAX_SPLIT_K_TOKENS)
        return _MAX_SPLITS * rows * self.spec.n * torch.float32.itemsize

    def trial(self, checks: bool) -> Trial:
        return GemmTrial(self, checks)

    def contests(self, limits: Limits) -> Sequence[Contest]:
        try:
            return self._with_rivals().contests(limits)
        except Refusal:
            return ()

    def challengers(self, choice: Choice) -> Sequence[Choice]:
        return self._with_rivals().challengers(choice)

    def with_choices(self, choices: Sequence[Choice]) -> Plan:
        if all(choice.kernel == B12X for choice in choices):
            return self
        return self._with_rivals().with_choices(choices)

    def _with_rivals(self) -> MixedGemm:
        """Return this plan beside the other kernels that can read its buffers.

        Raises:
            Refusal: Triton cannot.
        """
        # Triton must start to quantize activations where b12x does.
        table = load_table(self.runtime.target.arch)
        name = f"gemm.{self.spec.format}"
        section = replace(table.sections[name], quantize_above=self._max_a16_tokens)
        rival: Any = triton.plan(self.spec, self.runtime, table.with_section(name, section))
        if rival.layout != RowMajorLayout(self.spec.format):
            raise Refusal("Triton stores these weights in another layout than b12x")
        plans = {B12X: self, TRITON: rival}
        with suppress(Refusal):
            plans[VENDOR] = vendor.plan(rival)
        return MixedGemm(B12X, plans)

    def activations_at(self, tokens: int) -> Activations:
        """Return what prepares the activations of a call with this many tokens."""
        return self._quantizer if tokens > self._max_a16_tokens else self._unquantized

    def run(self, buffers: Buffers, x: Tensor, operand: Operand | None = None) -> Tensor:
        """x: [tokens, K] -> [tokens, N].

        A fused kernel passes the `operand` that it has prepared, in the form that `activations_at`
        would give. Then only the shape of `x` is used.
        """
        tokens = x.shape[0]
        bucket = Bucket(next_power_of_two(tokens))
        # b12x keeps its GEMM plans itself. This only lets `freeze` see a bucket that is not warm.
        self.prepared(bucket, tokens)

        quantized = tokens > self._max_a16_tokens
        if operand is not None:
            values, scales, _ = operand
        elif quantized:
            input_scale = buffers.get("weight_input_scale")
            values, scales, _ = self._quantizer.prepare(aligned(x), input_scale)
        else:
            values, scales = x, None
        if self.offline:
            return x.new_empty((tokens, self.spec.n))

        if quantized:
            out = self._multiply_quantized(buffers, values, scales)
        else:
            out = self._multiply_a16(buffers, values, bucket)
        bias = buffers.get("bias")
        if bias is not None:
            out.add_(bias)
        return out

    def _values(self, buffers: Buffers) -> Tensor:
        """Return the weight's values without the rows that the layout adds."""
        values = buffers["weight_values"]
        return values if values.shape[0] == self.spec.n else values[: self.spec.n]

    def _multiply_a16(self, buffers: Buffers, x: Tensor, bucket: Bucket) -> Tensor:
        # b12x's own workspace would be shared by all streams.
        workspace = x.new_empty((self._split_k_bytes(bucket),), dtype=torch.uint8)
        if self.spec.format == "nvfp4":
            weight = self._nvfp4_weight(buffers)
        elif self.spec.format == "mxfp8":
            weight = self._mxfp8_weight(buffers)
        else:
            raise no_kernel_for(self.spec)
        return self._api.mm(compact(x), weight, required_mode="a16", workspace=workspace)

    def _multiply_quantized(self, buffers: Buffers, x: Tensor, x_scales: Tensor | None) -> Tensor:
        api, format_name, dtype = self._api, self.spec.format, self.spec.dtype
        if format_name == "fp8_tensor":
            return api.mm(x, self._fp8_tensor_weight(buffers), out_dtype=dtype)
        assert x_scales is not None
        if format_name == "mxfp8":
            return api.mm((x, x_scales.view(-1)), self._mxfp8_weight(buffers), out_dtype=dtype)
        w, w_scales = self._values(buffers), buffers["weight_scales"]
        if format_name == "fp8_block":
            return api.mm_block_fp8(x, x_scales, w, w_scales, out_dtype=dtype)
        if format_name == "mxfp4":
            return api.mm_mxfp4(x, x_scales, w, w_scales, out_dtype=dtype)
        if format_name == "nvfp4":
            return api.mm_nvfp4(x, x_scales, w, w_scales, buffers["weight_alpha"], out_dtype=dtype)
        raise no_kernel_for(self.spec)

    # b12x's `mm` takes a weight as an object of its own. These point one at a layer's buffers.

    def _nvfp4_weight(self, buffers: Buffers) -> Any:
        # For this format b12x only takes views of its arguments, so no template is needed.
        return self._api.pack_weight(
            self._values(buffers),
            buffers["weight_scales"],
            recipe="nvfp4",
            global_scale=buffers["weight_global_scale"][:1],
        )

    def _fp8_tensor_weight(self, buffers: Buffers) -> Any:
        values = self._values(buffers)
        tensors = {"values": values, "output_scale": buffers["weight_alpha"].view(1)}
        if self._weight_template is None:
            packed = self._api.pack_weight(values, values.new_ones(1, dtype=torch.float32))
            # b12x adds block scales that are all 1, so layers can share them.
            self._weight_template = make_template(
                packed, per_layer=tensors, shared=("scale_mma", "block_scale")
            )
        return fill_template(self._weight_template, tensors)

    def _mxfp8_weight(self, buffers: Buffers) -> Any:
        values = self._values(buffers)
        scale_columns = self.spec.k // _MX_BLOCK
        # `swizzle` stores [1, row tiles, column tiles, 32 rows, 4 row groups, 4 columns].
        # b12x wants the view [32 rows, 4 row groups, row tiles, 4 columns, column tiles, 1].
        scales = buffers["weight_scales"].view(torch.float8_e8m0fnu)
        tiles = scales.view(1, -1, scale_columns // TILE_COLUMNS, *TILE_SHAPE)
        scale_mma = tiles.permute(3, 4, 1, 5, 2, 0)
        # `scale_rows` is b12x's unswizzled copy of the scales, which a layer does not keep.
        tensors = {"values": values, "scale_mma": scale_mma, "scale_rows": None}
        if self._weight_template is None:
            placeholder_scales = values.new_zeros((self.spec.n, scale_columns), dtype=torch.uint8)
            packed = self._api.pack_weight(values, placeholder_scales)
            self._weight_template = make_template(packed, per_layer=tensors)
        return fill_template(self._weight_template, tensors)
