"""Execute the few PTX instructions that the kernels use inline, from their text.

`tl.inline_asm_elementwise` invokes its text once for every `pack` elements. Here all invocations
run together: a register is a uint32 array with one entry per invocation.
"""

import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import DTypeLike

E4M3_MAX = 448
_REGISTER_BYTES = 4

# The name of a register, a number, or the names of the low and the high half in `{a, b}`.
_Operand = list[str]


class _Statement(NamedTuple):
    opcode: str
    destination: _Operand
    sources: list[_Operand]


def _permute_bytes(low: np.ndarray, high: np.ndarray, selectors: np.ndarray) -> np.ndarray:
    """`prmt`: each 4-bit selector picks one of eight bytes. All invocations use the same ones."""
    source_bytes = np.stack([low, high], axis=1).view(np.uint8)
    result_bytes = []
    for position in range(_REGISTER_BYTES):
        selector = (int(selectors[0]) >> (4 * position)) & 0xF
        byte = source_bytes[:, selector & 0b0111]
        if selector & 0b1000:
            # The selector's top bit asks for the byte's sign, copied to all eight bits.
            byte = (byte >> 7) * np.uint8(0xFF)
        result_bytes.append(byte)
    return np.stack(result_bytes, axis=1).view(np.uint32)[:, 0]


def _look_up_bits(a: np.ndarray, b: np.ndarray, c: np.ndarray, table: np.ndarray) -> np.ndarray:
    """`lop3`: the bits of `a`, `b` and `c` at each position number a bit of `table`."""
    result = np.zeros_like(a)
    for entry in range(8):
        if int(table[0]) >> entry & 1:
            result |= (a if entry & 4 else ~a) & (b if entry & 2 else ~b) & (c if entry & 1 else ~c)
    return result


def _on_pairs(
    dtype: torch.dtype, operation: Callable[..., torch.Tensor]
) -> Callable[..., np.ndarray]:
    """Apply `operation` to both 16-bit halves in float64, and round at the end."""

    def run(*registers: np.ndarray) -> np.ndarray:
        operands = [torch.from_numpy(np.array(each)).view(dtype).double() for each in registers]
        return operation(*operands).to(dtype).view(torch.uint32).numpy()

    return run


def _to_e4m3_pair(high: np.ndarray, low: np.ndarray) -> np.ndarray:
    """Round two float32 values to FP8, saturating, and put them in a register's low 16 bits."""
    values = torch.from_numpy(np.stack([low, high], axis=1)).view(torch.float32)
    rounded = values.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)
    return rounded.view(torch.uint16).numpy()[:, 0].astype(np.uint32)


_INSTRUCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "mov.b32": lambda a: a,
    "and.b32": np.bitwise_and,
    "shl.b32": np.left_shift,
    "prmt.b32": _permute_bytes,
    "lop3.b32": _look_up_bits,
    "cvt.rn.satfinite.e4m3x2.f32": _to_e4m3_pair,
    "fma.rn.bf16x2": _on_pairs(torch.bfloat16, lambda a, b, c: a * b + c),
    "add.rn.f16x2": _on_pairs(torch.float16, lambda a, b: a + b),
    "mul.rn.f16x2": _on_pairs(torch.float16, lambda a, b: a * b),
}


@cache
def _parse(text: str) -> list[_Statement]:
    statements = []
    for line in text.strip().removeprefix("{").removesuffix("}").split(";"):
        opcode, _, operand_text = line.strip().partition(" ")
        # A register needs no declaration here: it exists once it is written.
        if opcode in ("", ".reg"):
            continue
        if opcode not in _INSTRUCTIONS:
            raise NotImplementedError(f"the PTX instruction {opcode} is not emulated")
        operands = re.findall(r"\{.*?\}|[$\w]+", operand_text)
        destination, *sources = [re.findall(r"[$\w]+", operand) for operand in operands]
        statements.append(_Statement(opcode, destination, sources))
    return statements


class _Registers:
    """The registers of all invocations, by name."""

    def __init__(self, invocations: int) -> None:
        self._invocations = invocations
        self._values: dict[str, np.ndarray] = {}

    def read(self, operand: _Operand) -> np.ndarray:
        if len(operand) == 2:
            low, high = operand
            return self._values[low] | (self._values[high] << 16)
        (name,) = operand
        if name[0].isdigit():
            return np.full(self._invocations, int(name, 0), np.uint32)
        return self._values[name]

    def write(self, operand: _Operand, value: np.ndarray) -> None:
        if len(operand) == 2:
            low, high = operand
            self._values[low] = value & 0xFFFF
            self._values[high] = value >> 16
        else:
            (name,) = operand
            self._values[name] = value


def evaluate(
    text: str, inputs: Sequence[np.ndarray], output_dtypes: Sequence[DTypeLike], pack: int
) -> list[np.ndarray]:
    """Run `text` as `tl.inline_asm_elementwise` would.

    The registers `$0`, `$1` and so on hold the outputs first, and then the inputs.
    """
    registers = _Registers(invocations=inputs[0].size // pack)
    output_widths = [_registers_for(dtype, pack) for dtype in output_dtypes]

    number = sum(output_widths)
    for array in inputs:
        for value in _to_registers(array, pack):
            registers.write([f"${number}"], value)
            number += 1

    for statement in _parse(text):
        sources = [registers.read(source) for source in statement.sources]
        registers.write(statement.destination, _INSTRUCTIONS[statement.opcode](*sources))

    outputs = []
    first = 0
    for dtype, width in zip(output_dtypes, output_widths, strict=True):
        values = [registers.read([f"${number}"]) for number in range(first, first + width)]
        outputs.append(_from_registers(values, dtype, pack).reshape(inputs[0].shape))
        first += width
    return outputs


def _registers_for(dtype: DTypeLike, pack: int) -> int:
    """The `pack` elements of one invocation fill as few registers as can hold them."""
    return max(1, np.dtype(dtype).itemsize * pack // _REGISTER_BYTES)


def _used_part_of_register(dtype: DTypeLike, pack: int) -> np.dtype:
    """Return an integer type as wide as the part of each register that the elements fill."""
    used_bytes = min(_REGISTER_BYTES, np.dtype(dtype).itemsize * pack)
    return np.dtype(f"uint{8 * used_bytes}")


def _to_registers(array: np.ndarray, pack: int) -> list[np.ndarray]:
    """Deal an input's elements out to the invocations.

    Triton does not say which elements share an invocation. Here they are far apart, so that code
    which counts on getting neighbours gives wrong results.
    """
    by_invocation = np.ascontiguousarray(array.reshape(pack, array.size // pack).T)
    packed = by_invocation.view(_used_part_of_register(array.dtype, pack))
    return [column.astype(np.uint32) for column in packed.T]


def _from_registers(values: Sequence[np.ndarray], dtype: DTypeLike, pack: int) -> np.ndarray:
    """Undo `_to_registers`, but for the shape."""
    packed = np.stack(values, axis=1).astype(_used_part_of_register(dtype, pack))
    by_invocation = packed.view(dtype)
    return by_invocation.T
