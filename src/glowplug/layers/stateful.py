"""Layers with tensors of their own: a versioned state dict that loads whole and in place."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from glowplug._util.checks import FLOAT_DTYPES, dtype_name
from glowplug._util.modules import back_up_tensors
from glowplug._util.text import printable
from glowplug.layers.base import Layer, SpecT, TensorConversion
from glowplug.layers.staging.state import StateUpdate
from glowplug.layers.storage import (
    STATE_DICT,
    STATE_VERSION,
    VERSION_KEY,
    CheckpointModule,
    FusedNames,
    LayerStorage,
    LoadOptions,
    Part,
    StagedUpdate,
    StorageDescription,
    join_names,
)

_DENSE_WEIGHT_HINT = (
    ". It has a dense weight, which only WeightManager.reload can pack; if that is part of a PEFT "
    "adapter, load the model with this layer unquantized"
)


class StatefulLayer(Layer[SpecT], LayerStorage):
    """A layer with tensors of its own, its packed tensors, which the plan gets as buffers.

    A subclass hands them over at the end of `__init__`:

    ```python
    self.load_tensors({"gain": gain}, gain.device, assign=True)
    ```

    They are then in the state dict, and `load_state_dict` and `WeightManager` write new values to
    the same addresses. Override `check_tensors` to refuse bad values.

    They move with the layer. `.to(dtype)` changes the spec's dtype but casts only those that
    `tensors_cast_with_layer` names, so name each one that a kernel reads in the layer's dtype.
    """

    # The packed tensors

    def packed_tensors(self) -> dict[str, Tensor]:
        """Return the layer's own buffers, without any that a user has added."""
        return {name: self.get_buffer(name) for name in self.packed_names}

    def check_tensors(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Hook: validate new values for some of the tensors, and return them ready to store."""
        return dict(tensors)

    def load_tensors(
        self, tensors: Mapping[str, Tensor], device: torch.device, *, assign: bool
    ) -> None:
        """Take in copies of all the layer's tensors, or raise `ValueError` before any change.

        With `assign`, the layer gets new buffers on `device`. Without it, the values are written
        into the existing buffers, whose shapes they must have.
        """
        checked = self.check_tensors(tensors)
        if not assign:
            self.overwrite_buffers(checked)
            return
        old_buffers = self.packed_tensors()
        new_buffers = {}
        for name, tensor in checked.items():
            dtype = old_buffers[name].dtype if name in old_buffers else tensor.dtype
            new_buffers[name] = tensor.detach().to(device, dtype, copy=True)
        self._replace_buffers(new_buffers)
        self._device = self._compute_device_for(device)
        self._rebind()

    def overwrite_buffers(self, values: Mapping[str, Tensor]) -> None:
        """Copy values into the buffers of the same names, which keep their addresses."""
        # Only this mode can write to both inference tensors and ordinary ones.
        with torch.inference_mode():
            for name, value in values.items():
                self.get_buffer(name).copy_(value)

    def _replace_buffers(self, buffers: Mapping[str, Tensor]) -> None:
        for name in self.packed_names:
            del self._buffers[name]
        self._buffers.update(buffers)
        self.packed_names = tuple(buffers)

    # The layer storage contract

    def describe_weights(self, path: str, fused: FusedNames) -> StorageDescription:
        tensors = {join_names(path, name): Part(name) for name in self.expected_state()}
        tensors[join_names(path, VERSION_KEY)] = STATE_DICT
        return StorageDescription(tensors=tensors)

    def stage_weights(
        self, path: str, modules: Mapping[Part, CheckpointModule], options: LoadOptions
    ) -> StagedUpdate:
        return StateUpdate(self, path, modules, options)

    def export_weights(self) -> dict[str, Tensor]:
        self.check_usable()
        return self._state_from(self.packed_tensors())

    def back_up_weights(self) -> Callable[[], None]:
        restore_values = back_up_tensors(self.packed_tensors().values())
        # A commit that replaces the storage also changes the spec, the plan and the buffer table.
        attributes = {**vars(self), "_buffers": dict(self._buffers)}

        def restore() -> None:
            restore_values()
            vars(self).update(attributes)

        return restore

    # Moving and casting

    def tensors_cast_with_layer(self) -> set[str]:
        """Hook: return the names of the packed tensors that `.to(dtype)` casts."""
        return set()

    def _convert_packed_buffers(self, fn: TensorConversion) -> dict[str, Tensor]:
        cast_names = self.tensors_cast_with_layer()
        converted = {}
        for name, buffer in self.packed_tensors().items():
            if name in cast_names:
                converted[name] = _move_and_cast(buffer, fn)
            else:
                converted[name] = _move_without_cast(buffer, fn)
        return converted

    # The state dict

    def _state_from(self, buffers: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Hook: return what the state dict holds for these packed tensors."""
        return dict(buffers)

    def expected_state(self) -> dict[str, Tensor]:
        """Return meta tensors with the names, shapes and dtypes of the state dict's."""
        return self._state_from({name: t.to("meta") for name, t in self.packed_tensors().items()})

    def check_state(
        self, given: Mapping[str, Any], expected: Mapping[str, Tensor], *, assign: bool
    ) -> None:
        """Check the version, shapes and dtypes of a state dict that has the expected keys."""
        for name, tensor in given.items():
            if not isinstance(tensor, Tensor):
                raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
        version = given[VERSION_KEY]
        if not version.is_meta and version.tolist() != STATE_VERSION:
            raise ValueError(
                f"its version is {version.tolist()}; this release reads {STATE_VERSION}"
            )
        has_values = not all(given[name].is_meta for name in expected)
        if self.storage_device.type == "meta" and has_values and not assign:
            raise ValueError("a layer on the meta device needs assign=True")
        for name, wanted in expected.items():
            found = given[name]
            if found.shape != wanted.shape or not _may_cast(name, found.dtype, wanted.dtype):
                raise ValueError(
                    f"{name} must be {dtype_name(wanted.dtype)} {list(wanted.shape)}, "
                    f"got {dtype_name(found.dtype)} {list(found.shape)}"
                )

    @contextmanager
    def _packed_buffers_hidden(self) -> Iterator[None]:
        """Make torch's state dict code skip the packed tensors, but run hooks and see the rest."""
        self._non_persistent_buffers_set.update(self.packed_names)
        try:
            yield
        finally:
            self._non_persistent_buffers_set.difference_update(self.packed_names)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        state = self.export_weights()
        with self._packed_buffers_hidden():
            super()._save_to_state_dict(destination, prefix, keep_vars)

        storages = {id(buffer.untyped_storage()) for buffer in self.packed_tensors().values()}
        views = [name for name, t in state.items() if id(t.untyped_storage()) in storages]
        if len(views) < len(state):
            # Unpacking has copied some tensors. Copy the rest too, or a later load would change
            # the saved scales but not the saved values.
            for name in views:
                state[name] = state[name].clone()
        if state:
            # The version is a tensor, since safetensors keeps nothing else of a state dict.
            state[VERSION_KEY] = torch.tensor(STATE_VERSION, device="cpu")
        for name, tensor in state.items():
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
        self.check_awake()
        # torch loads what a user has added. The keys that it finds unexpected are the layer's own.
        own_keys: list[str] = []
        with self._packed_buffers_hidden():
            super()._load_from_state_dict(
                state_dict,
                prefix,
                local_metadata,
                strict=True,
                missing_keys=missing_keys,
                unexpected_keys=own_keys,
                error_msgs=error_msgs,
            )
        given = {key.removeprefix(prefix): state_dict.get(key) for key in own_keys}

        expected = self.expected_state()
        expected_names = [*expected, VERSION_KEY] if expected else []
        missing = [name for name in expected_names if name not in given]
        unexpected = [name for name in given if name not in expected_names]
        missing_keys.extend(prefix + name for name in missing)
        unexpected_keys.extend(prefix + name for name in unexpected)
        if not given:
            return

        try:
            # Values and scales mean nothing apart, so a layer loads whole or not at all.
            if missing:
                hint = _DENSE_WEIGHT_HINT if "weight" in unexpected else ""
                raise ValueError(f"loading lacks {missing[0]}{hint}")
            if unexpected:
                raise ValueError(f"loading has no place for {unexpected[0]}")
            assign = local_metadata.get("assign_to_params_buffers", False)
            self._load_state(given, expected, assign=assign)
        except (TypeError, ValueError) as error:
            error_msgs.append(printable(f"{prefix or self.spec} was left unchanged: {error}"))

    def _load_state(
        self, given: Mapping[str, Any], expected: Mapping[str, Tensor], *, assign: bool
    ) -> None:
        self.check_state(given, expected, assign=assign)
        device = self.storage_device
        if assign and not self.weights_on_host:
            first_name = next(iter(expected))
            device = given[first_name].device
        tensors = {name: given[name].to(device) for name in expected}
        self.load_tensors(tensors, device, assign=assign)


def _may_cast(name: str, found: torch.dtype, wanted: torch.dtype) -> bool:
    """Floats are cast on loading, except scales, whose dtype is part of the format."""
    if found == wanted:
        return True
    if name.endswith(("scales", "scale")):
        return False
    return found in FLOAT_DTYPES.values() and wanted in FLOAT_DTYPES.values()


def _move_and_cast(buffer: Tensor, fn: TensorConversion) -> Tensor:
    # Flat, so that a memory format such as `channels_last` cannot reorder the tiles.
    flat = buffer.reshape(-1)
    converted = fn(flat)
    return buffer if converted is flat else converted.view(buffer.shape)


def _move_without_cast(buffer: Tensor, fn: TensorConversion) -> Tensor:
    # torch casts only floats, so the buffer goes through `fn` as bytes.
    raw = buffer.reshape(-1).view(torch.uint8)
    moved = fn(raw)
    if moved.dtype != torch.uint8:
        # `Module.type` casts integers too.
        moved = raw.to(moved.device)
    return buffer if moved is raw else moved.view(buffer.dtype).view(buffer.shape)
