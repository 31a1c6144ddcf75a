"""What a decoder keeps on the device between steps: its KV pages and its CUDA graphs."""

import logging
import weakref
from typing import Any

from torch import Tensor, nn

from glowplug._util.integers import ceil_div
from glowplug.errors import ReloadError
from glowplug.hf import graphs
from glowplug.hf.pages import PagePool
from glowplug.hf.sequences import Sequences
from glowplug.hf.step import Step
from glowplug.hf.structure import IMPLEMENTATION
from glowplug.layers import MoE, PagedAttention
from glowplug.layers.base import Layer
from glowplug.models.shapes import Settings

logger = logging.getLogger(__name__)

# Options, in a call or in the config, that ask for outputs which the graphs do not have.
_EXTRA_OUTPUTS = ("output_hidden_states", "output_attentions", "output_router_logits")
_NO_EXTRA_OUTPUTS = dict.fromkeys(_EXTRA_OUTPUTS, False)
_GRAPH_INPUTS = ("input_ids", "position_ids")


class DecoderState:
    """Keeps a decoder's page pool and decode graphs valid when it is moved, cast or reloaded.

    It has no lock of its own: `PagedDecoder` holds one during steps and captures.
    """

    def __init__(self, decoder: nn.Module, settings: Settings, cache_tokens: int | None) -> None:
        # Weak, so that a deleted model frees its memory at once.
        self._decoder_ref = weakref.ref(decoder)
        self.settings = settings
        self.cache_tokens = cache_tokens

        # `_refresh` sets these.
        self._pool: PagePool | None = None
        self._attention_layers: list[PagedAttention] = []
        self._has_experts = False
        self._can_capture = False
        self._seen_rebind_count = -1

        # `enable_graphs` sets these.
        self._graphs: graphs.DecodeGraphs | None = None
        self._capture_sizes: tuple[int, ...] = ()
        self._max_seq_len = 0

    @property
    def decoder(self) -> Any:
        decoder = self._decoder_ref()
        if decoder is None:
            raise ReferenceError("the model has been deleted")
        return decoder

    def current_pool(self) -> PagePool:
        """Return the page pool, which is a new one if the model has moved or been cast."""
        if self._pool is None or self._seen_rebind_count != Layer.rebind_count:
            return self._refresh()
        return self._pool

    def _refresh(self) -> PagePool:
        """Look at the decoder's layers again, and drop whatever no longer fits them."""
        modules = list(self.decoder.modules())
        layers = [module for module in modules if isinstance(module, PagedAttention)]
        self._attention_layers = layers
        specs = tuple(layer.spec for layer in layers)
        device = layers[0].device

        pool = self._pool
        if pool is None or pool.specs != specs or pool.device != device:
            limit = None
            if self.cache_tokens is not None:
                limit = ceil_div(self.cache_tokens, specs[0].page_size)
            pool = self._pool = PagePool(specs, device, limit)
            for layer, pages in zip(layers, pool.layers, strict=True):
                # For `hf/attention.py`. It is no buffer, so state dicts and moves leave it alone.
                vars(layer)["pages"] = pages

        self._can_capture = graphs.can_capture(self.decoder, device)
        self._has_experts = any(isinstance(module, MoE) for module in modules)
        self._seen_rebind_count = Layer.rebind_count
        captured = self._graphs
        if captured is not None and (captured.is_stale(pool) or captured.layers_have_moved()):
            self._graphs = None
        return pool

    def check_can_run(self) -> None:
        """Raise if the model is in no state to run a step. Call `current_pool` first."""
        config = self.decoder.config
        attention_changed = config._attn_implementation != IMPLEMENTATION
        experts_changed = self._has_experts and config._experts_implementation != IMPLEMENTATION
        if attention_changed or experts_changed:
            raise ValueError("the attention and experts of a model on Glowplug cannot be changed")
        # A replay calls no layer, so none could report a reload that failed midway.
        reload_error = self._attention_layers[0].reload_error
        if reload_error:
            raise ReloadError(reload_error)

    def run_eagerly(self, step: Step, **arguments: Any) -> Any:
        """Call the decoder's own `forward`, which hands `step` down to each attention module."""
        decoder = self.decoder
        return type(decoder).forward(
            decoder, **arguments, use_cache=False, return_dict=True, glowplug_step=step
        )

    def enable_graphs(self, capture_sizes: tuple[int, ...], max_seq_len: int) -> None:
        """Capture a graph for each batch size, unless the decoder cannot be captured."""
        pool = self.current_pool()
        if not capture_sizes or not self._can_capture:
            return
        # Growing later would move the pages, and the graphs would have to be captured again.
        pool.make_room(ceil_div(max_seq_len, pool.page_size))
        if capture_sizes != self._capture_sizes or max_seq_len != self._max_seq_len:
            self._graphs = None
            self._capture_sizes = capture_sizes
            self._max_seq_len = max_seq_len
        try:
            self.current_graphs()
        except BaseException:
            # Later steps run eagerly, and do not try again.
            self._capture_sizes = ()
            raise
        logger.debug("Decode steps have CUDA graphs for batch sizes %s", capture_sizes)

    def current_graphs(self) -> graphs.DecodeGraphs:
        """Return the graphs, captured again if a tensor that they point to has moved."""
        pool = self.current_pool()
        if self._graphs is None or self._graphs.is_stale(pool):
            # Free the old graphs' memory before the new ones take theirs.
            self._graphs = None
            self._graphs = graphs.DecodeGraphs(
                self.decoder,
                self._decode,
                pool,
                batch_sizes=self._capture_sizes,
                max_seq_len=self._max_seq_len,
            )
        return self._graphs

    def _decode(self, input_ids: Tensor, position_ids: Tensor, step: Step) -> Any:
        return self.run_eagerly(
            step, input_ids=input_ids, position_ids=position_ids, **_NO_EXTRA_OUTPUTS
        )

    def can_replay(self, arguments: dict[str, Any], sequences: Sequences) -> bool:
        """Whether a graph covers a decode step with these arguments of `forward`."""
        if not self._can_capture or len(sequences.tables) > max(self._capture_sizes, default=0):
            return False
        if sequences.lengths.max() > self._max_seq_len:
            return False
        for name, value in arguments.items():
            if name not in _GRAPH_INPUTS and value is not None and value is not False:
                return False
        # Where the call does not say, the config decides.
        config = self.decoder.config
        for name in _EXTRA_OUTPUTS:
            if arguments.get(name) is None and getattr(config, name, None) not in (None, False):
                return False
        return True
