"""Launchers that compute a GEMM's input and quantize it in one kernel."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from glowplug._util.integers import ceil_div
from glowplug.backends.triton.activations import Activations, Operand
from glowplug.backends.triton.base import TCGEN05_ARCHS, aligned, without_padding
from glowplug.backends.triton.gathering import gathering_bytes
from glowplug.backends.triton.kernels.fused import RMS_NORM_QUANTIZE, SILU_MUL_QUANTIZE
from glowplug.backends.triton.operands import (
    WARP_COLUMNS,
    WIDEST_NORM,
    OperandWriter,
    row_shape,
    scales_by_row_maximum,
    widest_row,
)
from glowplug.jit.binary import Kernel
from glowplug.jit.dependent import has_dependent_launch
from glowplug.ops import GemmSpec

# The columns of one program, where a row may be split.
_PART_COLUMNS = 2048


class FusedQuantizer(OperandWriter, ABC):
    """The launcher of a kind of `glowplug.fusion`.

    A subclass names its kernel, and has a `run` that passes the kernel's own arguments to
    `_launch`.

    Attributes:
        binary: What `run` launches.
    """

    kernel: ClassVar[Kernel]
    # Whether the kernel's own work needs a whole row, as a norm does.
    reduces_rows: ClassVar[bool]
    # It returns the operands, and the sum with a residual if there is one.
    run: Callable[..., tuple[list[Operand], Tensor | None]]

    def __init__(self, spec: GemmSpec, activations: Activations) -> None:
        super().__init__(spec, activations)
        self._unpadded_k = spec.k
        whole_rows = self.reduces_rows or self.needs_whole_rows
        warps, chunks = row_shape(spec.k if whole_rows else min(spec.k, _PART_COLUMNS))
        chunk_columns = warps * WARP_COLUMNS
        self._parts = ceil_div(spec.k, chunks * chunk_columns)
        self.binary = self.kernel.binary(
            **self._input_pointers(spec.dtype),
            **self.operand_variant(),
            CHUNKS=chunks,
            BLOCK=chunk_columns,
            PDL=has_dependent_launch(self.runtime),
            warps=warps,
            # On SM100 the assembler would spill a few values to stay within 64 registers.
            all_registers=self.runtime.target.arch in TCGEN05_ARCHS,
        )

    @abstractmethod
    def _input_pointers(self, dtype: torch.dtype) -> dict[str, Any]:
        """Return the dtypes of the kernel's own pointers, for a layer of `dtype`."""

    @classmethod
    def why_not(cls, spec: GemmSpec) -> str | None:
        """Return why this kernel cannot feed a layer, if it cannot."""
        widest = WIDEST_NORM if cls.reduces_rows else widest_row(spec)
        whole_rows = cls.reduces_rows or scales_by_row_maximum(spec)
        if whole_rows and spec.k > widest:
            return f"the kernel holds rows of up to {widest} values; these have {spec.k}"
        return None

    @property
    def form(self) -> Activations:
        """The form of the operands that it writes."""
        return self._activations

    @property
    def value_bytes(self) -> int:
        """The size of a row of an operand, without its scales."""
        return self._value_columns * self._activations.value_dtype.itemsize

    def extra_bytes(self, rows: int) -> int:
        """Return a bound on the temporary memory beyond that of the layer on its own."""
        if self._activations.quantizer is None:
            return self.operand_bytes(rows)
        if self.static:
            return (self.max_copies - 1) * self.operand_bytes(rows)
        return 0

    def gathering_bytes(self, rows: int, ranks: int) -> int:
        """Return a bound on the memory in which ranks gather the operands of one launch."""
        copies = self.max_copies if self.static else 1
        return copies * gathering_bytes(self._activations, rows, ranks, self.k)

    def _launch(
        self, x: Tensor, input_scales: Sequence[Tensor], own_arguments: tuple[object, ...]
    ) -> list[Operand]:
        """`x` gives the row count and the device. `own_arguments` are those before `out_ptr`."""
        rows = x.shape[0]
        operands, outputs = self.allocate(x, rows, input_scales)
        self.runtime.launch(self.binary, (rows, self._parts, 1), *own_arguments, *outputs)
        return operands


class RmsNormQuantizer(FusedQuantizer):
    """RMSNorm, after an optional sum with a residual."""

    kernel = RMS_NORM_QUANTIZE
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
        sum_out: Tensor | None = None,
    ) -> tuple[list[Operand], Tensor | None]:
        """x, residual: `[tokens, k]`. Return the operands, and the sum if there is a residual.

        sum_out: contiguous and aligned `[tokens, k]`. It gets the sum, unless rows need padding.
        """
        x = aligned(x)
        # A pointer that this call does not use still needs a tensor of its dtype, and gets `x`.
        adds = residual is not None
        if residual is None:
            residual = total = x
        else:
            residual = aligned(residual)
            is_padded = self.k != self._unpadded_k
            total = x.new_empty(x.shape) if sum_out is None or is_padded else sum_out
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
        if self.k != self._unpadded_k:
            total = without_padding(total, self._unpadded_k)
        return operands, total

    def _padded_weight(self, weight: Tensor) -> Tensor:
        # `aligned` alone would let a float32 weight end halfway through a vector of x.
        if self.k != self._unpadded_k:
            weight = F.pad(weight, (0, self.k - self._unpadded_k))
        return aligned(weight)


class SiluMulQuantizer(FusedQuantizer):
    """`silu(gate) * up`."""

    kernel = SILU_MUL_QUANTIZE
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
