"""Warm up compiled blocks by running their model on example inputs."""

import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from glowplug.backends.providers import PROVIDER_ATTRIBUTE, WarmupProvider
from glowplug.backends.units import AfterKernels, WarmupUnit
from glowplug.blocks.modules import unwrap
from glowplug.jit.runtime import Runtime
from glowplug.ops.limits import Limits

# The positional and the keyword arguments of one call of the model.
_Call = tuple[tuple[Any, ...], dict[str, Any]]


class ExampleInputsProvider(WarmupProvider):
    """The warmup provider for the `example_inputs` of `regionally_compile`.

    Making one checks the examples and the model. It has no effect until it is installed.
    """

    def __init__(self, model: nn.Module, example_inputs: Any) -> None:
        # Weak, so that a deleted model frees its memory at once.
        self._model_ref: Any = weakref.ref(model)
        # A function of the token count, or a list of calls.
        self._examples = example_inputs if callable(example_inputs) else _as_calls(example_inputs)
        # Only to raise if there is none.
        _find_free_module(model)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_model_ref": self._model_ref()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        model = state["_model_ref"]
        self._model_ref = _deleted_model if model is None else weakref.ref(model)

    def install(self, model: nn.Module) -> None:
        vars(_find_free_module(model))[PROVIDER_ATTRIBUTE] = self

    def modules_used(self, layer: nn.Module) -> Iterable[nn.Module]:
        model = self._model_ref()
        return () if model is None else model.modules()

    def get_unit_within(
        self, layer: nn.Module, limits: Limits, meta: Runtime | None = None
    ) -> WarmupUnit | None:
        """Return the unit that runs the examples, once all kernels are loaded."""
        model = self._model_ref()
        if model is None:
            return None
        counts = limits.token_counts

        @torch.no_grad()
        def run_examples() -> None:
            for args, kwargs in self._calls(counts):
                model(*args, **kwargs)

        name = f"compiled blocks of {type(unwrap(model)).__name__}"
        return WarmupUnit(name, (self, counts), AfterKernels(run_examples))

    def _calls(self, token_counts: Iterable[int]) -> Iterator[_Call]:
        if not callable(self._examples):
            yield from self._examples
            return
        # One token count at a time, since the inputs may be large.
        for num_tokens in token_counts:
            yield from _as_calls(self._examples(num_tokens))


def _deleted_model() -> None:
    """Stands in for a weak reference whose model is gone."""


def _as_calls(examples: Any) -> list[_Call]:
    if not isinstance(examples, list):
        examples = [examples]
    if not examples:
        raise ValueError("example_inputs is an empty list")
    calls: list[_Call] = []
    for example in examples:
        if isinstance(example, Mapping):
            calls.append(((), dict(example)))
        elif isinstance(example, tuple):
            calls.append((example, {}))
        elif isinstance(example, Tensor):
            calls.append(((example,), {}))
        else:
            raise TypeError(
                "an example input must be a tensor, a tuple of arguments or a dict of keyword "
                f"arguments, got {type(example).__name__}"
            )
    return calls


def _find_free_module(model: nn.Module) -> nn.Module:
    """Return a module that can hold the provider, in place of any earlier one of this class.

    A module has only one provider, and the model may have its own. `warm_up` asks every module.
    """
    for module in unwrap(model).modules():
        provider = getattr(module, PROVIDER_ATTRIBUTE, None)
        if provider is None or isinstance(provider, ExampleInputsProvider):
            return module
    raise ValueError(
        f"every module has a {PROVIDER_ATTRIBUTE}, so none can offer the example inputs"
    )
