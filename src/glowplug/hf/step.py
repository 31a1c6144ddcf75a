"""The metadata that paged and recurrent layers need for one forward pass of the decoder."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from glowplug.hf.cache_memory import CacheMemory
from glowplug.hf.drafts import DraftTokens
from glowplug.hf.page_table import Counts, PageTable
from glowplug.hf.pages import LayerPages
from glowplug.hf.sequences import Sequences
from glowplug.hf.transfers import upload, upload_into

# A layer skips a token that has this slot, and a row that has it as its state slot.
NO_SLOT = -1


@dataclass(frozen=True)
class Step:
    """The arguments of paged and recurrent layers that are the same for many of them.

    Attributes:
        slots, page_table: Those of the first page pool. A layer takes `slots_of` and
            `page_table_of`, since each window has a pool of its own.
        token_indices: Where the tokens lie in the flattened `[batch, positions]` input, or None
            if it has no padding.
        holds_whole_sequences: It is known that no sequence had tokens before this step.
        pages: Each layer's pages, if they are not in the model's own pools.
        window_slots, window_page_tables: Those of the other pools, by their window.
        state_slots: int32 `[sequences]`: where each has its recurrent states, which the step
            updates in place. They are zeros for a new sequence. None without recurrent layers.
        query_lens: The number of new tokens of each sequence, on the host. None in a graph.
        drafts: If set, recurrent layers are called through it, and not directly.
        lookahead: int32 `[tokens]`: how many later tokens each one sees, as within an image. None
            if attention is causal.
    """

    slots: Tensor
    seq_lens: Tensor
    cu_seqlens_q: Tensor
    page_table: Tensor
    max_query_len: int
    token_indices: Tensor | None = None
    holds_whole_sequences: bool = False
    pages: Mapping[Any, LayerPages] | None = None
    window_slots: Mapping[int | None, Tensor] = field(default_factory=dict)
    window_page_tables: Mapping[int | None, Tensor] = field(default_factory=dict)
    state_slots: Tensor | None = None
    query_lens: tuple[int, ...] | None = None
    drafts: DraftTokens | None = None
    lookahead: Tensor | None = None

    def pages_of(self, layer: Any) -> LayerPages:
        """Return the pages that the layer's slots and page table point into."""
        pages: LayerPages = layer.pages if self.pages is None else self.pages[layer]
        return pages

    def slots_of(self, layer: Any) -> Tensor:
        """Return where the layer writes each new token."""
        return self.window_slots.get(layer.spec.window, self.slots)

    def page_table_of(self, layer: Any) -> Tensor:
        return self.window_page_tables.get(layer.spec.window, self.page_table)

    def states_of(self, layer: Any) -> tuple[Tensor, ...]:
        """Return the tensors of a recurrent layer that `state_slots` points into."""
        tensors: tuple[Tensor, ...] = layer.states.tensors
        return tensors


def _paging_fields(
    memory: CacheMemory, slots: Sequence[Tensor], page_tables: Sequence[Tensor]
) -> dict[str, Any]:
    """Return the fields of a `Step` that hold the slots and the page table of each pool."""
    windows = [pool.window for pool in memory.pools[1:]]
    return {
        "slots": slots[0],
        "page_table": page_tables[0],
        "window_slots": dict(zip(windows, slots[1:], strict=True)),
        "window_page_tables": dict(zip(windows, page_tables[1:], strict=True)),
    }


class DevicePageTable:
    """A page table that stays on the device, and is sent only the entries that change.

    It compares each batch with a host copy of what the device holds. So it does not matter why an
    entry has changed, or whether the last step was of the same batch.
    """

    def __init__(self, num_rows: int, width: int, device: torch.device) -> None:
        # A tensor that is made in inference mode could not be updated outside it.
        with torch.inference_mode(False):
            self.tensor = torch.zeros(num_rows, width, dtype=torch.int32, device=device)
        self._on_device = np.zeros((num_rows, width), np.int32)
        self._last_entries: object = None

    def update(self, table: PageTable, lengths: Counts) -> None:
        """Put the batch's table in the top left corner. The rest keeps pages of earlier steps."""
        if table.entries is self._last_entries:
            return
        self._last_entries = None
        wanted = table.in_use(lengths)
        num_rows, width = wanted.shape
        differences = np.flatnonzero(self._on_device[:num_rows, :width] != wanted)
        if len(differences) > 0:
            rows, columns = np.divmod(differences, width)
            pages = wanted[rows, columns]
            flat_indices = rows * self._on_device.shape[1] + columns
            changes = upload(np.array([flat_indices, pages], np.int32), self.tensor.device)
            self.tensor.view(-1).index_put_((changes[0],), changes[1])
            self._on_device[rows, columns] = pages
        self._last_entries = table.entries


class DevicePageTables:
    """A `DevicePageTable` for each page pool of a decoder."""

    def __init__(self, memory: CacheMemory, num_rows: int, width: int) -> None:
        self._tables = [DevicePageTable(num_rows, width, memory.device) for _ in memory.pools]
        self.shape = num_rows, width
        self.tensors = [table.tensor for table in self._tables]

    def update(self, sequences: Sequences) -> None:
        for index, table in enumerate(sequences.tables):
            self._tables[index].update(table, sequences.lengths)


class EagerSteps:
    """Makes the `Step` of each forward pass that runs without a graph."""

    def __init__(self, memory: CacheMemory) -> None:
        self._memory = memory
        self._page_tables = DevicePageTables(memory, 0, 0)
        self._last_step: Callable[[], Step | None] = lambda: None

    def make(
        self,
        sequences: Sequences,
        slots: Sequence[Counts],
        query_lens: Counts,
        input_mask: NDArray[np.bool_],
        lookahead: Counts | None = None,
    ) -> Step:
        """Queue the step's copies to the device.

        Args:
            sequences: The batch, with the new tokens added.
            slots: The cache slot of each new token, in each page pool.
            query_lens: The number of new tokens of each sequence.
            input_mask: `[batch, positions]`, true where the input holds a token.
            lookahead: As in `Step`.
        """
        memory, device = self._memory, self._memory.device
        # Attention sizes its work by the table's shape, so the table has nothing to spare.
        shape = sequences.tables[0].in_use(sequences.lengths).shape
        # A hook may call the model in the middle of a step, which then still needs its table.
        is_in_use = self._last_step() is not None
        if is_in_use or self._page_tables.shape != shape:
            self._page_tables = DevicePageTables(memory, *shape)
        self._page_tables.update(sequences)

        pieces = [*slots, sequences.lengths, np.concatenate([[0], query_lens.cumsum()])]
        if sequences.states is not None:
            pieces.append(sequences.states.slots)
        metadata = upload(np.concatenate(pieces).astype(np.int32), device)
        device_pieces = metadata.split([len(piece) for piece in pieces])
        seq_lens, cu_seqlens_q, *state_slots = device_pieces[len(slots) :]
        token_indices = None
        if not input_mask.all():
            token_indices = upload(np.flatnonzero(input_mask), device)
        step = Step(
            **_paging_fields(memory, device_pieces[: len(slots)], self._page_tables.tensors),
            seq_lens=seq_lens,
            cu_seqlens_q=cu_seqlens_q,
            max_query_len=int(query_lens.max()),
            token_indices=token_indices,
            holds_whole_sequences=len(slots[0]) == int(sequences.lengths.sum()),
            state_slots=state_slots[0] if state_slots else None,
            query_lens=tuple(query_lens.tolist()),
            lookahead=None if lookahead is None else upload(lookahead.astype(np.int32), device),
            drafts=sequences.hold_back_drafts(len(slots[0])),
        )
        self._last_step = weakref.ref(step)
        return step


class GraphInputs:
    """The tensors that the graph of one batch size reads. They are updated in place.

    Rows that a batch does not fill are padding: their token is not written to the cache, attends
    to nothing and has no state. At first, all rows are.

    Args:
        num_axes: The number of axes of multimodal RoPE, or None for plain positions.
        embedding: A weight `[vocabulary, width]`, if the graph takes rows like its, and not ids.

    Attributes:
        tokens: Their ids, int64 `[batch_size, 1]`, or their embeddings, `[batch_size, 1, width]`.
        position_ids: int64 `[batch_size, 1]`, or `[num_axes, batch_size, 1]`.
    """

    def __init__(
        self,
        batch_size: int,
        memory: CacheMemory,
        page_tables: DevicePageTables,
        num_axes: int | None,
        embedding: Tensor | None = None,
    ) -> None:
        device = memory.device
        self._page_tables = page_tables
        # Positions, slots and lengths share a buffer, so that one copy takes them to the device.
        # The positions are int64, and come first. Each pool has its slots, the states' pool last.
        position_shape = (batch_size,) if num_axes is None else (num_axes, batch_size)
        sizes = [2 * (num_axes or 1) * batch_size] + [batch_size] * (1 + len(memory.all_pools))
        self._host = np.zeros(sum(sizes), np.int32)
        positions, self._seq_lens, *self._slots = np.split(self._host, np.cumsum(sizes[:-1]))
        self._positions = positions.view(np.int64).reshape(position_shape)
        self._all_slots = self._host[sum(sizes[:2]) :].reshape(-1, batch_size)
        self._all_slots[:] = NO_SLOT
        self._metadata = upload(self._host, device)
        device_positions, seq_lens, *slots = self._metadata.split(sizes)

        if embedding is None:
            self.tokens = torch.zeros(batch_size, 1, dtype=torch.long, device=device)
        else:
            self.tokens = embedding.new_zeros(batch_size, 1, embedding.shape[1])
        self.position_ids = device_positions.view(torch.long).view(*position_shape, 1)
        tables = [tensor[:batch_size] for tensor in page_tables.tensors]
        self.step = Step(
            **_paging_fields(memory, slots[: len(tables)], tables),
            seq_lens=seq_lens,
            cu_seqlens_q=torch.arange(batch_size + 1, dtype=torch.int32, device=device),
            max_query_len=1,
            state_slots=None if memory.states is None else slots[-1],
        )

    def update(
        self,
        tokens: Tensor,
        positions: Tensor | NDArray[np.int64] | int,
        sequences: Sequences,
        slots: Sequence[Counts],
    ) -> None:
        """Queue the copies for a step that adds one token to each row of `sequences`.

        positions: of the new tokens. Either `[rows, 1]` in a tensor, or `[rows]` on the host, or
        one for all rows. With several axes, the first two may have those as a first dimension.
        """
        num_rows = sequences.num_rows
        for index, pool_slots in enumerate(slots):
            self._slots[index][:num_rows] = pool_slots
        if sequences.states is not None:
            self._slots[-1][:num_rows] = sequences.states.slots
        self._seq_lens[:num_rows] = sequences.lengths
        is_padded = num_rows < len(self._seq_lens)
        if is_padded:
            self._all_slots[:, num_rows:] = NO_SLOT
            self._seq_lens[num_rows:] = 0
        if isinstance(positions, Tensor):
            # The upload covers the positions too, so it goes first.
            upload_into(self._metadata, self._host)
            position_ids = self.position_ids
            (position_ids[..., :num_rows, :] if is_padded else position_ids).copy_(positions)
        else:
            self._positions[..., :num_rows] = positions
            upload_into(self._metadata, self._host)
        first_rows(self.tokens, num_rows).copy_(tokens)
        self._page_tables.update(sequences)


def first_rows(tensor: Tensor, num_rows: int) -> Tensor:
    """Return `tensor[:num_rows]`, without the microseconds that slicing takes if that is all."""
    return tensor if tensor.shape[0] == num_rows else tensor[:num_rows]
