"""Walk a model's modules as if no library had wrapped them."""

from collections.abc import Iterator
from typing import Any

from torch import nn

# What torch.compile, FSDP and activation checkpointing call the module that they wrap.
_WRAPPED_MODULE_NAMES = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


def unwrap(model: Any) -> nn.Module:
    """Return the module within any FSDP, DDP, checkpoint and compile wrappers."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch module, got {type(model).__name__}")
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap(model.module)
    for name in _WRAPPED_MODULE_NAMES:
        if name in model._modules:
            return unwrap(model._modules[name])
    return model


def join_path(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def unwrapped_children(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield each child's path and the child, both without wrappers. `path` is that of `module`."""
    for name, child in module._modules.items():
        if child is not None:
            yield join_path(path, name), unwrap(child)


def has_forward(module: nn.Module) -> bool:
    """Whether the module can be called, unlike a `ModuleList`, say."""
    return _class_forward(module) is not nn.Module.forward or "forward" in vars(module)


def is_container(module: nn.Module) -> bool:
    """Whether the module is a `ModuleList`, `ModuleDict` or `Sequential`, with no other code."""
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        return _class_forward(module) is nn.Module.forward
    return _class_forward(module) is nn.Sequential.forward


def _class_forward(module: nn.Module) -> Any:
    """Return None for a TorchScript module, whose `forward` cannot be read from its class."""
    return getattr(type(module), "forward", None)
