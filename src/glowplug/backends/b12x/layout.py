"""How a linear layer's weight is stored for b12x.

Every scale that is derived from others is a buffer of the layer. So a reload rewrites it in place,
and reaches captured CUDA graphs.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from glowplug.backends.layout import Fields, Layout
from glowplug.backends.swizzle import swizzle, unswizzle
from glowplug.formats import QuantizedWeight, get_format
from glowplug.formats.base import positive


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


@dataclass(frozen=True)
class SwizzledLayout(Layout):
    """A linear layer's weight. Its fields, as far as the format has them:

    values: as in a checkpoint.
    scales: the block scales, swizzled.
    global_scale: one for the whole matrix.
    input_scale: the calibrated scale of the activations.
    alpha: the global scale times the input scale, by which b12x multiplies the product.
    """

    format: str

    def pack(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        packed = {"values": weight.values.contiguous()}
        if weight.scales is not None:
            packed["scales"] = swizzle(weight.scales)
        if weight.global_scale is not None:
            # A weight has one for each row. b12x is only selected if they are all equal.
            packed["global_scale"] = _copy(weight.global_scale[..., 0])
        if weight.input_scale is not None:
            packed["input_scale"] = _copy(weight.input_scale)
            packed["alpha"] = packed["global_scale"] * positive(weight.input_scale)
        return packed

    def unpack(self, packed: Mapping[str, Tensor], shape: torch.Size) -> Fields:
        fields = dict(packed)
        if "scales" in fields:
            n, k = shape[-2:]
            _, block_columns = get_format(self.format).block
            fields["scales"] = unswizzle(fields["scales"], rows=n, columns=k // block_columns)
        return fields
