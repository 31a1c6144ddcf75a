"""The registered back ends, in order of preference, and the plugins that bring more."""

import logging
import re
import threading
from importlib import metadata
from pathlib import Path

from glowplug._util.text import printable
from glowplug.backends.base import Backend, Plan, Refusal
from glowplug.cache.contents import Cache
from glowplug.jit.runtime import Runtime
from glowplug.jit.store import TritonStore
from glowplug.ops import Spec

logger = logging.getLogger(__name__)

ENTRY_POINT_GROUP = "glowplug.backends"
# What a layer asks for to have all back ends tried in order.
AUTO = "auto"
_NAME_PATTERN = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}"

# Replaced at each change, never changed in place, so that readers need no lock.
_backends: dict[str, Backend] = {}
# Re-entrant, since importing a plugin may register a back end or make a layer.
_lock = threading.RLock()
_plugins_loading = False
_plugins_loaded = False


def add(name: str, backend: Backend, before: str | None = None) -> None:
    """Put a back end in the order of preference. `glowplug.register_backend` says how."""
    _check(name, backend)
    before = backend.before if before is None else before
    with _lock:
        if before is not None and before not in _backends:
            _load_plugins()
        if name in _backends:
            raise ValueError(f"a back end named {name} is already registered")
        if before is not None and before not in _backends:
            known = ", ".join(_backends)
            raise ValueError(f"cannot put {name} before {before!r:.70}; choose from {known}")
        _insert(name, backend, len(_backends) if before is None else list(_backends).index(before))


def add_last(backend: Backend) -> str:
    """Put a back end behind the last resort, under an unused name, and return that."""
    stem = re.sub(r"\W", "_", type(backend).__name__, flags=re.ASCII)[:50]
    with _lock:
        name = stem
        while name in registered():
            name += "_"
        _check(name, backend)
        _insert(name, backend, len(_backends))
    return name


def _check(name: object, backend: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"a back end's name must be a string, got {type(name).__name__}")
    if name == AUTO or not re.fullmatch(_NAME_PATTERN, name):
        raise ValueError(
            f"a back end's name must be up to 64 letters, digits, '_', '.' or '-', and not "
            f'"{AUTO}"; got {name!r:.70}'
        )
    if not isinstance(backend, Backend):
        raise TypeError(
            f"the back end {name} must be an instance of glowplug.extend.Backend, "
            f"got {backend!r:.70}"
        )
    _check_store(name, backend)


def _check_store(name: str, backend: Backend) -> None:
    store = backend.store_type
    if store is None:
        return
    if not re.fullmatch(_NAME_PATTERN, store.prefix):
        raise ValueError(f"the store of {name} needs a folder name as prefix: {store.prefix!r:.70}")
    for other in (TritonStore, *(each.store_type for each in _backends.values())):
        if other is not None and other is not store and other.prefix == store.prefix:
            raise ValueError(f"the store of {name} has the prefix of {other.backend}'s")


def _insert(name: str, backend: Backend, position: int) -> None:
    global _backends
    ordered = list(_backends.items())
    ordered.insert(position, (name, backend))
    _backends = dict(ordered)


def remove(name: str) -> None:
    global _backends
    with _lock:
        if name not in registered():
            raise ValueError(f"no back end named {name!r:.70} is registered")
        _backends = {other: backend for other, backend in _backends.items() if other != name}


def registered() -> dict[str, Backend]:
    """Return the back ends by name, the preferred one first."""
    if not _plugins_loaded:
        _load_plugins()
    return _backends


def backend_names() -> tuple[str, ...]:
    return tuple(registered())


def get_backend(name: str) -> Backend:
    """Return the back end of this name. One that has been unregistered refuses everything."""
    backend = registered().get(name)
    return _Unusable(f"{name} is not registered") if backend is None else backend


def open_cache(folder: Path) -> Cache:
    """Return the cache in `folder`, with Triton's store and that of each back end."""
    store_types = [TritonStore, *(backend.store_type for backend in registered().values())]
    return Cache(folder, [kind(folder) for kind in store_types if kind is not None])


class _Unusable(Backend):
    """Holds the place of a back end that could not be loaded, so that selection can say why."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def plan(self, spec: Spec, runtime: Runtime | None) -> Plan:
        raise Refusal(self._reason)


def _load_plugins() -> None:
    """Add the installed packages' back ends. This waits for first use, to keep the import quick."""
    global _plugins_loading, _plugins_loaded
    with _lock:
        if _plugins_loading or _plugins_loaded:
            return
        _plugins_loading = True
        try:
            found = metadata.entry_points(group=ENTRY_POINT_GROUP)
            for entry_point in sorted(found, key=lambda each: each.name):
                _load_plugin(entry_point)
            _plugins_loaded = True
        finally:
            _plugins_loading = False


def _load_plugin(entry_point: metadata.EntryPoint) -> None:
    name = entry_point.name
    if name in _backends:
        logger.info("the plugin %s is not loaded: %s is already registered", entry_point, name)
        return
    try:
        loaded = entry_point.load()
        # Importing the plugin may have registered it.
        if name not in _backends:
            add(name, loaded() if isinstance(loaded, type) else loaded)
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {error}"
        reason = printable(f"its plugin {entry_point.value} failed to load: {cause:.300}")
        logger.warning("the back end %s is unusable: %s", printable(name), reason)
        if name not in _backends and name != AUTO:
            # First in the order, so that every selection shows the reason.
            _insert(name, _Unusable(reason), position=0)
