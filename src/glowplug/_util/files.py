"""Shipped data, users' JSON and TOML files, and the files that commands write."""

import json
import os
import tomllib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from glowplug._util.messages import printable_errors

_MIB = 2**20
MAX_FILE_BYTES = 16 * _MIB


def data_folder(name: str) -> Path:
    """Return the folder `bench`, `kernels` or `warmup`, of an installed package or a checkout."""
    package = Path(__file__).resolve().parents[1]
    installed = package / "_data" / name
    if installed.is_dir():
        return installed
    repository = package.parents[1]
    return repository / name


def find_file(folder: Path, name: str) -> Path | None:
    """Find a file in any letter case. `name` is in lower case, and that spelling is preferred."""
    try:
        matches = [path for path in folder.iterdir() if path.name.lower() == name]
    except OSError as error:
        raise ValueError(f"{folder}: {error.strerror}") from error
    # Lower case sorts after upper case.
    return max(matches, default=None)


def read_mapping(path: Path, limit: int = MAX_FILE_BYTES) -> dict[str, Any]:
    """Parse a `.toml` file, or any other as a JSON object. Every fault raises `ValueError`."""
    raw = _read_bytes(path, limit)
    language = "TOML" if path.suffix.lower() == ".toml" else "JSON"
    try:
        # Windows tools may save UTF-16, or start UTF-8 with a byte order mark.
        text = raw.decode(json.detect_encoding(raw))
        if text.startswith("version https://git-lfs."):
            raise ValueError("it is a Git LFS pointer; fetch the file with `git lfs pull`")
        data = tomllib.loads(text) if language == "TOML" else json.loads(text)
    except ValueError as error:
        raise ValueError(f"{path}: not valid {language}: {error}") from error
    except RecursionError:
        raise ValueError(f"{path}: nested too deeply") from None
    if not isinstance(data, dict):
        raise ValueError(f"{path}: expected a JSON object, got {type(data).__name__}")
    return data


def _read_bytes(path: Path, limit: int) -> bytes:
    if not path.is_file():
        raise ValueError(f"{path}: no such file")
    try:
        with path.open("rb") as file:
            raw = file.read(limit + 1)
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror}") from error
    if len(raw) > limit:
        raise ValueError(f"{path}: larger than the limit of {limit // _MIB} MiB")
    return raw


@contextmanager
def naming(path: Path | str) -> Iterator[None]:
    """Turn a failed check of a file's content into a `ValueError` that names the file."""
    with printable_errors():
        try:
            yield
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path}: {error}") from error


def check_output(name: str) -> Path:
    """Refuse a path that cannot be written, before the work that would fill it."""
    path = Path(os.path.expanduser(name))
    if os.path.exists(path) and not os.path.isfile(path):
        raise ValueError(f"cannot write {name}: it is not a regular file")
    # Missing folders are created on writing, inside the nearest one that exists.
    folder = next(parent for parent in path.absolute().parents if os.path.exists(parent))
    if not os.path.isdir(folder) or not os.access(folder, os.W_OK):
        raise ValueError(f"cannot write {name}: {folder} is no writable folder")
    return path


def check_table(name: str, table: Any, allowed: Collection[str] | None = None) -> Mapping[str, Any]:
    """Check that a parsed value is a mapping, and that it has no key beyond `allowed`."""
    if not isinstance(table, Mapping):
        raise ValueError(f"{name} must be a table of keys, got {type(table).__name__}")
    if allowed is not None and (unknown := [key for key in table if key not in allowed]):
        raise ValueError(f"{name}: unknown key {unknown[0]!r:.60}; known: {', '.join(allowed)}")
    return table


def check_version(name: str, found: Any, *supported: int) -> None:
    """Check the version number of a stored format. `true` and `1.0` do not count as 1."""
    if type(found) is not int or found not in supported:
        versions = " and ".join(map(str, supported))
        raise ValueError(f"{name} has version {found!r:.20}; this release reads {versions}")
