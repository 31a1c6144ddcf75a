"""Shipped data, users' JSON and TOML files, and the files that commands write."""

import json
import os
import tomllib
import uuid
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

MAX_FILE_BYTES = 16 * 2**20


def data_folder(name: str) -> Path:
    """Return `bench`, `kernels` or `warmup`: in an installed package, or atop a checkout."""
    package = Path(__file__).resolve().parents[1]
    installed = package / "_data" / name
    return installed if installed.is_dir() else package.parents[1] / name


def find_file(folder: Path, name: str) -> Path | None:
    """Find a file by its name in lower case."""
    try:
        found = sorted(path for path in folder.iterdir() if path.name.lower() == name)
    except OSError as error:
        raise ValueError(f"{folder}: {error.strerror}") from error
    return found[-1] if found else None


def read_mapping(path: Path, limit: int = MAX_FILE_BYTES) -> dict[str, Any]:
    """Parse a TOML file, told by its suffix, or else a JSON object."""
    if not path.is_file():
        raise ValueError(f"{path}: no such file")
    try:
        with path.open("rb") as file:
            raw = file.read(limit + 1)
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror}") from error
    if len(raw) > limit:
        raise ValueError(f"{path}: larger than the limit of {limit >> 20} MiB")
    kind = "TOML" if path.suffix.lower() == ".toml" else "JSON"
    try:
        text = raw.decode(json.detect_encoding(raw))
        if text.startswith("version https://git-lfs."):
            raise ValueError("it is a Git LFS pointer; fetch the file with `git lfs pull`")
        data = tomllib.loads(text) if kind == "TOML" else json.loads(text)
    except ValueError as error:
        raise ValueError(f"{path}: not valid {kind}: {error}") from error
    except RecursionError:
        raise ValueError(f"{path}: nested too deeply") from None
    if not isinstance(data, dict):
        raise ValueError(f"{path}: expected a JSON object, got {type(data).__name__}")
    return data


def check_output(name: str) -> Path:
    """Refuse a path that cannot be written, before the work that would fill it."""
    path = Path(os.path.expanduser(name))
    folder = next(parent for parent in path.absolute().parents or [path] if os.path.exists(parent))
    if os.path.exists(path) and not os.path.isfile(path):
        raise ValueError(f"cannot write {name}: it is not a regular file")
    if not os.path.isdir(folder) or not os.access(folder, os.W_OK):
        raise ValueError(f"cannot write {name}: {folder} is no writable folder")
    return path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a draft that takes the place of `path` once it is written whole."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def check_table(name: str, table: Any, allowed: Collection[str] | None = None) -> Mapping[str, Any]:
    """Check that a parsed value is a mapping, and that it has no key beyond `allowed`."""
    if not isinstance(table, Mapping):
        raise ValueError(f"{name} must be a table of keys, got {type(table).__name__}")
    if allowed is not None and (unknown := [key for key in table if key not in allowed]):
        raise ValueError(f"{name}: unknown key {unknown[0]!r:.60}; known: {', '.join(allowed)}")
    return table


def check_version(name: str, found: Any, supported: int) -> None:
    if type(found) is not int or found != supported:
        raise ValueError(f"{name} has version {found!r:.20}; this release reads {supported}")
