"""Turn a `Binary` into a cubin for an architecture. Needs no GPU."""

import hashlib
import json
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from traceback import format_exception
from typing import Any

from glowplug._util.counters import count
from glowplug.cache.entries import Entry, cache_folder, mark_used, warn_unwritable
from glowplug.jit.binary import Binary
from glowplug.jit.isolation import scratch_folder, uncached
from glowplug.jit.toolchain import backend_for, kernel_sources, toolchain
from glowplug.target import Target


class TooLargeError(RuntimeError):
    """A binary needs more shared memory than the target has."""


@dataclass(frozen=True)
class Build:
    """`kernel` is Triton's `CompiledKernel`, bound to no device. `compiled` is False for a hit."""

    kernel: Any
    compiled: bool
    seconds: float
    key: str
    about: dict[str, Any]
    files: dict[str, bytes]

    @property
    def cubin(self) -> bytes:
        return self.kernel.asm["cubin"]

    @property
    def shared_bytes(self) -> int:
        return self.kernel.metadata.shared


_RETRIES = 4
_THREAD_REGISTERS, _SM_REGISTERS = 255, 65536
_builds: dict[tuple[int, Binary], Build] = {}
_locks: dict[tuple[int, Binary], threading.Lock] = {}
_setup_lock = threading.Lock()
# The folders of the warmups that are running. A call that gets ahead of one uses its folder.
warming: list[Path] = []


def _after_fork() -> None:
    """The threads that held the locks are not in the child."""
    global _setup_lock
    _setup_lock = threading.Lock()
    _locks.clear()


os.register_at_fork(after_in_child=_after_fork)


def triton_version() -> tuple[int, int]:
    import triton

    major, minor = triton.__version__.split(".")[:2]
    return int(major), int(minor)


def interpreting() -> bool:
    from triton import knobs

    return bool(knobs.runtime.interpret)


def is_built(binary: Binary, target: Target) -> bool:
    return (target.arch, binary) in _builds


def build(binary: Binary, target: Target, folder: Path | None = None, wait: bool = True) -> Build:
    """Return the binary from memory, the cache or the compiler. Safe to call from many threads.

    Given a `folder`, the binary also ends up there if this process first had it from another.
    Without `wait`, this raises `Busy` if another process is compiling it.
    """
    key = target.arch, binary
    with _locks.setdefault(key, threading.Lock()):
        if (result := _builds.get(key)) is None:
            place = folder or cache_folder(*warming[-1:])
            result = _retried(partial(_obtain, binary, target, place, wait))
        else:
            result = replace(result, compiled=False, seconds=0.0)
            if folder is not None and Entry(folder, result.key).read() is None:
                _store(result, folder)
        if result.shared_bytes > target.shared_bytes:
            raise TooLargeError(
                f"{binary} needs {result.shared_bytes} bytes of shared memory; "
                f"{target} has {target.shared_bytes}"
            )
        _builds[key] = result
        return result


def _retried(attempt: Callable[[], Build]) -> Build:
    """Some releases of Python 3.11 and 3.12 fail now and then when two threads parse at once."""
    for _ in range(_RETRIES):
        try:
            return attempt()
        except Exception as error:
            if "AST constructor recursion depth mismatch" not in "".join(format_exception(error)):
                raise
    return attempt()


@dataclass(frozen=True)
class Recipe:
    """What `triton.compile` is given, and the cache's key and description for that."""

    source: Any
    options: dict[str, Any]
    key: str
    about: dict[str, Any]


def recipe_for(binary: Binary, target: Target) -> Recipe:
    from triton.compiler import ASTSource

    if interpreting():
        raise ValueError("TRITON_INTERPRET is set, and the interpreter compiles nothing")
    hints = {
        (index,): [["tt.divisibility", binary.divisibility[name]]]
        for index, name in enumerate(binary.signature)
        if name in binary.divisibility
    }
    source = ASTSource(binary.kernel.function, binary.signature, binary.constexprs, hints)
    options: dict[str, Any] = {"num_warps": binary.warps, "num_stages": binary.stages}
    options["enable_fp_fusion"] = True
    if binary.all_registers:
        options["maxnreg"] = min(_THREAD_REGISTERS, _SM_REGISTERS // (32 * binary.warps))
    if target.arch == 121 and triton_version() < (3, 8):
        # These releases do not know that SM121 has SM120's FP8 and FP4 tensor cores. The option
        # steers only the lowering: the assembler still builds for the target.
        options["arch"] = "sm120"
    with _setup_lock:
        # These are memoised, but threads that arrive together would each do the slow first call.
        tools, settings = toolchain(target.arch), backend_for(target.arch).parse_options(options)
        facts = json.dumps([tools, target.arch, source.hash(), settings.hash()], sort_keys=True)
    about = {
        "name": binary.name,
        "arch": target.arch,
        "toolchain": described_toolchain(target.arch),
    }
    return Recipe(source, options, hashlib.sha256(facts.encode()).hexdigest(), about)


def described_toolchain(arch: int) -> dict[str, str]:
    return toolchain(arch) | {"kernel sources": kernel_sources()}


def _obtain(binary: Binary, target: Target, folder: Path, wait: bool) -> Build:
    from triton.compiler import CompiledKernel

    start, recipe = time.perf_counter(), recipe_for(binary, target)
    entry = Entry(folder, recipe.key)
    if (files := entry.read()) is None:
        with entry.claimed(wait):
            if (files := entry.read()) is None:
                _store(result := _compile(recipe, target), folder)
                return result
    mark_used(entry.path)
    # From the bytes that were checked, since the entry may be pruned at any time.
    with scratch_folder() as scratch:
        for name, data in files.items():
            (scratch / name).write_bytes(data)
        kernel = CompiledKernel(recipe.source, {n: str(scratch / n) for n in files}, recipe.key)
    count("binaries_from_cache")
    return Build(kernel, False, time.perf_counter() - start, recipe.key, recipe.about, files)


def _compile(recipe: Recipe, target: Target) -> Build:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.cache import triton_key

    start = time.perf_counter()
    with _setup_lock:
        triton_key()
    with uncached():
        kernel = triton.compile(recipe.source, GPUTarget("cuda", target.arch, 32), recipe.options)
        kept = (
            item for item in kernel.metadata_group.items() if item[0].endswith((".json", ".cubin"))
        )
        files = {name: Path(path).read_bytes() for name, path in kept}
    seconds = time.perf_counter() - start
    count("binaries_compiled")
    count("compile_seconds", seconds)
    return Build(kernel, True, seconds, recipe.key, recipe.about, files)


def _store(result: Build, folder: Path) -> None:
    try:
        Entry(folder, result.key).write(result.files, result.about)
    except OSError as error:
        warn_unwritable(folder, error)
