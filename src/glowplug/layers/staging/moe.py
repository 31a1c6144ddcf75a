"""Map a checkpoint onto a `MoE`: experts one by one or stacked, gate and up apart or fused."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from glowplug.checkpoints.suffixes import GPT_OSS_VALUES, QWEIGHT
from glowplug.layers.staging.reading import ModuleWeights, read_module
from glowplug.layers.staging.shares import take_shard
from glowplug.layers.staging.slicer import Modules, WeightSlicer
from glowplug.layers.staging.slices import ALL_EXPERTS, WeightSlice
from glowplug.layers.staging.spellings import (
    split_scales_of_parts,
    with_dotted_suffixes,
    with_zeros_for_idle_experts,
)
from glowplug.layers.staging.stacking import read_experts_together
from glowplug.layers.storage import (
    CheckpointModule,
    Part,
    StackLayout,
    StorageDescription,
    join_names,
    leaf_of,
    parent_of,
)
from glowplug.parallel.shards import Shard

if TYPE_CHECKING:
    from glowplug.layers.moe import MoE

# The part for a module that holds both gate and up. The other parts are named as the roles.
_GATE_UP = "gate_up"
_PART_OF_PROJECTION = {
    **dict.fromkeys(("gate", "gate_proj", "w1"), "gate"),
    **dict.fromkeys(("up", "up_proj", "w3"), "up"),
    **dict.fromkeys(("down", "down_proj", "w2"), "down"),
    **dict.fromkeys(("gate_up", "gate_up_proj", "w13"), _GATE_UP),
}


class MoeSlicer(WeightSlicer):
    """Takes the experts that this rank holds. A `Part.expert` is the checkpoint's number."""

    layer: "MoE"

    @cached_property
    def _local_ids(self) -> Sequence[int]:
        """For each expert of the checkpoint, its index in the layer or -1."""
        return self.layer.local_expert_ids()

    @cached_property
    def _held_experts(self) -> Sequence[int]:
        """The checkpoint's numbers for the experts that the layer holds."""
        return [expert for expert, local_id in enumerate(self._local_ids) if local_id >= 0]

    @property
    def _layout(self) -> StackLayout:
        """Only gpt-oss's activation tells of its layout. For others the model has to say."""
        if self.layer.stack_layout is not None:
            return self.layer.stack_layout
        is_gpt_oss = self.layer.spec.act_fn == "swigluoai"
        return StackLayout(is_transposed=is_gpt_oss, is_interleaved=is_gpt_oss)

    def describe(self) -> StorageDescription:
        # Checkpoints keep experts under `experts`. The layer may be that module, or inside it, or
        # stand for its parent.
        parent = parent_of(self.path)
        alias = parent if leaf_of(parent) == "experts" else join_names(self.path, "experts")
        groups = dict.fromkeys((self.path, alias), _PART_OF_PROJECTION)
        return StorageDescription(
            expert_groups=groups, state_dicts=list(groups), make_checklist=self.make_checklist
        )

    def pieces(self) -> Iterable[Part]:
        roles = self.layer.weight_shapes
        return [Part(role, expert) for role in roles for expert in self._held_experts]

    def pieces_in(self, part: Part) -> Iterable[Part]:
        experts = self._held_experts if part.expert is None else [part.expert]
        return [Part(role, expert) for role in _roles_of(part) for expert in experts]

    def has_bias(self, part: Part) -> bool:
        layer = self.layer
        return any(layer.bias_name(role) in layer.extra_names for role in _roles_of(part))

    def is_for_another_rank(self, part: Part) -> bool:
        if part.expert is None or part.expert >= len(self._local_ids):
            return False
        return self._local_ids[part.expert] < 0

    @property
    def holds_whole_matrices(self) -> bool:
        return self.layer.spec.global_experts is not None

    def slice_modules(self, modules: Modules, shard: Shard) -> Iterator[WeightSlice]:
        remaining = with_zeros_for_idle_experts(modules, self._held_experts)
        own_experts = self._own_experts()
        if own_experts is not None:
            # The fast path, for a role of which the source has every expert as its own module.
            for role, shape in self.layer.weight_shapes.items():
                parts = [Part(role, expert) for expert in own_experts]
                if not all(part in remaining for part in parts):
                    continue
                experts = [remaining[part] for part in parts]
                data = read_experts_together(experts, self.layer.spec.format, shape, shard)
                if data is not None:
                    yield self._whole_weight(experts[0].prefix, role, data)
                    for part in parts:
                        del remaining[part]
        for part, module in remaining.items():
            yield from self._slice_module(part, module, shard)

    def _own_experts(self) -> list[int] | None:
        """Return the checkpoint's number for each of the layer's experts, if each has just one."""
        mapped = sorted(
            (local_id, expert) for expert, local_id in enumerate(self._local_ids) if local_id >= 0
        )
        if [local_id for local_id, _ in mapped] != list(range(self.layer.spec.num_experts)):
            return None
        return [expert for _, expert in mapped]

    def _slice_module(
        self, part: Part, module: CheckpointModule, shard: Shard
    ) -> Iterator[WeightSlice]:
        name = module.prefix
        num_global_experts = len(self._local_ids)
        roles = _roles_of(part)
        if roles[0] not in self.layer.weight_shapes:
            raise ValueError(f"{name}: the layer has no gate")
        _, n, k = self.layer.weight_shapes[roles[0]]

        shape: tuple[int, ...] = (n * len(roles), k)
        if part.expert is None:
            shape = (num_global_experts, *shape)
        elif part.expert >= num_global_experts:
            raise ValueError(f"{name}: the layer has only {num_global_experts} experts")
        elif self.is_for_another_rank(part):
            return
        module = with_dotted_suffixes(_by_output(module, self._layout))
        # One reading of the module, or one each for gate and up if they have their own scales.
        readings = [
            read_module(each, self.layer.spec.format, shape)
            for each in split_scales_of_parts(module, len(roles))
        ]

        data_by_role = {part.name: readings[0]}
        if part.name == _GATE_UP:
            # Check the rows before the split, so that an error gives the shape of the whole.
            experts = readings[0].output_shape[:-1] if part.expert is None else ()
            take_shard(readings[0], (*experts, 2 * n, k), shard, name=name)
            data_by_role = self._split_gate_and_up(for_gate=readings[0], for_up=readings[-1])

        for role, role_data in data_by_role.items():
            if part.expert is None:
                yield from self.slice_weight(name, role, role_data, shard)
            else:
                yield self._slice_expert(name, role, role_data, shard, expert=part.expert)

    def _split_gate_and_up(
        self, *, for_gate: ModuleWeights, for_up: ModuleWeights
    ) -> dict[str, ModuleWeights]:
        if self._layout.is_interleaved:
            gate_rows, up_rows = slice(0, None, 2), slice(1, None, 2)
        else:
            middle = for_gate.output_shape[-1] // 2
            gate_rows, up_rows = slice(None, middle), slice(middle, None)
        return {"gate": for_gate.rows(gate_rows), "up": for_up.rows(up_rows)}

    def _slice_expert(
        self, name: str, role: str, data: ModuleWeights, shard: Shard, *, expert: int
    ) -> WeightSlice:
        _, n, k = self.layer.weight_shapes[role]
        data = take_shard(data, (n, k), shard, name=name)
        return WeightSlice(name, role, slice(0, n), data, experts=self._local_ids[expert])

    def slice_weight(
        self, name: str, role: str, data: ModuleWeights, shard: Shard
    ) -> Iterator[WeightSlice]:
        """A stack holds all experts of the checkpoint or, with one rank, just the layer's."""
        num_global_experts = len(self._local_ids)
        has_expert_map = self.layer.spec.global_experts is not None
        if has_expert_map and data.output_shape[:-1] == (num_global_experts,):
            for expert, local_id in enumerate(self._local_ids):
                if local_id >= 0:
                    yield self._slice_expert(name, role, data.expert(expert), shard, expert=expert)
        elif has_expert_map and shard.count > 1:
            raise ValueError(f"{name} must hold all {num_global_experts} experts")
        else:
            shape = self.layer.weight_shapes[role]
            data = take_shard(data, shape, shard, name=name)
            yield WeightSlice(name, role, slice(0, shape[1]), data, experts=ALL_EXPERTS)

    def name_module(self, modules: Modules, role: str, expert: int, row: int) -> str:
        # In a transformers model the layer is the child `moe` of the module for the experts.
        owner = parent_of(self.path) if self.path.endswith(".experts.moe") else self.path
        is_stacked = any(part.expert is None for part in modules)
        if is_stacked or expert not in self._local_ids:
            return join_names(owner, f"{role}_proj")
        return join_names(owner, self._local_ids.index(expert), f"{role}_proj")

    def check_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        if "expert_map" in tensors and tensors["expert_map"].tolist() != self._local_ids:
            raise ValueError("its expert_map is not the layer's")

    def new_extras(self, device: torch.device) -> dict[str, Tensor]:
        extras = super().new_extras(device)
        if "expert_map" in extras:
            extras["expert_map"].copy_(torch.tensor(self._local_ids))
        return extras


def _by_output(module: CheckpointModule, layout: StackLayout) -> CheckpointModule:
    """Turn a stack of `[E, K, N]`, and its scales, to `[E, N, K]`."""
    # gpt-oss's exporters keep that order only for the bare parameter, and int4's have their own.
    is_gpt_oss_export = layout.is_interleaved and "" not in module.tensors
    has_own_order = not module.tensors.keys().isdisjoint((GPT_OSS_VALUES, QWEIGHT))
    if not layout.is_transposed or is_gpt_oss_export or has_own_order:
        return module
    tensors = {suffix: t.mT if t.ndim == 3 else t for suffix, t in module.tensors.items()}
    return replace(module, tensors=tensors)


def _roles_of(part: Part) -> tuple[str, ...]:
    return ("gate", "up") if part.name == _GATE_UP else (part.name,)
