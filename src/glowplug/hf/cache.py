"""The paged KV cache of one batch, as a transformers `Cache`."""

from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin, DynamicCache

from glowplug.hf.sequences import Sequences

# The name of the cache argument, in newer and in older transformers.
CACHE_ARGUMENTS = ("cache", "past_key_values")
# What transformers takes to mean that a cache has no maximum length.
_UNLIMITED = -1


class PagedLayer(CacheLayerMixin):
    """Applies transformers' cache operations to a batch's page tables.

    One `Sequences` serves all of a model's layers, so a cache has only one of these.
    """

    is_sliding = False
    supports_early_init = False

    def __init__(self) -> None:
        super().__init__()
        self.sequences = Sequences()

    @property
    def is_croppable(self) -> bool:  # type: ignore[override]
        return self.sequences.states is None or self.sequences.draft_start is not None

    def lazy_initialization(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError("this cache holds pages, which only a model on Glowplug can use")

    # Only transformers' own attention calls this. Ours writes to the pages itself.
    update = lazy_initialization

    def get_seq_length(self) -> int:
        return self.sequences.num_positions

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        """Return the length and the offset of the keys."""
        return self.get_seq_length() + query_length, 0

    def get_max_length(self) -> int:
        return _UNLIMITED

    get_max_cache_shape = get_max_length

    def reset(self) -> None:
        self.sequences.clear()

    def crop(self, tokens_to_remove: int) -> None:
        """Remove `-n` positions from the end. Older transformers pass `n`, the number to keep."""
        count = int(tokens_to_remove)
        if count > 0:
            self.sequences.truncate(count)
        else:
            self.sequences.truncate(max(0, self.get_seq_length() + count))

    def batch_select_indices(self, indices: Tensor) -> None:
        num_rows = self.sequences.num_rows
        if num_rows == 0:
            return
        # Indexing a tensor also resolves boolean masks and negative indices.
        rows = torch.arange(num_rows, device="cpu")[torch.as_tensor(indices).cpu()]
        self.sequences.select(rows.tolist())

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        rows = []
        for row in range(self.sequences.num_rows):
            rows += [row] * repeats
        self.sequences.select(rows)


class PagedCache(Cache):
    """A KV cache for a model on Glowplug, to pass wherever transformers takes a cache.

    It starts empty, and takes pages from the model that fills it. They go back to that model when
    the cache is reset or freed. A deep copy shares the pages until one of the two writes to them,
    so a common prefix is stored once. Once the model has been reloaded or has slept, a step on a
    filled cache raises `ValueError`, until the cache is reset.

    It keeps all pages of sliding-window layers, so `crop` can go back to any length. With
    recurrent layers, `crop` raises `ValueError`.
    """

    def __init__(self) -> None:
        super().__init__(layers=[PagedLayer()])


def paged_sequences_among(arguments: Iterable[Any]) -> list[Sequences]:
    """Return the sequences of each of a call's arguments that is a paged cache already."""
    found = []
    for argument in arguments:
        layers = getattr(argument, "layers", None) if isinstance(argument, Cache) else None
        if layers and isinstance(layers[0], PagedLayer):
            found.append(layers[0].sequences)
    return found


def sequences_of(cache: Any) -> Sequences:
    """Return the sequences that a cache holds.

    An empty `DynamicCache`, such as `generate` makes, is turned into a paged one in place.
    """
    layers = getattr(cache, "layers", None)
    if layers and isinstance(layers[0], PagedLayer):
        return layers[0].sequences
    if type(cache) is not DynamicCache or cache.offloading or cache.get_seq_length() > 0:
        raise ValueError(
            f"a model on Glowplug keeps its keys in pages, and cannot use this "
            f"{type(cache).__name__}; give a PagedCache or none, and no cache_implementation"
        )
    layer = PagedLayer()
    cache.layers = [layer]
    cache.layer_class_to_replicate = None
    return layer.sequences
