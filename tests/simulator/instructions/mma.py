"""`mma.sync`: each warp multiplies A [16, K] by B [K, 8]. Sums are in float64, and rounded once.

The layouts are those of the PTX ISA's "Matrix Fragments for mma.m16n8k16", "m16n8k32" and
"m16n8k64". Seen as 32-bit words they are all one layout, in which a row of A or a column of B is 8
words long, and lane 4 * g + t holds:

    A: word t of row g, word t of row g + 8, word t + 4 of row g, word t + 4 of row g + 8
    B: word t of column g, word t + 4 of column g
    D: columns 2 * t and 2 * t + 1 of row g, and the same of row g + 8
"""

import operator

import numpy as np

from tests.simulator import floats
from tests.simulator.blocks import F32, U16, U32, WARP, Blocks
from tests.simulator.instructions.registry import Opcode, instruction

Registers = tuple[str, ...]
# A kernel uses each fragment in several instructions in a row, so this many are kept decoded.
_KEPT_FRAGMENTS = 40


def fragment_matrix(blocks: Blocks, registers: Registers, kind: str) -> np.ndarray:
    """Return float64 [blocks, warps, rows, K]: A's 16 rows, or B's 8 columns as rows."""
    row_halves, warps = len(registers) // 2, blocks.threads // WARP
    # The axes after the warp: row // 8, g, word // 4, t.
    words = np.empty((len(blocks.indices), warps, row_halves, 8, 2, 4), U32)
    for position, name in enumerate(registers):
        word_half, row_half = divmod(position, row_halves)
        words[:, :, row_half, :, word_half] = blocks.read(name, U32).reshape(-1, warps, 8, 4)
    return floats.unpack(words.reshape(-1, warps, 8 * row_halves, 8), kind).astype(np.float64)


def to_registers(d: np.ndarray, threads: int) -> np.ndarray:
    """Turn each warp's [16, N] into [N / 2, blocks, threads]. Each 8 columns take 4 registers."""
    columns = d.shape[-1]
    # The axes: warp, row // 8, g, column // 8, t, column % 2.
    split = d.reshape(-1, 2, 8, columns // 8, 4, 2)
    return split.transpose(3, 1, 5, 0, 2, 4).reshape(columns // 2, -1, threads)


def _block_scales(
    blocks: Blocks, op: Opcode, data: str, selector: Registers, rows: int
) -> np.ndarray:
    """Return [blocks, warps, rows, scales along K], as in the PTX ISA's "Block Scaling".

    In quad g, the selected pair of lanes has the scales of rows g and g + 8 of A, and the selected
    lane has those of column g of B.
    """
    first_byte, thread_id = (int(blocks.read(name, U16)[0, 0]) for name in selector)
    vector_size = next(part for part in op.parts if part.startswith("scale_vec::"))
    count = int(vector_size.removeprefix("scale_vec::").removesuffix("X"))
    lanes, warps = rows // 8, blocks.threads // WARP
    quads = blocks.read(data, U32).reshape(-1, warps, 8, 4)
    words = quads[..., thread_id * lanes : (thread_id + 1) * lanes].swapaxes(2, 3)
    scales = floats.unpack(words.reshape(-1, warps, rows, 1), op.types[-1])
    return scales[..., first_byte : first_byte + count]


def _operand(blocks: Blocks, op: Opcode, registers: Registers, scaling: tuple) -> np.ndarray:
    """Return A or B, times its block scales. `scaling` is empty, or their register and selector."""
    kind = op.types[1]
    key = registers, kind, scaling
    contents = [blocks.registers.get(name) for name in (*registers, *scaling[:1])]
    kept = blocks.decoded_fragments.get(key)
    if kept is not None and all(map(operator.is_, contents, kept[0])):
        return kept[1]

    matrix = fragment_matrix(blocks, registers, kind)
    if scaling:
        scales = _block_scales(blocks, op, *scaling, rows=matrix.shape[2])
        matrix *= scales.repeat(matrix.shape[3] // scales.shape[3], axis=3)
    if len(blocks.decoded_fragments) >= _KEPT_FRAGMENTS:
        blocks.decoded_fragments.clear()
    blocks.decoded_fragments[key] = contents, matrix
    return matrix


_MMA = "mma.sync.aligned.m16n8"
_FP4 = "f32.e2m1.e2m1.f32"


@instruction(
    f"{_MMA}k16.row.col.f32.(bf16.bf16|f16.f16).f32",
    f"{_MMA}k32.row.col.f32.e4m3.e4m3.f32",
    f"{_MMA}k32.row.col.kind::mxf8f6f4.block_scale.scale_vec::1X.f32.e4m3.e4m3.f32.ue8m0",
    f"{_MMA}k64.row.col.kind::mxf4(nvf4)?.block_scale.scale_vec::2X.{_FP4}.ue8m0",
    f"{_MMA}k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::4X.{_FP4}.ue4m3",
    scope="warp",
)
def multiply(
    blocks: Blocks, op: Opcode, d: Registers, a: Registers, b: Registers, c: Registers, *scaling
) -> None:
    left, right = _operand(blocks, op, a, scaling[:2]), _operand(blocks, op, b, scaling[2:])
    products = to_registers(left @ right.swapaxes(2, 3), blocks.threads)
    addends = [blocks.read(name, F32) for name in c]
    for name, product, addend in zip(d, products, addends, strict=True):
        blocks.write(name, (product + addend).astype(F32))
