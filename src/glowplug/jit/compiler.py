"""Turn a `Binary` into a cubin for an architecture. Needs no GPU."""

import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from glowplug.jit.binary import Binary
from glowplug.jit.cache import cache_folder, cached_in
from glowplug.target import Target


class TooLargeError(RuntimeError):
    """A binary needs more shared memory than the target has."""


@dataclass(frozen=True)
class Build:
    """`kernel` is Triton's `CompiledKernel`, bound to no device. `compiled` is False for a hit."""

    kernel: Any
    folder: Path
    compiled: bool
    seconds: float

    @property
    def cubin(self) -> bytes:
        return self.kernel.asm["cubin"]

    @property
    def shared_bytes(self) -> int:
        return self.kernel.metadata.shared


_builds: dict[tuple[int, Binary], Build] = {}
_locks: dict[tuple[int, Binary], threading.Lock] = {}
_setup_lock = threading.Lock()


def triton_version() -> tuple[int, int]:
    import triton

    major, minor = triton.__version__.split(".")[:2]
    return int(major), int(minor)


def interpreting() -> bool:
    from triton import knobs

    return bool(knobs.runtime.interpret)


def is_built(binary: Binary, target: Target) -> bool:
    return (target.arch, binary) in _builds


def build(binary: Binary, target: Target, folder: Path | None = None) -> Build:
    """Return the binary from memory, the cache or the compiler. Safe to call from many threads.

    Given a `folder`, the binary also ends up there if this process first had it from another.
    """
    key = target.arch, binary
    with _locks.setdefault(key, threading.Lock()):
        known = _builds.get(key)
        if known is not None and folder in (None, known.folder):
            return Build(known.kernel, known.folder, compiled=False, seconds=0.0)
        result = _compile(binary, target, folder or cache_folder())
        if result.shared_bytes > target.shared_bytes:
            raise TooLargeError(
                f"{binary} needs {result.shared_bytes} bytes of shared memory; "
                f"{target} has {target.shared_bytes}"
            )
        _builds[key] = result
        return result


def _compile(binary: Binary, target: Target, folder: Path) -> Build:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.runtime.cache import triton_key

    if interpreting():
        raise ValueError("TRITON_INTERPRET is set, and the interpreter compiles nothing")
    start = time.perf_counter()
    hints = {
        (index,): [["tt.divisibility", binary.divisibility[name]]]
        for index, name in enumerate(binary.signature)
        if name in binary.divisibility
    }
    source = ASTSource(binary.kernel.function, binary.signature, binary.constexprs, hints)
    with _setup_lock:
        # Both are memoised, but threads that arrive together would each do the slow first call.
        triton_key()
        source.hash()
    options: dict[str, Any] = {"num_warps": binary.warps, "num_stages": binary.stages}
    options["enable_fp_fusion"] = True
    if target.arch == 121 and triton_version() < (3, 8):
        # These releases do not know that SM121 has SM120's FP8 and FP4 tensor cores. The option
        # steers only the lowering: the assembler still builds for the target.
        options["arch"] = "sm120"
    with cached_in(folder) as entry:
        kernel = triton.compile(source, GPUTarget("cuda", target.arch, 32), options)
    return Build(kernel, folder, entry.compiled, time.perf_counter() - start)
