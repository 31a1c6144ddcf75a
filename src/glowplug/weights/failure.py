"""Keep a model from running while its weights are not whole, or while it is asleep.

A refusal is a forward hook on torch's modules, and a flag on Glowplug's layers. So a model that may
run pays for neither. Whatever skips the modules, as a CUDA graph does, asks a `RefusalWatch`.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

from torch import nn

from glowplug._util.memory_holders import MemoryHolder, add_holder, remove_holder
from glowplug._util.modules import forward_pre_hooks, own_tensors
from glowplug.errors import AsleepError, ReloadError
from glowplug.layers.base import Layer
from glowplug.layers.storage import LayerStorage

# An object that is replaced whenever any model has begun to refuse.
_latest_refusal = object()


@dataclass(frozen=True)
class _RaiseReloadError:
    message: str

    def __call__(self, *arguments: Any) -> None:
        raise ReloadError(self.message)


def _raise_asleep_error(*arguments: Any) -> NoReturn:
    raise AsleepError


def _note_refusal() -> None:
    global _latest_refusal
    _latest_refusal = object()


def get_reload_error(model: nn.Module) -> str | None:
    """Return why the model or one of its modules refuses to run, if any does."""
    for module in model.modules():
        for hook in list(forward_pre_hooks(module).values()):
            if isinstance(hook, _RaiseReloadError):
                return hook.message
        if isinstance(module, LayerStorage) and module.reload_error:
            return module.reload_error
    return None


def set_reload_error(model: nn.Module, message: str | None) -> None:
    """Make the model and its parts raise `ReloadError(message)`. With None, let them run again."""
    new_hook = None if message is None else _RaiseReloadError(message)

    def is_outdated(hook: Any) -> bool:
        return isinstance(hook, _RaiseReloadError) and hook is not new_hook

    for module in model.modules():
        # The new hook comes before the old one goes, so that no call slips through in between.
        # A caller may skip the model's own, as PEFT does by calling its `forward`.
        if new_hook is not None and (module is model or _is_plain_and_has_tensors(module)):
            # TorchScript's modules call their hooks, but override this method to refuse new ones.
            nn.Module.register_forward_pre_hook(module, new_hook)
        if new_hook is not None and module is model:
            nn.Module.register_state_dict_pre_hook(module, new_hook)
        _remove_hooks(forward_pre_hooks(module), is_outdated)
        _remove_hooks(module._state_dict_pre_hooks, is_outdated)  # noqa: SLF001
        # Setting an attribute of a module is slow, and often there is nothing to change.
        if isinstance(module, LayerStorage) and module.reload_error != message:
            module.reload_error = message
    if message is not None:
        _note_refusal()


def _is_plain_and_has_tensors(module: nn.Module) -> bool:
    return not isinstance(module, LayerStorage) and next(own_tensors(module), None) is not None


def refuse_through_compile(wrapper: nn.Module) -> None:
    """Make a wrapper of `torch.compile` raise any `ReloadError` of the model within.

    Code that is compiled already does not notice new hooks, but the wrapper's own run outside it.
    """
    if _raise_error_of_wrapped not in forward_pre_hooks(wrapper).values():
        wrapper.register_forward_pre_hook(_raise_error_of_wrapped)


def _raise_error_of_wrapped(wrapper: nn.Module, *arguments: Any) -> None:
    if message := get_reload_error(wrapper):
        raise ReloadError(message)
    # The reload may have been given the model within, and so cannot have removed this hook.
    _remove_hooks(forward_pre_hooks(wrapper), lambda hook: hook is _raise_error_of_wrapped)


def _remove_hooks(hooks: dict[int, Any], is_unwanted: Callable[[Any], bool]) -> None:
    for key, hook in list(hooks.items()):
        if is_unwanted(hook):
            hooks.pop(key, None)


def is_asleep(module: nn.Module) -> bool:
    """Whether the module itself is asleep, whatever its children are."""
    return _raise_asleep_error in forward_pre_hooks(module).values()


def set_asleep(modules: Iterable[nn.Module], asleep: bool) -> None:
    """Make each of the modules raise `AsleepError`, or let it run. A reload error stays."""
    for module in modules:
        if not asleep:
            _remove_hooks(forward_pre_hooks(module), lambda hook: hook is _raise_asleep_error)
        elif not is_asleep(module):
            module.register_forward_pre_hook(_raise_asleep_error, prepend=True)
        if isinstance(module, Layer):
            module.set_asleep(asleep)
    _note_refusal()


def check_awake(model: nn.Module) -> None:
    """Raise `AsleepError` if the model, or any part of it, is asleep."""
    if any(map(is_asleep, model.modules())):
        raise AsleepError


class _ReloadUnderWay(MemoryHolder):
    def check_can_sleep(self) -> None:
        raise RuntimeError("the model cannot sleep while its weights are being reloaded")


@contextmanager
def staying_awake(model: nn.Module) -> Iterator[None]:
    """Within the block, `sleep` refuses the model. A reload would lose what it has written."""
    holder = _ReloadUnderWay()
    add_holder(model, holder)
    try:
        yield
    finally:
        remove_holder(model, holder)


class RefusalWatch:
    """Raises what a call of one model's modules would. It is quick enough for each decode step."""

    def __init__(self) -> None:
        self._passed_at: object = None

    def check(self, model: nn.Module) -> None:
        """Raise `AsleepError` or `ReloadError` if any part of the model refuses to run."""
        latest_refusal = _latest_refusal
        if latest_refusal is self._passed_at:
            return
        check_awake(model)
        if message := get_reload_error(model):
            raise ReloadError(message)
        self._passed_at = latest_refusal
