"""Keep our compiles out of Triton's own cache, and leave everyone else's in it."""

import os
import shutil
import subprocess
import sysconfig
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from glowplug.cache.entries import warn_unwritable

_scratch_folders: set[str] = set()


@contextmanager
def scratch_folder() -> Iterator[Path]:
    # A `TemporaryDirectory` would also be deleted by a forked child as it exits.
    _scratch_folders.add(name := mkdtemp(prefix="glowplug-"))
    try:
        yield Path(name)
    finally:
        _scratch_folders.discard(name)
        shutil.rmtree(name, ignore_errors=True)


def abandon_compiles() -> None:
    """Tidy up for a process that will exit without waiting for its threads."""
    for name in list(_scratch_folders):
        shutil.rmtree(name, ignore_errors=True)


class _Uncached:
    """Triton's cache manager for what is built, loaded and thrown away."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, str] = {}

    def get_file(self, filename: str) -> str | None:
        return self._files.get(filename)

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        # The loader knows a library by its path, so each needs its own.
        path = self._folder / uuid.uuid4().hex / filename
        path.parent.mkdir()
        path.write_bytes(data if type(data) is bytes else str(data).encode())
        self._files[filename] = str(path)
        return str(path)

    def get_group(self, filename: str) -> None:
        return None

    def put_group(self, filename: str, group: dict[str, str]) -> None:
        pass


class _Router:
    """Triton has one cache setting per process. This applies ours to some threads only."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._folders: dict[int, Path] = {}
        self._previous: Callable[..., Any] | None = None
        self._saved: dict[str, Any] = {}

    def __call__(self, key: str, **purpose: bool) -> Any:
        from triton.runtime.cache import FileCacheManager

        folder = self._folders.get(threading.get_ident())
        if folder is None or purpose:
            return (self._previous or FileCacheManager)(key, **purpose)
        return _Uncached(folder)

    def forget_threads(self) -> None:
        """In a forked child, new threads may get the numbers of the parent's."""
        self._lock = threading.Lock()
        self._folders = dict(enumerate(self._folders.values()))
        _scratch_folders.clear()

    def is_routing(self) -> bool:
        return threading.get_ident() in self._folders

    @contextmanager
    def route(self, folder: Path) -> Iterator[None]:
        from triton import knobs

        # Assigning to a knob can also set its environment variable, so go around the descriptor.
        settings = vars(knobs.cache)
        with self._lock:
            if not self._folders:
                self._saved = {k: v for k, v in settings.items() if k == "manager_class"}
                self._previous = knobs.cache.manager_class
                settings["manager_class"] = self
            self._folders[threading.get_ident()] = folder
        try:
            yield
        finally:
            with self._lock:
                del self._folders[threading.get_ident()]
                if not self._folders and settings.get("manager_class") is self:
                    del settings["manager_class"]
                    settings.update(self._saved)


_router = _Router()
os.register_at_fork(after_in_child=_router.forget_threads)


@contextmanager
def uncached() -> Iterator[None]:
    """Make this thread's Triton builds go to files that last as long as the block."""
    with scratch_folder() as folder, _router.route(folder):
        yield


def is_our_compile() -> bool:
    """Whether this thread is inside `uncached`."""
    return _router.is_routing()


def load_with_host_code(load: Callable[[], object]) -> None:
    """Run `load`, for which Triton builds C modules in its own cache, even if that is read-only."""
    from triton import knobs

    try:
        try:
            load()
        except OSError as error:
            with uncached():
                load()
            warn_unwritable(Path(knobs.cache.dir), error)
    except (OSError, RuntimeError, subprocess.CalledProcessError) as error:
        if (lack := _what_is_lacking(error)) is None:
            raise
        raise RuntimeError(
            f"Triton builds its host code on the machine that serves, and {lack}"
        ) from error


def _what_is_lacking(error: Exception) -> str | None:
    if isinstance(error, subprocess.CalledProcessError):
        if "-shared" not in error.cmd:
            return None
        if not Path(sysconfig.get_path("include"), "Python.h").exists():
            return "the C compiler finds no Python.h: install Python's headers (python3-dev)"
        return f"the C compiler {error.cmd[0]} failed with status {error.returncode}"
    named = isinstance(error, OSError) and error.filename == os.environ.get("CC", "")
    if named or "C compiler" in str(error):
        return "this one has no C compiler: install gcc or clang, or point CC to one"
    return None
