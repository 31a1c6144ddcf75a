"""The choices that GEMM and MoE share: layout, activations and variant for each token count."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch

from glowplug._util.checks import MAX_COUNT
from glowplug.backends.base import Refusal, Route
from glowplug.backends.row_layout import RowMajorLayout, shares_weights
from glowplug.backends.triton.activations import Activations, quantizer
from glowplug.backends.triton.base import HOPPER, TCGEN05_ARCHS, TritonPlan
from glowplug.backends.triton.formats import kernel_format
from glowplug.backends.triton.int4_layout import Int4Layout, stored_group_size
from glowplug.backends.triton.layout import TILE, TiledLayout
from glowplug.backends.triton.tables import Table, Variant
from glowplug.backends.triton.weight_quantizer import weight_quantizer
from glowplug.formats import get_format
from glowplug.jit.runtime import Runtime
from glowplug.jit.toolchain import reuses_wgmma_registers, triton_version
from glowplug.ops import GemmSpec
from glowplug.ops.spec import WeightedSpec

W = TypeVar("W", bound=WeightedSpec)

# Their plain FP8 instruction runs at half the rate of the block-scaled one.
_HALF_RATE_FP8_ARCHS = (120, 121)


@dataclass(frozen=True)
class TokenRange:
    """The token counts from `first` to `last`, their variant, and whether inputs are quantized."""

    first: int
    last: int
    variant: Variant
    quantized: bool


def _is_block_scaled(format: str) -> bool:
    """Whether the tensor cores apply the format's scales themselves, to blocks within a row."""
    codec = get_format(format)
    return codec.scale_dtype is not None and codec.block[0] == 1


def native_product(format: str) -> str:
    """Name the tensor-core instruction that takes a format's packed values."""
    bits = 8 // get_format(format).weights_per_value
    if _is_block_scaled(format):
        return f"block-scaled FP{bits} MMA"
    return f"FP{bits} MMA"


def weight_bytes(spec: WeightedSpec) -> float:
    """Return the bytes that one weight takes, with its share of the block scales."""
    codec = get_format(spec.format)
    if not codec.quantized:
        return spec.dtype.itemsize
    size = 1 / codec.weights_per_value
    if codec.scale_dtype is not None:
        rows, columns = codec.block
        if spec.row_scales:
            rows = 1
        if spec.group_size is not None:
            columns = stored_group_size(spec.group_size)
        size += codec.scale_dtype.itemsize / (rows * columns)
    return size


def _fit_to_k(variant: Variant, k: int) -> Variant:
    """Weights are padded only to whole tiles, so a step of two tiles must divide K."""
    if variant.block_k > TILE and k % variant.block_k != 0:
        return replace(variant, block_k=TILE)
    return variant


def _fit_to_wgmma(variant: Variant, arch: int) -> Variant:
    """Before 3.8, Triton uses `wgmma` only for tiles of at least 16 tokens."""
    if variant.block_m == 8 and arch == HOPPER and triton_version() < (3, 8):
        return replace(variant, block_m=16)
    return variant


def _join_equal_neighbours(spans: Iterable[TokenRange]) -> list[TokenRange]:
    """Two variants of a table may have become one, once they are fitted to the layer and GPU."""
    joined: list[TokenRange] = []
    for span in spans:
        if (
            joined
            and joined[-1].quantized == span.quantized
            and replace(joined[-1].variant, up_to=span.variant.up_to) == span.variant
        ):
            span = replace(span, first=joined.pop().first)
        joined.append(span)
    return joined


class WeightedPlan(TritonPlan[W]):
    """The base of a plan whose kernel multiplies by weights with `kernels.tiles.multiply`.

    Attributes:
        section: The part of the variant table for this op and format.
        native: Whether tensor cores can take the format's packed values here.
        spans: Ranges that cover every token count, in rising order.
    """

    layout: TiledLayout | RowMajorLayout | Int4Layout

    def __init__(
        self, spec: W, runtime: Runtime, table: Table, tokens_for: Callable[[int], int]
    ) -> None:
        """`tokens_for` turns a size in the table into a token count."""
        super().__init__(spec, runtime, table)
        name = f"{spec.op}.{spec.format}"
        if name not in table.sections:
            raise Refusal(f"Triton has no {spec.op} kernel for {spec.format}")
        self.section = table.sections[name]
        self._codec = get_format(spec.format)
        self._tile_loader = kernel_format(spec.format).tile_loader
        # The loaders read MX scales a word at a time, and a word covers a whole tile.
        if self._codec.exponent_scales and min(self._block_k_values()) < TILE:
            raise Refusal(f"Triton needs a block_k of at least {TILE} in the table's {name}")
        self._row_major = isinstance(spec, GemmSpec) and shares_weights(
            spec, spec.k, runtime.target.arch
        )
        self.layout = self._choose_layout()
        self.weight_quantizer = weight_quantizer(spec, runtime, self.layout)
        why_not_native = self._why_not_native()
        self.native = why_not_native is None
        self.spans = _join_equal_neighbours(self._token_ranges(tokens_for))
        self.notes = self._notes(why_not_native)

    def _choose_layout(self) -> TiledLayout | RowMajorLayout | Int4Layout:
        spec = self.spec
        wgmma_order = self.runtime.target.arch == HOPPER and self._codec.quantized
        if spec.group_size is not None:
            return Int4Layout(spec.group_size, spec.zero_points, wgmma_order)
        layout_class = RowMajorLayout if self._row_major else TiledLayout
        return layout_class(spec.format, wgmma_order=wgmma_order, row_scales=spec.row_scales)

    def _block_k_values(self) -> set[int]:
        values = set()
        for variants in *self.section.lists.values(), self.table.by_tokens:
            for variant in variants:
                values |= {variant.block_k, variant.for_down.block_k}
        return values

    def _why_not_native(self) -> str | None:
        arch = self.runtime.target.arch
        if "quantized" not in self.section.lists:
            return f"SM{arch} has no {self.spec.format} tensor cores"
        if arch in TCGEN05_ARCHS and self.spec.op == "moe" and _is_block_scaled(self.spec.format):
            # Older releases fail where gate and up share the activations' scales.
            major, minor = triton_version()
            if (major, minor) < (3, 8):
                return f"Triton {major}.{minor} cannot build its block-scaled MMA on SM{arch}"
        return None

    def _notes(self, why_not_native: str | None) -> tuple[str, ...]:
        if why_not_native is None or self.spec.why_16_bit is not None:
            return self.spec.notes
        note = f"{why_not_native}, so weights are decoded to 16 bits"
        if self.spec.always_quantizes:
            note += " and the activation format is emulated"
        return (note,)

    def _last_16_bit(self, tokens_for: Callable[[int], int]) -> int:
        """Return the largest token count whose activations are not quantized."""
        if self.spec.always_quantizes:
            return 0
        if self.spec.why_16_bit is None and self.native:
            return min(tokens_for(self.section.quantize_above), MAX_COUNT)
        return MAX_COUNT

    def _token_ranges(self, tokens_for: Callable[[int], int]) -> Iterator[TokenRange]:
        last_16_bit = self._last_16_bit(tokens_for)
        a16_variants = self.section.lists["a16"]
        # Emulated activations are in 16 bits, and so take those variants too.
        quantized_variants = self.section.lists["quantized"] if self.native else a16_variants
        if self.table.by_tokens:
            a16_variants = quantized_variants = self.table.by_tokens
            # Their `up_to` is a token count already.
            tokens_for = int
        first = 1
        for variants, limit in (a16_variants, last_16_bit), (quantized_variants, MAX_COUNT):
            for variant in variants:
                last = limit if variant.up_to is None else min(limit, tokens_for(variant.up_to))
                if first <= last:
                    if isinstance(self.spec, GemmSpec):
                        variant = _fit_to_k(variant, self.spec.k)
                        variant = _fit_to_wgmma(variant, self.runtime.target.arch)
                    yield TokenRange(first, last, variant, quantized=first > last_16_bit)
                    first = last + 1

    def activations(
        self, span: TokenRange, dtype: torch.dtype | None = None, by_expert: bool = False
    ) -> Activations:
        """Return what prepares the inputs of `span`. `dtype` is theirs, if not the layer's."""
        spec = self.spec if dtype is None else replace(self.spec, dtype=dtype)
        if not span.quantized:
            return Activations(spec, self.runtime)
        return quantizer(
            spec,
            self.runtime,
            native=self.native,
            wgmma_order=self.layout.wgmma_order,
            by_expert=by_expert,
            # The activations' block scales are swizzled if the weights' are.
            plain=self._row_major and self.native and _is_block_scaled(spec.format),
        )

    def main_loop_arguments(
        self, variant: Variant, activations: Activations, k: int
    ) -> dict[str, Any]:
        """Return the arguments of `Kernel.binary` that `kernels.tiles.multiply` needs."""
        codec = self._codec
        variant = _fit_to_k(variant, k)
        # Quantized activations are padded to whole tiles, as the weights are.
        ragged_k = activations.quantizer is None and k % variant.block_k != 0
        # `wgmma` takes its left operand from registers when that holds decoded weights.
        operand_in_registers = codec.quantized and not activations.packed and variant.swap
        wait_each_step = operand_in_registers and reuses_wgmma_registers(self.runtime.target.arch)
        plain_fp8 = activations.packed and not _is_block_scaled(self.spec.format)
        group = self.spec.group_size is not None and stored_group_size(self.spec.group_size)
        # The layouts give MX formats and INT4 a global scale too.
        has_global_scale = codec.has_global_scale or codec.exponent_scales or bool(group)
        arguments = {
            "x_ptr": activations.value_dtype,
            "x_scale_ptr": activations.scale_dtype,
            "row_scale_ptr": activations.row_scale_dtype,
            "w_ptr": codec.value_dtypes[0] if codec.quantized else self.spec.dtype,
            "scale_ptr": codec.scale_dtype,
            "global_ptr": torch.float32 if has_global_scale else None,
            "FORMAT": self._tile_loader,
            "WGMMA_ORDER": self.layout.wgmma_order,
            "ROW_SCALES": self.spec.row_scales,
            "RAGGED_K": ragged_k,
            "BLOCK_M": variant.block_m,
            "BLOCK_N": variant.block_n,
            "BLOCK_K": variant.block_k,
            "SWAP": variant.swap,
            "STAGES": variant.stages,
            "WAIT_EACH_STEP": wait_each_step,
            "UNIT_SCALES": plain_fp8 and self.runtime.target.arch in _HALF_RATE_FP8_ARCHS,
            "GROUP": group,
            "ZERO_POINTS": self.spec.zero_points,
            "warps": variant.warps,
            "stages": variant.stages,
            # The mask along K takes a few more registers than the tiles were chosen for.
            "all_registers": ragged_k,
        }
        if isinstance(self.spec, GemmSpec):
            arguments["ROW_MAJOR"] = self._row_major
        return arguments

    def route(self, span: TokenRange, first: int, last: int, detail: str | None = None) -> Route:
        """Describe, for reports, how the token counts from `first` to `last` of `span` run."""
        operands = "bf16"
        if span.quantized and self.native:
            product = native_product(self.spec.format)
            operands = self.spec.format
        elif self._codec.quantized:
            product = "weights decoded in registers"
        else:
            product = "16-bit MMA"
        method = f"{product}, {span.variant.block_m}-token tiles"
        if detail is not None:
            method += f", {detail}"
        return Route(
            min_tokens=first,
            max_tokens=None if last == MAX_COUNT else last,
            activations="quantized" if span.quantized else "a16",
            method=method,
            product=operands,
        )
