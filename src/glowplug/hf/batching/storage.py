"""Fit the pages of a decoder's layers into a cache that has keys and values of one shape.

transformers' cache has two *planes* for each of its layers, with a row for each slot. An ordinary
layer's keys and values fill two of them. A latent layer fills one. The tensors of narrower layers,
as Gemma 4 has, share a plane: each takes a part of every page.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from glowplug._util.checks import MAX_COUNT
from glowplug._util.integers import ceil_div
from glowplug.hf.pages import LayerPages
from glowplug.models.memory import cache_tensors


class _Place(NamedTuple):
    """Where one tensor of a layer is: its plane, and its first element within each page."""

    plane: int
    offset: int
    page_shape: tuple[int, ...]


class StoragePlan:
    """Says what to ask of transformers, and where each layer's pages then are.

    Attributes:
        num_layers, num_kv_heads, head_dim: The shape of the cache for transformers to make.
    """

    def __init__(self, specs: Sequence[Any]) -> None:
        if len({spec.kv_dtype for spec in specs}) > 1:
            raise ValueError("continuous batching needs the same KV dtype in all layers")
        self._dtype = specs[0].kv_dtype
        self._page_size: int = specs[0].page_size
        page_shapes = [[shape[1:] for shape, _ in cache_tensors(spec, 1)] for spec in specs]
        widest = max((shape for shapes in page_shapes for shape in shapes), key=math.prod)
        self._page_elements = math.prod(widest)
        self.head_dim: int = widest[-1]
        self.num_kv_heads: int = self._page_elements // (self._page_size * self.head_dim)

        # The elements of a page that are taken, in each plane.
        self._taken: list[int] = []
        self._places = [[self._place(shape) for shape in shapes] for shapes in page_shapes]
        self.num_layers = ceil_div(len(self._taken), 2)

    def _place(self, page_shape: tuple[int, ...]) -> _Place:
        """Take room in the first plane that has enough."""
        size = math.prod(page_shape)
        with_room = (
            i for i, taken in enumerate(self._taken) if taken + size <= self._page_elements
        )
        plane = next(with_room, len(self._taken))
        if plane == len(self._taken):
            self._taken.append(0)
        offset = self._taken[plane]
        self._taken[plane] += size
        return _Place(plane, offset, page_shape)

    @property
    def token_bytes(self) -> int:
        """The memory of one slot, in all planes."""
        return int(2 * self.num_layers * self.num_kv_heads * self.head_dim * self._dtype.itemsize)

    def view_as_pages(self, planes: Sequence[Tensor]) -> list[LayerPages]:
        """Return each layer's pages, given the keys and then the values of each cache layer."""
        pages = [plane.view(self._dtype).view(-1, self._page_elements) for plane in planes]
        if max(map(len, pages)) * self._page_size > MAX_COUNT:
            raise ValueError("the KV cache has more than 2**31 slots; lower num_blocks")
        layers = []
        for places in self._places:
            # The planes may be views of one tensor that start in different places.
            num_pages = min(len(pages[place.plane]) for place in places)
            layers.append(LayerPages())
            layers[-1].hold(
                [
                    pages[plane][:num_pages].narrow(1, offset, math.prod(shape)).unflatten(1, shape)
                    for plane, offset, shape in places
                ]
            )
        return layers
