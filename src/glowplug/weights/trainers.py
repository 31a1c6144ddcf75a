"""A trainer's model as a source, with its PEFT adapters merged into the weights.

PEFT does the merging, on a copy of one layer at a time. The trainer is never written to: merging
and unmerging in place would round its weights, and cannot be done on FSDP's shards.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from glowplug._util.modules import (
    child_table,
    copy_module,
    is_dtensor,
    non_persistent_buffer_names,
    own_tensors,
)
from glowplug.checkpoints.gathering import Gatherer
from glowplug.checkpoints.sources import MappingSource, OverlapTest, Source
from glowplug.layers.storage import LayerStorage, join_names
from glowplug.weights.names import NameIndex
from glowplug.weights.naming import SourceNaming
from glowplug.weights.targets import storages_of
from glowplug.weights.wrappers import name_of_wrapped_child, unwrapped_modules


def open_trainer(
    trainer: nn.Module,
    index: NameIndex,
    naming: SourceNaming,
    is_overwritten: OverlapTest,
    gatherer: Gatherer,
) -> Source:
    """Return the trainer's weights. Adapters are merged, unless the model of `index` has some."""
    wrappers = [each for each in unwrapped_modules(trainer) if each.is_adapter]
    if wrappers and not index.adapter_paths:
        _reshard(trainer)
        return MergedSource(trainer, naming, is_overwritten, gatherer)
    for each in wrappers:
        if vars(each.module).get("merged_adapters"):
            raise ValueError(
                f"the trainer's {each.path} has its adapter merged, and the model has adapters "
                "too, so it would count twice; call unmerge_adapter() first"
            )
    return MappingSource(trainer.state_dict(), is_overwritten, gatherer)


def _reshard(trainer: nn.Module) -> None:
    """Have FSDP2 put its shards back, as it does for a state dict.

    After a forward pass alone, modules may still hold gathered copies in a lower precision.
    """
    for module in trainer.modules():
        reshard = getattr(type(module), "reshard", None)
        if reshard is not None:
            reshard(module)


@dataclass(frozen=True)
class _AdaptedLayer:
    """One of PEFT's wrappers around a layer, and the layer's path without wrappers."""

    path: str
    wrapper: nn.Module


class MergedSource:
    """The weights that `merge_and_unload` would leave, each made when it is read."""

    config = None
    in_memory = False

    def __init__(
        self,
        trainer: nn.Module,
        naming: SourceNaming,
        is_overwritten: OverlapTest,
        gatherer: Gatherer,
    ) -> None:
        self._naming = naming
        self._gatherer = gatherer
        # By name, the trainer's frozen tensors that an adapter changes or stands in for.
        self._originals: dict[str, Tensor] = {}
        self._plain_tensors: dict[str, Tensor] = {}
        self._adapted: dict[str, _AdaptedLayer] = {}
        # What the latest merge has made. A weight and its bias are read one after the other.
        self._latest: dict[str, Tensor] = {}
        self._names: list[str] = []
        self._add_module("", trainer)
        self.names: Sequence[str] = self._names
        self._plain = MappingSource(self._plain_tensors, is_overwritten, gatherer)

    def read(self, names: Sequence[str], for_validation: bool = False) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for name in names:
            if name not in self._adapted:
                tensors |= self._plain.read([name], for_validation)
                continue
            if name not in self._latest:
                self._latest = {}
                self._latest = self._merge(self._adapted[name])
            tensors[name] = self._latest.pop(name)
        for name in tensors.keys() & self._originals.keys():
            self._check_original_is_spared(name, tensors[name])
        return tensors

    def _check_original_is_spared(self, name: str, adapted: Tensor) -> None:
        """Refuse to write adapted values to a tensor that the model shares with the trainer."""
        original, target = self._originals[name], self._naming.likely_target(name)
        if target is None or storages_of(target).isdisjoint(storages_of(original)):
            return
        if not torch.equal(adapted.to(original.device), original):
            raise ValueError(
                f"the model shares {name} with the trainer, so writing its adapter there would "
                "change the trainer's weights; give the model a copy of its own"
            )

    def _add_module(self, path: str, module: nn.Module) -> None:
        wrapped_name = name_of_wrapped_child(module)
        if wrapped_name is None:
            tensors = _own_state(path, module)
            self._plain_tensors |= tensors
            self._names += tensors
            for name, child in child_table(module).items():
                if child is not None:
                    self._add_module(join_names(path, name), child)
        elif wrapped_name == "base_layer":
            tensors = _state_of_base_layer(path, module)
            self._originals |= tensors
            self._adapted |= dict.fromkeys(tensors, _AdaptedLayer(path, module))
            self._names += tensors
        else:
            wrapped, in_use = getattr(module, wrapped_name), _module_in_use(module, wrapped_name)
            if in_use is not wrapped:
                self._originals |= _whole_state(path, wrapped)
            self._add_module(path, in_use)

    def _merge(self, layer: _AdaptedLayer) -> dict[str, Tensor]:
        def copy_tensor(name: str, tensor: Tensor) -> Tensor:
            if is_dtensor(tensor):
                tensor = self._gatherer.read(join_names(layer.path, name), tensor)
            # A merge needs all its tensors on one device, and FSDP may have offloaded some.
            return tensor.detach().to(device, copy=True)

        first = next(iter(_state_of_base_layer(layer.path, layer.wrapper).values()))
        device = first.device
        wrapper = copy_module(layer.wrapper, copy_tensor)
        try:
            with _without_autocast(device):
                _merge_in_place(wrapper)
        # PEFT's methods refuse with errors of many types.
        except (NotImplementedError, TypeError, ValueError, AttributeError) as error:
            raise ValueError(f"PEFT cannot merge the adapter of {layer.path}: {error}") from error
        return _state_of_base_layer(layer.path, wrapper)


def _without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """A caller's autocast would round the product of the adapter's matrices."""
    if not torch.amp.is_autocast_available(device.type):
        return nullcontext()
    return torch.autocast(device.type, enabled=False)


def _module_in_use(wrapper: Any, wrapped_name: str) -> nn.Module:
    """Return what computes in the place of one of PEFT's wrappers that has nothing to merge."""
    children = child_table(wrapper)
    # An adaption prompt is a parameter of the wrapper itself.
    if children.get("prompt_encoder") is not None or list(wrapper.parameters(recurse=False)):
        raise ValueError("the trainer has learned prompts, which cannot be merged into weights")
    trained_copies = children.get("modules_to_save")
    if trained_copies is not None and not wrapper.disable_adapters:
        for adapter in wrapper.active_adapters:
            if (trained := child_table(trained_copies).get(adapter)) is not None:
                return trained
    module: nn.Module = getattr(wrapper, wrapped_name)
    return module


def _merge_in_place(wrapper: Any) -> None:
    """Leave the weights that the wrapper's `forward` would use. Wrappers may be nested."""
    if name_of_wrapped_child(wrapper.base_layer) is not None:
        _merge_in_place(wrapper.base_layer)
    if wrapper.disable_adapters:
        if wrapper.merged:
            wrapper.unmerge()
    elif not wrapper.merged:
        wrapper.merge()


def _state_of_base_layer(path: str, wrapper: Any) -> dict[str, Tensor]:
    base_layer = wrapper.get_base_layer()
    if isinstance(base_layer, LayerStorage):
        raise ValueError(f"the trainer's {path} is packed, so its adapter cannot be merged into it")
    return _whole_state(path, base_layer)


def _whole_state(path: str, module: nn.Module) -> dict[str, Tensor]:
    state: dict[str, Tensor] = {}
    for inner_path, inner in module.named_modules():
        state |= _own_state(join_names(path, inner_path), inner)
    return state


def _own_state(path: str, module: nn.Module) -> dict[str, Tensor]:
    """Return what a state dict has of a module, without its children."""
    if isinstance(module, LayerStorage):
        return module.state_dict(prefix=f"{path}.")
    skipped = non_persistent_buffer_names(module)
    tensors = own_tensors(module)
    return {join_names(path, name): t.detach() for name, t in tensors if name not in skipped}
