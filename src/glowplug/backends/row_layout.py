"""The layout of a linear layer's weight that our Triton kernels, cuBLASLt and b12x all read.

`triton/kernels/addresses.py` is our kernels' side of it.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from glowplug._util.integers import ceil_div, round_up
from glowplug.backends.layout import Fields, Layout
from glowplug.backends.swizzle import swizzle, unswizzle
from glowplug.backends.wgmma_order import from_wgmma_order, to_wgmma_order
from glowplug.formats import QuantizedWeight, get_format
from glowplug.formats.base import positive
from glowplug.formats.mx import powers_of_two
from glowplug.ops.spec import WeightedSpec

# Rows are padded to a multiple of this, and our kernels need K to be one.
TILE = 128

_SM10X = (100, 103, 110)
_SM12X = (120, 121)
# The architectures on which `torch.nn.functional.scaled_mm` takes each format.
VENDOR_ARCHS = {
    "fp8_tensor": (89, 90, *_SM10X, *_SM12X),
    "fp8_channel": (89, 90, *_SM10X, *_SM12X),
    "fp8_block": (90,),
    "mxfp8": (*_SM10X, *_SM12X),
    "nvfp4": (*_SM10X, *_SM12X),
    "mxfp4": (100, 103),
}
# The formats of b12x's GEMM with quantized activations, and with bfloat16 ones.
_B12X_FORMATS = ("fp8_tensor", "fp8_block", "mxfp8", "mxfp4", "nvfp4")
_B12X_A16_FORMATS = ("mxfp8", "nvfp4")


def shares_weights(spec: WeightedSpec, k: int, arch: int) -> bool:
    """Whether a GEMM's weight is stored by rows, since a kernel besides ours could read it.

    The answer depends on neither N nor `mixed_scales`. So layers that read the same input can be
    joined, and a reload that changes the scales keeps the layout.
    """
    if k % TILE != 0:
        return False
    suits_b12x = arch in _SM12X and not spec.row_scales
    if spec.why_16_bit is not None:
        return suits_b12x and spec.format in _B12X_A16_FORMATS and spec.dtype == torch.bfloat16
    suits_vendor = arch in VENDOR_ARCHS.get(spec.format, ())
    return suits_vendor or (suits_b12x and spec.format in _B12X_FORMATS)


def largest_scales(exponents: Tensor) -> Tensor:
    """Return the largest of each row's MX scales, as a normal float32.

    MX scales span more than 16 bits can hold, so our kernels decode a row relative to this.
    """
    return powers_of_two(exponents.amax(-1).clamp_min(1))


def alpha_of(packed: Fields) -> Tensor:
    """Return the field `alpha` of `RowMajorLayout`, from its other fields."""
    return packed["global_scale"][..., 0] * positive(packed["input_scale"])


def pad_to_tiles(tensor: Tensor, dim: int) -> Tensor:
    """Return a contiguous copy in which zeros extend `dim` to a multiple of `TILE`."""
    size = tensor.shape[dim]
    shape = list(tensor.shape)
    shape[dim] = round_up(size, TILE)
    padded = tensor.new_empty(shape)
    padded.narrow(dim, 0, size).copy_(tensor)
    if shape[dim] > size:
        padded.narrow(dim, size, shape[dim] - size).zero_()
    return padded


def contiguous_copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


class PaddedLayout(Layout):
    """A layout whose field `global_scale` has an entry for each row, and then padding."""

    def unpack_global_scales(
        self, buffers: Mapping[str, Tensor], shapes: Mapping[str, torch.Size]
    ) -> dict[str, Tensor]:
        return {role: buffers[f"{role}_global_scale"][..., : shapes[role][-2]] for role in shapes}


@dataclass(frozen=True)
class RowMajorLayout(PaddedLayout):
    """A quantized `[N, K]` weight. Below, `rows` is N padded to a multiple of 128, with zeros.

    Its fields, as far as the format has them:

    values: `[rows, K]`, or `[rows, K / 2]` in FP4. Each row is as in a checkpoint.
    scales: one-byte block scales `[rows, K / block]`, swizzled. Those of `fp8_block` are
        `[rows / 128, K / 128]`, or with `row_scales` `[K / 128, rows]`.
    global_scale: float32 `[rows]`. For MX formats it is `largest_scales`, which is no factor of
        the weight: their block scales are the true ones.
    input_scale: the calibrated scale of the activations.
    alpha: with `one_scale` and an input scale, that times the global scale.

    Attributes:
        wgmma_order: The values are in Hopper's order: see `wgmma_order.py`.
        row_scales: Scales that a format shares between rows differ by row: see `WeightedSpec`.
        one_scale: The reader needs one global scale for the whole matrix, and takes the first.
    """

    format: str
    wgmma_order: bool = False
    row_scales: bool = False
    one_scale: bool = False

    @property
    def _is_swizzled(self) -> bool:
        return get_format(self.format).block[0] == 1

    @property
    def _is_fp4(self) -> bool:
        return get_format(self.format).weights_per_value == 2

    def pack(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        packed = {"values": self._pack_values(weight.values)}
        if self.row_scales:
            weight = weight.with_row_scales()
        global_scale = weight.global_scale
        if weight.scales is not None:
            packed["scales"] = self._pack_scales(weight.scales)
            if get_format(self.format).exponent_scales:
                global_scale = largest_scales(weight.scales)
        if global_scale is not None:
            packed["global_scale"] = pad_to_tiles(global_scale, dim=-1)
        if weight.input_scale is not None:
            packed["input_scale"] = contiguous_copy(weight.input_scale)
            if self.one_scale:
                packed["alpha"] = alpha_of(packed)
        return packed

    def unpack(self, packed: Mapping[str, Tensor], shape: torch.Size) -> Fields:
        n, k = shape[-2:]
        fields = dict(packed)
        fields["values"] = self._unpack_values(fields["values"], n)
        if "scales" in fields:
            fields["scales"] = self._unpack_scales(fields["scales"], n, k)
        if get_format(self.format).exponent_scales:
            del fields["global_scale"]
        elif "global_scale" in fields:
            fields["global_scale"] = contiguous_copy(fields["global_scale"][..., :n])
        return fields

    def _pack_values(self, values: Tensor) -> Tensor:
        if values.shape[-2] % TILE == 0 and not self.wgmma_order:
            return values.contiguous()
        packed = pad_to_tiles(values, dim=-2)
        if self.wgmma_order:
            to_wgmma_order(packed, self._is_fp4)
        return packed

    def _unpack_values(self, packed: Tensor, n: int) -> Tensor:
        # Always a copy, so that a state dict keeps its values when the layer loads others.
        values = contiguous_copy(packed[..., :n, :])
        if self.wgmma_order:
            from_wgmma_order(values, self._is_fp4)
        return values

    def _pack_scales(self, scales: Tensor) -> Tensor:
        if self._is_swizzled:
            return swizzle(scales)
        if self.row_scales:
            return pad_to_tiles(scales.mT, dim=-1)
        return contiguous_copy(scales)

    def _unpack_scales(self, scales: Tensor, n: int, k: int) -> Tensor:
        if self._is_swizzled:
            return unswizzle(scales, rows=n, columns=ceil_div(k, get_format(self.format).block[1]))
        if self.row_scales:
            return scales[..., :n].mT.contiguous()
        return scales
