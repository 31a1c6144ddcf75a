"""Launchers that compute a GEMM's input and quantize it in one kernel."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from glowplug._util.integers import ceil_div, round_up
from glowplug.backends.triton.activations import Activations, Operand
from glowplug.backends.triton.base import VECTOR, aligned, without_padding
from glowplug.backends.triton.kernels.fused import RMS_NORM_QUANTIZE, SILU_MUL_QUANTIZE
from glowplug.backends.triton.layout import TILE
from glowplug.formats import get_format
from glowplug.jit.binary import Kernel
from glowplug.ops import GemmSpec

# The columns that a warp covers when each of its 32 threads makes one 16-byte load. With more loads
# per thread and chunk, Triton passes rows through shared memory.
_WARP_COLUMNS = 32 * VECTOR
# These were chosen from the machine code, not timed. With more warps than the most, a thread has
# too few registers.
_USUAL_WARPS = 4
_MAX_WARPS = 16
_USUAL_CHUNKS = 4
# The columns of one program, where a row may be split.
_PART_COLUMNS = 2048
# Packing NVFP4 takes more registers than the other formats do.
_WIDEST_NVFP4 = 16384
# Rows of scales are padded to a multiple of this, so that every copy starts on a 16-byte boundary.
_SCALE_ROW_MULTIPLE = 4


def row_shape(width: int) -> tuple[int, int]:
    """Return the warps and the chunks with which one program covers `width` columns."""
    warp_loads = ceil_div(width, _WARP_COLUMNS)
    warps = 1
    while warps < min(warp_loads, _USUAL_WARPS):
        warps *= 2
    while warps < _MAX_WARPS and warps * _USUAL_CHUNKS < warp_loads:
        warps *= 2
    return warps, ceil_div(warp_loads, warps)


def _scales_by_row_maximum(spec: GemmSpec) -> bool:
    """Whether a quantized row has a scale that comes from the maximum of all of it."""
    return get_format(spec.format).has_global_scale and not spec.calibrated


class FusedQuantizer(ABC):
    """Computes rows, and gives the operand that `activations.prepare` would make of them.

    The rows themselves are never stored. A subclass names its kernel, and has a `run` that passes
    the kernel's own arguments to `_launch`.

    Attributes:
        binary: What `run` launches.
        static: Whether the layers store input scales. `run` then returns an operand for each.
    """

    kernel: ClassVar[Kernel]
    # The widest row that one program holds without spilling.
    widest: ClassVar[int]
    # Whether the kernel's own work needs a whole row, as a norm does.
    reduces_rows: ClassVar[bool]
    # How many stored input scales one launch quantizes for: those of q, k and v.
    max_copies = 3
    # It returns the operands, and the sum with a residual if there is one.
    run: Callable[..., tuple[list[Operand], Tensor | None]]

    def __init__(self, spec: GemmSpec, activations: Activations) -> None:
        codec = get_format(spec.format)
        quantized = activations.quantizer is not None
        self.runtime = activations.runtime
        self.static = quantized and spec.calibrated
        self._activations = activations
        self._unpadded_k = spec.k
        self._k = round_up(spec.k, VECTOR)
        self._tiles = ceil_div(spec.k, TILE)
        self._scales_per_tile = TILE // codec.block[1]
        if not quantized:
            self._value_columns = self._k
        elif activations.packed:
            self._value_columns = self._tiles * TILE // codec.weights_per_value
        else:
            self._value_columns = self._tiles * TILE

        whole_rows = self.reduces_rows or (quantized and _scales_by_row_maximum(spec))
        warps, chunks = row_shape(spec.k if whole_rows else min(spec.k, _PART_COLUMNS))
        chunk_columns = warps * _WARP_COLUMNS
        self._parts = ceil_div(spec.k, chunks * chunk_columns)
        input_scale_dtype = torch.float32 if self.static else None
        self.binary = self.kernel.binary(
            **self._input_pointers(spec.dtype),
            out_ptr=activations.value_dtype,
            scale_ptr=activations.scale_dtype,
            row_scale_ptr=activations.row_scale_dtype,
            input_scale_ptr=input_scale_dtype,
            second_scale_ptr=input_scale_dtype,
            third_scale_ptr=input_scale_dtype,
            FORMAT=activations.quantizer if quantized else "a16",
            WGMMA_ORDER=activations.wgmma_order,
            PLAIN=activations.plain,
            CHUNKS=chunks,
            BLOCK=chunk_columns,
            warps=warps,
        )

    @abstractmethod
    def _input_pointers(self, dtype: torch.dtype) -> dict[str, Any]:
        """Return the dtypes of the kernel's own pointers, for a layer of `dtype`."""

    @classmethod
    def why_not(cls, spec: GemmSpec) -> str | None:
        """Return why this kernel cannot feed a layer, if it cannot."""
        widest = _WIDEST_NVFP4 if spec.format == "nvfp4" else cls.widest
        whole_rows = cls.reduces_rows or _scales_by_row_maximum(spec)
        if whole_rows and spec.k > widest:
            return f"the kernel holds rows of up to {widest} values; these have {spec.k}"
        return None

    def extra_bytes(self, rows: int) -> int:
        """Return a bound on the temporary memory beyond that of the layer on its own."""
        if self._activations.quantizer is None:
            return rows * self._k * self._activations.value_dtype.itemsize
        if self.static:
            return (self.max_copies - 1) * self._activations.scratch_bytes(rows, self._k)
        return 0

    def _scale_shape(self, rows: int) -> tuple[int, ...]:
        """Return the shape of one copy's block scales."""
        plain = self._activations.plain
        if self._activations.scale_dtype == torch.float32:
            return (rows, self._tiles) if plain else (self._tiles, rows)
        # Kernels index Triton's layout by the true row count. Padding only aligns the next copy.
        padded_rows = round_up(rows, TILE if plain else _SCALE_ROW_MULTIPLE)
        return self._tiles, padded_rows, self._scales_per_tile

    def _launch(
        self, x: Tensor, input_scales: Sequence[Tensor], own_arguments: tuple[object, ...]
    ) -> list[Operand]:
        """Return an operand for each of up to `max_copies` scales, or one if none is stored.

        `x` gives the row count and the device. `own_arguments` are those before `out_ptr`.
        """
        activations = self._activations
        rows = x.shape[0]
        copies = max(1, len(input_scales))
        values = x.new_empty((copies, rows, self._value_columns), dtype=activations.value_dtype)
        scales = None
        if activations.scale_dtype is not None:
            scales = x.new_empty((copies, *self._scale_shape(rows)), dtype=activations.scale_dtype)
        row_scales = None
        if activations.row_scale_dtype is not None:
            padded_rows = round_up(rows, _SCALE_ROW_MULTIPLE)
            row_scales = x.new_empty((copies, padded_rows), dtype=torch.float32)

        # A single copy needs no strides, and its sizes need not be multiples of 16.
        stride_values = 0
        stride_scales = 0
        if copies > 1:
            stride_values = values.stride(0)
            if scales is not None:
                stride_scales = scales.stride(0)
        first_scale = second_scale = third_scale = None
        if input_scales:
            # The kernel loads three scales however many it uses, so the last fills the gaps.
            first_scale = input_scales[0]
            second_scale = input_scales[min(1, copies - 1)]
            third_scale = input_scales[-1]

        outputs = values, scales, row_scales
        stored_scales = first_scale, second_scale, third_scale
        sizes = copies, stride_values, stride_scales, rows, self._k
        grid = rows, self._parts, 1
        self.runtime.launch(self.binary, grid, *own_arguments, *outputs, *stored_scales, *sizes)
        return list(
            zip(values.unbind(), _unbind(scales, copies), _unbind(row_scales, copies), strict=True)
        )


def _unbind(tensor: Tensor | None, copies: int) -> Sequence[Tensor | None]:
    if tensor is None:
        return [None] * copies
    return tensor.unbind()


class RmsNormQuantizer(FusedQuantizer):
    """RMSNorm, after an optional sum with a residual."""

    kernel = RMS_NORM_QUANTIZE
    widest = 16384
    reduces_rows = True

    def _input_pointers(self, dtype: torch.dtype) -> dict[str, Any]:
        return {
            "x_ptr": dtype,
            "residual_ptr": dtype,
            "sum_ptr": dtype,
            "weight_ptr": dtype,
            "wide_weight_ptr": torch.float32,
        }

    def run(
        self,
        input_scales: Sequence[Tensor],
        x: Tensor,
        residual: Tensor | None = None,
        weight: Tensor | None = None,
        *,
        weight_offset: float,
        eps: float,
        rounds_twice: bool,
    ) -> tuple[list[Operand], Tensor | None]:
        """x, residual: `[tokens, k]`. Return the operands, and the sum if there is a residual."""
        x = aligned(x)
        # A pointer that this call does not use still needs a tensor of its dtype, and gets `x`.
        adds = residual is not None
        if residual is None:
            residual = total = x
        else:
            residual = aligned(residual)
            total = x.new_empty(x.shape)
        if weight is None:
            # The kernel then takes the weight for zero.
            weight_offset = 1.0
            weight_bytes = 0
        else:
            weight = self._padded_weight(weight)
            weight_bytes = weight.itemsize
        narrow_weight = weight if weight_bytes == 2 else x
        wide_weight = weight if weight_bytes == 4 else x.view(torch.float32)

        own_arguments = (
            x,
            residual,
            total,
            narrow_weight,
            wide_weight,
            x.stride(0),
            residual.stride(0),
            int(adds),
            weight_bytes,
            weight_offset,
            eps,
            float(self._unpadded_k),
            int(rounds_twice),
        )
        operands = self._launch(x, input_scales, own_arguments)
        if not adds:
            return operands, None
        if self._k != self._unpadded_k:
            total = without_padding(total, self._unpadded_k)
        return operands, total

    def _padded_weight(self, weight: Tensor) -> Tensor:
        # `aligned` alone would let a float32 weight end halfway through a vector of x.
        if self._k != self._unpadded_k:
            weight = F.pad(weight, (0, self._k - self._unpadded_k))
        return aligned(weight)


class SiluMulQuantizer(FusedQuantizer):
    """`silu(gate) * up`."""

    kernel = SILU_MUL_QUANTIZE
    widest = 28672
    reduces_rows = False

    def _input_pointers(self, dtype: torch.dtype) -> dict[str, Any]:
        return {"gate_ptr": dtype, "up_ptr": dtype}

    def run(
        self, input_scales: Sequence[Tensor], gate: Tensor, up: Tensor, *, rounds_twice: bool
    ) -> tuple[list[Operand], None]:
        """gate, up: `[tokens, k]`. Return the operands, and None as there is no residual."""
        gate = aligned(gate)
        up = aligned(up)
        own_arguments = gate, up, gate.stride(0), up.stride(0), int(rounds_twice)
        return self._launch(gate, input_scales, own_arguments), None
