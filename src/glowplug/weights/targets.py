"""Stage one target of a reload, be it a layer or a plain tensor."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace

import torch
from torch import Tensor, nn

from glowplug._util.modules import is_dtensor, own_tensors
from glowplug.checkpoints.schemes import Quantization
from glowplug.checkpoints.unread import UnreadTensor, read_now
from glowplug.jit.runtime import runtime_for
from glowplug.layers.storage import (
    WHOLE_LAYER,
    CheckpointModule,
    LoadOptions,
    Part,
    Peaks,
    StackLayout,
    StagedUpdate,
)
from glowplug.weights.dequantizing import dequantized
from glowplug.weights.expert_stacks import join_experts
from glowplug.weights.names import TIED_TABLE, Destination, NameIndex, Target
from glowplug.weights.report import ReloadReport
from glowplug.weights.tensors import TensorStager


@contextmanager
def without_cpu_autocast() -> Iterator[None]:
    """Under autocast on a CPU, `torch.cat` and `torch.stack` refuse the other 16-bit dtype."""
    with torch.autocast("cpu", enabled=False):
        yield


class TargetStager:
    """Stages and commits the targets of one reload.

    Args:
        index: The model's targets.
        options: What holds for all of them.
        may_replace: A layer may get new storage if its old one cannot hold the weights.
    """

    def __init__(self, index: NameIndex, options: LoadOptions, *, may_replace: bool) -> None:
        self.index = index
        self.options = options
        self._may_replace = may_replace
        self._tensor_stager = TensorStager(options, index.row_splits)

    @without_cpu_autocast()
    def stage(
        self,
        path: str,
        destinations: Mapping[str, Destination],
        tensors: Mapping[str, Tensor],
        quantization: Quantization | None = None,
        *,
        partial: bool = False,
    ) -> StagedUpdate:
        """Validate a source's tensors for the target at `path`. Change nothing.

        Args:
            path: The target's path.
            destinations: By the source's name, where in the target each tensor goes.
            tensors: By the same names. Those that have no destination are for another rank.
            quantization: The source's quantization config.
            partial: These tensors are a subset, even if the reload is a full one.
        """
        target = self.index.targets[path]
        if not isinstance(target, Tensor) and not target.takes_unread_tensors:
            tensors = {name: read_now(tensor) for name, tensor in tensors.items()}
        modules = _group_by_part(
            destinations,
            tensors,
            quantization,
            lambda name, tensor: self._to_compare(path, name, tensor),
        )
        if quantization is None and (presumed := self.options.presumed) is not None:
            modules = {part: replace(each, presumed=presumed) for part, each in modules.items()}
        if TIED_TABLE in modules:
            table = dequantized(modules.pop(TIED_TABLE))
            modules.setdefault(WHOLE_LAYER, table).tensors.update(table.tensors)
        update: StagedUpdate
        if isinstance(target, Tensor):
            layout = self.index.stack_layouts.get(path, StackLayout())
            given = modules.get(WHOLE_LAYER)
            if given is None and modules:
                given = join_experts(path, target, modules, layout)
            update = self._tensor_stager.stage(path, target, given, layout)
        else:
            options = replace(self.options, partial=True) if partial else self.options
            update = target.stage_weights(path, modules, options)

        self._check_fits(path, update)
        _check_meta_devices(path or "the layer", update.device, tensors)
        return update

    def _to_compare(self, path: str, name: str, tensor: Tensor) -> Tensor:
        """Return what must be equal under all names of a tied tensor, and need be read for that."""
        target, split = self.index.targets[path], self.index.row_splits.get(path)
        if isinstance(tensor, UnreadTensor) and isinstance(target, Tensor):
            # A tensor of any other shape is refused later, or is a part of a quantized weight.
            with suppress(ValueError):
                tensor = self.options.shard.take(name, tensor, target.shape, split)
        return read_now(tensor)

    @without_cpu_autocast()
    def give_peaks(self, path: str, update: StagedUpdate, peaks: Peaks) -> None:
        """Finish staging an update that has `own_peaks`."""
        update.take_peaks(peaks)
        self._check_fits(path, update)

    def _check_fits(self, path: str, update: StagedUpdate) -> None:
        if update.mismatch and not (self._may_replace or update.allocates):
            raise ValueError(
                f"{path or 'the layer'} cannot be reloaded in place: {update.mismatch}. With "
                "reload(replace=True) it gets new storage, and graphs must be captured again"
            )

    @without_cpu_autocast()
    def commit(self, path: str, update: StagedUpdate) -> None:
        """Write a staged update."""
        target = self.index.targets[path]
        if isinstance(target, Tensor) or not update.missing:
            update.commit()
            return
        # To keep the values that it does not get, a layer may export them. It would refuse that
        # during a reload, as it refuses to run.
        refusal, target.reload_error = target.reload_error, None
        try:
            update.commit()
        finally:
            target.reload_error = refusal


def add_to_report(report: ReloadReport, path: str, update: StagedUpdate) -> None:
    """Count a target that has been written."""
    if not update.needs_new_storage:
        report.reused += 1
        return
    report.replaced += 1
    report.reasons[path] = "it had no storage" if update.allocates else str(update.mismatch)


def is_same_tensor(target: Target | None, tensor: Tensor) -> bool:
    """Whether writing `tensor` to `target` would copy it onto itself."""
    if not isinstance(target, Tensor) or target.is_meta:
        return False
    return target.device == tensor.device and target.is_set_to(tensor)


def storages_of(target: Target) -> set[int]:
    """Return the addresses of the storages that a reload of `target` may write to."""
    tensors = [t for _, t in own_tensors(target)] if isinstance(target, nn.Module) else [target]
    return {
        tensor.untyped_storage().data_ptr()
        for tensor in tensors
        if isinstance(tensor, Tensor) and not tensor.is_meta and not is_dtensor(tensor)
    }


def _group_by_part(
    destinations: Mapping[str, Destination],
    tensors: Mapping[str, Tensor],
    quantization: Quantization | None,
    to_compare: Callable[[str, Tensor], Tensor],
) -> dict[Part, CheckpointModule]:
    modules: dict[Part, CheckpointModule] = {}
    for name, tensor in tensors.items():
        if name not in destinations:
            continue
        _, part, suffix = destinations[name]
        module = modules.get(part)
        if module is None:
            module = CheckpointModule(prefix_of(name, suffix), {}, quantization)
            modules[part] = module
        if suffix not in module.tensors:
            module.tensors[suffix] = tensor
            continue
        first = module.tensors[suffix]
        if first.shape != tensor.shape or not _are_equal(
            to_compare(name, first), to_compare(name, tensor)
        ):
            raise tied_names_differ(module.name(suffix), name)
    return modules


def tied_names_differ(first: str, second: str) -> ValueError:
    return ValueError(f"{first} and {second} differ, but are one tensor in the model")


def prefix_of(name: str, suffix: str) -> str:
    """Return a name without its suffix. The root module's `weight` has the suffix `.weight`."""
    if f".{name}" == suffix:
        return ""
    return name.removesuffix(suffix).removesuffix(".")


def _check_meta_devices(
    target_name: str, device: torch.device, tensors: Mapping[str, Tensor]
) -> None:
    """Refuse to copy from the meta device, or to lose values by copying to it."""
    if device.type != "meta":
        for name, tensor in tensors.items():
            if tensor.is_meta:
                raise ValueError(f"{name} is on the meta device, so it has no values")
        return
    has_values = not all(tensor.is_meta for tensor in tensors.values())
    # Under `offline` the meta device stands for a GPU, and takes real tensors.
    if has_values and runtime_for(device) is None:
        raise ValueError(f"{target_name} is on the meta device; use load()")


def _are_equal(first: Tensor, second: Tensor) -> bool:
    if first is second:
        return True
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    if first.is_meta or second.is_meta:
        return True
    if first.data_ptr() == second.data_ptr() and first.stride() == second.stride():
        return True
    return torch.equal(first, second.to(first.device))
