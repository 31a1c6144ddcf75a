"""Quantize a layer's checked pieces, put them together and write them."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from glowplug.backends.base import Layout
from glowplug.formats import QuantizedWeight, get_format
from glowplug.formats.base import ceil_div
from glowplug.formats.quantizer import empty_weight, encode_weight
from glowplug.layers import Linear, MoE
from glowplug.weights.pieces import Piece, expert_ids
from glowplug.weights.stored import Content
from glowplug.weights.weighted import WeightedChange, scale_group, weight_of


class WeightedUpdate(WeightedChange):
    def write(self) -> None:
        layer, replaces = self._layer, self.creates or self.mismatch is not None
        in_place = not replaces and layer._layout == Layout()
        extras = layer._extras(layer._buffers)
        if self.creates:
            extras = {name: torch.zeros_like(t, device=self.device) for name, t in extras.items()}
            if isinstance(layer, MoE) and "expert_map" in extras:
                extras["expert_map"].copy_(torch.tensor(expert_ids(layer)))
        if isinstance(layer, Linear) and self._whole and len(self._with("values")) > 1:
            ranges = sorted((p.rows.start, p.rows.stop) for p in self._with("values"))
            layer.parts = tuple(stop - start for start, stop in ranges)
        with torch.inference_mode():
            for piece in self._with("bias"):
                bias = extras[layer._bias_name(piece.role)]
                bias[*piece.at, piece.rows].copy_(torch.as_tensor(piece.content.bias))
            weights = self._assemble(in_place)
        if replaces:
            layer.spec, layer._device = self.spec, layer._runs_on(self.device)
            layer._store_selected(weights, extras)
            return
        if in_place:
            layer._overwrite(layer._derive(weights))
        else:
            layer._overwrite(layer._pack(weights, {}, layer._layout, borrow=True))
        layer.spec = self.spec

    def _assemble(self, in_place: bool) -> dict[str, QuantizedWeight]:
        """Return the new weights in checkpoint layout. `in_place`, they are the layer's buffers."""
        layer, spec = self._layer, self.spec
        weights: dict[str, QuantizedWeight] = {}
        if in_place or len(self._whole) < len(layer._shapes):
            weights = {
                role: w.with_row_scales() if spec.row_scales else w
                for role, w in layer.unpack().items()
            }
        for piece in self._quantized():
            shape, weight = layer._shapes[piece.role], weight_of(piece)
            if (
                not in_place
                and weight.shape == shape
                and "values" in piece.content.fields - piece.content.apart.keys()
            ):
                weights[piece.role] = replace(weight, format=spec.format).to(self.device)
                continue
            if piece.role not in weights:
                weights[piece.role] = empty_weight(
                    spec.format, shape, spec.dtype, self.device, spec.row_scales
                )
            self._put(weights[piece.role], piece)
        for role, weight in weights.items():
            scale = self._input_scales.get(role)
            if not in_place:
                weights[role] = replace(weight, input_scale=scale)
            elif scale is not None:
                weight.tensors()["input_scale"].copy_(scale)
        return weights

    def _quantized(self) -> Iterator[Piece]:
        """Yield the pieces that have values or scales, quantizing one at a time."""
        spec, dense = self.spec, self._dense
        yield from (
            p
            for p in self._pieces
            if p.content.fields and (not dense or weight_of(p).format != "bf16")
        )
        if not spec.row_scales and any(
            p.rows.start % get_format(spec.format).block[0] for p in dense
        ):
            parts = sorted(dense, key=lambda piece: piece.rows.start)
            joined = QuantizedWeight(
                "bf16", torch.cat([weight_of(p).values.to(self.device) for p in parts])
            )
            content = Content(joined, frozenset(["values"]), None)
            dense = [replace(parts[0], rows=slice(0, joined.shape[0]), content=content)]
        for piece in dense:
            scale = self._shared[scale_group(piece.role)][piece.at] if self._shared else None
            weight = encode_weight(weight_of(piece).values.to(self.device), spec.format, scale)
            yield replace(piece, content=Content(weight, frozenset(weight.tensors()), None))

    def _put(self, target: QuantizedWeight, piece: Piece) -> None:
        weight, rows = weight_of(piece), piece.rows
        weight = weight.with_row_scales() if self.spec.row_scales else weight
        for field in piece.content.fields - {"input_scale"}:
            place = rows
            if field == "scales" and not self.spec.row_scales:
                height = get_format(self.spec.format).block[0]
                place = slice(rows.start // height, ceil_div(rows.stop, height))
            destination = getattr(target, field)[*piece.at, place]
            if apart := piece.content.apart.get(field):
                for expert, tensor in zip(destination.view(apart[0].dtype), apart, strict=True):
                    expert.copy_(tensor)
            else:
                destination.copy_(getattr(weight, field))
