"""What a cache holds, of either back end: records, and the files that each vouches for."""

import json
import os
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from glowplug.backends.b12x.cache import RECEIPTS, library_folder, toolchain
from glowplug.cache.entries import LAYOUT, RECORD, Entry, digest, read_record, seal
from glowplug.jit.compiler import described_toolchain

_KEY = "[0-9a-f]{64}"
# By back end: the names of its records, and of the files that one may list.
_NAMES = {
    "triton": (rf"{LAYOUT}/{_KEY}/{re.escape(RECORD)}", r"(?!entry\.)\w{1,150}\.(cubin|json)"),
    "b12x": (rf"b12x/{RECEIPTS}/{_KEY}\.json", rf"[0-9a-f]{{2}}/{_KEY}\.(o|json)"),
}


@dataclass(frozen=True)
class Item:
    """A Triton binary or a b12x bucket. `record` and `files` are names within the cache."""

    backend: str
    record: str
    content: Mapping[str, Any]

    @classmethod
    def of(cls, record: Any, content: Any) -> "Item":
        """Raise `ValueError` for anything but a sound record that names only its own files."""
        kinds = (kind for kind, (name, _) in _NAMES.items() if re.fullmatch(name, str(record)))
        if (backend := next(kinds, None)) is None:
            raise ValueError(f"{record!r:.200} is no place in a cache")
        if not isinstance(content, dict) or content != seal(content):
            raise ValueError(f"the record {record} fails its checksum")
        files, about = content.get("files"), content.get("about")
        wanted = {"name": str, "arch": int, "toolchain": dict}
        described = isinstance(about, dict) and all(
            type(about.get(k)) is t for k, t in wanted.items()
        )
        if not (isinstance(files, dict) and described and 0 < content["about"]["arch"] < 1000):
            raise ValueError(f"the record {record} is incomplete")
        for name in files:
            if not re.fullmatch(_NAMES[backend][1], name, re.ASCII):
                raise ValueError(f"{name!r:.200} is no place in a cache")
        binaries, size = content.get("binaries"), content.get("scratch_bytes")
        if backend == "b12x" and not (
            isinstance(binaries, dict) and binaries.keys() <= files.keys() and type(size) is int
        ):
            raise ValueError(f"the record {record} is incomplete")
        return cls(backend, record, content)

    @property
    def about(self) -> Mapping[str, Any]:
        return self.content["about"]

    @property
    def files(self) -> dict[str, str]:
        """By name, each file's checksum."""
        base = "b12x" if self.backend == "b12x" else self.record.rpartition("/")[0]
        return {f"{base}/{name}": known for name, known in self.content["files"].items()}

    @property
    def binaries(self) -> set[str]:
        return {name for name in self.files if not name.endswith(".json")}

    @property
    def target(self) -> str:
        sms = self.about.get("sms")
        return f"sm{self.about['arch']}" + (f" with {sms} SMs" if sms else "")

    def differences(self) -> list[tuple[str, str, str]]:
        """Return each field in which its toolchain is not this one, with both values."""
        theirs = self.about["toolchain"]
        ours = toolchain() if self.backend == "b12x" else described_toolchain(self.about["arch"])
        fields = (field for field in {**theirs, **ours} if theirs.get(field) != ours.get(field))
        return [
            (f"{f:.60}", f"{theirs.get(f, 'unset')!s:.120}", ours.get(f, "unset")) for f in fields
        ]


def count_binaries(items: Iterable[Item]) -> int:
    return len({name for item in items for name in item.binaries})


def differences(items: Iterable[Item]) -> list[dict[str, str]]:
    found = dict.fromkeys((item.backend, *each) for item in items for each in item.differences())
    return [
        dict(zip(("backend", "field", "built_with", "here"), each, strict=True)) for each in found
    ]


def describe(difference: Mapping[str, str]) -> str:
    return "{field} was {built_with} and is {here} here".format(**difference)


@dataclass(frozen=True)
class Cache:
    """`library` is b12x's folder, which need not lie within `folder`."""

    folder: Path
    library: Path

    @classmethod
    def at(cls, folder: Path) -> "Cache":
        return cls(folder, library_folder(folder))

    def path(self, name: str) -> Path:
        first, _, rest = name.partition("/")
        return self.library / rest if first == "b12x" else self.folder / name

    def place_of(self, record: str) -> Path:
        """Return what is the record's alone: a Triton entry's folder, or a receipt."""
        return self.path(record) if record.startswith("b12x/") else self.path(record).parent

    def records(self) -> Iterator[str]:
        """Yield the name of every record, and of each that a Triton entry should have."""
        entries = (f"{LAYOUT}/{path.name}/{RECORD}" for path in self.folder.glob(f"{LAYOUT}/*"))
        receipts = (f"b12x/{RECEIPTS}/{p.name}" for p in self.library.glob(f"{RECEIPTS}/*"))
        for names, (pattern, _) in zip((entries, receipts), _NAMES.values(), strict=True):
            yield from sorted(name for name in names if re.fullmatch(pattern, name))

    def item(self, record: str) -> Item | None:
        """Read a record, but none of its files."""
        with suppress(ValueError):
            return Item.of(record, read_record(self.path(record)))
        return None

    def items(self) -> list[Item]:
        return [item for record in self.records() if (item := self.item(record))]

    def _holds(self, name: str, checksum: str) -> bool:
        with suppress(OSError):
            return digest(self.path(name)) == checksum
        return False

    def damage(self, record: str) -> str | None:
        """Return the name of a file that is not as it was written."""
        if (item := self.item(record)) is None:
            return record
        return next(
            (name for name, known in item.files.items() if not self._holds(name, known)), None
        )

    def size(self, names: Iterable[str]) -> int:
        paths = (self.path(name) for name in set(names))
        return sum(os.path.getsize(path) for path in paths if os.path.isfile(path))

    def add(self, item: Item, files: Mapping[str, bytes]) -> None:
        """Write an item so that no reader sees part of it."""
        if item.backend == "triton":
            named = {name.rpartition("/")[2]: data for name, data in files.items()}
            return Entry(self.folder, item.record.split("/")[1]).write(named, item.about)
        changed = {n: data for n, data in files.items() if not self._holds(n, item.files[n])}
        for name, data in (changed | {item.record: json.dumps(item.content).encode()}).items():
            (path := self.path(name)).parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_name(f".{uuid.uuid4().hex}")
            try:
                draft.write_bytes(data)
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
