"""The contract by which `sleep` reaches what holds device memory for a model, such as its graphs.

Parameters and buffers need no holder: `sleep` finds those in the modules.
"""

from collections.abc import Iterable
from weakref import WeakKeyDictionary, WeakSet

from torch import nn


class MemoryHolder:
    """Has device memory of its own, or references to a model's tensors or to their addresses."""

    def check_can_sleep(self) -> None:
        """Raise if the memory is in use. Nothing has changed yet."""

    def release_memory(self) -> None:
        """Let go of it all, and of the model's tensors. This may be called twice in a row."""

    def restore_memory(self) -> None:
        """Make again what the next call should not wait for. The model's tensors are back."""


_holders: "WeakKeyDictionary[nn.Module, WeakSet[MemoryHolder]]" = WeakKeyDictionary()


def add_holder(module: nn.Module, holder: MemoryHolder) -> None:
    """Have `holder` called when a model that contains `module` sleeps. Neither is kept alive."""
    _holders.setdefault(module, WeakSet()).add(holder)


def remove_holder(module: nn.Module, holder: MemoryHolder) -> None:
    _holders[module].discard(holder)


def holders_of(modules: Iterable[nn.Module]) -> list[MemoryHolder]:
    """Return the holders of all the modules, each once."""
    found = [holder for module in modules for holder in _holders.get(module, ())]
    return list(dict.fromkeys(found))
