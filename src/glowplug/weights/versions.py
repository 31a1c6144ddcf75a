"""Count the reloads that have written to a model, whichever manager made them.

Each reloaded model has a `_ReloadCount`, and all of its modules point to it. A model's version is
the sum of the counts that its modules point to. So neither a reload nor a look at the version
visits any other model.
"""

import itertools
import threading
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from torch import nn


@dataclass(eq=False)
class _ReloadCount:
    value: int = 0


@dataclass
class _Version:
    """A model's version, and what it was worked out from.

    Attributes:
        own: The reloads of the model itself.
        counts: Those of every model that has shared a module with it, and its own.
        earlier: The reloads from before the model's version was first asked for.
        value: The version.
        as_of: The latest reload in the process that `value` takes into account.
    """

    own: _ReloadCount = field(default_factory=_ReloadCount)
    counts: set[_ReloadCount] = field(default_factory=set)
    earlier: int = 0
    value: int = 0
    as_of: int = 0


_versions: "WeakKeyDictionary[nn.Module, _Version]" = WeakKeyDictionary()
_counts_of_module: "WeakKeyDictionary[nn.Module, set[_ReloadCount]]" = WeakKeyDictionary()
_lock = threading.Lock()
_reload_numbers = itertools.count(1)
_latest_reload = 0


def weights_version(model: nn.Module) -> int:
    """Return how many reloads have written to any module of `model` since this was first asked.

    It is quick enough for each decode step: it walks the model only once after each reload.
    """
    version = _versions.get(model)
    if version is None or version.as_of != _latest_reload:
        with _lock:
            version = _refresh(model)
    return version.value


def count_reload(model: nn.Module) -> None:
    """Raise the version of `model`, and of every model that shares a module with it."""
    global _latest_reload
    with _lock:
        own_count = _refresh(model).own
        for module in model.modules():
            _counts_of_module.setdefault(module, set()).add(own_count)
        own_count.value += 1
        _latest_reload = next(_reload_numbers)


def _refresh(model: nn.Module) -> _Version:
    version = _versions.get(model)
    is_new = version is None
    if version is None:
        version = _Version()
    for module in model.modules():
        version.counts.update(_counts_of_module.get(module, ()))
    total = sum(count.value for count in version.counts)
    if is_new:
        version.earlier = total
    version.value = total - version.earlier
    version.as_of = _latest_reload
    _versions[model] = version
    return version
