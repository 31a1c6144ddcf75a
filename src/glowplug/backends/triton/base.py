"""What all Triton plans share: their warmup unit, and how inputs are made fit to launch."""

from abc import abstractmethod
from typing import Generic, TypeVar

import torch
from torch import Tensor

from glowplug.backends.base import Buffers, Plan
from glowplug.backends.triton.tables import Table
from glowplug.backends.units import LoadBinaries, WarmupUnit
from glowplug.formats.base import round_up
from glowplug.jit.binary import POINTER_ALIGNMENT, Binary
from glowplug.jit.runtime import Runtime
from glowplug.ops import Spec
from glowplug.ops.limits import Limits

S = TypeVar("S", bound=Spec)

# 16-bit values in one 16-byte load. Kernels are compiled for widths and strides that it divides.
VECTOR = 8


class TritonPlan(Plan, Generic[S]):
    def __init__(self, spec: S, runtime: Runtime, table: Table) -> None:
        self.spec = spec
        self.runtime = runtime
        self.table = table
        self._last_unit: tuple[Limits, WarmupUnit] | None = None

    @abstractmethod
    def binaries(self, limits: Limits) -> list[Binary]:
        """Return every binary that a call within `limits` may launch, whatever the SM count."""

    @abstractmethod
    def scratch_bytes(self, limits: Limits) -> int:
        """Return a bound on the temporary memory of one call within `limits`, on aligned inputs."""

    def warmup_unit(self, limits: Limits, buffers: Buffers | None = None) -> WarmupUnit:
        # Every layer that shares this plan asks in turn.
        last = self._last_unit
        if last is None or last[0] != limits:
            last = self._last_unit = limits, self._new_unit(limits)
        return last[1]

    def _new_unit(self, limits: Limits) -> WarmupUnit:
        binaries = tuple(dict.fromkeys(self.binaries(limits)))
        load = LoadBinaries(
            self.runtime,
            binaries,
            self.scratch_bytes(limits),
            decode=tuple(self.binaries(Limits(1))),
        )
        return WarmupUnit(f"triton {self.spec}", (self.spec, self.runtime, binaries), load)


def is_aligned(tensor: Tensor) -> bool:
    """Whether each row of a tensor can be read with whole 16-byte loads."""
    *outer, inner = tensor.stride()
    misfit = tensor.shape[-1]
    for stride in outer:
        misfit |= stride
    return inner == 1 and (misfit * tensor.itemsize | tensor.data_ptr()) % POINTER_ALIGNMENT == 0


def aligned(tensor: Tensor) -> Tensor:
    """Return `tensor`, or a copy that is aligned and whose rows are padded with zeros.

    Copying the odd input is what spares every kernel a second, unaligned binary.
    """
    if is_aligned(tensor):
        return tensor
    *lead, width = tensor.shape
    copy = tensor.new_zeros(*lead, round_up(width, VECTOR))
    copy[..., :width] = tensor
    return copy


def index_words(indices: Tensor) -> tuple[Tensor, int]:
    """Return int32 or int64 indices as int32 words, and the stride from one to the next."""
    indices = indices.contiguous()
    if indices.dtype == torch.int32:
        return indices, 1
    return indices.as_strided((indices.numel(),), (1,)).view(torch.int32), 2
