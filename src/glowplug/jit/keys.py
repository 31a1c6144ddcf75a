"""The part of a binary's cache key that stands for its kernel's code.

Triton finds the helpers that a kernel calls by parsing each of them, which takes a fifth of a warm
start. It also overlooks the fields of the NamedTuples that they pass. Our own kernels name their
helpers directly, so Python's code objects already list them.
"""

import hashlib
from collections.abc import Iterator
from functools import cache
from types import CodeType, ModuleType
from typing import Any

from glowplug._util.code_objects import with_inner_code
from glowplug.jit.binary import Binary, Kernel

_OUR_KERNELS = "glowplug.backends.triton.kernels."


def code_key(binary: Binary, source: Any) -> str:
    """Return a key for the kernel's code and the variant. `source` is its `ASTSource`."""
    if not _is_ours(binary.kernel):
        # A user's kernel may reach its helpers in any way that Triton allows.
        return source.hash()
    variant = binary.signature, binary.constexprs, binary.divisibility
    return f"{_checksum_of(binary.kernel)} {variant!r}"


def code_size(kernel: Kernel) -> int:
    """Return about how many characters its source has. Those of our own include their helpers."""
    return len(_description_of(kernel) if _is_ours(kernel) else kernel.function.src)


def _is_ours(kernel: Kernel) -> bool:
    return kernel.function.fn.__module__.startswith(_OUR_KERNELS)


@cache
def _description_of(kernel: Kernel) -> str:
    return repr(describe_code(kernel.function))


@cache
def _checksum_of(kernel: Kernel) -> str:
    return hashlib.sha256(_description_of(kernel).encode()).hexdigest()


def describe_code(function: Any) -> list[tuple[Any, ...]]:
    """Describe a jitted function, and each helper and NamedTuple that it uses, however deeply."""
    from triton.runtime import JITFunction

    descriptions: list[tuple[Any, ...]] = []
    seen: set[int] = set()
    waiting = [function]
    while waiting:
        value = waiting.pop()
        if id(value) in seen or _is_triton(value):
            continue
        seen.add(id(value))
        if isinstance(value, JITFunction):
            # A binary holds line numbers, for profilers and error messages.
            first_line = value.fn.__code__.co_firstlineno
            descriptions.append((value.src, first_line, value.noinline, value.fn.__defaults__))
            scope = value.fn.__globals__
            waiting += [scope[name] for name in _names_in(value.fn.__code__) if name in scope]
        elif isinstance(value, type) and hasattr(value, "_fields"):
            descriptions.append((value.__name__, value._fields, vars(value)["_field_defaults"]))
        else:
            # If this were left out, a change to it would go unnoticed and leave stale binaries.
            raise TypeError(
                f"{function.fn.__name__} uses the global {value!r:.60}; our kernels may use only "
                "Triton's modules, jitted functions and NamedTuples"
            )
    return descriptions


def _is_triton(value: Any) -> bool:
    """Triton's own code is covered by the toolchain's part of the key."""
    return isinstance(value, ModuleType) and value.__name__.partition(".")[0] == "triton"


def _names_in(code: CodeType) -> Iterator[str]:
    """Yield the global and attribute names that the code mentions, in comprehensions too."""
    for part in with_inner_code(code):
        yield from part.co_names
