"""One rank's part of a tensor, told by how the model's shape differs from the source's."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Shard:
    index: int = 0
    count: int = 1

    def cut(self, name: str, whole: Sequence[int], own: Sequence[int]) -> tuple[int, slice] | None:
        """Return the dimension, counted from the end, and the range of it that is this rank's."""
        if tuple(whole) == tuple(own):
            return None
        unequal = [d for d in range(-len(own), 0) if len(whole) == len(own) and whole[d] != own[d]]
        if len(unequal) == 1 and own[dim := unequal[0]]:
            parts, rest = divmod(whole[dim], own[dim])
            if parts and not rest and self.count % parts == 0:
                # With fewer parts than ranks, as of KV heads, neighbours hold the same one.
                start = self.index // (self.count // parts) * own[dim]
                return dim, slice(start, start + own[dim])
        split = f", or a shape that {self.count} ranks split into that" * (self.count > 1)
        raise ValueError(f"{name} must be {list(own)}{split}, got {list(whole)}")

    def take(self, name: str, tensor: Tensor, own: Sequence[int]) -> Tensor:
        if (cut := self.cut(name, tensor.shape, own)) is None:
            return tensor
        return tensor.narrow(cut[0], cut[1].start, own[cut[0]])
