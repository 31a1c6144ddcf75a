"""b12x's part of the cache: its own files, and a receipt for each bucket that was built.

A receipt lists a bucket's files with their checksums, so a full cache needs no compile worker.
"""

import hashlib
import json
import os
import platform
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any

from glowplug.jit.cache import digest, warn_unwritable

VARIABLE = "B12X_COMPILE_CACHE_DIR"
_RECEIPTS = "receipts-v1"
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


@contextmanager
def b12x_folder(cache_folder: Path) -> Iterator[Path]:
    """Point b12x at `b12x` inside our cache, unless the user has pointed it somewhere."""
    if chosen := os.environ.get(VARIABLE):
        yield Path(chosen).absolute()
        return
    folder = cache_folder / "b12x"
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            TemporaryFile(dir=folder).close()
        except OSError as error:
            folder = stack.enter_context(_writable_view(folder, error))
        os.environ[VARIABLE] = str(folder)
        stack.callback(os.environ.pop, VARIABLE, None)
        yield folder


@contextmanager
def _writable_view(folder: Path, error: OSError) -> Iterator[Path]:
    """b12x fails on a miss in a folder that it cannot write, so it gets links to the files."""
    with TemporaryDirectory(prefix="glowplug-") as name:
        view = Path(name)
        for path in (*folder.glob("*/*.o"), *folder.glob("*/*.json")):
            (view / path.parent.name).mkdir(exist_ok=True)
            (view / path.parent.name / path.name).symlink_to(path)
        yield view
        if not all(path.is_symlink() for path in view.glob("*/*.o")):
            warn_unwritable(folder.parent, error)


@cache
def _toolchain() -> list[str]:
    """What a receipt depends on besides its job, the adapters' own source included."""
    facts = [platform.python_version(), platform.machine()]
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            facts.append(f"{package} {metadata.version(package)}")
    return facts + [digest(path) for path in sorted(Path(__file__).parent.glob("*.py"))]


def _receipt_path(folder: Path, job: dict[str, Any]) -> Path:
    settings = {
        name: value
        for name, value in os.environ.items()
        if (name in _VARIABLES or name.startswith(_PREFIXES)) and name != VARIABLE
    }
    key = json.dumps([job, _toolchain(), settings], sort_keys=True)
    return folder / _RECEIPTS / f"{hashlib.sha256(key.encode()).hexdigest()}.json"


def read_receipt(folder: Path, job: dict[str, Any]) -> dict[str, Any] | None:
    """Return a worker's answer to `job` if all of its files are still as it left them."""
    try:
        receipt = json.loads(_receipt_path(folder, job).read_bytes())
        if all(digest(folder / name) == known for name, known in receipt["files"].items()):
            binaries = {str(folder / name): str(k) for name, k in receipt["binaries"].items()}
            size = int(receipt["scratch_bytes"])
            return {"binaries": binaries, "compiled": [], "scratch_bytes": size}
    except (OSError, ValueError, TypeError, LookupError, AttributeError):
        pass
    return None


def write_receipt(folder: Path, job: dict[str, Any], answer: dict[str, Any]) -> None:
    binaries = {str(Path(path).relative_to(folder)): k for path, k in answer["binaries"].items()}
    names = [str(Path(name).with_suffix(kind)) for name in binaries for kind in (".o", ".json")]
    path = _receipt_path(folder, job)
    draft = path.with_name(f".{uuid.uuid4().hex}")
    # Without a receipt, the next start only asks a worker again.
    with suppress(OSError):
        receipt = {"binaries": binaries, "scratch_bytes": answer["scratch_bytes"]}
        receipt["files"] = {name: digest(folder / name) for name in names}
        path.parent.mkdir(exist_ok=True)
        draft.write_text(json.dumps(receipt))
        shutil.move(draft, path)
