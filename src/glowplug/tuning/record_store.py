"""Where measured choices are kept: one record for each card and set of library versions.

A record is the file `<cache>/measured-choices/<key>.json`, and lists no other files. Writers merge
under a lock and then rename, so readers need no lock.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from glowplug._util import schema
from glowplug._util.drafts import replacing
from glowplug._util.files import MAX_FILE_BYTES, check_version, naming, read_mapping
from glowplug.backends import library_versions
from glowplug.backends.choices import Subject
from glowplug.cache.base import KEY_PATTERN, Store
from glowplug.cache.contents import Item
from glowplug.cache.folders import DRAFT_PATTERN, locked, remove
from glowplug.cache.records import checksum, is_sealed, seal
from glowplug.target import Target
from glowplug.tuning.record_format import (
    VERSION,
    Tuned,
    TunedBySubject,
    from_fields,
    merge,
    to_fields,
)

_LOCK = ".lock"


@dataclass(frozen=True)
class Origin:
    """What a record was measured on. It is the record's "about", and decides its name.

    Attributes:
        name: The card's name. An H100 and an H200 differ in no other field.
        arch: Its architecture, such as 120.
        sms: Its number of SMs.
        toolchain: The version of each library that a time depends on.
    """

    name: str
    arch: int
    sms: int
    toolchain: dict[str, str]

    @classmethod
    def of(cls, target: Target) -> "Origin":
        return cls(target.name, target.arch, target.sm_count, library_versions(target.arch))

    @property
    def record_name(self) -> str:
        key = checksum(json.dumps([VERSION, asdict(self)], sort_keys=True).encode())
        return f"{ChoiceStore.prefix}/{key}.json"


@dataclass(frozen=True)
class Record:
    origin: Origin
    tuned: dict[Subject, Tuned]


def parse_record(name: str, content: Mapping[str, Any]) -> Record:
    """Check the content of the record with this name. Any fault raises `ValueError`."""
    check_version("it", content.get("version"), VERSION)
    if not is_sealed(content):
        raise ValueError("it fails its checksum")
    origin = schema.convert("about", content.get("about"), Origin)
    if origin.record_name != name:
        raise ValueError("its name is that of a record for another GPU or other library versions")
    return Record(origin, from_fields(content))


class ChoiceStore(Store):
    backend = "tuning"
    prefix = "measured-choices"
    record_pattern = rf"{prefix}/{KEY_PATTERN}\.json"
    # This matches nothing.
    file_pattern = "(?!)"
    holds_measurements = True

    def toolchain(self, arch: int) -> dict[str, str]:
        return library_versions(arch)

    def record_names(self) -> Iterator[str]:
        for path in self._listing():
            name = f"{self.prefix}/{path.name}"
            if re.fullmatch(self.record_pattern, name):
                yield name

    def leftovers(self) -> Iterator[Path]:
        return (path for path in self._listing() if re.fullmatch(DRAFT_PATTERN, path.name))

    def _listing(self) -> list[Path]:
        try:
            return sorted(self.path(self.prefix).iterdir())
        except OSError:
            return []

    def name_of_file(self, record: str, listed_as: str) -> str:
        return f"{self.prefix}/{listed_as}"

    def place_of(self, record: str) -> Path:
        return self.path(record)

    def check(self, record: str, content: Mapping[str, Any]) -> None:
        # A later release may share this cache. Its records are not damaged, so they are kept.
        if not _is_from_later_release(content):
            parse_record(record, content)

    def read(self, record: str) -> Record:
        """Return a record's content, or raise `ValueError` with its path and its fault."""
        path = self.path(record)
        try:
            content = read_mapping(path)
        except OSError as error:
            raise ValueError(f"{path}: {error.strerror}") from error
        with naming(path):
            return parse_record(record, content)

    def update(self, origin: Origin, tuned: TunedBySubject) -> None:
        """Add new measurements. They replace the stored ones for the same calls."""
        with self._writing():
            self._write(origin, _merge_all(self._held(origin.record_name), tuned, merge))

    def add(self, record: str, content: Mapping[str, Any], files: Mapping[str, bytes]) -> None:
        """Add a bundle's record. Where both have a choice, the more thorough search wins."""
        with self._writing():
            if _is_from_later_release(content):
                self._write_content(record, content)
            else:
                offered = parse_record(record, content)
                self._write(offered.origin, self._merged_with(offered))

    def would_add_to(self, record: str, content: Mapping[str, Any]) -> bool:
        if _is_from_later_release(content):
            return False
        return self._merged_with(parse_record(record, content)) != self._held(record)

    def _merged_with(self, offered: Record) -> dict[Subject, Tuned]:
        held = self._held(offered.origin.record_name)
        return _merge_all(held, offered.tuned, _merge_by_thoroughness)

    def _held(self, record: str) -> dict[Subject, Tuned]:
        """A damaged record counts as empty, so the next write repairs it."""
        with suppress(ValueError):
            return self.read(record).tuned
        return {}

    def _writing(self) -> AbstractContextManager[None]:
        return locked(self.path(self.prefix) / _LOCK, wait=True)

    def _write(self, origin: Origin, tuned: TunedBySubject) -> None:
        content = seal({**to_fields(tuned), "about": asdict(origin), "files": {}})
        # A fault in the new part would make readers ignore the old part too.
        from_fields(content)
        self._write_content(origin.record_name, content)

    def _write_content(self, record: str, content: Mapping[str, Any]) -> None:
        path, data = self.path(record), json.dumps(content).encode()
        if len(data) > MAX_FILE_BYTES:
            raise OSError(f"{path} would pass the limit of {MAX_FILE_BYTES // 2**20} MiB")
        if path.is_symlink() or path.is_dir():
            remove(path)
        with replacing(path) as draft:
            draft.write_bytes(data)


def count_choices(items: Iterable[Item]) -> int:
    """Return how many measured choices the items hold, in records that this release reads."""
    total = 0
    for item in items:
        if isinstance(item.store, ChoiceStore) and not _is_from_later_release(item.content):
            total += sum(len(tuned.findings) for tuned in from_fields(item.content).values())
    return total


def _is_from_later_release(content: Mapping[str, Any]) -> bool:
    version = content.get("version")
    return type(version) is int and version > VERSION


def _merge_all(
    held: TunedBySubject, new: TunedBySubject, merge_one: Callable[[Tuned, Tuned], Tuned]
) -> dict[Subject, Tuned]:
    """Return the subjects of both. `merge_one(new, held)` decides for one that both have."""
    merged = dict(held)
    for subject, tuned in new.items():
        merged[subject] = merge_one(tuned, held[subject]) if subject in held else tuned
    return merged


def _merge_by_thoroughness(offered: Tuned, held: Tuned) -> Tuned:
    if (held.complete, held.budget) > (offered.complete, offered.budget):
        return merge(held, offered)
    return merge(offered, held)
