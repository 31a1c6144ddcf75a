"""The folder of compiled binaries.

`<folder>/v1/<key>/` holds one binary: the cubin, Triton's metadata and `SHA256.json`. No file
names a path, so the folder can be moved. An entry that fails its checksums is a miss.
"""

import hashlib
import json
import os
import shutil
import threading
import uuid
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

_LAYOUT = "v1"
_CHECKSUMS = "SHA256.json"


def cache_folder(chosen: str | os.PathLike[str] | None = None) -> Path:
    """Return `chosen`, else `GLOWPLUG_CACHE_DIR`, else `glowplug` in the XDG cache folder."""
    base = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    name = chosen or os.environ.get("GLOWPLUG_CACHE_DIR") or os.path.join(base, "glowplug")
    folder = Path(os.path.abspath(os.path.expanduser(name)))
    if os.path.isfile(folder):
        raise ValueError(f"the cache folder {folder} is a file")
    return folder


def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


class Entry:
    """Triton's cache manager for one compile. Intermediate code stays in a temporary folder."""

    def __init__(self, folder: Path, staging: Path) -> None:
        self._folder = folder
        self._staging = staging
        self.key = ""
        self.compiled = False

    @property
    def _path(self) -> Path:
        return self._folder / _LAYOUT / self.key

    def get_file(self, filename: str) -> str:
        return str(self._staging / filename)

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        (self._staging / filename).write_bytes(data if type(data) is bytes else str(data).encode())
        return self.get_file(filename)

    def get_group(self, filename: str) -> dict[str, str] | None:
        files = {name: self._path / name for name in _kept_files(filename)}
        try:
            recorded = json.loads((self._path / _CHECKSUMS).read_bytes())
            intact = recorded == {name: digest(path) for name, path in files.items()}
        except (OSError, ValueError):
            return None
        return {name: str(path) for name, path in files.items()} if intact else None

    def put_group(self, filename: str, group: dict[str, str]) -> None:
        self.compiled = True
        draft = self._path.with_name(f".{uuid.uuid4().hex}")
        try:
            draft.mkdir(parents=True)
            for name in _kept_files(filename):
                shutil.copyfile(group[name], draft / name)
            checksums = {name: digest(Path(group[name])) for name in _kept_files(filename)}
            (draft / _CHECKSUMS).write_text(json.dumps(checksums))
            self._publish(draft, filename)
        except OSError as error:
            warn_unwritable(self._folder, error)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def _publish(self, draft: Path, filename: str) -> None:
        from filelock import FileLock

        # Other processes may be reading a sound entry, so only a damaged one is ever replaced.
        with FileLock(self._path.with_name(".lock")):
            if self.get_group(filename) is None:
                shutil.rmtree(self._path, ignore_errors=True)
                draft.rename(self._path)


def _kept_files(metadata_name: str) -> tuple[str, str]:
    return metadata_name, metadata_name.removesuffix(".json") + ".cubin"


_warned: dict[Path, object] = {}


def warn_unwritable(folder: Path, error: OSError) -> None:
    first = object()
    if _warned.setdefault(folder, first) is first:
        warnings.warn(
            f"cannot write the cache at {folder} ({error.strerror}); "
            "binaries will be compiled again at the next start",
            RuntimeWarning,
            stacklevel=2,
        )


class _Uncached:
    """Triton's cache manager for host code that is built, loaded and thrown away."""

    def __init__(self, staging: Path) -> None:
        self._staging = staging
        self.key = ""

    def get_file(self, filename: str) -> None:
        return None

    def put(self, data: bytes, filename: str, binary: bool = True) -> str:
        # The loader knows a library by its path, so each needs its own.
        path = self._staging / uuid.uuid4().hex / filename
        path.parent.mkdir()
        path.write_bytes(data)
        return str(path)


class _Router:
    """Triton has one cache setting per process. This sends only our own compiles to our folder."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: dict[int, Entry | _Uncached] = {}
        self._previous: Callable[..., Any] | None = None
        self._saved: dict[str, Any] = {}

    def __call__(self, key: str, **purpose: bool) -> Any:
        from triton.runtime.cache import FileCacheManager

        entry = self._entries.get(threading.get_ident())
        if entry is None or purpose:
            return (self._previous or FileCacheManager)(key, **purpose)
        entry.key = key
        return entry

    def is_routing(self) -> bool:
        return threading.get_ident() in self._entries

    @contextmanager
    def route(self, entry: Entry | _Uncached) -> Iterator[None]:
        from triton import knobs

        # Assigning to a knob can also set its environment variable, so go around the descriptor.
        settings = vars(knobs.cache)
        with self._lock:
            if not self._entries:
                self._saved = {k: v for k, v in settings.items() if k == "manager_class"}
                self._previous = knobs.cache.manager_class
                settings["manager_class"] = self
            self._entries[threading.get_ident()] = entry
        try:
            yield
        finally:
            with self._lock:
                del self._entries[threading.get_ident()]
                if not self._entries and settings.get("manager_class") is self:
                    del settings["manager_class"]
                    settings.update(self._saved)


_router = _Router()


def is_our_compile() -> bool:
    """Whether this thread is inside `cached_in`."""
    return _router.is_routing()


def load_with_host_code(load: Callable[[], object]) -> None:
    """Run `load`, for which Triton builds C modules in its own cache, even if that is read-only."""
    from triton import knobs

    try:
        load()
    except OSError as error:
        with TemporaryDirectory(prefix="glowplug-") as name, _router.route(_Uncached(Path(name))):
            load()
        warn_unwritable(Path(knobs.cache.dir), error)


@contextmanager
def cached_in(folder: Path) -> Iterator[Entry]:
    """Make this thread's next `triton.compile` read and write `folder`."""
    with TemporaryDirectory(prefix="glowplug-") as staging:
        entry = Entry(folder, Path(staging))
        with _router.route(entry):
            yield entry
