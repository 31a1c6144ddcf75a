"""What the launchers of a fused block share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from glowplug.backends.triton.activations import Activations
from glowplug.jit.binary import Binary
from glowplug.ops import GemmSpec
from glowplug.ops.base import Buffers
from glowplug.ops.limits import Limits


class Reader(ABC):
    """One or several layers that multiply the same rows, which the kernel before them quantizes.

    That kernel gives one operand for each of `input_scales`, or a single one if there are none.

    Attributes:
        input_spec: Its `k`, `dtype`, `format` and `calibrated` tell how the rows are quantized.
        notes: Why it takes more launches than it could.
        joined_specs: See `BlockPlan`.
    """

    input_spec: GemmSpec
    joined_specs: tuple[GemmSpec, ...] = ()
    notes: tuple[str, ...] = ()

    @abstractmethod
    def activations_at(self, tokens: int) -> Activations:
        """Return the form of its operands at this token count. Equal forms are the same object."""

    @abstractmethod
    def activations_within(self, limits: Limits) -> list[Activations]:
        """Return all that `activations_at` gives within `limits`, whatever the SM count."""

    @abstractmethod
    def input_scales(self, buffers: Sequence[Buffers], tokens: int) -> list[Tensor]:
        """Return the layers' stored activation scales, if this token count quantizes with them."""

    @abstractmethod
    def binaries(self, limits: Limits) -> list[Binary]:
        """Return all that it may launch beyond the binaries of the layers' own plans."""

    @abstractmethod
    def scratch_bytes(self, limits: Limits) -> int:
        """Return a bound on the memory of its operands, its results and its temporaries."""


class LateNorm(NamedTuple):
    """What the parts of a product still lack of the norm before it: each row's `1 / rms`.

    Attributes:
        squares: Float32 `[tokens, count]`. A token's add up to the sum of its row's squares.
        width: The values in such a row.
    """

    squares: Tensor
    width: int
    eps: float


def parts_arguments(parts: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, int, int, int, int]:
    """Return the fields of `kernels.parts.Parts`, for a kernel whose activations are of `dtype`.

    parts: `[count, tokens, width]`, in float32 or `dtype`. Its rows are contiguous and start on
        16-byte boundaries, and 8 divides its width and its other two strides.
    """
    count = parts.shape[0]
    stride_part, stride_token, _ = parts.stride()
    # The pointer that is not read still needs a tensor of its dtype.
    if parts.dtype == torch.float32:
        return parts.view(dtype), parts, 0, count, stride_part, stride_token
    return parts, parts.view(torch.float32), count, 0, stride_part, stride_token
