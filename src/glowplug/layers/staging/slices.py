"""Slices: what a checkpoint's modules give for some rows and experts of a layer's weights."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from glowplug.formats import QuantizedWeight
from glowplug.layers.staging.reading import ModuleWeights

ALL_EXPERTS = slice(None)

# Takes a role, an expert and a row. Returns the checkpoint's name for the module that holds them.
ModuleNamer = Callable[[str, int, int], str]


@dataclass(frozen=True)
class WeightSlice:
    """New data for a part of one weight of a layer, already cut to this rank's shard.

    Attributes:
        name: The source's name for the module that it is from.
        role: Which of the layer's weights it is for.
        rows: The rows of that weight.
        data: The new values, scales and bias.
        experts: One expert's index in the layer, `ALL_EXPERTS`, or None if the layer has none.
    """

    name: str
    role: str
    rows: slice
    data: ModuleWeights
    experts: int | slice | None = None

    @property
    def weight(self) -> QuantizedWeight:
        """The weight of a slice that is not just a bias."""
        assert self.data.weight is not None
        return self.data.weight

    @property
    def expert_index(self) -> tuple[int | slice, ...]:
        """Selects the slice in a tensor that has an entry for each matrix of the weight."""
        return () if self.experts is None else (self.experts,)

    @property
    def index(self) -> tuple[int | slice, ...]:
        """Selects the slice in a tensor that has an entry for each row of the weight."""
        return (*self.expert_index, self.rows)


class SliceSet:
    """All slices that a source has for one layer, and how much of the layer they cover.

    A `field` is one of `QuantizedWeight`, such as "values" or "input_scale", or it is "bias".

    Attributes:
        missing_weights: For each role that lacks some values, the first module that is missing.
        complete_roles: The roles that get new values throughout.
    """

    def __init__(
        self,
        slices: Iterable[WeightSlice],
        shapes: Mapping[str, torch.Size],
        name_module: ModuleNamer,
    ) -> None:
        self._slices = list(slices)
        self._shapes = shapes
        self._name_module = name_module
        self.missing_weights: list[str] = []
        self.complete_roles: set[str] = set()
        for role in shapes:
            missing = self.first_missing(role, "values")
            if missing is None:
                self.complete_roles.add(role)
            else:
                self.missing_weights.append(missing)

    def __iter__(self) -> Iterator[WeightSlice]:
        return iter(self._slices)

    def __len__(self) -> int:
        return len(self._slices)

    @property
    def covers_layer(self) -> bool:
        """Whether all weights get new values throughout."""
        return not self.missing_weights

    def having(self, field: str) -> list[WeightSlice]:
        """Return the slices for which the source gives `field`."""
        if field == "bias":
            return [each for each in self._slices if each.data.bias is not None]
        return [each for each in self._slices if field in each.data.fields]

    def coverage(self, role: str, field: str) -> NDArray[np.bool_]:
        """Return for each row of a weight whether the source gives `field`. Refuse any overlap."""
        covered = np.zeros(self._shapes[role][:-1], bool)
        for weight_slice in self.having(field):
            if weight_slice.role != role:
                continue
            rows = covered[weight_slice.index]
            if rows.any():
                raise ValueError(f"{weight_slice.name} gives what another name has given already")
            rows[...] = True
        return covered

    def first_missing(self, role: str, field: str) -> str | None:
        """Return the name of the first module for which the source lacks `field`, if any."""
        covered = self.coverage(role, field)
        if covered.all():
            return None
        expert, row = divmod(int(covered.argmin()), covered.shape[-1])
        return self._name_module(role, expert, row)
