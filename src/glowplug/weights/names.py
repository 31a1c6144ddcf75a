"""Which layer or tensor of a model each name of a checkpoint belongs to.

Names are looked up as keys. A key is a name with a dot in front, so that the root module, whose key
is empty, needs no special case. Keys leave out the attributes that wrappers such as DDP, FSDP
and PEFT add.

A packed layer cannot share memory with a parameter, as a dense head does with its embedding. A
module declares such ties in `glowplug_ties`, which maps the layer's path to the parameter's. In
`glowplug_one_way_ties`, the layer follows the parameter only if the source has nothing for it.
"""

import re
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple, TypeVar

from torch import Tensor, nn

from glowplug._util.modules import non_persistent_buffer_names, own_tensors
from glowplug.checkpoints.suffixes import (
    DOTTED_OF_FLAT,
    GPT_OSS_SCALES,
    QSCALES,
    SCALES,
    SUFFIXES,
    UNUSED_REGEX,
)
from glowplug.layers.storage import (
    STATE_DICT,
    VERSION_KEY,
    WHOLE_LAYER,
    Checklist,
    FusedNames,
    LayerStorage,
    Part,
    StackLayout,
    leaf_of,
    parent_of,
)
from glowplug.parallel.shards import RowSplit, row_split_of
from glowplug.weights.expert_stacks import BIAS_ENDING, PROJECTIONS_OF_STACK
from glowplug.weights.wrappers import PEFT_NAME_PARTS, UnwrappedModule, unwrapped_modules

T = TypeVar("T")

DEFAULT_FUSED_NAMES: FusedNames = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
}
# What may follow a module's name, the longest first. As a dict, it also has a fast `in`.
_SUFFIXES = dict.fromkeys(sorted((*SUFFIXES, ".bias"), key=len, reverse=True))
_ONE_EXPERT = re.compile(r"(?P<group>.*)\.(?P<expert>[0-9]{1,9})\.\w+", re.DOTALL)
_WRAPPERS = re.compile(r"\.(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)(?=\.|$)")
# What `DistributedDataParallel` and DeepSpeed put in front of every name.
_DATA_PARALLEL_KEY = ".module"
# Exporters write these, and a model need not have a place for them.
_OPTIONAL = re.compile(rf"\.(rotary_emb\.inv_freq|{UNUSED_REGEX})$")
_VERSION_SUFFIX = f".{VERSION_KEY}"
_WEIGHT_SUFFIX = ".weight"
_FLAT_SCALES = [flat for flat, dotted in DOTTED_OF_FLAT.items() if dotted in SCALES]
_WEIGHT_SCALES = (*SCALES, QSCALES, *_FLAT_SCALES, GPT_OSS_SCALES)

# The tensors of a quantized embedding table, for a head that is tied to it. The head has a format
# of its own, so it takes them dequantized.
TIED_TABLE = Part("tied table")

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
        stack_layouts: For the targets that belong to a module of stacked experts, its layout.
        row_splits: For the weights and biases among them whose module has a `RowSplit`, that.
        adapter_paths: The targets that belong to PEFT's adapters. A reload may leave them out too.
        shared_paths: The targets that the model has under more than one path.
        checklist_makers: By a layer's path, what makes a `Checklist` for it.
        tied_layers: By a parameter's path, where in packed layers its values go too.
        one_way_ties: Those of these weights that a source may give values of their own.
    """

    def __init__(self, model: nn.Module, fused: FusedNames, *, fills_meta: bool) -> None:
        self.targets: dict[str, Target] = {}
        self.optional_buffers: list[Tensor] = []
        self.stack_layouts: dict[str, StackLayout] = {}
        self.row_splits: dict[str, RowSplit] = {}
        self.shared_paths: set[str] = set()
        self.checklist_makers: dict[str, Callable[[], Checklist]] = {}
        self._path_by_id: dict[int, str] = {}
        self._non_persistent_keys: set[str] = set()
        # By key, what `StorageDescription` lists under the same names, with the target's path.
        self._tensors: dict[str, Destination] = {}
        self._modules: dict[str, tuple[str, Part]] = {}
        self._expert_groups: dict[str, tuple[str, Mapping[str, str]]] = {}
        self._state_dicts: dict[str, str] = {}
        # The results of `_find_expert_module`, which several tensors of each expert ask for.
        self._expert_modules: dict[str, tuple[str, Part] | None] = {}
        # For the key of each tied layer, that of its parameter and whether the tie is one-way.
        self._ties: dict[str, tuple[str, bool]] = {}
        # The paths of adapters' tensors, by their keys with PEFT's wrappers left in.
        self._adapter_tensors: dict[str, str] = {}

        modules = list(unwrapped_modules(model))
        # Adapters come last, so that a tensor which they share with the model is the model's.
        for each in modules:
            if not each.is_adapter:
                self._add_module(_key_of(each.path), each.module, fused, fills_meta=fills_meta)
        num_own_targets = len(self.targets)
        for each in modules:
            if each.is_adapter:
                self._add_adapter_module(each, fused)
        self.adapter_paths = set(list(self.targets)[num_own_targets:])

        self.tied_layers: dict[str, list[Destination]] = {}
        self.one_way_ties: set[Destination] = set()
        for layer_key, (parameter_key, is_one_way) in self._ties.items():
            # The user may have replaced either since.
            if layer_key in self._modules and parameter_key in self._tensors:
                weight = Destination(*self._modules[layer_key], _WEIGHT_SUFFIX)
                self.tied_layers.setdefault(self._tensors[parameter_key].path, []).append(weight)
                if is_one_way:
                    self.one_way_ties.add(weight)

        # The source may be a trainer's PEFT model. But our model may use these words for itself.
        own_paths = "".join(f"\n{_key_of(each.path)}." for each in modules if not each.is_adapter)
        self._peft_parts = [f".{part}." for part in PEFT_NAME_PARTS if f".{part}." not in own_paths]
        self._strips_data_parallel = f"\n{_DATA_PARALLEL_KEY}." not in own_paths

    def _add_module(
        self, key: str, module: nn.Module, fused: FusedNames, *, fills_meta: bool
    ) -> None:
        for attribute, is_one_way in ("glowplug_one_way_ties", True), ("glowplug_ties", False):
            for layer_path, parameter_path in vars(module).get(attribute, {}).items():
                self._ties[f"{key}.{layer_path}"] = f"{key}.{parameter_path}", is_one_way
        self._add_plain_tensors(key, module, fills_meta=fills_meta)
        if isinstance(module, LayerStorage):
            self._add_layer(key, module, fused)

    def _add_adapter_module(self, adapter: UnwrappedModule, fused: FusedNames) -> None:
        key, actual_key = _key_of(adapter.path), _key_of(adapter.actual_path)
        if isinstance(adapter.module, LayerStorage):
            # PEFT has copied one of our layers, for `modules_to_save`.
            self._add_module(key, adapter.module, fused, fills_meta=False)
            return
        # Nested wrappers have one path, so only the actual paths tell their adapters apart.
        for name, tensor in own_tensors(adapter.module):
            path = self._add_target(f"{actual_key}.{name}", tensor)
            self._adapter_tensors[f"{actual_key}.{name}"] = path
            self._tensors.setdefault(f"{key}.{name}", Destination(path))

    def _key_in_source(self, model_name: str) -> str:
        """Return the key for a name of a source, which may or may not have wrappers."""
        key = _key_of(model_name)
        while self._strips_data_parallel and key.startswith(f"{_DATA_PARALLEL_KEY}."):
            key = key.removeprefix(_DATA_PARALLEL_KEY)
        if key in self._adapter_tensors:
            return key
        for part in self._peft_parts:
            while part in key:
                key = key.replace(part, ".")
        return key

    def rename_unwrapped(self, rename: Callable[[str], str | None], name: str) -> str | None:
        """Apply a model's own `rename` to a source's name. It knows no wrappers or adapters."""
        key = self._key_in_source(name)
        return name if key in self._adapter_tensors else rename(key.removeprefix("."))

    def _add_target(self, key: str, target: Target) -> str:
        """Add a target unless it is known already, and return its path."""
        path = self._path_by_id.setdefault(id(target), key.removeprefix("."))
        if path in self.targets:
            self.shared_paths.add(path)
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
                path = self._add_target(key, tensor)
                self._tensors[key] = Destination(path)
                if name.removesuffix(BIAS_ENDING) in PROJECTIONS_OF_STACK and tensor.ndim > 1:
                    self.stack_layouts[path] = StackLayout.of(module)
                if name in ("weight", "bias") and (split := row_split_of(module)):
                    self.row_splits[path] = split

    def _add_layer(self, layer_key: str, layer: LayerStorage, fused: FusedNames) -> None:
        path = self._add_target(layer_key, layer)
        description = layer.describe_weights(layer_key.removeprefix("."), fused)
        self.checklist_makers[path] = description.make_checklist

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
        keys = {name: self._key_in_source(renamed) for name, renamed in model_names.items()}
        # The version tells a layer's state dict from an exporter's tensors.
        state_dict_keys = {parent_of(key) for key in keys.values() if key.endswith(_VERSION_SUFFIX)}
        destinations = {}
        for name, key in keys.items():
            destination = self._find_destination(key, state_dict_keys)
            if destination is not None:
                destinations[name] = destination
        self._add_quantized_tensors(keys, destinations)
        self._add_single_experts(keys, destinations)
        copies = []
        for parameter_path, weights in self.tied_layers.items():
            for weight in weights:
                parameter, is_one_way = Destination(parameter_path), weight in self.one_way_ties
                copies += _tie(weight, parameter, destinations, is_one_way=is_one_way)
        return [*destinations.items(), *copies]

    def find_likely_destination(self, model_name: str) -> Destination | None:
        """Return where a name goes, unless other names of the source show it to be otherwise.

        They can, for a layer's own state dict, a tied layer, and a plain tensor that is stored
        quantized.
        """
        return self._find_destination(self._key_in_source(model_name), state_dict_keys=())

    def may_have_destination(self, model_name: str) -> bool:
        """Whether other names of the source could give a destination to one that has none."""
        key = self._key_in_source(model_name)
        module_key, suffix = _split_suffix(key)
        if parent_of(key) in self._state_dicts:
            return True
        if suffix and self._find_plain_weight(module_key) is not None:
            return True
        match = _ONE_EXPERT.fullmatch(module_key)
        return match is not None and any(
            f"{match['group']}.{stack}" in self._tensors for stack in PROJECTIONS_OF_STACK
        )

    def _add_quantized_tensors(
        self, keys: Mapping[str, str], destinations: dict[str, Destination]
    ) -> None:
        """Send all tensors of a quantized weight to the plain tensor that is to hold its values."""
        paths: dict[str, str] = {}
        for name, key in keys.items():
            if name not in destinations and key.endswith(_WEIGHT_SCALES):
                module_key, _ = _split_suffix(key)
                if (path := self._find_plain_weight(module_key)) is not None:
                    paths[module_key] = path
        if not paths:
            return
        for name, key in keys.items():
            # A stack of experts is a parameter, so its values have no suffix.
            module_key, suffix = (key, _WEIGHT_SUFFIX) if key in paths else _split_suffix(key)
            is_free = name not in destinations or suffix == _WEIGHT_SUFFIX
            if module_key in paths and suffix != ".bias" and is_free:
                destinations[name] = Destination(paths[module_key], WHOLE_LAYER, suffix)

    def _add_single_experts(
        self, keys: Mapping[str, str], destinations: dict[str, Destination]
    ) -> None:
        """Send experts that are stored one by one to their plain stack, if it gets nothing else."""
        unfilled = self.stack_layouts.keys() - {each.path for each in destinations.values()}
        if not unfilled:
            return
        for name, key in keys.items():
            module_key, suffix = _split_suffix(key)
            match = _ONE_EXPERT.fullmatch(module_key)
            if name in destinations or match is None or not suffix.startswith("."):
                continue
            part = Part(leaf_of(module_key), int(match["expert"]))
            ending = BIAS_ENDING if suffix == ".bias" else ""
            for stack, projections in PROJECTIONS_OF_STACK.items():
                found = self._tensors.get(f"{match['group']}.{stack}{ending}")
                if found is not None and found.path in unfilled and part.name in projections:
                    destinations[name] = Destination(found.path, part, suffix)

    def _find_plain_weight(self, module_key: str) -> str | None:
        """Return the path of a module's matrix, or of the stack of matrices that has this key."""
        for key, min_ndim in ((module_key + _WEIGHT_SUFFIX, 2), (module_key, 3)):
            found = self._tensors.get(key)
            target = None if found is None else self.targets[found.path]
            if found is not None and isinstance(target, Tensor) and target.ndim >= min_ndim:
                return found.path
        return None

    def _find_destination(self, key: str, state_dict_keys: Collection[str]) -> Destination | None:
        if key in self._adapter_tensors:
            return Destination(self._adapter_tensors[key])
        if key in self._tensors:
            return self._tensors[key]
        owner, _, leaf = key.rpartition(".")
        if owner in state_dict_keys and owner in self._state_dicts:
            return Destination(self._state_dicts[owner], STATE_DICT, leaf)

        module_key, suffix = _split_suffix(key)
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
        key = self._key_in_source(model_name)
        return key in self._non_persistent_keys or _OPTIONAL.search(key) is not None


def _tie(
    weight: Destination,
    parameter: Destination,
    destinations: dict[str, Destination],
    *,
    is_one_way: bool,
) -> list[tuple[str, Destination]]:
    """Send both names of a tied weight to the parameter, and return what the layer gets.

    Nothing is tied if the source has the layer in a quantized form of its own. A one-way tie
    gives way to a dense weight too.
    """
    path = weight.path
    bias = weight._replace(suffix=".bias")
    if any(each.path == path and each not in (weight, bias) for each in destinations.values()):
        return []
    quantized = [
        (name, Destination(path, TIED_TABLE, each.suffix))
        for name, each in destinations.items()
        if each.path == parameter.path and each.suffix
    ]
    if quantized:
        return [] if weight in destinations.values() else quantized
    if is_one_way and weight in destinations.values():
        return []
    names = [name for name, each in destinations.items() if each in (weight, parameter)]
    for name in names:
        destinations[name] = parameter
    # Staging the parameter checks that all of its names hold the same values.
    return [(name, weight) for name in names[:1]]


def _split_suffix(key: str) -> tuple[str, str]:
    """Return the key of a tensor's module, and the rest, which is empty if it is no known one."""
    suffix = key[key.rfind(".") :]
    if suffix not in _SUFFIXES:
        suffix = next((known for known in _SUFFIXES if key.endswith(known)), "")
    return key.removesuffix(suffix), suffix


def _key_of(name: str) -> str:
    if not name:
        return ""
    key = f".{name}"
    # Few names have a wrapper, and this test is much faster than the regex.
    return _WRAPPERS.sub("", key) if "._" in key else key
