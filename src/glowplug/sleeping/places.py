"""Where a model keeps its tensors, and which of them a full reload brings back."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from glowplug._util.modules import extent_bytes
from glowplug.checkpoints.sources import SOURCE_FLOATS
from glowplug.layers.storage import join_names
from glowplug.layers.weighted import WeightedLayer
from glowplug.weights.names import DEFAULT_FUSED_NAMES, NameIndex
from glowplug.weights.targets import without_cpu_autocast

# The bulk of a packed weight. A layer's other buffers are small, and a reload may keep some of
# them: input scales, an expert map, the zeros for a fused part that has no bias.
_BULK_ENDINGS = ("_values", "_scales")


class Place(NamedTuple):
    """An entry in a module's parameters, buffers or plain attributes, and the tensor in it."""

    path: str
    table: dict[str, Any]
    name: str
    tensor: Tensor

    def put(self, tensor: Tensor) -> None:
        self.table[self.name] = tensor


def ordinary_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield the modules with their paths. TorchScript's take no hooks, and stay as they are."""
    for path, module in model.named_modules():
        if not isinstance(module, torch.jit.ScriptModule):
            yield path, module


def places_in(model: nn.Module) -> list[Place]:
    """Return every tensor of the model. A tied one is listed for each of its places."""
    places = []
    for path, module in ordinary_modules(model):
        tables: list[dict[str, Any]] = [module._parameters, module._buffers, vars(module)]
        for table in tables:
            for name, value in table.items():
                if isinstance(value, Tensor):
                    places.append(Place(join_names(path, name), table, name, value))
    return places


def can_be_rebuilt(tensor: Tensor) -> bool:
    """Whether a tensor is no more than a view of some bytes, and autograd keeps nothing on it."""
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False
    if nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided:
        return False
    if tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg():
        return False
    if not tensor.is_leaf or tensor.grad is not None:
        return False
    if tensor._backward_hooks or tensor._post_accumulate_grad_hooks:
        return False
    # FSDP frees a storage by resizing it, and leaves the tensor its shape.
    return 0 < extent_bytes(tensor) <= tensor.untyped_storage().nbytes()


def ids_of_reloaded_tensors(model: nn.Module) -> set[int]:
    """Return the `id` of each large tensor that every full reload overwrites."""
    index = NameIndex(model, DEFAULT_FUSED_NAMES, fills_meta=False)
    tensors = []
    for path, target in index.targets.items():
        if path in index.adapter_paths:
            continue
        if isinstance(target, Tensor):
            tensors.append(target)
        elif isinstance(target, WeightedLayer):
            packed = target.packed_tensors()
            tensors += [packed[name] for name in packed if name.endswith(_BULK_ENDINGS)]
    return set(map(id, tensors))


@without_cpu_autocast()
def _holds_infinity(tensor: Tensor) -> bool:
    if tensor.dtype not in SOURCE_FLOATS or tensor.is_meta:
        return False
    # Unlike `isinf`, this makes no tensor of the same size.
    return bool(torch.stack(tensor.aminmax()).isinf().any())


def is_storage_reloaded(tensors: Iterable[Tensor], reloaded_ids: set[int]) -> bool:
    """Whether a full reload brings back the values of all these tensors, which share a storage."""
    all_are_reloaded = True
    for tensor in tensors:
        if id(tensor) not in reloaded_ids:
            all_are_reloaded = False
        elif _holds_infinity(tensor):
            # A reload takes infinity, as in a mask, only for a tensor that holds some already.
            return False
        elif tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes():
            # The others are views of this one.
            return True
    return all_are_reloaded
