"""Plan copies between tensors that may share memory with each other."""

from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

# A copy's target and source, which have the same shape, strides, dtype and device.
TensorPair = tuple[Tensor, Tensor]

# Slices and permutations are decided in a few steps. Strides that need more count as overlapping.
_MAX_OVERLAP_STEPS: Any = 100_000  # numpy's annotation allows only 0 and -1.
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class ByteAxis(NamedTuple):
    """One dimension of a tensor that is seen as bytes."""

    stride: int
    size: int


def byte_axes(tensor: Tensor) -> tuple[ByteAxis, ...]:
    """Describe which bytes a tensor covers. Any tensor without gaps has a single axis."""
    axes = [ByteAxis(stride=1, size=tensor.itemsize)]
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if stride == 0 or size <= 1:
            continue
        byte_stride = stride * tensor.itemsize
        inner = axes[-1]
        if byte_stride == inner.stride * inner.size:
            axes[-1] = ByteAxis(inner.stride, inner.size * size)
        else:
            axes.append(ByteAxis(byte_stride, size))
    return tuple(axes)


def span_in_bytes(axes: Iterable[ByteAxis]) -> int:
    """Return the distance from the first byte to just past the last."""
    return 1 + sum(axis.stride * (axis.size - 1) for axis in axes)


class _Region(NamedTuple):
    """The bytes that a copy writes, or those that it reads.

    Both sides have the same strides, so each source byte is `shift` bytes after its target. With a
    shift of zero there is nothing to copy.
    """

    device: str
    address: int
    axes: tuple[ByteAxis, ...]
    shift: int
    is_target: bool

    @property
    def end(self) -> int:
        return self.address + span_in_bytes(self.axes)

    def overlaps(self, other: "_Region") -> bool:
        try:
            return np.shares_memory(
                self.unreadable_array(), other.unreadable_array(), max_work=_MAX_OVERLAP_STEPS
            )
        except np.exceptions.TooHardError:
            return True

    def unreadable_array(self) -> np.ndarray:
        """Return an array at the region's address, for numpy's overlap test.

        The address may be a GPU's, so reading the array would crash. Do not even keep it in a
        variable, which a traceback might print.
        """
        read_only = True
        interface = {
            "data": (self.address, read_only),
            "shape": tuple(axis.size for axis in self.axes),
            "strides": tuple(axis.stride for axis in self.axes),
            "typestr": "|u1",
            "version": 3,
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))


def plan_copies(pairs: Iterable[TensorPair]) -> list[TensorPair] | None:
    """Return copies that give each target its source's values, in whichever order they run.

    Returns None if that is impossible: two targets share memory, and their sources do not.
    """
    targets: set[_Region] = set()
    # Pairs that alias each other have equal regions, and so are copied once.
    pair_of_source: dict[_Region, TensorPair] = {}
    for old, new in pairs:
        shift = new.data_ptr() - old.data_ptr()
        target = _Region(str(old.device), old.data_ptr(), byte_axes(old), shift, is_target=True)
        targets.add(target)
        if shift != 0:
            source = target._replace(address=new.data_ptr(), is_target=False)
            pair_of_source[source] = old, new

    overwritten_sources: set[_Region] = set()
    for first, second in _pairs_with_meeting_spans([*targets, *pair_of_source]):
        if first.is_target and second.is_target:
            if first.shift != second.shift and first.overlaps(second):
                # One old byte would have to hold two new ones.
                return None
        elif first.is_target or second.is_target:
            target, source = (first, second) if first.is_target else (second, first)
            if target.shift != 0 and source not in overwritten_sources and target.overlaps(source):
                overwritten_sources.add(source)

    copies = []
    for source, (old, new) in pair_of_source.items():
        values = _as_integers(new)
        if source in overwritten_sources:
            values = values.clone()
        copies.append((_as_integers(old), values))
    return copies


def _pairs_with_meeting_spans(regions: Iterable[_Region]) -> Iterator[tuple[_Region, _Region]]:
    """Yield the pairs whose address ranges meet. Their bytes may still only interleave."""
    # In the order of addresses, a region that ends before one starts also ends before the next.
    open_regions: list[_Region] = []
    for region in sorted(regions):
        open_regions = [
            earlier
            for earlier in open_regions
            if earlier.device == region.device and earlier.end > region.address
        ]
        for earlier in open_regions:
            yield earlier, region
        open_regions.append(region)


def _as_integers(tensor: Tensor) -> Tensor:
    """Return a view that `copy_` takes: it lacks some narrow dtypes, and refuses expanded ones."""
    view = tensor.detach().view(_INTEGER_OF_SIZE.get(tensor.itemsize, tensor.dtype))
    shape = [1 if view.stride(dim) == 0 else size for dim, size in enumerate(view.shape)]
    return view.as_strided(shape, view.stride())
