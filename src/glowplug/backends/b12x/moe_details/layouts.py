"""How an MoE layer stores its weights for each of b12x's modes.

Every scale that is derived from others is a buffer of the layer. So a reload rewrites it in place,
and reaches captured CUDA graphs.
"""

from collections.abc import Collection, Mapping
from typing import ClassVar

import torch
from torch import Tensor

from glowplug.backends.b12x.moe_details import packing
from glowplug.backends.layout import Fields, Layout
from glowplug.backends.swizzle import swizzle, unswizzle
from glowplug.formats import QuantizedWeight, get_format
from glowplug.formats.base import positive


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _global_scale_of(weight: QuantizedWeight) -> Tensor:
    """A weight has one for each row. b12x is only selected if an expert's are all equal."""
    return _copy(weight.tensors()["global_scale"][..., 0])


class ExpertLayout(Layout):
    """Joins gate and up into one matrix, whose role is `first`. Subclasses pack each matrix.

    Besides `values` and `scales`, the kernels read these fields of a matrix, where it has them:

    alpha: `[experts]`, by which the product is multiplied.
    quantizer_scale: `[experts]`, the reciprocal of the scale of its input.

    Attributes:
        gate_first: Whether the gate's rows come before those of up.
    """

    gate_first: ClassVar[bool]

    def _joined_roles(self, roles: Collection[str]) -> list[str]:
        """Return the roles that make up `first`, in order. An ungated layer has only `up`."""
        order = ("gate", "up") if self.gate_first else ("up", "gate")
        return [role for role in order if role in roles]

    def pack_layer(self, weights: Mapping[str, QuantizedWeight]) -> dict[str, Tensor]:
        first = QuantizedWeight.cat([weights[role] for role in self._joined_roles(weights)])
        buffers = {}
        for role, matrix in ("first", first), ("down", weights["down"]):
            for name, tensor in self.pack(matrix).items():
                buffers[f"{role}_{name}"] = tensor
        for role, weight in weights.items():
            # No kernel reads these. They let `unpack_layer` give back exactly what was packed.
            if weight.input_scale is not None:
                buffers[f"{role}_input_scale"] = _copy(weight.input_scale)
        return buffers

    def unpack_layer(
        self, buffers: Mapping[str, Tensor], shapes: Mapping[str, torch.Size]
    ) -> dict[str, Fields]:
        joined_roles = self._joined_roles(shapes)
        num_experts, rows_per_role, hidden_size = shapes["up"]
        first_shape = torch.Size((num_experts, len(joined_roles) * rows_per_role, hidden_size))
        first = self.unpack(_fields_of("first", buffers), first_shape)
        unpacked = {"down": self.unpack(_fields_of("down", buffers), shapes["down"])}
        for index, role in enumerate(joined_roles):
            rows = slice(index * rows_per_role, (index + 1) * rows_per_role)
            unpacked[role] = first | {
                "values": first["values"][:, rows].contiguous(),
                "scales": first["scales"][:, rows].contiguous(),
            }
        for role, fields in unpacked.items():
            if f"{role}_input_scale" in buffers:
                fields["input_scale"] = buffers[f"{role}_input_scale"]
        return {role: unpacked[role] for role in shapes}


def _fields_of(role: str, buffers: Mapping[str, Tensor]) -> Fields:
    prefix = f"{role}_"
    return {name.removeprefix(prefix): buffers[name] for name in buffers if name.startswith(prefix)}


class Nvfp4Layout(ExpertLayout):
    """For NVFP4 activations: a checkpoint's values, and swizzled scales."""

    # b12x would take the gate first too. But it swaps such weights in place only once for each
    # address, and so would miss a reload.
    gate_first = False

    def pack(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        return {
            "values": weight.values.contiguous(),
            "scales": swizzle(weight.tensors()["scales"]),
            "global_scale": _global_scale_of(weight),
        }

    def unpack(self, packed: Mapping[str, Tensor], shape: torch.Size) -> Fields:
        _, n, blocks = get_format("nvfp4").scales_shape(shape)
        return {
            "values": packed["values"],
            "scales": unswizzle(packed["scales"], rows=n, columns=blocks),
            "global_scale": packed["global_scale"],
        }

    def pack_layer(self, weights: Mapping[str, QuantizedWeight]) -> dict[str, Tensor]:
        buffers = super().pack_layer(weights)
        # A token is quantized once for all its experts. As in the reference, they share the largest
        # input scale. b12x's option `nvfp4_share_input` relies on that.
        first_scales = [buffers[f"{role}_input_scale"] for role in self._joined_roles(weights)]
        num_experts = weights["up"].shape[0]
        input_scales = {
            "first": positive(torch.stack(first_scales).amax()).repeat(num_experts),
            "down": positive(buffers["down_input_scale"]),
        }
        for role, input_scale in input_scales.items():
            buffers[f"{role}_alpha"] = buffers[f"{role}_global_scale"] * input_scale
            buffers[f"{role}_quantizer_scale"] = input_scale.reciprocal()
        return buffers


class Nvfp4A16Layout(ExpertLayout):
    """b12x's packed form of NVFP4, for 16-bit activations.

    Its field `scale_factor` is `[experts]`, by which the stored block scales are too large.
    """

    gate_first = True

    def pack(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        codes, factors = packing.encode_a16_nvfp4_scales(weight.tensors()["scales"])
        global_scale = _global_scale_of(weight)
        return {
            "values": packing.pack_a16_values(weight.values),
            "scales": packing.pack_a16_scales(codes),
            "scale_factor": factors,
            "global_scale": global_scale,
            "alpha": global_scale * (packing.A16_NVFP4_RESULT_FACTOR / factors),
        }

    def unpack(self, packed: Mapping[str, Tensor], shape: torch.Size) -> Fields:
        codes = packing.unpack_a16_scales(packed["scales"])
        return {
            "values": packing.unpack_a16_values(packed["values"], shape),
            "scales": packing.decode_a16_nvfp4_scales(codes, packed["scale_factor"]),
            "global_scale": packed["global_scale"],
        }


class Mxfp4A16Layout(ExpertLayout):
    """b12x's packed form of MXFP4, for 16-bit activations."""

    gate_first = True

    def pack(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        return {
            "values": packing.pack_a16_values(weight.values),
            "scales": packing.pack_a16_scales(weight.tensors()["scales"]),
        }

    def unpack(self, packed: Mapping[str, Tensor], shape: torch.Size) -> Fields:
        return {
            "values": packing.unpack_a16_values(packed["values"], shape),
            "scales": packing.unpack_a16_scales(packed["scales"]),
        }


class Mxfp4NativeLayout(ExpertLayout):
    """For 16-bit activations at sizes with no packed form: only the scales are reordered."""

    # The other order would need a second copy of the scales.
    gate_first = True

    def pack(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        return {
            "values": weight.values.contiguous(),
            "scales": packing.pack_a16_scales(weight.tensors()["scales"]),
        }

    def unpack(self, packed: Mapping[str, Tensor], shape: torch.Size) -> Fields:
        return {"values": packed["values"], "scales": packing.unpack_a16_scales(packed["scales"])}


class Mxfp4A8Layout(ExpertLayout):
    """b12x's packed form of MXFP4, for MXFP8 activations."""

    gate_first = False

    def pack(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        return {
            "values": packing.pack_a8_values(weight.values),
            "scales": packing.pack_a8_scales(weight.tensors()["scales"]),
        }

    def unpack(self, packed: Mapping[str, Tensor], shape: torch.Size) -> Fields:
        return {
            "values": packing.unpack_a8_values(packed["values"], shape),
            "scales": packing.unpack_a8_scales(packed["scales"], shape),
        }
