"""A batch's pages, as a transformers `Cache`."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin, DynamicCache

from glowplug.hf.pages import Sequences


class PagedLayer(CacheLayerMixin):
    """All layers share one set of pages, so a cache has just one of these."""

    is_sliding = False
    is_croppable = True
    supports_early_init = False

    def __init__(self) -> None:
        super().__init__()
        self.sequences = Sequences()

    def lazy_initialization(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError("this cache holds pages, which only a model on Glowplug can use")

    update = lazy_initialization

    def get_seq_length(self) -> int:
        return self.sequences.mask.shape[1]

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_max_length(self) -> int:
        return -1

    get_max_cache_shape = get_max_length

    def reset(self) -> None:
        self.sequences.clear()

    def crop(self, tokens_to_remove: int) -> None:
        """A negative number is removed. A positive one is kept, as older transformers mean it."""
        count = int(tokens_to_remove)
        self.sequences.keep(count if count > 0 else max(0, self.get_seq_length() + count))

    def batch_select_indices(self, indices: Tensor) -> None:
        rows = torch.arange(len(self.sequences.tables), device="cpu")
        if len(rows):
            self.sequences.select(rows[torch.as_tensor(indices).cpu()].tolist())

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        rows = range(len(self.sequences.tables))
        self.sequences.select([row for row in rows for _ in range(repeats)])


class PagedCache(Cache):
    """Holds pages of the model that fills it, until it is reset or freed. Copies share pages."""

    def __init__(self) -> None:
        super().__init__(layers=[PagedLayer()])


def sequences_of(cache: Any) -> Sequences:
    """An empty `DynamicCache`, such as `generate` makes, becomes a paged one in place."""
    layers = getattr(cache, "layers", None)
    if layers and isinstance(layers[0], PagedLayer):
        return layers[0].sequences
    if type(cache) is not DynamicCache or cache.offloading or cache.get_seq_length():
        raise ValueError(
            f"a model on Glowplug keeps its keys in pages, and cannot use this "
            f"{type(cache).__name__}; give a PagedCache or none, and no cache_implementation"
        )
    cache.layers, cache.layer_class_to_replicate = [layer := PagedLayer()], None
    return layer.sequences
