"""All contact with the private parts of transformers' continuous batching.

Its manager never sees the model, only a `BatchedModel`. So the model's config stays as it is, and
no attention of transformers' own can run in the place of ours. The names that differ by release:

                       5.17                          5.27
    block size         `block_size`                  `page_size`
    longest lengths    `max_seqlen_q`, `..._k`       `max_length_q`, `..._k`
    a layer's pages    `key_cache`, `value_cache`    its allocator's `_kv_page_views`
    shape of the keys  from the config               from a pass with a dummy cache
"""

import copy
import gc
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import ContinuousBatchingConfig, PreTrainedConfig

from glowplug.hf.batching import configs
from glowplug.hf.batching.model_watch import ModelWatch
from glowplug.hf.batching.page_tables import Paging, step_from_block_table, step_from_slots
from glowplug.hf.batching.storage import StoragePlan
from glowplug.hf.batching.versions import refusal
from glowplug.hf.decoder import PagedDecoder
from glowplug.hf.pages import LayerPages
from glowplug.hf.step import Step

# With "flash" in the name, transformers builds no masks and captures CUDA graphs. With "paged|",
# it does not try to switch to another attention. A 2 or a 3 would be taken for FlashAttention's.
_ATTENTION_NAME = "paged|glowplug_flash"
_FULL_ATTENTION = "full_attention"
_KEPT_MANAGER = "_cached_continuous_batching_manager"
# Whatever else a batch holds might change what attention has to compute.
_KNOWN_ARGUMENTS = {
    *("input_ids", "position_ids", "logits_indices", "logits_to_keep", "logits_processor_args"),
    *("cu_seq_lens_q", "max_length_q", "max_seqlen_q"),
    *("cu_seq_lens_k", "max_length_k", "max_seqlen_k"),
    *("cache", "use_cache", "block_table", "read_index", "write_index"),
    *("attention_mask", "is_causal"),
}

Pages = Mapping[Any, LayerPages]


class BatchedModel:
    """Stands in for a model in transformers' manager. What it does not define is the model's.

    Attributes:
        config: Describes the KV cache. It calls every layer full attention: for a sliding window,
            transformers would keep a ring, which no page table can describe. Our attention applies
            the window itself.
        dtype: That of the KV cache, with bytes for FP8.
        storage: Where the layers' pages are in that cache.
        watch: Tells whether the manager still fits the model.
    """

    def __init__(self, model: Any, paged_decoder: PagedDecoder) -> None:
        # The manager would do this next, and that would pass for a change of the adapters.
        self._model = model.eval()
        self._paged_decoder = paged_decoder
        self._layers = paged_decoder.state.attention_layers()
        # Weak, so that the cache's memory is freed when the manager stops.
        self._pages_by_cache: weakref.WeakKeyDictionary[Any, Pages] = weakref.WeakKeyDictionary()
        self.watch = ModelWatch(model)
        spec = self._spec = self._layers[0].spec
        storage = self.storage = StoragePlan([layer.spec for layer in self._layers])
        self.dtype = torch.uint8 if spec.fp8_cache else spec.kv_dtype

        text_config = model.config.get_text_config()
        self.config: Any = PreTrainedConfig()
        vars(self.config).update(
            num_hidden_layers=storage.num_layers,
            layer_types=[_FULL_ATTENTION] * storage.num_layers,
            num_attention_heads=spec.num_heads,
            num_key_value_heads=storage.num_kv_heads,
            head_dim=storage.head_dim,
            hidden_size=text_config.hidden_size,
            vocab_size=text_config.vocab_size,
            max_position_embeddings=getattr(text_config, "max_position_embeddings", None),
            eos_token_id=getattr(text_config, "eos_token_id", None),
        )
        self.config._attn_implementation = _ATTENTION_NAME

    def __getattr__(self, name: str) -> Any:
        if name == "_model":
            raise AttributeError(name)
        return getattr(self._model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == _KEPT_MANAGER:
            # A persistent manager is looked for on the model.
            setattr(self._model, name, value)
        else:
            super().__setattr__(name, value)

    def eval(self) -> "BatchedModel":
        return self

    def set_attn_implementation(self, name: str) -> None:
        raise refusal(f"tries to replace Glowplug's attention with {name!r}")

    # The model's launches need no compiler, and the fused blocks do not run under one.
    @torch.compiler.disable
    def __call__(self, **batch: Any) -> Any:
        cache = batch["cache"]
        if type(cache).__name__ == "HookedDummyCache":
            return self._show_shapes(cache, num_tokens=batch["input_ids"].shape[1])
        unknown = batch.keys() - _KNOWN_ARGUMENTS
        if unknown:
            raise refusal(f"passes arguments that Glowplug does not know: {sorted(unknown)}")
        if batch["attention_mask"] is not None or not batch.get("is_causal", True):
            raise refusal("asks for attention with a mask")

        is_first_step = cache not in self._pages_by_cache
        if is_first_step:
            self._pages_by_cache[cache] = self._view_as_pages(cache)
        paging = Paging(block_size=_block_size_of(cache), page_size=self._spec.page_size)
        step = replace(_read_step(batch, paging), pages=self._pages_by_cache[cache])
        names = batch.keys() & {"input_ids", "position_ids", "logits_to_keep"}
        inputs = {name: batch[name] for name in names}
        output = self._paged_decoder.run_external_step(self._model, step, **inputs)
        if is_first_step:
            self.watch.note_weights()
        return output

    def _show_shapes(self, dummy_cache: Any, num_tokens: int) -> None:
        """Tell transformers what each layer stores, which it would run the model to find out."""
        shape = 1, self.storage.num_kv_heads, num_tokens, self.storage.head_dim
        states = torch.empty(shape, dtype=self.dtype, device=self.device)
        for index in range(self.storage.num_layers):
            dummy_cache.update(states, states, index, {})

    def _view_as_pages(self, cache: Any) -> Pages:
        storage, planes = self.storage, []
        for index in range(storage.num_layers):
            k, v = _take_storage(cache, index)
            has_shape = k.shape[-2:] == (storage.num_kv_heads, storage.head_dim)
            if k.dtype != self.dtype or not has_shape or v.shape != k.shape:
                raise refusal(f"stores a layer's keys as {list(k.shape)} in {k.dtype}")
            planes += [k, v]
        return dict(zip(self._layers, storage.view_as_pages(planes), strict=True))


def _take_storage(cache: Any, layer_index: int) -> tuple[Tensor, Tensor]:
    """Return a layer's keys and values in a new cache. Their rows are the slots of a batch."""
    if hasattr(cache, "layer_to_allocator"):
        k, v = cache.layer_to_allocator[layer_index]._kv_page_views[layer_index]
        return k, v
    _, place = cache.layer_index_to_group_indices[layer_index]
    # These start uninitialized. transformers' warmup attends to slots that were never written, and
    # sampling from the NaN that may give is a fault on a GPU.
    return cache.key_cache[place].zero_(), cache.value_cache[place].zero_()


def _block_size_of(cache: Any) -> int:
    if hasattr(cache, "layer_to_allocator"):
        return int(cache.layer_to_allocator[0].tokens_per_page)
    return int(cache.block_size)


def _read_step(batch: Mapping[str, Any], paging: Paging) -> Step:
    # These have an entry for each group of layers, and all layers are in one group.
    (new_slots,), (all_slots,) = batch["write_index"], batch["read_index"]
    cu_seqlens_q, cu_seqlens_k = batch["cu_seq_lens_q"], _of_full_attention(batch["cu_seq_lens_k"])
    if batch["block_table"] is not None:
        (block_table,) = batch["block_table"]
        return step_from_block_table(
            paging, block_table, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k
        )
    longest = "max_length" if "max_length_q" in batch else "max_seqlen"
    return step_from_slots(
        paging,
        new_slots=new_slots,
        # It is empty if no sequence has cached tokens.
        all_slots=all_slots if len(all_slots) > 0 else new_slots,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        max_query_len=batch[f"{longest}_q"],
        max_seq_len=_of_full_attention(batch[f"{longest}_k"]),
    )


def _of_full_attention(value: Any) -> Any:
    return value[_FULL_ATTENTION] if isinstance(value, dict) else value


def make_manager(
    init_continuous_batching: Callable[..., Any],
    model: Any,
    paged_decoder: PagedDecoder,
    *,
    generation_config: Any = None,
    continuous_batching_config: Any = None,
    workload_hints: Any = None,
) -> Any:
    """Call transformers' own `init_continuous_batching` on a stand-in for `model`."""
    kept = persistent_manager(model)
    if kept is not None:
        if isinstance(kept.model, BatchedModel) and not kept.model.watch.has_changed():
            return init_continuous_batching(kept.model)
        # Its graphs and its cached prefixes are those of another model.
        model.destroy_cached_continuous_batching_manager()
        # Their memory must be free before the new cache is sized.
        del kept
        gc.collect()
    stand_in = BatchedModel(model, paged_decoder)
    # transformers writes an end token of -1 into it, which `generate` would then find.
    generation_config = copy.deepcopy(generation_config or model.generation_config)
    config = copy.deepcopy(
        continuous_batching_config
        or getattr(generation_config, "continuous_batching_config", None)
        or ContinuousBatchingConfig()
    )
    configs.fill_in(config, stand_in, paged_decoder, workload_hints)

    # transformers turns the block table off for all but FlashAttention, with a warning.
    table_width, config.max_blocks_per_request = config.max_blocks_per_request, 0
    manager = init_continuous_batching(stand_in, generation_config, config, workload_hints)
    manager.continuous_batching_config.max_blocks_per_request = table_width
    # A replay calls no code of ours, so the check comes before it. The proxy avoids a cycle.
    call_before_each_step(manager, partial(_prepare_step, weakref.proxy(manager), paged_decoder))
    return manager


def wait_for_inputs(manager: Any) -> None:
    """Make the coming step wait for its inputs, which transformers' own does not.

    Without async batching, it writes them on the current stream and runs the step on another.
    """
    compute_stream = manager.batch_processor.inputs_and_outputs.compute_stream
    if isinstance(compute_stream, torch.cuda.Stream):
        compute_stream.wait_stream(torch.cuda.current_stream(compute_stream.device))


def persistent_manager(model: Any) -> Any:
    """Return the manager that transformers has kept for the model's next batch, or None."""
    return getattr(model, _KEPT_MANAGER, None)


def call_before_each_step(manager: Any, callback: Callable[[], None]) -> None:
    """Have the manager's thread call `callback`, ahead of those that were given earlier."""
    step = vars(manager).get("_generation_step")
    if step is None:
        step = partial(type(manager)._generation_step, weakref.proxy(manager))

    def call_and_step() -> None:
        callback()
        step()

    manager._generation_step = call_and_step


def running_request_ids(manager: Any) -> tuple[str, ...]:
    """Return the requests that have blocks in the KV cache, those of the coming step included."""
    return tuple(manager.batch_processor.scheduler.active_requests)


def offloaded_request_ids(manager: Any) -> list[str]:
    """Return the requests that wait with their keys in host memory."""
    waiting = manager.batch_processor.scheduler.waiting_requests
    return [key for key, state in waiting.items() if getattr(state, "is_cpu_offloaded", False)]


def release_memory(manager: Any, model: Any) -> None:
    """Free the KV cache and the graphs of a manager that is not running, even if it is held."""
    manager.batch_processor = None
    if isinstance(manager.model, BatchedModel):
        # It holds the model's parameters.
        vars(manager.model).pop("watch", None)
    if persistent_manager(model) is manager:
        model.destroy_cached_continuous_batching_manager()


def _prepare_step(manager: Any, paged_decoder: PagedDecoder) -> None:
    if change := manager.model.watch.outdated_graphs():
        raise RuntimeError(
            f"{change} during continuous batching, whose CUDA graphs and cached keys are those "
            "from before; stop the manager, and make a new one"
        )
    paged_decoder.check_can_run()
    scheduler = manager.batch_processor.scheduler
    if "clear_cancelled_requests" not in vars(scheduler):
        scheduler.clear_cancelled_requests = partial(_finish_cancelled, weakref.proxy(scheduler))


def _finish_cancelled(scheduler: Any) -> Any:
    """Take cancelled requests out, as transformers does, and also mark them as finished.

    With async batching, the step in flight may still hold one. Unless it is marked, transformers
    looks up its freed blocks after that step, and the `KeyError` ends every request.
    """
    states = scheduler.__class__.clear_cancelled_requests(scheduler)
    for state in states:
        state.status = type(state.status).FINISHED
    return states


def make_top_1_greedy(manager: Any) -> None:
    """Let `top_k=1` keep only the first of several equally good tokens, as `generate` does.

    Call it before the warmup of a manager that has `per_request_processors`.
    """
    processors = manager.logit_processor.logits_processor
    (top_k,) = [each for each in processors if "top_k" in getattr(each, "supported_kwargs", ())]

    class FirstOfTheBest(type(top_k)):  # type: ignore[misc]
        def __call__(self, scores: Tensor, top_ks: Tensor) -> Any:
            is_greedy = top_ks[: len(scores), None] == 1
            tokens = torch.arange(scores.shape[1], device=scores.device)
            is_dropped = is_greedy & (tokens != scores.argmax(1, keepdim=True))
            return super().__call__(scores, top_ks).masked_fill(is_dropped, -torch.inf)

    top_k.__class__ = FirstOfTheBest


def max_request_len(manager: Any) -> int:
    """Return the most tokens that the cache of a warmed manager holds for one request."""
    cache = manager.batch_processor.cache
    if hasattr(cache, "max_single_request_tokens"):
        return int(cache.max_single_request_tokens)
    # The scheduler may take a block one step before it is needed.
    return int((cache.num_blocks - 1) * cache.block_size)


def fatal_error(manager: Any) -> Exception | None:
    """Return what has ended the manager's thread, which transformers only logs."""
    error: Exception | None = manager.background_thread_status.fatal_error
    return error
