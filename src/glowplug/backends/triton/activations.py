"""Launchers that bring activations into the form that a matrix product takes.

`kernels/encode.py` describes the layouts. With `plain`, block scales lie as other libraries read
them. If they take one byte, our GEMM reads that layout too, beside row-major weights.
"""

from typing import Any

import torch
from torch import Tensor

from glowplug._util.integers import ceil_div, round_up
from glowplug.backends.base import Refusal
from glowplug.backends.triton.formats import kernel_format
from glowplug.backends.triton.kernels.quantize import (
    QUANTIZE_FP8,
    QUANTIZE_MX,
    QUANTIZE_ROWS,
    SCALE_ROWS,
)
from glowplug.backends.triton.layout import TILE
from glowplug.backends.vendor.buckets import bucket_rows, empty_with_room
from glowplug.formats import get_format
from glowplug.formats.base import FP8
from glowplug.jit.binary import Binary
from glowplug.jit.dependent import has_dependent_launch
from glowplug.jit.runtime import Runtime
from glowplug.ops.spec import WeightedSpec

# Values, block scales and row scales. This is a plain tuple because every call builds one.
Operand = tuple[Tensor, Tensor | None, Tensor | None]
# Each row's expert id and the ids' stride, as `index_words` gives them, and the number of experts.
RowExperts = tuple[Tensor | None, int, int]
_NO_EXPERTS: RowExperts = (None, 0, 0)


class Activations:
    """Prepares the activations for one kind of product. This base class leaves them as they are.

    Attributes:
        quantizer: The quantizer's name in `formats.TILE_LOADERS`, or None.
        binaries: What `prepare` launches.
        value_dtype, scale_dtype, row_scale_dtype: The dtypes of the operand's three parts. A part
            that is absent has None.
        wgmma_order, plain: The layout of the operand.
    """

    quantizer: str | None = None
    binaries: tuple[Binary, ...] = ()
    scale_dtype: torch.dtype | None = None
    row_scale_dtype: torch.dtype | None = None
    wgmma_order = False
    plain = False

    def __init__(self, spec: WeightedSpec, runtime: Runtime) -> None:
        self.runtime = runtime
        self.value_dtype = spec.dtype
        self._is_dense = spec.op == "gemm"

    @property
    def packed(self) -> bool:
        """Whether the values are FP8 or FP4, which the tensor cores take with no decoding."""
        return self.value_dtype.itemsize == 1

    @property
    def layout(self) -> tuple[str | torch.dtype | bool | None, ...]:
        """What two ranks must have in common to read each other's operands."""
        dtypes = self.value_dtype, self.scale_dtype, self.row_scale_dtype
        return self.quantizer, *dtypes, self.wgmma_order, self.plain

    def rows_with_room(self, rows: int) -> int:
        """Return how many rows an operand's memory holds.

        The vendor route multiplies a whole bucket of rows, and an operand may go to any plan of
        the same form. So every operand that it could take has that much memory.
        """
        if rows > TILE and self._is_dense and self.packed:
            return bucket_rows(rows)
        return rows

    def prepare(
        self, x: Tensor, input_scale: Tensor | None, experts: RowExperts = _NO_EXPERTS
    ) -> Operand:
        """Return the operand for an aligned `x: [rows, k]`.

        `input_scale` is the checkpoint's activation scale, if it stores one. Where each expert has
        its own, `experts` tells which one applies to a row.
        """
        return x, None, None

    def scratch_bytes(self, rows: int, k: int) -> int:
        """Return a bound on the memory that `prepare` allocates."""
        return 0


class ScaledFloat16(Activations):
    """Takes float32 rows of any magnitude, and gives float16 rows with a scale each."""

    row_scale_dtype = torch.float32

    def __init__(self, spec: WeightedSpec, runtime: Runtime) -> None:
        super().__init__(spec, runtime)
        self._binary = SCALE_ROWS.binary(
            x_ptr=torch.float32,
            out_ptr=torch.float16,
            row_scale_ptr=torch.float32,
            BLOCK=1024,
            PDL=has_dependent_launch(runtime),
            warps=4,
        )
        self.binaries = (self._binary,)

    def prepare(
        self, x: Tensor, input_scale: Tensor | None, experts: RowExperts = _NO_EXPERTS
    ) -> Operand:
        rows, k = x.shape
        values = x.new_empty((rows, k), dtype=torch.float16)
        row_scales = x.new_empty((rows,))
        stride_x = x.stride(0)
        self.runtime.launch(self._binary, (rows, 1, 1), x, values, row_scales, k, stride_x)
        return values, None, row_scales

    def scratch_bytes(self, rows: int, k: int) -> int:
        return rows * (k * torch.float16.itemsize + torch.float32.itemsize)


class Fp8Activations(Activations):
    """FP8 with one float32 scale per 128 values."""

    quantizer = "fp8_block"
    scale_dtype = torch.float32
    _ROWS_PER_PROGRAM = 16

    def __init__(
        self, spec: WeightedSpec, runtime: Runtime, *, wgmma_order: bool, plain: bool
    ) -> None:
        super().__init__(spec, runtime)
        self.value_dtype = FP8
        self.wgmma_order = wgmma_order
        self.plain = plain
        self._binary = QUANTIZE_FP8.binary(
            x_ptr=spec.dtype,
            out_ptr=FP8,
            scale_ptr=torch.float32,
            WGMMA_ORDER=wgmma_order,
            PLAIN=plain,
            ROWS=self._ROWS_PER_PROGRAM,
            PDL=has_dependent_launch(runtime),
            warps=4,
        )
        self.binaries = (self._binary,)

    @staticmethod
    def allocate(like: Tensor, rows: int, k: int, spare_rows: int = 0) -> tuple[Tensor, Tensor]:
        """Return empty values and scales, on the device of `like`."""
        tiles = ceil_div(k, TILE)
        values = empty_with_room(like, (rows, tiles * TILE), FP8, spare_rows * tiles * TILE)
        scales = like.new_empty((tiles, rows), dtype=torch.float32)
        return values, scales

    def prepare(
        self, x: Tensor, input_scale: Tensor | None, experts: RowExperts = _NO_EXPERTS
    ) -> Operand:
        rows, k = x.shape
        values, scales = self.allocate(x, rows, k, self.rows_with_room(rows) - rows)
        grid = ceil_div(rows, self._ROWS_PER_PROGRAM) * ceil_div(k, TILE), 1, 1
        stride_x = x.stride(0)
        self.runtime.launch(self._binary, grid, x, values, scales, rows, k, stride_x)
        if self.plain:
            scales = scales.view(rows, -1)
        return values, scales, None

    def scratch_bytes(self, rows: int, k: int) -> int:
        return self.rows_with_room(rows) * ceil_div(k, TILE) * (TILE + torch.float32.itemsize)


class _PackedOrEmulated(Activations):
    """A quantizer whose format a GPU may lack tensor cores for.

    If `native`, the values are packed. Otherwise they are rounded to the format but stay in 16
    bits, with their block scales applied.
    """

    _ROWS_PER_PROGRAM = 4
    _COLUMNS_AT_ONCE = 512
    _WARPS = 4

    def __init__(self, spec: WeightedSpec, runtime: Runtime, *, native: bool, plain: bool) -> None:
        super().__init__(spec, runtime)
        codec = get_format(spec.format)
        self.quantizer = kernel_format(spec.format).quantizer
        # How many elements hold the values and the block scales of 128 columns of a row.
        self._values_per_tile = TILE
        self._scales_per_tile = 0
        if native:
            self.value_dtype = codec.value_dtypes[0]
            self._values_per_tile = TILE // codec.weights_per_value
            if codec.scale_dtype is not None:
                self.scale_dtype = codec.scale_dtype
                self._scales_per_tile = TILE // codec.block[1]
                self.plain = plain
        # Swizzled scales come in whole tiles of 128 rows.
        self._row_multiple = TILE if plain else 1

    def _shared_arguments(self, spec: WeightedSpec) -> dict[str, Any]:
        """Return the arguments of `Kernel.binary` that the subclasses' kernels have in common."""
        return {
            "x_ptr": spec.dtype,
            "out_ptr": self.value_dtype,
            "scale_ptr": self.scale_dtype,
            "PLAIN": self.plain,
            "ROWS": self._ROWS_PER_PROGRAM,
            "BLOCK": self._COLUMNS_AT_ONCE,
            "PDL": has_dependent_launch(self.runtime),
            "warps": self._WARPS,
        }

    def _allocate(self, like: Tensor, rows: int, k: int) -> tuple[Tensor, Tensor | None]:
        tiles = ceil_div(k, TILE)
        room = self.rows_with_room(rows)
        columns = tiles * self._values_per_tile
        values = empty_with_room(like, (rows, columns), self.value_dtype, (room - rows) * columns)
        if self.scale_dtype is None:
            return values, None
        scale_rows = round_up(rows, self._row_multiple)
        shape = tiles, scale_rows, self._scales_per_tile
        spare_scales = (room - scale_rows) * tiles * self._scales_per_tile
        return values, empty_with_room(like, shape, self.scale_dtype, spare_scales)

    def scratch_bytes(self, rows: int, k: int) -> int:
        # A block scale is one byte.
        tile_bytes = self._values_per_tile * self.value_dtype.itemsize + self._scales_per_tile
        row_bytes = ceil_div(k, TILE) * tile_bytes + torch.float32.itemsize
        return round_up(self.rows_with_room(rows), self._row_multiple) * row_bytes


class _RowScaled(_PackedOrEmulated):
    """FP8 or NVFP4 under one float32 scale per row."""

    row_scale_dtype = torch.float32

    def __init__(
        self,
        spec: WeightedSpec,
        runtime: Runtime,
        *,
        native: bool,
        plain: bool,
        wgmma_order: bool,
        by_expert: bool,
    ) -> None:
        super().__init__(spec, runtime, native=native, plain=plain)
        nvfp4 = self.quantizer == "nvfp4"
        # Hopper has no FP4 tensor cores, so only FP8 is ever packed in its order.
        self.wgmma_order = wgmma_order and not nvfp4
        self._by_expert = by_expert and spec.calibrated
        self._binary = QUANTIZE_ROWS.binary(
            **self._shared_arguments(spec),
            row_scale_ptr=torch.float32,
            input_scale_ptr=torch.float32 if spec.calibrated else None,
            ids_ptr=torch.int32 if self._by_expert else None,
            NVFP4=nvfp4,
            WGMMA_ORDER=self.wgmma_order,
        )
        self.binaries = (self._binary,)

    def prepare(
        self, x: Tensor, input_scale: Tensor | None, experts: RowExperts = _NO_EXPERTS
    ) -> Operand:
        rows, k = x.shape
        values, scales = self._allocate(x, rows, k)
        row_scales = empty_with_room(x, (rows,), torch.float32, self.rows_with_room(rows) - rows)
        ids, stride_ids, num_experts = experts if self._by_expert else _NO_EXPERTS
        # Finding a row's maximum takes the whole row, so only a stored scale lets K be split.
        splits = 1 if input_scale is None else ceil_div(k, self._COLUMNS_AT_ONCE)
        grid = ceil_div(rows, self._ROWS_PER_PROGRAM), splits, 1
        pointers = x, values, scales, row_scales, input_scale, ids
        sizes = rows, k, x.stride(0), stride_ids, num_experts
        self.runtime.launch(self._binary, grid, *pointers, *sizes)
        return values, scales, row_scales


class _Mx(_PackedOrEmulated):
    """MXFP8 or MXFP4: a power of two per 32 values."""

    def __init__(self, spec: WeightedSpec, runtime: Runtime, *, native: bool, plain: bool) -> None:
        super().__init__(spec, runtime, native=native, plain=plain)
        self._binary = QUANTIZE_MX.binary(
            **self._shared_arguments(spec), FP4=self.quantizer == "mxfp4"
        )
        self.binaries = (self._binary,)

    def prepare(
        self, x: Tensor, input_scale: Tensor | None, experts: RowExperts = _NO_EXPERTS
    ) -> Operand:
        rows, k = x.shape
        values, scales = self._allocate(x, rows, k)
        grid = ceil_div(rows, self._ROWS_PER_PROGRAM), ceil_div(k, self._COLUMNS_AT_ONCE), 1
        stride_x = x.stride(0)
        self.runtime.launch(self._binary, grid, x, values, scales, rows, k, stride_x)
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
    """Return the activation quantizer that `formats.TILE_LOADERS` names for the spec's format.

    Args:
        native: The GPU has tensor cores for the format. Otherwise the format is emulated.
        wgmma_order: The weights' layout has that order, so the activations need it too.
        by_expert: Each row takes the input scale of its expert.
        plain: Lay the block scales out as other libraries read them.

    Raises:
        Refusal: The format has no quantizer.
    """
    name = kernel_format(spec.format).quantizer
    if name == "fp8_block":
        return Fp8Activations(spec, runtime, wgmma_order=wgmma_order, plain=plain)
    if name in ("fp8_row", "nvfp4"):
        return _RowScaled(
            spec, runtime, native=native, plain=plain, wgmma_order=wgmma_order, by_expert=by_expert
        )
    if name in ("mxfp8", "mxfp4"):
        return _Mx(spec, runtime, native=native, plain=plain)
    raise Refusal(f"Triton has no activation quantizer for {spec.format}")
