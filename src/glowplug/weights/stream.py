"""Write a reload whose tensors arrive one at a time, in any order.

A tensor is written at once if that is sure to be right: a plain one that is not quantized, or the
last that a layer's `Checklist` asks for. Everything else waits. When the stream ends, what is left
goes through a `ReloadJob`, which sees all those names together and finds what is missing.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from glowplug.checkpoints.gathering import Gatherer
from glowplug.checkpoints.sources import (
    SOURCE_FLOATS,
    MappingSource,
    OverlapTest,
    never_overwritten,
)
from glowplug.checkpoints.suffixes import G_IDX, QZEROS, WEIGHT_G_IDX, WEIGHT_SHAPE
from glowplug.layers.storage import Checklist, StagedUpdate, leaf_of
from glowplug.parallel.ranks import RankGroup
from glowplug.weights.job import ReloadJob, unknown_names_error
from glowplug.weights.names import Destination
from glowplug.weights.naming import SourceNaming
from glowplug.weights.report import ReloadReport
from glowplug.weights.targets import (
    TargetStager,
    add_to_report,
    is_same_tensor,
    storages_of,
    tied_names_differ,
)
from glowplug.weights.waiting import WaitingTensors


@dataclass
class _LayerProgress:
    """What has arrived for one layer.

    Attributes:
        checklist: Tells when that is enough.
        destinations: By the source's name, where each tensor goes.
        written: By the same names, stand-ins for those that have been written.
    """

    checklist: Checklist
    destinations: dict[str, Destination] = field(default_factory=dict)
    written: dict[str, Tensor] = field(default_factory=dict)


class StreamWriter:
    """One rank's part of a streamed update. Call `add` for each tensor, and then `finish`.

    Attributes:
        report: What has been done so far.
        has_written: A write may have happened.
    """

    def __init__(
        self, stager: TargetStager, naming: SourceNaming, is_overwritten: OverlapTest
    ) -> None:
        self.report = ReloadReport()
        self.has_written = False
        self._stager = stager
        self._index = stager.index
        self._naming = naming
        self._is_overwritten = is_overwritten
        self._waiting = WaitingTensors()
        self._layers: dict[str, _LayerProgress] = {}
        # By the path of each target that has been written, one of the names that it was sent as.
        self._written: dict[str, str] = {}
        self._written_storages: set[int] = set()
        self._ignored: list[str] = []
        # For the weight of each tied layer, its parameter.
        self._tied_parameters = {
            weight: path for path, weights in self._index.tied_layers.items() for weight in weights
        }
        # By name, the dense weights of tied layers that came before their parameters.
        self._waiting_tied_weights: dict[str, Destination] = {}
        # Whether a tied or shared layer is complete can depend on other names, so it waits.
        tied_paths = {weight.path for weight in self._tied_parameters}
        self._shared_paths = self._index.shared_paths | tied_paths

    def add(self, name: str, tensor: Tensor) -> bool:
        """Write a tensor, or keep a copy. Return False if the model has no place for it."""
        model_name = self._naming.model_name(name)
        if model_name is None:
            self._ignored.append(name)
            return True
        tensor = self._detach_from_model(name, tensor)
        destination = self._index.find_likely_destination(model_name)
        if self._naming.depends_on_other_names(name):
            self._waiting.add(name, tensor)
        elif destination is None:
            index = self._index
            if not (index.may_ignore(model_name) or index.may_have_destination(model_name)):
                return False
            self._waiting.add(name, tensor)
        elif isinstance(self._index.targets[destination.path], Tensor):
            self._add_to_plain_tensor(name, tensor, destination)
        elif destination.path in self._shared_paths:
            self._add_to_shared_layer(name, tensor, destination)
        else:
            self._add_to_layer(name, tensor, destination)
        return True

    def unknown_name_error(self, name: str) -> ValueError:
        """Return the error for a name that no rank has a place for."""
        return unknown_names_error(self._index, [name], self._naming.model_name(name) or name)

    def _detach_from_model(self, name: str, tensor: Tensor) -> Tensor:
        """Copy a tensor that lies in the model's memory, unless it is too late for that."""
        if not self._is_overwritten(name, tensor):
            return tensor
        if tensor.untyped_storage().data_ptr() in self._written_storages:
            raise ValueError(f"{name} is in memory of the model's that the update has overwritten")
        return tensor.clone()

    # Plain tensors

    def _add_to_plain_tensor(self, name: str, tensor: Tensor, destination: Destination) -> None:
        path = destination.path
        target = self._index.targets[path]
        assert isinstance(target, Tensor)
        may_be_quantized = target.dtype in SOURCE_FLOATS and tensor.dtype not in SOURCE_FLOATS
        # Only the weight shows which ranks add the bias.
        awaits_weight = self._stager.options.shard.count > 1 and leaf_of(path) == "bias"
        tied_weights = self._index.tied_layers.get(path, [])
        if may_be_quantized or awaits_weight or not self._are_complete_with(tied_weights, tensor):
            self._waiting.add(name, tensor)
        elif path in self._written:
            if not self._is_same_as_written(name, tensor, path):
                raise tied_names_differ(self._written[path], name)
            self.report.bytes += tensor.nbytes
        else:
            # A tied layer comes first, since the tensor may be the parameter itself.
            for each in (*tied_weights, destination):
                self._write(each.path, {name: each}, {name: tensor})
            self.report.bytes += tensor.nbytes

    def _are_complete_with(self, weights: list[Destination], tensor: Tensor) -> bool:
        """Whether tied layers need nothing but their weight. One with a bias does."""
        for path, part, suffix in weights:
            checklist = self._index.checklist_makers[path]()
            checklist.add(part, suffix, tensor.dtype)
            if not checklist.is_complete:
                return False
        return True

    def _is_same_as_written(self, name: str, tensor: Tensor, path: str) -> bool:
        """Whether the plain tensor at `path` holds these values already."""
        target = self._index.targets[path]
        assert isinstance(target, Tensor)
        split = self._index.row_splits.get(path)
        values = self._stager.options.shard.take(name, tensor, target.shape, split)
        return target.is_meta or torch.equal(values.to(target.device, target.dtype), target)

    # Layers

    def _add_to_shared_layer(self, name: str, tensor: Tensor, destination: Destination) -> None:
        parameter_path = self._tied_parameters.get(destination)
        if parameter_path is not None and tensor.dtype in SOURCE_FLOATS:
            if parameter_path in self._written:
                self._add_tied_weight(name, tensor, destination)
                return
            self._waiting_tied_weights[name] = destination
        self._waiting.add(name, tensor)

    def _add_tied_weight(self, name: str, tensor: Tensor, weight: Destination) -> None:
        """Take the dense weight of a layer that has been written from its tied parameter."""
        parameter_path = self._tied_parameters[weight]
        if not self._is_same_as_written(name, tensor, parameter_path):
            if weight not in self._index.one_way_ties:
                raise tied_names_differ(self._written[parameter_path], name)
            update = self._stager.stage(weight.path, {name: weight}, {name: tensor})
            self._commit(weight.path, update)
        self.report.bytes += tensor.nbytes

    def _add_to_layer(self, name: str, tensor: Tensor, destination: Destination) -> None:
        path, part, suffix = destination
        if path not in self._layers:
            self._layers[path] = _LayerProgress(self._index.checklist_makers[path]())
        layer = self._layers[path]
        if layer.checklist.skips(part):
            return
        layer.destinations[name] = destination
        if layer.written:
            self._waiting.add(name, tensor)
            return
        layer.checklist.add(part, suffix, tensor.dtype)
        if not layer.checklist.is_complete:
            self._waiting.add(name, tensor, path)
            return

        needed = [
            each_name
            for each_name, each in layer.destinations.items()
            if layer.checklist.needs(each.part, each.suffix)
        ]
        tensors = self._on_one_device(self._waiting.take(needed) | {name: tensor})
        self._write(path, layer.destinations, tensors)
        layer.written = {
            each_name: _stand_in(layer.destinations[each_name].suffix, each)
            for each_name, each in tensors.items()
        }
        self.report.bytes += sum(each.nbytes for each in tensors.values())

    def _on_one_device(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Bring back those of a layer's tensors that have waited on the host."""
        devices = {tensor.device for tensor in tensors.values() if not tensor.is_meta}
        if len(devices) <= 1:
            return tensors
        device = next(each for each in devices if each.type != "cpu")
        return {name: tensor.to(device) for name, tensor in tensors.items()}

    def _write(
        self, path: str, destinations: dict[str, Destination], tensors: dict[str, Tensor]
    ) -> None:
        update = self._stager.stage(path, destinations, tensors)
        if update.missing and not self._stager.options.partial:
            raise ValueError(f"the source lacks {update.missing[0]!r}")
        self._commit(path, update)
        add_to_report(self.report, path, update)
        self._written[path] = next(iter(tensors))
        target = self._index.targets[path]
        # A parameter that the sender shares keeps its values, and may be sent under another name.
        if not any(is_same_tensor(target, tensor) for tensor in tensors.values()):
            self._written_storages |= storages_of(target)

    def _commit(self, path: str, update: StagedUpdate) -> None:
        self.has_written = True
        self._stager.commit(path, update)

    # The end of the stream

    def finish(self) -> None:
        """Write what is still waiting. Raise if the stream has left out what the model needs."""
        self._waiting.move_to_host()
        for name, weight in self._waiting_tied_weights.items():
            if self._tied_parameters[weight] in self._written:
                self._add_tied_weight(name, self._waiting.take([name])[name], weight)
        for path, layer in self._layers.items():
            if layer.written and (extras := self._waiting.take(layer.destinations)):
                self._add_extras(path, layer, extras)
        self._write_rest(self._waiting.take_all())

    def _add_extras(self, path: str, layer: _LayerProgress, extras: dict[str, Tensor]) -> None:
        """Handle the tensors that a layer was written without, such as unused input scales."""
        # Beside stand-ins for the others, they are refused for whatever `reload` would refuse.
        self._stager.stage(path, layer.destinations, layer.written | extras)
        to_write = {
            name: tensor
            for name, tensor in extras.items()
            if layer.checklist.takes_later(layer.destinations[name].suffix)
        }
        if to_write:
            self._commit(path, self._stager.stage(path, layer.destinations, to_write, partial=True))
        self.report.bytes += sum(each.nbytes for each in extras.values())

    def _write_rest(self, tensors: dict[str, Tensor]) -> None:
        source = MappingSource(tensors, never_overwritten, Gatherer())
        job = ReloadJob(
            stager=self._stager,
            source=self._naming.convert(source),
            ranks=RankGroup(None),
            written_paths=self._written,
        )
        job.match(self._naming.model_name)
        job.validate()
        try:
            job.write(backup=False, after_each=lambda: None)
        finally:
            self.has_written |= job.has_written
        self.report.reused += job.report.reused
        self.report.bytes += job.report.bytes
        self.report.ignored = (*self._ignored, *job.report.ignored)


def _stand_in(suffix: str, tensor: Tensor) -> Tensor:
    """Return a tensor that takes little or no memory, and is as valid in the same place."""
    if suffix in (QZEROS, G_IDX, WEIGHT_G_IDX, WEIGHT_SHAPE):
        # What these hold decides how the others are read.
        return tensor.to("cpu", copy=True) if not tensor.is_meta else tensor
    shape, dtype = tensor.shape, tensor.dtype
    if dtype == torch.float4_e2m1fn_x2:
        return torch.ones(1, dtype=torch.uint8, device="cpu").view(dtype).expand(shape)
    return torch.ones((), dtype=dtype, device="cpu").expand(shape)
