"""Wrap the public methods that start continuous batching.

They are wrapped on `GenerationMixin`, so that copies, pickles and subclasses of a model have them.
For a model that is not on Glowplug, the wrappers only pass the call on.
"""

import inspect
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial, wraps
from typing import Any, NoReturn

import torch
from transformers import GenerationMixin

from glowplug._util.messages import give_warning
from glowplug.errors import UnsupportedWarning
from glowplug.hf.batching import configs, internals, versions
from glowplug.hf.batching.guard import ManagerGuard
from glowplug.hf.batching.prompts import check_prompt
from glowplug.hf.batching.self_check import check_batching
from glowplug.hf.decoder import PagedDecoder, paged_decoder_of
from glowplug.hf.parallel.refusals import check_is_whole
from glowplug.jit.guard import is_frozen
from glowplug.warmup.api import warm_up
from glowplug.weights.failure import RefusalWatch

_ATTENTION_TYPES = {"full_attention", "sliding_attention"}
# `warm_up` captures no graph of size 0. Those of `generate` would only take memory here.
_NO_GRAPHS = (0,)

_mixin: Any = GenerationMixin
_stock_init = _mixin.init_continuous_batching
_stock_context_manager = _mixin.continuous_batching_context_manager
_stock_generate_batch = _mixin.generate_batch


def _is_on_glowplug(model: Any) -> bool:
    return hasattr(model, "glowplug_report")


@wraps(_stock_init)
def _init_continuous_batching(model: Any, *args: Any, **kwargs: Any) -> Any:
    if not _is_on_glowplug(model):
        return _stock_init(model, *args, **kwargs)
    # Each rank's scheduler would make up its own batches.
    check_is_whole(model, "run a continuous batch", "use generate")
    versions.check_version()
    RefusalWatch().check(model)
    paged_decoder = paged_decoder_of(model)
    if paged_decoder is None:
        _check_stock_attention_can_batch(model)
        _drop_manager_with_old_keys(model)
        manager = _stock_init(model, *args, **kwargs)
    else:
        if paged_decoder.memory.states is not None:
            _refuse_states(model)
        if not versions.is_tested():
            _check_release()
        paged_decoder.check_can_run()
        _, *options = inspect.signature(_stock_init).bind(model, *args, **kwargs).arguments.items()
        manager = internals.make_manager(_stock_init, model, paged_decoder, **dict(options))
    if not hasattr(manager, "glowplug_guard"):
        wait_for_inputs = partial(internals.wait_for_inputs, weakref.proxy(manager))
        internals.call_before_each_step(manager, wait_for_inputs)
    ManagerGuard.install(manager, model)
    # The proxy avoids a cycle.
    manager.add_request = partial(_add_checked_request, weakref.proxy(manager), _vocab_size(model))
    # Under `freeze`, the program has said that its warmup is over.
    if not is_frozen():
        _warm_up(model, paged_decoder, manager)
    if model.device.type == "cuda":
        # The manager has streams of its own, which do not wait for what is queued on this one.
        torch.cuda.synchronize(model.device)
    return manager


def _drop_manager_with_old_keys(model: Any) -> None:
    guard = getattr(internals.persistent_manager(model), "glowplug_guard", None)
    if guard is not None and guard.was_reloaded():
        model.destroy_cached_continuous_batching_manager()


def _vocab_size(model: Any) -> int:
    return int(model.config.get_text_config().vocab_size)


def _add_checked_request(
    manager: Any, vocab_size: int, input_ids: Any, *args: Any, **kwargs: Any
) -> Any:
    tokens = check_prompt(input_ids, vocab_size)
    return manager.__class__.add_request(manager, tokens, *args, **kwargs)


@cache
def _check_release() -> None:
    check_batching(_stock_init)


def _refuse_states(model: Any) -> NoReturn:
    raise ValueError(
        f"{type(model).__name__} has layers whose state is not keys and values, and continuous "
        "batching would mix those of different requests; use generate"
    )


def _check_stock_attention_can_batch(model: Any) -> None:
    name = type(model).__name__
    layer_types = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    if getattr(model, "_is_stateful", False) or not layer_types <= _ATTENTION_TYPES:
        _refuse_states(model)
    if not model.is_backend_compatible():
        # Its attention would never be told which tokens belong to which request.
        raise ValueError(f"the attention of {name} cannot run a continuous batch; use generate")
    give_warning(
        f"the attention of {name} is not on Glowplug, so continuous batching runs transformers' "
        "own; see model.glowplug_report.kept",
        UnsupportedWarning,
        stacklevel=3,
    )


def _warm_up(model: Any, paged_decoder: PagedDecoder | None, manager: Any) -> None:
    limits = configs.limits_of(manager)
    warm_up(
        model,
        max_tokens=limits.max_tokens,
        max_seqs=limits.max_seqs,
        max_seq_len=limits.max_seq_len,
        cudagraph_capture_sizes=_NO_GRAPHS,
    )
    if paged_decoder is not None and configs.uses_cuda_graphs(manager):
        paged_decoder.prepare_for_external_graphs()


@wraps(_stock_context_manager)
@contextmanager
def _context_manager(model: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
    """`generate_batch` runs within this too."""
    with _stock_context_manager(model, *args, **kwargs) as manager:
        yield manager
    if _is_on_glowplug(model) and (error := internals.fatal_error(manager)):
        raise error


@wraps(_stock_generate_batch)
def _generate_batch(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    if _is_on_glowplug(model):
        # transformers only logs an error from `add_request`, and returns no results.
        vocab_size = _vocab_size(model)
        inputs = [check_prompt(prompt, vocab_size) for prompt in inputs]
    return _stock_generate_batch(model, inputs, *args, **kwargs)


_mixin.generate_batch = _generate_batch
_mixin.init_continuous_batching = _init_continuous_batching
_mixin.continuous_batching_context_manager = _context_manager
