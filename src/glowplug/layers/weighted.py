"""Layers with weights: packed buffers, and a state dict that no back end's layout leaks into."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from glowplug.backends.base import Layout, Plan
from glowplug.formats import QuantizedWeight, get_format
from glowplug.jit.runtime import runtime_for
from glowplug.layers.stateful import StatefulLayer
from glowplug.ops.spec import WeightedSpec
from glowplug.selection import select_on

W = TypeVar("W", bound=WeightedSpec)


def as_weight(name: str, weight: Any, ndim: int) -> QuantizedWeight:
    """Check a constructor's weight. A plain tensor counts as unquantized."""
    if isinstance(weight, Tensor):
        weight = QuantizedWeight("bf16", weight.detach())
    if not isinstance(weight, QuantizedWeight):
        raise TypeError(
            f"{name} must be a QuantizedWeight or a tensor, got {type(weight).__name__}"
        )
    if len(weight.shape) != ndim:
        wanted = "[N, K]" if ndim == 2 else "[E, N, K]"
        raise ValueError(f"{name} must be {wanted}, got {list(weight.shape)}")
    return weight


def checked(weights: Mapping[str, QuantizedWeight]) -> dict[str, QuantizedWeight]:
    """Check a layer's scales. An input scale of zero would give only zeros, and is dropped."""
    scales = (weight.input_scale for weight in weights.values())
    if any(scale is not None and not scale.is_meta and not scale.any() for scale in scales):
        warnings.warn("the input scale is zero, so the layer is not calibrated", RuntimeWarning, 3)
        weights = {role: replace(weight, input_scale=None) for role, weight in weights.items()}
    for weight in weights.values():
        weight.check_scales()
    return dict(weights)


def weight_facts(weights: Mapping[str, QuantizedWeight]) -> dict[str, Any]:
    """Return the fields of a spec that the weights, given by role, decide."""
    first = next(iter(weights.values()))
    return {
        "format": first.format,
        "calibrated": first.input_scale is not None,
        "weight_only": any(weight.weight_only for weight in weights.values()),
        "row_scales": any(weight.row_scales for weight in weights.values()),
        "mixed_scales": _has_mixed_scales(weights),
    }


def _has_mixed_scales(weights: Mapping[str, QuantizedWeight]) -> bool:
    if not get_format(next(iter(weights.values())).format).shares_global_scale:
        return False
    return has_mixed_scales({role: w.tensors()["global_scale"] for role, w in weights.items()})


def has_mixed_scales(scales: Mapping[str, Tensor]) -> bool:
    """Whether the rows of any matrix differ in their global scales, which are given by role."""
    # Up is compared with gate: a fused kernel takes them as one matrix.
    firsts = {role: scales.get("gate" if role == "up" else role, s) for role, s in scales.items()}
    return any(
        not scale.is_meta and bool((scale != firsts[role][..., :1]).any())
        for role, scale in scales.items()
    )


def fill_unreached(input_scale: Tensor) -> Tensor:
    """Calibration leaves zero for an expert that no token came to. It takes the largest scale."""
    return torch.where(input_scale > 0, input_scale, input_scale.amax())


class WeightedLayer(StatefulLayer[W]):
    """Keeps each weight, by role, in buffers named `<role>_<field>`, and `extras` by name."""

    def __init__(
        self,
        spec: W,
        backend: str,
        weights: Mapping[str, QuantizedWeight],
        extras: Mapping[str, Tensor],
    ) -> None:
        super().__init__(spec, backend, next(iter(weights.values())).device)
        self._shapes = {role: weight.shape for role, weight in weights.items()}
        self._extra_names = tuple(extras)
        self._store_selected(weights, extras)

    def _store_selected(
        self, weights: Mapping[str, QuantizedWeight], extras: Mapping[str, Tensor]
    ) -> None:
        selection = self._first_selection(self.spec, self._device)
        self._store(weights, extras, Layout() if selection is None else selection.plan.layout)
        self._rebind()

    def _store(
        self, weights: Mapping[str, QuantizedWeight], extras: Mapping[str, Tensor], layout: Layout
    ) -> None:
        self._replace_buffers(self._pack(weights, extras, layout))
        self._layout = layout

    def unpack(self) -> dict[str, QuantizedWeight]:
        """Return the weights, by role, in the layout of a checkpoint."""
        return self._unpack(self._layout, self._buffers)

    def _unpack(self, layout: Layout, tensors: Mapping[str, Any]) -> dict[str, QuantizedWeight]:
        unpacked: Mapping[str, Any] = layout.unpack_layer(tensors, self._shapes)
        return {
            role: QuantizedWeight(self.spec.format, weight_only=self.spec.weight_only, **fields)
            for role, fields in unpacked.items()
        }

    @torch.no_grad()
    def _pack(
        self,
        weights: Mapping[str, QuantizedWeight],
        extras: Mapping[str, Tensor],
        layout: Layout,
        borrow: bool = False,
    ) -> dict[str, Tensor]:
        """Return the layer's buffers: new tensors, or with `borrow` perhaps those of `weights`."""
        fitted = {}
        for role, weight in weights.items():
            if self.spec.row_scales:
                weight = weight.with_row_scales()
            if not get_format(weight.format).quantized:
                weight = replace(weight, values=weight.values.to(self.dtype))
            if weight.input_scale is not None and weight.input_scale.ndim:
                weight = replace(weight, input_scale=fill_unreached(weight.input_scale))
            fitted[role] = weight
        buffers = layout.pack_layer(fitted)
        given = {id(w.values.untyped_storage()) for w in weights.values() if not borrow}
        for name, buffer in buffers.items():
            if id(buffer.untyped_storage()) in given:
                buffers[name] = buffer.clone(memory_format=torch.contiguous_format)
        for name, extra in extras.items():
            dtype = self.dtype if extra.is_floating_point() else extra.dtype
            buffers[name] = extra.to(dtype, copy=True, memory_format=torch.contiguous_format)
        return buffers | self._derive(weights)

    def _derive(self, weights: Mapping[str, QuantizedWeight]) -> dict[str, Tensor]:
        """Return the buffers that follow from the weights, and so stay out of the state dict."""
        return {}

    def _bias_name(self, role: str) -> str:
        return "bias" if role == "weight" else f"{role}_bias"

    def _extras(self, tensors: Mapping[str, Any]) -> dict[str, Tensor]:
        return {name: tensors[name] for name in self._extra_names}

    def _adopt(self, plan: Plan) -> None:
        if plan.layout != self._layout:
            self._store(self.unpack(), self._extras(self._buffers), plan.layout)

    def _state(self, buffers: Mapping[str, Any]) -> dict[str, Tensor]:
        state = {
            f"{role}_{field}": tensor
            for role, weight in self._unpack(self._layout, buffers).items()
            for field, tensor in weight.tensors().items()
        }
        return state | self._extras(buffers)

    def _follows_dtype(self) -> set[str]:
        names = {name for name in self._extra_names if name.endswith("bias")}
        if not get_format(self.spec.format).quantized:
            names |= {f"{role}_values" for role in self._shapes}
        return names

    def _load(self, tensors: dict[str, Tensor], device: torch.device, assign: bool) -> None:
        weights, extras = self._unpack(Layout(), tensors), self._extras(tensors)
        for weight in weights.values():
            weight.check_scales()
        device = self._runs_on(device)
        spec = self._spec_for(weights, device, assign)
        if assign:
            self.spec, self._device = spec, device
            self._store_selected(weights, extras)
        else:
            self._overwrite(self._pack(weights, extras, self._layout))
            self.spec = spec

    def _spec_for(
        self, weights: Mapping[str, QuantizedWeight], device: torch.device, assign: bool
    ) -> W:
        """Return the layer's spec once it holds `weights`, if its back end allows them."""
        if self.spec.mixed_scales or not _has_mixed_scales(weights):
            return self.spec
        spec = replace(self.spec, mixed_scales=True)
        if assign and (runtime := runtime_for(device)):
            select_on(spec, runtime, self.requested_backend)
        elif not assign and (reason := self._why_not(spec)):
            raise ValueError(
                f"{reason}. assign=True moves the layer to another back end, and graphs must then "
                "be captured again"
            )
        return spec

    def _why_not(self, spec: W) -> str | None:
        """Return why `spec` would need other buffers. Raise if a pinned back end refuses it."""
        if (runtime := runtime_for(self._device)) is None:
            return None
        selection = select_on(spec, runtime, self.requested_backend)
        return None if selection.plan.layout == self._layout else selection.rejected[self.backend]
