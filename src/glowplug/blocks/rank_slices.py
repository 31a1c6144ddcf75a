"""Cut one rank's slice out of a block's bytes, and make the weights whole again.

A block's bytes are its weights as they lie in a slot, padded so that all slices have one size.
"""

from dataclasses import dataclass, field
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from glowplug._util.integers import ceil_div, round_up
from glowplug._util.pinned_memory import piece_sizes
from glowplug.blocks.host_weights import (
    ALIGNMENT_BYTES,
    BlockWeight,
    distinct_tensors,
    slot_bytes,
    view_at,
)
from glowplug.blocks.stand_in import SlicedWeight, refuse_use_of_slices


@dataclass(frozen=True, eq=False)
class BlockSlice:
    """One rank's part of a block's bytes, in host memory. It never changes.

    Attributes:
        name: The block's path in the model, by which the ranks know it.
        pieces: The bytes, in order. There are none if the block is not sliced.
        key: Tells the block's stand-ins from those of any other block.
    """

    name: str
    pieces: tuple[Tensor, ...] = ()
    key: object = field(default_factory=object)

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.pieces))

    def copy_to(self, memory: Tensor) -> None:
        """Queue the copy to `memory`, which has `nbytes` bytes, on the current stream."""
        targets = memory.split([len(piece) for piece in self.pieces])
        for target, piece in zip(targets, self.pieces, strict=True):
            target.copy_(piece, non_blocking=True)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        refuse_use_of_slices()


def cut_slice(
    name: str, weights: list[BlockWeight], *, rank: int, num_ranks: int, pin: bool
) -> tuple[BlockSlice, list[BlockWeight]]:
    """Return a copy of one rank's bytes, and the weights with stand-ins. The block is unchanged.

    The weights must come from `move_to_host`, which leaves no gaps between a tensor's elements.
    """
    tensors = distinct_tensors(weights)
    slice_bytes = round_up(ceil_div(slot_bytes(tensors), num_ranks), ALIGNMENT_BYTES)
    pieces = [
        torch.zeros(size, dtype=torch.uint8, device="cpu", pin_memory=pin)
        for size in piece_sizes(slice_bytes)
    ]
    block_slice = BlockSlice(name, tuple(pieces))

    stand_ins = {}
    tensor_start = 0
    for tensor in tensors:
        stand_ins[id(tensor)] = SlicedWeight(tensor, block_slice.key, tensor_start)
        tensor_bytes = tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
        piece_start = rank * slice_bytes
        for piece in pieces:
            _copy_overlap(piece, piece_start, tensor_bytes, tensor_start)
            piece_start += len(piece)
        tensor_start += slot_bytes([tensor])
    return block_slice, [w._replace(tensor=stand_ins[id(w.tensor)]) for w in weights]


def _copy_overlap(target: Tensor, target_start: int, source: Tensor, source_start: int) -> None:
    """Copy what two ranges of the block's bytes have in common."""
    start = max(target_start, source_start)
    length = min(target_start + len(target), source_start + len(source)) - start
    if length > 0:
        overlap = source.narrow(0, start - source_start, length)
        target.narrow(0, start - target_start, length).copy_(overlap)


def whole_weights(stand_ins: list[BlockWeight], block_bytes: Tensor) -> list[BlockWeight]:
    """Return the weights with host tensors of their own, from all ranks' slices of their block."""
    whole = {}
    for stand_in in distinct_tensors(stand_ins):
        assert isinstance(stand_in, SlicedWeight)
        values = view_at(block_bytes, stand_in.offset_bytes, like=stand_in).to("cpu", copy=True)
        tensor = stand_in.with_values(values, requires_grad=stand_in.requires_grad)
        tensor.grad = stand_in.kept_grad
        whole[id(stand_in)] = tensor
    return [weight._replace(tensor=whole[id(weight.tensor)]) for weight in stand_ins]
