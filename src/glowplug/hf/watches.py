"""Notice changes to a model's modules.

A fused block or a CUDA graph stands in for modules without calling them. That is right only while
those modules are the ones that it was made from, and have gained no hooks.
"""

import gc
import operator
import weakref
from collections.abc import Callable, Collection
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedModel

_DICTS = (nn.ModuleDict, nn.ParameterDict)


class ModuleWatch:
    """Tells whether the modules under `root` are still as they were when the watch was made.

    It sees a forward hook or pre-hook, a child module, a parameter or an instance's own `forward`
    being added, removed or replaced. It does not look at buffers, or inside a tensor.

    `changed` runs at every step, so it loops in C, over the dicts in which the modules keep these
    things. A watch may be stored on `root`, or on a transformers model under it, without making a
    reference cycle. So a deleted model still frees its memory at once.

    With `hooks=False`, it leaves the hooks out. It does not look into the modules in `skipped`,
    but sees one of them being replaced.
    """

    def __init__(
        self, root: nn.Module, *, hooks: bool = True, skipped: Collection[nn.Module] = ()
    ) -> None:
        modules = [module for module in root.modules() if module not in skipped]
        # The watch may be stored on these, so it refers to them weakly.
        holders = [module for module in modules if module is root or _contains_a_model(module)]
        others = [module for module in modules if module not in holders]
        # Most modules of an adapted model are PEFT's dicts, in which only the entries can matter.
        module_dicts = [module for module in others if type(module) is nn.ModuleDict]
        parameter_dicts = [module for module in others if type(module) is nn.ParameterDict]
        modules = [module for module in modules if type(module) not in _DICTS]
        others = [module for module in others if type(module) not in _DICTS]
        self._holders = [_WeakSnapshot(module) for module in holders]

        hook_tables: list[dict[int, Any]] = []
        if hooks:
            hook_tables += [module._forward_hooks for module in modules]
            hook_tables += [module._forward_pre_hooks for module in modules]
        child_tables = [module._modules for module in (*others, *module_dicts)]
        parameter_tables = [module._parameters for module in (*modules, *parameter_dicts)]
        self._next_hook_id = RemovableHandle.next_id
        self._empty_hook_tables = [table for table in hook_tables if not table]
        self._empty_tables = [table for table in (*child_tables, *parameter_tables) if not table]
        self._tables = tuple(table for table in (*child_tables, *hook_tables) if table)
        self._parameter_tables = tuple(table for table in parameter_tables if table)
        # `get_referents` lists the values of many dicts in one call, far quicker than a loop.
        self._contents = gc.get_referents(*self._tables)
        self._parameters = gc.get_referents(*self._parameter_tables)

        attributes = [vars(module) for module in others]
        self._with_forward = [table for table in attributes if "forward" in table]
        self._forwards = [table["forward"] for table in self._with_forward]
        self._without_forward = [table for table in attributes if "forward" not in table]
        self._num_attributes = sum(map(len, self._without_forward))

    def changed(self) -> bool:
        if self._has_gained_a_hook() or any(self._empty_tables):
            return True
        if gc.get_referents(*self._tables) != self._contents:
            return True
        # `==` would compare the values of two tensors.
        if not _are_identical(gc.get_referents(*self._parameter_tables), self._parameters):
            return True
        if [table.get("forward") for table in self._with_forward] != self._forwards:
            return True
        return self._has_gained_a_forward() or any(map(_WeakSnapshot.changed, self._holders))

    def _has_gained_a_hook(self) -> bool:
        # torch numbers all hooks of the process, so nothing can be new until that number grows.
        next_hook_id = RemovableHandle.next_id
        if next_hook_id == self._next_hook_id:
            return False
        if any(self._empty_hook_tables):
            return True
        self._next_hook_id = next_hook_id
        return False

    def _has_gained_a_forward(self) -> bool:
        # Counting attributes takes half the time of searching them.
        num_attributes = sum(map(len, self._without_forward))
        if num_attributes == self._num_attributes:
            return False
        if any("forward" in table for table in self._without_forward):
            return True
        self._num_attributes = num_attributes
        return False


class ModulesAndConfigWatch:
    """A `ModuleWatch` that also sees a value in the model's config being set."""

    def __init__(self, root: Any, *, hooks: bool, skipped: Collection[nn.Module] = ()) -> None:
        self._modules = ModuleWatch(root, hooks=hooks, skipped=skipped)
        # A multimodal model's decoder reads a config of its own.
        configs = {id(each): each for each in (root.config, root.config.get_text_config())}
        self._configs = [vars(config) for config in configs.values()]
        self._configs_then = [dict(config) for config in self._configs]

    def changed(self) -> bool:
        return self._configs != self._configs_then or self._modules.changed()


class _WeakSnapshot:
    """The children and the `forward` of a module, from which the watch itself may be reached."""

    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)
        self._parts = [_weak_if_possible(part) for part in _children_and_forward(module)]

    def changed(self) -> bool:
        module = self._module()
        if module is None:
            return True
        return not _are_identical(_children_and_forward(module), [part() for part in self._parts])


def _children_and_forward(module: nn.Module) -> list[Any]:
    parts: list[Any] = list(module._modules.values())
    if "forward" in vars(module):
        parts.append(module.forward)
    return parts


def _weak_if_possible(value: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


def _contains_a_model(module: nn.Module) -> bool:
    return any(isinstance(inner, PreTrainedModel) for inner in module.modules())


def _are_identical(left: list[Any], right: list[Any]) -> bool:
    return len(left) == len(right) and all(map(operator.is_, left, right))
