"""Which function runs which opcode.

A pattern must match the whole opcode, so an unknown modifier raises just as an unknown name does.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

from tests.simulator.errors import Unsupported

# The dtype that holds each PTX type. Floats stay as bits until an instruction decodes them.
DTYPES = {"pred": np.dtype(bool)}
for bits, float_types in {
    8: ("e2m1", "e2m1x2", "e4m3", "ue4m3", "ue8m0"),
    16: ("f16", "bf16", "e4m3x2", "ue8m0x2"),
    32: ("f32", "f16x2", "bf16x2"),
    64: ("f64", "f32x2"),
}.items():
    DTYPES |= dict.fromkeys((f"b{bits}", f"u{bits}", *float_types), np.dtype(f"uint{bits}"))
    DTYPES[f"s{bits}"] = np.dtype(f"int{bits}")

# It is called with the blocks, the opcode, and then the operands.
Run = Callable[..., None]


@dataclass(frozen=True)
class Opcode:
    """An opcode such as `cvt.rn.f16.f32`, split at its dots.

    types: those of `parts` that are types. `dtype` holds the first of them.
    scope: which threads must run it together: one "thread", a "warp" or the "block".
    """

    name: str
    parts: tuple[str, ...]
    types: tuple[str, ...]
    dtype: np.dtype | None
    run: Run
    scope: str


_handlers: list[tuple[str, Run, str]] = []


def instruction(*patterns: str, scope: str = "thread") -> Callable[[Run], Run]:
    """Register a function for opcodes. A pattern is a regular expression with literal dots."""

    def register(run: Run) -> Run:
        _handlers.extend((pattern.replace(".", r"\."), run, scope) for pattern in patterns)
        return run

    return register


@cache
def decode(text: str) -> Opcode:
    for pattern, run, scope in _handlers:
        if re.fullmatch(pattern, text):
            parts = tuple(text.split("."))
            types = tuple(part for part in parts if part in DTYPES)
            return Opcode(parts[0], parts, types, DTYPES[types[0]] if types else None, run, scope)
    raise Unsupported(f"the instruction {text} is not simulated")
