"""How a plan quantizes the dense weights of a reload."""

from dataclasses import dataclass

import torch
from torch import Tensor

from glowplug.formats import QuantizedWeight
from glowplug.formats.quantizer import encode_weight
from glowplug.jit.binary import Binary
from glowplug.ops.base import Buffers


@dataclass(frozen=True)
class DenseWeight:
    """A weight that is to be quantized.

    Attributes:
        values: Finite `[rows, K]`, or `[experts, rows, K]`. Any device and any strides will do.
        format: What it is quantized to.
        method: "max" or "search".
        global_scale: For a format whose rows share one, float32 `[1]` or `[experts, 1]`. It is
            contiguous, on the layer's device, and large enough that no value is clipped.
        group_size, zero_points: For int4, as in the layer's spec.
        input_order: For int4, the act-order that the result must have, if any.
    """

    values: Tensor
    format: str
    method: str
    global_scale: Tensor | None
    group_size: int | None = None
    zero_points: bool = False
    input_order: Tensor | None = None


@dataclass(frozen=True)
class Placement:
    """Where a `DenseWeight` goes in a layer: the role, and the first expert and row of that."""

    role: str
    expert: int = 0
    row: int = 0


class WeightQuantizer:
    """Gives the bits of `gp.quantize`. This base class does so in plain torch, on any device.

    Attributes:
        binaries: The Triton binaries that it may launch. The plan's warmup unit must load them.
        writes_in_place: Whether it has `write`, for buffers in the plan's layout.
    """

    binaries: tuple[Binary, ...] = ()
    writes_in_place = False

    def prepare(self) -> None:
        """Compile what warmup has not. It may fail, so a reload calls this before any write."""

    def quantize(self, dense: DenseWeight, device: torch.device) -> QuantizedWeight:
        """Return a new weight on the layer's `device`, for the layout to pack."""
        values = dense.values.to(device)
        return encode_weight(
            values,
            dense.format,
            dense.global_scale,
            dense.method,
            group_size=dense.group_size,
            zero_points=dense.zero_points,
            input_order=None if dense.input_order is None else dense.input_order.to(device),
        )

    def write(
        self, dense: DenseWeight, buffers: Buffers, place: Placement, shape: torch.Size
    ) -> None:
        """Quantize into a layer's buffers, and bring all that the layout derives up to date.

        `shape` is that of the role's whole weight. Rows that share a block scale must be written
        in one call, unless the layout has a scale for each row.
        """
        raise NotImplementedError
