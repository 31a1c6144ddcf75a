"""The base of launchers whose kernel computes a product's input and quantizes it as it stores it.

`kernels/operands.py` is the kernels' side.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from glowplug._util.integers import ceil_div, round_up
from glowplug.backends.triton.activations import Activations, Operand
from glowplug.backends.triton.base import VECTOR
from glowplug.backends.triton.layout import TILE
from glowplug.backends.vendor.buckets import empty_with_room
from glowplug.formats import get_format
from glowplug.ops import GemmSpec

# The columns that a warp covers when each of its 32 threads makes one 16-byte load. With more loads
# per thread and chunk, Triton passes rows through shared memory.
WARP_COLUMNS = 32 * VECTOR
# These were chosen from the machine code, not timed. With more warps than the most, a thread has
# too few registers.
_USUAL_WARPS = 4
_MAX_WARPS = 16
_USUAL_CHUNKS = 4
# The widest rows that one program quantizes without spilling. Packing NVFP4 takes more registers.
_WIDEST_ROW = 28672
_WIDEST_NVFP4_ROW = 16384
# A norm also holds its weights and the residual.
WIDEST_NORM = 16384
# Rows of scales are padded to a multiple of this, so that every copy starts on a 16-byte boundary.
_SCALE_ROW_MULTIPLE = 4


def row_shape(
    width: int, usual_warps: int = _USUAL_WARPS, usual_chunks: int = _USUAL_CHUNKS
) -> tuple[int, int]:
    """Return the warps and the chunks with which one program covers `width` columns.

    A wider row gets more warps up to `usual_warps`, then more chunks up to `usual_chunks`, and then
    more warps again.
    """
    warp_loads = ceil_div(width, WARP_COLUMNS)
    warps = 1
    while warps < min(warp_loads, usual_warps):
        warps *= 2
    while warps < _MAX_WARPS and warps * usual_chunks < warp_loads:
        warps *= 2
    return warps, ceil_div(warp_loads, warps)


def widest_row(spec: GemmSpec) -> int:
    """Return the most values that one program can hold and quantize."""
    return _WIDEST_NVFP4_ROW if spec.format == "nvfp4" else _WIDEST_ROW


def scales_by_row_maximum(spec: GemmSpec) -> bool:
    """Whether a quantized row has a scale that comes from the maximum of all of it."""
    return get_format(spec.format).has_global_scale and not spec.calibrated


class OperandWriter:
    """Gives the operands that `activations.prepare` would make of rows that are never stored.

    The run-time parameters of its kernel end with `out_ptr, scale_ptr, row_scale_ptr,
    input_scale_ptr, second_scale_ptr, third_scale_ptr, copies, stride_out, stride_scale, num_rows,
    k`. Among its constexprs are FORMAT, WGMMA_ORDER and PLAIN.

    Attributes:
        k: The width of a row, rounded up to whole vectors.
        static: Whether the layers store input scales. There is then an operand for each.
        needs_whole_rows: Whether the format lets only one program work on a row.
    """

    # How many stored input scales one launch quantizes for: those of q, k and v.
    max_copies = 3

    def __init__(self, spec: GemmSpec, activations: Activations) -> None:
        codec = get_format(spec.format)
        quantized = activations.quantizer is not None
        self.runtime = activations.runtime
        self.k = round_up(spec.k, VECTOR)
        self.static = quantized and spec.calibrated
        self.needs_whole_rows = quantized and scales_by_row_maximum(spec)
        self._activations = activations
        self._tiles = ceil_div(spec.k, TILE)
        self._scales_per_tile = TILE // codec.block[1]
        if not quantized:
            self._value_columns = self.k
        elif activations.packed:
            self._value_columns = self._tiles * TILE // codec.weights_per_value
        else:
            self._value_columns = self._tiles * TILE

    def operand_variant(self) -> dict[str, Any]:
        """Return the arguments of `Kernel.binary` that describe the operands."""
        activations = self._activations
        input_scale_dtype = torch.float32 if self.static else None
        return {
            "out_ptr": activations.value_dtype,
            "scale_ptr": activations.scale_dtype,
            "row_scale_ptr": activations.row_scale_dtype,
            "input_scale_ptr": input_scale_dtype,
            "second_scale_ptr": input_scale_dtype,
            "third_scale_ptr": input_scale_dtype,
            "FORMAT": activations.quantizer or "a16",
            "WGMMA_ORDER": activations.wgmma_order,
            "PLAIN": activations.plain,
        }

    def operand_bytes(self, rows: int) -> int:
        """Return a bound on the memory of one operand."""
        activations = self._activations
        if activations.quantizer is None:
            return rows * self.k * activations.value_dtype.itemsize
        return activations.scratch_bytes(round_up(rows, _SCALE_ROW_MULTIPLE), self.k)

    def allocate(
        self, like: Tensor, rows: int, input_scales: Sequence[Tensor]
    ) -> tuple[list[Operand], tuple[object, ...]]:
        """Return empty operands on the device of `like`, and the arguments from `out_ptr` to `k`.

        There is an operand for each of up to `max_copies` scales, or one if none is stored.
        """
        copies = len(input_scales)
        if copies > 1:
            return self._allocate_copies(like, rows, input_scales)
        activations = self._activations
        spare_rows = activations.rows_with_room(rows) - rows
        columns = self._value_columns
        values = empty_with_room(
            like, (rows, columns), activations.value_dtype, spare_rows * columns
        )
        scales = row_scales = None
        if activations.scale_dtype is not None:
            spare_scales = self._spare_scales(rows, spare_rows)
            shape = self._scale_shape(rows)
            scales = empty_with_room(like, shape, activations.scale_dtype, spare_scales)
        if activations.row_scale_dtype is not None:
            row_scales = empty_with_room(like, (rows,), torch.float32, spare_rows)
        stored = input_scales[0] if copies else None
        # A single copy needs no strides.
        arguments = values, scales, row_scales, stored, stored, stored, 1, 0, 0, rows, self.k
        return [(values, scales, row_scales)], arguments

    def _allocate_copies(
        self, like: Tensor, rows: int, input_scales: Sequence[Tensor]
    ) -> tuple[list[Operand], tuple[object, ...]]:
        activations = self._activations
        copies = len(input_scales)
        # The room behind one copy is the next copy, so only the last needs memory to spare.
        spare_rows = activations.rows_with_room(rows) - rows
        columns = self._value_columns
        values = empty_with_room(
            like, (copies, rows, columns), activations.value_dtype, spare_rows * columns
        )
        padded_rows = round_up(rows, _SCALE_ROW_MULTIPLE)
        spare_row_scales = rows + spare_rows - padded_rows
        row_scales = empty_with_room(like, (copies, padded_rows), torch.float32, spare_row_scales)
        scales = None
        scales_by_copy: Sequence[Tensor | None] = [None] * copies
        if activations.scale_dtype is not None:
            shape = (copies, *self._scale_shape(rows))
            spare_scales = self._spare_scales(rows, spare_rows)
            scales = empty_with_room(like, shape, activations.scale_dtype, spare_scales)
            scales_by_copy = scales.unbind()
        arguments = (
            values,
            scales,
            row_scales,
            # The kernel loads three scales however many it uses, so the last fills the gap.
            input_scales[0],
            input_scales[1],
            input_scales[-1],
            copies,
            values.stride(0),
            0 if scales is None else scales.stride(0),
            rows,
            self.k,
        )
        operands = zip(values.unbind(), scales_by_copy, row_scales.unbind(), strict=True)
        return list(operands), arguments

    def _spare_scales(self, rows: int, spare_rows: int) -> int:
        """Return how many block scales the spare rows have beyond those of `_scale_shape`."""
        if spare_rows == 0 or self._activations.scale_dtype == torch.float32:
            return 0
        return (rows + spare_rows - round_up(rows, TILE)) * self._tiles * self._scales_per_tile

    def _scale_shape(self, rows: int) -> tuple[int, ...]:
        """Return the shape of one copy's block scales."""
        plain = self._activations.plain
        if self._activations.scale_dtype == torch.float32:
            return (rows, self._tiles) if plain else (self._tiles, rows)
        # Kernels index Triton's layout by the true row count. Padding only aligns the next copy.
        padded_rows = round_up(rows, TILE if plain else _SCALE_ROW_MULTIPLE)
        return self._tiles, padded_rows, self._scales_per_tile
