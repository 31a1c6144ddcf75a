"""Carry what no checkpoint holds through `to_empty`, so that a reload gives a whole model.

`to_empty` fills every tensor with garbage. A reload then writes the parameters, but not the
buffers that a model computes for itself, such as RoPE's `inv_freq`.
"""

import copy
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from glowplug._util.messages import give_warning
from glowplug._util.modules import is_to_empty, non_persistent_buffer_names
from glowplug.layers.storage import LayerStorage

# What `nn.Module._apply` does to each tensor.
Conversion = Callable[[Tensor], Tensor]


def keep_computed_buffers(model: PreTrainedModel) -> None:
    """Make the non-persistent buffers of transformers' modules survive `to_empty`."""
    for owner, module in _modules_with_owners(model, model):
        buffers = _computed_buffers(module)
        if not buffers or isinstance(module, LayerStorage):
            continue
        values = {}
        if any(buffer.is_meta for buffer in buffers.values()):
            values = _compute_on_host(owner, module)
        vars(module)["_apply"] = _ApplyKeepingBuffers(module, values)


def _modules_with_owners(
    owner: PreTrainedModel, module: nn.Module
) -> Iterator[tuple[PreTrainedModel, nn.Module]]:
    """Yield each module with the innermost model around it, which knows how to initialise it."""
    if isinstance(module, PreTrainedModel):
        owner = module
    yield owner, module
    for child in module.children():
        yield from _modules_with_owners(owner, child)


def _computed_buffers(module: nn.Module) -> dict[str, Tensor]:
    names = non_persistent_buffer_names(module)
    return {
        name: buffer
        for name, buffer in module._buffers.items()
        if name in names and buffer is not None
    }


def _compute_on_host(owner: PreTrainedModel, module: nn.Module) -> dict[str, Tensor]:
    """Return the buffers of a meta module that transformers' initialiser gives values to."""
    if not all(parameter.is_meta for parameter in module.parameters()):
        # The initialiser would overwrite them.
        return {}

    def initialised_from(filler: int) -> dict[str, Tensor]:
        twin = copy.copy(module)
        twin._buffers = {
            name: None if buffer is None else torch.full_like(buffer, filler, device="cpu")
            for name, buffer in module._buffers.items()
        }
        with torch.device("cpu"), torch.no_grad():
            owner._init_weights(twin)
        return _computed_buffers(twin)

    # A buffer that the initialiser leaves alone still holds its filler.
    first, second = initialised_from(0), initialised_from(1)
    return {name: values for name, values in first.items() if torch.equal(values, second[name])}


class _ApplyKeepingBuffers:
    """Takes the place of one module's `_apply`, through which torch makes all moves and casts.

    Args:
        values: The values of the buffers that are on the meta device, as far as they are known.
    """

    def __init__(self, module: nn.Module, values: dict[str, Tensor]) -> None:
        # Weak, so that a deleted model frees its memory at once.
        self._module_ref = weakref.ref(module)
        self._values = values

    def __getstate__(self) -> tuple[nn.Module | None, dict[str, Tensor]]:
        return self._module_ref(), self._values

    def __setstate__(self, state: tuple[nn.Module, dict[str, Tensor]]) -> None:
        _ApplyKeepingBuffers.__init__(self, *state)

    def __call__(self, convert: Conversion, recurse: bool = True) -> Any:
        module = self._module_ref()
        assert module is not None
        before = _computed_buffers(module)
        type(module)._apply(module, convert, recurse)

        is_emptied = is_to_empty(convert)
        for name, old in before.items():
            new = module.get_buffer(name)
            if new.is_meta:
                if not old.is_meta:
                    self._values[name] = old.cpu()
            elif is_emptied:
                values = self._values.pop(name, None) if old.is_meta else old
                if values is None:
                    self._leave_on_meta(module, name, old)
                else:
                    new.copy_(values)
        return module

    @staticmethod
    def _leave_on_meta(module: nn.Module, name: str, buffer: Tensor) -> None:
        """Using a meta tensor with real ones is an error, which is better than garbage."""
        module._buffers[name] = buffer
        give_warning(
            f"{type(module).__name__}.{name} stays on the meta device: no checkpoint holds it, and "
            "transformers does not compute it. Assign it before you call the model",
            RuntimeWarning,
            stacklevel=2,
        )
