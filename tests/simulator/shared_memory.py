"""Shared memory, with checks for missing waits, barriers and fences.

The simulator runs all threads in step and finishes every copy at once, which would hide these
faults. So each byte remembers which warp has read and written it since the last barrier, and what
asynchronous work still uses it. Blocks that run together use the same addresses, so they have one
such record between them, and only their data differs.
"""

import copy
from dataclasses import dataclass

import numpy as np

from tests.simulator.errors import MissingBarrier, MissingFence, MissingWait, OutOfBounds
from tests.simulator.global_memory import as_items, check_aligned

# What memory and registers hold before they are written: NaN in most float formats, or -1.
POISON = 0xFF
# A GPU keeps the first KiB for itself.
SHARED_START = 1024
_LARGEST_ACCESS = 16
# In the records, a warp is its number plus one. Zero is no warp, and this is more than one.
_SEVERAL = 255


@dataclass(frozen=True)
class Access:
    """Which items of `size` bytes an instruction touches, and which warp touches each."""

    indices: np.ndarray
    size: int
    warps: np.ndarray

    def get(self, record: np.ndarray) -> np.ndarray:
        """Return a record's entries for the bytes that are touched: [items, size]."""
        return record.reshape(-1, self.size).take(self.indices, axis=0)

    def put(self, record: np.ndarray, entries: np.ndarray | int) -> None:
        record.reshape(-1, self.size)[self.indices] = entries

    def meets_other_warp(self, users: np.ndarray) -> np.ndarray:
        """Return which of the bytes `users` attributes to another warp."""
        found = self.get(users)
        return (found != 0) & (found != self.warps)

    def note_in(self, users: np.ndarray) -> None:
        """Add the warps of this access to the record of readers or of writers."""
        shared_with_earlier = self.meets_other_warp(users)
        self.put(users, self.warps)
        # Where several warps of this access touch one item, the last has replaced the others.
        several = shared_with_earlier | (self.get(users) != self.warps)
        if several.any():
            item, byte = np.nonzero(several)
            users[self.indices[item] * self.size + byte] = _SEVERAL


class SharedMemory:
    """The shared memory of several blocks. Data is an array of `as_items`: [blocks, items]."""

    def __init__(self, num_blocks: int, size: int) -> None:
        self._size = size
        padded = size + -size % _LARGEST_ACCESS
        self._bytes = np.full((num_blocks, padded), POISON, np.uint8)
        self._readers = np.zeros(padded, np.uint8)
        self._writers = np.zeros(padded, np.uint8)
        # How many `cp.async` copies are on their way to each byte, and how many `wgmma` read it.
        self._copies = np.zeros(padded, np.int16)
        self._products = np.zeros(padded, np.int16)
        # Which bytes have been stored to since the last `fence.proxy.async`.
        self._unfenced = np.zeros(padded, bool)

    def select(self, chosen: np.ndarray) -> "SharedMemory":
        """Return an independent copy for some of the blocks."""
        part = copy.copy(self)
        part._bytes = self._bytes[chosen]
        for record in "_readers", "_writers", "_copies", "_products", "_unfenced":
            setattr(part, record, getattr(self, record).copy())
        return part

    def locate(self, addresses: np.ndarray, size: int, warps: np.ndarray | None) -> Access:
        """Check the addresses of an access. Without `warps`, several warps touch every item."""
        check_aligned(addresses, size, "shared memory")
        offsets = addresses - SHARED_START
        for offset in offsets.min(), offsets.max():
            if not 0 <= offset <= self._size - size:
                raise OutOfBounds(
                    f"out of bounds: {size} bytes at offset {offset} of shared memory, "
                    f"which has {self._size} bytes"
                )
        marks = np.full(len(offsets), _SEVERAL) if warps is None else warps + 1
        return Access(offsets // size, size, marks.astype(np.uint8).repeat(size).reshape(-1, size))

    def barrier(self) -> None:
        self._readers.fill(0)
        self._writers.fill(0)

    def fence(self) -> None:
        self._unfenced.fill(False)

    def load(self, access: Access) -> np.ndarray:
        self._check_readable(access)
        access.note_in(self._readers)
        return self._read(access)

    def store(self, access: Access, items: np.ndarray) -> None:
        self._check_writable(access)
        if access.get(self._copies).any():
            raise MissingWait("writes shared memory that a cp.async may still be writing")
        # Triton often has several warps store one value in one place, which is harmless.
        contested = access.meets_other_warp(self._writers)
        new_bytes = items.view(np.uint8)
        if contested.any():
            changed = self._read(access).view(np.uint8) != new_bytes
            if (changed & contested.ravel()).any():
                raise MissingBarrier("overwrites what another warp wrote since the last barrier")
        self._write(access, items)
        if (self._read(access).view(np.uint8) != new_bytes).any():
            raise MissingBarrier("threads write different values to one place in shared memory")
        access.note_in(self._writers)
        access.put(self._unfenced, True)

    def start_copy(self, access: Access, items: np.ndarray) -> None:
        self._check_writable(access)
        self._write(access, items)
        access.put(self._copies, access.get(self._copies) + 1)
        access.put(self._unfenced, False)

    def finish_copy(self, access: Access) -> None:
        access.put(self._copies, access.get(self._copies) - 1)
        access.note_in(self._writers)

    def start_product(self, access: Access) -> np.ndarray:
        """Read an operand of a `wgmma`, and keep it from being written until `finish_product`."""
        self._check_readable(access)
        if access.get(self._unfenced).any():
            raise MissingFence("wgmma reads shared memory that was stored to after the last fence")
        access.put(self._products, access.get(self._products) + 1)
        return self._read(access)

    def finish_product(self, access: Access) -> None:
        access.put(self._products, access.get(self._products) - 1)
        access.put(self._readers, _SEVERAL)

    def _read(self, access: Access) -> np.ndarray:
        return as_items(self._bytes, access.size).take(access.indices, axis=1)

    def _write(self, access: Access, items: np.ndarray) -> None:
        as_items(self._bytes, access.size)[:, access.indices] = items

    def _check_readable(self, access: Access) -> None:
        if access.get(self._copies).any():
            raise MissingWait("reads shared memory before its cp.async has been waited for")
        writers = access.get(self._writers)
        if writers.any() and ((writers == _SEVERAL) | access.meets_other_warp(self._writers)).any():
            raise MissingBarrier("reads what another warp wrote since the last barrier")

    def _check_writable(self, access: Access) -> None:
        if access.get(self._products).any():
            raise MissingWait("writes shared memory that a wgmma may still be reading")
        if access.meets_other_warp(self._readers).any():
            raise MissingBarrier("overwrites what another warp read since the last barrier")
