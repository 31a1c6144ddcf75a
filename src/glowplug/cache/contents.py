"""What a cache holds, across all of its stores: records, and the files that each one lists."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from glowplug._util.files import naming
from glowplug.cache.base import Store
from glowplug.cache.records import has_checksum, is_sealed, read_record

# Compute capability 99.9, which no GPU has.
_MAX_ARCH = 999


class Difference(NamedTuple):
    """A field in which the toolchain that built an item is not the one that is installed."""

    backend: str
    field: str
    built_with: str
    here: str

    def __str__(self) -> str:
        return f"{self.field} was {self.built_with} and is {self.here} here"


@dataclass(frozen=True)
class Item:
    """What one build job left in a cache. `record` is its record's name, `content` the record."""

    store: Store
    record: str
    content: Mapping[str, Any]

    @property
    def about(self) -> Mapping[str, Any]:
        """Its "name", "arch" and "toolchain", and "sms" if it fits only one SM count."""
        return self.content["about"]

    @property
    def files(self) -> dict[str, str]:
        """The checksum of each file, by its name within the cache."""
        listed = self.content["files"]
        return {self.store.name_of_file(self.record, name): listed[name] for name in listed}

    @property
    def binaries(self) -> set[str]:
        return {name for name in self.files if not name.endswith(".json")}

    @property
    def target(self) -> str:
        arch, sm_count = self.about["arch"], self.about.get("sms")
        return f"sm{arch} with {sm_count} SMs" if sm_count else f"sm{arch}"

    def differences(self) -> list[Difference]:
        """Compare its toolchain with the one here."""
        theirs, ours = self.about["toolchain"], self.store.toolchain(self.about["arch"])
        return compare_toolchains(self.store.backend, theirs, ours)


def compare_toolchains(
    backend: str, theirs: Mapping[str, Any], ours: Mapping[str, str]
) -> list[Difference]:
    """Return how a record's toolchain differs from ours. Its text is cut to a safe length."""
    return [
        Difference(
            backend=backend,
            field=field[:60],
            built_with=str(theirs.get(field, "unset"))[:120],
            here=ours.get(field, "unset"),
        )
        for field in {**theirs, **ours}
        if theirs.get(field) != ours.get(field)
    ]


def count_binaries(items: Iterable[Item]) -> int:
    return len({name for item in items for name in item.binaries})


def differences(items: Iterable[Item]) -> list[Difference]:
    """Return each distinct way in which the items' toolchains differ from the ones here."""
    return list(dict.fromkeys(found for item in items for found in item.differences()))


class Cache:
    """A cache folder, seen through the stores of all back ends."""

    def __init__(self, folder: Path, stores: Iterable[Store]) -> None:
        self.folder = folder
        self._stores = {store.prefix: store for store in stores}

    @property
    def stores(self) -> list[Store]:
        return list(self._stores.values())

    def store_of(self, name: str) -> Store:
        """Return the store that has the file or record with this name."""
        return self._stores[name.partition("/")[0]]

    def path(self, name: str) -> Path:
        return self.store_of(name).path(name)

    def place_of(self, record: str) -> Path:
        return self.store_of(record).place_of(record)

    def records(self) -> Iterator[str]:
        """Yield the name of every record, sound or not."""
        for store in self.stores:
            yield from sorted(filter(self._is_record_name, store.record_names()))

    def _is_record_name(self, name: str) -> bool:
        store = self._stores.get(name.partition("/")[0])
        return store is not None and re.fullmatch(store.record_pattern, name) is not None

    def checked_item(self, record: str, content: Any) -> Item:
        """Raise `ValueError` for anything but a sound record that lists only its store's files."""
        if not self._is_record_name(record):
            raise ValueError(f"{record!r:.200} is no place in a cache")
        if not is_sealed(content):
            raise ValueError(f"the record {record} fails its checksum")
        store = self.store_of(record)
        if not _has_usual_fields(content):
            raise ValueError(f"the record {record} is incomplete")
        for name in content["files"]:
            if not re.fullmatch(store.file_pattern, name, re.ASCII):
                raise ValueError(f"{name!r:.200} is no place in a cache")
        if not store.is_complete(content):
            raise ValueError(f"the record {record} is incomplete")
        with naming(f"the record {record}"):
            store.check(record, content)
        return Item(store, record, content)

    def item(self, record: str) -> Item | None:
        """Read a record, but none of its files. Return None if it is missing or damaged."""
        try:
            return self.checked_item(record, read_record(self.path(record)))
        except ValueError:
            return None

    def items(self) -> list[Item]:
        """Return every item whose record is sound."""
        return [item for item in map(self.item, self.records()) if item is not None]

    def damaged_file(self, record: str) -> str | None:
        """Return the name of the record, or of one of its files, if it is missing or damaged."""
        item = self.item(record)
        if item is None:
            return record
        for name, expected in item.files.items():
            if not has_checksum(self.path(name), expected):
                return name
        return None

    def holds(self, record: str) -> bool:
        """Whether the record and all of its files are there, and sound."""
        return self.damaged_file(record) is None

    def size(self, names: Iterable[str]) -> int:
        """Return the bytes that the files with these names take."""
        paths = (self.path(name) for name in set(names))
        return sum(path.stat().st_size for path in paths if path.is_file())


def _has_usual_fields(content: Mapping[str, Any]) -> bool:
    # Not with a schema library: importing one would slow every warm start.
    match content:
        case {"files": dict(), "about": {"name": str(), "arch": int(arch), "toolchain": dict()}}:
            return not isinstance(arch, bool) and 0 < arch <= _MAX_ARCH
    return False
