"""The usual kind of store: a folder for each key.

`<cache>/<prefix>/<key>/` holds one job's files, and a record of their checksums and origin. The
cache can be moved. An entry that fails its checksums is a miss.
"""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from glowplug._util.counters import count
from glowplug.cache.base import KEY_PATTERN, Store
from glowplug.cache.folders import (
    DRAFT_PATTERN,
    draft_beside,
    locked,
    remove,
    writable,
)
from glowplug.cache.records import checksum, mark_used, read_record, seal

RECORD = "entry.json"
_FILE_PATTERN = r"(?!entry\.json$)\w[\w.-]{0,199}"
_LOCKS = ".locks"


@dataclass(frozen=True)
class Entry:
    """The folder of one key."""

    path: Path

    def read(self) -> dict[str, bytes] | None:
        """Return the entry's files by name, or None if any is missing or damaged."""
        record = read_record(self.path / RECORD)
        if record is None:
            return None
        try:
            files = {name: (self.path / name).read_bytes() for name in record["files"]}
        except OSError:
            return None
        if _checksums(files) != record["files"]:
            return None
        mark_used(self.path)
        return files

    def write(self, files: Mapping[str, bytes], about: Mapping[str, Any]) -> None:
        """Put the entry in place whole. If a sound one is there, it stays: others may be reading.

        `about` describes it, with the keys "name", "arch" and "toolchain".
        """
        for name in files:
            if not re.fullmatch(_FILE_PATTERN, name, re.ASCII):
                raise ValueError(
                    "a file in the cache must be named with up to 200 letters, digits, '_', '.' "
                    f"or '-', and not {RECORD}; got {name!r:.220}"
                )
        draft, damaged = draft_beside(self.path), draft_beside(self.path)
        try:
            draft.mkdir(parents=True)
            for name, data in files.items():
                (draft / name).write_bytes(data)
            record = seal({"files": _checksums(files), "about": about})
            (draft / RECORD).write_text(json.dumps(record))
            if os.path.lexists(self.path) and self.read() is None:
                # Another process may have moved it away first.
                with suppress(FileNotFoundError):
                    self.path.rename(damaged)
                    count("cache_entries_repaired")
            try:
                draft.rename(self.path)
            except OSError:
                # It is no failure if another process has just written the same entry.
                if self.read() is None:
                    raise
        finally:
            for leftover in draft, damaged:
                with suppress(OSError):
                    remove(leftover)

    def locked(self, wait: bool) -> AbstractContextManager[None]:
        """Keep other processes from building this entry. The lock ends with its process.

        Without `wait`, this raises `Busy` if another process holds the lock.
        """
        return locked(self.path.with_name(_LOCKS) / self.path.name, wait)


def _checksums(files: Mapping[str, bytes]) -> dict[str, str]:
    return {name: checksum(data) for name, data in files.items()}


class EntryStore(Store):
    """A store with a folder for each key. A subclass gives `backend`, `prefix` and `toolchain`.

    A key is a SHA-256 in hexadecimal. Files that end in `.json` do not count as binaries.
    """

    record_pattern = rf"[^/]+/{KEY_PATTERN}/{re.escape(RECORD)}"
    file_pattern = _FILE_PATTERN

    def entry(self, key: str) -> Entry:
        """Return the entry of `key`, whether or not it exists."""
        return Entry(self.cache_folder / self.prefix / key)

    @classmethod
    def record_name(cls, key: str) -> str:
        """Return the name of the record of `key`."""
        return f"{cls.prefix}/{key}/{RECORD}"

    def record_names(self) -> Iterator[str]:
        for path in self.cache_folder.glob(f"{self.prefix}/*"):
            yield self.record_name(path.name)

    def name_of_file(self, record: str, listed_as: str) -> str:
        return record.removesuffix(RECORD) + listed_as

    def place_of(self, record: str) -> Path:
        return self.path(record).parent

    def add(self, record: str, content: Mapping[str, Any], files: Mapping[str, bytes]) -> None:
        by_file_name = {Path(name).name: data for name, data in files.items()}
        Entry(self.place_of(record)).write(by_file_name, content["about"])

    @contextmanager
    def opened(self, for_sharing: bool) -> Iterator[Self]:
        with writable(self.cache_folder, f"{self.prefix}/[0-9a-f]*") as folder:
            yield type(self)(folder)

    def leftovers(self) -> Iterator[Path]:
        folder = self.cache_folder / self.prefix
        for path in folder.glob(".*"):
            if re.fullmatch(DRAFT_PATTERN, path.name):
                yield path
        for path in folder.glob(f"{_LOCKS}/*"):
            if re.fullmatch(KEY_PATTERN, path.name):
                yield path
