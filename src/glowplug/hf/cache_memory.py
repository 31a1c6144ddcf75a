"""All the pools of one decoder: its layers are sorted into them by what they keep."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from glowplug._util.integers import ceil_div
from glowplug.hf.pages import LayerPages, PagePool, Pool, StatePool
from glowplug.layers.base import Layer
from glowplug.models.memory import is_paged, is_recurrent, pages_in_window
from glowplug.parallel.ranks import RankGroup


def layers_with_a_cache(decoder: nn.Module) -> list[Layer[Any]]:
    """Return the decoder's paged and recurrent layers, in order."""
    layers = [module for module in decoder.modules() if isinstance(module, Layer)]
    return [layer for layer in layers if is_paged(layer.spec) or is_recurrent(layer.spec)]


class CacheMemory:
    """A page pool for each window that the layers have, and one pool for recurrent states.

    Layers with a window free their pages sooner than others, so they cannot share page numbers.

    Args:
        specs: The spec of each paged or recurrent layer. At least one is paged.
        cache_tokens: The fixed size of each page pool, or None for pools that grow.

    Attributes:
        pools: In descending order of their windows, so that of full attention is the first.
        states: None for a decoder without recurrent layers.
        is_closed: The model has slept, and so given up this memory for good.
    """

    def __init__(
        self,
        specs: Sequence[Any],
        device: torch.device,
        cache_tokens: int | None = None,
        ranks: RankGroup | None = None,
    ) -> None:
        self.specs = tuple(specs)
        self.device = device
        self.ranks = RankGroup(None) if ranks is None else ranks
        self.is_closed = False

        paged = [spec for spec in specs if is_paged(spec)]
        self.page_size: int = paged[0].page_size
        limit = None if cache_tokens is None else ceil_div(cache_tokens, self.page_size)
        windows = {spec.window for spec in paged}
        self.pools = [
            PagePool([spec for spec in paged if spec.window == window], device, limit, ranks)
            for window in sorted(windows, key=lambda window: window or float("inf"), reverse=True)
        ]
        recurrent = [spec for spec in specs if is_recurrent(spec)]
        self.states = StatePool(recurrent, device, None, ranks) if recurrent else None
        self.all_pools: list[Pool] = [*self.pools, *([self.states] if self.states else [])]

    def give_to(self, layers: Sequence[Layer[Any]]) -> None:
        """Give each of the layers, whose specs these are, its part of its pool."""
        pages = self.pages_by_layer(layers)
        states = iter(self.states.layers if self.states else ())
        for layer in layers:
            # These are no buffers, so state dicts and moves leave them alone.
            if layer in pages:
                vars(layer)["pages"] = pages[layer]
            else:
                vars(layer)["states"] = next(states)

    def pages_by_layer(self, layers: Sequence[Layer[Any]]) -> dict[Layer[Any], LayerPages]:
        parts = {pool.window: iter(pool.layers) for pool in self.pools}
        paged = [layer for layer in layers if is_paged(layer.spec)]
        return {layer: next(parts[layer.spec.window]) for layer in paged}

    def storage_ids(self) -> list[object]:
        """CUDA graphs that were captured under other ids are stale."""
        return [pool.storage_id for pool in self.all_pools]

    def make_room(self, max_seq_len: int, num_rows: int, max_tokens: int) -> None:
        """Grow for one long sequence, or `num_rows` short ones, as far as free memory allows.

        max_tokens: The most tokens in a step. A windowed layer holds them all while it runs.
        """
        for pool in self.pools:
            num_pages = ceil_div(max_seq_len, self.page_size)
            if pool.window is not None:
                in_windows = num_rows * pages_in_window(pool.window, self.page_size)
                num_pages = min(num_pages, in_windows + ceil_div(max_tokens, self.page_size))
            pool.make_room(num_pages)
        if self.states is not None:
            self.states.make_room(num_rows)

    def close(self) -> None:
        """Free the memory, although caches may still hold the pools."""
        self.is_closed = True
        for pool in self.all_pools:
            pool.close()
