"""Checks of a batch's metadata, which `PagedAttention` and `DecoderBlock` both take."""

import torch
from torch import Tensor

from glowplug._util.checks import check_tensor

_INDEX_DTYPES = (torch.int32,)
_SLOT_DTYPES = (torch.int32, torch.int64)


def check_slots(slots: Tensor, num_tokens: int, device: torch.device) -> None:
    check_tensor("slots", slots, (num_tokens,), _SLOT_DTYPES, device)


def check_sequences(
    page_table: Tensor, seq_lens: Tensor, cu_seqlens_q: Tensor, device: torch.device
) -> None:
    """Check the three tensors that describe the sequences, and that they agree on how many."""
    check_tensor("page_table", page_table, ("seqs", "width"), _INDEX_DTYPES, device)
    num_seqs = page_table.shape[0]
    check_tensor("seq_lens", seq_lens, (num_seqs,), _INDEX_DTYPES, device)
    check_tensor("cu_seqlens_q", cu_seqlens_q, (num_seqs + 1,), _INDEX_DTYPES, device)
