"""Make Triton's interpreter check that each load and store stays within one of its tensors."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

# The addresses of each tensor of the launch in progress. Empty during other people's launches.
_allowed_ranges: list[range] = []


@contextmanager
def confined_to(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Raise `IndexError` in a kernel of the block that touches memory outside `tensors`."""
    _allowed_ranges.extend(_address_range(tensor) for tensor in tensors)
    try:
        yield
    finally:
        _allowed_ranges.clear()


def install() -> None:
    """Patch the interpreter. It turns a load or store without a mask into a masked one."""
    load = InterpreterBuilder.create_masked_load
    store = InterpreterBuilder.create_masked_store

    def checked_load(
        builder: InterpreterBuilder, pointers: TensorHandle, mask: TensorHandle, *options: Any
    ) -> TensorHandle:
        _check_access(pointers, mask)
        return load(builder, pointers, mask, *options)

    def checked_store(
        builder: InterpreterBuilder,
        pointers: TensorHandle,
        values: TensorHandle,
        mask: TensorHandle,
        *options: Any,
    ) -> None:
        _check_access(pointers, mask)
        return store(builder, pointers, values, mask, *options)

    InterpreterBuilder.create_masked_load = checked_load
    InterpreterBuilder.create_masked_store = checked_store


def _address_range(tensor: torch.Tensor) -> range:
    """Return the addresses from a tensor's first byte to its last, with any gaps between rows."""
    dimensions = zip(tensor.shape, tensor.stride(), strict=True)
    last_element = sum((size - 1) * stride for size, stride in dimensions)
    start = tensor.data_ptr()
    return range(start, start + (last_element + 1) * tensor.itemsize)


def _check_access(pointers: TensorHandle, mask: TensorHandle) -> None:
    addresses = pointers.data[mask.data.astype(bool)]
    if addresses.size:
        lowest = int(addresses.min())
        check_range(lowest, int(addresses.max()) - lowest + 1)


def check_range(lowest: int, num_bytes: int) -> None:
    """Raise `IndexError` unless the bytes from the address `lowest` on are all in one tensor."""
    if not _allowed_ranges or num_bytes == 0:
        return
    highest = lowest + num_bytes - 1
    if not any(lowest in allowed and highest in allowed for allowed in _allowed_ranges):
        raise IndexError("the kernel touches memory outside its tensors")
