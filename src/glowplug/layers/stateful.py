"""Layers with tensors of their own: a versioned state dict that loads whole and in place."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from glowplug._util.checks import FLOAT_DTYPES, dtype_name
from glowplug.errors import ReloadError
from glowplug.layers.base import Layer, S

STATE_VERSION = 1
_VERSION_KEY = "glowplug_version"


class StatefulLayer(Layer[S]):
    packed_names: tuple[str, ...] = ()

    def _state(self, buffers: Mapping[str, Any]) -> dict[str, Tensor]:
        """Return what the state dict holds, given the layer's own buffers."""
        return dict(buffers)

    def _follows_dtype(self) -> set[str]:
        """Return the buffers that `.to(dtype)` casts."""
        return set()

    def _load(self, tensors: dict[str, Tensor], device: torch.device, assign: bool) -> None:
        """Take in a state dict of the right shapes, or raise `ValueError` before any change."""
        raise NotImplementedError

    def _replace_buffers(self, buffers: Mapping[str, Tensor]) -> None:
        for name in self.packed_names:
            del self._buffers[name]
        self._buffers.update(buffers)
        self.packed_names = tuple(buffers)

    def _overwrite(self, buffers: Mapping[str, Tensor]) -> None:
        with torch.inference_mode():
            for name, new in buffers.items():
                self.get_buffer(name).copy_(new)

    def packed_tensors(self) -> dict[str, Tensor]:
        """Return the layer's own buffers, without any that a user has added."""
        return {name: self.get_buffer(name) for name in self.packed_names}

    @contextmanager
    def _packed_buffers_hidden(self) -> Iterator[None]:
        """Leave to torch only the hooks, and the state that a user has added."""
        self._non_persistent_buffers_set.update(self.packed_names)
        try:
            yield
        finally:
            self._non_persistent_buffers_set.difference_update(self.packed_names)

    def _convert(self, fn: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        follows_dtype = self._follows_dtype()
        converted = {}
        for name, buffer in self.packed_tensors().items():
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

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        if self.reload_error is not None:
            raise ReloadError(self.reload_error)
        with self._packed_buffers_hidden():
            super()._save_to_state_dict(destination, prefix, keep_vars)
        state = self._state(self.packed_tensors())
        live = {id(buffer.untyped_storage()) for buffer in self.packed_tensors().values()}
        views = {name: t for name, t in state.items() if id(t.untyped_storage()) in live}
        if len(views) < len(state):
            # Else a later load would change the saved scales, but not the saved values.
            state |= {name: view.clone() for name, view in views.items()}
        # The version is a tensor, since safetensors keeps nothing else of a state dict.
        if state:
            state[_VERSION_KEY] = torch.tensor(STATE_VERSION, device="cpu")
        destination.update({prefix + name: tensor for name, tensor in state.items()})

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
        given: dict[str, Any] = {key.removeprefix(prefix): state_dict.get(key) for key in ours}
        expected = self._expected_state()
        names = (*expected, _VERSION_KEY) if expected else ()
        unexpected = [name for name in given if name not in names]
        missing = [name for name in names if name not in given]
        unexpected_keys += [prefix + name for name in unexpected]
        missing_keys += [prefix + name for name in missing]
        if missing or unexpected or not names:
            # Values and scales mean nothing apart, so a layer loads whole or not at all.
            if given:
                what = f"lacks {missing[0]}" if missing else f"has no place for {unexpected[0]}"
                error_msgs.append(f"{prefix or self.spec} was left unchanged: loading {what}")
            return
        assign = local_metadata.get("assign_to_params_buffers", False)
        try:
            self._check_state(given, expected, assign)
            moves = assign and not self._weights_on_host
            device = given[next(iter(expected))].device if moves else self._home
            tensors = {name: state_dict[prefix + name].to(device) for name in expected}
            self._load(tensors, device, assign)
        except (TypeError, ValueError) as error:
            error_msgs.append(f"{prefix or self.spec} was left unchanged: {error}")

    def _expected_state(self) -> dict[str, Tensor]:
        return self._state({name: t.to("meta") for name, t in self.packed_tensors().items()})

    def _check_state(
        self, given: Mapping[str, Any], expected: Mapping[str, Tensor], assign: bool
    ) -> None:
        for name, tensor in given.items():
            if not isinstance(tensor, Tensor):
                raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
        version = given[_VERSION_KEY]
        if not version.is_meta and version.tolist() != STATE_VERSION:
            raise ValueError(
                f"its version is {version.tolist()}; this release reads {STATE_VERSION}"
            )
        has_values = not all(given[name].is_meta for name in expected)
        if self._home.type == "meta" and has_values and not assign:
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
