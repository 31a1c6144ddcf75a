"""The state of the thread blocks that run together.

A numpy call costs about as much for one block as for dozens, so many blocks run each instruction
at once. A register is an array of shape [blocks, threads], or [1, threads] while its value is the
same in every block. These arrays are never changed in place, so several registers can share one.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from tests.simulator.errors import BeforeGridWait, MissingWait, Unsupported
from tests.simulator.floats import NAN_32, UNSIGNED
from tests.simulator.global_memory import GlobalMemory
from tests.simulator.parsing import Address, Program
from tests.simulator.shared_memory import POISON, SHARED_START, Access, SharedMemory

WARP = 32
# A parameter's name, as an operand, is its address. Each has room for the widest type.
PARAMETER_SPACING = 8
PRED, F32 = np.dtype(bool), np.dtype(np.float32)
U16, U32, U64 = np.dtype(np.uint16), np.dtype(np.uint32), np.dtype(np.uint64)
S32, S64 = np.dtype(np.int32), np.dtype(np.int64)


class BlocksDiverge(Exception):
    """The `chosen` blocks must go on apart from the rest. The instruction has changed nothing."""

    def __init__(self, chosen: np.ndarray) -> None:
        self.chosen = chosen


def same_in_every_block(values: np.ndarray) -> np.ndarray:
    """Return the one row that all blocks have in `values`, or else part the blocks."""
    if len(values) > 1:
        like_first = (values == values[0]).all(axis=1)
        if not like_first.all():
            raise BlocksDiverge(like_first)
    return values[0]


@dataclass(frozen=True, slots=True)
class InFlight:
    """A register that a `wgmma` writes. It may not be read until its `group` has finished."""

    values: np.ndarray
    group: int


@dataclass
class AsyncGroups:
    """The shared memory that asynchronous work uses, in groups that finish in order.

    finished: how many groups have been waited for. Groups are numbered from 0.
    """

    uncommitted: tuple[Access, ...] = ()
    committed: tuple[tuple[Access, ...], ...] = ()
    finished: int = 0

    @property
    def open_group(self) -> int:
        return self.finished + len(self.committed)

    def add(self, access: Access) -> None:
        self.uncommitted += (access,)

    def commit(self) -> None:
        self.committed += (self.uncommitted,)
        self.uncommitted = ()

    def wait(self, still_pending: int) -> list[Access]:
        """Finish all but the newest groups, and return their accesses."""
        count = max(0, len(self.committed) - still_pending)
        done, self.committed = self.committed[:count], self.committed[count:]
        self.finished += count
        return [access for group in done for access in group]


@cache
def _literal(text: str, dtype: np.dtype, threads: int) -> np.ndarray | None:
    """Return a constant operand as a register would hold it, or None if `text` is not one."""
    if text == "global_smem":
        value = SHARED_START
    elif text[:2] in ("0f", "0d"):
        value = int(text[2:], 16)
    elif text.removeprefix("-")[0].isdigit() and "." not in text:
        value = int(text.removesuffix("U"), 0)
    else:
        return None
    bits = np.full((1, threads), value % 2**64, np.uint64)
    return bits != 0 if dtype == PRED else bits.astype(UNSIGNED[8 * dtype.itemsize]).view(dtype)


class Blocks:
    """indices: the place of each block in the grid, as [blocks, 3].

    paths: where the threads are. Each place in the program has a mask of the threads that wait
        there to run.
    active: the mask of the threads that take part in the present instruction, or None for all.
    yet_to_wait: the mask of the threads that have not passed the kernel's `griddepcontrol.wait`,
        or None if there are none.
    """

    def __init__(
        self,
        program: Program,
        parameters: dict[str, bytes],
        memory: GlobalMemory,
        shared_bytes: int,
        indices: np.ndarray,
        grid: Sequence[int],
    ) -> None:
        self.program, self.parameters, self.memory = program, parameters, memory
        self.indices, self.threads = indices, program.threads
        self.shared = SharedMemory(len(indices), shared_bytes)
        self.copies, self.products = AsyncGroups(), AsyncGroups()
        self.passed_wgmma_fence = False
        # The tensor-core operands that were decoded last. `instructions.mma` keeps this.
        self.decoded_fragments: dict[tuple, tuple] = {}

        self.thread = np.arange(self.threads)
        self.warp, self.lane = np.divmod(self.thread, WARP)
        self.paths = {0: np.ones((1, self.threads), bool)}
        self.active: np.ndarray | None = None
        self.yet_to_wait = self.paths[0] if program.has_grid_wait else None
        self.jumps = 0

        special = {"%tid.x": self.thread, "%laneid": self.lane, "%ntid.x": self.threads}
        for axis, index, size in zip("xyz", indices.T, grid, strict=True):
            special[f"%ctaid.{axis}"] = index[:, None] if size > 1 else 0
            special[f"%nctaid.{axis}"] = size
        zeros = np.zeros((1, self.threads), np.int64)
        self.registers: dict[str, np.ndarray | InFlight] = {
            name: (zeros + value).astype(U32) for name, value in special.items()
        }

    def select(self, chosen: np.ndarray) -> "Blocks":
        """Return an independent copy of some of the blocks."""
        rows = np.flatnonzero(chosen)

        def rows_of(value: np.ndarray | InFlight) -> np.ndarray | InFlight:
            if isinstance(value, InFlight):
                return InFlight(rows_of(value.values), value.group)
            return value if len(value) == 1 else value.take(rows, axis=0)

        part = copy.copy(self)
        part.indices, part.shared = self.indices[rows], self.shared.select(rows)
        part.copies, part.products = replace(self.copies), replace(self.products)
        part.registers = {name: rows_of(value) for name, value in self.registers.items()}
        part.paths = {place: rows_of(mask) for place, mask in self.paths.items()}
        part.decoded_fragments = {}
        if self.yet_to_wait is not None:
            part.yet_to_wait = rows_of(self.yet_to_wait)
        return part

    def check_waited(self, action: str, threads: np.ndarray | None) -> None:
        """Raise if one of `threads` has yet to wait for the kernel before. None stands for all."""
        if self.yet_to_wait is None:
            return
        if (self.yet_to_wait if threads is None else self.yet_to_wait & threads).any():
            raise BeforeGridWait(f"{action} before its griddepcontrol.wait")

    def read(self, name: str, dtype: np.dtype) -> np.ndarray:
        """Return the bits of a register or a literal as `dtype`. A wider register is cut."""
        value = self.registers.get(name)
        if value is None:
            return self._read_other(name, dtype)
        if isinstance(value, InFlight):
            if value.group >= self.products.finished:
                raise MissingWait(f"reads {name} before its wgmma has been waited for")
            value = value.values
        if value.dtype == dtype:
            return value
        if value.dtype == F32:
            # Only arithmetic leaves float32 in a register. Its NaNs still have the CPU's bits.
            is_nan, value = np.isnan(value), value.view(U32)
            if np.count_nonzero(is_nan):
                value = np.where(is_nan, NAN_32, value)
        return value.view(dtype) if value.itemsize == dtype.itemsize else value.astype(dtype)

    def _read_other(self, name: str, dtype: np.dtype) -> np.ndarray:
        if name[0] == "!":
            return ~self.read(name[1:], dtype)
        if self.program.register_bits(name):
            # LLVM leaves a register undefined on purpose where its value does not matter.
            poison = np.full((1, self.threads * dtype.itemsize), POISON, np.uint8)
            return poison != 0 if dtype == PRED else poison.view(dtype)
        if name in self.parameters:
            address = list(self.parameters).index(name) * PARAMETER_SPACING
            return np.full((1, self.threads), address, dtype)
        literal = _literal(name, dtype, self.threads)
        if literal is None:
            raise Unsupported(f"the operand {name} is not simulated")
        return literal

    def write(self, name: str, value: np.ndarray) -> None:
        """Set a register in the active threads."""
        if self.active is not None and name != "_":
            value = np.where(self.active, value, self.read(name, value.dtype))
        self.registers[name] = value

    def write_extended(self, name: str, value: np.ndarray) -> None:
        """Set a register that may be wider than `value`, as `ld` and `cvt` can."""
        bits = self.program.register_bits(name)
        if bits is not None and bits > 8 * value.itemsize:
            value = value.astype(UNSIGNED[bits])
        self.write(name, value)

    def read_vector(self, names: str | Sequence[str], dtype: np.dtype) -> np.ndarray:
        """Return [blocks, threads, registers]."""
        names = [names] if isinstance(names, str) else names
        vector = np.empty((len(self.indices), self.threads, len(names)), dtype)
        for position, name in enumerate(names):
            vector[:, :, position] = self.read(name, dtype)
        return vector

    def write_vector(self, names: str | Sequence[str], vector: np.ndarray) -> None:
        names = [names] if isinstance(names, str) else names
        for position, name in enumerate(names):
            self.write_extended(name, np.ascontiguousarray(vector[:, :, position]))

    def address(self, operand: Address) -> np.ndarray:
        """Return int64 addresses. Those of shared memory may come from a 32-bit register."""
        if self.program.register_bits(operand.base) == 32:
            return (self.read(operand.base, S32) + operand.offset).astype(S64)
        return self.read(operand.base, S64) + operand.offset
