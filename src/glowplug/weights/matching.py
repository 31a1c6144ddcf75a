"""Compare two nested objects without reading any tensor's values, and pair up their tensors."""

from collections import deque
from collections.abc import Collection
from contextlib import suppress
from enum import Enum
from pathlib import PurePath
from types import FunctionType, MappingProxyType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from glowplug.weights.overlap import TensorPair, byte_axes, span_in_bytes

# Deeper nesting counts as a difference. That also ends the search in an object with a cycle.
MAX_DEPTH = 64

# These are compared with `==` and not searched. Their attributes are caches, or lead to the rest
# of the program.
_LEAF_TYPES = type, ModuleType, FunctionType, Enum, PurePath
_POINTER_BYTES = tuple.__itemsize__

# Corresponding members of the old and the new object.
_Pairs = list[tuple[Any, Any]]


def pair_tensors(old: object, new: object) -> list[TensorPair] | None:
    """Return the corresponding tensors of two objects, or None if anything but values differs.

    Tensors that hold no memory are left out.
    """
    matcher = _Matcher()
    return matcher.tensor_pairs if matcher.matches(old, new, depth=0) else None


class _Matcher:
    def __init__(self) -> None:
        self.tensor_pairs: list[TensorPair] = []
        # By ids. Holding the objects keeps their ids from being given to others.
        self._matched: dict[tuple[int, int], tuple[object, object]] = {}

    def matches(self, old: object, new: object, depth: int) -> bool:
        ids = id(old), id(new)
        if ids in self._matched:
            return True
        if depth > MAX_DEPTH:
            return False

        if isinstance(old, Tensor) and isinstance(new, Tensor):
            if not (_is_plain(old) and _is_plain(new) and _metadata(old) == _metadata(new)):
                return False
            if old.numel() > 0 and not old.is_meta:
                self.tensor_pairs.append((old, new))
        else:
            if old is new:
                # A shared object may have cycles, so it is marked first. It is still searched,
                # since a write could reach its tensors.
                self._matched[ids] = old, new
            members = _pair_members(old, new)
            if members is None:
                return False
            for old_member, new_member in members:
                if not self.matches(old_member, new_member, depth + 1):
                    return False
        self._matched[ids] = old, new
        return True


def _is_plain(tensor: Tensor) -> bool:
    """Whether a tensor's values are just the bytes at its address and strides."""
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        return False
    if tensor.is_conj() or tensor.is_neg():
        return False
    if tensor.is_meta or tensor.numel() == 0:
        return True
    # Offloading frees a storage by resizing it, and leaves the tensor its shape.
    start = int(tensor.storage_offset()) * tensor.itemsize
    return start + span_in_bytes(byte_axes(tensor)) <= tensor.untyped_storage().nbytes()


def _metadata(tensor: Tensor) -> tuple[object, ...]:
    """Return the shape, dtype and device, and those strides that affect where values lie."""
    strides = []
    if tensor.numel() > 0:
        strides = [tensor.stride(dim) for dim, size in enumerate(tensor.shape) if size > 1]
    return tensor.shape, tensor.dtype, tensor.device, strides


def _pair_members(old: Any, new: Any) -> _Pairs | None:
    """Return the attributes and items of two objects side by side, or None if they differ."""
    if type(old) is not type(new):
        return None
    if isinstance(old, _LEAF_TYPES):
        return [] if old == new else None
    old_attributes, new_attributes = _attributes(old), _attributes(new)
    if old_attributes.keys() != new_attributes.keys():
        return None
    items = _pair_items(old, new)
    if items is None:
        return None
    return [(value, new_attributes[name]) for name, value in old_attributes.items()] + items


def _pair_items(old: Any, new: Any) -> _Pairs | None:
    """Pair what two objects of one type hold besides their attributes. None if that differs."""
    if isinstance(old, set | frozenset):
        return _pair_keys(old, new)
    if isinstance(old, dict | MappingProxyType):
        keys = _pair_keys(old, new)
        if keys is None:
            return None
        return keys + [(old[key], new[key]) for key in old]
    if isinstance(old, list | tuple | deque):
        return list(zip(old, new, strict=True)) if len(old) == len(new) else None

    if isinstance(old, np.ndarray | np.generic):
        if old.dtype != new.dtype or old.shape != new.shape:
            return None
        if old.dtype.hasobject:
            return [(old.tolist(), new.tolist())]
        is_equal = old.tobytes() == new.tobytes()
    elif isinstance(old, float | complex):
        # Unlike `==`, this matches NaN with NaN and tells 0.0 from -0.0.
        is_equal = repr(complex(old)) == repr(complex(new))
    elif old is not new and _has_hidden_state(type(old)):
        # A class's own `__eq__` could read tensors, so it decides only what we cannot see.
        is_equal = (old == new) is True
    else:
        is_equal = True
    return [] if is_equal else None


def _pair_keys(old: Collection[Any], new: Collection[Any]) -> _Pairs | None:
    """A lookup takes True for 1, so keys that are equal must still be compared like any member."""
    new_keys = {key: key for key in new}
    if len(old) != len(new) or not all(key in new_keys for key in old):
        return None
    return [(key, new_keys[key]) for key in old]


def _attributes(value: object) -> dict[Any, Any]:
    """Return what is in an object's `__dict__`, by name, and in its slots, by descriptor."""
    cls = type(value)
    attributes: dict[Any, Any] = dict(vars(value)) if cls.__dictoffset__ else {}
    for slot in _slots(cls):
        # A slot may be unset.
        with suppress(AttributeError):
            attributes[slot] = slot.__get__(value)
    return attributes


def _slots(cls: type) -> list[MemberDescriptorType]:
    slots = []
    for base in cls.__mro__:
        if "__slots__" in vars(base):
            slots += [m for m in vars(base).values() if isinstance(m, MemberDescriptorType)]
    return slots


def _has_hidden_state(cls: type) -> bool:
    """Whether instances are more than their attributes, as those of classes written in C are."""
    if cls is object:
        # A bare object is a sentinel, whose identity is its state.
        return True
    num_pointers = len(_slots(cls))
    if cls.__dictoffset__ > 0:
        num_pointers += 1
    if cls.__weakrefoffset__ > 0:
        num_pointers += 1
    return cls.__basicsize__ > object.__basicsize__ + num_pointers * _POINTER_BYTES
