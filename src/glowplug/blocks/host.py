"""A block's weights in host memory."""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from glowplug.layers.weighted import WeightedLayer

# As torch's allocator aligns, which is more than any kernel asks for.
_ALIGNMENT = 512


class Weight(NamedTuple):
    """`tensor` is `table[name]` of some module, and `path` its name within the block."""

    path: str
    table: dict[str, Any]
    name: str
    tensor: Tensor


def weights_of(block: nn.Module, resident: Collection[str] = ()) -> list[Weight]:
    """Return the parameters and packed buffers. A call may write to any other buffer."""
    weights = []
    for prefix, module in block.named_modules():
        tables: list[tuple[Any, Collection[str]]] = [(module._parameters, module._parameters)]
        if isinstance(module, WeightedLayer):
            if module._weights_on_host and module._plan is None:
                # Binding may repack, which must happen to the host's copy and not to a slot.
                module._bind()
            tables.append((module._buffers, module._packed_names))
        for table, names in tables:
            for name in names:
                path = f"{prefix}.{name}" if prefix else name
                if table[name] is not None and path not in resident:
                    weights.append(Weight(path, table, name, table[name]))
    return weights


def _is_settled(tensor: Tensor, pin: bool) -> bool:
    """An inference tensor has no version, so writes to it would go unseen."""
    return (
        tensor.is_cpu
        and not tensor.is_inference()
        and (not tensor.numel() or not torch.cuda.is_initialized() or tensor.is_pinned() == pin)
        and torch.empty_like(tensor, device="meta").stride() == tensor.stride()
    )


def settle(weights: list[Weight], pin: bool) -> list[Weight]:
    """Move to the host what is not there yet. Parameters stay the same objects where they can."""
    moved: dict[int, Tensor] = {}
    with torch.inference_mode(False), torch.no_grad():
        for _, table, name, old in weights:
            if id(old) not in moved:
                new = old
                if not _is_settled(old, pin):
                    new = torch.empty_like(old, device="cpu", pin_memory=pin).copy_(old)
                    if isinstance(old, nn.Parameter) and old.is_inference():
                        new = nn.Parameter(new, old.requires_grad)
                    elif isinstance(old, nn.Parameter):
                        old.data, new = new, old
                        if old.grad is not None:
                            old.grad = old.grad.cpu()
                moved[id(old)] = new
            table[name] = moved[id(old)]
    return [weight._replace(tensor=moved[id(weight.tensor)]) for weight in weights]


def distinct(weights: list[Weight]) -> list[Tensor]:
    return list({id(weight.tensor): weight.tensor for weight in weights}.values())


def padded_bytes(tensor: Tensor) -> int:
    return tensor.nbytes + -tensor.nbytes % _ALIGNMENT


def views_like(tensors: list[Tensor], memory: Tensor) -> list[Tensor]:
    """Lay out tensors of the same shapes, strides and kinds in `memory`."""
    views, offset = [], 0
    for tensor in tensors:
        view = memory.new_empty(0, dtype=tensor.dtype)
        view.set_(
            memory.untyped_storage(), offset // tensor.itemsize, tensor.shape, tensor.stride()
        )
        if isinstance(tensor, nn.Parameter):
            view = nn.Parameter(view, requires_grad=False)
            vars(view).update(vars(tensor))
        views.append(view)
        offset += padded_bytes(tensor)
    return views
