"""List a block's weights, move them to host memory, and lay them out in a device slot."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from glowplug._util.integers import round_up
from glowplug.blocks.modules import join_path
from glowplug.blocks.stand_in import SlicedWeight
from glowplug.layers.weighted import WeightedLayer

# As torch's allocator aligns, which is more than any kernel asks for.
ALIGNMENT_BYTES = 512


class BlockWeight(NamedTuple):
    """A tensor of a block, and where the block keeps it.

    Attributes:
        path: The tensor's dotted name within the block.
        holder: The dict that it is in: its module's `_parameters` or `_buffers`.
        name: Its key in `holder`.
    """

    path: str
    holder: dict[str, Any]
    name: str
    tensor: Tensor


def weights_of(block: nn.Module, resident_paths: Collection[str] = ()) -> list[BlockWeight]:
    """Return what can be offloaded: parameters, and the packed buffers of each `WeightedLayer`.

    Other buffers stay on the device, since a call may write to them. An offloaded layer that has
    no plan yet selects one here, which may repack its buffers. Stand-ins are left out.

    Args:
        resident_paths: The weights to leave out, since they stay on the device.
    """
    weights = []
    for prefix, module in block.named_modules():
        for holder, name in _weight_entries(module):
            path = join_path(prefix, name)
            tensor = holder[name]
            is_whole = tensor is not None and type(tensor) is not SlicedWeight
            if is_whole and path not in resident_paths:
                weights.append(BlockWeight(path, holder, name, tensor))
    return weights


def sliced_weights_of(block: nn.Module) -> list[BlockWeight]:
    """Return the stand-ins for the weights of which this rank keeps only a slice."""
    weights = []
    for prefix, module in block.named_modules():
        holders: list[dict[str, Any]] = [module._parameters, module._buffers]
        for holder in holders:
            for name, tensor in holder.items():
                if type(tensor) is SlicedWeight:
                    weights.append(BlockWeight(join_path(prefix, name), holder, name, tensor))
    return weights


def put_in_place(weights: Iterable[BlockWeight]) -> None:
    for weight in weights:
        weight.holder[weight.name] = weight.tensor


def is_plain(tensor: Any) -> bool:
    """Whether it is a dense tensor or parameter of torch's own classes."""
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided


def _weight_entries(module: nn.Module) -> Iterator[tuple[dict[str, Any], str]]:
    for name in module._parameters:
        yield module._parameters, name
    if isinstance(module, WeightedLayer):
        if module.weights_on_host:
            # Selecting a plan may repack, which must happen to the host's copy and not to a slot.
            module.get_plan()
        for name in module.packed_names:
            yield module._buffers, name


def move_to_host(weights: list[BlockWeight], *, pin: bool) -> list[BlockWeight]:
    """Move the weights that are not there yet, and return all with their tensors on the host."""
    # By id, so that weights which share a tensor still do afterwards.
    host_tensors: dict[int, Tensor] = {}
    moved = []
    with torch.inference_mode(False), torch.no_grad():
        for weight in weights:
            key = id(weight.tensor)
            if key not in host_tensors:
                host_tensors[key] = _to_host(weight.tensor, pin)
            weight.holder[weight.name] = host_tensors[key]
            moved.append(weight._replace(tensor=host_tensors[key]))
    return moved


def _to_host(tensor: Tensor, pin: bool) -> Tensor:
    if _is_usable_host_tensor(tensor, pin):
        return tensor
    host_copy = torch.empty_like(tensor, device="cpu", pin_memory=pin).copy_(tensor)
    if not isinstance(tensor, nn.Parameter):
        return host_copy
    if tensor.is_inference():
        return nn.Parameter(host_copy, tensor.requires_grad)
    # The parameter stays the same object, since an optimizer may hold it.
    tensor.data = host_copy
    if tensor.grad is not None:
        tensor.grad = tensor.grad.cpu()
    return tensor


def _is_usable_host_tensor(tensor: Tensor, pin: bool) -> bool:
    # An inference tensor has no version counter, so writes to it would go unseen.
    if not tensor.is_cpu or tensor.is_inference():
        return False
    can_be_pinned = tensor.numel() > 0 and torch.cuda.is_initialized()
    if can_be_pinned and tensor.is_pinned() != pin:
        return False
    # Its view in a slot gets the same strides, so it must have neither gaps nor overlaps.
    return torch.empty_like(tensor, device="meta").stride() == tensor.stride()


def distinct_tensors(weights: Iterable[BlockWeight]) -> list[Tensor]:
    tensors_by_id = {id(weight.tensor): weight.tensor for weight in weights}
    return list(tensors_by_id.values())


def slot_bytes(tensors: Iterable[Tensor]) -> int:
    """Return the memory that `views_in_slot` needs."""
    return sum(round_up(tensor.nbytes, ALIGNMENT_BYTES) for tensor in tensors)


def view_at(memory: Tensor, offset_bytes: int, *, like: Tensor) -> Tensor:
    """Return a tensor on the storage of `memory`, with a version counter of its own."""
    view = memory.new_empty(0, dtype=like.dtype)
    storage_offset = offset_bytes // like.itemsize
    return view.set_(memory.untyped_storage(), storage_offset, like.shape, like.stride())


def views_in_slot(tensors: Iterable[Tensor], memory: Tensor, offset_bytes: int) -> list[Tensor]:
    """Return a view of `memory` for each tensor, with the same shape, strides and type."""
    views = []
    for tensor in tensors:
        view = view_at(memory, offset_bytes, like=tensor)
        if isinstance(tensor, nn.Parameter):
            view = nn.Parameter(view, requires_grad=False)
            # Keep any attributes that a library has set on the parameter.
            vars(view).update(vars(tensor))
        views.append(view)
        offset_bytes += round_up(tensor.nbytes, ALIGNMENT_BYTES)
    return views
