"""The folder of compiled binaries.

`<folder>/v1/<key>/` holds one binary: the cubin, Triton's metadata, and a record of their checksums
and origin. The folder can be moved. An entry that fails its checksums is a miss.
"""

import hashlib
import json
import os
import shutil
import time
import uuid
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any

from glowplug._util.counters import count
from glowplug._util.threads import Busy

LAYOUT, RECORD, LOCKS = "v1", "entry.json", ".locks"
# After this long, the process that holds an entry's lock is taken to be stuck.
_LOCK_SECONDS = 120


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


def seal(content: Mapping[str, Any]) -> dict[str, Any]:
    """Return a record with a checksum of its own."""
    rest = {key: value for key, value in content.items() if key != "sha256"}
    return rest | {"sha256": hashlib.sha256(json.dumps(rest, sort_keys=True).encode()).hexdigest()}


def read_record(path: Path) -> dict[str, Any] | None:
    """Return a record that is as it was written."""
    with suppress(OSError, ValueError, RecursionError):
        content = json.loads(path.read_bytes())
        if isinstance(content, dict) and content == seal(content):
            return content
    return None


def mark_used(path: Path) -> None:
    """Pruning goes by this, since any check of a file changes its access time."""
    with suppress(OSError):
        if time.time() - path.stat().st_mtime > 3600:
            os.utime(path)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@dataclass(frozen=True)
class Entry:
    folder: Path
    key: str

    @property
    def path(self) -> Path:
        return self.folder / LAYOUT / self.key

    def read(self) -> dict[str, bytes] | None:
        """Return the entry's files by name, if all are sound."""
        if (record := read_record(self.path / RECORD)) is None:
            return None
        with suppress(OSError):
            files = {name: (self.path / name).read_bytes() for name in record["files"]}
            if checksums(files) == record["files"]:
                return files
        return None

    def write(self, files: Mapping[str, bytes], about: Mapping[str, Any]) -> None:
        """Put the entry in place whole. Others may be reading a sound one, so that stays."""
        draft, old = (self.path.with_name(f".{uuid.uuid4().hex}") for _ in range(2))
        try:
            draft.mkdir(parents=True)
            for name, data in files.items():
                (draft / name).write_bytes(data)
            record = seal({"files": checksums(files), "about": about})
            (draft / RECORD).write_text(json.dumps(record))
            if os.path.lexists(self.path) and self.read() is None:
                with suppress(FileNotFoundError):
                    self.path.rename(old)
                    count("cache_entries_repaired")
            try:
                draft.rename(self.path)
            except OSError:
                if self.read() is None:
                    raise
        finally:
            for leftover in draft, old:
                with suppress(OSError):
                    remove(leftover)

    @contextmanager
    def claimed(self, wait: bool) -> Iterator[None]:
        """Keep other processes from compiling this binary. The lock ends with its process."""
        from filelock import Timeout, UnixFileLock

        with ExitStack() as stack:
            try:
                (locks := self.path.with_name(LOCKS)).mkdir(parents=True, exist_ok=True)
                lock = UnixFileLock(locks / self.key, _LOCK_SECONDS if wait else 0)
                stack.enter_context(lock)
            except Timeout:
                if not wait:
                    raise Busy from None
            except (OSError, NotImplementedError):
                pass
            yield


def checksums(files: Mapping[str, bytes]) -> dict[str, str]:
    return {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}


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


@contextmanager
def writable(folder: Path, *patterns: str) -> Iterator[Path]:
    """Yield `folder`, or if that cannot be written, a temporary one with links to its files."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()
    except OSError as error:
        failure = error
    else:
        yield folder
        return
    with TemporaryDirectory(prefix="glowplug-") as name:
        view = Path(name)
        for path in (path for pattern in patterns for path in folder.glob(pattern)):
            link = view / path.relative_to(folder)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(path)
        yield view
        if not all(path.is_symlink() for path in view.glob(patterns[0])):
            warn_unwritable(folder, failure)
