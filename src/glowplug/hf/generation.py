"""Plug into `generate`, and the decoding methods that it calls once it has prepared its arguments.

`generate` looks such a method up on the model's class, so that is where ours go. For a model of
that class that is not on Glowplug, they only call transformers' own.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, GenerationMixin

from glowplug.hf.cache import CACHE_ARGUMENTS, paged_sequences_among, sequences_of
from glowplug.hf.greedy import STEP_METHODS, GreedyLoop
from glowplug.hf.hooks import has_user_hook
from glowplug.hf.parallel.generation import generating_together
from glowplug.hf.rollback import pages_returned_on_error
from glowplug.hf.sequences import Sequences
from glowplug.hf.stock_code import is_transformers_code

# The first does greedy decoding too.
_DECODING_METHODS = ("_sample", "_beam_search", "_assisted_decoding")
# With a tokenizer of its own, a draft model also takes back some of its input, to split it anew.
_DRAFT_MODEL_MARGIN = 32
_stock_generate: Any = GenerationMixin.generate
_, *_ARGUMENT_NAMES = inspect.signature(_stock_generate).parameters
# The model of the innermost call of `generate`, if that call makes its own cache.
_model_with_own_cache: ContextVar[Any] = ContextVar("model_with_own_cache", default=None)


@wraps(_stock_generate)
def _generate(model: Any, *args: Any, **kwargs: Any) -> Any:
    """Every model gets this, since its assistant may be on Glowplug even if it is not."""
    if torch.compiler.is_compiling():
        return _stock_generate(model, *args, **kwargs)
    exchange = vars(model).get("glowplug_exchange")
    with (
        pages_returned_on_error(paged_sequences_among(kwargs.values())),
        _noting_whose_cache(model, args, kwargs),
        nullcontext() if exchange is None else generating_together(model, exchange, args, kwargs),
    ):
        return _stock_generate(model, *args, **kwargs)


GenerationMixin.generate = _generate  # type: ignore[method-assign]


@contextmanager
def _noting_whose_cache(
    model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Iterator[None]:
    has_cache = any(isinstance(value, Cache) for value in kwargs.values())
    arguments = dict(zip(_ARGUMENT_NAMES, args, strict=False)) | dict(kwargs)
    is_own = not has_cache and arguments.get("custom_generate") is None
    token = _model_with_own_cache.set(model if is_own else None)
    try:
        yield
    finally:
        _model_with_own_cache.reset(token)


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
        if paged_decoder is None or not caches or args:
            return stock_method(input_ids, *args, **kwargs)

        config = kwargs["generation_config"]
        with (
            _speculating(name, paged_decoder, caches[0], input_ids, config),
            _private_if_own(model, stock_method, caches[0], config),
        ):
            if _runs_users_code(model, stock_method):
                return stock_method(input_ids, **kwargs)
            sequences = sequences_of(caches[0])
            with _trusting_the_mask(sequences, kwargs.get("attention_mask")):
                if name == "_sample":
                    loop = GreedyLoop.if_plain(model, paged_decoder, input_ids, **kwargs)
                    if loop is not None:
                        return loop.run(sequences)
                return stock_method(input_ids, **kwargs)

    return decode


@contextmanager
def _private_if_own(model: Any, loop: Any, cache: Any, config: Any) -> Iterator[None]:
    """Mark a cache that `generate` makes and drops, and that only transformers' loop crops.

    A hook or a wrapper may still see that cache. If it crops it too far, it gets an error.
    """
    is_own = _model_with_own_cache.get() is model and not config.return_dict_in_generate
    if not is_own or not is_transformers_code(loop):
        yield
        return
    sequences = sequences_of(cache)
    sequences.is_private = True
    try:
        yield
    finally:
        sequences.is_private = False


@contextmanager
def _trusting_the_mask(sequences: Sequences, attention_mask: Tensor | None) -> Iterator[None]:
    """Have only the prompt's mask read and checked. transformers only appends ones to it."""
    if attention_mask is not None:
        sequences.generated_from = attention_mask.shape[-1]
    try:
        yield
    finally:
        sequences.generated_from = None


@contextmanager
def _speculating(
    method_name: str, paged_decoder: Any, cache: Any, input_ids: Tensor, config: Any
) -> Iterator[None]:
    """Keep the tokens that speculation may crop out of the cache's recurrent states."""
    is_target = method_name == "_assisted_decoding"
    is_speculation = is_target or config.is_assistant
    if not is_speculation or paged_decoder.memory.states is None or len(input_ids) != 1:
        yield
        return
    sequences = sequences_of(cache)
    if not is_target:
        # A draft model's cache is cropped after this call, and dropped when the target is done.
        sequences.draft_start = input_ids.shape[1] - _DRAFT_MODEL_MARGIN
        yield
        return
    sequences.draft_start = input_ids.shape[1]
    try:
        yield
    except BaseException:
        sequences.end_speculation(has_failed=True)
        raise
    sequences.end_speculation()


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
