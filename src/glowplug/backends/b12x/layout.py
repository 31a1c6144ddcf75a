"""How b12x reads weights. Every derived scale is a buffer, so a reload reaches captured graphs."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from glowplug.backends.protocol import Fields, Layout
from glowplug.formats import QuantizedWeight
from glowplug.formats.fp4 import GROUP


def swizzle(scales: Tensor) -> Tensor:
    """Lay out byte scales `[..., rows, columns]` in the 128 x 4 tiles of NVIDIA's libraries."""
    rows, columns = scales.shape[-2:]
    padded = F.pad(scales.view(torch.uint8), (0, -columns % 4, 0, -rows % 128)).contiguous()
    tiles = padded.view(-1, 4, 32, padded.shape[-1] // 4, 4).transpose(1, 3)
    return tiles.reshape(padded.shape).view(scales.dtype)


def unswizzle(scales: Tensor, rows: int, columns: int) -> Tensor:
    tiles = scales.view(-1, scales.shape[-1] // 4, 32, 4, 4).transpose(1, 3)
    return tiles.reshape(scales.shape)[..., :rows, :columns].contiguous()


@dataclass(frozen=True)
class Nvfp4Layout(Layout):
    """Values as in a checkpoint, swizzled scales, and one global scale per matrix.

    `alpha` is the global scale times the input scale.
    """

    def pack(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        return _with_scales(weight.values.clone(memory_format=torch.contiguous_format), weight)

    def unpack(self, packed: Mapping[str, Tensor], shape: torch.Size) -> Fields:
        scales = unswizzle(packed["scales"], shape[-2], shape[-1] // GROUP)
        return {**packed, "scales": scales}


def _with_scales(values: Tensor, weight: QuantizedWeight) -> dict[str, Tensor]:
    assert weight.scales is not None
    assert weight.global_scale is not None
    global_scale = weight.global_scale[..., 0].clone(memory_format=torch.contiguous_format)
    packed = {"values": values, "scales": swizzle(weight.scales), "global_scale": global_scale}
    if weight.input_scale is not None:
        packed["input_scale"] = weight.input_scale.clone(memory_format=torch.contiguous_format)
        packed["alpha"] = global_scale * _positive(weight.input_scale)
    return packed


def _positive(scale: Tensor) -> Tensor:
    return scale.clamp_min(torch.finfo(torch.float32).tiny)


@dataclass(frozen=True)
class ExpertLayout(Nvfp4Layout):
    """Gate and up are one matrix, `both`, with the up rows first. b12x calls that order "w13".

    It would take the other too, but swaps such weights in place once for each address, and so
    would miss a reload. `quantizer_scale` is the reciprocal of an input scale.
    """

    def pack_layer(self, weights: Mapping[str, QuantizedWeight]) -> dict[str, Tensor]:
        both, down = QuantizedWeight.cat([weights["up"], weights["gate"]]), weights["down"]
        roles = {"both": _with_scales(both.values.contiguous(), both), "down": self.pack(down)}
        if both.input_scale is not None and down.input_scale is not None:
            # As in the reference, all of a token's experts share the largest input scale.
            shared = _positive(roles["both"].pop("input_scale").amax()).repeat(both.shape[0])
            roles["both"]["alpha"] = roles["both"]["global_scale"] * shared
            roles["both"]["quantizer_scale"] = shared.reciprocal()
            roles["down"]["quantizer_scale"] = _positive(roles["down"]["input_scale"]).reciprocal()
            for role in "gate", "up":
                roles[role] = {"input_scale": weights[role].tensors()["input_scale"].clone()}
        return {f"{role}_{name}": t for role, fields in roles.items() for name, t in fields.items()}

    def unpack_layer(
        self, buffers: Mapping[str, Tensor], shapes: Mapping[str, torch.Size]
    ) -> dict[str, Fields]:
        experts, width, hidden = shapes["gate"]
        joined = {"both": torch.Size((experts, 2 * width, hidden)), "down": shapes["down"]}
        roles = super().unpack_layer(buffers, joined)
        both = roles.pop("both")
        for role, rows in ("gate", slice(width, None)), ("up", slice(width)):
            roles[role] = {name: both[name][:, rows].contiguous() for name in ("values", "scales")}
            roles[role]["global_scale"] = both["global_scale"]
            if f"{role}_input_scale" in buffers:
                roles[role]["input_scale"] = buffers[f"{role}_input_scale"]
        return {role: roles[role] for role in shapes}
