"""Keep a model from running while a failed reload has left it a mix of old and new weights."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from glowplug._util.modules import forward_pre_hooks
from glowplug.errors import ReloadError
from glowplug.layers.storage import LayerStorage


@dataclass(frozen=True)
class _RaiseReloadError:
    """A forward hook, for the sake of a model's plain tensors. Layers check for themselves."""

    message: str

    def __call__(self, *arguments: Any) -> None:
        raise ReloadError(self.message)


def get_reload_error(model: nn.Module) -> str | None:
    """Return why the model or one of its layers refuses to run, if any does."""
    for hook in forward_pre_hooks(model).values():
        if isinstance(hook, _RaiseReloadError):
            return hook.message
    for module in model.modules():
        if isinstance(module, LayerStorage) and module.reload_error:
            return module.reload_error
    return None


def set_reload_error(model: nn.Module, message: str | None) -> None:
    """Make the model and its layers raise `ReloadError(message)`. With None, let them run again."""
    for module in model.modules():
        hooks = forward_pre_hooks(module)
        for key, hook in list(hooks.items()):
            if isinstance(hook, _RaiseReloadError):
                del hooks[key]
        # Setting an attribute of a module is slow, and nearly always there is nothing to change.
        if isinstance(module, LayerStorage) and module.reload_error != message:
            module.reload_error = message
    if message is not None:
        model.register_forward_pre_hook(_RaiseReloadError(message))
