"""Layers with weights: packed buffers, and a state dict that no back end's layout leaks into."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from glowplug._util.modules import is_to_empty
from glowplug._util.text import printable
from glowplug.backends.base import Plan
from glowplug.backends.layout import Layout
from glowplug.backends.quantizing import WeightQuantizer
from glowplug.errors import NoBackendError
from glowplug.formats import QuantizedWeight, get_format
from glowplug.jit.runtime import runtime_for
from glowplug.layers.base import TensorConversion
from glowplug.layers.stateful import StatefulLayer
from glowplug.layers.storage import (
    RANK_KEY,
    CheckpointModule,
    FusedNames,
    LoadOptions,
    Part,
    StagedUpdate,
    StorageDescription,
)
from glowplug.layers.weight_checks import (
    Weights,
    fill_uncalibrated_experts,
    has_mixed_scales,
    with_groups_of,
)
from glowplug.ops.spec import WeightedSpec
from glowplug.parallel.exchange import Exchange
from glowplug.selection import BackendChoice, select_on

if TYPE_CHECKING:
    from glowplug.layers.staging.slicer import WeightSlicer

WeightedSpecT = TypeVar("WeightedSpecT", bound=WeightedSpec)


class WeightedLayer(StatefulLayer[WeightedSpecT]):
    """A layer with quantized weights, which it keeps packed in its back end's layout.

    A subclass checks its weights with the functions of `weight_checks.py`, builds its spec, and
    passes both to this constructor, as `Linear` does. It can then be saved, moved and reloaded.

    Args:
        spec: The layer's spec. `spec_fields_of(weights)` gives the fields that the weights decide.
        backend: The requested back end.
        weights: By role. Each is packed into buffers named `<role>_<field>`, such as `up_values`.
        extras: Other tensors, which become buffers of the same names. See `bias_name`.

    Attributes:
        weight_shapes: By role, the shape of the dequantized weight.
        weight_methods: By role, the `method` of the weight that the layer was built from, or
            "search" if the checkpoint that first filled it says so. Dense reloads are quantized by
            it. No reload changes it, and it is not in the state dict.
        extra_names: The names of the extras.
        packed_layout: The layout that the weights are in now.
        sum_over: Set where ranks each hold some of the columns, or a part of the experts. `forward`
            then returns the sum over them, and the state dict tells which rank it is from.
    """

    sum_over: Exchange | None = None

    def __init__(
        self,
        spec: WeightedSpecT,
        backend: BackendChoice,
        weights: Weights,
        extras: Mapping[str, Tensor],
    ) -> None:
        device = next(iter(weights.values())).device
        super().__init__(spec, backend, device)
        self.weight_shapes = {role: weight.shape for role, weight in weights.items()}
        self.weight_methods = {role: weight.method for role, weight in weights.items()}
        self.extra_names = tuple(extras)
        self.replace_weights(weights, extras, spec=spec, device=device)

    def unpack(self) -> dict[str, QuantizedWeight]:
        """Return the layer's weights in the layout of a checkpoint, whatever its back end.

        Returns:
            The weights by role: "weight" for `Linear`; "gate", "up" and "down" for `MoE`. They may
            share memory with the layer.
        """
        return self.unpack_tensors(self._buffers, self.packed_layout)

    def unpack_tensors(
        self, tensors: Mapping[str, Any], layout: Layout
    ) -> dict[str, QuantizedWeight]:
        """Return the weights that `tensors` hold in `layout`. A state dict is in `Layout()`."""
        fields_by_role: Mapping[str, Any] = layout.unpack_layer(tensors, self.weight_shapes)
        return {
            role: QuantizedWeight(
                self.spec.format,
                weight_only=self.spec.weight_only,
                method=self.weight_methods[role],
                group_size=self.spec.group_size,
                **fields,
            )
            for role, fields in fields_by_role.items()
        }

    def global_scales(self) -> dict[str, Tensor]:
        """Return each row's global scale by role, for a format that has one. They may be views."""
        return self.packed_layout.unpack_global_scales(self._buffers, self.weight_shapes)

    def extras(self) -> dict[str, Tensor]:
        """Return the buffers that belong to no weight, such as biases."""
        return self._extras_in(self._buffers)

    def _extras_in(self, tensors: Mapping[str, Any]) -> dict[str, Tensor]:
        return {name: tensors[name] for name in self.extra_names}

    def bias_name(self, role: str) -> str:
        """Return the name that a weight's bias has among the extras, if it has one."""
        return "bias" if role == "weight" else f"{role}_bias"

    def derived_buffers(self, input_scales: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Hook: return buffers that follow from the input scales, and stay out of the state dict.

        `input_scales` is by role, and empty if the layer is not calibrated.
        """
        return {}

    # Packing

    def replace_weights(
        self,
        weights: Weights,
        extras: Mapping[str, Tensor],
        *,
        spec: WeightedSpecT,
        device: torch.device,
    ) -> None:
        """Select a back end for `spec`, and pack the weights, on `device`, into new buffers."""
        self.spec = spec
        self._device = self._compute_device_for(device)
        selection = self.select_for_storage(spec, device)
        layout = Layout() if selection is None else selection.plan.layout
        self._store(weights, extras, layout)
        self._rebind()

    def overwrite_weights(self, weights: Weights) -> None:
        """Pack the weights into the existing buffers."""
        self.overwrite_buffers(self._pack(weights, {}, self.packed_layout, copy=False))

    def weight_quantizer(self) -> WeightQuantizer:
        """Return what quantizes dense weights for the existing buffers, wherever those are."""
        if self.weights_on_host:
            return WeightQuantizer()
        try:
            plan = self._plan or self.selection.plan
        except NoBackendError:
            return WeightQuantizer()
        # A layer on the meta device may be packed for another GPU than the one that it stands for.
        return plan.weight_quantizer if plan.layout == self.packed_layout else WeightQuantizer()

    def _prepare_buffers(self, plan: Plan) -> None:
        if plan.layout != self.packed_layout:
            self._store(self.unpack(), self.extras(), plan.layout)

    def _store(self, weights: Weights, extras: Mapping[str, Tensor], layout: Layout) -> None:
        self._replace_buffers(self._pack(weights, extras, layout))
        self.packed_layout = layout

    @torch.no_grad()
    def _pack(
        self, weights: Weights, extras: Mapping[str, Tensor], layout: Layout, *, copy: bool = True
    ) -> dict[str, Tensor]:
        """Return the layer's buffers. Without `copy`, they may share memory with `weights`."""
        buffers = layout.pack_layer({role: self._fit_to_spec(w) for role, w in weights.items()})
        if copy:
            # A layout may hand on the values as they are.
            borrowed = {id(weight.values.untyped_storage()) for weight in weights.values()}
            for name, buffer in buffers.items():
                if id(buffer.untyped_storage()) in borrowed:
                    buffers[name] = buffer.clone(memory_format=torch.contiguous_format)
        for name, extra in extras.items():
            dtype = self.dtype if extra.is_floating_point() else extra.dtype
            buffers[name] = extra.to(dtype, copy=True, memory_format=torch.contiguous_format)
        input_scales = {r: w.input_scale for r, w in weights.items() if w.input_scale is not None}
        return buffers | self.derived_buffers(input_scales)

    def _fit_to_spec(self, weight: QuantizedWeight) -> QuantizedWeight:
        """Return the weight with the dtype and the kinds of scales that kernels expect."""
        weight = with_groups_of(self.spec, weight)
        if self.spec.row_scales:
            weight = weight.with_row_scales()
        if not get_format(weight.format).quantized:
            weight = replace(weight, values=weight.values.to(self.dtype))
        if weight.input_scale is not None and weight.input_scale.ndim > 0:
            weight = replace(weight, input_scale=fill_uncalibrated_experts(weight.input_scale))
        return weight

    def why_buffers_unfit_for(self, spec: WeightedSpecT) -> str | None:
        """Return why the layer would need another layout with `spec`, or None if it would not.

        Raises:
            NoBackendError: None of the requested back ends can run `spec`.
        """
        runtime = runtime_for(self._device)
        if runtime is None:
            return None
        selection = select_on(spec, runtime, self.requested_backend)
        if selection.plan.layout == self.packed_layout:
            return None
        other_layout = f"{selection.backend} packs these weights in another layout"
        return selection.rejected.get(self.backend, other_layout)

    # The layer storage contract

    def make_slicer(self, path: str, fused: FusedNames) -> "WeightSlicer":
        """Hook: return what knows the layer's checkpoint names, and cuts out this rank's part."""
        # The code for reloading is imported at its first use, to keep `import glowplug` quick.
        from glowplug.layers.staging.slicer import WeightSlicer

        return WeightSlicer(self, path, fused)

    def describe_weights(self, path: str, fused: FusedNames) -> StorageDescription:
        description = self.make_slicer(path, fused).describe()
        # A trainer's dense weights come with no input scales, so the layer keeps its own.
        input_scales = [name for name in self.packed_names if name.endswith("input_scale")]
        return replace(description, optional_buffers=input_scales)

    def stage_weights(
        self, path: str, modules: Mapping[Part, CheckpointModule], options: LoadOptions
    ) -> StagedUpdate:
        from glowplug.layers.staging.validation import WeightedUpdate

        return WeightedUpdate(self.make_slicer(path, options.fused), modules, options)

    # The state dict, and casting

    def _state_from(self, buffers: Mapping[str, Tensor]) -> dict[str, Tensor]:
        state = {}
        for role, weight in self.unpack_tensors(buffers, self.packed_layout).items():
            for field, tensor in weight.tensors().items():
                state[f"{role}_{field}"] = tensor
        return state | self._extras_in(buffers)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.sum_over is not None:
            place = [self.sum_over.rank, self.sum_over.size]
            destination[prefix + RANK_KEY] = torch.tensor(place, device="cpu")

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:  # type: ignore[override]
        *_, error_msgs = rest
        try:
            state_dict = self.without_rank(state_dict, prefix)
        except ValueError as error:
            error_msgs.append(printable(f"{prefix or self.spec} was left unchanged: {error}"))
        else:
            super()._load_from_state_dict(state_dict, prefix, *rest)

    def without_rank(self, state: dict[str, Any], prefix: str = "") -> dict[str, Any]:
        """Return a state dict without `RANK_KEY`. Raise `ValueError` if it is another rank's."""
        key = prefix + RANK_KEY
        if key not in state:
            return state
        own = [0, 1] if self.sum_over is None else [self.sum_over.rank, self.sum_over.size]
        given = state[key]
        if not isinstance(given, Tensor) or given.shape != (2,):
            raise ValueError(f"{RANK_KEY} must be a tensor with a rank and the number of ranks")
        if not given.is_meta and given.tolist() != own:
            rank, size = given.tolist()
            raise ValueError(
                f"it is the share of rank {rank} of {size}, and the layer holds that of rank "
                f"{own[0]} of {own[1]}"
            )
        return {name: tensor for name, tensor in state.items() if name != key}

    def tensors_cast_with_layer(self) -> set[str]:
        names = {name for name in self.extra_names if name.endswith("bias")}
        if not get_format(self.spec.format).quantized:
            names |= {f"{role}_values" for role in self.weight_shapes}
        return names

    def _convert_packed_buffers(self, fn: TensorConversion) -> dict[str, Tensor]:
        converted = super()._convert_packed_buffers(fn)
        if self.spec.calibrated and is_to_empty(fn):
            # A dense reload keeps the input scales. It refuses zeros, which stand for none.
            for name in (f"{role}_input_scale" for role in self.weight_shapes):
                old = self.get_buffer(name)
                converted[name].copy_(torch.zeros(()) if old.is_meta else old)
        if self.spec.act_order and is_to_empty(fn):
            # Kernels use the order as indices, so it must be valid even before a load.
            for role, shape in self.weight_shapes.items():
                if (order := converted.get(f"{role}_input_order")) is not None:
                    order.copy_(torch.arange(shape[-1], device=order.device))
        return converted

    def load_tensors(
        self, tensors: Mapping[str, Tensor], device: torch.device, *, assign: bool
    ) -> None:
        tensors = self.check_tensors(tensors)
        weights = self.unpack_tensors(tensors, Layout())
        extras = self._extras_in(tensors)
        for weight in weights.values():
            weight.check_scales()

        spec = self.spec
        if not spec.mixed_scales and has_mixed_scales(weights):
            spec = replace(spec, mixed_scales=True)
            self._check_backend_takes(spec, device, assign=assign)

        if assign:
            self.replace_weights(weights, extras, spec=spec, device=device)
        else:
            self.overwrite_buffers(self._pack(weights, extras, self.packed_layout))
            self.spec = spec

    def _check_backend_takes(
        self, spec: WeightedSpecT, device: torch.device, *, assign: bool
    ) -> None:
        """Raise `ValueError` if loading a state dict cannot give the layer `spec`."""
        if assign:
            runtime = runtime_for(self._compute_device_for(device))
            if runtime is not None:
                select_on(spec, runtime, self.requested_backend)
        elif reason := self.why_buffers_unfit_for(spec):
            raise ValueError(
                f"{reason}. assign=True moves the layer to another back end, and graphs must then "
                "be captured again"
            )
