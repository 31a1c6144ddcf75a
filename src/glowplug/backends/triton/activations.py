"""Launchers that bring activations into the form that a product takes. `plain` is for b12x."""

from typing import Any

import torch
from torch import Tensor

from glowplug.backends.triton.kernels.quantize import QUANTIZE_FP8, QUANTIZE_NVFP4
from glowplug.backends.triton.layout import TILE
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


class Fp8Activations(Activations):
    mode = "quantized"
    _ROWS = 16

    def __init__(
        self, spec: WeightedSpec, runtime: Runtime, wgmma_order: bool = False, plain: bool = False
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


class Nvfp4Activations(Activations):
    """Packed for block-scaled MMA if `native`, and otherwise rounded but kept in 16 bits."""

    mode = "quantized"
    _ROWS, _BLOCK = 4, 512

    def __init__(
        self,
        spec: WeightedSpec,
        runtime: Runtime,
        native: bool,
        by_expert: bool = False,
        plain: bool = False,
    ) -> None:
        super().__init__(spec, runtime)
        self.native = native
        self._row_multiple = TILE if plain else 1
        self.by_expert = by_expert and spec.calibrated
        self.pointers["row_scale_ptr"] = torch.float32
        if native:
            self.pointers |= {"x_ptr": torch.uint8, "x_scale_ptr": FP8}
        self.binaries = (
            QUANTIZE_NVFP4.binary(
                x_ptr=spec.dtype,
                out_ptr=self.pointers["x_ptr"],
                scale_ptr=self.pointers["x_scale_ptr"],
                row_scale_ptr=torch.float32,
                input_scale_ptr=torch.float32 if spec.calibrated else None,
                ids_ptr=torch.int32 if self.by_expert else None,
                PLAIN=plain,
                ROWS=self._ROWS,
                BLOCK=self._BLOCK,
                warps=4,
            ),
        )

    def prepare(
        self, x: Tensor, input_scale: Tensor | None, experts: RowExperts = (None, 0, 0)
    ) -> Operand:
        rows, k = x.shape
        width = round_up(k, TILE)
        if self.native:
            values = x.new_empty((rows, width // 2), dtype=torch.uint8)
            scales = x.new_empty((width // TILE, round_up(rows, self._row_multiple), 8), dtype=FP8)
        else:
            values, scales = x.new_empty((rows, width)), None
        row_scales = x.new_empty((rows,), dtype=torch.float32)
        ids, stride_ids, num_experts = experts if self.by_expert else (None, 0, 0)
        # Finding a row's maximum takes the whole row, so only a stored scale lets K be split.
        grid = ceil_div(rows, self._ROWS), 1 if input_scale is None else ceil_div(k, self._BLOCK), 1
        self.runtime.launch(
            self.binaries[0], grid, x, values, scales, row_scales, input_scale, ids,
            rows, k, x.stride(0), stride_ids, num_experts,
        )  # fmt: skip
        return values, scales, row_scales

    def scratch_bytes(self, rows: int, k: int) -> int:
        rows = round_up(rows, self._row_multiple)
        return rows * (ceil_div(k, TILE) * (TILE // 2 + 8 if self.native else 2 * TILE) + 4)
