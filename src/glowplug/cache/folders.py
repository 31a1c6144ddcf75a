"""Where the cache is, and what to do if it cannot be written."""

import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from threading import Lock

from glowplug._util.messages import give_warning
from glowplug._util.threads import Busy

# The names that `draft_beside` and `_util/drafts.py` give.
DRAFT_PATTERN = r"\.[0-9a-f]{32}(\.partial)?"
# After this long, the process that holds a lock is taken to be stuck.
_LOCK_SECONDS = 120

_warned_folders: set[Path] = set()
_warning_lock = Lock()


def cache_folder(chosen: str | os.PathLike[str] | None = None) -> Path:
    """Return `chosen`, else `GLOWPLUG_CACHE_DIR`, else `glowplug` in the XDG cache folder."""
    user_caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    name = chosen or os.environ.get("GLOWPLUG_CACHE_DIR") or os.path.join(user_caches, "glowplug")
    folder = Path(os.path.abspath(os.path.expanduser(name)))
    if os.path.isfile(folder):
        raise ValueError(f"the cache folder {folder} is a file")
    return folder


def draft_beside(path: Path) -> Path:
    """Return an unused, hidden name to write under before renaming to `path`."""
    return path.with_name(f".{uuid.uuid4().hex}")


def remove(path: Path) -> None:
    """Delete a file, a link or a whole folder."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def locked(lock_file: Path, wait: bool) -> Iterator[None]:
    """Hold a lock among threads and processes. It ends with its process.

    Without `wait`, this raises `Busy` if another holds the lock.
    """
    from filelock import Timeout, UnixFileLock

    with ExitStack() as stack:
        try:
            lock_file.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(UnixFileLock(lock_file, _LOCK_SECONDS if wait else 0))
        except Timeout:
            if not wait:
                raise Busy from None
        except (OSError, NotImplementedError):
            # Files are renamed into place, so they stay whole in a folder that cannot have locks.
            pass
        yield


def warn_unwritable(folder: Path, error: OSError) -> None:
    """Warn, once per folder, that binaries cannot be kept."""
    with _warning_lock:
        if folder in _warned_folders:
            return
        _warned_folders.add(folder)
    give_warning(
        f"cannot write the cache at {folder} ({error.strerror}); "
        "binaries will be compiled again at the next start",
        RuntimeWarning,
        stacklevel=2,
    )


@contextmanager
def writable(folder: Path, binaries: str, others: Sequence[str] = ()) -> Iterator[Path]:
    """Yield `folder`, or if that is read-only, a temporary folder with links to its files.

    `binaries` and `others` are glob patterns of what to link. If new binaries were written to the
    temporary folder, a warning says that they are lost.
    """
    write_error = _try_writing(folder)
    if write_error is None:
        yield folder
        return
    with TemporaryDirectory(prefix="glowplug-") as name:
        temporary = Path(name)
        for pattern in (binaries, *others):
            for path in folder.glob(pattern):
                link = temporary / path.relative_to(folder)
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(path)
        yield temporary
        if not all(path.is_symlink() for path in temporary.glob(binaries)):
            warn_unwritable(folder, write_error)


def _try_writing(folder: Path) -> OSError | None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()
    except OSError as error:
        return error
    return None
