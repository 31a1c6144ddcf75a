"""The warmup unit of compiled blocks: the model, run on example inputs."""

import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from glowplug.backends.units import AfterKernels, WarmupUnit
from glowplug.blocks.discovery import unwrap

_PROVIDER = "b12x_warmup_provider"
Call = tuple[tuple[Any, ...], dict[str, Any]]


def _calls(examples: Any) -> list[Call]:
    calls: list[Call] = []
    for example in examples if isinstance(examples, list) else [examples]:
        if isinstance(example, Mapping):
            calls.append(((), dict(example)))
        elif isinstance(example, Tensor | tuple):
            calls.append((example if isinstance(example, tuple) else (example,), {}))
        else:
            raise TypeError(
                "an example input must be a tensor, a tuple of arguments or a dict of keyword "
                f"arguments, got {type(example).__name__}"
            )
    if not calls:
        raise ValueError("example_inputs is an empty list")
    return calls


class Examples:
    """A model's warmup provider. To make one is to check `examples`."""

    def __init__(self, model: nn.Module, examples: Any) -> None:
        self._owner = weakref.ref(model)
        self._examples = examples if callable(examples) else _calls(examples)
        self._host(model)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_owner": self._owner()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        owner = state["_owner"]
        vars(self).update(state, _owner=weakref.ref(owner) if owner is not None else lambda: None)

    @staticmethod
    def _host(model: nn.Module) -> nn.Module:
        """A module offers one unit, and the model may have its own. `warm_up` asks them all."""
        for module in unwrap(model).modules():
            if isinstance(getattr(module, _PROVIDER, None), Examples | None):
                return module
        raise ValueError(f"every module has a {_PROVIDER}, so none can offer the example inputs")

    def install(self, model: nn.Module) -> None:
        vars(self._host(model))[_PROVIDER] = self

    def get_b12x_warmup_unit(
        self, layer: nn.Module, token_counts: Iterable[int], output_dtype: Any
    ) -> WarmupUnit | None:
        if (model := self._owner()) is None:
            return None
        examples, counts = self._examples, tuple(sorted(token_counts))

        @torch.no_grad()
        def run() -> None:
            # A function's inputs are made one at a time, since they may be large.
            groups = (_calls(examples(n)) for n in counts) if callable(examples) else [examples]
            for args, kwargs in (call for group in groups for call in group):
                model(*args, **kwargs)

        name = f"compiled blocks of {type(unwrap(model)).__name__}"
        return WarmupUnit(name, (self, counts), AfterKernels(run))
