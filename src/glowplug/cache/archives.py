"""Read the files of a zip archive, whichever tool has packed them."""

import bz2
import copy
import lzma
import zlib
from zipfile import ZIP_BZIP2, ZIP_DEFLATED, ZIP_LZMA, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

METHODS = (ZIP_STORED, ZIP_DEFLATED, ZIP_BZIP2, ZIP_LZMA)
# What a damaged archive may raise.
ERRORS = (BadZipFile, EOFError, OSError, RuntimeError, ValueError, lzma.LZMAError, zlib.error)

# What macOS and Windows leave in a folder that was opened, in lower case.
_DESKTOP_NAMES = {"__macosx", ".ds_store", "thumbs.db", "desktop.ini"}
# macOS keeps a file's attributes beside it, under its name with this in front.
_ATTRIBUTES_PREFIX = "._"

# In a zip archive, LZMA data starts with a version, a length and five bytes of properties.
_LZMA_PROPERTIES = slice(4, 9)
_LZMA_UNKNOWN_SIZE = b"\xff" * 8
_LZMA_MEMORY_BYTES = 2**29


def list_files(archive: ZipFile, top_file: str) -> dict[str, ZipInfo]:
    """Return the archive's files by their paths from the folder that holds `top_file`.

    Entries for folders, and what a desktop has added, are left out.

    Raises:
        ValueError: There is no `top_file`, or a file is there twice or lies outside its folder.
    """
    files: dict[str, ZipInfo] = {}
    for member in archive.infolist():
        # Some Windows tools write their own separator.
        name = member.filename.replace("\\", "/")
        if name.endswith("/") or any(map(_is_from_a_desktop, name.split("/"))):
            continue
        if name in files:
            raise ValueError(f"it has the name {name!r:.200} twice")
        files[name] = member

    tops = [name for name in files if name.rpartition("/")[2] == top_file]
    if not tops:
        raise ValueError(f"it has no {top_file}")
    folder = min(tops, key=len).removesuffix(top_file)
    for name in files:
        if not name.startswith(folder):
            raise ValueError(f"{name!r:.200} lies outside the folder of its {top_file}")
    return {name.removeprefix(folder): member for name, member in files.items()}


def _is_from_a_desktop(name: str) -> bool:
    return name.lower() in _DESKTOP_NAMES or name.startswith(_ATTRIBUTES_PREFIX)


def read_file(archive: ZipFile, member: ZipInfo) -> bytes:
    """Unpack a file that uses one of `METHODS`, and never more than its stated size."""
    if member.compress_type in (ZIP_STORED, ZIP_DEFLATED):
        with archive.open(member) as file:
            return file.read(member.file_size + 1)

    # With the other methods, `zipfile` unpacks all that a few bytes hold, which may be gigabytes.
    packed = _read_packed(archive, member)
    if member.compress_type == ZIP_BZIP2:
        data = bz2.BZ2Decompressor().decompress(packed, member.file_size)
    else:
        stream = packed[_LZMA_PROPERTIES] + _LZMA_UNKNOWN_SIZE + packed[_LZMA_PROPERTIES.stop :]
        decompressor = lzma.LZMADecompressor(lzma.FORMAT_ALONE, _LZMA_MEMORY_BYTES)
        data = decompressor.decompress(stream, member.file_size)
    if zlib.crc32(data) != member.CRC:
        raise ValueError(f"{member.filename!r:.200} fails its CRC")
    return data


def _read_packed(archive: ZipFile, member: ZipInfo) -> bytes:
    """Return a file's bytes as the archive stores them."""
    as_stored = copy.copy(member)
    as_stored.compress_type = ZIP_STORED
    as_stored.file_size = member.compress_size
    # The CRC is that of the unpacked bytes.
    del as_stored.CRC
    with archive.open(as_stored) as file:
        return file.read()
