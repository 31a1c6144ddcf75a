"""Convert modules that accelerate manages, and keep their packed weights offloaded.

accelerate leaves an offloaded parameter on the meta device, and has its values in the `weights_map`
of a hook. It is imported only for a model that has such hooks.
"""

from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from glowplug._util.checks import resolve_device
from glowplug.conversion.places import Place
from glowplug.layers.base import Layer
from glowplug.layers.weighted import WeightedLayer


def accelerate_hooks(module: nn.Module) -> Iterator[Any]:
    """Yield the module's own hooks. accelerate joins several into one."""
    pending: list[Any] = [vars(module).get("_hf_hook")]
    while pending:
        hook = pending.pop(0)
        if hasattr(hook, "hooks"):
            pending += hook.hooks
        elif hook is not None:
            yield hook


def has_only_device_hooks(module: nn.Module) -> bool:
    """Whether all that stands around the class's `forward` are accelerate's hooks for devices."""
    original = vars(module).get("_old_forward", vars(module)["forward"])
    if getattr(original, "__func__", None) is not type(module).forward:
        return False
    return all(hasattr(hook, "weights_map") for hook in accelerate_hooks(module))


def check_not_offloaded_otherwise(model: nn.Module, *, will_move: bool) -> None:
    """Raise `ValueError` if another tool that moves the model's weights would not know the new."""
    for path, module in model.named_modules():
        name = path or "the model"
        if vars(module).get("weights_on_host"):
            raise ValueError(
                f"{name} is offloaded; call restore_blocks, convert, and offload again"
            )
        if "group_offloading" in getattr(vars(module).get("_diffusers_hook"), "hooks", ()):
            raise ValueError(
                f"{name} is under diffusers' group offload, which cannot move packed weights; "
                "convert the model without it, and use glowplug.blocks.offload_blocks"
            )
        for hook in accelerate_hooks(module):
            if will_move and getattr(hook, "execution_device", None) is not None:
                raise ValueError(f"accelerate decides where {name} runs, so device must be None")
            if _offloads(hook) and hook.place_submodules and hook.offload_buffers:
                raise ValueError(
                    f"accelerate offloads all buffers within {name}, and cannot move packed "
                    "weights; offload it with offload_buffers=False"
                )


def _offloads(hook: Any) -> bool:
    return bool(getattr(hook, "offload", False)) and hasattr(hook, "weights_map")


@dataclass(frozen=True)
class DenseWeights:
    """The parameters of a module that is to be converted, wherever their values are.

    Attributes:
        hook: The hook that offloads them, if one does. It may be an enclosing module's.
        prefix: What the hook's names for them start with.
    """

    module: nn.Module
    hook: Any = None
    prefix: str = ""

    @classmethod
    def of(cls, module: nn.Module, place: Place) -> "DenseWeights":
        for hook in filter(_offloads, accelerate_hooks(module)):
            return cls(module, hook)
        for depth, ancestor in enumerate(place.ancestors):
            for hook in filter(_offloads, accelerate_hooks(ancestor)):
                if hook.place_submodules:
                    return cls(module, hook, ".".join(place.names[depth:]) + ".")
        return cls(module)

    @property
    def device(self) -> torch.device:
        """Where the module runs."""
        if self.hook is not None:
            return resolve_device(self.hook.execution_device)
        for submodule in self.module.modules():
            for hook in filter(_offloads, accelerate_hooks(submodule)):
                return resolve_device(hook.execution_device)
        return next(self.module.parameters()).device

    def read(self, name: str) -> Tensor:
        parameter = self.module.get_parameter(name)
        if self.hook is None or not parameter.is_meta:
            return parameter.detach()
        return self.hook.weights_map[self.prefix + name].detach().to(parameter.dtype)

    def hand_over(self, layer: Layer, names: Iterable[str], hooks: Iterable[Any] = ()) -> None:
        """Offload `layer`, which now holds the parameters `names`, if they were offloaded.

        `hooks` are the module's own, if the layer takes its place. They move inputs and outputs.
        """
        if self.hook is not None:
            for name in names:
                self._forget(self.prefix + name)
            if isinstance(layer, WeightedLayer):
                from glowplug.conversion.offload_hook import offload_layer

                offload_layer(layer, layer.device)
        for hook in hooks:
            from accelerate.hooks import add_hook_to_module

            if hook is self.hook:
                continue
            add_hook_to_module(layer, hook, append=True)

    def _forget(self, name: str) -> None:
        # Removing the hook would otherwise try to put the dense parameter back.
        self.hook.original_devices.pop(name, None)
        weights, prefix = _table_of(self.hook)
        if isinstance(weights, dict):
            weights.pop(prefix + name, None)


def _table_of(hook: Any) -> tuple[Any, str]:
    """Return where a hook keeps weights in host memory, and what its names there start with."""
    weights = hook.weights_map
    prefix = getattr(weights, "prefix", "")
    weights = getattr(weights, "dataset", weights)
    return getattr(weights, "state_dict", weights), prefix


def copy_offload_tables(model: nn.Module) -> None:
    """Give the hooks their own dicts of weights. The user may have passed one in, and kept it."""
    copies: dict[int, tuple[Any, Any]] = {}
    for module in model.modules():
        for hook in filter(_offloads, accelerate_hooks(module)):
            holder, name = hook, "weights_map"
            for inner_name in ("dataset", "state_dict"):
                if hasattr(getattr(holder, name), inner_name):
                    holder, name = getattr(holder, name), inner_name
            table = getattr(holder, name)
            if not isinstance(table, dict):
                continue
            if id(table) not in copies:
                own_table = copy(table)
                # Holding the original keeps its id from being given to another.
                copies[id(table)] = copies[id(own_table)] = table, own_table
            setattr(holder, name, copies[id(table)][1])
