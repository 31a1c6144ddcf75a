"""Which layer or tensor of a model each name of a checkpoint belongs to."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from glowplug.checkpoints.tensors import SUFFIXES
from glowplug.layers import Linear, MoE, PagedAttention
from glowplug.layers.stateful import StatefulLayer

FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
# The part that stands for a layer's own state dict.
STATE = "state dict"
_EXPERT_PARTS = {
    name: role
    for role, number in (("gate", "w1"), ("up", "w3"), ("down", "w2"), ("gate_up", "w13"))
    for name in (role, f"{role}_proj", number)
}
_ATTENTION_NAMES = {
    "k_proj.k_scale": "k_scale",
    "v_proj.v_scale": "v_scale",
    **{name: name for name in ("k_scale", "v_scale", "kv_scale", "sinks")},
}
_SUFFIXES = dict.fromkeys(sorted((*SUFFIXES, ".bias"), key=len, reverse=True))
_ONE_EXPERT = re.compile(r"(.*)\.([0-9]{1,9})\.(\w+)", re.DOTALL)
_WRAPPERS = re.compile(r"\.(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)(?=\.|$)")
# Exporters write these, and nothing here uses them.
_UNUSED = re.compile(r"\.(rotary_emb\.inv_freq|(k|v|kv|q|prob)_(scale|zero_point))$")

Target = StatefulLayer | Tensor


class Slot(NamedTuple):
    """One module of a checkpoint within a layer. Without `part` it is all of the layer."""

    part: str = ""
    expert: int | None = None


class Route(NamedTuple):
    """`suffix` tells the tensors of one module apart, as `.weight` from `.weight_scale`."""

    path: str
    slot: Slot = Slot()
    suffix: str = ""


def _key(name: str) -> str:
    """Keys start with a dot, so that the root module needs no special case."""
    key = f".{name}" if name else ""
    return _WRAPPERS.sub("", key) if "._" in key else key


def join(*names: object) -> str:
    return ".".join(str(name) for name in names if name not in ("", None))


class Directory:
    """targets: by path, each Glowplug layer and each other tensor of the model's state.

    fills_meta: buffers on the meta device need values too, even if no state dict holds them.
    """

    def __init__(
        self, model: nn.Module, fused: Mapping[str, Sequence[str]], fills_meta: bool
    ) -> None:
        self.fused = fused
        self.targets: dict[str, Target] = {}
        self.parts: dict[str, Sequence[str]] = {}
        self._paths: dict[int, str] = {}
        self._tensors: dict[str, Route] = {}
        self._modules: dict[str, tuple[str, Slot]] = {}
        self._experts: dict[str, str] = {}
        self._products: dict[str, tuple[str, Slot] | None] = {}
        self._transient: set[str] = set()
        for name, module in model.named_modules(remove_duplicate=False):
            key, own = _key(name), getattr(module, "packed_names", ())
            for leaf, tensor in (*module._parameters.items(), *module._buffers.items()):
                empty = fills_meta and tensor is not None and tensor.is_meta and tensor.numel()
                if leaf in module._non_persistent_buffers_set and not empty:
                    self._transient.add(f"{key}.{leaf}")
                elif tensor is not None and leaf not in own:
                    self._tensors[f"{key}.{leaf}"] = Route(self._add(f"{key}.{leaf}", tensor))
            if isinstance(module, StatefulLayer):
                self._add_layer(key, module, fused)

    def _add(self, key: str, target: Target) -> str:
        """Tied weights go by their first path."""
        path = self._paths.setdefault(id(target), key[1:])
        self.targets[path] = target
        return path

    def _add_layer(
        self, key: str, layer: StatefulLayer, fused: Mapping[str, Sequence[str]]
    ) -> None:
        path, (parent, _, leaf) = self._add(key, layer), key.rpartition(".")
        if isinstance(layer, PagedAttention):
            for name, part in _ATTENTION_NAMES.items():
                self._tensors[f"{key}.{name}"] = Route(path, Slot(part))
                self._tensors.setdefault(f"{parent}.{name}", Route(path, Slot(part)))
            self._tensors[f"{key}.glowplug_version"] = Route(path, Slot(STATE))
        elif isinstance(layer, MoE):
            self._experts[key] = path
            self._experts.setdefault(
                parent if parent.endswith(".experts") else f"{key}.experts", path
            )
        elif isinstance(layer, Linear):
            self._modules[key] = path, Slot()
            self.parts.setdefault(path, fused.get(leaf, ()))
            for part in fused.get(leaf, ()):
                self._modules.setdefault(f"{parent}.{part}", (path, Slot(part)))

    def routes(self, names: Mapping[str, str]) -> dict[str, Route]:
        """Take the source's names and what the model calls them. Leave out the unknown ones."""
        keys = {name: _key(renamed) for name, renamed in names.items()}
        split = (key.rpartition(".") for key in keys.values())
        stored = {owner for owner, _, leaf in split if leaf == "glowplug_version"}
        found = ((name, self._route(key, stored)) for name, key in keys.items())
        return {name: route for name, route in found if route}

    def _route(self, key: str, stored: set[str]) -> Route | None:
        if key in self._tensors:
            return self._tensors[key]
        owner, _, leaf = key.rpartition(".")
        if owner in stored and (owner in self._modules or owner in self._experts):
            path = self._experts[owner] if owner in self._experts else self._modules[owner][0]
            return Route(path, Slot(STATE), leaf)
        if (suffix := f".{leaf}") not in _SUFFIXES:
            suffix = next((suffix for suffix in _SUFFIXES if key.endswith(suffix)), "")
        module = key.removesuffix(suffix)
        if suffix.startswith(".") and module in self._modules:
            return Route(*self._modules[module], suffix)
        if module not in self._products:
            self._products[module] = self._find_product(module)
        return Route(*found, suffix) if (found := self._products[module]) else None

    def _find_product(self, module: str) -> tuple[str, Slot] | None:
        (owner, _, leaf), expert = module.rpartition("."), None
        if owner not in self._experts and (match := _ONE_EXPERT.fullmatch(module)):
            owner, expert = match[1], int(match[2])
        if owner in self._experts and leaf in _EXPERT_PARTS:
            return self._experts[owner], Slot(_EXPERT_PARTS[leaf], expert)
        return None

    def is_unused(self, name: str) -> bool:
        return _key(name) in self._transient or bool(_UNUSED.search(_key(name)))
