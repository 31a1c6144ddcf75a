"""Point one of b12x's packed-weight objects at any layer's buffers.

b12x's own packing derives scales into new tensors, which a reload would not reach, and it may wait
for the device. So a plan packs only once, and keeps the result as a template with the layer's
tensors taken out. Each call fills a copy of the template with the buffers of its own layer.

b12x's objects are frozen dataclasses, which may be nested.
"""

import copy
from collections.abc import Collection, Mapping
from dataclasses import is_dataclass
from typing import Any

from torch import Tensor

# This field holds b12x's plan for the weights. It has none of a layer's tensors.
_PLAN_FIELD = "plan"


def make_template(packed: Any, per_layer: Collection[str], shared: Collection[str] = ()) -> Any:
    """Return a copy of `packed` in which the `per_layer` fields are None.

    Raises:
        TypeError: A tensor remains in a field that is not named in `shared`. Every layer would be
            run with it, and no reload would reach it.
    """
    template = fill_template(packed, dict.fromkeys(per_layer))
    _check_only_shared_tensors(template, shared)
    return template


def fill_template(template: Any, fields: Mapping[str, Any]) -> Any:
    """Return a copy with the fields of these names replaced, however deeply they are nested."""
    filled = copy.copy(template)
    # A frozen dataclass refuses `setattr`.
    filled_fields = vars(filled)
    for name, value in vars(template).items():
        if name in fields:
            filled_fields[name] = fields[name]
        elif name != _PLAN_FIELD and is_dataclass(value):
            filled_fields[name] = fill_template(value, fields)
    return filled


def _check_only_shared_tensors(template: Any, shared: Collection[str]) -> None:
    for name, value in vars(template).items():
        if isinstance(value, Tensor) and name not in shared:
            raise TypeError(f"this b12x keeps weights in a field that is unknown here: {name}")
        if name != _PLAN_FIELD and is_dataclass(value):
            _check_only_shared_tensors(value, shared)
