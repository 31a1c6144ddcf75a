"""Sequence parallelism: each rank takes a chunk of a step's tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from glowplug._util.integers import ceil_div
from glowplug.parallel.exchange import Exchange
from glowplug.parallel.messages import pack, unpack


@dataclass(frozen=True)
class TokenSplit:
    """Divides `tokens` rows among the ranks, in order, into chunks of one size.

    Rows of zeros pad the count to a multiple of the ranks. So 5 tokens on 4 ranks give chunks of 2
    rows, which hold 2, 2, 1 and 0 tokens.
    """

    exchange: Exchange
    tokens: int

    @property
    def chunk(self) -> int:
        """The rows of each rank, with padding."""
        return ceil_div(self.tokens, self.exchange.size)

    @property
    def padded(self) -> int:
        """The rows of all ranks, with padding."""
        return self.chunk * self.exchange.size

    def rows_of(self, rank: int) -> slice:
        """Return where a rank's chunk lies among the padded rows."""
        return slice(rank * self.chunk, (rank + 1) * self.chunk)

    def chunk_of(self, whole: Tensor, rank: int) -> Tensor:
        """`[..., tokens, width]` -> `[..., chunk, width]`. It is a view, unless it is padded."""
        rows = whole[..., self.rows_of(rank), :]
        missing = self.chunk - rows.shape[-2]
        return torch.nn.functional.pad(rows, (0, 0, 0, missing)) if missing else rows

    def own(self, whole: Tensor) -> Tensor:
        """Return this rank's chunk."""
        return self.chunk_of(whole, self.exchange.rank)

    def new_padded(self, like: Tensor, width: int, dtype: torch.dtype) -> Tensor:
        """Return `[padded, width]`, in which only the padding is filled."""
        rows = like.new_empty((self.padded, width), dtype=dtype)
        if self.padded > self.tokens:
            rows[self.tokens :].zero_()
        return rows

    def join(self, chunks: Tensor) -> Tensor:
        """`[ranks, chunk, ...]` -> `[tokens, ...]`."""
        return chunks.flatten(0, 1)[: self.tokens]

    def all_gather(self, own: Tensor) -> Tensor:
        """`[chunk, ...]` on each rank -> `[tokens, ...]`."""
        return self.join(self.exchange.all_gather(own))

    def all_gather_together(self, own: Sequence[Tensor]) -> list[Tensor]:
        """Gather several tensors in one collective. Return `[ranks, *shape]` for each."""
        return unpack(self.exchange.all_gather(pack(own)), like=own)

    def reduce_scatter(self, term: Tensor) -> Tensor:
        """Return this rank's chunk of the sum of all ranks' terms, as `[count, chunk, width]`.

        Those are the parts of `Exchange.reduce_scatter`, which the caller adds up.

        term: `[tokens, width]`, or `[padded, width]`, which spares a copy.
        """
        if term.shape[0] < self.padded:
            term = torch.nn.functional.pad(term, (0, 0, 0, self.padded - term.shape[0]))
        return self.exchange.reduce_scatter(term.unflatten(0, (self.exchange.size, self.chunk)))
