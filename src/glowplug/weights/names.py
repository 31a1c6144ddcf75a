"""Which layer or tensor of a model each name of a checkpoint belongs to.

Names are looked up as keys. A key is a name with a dot in front, so that the root module, whose key
is empty, needs no special case. Keys leave out the attributes that wrappers such as FSDP add.

A packed layer cannot share memory with a parameter, as a dense head does with its embedding. A
module declares such ties in `glowplug_ties`, which maps the layer's path to the parameter's.
"""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple, TypeVar

from torch import Tensor, nn

from glowplug._util.modules import non_persistent_buffer_names, own_tensors
from glowplug.checkpoints.suffixes import SUFFIXES
from glowplug.layers.storage import (
    STATE_DICT,
    VERSION_KEY,
    WHOLE_LAYER,
    FusedNames,
    LayerStorage,
    Part,
    parent_of,
)

T = TypeVar("T")

DEFAULT_FUSED_NAMES: FusedNames = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
}
# What may follow a module's name, the longest first. As a dict, it also has a fast `in`.
_SUFFIXES = dict.fromkeys(sorted((*SUFFIXES, ".bias"), key=len, reverse=True))
_ONE_EXPERT = re.compile(r"(?P<group>.*)\.(?P<expert>[0-9]{1,9})\.\w+", re.DOTALL)
_WRAPPERS = re.compile(r"\.(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)(?=\.|$)")
# Exporters write these, and a model need not have a place for them.
_OPTIONAL = re.compile(r"\.(rotary_emb\.inv_freq|(k|v|kv|q|prob)_(scale|zero_point))$")
_VERSION_SUFFIX = f".{VERSION_KEY}"
_WEIGHT_SUFFIX = ".weight"

# What a reload writes to: a layer, or a parameter or buffer outside the layers' packed tensors.
Target = LayerStorage | Tensor


class Destination(NamedTuple):
    """Where one tensor of a source goes.

    Attributes:
        path: The target's path in the model.
        part: The part of the target, if that is a layer.
        suffix: Tells the tensors of one part apart, as `.weight` from `.weight_scale`.
    """

    path: str
    part: Part = WHOLE_LAYER
    suffix: str = ""


class NameIndex:
    """A model's targets, and the checkpoint names that lead to them.

    Args:
        model: The model.
        fused: The names of fused layers and of their parts.
        fills_meta: Buffers on the meta device need values too, even if no state dict holds them.

    Attributes:
        targets: By path. A tied weight or a shared layer is listed once, under its first path.
        optional_buffers: The layers' buffers that a full reload may leave out.
    """

    def __init__(self, model: nn.Module, fused: FusedNames, *, fills_meta: bool) -> None:
        self.targets: dict[str, Target] = {}
        self.optional_buffers: list[Tensor] = []
        self._path_by_id: dict[int, str] = {}
        self._non_persistent_keys: set[str] = set()
        # By key, what `StorageDescription` lists under the same names, with the target's path.
        self._tensors: dict[str, Destination] = {}
        self._modules: dict[str, tuple[str, Part]] = {}
        self._expert_groups: dict[str, tuple[str, Mapping[str, str]]] = {}
        self._state_dicts: dict[str, str] = {}
        # The results of `_find_expert_module`, which several tensors of each expert ask for.
        self._expert_modules: dict[str, tuple[str, Part] | None] = {}
        # For the key of each tied layer, that of its parameter.
        self._ties: dict[str, str] = {}

        for name, module in model.named_modules(remove_duplicate=False):
            key = _key_of(name)
            for layer_path, parameter_path in vars(module).get("glowplug_ties", {}).items():
                self._ties[f"{key}.{layer_path}"] = f"{key}.{parameter_path}"
            self._add_plain_tensors(key, module, fills_meta=fills_meta)
            if isinstance(module, LayerStorage):
                self._add_layer(key, module, fused)

    def _add_target(self, key: str, target: Target) -> str:
        """Add a target unless it is known already, and return its path."""
        path = self._path_by_id.setdefault(id(target), key.removeprefix("."))
        self.targets[path] = target
        return path

    def _add_plain_tensors(self, module_key: str, module: nn.Module, *, fills_meta: bool) -> None:
        packed_names = module.packed_names if isinstance(module, LayerStorage) else ()
        non_persistent = non_persistent_buffer_names(module)
        for name in non_persistent:
            self._non_persistent_keys.add(f"{module_key}.{name}")
        for name, tensor in own_tensors(module):
            if name in packed_names:
                continue
            needs_values = fills_meta and tensor.is_meta and tensor.numel() > 0
            if name not in non_persistent or needs_values:
                key = f"{module_key}.{name}"
                self._tensors[key] = Destination(self._add_target(key, tensor))

    def _add_layer(self, layer_key: str, layer: LayerStorage, fused: FusedNames) -> None:
        path = self._add_target(layer_key, layer)
        description = layer.describe_weights(layer_key.removeprefix("."), fused)

        def claim(table: dict[str, T], name: str, entry: T) -> None:
            """A layer always gets the names under its own path, and others if they are free."""
            key = _key_of(name)
            is_own_name = key == layer_key or key.startswith(f"{layer_key}.")
            if is_own_name or key not in table:
                table[key] = entry

        for name, part in description.tensors.items():
            claim(self._tensors, name, Destination(path, part))
        for name, part in description.modules.items():
            claim(self._modules, name, (path, part))
        for name, projections in description.expert_groups.items():
            claim(self._expert_groups, name, (path, projections))
        for name in description.state_dicts:
            claim(self._state_dicts, name, path)
        for name in description.optional_buffers:
            self.optional_buffers.append(getattr(layer, name))

    def find_destinations(self, model_names: Mapping[str, str]) -> list[tuple[str, Destination]]:
        """Pair each name of a source with its destination, if it has one. A tied weight has two.

        `model_names` maps the source's names to what the model calls them.
        """
        keys = {name: _key_of(model_name) for name, model_name in model_names.items()}
        # The version tells a layer's state dict from an exporter's tensors.
        state_dict_keys = {parent_of(key) for key in keys.values() if key.endswith(_VERSION_SUFFIX)}
        destinations = {}
        for name, key in keys.items():
            destination = self._find_destination(key, state_dict_keys)
            if destination is not None:
                destinations[name] = destination
        copies = []
        for layer_key, parameter_key in self._ties.items():
            # The user may have replaced either since.
            if layer_key in self._modules and parameter_key in self._tensors:
                copies += self._tie(layer_key, parameter_key, destinations)
        return [*destinations.items(), *copies]

    def _tie(
        self, layer_key: str, parameter_key: str, destinations: dict[str, Destination]
    ) -> list[tuple[str, Destination]]:
        """Send both names of a tied weight to the parameter, and return what the layer gets.

        Nothing is tied if the source has the layer in a quantized form of its own.
        """
        path, part = self._modules[layer_key]
        weight = Destination(path, part, _WEIGHT_SUFFIX)
        bias = Destination(path, part, ".bias")
        if any(each.path == path and each not in (weight, bias) for each in destinations.values()):
            return []
        parameter = self._tensors[parameter_key]
        names = [name for name, each in destinations.items() if each in (weight, parameter)]
        for name in names:
            destinations[name] = parameter
        # Staging the parameter checks that all of its names hold the same values.
        return [(name, weight) for name in names[:1]]

    def _find_destination(self, key: str, state_dict_keys: Collection[str]) -> Destination | None:
        if key in self._tensors:
            return self._tensors[key]
        owner, _, leaf = key.rpartition(".")
        if owner in state_dict_keys and owner in self._state_dicts:
            return Destination(self._state_dicts[owner], STATE_DICT, leaf)

        suffix = f".{leaf}"
        if suffix not in _SUFFIXES:
            suffix = next((known for known in _SUFFIXES if key.endswith(known)), "")
        module_key = key.removesuffix(suffix)
        # Only experts come as bare tensors, or with suffixes such as gpt-oss's `_blocks`.
        if suffix.startswith(".") and module_key in self._modules:
            return Destination(*self._modules[module_key], suffix)

        if module_key not in self._expert_modules:
            self._expert_modules[module_key] = self._find_expert_module(module_key)
        found = self._expert_modules[module_key]
        return None if found is None else Destination(*found, suffix)

    def _find_expert_module(self, module_key: str) -> tuple[str, Part] | None:
        """Return the path and part for a key of the form `<group>[.<expert>].<projection>`."""
        group, _, projection = module_key.rpartition(".")
        expert = None
        if group not in self._expert_groups and (match := _ONE_EXPERT.fullmatch(module_key)):
            group, expert = match["group"], int(match["expert"])
        if group not in self._expert_groups:
            return None
        path, part_names = self._expert_groups[group]
        if projection not in part_names:
            return None
        return path, Part(part_names[projection], expert)

    def may_ignore(self, model_name: str) -> bool:
        """Whether a name that has no destination may be skipped, and is no error."""
        key = _key_of(model_name)
        return key in self._non_persistent_keys or _OPTIONAL.search(key) is not None


def _key_of(name: str) -> str:
    if not name:
        return ""
    key = f".{name}"
    # Few names have a wrapper, and this test is much faster than the regex.
    return _WRAPPERS.sub("", key) if "._" in key else key
