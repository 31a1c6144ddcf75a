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

from glowplug.cache.folders import warn_unwritable

# The folders of the compiles in progress.
_scratch_folders: set[str] = set()


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield a temporary folder, which `abandon_compiles` can remove too."""
    # A `TemporaryDirectory` would also be deleted by a forked child as it exits.
    name = mkdtemp(prefix="glowplug-")
    _scratch_folders.add(name)
    try:
        yield Path(name)
    finally:
        _scratch_folders.discard(name)
        shutil.rmtree(name, ignore_errors=True)


def abandon_compiles() -> None:
    """Remove the scratch folders of a process that will exit without waiting for its threads."""
    for name in list(_scratch_folders):
        shutil.rmtree(name, ignore_errors=True)


class _ScratchCacheManager:
    """Implements Triton's `CacheManager` on a scratch folder, where no earlier build is found."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._paths: dict[str, str] = {}

    def get_file(self, filename: str) -> str | None:
        return self._paths.get(filename)

    def put(self, data: object, filename: str, binary: bool = True) -> str:
        # The dynamic loader knows a library by its path, so each file needs a new one.
        path = self._folder / uuid.uuid4().hex / filename
        path.parent.mkdir()
        path.write_bytes(data if isinstance(data, bytes) else str(data).encode())
        self._paths[filename] = str(path)
        return str(path)

    def get_group(self, filename: str) -> None:
        return None

    def put_group(self, filename: str, group: dict[str, str]) -> None:
        pass


class _PerThreadCacheManagers:
    """Gives our compiling threads a scratch cache, and every other thread the usual one.

    Triton has one setting per process, `knobs.cache.manager_class`, which it calls to make a cache
    manager. This object takes that place for as long as any thread is inside `use_folder`.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._folder_by_thread: dict[int, Path] = {}
        # The manager that was in force, whether it was set in code or by an environment variable.
        self._usual_manager: Callable[..., Any] | None = None
        # The knob's entry, if it was set in code, to put back afterwards.
        self._saved_knob: dict[str, Any] = {}

    def __call__(self, key: str, **special_purpose: bool) -> Any:
        """Triton passes `dump` or `override` for its debugging folders, which are left alone."""
        from triton.runtime.cache import FileCacheManager

        folder = self._folder_by_thread.get(threading.get_ident())
        if folder is not None and not special_purpose:
            return _ScratchCacheManager(folder)
        usual_manager = self._usual_manager or FileCacheManager
        return usual_manager(key, **special_purpose)

    def this_thread_has_folder(self) -> bool:
        return threading.get_ident() in self._folder_by_thread

    @contextmanager
    def use_folder(self, folder: Path) -> Iterator[None]:
        with self._lock:
            if not self._folder_by_thread:
                self._install()
            self._folder_by_thread[threading.get_ident()] = folder
        try:
            yield
        finally:
            with self._lock:
                del self._folder_by_thread[threading.get_ident()]
                if not self._folder_by_thread:
                    self._uninstall()

    # Assigning to a knob can also set its environment variable, so these two use its `__dict__`.
    def _install(self) -> None:
        from triton import knobs

        settings = vars(knobs.cache)
        self._usual_manager = knobs.cache.manager_class
        self._saved_knob = {}
        if "manager_class" in settings:
            self._saved_knob["manager_class"] = settings["manager_class"]
        settings["manager_class"] = self

    def _uninstall(self) -> None:
        from triton import knobs

        settings = vars(knobs.cache)
        # If someone has set a manager of their own meanwhile, it stays.
        if settings.get("manager_class") is self:
            del settings["manager_class"]
            settings.update(self._saved_knob)

    def forget_parents_threads(self) -> None:
        """In a forked child, new threads may get the ids of the parent's.

        The entries stay, under keys that are no thread's id, since they record that this object is
        still installed. Installing it twice would make it its own usual manager.
        """
        self._lock = threading.Lock()
        self._folder_by_thread = dict(enumerate(self._folder_by_thread.values()))


_cache_managers = _PerThreadCacheManagers()
os.register_at_fork(after_in_child=_cache_managers.forget_parents_threads)
# The parent still uses its scratch folders, so a child must not remove them.
os.register_at_fork(after_in_child=_scratch_folders.clear)


@contextmanager
def uncached() -> Iterator[Path]:
    """Make this thread's Triton builds go to a folder that lasts as long as the block."""
    with scratch_folder() as folder, _cache_managers.use_folder(folder):
        yield folder


def is_our_compile() -> bool:
    """Whether this thread is inside `uncached`."""
    return _cache_managers.this_thread_has_folder()


def load_with_host_code(load: Callable[[], object]) -> None:
    """Run `load`, during which Triton compiles C modules for the host into its own cache.

    This works even if that cache is read-only. If the machine cannot compile C, the `RuntimeError`
    says what to install.
    """
    try:
        _load_despite_unwritable_cache(load)
    except (OSError, RuntimeError, subprocess.CalledProcessError) as error:
        problem = _c_compiler_problem(error)
        if problem is None:
            raise
        raise RuntimeError(
            f"Triton builds its host code on the machine that serves, and {problem}"
        ) from error


def _load_despite_unwritable_cache(load: Callable[[], object]) -> None:
    from triton import knobs

    try:
        load()
    except OSError as error:
        with uncached():
            load()
        warn_unwritable(Path(knobs.cache.dir), error)


def _c_compiler_problem(error: Exception) -> str | None:
    """Explain an error that comes from the C compiler or its absence. Return None for any other."""
    if isinstance(error, subprocess.CalledProcessError):
        is_c_compiler = "-shared" in error.cmd
        if not is_c_compiler:
            return None
        if not Path(sysconfig.get_path("include"), "Python.h").exists():
            return "the C compiler finds no Python.h: install Python's headers (python3-dev)"
        return f"the C compiler {error.cmd[0]} failed with status {error.returncode}"
    cc_cannot_run = isinstance(error, OSError) and error.filename == os.environ.get("CC", "")
    triton_found_none = "C compiler" in str(error)
    if cc_cannot_run or triton_found_none:
        return "this one has no C compiler: install gcc or clang, or point CC to one"
    return None
