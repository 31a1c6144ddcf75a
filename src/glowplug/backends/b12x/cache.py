"""b12x's part of the cache: its own files, and a receipt for each bucket that was built.

A receipt lists a bucket's files with their checksums, so a full cache needs no compile worker.
"""

import hashlib
import json
import os
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from glowplug._util.files import replacing
from glowplug.cache.entries import digest, mark_used, read_record, seal, writable
from glowplug.jit.toolchain import digest_of_sources

VARIABLE = "B12X_COMPILE_CACHE_DIR"
RECEIPTS = "receipts-v1"
# b12x keys its binaries on these packages and variables, and on most variables with these prefixes.
_PACKAGES = (
    *("b12x", "flashinfer-python", "torch", "triton", "cuda-python", "cuda-bindings"),
    *(
        f"nvidia-cutlass-dsl{part}"
        for part in ("", "-libs-base", "-libs-core", "-libs-cu12", "-libs-cu13")
    ),
)
_VARIABLES = ("CC", "CXX", "CUDACXX", "CUDA_HOME", "CUDA_PATH", "CUDA_TOOLKIT_PATH")
_PREFIXES = ("B12X_", "CUTE_", "CUTLASS_", "NVCC_")


# The folders that running warmups have pointed the variable to.
_pointed: list[Path] = []
_lock = threading.Lock()


def library_folder(cache_folder: Path) -> Path:
    """Return `b12x` inside our cache, unless the user has pointed b12x somewhere."""
    with _lock:
        chosen = None if _pointed else os.environ.get(VARIABLE)
    return Path(chosen).absolute() if chosen else cache_folder / "b12x"


@contextmanager
def b12x_folder(cache_folder: Path) -> Iterator[Path]:
    """Point b12x at its folder. It fails on a miss in one that it cannot write."""
    with _lock:
        chosen = None if _pointed else os.environ.get(VARIABLE)
    if chosen:
        yield Path(chosen).absolute()
        return
    with writable(cache_folder / "b12x", "*/*.o", "*/*.json") as folder:
        with _lock:
            _pointed.append(folder)
            os.environ[VARIABLE] = str(folder)
        try:
            yield folder
        finally:
            with _lock:
                _pointed.remove(folder)
                os.environ.pop(VARIABLE, None)
                if _pointed:
                    os.environ[VARIABLE] = str(_pointed[-1])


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
            for place in (spec and spec.submodule_search_locations) or ():
                facts[f"{package} sources"] = digest_of_sources(Path(place).glob(pattern))
    return facts | {"adapter sources": digest_of_sources(Path(__file__).parent.glob("*.py"))}


def toolchain() -> dict[str, str]:
    """Return what a receipt depends on besides its job."""
    return _packages() | {
        name: value
        for name, value in os.environ.items()
        if (name in _VARIABLES or name.startswith(_PREFIXES)) and name != VARIABLE
    }


def receipt_name(job: dict[str, Any]) -> str:
    key = json.dumps([job, toolchain()], sort_keys=True)
    return f"{RECEIPTS}/{hashlib.sha256(key.encode()).hexdigest()}.json"


def read_receipt(folder: Path, job: dict[str, Any]) -> dict[str, Any] | None:
    """Return a worker's answer to `job` if all of its files are still as it left them."""
    if (receipt := read_record(folder / receipt_name(job))) is None:
        return None
    with suppress(OSError):
        if all(digest(folder / name) == known for name, known in receipt["files"].items()):
            mark_used(folder / receipt_name(job))
            binaries = {str(folder / name): kernel for name, kernel in receipt["binaries"].items()}
            return {"binaries": binaries, "compiled": [], "scratch_bytes": receipt["scratch_bytes"]}
    return None


def write_receipt(
    folder: Path, job: dict[str, Any], answer: dict[str, Any], about: dict[str, Any]
) -> None:
    binaries = {str(Path(path).relative_to(folder)): k for path, k in answer["binaries"].items()}
    names = [str(Path(name).with_suffix(kind)) for name in binaries for kind in (".o", ".json")]
    # Without a receipt, the next start only asks a worker again.
    with suppress(OSError):
        receipt = {"binaries": binaries, "scratch_bytes": answer["scratch_bytes"]}
        receipt["files"] = {name: digest(folder / name) for name in names}
        receipt["about"] = about | {"toolchain": toolchain()}
        (path := folder / receipt_name(job)).unlink(missing_ok=True)
        with replacing(path) as draft:
            draft.write_text(json.dumps(seal(receipt)))
