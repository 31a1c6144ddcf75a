"""What runs in the modules of a split model, other than Glowplug's own layers."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from glowplug.parallel.exchange import Exchange
from glowplug.parallel.shards import RowSplit


@dataclass(frozen=True)
class _Gathering:
    """Joins all ranks' slices of a last dimension that is split as `split` says."""

    exchange: Exchange
    split: RowSplit

    def gather(self, own: Tensor) -> Tensor:
        split = self.split
        # `[..., ranks, own width]`
        gathered = self.exchange.all_gather(own).movedim(0, -2)
        parts = []
        for slices, width, pieces in zip(
            gathered.split(split.own_parts, dim=-1), split.whole_parts, split.pieces, strict=True
        ):
            distinct = slices[..., :: self.exchange.size // pieces, :]
            parts.append(distinct.flatten(-2)[..., :width])
        return parts[0].contiguous() if len(parts) == 1 else torch.cat(parts, dim=-1)


class GatherOutput(_Gathering):
    """A forward hook that makes a whole result of each rank's slice."""

    def __call__(self, module: nn.Module, args: Any, output: Tensor) -> Tensor:
        return self.gather(output)


class GatherInput(_Gathering):
    """A forward pre-hook that makes a whole input of each rank's slice."""

    def __call__(self, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return self.gather(args[0]), *args[1:]


@dataclass(frozen=True)
class SliceInput:
    """A forward pre-hook that keeps the `columns` of a whole input."""

    columns: slice

    def __call__(self, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return args[0][..., self.columns], *args[1:]


@dataclass(frozen=True)
class SliceOutput:
    """A forward hook that keeps the `columns` of a whole result."""

    columns: slice

    def __call__(self, module: nn.Module, args: Any, output: Tensor) -> Tensor:
        return output[..., self.columns].contiguous()


class SummedLinear(nn.Linear):
    """A dense linear layer that holds some of the columns. It returns the sum over the ranks."""

    sum_over: Exchange

    def forward(self, input: Tensor) -> Tensor:
        bias = self.bias if self.sum_over.rank == 0 else None
        return self.sum_over.all_reduce(functional.linear(input, self.weight, bias))


class SplitEmbedding(nn.Embedding):
    """An embedding that holds some of the rows. `num_embeddings` still counts all of them."""

    sum_over: Exchange

    def forward(self, input: Tensor) -> Tensor:
        num_own = len(self.weight)
        rows = input - self.sum_over.rank * num_own
        is_valid = (input >= 0) & (input < self.num_embeddings)
        is_own = (rows >= 0) & (rows < num_own)
        # An id outside the vocabulary gets a row that no rank has, so that the lookup fails on all.
        rows = torch.where(is_valid, rows * is_own, num_own)
        found = functional.embedding(rows, self.weight)
        return self.sum_over.all_reduce(found.masked_fill(~is_own[..., None], 0))


@cache
def split_embedding_class(cls: type[nn.Embedding]) -> type[nn.Embedding]:
    """Return a class like `cls` whose lookup is split. A subclass's own `forward` stays around."""
    if cls is nn.Embedding:
        return SplitEmbedding
    return type(f"Split{cls.__name__}", (cls, SplitEmbedding), {"__module__": __name__})
