"""Launchers that compute a GEMM's input and quantize it in one kernel."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from glowplug.backends.triton.activations import Activations, Operand
from glowplug.backends.triton.base import VECTOR, aligned
from glowplug.backends.triton.kernels.fused import RMS_NORM_QUANTIZE, SILU_MUL_QUANTIZE
from glowplug.backends.triton.layout import TILE
from glowplug.formats import get_format
from glowplug.formats.base import ceil_div, round_up
from glowplug.jit.binary import Kernel
from glowplug.ops import GemmSpec

# Chosen from the machine code, not timed. With more than one 16-byte load per thread and chunk,
# Triton passes rows through shared memory. With more warps, a thread has too few registers.
_CHUNKS, _MAX_WARPS = 4, 16
# The columns of one program, where a row may be split.
_PART = 2048
# Packing NVFP4 takes more registers than the other formats do.
_WIDEST_NVFP4 = 16384


def row_shape(width: int) -> tuple[int, int]:
    """Return the warps and the chunks with which one program covers `width` columns."""
    vectors = ceil_div(width, 32 * VECTOR)
    warps = 1
    while warps < min(vectors, 4) or (warps * _CHUNKS < vectors and warps < _MAX_WARPS):
        warps *= 2
    return warps, ceil_div(vectors, warps)


def _has_own_scale(spec: GemmSpec) -> bool:
    """Whether a quantized row has a scale that comes from the maximum of all of it."""
    return get_format(spec.format).has_global_scale and not spec.calibrated


class FusedQuantizer(ABC):
    """Gives the operand that `activations.prepare` would make of a row that is never stored."""

    kernel: ClassVar[Kernel]
    # The widest row that one program holds without spilling.
    widest: ClassVar[int]
    # How many stored input scales one launch quantizes for: those of q, k and v.
    max_copies = 3
    run: Any

    def __init__(self, spec: GemmSpec, activations: Activations) -> None:
        form, pointers = get_format(spec.format), activations.pointers
        self.runtime, self._size, self._k = activations.runtime, spec.k, round_up(spec.k, VECTOR)
        self._activations, self._pointers = activations, pointers
        quantized = activations.mode == "quantized"
        layout = activations.binaries[0].constants if quantized else {}
        self._plain, self._tiles = layout.get("PLAIN", False), ceil_div(spec.k, TILE)
        self._block_scales = TILE // form.block[1]
        self.static = quantized and spec.calibrated
        name, self._values = "a16", self._k
        if quantized:
            name = "fp8_row" if spec.format in ("fp8_tensor", "fp8_channel") else spec.format
            packing = form.weights_per_value if pointers["x_ptr"].itemsize == 1 else 1
            self._values = self._tiles * TILE // packing
        whole = self._needs_whole_row(quantized and _has_own_scale(spec))
        warps, chunks = row_shape(spec.k if whole else min(spec.k, _PART))
        block = warps * 32 * VECTOR
        self._parts = ceil_div(spec.k, chunks * block)
        stored = ("input_scale_ptr", "second_scale_ptr", "third_scale_ptr")
        self.binary = self.kernel.binary(
            **self._input_pointers(spec.dtype),
            out_ptr=pointers["x_ptr"],
            scale_ptr=pointers["x_scale_ptr"],
            row_scale_ptr=pointers["row_scale_ptr"],
            **dict.fromkeys(stored, torch.float32 if self.static else None),
            FORMAT=name,
            WGMMA_ORDER=layout.get("WGMMA_ORDER", False),
            PLAIN=self._plain,
            CHUNKS=chunks,
            BLOCK=block,
            warps=warps,
        )

    @abstractmethod
    def _input_pointers(self, dtype: torch.dtype) -> dict[str, torch.dtype]: ...

    @staticmethod
    @abstractmethod
    def _needs_whole_row(own_scale: bool) -> bool: ...

    @classmethod
    def why_not(cls, spec: GemmSpec) -> str | None:
        widest = _WIDEST_NVFP4 if spec.format == "nvfp4" else cls.widest
        if spec.k > widest and cls._needs_whole_row(_has_own_scale(spec)):
            return f"the kernel holds rows of up to {widest} values; these have {spec.k}"
        return None

    def extra_bytes(self, rows: int) -> int:
        """Return a bound on the temporary memory beyond that of the layer on its own."""
        if self._activations.mode == "a16":
            return 2 * rows * self._k
        more = self.max_copies - 1 if self.static else 0
        return more * self._activations.scratch_bytes(rows, self._k)

    def _scale_shape(self, rows: int) -> tuple[int, ...]:
        if self._pointers["x_scale_ptr"] == torch.float32:
            return (rows, self._tiles) if self._plain else (self._tiles, rows)
        # Kernels find Triton's layout by the true row count. Its padding only aligns the next copy.
        return self._tiles, round_up(rows, TILE if self._plain else 4), self._block_scales

    def _launch(self, x: Tensor, input_scales: Sequence[Tensor], *inputs: Any) -> list[Operand]:
        """Return an operand for each of up to `max_copies` scales, or one if none is stored."""
        rows, copies, types = x.shape[0], len(input_scales) or 1, self._pointers
        values = x.new_empty((copies, rows, self._values), dtype=types["x_ptr"])
        scales = row_scales = None
        if types["x_scale_ptr"]:
            scales = x.new_empty((copies, *self._scale_shape(rows)), dtype=types["x_scale_ptr"])
        if types["row_scale_ptr"]:
            row_scales = x.new_empty((copies, round_up(rows, 4)), dtype=torch.float32)
        # The kernel loads three scales, whatever it uses.
        stored: list[Any] = [*input_scales, *input_scales, *input_scales][:3] or [None] * 3
        made = values, scales, row_scales
        strides = (t.stride(0) if t is not None and copies > 1 else 0 for t in (values, scales))
        self.runtime.launch(
            self.binary, (rows, self._parts, 1), *inputs,
            *made, *stored, copies, *strides, rows, self._k,
        )  # fmt: skip
        each = ((None,) * copies if t is None else t.unbind() for t in made)
        return list(zip(*each, strict=True))


class RmsNormQuantizer(FusedQuantizer):
    kernel, widest = RMS_NORM_QUANTIZE, 16384

    def _input_pointers(self, dtype: torch.dtype) -> dict[str, torch.dtype]:
        narrow = dict.fromkeys(("x_ptr", "residual_ptr", "sum_ptr", "weight_ptr"), dtype)
        return narrow | {"wide_weight_ptr": torch.float32}

    @staticmethod
    def _needs_whole_row(own_scale: bool) -> bool:
        return True

    def run(
        self, input_scales: Sequence[Tensor], x: Tensor, residual: Tensor | None = None,
        weight: Tensor | None = None, *, weight_offset: float, eps: float, rounds_twice: bool,
    ) -> tuple[list[Operand], Tensor | None]:  # fmt: skip
        """x, residual: `[tokens, k]`. Also return their sum, if there is a residual."""
        x, total = aligned(x), None
        if residual is not None:
            residual, total = aligned(residual), x.new_empty(x.shape)
        # Pointers that this call does not read still need a tensor of their type.
        narrow, weight_bytes = x, 0
        if weight is not None:
            # `aligned` would let a float32 weight end halfway through a vector of x.
            weight = weight if self._size == self._k else F.pad(weight, (0, self._k - self._size))
            weight, weight_bytes = aligned(weight), weight.itemsize
            narrow = weight if weight_bytes == 2 else x
        wide = weight if weight_bytes == 4 else x.view(torch.float32)
        other = x if residual is None else residual
        operands = self._launch(
            x, input_scales, x, other, x if total is None else total, narrow, wide,
            x.stride(0), other.stride(0), int(total is not None), weight_bytes,
            1.0 if weight is None else weight_offset, eps, float(self._size), int(rounds_twice),
        )  # fmt: skip
        if total is not None and self._size != self._k:
            total = total[:, : self._size].clone(memory_format=torch.contiguous_format)
        return operands, total


class SiluMulQuantizer(FusedQuantizer):
    kernel, widest = SILU_MUL_QUANTIZE, 28672

    def _input_pointers(self, dtype: torch.dtype) -> dict[str, torch.dtype]:
        return {"gate_ptr": dtype, "up_ptr": dtype}

    @staticmethod
    def _needs_whole_row(own_scale: bool) -> bool:
        return own_scale

    def run(
        self, input_scales: Sequence[Tensor], gate: Tensor, up: Tensor, *, rounds_twice: bool
    ) -> tuple[list[Operand], None]:
        """gate, up: `[tokens, k]`."""
        gate, up = aligned(gate), aligned(up)
        inputs = gate, up, gate.stride(0), up.stride(0), int(rounds_twice)
        return self._launch(gate, input_scales, *inputs), None
