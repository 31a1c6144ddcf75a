"""Tensors that stay in their file until their values are used, so that a rank reads only its share.

The code that parses a checkpoint and cuts out a rank's share works on an `UnreadTensor` as on any
other. A view of one is unread too. Any other operation first reads the elements that its operands
view, and no others. So no format, layout or way of splitting needs code of its own for reading.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_map_only

# Takes where each run of bytes starts within a tensor, and their length. Returns them end to end.
RunReader = Callable[[NDArray[np.int64], int], NDArray[np.uint8]]
# Raises if the values that were read are not valid.
ValueCheck = Callable[[Tensor], None]

_CPU = torch.device("cpu")


class _Runs(NamedTuple):
    """Runs of `length` consecutive bytes. `steps` has strides and counts, the outermost first."""

    start: int
    length: int
    steps: tuple[tuple[int, int], ...]

    def starts(self) -> NDArray[np.int64]:
        starts = np.array(self.start, np.int64)
        for stride, count in self.steps:
            starts = starts[..., None] + stride * np.arange(count)
        return starts.reshape(-1)


@dataclass
class _StoredTensor:
    """What all views of one tensor share. They read equal runs only once."""

    read_runs: RunReader
    bytes_of_runs: dict[_Runs, Tensor] = field(default_factory=dict)


class UnreadTensor(Tensor):
    """A read-only CPU tensor whose values are still in a file. Get one from `unread`."""

    # A view of the meta device, with this tensor's shape and its place in the stored one.
    _view: Tensor
    _stored: _StoredTensor
    _check: ValueCheck | None

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, view: Tensor, stored: _StoredTensor, check: ValueCheck | None) -> Any:
        self = Tensor._make_wrapper_subclass(
            cls, view.shape, view.stride(), view.storage_offset(), dtype=view.dtype, device=_CPU
        )
        self._view, self._stored, self._check = view, stored, check
        return self

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        first = args[0] if args else None
        if isinstance(first, UnreadTensor):
            if func._schema.is_mutable:
                raise RuntimeError(f"{func} would change a tensor that is still in its file")
            if func.is_view:
                result = func(first._view, *args[1:], **kwargs)
                views = [result] if isinstance(result, Tensor) else result
                # Some operations, such as `reshape`, copy if they cannot view.
                storage = first._view.untyped_storage()
                if all(view.untyped_storage() is storage for view in views):
                    unread_views = [cls(view, first._stored, first._check) for view in views]
                    return unread_views[0] if isinstance(result, Tensor) else unread_views
        args, kwargs = tree_map_only(cls, read_now, (args, kwargs))
        return func(*args, **kwargs)

    def checked_by(self, check: ValueCheck) -> "UnreadTensor":
        """Return this tensor with a check for whatever is read of it, or of its views."""
        return UnreadTensor(self._view, self._stored, check)

    def read(self) -> Tensor:
        """Return the values as an ordinary tensor, which need not be contiguous."""
        view, stored = self._view, self._stored
        if view.numel() == 0:
            return torch.empty(view.shape, dtype=view.dtype, device=_CPU)
        runs, strides, offset = _find_runs(view)
        if runs not in stored.bytes_of_runs:
            stored.bytes_of_runs[runs] = torch.from_numpy(
                stored.read_runs(runs.starts(), runs.length)
            )
        values = stored.bytes_of_runs[runs].view(view.dtype).as_strided(view.shape, strides, offset)
        if self._check is not None:
            self._check(values)
        return values


def unread(dtype: torch.dtype, shape: Sequence[int], read_runs: RunReader) -> UnreadTensor:
    """Return a tensor that is stored in row-major order, and that `read_runs` reads from."""
    view = torch.empty(tuple(shape), dtype=dtype, device="meta")
    return UnreadTensor(view, _StoredTensor(read_runs), None)


def read_now(tensor: Tensor) -> Tensor:
    """Return an ordinary tensor as it is, and the values of an unread one."""
    return tensor.read() if isinstance(tensor, UnreadTensor) else tensor


def _find_runs(view: Tensor) -> tuple[_Runs, list[int], int]:
    """Return the runs that hold a view, and its strides and offset in them, laid end to end."""
    start = int(view.storage_offset())
    dims = [dim for dim, size in enumerate(view.shape) if size > 1 and view.stride(dim) > 0]
    dims.sort(key=view.stride)
    # Gate and up may alternate element by element. Both then come from one read.
    length = 2 if _takes_one_of_each_pair(view, dims) else 1
    offset = start % length

    strides = [0] * view.ndim
    steps: list[tuple[int, int]] = []
    next_stride = length
    for dim in dims:
        size, stride = view.shape[dim], view.stride(dim)
        if not steps and stride == length:
            length *= size
        else:
            steps.insert(0, (stride * view.itemsize, size))
        strides[dim] = next_stride
        next_stride *= size
    # These strides are never used, but kernels expect them to look like those of any other tensor.
    for dim, size in enumerate(view.shape):
        if size == 1:
            strides[dim] = next_stride if dim < view.ndim - 1 else 1
    runs = _Runs((start - offset) * view.itemsize, length * view.itemsize, tuple(steps))
    return runs, strides, offset


def _takes_one_of_each_pair(view: Tensor, dims: Sequence[int]) -> bool:
    """`dims` are those along which the view moves, the innermost first."""
    if not dims or view.stride(dims[0]) != 2:
        return False
    num_stored = view.untyped_storage().nbytes() // view.itemsize
    return num_stored % 2 == 0 and all(view.stride(dim) % 2 == 0 for dim in dims)
