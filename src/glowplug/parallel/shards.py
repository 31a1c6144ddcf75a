"""Tensor parallelism: which part of a whole tensor one rank holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class ShardRange(NamedTuple):
    """The `indices` that a rank holds along the dimension `dim`, which counts from the end."""

    dim: int
    indices: slice


@dataclass(frozen=True)
class RowSplit:
    """How a weight's rows are split among ranks, where its shape alone does not tell.

    A module has it as the attribute `glowplug_row_split`. It holds for the bias too.

    Attributes:
        whole_parts: The rows of each matrix that a checkpoint stores joined, such as q, k and v.
            A vocabulary is one part.
        own_parts: The rows that each rank holds of each. Where those of all ranks are more than
            the part has, as for a vocabulary that they do not divide, the last ones are padding.
        pieces: How many different pieces each part is cut into. If that is fewer than the ranks,
            as for KV heads, neighbouring ranks hold the same piece.
    """

    whole_parts: tuple[int, ...]
    own_parts: tuple[int, ...]
    pieces: tuple[int, ...]


@dataclass(frozen=True)
class Shard:
    """This rank's `index` among the `count` ranks that tensors are split among.

    Nothing declares how a tensor is split. That follows from the one dimension along which the
    whole tensor is larger than the rank's own. A tensor of the same shape is replicated.
    """

    index: int = 0
    count: int = 1

    def locate(
        self, name: str, whole_shape: Sequence[int], own_shape: Sequence[int]
    ) -> ShardRange | None:
        """Return this rank's range of the tensor `name`, or None if the rank holds all of it.

        Raises:
            ValueError: No even split of `whole_shape` among the ranks gives `own_shape`.
        """
        if tuple(whole_shape) == tuple(own_shape):
            return None
        dim = _only_unequal_dim(whole_shape, own_shape)
        if dim is not None and own_shape[dim] > 0:
            size = own_shape[dim]
            num_parts, leftover = divmod(whole_shape[dim], size)
            if num_parts > 0 and leftover == 0 and self.count % num_parts == 0:
                # With fewer parts than ranks, as of KV heads, neighbouring ranks hold the same one.
                ranks_per_part = self.count // num_parts
                start = (self.index // ranks_per_part) * size
                return ShardRange(dim, slice(start, start + size))

        wanted = str(list(own_shape))
        if self.count > 1:
            wanted += f", or a shape that {self.count} ranks split into that"
        raise ValueError(f"{name} must be {wanted}, got {list(whole_shape)}")

    def take(self, name: str, tensor: Tensor, own_shape: Sequence[int]) -> Tensor:
        """Return a view of this rank's part of `tensor`. It raises as `locate` does."""
        own = self.locate(name, tensor.shape, own_shape)
        if own is None:
            return tensor
        return tensor.narrow(own.dim, own.indices.start, own_shape[own.dim])


def _only_unequal_dim(first: Sequence[int], second: Sequence[int]) -> int | None:
    """Return the dimension, from the end, in which two shapes differ, if there is just one."""
    if len(first) != len(second):
        return None
    unequal = [dim for dim in range(-len(first), 0) if first[dim] != second[dim]]
    return unequal[0] if len(unequal) == 1 else None
