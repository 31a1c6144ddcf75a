"""How weights are stored for b12x.

Every scale that is derived from others is a buffer of the layer. So a reload rewrites it in place,
and reaches captured CUDA graphs.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from glowplug.backends.layout import Fields, Layout
from glowplug.backends.swizzle import swizzle, unswizzle
from glowplug.formats import QuantizedWeight, get_format
from glowplug.formats.base import positive


def _pack_mxfp4_scales(scales: Tensor) -> Tensor:
    """[experts, N, K / 32] -> [experts, K / 32, N], as b12x's 16-bit MXFP4 kernels read them.

    Each run of 64 entries along N is also reordered. Taken as an 8 x 8 matrix it is transposed, and
    then the two low bits of each index change places.
    """
    transposed = scales.mT
    # [run, the three bits of the matrix's row, its column]
    runs = transposed.reshape(-1, 2, 2, 2, 8)
    return runs.permute(0, 4, 1, 3, 2).reshape(transposed.shape).contiguous()


def _unpack_mxfp4_scales(packed: Tensor) -> Tensor:
    """Undo `_pack_mxfp4_scales`."""
    runs = packed.reshape(-1, 8, 2, 2, 2)
    transposed = runs.permute(0, 2, 4, 3, 1).reshape(packed.shape)
    return transposed.mT.contiguous()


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
            packed["scales"] = self._pack_block_scales(weight.scales)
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
            fields["scales"] = self._unpack_block_scales(fields["scales"], shape)
        return fields

    def _pack_block_scales(self, scales: Tensor) -> Tensor:
        return swizzle(scales)

    def _unpack_block_scales(self, scales: Tensor, weight_shape: torch.Size) -> Tensor:
        n, k = weight_shape[-2:]
        _, block_columns = get_format(self.format).block
        return unswizzle(scales, rows=n, columns=k // block_columns)


# The order of the rows in an expert's first projection.
_ROW_ORDERS = {
    # b12x would take the gate first too. But it swaps such weights in place only once for each
    # address, and so would miss a reload.
    "nvfp4": ("up", "gate"),
    # The other order would need a second copy of the scales.
    "mxfp4": ("gate", "up"),
}


@dataclass(frozen=True)
class ExpertLayout(SwizzledLayout):
    """An MoE layer's weights. Gate and up are joined into one matrix, whose role is `first`.

    Calibrated weights have one more field, `quantizer_scale`: the reciprocal of the input scale.
    """

    def __post_init__(self) -> None:
        if self.format not in _ROW_ORDERS:
            raise self._unknown_format()

    def _unknown_format(self) -> ValueError:
        return ValueError(f"b12x has no layout for {self.format} experts")

    def _pack_block_scales(self, scales: Tensor) -> Tensor:
        if self.format == "nvfp4":
            return super()._pack_block_scales(scales)
        if self.format == "mxfp4":
            return _pack_mxfp4_scales(scales)
        raise self._unknown_format()

    def _unpack_block_scales(self, scales: Tensor, weight_shape: torch.Size) -> Tensor:
        if self.format == "nvfp4":
            return super()._unpack_block_scales(scales, weight_shape)
        if self.format == "mxfp4":
            return _unpack_mxfp4_scales(scales)
        raise self._unknown_format()

    def _joined_roles(self, roles: Collection[str]) -> list[str]:
        """Return the roles that make up `first`, in order. An ungated layer has only `up`."""
        return [role for role in _ROW_ORDERS[self.format] if role in roles]

    def pack_layer(self, weights: Mapping[str, QuantizedWeight]) -> dict[str, Tensor]:
        joined_roles = self._joined_roles(weights)
        joined = QuantizedWeight.cat([weights[role] for role in joined_roles])
        first, down = self.pack(joined), self.pack(weights["down"])
        fields_by_role = {"first": first, "down": down}

        if joined.input_scale is not None:
            # A token is quantized once for all its experts. As in the reference, they share the
            # largest input scale.
            num_experts = joined.shape[0]
            shared_scale = positive(first.pop("input_scale").amax()).repeat(num_experts)
            first["alpha"] = first["global_scale"] * shared_scale
            first["quantizer_scale"] = shared_scale.reciprocal()
            down["quantizer_scale"] = positive(down["input_scale"]).reciprocal()
            # No kernel reads these. They let `unpack_layer` give back exactly what was packed.
            for role in joined_roles:
                input_scale = weights[role].tensors()["input_scale"]
                fields_by_role[role] = {"input_scale": _copy(input_scale)}

        buffers = {}
        for role, fields in fields_by_role.items():
            for name, tensor in fields.items():
                buffers[f"{role}_{name}"] = tensor
        return buffers

    def unpack_layer(
        self, buffers: Mapping[str, Tensor], shapes: Mapping[str, torch.Size]
    ) -> dict[str, Fields]:
        joined_roles = self._joined_roles(shapes)
        num_experts, rows_per_role, hidden_size = shapes["up"]
        first_shape = torch.Size((num_experts, len(joined_roles) * rows_per_role, hidden_size))
        unpacked = super().unpack_layer(buffers, {"first": first_shape, "down": shapes["down"]})

        for index, role in enumerate(joined_roles):
            rows = slice(index * rows_per_role, (index + 1) * rows_per_role)
            fields = dict(unpacked["first"])
            fields["values"] = fields["values"][:, rows].contiguous()
            fields["scales"] = fields["scales"][:, rows].contiguous()
            if f"{role}_input_scale" in buffers:
                fields["input_scale"] = buffers[f"{role}_input_scale"]
            unpacked[role] = fields
        return {role: unpacked[role] for role in shapes}
