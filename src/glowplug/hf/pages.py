"""The memory of a model's cache: pools of KV pages and of state slots, with reference counts."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from glowplug._util.resources import spare_gpu_bytes
from glowplug.hf.transfers import upload
from glowplug.models.memory import cache_tensors, tensor_bytes
from glowplug.parallel.ranks import RankGroup

_GIB = 2**30
_ADVICE = "use fewer or shorter sequences, or drop caches that are no longer needed"
# In a pool with a window, this page holds zeros and belongs to nobody. A page table names it in
# the place of a freed page, since a kernel's first tile may start before the window does.
BLANK_PAGE = 0


class OutOfPagesError(RuntimeError):
    """The KV cache has no room for a step.

    Either `cache_tokens` or the device's memory is used up. The pages that the failed call had
    taken are free again, and a cache that it was given is as it was before the call.
    """


class LayerTensors:
    """One layer's part of a pool. The first dimension of each tensor counts the pool's entries.

    The layer holds this object. A lookup by layer index would give each compiled block a graph of
    its own.
    """

    tensors: tuple[Tensor, ...]

    def hold(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = tuple(tensors)

    def __getstate__(self) -> None:
        """Leave the tensors out of copies and pickles: a copied model makes its own pool."""


class LayerPages(LayerTensors):
    """One layer's pages: its keys and values, or the one tensor of latent attention.

    Attributes:
        k, v: `[num_pages, page_size, num_kv_heads, head_dim]`, if the layer has keys and values.
    """

    k: Tensor
    v: Tensor

    def hold(self, tensors: Sequence[Tensor]) -> None:
        super().hold(tensors)
        if len(tensors) == 2:
            self.k, self.v = tensors


class Pool:
    """Numbered entries of equal size. A number means the same tokens in all of the pool's layers.

    Args:
        specs: The spec of each layer.
        device: Where the entries are.
        limit: A fixed number of entries, or None for a pool that grows as needed.
        ranks: Those of a split model. Their pools have one size, and grow or run out together.

    Attributes:
        storage_id: An object that is replaced whenever the tensors are. CUDA graphs that were
            captured under another are stale.
    """

    _layer_type = LayerTensors
    # The first entries, which hold zeros and are never given out. No figure counts them.
    _num_blank = 0

    def __init__(
        self,
        specs: Sequence[Any],
        device: torch.device,
        limit: int | None,
        ranks: RankGroup | None = None,
    ) -> None:
        self.specs = tuple(specs)
        self.device = device
        self.limit = limit
        self.ranks = RankGroup(None) if ranks is None else ranks
        self.layers: list[Any] = [self._layer_type() for _ in specs]
        self.storage_id = object()
        # An entry is free if its count is 0.
        self._ref_counts = np.ones(self._num_blank, np.int64)
        # Some of the free entries. Only when these run out are the counts searched for more.
        self._known_free = np.zeros(0, np.int64)
        # Every rank is known to have this many free entries.
        self._free_on_all_ranks = 0
        # The garbage collector may release entries in any thread, even in the middle of `allocate`.
        # So a release changes nothing but the counts, and does that in one operation.
        self._lock = threading.RLock()

    @property
    def entry_bytes(self) -> int:
        """The memory that one entry takes, in all layers."""
        return sum(tensor_bytes(cache_tensors(spec, 1)) for spec in self.specs)

    @property
    def capacity(self) -> int:
        """The number of entries that have memory."""
        return len(self._ref_counts) - self._num_blank

    @property
    def used(self) -> int:
        """The number of entries that some sequence holds."""
        with self._lock:
            return int(np.count_nonzero(self._ref_counts)) - self._num_blank

    def reserve(self, count: int) -> None:
        """Grow to `count` entries. A pool with a limit grows straight to that limit."""
        old_capacity = self.capacity
        new_capacity = count if self.limit is None else self.limit
        if new_capacity <= old_capacity:
            return
        old_size, new_size = self._num_blank + old_capacity, self._num_blank + new_capacity
        self.storage_id = object()
        # One layer at a time, so that the old and the new pool are never both whole in memory.
        with torch.inference_mode(False), self._out_of_memory_together():
            for layer, spec in zip(self.layers, self.specs, strict=True):
                tensors = [self._new_tensor(*each) for each in cache_tensors(spec, new_size)]
                for index, tensor in enumerate(tensors):
                    if old_capacity > 0:
                        tensor[:old_size] = layer.tensors[index][:old_size]
                    elif self._num_blank > 0:
                        tensor[: self._num_blank].view(torch.uint8).zero_()
                layer.hold(tensors)
        with self._lock:
            # In place, so that no release is lost. Nothing holds a view of the counts.
            self._ref_counts.resize(new_size, refcheck=False)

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
        for layer in self.layers:
            vars(layer).clear()

    def _new_tensor(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=self.device)
        # Compiled blocks must not compile again when the pool grows.
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return tensor

    def make_room(self, wanted: int, needed: int = 1) -> None:
        """Grow to `wanted` entries, but beyond `needed` take at most half of the free memory."""
        if self.device.type == "cuda":
            affordable = spare_gpu_bytes(self.device) // 2 // self.entry_bytes
            wanted = min(wanted, self.capacity + affordable)
        self.reserve(max(min(self.ranks.gather(wanted)), needed))

    def make_room_on_all_ranks(self, count: int, at_most: int) -> None:
        """Call this before each step of a split model, so that `allocate` need not grow the pool.

        Ranks may differ in their free entries, since each collects its garbage in its own time.
        They exchange their needs only when the entries that all were known to have are used up.

        Args:
            count: The entries that this rank is about to take.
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
        """Return `count` free entries, each with one reference. The pool grows if it has to."""
        if count > len(self._known_free):
            needed = self.used + count
            if needed > self.capacity:
                self._grow(needed)
            with self._lock:
                self._known_free = np.flatnonzero(self._ref_counts == 0)
        entries = self._known_free[:count]
        self._known_free = self._known_free[count:]
        self.retain(entries)
        return entries

    def _describe_need(self, count: int) -> str:
        raise NotImplementedError

    def _grow(self, needed: int) -> None:
        need = self._describe_need(needed)
        if self.limit is not None and needed > self.limit:
            raise OutOfPagesError(f"{need} and has {self.limit}; raise cache_tokens, {_ADVICE}")
        try:
            self.make_room(wanted=2 * self.capacity, needed=needed)
        except torch.OutOfMemoryError as error:
            size_gib = needed * self.entry_bytes / _GIB
            place = self.device if self.ranks.size == 1 else "one of the ranks"
            raise OutOfPagesError(
                f"{need} ({size_gib:.1f} GiB), which {place} has no room for; {_ADVICE}"
            ) from error

    def retain(self, entries: ArrayLike) -> None:
        """Add a reference to each entry, once for each time that it is named."""
        with self._lock:
            np.add.at(self._ref_counts, np.asarray(entries), 1)

    def release(self, entries: ArrayLike) -> None:
        """Drop a reference to each entry. Those that have none left are free."""
        with self._lock:
            np.subtract.at(self._ref_counts, np.asarray(entries), 1)

    def ref_counts(self, entries: NDArray[np.integer]) -> NDArray[np.int64]:
        return self._ref_counts[entries]

    def must_be_copied(self, entries: NDArray[np.integer]) -> list[int]:
        """Return the indices of the writers that first need their own copy of their entry."""
        ref_counts = self.ref_counts(entries)
        indices = []
        holders_left: dict[int, int] = {}
        for index in np.flatnonzero(ref_counts > 1).tolist():
            entry = int(entries[index])
            # Once all others have their copies, the last holder may write to the original.
            if holders_left.setdefault(entry, int(ref_counts[index])) > 1:
                holders_left[entry] -= 1
                indices.append(index)
        return indices


class PagePool(Pool):
    """The pages of the attention layers that have one window, or none."""

    _layer_type = LayerPages

    def __init__(
        self,
        specs: Sequence[Any],
        device: torch.device,
        limit: int | None,
        ranks: RankGroup | None = None,
    ) -> None:
        self.page_size: int = specs[0].page_size
        self.window: int | None = specs[0].window
        self._num_blank = 0 if self.window is None else BLANK_PAGE + 1
        super().__init__(specs, device, limit, ranks)

    @property
    def page_bytes(self) -> int:
        """The memory that one page takes, in all of the pool's layers."""
        return self.entry_bytes

    def _describe_need(self, count: int) -> str:
        return f"the KV cache needs {count} pages of {self.page_size} tokens"

    def copy_page(self, source: int, destination: int) -> None:
        for layer in self.layers:
            for tensor in layer.tensors:
                tensor[destination] = tensor[source]


class StatePool(Pool):
    """The states of all recurrent layers. A sequence has one slot, however long it is."""

    def _describe_need(self, count: int) -> str:
        return f"the cache needs recurrent states for {count} sequences"

    def zero_slots(self, slots: NDArray[np.int64]) -> None:
        indices = upload(slots, self.device)
        for tensor in self._tensors():
            tensor.index_fill_(0, indices, 0)

    def copy_slots(self, sources: NDArray[np.int64], destinations: NDArray[np.int64]) -> None:
        source_indices, indices = upload(np.stack([sources, destinations]), self.device)
        for tensor in self._tensors():
            tensor.index_copy_(0, indices, tensor.index_select(0, source_indices))

    def _tensors(self) -> list[Tensor]:
        return [tensor for layer in self.layers for tensor in layer.tensors]
