"""A cache as one file: a zip archive of `manifest.json` and the files that it lists."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Any
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

from glowplug._util import schema
from glowplug._util.files import check_version
from glowplug.cache import archives
from glowplug.cache.contents import Cache, Item
from glowplug.cache.records import checksum, mark_used

VERSION = 1
MANIFEST = "manifest.json"
MAX_FILE_BYTES = 64 * 2**20
MAX_TOTAL_BYTES = 4 * 2**30
MAX_FILES = 100_000


@dataclass(frozen=True)
class _Manifest:
    """`records` has each record by its name, and `sizes` the bytes of each file."""

    version: int
    records: dict[str, Any]
    sizes: dict[str, int]


def write_bundle(file: Path | IO[bytes], cache: Cache, items: Sequence[Item]) -> None:
    # Items may share files.
    checksums = {name: expected for item in items for name, expected in item.files.items()}
    sizes = {}
    with ZipFile(file, "w", ZIP_DEFLATED) as archive:
        for name, expected in checksums.items():
            data = cache.path(name).read_bytes()
            if checksum(data) != expected:
                raise OSError(f"{cache.path(name)} has changed while it was being read")
            archive.writestr(name, data)
            sizes[name] = len(data)
        records = {item.record: item.content for item in items}
        archive.writestr(MANIFEST, json.dumps(asdict(_Manifest(VERSION, records, sizes))))


class Bundle:
    """An archive that is ready to be added to `cache`. All of it is checked when it is opened."""

    def __init__(self, archive: ZipFile, cache: Cache) -> None:
        self._archive = archive
        self._cache = cache
        self._files = archives.list_files(archive, MANIFEST)
        _check_limits(self._files.values())
        manifest = self._read_manifest()
        self.items = [cache.checked_item(*record) for record in manifest.records.items()]
        self._check_files(manifest.sizes)

    def install(self, items: Sequence[Item]) -> list[Item]:
        """Add those of `items` that the cache lacks, has damaged or has in part. Return them."""
        added = [
            item
            for item in items
            if not self._cache.holds(item.record)
            or item.store.would_add_to(item.record, item.content)
        ]
        for item in added:
            files = {name: self._read(name) for name in item.files}
            item.store.add(item.record, item.content, files)
        for item in items:
            mark_used(self._cache.place_of(item.record))
        return added

    def _read(self, name: str) -> bytes:
        return archives.read_file(self._archive, self._files[name])

    def _read_manifest(self) -> _Manifest:
        fields = schema.convert(MANIFEST, json.loads(self._read(MANIFEST)), dict[str, Any])
        # First, since a later version may have other fields.
        check_version("it", fields.get("version"), VERSION)
        return schema.convert(MANIFEST, fields, _Manifest)

    def _check_files(self, stated_sizes: Mapping[str, int]) -> None:
        listed = {(name, str(sha)) for item in self.items for name, sha in item.files.items()}
        in_archive = self._files.keys() - {MANIFEST}
        unmatched = in_archive ^ {name for name, _ in listed}
        if unmatched:
            name = min(unmatched)
            raise ValueError(f"{name!r:.200} is in only one of the archive and its manifest")
        for name, expected in listed:
            if stated_sizes.get(name) != self._files[name].file_size:
                raise ValueError(f"{name} is not of the size that the manifest gives")
            if checksum(self._read(name)) != expected:
                raise ValueError(f"{name} fails its checksum")


def _check_limits(members: Collection[ZipInfo]) -> None:
    if len(members) > MAX_FILES:
        raise ValueError(f"it has more than the limit of {MAX_FILES} files")
    if sum(member.file_size for member in members) > MAX_TOTAL_BYTES:
        raise ValueError(f"it unpacks to more than the limit of {MAX_TOTAL_BYTES // 2**30} GiB")
    for member in members:
        name = f"{member.filename!r:.200}"
        # Packing adds a little to data that does not compress.
        if member.file_size > MAX_FILE_BYTES or member.compress_size > 2 * MAX_FILE_BYTES:
            raise ValueError(f"{name} is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB")
        if member.compress_type not in archives.METHODS:
            raise ValueError(f"{name} is compressed in an unknown way; use deflate, bzip2 or LZMA")


@contextmanager
def open_bundle(file: Path | IO[bytes], name: str, cache: Cache) -> Iterator[Bundle]:
    """Yield the checked bundle, or raise `ValueError` that calls it `name`."""
    with ExitStack() as stack:
        try:
            bundle = Bundle(stack.enter_context(ZipFile(file)), cache)
        except archives.ERRORS as error:
            raise ValueError(f"{name} is no sound cache bundle: {error!s:.300}") from error
        yield bundle
