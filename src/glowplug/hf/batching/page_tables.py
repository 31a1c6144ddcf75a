"""Turn the index tensors of a continuous batch into a `Step`.

All of it runs on the device, once for all layers. The shapes depend only on those of the inputs,
so a CUDA graph can hold it. A *block* is a page of transformers' cache, and is a whole number of
Glowplug's pages.

For CUDA graphs, transformers pads a batch with tokens of no sequence, and with empty sequences.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from glowplug._util.integers import ceil_div
from glowplug.hf.step import NO_SLOT, Step


@dataclass(frozen=True)
class Paging:
    """The tokens in one of transformers' blocks, and in one of Glowplug's pages."""

    block_size: int
    page_size: int

    def page_table(self, block_table: Tensor) -> Tensor:
        """Replace each block of `[seqs, blocks]` by its pages."""
        pages_per_block = self.block_size // self.page_size
        block_table = block_table.int()
        if pages_per_block == 1:
            return block_table
        offsets = torch.arange(pages_per_block, dtype=torch.int32, device=block_table.device)
        return offsets.add(block_table[:, :, None], alpha=pages_per_block).flatten(1)


def step_from_block_table(
    paging: Paging, block_table: Tensor, *, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor
) -> Step:
    """Return a decode step, in which token `i` is the last of sequence `i`.

    block_table: `[seqs, blocks]`, with anything in the entries that are not in use.
    """
    seq_lens = cu_seqlens_k.diff()
    positions = (seq_lens - 1).clamp_min(0)
    last_blocks = block_table.gather(1, (positions // paging.block_size).long()[:, None])[:, 0]
    slots = (positions % paging.block_size).add(last_blocks, alpha=paging.block_size)
    return Step(
        slots=slots.masked_fill(seq_lens == 0, NO_SLOT),
        seq_lens=seq_lens,
        cu_seqlens_q=cu_seqlens_q,
        page_table=paging.page_table(block_table),
        max_query_len=1,
    )


def step_from_slots(
    paging: Paging,
    *,
    new_slots: Tensor,
    all_slots: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_query_len: int,
    max_seq_len: int,
) -> Step:
    """Return a step with any mix of prefill and decode.

    new_slots: `[tokens]`, where each new token goes.
    all_slots: the slot of every token of every sequence, end to end, the new ones included.
    """
    device = new_slots.device
    width = ceil_div(max_seq_len, paging.block_size)
    block_starts = torch.arange(0, width * paging.block_size, paging.block_size, device=device)
    # Entries past a sequence's end get some other sequence's blocks, which attention never reads.
    first_tokens = (cu_seqlens_k[:-1, None] + block_starts).clamp_max_(len(all_slots) - 1)
    block_table = all_slots[first_tokens] // paging.block_size
    is_padding = torch.arange(len(new_slots), device=device) >= cu_seqlens_q[-1]
    return Step(
        slots=new_slots.int().masked_fill(is_padding, NO_SLOT),
        seq_lens=cu_seqlens_k.diff(),
        cu_seqlens_q=cu_seqlens_q,
        page_table=paging.page_table(block_table),
        max_query_len=max_query_len,
    )
