"""Tell when a stream has brought all that a `WeightedLayer` needs, by names and dtypes alone."""

from collections import defaultdict
from typing import TYPE_CHECKING

import torch

from glowplug.checkpoints.sources import SOURCE_FLOATS
from glowplug.checkpoints.suffixes import (
    DOTTED_OF_FLAT,
    FIELD_OF_SUFFIX,
    GPT_OSS_BIAS,
    GPT_OSS_SCALES,
    GPT_OSS_VALUES,
    GROUP_FIELD_OF_SUFFIX,
    QWEIGHT,
)
from glowplug.formats import get_format
from glowplug.layers.storage import Checklist, Part

if TYPE_CHECKING:
    from glowplug.layers.staging.slicer import WeightSlicer

_FIELD_OF_SUFFIX = {
    **FIELD_OF_SUFFIX,
    **GROUP_FIELD_OF_SUFFIX,
    # Stacked experts are bare tensors.
    "": "values",
    GPT_OSS_VALUES: "values",
    GPT_OSS_SCALES: "scales",
    GPT_OSS_BIAS: "bias",
    ".bias": "bias",
}
_FIELD_OF_ANY_SUFFIX = _FIELD_OF_SUFFIX | {
    flat: _FIELD_OF_SUFFIX[dotted]
    for flat, dotted in DOTTED_OF_FLAT.items()
    if dotted in _FIELD_OF_SUFFIX
}


class WeightChecklist(Checklist):
    """Ticks off the layer's pieces, such as `k_proj` or the gate of one expert.

    A piece is there once a module that holds it has its values, and all that goes with them.
    """

    def __init__(self, slicer: "WeightSlicer") -> None:
        self._slicer = slicer
        self._layer = slicer.layer
        self._awaited = set(slicer.pieces())
        self._arrived: dict[Part, set[str]] = defaultdict(set)
        # For each part whose values have arrived, all the fields that it needs.
        self._needed: dict[Part, set[str]] = {}

    @property
    def is_complete(self) -> bool:
        return not self._awaited

    def add(self, part: Part, suffix: str, dtype: torch.dtype) -> None:
        field = _FIELD_OF_ANY_SUFFIX.get(suffix)
        if field is None:
            return
        self._arrived[part].add(field)
        if field == "values":
            self._needed[part] = self._fields_beside(part, suffix, dtype)
        if part in self._needed and self._needed[part] <= self._arrived[part]:
            self._awaited.difference_update(self._slicer.pieces_in(part))

    def needs(self, part: Part, suffix: str) -> bool:
        return _FIELD_OF_ANY_SUFFIX.get(suffix) in self._needed.get(part, ())

    def takes_later(self, suffix: str) -> bool:
        # Dense weights do not wait for input scales, since a trainer has none.
        return self._layer.spec.calibrated and _FIELD_OF_ANY_SUFFIX.get(suffix) == "input_scale"

    def skips(self, part: Part) -> bool:
        return self._slicer.is_for_another_rank(part)

    def _fields_beside(self, part: Part, suffix: str, values_dtype: torch.dtype) -> set[str]:
        """Return the fields of a module whose values have this suffix and dtype."""
        fields = {"values"}
        if self._slicer.has_bias(part):
            fields.add("bias")
        if values_dtype in SOURCE_FLOATS:
            return fields

        # A format with no block scales stores its global scale under their name.
        fields.add("scales")
        spec = self._layer.spec
        codec = get_format(spec.format)
        if codec.scale_dtype is not None and codec.has_global_scale:
            fields.add("global_scale")
        if spec.calibrated:
            fields.add("input_scale")
        # AWQ and GPTQ store zero points even for symmetric weights.
        if spec.zero_points or suffix == QWEIGHT:
            fields.add("zero_points")
        if spec.act_order:
            fields.add("input_order")
        return fields
