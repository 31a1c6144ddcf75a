"""The back ends. Each is a package with one function, `plan(spec, runtime)`; see `protocol`."""

import importlib
from typing import cast

from glowplug.backends.base import Backend

# In order of preference.
BACKENDS = ("b12x", "triton", "torch")


def backend_names() -> tuple[str, ...]:
    return BACKENDS


def get_backend(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"{__name__}.{name}"))
