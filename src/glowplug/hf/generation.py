"""Plug into `generate`, and the decoding methods that it calls once it has prepared its arguments.

`generate` looks such a method up on the model's class, so that is where ours go. For a model of
that class that is not on Glowplug, they only call transformers' own.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin

from glowplug.hf.cache import CACHE_ARGUMENTS, paged_sequences_among, sequences_of
from glowplug.hf.greedy import STEP_METHODS, GreedyLoop
from glowplug.hf.hooks import has_user_hook
from glowplug.hf.parallel.generation import generating_together
from glowplug.hf.rollback import pages_returned_on_error
from glowplug.hf.stock_code import is_transformers_code

# The first does greedy decoding too.
_DECODING_METHODS = ("_sample", "_beam_search", "_assisted_decoding")
_stock_generate: Any = GenerationMixin.generate


@wraps(_stock_generate)
def _generate(model: Any, *args: Any, **kwargs: Any) -> Any:
    """Every model gets this, since its assistant may be on Glowplug even if it is not."""
    if torch.compiler.is_compiling():
        return _stock_generate(model, *args, **kwargs)
    exchange = vars(model).get("glowplug_exchange")
    with (
        pages_returned_on_error(paged_sequences_among(kwargs.values())),
        nullcontext() if exchange is None else generating_together(model, exchange, args, kwargs),
    ):
        return _stock_generate(model, *args, **kwargs)


GenerationMixin.generate = _generate  # type: ignore[method-assign]


def add_decoding_methods(model_class: type) -> None:
    """Wrap each decoding method that `model_class` inherits from `GenerationMixin`."""
    for name in _DECODING_METHODS:
        if getattr(model_class, name) is getattr(GenerationMixin, name):
            setattr(model_class, name, _decoding_method(model_class, name))


def _decoding_method(model_class: Any, name: str) -> Callable[..., Any]:
    @wraps(getattr(GenerationMixin, name))
    def decode(model: Any, input_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        stock_method = getattr(super(model_class, model), name)
        paged_decoder = getattr(vars(model).get("forward"), "paged_decoder", None)
        caches = [kwargs[key] for key in CACHE_ARGUMENTS if kwargs.get(key) is not None]
        if paged_decoder is None or not caches or args or _runs_users_code(model, stock_method):
            return stock_method(input_ids, *args, **kwargs)

        sequences = sequences_of(caches[0])
        attention_mask = kwargs.get("attention_mask")
        if attention_mask is not None:
            # The prompt's mask is read and checked. transformers only appends ones to it.
            sequences.generated_from = attention_mask.shape[-1]
        try:
            if name == "_sample":
                loop = GreedyLoop.if_plain(model, paged_decoder, input_ids, **kwargs)
                if loop is not None:
                    return loop.run(sequences)
            return stock_method(input_ids, **kwargs)
        finally:
            sequences.generated_from = None

    return decode


def _runs_users_code(model: Any, decoding_method: Callable[..., Any]) -> bool:
    """Whether the loop, or its way to the model's `forward`, has code that is not transformers'.

    Such code has to run at every step, and may change the attention mask.
    """
    methods = [decoding_method, *(getattr(model, name) for name in STEP_METHODS)]
    if not all(map(is_transformers_code, (*methods, type(model).forward))):
        return True
    # `functools.wraps` copies the attributes of our `forward` to a wrapper, and adds this one.
    is_wrapped = hasattr(model.forward, "__wrapped__")
    return is_wrapped or has_user_hook(model) or type(model).__call__ is not nn.Module.__call__
