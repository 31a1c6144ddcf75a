"""The tensors of one launch, as the kernel sees them.

Each pointer argument gets an address range of its own, very far from the others. So an access that
strays from its tensor is out of bounds even if another tensor lies there in the host's memory.
"""

import ctypes
from collections.abc import Iterator

import numpy as np
import torch

from tests.simulator.errors import Misaligned, OutOfBounds

# The bits of an address above these give the number of the pointer argument.
_RANGE_BITS = 56
# A simulated address is as well aligned as the host's, up to this many bytes.
_KEPT_ALIGNMENT = 256


def check_aligned(addresses: np.ndarray, size: int, space: str) -> None:
    if np.bitwise_or.reduce(addresses) % size:
        excess = addresses[np.flatnonzero(addresses % size)[0]] % size
        raise Misaligned(
            f"misaligned access to {space}: {size} bytes at an address that is {excess} past a "
            f"multiple of {size}"
        )


def as_items(data: np.ndarray, size: int) -> np.ndarray:
    """View each run of `size` bytes along the last axis as one item, which numpy moves faster."""
    return data.view(f"V{size}")


def span_bytes(tensor: torch.Tensor) -> int:
    """Return the distance from a tensor's first byte to the end of its last element."""
    if tensor.numel() == 0:
        return 0
    dimensions = zip(tensor.shape, tensor.stride(), strict=True)
    return (sum((size - 1) * stride for size, stride in dimensions) + 1) * tensor.itemsize


class Buffer:
    """The bytes of one pointer argument. `written`, if given, notes the stores to each byte."""

    def __init__(
        self, name: str, tensor: torch.Tensor, number: int, written: np.ndarray | None
    ) -> None:
        self.name, self.size = name, span_bytes(tensor)
        middle_of_range = (number << _RANGE_BITS) + (1 << (_RANGE_BITS - 1))
        self.address = middle_of_range + tensor.data_ptr() % _KEPT_ALIGNMENT
        self._tensor, self._written = tensor, written
        self._has_gaps = self.size > tensor.numel() * tensor.itemsize
        host_bytes = (ctypes.c_uint8 * self.size).from_address(tensor.data_ptr())
        self._bytes = np.frombuffer(host_bytes, np.uint8)

    def load(self, addresses: np.ndarray, size: int) -> np.ndarray:
        indices = self._item_indices(addresses, size)
        return self._items(self._bytes, size).take(indices)

    def store(self, addresses: np.ndarray, items: np.ndarray) -> None:
        size = items.itemsize
        indices = self._item_indices(addresses, size)
        self._items(self._bytes, size)[indices] = items
        if self._written is not None:
            self._items(self._written, size)[indices] = as_items(np.ones(size, bool), size)

    def check_ranges(self, addresses: np.ndarray, sizes: np.ndarray) -> None:
        offsets = addresses - self.address
        outside = np.flatnonzero((offsets < 0) | (offsets + sizes > self.size))
        if len(outside):
            raise self._out_of_bounds(offsets[outside[0]], sizes[outside[0]])

    def _out_of_bounds(self, offset: int, size: int) -> OutOfBounds:
        return OutOfBounds(
            f"out of bounds: {size} bytes at offset {offset} of {self.name}, "
            f"which has {self.size} bytes"
        )

    def _items(self, per_byte: np.ndarray, size: int) -> np.ndarray:
        """View an array with an entry for each byte as aligned items of `size` bytes."""
        first = -self.address % size
        count = (self.size - first) // size
        return as_items(per_byte[first : first + count * size], size)

    def _item_indices(self, addresses: np.ndarray, size: int) -> np.ndarray:
        offsets = addresses - self.address
        for offset in offsets.min(), offsets.max():
            if not 0 <= offset <= self.size - size:
                raise self._out_of_bounds(offset, size)
        if self._has_gaps:
            self._check_not_in_gap(offsets)
            self._check_not_in_gap(offsets + size - 1)
        return offsets // size

    def _check_not_in_gap(self, offsets: np.ndarray) -> None:
        """The bytes between the rows of a strided view belong to some other tensor."""
        tensor = self._tensor
        rest = offsets // tensor.itemsize
        for stride, length in sorted(zip(tensor.stride(), tensor.shape, strict=True), reverse=True):
            if stride > 0:
                rest -= np.minimum(rest // stride, length - 1) * stride
        if rest.any():
            raise OutOfBounds(
                f"out of bounds: offset {offsets[np.flatnonzero(rest)[0]]} of {self.name} lies "
                f"between its elements (shape {list(tensor.shape)}, strides {tensor.stride()})"
            )


class GlobalMemory:
    """Addresses are flat int64 arrays, and data is an array of `as_items` with one for each.

    prefetched: each prefetch so far, as the pointer's name and a range of byte offsets.
    """

    def __init__(self) -> None:
        self.prefetched: list[tuple[str, range]] = []
        self._buffers: dict[int, Buffer] = {}

    def add(self, name: str, tensor: torch.Tensor, written: np.ndarray | None = None) -> int:
        """Make a CPU tensor accessible, and return its address."""
        # Range 0 stays empty, so that a null pointer is out of bounds.
        number = len(self._buffers) + 1
        buffer = self._buffers[number] = Buffer(name, tensor, number, written)
        return buffer.address

    def load(self, addresses: np.ndarray, size: int) -> np.ndarray:
        items = np.empty(len(addresses), f"V{size}")
        for buffer, chosen in self._by_buffer(addresses, size):
            items[chosen] = buffer.load(addresses[chosen], size)
        return items

    def store(self, addresses: np.ndarray, items: np.ndarray) -> None:
        for buffer, chosen in self._by_buffer(addresses, items.itemsize):
            buffer.store(addresses[chosen], items[chosen])

    def prefetch(self, addresses: np.ndarray, sizes: np.ndarray, alignment: int) -> None:
        for buffer, chosen in self._by_buffer(addresses, alignment):
            buffer.check_ranges(addresses[chosen], sizes[chosen])
            for start, size in zip(addresses[chosen] - buffer.address, sizes[chosen], strict=True):
                self.prefetched.append((buffer.name, range(start, start + size)))

    def _by_buffer(
        self, addresses: np.ndarray, size: int
    ) -> Iterator[tuple[Buffer, np.ndarray | slice]]:
        """Yield each buffer that is accessed, and an index that picks its addresses."""
        if len(addresses) == 0:
            return
        check_aligned(addresses, size, "global memory")
        numbers = addresses >> _RANGE_BITS
        all_in_one = numbers.min() == numbers.max()
        for number in numbers[:1] if all_in_one else np.unique(numbers):
            if number not in self._buffers:
                address = int(addresses[numbers == number][0]) % 2**64
                raise OutOfBounds(f"out of bounds: the address {address:#x} is near no tensor")
            yield self._buffers[number], slice(None) if all_in_one else numbers == number
