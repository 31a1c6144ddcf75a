"""Work out the spec that new weights give a layer, and whether its storage can hold them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from glowplug.backends.layout import Layout
from glowplug.backends.quantizing import WeightQuantizer
from glowplug.formats import get_format
from glowplug.jit.runtime import runtime_for
from glowplug.layers.staging.assembly import WeightAssembler, scale_group
from glowplug.layers.staging.groups import check_one_order, why_groups_do_not_fit
from glowplug.layers.staging.peaks import check_finite, matrix_peaks
from glowplug.layers.staging.slicer import Modules, WeightSlicer
from glowplug.layers.staging.slices import WeightSlice
from glowplug.layers.staging.whole_scales import WholeScales
from glowplug.layers.storage import LoadOptions, Peaks, StagedUpdate, join_names
from glowplug.layers.weight_checks import (
    fill_uncalibrated_experts,
    global_scales_differ,
    group_fields_of,
)
from glowplug.ops import MoeSpec


class WeightedUpdate(StagedUpdate):
    """New weights for a `WeightedLayer`.

    The `_resolve_*` steps each decide some fields of `spec`, the layer's spec after the commit.
    Most changes of the spec need other buffers, and so are a `mismatch`.
    """

    def __init__(self, slicer: WeightSlicer, modules: Modules, options: LoadOptions) -> None:
        layer = slicer.layer
        super().__init__(layer.storage_device, options)
        self.spec = layer.spec
        self._layer = layer
        self._slicer = slicer
        self._partial = options.partial
        self._is_reload = options.device is None
        self._slices = slicer.read(modules, options.shard)
        if options.needs_whole:
            slicer.check_source_is_whole(modules, self._slices)
        # The slices that are dense, and that the commit quantizes.
        self._dense: list[WeightSlice] = []
        # By `scale_group`, the global scale that those get: `[1]` or `[experts, 1]`.
        self._global_scales: dict[str, Tensor] = {}
        # With act-order, the order of inputs that those share with other rows of their matrix.
        self._dense_order: Tensor | None = None
        # By role, the layer's new input scales.
        self._input_scales: dict[str, Tensor] = {}

        self.missing += [join_names(name, "weight") for name in self._slices.missing_weights]
        self._check_biases()
        dense_peaks: list[Peaks] = []
        if len(self._slices) > 0:
            self._resolve_format()
            self._dense = self._find_dense_slices()
            self._resolve_groups()
            self._resolve_calibration()
            if self.spec.calibrated:
                self._input_scales = {role: self._input_scale(role) for role in layer.weight_shapes}
            self._resolve_row_scales()
            dense_peaks = self._check_values()
        self._whole_scales = WholeScales(
            self._dense,
            dense_peaks,
            spec=self.spec,
            methods=layer.weight_methods,
            shares_peaks=options.shares_peaks,
        )
        self.own_peaks = self._whole_scales.own_peaks
        if self.own_peaks is None:
            self._finish_staging()

    def take_peaks(self, peaks: Peaks) -> None:
        self._whole_scales.take_peaks(peaks)
        self._finish_staging()

    def _finish_staging(self) -> None:
        layer = self._layer
        if len(self._slices) > 0:
            self._resolve_global_scales(self._whole_scales.peaks)
        if self.needs_new_storage:
            # This raises if the requested back ends refuse the new spec.
            layer.select_for_storage(self.spec, self.device)
        elif self._dense:
            layer.weight_quantizer().prepare()

    def commit(self) -> None:
        layer = self._layer
        self._slicer.before_commit(self._slices)
        # New storage may get another back end, whose kernels no warmup has built yet.
        quantizer = WeightQuantizer() if self.needs_new_storage else layer.weight_quantizer()
        assembler = WeightAssembler(
            layer=layer,
            spec=self.spec,
            device=self.device,
            quantizer=quantizer,
            slices=self._slices,
            dense=self._dense,
            whole_scales=self._whole_scales,
            global_scales=self._global_scales,
            input_scales=self._input_scales,
            dense_order=self._dense_order,
        )
        if self.needs_new_storage:
            self._replace_storage(assembler)
            return
        with torch.inference_mode():
            assembler.write_biases(layer.extras())
            if assembler.can_quantize_in_place:
                assembler.quantize_in_place()
            elif layer.packed_layout == Layout():
                # Buffers in the layout of a checkpoint take the slices directly, with no packing.
                assembler.assemble(in_place=True)
                layer.overwrite_buffers(layer.derived_buffers(self._input_scales))
            else:
                layer.overwrite_weights(assembler.assemble(in_place=False))
        layer.spec = self.spec

    def _replace_storage(self, assembler: WeightAssembler) -> None:
        layer = self._layer
        extras = self._slicer.new_extras(self.device) if self.allocates else layer.extras()
        with torch.inference_mode():
            assembler.write_biases(extras)
            weights = assembler.assemble(in_place=False)
        if self.allocates:
            for weight_slice in self._slices.having("values"):
                if weight_slice.weight.method == "search":
                    layer.weight_methods[weight_slice.role] = "search"
        layer.replace_weights(weights, extras, spec=self.spec, device=self.device)

    def _change_spec(self, reason: str, **fields: Any) -> None:
        """Change the spec in a way that needs new storage. The first reason is reported."""
        self.spec = replace(self.spec, **fields)
        if self.mismatch is None:
            self.mismatch = reason

    def _find_dense_slices(self) -> list[WeightSlice]:
        if not get_format(self.spec.format).quantized:
            return []
        slices = self._slices.having("values")
        return [each for each in slices if not get_format(each.weight.format).quantized]

    # Values

    def _check_values(self) -> list[Peaks]:
        """Refuse NaN and infinity, and return the peaks of each slice that is to be quantized.

        A reload also checks what it stores unquantized. A first load takes a checkpoint as it is.
        """
        checked = self._slices_to_check()
        with_bias = self._slices.having("bias") if self._is_reload else []
        tensors = [each.weight.values for each in checked]
        tensors += [each.data.bias for each in with_bias if each.data.bias is not None]
        peaks = matrix_peaks(tensors)
        weight_peaks, bias_peaks = peaks[: len(checked)], peaks[len(checked) :]

        # A weight that is quantized is never cast to the layer's dtype.
        weight_dtype = None if self._dense else self.spec.dtype
        for weight_slice, peak in zip(checked, weight_peaks, strict=True):
            check_finite(_name_of(weight_slice), peak, weight_dtype)
        for weight_slice, peak in zip(with_bias, bias_peaks, strict=True):
            self._check_bias_values(weight_slice, peak)
        return weight_peaks if self._dense else []

    def _slices_to_check(self) -> list[WeightSlice]:
        """Return the slices whose values must be finite."""
        if self._is_reload and not get_format(self.spec.format).quantized:
            return self._slices.having("values")
        return self._dense

    def _check_bias_values(self, weight_slice: WeightSlice, peaks: Peaks) -> None:
        """Refuse NaN, and infinity too unless the layer's bias has some already, as a mask does."""
        try:
            check_finite(f"the bias of {_name_of(weight_slice)}", peaks, self.spec.dtype)
        except ValueError:
            old_bias = self._layer.get_buffer(self._layer.bias_name(weight_slice.role))
            is_mask = not old_bias.is_meta and old_bias.isinf().any()
            if np.isnan(peaks).any() or not is_mask:
                raise

    # Biases

    def _check_biases(self) -> None:
        layer = self._layer
        given = self._slices.having("bias")
        for role in layer.weight_shapes:
            if layer.bias_name(role) not in layer.extra_names:
                if given:
                    raise ValueError(f"{given[0].name} has a bias, and the layer has none")
                continue
            missing = self._slices.first_missing(role, "bias")
            if missing is not None and not (given and self._missing_bias_is_zero(role)):
                self.missing.append(join_names(missing, "bias"))

    def _missing_bias_is_zero(self, role: str) -> bool:
        """Whether the rows with no new bias are those of a part that has none, as `k_proj` may."""
        bias = self._layer.get_buffer(self._layer.bias_name(role))
        covered = self._slices.coverage(role, "bias")
        if bias.is_meta:
            return not covered.any()
        return not bias.cpu()[torch.from_numpy(~covered)].any()

    # The format

    def _resolve_format(self) -> None:
        old_format = self.spec.format
        slices = self._slices.having("values")
        foreign = [each for each in slices if not self._fits_format(each)]
        if not foreign:
            self._resolve_weight_only(slices)
            return

        new_weight = foreign[0].weight
        reason = f"{foreign[0].name} is {new_weight.format}, and the layer is {old_format}"
        all_alike = all(each.weight.format == new_weight.format for each in slices)
        if not (self._slices.covers_layer and all_alike):
            raise ValueError(f"{reason}. Only all of a layer can change its format")
        self._change_spec(
            reason,
            format=new_weight.format,
            weight_only=new_weight.weight_only,
            # The later steps decide these afresh.
            calibrated=False,
            row_scales=False,
            mixed_scales=False,
            **group_fields_of([each.weight for each in slices]),
        )

    def _fits_format(self, weight_slice: WeightSlice) -> bool:
        """Whether the layer's format holds the slice as it is, or once it has been quantized."""
        codec = get_format(weight_slice.weight.format)
        return not codec.quantized or get_format(self.spec.format).can_hold(codec)

    def _resolve_weight_only(self, slices: Iterable[WeightSlice]) -> None:
        """Such weights change nothing for a layer that would not choose to quantize activations."""
        weight_only = [each for each in slices if each.weight.weight_only]
        if not weight_only or self.spec.group_size is not None:
            return
        spec = self.spec
        reason = f"{weight_only[0].name} is for 16-bit activations only"
        if self.allocates or (spec.activations == "auto" and spec.why_16_bit is None):
            self._change_spec(reason, weight_only=True, calibrated=False)
        elif isinstance(spec, MoeSpec) and spec.allows_mxfp8_activations:
            # Here it depends on the back end.
            if runtime_for(self._layer.device) is None:
                # The layer may yet move to a GPU, and is packed for its back end only then.
                self.spec = replace(spec, weight_only=True)
            elif any(route.activations == "quantized" for route in self._layer.selection.routes):
                self._change_spec(reason, weight_only=True)

    # The groups of int4

    def _resolve_groups(self) -> None:
        """Give the layer groups that hold the new weights. It keeps its own if those do."""
        spec = self.spec
        if spec.group_size is None:
            return
        quantized = [each for each in self._slices.having("values") if each.weight.group_size]
        weights = [each.weight for each in quantized]
        is_all_new = self._slices.covers_layer and not self._dense
        reason = why_groups_do_not_fit(spec, quantized, self._slices.having("scales"))
        if is_all_new and (reason or self.allocates):
            self._change_spec(reason or "it had no storage", **group_fields_of(weights))
        elif reason:
            raise ValueError(f"{reason}. Only all of a layer can change its groups")
        if self.spec.act_order and "weight" in self._layer.weight_shapes:
            is_partial = self._slices.having("values") and not self._slices.covers_layer
            kept = self._layer.unpack()["weight"] if is_partial and not self.allocates else None
            self._dense_order = check_one_order(quantized, kept)

    # Input scales

    def _resolve_calibration(self) -> None:
        """Decide whether the layer has input scales. Dense and partial reloads keep the old."""
        spec = self.spec
        given = self._slices.having("input_scale")
        uses_input_scales = not spec.weight_only and spec.activations != "a16"
        if not spec.calibrated:
            if given and (uses_input_scales or self.needs_new_storage):
                self._gain_calibration(given[0].name)
        elif self.allocates and not given:
            self._change_spec("it has no input scale", calibrated=False)
        elif uses_input_scales and not self._partial:
            uncalibrated = self._first_uncalibrated_slice()
            if uncalibrated is None:
                return
            if given:
                raise ValueError(f"the source lacks the input scale of {uncalibrated.name}")
            reason = f"{uncalibrated.name} has no input scale, and the layer has"
            self._change_spec(reason, calibrated=False)

    def _gain_calibration(self, name: str) -> None:
        reason = f"{name} has an input scale, and the layer has none"
        for role in self._layer.weight_shapes:
            missing = self._slices.first_missing(role, "input_scale")
            if missing is not None:
                raise ValueError(f"{reason}; nor has {missing}")
        self._change_spec(reason, calibrated=True)

    def _first_uncalibrated_slice(self) -> WeightSlice | None:
        """Return the first quantized slice that could have an input scale, and has none."""
        for weight_slice in self._slices.having("values"):
            fields = weight_slice.data.fields
            if "global_scale" in fields and "input_scale" not in fields:
                return weight_slice
        return None

    def _input_scale(self, role: str) -> Tensor:
        """Return a weight's new input scale: a scalar, or one for each expert."""
        layer = self._layer
        scale = torch.zeros(layer.weight_shapes[role][:-2], device=self.device)
        all_given = self._slices.first_missing(role, "input_scale") is None
        if not all_given and not self.allocates:
            scale.copy_(layer.get_buffer(f"{role}_input_scale"))

        given = [each for each in self._slices.having("input_scale") if each.role == role]
        for weight_slice in given:
            new_scale = weight_slice.weight.tensors()["input_scale"].to(self.device)
            if weight_slice.experts is None:
                # The parts of a fused layer have one input, and share the largest scale.
                scale.copy_(torch.maximum(scale, new_scale))
            else:
                scale[weight_slice.experts] = new_scale
        if not scale.is_meta and not scale.any():
            if not given:
                raise ValueError(
                    "the source has no input scales, and to_empty has left the layer without its "
                    "own; reload the quantized checkpoint first"
                )
            raise ValueError(f"the input scales of {given[0].name} and its like are all zero")
        return fill_uncalibrated_experts(scale)

    # Block scales

    def _resolve_row_scales(self) -> None:
        """Give each row its own scales if two slices meet within a block of rows."""
        block_rows = get_format(self.spec.format).block[0]
        if block_rows == 1 or self.spec.row_scales:
            return
        all_dense = len(self._dense) == len(self._slices.having("values"))
        if all_dense and self._slices.complete_roles == {"weight"} and not self.allocates:
            # The parts will be quantized as one matrix, as the layer's were.
            return
        for weight_slice in self._slices:
            if not weight_slice.data.fields:
                continue
            if weight_slice.weight.row_scales or self._cuts_a_block(weight_slice, block_rows):
                reason = (
                    f"{weight_slice.name} ends within a block of {block_rows} rows that share a "
                    "scale"
                )
                self._change_spec(reason, row_scales=True)
                return

    def _cuts_a_block(self, weight_slice: WeightSlice, block_rows: int) -> bool:
        num_rows = self._layer.weight_shapes[weight_slice.role][-2]
        start, stop = weight_slice.rows.start, weight_slice.rows.stop
        origin = weight_slice.data.origin
        if self.allocates and origin and origin.whole.shape[-2] > stop - start:
            # Another rank's share starts where this one ends, and all ranks are to get one spec.
            return start % block_rows != 0 or stop % block_rows != 0
        # The last block of a matrix may be short.
        return start % block_rows != 0 or (stop % block_rows != 0 and stop != num_rows)

    # Global scales

    def _resolve_global_scales(self, dense_peaks: Sequence[Peaks]) -> None:
        """Choose global scales for the dense slices, and see if all rows still share theirs."""
        codec = get_format(self.spec.format)
        if not codec.shares_global_scale:
            return
        for group, peaks in self._peaks_by_group(dense_peaks).items():
            scale = codec.global_scale(torch.from_numpy(peaks))
            assert scale is not None
            # A blocking copy to a GPU would be a second wait for it.
            self._global_scales[group] = scale.to(self.device, non_blocking=True)

        if self.spec.mixed_scales or self.device.type == "meta" or self._cannot_mix_scales():
            return
        old_scales = self._old_global_scales()
        if not global_scales_differ(self._new_global_scales(old_scales)):
            return

        mixed_spec = replace(self.spec, mixed_scales=True)
        refusal = None if self.needs_new_storage else self._layer.why_buffers_unfit_for(mixed_spec)
        if not refusal:
            self.spec = mixed_spec
        elif self._old_global_scales_suffice(old_scales):
            # The back end needs one scale for all rows, so the new rows take that of the others.
            for group in self._global_scales:
                self._global_scales[group] = old_scales[group][..., :1].clone()
        else:
            self._change_spec(refusal, mixed_scales=True)

    def _peaks_by_group(self, dense_peaks: Sequence[Peaks]) -> dict[str, Peaks]:
        """Return each matrix's largest new magnitude by `scale_group`: `[1]` or `[experts, 1]`."""
        by_group: dict[str, Peaks] = {}
        for weight_slice, peaks in zip(self._dense, dense_peaks, strict=True):
            group = scale_group(weight_slice.role)
            if group not in by_group:
                experts = self._layer.weight_shapes[weight_slice.role][:-2]
                by_group[group] = np.zeros((*experts, 1))
            so_far = by_group[group][weight_slice.expert_index]
            so_far[...] = np.maximum(so_far, peaks.reshape(so_far.shape))
        return by_group

    def _cannot_mix_scales(self) -> bool:
        """Tell the usual cases without reading the scales, which would wait for the device."""
        if not self._slices.covers_layer:
            return False
        given = self._slices.having("global_scale")
        if not given:
            # Everything is quantized here.
            return True
        # One matrix, whose scale is a single number that was expanded.
        return len(self._slices) == 1 and given[0].weight.tensors()["global_scale"].stride() == (0,)

    def _old_global_scales(self) -> dict[str, Tensor]:
        """Return each row's present global scale by role, or zeros if none of them will remain."""
        if self._slices.covers_layer or self.allocates:
            return {
                role: torch.zeros(shape[:-1], device=self.device)
                for role, shape in self._layer.weight_shapes.items()
            }
        return self._layer.global_scales()

    def _new_global_scales(self, old_scales: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return each row's global scale after the commit, by role."""
        scales = {role: scale.clone() for role, scale in old_scales.items()}
        for weight_slice in self._dense:
            chosen = self._global_scales[scale_group(weight_slice.role)]
            scales[weight_slice.role][weight_slice.index] = chosen[weight_slice.expert_index]
        for weight_slice in self._slices.having("global_scale"):
            given = weight_slice.weight.tensors()["global_scale"]
            scales[weight_slice.role][weight_slice.index].copy_(given)
        return scales

    def _old_global_scales_suffice(self, old_scales: dict[str, Tensor]) -> bool:
        """Whether all new rows are dense, and can be quantized with the old scales unclipped."""
        if self._slices.having("global_scale"):
            return False
        return all((new <= old_scales[group]).all() for group, new in self._global_scales.items())


def _name_of(weight_slice: WeightSlice) -> str:
    """The state dict of a layer that is the whole model has no prefix to name it by."""
    return weight_slice.name or "the layer"
