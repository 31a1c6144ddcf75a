"""Refuse a model's cast before any of its tensors has been cast.

torch casts one module after another. When a layer refuses, as it does `.double()`, the modules
ahead of it have already changed.
"""

import weakref

from torch import nn

from glowplug.layers.base import Layer, TensorConversion


def guard_casts(model: nn.Module) -> None:
    """Make `model.to(...)` and the like ask all of its Glowplug layers first."""
    if not isinstance(model, Layer) and "_apply" not in vars(model):
        vars(model)["_apply"] = _GuardedApply(model)


class _GuardedApply:
    """Takes the place of a model's `_apply`, through which torch sends every move and cast."""

    def __init__(self, model: nn.Module) -> None:
        # Weak, so that a deleted model frees its memory at once.
        self._model_ref = weakref.ref(model)

    def __getstate__(self) -> tuple[nn.Module | None]:
        return (self._model_ref(),)

    def __setstate__(self, state: tuple[nn.Module | None]) -> None:
        (model,) = state
        self._model_ref = (lambda: None) if model is None else weakref.ref(model)  # type: ignore[assignment]

    def __call__(self, fn: TensorConversion, recurse: bool = True) -> nn.Module:
        model = self._model_ref()
        if model is None:
            raise ReferenceError("this is a shallow copy of a model that has been deleted")
        if recurse:
            for module in model.modules():
                if isinstance(module, Layer):
                    module.check_conversion(fn)
        return type(model)._apply(model, fn, recurse)
