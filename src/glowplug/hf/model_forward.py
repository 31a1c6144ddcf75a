"""Wraps a language model's forward, so that one CUDA graph runs a decode step, head included."""

import inspect
import weakref
from types import MethodType
from typing import Any

import torch
from torch import nn

from glowplug.hf.cache import paged_sequences_among
from glowplug.hf.decoder import PagedDecoder
from glowplug.hf.generation import add_decoding_methods
from glowplug.hf.media import as_text_step
from glowplug.hf.rollback import pages_returned_on_error

# What programs read from a bound method. `__wrapped__` would pass for a user's wrapper.
_METHOD_ATTRIBUTES = ("__name__", "__qualname__", "__code__", "__func__", "__self__")


def can_wrap_forward(model: nn.Module) -> bool:
    """Whether `model` is a language model of transformers' own, whose `forward` is its class's."""
    is_stock = type(model).__module__.startswith("transformers.models.")
    return is_stock and hasattr(model, "generate") and "forward" not in vars(model)


def _without_own_forward(model: nn.Module) -> nn.Module:
    """Return a model that shares all modules with `model`, and has no reference to `model`."""
    stand_in = object.__new__(type(model))
    vars(stand_in).update(vars(model))
    vars(stand_in).pop("forward", None)
    return stand_in


class ModelForward:
    """Takes the place of `model.forward`. A call that no graph covers goes to the class's."""

    def __init__(self, model: nn.Module, paged_decoder: PagedDecoder) -> None:
        # Weak, so that a deleted model frees its memory at once.
        self._model_ref = weakref.ref(model)
        self._stand_in = _without_own_forward(model)
        self.paged_decoder = paged_decoder
        # transformers inspects `forward` to see which arguments a model takes.
        signature = inspect.signature(type(model).forward)
        _, *parameters = signature.parameters.values()
        self.__signature__ = signature.replace(parameters=parameters)
        self._positional_names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        paged_decoder.state.attach_model(model)
        add_decoding_methods(type(model))

    def __getstate__(self) -> tuple[nn.Module, PagedDecoder, nn.Module]:
        return self._model_ref() or self._stand_in, self.paged_decoder, self._stand_in

    def __setstate__(self, state: tuple[nn.Module, PagedDecoder, nn.Module]) -> None:
        model, paged_decoder, stand_in = state
        ModelForward.__init__(self, model, paged_decoder)
        # The copy of the model has no attributes yet.
        self._stand_in = stand_in

    def __getattr__(self, name: str) -> Any:
        if name not in _METHOD_ATTRIBUTES:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        model: Any = self._model_ref() or self._stand_in
        return getattr(MethodType(type(model).forward, model), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self._model_ref()
        if model is None:
            # A program may keep only `model.forward`, as it can keep any bound method.
            return self._stand_in.forward(*args, **kwargs)
        if torch.compiler.is_compiling():
            return type(model).forward(model, *args, **kwargs)
        with self.paged_decoder.reporting_failures():
            if self.paged_decoder.state.has_graphs:
                output = self._replay(model, args, kwargs)
                if output is not None:
                    return output
            # The head or the loss may fail after the decoder has taken its pages.
            with pages_returned_on_error(paged_sequences_among((*args, *kwargs.values()))):
                return type(model).forward(model, *args, **kwargs)

    def _replay(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return the model's output, or None if no graph covers the call."""
        arguments = dict(zip(self._positional_names, args, strict=False)) | kwargs
        if len(arguments) != len(args) + len(kwargs):
            # An argument is given twice, or there are too many. The class's `forward` says so.
            return None
        # Whatever the number of last positions to keep, a decode step has only one.
        logits_to_keep = arguments.pop("logits_to_keep", 0)
        if not isinstance(logits_to_keep, int) or logits_to_keep < 0:
            return None
        return_dict = arguments.pop("return_dict", None)
        text_step = as_text_step(model, arguments)
        output = None if text_step is None else self.paged_decoder.replay_model(text_step)
        if output is None:
            return None
        if return_dict is None:
            return_dict = model.config.return_dict
        return output if return_dict else output.to_tuple()
