"""Find the rows and experts of a layer that a checkpoint's modules are for."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from glowplug.backends.layout import Layout
from glowplug.formats import QuantizedWeight, get_format
from glowplug.layers.staging.checklist import WeightChecklist
from glowplug.layers.staging.groups import check_has_group_tensors
from glowplug.layers.staging.reading import ModuleWeights, read_module, split_off_input_scale
from glowplug.layers.staging.shares import take_shard
from glowplug.layers.staging.slices import ALL_EXPERTS, SliceSet, WeightSlice
from glowplug.layers.staging.spellings import without_placeholder_bias
from glowplug.layers.storage import (
    RANK_KEY,
    STATE_DICT,
    VERSION_KEY,
    Checklist,
    CheckpointModule,
    FusedNames,
    Part,
    StorageDescription,
    join_names,
)
from glowplug.parallel.shards import Shard

if TYPE_CHECKING:
    from glowplug.layers.weighted import WeightedLayer

Modules = Mapping[Part, CheckpointModule]


class WeightSlicer:
    """Maps the modules of a checkpoint onto the weights of the layer at `path`.

    As it stands, each weight is one module: the role "weight" at the layer's own path, and any
    other at `<path>.<role>`. A subclass that takes other names overrides `describe`,
    `slice_modules` and `name_module`. To be written before a stream has ended, it also overrides
    `pieces`, `pieces_in` and `has_bias`, and puts `make_checklist` in its description.
    """

    def __init__(self, layer: "WeightedLayer", path: str, fused: FusedNames) -> None:
        self.layer = layer
        self.path = path
        self.fused = fused

    def describe(self) -> StorageDescription:
        """Return the checkpoint names that belong to the layer."""
        modules = {self._module_of(role): Part(role) for role in self.layer.weight_shapes}
        return StorageDescription(
            modules=modules, state_dicts=[self.path], make_checklist=self.make_checklist
        )

    def make_checklist(self) -> Checklist:
        return WeightChecklist(self)

    def pieces(self) -> Iterable[Part]:
        """Return the smallest parts that together hold all of the layer."""
        return map(Part, self.layer.weight_shapes)

    def pieces_in(self, part: Part) -> Iterable[Part]:
        """Return those of `pieces` that a module for `part` holds."""
        return [part]

    def has_bias(self, part: Part) -> bool:
        """Whether the layer has a bias for the rows of `part`."""
        return self.layer.bias_name(part.name) in self.layer.extra_names

    def is_for_another_rank(self, part: Part) -> bool:
        """Hook: whether `slice_modules` would pass over a module for `part`."""
        return False

    @property
    def holds_whole_matrices(self) -> bool:
        """Hook: whether ranks that add up their results each hold whole matrices, as of experts."""
        return False

    def slice_modules(self, modules: Modules, shard: Shard) -> Iterator[WeightSlice]:
        """Read modules of the names that `describe` gave, and yield this rank's slices."""
        layer = self.layer
        for part, module in modules.items():
            role = part.name
            shape = layer.weight_shapes[role]
            data = read_module(module, layer.spec.format, shape)
            yield from self.slice_weight(module.prefix, role, data, shard)

    def slice_weight(
        self, name: str, role: str, data: ModuleWeights, shard: Shard
    ) -> Iterator[WeightSlice]:
        """Yield this rank's slices of all that the weight `role` has on any rank."""
        layer = self.layer
        has_bias = layer.bias_name(role) in layer.extra_names
        share = take_shard(
            data, layer.weight_shapes[role], shard, name=name, layer_has_bias=has_bias
        )
        yield self._whole_weight(name, role, share)

    def name_module(self, modules: Modules, role: str, expert: int, row: int) -> str:
        """Name the missing module that holds a row, in the manner of the given `modules`."""
        return self._module_of(role)

    def check_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        """Hook: raise `ValueError` if a state dict's extras are not for this layer."""

    def new_extras(self, device: torch.device) -> dict[str, Tensor]:
        """Hook: return the extras for a layer that leaves the meta device. Biases come later."""
        return {name: torch.zeros_like(t, device=device) for name, t in self.layer.extras().items()}

    def before_commit(self, slices: SliceSet) -> None:
        """Hook: let the layer remember how the source was arranged."""

    def read(self, modules: Modules, shard: Shard) -> SliceSet:
        """Return the slices of everything that a source has for the layer."""
        slices = self._slice_all(modules, shard)
        if shard.count > 1:
            # Only now is it known what the rank needs of tensors that are still in their files.
            slices = (replace(each, data=each.data.read_now()) for each in slices)
        return SliceSet(slices, self.layer.weight_shapes, partial(self.name_module, modules))

    def check_source_is_whole(self, modules: Modules, slices: SliceSet) -> None:
        """Refuse the weights of a model of another width, even if a share of them would fit."""
        sum_over = self.layer.sum_over
        is_own_state = STATE_DICT in modules and RANK_KEY in modules[STATE_DICT].tensors
        if sum_over is None or is_own_state:
            return
        num_shares = 1 if self.holds_whole_matrices else sum_over.size
        for each in slices.having("values"):
            given = each.data.origin.whole if each.data.origin else each.weight
            if given.shape.numel() != num_shares * each.weight.shape.numel():
                raise ValueError(
                    f"{each.name or 'the layer'} is {list(given.shape)}, which the model's ranks "
                    f"do not split into the {list(each.weight.shape)} that each of them holds"
                )

    def _slice_all(self, modules: Modules, shard: Shard) -> Iterator[WeightSlice]:
        if STATE_DICT in modules:
            yield from self._slice_state_dict(modules[STATE_DICT], shard)
        weights, input_scales = {}, {}
        for part, module in modules.items():
            if part == STATE_DICT:
                continue
            check_has_group_tensors(module, self.layer.spec)
            if not self.has_bias(part):
                module = without_placeholder_bias(module)
            weights[part], input_scale = split_off_input_scale(module)
            if input_scale is not None:
                input_scales[part] = input_scale
        yield from self.slice_modules(weights, shard)
        # Only formats with a global scale can have an input scale. Others ignore it.
        if input_scales and get_format(self.layer.spec.format).has_global_scale:
            yield from self.slice_modules(input_scales, shard)

    def _slice_state_dict(self, module: CheckpointModule, shard: Shard) -> Iterator[WeightSlice]:
        layer, name = self.layer, module.prefix
        try:
            tensors = layer.without_rank(module.tensors)
            expected = layer.expected_state()
            is_whole = shard.count > 1 and self._has_other_shapes(tensors, expected)
            if is_whole:
                expected = self._state_of_whole_layer(tensors, expected)
            weights = self._read_state_dict(tensors, expected)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name or 'the state dict'}: {error}") from error
        for role, weight in weights.items():
            data = ModuleWeights.of(weight, tensors.get(layer.bias_name(role)))
            if is_whole:
                yield from self.slice_weight(name or "the state dict", role, data, shard)
            else:
                yield self._whole_weight(name, role, data)

    def _has_other_shapes(
        self, tensors: Mapping[str, Tensor], expected: Mapping[str, Tensor]
    ) -> bool:
        names = [f"{role}_values" for role in self.layer.weight_shapes]
        return any(tensors[n].shape != expected[n].shape for n in names if n in tensors)

    def _state_of_whole_layer(
        self, tensors: Mapping[str, Tensor], own: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """Return what is expected of a layer that no ranks split. Its weights tell its shapes."""
        expected = {}
        for name, like in own.items():
            if name != "expert_map":
                expected[name] = like.new_empty(tensors.get(name, like).shape)
        for role in self.layer.weight_shapes:
            bias = self.layer.bias_name(role)
            if bias in expected:
                expected[bias] = own[bias].new_empty(expected[f"{role}_values"].shape[:-1])
        return expected

    def _read_state_dict(
        self, tensors: Mapping[str, Tensor], expected: Mapping[str, Tensor]
    ) -> dict[str, QuantizedWeight]:
        layer = self.layer
        unmatched = tensors.keys() ^ {*expected, VERSION_KEY}
        if unmatched:
            raise ValueError(f"{min(unmatched)} is in only one of the state dict and the layer")
        layer.check_state(tensors, expected, assign=True)
        weights = layer.unpack_tensors(tensors, Layout())
        for weight in weights.values():
            weight.check_scales()
        self.check_state_dict(tensors)
        return weights

    def _whole_weight(self, name: str, role: str, data: ModuleWeights) -> WeightSlice:
        *experts, n, _ = self.layer.weight_shapes[role]
        return WeightSlice(name, role, slice(0, n), data, ALL_EXPERTS if experts else None)

    def _module_of(self, role: str) -> str:
        return self.path if role == "weight" else join_names(self.path, role)
