"""Where a module sits in a model, and how to put a layer there in its stead."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from torch import nn

from glowplug.layers.storage import join_names

# The tables in which torch keeps the hooks that run around a call.
_CALL_HOOK_TABLES = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_backward_pre_hooks",
    "_backward_hooks",
    "_is_full_backward_hook",
)


class Place(NamedTuple):
    """One place of a module. A module that the model shares has several.

    Attributes:
        path: The module's dotted path.
        ancestors: The modules around it, from the model to its parent. The model has none.
    """

    path: str
    ancestors: tuple[nn.Module, ...]

    @classmethod
    def at(cls, model: nn.Module, path: str) -> "Place":
        ancestors = [model]
        for name in path.split(".")[:-1]:
            ancestors.append(ancestors[-1].get_submodule(name))
        return cls(path, tuple(ancestors))

    @property
    def names(self) -> list[str]:
        """For each of the ancestors, the name of the next module within it."""
        return self.path.split(".") if self.path else []

    def get(self) -> nn.Module:
        return self.ancestors[-1].get_submodule(self.names[-1])

    def put(self, module: nn.Module) -> None:
        self.ancestors[-1]._modules[self.names[-1]] = module


def find_places(
    model: nn.Module, is_wanted: Callable[[nn.Module], bool]
) -> dict[nn.Module, list[Place]]:
    """Return all places of each wanted module. A wanted module is not searched for more."""
    found: dict[nn.Module, list[Place]] = {}
    for module, place in _walk(model, Place("", ()), is_wanted):
        found.setdefault(module, []).append(place)
    return found


def _walk(
    module: nn.Module, place: Place, is_wanted: Callable[[nn.Module], bool]
) -> Iterator[tuple[nn.Module, Place]]:
    if is_wanted(module):
        yield module, place
        return
    ancestors = (*place.ancestors, module)
    for name, child in module._modules.items():
        if child is not None and child not in ancestors:
            yield from _walk(child, Place(join_names(place.path, name), ancestors), is_wanted)


class HiddenModule(nn.Module):
    """Holds the place of a module that other code must not see."""


@contextmanager
def hidden(places: Mapping[nn.Module, Sequence[Place]]) -> Iterator[None]:
    """Take modules out of their model for a while."""
    try:
        for module_places in places.values():
            for place in module_places:
                place.put(HiddenModule())
        yield
    finally:
        for module, module_places in places.items():
            for place in module_places:
                place.put(module)


def hand_over(dense: nn.Module, layer: nn.Module) -> None:
    """Give `layer` the hooks, the mode and the user's attributes of the module that it replaces."""
    attributes = vars(layer)
    # The tables themselves, so that the handles of the hooks can still remove them.
    for name in _CALL_HOOK_TABLES:
        attributes[name] = vars(dense)[name]
    layer.training = dense.training
    for name, value in vars(dense).items():
        if not name.startswith("_") and not hasattr(layer, name):
            attributes[name] = value


def become(dense: nn.Module, layer: nn.Module) -> None:
    """Turn the object `dense` into `layer`, for a module that has no parent to hold a new one."""
    state = layer.__getstate__()
    vars(dense).clear()
    dense.__class__ = type(layer)
    dense.__setstate__(state)
