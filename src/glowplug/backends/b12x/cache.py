"""b12x's part of the cache: its own files, and a receipt for each bucket that was built.

A receipt lists a bucket's files with their checksums, so a full cache needs no compile worker.
"""

import json
import os
import platform
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import contextmanager, suppress
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

from glowplug.backends.b12x.library import ARCHITECTURES
from glowplug.cache.base import KEY_PATTERN, Store
from glowplug.cache.folders import DRAFT_PATTERN, draft_beside, writable
from glowplug.cache.records import checksum, has_checksum, mark_used, read_record, seal
from glowplug.jit.toolchain import digest_of_sources

VARIABLE = "B12X_COMPILE_CACHE_DIR"
RECEIPTS = "receipts-v1"
# b12x keys its binaries on these packages and variables, and on most variables with these prefixes.
_PACKAGES = (
    "b12x",
    "flashinfer-python",
    "torch",
    "triton",
    "cuda-python",
    "cuda-bindings",
    "nvidia-cutlass-dsl",
    "nvidia-cutlass-dsl-libs-base",
    "nvidia-cutlass-dsl-libs-core",
    "nvidia-cutlass-dsl-libs-cu12",
    "nvidia-cutlass-dsl-libs-cu13",
)
_VARIABLES = ("CC", "CXX", "CUDACXX", "CUDA_HOME", "CUDA_PATH", "CUDA_TOOLKIT_PATH")
_PREFIXES = ("B12X_", "CUTE_", "CUTLASS_", "NVCC_")
# Measured choices do not depend on these, or name them already.
_NOT_OF_SPEED = ("python", "machine", "torch", "triton", *_VARIABLES)

# The folders that running warmups have set the variable to. The last one is in force.
_our_folders: list[Path] = []
_lock = threading.Lock()


class B12xStore(Store):
    """b12x's own cache folder, with our receipts in it. Buckets share binaries.

    `folder` is `b12x` inside our cache, unless the user has pointed b12x somewhere else.
    """

    backend = "b12x"
    prefix = "b12x"
    record_pattern = rf"b12x/{RECEIPTS}/{KEY_PATTERN}\.json"
    file_pattern = rf"[0-9a-f]{{2}}/{KEY_PATTERN}\.(o|json)"

    def __init__(self, cache_folder: Path, folder: Path | None = None) -> None:
        super().__init__(cache_folder)
        self.folder = folder or _users_folder() or cache_folder / self.prefix

    def toolchain(self, arch: int) -> dict[str, str]:
        return toolchain()

    def versions(self, arch: int) -> dict[str, str]:
        if arch not in ARCHITECTURES:
            return {}
        facts = toolchain()
        if "b12x sources" not in facts and "flashinfer sources" not in facts:
            return {}
        return {name: value for name, value in facts.items() if name not in _NOT_OF_SPEED}

    def path(self, name: str) -> Path:
        return self.folder / name.removeprefix(f"{self.prefix}/")

    def record_names(self) -> Iterator[str]:
        for path in self.folder.glob(f"{RECEIPTS}/*"):
            yield f"{self.prefix}/{RECEIPTS}/{path.name}"

    def name_of_file(self, record: str, listed_as: str) -> str:
        return f"{self.prefix}/{listed_as}"

    def place_of(self, record: str) -> Path:
        return self.path(record)

    def is_complete(self, content: Mapping[str, Any]) -> bool:
        binaries = content.get("binaries")
        return (
            isinstance(binaries, dict)
            and binaries.keys() <= content["files"].keys()
            and type(content.get("scratch_bytes")) is int
        )

    def add(self, record: str, content: Mapping[str, Any], files: Mapping[str, bytes]) -> None:
        for name, data in files.items():
            if not has_checksum(self.path(name), checksum(data)):
                _write_whole(self.path(name), data)
        # Last, so that a receipt never lists a file that is not there yet.
        _write_whole(self.path(record), json.dumps(content).encode())

    @contextmanager
    def opened(self, for_sharing: bool) -> Iterator[Self]:
        with b12x_folder(self.cache_folder) as folder:
            yield type(self)(self.cache_folder, folder)

    def leftovers(self) -> Iterator[Path]:
        for path in self.folder.glob("*/.*"):
            if re.fullmatch(DRAFT_PATTERN, path.name):
                yield path

    def unlisted_binaries(self, listed: Set[Path]) -> set[Path]:
        return {path for path in self.folder.glob("*/*.o") if path not in listed}

    def shared_files_to_prune(
        self, kept: Set[Path], dropped: Mapping[Path, str], is_unused: Callable[[Path], bool]
    ) -> Iterator[tuple[Path, str]]:
        # A binary's `.o`, `.json` and `.lock` stay or go together.
        kept_stems = {path.with_suffix("") for path in kept}
        is_our_folder = self.folder == self.cache_folder / self.prefix
        for path in self.folder.glob("[0-9a-f][0-9a-f]/*"):
            is_b12x_file = re.fullmatch(rf"{KEY_PATTERN}(\.(o|json|lock))?", path.name)
            if not is_b12x_file or path.with_suffix("") in kept_stems:
                continue
            if path.with_suffix(".o") in dropped:
                yield path, dropped[path.with_suffix(".o")]
            elif is_our_folder and is_unused(path):
                # What b12x compiled on a GPU, outside any worker, has no receipt. In a folder that
                # the user chose, such a file may be another program's.
                yield path, "unused"


def _write_whole(path: Path, data: bytes) -> None:
    """Write and rename. If `path` is a link into a read-only cache, this replaces the link."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = draft_beside(path)
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _users_folder() -> Path | None:
    """Return the folder that the user has pointed b12x to, if any."""
    with _lock:
        chosen = None if _our_folders else os.environ.get(VARIABLE)
    return Path(chosen).absolute() if chosen else None


@contextmanager
def b12x_folder(cache_folder: Path) -> Iterator[Path]:
    """Point b12x at its folder in our cache, or at a writable copy: it fails in a read-only one."""
    users_folder = _users_folder()
    if users_folder is not None:
        yield users_folder
        return
    with writable(cache_folder / B12xStore.prefix, "*/*.o", others=["*/*.json"]) as folder:
        with _lock:
            _our_folders.append(folder)
            os.environ[VARIABLE] = str(folder)
        try:
            yield folder
        finally:
            with _lock:
                _our_folders.remove(folder)
                os.environ.pop(VARIABLE, None)
                if _our_folders:
                    os.environ[VARIABLE] = str(_our_folders[-1])


@cache
def _packages() -> dict[str, str]:
    facts = {"python": platform.python_version(), "machine": platform.machine()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            facts[package] = metadata.version(package)
    # A patched b12x keeps its version, and keys its binaries on its sources.
    for package, pattern in ("b12x", "**/*.py"), ("flashinfer", "experimental/b12x/**/*.py"):
        with suppress(ImportError, ValueError):
            spec = find_spec(package)
            if spec is None or spec.submodule_search_locations is None:
                continue
            for place in spec.submodule_search_locations:
                facts[f"{package} sources"] = digest_of_sources(Path(place).glob(pattern))
    return facts | {"adapter sources": digest_of_sources(Path(__file__).parent.rglob("*.py"))}


def toolchain() -> dict[str, str]:
    """Return what a receipt depends on besides its job."""
    return _packages() | {
        name: value
        for name, value in os.environ.items()
        if (name in _VARIABLES or name.startswith(_PREFIXES)) and name != VARIABLE
    }


def receipt_name(job: dict[str, Any]) -> str:
    """Return where the job's receipt is, within b12x's folder."""
    facts = json.dumps([job, toolchain()], sort_keys=True)
    return f"{RECEIPTS}/{checksum(facts.encode())}.json"


def read_receipt(folder: Path, job: dict[str, Any]) -> dict[str, Any] | None:
    """Return a worker's answer to `job`, if all of its files are still as it left them."""
    path = folder / receipt_name(job)
    receipt = read_record(path)
    if receipt is None:
        return None
    if not all(has_checksum(folder / name, sha) for name, sha in receipt["files"].items()):
        return None
    mark_used(path)
    binaries = {str(folder / name): kernel for name, kernel in receipt["binaries"].items()}
    return {"binaries": binaries, "compiled": [], "scratch_bytes": receipt["scratch_bytes"]}


def write_receipt(
    folder: Path, job: dict[str, Any], answer: dict[str, Any], about: dict[str, Any]
) -> None:
    """Record a worker's answer. If that fails, the next start only asks a worker again."""
    binaries = {
        str(Path(path).relative_to(folder)): kernel for path, kernel in answer["binaries"].items()
    }
    files = [str(Path(name).with_suffix(kind)) for name in binaries for kind in (".o", ".json")]
    with suppress(OSError):
        receipt = {
            "binaries": binaries,
            "scratch_bytes": answer["scratch_bytes"],
            "files": {name: checksum((folder / name).read_bytes()) for name in files},
            "about": {**about, "toolchain": toolchain()},
        }
        _write_whole(folder / receipt_name(job), json.dumps(seal(receipt)).encode())
