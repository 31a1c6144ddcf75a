"""A cache as one file: a zip archive of `manifest.json` and the files that it lists."""

import hashlib
import json
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile

from glowplug._util.files import check_table, check_version
from glowplug.cache.entries import mark_used
from glowplug.cache.items import Cache, Item

VERSION = 1
MANIFEST = "manifest.json"
MAX_FILE_BYTES, MAX_TOTAL_BYTES, MAX_FILES = 2**26, 2**32, 100_000


def write_bundle(file: Path | IO[bytes], cache: Cache, items: Sequence[Item]) -> None:
    checksums = {name: known for item in items for name, known in item.files.items()}
    sizes = {}
    with ZipFile(file, "w", ZIP_DEFLATED) as archive:
        for name, known in checksums.items():
            data = cache.path(name).read_bytes()
            if hashlib.sha256(data).hexdigest() != known:
                raise OSError(f"{cache.path(name)} has changed while it was being read")
            archive.writestr(name, data)
            sizes[name] = len(data)
        records = {item.record: item.content for item in items}
        archive.writestr(
            MANIFEST, json.dumps({"version": VERSION, "records": records, "sizes": sizes})
        )


class Bundle:
    """To open one is to check all of its paths, sizes and checksums."""

    def __init__(self, archive: ZipFile) -> None:
        self._archive = archive
        members = archive.infolist()
        if len(members) > MAX_FILES:
            raise ValueError(f"it has more than the limit of {MAX_FILES} files")
        if sum(member.file_size for member in members) > MAX_TOTAL_BYTES:
            raise ValueError(f"it unpacks to more than the limit of {MAX_TOTAL_BYTES >> 30} GiB")
        for member in members:
            if member.file_size > MAX_FILE_BYTES:
                limit = f"the limit of {MAX_FILE_BYTES >> 20} MiB"
                raise ValueError(f"{member.filename!r:.200} is larger than {limit}")
            # Only these two are unpacked no further than their stated size.
            if member.compress_type not in (ZIP_STORED, ZIP_DEFLATED):
                raise ValueError(f"{member.filename!r:.200} is compressed in an unknown way")
        sizes = {member.filename: member.file_size for member in members}
        if len(sizes) < len(members) or sizes.pop(MANIFEST, None) is None:
            raise ValueError(f"it has no {MANIFEST}, or has a name twice")
        manifest = check_table(MANIFEST, json.loads(self._read(MANIFEST)))
        check_version("it", manifest.get("version"), VERSION)
        records = check_table("records", manifest.get("records"))
        self.items = [Item.of(record, content) for record, content in records.items()]
        listed = {(name, str(known)) for item in self.items for name, known in item.files.items()}
        stated = check_table("sizes", manifest.get("sizes"))
        for name in sizes.keys() ^ {name for name, _ in listed}:
            raise ValueError(f"{name!r:.200} is in only one of the archive and its manifest")
        for name, known in listed:
            if stated.get(name) != sizes[name]:
                raise ValueError(f"{name} is not of the size that the manifest gives")
            if hashlib.sha256(self._read(name)).hexdigest() != known:
                raise ValueError(f"{name} fails its checksum")

    def _read(self, name: str) -> bytes:
        with self._archive.open(name) as member:
            return member.read(MAX_FILE_BYTES + 1)

    def install(self, cache: Cache, items: Sequence[Item]) -> list[Item]:
        """Add those of `items` that the cache lacks or has damaged, and return them."""
        added = [item for item in items if cache.damage(item.record) is not None]
        for item in added:
            cache.add(item, {name: self._read(name) for name in item.files})
        for item in items:
            mark_used(cache.place_of(item.record))
        return added


@contextmanager
def open_bundle(file: Path | IO[bytes], name: str) -> Iterator[Bundle]:
    with ExitStack() as stack:
        try:
            bundle = Bundle(stack.enter_context(ZipFile(file)))
        except (BadZipFile, EOFError, OSError, RuntimeError, ValueError, zlib.error) as error:
            raise ValueError(f"{name} is no sound cache bundle: {error!s:.300}") from error
        yield bundle
