from weakref import WeakSet

import pytest

from glowplug.backends import backend_names
from glowplug.extend import unregister_backend


@pytest.fixture(autouse=True)
def _only_our_back_ends_remain(monkeypatch):
    # Layers that other tests have left alive must not move to these back ends.
    monkeypatch.setattr("glowplug.layers.base._bound_layers", WeakSet())
    before = set(backend_names())
    yield
    for name in set(backend_names()) - before:
        unregister_backend(name)
