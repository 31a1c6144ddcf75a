"""What stands before a decoder's `forward`: it gives each step its pages, or replays a graph."""

import threading
import weakref
from collections.abc import Iterable
from inspect import signature
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from glowplug.backends.units import AfterKernels, WarmupUnit
from glowplug.errors import ReloadError
from glowplug.formats.base import ceil_div
from glowplug.hf import graphs
from glowplug.hf.attention import NAME, Step, describe
from glowplug.hf.cache import PagedCache, sequences_of
from glowplug.hf.pages import PagePool, Sequences
from glowplug.layers import MoE, PagedAttention
from glowplug.layers.base import Layer
from glowplug.ops.limits import Limits

DEFAULT_CAPTURE_SIZES = (1, 2, 4, 8)
# transformers renamed the argument.
_CACHE_NAMES = ("cache", "past_key_values")
_EXTRA_OUTPUTS = ("output_hidden_states", "output_attentions", "output_router_logits")


class PagedDecoder:
    """Takes the place of `decoder.forward`, and is the decoder's warmup provider."""

    def __init__(self, decoder: nn.Module, cache_tokens: int | None) -> None:
        # Weak, so that a deleted model frees its memory at once.
        self._owner = weakref.ref(decoder)
        self._cache_tokens = cache_tokens
        whole = signature(type(decoder).forward)
        self.__signature__ = whole.replace(parameters=list(whole.parameters.values())[1:])
        self._names = list(self.__signature__.parameters)
        self._cache_name = next(name for name in _CACHE_NAMES if name in self._names)
        self._lock = threading.RLock()
        self._pool: PagePool | None = None
        self._graphs: graphs.DecodeGraphs | None = None
        self._sizes: tuple[int, ...] = ()
        self._max_seq_len = 0
        self._bindings = -1
        self._suits_graphs = self._has_experts = False

    def __getstate__(self) -> tuple[nn.Module, int | None]:
        return self._decoder, self._cache_tokens

    def __setstate__(self, state: tuple[nn.Module, int | None]) -> None:
        PagedDecoder.__init__(self, *state)

    @property
    def _decoder(self) -> Any:
        if (decoder := self._owner()) is None:
            raise ReferenceError("the model has been deleted")
        return decoder

    @property
    def pool(self) -> PagePool:
        """The pages, which start anew if the model has moved or changed its dtype."""
        if self._pool is None or self._bindings != Layer.bindings:
            self._layers = [m for m in self._decoder.modules() if isinstance(m, PagedAttention)]
            specs, device = tuple(layer.spec for layer in self._layers), self._layers[0].device
            if self._pool is None or (self._pool.specs, self._pool.device) != (specs, device):
                limit = self._cache_tokens and ceil_div(self._cache_tokens, specs[0].page_size)
                self._pool = PagePool(specs, device, limit)
                for layer, pages in zip(self._layers, self._pool.layers, strict=True):
                    vars(layer)["pages"] = pages
            self._suits_graphs = graphs.can_capture(self._decoder, device)
            self._has_experts = any(isinstance(m, MoE) for m in self._decoder.modules())
            self._bindings = Layer.bindings
            if self._graphs is not None and self._graphs.is_stale(self._pool, thorough=True):
                self._graphs = None
        return self._pool

    def _capture(self) -> graphs.DecodeGraphs:
        pool = self.pool
        if self._graphs is None or self._graphs.is_stale(pool):
            # The old ones give back their memory first.
            self._graphs = None
            sizes, length = self._sizes, self._max_seq_len
            self._graphs = graphs.DecodeGraphs(self._decoder, self._decode, pool, sizes, length)
        return self._graphs

    def _decode(self, ids: Tensor, positions: Tensor, step: Step) -> Any:
        return self._forward(
            step, input_ids=ids, position_ids=positions, **dict.fromkeys(_EXTRA_OUTPUTS, False)
        )

    def _forward(self, step: Step, **arguments: Any) -> Any:
        decoder = self._decoder
        return type(decoder).forward(
            decoder, **arguments, use_cache=False, return_dict=True, glowplug_step=step
        )

    def get_b12x_warmup_unit(
        self, layer: nn.Module, token_counts: Iterable[int], output_dtype: Any
    ) -> WarmupUnit | None:
        return self.get_unit_within(layer, Limits(max(token_counts, default=1)))

    def get_unit_within(
        self, layer: nn.Module, limits: Limits, meta: Any = None
    ) -> WarmupUnit | None:
        if not graphs.CudaRecorder.suits(self.pool.device):
            return None
        usual = (n for n in DEFAULT_CAPTURE_SIZES if n <= min(limits.max_seqs, limits.tokens))
        sizes = tuple(sorted({n for n in limits.cudagraph_capture_sizes or usual if n > 0}))

        def prepare() -> None:
            with self._lock:
                pool = self.pool
                if not (sizes and self._suits_graphs):
                    return
                pool.make_room(ceil_div(limits.max_seq_len, pool.page_size))
                if (sizes, limits.max_seq_len) != (self._sizes, self._max_seq_len):
                    self._graphs, self._sizes, self._max_seq_len = None, sizes, limits.max_seq_len
                try:
                    self._capture()
                except BaseException:
                    self._sizes = ()
                    raise

        key = self, sizes, limits.max_seq_len
        return WarmupUnit("decode steps", key, AfterKernels(prepare))

    def __call__(self, *positional: Any, **named: Any) -> Any:
        decoder = self._decoder
        config = decoder.config
        arguments = dict(zip(self._names, positional, strict=False)) | named
        if arguments.get("output_attentions") or arguments.get("is_causal") is False:
            raise ValueError("paged attention is always causal, and gives no attention weights")
        given = [arguments.pop(name, None) for name in _CACHE_NAMES]
        cache = next((each for each in given if each is not None), None)
        use_cache, return_dict = (
            arguments.pop(name, None) for name in ("use_cache", "return_dict")
        )
        if cache is None and (config.use_cache if use_cache is None else use_cache):
            cache = PagedCache()
        output = self._step(arguments, cache)
        output = type(output)(**{**output, self._cache_name: cache})
        return output.to_tuple() if return_dict is False else output

    def _step(self, arguments: dict[str, Any], cache: Any) -> Any:
        with self._lock:
            sequences = Sequences() if cache is None else sequences_of(cache)
            before = sequences.mask.shape[1]
            try:
                step = self._prepare(arguments, sequences, cached=cache is not None)
                return self._forward(step, **arguments) if isinstance(step, Step) else step
            except BaseException:
                sequences.keep(before)
                raise

    @torch.compiler.disable
    def _prepare(self, arguments: dict[str, Any], sequences: Sequences, cached: bool) -> Any:
        """Take pages and return the `Step`, or the output if a graph has run it."""
        pool, ids, embeddings = (
            self.pool,
            arguments.get("input_ids"),
            arguments.get("inputs_embeds"),
        )
        config = self._decoder.config
        experts = config._experts_implementation if self._has_experts else NAME
        if (config._attn_implementation, experts) != (NAME, NAME):
            raise ValueError("the attention and experts of a model on Glowplug cannot be changed")
        if fault := self._layers[0]._fault:
            raise ReloadError(fault)
        inputs = embeddings if ids is None else ids
        if not isinstance(inputs, Tensor) or inputs.ndim != 2 + (ids is None) or not inputs.numel():
            raise ValueError(
                "give input_ids as [batch, positions], or inputs_embeds, and not empty"
            )
        (rows, count), past = inputs.shape[:2], sequences.mask.shape[1]
        mask, positions = arguments.pop("attention_mask", None), arguments.get("position_ids")
        new = filled = _new_tokens(mask, sequences, rows, count)
        if positions is None:
            positions = torch.arange(past, past + count, device=inputs.device)[None]
            arguments["position_ids"] = positions
        elif mask is None and not cached and positions.ndim == 2 and not positions.is_meta:
            new = _packed_sequences(positions.expand(rows, -1))
        slots = sequences.extend(pool, new)
        if (
            ids is not None
            and new.shape[1] == 1
            and new.all()
            and self._replays(arguments, sequences)
        ):
            return self._capture().run(ids, positions, sequences, slots)
        pool.reserve(1)
        counts, tokens = new.sum(1), None
        if not filled.all():
            tokens = torch.from_numpy(np.flatnonzero(filled)).to(pool.device)
        data = describe(sequences, slots, counts).to(pool.device)
        return Step.of(data, len(slots), len(new), int(counts.max()), tokens)

    def _replays(self, arguments: dict[str, Any], sequences: Sequences) -> bool:
        config = self._decoder.config
        others = {name: getattr(config, name, None) for name in _EXTRA_OUTPUTS}
        others |= {name: value for name, value in arguments.items() if value is not None}
        return (
            arguments["input_ids"].shape[1] == 1
            and len(sequences.tables) <= max(self._sizes, default=0)
            and sequences.lengths.max() <= self._max_seq_len
            and self._suits_graphs
            and {n for n, v in others.items() if v is not None and v is not False}
            == {"input_ids", "position_ids"}
        )


class MoveWatcher(nn.Module):
    """As a decoder's last child, it frees the pages as soon as the model has moved."""

    def __init__(self, runner: PagedDecoder) -> None:
        super().__init__()
        self._runner = runner

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        _ = self._runner.pool
        return self


def _new_tokens(mask: Any, sequences: Sequences, rows: int, count: int) -> NDArray[np.bool_]:
    """Return which of the new positions hold tokens. The mask is read on the host."""
    past = sequences.mask.shape[1]
    if mask is None:
        return np.ones((rows, count), bool)
    if not isinstance(mask, Tensor) or mask.shape != (rows, past + count):
        found = list(mask.shape) if isinstance(mask, Tensor) else type(mask).__name__
        raise ValueError(
            f"attention_mask must be [{rows}, {past + count}], with the cached positions; paged "
            f"attention takes no other kind, and got {found}"
        )
    given = mask.bool().cpu().numpy()
    if past and len(sequences.mask) == rows and not np.array_equal(given[:, :past], sequences.mask):
        raise ValueError("attention_mask differs from the one that the cache was filled under")
    return given[:, past:]


def _packed_sequences(positions: Tensor) -> NDArray[np.bool_]:
    """Where positions do not run on, a new sequence starts. Return a mask with a row for each."""
    numbers = positions.cpu().numpy()
    starts = np.flatnonzero(np.diff(numbers, prepend=numbers[:, :1] - 2) != 1)
    lengths = np.diff(starts, append=numbers.size)
    return np.arange(lengths.max()) < lengths[:, None]
