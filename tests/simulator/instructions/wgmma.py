"""SM90's `wgmma`: each warpgroup, which is four warps, multiplies A [64, K] by B [K, N].

Registers are laid out as for `mma.sync`, with 16 rows to a warp. Shared memory follows the PTX
ISA's "Matrix Descriptor Format" and "Canonical Layouts". The product is taken at once, but until
the wait its results may not be read, and its operands in shared memory may not be written.
"""

from functools import lru_cache

import numpy as np

from tests.simulator import floats
from tests.simulator.blocks import F32, PRED, U64, Blocks, InFlight, same_in_every_block
from tests.simulator.errors import KernelFault, MissingFence, Unsupported
from tests.simulator.instructions.mma import Registers, fragment_matrix, to_registers
from tests.simulator.instructions.registry import Opcode, instruction

WARPGROUP = 128
# This many bytes stay together under every swizzle.
_CHUNK = 16
# The length of a line of the layout, for each swizzle mode of a descriptor. Mode 0 is none.
_LINE_BYTES = _CHUNK, 128, 64, 32


@lru_cache(maxsize=4096)
def _chunk_addresses(descriptor: int, rows: int, transposed: bool) -> np.ndarray:
    """Return where an operand's chunks are: [rows, 2], or if transposed, [16 of K, rows / 8]."""
    start, leading_offset, stride_offset = (
        ((descriptor >> bit) & 0x3FFF) << 4 for bit in (0, 16, 32)
    )
    line_bytes = _LINE_BYTES[descriptor >> 62]
    if (descriptor >> 49) & 7:
        raise Unsupported("a matrix descriptor with a base offset")
    if transposed and line_bytes == _CHUNK:
        leading_offset, stride_offset = stride_offset, leading_offset

    # Lines come in groups of eight, which lie the stride offset apart. An operand that is wider
    # than a line goes on at the leading offset.
    chunks_per_line = line_bytes // _CHUNK
    line, chunk = np.ogrid[:16, : rows // 8] if transposed else np.ogrid[:rows, :2]
    line_start = start + (line // 8) * stride_offset + (line % 8) * line_bytes
    along = (chunk // chunks_per_line) * leading_offset + (chunk % chunks_per_line) * _CHUNK
    addresses = line_start + along
    # The swizzle flips bits 4 and up of an address by bits 7 and up.
    return addresses ^ (((addresses >> 7) & (chunks_per_line - 1)) << 4)


def _descriptors(blocks: Blocks, name: str) -> list[int]:
    """Return each warpgroup's descriptor."""
    by_group = same_in_every_block(blocks.read(name, U64)).reshape(-1, WARPGROUP)
    if (by_group != by_group[:, :1]).any():
        raise KernelFault("the threads of a warpgroup give different descriptors")
    return by_group[:, 0].tolist()


def _shared_matrix(
    blocks: Blocks, descriptors: list[int], rows: int, kind: str, transposed: bool
) -> np.ndarray:
    """Return float64 [blocks, warpgroups, rows, K], or one for all warpgroups if they share it."""
    if len(set(descriptors)) == 1:
        descriptors = descriptors[:1]
    addresses = np.stack([_chunk_addresses(each, rows, transposed) for each in descriptors])
    access = blocks.shared.locate(addresses.ravel(), _CHUNK, warps=None)
    chunks = blocks.shared.start_product(access)
    blocks.products.add(access)
    matrices = floats.unpack(chunks.reshape(-1, *addresses.shape), kind).astype(np.float64)
    return matrices.swapaxes(2, 3) if transposed else matrices


def _accumulator(blocks: Blocks, name: str) -> np.ndarray:
    """A `wgmma` may add to the result of an earlier one without waiting for it."""
    value = blocks.registers.get(name)
    return value.values if isinstance(value, InFlight) else blocks.read(name, F32)


@instruction(
    r"wgmma.mma_async.sync.aligned.m64n\d+(k16.f32.(bf16.bf16|f16.f16)|k32.f32.e4m3.e4m3)",
    scope="block",
)
def multiply(
    blocks: Blocks,
    op: Opcode,
    d: Registers,
    a: Registers | str,
    b: str,
    accumulate: str,
    a_sign: str,
    b_sign: str,
    *transpose_flags: str,
) -> None:
    if not blocks.passed_wgmma_fence:
        raise MissingFence("no wgmma.fence comes before the first wgmma")
    # FP8 takes no flags, and an A in registers takes none of its own.
    a_transposed = transpose_flags[-2:-1] == ("1",)
    b_transposed = transpose_flags[-1:] == ("1",)
    columns, kind, groups = 2 * len(d), op.types[1], blocks.threads // WARPGROUP

    b_descriptors = _descriptors(blocks, b)
    if isinstance(a, tuple):
        left = fragment_matrix(blocks, a, kind).reshape(len(blocks.indices), groups, 64, -1)
    else:
        left = _shared_matrix(blocks, _descriptors(blocks, a), 64, kind, a_transposed)
    right = _shared_matrix(blocks, b_descriptors, columns, kind, b_transposed)
    left = np.broadcast_to(left * (int(a_sign) * int(b_sign)), (len(left), groups, *left.shape[2:]))
    totals = to_registers(left @ right.swapaxes(2, 3), blocks.threads)

    accumulating = blocks.read(accumulate, PRED)
    always = accumulating.all()
    for name, total in zip(d, totals, strict=True):
        before = _accumulator(blocks, name)
        total += before if always else np.where(accumulating, before, 0)
    group = blocks.products.open_group
    for name, total in zip(d, totals.astype(F32, order="C"), strict=True):
        blocks.registers[name] = InFlight(total, group)


@instruction("wgmma.commit_group.sync.aligned", scope="block")
def commit(blocks: Blocks, op: Opcode) -> None:
    blocks.products.commit()


@instruction("wgmma.wait_group.sync.aligned", scope="block")
def wait(blocks: Blocks, op: Opcode, still_pending: str) -> None:
    for access in blocks.products.wait(int(still_pending)):
        blocks.shared.finish_product(access)


@instruction("wgmma.fence.sync.aligned", scope="block")
def fence_registers(blocks: Blocks, op: Opcode) -> None:
    """Only the first is checked for: LLVM moves register writes past the later ones."""
    blocks.passed_wgmma_fence = True


@instruction("fence.proxy.async(.shared::cta)?", scope="block")
def fence_shared_memory(blocks: Blocks, op: Opcode) -> None:
    """Make earlier stores to shared memory visible to `wgmma`."""
    blocks.shared.fence()
