"""Point one of b12x's packed-weight objects at any layer's buffers.

b12x's own packing derives scales into tensors that a reload would not reach, and may wait for the
device. So it runs once for a plan, and the result is kept as a blank to fill in at each call.
"""

import copy
from collections.abc import Collection, Iterator, Mapping
from dataclasses import is_dataclass
from typing import Any

from torch import Tensor


def _parts(packed: Any) -> Iterator[tuple[str, Any]]:
    return ((name, part) for name, part in vars(packed).items() if name != "plan")


def fill(packed: Any, tensors: Mapping[str, Tensor | None]) -> Any:
    """Return a copy with the fields of these names replaced, however deeply they are nested."""
    filled = copy.copy(packed)
    for name, part in _parts(packed):
        if name in tensors:
            vars(filled)[name] = tensors[name]
        elif is_dataclass(part):
            vars(filled)[name] = fill(part, tensors)
    return filled


def blank(packed: Any, own: Collection[str], shared: Collection[str] = ()) -> Any:
    """Clear the fields that each layer has for itself. Only the `shared` tensors may remain."""
    empty = fill(packed, dict.fromkeys(own))
    pending = [empty]
    while pending:
        for name, part in _parts(pending.pop()):
            if isinstance(part, Tensor) and name not in shared:
                raise TypeError(f"this b12x keeps weights in a field that is unknown here: {name}")
            pending += [part] * is_dataclass(part)
    return empty
