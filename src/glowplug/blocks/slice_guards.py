"""Refuse what would need the whole weights of sliced blocks, before it has changed anything."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, TypeGuard

from torch import nn

from glowplug.backends.base import Plan
from glowplug.backends.layout import Layout
from glowplug.blocks.stand_in import SlicedWeight, refuse_use_of_slices
from glowplug.errors import NoBackendError
from glowplug.layers.weighted import WeightedLayer

# The method of a layer that repacks its buffers for a new plan.
_REPACK = "_prepare_buffers"


def add_guards(modules: Iterable[nn.Module]) -> None:
    """Guard the sliced blocks, and the modules within and around them."""
    for module in modules:
        module.register_load_state_dict_pre_hook(_refuse_loading)
        if _is_sliced_layer(module):
            vars(module)[_REPACK] = partial(_refuse_other_layout, module.packed_layout)


def remove_guards(module: nn.Module) -> None:
    vars(module).pop(_REPACK, None)
    hooks = module._load_state_dict_pre_hooks
    for key, hook in list(hooks.items()):
        if getattr(hook, "hook", None) is _refuse_loading:
            del hooks[key]


def _is_sliced_layer(module: nn.Module) -> TypeGuard[WeightedLayer[Any]]:
    if not isinstance(module, WeightedLayer):
        return False
    return any(isinstance(buffer, SlicedWeight) for buffer in module._buffers.values())


def _refuse_loading(module: nn.Module, state: Mapping[str, Any], prefix: str, *others: Any) -> None:
    """Other weights, such as an adapter's, may be loaded."""
    for path, submodule in module.named_modules():
        start = f"{prefix}{path}." if path else prefix
        names = [name for name, p in submodule._parameters.items() if isinstance(p, SlicedWeight)]
        if _is_sliced_layer(submodule):
            names += submodule.expected_state()
        if any(start + name in state for name in names):
            refuse_use_of_slices()


def _refuse_other_layout(layout: Layout, plan: Plan) -> None:
    """With an error of this type, a layer whose back end is withdrawn refuses its next call."""
    if plan.layout != layout:
        raise NoBackendError(
            f"{plan.spec} now has another back end, and cannot be repacked for it while each rank "
            "keeps only a slice. Call restore_blocks and then offload_blocks on all ranks"
        )
