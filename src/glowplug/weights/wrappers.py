"""See a model as it was before PEFT wrapped it, without importing PEFT.

PEFT moves a layer to `<path>.base_layer`, and a whole model to `base_model.model`. Checkpoints
know both by their old paths.
"""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from torch import nn

from glowplug._util.modules import child_table
from glowplug.layers.storage import join_names

# What PEFT's wrappers add to the names in a state dict.
PEFT_NAME_PARTS = ("base_model.model", "base_layer", "original_module", "token_adapter")
# The children in which they keep what they wrap.
_WRAPPED_CHILDREN = ("base_layer", "original_module", "token_adapter", "base_model", "model")


class UnwrappedModule(NamedTuple):
    """One module of a model.

    Attributes:
        path: Its path without PEFT's wrappers.
        actual_path: Its path in `named_modules()`.
        module: The module.
        is_adapter: PEFT has added it. It is a wrapper, or part of an adapter.
    """

    path: str
    actual_path: str
    module: nn.Module
    is_adapter: bool


def unwrapped_modules(model: nn.Module) -> Iterator[UnwrappedModule]:
    """Yield every module, each before its children. A shared one comes under all of its paths."""
    pending = [UnwrappedModule("", "", model, is_adapter=False)]
    while pending:
        path, actual_path, module, in_adapter = pending.pop()
        wrapped_name = None if in_adapter else name_of_wrapped_child(module)
        is_adapter = in_adapter or wrapped_name is not None
        yield UnwrappedModule(path, actual_path, module, is_adapter)

        for name, child in reversed(child_table(module).items()):
            if child is None:
                continue
            child_path = f"{actual_path}.{name}" if actual_path else name
            if name == wrapped_name:
                pending.append(UnwrappedModule(path, child_path, child, is_adapter=False))
            else:
                own_path = child_path if path == actual_path else join_names(path, name)
                pending.append(UnwrappedModule(own_path, child_path, child, is_adapter))


def name_of_wrapped_child(module: nn.Module) -> str | None:
    module_class: type = type(module)
    if not _is_from_peft(module_class):
        return None
    children = child_table(module)
    return next((name for name in _WRAPPED_CHILDREN if children.get(name) is not None), None)


@cache
def _is_from_peft(module_class: type) -> bool:
    return any(base.__module__.startswith("peft.") for base in module_class.__mro__)
