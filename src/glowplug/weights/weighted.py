"""What new pieces make of the spec of a `Linear` or `MoE`, and whether its storage fits."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from glowplug.formats import QuantizedWeight, get_format
from glowplug.layers.weighted import WeightedLayer, fill_unreached, has_mixed_scales
from glowplug.weights.pieces import Piece
from glowplug.weights.updates import Terms, Update

# Returns the checkpoint's name for the module that holds a role's expert and row.
Describe = Callable[[str, int, int], str]


def weight_of(piece: Piece) -> QuantizedWeight:
    assert piece.content.weight is not None
    return piece.content.weight


def scale_group(role: str) -> str:
    """Gate and up share a global scale."""
    return "up" if role == "gate" else role


class WeightedChange(Update):
    """`spec` is the layer's once it holds the pieces. `assembly.py` writes them."""

    def __init__(
        self, layer: WeightedLayer, pieces: Iterable[Piece], describe: Describe, terms: Terms
    ) -> None:
        super().__init__(layer, terms)
        self._layer, self._describe, self._partial = layer, describe, terms.partial
        self._pieces = list(pieces)
        # The global scales that unquantized pieces are to get.
        self._shared: dict[str, Tensor] = {}
        gaps = {role: self._gap(role, "values") for role in layer._shapes}
        self._whole = {role for role, gap in gaps.items() if gap is None}
        self.missing += [f"{gap}.weight".lstrip(".") for gap in gaps.values() if gap is not None]
        self._check_biases()
        self.spec = layer.spec
        self._input_scales: dict[str, Tensor] = {}
        if self._pieces:
            self._settle_format()
            self._settle_input_scales()
            roles = layer._shapes if self.spec.calibrated else ()
            self._input_scales = {role: self._input_scale(role) for role in roles}
            self._settle_row_scales()
            self._settle_global_scales()
        if self.creates or self.mismatch:
            layer._first_selection(self.spec, self.device)

    def _with(self, field: str) -> list[Piece]:
        if field == "bias":
            return [piece for piece in self._pieces if piece.content.bias is not None]
        return [piece for piece in self._pieces if field in piece.content.fields]

    def _given(self, role: str, field: str) -> NDArray[np.bool_]:
        """Return which of a role's rows the source has a `field` for. Refuse any overlap."""
        given = np.zeros(self._layer._shapes[role][:-1], bool)
        for piece in self._with(field):
            if piece.role == role:
                if (place := given[*piece.at, piece.rows]).any():
                    raise ValueError(f"{piece.name} gives what another name has given already")
                place[...] = True
        return given

    def _gap(self, role: str, field: str) -> str | None:
        """Return the first module that leaves out a role's `field`."""
        if (given := self._given(role, field)).all():
            return None
        return self._describe(role, *divmod(int(given.argmin()), given.shape[-1]))

    def _change(self, reason: str, **facts: Any) -> None:
        self.spec, self.mismatch = replace(self.spec, **facts), self.mismatch or reason

    @cached_property
    def _dense(self) -> list[Piece]:
        """The pieces that are quantized on the way."""
        quantizes = get_format(self.spec.format).quantized
        return [p for p in self._with("values") if quantizes and weight_of(p).format == "bf16"]

    def _check_biases(self) -> None:
        layer, given = self._layer, self._with("bias")
        for role in layer._shapes:
            if layer._bias_name(role) not in layer._extra_names:
                if given:
                    raise ValueError(f"{given[0].name} has a bias, and the layer has none")
            elif (gap := self._gap(role, "bias")) is not None and not self._has_no_bias(role):
                self.missing.append(f"{gap}.bias".lstrip("."))

    def _has_no_bias(self, role: str) -> bool:
        """Beside parts that have a bias, one that has none may be left out, and keeps its zeros."""
        bias, given = (
            self._layer.get_buffer(self._layer._bias_name(role)),
            self._given(role, "bias"),
        )
        if not self._with("bias"):
            return False
        if bias.is_meta:
            return not given.any()
        return not bias.cpu()[torch.from_numpy(~given)].any()

    def _settle_format(self) -> None:
        old, pieces = self.spec.format, self._with("values")
        # A scale per matrix is a case of a scale per row.
        fitting = {old, "bf16", "fp8_tensor" if old == "fp8_channel" else old}
        if (other := next((p for p in pieces if weight_of(p).format not in fitting), None)) is None:
            if only := next((p for p in pieces if weight_of(p).weight_only), None):
                # That changes nothing for a layer that would not quantize its activations anyway.
                quantizes = self.spec.activations == "auto" and self.spec.why_16_bit is None
                if self.creates or quantizes:
                    self._change(
                        f"{only.name} is for 16-bit activations only",
                        weight_only=True,
                        calibrated=False,
                    )
            return
        new = weight_of(other).format
        reason = f"{other.name} is {new}, and the layer is {old}"
        if self._whole != self._layer._shapes.keys() or any(
            weight_of(p).format != new for p in pieces
        ):
            raise ValueError(f"{reason}. Only all of a layer can change its format")
        facts = dict.fromkeys(("calibrated", "row_scales", "mixed_scales"), False)
        self._change(reason, format=new, weight_only=weight_of(other).weight_only, **facts)

    def _settle_input_scales(self) -> None:
        """Unquantized pieces and partial reloads keep the layer's calibration."""
        spec, given = self.spec, self._with("input_scale")
        lacking = [p for p in self._with("values") if p.content.fields & {"global_scale"}]
        lacking = [p for p in lacking if "input_scale" not in p.content.fields]
        needs_none = spec.weight_only or spec.activations == "a16"
        if self.creates and spec.calibrated and not given:
            self._change("it has no input scale", calibrated=False)
        elif spec.calibrated and lacking and not (self._partial or needs_none):
            if given:
                raise ValueError(f"the source lacks the input scale of {lacking[0].name}")
            self._change(
                f"{lacking[0].name} has no input scale, and the layer has", calibrated=False
            )
        elif given and not spec.calibrated and (self.mismatch or self.creates or not needs_none):
            reason = f"{given[0].name} has an input scale, and the layer has none"
            for role in self._layer._shapes:
                if (gap := self._gap(role, "input_scale")) is not None:
                    raise ValueError(f"{reason}; nor has {gap}")
            self._change(reason, calibrated=True)

    def _settle_row_scales(self) -> None:
        height = get_format(self.spec.format).block[0]
        if height == 1 or self.spec.row_scales:
            return
        all_dense = len(self._dense) == len(self._with("values"))
        if all_dense and self._whole == {"weight"} and not self.creates:
            # The parts are quantized as one matrix, as the layer's were.
            return
        for piece in self._pieces:
            ends = {piece.rows.start, piece.rows.stop} - {self._layer._shapes[piece.role][-2]}
            if piece.content.fields and (
                weight_of(piece).row_scales or any(end % height for end in ends)
            ):
                reason = f"{piece.name} ends within a block of {height} rows that share a scale"
                return self._change(reason, row_scales=True)

    def _settle_global_scales(self) -> None:
        layer, form = self._layer, get_format(self.spec.format)
        peaks: dict[str, Tensor] = {}
        for piece in self._dense:
            dense, lead = weight_of(piece).values, layer._shapes[piece.role][:-2]
            peak = torch.maximum(dense.amax((-2, -1)), -dense.amin((-2, -1))).float()
            if not peak.is_meta and not peak.isfinite().all():
                raise ValueError(f"{piece.name} holds NaN or infinity")
            if (group := scale_group(piece.role)) not in peaks:
                peaks[group] = torch.zeros(lead, device=self.device)
            peaks[group][piece.at] = torch.maximum(peaks[group][piece.at], peak.to(self.device))
        if not form.shares_global_scale:
            return
        for group, peak in peaks.items():
            self._shared[group] = torch.as_tensor(form.global_scale(peak))[..., None]
        if self.spec.mixed_scales or self.device.type == "meta" or self._shares_anyway():
            return
        old = self._old_global_scales()
        if not has_mixed_scales(self._new_global_scales(old)):
            return
        self.spec = replace(self.spec, mixed_scales=True)
        if self.mismatch or self.creates or not (reason := layer._why_not(self.spec)):
            return
        fits = all((scale <= old[group]).all() for group, scale in self._shared.items())
        if fits and not self._with("global_scale"):
            # The new rows can do with the scale that the others have.
            self._shared = {group: old[group][..., :1] for group in self._shared}
            self.spec = replace(self.spec, mixed_scales=False)
        else:
            self.mismatch = reason

    def _shares_anyway(self) -> bool:
        """Whether all is quantized here, or is one matrix with one number for its scale."""
        scales = [
            weight_of(piece).tensors()["global_scale"] for piece in self._with("global_scale")
        ]
        alone = len(self._pieces) == len(scales) == 1 and scales[0].stride() == (0,)
        return len(self._whole) == len(self._layer._shapes) and (alone or not scales)

    def _old_global_scales(self) -> dict[str, Tensor]:
        layer = self._layer
        if len(self._whole) == len(layer._shapes) or self.creates:
            return {r: torch.zeros(s[:-1], device=self.device) for r, s in layer._shapes.items()}
        return {r: w.tensors()["global_scale"].clone() for r, w in layer.unpack().items()}

    def _new_global_scales(self, old: dict[str, Tensor]) -> dict[str, Tensor]:
        new = {role: scale.clone() for role, scale in old.items()}
        for piece in self._dense:
            new[piece.role][*piece.at, piece.rows] = self._shared[scale_group(piece.role)][piece.at]
        for piece in self._with("global_scale"):
            new[piece.role][*piece.at, piece.rows].copy_(weight_of(piece).tensors()["global_scale"])
        return new

    def _input_scale(self, role: str) -> Tensor:
        """Fused parts share the largest, which counts the old one unless all bring their own."""
        layer, shape = self._layer, self._layer._shapes[role]
        given = [piece for piece in self._with("input_scale") if piece.role == role]
        scale = torch.zeros(shape[:-2], device=self.device)
        if self._gap(role, "input_scale") is not None and not self.creates:
            scale.copy_(layer.get_buffer(f"{role}_input_scale"))
        for piece in given:
            new = weight_of(piece).tensors()["input_scale"].to(self.device)
            scale[piece.at] = new if piece.at else torch.maximum(scale, new)
        if given and not scale.is_meta and not scale.any():
            raise ValueError(f"the input scales of {given[0].name} and its like are all zero")
        return fill_unreached(scale)
