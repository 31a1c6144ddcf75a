"""The registered back ends, in order of preference, and the plugins that bring more."""

import logging
import re
import sys
import threading
from collections.abc import Callable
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
_lock = threading.Lock()
# The names that entry points have claimed, whether or not they loaded.
_plugin_names: set[str] = set()
_plugins_loaded = False
# Each is called with the name of a plugin that has just been added.
plugin_listeners: list[Callable[[str], None]] = []


class _ThreadState(threading.local):
    loading_plugins = False


_this_thread = _ThreadState()


def add(name: str, backend: Backend, before: str | None = None) -> None:
    """Put a back end in the order of preference. `glowplug.register_backend` says how."""
    _check(name, backend)
    before = backend.before if before is None else before
    if before is not None and before not in _backends:
        _load_plugins()
    with _lock:
        if name in _backends and name not in _plugin_names:
            raise ValueError(f"a back end named {name} is already registered")
        _insert(name, backend, before)
        _plugin_names.discard(name)


def add_last(backend: Backend) -> str:
    """Put a back end behind the last resort, under an unused name, and return that."""
    stem = re.sub(r"\W", "_", type(backend).__name__, flags=re.ASCII)[:50]
    _check(stem, backend)
    _load_plugins()
    with _lock:
        name = stem
        while name in _backends:
            name += "_"
        _insert(name, backend, before=None)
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


def _insert(name: str, backend: Backend, before: str | None) -> None:
    """Put the back end before another, or last. It replaces one of the same name."""
    global _backends
    names = [other for other in _backends if other != name]
    if before is not None and before not in names:
        raise ValueError(f"cannot put {name} before {before!r:.70}; choose from {', '.join(names)}")
    names.insert(len(names) if before is None else names.index(before), name)
    backends = {**_backends, name: backend}
    _backends = {other: backends[other] for other in names}


def remove(name: str) -> None:
    global _backends
    _load_plugins()
    with _lock:
        if name not in _backends:
            raise ValueError(f"no back end named {name!r:.70} is registered")
        _backends = {other: backend for other, backend in _backends.items() if other != name}
        _plugin_names.discard(name)


def registered() -> dict[str, Backend]:
    """Return the back ends by name, the preferred one first."""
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
    """Add the installed packages' back ends. This waits for first use, to keep the import quick.

    No lock is held while a plugin is imported: another thread may be importing it too, and waiting
    to register it. So several threads may come through here, and the first to add a name wins.
    """
    global _plugins_loaded
    # Importing a plugin may register a back end or make a layer, and so lead back here.
    if _plugins_loaded or _this_thread.loading_plugins:
        return
    _this_thread.loading_plugins = True
    try:
        found = metadata.entry_points(group=ENTRY_POINT_GROUP)
        plugins = {plugin.name: plugin for plugin in sorted(found, key=lambda each: each.name)}
        untried = dict(plugins)
        while untried:
            _load_plugin(next(iter(untried)), untried)
        _plugins_loaded = all(name in _backends or name == AUTO for name in plugins)
    finally:
        _this_thread.loading_plugins = False


def _load_plugin(name: str, untried: dict[str, metadata.EntryPoint]) -> None:
    """Take one plugin out of `untried`, and add its back end or the reason that it has none."""
    plugin = untried.pop(name)
    if name in _backends or name == AUTO:
        return
    try:
        loaded = plugin.load()
        backend = loaded() if isinstance(loaded, type) else loaded
        _check(name, backend)
        if backend.before in untried:
            _load_plugin(backend.before, untried)
        _add_plugin(name, backend, backend.before)
    except (Exception, SystemExit) as error:
        if _is_being_imported(plugin):
            # The plugin's own import has led here. It is tried again at the next use.
            return
        cause = f"{type(error).__name__}: {error}"
        reason = printable(f"its plugin {plugin.value} failed to load: {cause:.300}")
        logger.warning("the back end %s is unusable: %s", printable(name), reason)
        # First in the order, so that every selection shows the reason.
        _add_plugin(name, _Unusable(reason), before=next(iter(_backends)))
    for listener in plugin_listeners:
        listener(name)


def _add_plugin(name: str, backend: Backend, before: str | None) -> None:
    with _lock:
        # Importing the plugin may have registered it.
        if name not in _backends:
            _insert(name, backend, before)
            _plugin_names.add(name)


def _is_being_imported(plugin: metadata.EntryPoint) -> bool:
    """Whether the plugin's module has begun to run and not ended. Python has no public test."""
    module_spec = getattr(sys.modules.get(plugin.module), "__spec__", None)
    return getattr(module_spec, "_initializing", False)
