"""Sequence parallelism: each rank takes a chunk of a step's tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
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

        The caller adds the `count` parts up, in order. There is one, or with `in_rank_order` one
        for each rank.

        term: `[tokens, width]`, or `[padded, width]`, which spares a copy.
        """
        exchange = self.exchange
        if term.shape[0] < self.padded:
            term = torch.nn.functional.pad(term, (0, 0, 0, self.padded - term.shape[0]))
        chunks = term.contiguous().view(exchange.size, self.chunk, term.shape[1])
        if not exchange.in_rank_order:
            return exchange.reduce_scatter(chunks)[None]
        parts = torch.empty_like(chunks)
        if not term.is_meta:
            exchange.ranks.wait(exchange.ranks.start(dist.all_to_all_single, parts, chunks))
        return parts


def sum_of_parts(parts: Tensor) -> Tensor:
    """Add up `[count, ...]` in order and in float32, as the kernels that take parts do."""
    if parts.shape[0] == 1:
        return parts[0]
    total = parts[0].to(torch.float32, copy=True)
    for part in parts[1:]:
        total += part
    return total.to(parts.dtype)
