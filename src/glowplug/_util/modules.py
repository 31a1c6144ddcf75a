"""What we need of torch modules and tensors that torch has no public, or no fast, way to get."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module


def own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield the module's parameters and then its buffers, without those of its children."""
    for table in (module._parameters, module._buffers):
        for name, tensor in table.items():
            if tensor is not None:
                yield name, tensor


def child_table(module: nn.Module) -> dict[str, nn.Module | None]:
    """Return the module's own table of children, which lists a shared one under each name."""
    return module._modules


def non_persistent_buffer_names(module: nn.Module) -> set[str]:
    """Return the names of the module's own buffers that its state dict leaves out."""
    return module._non_persistent_buffers_set


def forward_pre_hooks(module: nn.Module) -> dict[int, Callable[..., Any]]:
    """Return the module's own table of hooks. Deleting an entry removes the hook."""
    return module._forward_pre_hooks


def has_global_hook() -> bool:
    """Whether a forward hook or pre-hook is registered with torch for all modules."""
    return bool(torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks)


def is_to_empty(convert: Callable[[Tensor], Tensor]) -> bool:
    """Whether the function that `nn.Module._apply` was given is that of `to_empty`.

    Nothing else takes a tensor off the meta device: a move raises for lack of values.
    """
    try:
        return not convert(torch.empty(1, device="meta")).is_meta
    except RuntimeError:
        return False


def is_dtensor(tensor: Tensor) -> bool:
    """Tell a DTensor without importing its class, which is slow."""
    return hasattr(tensor, "full_tensor")


def extent_bytes(tensor: Tensor) -> int:
    """Return the distance from a tensor's first byte to the end of its last element."""
    # A tensor with no elements counts as contiguous.
    if tensor.is_contiguous():
        return tensor.nbytes
    last_element = 0
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        last_element += (size - 1) * stride
    return (last_element + 1) * tensor.itemsize


def back_up_tensors(tensors: Iterable[Tensor]) -> Callable[[], None]:
    """Copy tensors to the host, and return a function that writes the copies back in place."""
    copies = [
        (tensor, tensor.detach().to("cpu", copy=True)) for tensor in tensors if not tensor.is_meta
    ]

    def restore() -> None:
        # Only this mode can write to both inference tensors and ordinary ones.
        with torch.inference_mode():
            for tensor, copy in copies:
                tensor.copy_(copy)

    return restore


def copy_module(
    module: nn.Module, copy_tensor: Callable[[str, Tensor], Tensor], prefix: str = ""
) -> nn.Module:
    """Return a copy that can be changed, with the tensors that `copy_tensor(name, tensor)` makes.

    `deepcopy` would follow hooks into the state of FSDP, which refuses to be copied.
    """
    twin = object.__new__(type(module))
    for name, value in vars(module).items():
        vars(twin)[name] = value.copy() if isinstance(value, list | dict | set) else value
    for name, tensor in own_tensors(module):
        values = copy_tensor(prefix + name, tensor)
        if name in module._parameters:
            twin._parameters[name] = nn.Parameter(values, requires_grad=False)
        else:
            twin._buffers[name] = values
    for name, child in module._modules.items():
        if child is not None:
            twin._modules[name] = copy_module(child, copy_tensor, f"{prefix}{name}.")
    return twin
