"""The choices that GEMM and MoE share: layout, activations and variant for each token count."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch

from glowplug._util.checks import MAX_COUNT
from glowplug.backends.base import Refusal, Route
from glowplug.backends.triton.activations import Activations, quantizer
from glowplug.backends.triton.base import TritonPlan
from glowplug.backends.triton.layout import TILE, TiledLayout
from glowplug.backends.triton.tables import Table, Variant
from glowplug.formats import get_format
from glowplug.jit import compiler
from glowplug.jit.runtime import Runtime
from glowplug.jit.toolchain import reuses_wgmma_registers
from glowplug.ops.spec import WeightedSpec

W = TypeVar("W", bound=WeightedSpec)


@dataclass(frozen=True)
class Span:
    """The token counts from `first` to `last`, and how they are run."""

    first: int
    last: int
    variant: Variant
    quantized: bool


def native_product(format: str) -> str:
    form = get_format(format)
    scaled = "block-scaled " if form.scale_dtype and form.block[0] == 1 else ""
    return f"{scaled}FP{8 // form.weights_per_value} MMA"


class WeightedPlan(TritonPlan[W]):
    layout: TiledLayout

    def __init__(
        self, spec: W, runtime: Runtime, table: Table, tokens_for: Callable[[int], int]
    ) -> None:
        """`tokens_for` turns a size in the table into a token count."""
        super().__init__(spec, runtime, table)
        name = f"{spec.op}.{spec.format}"
        if name not in table.sections:
            raise Refusal(f"Triton has no {spec.op} kernel for {spec.format}")
        self.section = table.sections[name]
        wgmma_order = runtime.target.arch == 90 and get_format(spec.format).quantized
        self.layout = TiledLayout(spec.format, wgmma_order, spec.row_scales)
        variants = [variant for each in self.section.lists.values() for variant in each]
        depths = {tile.block_k for v in variants for tile in (v, v.down or v)}
        if get_format(spec.format).exponent_scales and depths != {TILE}:
            raise Refusal(f"Triton needs block_k = {TILE} in the table's {name}")
        no_native = self._why_not_native()
        self.native = no_native is None
        self.spans = list(self._spans(tokens_for))
        if spec.why_16_bit is None and no_native:
            outcome = "weights are decoded to 16 bits"
            if spec.always_quantizes:
                outcome += " and the activation format is emulated"
            self.notes = (f"{no_native}, so {outcome}",)
        else:
            self.notes = spec.notes

    def _why_not_native(self) -> str | None:
        arch, version = self.runtime.target.arch, compiler.triton_version()
        if "quantized" not in self.section.lists:
            return f"SM{arch} has no {self.spec.format} tensor cores"
        # On SM100 and its kin, old releases fail where gate and up share the activations' scales.
        block_scaled = native_product(self.spec.format).startswith("block-scaled")
        if arch in (100, 103, 110) and self.spec.op == "moe" and block_scaled and version < (3, 8):
            return f"Triton {version[0]}.{version[1]} cannot build its block-scaled MMA on SM{arch}"
        return None

    def _spans(self, tokens_for: Callable[[int], int]) -> Iterator[Span]:
        lists, spec = self.section.lists, self.spec
        if spec.always_quantizes:
            last_16_bit = 0
        elif spec.why_16_bit is None and self.native:
            last_16_bit = min(tokens_for(self.section.quantize_above), MAX_COUNT)
        else:
            last_16_bit = MAX_COUNT
        quantized = lists["quantized" if self.native else "a16"]
        first = 1
        for variants, limit in (lists["a16"], last_16_bit), (quantized, MAX_COUNT):
            for variant in variants:
                last = limit if variant.up_to is None else min(limit, tokens_for(variant.up_to))
                if first <= last:
                    yield Span(first, last, variant, quantized=first > last_16_bit)
                    first = last + 1

    def activations(
        self, span: Span, dtype: torch.dtype | None = None, by_expert: bool = False
    ) -> Activations:
        """`dtype` is that of the rows to prepare, if it is not the layer's."""
        spec = self.spec if dtype is None else replace(self.spec, dtype=dtype)
        if not span.quantized:
            return Activations(spec, self.runtime)
        return quantizer(
            spec,
            self.runtime,
            native=self.native,
            wgmma_order=self.layout.wgmma_order,
            by_expert=by_expert,
        )

    def product(self, variant: Variant, activations: Activations, k: int) -> dict[str, Any]:
        """Return the part of a binary's description that `kernels.tiles.multiply` needs."""
        form = get_format(self.spec.format)
        # Quantized activations are padded to whole tiles, as the weights are.
        ragged = activations.mode == "a16" and k % variant.block_k != 0
        # `wgmma` takes its left operand from registers when that holds decoded weights.
        decodes = form.quantized and activations.pointers["x_ptr"].itemsize == 2
        waits = decodes and variant.swap and reuses_wgmma_registers(self.runtime.target.arch)
        return {
            **activations.pointers,
            "w_ptr": form.value_dtypes[0] if form.quantized else self.spec.dtype,
            "scale_ptr": form.scale_dtype,
            "global_ptr": torch.float32 if form.has_global_scale or form.exponent_scales else None,
            # Kernels see a scale per row in both.
            "FORMAT": "fp8_channel" if form.name == "fp8_tensor" else form.name,
            "WGMMA_ORDER": self.layout.wgmma_order,
            "ROW_SCALES": self.layout.row_scales,
            "RAGGED_K": ragged,
            "BLOCK_M": variant.block_m,
            "BLOCK_N": variant.block_n,
            "BLOCK_K": variant.block_k,
            "SWAP": variant.swap,
            "STAGES": variant.stages,
            "WAIT_EACH_STEP": waits,
            "warps": variant.warps,
            "stages": variant.stages,
            # The mask takes a few more than the tiles were chosen for.
            "all_registers": ragged,
        }

    def route(self, span: Span, first: int, last: int, *extras: str) -> Route:
        product = "16-bit MMA"
        if span.quantized and self.native:
            product = native_product(self.spec.format)
        elif get_format(self.spec.format).quantized:
            product = "weights decoded in registers"
        method = ", ".join([product, f"{span.variant.block_m}-token tiles", *extras])
        mode = "quantized" if span.quantized else "a16"
        operands = self.spec.format if span.quantized and self.native else "bf16"
        return Route(first, None if last == MAX_COUNT else last, mode, method, operands)
