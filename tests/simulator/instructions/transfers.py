"""Loads, stores, asynchronous copies, and the matrix forms of load and store."""

import numpy as np

from tests.simulator.blocks import PARAMETER_SPACING, U16, U32, WARP, Blocks, same_in_every_block
from tests.simulator.errors import Unsupported
from tests.simulator.global_memory import as_items
from tests.simulator.instructions.registry import Opcode, instruction
from tests.simulator.parsing import Address, Operand
from tests.simulator.shared_memory import Access

SHARED = "shared(::cta)?"
CACHE_HINTS = r"(.(nc|ca|cg|cs|wb|wt|L1::\w+))*"
ELEMENTS = "(.v[248])?.([bsu](8|16|32|64)|f32)"


def _size(op: Opcode, registers: Operand) -> int:
    """Return how many bytes each thread moves."""
    return op.dtype.itemsize * (len(registers) if isinstance(registers, tuple) else 1)


def _read_items(blocks: Blocks, op: Opcode, registers: Operand) -> np.ndarray:
    """Return each thread's registers as one item: [blocks, threads]."""
    return as_items(blocks.read_vector(registers, op.dtype), _size(op, registers))[:, :, 0]


def _write_items(blocks: Blocks, op: Opcode, registers: Operand, items: np.ndarray) -> None:
    blocks.write_vector(registers, items.view(op.dtype).reshape(*items.shape, -1))


def _load_global(
    blocks: Blocks, address: Address, size: int, reading: np.ndarray | None
) -> np.ndarray:
    """Return an item for each thread. It is zero in those that are not `reading`."""
    addresses = blocks.address(address)
    if reading is None:
        return blocks.memory.load(addresses.ravel(), size).reshape(addresses.shape)
    addresses, reading = np.broadcast_arrays(addresses, reading)
    items = np.zeros(addresses.shape, f"V{size}")
    items[reading] = blocks.memory.load(addresses[reading], size)
    return items


def _active_threads(blocks: Blocks) -> np.ndarray:
    """Return the numbers of the threads that take part in an access to shared memory."""
    if blocks.active is None:
        return blocks.thread
    return np.flatnonzero(same_in_every_block(blocks.active))


def _locate_shared(blocks: Blocks, address: Address, size: int, threads: np.ndarray) -> Access:
    addresses = same_in_every_block(blocks.address(address).take(threads, axis=1))
    return blocks.shared.locate(addresses, size, threads // WARP)


@instruction(f"ld.param{ELEMENTS}")
def load_parameter(blocks: Blocks, op: Opcode, d: str, a: Address) -> None:
    if a.base in blocks.parameters:
        value = np.frombuffer(blocks.parameters[a.base], op.dtype, count=1, offset=a.offset)
        blocks.write_extended(d, value.repeat(blocks.threads)[None])
        return
    # LLVM turns a choice between two parameters into a choice between their addresses.
    addresses = blocks.address(a)
    if blocks.active is not None:
        addresses = np.where(blocks.active, addresses, 0)
    space = b"".join(each.ljust(PARAMETER_SPACING, b"\0") for each in blocks.parameters.values())
    blocks.write_extended(d, np.frombuffer(space, op.dtype)[addresses // op.dtype.itemsize])


@instruction(f"ld.global{CACHE_HINTS}{ELEMENTS}")
def load_global(blocks: Blocks, op: Opcode, d: Operand, a: Address) -> None:
    blocks.check_waited("reads global memory", blocks.active)
    _write_items(blocks, op, d, _load_global(blocks, a, _size(op, d), blocks.active))


@instruction(f"st.global{CACHE_HINTS}{ELEMENTS}")
def store_global(blocks: Blocks, op: Opcode, a: Address, b: Operand) -> None:
    blocks.check_waited("writes global memory", blocks.active)
    items = _read_items(blocks, op, b)
    addresses = np.broadcast_to(blocks.address(a), items.shape)
    if blocks.active is None:
        blocks.memory.store(addresses.ravel(), items.ravel())
    else:
        writing = np.broadcast_to(blocks.active, items.shape)
        blocks.memory.store(addresses[writing], items[writing])


@instruction(f"ld.{SHARED}{ELEMENTS}")
def load_shared(blocks: Blocks, op: Opcode, d: Operand, a: Address) -> None:
    threads, size = _active_threads(blocks), _size(op, d)
    items = blocks.shared.load(_locate_shared(blocks, a, size, threads))
    if blocks.active is not None:
        loaded, items = items, np.zeros((len(items), blocks.threads), items.dtype)
        items[:, threads] = loaded
    _write_items(blocks, op, d, items)


@instruction(f"st.{SHARED}{ELEMENTS}")
def store_shared(blocks: Blocks, op: Opcode, a: Address, b: Operand) -> None:
    threads = _active_threads(blocks)
    access = _locate_shared(blocks, a, _size(op, b), threads)
    blocks.shared.store(access, _read_items(blocks, op, b).take(threads, axis=1))


@instruction(f"cp.async.c[ag].{SHARED}.global")
def start_copy(
    blocks: Blocks, op: Opcode, to: Address, source: Address, size: str, source_size: str = ""
) -> None:
    """A thread whose source size is 0 reads nothing, and writes zeros."""
    blocks.check_waited("copies from global memory", blocks.active)
    threads, copy_bytes = _active_threads(blocks), int(size, 0)
    access = _locate_shared(blocks, to, copy_bytes, threads)
    source_bytes = blocks.read(source_size or size, U32)
    if blocks.active is not None:
        source_bytes = source_bytes * blocks.active
    reading = source_bytes == copy_bytes
    if np.count_nonzero(source_bytes) != np.count_nonzero(reading):
        raise Unsupported("a source size other than all or nothing")
    items = _load_global(blocks, source, copy_bytes, None if reading.all() else reading)
    blocks.shared.start_copy(access, items.take(threads, axis=1))
    blocks.copies.add(access)


@instruction("cp.async.commit_group", scope="block")
def commit_copies(blocks: Blocks, op: Opcode) -> None:
    blocks.copies.commit()


@instruction("cp.async.wait_group", scope="block")
def wait_for_copies(blocks: Blocks, op: Opcode, still_pending: str) -> None:
    for access in blocks.copies.wait(int(still_pending)):
        blocks.shared.finish_copy(access)


# These move 8 x 8 matrices of 16-bit values. Lane 8 * m + r gives the address of row r of matrix m.
# Lane 4 * r + c holds values 2 * c and 2 * c + 1 of row r, in one register for each matrix.
MATRICES = f"sync.aligned.m8n8.x[124](.trans)?.{SHARED}.b16"
_ROW_BYTES = 16


def _locate_rows(blocks: Blocks, address: Address, num_matrices: int) -> Access:
    threads = np.flatnonzero(blocks.lane < 8 * num_matrices)
    return _locate_shared(blocks, address, _ROW_BYTES, threads)


def _transpose_each(matrices: np.ndarray) -> np.ndarray:
    """Transpose each run of 128 bytes as an 8 x 8 matrix, and keep the array's shape and dtype."""
    transposed = matrices.view(U16).reshape(-1, 8, 8).swapaxes(1, 2).copy()
    return transposed.reshape(-1).view(matrices.dtype).reshape(matrices.shape)


@instruction(f"ldmatrix.{MATRICES}", scope="block")
def load_matrices(blocks: Blocks, op: Opcode, d: tuple[str, ...], a: Address) -> None:
    rows = blocks.shared.load(_locate_rows(blocks, a, len(d)))
    if "trans" in op.parts:
        rows = _transpose_each(rows)
    words = rows.view(U32).reshape(-1, len(d), WARP)
    for matrix, name in enumerate(d):
        blocks.write(name, words[:, matrix].copy().reshape(-1, blocks.threads))


@instruction(f"stmatrix.{MATRICES}", scope="block")
def store_matrices(blocks: Blocks, op: Opcode, a: Address, b: tuple[str, ...]) -> None:
    words = blocks.read_vector(b, U32).reshape(-1, WARP, len(b)).swapaxes(1, 2).copy()
    rows = as_items(words.reshape(len(blocks.indices), -1), _ROW_BYTES)
    if "trans" in op.parts:
        rows = _transpose_each(rows)
    blocks.shared.store(_locate_rows(blocks, a, len(b)), rows)
