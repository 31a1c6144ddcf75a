"""Write a file or a folder so that it appears only when it is whole.

The work goes into a hidden draft, which is renamed at the end. An error, Ctrl-C, SIGTERM or SIGHUP
removes the draft. SIGKILL cannot be caught, and leaves a hidden name that ends in `.partial`.
"""

import os
import shutil
import signal
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType

# By default these end a process at once, and no `finally` runs.
_TERMINATING_SIGNALS = (signal.SIGTERM, signal.SIGHUP)
# A shell reports this plus a signal's number for a process that the signal has ended.
_SIGNAL_EXIT_BASE = 128

# For each unfinished draft, the function that removes it.
_cleanups: list[Callable[[], None]] = []
# A forked child must leave its parent's drafts alone.
os.register_at_fork(after_in_child=_cleanups.clear)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to. If no error occurs, it atomically replaces `path`."""
    path = path.resolve()
    with _draft_in(path.parent) as draft:
        yield draft
        draft.replace(path)


@contextmanager
def creating_folder(path: Path, *, last: str = "") -> Iterator[Path]:
    """Yield an empty folder to fill. If no error occurs, its contents become those of `path`.

    A new `path` appears at once. An existing, empty one may be a mount point or someone's working
    directory, so it is kept, and the files move into it one by one.

    Args:
        last: The file by which readers take the folder for whole. It moves after the others.

    Raises:
        ValueError: `path` exists, and is not an empty folder.
    """
    path = path.resolve()
    exists = path.exists()
    if exists and not path.is_dir():
        raise ValueError(f"cannot write {path}: it is not a folder")
    if exists and (entry := next(path.iterdir(), None)):
        raise ValueError(f"cannot write {path}: it is not empty, but holds {entry.name}")

    with _draft_in(path if exists else path.parent) as draft:
        draft.mkdir()
        yield draft
        if exists:
            _move_all_or_none([(draft / name, path / name) for name in _names_in(draft, last)])
        else:
            draft.rename(path)


@contextmanager
def updating_folder(path: Path, *, last: str, is_stale: Callable[[str], bool]) -> Iterator[Path]:
    """Yield an empty folder to fill. If no error occurs, its files replace their like in `path`.

    The old files are deleted only once all new ones are in place. Until then, a failure puts them
    back.

    Args:
        last: The file by which readers take the folder for whole. It is missing while files move.
        is_stale: Tells by its name whether an old file must go, even if no new one replaces it.
    """
    path = path.resolve()
    if path.exists() and not path.is_dir():
        raise ValueError(f"cannot write {path}: it is not a folder")
    with _draft_in(path) as draft:
        new, old = draft / "new", draft / "old"
        new.mkdir(parents=True)
        old.mkdir()
        yield new
        new_names = _names_in(new, last)
        old_names = [name for name in _names_in(path, last) if name in new_names or is_stale(name)]
        for name in old_names:
            if (path / name).is_dir():
                raise ValueError(f"cannot replace {path / name}: it is a folder")
        moves = [(path / name, old / name) for name in reversed(old_names)]
        _move_all_or_none(moves + [(new / name, path / name) for name in new_names])


def _names_in(folder: Path, last: str) -> list[str]:
    return sorted(os.listdir(folder), key=lambda name: name == last)


def _move_all_or_none(moves: Sequence[tuple[Path, Path]]) -> None:
    """Rename each source to its destination, which must be free by then."""
    started: list[tuple[Path, Path]] = []

    def undo() -> None:
        for source, destination in reversed(started):
            if not os.path.lexists(source):
                destination.rename(source)

    with _unless_finished(undo):
        for source, destination in moves:
            started.append((source, destination))
            source.rename(destination)


@contextmanager
def _draft_in(folder: Path) -> Iterator[Path]:
    """Yield an unused path in `folder`. Missing folders are created, and go again on a failure."""
    draft = folder / f".{uuid.uuid4().hex}.partial"
    new_folders = [each for each in (folder, *folder.parents) if not each.exists()]

    def discard() -> None:
        _remove(draft)
        for each in new_folders:
            # One that is not empty has been put to use by someone else.
            with suppress(OSError):
                each.rmdir()

    with _unless_finished(discard):
        folder.mkdir(parents=True, exist_ok=True)
        yield draft
        _remove(draft)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):
            path.unlink()


@contextmanager
def _unless_finished(cleanup: Callable[[], None]) -> Iterator[None]:
    """Call `cleanup` if an exception or a signal cuts the block short.

    Only the main thread can catch signals. A signal that the program handles or ignores is left to
    it: if its handler raises, that is an exception like any other.
    """
    caught = []
    if threading.current_thread() is threading.main_thread():
        caught = [each for each in _TERMINATING_SIGNALS if signal.getsignal(each) is signal.SIG_DFL]
    _cleanups.append(cleanup)
    try:
        for number in caught:
            signal.signal(number, _clean_up_and_terminate)
        yield
    except BaseException:
        cleanup()
        raise
    finally:
        with suppress(ValueError):
            _cleanups.remove(cleanup)
        for number in caught:
            if signal.getsignal(number) is _clean_up_and_terminate:
                signal.signal(number, signal.SIG_DFL)


def _clean_up_and_terminate(number: int, frame: FrameType | None) -> None:
    for cleanup in reversed(_cleanups.copy()):
        cleanup()
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    # Linux does not let a default action end the first process of a container.
    os._exit(_SIGNAL_EXIT_BASE + number)
