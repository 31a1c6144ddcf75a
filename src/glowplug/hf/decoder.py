"""Wraps a decoder's forward: allocates KV pages, then runs eagerly or replays a CUDA graph."""

import inspect
import threading
import weakref
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from glowplug._util.graph_capture import garbage_collection_paused
from glowplug._util.memory_holders import MemoryHolder, add_holder
from glowplug.backends.providers import WarmupProvider
from glowplug.backends.units import AfterKernels, WarmupUnit
from glowplug.hf import graphs, media
from glowplug.hf.cache import CACHE_ARGUMENTS, PagedCache, sequences_of
from glowplug.hf.cache_memory import CacheMemory
from glowplug.hf.decoder_state import DecoderState
from glowplug.hf.inputs import (
    check_inputs,
    mask_of_new_positions,
    mask_of_packed_sequences,
)
from glowplug.hf.media_masks import lookahead_within_images, unpack_mask
from glowplug.hf.pages import PagePool
from glowplug.hf.replay import replay_call, replay_step
from glowplug.hf.report import ConversionReport
from glowplug.hf.rollback import is_in_open_call
from glowplug.hf.sequences import Sequences
from glowplug.hf.shared_kv import add_cached_positions
from glowplug.hf.step import Step, first_rows
from glowplug.hf.structure import text_decoder
from glowplug.jit.dependent import dependent_launches
from glowplug.models.shapes import Settings
from glowplug.ops.limits import Limits

# Each size costs a capture, and holds its own logits. From 16 rows on, sizes are a tile of the
# decode products apart. The ladder is not measured.
DEFAULT_CAPTURE_SIZES = (1, 2, 4, 8, 16, 32, 48, 64)


class PagedDecoder(WarmupProvider, MemoryHolder):
    """Takes the place of `decoder.forward`, and is its warmup provider and memory holder."""

    def __init__(
        self,
        decoder: nn.Module,
        settings: Settings,
        cache_tokens: int | None,
        report: ConversionReport,
    ) -> None:
        self.state = DecoderState(decoder, self, settings, cache_tokens, report)
        self._lock = threading.RLock()
        self._num_external_steps = 0
        # transformers inspects `forward` to see which arguments a model takes.
        signature = inspect.signature(type(decoder).forward)
        _, *parameters = signature.parameters.values()
        self.__signature__ = signature.replace(parameters=parameters)
        self._parameter_names = [parameter.name for parameter in parameters]
        self._cache_name = next(name for name in CACHE_ARGUMENTS if name in self._parameter_names)
        add_holder(decoder, self)

    def __getstate__(self) -> tuple[nn.Module, Settings, int | None, ConversionReport]:
        """A copy of a model starts without pages and graphs."""
        state = self.state
        return state.decoder, state.settings, state.cache_tokens, state.dependent_launch.report

    def __setstate__(self, state: tuple[nn.Module, Settings, int | None, ConversionReport]) -> None:
        PagedDecoder.__init__(self, *state)

    @property
    def memory(self) -> CacheMemory:
        return self.state.current_memory()

    @property
    def pool(self) -> PagePool:
        """The pages of the layers that see the furthest back."""
        return self.memory.pools[0]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(self._parameter_names, args, strict=False)) | kwargs
        if arguments.get("output_attentions") or arguments.get("is_causal") is False:
            raise ValueError("paged attention is always causal, and gives no attention weights")
        return_dict = arguments.pop("return_dict", None)
        media.drop_unused_arguments(arguments)
        cache = self._pop_cache(arguments)
        with self.reporting_failures():
            output = self._run_step(arguments, cache)
        output = type(output)(**{**output, self._cache_name: cache})
        return output.to_tuple() if return_dict is False else output

    def replay_model(self, arguments: dict[str, Any]) -> Any:
        """Run a call of the whole model on a graph, and return its output.

        Returns None, with the cache as it was, if no graph covers the call.
        """
        cache = self._pop_cache(arguments)
        with self._lock:
            sequences = Sequences() if cache is None else sequences_of(cache)
            output = replay_call(self.state, arguments, sequences, with_head=True)
        if output is not None and cache is not None:
            output[self._cache_name] = cache
        return output

    def can_replay_model(self, num_rows: int) -> bool:
        """Whether a batch of this size has a graph with the head, while its rows are short."""
        with self._lock:
            return self.state.can_replay(num_rows, Sequences(), {}, with_head=True)

    def replay_greedily(
        self, tokens: Tensor, positions: NDArray[np.int64], sequences: Sequences
    ) -> Tensor | None:
        """Queue a step on `[rows, 1]` tokens and return the next ones, or None without a graph."""
        num_rows = tokens.shape[0]
        with self._lock:
            if not self.state.can_replay(num_rows, sequences, {}, with_head=True):
                return None
            _, graph = replay_step(self.state, tokens, positions, sequences, with_head=True)
            return first_rows(graph.tokens, num_rows).clone()

    def check_can_run(self) -> None:
        """Raise if the model is in no state to run a step."""
        with self._lock:
            self.state.current_memory()
            self.state.check_can_run()

    def reporting_failures(self) -> AbstractContextManager[None]:
        """Return a context for a step. The other ranks of a split model hear of its exceptions."""
        if torch.compiler.is_compiling():
            return nullcontext()
        with self._lock:
            ranks = self.state.current_ranks()
        return nullcontext() if ranks.size == 1 else ranks.reporting()

    def agree_with_other_ranks(self) -> None:
        """Raise unless all ranks of a split model would run their steps in the same way."""
        with self._lock:
            self.state.agree_with_other_ranks()

    def release_memory(self) -> None:
        with self._lock:
            self.state.release_memory()

    def restore_memory(self) -> None:
        with self._lock:
            self.state.restore_memory()

    def prepare_for_external_graphs(self) -> None:
        """Call this once the kernels are loaded, and before external steps are captured."""
        with self._lock:
            self.state.decide_launch_for_external_graphs()

    def run_external_step(self, model: Any, step: Step, **inputs: Any) -> Any:
        """Call `model`, which holds this decoder, on a step whose pages are someone else's."""
        with self._lock, ExitStack() as stack:
            self.check_can_run()
            if step.slots.is_cuda and torch.cuda.is_current_stream_capturing():
                stack.enter_context(garbage_collection_paused())
                # Only decode steps have been checked with it.
                is_dependent = self.state.dependent_launch.enabled and step.max_query_len == 1
                stack.enter_context(dependent_launches(is_dependent))
            steps_before = self._num_external_steps
            output = model(**inputs, use_cache=False, glowplug_step=step)
            if self._num_external_steps == steps_before:
                raise ValueError(
                    f"continuous batching needs the forward of {type(model).__name__}, and any "
                    "wrapper of it, to pass its keyword arguments on to the decoder"
                )
            return output

    def _pop_cache(self, arguments: dict[str, Any]) -> Any:
        """Remove the cache's arguments. Return the given cache, a new one, or None for no cache."""
        cache = None
        for name in CACHE_ARGUMENTS:
            given = arguments.pop(name, None)
            if cache is None:
                cache = given
        use_cache = arguments.pop("use_cache", None)
        if cache is not None:
            return cache
        if use_cache is None:
            use_cache = self.state.decoder.config.use_cache
        return PagedCache() if use_cache else None

    def _run_step(self, arguments: dict[str, Any], cache: Any) -> Any:
        with self._lock:
            given_step = self.state.step_in_capture
            if "glowplug_step" in arguments:
                given_step = arguments.pop("glowplug_step")
                self._num_external_steps += 1
            if given_step is not None:
                arguments.pop("attention_mask", None)
                return self.state.run_eagerly(given_step, **arguments)
            # Without a cache, the pages are held for this step only.
            sequences = Sequences() if cache is None else sequences_of(cache)
            num_cached = sequences.num_positions
            is_outermost = sequences.states is not None and _is_outermost_call(sequences)
            try:
                prepared = self._prepare_or_replay(
                    arguments, sequences, has_cache=cache is not None, saves_states=is_outermost
                )
                if not isinstance(prepared, Step):
                    return prepared
                output = self.state.run_eagerly(prepared, **arguments)
                shared = getattr(output, "shared_kv_states", None)
                if shared is not None and num_cached > 0:
                    add_cached_positions(shared, self.state.decoder, prepared, sequences)
                return output
            except BaseException:
                # A step that fails leaves the cache as it was.
                sequences.take_back(num_cached)
                raise
            finally:
                if is_outermost:
                    _drop_saved_states(sequences)

    @torch.compiler.disable
    def _prepare_or_replay(
        self,
        arguments: dict[str, Any],
        sequences: Sequences,
        *,
        has_cache: bool,
        saves_states: bool,
    ) -> Any:
        """Do all of a step that `torch.compile` must not trace, starting with taking its pages.

        Returns the decoder's output if a CUDA graph has run the step. Otherwise returns the `Step`
        to run eagerly, and leaves `arguments` ready for that.
        """
        is_image = unpack_mask(arguments)
        output = replay_call(self.state, arguments, sequences, with_head=False)
        if output is not None:
            return output

        memory = self.state.current_memory()
        self.state.check_can_extend(sequences)
        inputs = check_inputs(arguments.get("input_ids"), arguments.get("inputs_embeds"))
        num_rows, num_new = inputs.shape[:2]
        attention_mask = arguments.pop("attention_mask", None)
        input_mask = mask_of_new_positions(attention_mask, sequences, num_rows, num_new)
        lookahead = lookahead_within_images(is_image, input_mask, sequences.num_positions)

        # This has a row for each sequence. An input row may have several packed into it.
        sequence_mask = input_mask
        may_be_packed = attention_mask is None and not has_cache
        position_ids = arguments.get("position_ids")
        if position_ids is None:
            start = sequences.num_positions
            position_ids = torch.arange(start, start + num_new, device=inputs.device)[None]
            arguments["position_ids"] = position_ids
        elif may_be_packed and not position_ids.is_meta:
            text_positions = media.text_positions(position_ids)
            if text_positions is not None:
                sequence_mask = mask_of_packed_sequences(text_positions.expand(num_rows, -1))
        if saves_states:
            # A replay runs whole or not at all, but this step may fail between two layers.
            sequences.save_states()
        slots = sequences.extend(memory, sequence_mask)

        # The layers need their cache tensors even if the batch is all padding.
        for pool in memory.pools:
            pool.reserve(1)
        return self.state.eager_steps.make(
            sequences, slots, sequence_mask.sum(1), input_mask, lookahead
        )

    def limits_for(self, token_counts: tuple[int, ...]) -> Limits:
        """vLLM's counts include that of a whole prefill, so they are not taken as capture sizes."""
        return Limits(max(token_counts, default=1))

    def get_unit_within(
        self, layer: nn.Module, limits: Limits, meta: Any = None
    ) -> WarmupUnit | None:
        """Return the unit that captures the decode graphs, once all kernels are loaded."""
        if not graphs.CudaRecorder.supports(self.memory.device):
            return None
        capture_sizes = _capture_sizes(limits)

        def capture() -> None:
            with self._lock:
                self.state.enable_graphs(capture_sizes, limits.max_seq_len, limits.tokens)

        key = (self, capture_sizes, limits.max_seq_len)
        return WarmupUnit("decode steps", key, AfterKernels(capture))


@torch.compiler.disable
def _is_outermost_call(sequences: Sequences) -> bool:
    """Whether it is up to the decoder to put the batch's states back, if its step fails."""
    return not is_in_open_call(sequences)


@torch.compiler.disable
def _drop_saved_states(sequences: Sequences) -> None:
    sequences.drop_saved_states()


def paged_decoder_of(model: Any) -> PagedDecoder | None:
    """Return what runs the model's steps, or None if it has kept transformers' attention."""
    # The decoder's `forward` is the same object, but a user may have wrapped that.
    provider = getattr(text_decoder(model), "b12x_warmup_provider", None)
    return provider if isinstance(provider, PagedDecoder) else None


def _capture_sizes(limits: Limits) -> tuple[int, ...]:
    """Return the batch sizes that get a graph, in ascending order."""
    if limits.cudagraph_capture_sizes:
        return tuple(sorted({size for size in limits.cudagraph_capture_sizes if size > 0}))
    largest_batch = min(limits.max_seqs, limits.tokens, DEFAULT_CAPTURE_SIZES[-1])
    return (*(size for size in DEFAULT_CAPTURE_SIZES if size < largest_batch), largest_batch)


class MoveWatcher(nn.Module):
    """Frees the KV pages as soon as the model is moved or cast, and not only at its next step.

    `nn.Module.to` calls `_apply` on each child in order. As the decoder's last child, this one is
    called when all layers have moved.
    """

    def __init__(self, paged_decoder: PagedDecoder) -> None:
        super().__init__()
        # Weak, since the paged decoder watches the decoder's children, and this is one of them.
        self._paged_decoder = weakref.ref(paged_decoder)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_paged_decoder": self._paged_decoder()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_paged_decoder": weakref.ref(state["_paged_decoder"])})

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        paged_decoder = self._paged_decoder()
        if paged_decoder is not None:
            # Asking for the memory replaces pools that no longer fit the layers.
            _ = paged_decoder.memory
        return self
