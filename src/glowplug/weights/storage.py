"""Put new weights at the addresses of the old, which captured CUDA graphs hold."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from pathlib import PurePath
from types import FunctionType, MappingProxyType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

T = TypeVar("T")

MAX_DEPTH = 64
# Slices and permutations settle in a few steps. Strides that need more count as overlapping.
_MAX_OVERLAP_STEPS: Any = 100_000  # numpy's annotation allows only 0 and -1.
# Their attributes are caches, or lead to the rest of the program.
_ATOMS = type, ModuleType, FunctionType, Enum, PurePath
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def reuse_packed_weight_storage(current: T | None, replacement: T) -> T:
    """Copy `replacement` into `current` and return that, or return `replacement` and write nothing.

    It copies when both have the same structure and metadata, and each tensor has the same shape,
    strides, dtype and device. Memory that fields share in `current` must be shared in the same way
    in `replacement`. A cycle, or nesting deeper than `MAX_DEPTH`, counts as a difference.
    """
    matcher = _Matcher()
    if current is None or not matcher.same(current, replacement, 0):
        return replacement
    # Only this mode can write to both inference tensors and ordinary ones.
    with torch.inference_mode():
        copies = _plan_copies(matcher.tensors)
        if copies is None:
            return replacement
        for target, source in copies:
            target.copy_(source)
    # Those views have no version counter. Autograd and b12x notice a write by the originals'.
    torch.autograd.graph.increment_version(
        [old for old, new in matcher.tensors if old.data_ptr() != new.data_ptr()]
    )
    return current


class _Matcher:
    """Compares two values without reading a tensor, and pairs up the tensors that hold memory."""

    def __init__(self) -> None:
        self.tensors: list[tuple[Tensor, Tensor]] = []
        # Holding the objects keeps their ids from being given to others.
        self._matched: dict[tuple[int, int], tuple[Any, Any]] = {}

    def same(self, old: Any, new: Any, depth: int) -> bool:
        if (key := (id(old), id(new))) in self._matched:
            return True
        if depth > MAX_DEPTH:
            return False
        if isinstance(old, Tensor) and isinstance(new, Tensor):
            if not (_is_plain(old) and _is_plain(new) and _layout(old) == _layout(new)):
                return False
            if old.numel() and not old.is_meta:
                self.tensors.append((old, new))
        else:
            if old is new:
                # It may have cycles. It is still searched, since a write could reach its tensors.
                self._matched[key] = old, new
            parts = _paired_parts(old, new)
            if parts is None or not all(self.same(*pair, depth + 1) for pair in parts):
                return False
        self._matched[key] = old, new
        return True


def _is_plain(tensor: Tensor) -> bool:
    """Whether its values are just the bytes that its address and strides name."""
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        return False
    if tensor.is_conj() or tensor.is_neg():
        return False
    # Offloading frees a storage by resizing it, and leaves the tensor its shape.
    end = int(tensor.storage_offset()) * tensor.itemsize + _extent(_byte_axes(tensor))
    return tensor.is_meta or not tensor.numel() or end <= tensor.untyped_storage().nbytes()


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    axes = zip(tensor.shape, tensor.stride(), strict=True) if tensor.numel() else ()
    return tensor.shape, tensor.dtype, tensor.device, [step for size, step in axes if size > 1]


def _paired_parts(old: Any, new: Any) -> list[tuple[Any, Any]] | None:
    """Return what two objects hold, side by side, or None if they already differ."""
    if type(old) is not type(new):
        return None
    if isinstance(old, _ATOMS):
        return [] if old == new else None
    (attributes, hides_state), (others, _) = _attributes(old), _attributes(new)
    if attributes.keys() != others.keys():
        return None
    parts = [(value, others[name]) for name, value in attributes.items()]
    if isinstance(old, dict | MappingProxyType | set | frozenset):
        keys = {key: key for key in new}
        if len(old) != len(new) or not all(key in keys for key in old):
            return None
        # A lookup takes True for 1, so the keys are compared too.
        parts += [(key, keys[key]) for key in old]
        return (
            parts if isinstance(old, set | frozenset) else parts + [(old[k], new[k]) for k in old]
        )
    if isinstance(old, list | tuple | deque):
        return [*parts, *zip(old, new, strict=True)] if len(old) == len(new) else None
    if isinstance(old, np.ndarray | np.generic):
        if (old.dtype, old.shape) != (new.dtype, new.shape):
            return None
        if old.dtype.hasobject:
            return [*parts, (old.tolist(), new.tolist())]
        return parts if old.tobytes() == new.tobytes() else None
    if isinstance(old, float | complex):
        # Unlike `==`, this matches NaN with NaN and tells the zeros apart.
        return parts if repr(complex(old)) == repr(complex(new)) else None
    # A class's own `__eq__` could read tensors, so it decides only for state that we cannot see.
    return parts if not hides_state or old is new or (old == new) is True else None


def _attributes(value: Any) -> tuple[dict[Any, Any], bool]:
    """Return what is in its `__dict__` and slots, and whether it is more than those."""
    kind = type(value)
    found = dict(vars(value)) if kind.__dictoffset__ else {}
    members = (m for base in kind.__mro__ if "__slots__" in vars(base) for m in vars(base).values())
    slots = [member for member in members if isinstance(member, MemberDescriptorType)]
    for slot in slots:
        with suppress(AttributeError):
            found[slot] = slot.__get__(value)
    # An instance larger than these pointers has fields written in C. A bare object is a sentinel.
    pointers = len(slots) + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    visible = object.__basicsize__ + pointers * tuple.__itemsize__
    return found, kind is object or kind.__basicsize__ > visible


_Axes = tuple[tuple[int, int], ...]


def _byte_axes(tensor: Tensor) -> _Axes:
    """Return its bytes as (stride, size) axes. Dense tensors of any shape and dtype have one."""
    axes = [(1, tensor.itemsize)]
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if stride and size > 1:
            step, count = axes[-1]
            if stride * tensor.itemsize == step * count:
                axes[-1] = step, count * size
            else:
                axes.append((stride * tensor.itemsize, size))
    return tuple(axes)


def _extent(axes: _Axes) -> int:
    return 1 + sum(stride * (size - 1) for stride, size in axes)


class _Region(NamedTuple):
    """The bytes of one side of a copy. With equal strides, every source byte is `shift` away."""

    device: str
    start: int
    axes: _Axes
    shift: int
    is_target: bool

    def overlaps(self, other: "_Region") -> bool:
        try:
            return np.shares_memory(self._outline(), other._outline(), max_work=_MAX_OVERLAP_STEPS)
        except np.exceptions.TooHardError:
            return True

    def _outline(self) -> np.ndarray:
        """The address may be a GPU's. Never read this, nor name it where a traceback prints it."""
        strides, shape = zip(*self.axes, strict=True)
        data = self.start, True
        interface = {
            "data": data,
            "shape": shape,
            "strides": strides,
            "typestr": "|u1",
            "version": 3,
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))


def _neighbours(regions: list[_Region]) -> Iterator[tuple[_Region, _Region]]:
    """Yield the pairs whose address ranges meet. Their bytes may still only interleave."""
    earlier: list[_Region] = []
    for region in sorted(regions):
        earlier = [
            other
            for other in earlier
            if other.device == region.device and other.start + _extent(other.axes) > region.start
        ]
        yield from ((other, region) for other in earlier)
        earlier.append(region)


def _plan_copies(pairs: list[tuple[Tensor, Tensor]]) -> list[tuple[Tensor, Tensor]] | None:
    """Return (target, source) copies that are right in any order, or None if there are none."""
    # Keyed by the source's bytes and shift, aliases are copied once.
    copies: dict[_Region, tuple[Tensor, Tensor]] = {}
    targets = set()
    for old, new in pairs:
        shift = new.data_ptr() - old.data_ptr()
        target = _Region(str(old.device), old.data_ptr(), _byte_axes(old), shift, is_target=True)
        targets.add(target)
        if shift:
            copies[target._replace(start=new.data_ptr(), is_target=False)] = old, new
    at_risk = set()
    for first, second in _neighbours([*targets, *copies]):
        target, other = (first, second) if first.is_target else (second, first)
        if other.is_target:
            # One old byte would have to hold two new ones.
            if target.shift != other.shift and target.overlaps(other):
                return None
        elif target.is_target and target.shift and other not in at_risk and target.overlaps(other):
            at_risk.add(other)
    return [
        (_bits(old), _bits(new).clone() if source in at_risk else _bits(new))
        for source, (old, new) in copies.items()
    ]


def _bits(tensor: Tensor) -> Tensor:
    """`copy_` refuses an expanded target, and lacks kernels for some narrow dtypes."""
    view = tensor.detach().view(_INTEGERS.get(tensor.itemsize, tensor.dtype))
    axes = zip(view.shape, view.stride(), strict=True)
    return view.as_strided([size if stride else 1 for size, stride in axes], view.stride())
