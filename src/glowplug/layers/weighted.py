"""Layers with weights: packed buffers, and a state dict that no back end's layout leaks into."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from glowplug.backends.protocol import Layout, Plan
from glowplug.checks import FLOAT_DTYPES, dtype_name
from glowplug.formats import QuantizedWeight, get_format
from glowplug.jit.runtime import runtime_for
from glowplug.layers.base import Layer
from glowplug.ops.spec import WeightedSpec
from glowplug.selection import select_on

W = TypeVar("W", bound=WeightedSpec)

STATE_VERSION = 1
_VERSION_KEY = "glowplug_version"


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
    weight.check_scales()
    return weight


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
    scales = {role: w.global_scale for role, w in weights.items() if w.global_scale is not None}
    # Up is compared with gate: a fused kernel takes them as one matrix.
    firsts = {role: scales.get("gate" if role == "up" else role, s) for role, s in scales.items()}
    return any(
        not scale.is_meta and bool((scale != firsts[role][..., :1]).any())
        for role, scale in scales.items()
    )


class WeightedLayer(Layer[W]):
    """Keeps each weight, by role, in buffers named `<role>_<field>`."""

    def __init__(
        self,
        spec: W,
        backend: str,
        weights: Mapping[str, QuantizedWeight],
        biases: Mapping[str, Tensor],
    ) -> None:
        super().__init__(spec, backend, next(iter(weights.values())).device)
        self._shapes = {role: weight.shape for role, weight in weights.items()}
        self._bias_names = tuple(biases)
        selection = self._first_selection()
        self._packed_names: tuple[str, ...] = ()
        self._store(weights, biases, Layout() if selection is None else selection.plan.layout)
        self._rebind()

    def _store(
        self, weights: Mapping[str, QuantizedWeight], biases: Mapping[str, Tensor], layout: Layout
    ) -> None:
        """Replace the layer's own buffers with new ones."""
        packed = self._pack(weights, biases, layout)
        for name in self._packed_names:
            del self._buffers[name]
        self._buffers.update(packed)
        self._packed_names, self._layout = tuple(packed), layout

    def unpack(self) -> dict[str, QuantizedWeight]:
        """Return the weights, by role, in the layout of a checkpoint."""
        return self._unpack(self._layout, self._buffers)

    def _unpack(self, layout: Layout, tensors: Mapping[str, Any]) -> dict[str, QuantizedWeight]:
        return {
            role: QuantizedWeight(self.spec.format, weight_only=self.spec.weight_only, **fields)
            for role, fields in layout.unpack_layer(tensors, self._shapes).items()
        }

    @torch.no_grad()
    def _pack(
        self, weights: Mapping[str, QuantizedWeight], biases: Mapping[str, Tensor], layout: Layout
    ) -> dict[str, Tensor]:
        """Return new tensors for all of the layer's buffers."""
        fitted = {}
        for role, weight in weights.items():
            if self.spec.row_scales:
                weight = weight.with_row_scales()
            if not get_format(weight.format).quantized:
                weight = replace(weight, values=weight.values.to(self.dtype))
            fitted[role] = weight
        buffers = layout.pack_layer(fitted)
        for name, bias in biases.items():
            buffers[name] = bias.to(self.dtype, copy=True, memory_format=torch.contiguous_format)
        return buffers | self._derive(weights)

    def _derive(self, weights: Mapping[str, QuantizedWeight]) -> dict[str, Tensor]:
        """Return the buffers that follow from the weights, and so stay out of the state dict."""
        return {}

    def _biases(self, tensors: Mapping[str, Any]) -> dict[str, Tensor]:
        return {name: tensors[name] for name in self._bias_names}

    def _adopt(self, plan: Plan) -> None:
        if plan.layout != self._layout:
            self._store(self.unpack(), self._biases(self._buffers), plan.layout)

    def _packed(self) -> dict[str, Tensor]:
        """Return the layer's own buffers, without any that a user has added."""
        return {name: self.get_buffer(name) for name in self._packed_names}

    @contextmanager
    def _packed_buffers_hidden(self) -> Iterator[None]:
        """Leave to torch only the hooks, and the state that a user has added."""
        self._non_persistent_buffers_set.update(self._packed_names)
        try:
            yield
        finally:
            self._non_persistent_buffers_set.difference_update(self._packed_names)

    def _convert(self, fn: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        follows_dtype = set(self._bias_names)
        if not get_format(self.spec.format).quantized:
            follows_dtype |= {f"{role}_values" for role in self._shapes}
        converted = {}
        for name, buffer in self._packed().items():
            if name in follows_dtype:
                # Flat, so that no memory format can reorder the tiles.
                moved = fn(flat := buffer.reshape(-1))
                converted[name] = buffer if moved is flat else moved.view(buffer.shape)
                continue
            # Seen as bytes, packed values and scales move with the module but are never cast.
            raw = buffer.reshape(-1).view(torch.uint8)
            moved = fn(raw)
            if moved.dtype != torch.uint8:
                moved = raw.to(moved.device)
            converted[name] = (
                buffer if moved is raw else moved.view(buffer.dtype).view(buffer.shape)
            )
        return converted

    def _state(self, buffers: Mapping[str, Any]) -> dict[str, Tensor]:
        state = {
            f"{role}_{field}": tensor
            for role, weight in self._unpack(self._layout, buffers).items()
            for field, tensor in weight.tensors().items()
        }
        return state | self._biases(buffers)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        with self._packed_buffers_hidden():
            super()._save_to_state_dict(destination, prefix, keep_vars)
        # The version is a tensor, since safetensors keeps nothing else of a state dict.
        version = {_VERSION_KEY: torch.tensor(STATE_VERSION, device="cpu")}
        for name, tensor in (self._state(self._buffers) | version).items():
            destination[prefix + name] = tensor

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Check everything, then write into the existing buffers, which graphs may point to."""
        ours: list[str] = []
        with self._packed_buffers_hidden():
            super()._load_from_state_dict(
                state_dict, prefix, local_metadata, True, missing_keys, ours, error_msgs
            )
        given = {key.removeprefix(prefix): state_dict.get(key) for key in ours}
        expected = self._state({name: t.to("meta") for name, t in self._packed().items()})
        unexpected = [name for name in given if name not in (*expected, _VERSION_KEY)]
        missing = [name for name in (*expected, _VERSION_KEY) if name not in given]
        unexpected_keys += [prefix + name for name in unexpected]
        missing_keys += [prefix + name for name in missing]
        if missing or unexpected:
            # Values and scales mean nothing apart, so a layer loads whole or not at all.
            if given:
                what = f"lacks {missing[0]}" if missing else f"has no place for {unexpected[0]}"
                error_msgs.append(f"{prefix or self.spec} was left unchanged: loading {what}")
            return
        assign = local_metadata.get("assign_to_params_buffers", False)
        try:
            weights, biases = self._check_state(given, expected, assign)
            device = next(iter(weights.values())).device
            spec = self._spec_for(weights, device, assign)
        except (TypeError, ValueError) as error:
            error_msgs.append(f"{prefix or self.spec} was left unchanged: {error}")
            return
        if assign:
            self.spec, self._device = spec, device
            selection = self._first_selection()
            self._store(weights, biases, Layout() if selection is None else selection.plan.layout)
            self._rebind()
            return
        loaded = self._pack(weights, biases, self._layout)
        with torch.inference_mode():
            for name, buffer in self._packed().items():
                buffer.copy_(loaded[name])
        self.spec = spec

    def _spec_for(
        self, weights: Mapping[str, QuantizedWeight], device: torch.device, assign: bool
    ) -> W:
        """Return the layer's spec once it holds `weights`, if its back end allows them."""
        if self.spec.mixed_scales or not _has_mixed_scales(weights):
            return self.spec
        spec, runtime = replace(self.spec, mixed_scales=True), runtime_for(device)
        if runtime is not None:
            selection = select_on(spec, runtime, self._requested)
            if not assign and selection.plan.layout != self._layout:
                raise ValueError(
                    f"{selection.rejected[self.backend]}. assign=True moves the layer to "
                    f"{selection.backend}, and graphs must then be captured again"
                )
        return spec

    def _check_state(
        self, given: Mapping[str, Any], expected: Mapping[str, Tensor], assign: bool
    ) -> tuple[dict[str, QuantizedWeight], dict[str, Tensor]]:
        """Return the weights and biases of a state dict that fits this layer."""
        for name, tensor in given.items():
            if not isinstance(tensor, Tensor):
                raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
        version = given[_VERSION_KEY]
        if not version.is_meta and version.tolist() != STATE_VERSION:
            raise ValueError(
                f"its version is {version.tolist()}; this release reads {STATE_VERSION}"
            )
        has_values = not all(given[name].is_meta for name in expected)
        if self._device.type == "meta" and has_values and not assign:
            raise ValueError("a layer on the meta device needs assign=True")
        for name, wanted in expected.items():
            found = given[name]
            castable = {found.dtype, wanted.dtype} <= set(FLOAT_DTYPES.values())
            exact_only = name.endswith(("scales", "scale"))
            if found.shape != wanted.shape or (
                found.dtype != wanted.dtype and (exact_only or not castable)
            ):
                raise ValueError(
                    f"{name} must be {dtype_name(wanted.dtype)} {list(wanted.shape)}, "
                    f"got {dtype_name(found.dtype)} {list(found.shape)}"
                )
        device = given[next(iter(expected))].device if assign else self._device
        tensors = {name: given[name].to(device) for name in expected}
        weights = self._unpack(Layout(), tensors)
        for weight in weights.values():
            weight.check_scales()
        return weights, self._biases(tensors)
