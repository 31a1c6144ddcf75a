"""Floating-point instructions.

Sums, products and quotients are taken in float32. It has more than twice the precision of the
16-bit formats, so rounding again to those gives the same bits as rounding once. `fma` and the
approximate functions are taken in float64, so the latter are more exact than a GPU's.
"""

import operator

import numpy as np

from tests.simulator import floats
from tests.simulator.blocks import F32, U32, Blocks
from tests.simulator.instructions.registry import DTYPES, Opcode, instruction

ONE = "(f16|bf16|f32)"
ONE_OR_TWO = f"{ONE}(x2)?"


def _read(blocks: Blocks, op: Opcode, name: str, kind: str) -> np.ndarray:
    """Return float32 values. A register of two gives two columns for each thread."""
    if kind == "f32":
        values = blocks.read(name, F32)
    else:
        values = floats.unpack(blocks.read(name, DTYPES[kind]), kind.removesuffix("x2"))
    return floats.flush_subnormals(values) if "ftz" in op.parts else values


def _write(blocks: Blocks, op: Opcode, name: str, values: np.ndarray) -> None:
    """Round `values` to the opcode's first type."""
    kind = op.types[0]
    if kind == "f32":
        values = values.astype(F32, copy=False)
        blocks.write(name, floats.flush_subnormals(values) if "ftz" in op.parts else values)
    elif kind == "f32x2":
        bits = np.where(np.isnan(values), floats.NAN_32, values.astype(F32).view(U32))
        blocks.write(name, bits.view(op.dtype))
    else:
        codes = floats.encode(values, kind.removesuffix("x2"))
        if kind == "e2m1x2":
            codes = codes[:, 0::2] | (codes[:, 1::2] << 4)
        blocks.write_extended(name, codes.view(op.dtype))


_OPERATIONS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "fma": lambda a, b, c: np.multiply(a, b, dtype=np.float64) + c,
    "neg": np.negative,
    "abs": np.abs,
    "copysign": lambda sign, magnitude: np.copysign(magnitude, sign),
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a, dtype=np.float64),
    "ex2": lambda a: np.exp2(a, dtype=np.float64),
    "lg2": lambda a: np.log2(a, dtype=np.float64),
    "tanh": lambda a: np.tanh(a, dtype=np.float64),
}


@instruction(
    f"(add|sub|mul|fma)(.rn)?.{ONE_OR_TWO}",
    "(add|sub|mul|fma)(.rn)?.ftz.f32",
    f"(neg|abs).{ONE_OR_TWO}",
    "(neg|abs).ftz.f32",
    "copysign.f32",
    "(div|rcp|sqrt|rsqrt|ex2|lg2|tanh).(rn|full|approx)(.ftz)?.f32",
)
def calculate(blocks: Blocks, op: Opcode, d: str, *sources: str) -> None:
    values = [_read(blocks, op, name, op.types[0]) for name in sources]
    _write(blocks, op, d, _OPERATIONS[op.name](*values))


@instruction("(add|sub|fma)(.rn)?.f32.b?f16")
def calculate_mixed(blocks: Blocks, op: Opcode, d: str, *sources: str) -> None:
    """The last operand and the result are float32, and the others have 16 bits."""
    values = [_read(blocks, op, name, op.types[1]) for name in sources[:-1]]
    _write(blocks, op, d, _OPERATIONS[op.name](*values, _read(blocks, op, sources[-1], "f32")))


@instruction(f"(min|max)(.NaN)?.{ONE_OR_TWO}", "(min|max).ftz(.NaN)?.f32")
def extreme(blocks: Blocks, op: Opcode, d: str, *sources: str) -> None:
    """A NaN loses against a number, unless the opcode has `.NaN`. Zero is above minus zero."""
    if op.name == "max":
        pick, merge_signs = np.maximum if "NaN" in op.parts else np.fmax, np.bitwise_and
    else:
        pick, merge_signs = np.minimum if "NaN" in op.parts else np.fmin, np.bitwise_or
    result, *others = (_read(blocks, op, name, op.types[0]) for name in sources)
    for other in others:
        if_equal = merge_signs(result.view(U32), other.view(U32)).view(F32)
        # `fmin` and `fmax` ignore only quiet NaNs on some CPUs. Multiplying by 1 makes them quiet.
        result = np.where(result == other, if_equal, pick(result * 1, other * 1))
    _write(blocks, op, d, result)


@instruction("(min|max)(.NaN)?.xorsign.abs.f32")
def extreme_magnitude(blocks: Blocks, op: Opcode, d: str, *sources: str) -> None:
    """Pick one of two magnitudes. The result is negative if exactly one of the sources is."""
    a, b = (_read(blocks, op, name, "f32") for name in sources)
    if op.name == "max":
        pick = np.maximum if "NaN" in op.parts else np.fmax
    else:
        pick = np.minimum if "NaN" in op.parts else np.fmin
    # Multiplying by 1 makes a NaN quiet, as in `extreme`.
    magnitude = pick(np.abs(a) * 1, np.abs(b) * 1)
    _write(blocks, op, d, np.where(np.signbit(a) != np.signbit(b), -magnitude, magnitude))


@instruction(f"setp.((eq|ne|lt|le|gt|ge)u?|num|nan)(.{ONE}|.b?f16x2|.ftz.f32)")
def compare(blocks: Blocks, op: Opcode, p: str | tuple[str, str], *sources: str) -> None:
    """With a NaN, only `nan` and the tests that end in "u" hold. Pairs give lower|upper."""
    a, b = (_read(blocks, op, name, op.types[0]) for name in sources)
    test, unordered = op.parts[1], np.isnan(a) | np.isnan(b)
    if test in ("nan", "num"):
        result = unordered if test == "nan" else ~unordered
    else:
        holds = getattr(operator, test[:2])(a, b)
        result = holds | unordered if test.endswith("u") else holds & ~unordered
    if op.types[0].endswith("x2"):
        lower, upper = p
        blocks.write(lower, result[:, 0::2].copy())
        blocks.write(upper, result[:, 1::2].copy())
    else:
        blocks.write(p, result)


@instruction(
    f"cvt(.rn)?.{ONE}.{ONE}",
    "cvt.rn.b?f16x2.(f32|e4m3x2|e2m1x2|ue8m0x2)",
    "cvt.rn.satfinite.(e4m3x2|e2m1x2).(f32|b?f16x2)",
)
def convert(blocks: Blocks, op: Opcode, d: str, a: str, b: str | None = None) -> None:
    """Of two sources, the first goes to the upper half."""
    values = _read(blocks, op, a, op.types[1])
    if b is not None:
        upper, lower = values, _read(blocks, op, b, op.types[1])
        values = np.empty((max(len(upper), len(lower)), 2 * blocks.threads), F32)
        values[:, 0::2], values[:, 1::2] = lower, upper
    _write(blocks, op, d, values)


@instruction(f"cvt.rn.{ONE}.[su](8|16|32)")
def from_integer(blocks: Blocks, op: Opcode, d: str, a: str) -> None:
    _write(blocks, op, d, blocks.read(a, DTYPES[op.types[1]]).astype(np.float64))


_ROUNDINGS = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


@instruction("cvt.r[nzmp]i(.ftz)?.(f32|[su](16|32)).f32")
def to_whole_number(blocks: Blocks, op: Opcode, d: str, a: str) -> None:
    """An integer result saturates, and NaN gives 0."""
    whole = _ROUNDINGS[op.parts[1]](_read(blocks, op, a, "f32"))
    if op.types[0] == "f32":
        _write(blocks, op, d, whole)
    else:
        limits = np.iinfo(op.dtype)
        clamped = np.nan_to_num(whole.astype(np.float64)).clip(limits.min, limits.max)
        blocks.write_extended(d, clamped.astype(op.dtype))
