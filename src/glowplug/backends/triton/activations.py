"""Launchers that bring activations into the form that a product takes. `plain` is for b12x."""

from typing import Any

import torch
from torch import Tensor

from glowplug.backends.triton.kernels.quantize import (
    QUANTIZE_FP8,
    QUANTIZE_MX,
    QUANTIZE_ROWS,
    SCALE_ROWS,
)
from glowplug.backends.triton.layout import TILE
from glowplug.formats import get_format
from glowplug.formats.base import FP8, ceil_div, round_up
from glowplug.jit.binary import Binary
from glowplug.jit.runtime import Runtime
from glowplug.ops.spec import WeightedSpec

# Values, block scales and row scales, as `kernels.tiles.multiply` takes them.
Operand = tuple[Tensor, Tensor | None, Tensor | None]
# Expert ids as `index_words` gives them, and the number of experts.
RowExperts = tuple[Tensor | None, int, int]


class Activations:
    """Leaves activations as they are."""

    mode = "a16"
    binaries: tuple[Binary, ...] = ()

    def __init__(self, spec: WeightedSpec, runtime: Runtime) -> None:
        self.runtime = runtime
        self.pointers: dict[str, Any] = {
            "x_ptr": spec.dtype,
            "x_scale_ptr": None,
            "row_scale_ptr": None,
        }

    def prepare(
        self, x: Tensor, input_scale: Tensor | None, experts: RowExperts = (None, 0, 0)
    ) -> Operand:
        return x, None, None

    def scratch_bytes(self, rows: int, k: int) -> int:
        return 0


class ScaledFloat16(Activations):
    """Takes float32 rows of any size, and gives float16 rows with a scale each."""

    def __init__(self, spec: WeightedSpec, runtime: Runtime) -> None:
        super().__init__(spec, runtime)
        self.pointers["row_scale_ptr"] = torch.float32
        self.binaries = (
            SCALE_ROWS.binary(
                x_ptr=torch.float32,
                out_ptr=torch.float16,
                row_scale_ptr=torch.float32,
                BLOCK=1024,
                warps=4,
            ),
        )

    def prepare(
        self, x: Tensor, input_scale: Tensor | None, experts: RowExperts = (None, 0, 0)
    ) -> Operand:
        rows, k = x.shape
        values, row_scales = x.new_empty((rows, k), dtype=torch.float16), x.new_empty((rows,))
        self.runtime.launch(self.binaries[0], (rows, 1, 1), x, values, row_scales, k, x.stride(0))
        return values, None, row_scales

    def scratch_bytes(self, rows: int, k: int) -> int:
        return rows * (2 * k + 4)


class Fp8Activations(Activations):
    mode = "quantized"
    _ROWS = 16

    def __init__(
        self, spec: WeightedSpec, runtime: Runtime, wgmma_order: bool, plain: bool
    ) -> None:
        super().__init__(spec, runtime)
        self.plain = plain
        self.pointers |= {"x_ptr": FP8, "x_scale_ptr": torch.float32}
        self.binaries = (
            QUANTIZE_FP8.binary(
                x_ptr=spec.dtype,
                out_ptr=FP8,
                scale_ptr=torch.float32,
                WGMMA_ORDER=wgmma_order,
                PLAIN=plain,
                ROWS=self._ROWS,
                warps=4,
            ),
        )

    @staticmethod
    def allocate(like: Tensor, rows: int, k: int) -> tuple[Tensor, Tensor]:
        tiles = ceil_div(k, TILE)
        values = like.new_empty((rows, tiles * TILE), dtype=FP8)
        return values, like.new_empty((tiles, rows), dtype=torch.float32)

    def prepare(
        self, x: Tensor, input_scale: Tensor | None, experts: RowExperts = (None, 0, 0)
    ) -> Operand:
        rows, k = x.shape
        values, scales = self.allocate(x, rows, k)
        grid = ceil_div(rows, self._ROWS) * ceil_div(k, TILE), 1, 1
        self.runtime.launch(self.binaries[0], grid, x, values, scales, rows, k, x.stride(0))
        return values, scales.view(rows, -1) if self.plain else scales, None

    def scratch_bytes(self, rows: int, k: int) -> int:
        return rows * ceil_div(k, TILE) * (TILE + 4)


class _WholeRows(Activations):
    """Packed for the tensor cores if `native`, and otherwise rounded but kept in 16 bits."""

    mode = "quantized"
    _ROWS, _BLOCK = 4, 512

    def __init__(self, spec: WeightedSpec, runtime: Runtime, native: bool, plain: bool) -> None:
        super().__init__(spec, runtime)
        form = get_format(spec.format)
        self._row_multiple = TILE if plain else 1
        # Per tile of a row: how many elements hold its values, and how many block scales it has.
        self._values, self._scales = TILE, 0
        if native:
            self.pointers |= {"x_ptr": form.value_dtypes[0], "x_scale_ptr": form.scale_dtype}
            self._values //= form.weights_per_value
            self._scales = TILE // form.block[1] if form.scale_dtype else 0
        self._arguments = {
            "x_ptr": spec.dtype,
            "out_ptr": self.pointers["x_ptr"],
            "scale_ptr": self.pointers["x_scale_ptr"],
            "PLAIN": plain and self._scales > 0,
            "ROWS": self._ROWS,
            "BLOCK": self._BLOCK,
            "warps": 4,
        }

    def _allocate(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        rows, tiles = x.shape[0], ceil_div(x.shape[1], TILE)
        values = x.new_empty((rows, tiles * self._values), dtype=self.pointers["x_ptr"])
        if not self._scales:
            return values, None
        shape = tiles, round_up(rows, self._row_multiple), self._scales
        return values, x.new_empty(shape, dtype=self.pointers["x_scale_ptr"])

    def scratch_bytes(self, rows: int, k: int) -> int:
        tile = self._values * self.pointers["x_ptr"].itemsize + self._scales
        return round_up(rows, self._row_multiple) * (ceil_div(k, TILE) * tile + 4)


class _RowScaled(_WholeRows):
    """NVFP4, or FP8 with one scale per token."""

    def __init__(
        self, spec: WeightedSpec, runtime: Runtime, native: bool, plain: bool,
        wgmma_order: bool, by_expert: bool,
    ) -> None:  # fmt: skip
        super().__init__(spec, runtime, native, plain)
        self._by_expert, nvfp4 = by_expert and spec.calibrated, spec.format == "nvfp4"
        self.pointers["row_scale_ptr"] = torch.float32
        self.binaries = (
            QUANTIZE_ROWS.binary(
                **self._arguments,
                row_scale_ptr=torch.float32,
                input_scale_ptr=torch.float32 if spec.calibrated else None,
                ids_ptr=torch.int32 if self._by_expert else None,
                NVFP4=nvfp4,
                WGMMA_ORDER=wgmma_order and not nvfp4,
            ),
        )

    def prepare(
        self, x: Tensor, input_scale: Tensor | None, experts: RowExperts = (None, 0, 0)
    ) -> Operand:
        (rows, k), (values, scales) = x.shape, self._allocate(x)
        row_scales = x.new_empty((rows,), dtype=torch.float32)
        ids, stride_ids, num_experts = experts if self._by_expert else (None, 0, 0)
        # Finding a row's maximum takes the whole row, so only a stored scale lets K be split.
        grid = ceil_div(rows, self._ROWS), 1 if input_scale is None else ceil_div(k, self._BLOCK), 1
        self.runtime.launch(
            self.binaries[0], grid, x, values, scales, row_scales, input_scale, ids,
            rows, k, x.stride(0), stride_ids, num_experts,
        )  # fmt: skip
        return values, scales, row_scales


class _Mx(_WholeRows):
    def __init__(self, spec: WeightedSpec, runtime: Runtime, native: bool, plain: bool) -> None:
        super().__init__(spec, runtime, native, plain)
        self.binaries = (QUANTIZE_MX.binary(**self._arguments, FP4=spec.format == "mxfp4"),)

    def prepare(
        self, x: Tensor, input_scale: Tensor | None, experts: RowExperts = (None, 0, 0)
    ) -> Operand:
        (rows, k), (values, scales) = x.shape, self._allocate(x)
        grid = ceil_div(rows, self._ROWS), ceil_div(k, self._BLOCK), 1
        self.runtime.launch(self.binaries[0], grid, x, values, scales, rows, k, x.stride(0))
        return values, scales, None


def quantizer(
    spec: WeightedSpec,
    runtime: Runtime,
    *,
    native: bool = True,
    wgmma_order: bool = False,
    by_expert: bool = False,
    plain: bool = False,
) -> Activations:
    """`by_expert`: each row has the input scale of its expert."""
    form = get_format(spec.format)
    if form.exponent_scales:
        return _Mx(spec, runtime, native, plain)
    if form.has_global_scale:
        return _RowScaled(spec, runtime, native, plain, wgmma_order, by_expert)
    return Fp8Activations(spec, runtime, wgmma_order, plain)
