"""Execute the few PTX instructions that the kernels use inline, from their text.

A register is a uint32 array with one entry per invocation.
"""

import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch


def _permute_bytes(low: np.ndarray, high: np.ndarray, selectors: np.ndarray) -> np.ndarray:
    source = np.stack([low, high], axis=1).view(np.uint8)
    picked = []
    for position in range(4):
        selector = int(selectors[0]) >> 4 * position & 15
        byte = source[:, selector & 7]
        picked.append((byte >> 7) * np.uint8(255) if selector & 8 else byte)
    return np.stack(picked, axis=1).view(np.uint32)[:, 0]


def _on_pairs(dtype: torch.dtype, operation: Callable[..., Any]) -> Callable[..., np.ndarray]:
    """Apply `operation` to both 16-bit halves in float64, and round at the end."""

    def run(*registers: np.ndarray) -> np.ndarray:
        halves = (torch.from_numpy(np.array(r)).view(dtype).double() for r in registers)
        return operation(*halves).to(dtype).view(torch.uint32).numpy()

    return run


def _to_e4m3_pair(high: np.ndarray, low: np.ndarray) -> np.ndarray:
    values = torch.from_numpy(np.stack([low, high], axis=1)).view(torch.float32).clamp(-448, 448)
    return values.to(torch.float8_e4m3fn).view(torch.uint16).numpy()[:, 0].astype(np.uint32)


_INSTRUCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "mov.b32": lambda a: a,
    "and.b32": np.bitwise_and,
    "shl.b32": np.left_shift,
    "prmt.b32": _permute_bytes,
    "cvt.rn.satfinite.e4m3x2.f32": _to_e4m3_pair,
    "fma.rn.bf16x2": _on_pairs(torch.bfloat16, lambda a, b, c: a * b + c),
    "mul.rn.f16x2": _on_pairs(torch.float16, lambda a, b: a * b),
}


@cache
def _parse(text: str) -> list[tuple[str, list[list[str]]]]:
    """Return (opcode, operands) pairs. An operand is one name, or the two halves in `{a, b}`."""
    program = []
    for statement in text.strip().removeprefix("{").removesuffix("}").split(";"):
        opcode, _, rest = statement.strip().partition(" ")
        if opcode in ("", ".reg"):
            continue
        if opcode not in _INSTRUCTIONS:
            raise NotImplementedError(f"the PTX instruction {opcode} is not emulated")
        operands = re.findall(r"\{.*?\}|[$\w]+", rest)
        program.append((opcode, [re.findall(r"[$\w]+", operand) for operand in operands]))
    return program


def _register_type(dtype: Any, pack: int) -> np.dtype:
    """The `pack` elements of one invocation fill as few registers as can hold them."""
    return np.dtype(f"uint{8 * min(4, np.dtype(dtype).itemsize * pack)}")


def evaluate(
    text: str, inputs: Sequence[np.ndarray], output_dtypes: Sequence[Any], pack: int
) -> list[np.ndarray]:
    """Run `text` as `tl.inline_asm_elementwise` would.

    Triton does not say which elements share an invocation. Here they are far apart, so that code
    which counts on getting neighbours gives wrong results.
    """
    count = inputs[0].size // pack
    widths = [max(1, np.dtype(dtype).itemsize * pack // 4) for dtype in output_dtypes]
    registers: dict[str, np.ndarray] = {}
    for array in inputs:
        groups = np.ascontiguousarray(array.reshape(pack, count).T)
        for column in groups.view(_register_type(array.dtype, pack)).T:
            registers[f"${sum(widths) + len(registers)}"] = column.astype(np.uint32)

    def read(names: list[str]) -> np.ndarray:
        if len(names) == 2:
            return registers[names[0]] | registers[names[1]] << 16
        if names[0][0].isdigit():
            return np.full(count, int(names[0], 0), np.uint32)
        return registers[names[0]]

    for opcode, (destination, *sources) in _parse(text):
        value = _INSTRUCTIONS[opcode](*map(read, sources))
        parts = (value & 0xFFFF, value >> 16) if len(destination) == 2 else (value,)
        registers.update(zip(destination, parts, strict=True))

    names = (f"${index}" for index in range(sum(widths)))
    outputs = []
    for dtype, width in zip(output_dtypes, widths, strict=True):
        groups = np.stack([registers[next(names)] for _ in range(width)], axis=1)
        elements = groups.astype(_register_type(dtype, pack)).view(dtype)
        outputs.append(elements.T.reshape(inputs[0].shape))
    return outputs
