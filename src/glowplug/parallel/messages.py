"""Put several tensors in one buffer of bytes, so that one collective moves them all."""

from collections.abc import Sequence

import torch
from torch import Tensor

from glowplug._util.integers import round_up

# Kernels load 16 bytes at a time, so every tensor of a message starts at a multiple of that.
ALIGNMENT = 16


def as_bytes(tensor: Tensor) -> Tensor:
    """Return the bytes of a tensor's values in order. Of a contiguous tensor, that is a view."""
    # torch calls a single value contiguous whatever its stride, and would not view that as bytes.
    flat = tensor.detach().contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8)


def pack(tensors: Sequence[Tensor]) -> Tensor:
    """Return the bytes of all tensors. A single one is not copied, if it needs no padding."""
    pieces = []
    for tensor in tensors:
        pieces.append(as_bytes(tensor))
        padding = round_up(tensor.nbytes, ALIGNMENT) - tensor.nbytes
        if padding:
            pieces.append(pieces[-1].new_empty(padding))
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def unpack(messages: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """Return views `[..., *shape]` of `messages: [..., bytes]`, each a `pack` of such tensors."""
    tensors = []
    start = 0
    for tensor in like:
        values = messages[..., start : start + tensor.nbytes].view(tensor.dtype)
        tensors.append(values.unflatten(-1, tensor.shape))
        start += round_up(tensor.nbytes, ALIGNMENT)
    return tensors
