"""The metadata that paged attention needs for one forward pass of the decoder."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from glowplug.hf.sequences import Sequences

# `PagedAttention.write` skips a token that has this slot.
_NO_SLOT = -1


@dataclass(frozen=True)
class Step:
    """The arguments of `PagedAttention` that are the same for every layer.

    Attributes:
        token_indices: Where the tokens lie in the flattened `[batch, positions]` input, or None
            if it has no padding.
    """

    slots: Tensor
    seq_lens: Tensor
    cu_seqlens_q: Tensor
    page_table: Tensor
    max_query_len: int
    token_indices: Tensor | None = None

    @classmethod
    def from_metadata(
        cls,
        metadata: Tensor,
        *,
        num_tokens: int,
        num_seqs: int,
        max_query_len: int,
        token_indices: Tensor | None = None,
    ) -> "Step":
        """Return a step whose tensors are views of `metadata`, which `pack_metadata` laid out."""
        slots_end = num_tokens
        seq_lens_end = slots_end + num_seqs
        cu_seqlens_end = seq_lens_end + num_seqs + 1
        slots, seq_lens, cu_seqlens_q, page_table = metadata.tensor_split(
            [slots_end, seq_lens_end, cu_seqlens_end]
        )
        return cls(
            slots=slots,
            seq_lens=seq_lens,
            cu_seqlens_q=cu_seqlens_q,
            page_table=page_table.view(num_seqs, -1),
            max_query_len=max_query_len,
            token_indices=token_indices,
        )


def pack_metadata(
    sequences: Sequences,
    slots: NDArray[np.int64],
    query_lens: NDArray[np.int64],
    *,
    padding_rows: int = 0,
    min_table_width: int = 1,
) -> Tensor:
    """Return a step's metadata as one int32 host tensor, so that one copy takes it to the GPU.

    It holds the slots, `seq_lens`, `cu_seqlens_q` and the page table, in that order.

    Args:
        sequences: The batch, with the new tokens added.
        slots: The cache slot of each new token.
        query_lens: The number of new tokens of each sequence.
        padding_rows: How many rows to append, to fill a CUDA graph's batch. Each has one token,
            which is not written to the cache and attends to nothing.
        min_table_width: The least number of columns of the page table.
    """
    tables = sequences.tables
    table_width = max([min_table_width, *map(len, tables)])
    page_table = np.zeros((len(tables) + padding_rows, table_width), np.int32)
    for row, pages in zip(page_table, tables, strict=False):
        row[: len(pages)] = pages

    padding_slots = [_NO_SLOT] * padding_rows
    padding_seq_lens = [0] * padding_rows
    padding_query_lens = [1] * padding_rows
    cu_seqlens_q = np.cumsum([0, *query_lens, *padding_query_lens])
    metadata = np.concatenate(
        [
            slots,
            padding_slots,
            sequences.lengths,
            padding_seq_lens,
            cu_seqlens_q,
            page_table.ravel(),
        ],
        dtype=np.int32,
        casting="unsafe",
    )
    return torch.from_numpy(metadata)
