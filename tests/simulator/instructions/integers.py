"""Moves, and integer and bit instructions."""

import operator

import numpy as np

from tests.simulator.blocks import PRED, U32, U64, Blocks
from tests.simulator.instructions.registry import DTYPES, Opcode, instruction
from tests.simulator.parsing import Operand

INT = "[su](16|32|64)"
BITS = "b(16|32|64)"


@instruction(f"mov.(pred|{INT}|{BITS}|f32|f64)", "cvta.to.global.u64")
def move(blocks: Blocks, op: Opcode, d: Operand, a: Operand) -> None:
    """A vector operand packs or unpacks a register, with its first element in the lowest bits."""
    width = 8 * op.dtype.itemsize
    if isinstance(a, tuple):
        part_bits = width // len(a)
        packed = blocks.read(a[0], DTYPES[f"b{part_bits}"]).astype(op.dtype)
        for position, name in enumerate(a[1:], 1):
            part = blocks.read(name, DTYPES[f"b{part_bits}"]).astype(op.dtype)
            packed = packed | (part << (position * part_bits))
        blocks.write(d, packed)
    elif isinstance(d, tuple):
        part_bits = width // len(d)
        packed = blocks.read(a, op.dtype)
        for position, name in enumerate(d):
            blocks.write(name, (packed >> (position * part_bits)).astype(DTYPES[f"b{part_bits}"]))
    elif blocks.active is None and a in blocks.registers:
        # This may copy the result of a `wgmma` in flight. The assembler removes such copies.
        blocks.registers[d] = blocks.registers[a]
    else:
        blocks.write(d, blocks.read(a, op.dtype))


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Round towards zero. Division by zero is unspecified, and gives all ones here."""
    return np.where(b == 0, ~b, (a - np.fmod(a, b)) // b)


_OPERATIONS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "mad": lambda a, b, c: a * b + c,
    "div": _divide,
    "rem": np.fmod,
    "min": np.minimum,
    "max": np.maximum,
    "neg": np.negative,
    "abs": np.abs,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
}


@instruction(
    f"(add|sub|mul.lo|mad.lo|div|rem|min|max|neg|abs).{INT}", f"(and|or|xor|not).(pred|{BITS})"
)
def calculate(blocks: Blocks, op: Opcode, d: str, *sources: str) -> None:
    values = [blocks.read(name, op.dtype) for name in sources]
    blocks.write(d, _OPERATIONS[op.name](*values))


@instruction("(min|max).relu.s32")
def choose_at_least_zero(blocks: Blocks, op: Opcode, d: str, a: str, b: str) -> None:
    chosen = _OPERATIONS[op.name](blocks.read(a, op.dtype), blocks.read(b, op.dtype))
    blocks.write(d, np.maximum(chosen, 0))


@instruction("(mul.wide|mad.wide|mul.hi).[su](16|32)")
def multiply_wide(blocks: Blocks, op: Opcode, d: str, a: str, b: str, c: str | None = None) -> None:
    bits = 8 * op.dtype.itemsize
    wide = DTYPES[f"{op.types[0][0]}{2 * bits}"]
    result = np.multiply(blocks.read(a, op.dtype), blocks.read(b, op.dtype), dtype=wide)
    if c is not None:
        result = result + blocks.read(c, wide)
    blocks.write(d, (result >> bits).astype(op.dtype) if "hi" in op.parts else result)


@instruction("mul.hi.[su]64")
def multiply_high_64(blocks: Blocks, op: Opcode, d: str, a: str, b: str) -> None:
    """numpy has no 128-bit integers, so this takes Python's."""
    product = blocks.read(a, op.dtype).astype(object) * blocks.read(b, op.dtype).astype(object)
    blocks.write(d, (product >> 64).astype(op.dtype))


@instruction(f"shl.{BITS}", f"shr.({INT}|{BITS})")
def shift(blocks: Blocks, op: Opcode, d: str, a: str, b: str) -> None:
    """As in PTX, numpy shifts everything out when the count reaches the width."""
    count = int(b) if b.isdigit() else np.minimum(blocks.read(b, U32), 64).astype(op.dtype)
    value = blocks.read(a, op.dtype)
    blocks.write(d, value << count if op.name == "shl" else value >> count)


@instruction("shf.[lr].(wrap|clamp).b32")
def funnel_shift(blocks: Blocks, op: Opcode, d: str, *sources: str) -> None:
    low, high, count = (blocks.read(name, U32).astype(U64) for name in sources)
    count = count & 31 if "wrap" in op.parts else np.minimum(count, 32)
    both = (high << 32) | low
    result = (both << count) >> 32 if "l" in op.parts else both >> count
    blocks.write(d, result.astype(U32))


@instruction("bfe.[su](32|64)")
def extract_field(blocks: Blocks, op: Opcode, d: str, a: str, b: str, c: str) -> None:
    """Take `c` bits from bit `b` on. Signed types extend the field's highest bit."""
    width = 8 * op.dtype.itemsize
    start, length = ((blocks.read(name, U32) & 255).astype(op.dtype) for name in (b, c))
    spare_bits = width - np.minimum(length, width)
    field = ((blocks.read(a, op.dtype) >> start) << spare_bits) >> spare_bits
    blocks.write(d, field)


@instruction("bfi.b32")
def insert_field(blocks: Blocks, op: Opcode, d: str, *sources: str) -> None:
    field, base, start, length = (blocks.read(name, U32) for name in sources)
    start, length = start & 255, length & 255
    mask = ((np.uint32(1) << length) - 1) << start
    blocks.write(d, (base & ~mask) | ((field << start) & mask))


def _bytes_of(words: np.ndarray) -> np.ndarray:
    """Return [blocks, threads, bytes], the lowest byte first."""
    return words[:, :, None].view(np.uint8)


@instruction("popc.b(32|64)")
def count_ones(blocks: Blocks, op: Opcode, d: str, a: str) -> None:
    bits = np.unpackbits(_bytes_of(blocks.read(a, op.dtype)), axis=2)
    blocks.write(d, bits.sum(axis=2, dtype=U32))


@instruction("prmt.b32")
def permute_bytes(blocks: Blocks, op: Opcode, d: str, a: str, b: str, c: str) -> None:
    """Each nibble of `c` picks one of the 8 bytes of `a` and `b`, or with its top bit, its sign."""
    low, high, selector = (blocks.read(name, U32) for name in (a, b, c))
    sources = [_bytes_of(word)[:, :, byte] for word in (low, high) for byte in range(4)]
    if c not in blocks.registers:
        selector = int(selector[0, 0])  # A literal picks the same bytes in every thread.
    result = np.empty((*np.broadcast(low, high, selector).shape, 4), np.uint8)
    for position in range(4):
        nibble = (selector >> (4 * position)) & 15
        if isinstance(nibble, int):
            byte = sources[nibble & 7]
            result[:, :, position] = (byte >> 7) * 255 if nibble & 8 else byte
        else:
            byte = np.choose(nibble & 7, sources)
            result[:, :, position] = np.where(nibble & 8, (byte >> 7) * 255, byte)
    blocks.write(d, result.view(U32)[:, :, 0])


@instruction("lop3.b32")
def look_up_bits(blocks: Blocks, op: Opcode, d: str, *sources: str) -> None:
    """The last operand is a truth table, with a row for each value of three bits."""
    a, b, c, table = (blocks.read(name, U32) for name in sources)
    result = np.zeros_like(a)
    for row in range(8):
        if (table[0, 0] >> row) & 1:
            matches = (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
            result = result | matches
    blocks.write(d, result)


@instruction(f"selp.({INT}|{BITS}|f32|f64)")
def select(blocks: Blocks, op: Opcode, d: str, a: str, b: str, c: str) -> None:
    condition = blocks.read(c, PRED)
    blocks.write(d, np.where(condition, blocks.read(a, op.dtype), blocks.read(b, op.dtype)))


@instruction(f"setp.(eq|ne|lt|le|gt|ge).({INT}|{BITS})")
def compare(blocks: Blocks, op: Opcode, p: str, a: str, b: str) -> None:
    test = getattr(operator, op.parts[1])
    blocks.write(p, test(blocks.read(a, op.dtype), blocks.read(b, op.dtype)))


@instruction("cvt.[su](8|16|32|64).[su](8|16|32|64)")
def resize(blocks: Blocks, op: Opcode, d: str, a: str) -> None:
    blocks.write_extended(d, blocks.read(a, DTYPES[op.types[1]]).astype(op.dtype))
