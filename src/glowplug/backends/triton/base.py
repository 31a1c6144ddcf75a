"""The base class of Triton plans, and helpers that make inputs fit to launch."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Generic, Self, TypeVar

import torch
from torch import Tensor

from glowplug._util.integers import round_up
from glowplug.backends.base import Plan
from glowplug.backends.choices import Choice, Contest
from glowplug.backends.triton.candidates import candidates_of
from glowplug.backends.triton.tables import Table
from glowplug.backends.units import LoadBinaries, WarmupUnit
from glowplug.jit.binary import POINTER_ALIGNMENT, Binary
from glowplug.jit.runtime import Runtime
from glowplug.ops import Spec
from glowplug.ops.base import Buffers
from glowplug.ops.limits import Limits

S = TypeVar("S", bound=Spec)

# 16-bit values in one 16-byte load. Kernels are compiled for widths and strides that it divides.
VECTOR = 8
# The architecture whose matrix instruction is `wgmma`, and those that have `tcgen05`.
HOPPER = 90
TCGEN05_ARCHS = (100, 103, 110)


class TritonPlan(Plan, Generic[S]):
    """A plan that launches Triton kernels. Subclass it to run an op on the Triton back end.

    Name the subclass in `PLANS`, in this package's `__init__.py`. It has four parts:

    1. `__init__(spec, runtime, table)` raises `Refusal` if it cannot run the spec. Otherwise it
       describes each binary that it may launch with `Kernel.binary`, which compiles nothing, and
       sets `routes` to tell reports what runs for each token count.
    2. `binaries` lists those binaries. Warmup builds them, and nothing else may be launched.
    3. `scratch_bytes` bounds the temporary memory of a call.
    4. `run` allocates the output and calls `runtime.launch(binary, grid, *arguments)`, with the
       kernel's arguments in order and without its constexprs.

    For example, with `DOUBLE = Kernel(double, multiples={"size": 8})`:

        class TritonDouble(TritonPlan[DoubleSpec]):
            def __init__(self, spec, runtime, table):
                super().__init__(spec, runtime, table)
                if spec.width % VECTOR:
                    raise Refusal(f"Triton needs a width that 8 divides; it is {spec.width}")
                self._binary = DOUBLE.binary(
                    x_ptr=spec.dtype, out_ptr=spec.dtype, BLOCK=1024, warps=4
                )
                self.routes = (Route(1, None, activations="a16", method="one pass"),)

            def binaries(self, limits):
                return [self._binary]

            def scratch_bytes(self, limits):
                return 0

            def run(self, buffers, x):
                x = aligned(x.contiguous())
                out = x.new_empty(x.shape)
                grid = ceil_div(x.numel(), 1024), 1, 1
                self.runtime.launch(self._binary, grid, x, out, x.numel())
                return out

    Equal layers share one plan, so it holds no tensors: a layer's own come in `buffers`. `run` may
    be captured in a CUDA graph, so it must not read a tensor's values on the host. A GPU checks
    none of what a `Kernel` promises about alignment, so pass inputs through `aligned`.

    For an op that multiplies by quantized weights, subclass `weighted.WeightedPlan`.

    Attributes:
        spec: What the plan runs.
        runtime: Where its launches go. `runtime.target` describes the GPU.
        table: The variant table for that GPU. An op with fixed tiles can ignore it.
    """

    spec: S
    runtime: Runtime

    def __init__(self, spec: S, runtime: Runtime, table: Table) -> None:
        super().__init__(spec, runtime)
        self.table = table
        self._last_unit: tuple[Limits, WarmupUnit] | None = None

    @abstractmethod
    def binaries(self, limits: Limits) -> list[Binary]:
        """Return every binary that a call within `limits` may launch. Repeats are allowed.

        The list must not depend on the SM count, so that a cache built with no GPU suits every
        card of the architecture.
        """

    @abstractmethod
    def scratch_bytes(self, limits: Limits) -> int:
        """Return a bound on the temporary memory of one call within `limits`, on aligned inputs."""

    def contests(self, limits: Limits) -> Sequence[Contest]:
        return candidates_of(self).contests(limits)

    def challengers(self, choice: Choice) -> Sequence[Choice]:
        return candidates_of(self).challengers(choice)

    def with_choices(self, choices: Sequence[Choice]) -> Self:
        return type(self)(self.spec, self.runtime, candidates_of(self).table_with(choices))

    def warmup_unit(self, limits: Limits, buffers: Buffers | None = None) -> WarmupUnit:
        """Return the unit that builds and loads `binaries(limits)`, and what a reload launches."""
        # Every layer that shares this plan asks in turn, so remember the last answer.
        if self._last_unit is not None:
            last_limits, unit = self._last_unit
            if last_limits == limits:
                return unit
        unit = self._new_unit(limits)
        self._last_unit = limits, unit
        return unit

    def _new_unit(self, limits: Limits) -> WarmupUnit:
        binaries = tuple(dict.fromkeys((*self.binaries(limits), *self.weight_quantizer.binaries)))
        load = LoadBinaries(
            self.runtime,
            binaries,
            self.scratch_bytes(limits),
            decode=tuple(self.binaries(Limits(max_tokens=1))),
        )
        key = self.spec, self.runtime, binaries
        return WarmupUnit(f"triton {self.spec}", key, load)


def is_aligned(tensor: Tensor) -> bool:
    """Whether each row of a tensor can be read with whole 16-byte loads."""
    *outer_strides, inner_stride = tensor.stride()
    # A power of two divides several numbers exactly if it divides their bitwise or.
    sizes = tensor.shape[-1]
    for stride in outer_strides:
        sizes |= stride
    byte_offsets = (sizes * tensor.itemsize) | tensor.data_ptr()
    return inner_stride == 1 and byte_offsets % POINTER_ALIGNMENT == 0


def aligned(tensor: Tensor) -> Tensor:
    """Return `tensor`, or a copy that is aligned and whose rows are padded with zeros.

    Copying the rare unaligned input spares every kernel a second binary for it.
    """
    if is_aligned(tensor):
        return tensor
    *lead, width = tensor.shape
    copy = tensor.new_zeros(*lead, round_up(width, VECTOR))
    copy[..., :width] = tensor
    return copy


def without_padding(matrix: Tensor, columns: int) -> Tensor:
    """Return a contiguous copy of the first `columns` columns."""
    return matrix[:, :columns].clone(memory_format=torch.contiguous_format)


def index_words(indices: Tensor) -> tuple[Tensor, int]:
    """Return int32 or int64 indices as int32 words, and the stride from one to the next.

    `kernels.indices.load_indices` reads them, so that one binary takes both dtypes.
    """
    indices = indices.contiguous()
    if indices.dtype == torch.int32:
        return indices, 1
    # A dimension of size 1 may have any stride, and `view` needs the last one to be 1.
    flat = indices.as_strided((indices.numel(),), (1,))
    return flat.view(torch.int32), 2
