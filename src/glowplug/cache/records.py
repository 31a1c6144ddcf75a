"""Records: small JSON files that list built files with their checksums.

A record also carries a checksum of itself, so that any damage to a cache reads as a miss.
"""

import hashlib
import json
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from glowplug._util.files import read_mapping

# Marking a file as used more often than this would only add writes to every start.
_MARK_INTERVAL_SECONDS = 3600


def checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def has_checksum(path: Path, expected: str) -> bool:
    """Whether the file can be read, and is as it was when `expected` was taken."""
    try:
        return checksum(path.read_bytes()) == expected
    except OSError:
        return False


def seal(content: Mapping[str, Any]) -> dict[str, Any]:
    """Return `content` with a checksum of its other fields under the key "sha256"."""
    fields = {key: value for key, value in content.items() if key != "sha256"}
    return {**fields, "sha256": checksum(json.dumps(fields, sort_keys=True).encode())}


def is_sealed(content: object) -> bool:
    """Whether `content` is a record that matches its own checksum."""
    try:
        return isinstance(content, dict) and content == seal(content)
    except RecursionError:
        return False


def read_record(path: Path) -> dict[str, Any] | None:
    """Return the record at `path`, or None if it is missing or damaged."""
    with suppress(OSError, ValueError):
        content = read_mapping(path)
        if is_sealed(content):
            return content
    return None


def mark_used(path: Path) -> None:
    """Update the modification time, by which pruning tells what is still in use.

    The access time will not do, since verifying a cache reads every file.
    """
    with suppress(OSError):
        if time.time() - path.stat().st_mtime > _MARK_INTERVAL_SECONDS:
            os.utime(path)
