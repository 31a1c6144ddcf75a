"""The memory of a model's KV cache: a pool of pages with reference counts."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from glowplug._util.resources import spare_gpu_bytes
from glowplug.ops import AttentionSpec
from glowplug.parallel.ranks import RankGroup

_GIB = 2**30
_ADVICE = "use fewer or shorter sequences, or drop caches that are no longer needed"


class OutOfPagesError(RuntimeError):
    """The KV cache has no room for a step.

    Either `cache_tokens` or the device's memory is used up. The pages that the failed call had
    taken are free again, and a cache that it was given is as it was before the call.
    """


class LayerPages:
    """One layer's keys and values: `[num_pages, page_size, num_kv_heads, head_dim]` each.

    The attention layer holds this object. A lookup by layer index would give each compiled block
    a graph of its own.
    """

    k: Tensor
    v: Tensor

    def __getstate__(self) -> None:
        """Leave the tensors out of copies and pickles: a copied model makes its own pool."""


class PagePool:
    """The KV pages of all attention layers. A page number means the same tokens in every layer.

    Args:
        specs: The spec of each attention layer.
        device: Where the pages are.
        limit: A fixed number of pages, or None for a pool that grows as needed.
        ranks: Those of a split model. Their pools have one size, and grow or run out together.

    Attributes:
        storage_id: An object that is replaced whenever the tensors are. CUDA graphs that were
            captured under another are stale.
        is_closed: The model has slept, and so given up this pool's memory for good.
    """

    def __init__(
        self,
        specs: Sequence[AttentionSpec],
        device: torch.device,
        limit: int | None,
        ranks: RankGroup | None = None,
    ) -> None:
        self.specs = tuple(specs)
        self.device = device
        self.limit = limit
        self.ranks = RankGroup(None) if ranks is None else ranks
        self.page_size = specs[0].page_size
        self.layers = [LayerPages() for _ in specs]
        self.storage_id = object()
        self.is_closed = False
        # A page is free if its count is 0.
        self._ref_counts = np.zeros(0, np.int64)
        # Some of the free pages. Only when these run out are the counts searched for more.
        self._known_free_pages = np.zeros(0, np.int64)
        # Every rank is known to have this many free pages.
        self._free_on_all_ranks = 0
        # The garbage collector may release pages in any thread, even in the middle of `allocate`.
        # So a release changes nothing but the counts, and does that in one operation.
        self._lock = threading.RLock()

    @property
    def page_bytes(self) -> int:
        """The memory that one page takes: keys and values, in all layers."""
        key_bytes_per_token = 0
        for spec in self.specs:
            dtype = spec.kv_dtype or spec.dtype
            key_bytes_per_token += spec.num_kv_heads * spec.head_dim * dtype.itemsize
        return 2 * key_bytes_per_token * self.page_size

    @property
    def capacity(self) -> int:
        """The number of pages that have memory."""
        return len(self._ref_counts)

    @property
    def used(self) -> int:
        """The number of pages that some sequence holds."""
        with self._lock:
            return int(np.count_nonzero(self._ref_counts))

    def reserve(self, num_pages: int) -> None:
        """Grow to `num_pages`. A pool with a limit grows straight to that limit."""
        old_capacity = self.capacity
        new_capacity = num_pages if self.limit is None else self.limit
        if new_capacity <= old_capacity:
            return
        self.storage_id = object()
        # One layer at a time, so that the old and the new pool are never both whole in memory.
        with torch.inference_mode(False), self._out_of_memory_together():
            for layer, spec in zip(self.layers, self.specs, strict=True):
                k = self._new_tensor(spec, new_capacity)
                v = self._new_tensor(spec, new_capacity)
                if old_capacity > 0:
                    k[:old_capacity] = layer.k[:old_capacity]
                    v[:old_capacity] = layer.v[:old_capacity]
                layer.k, layer.v = k, v
        with self._lock:
            # In place, so that no release is lost. Nothing holds a view of the counts.
            self._ref_counts.resize(new_capacity, refcheck=False)

    @contextmanager
    def _out_of_memory_together(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            self.ranks.gather(True)
            raise
        for rank, has_failed in enumerate(self.ranks.gather(None)):
            if has_failed:
                raise torch.OutOfMemoryError(f"rank {rank} has no memory for its KV cache")

    def close(self) -> None:
        """Free the memory, although caches may still hold the pool."""
        self.is_closed = True
        for layer in self.layers:
            vars(layer).clear()

    def _new_tensor(self, spec: AttentionSpec, num_pages: int) -> Tensor:
        shape = (num_pages, self.page_size, spec.num_kv_heads, spec.head_dim)
        tensor = torch.empty(shape, dtype=spec.kv_dtype, device=self.device)
        # Compiled blocks must not compile again when the pool grows.
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return tensor

    def make_room(self, wanted: int, needed: int = 1) -> None:
        """Grow to `wanted` pages, but beyond `needed` take at most half of the free memory."""
        if self.device.type == "cuda":
            affordable = spare_gpu_bytes(self.device) // 2 // self.page_bytes
            wanted = min(wanted, self.capacity + affordable)
        self.reserve(max(min(self.ranks.gather(wanted)), needed))

    def make_room_on_all_ranks(self, count: int, at_most: int) -> None:
        """Call this before each step of a split model, so that `allocate` need not grow the pool.

        Ranks may differ in their free pages, since each collects its garbage in its own time. They
        exchange their needs only when the pages that all were known to have are used up.

        Args:
            count: The pages that this rank is about to take.
            at_most: A bound on `count` that is the same on all ranks.
        """
        if at_most <= self._free_on_all_ranks:
            self._free_on_all_ranks -= at_most
            return
        needed = max(self.ranks.gather(self.used + count))
        if needed > self.capacity:
            self._grow(needed)
        self._free_on_all_ranks = self.capacity - needed

    def allocate(self, count: int) -> NDArray[np.int64]:
        """Return `count` free pages, each with one reference. The pool grows if it has to."""
        if count > len(self._known_free_pages):
            needed = self.used + count
            if needed > self.capacity:
                self._grow(needed)
            with self._lock:
                self._known_free_pages = np.flatnonzero(self._ref_counts == 0)
        pages = self._known_free_pages[:count]
        self._known_free_pages = self._known_free_pages[count:]
        self.retain(pages)
        return pages

    def _grow(self, needed: int) -> None:
        need = f"the KV cache needs {needed} pages of {self.page_size} tokens"
        if self.limit is not None and needed > self.limit:
            raise OutOfPagesError(f"{need} and has {self.limit}; raise cache_tokens, {_ADVICE}")
        try:
            self.make_room(wanted=2 * self.capacity, needed=needed)
        except torch.OutOfMemoryError as error:
            size_gib = needed * self.page_bytes / _GIB
            place = self.device if self.ranks.size == 1 else "one of the ranks"
            raise OutOfPagesError(
                f"{need} ({size_gib:.1f} GiB), which {place} has no room for; {_ADVICE}"
            ) from error

    def retain(self, pages: ArrayLike) -> None:
        """Add a reference to each page, once for each time that it is named."""
        with self._lock:
            np.add.at(self._ref_counts, np.asarray(pages), 1)

    def release(self, pages: ArrayLike) -> None:
        """Drop a reference to each page. Those that have none left are free."""
        with self._lock:
            np.subtract.at(self._ref_counts, np.asarray(pages), 1)

    def ref_counts(self, pages: NDArray[np.integer]) -> NDArray[np.int64]:
        return self._ref_counts[pages]

    def copy_page(self, source: int, destination: int) -> None:
        for layer in self.layers:
            layer.k[destination] = layer.k[source]
            layer.v[destination] = layer.v[source]
