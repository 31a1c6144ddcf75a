"""How a back end stores weights."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from glowplug.formats import QuantizedWeight
from glowplug.formats.weight import TENSOR_FIELDS

# The tensor fields of a `QuantizedWeight`, such as "values" and "scales".
Fields = dict[str, Tensor]


class Layout:
    """How a back end arranges a weight in memory. This base class keeps a checkpoint's arrangement.

    A subclass overrides `pack` and `unpack`, which must undo each other exactly. Layouts of one
    class with equal attributes are equal, and a layer that moves between them is not repacked.
    """

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(type(self))

    def pack(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        """Return contiguous tensors by field. Only the values may share storage with `weight`.

        Tensors under other names than a weight's fields reach the plan too, but not `unpack`.
        """
        return {
            field: tensor.clone(memory_format=torch.contiguous_format)
            for field, tensor in weight.tensors().items()
        }

    def unpack(self, packed: Mapping[str, Tensor], shape: torch.Size) -> Fields:
        """Return the fields of the `QuantizedWeight`, of this `shape`, that was packed."""
        return dict(packed)

    def pack_layer(self, weights: Mapping[str, QuantizedWeight]) -> dict[str, Tensor]:
        """Return a layer's buffers, named `<role>_<field>`, for its weights by role.

        A `Linear` has the role "weight". An `MoE` has "gate", "up" and "down".
        """
        buffers = {}
        for role, weight in weights.items():
            packed = self.pack(weight)
            if "values" not in packed:
                raise ValueError(
                    f"{type(self).__name__}.pack must keep the names of a weight's fields, such as "
                    f"values; got {', '.join(packed)}"
                )
            for field, tensor in packed.items():
                buffers[f"{role}_{field}"] = tensor
        return buffers

    def unpack_layer(
        self, buffers: Mapping[str, Tensor], shapes: Mapping[str, torch.Size]
    ) -> dict[str, Fields]:
        """Undo `pack_layer`. `shapes` has the shape of each role's weight."""
        weights = {}
        for role, shape in shapes.items():
            names = {field: f"{role}_{field}" for field in TENSOR_FIELDS}
            packed = {field: buffers[name] for field, name in names.items() if name in buffers}
            weights[role] = self.unpack(packed, shape)
        return weights

    def unpack_global_scales(
        self, buffers: Mapping[str, Any], shapes: Mapping[str, torch.Size]
    ) -> dict[str, Tensor]:
        """Return by role each row's global scale. Override this to spare unpacking the values."""
        scales = {}
        for role, fields in self.unpack_layer(buffers, shapes).items():
            scale, per_row = fields["global_scale"], shapes[role][:-1]
            # As for a `QuantizedWeight`, there may be just one for each matrix.
            scales[role] = scale if scale.shape == per_row else scale[..., None].expand(per_row)
        return scales
