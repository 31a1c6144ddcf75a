"""What CUDA graphs and fused blocks must know about PEFT's adapters.

PEFT puts a layer of its own around each layer that it adapts. Which adapters that layer applies,
and how strongly, is in plain Python attributes, which a CUDA graph freezes at their values during
capture. This file reads those attributes, and does not import PEFT.
"""

import gc
import operator
from collections.abc import Hashable
from typing import Any

from torch import Tensor, nn

from glowplug.conversion.adapters import BASE_LAYER, is_adapter_wrapper

# The attributes that a call of an adapted layer depends on. Weights are read through their
# addresses, so training steps and hot swaps change nothing that a graph holds.
_LAYER_SETTINGS = (
    "_active_adapter",
    "_disable_adapters",
    "scaling",
    "merged_adapters",
    "cast_input_dtype_enabled",
)
_DROPOUT_SETTINGS = ("training", "p")
_LORA_MODULE = "peft.tuners.lora.layer"
# This one holds an adapter's copy of a whole module, for `modules_to_save`.
_COPY_WRAPPER = "ModulesToSaveWrapper"


def _is_lora_layer(module: Any) -> bool:
    return type(module).__module__ == _LORA_MODULE


def without_adapters(module: Any) -> Any:
    """Return the module that PEFT has wrapped, or else `module` itself."""
    while is_adapter_wrapper(module) and BASE_LAYER in module._modules:
        module = module.base_layer
    return module


def has_active_adapter(module: Any) -> bool:
    """Whether `module` is an adapter layer that may do more than call the module that it wraps."""
    if not _is_lora_layer(module):
        return is_adapter_wrapper(module)
    if module.disable_adapters:
        # The next call takes the merged adapters out of the weight.
        return bool(module.merged)
    return any(name in module.scaling for name in module.active_adapters)


def can_capture_adapter(module: nn.Module) -> bool:
    """Whether an adapter layer is known to depend on nothing but what `AdapterWatch` reads."""
    if _is_lora_layer(module):
        return not getattr(module, "lora_variant", None)
    return type(module).__name__ == _COPY_WRAPPER


class AdapterWatch:
    """Reads the settings of the adapter layers that are under `root` when the watch is made."""

    def __init__(self, root: nn.Module) -> None:
        entries = []
        for module in root.modules():
            if not is_adapter_wrapper(module):
                continue
            entries += [(vars(module), name) for name in _LAYER_SETTINGS if name in vars(module)]
            for dropout in module.modules():
                if isinstance(dropout, nn.Dropout):
                    entries += [(vars(dropout), name) for name in _DROPOUT_SETTINGS]
        self._tables = [table for table, _ in entries]
        self._names = [name for _, name in entries]
        self._read()

    def _read(self) -> None:
        self._values = list(map(dict.get, self._tables, self._names))
        self._containers = [value for value in self._values if isinstance(value, list | dict)]
        self._contents = gc.get_referents(*self._containers)
        self._settings = _Settings(self._values) if self._values else None

    def settings(self) -> Hashable:
        """Return a value that equals an earlier one if the layers compute now as they did then.

        It is the very same object until a setting changes. It is None if there are no adapters.
        """
        if self._values and self._may_have_changed():
            earlier = self._settings
            self._read()
            if self._settings == earlier:
                self._settings = earlier
        return self._settings

    def _may_have_changed(self) -> bool:
        """This runs at every step, so it loops in C."""
        if list(map(dict.get, self._tables, self._names)) != self._values:
            return True
        # A scale may be a tensor, which `==` would read from the device.
        contents = gc.get_referents(*self._containers)
        if len(contents) != len(self._contents):
            return True
        return not all(map(operator.is_, contents, self._contents))


class _Settings:
    """A copy of the settings that can be a key of a dict, at the cost of hashing it once."""

    def __init__(self, values: list[Any]) -> None:
        # A graph reads a tensor through its address, so the tensor has to stay alive.
        self._tensors: list[Tensor] = []
        self._key = tuple(map(self._frozen, values))
        self._hash = hash(self._key)

    def _frozen(self, value: Any) -> Hashable:
        if isinstance(value, dict):
            return tuple((name, self._frozen(entry)) for name, entry in value.items())
        if isinstance(value, list):
            return tuple(value)
        if isinstance(value, Tensor):
            self._tensors.append(value)
            return Tensor, id(value)
        # PEFT names the one active adapter either alone or in a list.
        return (value,) if isinstance(value, str) else value

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Settings) and self._key == other._key
