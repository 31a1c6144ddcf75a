"""The metadata that paged attention needs for one forward pass of the decoder."""

import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from glowplug.hf.pages import LayerPages
from glowplug.hf.sequences import Sequences
from glowplug.hf.transfers import upload, upload_into
from glowplug.layers import PagedAttention

# `PagedAttention.write` skips a token that has this slot.
NO_SLOT = -1


@dataclass(frozen=True)
class Step:
    """The arguments of `PagedAttention` that are the same for every layer.

    Attributes:
        token_indices: Where the tokens lie in the flattened `[batch, positions]` input, or None
            if it has no padding.
        holds_whole_sequences: It is known that no sequence had tokens before this step.
        pages: Each layer's keys and values, if they are not in the model's own pool.
    """

    slots: Tensor
    seq_lens: Tensor
    cu_seqlens_q: Tensor
    page_table: Tensor
    max_query_len: int
    token_indices: Tensor | None = None
    holds_whole_sequences: bool = False
    pages: Mapping[PagedAttention, LayerPages] | None = None

    def pages_of(self, layer: PagedAttention) -> LayerPages:
        """Return the keys and values that `slots` and `page_table` point into."""
        if self.pages is None:
            return layer.pages  # type: ignore[return-value]
        return self.pages[layer]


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
        self._version: object = None

    def update(self, sequences: Sequences) -> None:
        """Put the batch's table in the top left corner. The rest keeps pages of earlier steps."""
        if sequences.table_version is self._version:
            return
        self._version = None
        wanted = sequences.page_table
        num_rows, width = wanted.shape
        differences = np.flatnonzero(self._on_device[:num_rows, :width] != wanted)
        if len(differences) > 0:
            rows, columns = np.divmod(differences, width)
            pages = wanted[rows, columns]
            flat_indices = rows * self._on_device.shape[1] + columns
            changes = upload(np.array([flat_indices, pages], np.int32), self.tensor.device)
            self.tensor.view(-1).index_put_((changes[0],), changes[1])
            self._on_device[rows, columns] = pages
        self._version = sequences.table_version


class EagerSteps:
    """Makes the `Step` of each forward pass that runs without a graph."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._page_table = DevicePageTable(0, 0, device)
        self._last_step: Callable[[], Step | None] = lambda: None

    def make(
        self,
        sequences: Sequences,
        slots: NDArray[np.int64],
        query_lens: NDArray[np.int64],
        input_mask: NDArray[np.bool_],
    ) -> Step:
        """Queue the step's copies to the device.

        Args:
            sequences: The batch, with the new tokens added.
            slots: The cache slot of each new token.
            query_lens: The number of new tokens of each sequence.
            input_mask: `[batch, positions]`, true where the input holds a token.
        """
        # Attention sizes its work by the table's shape, so the table has nothing to spare.
        num_seqs, width = sequences.page_table.shape
        # A hook may call the model in the middle of a step, which then still needs its table.
        is_in_use = self._last_step() is not None
        if is_in_use or self._page_table.tensor.shape != (num_seqs, width):
            self._page_table = DevicePageTable(num_seqs, width, self._device)
        self._page_table.update(sequences)

        pieces = [slots, sequences.lengths, np.zeros(1, np.int64), query_lens.cumsum()]
        metadata = upload(np.concatenate(pieces).astype(np.int32), self._device)
        device_slots, seq_lens, cu_seqlens_q = metadata.split([len(slots), num_seqs, num_seqs + 1])
        token_indices = None
        if not input_mask.all():
            token_indices = upload(np.flatnonzero(input_mask), self._device)
        step = Step(
            slots=device_slots,
            seq_lens=seq_lens,
            cu_seqlens_q=cu_seqlens_q,
            page_table=self._page_table.tensor,
            max_query_len=int(query_lens.max()),
            token_indices=token_indices,
            holds_whole_sequences=len(slots) == int(sequences.lengths.sum()),
        )
        self._last_step = weakref.ref(step)
        return step


class GraphInputs:
    """The tensors that the graph of one batch size reads. They are updated in place.

    Rows that a batch does not fill are padding: their token is not written to the cache, and
    attends to nothing. At first, all rows are.

    Attributes:
        input_ids, position_ids: int64 `[batch_size, 1]`.
    """

    def __init__(self, batch_size: int, page_table: DevicePageTable) -> None:
        device = page_table.tensor.device
        self._page_table = page_table
        # Positions, slots and lengths share a buffer, so that one copy takes them to the device.
        # The positions are int64, and take up its first half.
        self._host = np.zeros(4 * batch_size, np.int32)
        sizes = [2 * batch_size, batch_size, batch_size]
        positions, self._slots, self._seq_lens = np.split(self._host, np.cumsum(sizes[:-1]))
        self._positions = positions.view(np.int64)
        self._slots[:] = NO_SLOT
        self._metadata = upload(self._host, device)
        device_positions, slots, seq_lens = self._metadata.split(sizes)

        self.input_ids = torch.zeros(batch_size, 1, dtype=torch.long, device=device)
        self.position_ids = device_positions.view(torch.long).view(batch_size, 1)
        self.step = Step(
            slots=slots,
            seq_lens=seq_lens,
            cu_seqlens_q=torch.arange(batch_size + 1, dtype=torch.int32, device=device),
            page_table=page_table.tensor[:batch_size],
            max_query_len=1,
        )

    def update(
        self,
        input_ids: Tensor,
        positions: Tensor | NDArray[np.int64] | int,
        sequences: Sequences,
        slots: NDArray[np.int64],
    ) -> None:
        """Queue the copies for a step that adds one token to each row of `sequences`.

        positions: of the new tokens. Either `[rows, 1]` in a tensor, or `[rows]` on the host, or
        one for all rows.
        """
        num_rows = len(slots)
        self._slots[:num_rows] = slots
        self._seq_lens[:num_rows] = sequences.lengths
        if num_rows < len(self._slots):
            self._slots[num_rows:] = NO_SLOT
            self._seq_lens[num_rows:] = 0
        if isinstance(positions, Tensor):
            # The upload covers the positions too, so it goes first.
            upload_into(self._metadata, self._host)
            first_rows(self.position_ids, num_rows).copy_(positions)
        else:
            self._positions[:num_rows] = positions
            upload_into(self._metadata, self._host)
        first_rows(self.input_ids, num_rows).copy_(input_ids)
        self._page_table.update(sequences)


def first_rows(tensor: Tensor, num_rows: int) -> Tensor:
    """Return `tensor[:num_rows]`, without the microseconds that slicing takes if that is all."""
    return tensor if tensor.shape[0] == num_rows else tensor[:num_rows]
