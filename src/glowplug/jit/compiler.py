"""Turn a `Binary` into a cubin for an architecture. Needs no GPU."""

import hashlib
import json
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from traceback import format_exception
from typing import Any

from glowplug._util.counters import count
from glowplug.cache.entries import Entry
from glowplug.cache.folders import cache_folder, warn_unwritable
from glowplug.jit import stages
from glowplug.jit.binary import Binary
from glowplug.jit.isolation import uncached
from glowplug.jit.keys import code_key
from glowplug.jit.store import TritonStore
from glowplug.jit.toolchain import backend_for, described_toolchain, toolchain, triton_version
from glowplug.target import Target

logger = logging.getLogger(__name__)


class TooLargeError(RuntimeError):
    """A binary needs more shared memory than the target has."""


@dataclass(frozen=True)
class Build:
    """A compiled binary.

    Attributes:
        kernel: Triton's `CompiledKernel`, not yet loaded on any device.
        compiled: False if it came from memory or from the cache.
        key, about, files: its entry in the cache.
    """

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


_PARSER_RETRIES = 4
_WARP_THREADS = 32
_MAX_THREAD_REGISTERS = 255
_SM_REGISTERS = 65536

# Both by architecture and binary.
_builds: dict[tuple[int, Binary], Build] = {}
_locks: dict[tuple[int, Binary], threading.Lock] = {}
_setup_lock = threading.Lock()
_warmup_folders: list[Path] = []


def _after_fork() -> None:
    """The threads that held the locks are not in the child."""
    global _setup_lock
    _setup_lock = threading.Lock()
    _locks.clear()


os.register_at_fork(after_in_child=_after_fork)


def interpreting() -> bool:
    from triton import knobs

    return bool(knobs.runtime.interpret)


def is_built(binary: Binary, target: Target) -> bool:
    return (target.arch, binary) in _builds


@contextmanager
def warming_into(folder: Path) -> Iterator[None]:
    """Make `folder` the default cache, so that a call that overtakes a warmup shares its files."""
    _warmup_folders.append(folder)
    try:
        yield
    finally:
        _warmup_folders.remove(folder)


def _default_folder() -> Path:
    # One copy, since a warmup may end on another thread between two looks at the list.
    folders = list(_warmup_folders)
    return folders[-1] if folders else cache_folder()


def build(binary: Binary, target: Target, folder: Path | None = None, wait: bool = True) -> Build:
    """Return the binary from memory, the cache or the compiler. Safe to call from many threads.

    Given a `folder`, the binary also ends up there if this process first had it from another.
    Without `wait`, this raises `Busy` if another process is compiling it.
    """
    key = target.arch, binary
    with _locks.setdefault(key, threading.Lock()):
        if key in _builds:
            result = replace(_builds[key], compiled=False, seconds=0.0)
            if folder is not None and TritonStore(folder).entry(result.key).read() is None:
                _save(result, folder)
        else:
            obtain = partial(_obtain, binary, target, folder or _default_folder(), wait)
            result = _retry_parser_race(obtain)
        if result.shared_bytes > target.shared_bytes:
            raise TooLargeError(
                f"{binary} needs {result.shared_bytes} bytes of shared memory; "
                f"{target} has {target.shared_bytes}"
            )
        _builds[key] = result
        return result


def _retry_parser_race(attempt: Callable[[], Build]) -> Build:
    """Some releases of Python 3.11 and 3.12 fail now and then when two threads parse at once."""
    for _ in range(_PARSER_RETRIES):
        try:
            return attempt()
        except Exception as error:
            if "AST constructor recursion depth mismatch" not in "".join(format_exception(error)):
                raise
    return attempt()


@dataclass(frozen=True)
class Recipe:
    """What Triton's compiler is given, and the cache's key and description for that."""

    source: Any
    options: dict[str, Any]
    key: str
    about: dict[str, Any]

    def to_build(
        self, kernel: Any, files: dict[str, bytes], *, compiled: bool, seconds: float
    ) -> Build:
        return Build(kernel, compiled, seconds, key=self.key, about=self.about, files=files)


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
    options = _options_for(binary, target)
    with _setup_lock:
        # These are memoised, but threads that arrive together would each do the slow first call.
        tools = toolchain(target.arch)
        settings = backend_for(target.arch).parse_options(options)
        code = code_key(binary, source)
        facts = json.dumps([tools, target.arch, code, settings.hash()], sort_keys=True)
    about = {
        "name": binary.name,
        "arch": target.arch,
        "toolchain": described_toolchain(target.arch),
    }
    return Recipe(source, options, hashlib.sha256(facts.encode()).hexdigest(), about)


def _options_for(binary: Binary, target: Target) -> dict[str, Any]:
    options: dict[str, Any] = {
        "num_warps": binary.warps,
        "num_stages": binary.stages,
        "enable_fp_fusion": True,
    }
    if binary.all_registers:
        threads = _WARP_THREADS * binary.warps
        options["maxnreg"] = min(_MAX_THREAD_REGISTERS, _SM_REGISTERS // threads)
    if target.arch == 121 and triton_version() < (3, 8):
        # These releases do not know that SM121 has SM120's FP8 and FP4 tensor cores. The option
        # steers only the lowering: the assembler still builds for the target.
        options["arch"] = "sm120"
    return options


def _obtain(binary: Binary, target: Target, folder: Path, wait: bool) -> Build:
    """Read the binary from the cache in `folder`, or compile it and put it there."""
    start = time.perf_counter()
    recipe = recipe_for(binary, target)
    entry = TritonStore(folder).entry(recipe.key)
    result = _read(recipe, entry, start)
    if result is None:
        with entry.locked(wait):
            # The process that held the lock may have built it.
            result = _read(recipe, entry, start)
            if result is None:
                result = _compile(recipe, target)
                _save(result, folder)
    return result


def _read(recipe: Recipe, entry: Entry, start: float) -> Build | None:
    """Return the binary in `entry`, or None if that is missing or damaged."""
    from triton.compiler import CompiledKernel

    files = entry.read()
    if files is None:
        return None
    paths = {name: str(entry.path / name) for name in files}
    try:
        kernel = CompiledKernel(recipe.source, paths, recipe.key)
    except OSError:
        # A sound entry is never rewritten, but it may have been pruned since it was checked.
        return None
    count("binaries_from_cache")
    return recipe.to_build(kernel, files, compiled=False, seconds=time.perf_counter() - start)


def _compile(recipe: Recipe, target: Target) -> Build:
    start = time.perf_counter()
    with uncached() as folder:
        if stages.needs_triton_compile():
            kernel = _triton_compile(recipe, target)
        else:
            kernel = stages.compile_into(
                folder, recipe.source, recipe.options, target.arch, recipe.key
            )
        files = {
            name: Path(path).read_bytes()
            for name, path in kernel.metadata_group.items()
            if name.endswith((".json", ".cubin"))
        }
    seconds = time.perf_counter() - start
    count("binaries_compiled")
    count("compile_seconds", seconds)
    logger.debug("compiled %s for %s in %.2f s", recipe.about["name"], target, seconds)
    return recipe.to_build(kernel, files, compiled=True, seconds=seconds)


def _triton_compile(recipe: Recipe, target: Target) -> Any:
    import triton
    from triton.runtime.cache import triton_key

    with _setup_lock:
        # Memoised, and slow the first time: let one thread compute it.
        triton_key()
    return triton.compile(recipe.source, backend_for(target.arch).target, recipe.options)


def _save(result: Build, folder: Path) -> None:
    try:
        TritonStore(folder).entry(result.key).write(result.files, result.about)
    except OSError as error:
        warn_unwritable(folder, error)
