"""A model's KV pages, and which of them each sequence of a batch holds."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from glowplug._util.resources import spare_gpu_bytes
from glowplug.formats.base import ceil_div
from glowplug.ops import AttentionSpec


class OutOfPagesError(RuntimeError):
    """The KV cache has no room for a step. The cache is as it was before that step."""


class LayerPages:
    """One layer's keys and values. The layer holds this, so that compiled blocks need no index."""

    k: Tensor
    v: Tensor

    def __getstate__(self) -> None:
        """A copy of a model makes a pool of its own."""


class PagePool:
    """A page has the same number in every layer. Without a `limit`, the pool grows as needed.

    stamp: changes whenever the tensors do.
    """

    def __init__(
        self, specs: Sequence[AttentionSpec], device: torch.device, limit: int | None
    ) -> None:
        self.specs, self.device, self.limit = tuple(specs), device, limit
        self.page_size = specs[0].page_size
        self.layers = [LayerPages() for _ in specs]
        self.stamp = object()
        self._holders: list[int] = []
        self._free: list[int] = []
        # The garbage collector may release pages in any thread, and in the middle of `take`.
        self._lock = threading.RLock()

    @property
    def page_bytes(self) -> int:
        sizes = (s.num_kv_heads * s.head_dim * (s.kv_dtype or s.dtype).itemsize for s in self.specs)
        return 2 * self.page_size * sum(sizes)

    @property
    def used(self) -> int:
        return len(self._holders) - len(self._free)

    def reserve(self, pages: int) -> None:
        """Grow to `pages`, or to the limit if there is one. Each layer moves in its turn."""
        pages, old = self.limit or pages, len(self._holders)
        if pages <= old:
            return
        self.stamp = object()
        with torch.inference_mode(False):
            for layer, spec in zip(self.layers, self.specs, strict=True):
                shape = pages, self.page_size, spec.num_kv_heads, spec.head_dim
                k, v = (torch.empty(shape, dtype=spec.kv_dtype, device=self.device) for _ in "kv")
                if old:
                    k[:old], v[:old] = layer.k[:old], layer.v[:old]
                for tensor in k, v:
                    torch._dynamo.maybe_mark_dynamic(tensor, 0)
                layer.k, layer.v = k, v
        with self._lock:
            self._holders += [0] * (pages - old)
            self._free[:0] = reversed(range(old, pages))

    def take(self, count: int) -> list[int]:
        needed = self.used + count
        need = f"{needed} pages of {self.page_size} tokens"
        advice = "use fewer or shorter sequences, or drop caches that are no longer needed"
        if self.limit is not None and needed > self.limit:
            raise OutOfPagesError(
                f"the KV cache needs {need} and has {self.limit}; raise cache_tokens, {advice}"
            )
        if needed > len(self._holders):
            try:
                self.make_room(2 * len(self._holders), needed)
            except torch.OutOfMemoryError as error:
                size = f"{needed * self.page_bytes / 2**30:.1f} GiB"
                raise OutOfPagesError(
                    f"the KV cache needs {need} ({size}), which {self.device} has no room for; "
                    f"{advice}"
                ) from error
        with self._lock:
            pages = [self._free.pop() for _ in range(count)]
            self.hold(pages, 1)
        return pages

    def make_room(self, wanted: int, needed: int = 1) -> None:
        """Grow to `wanted` pages, but beyond `needed` take at most half of the free memory."""
        if self.device.type == "cuda":
            spare = spare_gpu_bytes(self.device) // 2 // self.page_bytes
            wanted = min(wanted, len(self._holders) + spare)
        self.reserve(max(wanted, needed))

    def hold(self, pages: Sequence[int], change: int) -> None:
        with self._lock:
            for page in pages:
                self._holders[page] += change
                if not self._holders[page]:
                    self._free.append(page)

    def holders(self, page: int) -> int:
        return self._holders[page]

    def copy(self, source: int, destination: int) -> None:
        for tensor in (tensor for layer in self.layers for tensor in (layer.k, layer.v)):
            tensor[destination] = tensor[source]


class Sequences:
    """One batch. Padding takes no slot, and rows that began alike share their pages.

    mask: `[rows, positions]`, true where a position holds a token.
    """

    pool: PagePool | None = None

    def __init__(self) -> None:
        self.tables: list[list[int]] = []
        self.mask: NDArray[np.bool_] = np.zeros((0, 0), bool)
        self.lengths: NDArray[np.int64] = np.zeros(0, np.int64)

    def extend(self, pool: PagePool, new: NDArray[np.bool_]) -> NDArray[np.int64]:
        """Add positions to each row, and return the slots of those that hold tokens."""
        if not self.mask.size:
            self.clear()
            self.pool, self.tables = pool, [[] for _ in new]
            self.mask, self.lengths = new[:, :0], np.zeros(len(new), np.int64)
        if pool is not self.pool:
            raise ValueError("the cache was filled by another model, or before this one was moved")
        if len(new) != len(self.tables):
            raise ValueError(
                f"the cache holds {len(self.tables)} rows, and the input has {len(new)}"
            )
        size, starts, ends = pool.page_size, self.lengths.tolist(), self.lengths + new.sum(1)
        rows = list(zip(self.tables, starts, ends.tolist(), strict=True))
        # A row that writes into a page which another still holds needs a copy of its own.
        copiers, leaving = [], dict[int, int]()
        for table, start, end in rows:
            if (
                start % size
                and end > start
                and pool.holders(table[-1]) - leaving.get(table[-1], 0) > 1
            ):
                leaving[table[-1]] = leaving.get(table[-1], 0) + 1
                copiers.append(table)
        counts = [ceil_div(end, size) - len(table) for table, _, end in rows]
        fresh = iter(pool.take(len(copiers) + sum(counts)))
        for table in copiers:
            shared, table[-1] = table[-1], next(fresh)
            pool.copy(shared, table[-1])
            pool.hold([shared], -1)
        slots = []
        for (table, start, end), count in zip(rows, counts, strict=True):
            table += [next(fresh) for _ in range(count)]
            positions, pages = np.arange(start, end), np.array(table[start // size :], np.int64)
            slots.append(pages[positions // size - start // size] * size + positions % size)
        self.mask, self.lengths = np.concatenate([self.mask, new], 1), ends
        return np.concatenate(slots)

    def select(self, rows: Sequence[int]) -> None:
        """Keep `rows`, which may repeat."""
        if self.pool is None:
            return
        old, self.tables = self.tables, [list(self.tables[row]) for row in rows]
        for tables, change in (self.tables, 1), (old, -1):
            self.pool.hold([page for table in tables for page in table], change)
        self.mask, self.lengths = self.mask[list(rows)], self.lengths[list(rows)]

    def keep(self, positions: int) -> None:
        """Drop all but the first `positions`."""
        if self.pool is None:
            return
        self.mask = self.mask[:, :positions]
        self.lengths = self.mask.sum(1)
        for table, length in zip(self.tables, self.lengths.tolist(), strict=True):
            count = ceil_div(length, self.pool.page_size)
            self.pool.hold(table[count:], -1)
            del table[count:]

    def clear(self) -> None:
        self.select([])
        self.pool, self.mask = None, self.mask[:0, :0]

    def __deepcopy__(self, memo: dict[int, Any]) -> "Sequences":
        twin = Sequences()
        if self.pool is not None:
            twin.pool, twin.mask, twin.lengths = self.pool, self.mask, self.lengths
            twin.tables = [list(table) for table in self.tables]
            self.pool.hold([page for table in self.tables for page in table], 1)
        return twin

    def __del__(self) -> None:
        if self.pool is not None:
            self.pool.hold([page for table in self.tables for page in table], -1)
