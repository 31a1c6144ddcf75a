"""How b12x reads weights. Every derived scale is a buffer, so a reload reaches captured graphs."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from glowplug.backends.base import Fields, Layout
from glowplug.formats import QuantizedWeight, get_format
from glowplug.formats.base import positive


def swizzle(scales: Tensor) -> Tensor:
    """Lay out byte scales `[..., rows, columns]` in the 128 x 4 tiles of NVIDIA's libraries."""
    rows, columns = scales.shape[-2:]
    padded = F.pad(scales.view(torch.uint8), (0, -columns % 4, 0, -rows % 128)).contiguous()
    tiles = padded.view(-1, 4, 32, padded.shape[-1] // 4, 4).transpose(1, 3)
    return tiles.reshape(padded.shape).view(scales.dtype)


def unswizzle(scales: Tensor, rows: int, columns: int) -> Tensor:
    tiles = scales.view(-1, scales.shape[-1] // 4, 32, 4, 4).transpose(1, 3)
    return tiles.reshape(scales.shape)[..., :rows, :columns].contiguous()


def _shuffle_outputs(scales: Tensor, back: bool = False) -> Tensor:
    """Reorder each 64 entries of the last dimension as b12x's 16-bit MXFP4 kernels read them."""
    # The 8 x 8 matrix is transposed, and the two low bits of each new index change places.
    digits, order = ((8, 2, 2, 2), (0, 2, 4, 3, 1)) if back else ((2, 2, 2, 8), (0, 4, 1, 3, 2))
    return scales.reshape(-1, *digits).permute(order).reshape(scales.shape)


@dataclass(frozen=True)
class SwizzledLayout(Layout):
    """Values as in a checkpoint, swizzled block scales, and one global scale per matrix.

    `alpha` is the global scale times the input scale.
    """

    format: str

    def pack(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        return {"values": weight.values.contiguous(), **self._pack_scales(weight)}

    def _pack_scales(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        packed = {} if weight.scales is None else {"scales": swizzle(weight.scales)}
        if weight.global_scale is not None:
            packed["global_scale"] = _copy(weight.global_scale[..., 0])
        if weight.input_scale is not None:
            packed["input_scale"] = _copy(weight.input_scale)
            packed["alpha"] = packed["global_scale"] * positive(weight.input_scale)
        return packed

    def unpack(self, packed: Mapping[str, Tensor], shape: torch.Size) -> Fields:
        if "scales" not in packed:
            return dict(packed)
        columns = shape[-1] // get_format(self.format).block[1]
        return {**packed, "scales": unswizzle(packed["scales"], shape[-2], columns)}


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


@dataclass(frozen=True)
class ExpertLayout(SwizzledLayout):
    """The first product's weights are one matrix, `first`.

    For NVFP4 the up rows come before the gate's. b12x would take the other order too, but swaps
    such weights in place once for each address, and so would miss a reload. For MXFP4 the gate
    comes first, since the other order needs a second copy of the scales.

    `quantizer_scale` is the reciprocal of an input scale.
    """

    @property
    def order(self) -> tuple[str, str]:
        return ("up", "gate") if self.format == "nvfp4" else ("gate", "up")

    def _pack_scales(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        if self.format == "nvfp4":
            return super()._pack_scales(weight)
        return {"scales": _shuffle_outputs(weight.tensors()["scales"].mT).contiguous()}

    def unpack(self, packed: Mapping[str, Tensor], shape: torch.Size) -> Fields:
        if self.format == "nvfp4":
            return super().unpack(packed, shape)
        return {**packed, "scales": _shuffle_outputs(packed["scales"], back=True).mT.contiguous()}

    def pack_layer(self, weights: Mapping[str, QuantizedWeight]) -> dict[str, Tensor]:
        parts = {role: weights[role] for role in self.order if role in weights}
        joined = QuantizedWeight.cat(list(parts.values()))
        first = {"values": joined.values.contiguous(), **self._pack_scales(joined)}
        roles = {"first": first, "down": self.pack(weights["down"])}
        if joined.input_scale is not None:
            # As in the reference, all of a token's experts share the largest input scale.
            shared = positive(first.pop("input_scale").amax()).repeat(joined.shape[0])
            first["alpha"] = first["global_scale"] * shared
            first["quantizer_scale"] = shared.reciprocal()
            roles["down"]["quantizer_scale"] = positive(roles["down"]["input_scale"]).reciprocal()
            for role, part in parts.items():
                roles[role] = {"input_scale": _copy(part.tensors()["input_scale"])}
        return {f"{role}_{name}": t for role, fields in roles.items() for name, t in fields.items()}

    def unpack_layer(
        self, buffers: Mapping[str, Tensor], shapes: Mapping[str, torch.Size]
    ) -> dict[str, Fields]:
        parts, (experts, width, hidden) = [r for r in self.order if r in shapes], shapes["up"]
        joined = torch.Size((experts, len(parts) * width, hidden))
        roles = super().unpack_layer(buffers, {"first": joined, "down": shapes["down"]})
        for index, role in enumerate(parts):
            fields = roles[role] = dict(roles["first"])
            for name in "values", "scales":
                fields[name] = fields[name][:, index * width : (index + 1) * width].contiguous()
            if f"{role}_input_scale" in buffers:
                fields["input_scale"] = buffers[f"{role}_input_scale"]
        return {role: roles[role] for role in shapes}
