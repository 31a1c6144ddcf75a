"""Quantize a layer's validated slices, and put them together into whole weights."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from glowplug._util.integers import ceil_div
from glowplug.backends.quantizing import DenseWeight, Placement, WeightQuantizer
from glowplug.formats import QuantizedWeight, get_format
from glowplug.formats.quantizer import empty_weight
from glowplug.layers.staging.reading import ModuleWeights
from glowplug.layers.staging.slices import SliceSet, WeightSlice
from glowplug.layers.staging.whole_scales import WholeScales
from glowplug.layers.weight_checks import with_groups_of
from glowplug.ops.spec import WeightedSpec

if TYPE_CHECKING:
    from glowplug.layers.weighted import WeightedLayer


def scale_group(role: str) -> str:
    """Return the role that stands for all weights with which `role` shares a global scale."""
    return "up" if role == "gate" else role


@dataclass(frozen=True, kw_only=True)
class WeightAssembler:
    """Carries out what `WeightedUpdate` has decided.

    Attributes:
        layer: The layer, which still has its old spec.
        spec: Its spec once it holds the new weights.
        device: Where the weights are assembled.
        quantizer: What quantizes the dense slices.
        slices: All new data.
        dense: Those of the slices that are to be quantized.
        whole_scales: Widens those whose scales depend on the weights of other ranks.
        global_scales: For those, by `scale_group`. Empty if the format shares no global scale.
        input_scales: By role. Empty if the layer is not calibrated.
        dense_order: The act-order of the dense slices. None stands for that of the inputs.
    """

    layer: "WeightedLayer"
    spec: WeightedSpec
    device: torch.device
    quantizer: WeightQuantizer
    slices: SliceSet
    dense: Sequence[WeightSlice]
    whole_scales: WholeScales
    global_scales: Mapping[str, Tensor]
    input_scales: Mapping[str, Tensor]
    dense_order: Tensor | None

    def write_biases(self, extras: Mapping[str, Tensor]) -> None:
        for weight_slice in self.slices:
            if weight_slice.data.bias is not None:
                bias = extras[self.layer.bias_name(weight_slice.role)]
                bias[weight_slice.index].copy_(weight_slice.data.bias)

    @property
    def can_quantize_in_place(self) -> bool:
        """Whether the quantizer can write the layer's buffers, and no slice needs packing."""
        if self.whole_scales.widens_any:
            return False
        to_store = [each for each in self.slices if each.data.fields - {"input_scale"}]
        return self.quantizer.writes_in_place and len(to_store) == len(self.dense) > 0

    def quantize_in_place(self) -> None:
        """Write the input scales, and quantize each dense slice into the layer's buffers."""
        layer = self.layer
        # These come first, since a layout may derive other buffers from them.
        layer.overwrite_buffers({f"{role}_input_scale": s for role, s in self.input_scales.items()})
        layer.overwrite_buffers(layer.derived_buffers(self.input_scales))
        buffers = layer.packed_tensors()
        for weight_slice in self._slices_to_quantize():
            role, experts = weight_slice.role, weight_slice.experts
            first_expert = experts if isinstance(experts, int) else 0
            place = Placement(role, first_expert, weight_slice.rows.start)
            dense = self._dense_weight(weight_slice)
            self.quantizer.write(dense, buffers, place, layer.weight_shapes[role])

    def assemble(self, *, in_place: bool) -> dict[str, QuantizedWeight]:
        """Return the new weights by role, in the layout of a checkpoint.

        With `in_place`, which needs a layer in that layout, they are the layer's own buffers.
        """
        weights: dict[str, QuantizedWeight] = {}
        if in_place or not self.slices.covers_layer:
            for role, old_weight in self.layer.unpack().items():
                weights[role] = self._with_scales_of_spec(old_weight)

        for weight_slice in self._quantized_slices():
            role = weight_slice.role
            if not in_place and self._is_whole_weight(weight_slice):
                # Packing can read the source's tensors, which saves a copy.
                weight = replace(weight_slice.weight, format=self.spec.format)
                weights[role] = weight.to(self.device)
                continue
            if role not in weights:
                weights[role] = self._empty_weight(role)
            self._copy_slice(weight_slice, weights[role])

        for role, weight in weights.items():
            input_scale = self.input_scales.get(role)
            if not in_place:
                weights[role] = replace(weight, input_scale=input_scale)
            elif input_scale is not None:
                weight.tensors()["input_scale"].copy_(input_scale)
        return weights

    @property
    def _rows_per_scale(self) -> int:
        return 1 if self.spec.row_scales else get_format(self.spec.format).block[0]

    def _with_scales_of_spec(self, weight: QuantizedWeight) -> QuantizedWeight:
        weight = with_groups_of(self.spec, weight)
        return weight.with_row_scales() if self.spec.row_scales else weight

    def _is_whole_weight(self, weight_slice: WeightSlice) -> bool:
        data = weight_slice.data
        has_real_values = "values" in data.fields and "values" not in data.per_expert
        shape = self.layer.weight_shapes[weight_slice.role]
        return has_real_values and weight_slice.weight.shape == shape

    def _empty_weight(self, role: str) -> QuantizedWeight:
        spec, shape = self.spec, self.layer.weight_shapes[role]
        return empty_weight(
            spec.format,
            shape,
            spec.dtype,
            self.device,
            row_scales=spec.row_scales,
            **spec.group_fields,
        )

    def _quantized_slices(self) -> Iterator[WeightSlice]:
        """Yield all slices that have values or scales. To save memory, quantize one at a time."""
        dense_ids = {id(weight_slice) for weight_slice in self.dense}
        for weight_slice in self.slices:
            if weight_slice.data.fields and id(weight_slice) not in dense_ids:
                yield weight_slice
        for weight_slice in self._slices_to_quantize():
            yield self._quantize(weight_slice)

    def _slices_to_quantize(self) -> Sequence[WeightSlice]:
        rows_per_scale = self._rows_per_scale
        if any(each.rows.start % rows_per_scale != 0 for each in self.dense):
            # Parts that meet within a block of scales cannot be quantized apart.
            return [self._join_dense_slices()]
        return self.dense

    def _join_dense_slices(self) -> WeightSlice:
        parts = sorted(self.dense, key=lambda part: part.rows.start)
        values = torch.cat([part.weight.values.to(self.device) for part in parts])
        data = ModuleWeights.of(QuantizedWeight("bf16", values))
        return replace(parts[0], rows=slice(0, len(values)), data=data)

    def _quantize(self, weight_slice: WeightSlice) -> WeightSlice:
        dense = self._dense_weight(weight_slice)
        region = self.whole_scales.region_of(weight_slice, self.device)
        if region is None:
            weight = self.quantizer.quantize(dense, self.device)
        else:
            wider = self.quantizer.quantize(replace(dense, values=region.whole.values), self.device)
            weight = self.whole_scales.cut(wider, region, num_rows=dense.values.shape[-2])
        return replace(weight_slice, data=ModuleWeights.of(weight))

    def _dense_weight(self, weight_slice: WeightSlice) -> DenseWeight:
        global_scale = None
        if self.global_scales:
            group_scales = self.global_scales[scale_group(weight_slice.role)]
            global_scale = group_scales[weight_slice.expert_index]
        method = self.layer.weight_methods[weight_slice.role]
        return DenseWeight(
            weight_slice.weight.values,
            self.spec.format,
            method,
            global_scale,
            group_size=self.spec.group_size,
            zero_points=self.spec.zero_points,
            input_order=self.dense_order,
        )

    def _copy_slice(self, weight_slice: WeightSlice, target: QuantizedWeight) -> None:
        """Copy the slice's values and scales, other than its input scale, into `target`."""
        source = self._with_scales_of_spec(weight_slice.weight)
        fields = weight_slice.data.fields - {"input_scale", "input_order"}
        if "values" in fields and target.zero_points is not None:
            fields |= {"zero_points"}
        if "values" in fields and target.input_order is not None:
            target.input_order[weight_slice.expert_index].copy_(source.tensors()["input_order"])
        for field in fields:
            rows = weight_slice.rows
            if field == "scales":
                rows_per_scale = self._rows_per_scale
                rows = slice(rows.start // rows_per_scale, ceil_div(rows.stop, rows_per_scale))
            destination = getattr(target, field)[*weight_slice.expert_index, rows]

            per_expert = weight_slice.data.per_expert.get(field)
            if per_expert is None:
                destination.copy_(getattr(source, field))
                continue
            # These tensors were not parsed, so they have the exporter's dtype for the same bytes.
            destination = destination.view(per_expert[0].dtype)
            for expert_destination, tensor in zip(destination, per_expert, strict=True):
                expert_destination.copy_(tensor)
