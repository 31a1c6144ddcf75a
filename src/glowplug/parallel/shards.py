"""Tensor parallelism: which part of a whole tensor one rank holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn


class ShardRange(NamedTuple):
    """The `indices` that a rank holds along the dimension `dim`, which counts from the end."""

    dim: int
    indices: slice


class RowRange(NamedTuple):
    """The rows `whole` of a checkpoint's tensor go to the rank's rows `own`.

    If `own` has more rows, the last ones are padding. `whole` may even be empty.
    """

    whole: slice
    own: slice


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


def row_split_of(module: nn.Module) -> RowSplit | None:
    """Return the module's `glowplug_row_split`, if it has one."""
    split: RowSplit | None = vars(module).get("glowplug_row_split")
    return split


@dataclass(frozen=True)
class Shard:
    """This rank's `index` among the `count` ranks that tensors are split among.

    Unless a `RowSplit` says how a tensor is split, that follows from the one dimension along which
    the whole tensor is larger than the rank's own. A tensor of the rank's own shape is taken whole.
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

    def locate_rows(self, name: str, num_rows: int, split: RowSplit) -> list[RowRange] | None:
        """Return this rank's range of each part, or None if `name` has just the rank's own rows.

        Raises:
            ValueError: `num_rows` is neither that of the whole tensor nor the rank's own, or the
                split is for another number of ranks.
        """
        if num_rows != sum(split.whole_parts):
            if num_rows == sum(split.own_parts):
                return None
            raise ValueError(f"{name} must have {sum(split.whole_parts)} rows, got {num_rows}")
        if any(self.count % pieces for pieces in split.pieces):
            raise ValueError(
                f"{name} is split into {max(split.pieces)} pieces, and the manager has "
                f"{self.count} shard(s); manage the whole model, or give shard=(index, count)"
            )
        ranges = []
        part_start = own_start = 0
        for whole, own, pieces in zip(
            split.whole_parts, split.own_parts, split.pieces, strict=True
        ):
            piece = self.index // (self.count // pieces)
            start, stop = (part_start + min(each * own, whole) for each in (piece, piece + 1))
            ranges.append(RowRange(slice(start, stop), slice(own_start, own_start + own)))
            part_start += whole
            own_start += own
        return ranges

    def take(
        self, name: str, tensor: Tensor, own_shape: Sequence[int], split: RowSplit | None = None
    ) -> Tensor:
        """Return this rank's part of `tensor`, as a view unless `split` joins or pads rows.

        It raises as `locate` and `locate_rows` do.
        """
        if split is not None and tensor.ndim > 0 and tensor.shape[1:] == tuple(own_shape[1:]):
            ranges = self.locate_rows(name, len(tensor), split)
            if ranges is not None:
                return _take_rows(tensor, ranges)
        own = self.locate(name, tensor.shape, own_shape)
        if own is None:
            return tensor
        return tensor.narrow(own.dim, own.indices.start, own_shape[own.dim])


def _take_rows(tensor: Tensor, ranges: Sequence[RowRange]) -> Tensor:
    parts = [tensor[each.whole] for each in ranges]
    num_rows = ranges[-1].own.stop
    if len(parts) == 1 and len(parts[0]) == num_rows:
        return parts[0]
    joined = torch.zeros(num_rows, *tensor.shape[1:], dtype=tensor.dtype, device=tensor.device)
    for part, each in zip(parts, ranges, strict=True):
        joined[each.own][: len(part)] = part
    return joined


def _only_unequal_dim(first: Sequence[int], second: Sequence[int]) -> int | None:
    """Return the dimension, from the end, in which two shapes differ, if there is just one."""
    if len(first) != len(second):
        return None
    unequal = [dim for dim in range(-len(first), 0) if first[dim] != second[dim]]
    return unequal[0] if len(unequal) == 1 else None
