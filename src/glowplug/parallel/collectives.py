"""Send many tensors of any dtypes and shapes with a single collective."""

from collections.abc import Sequence
from math import prod

import torch
import torch.distributed as dist
from torch import Tensor

from glowplug._util.checks import dtype_name
from glowplug._util.integers import round_up
from glowplug.parallel.ranks import RankGroup

# In bytes. Each tensor starts at a multiple of this, so that it can be viewed in any dtype.
_ALIGNMENT = 16


def broadcast_tensors(ranks: RankGroup, tensors: Sequence[Tensor], sender: int) -> list[Tensor]:
    """Return copies of the tensors of rank `sender` on every rank. The others' are ignored.

    The copies are views of one buffer on `ranks.device`. A tensor that is one expanded number
    travels as that number.
    """
    is_sender = ranks.rank == sender
    payloads, own_header = [], None
    if is_sender:
        payloads = [_without_repeats(tensor) for tensor in tensors]
        own_header = {
            "dtypes": [dtype_name(tensor.dtype) for tensor in tensors],
            "shapes": [tensor.shape for tensor in tensors],
            "payload_shapes": [payload.shape for payload in payloads],
        }
    header = ranks.gather(own_header)[sender]

    # A rank that runs out of memory here must not leave the others waiting in the broadcast.
    with ranks.together():
        dtypes = [getattr(torch, name) for name in header["dtypes"]]
        buffer, views = _allocate_flat(dtypes, header["payload_shapes"], ranks.device)
        if is_sender:
            for view, payload in zip(views, payloads, strict=True):
                view.copy_(payload)
    ranks.wait(ranks.start(dist.broadcast, buffer, dist.get_global_rank(ranks.group, sender)))
    return [view.expand(shape) for view, shape in zip(views, header["shapes"], strict=True)]


def _without_repeats(tensor: Tensor) -> Tensor:
    strides = [tensor.stride(dim) for dim, size in enumerate(tensor.shape) if size > 1]
    is_one_number = tensor.numel() > 1 and all(stride == 0 for stride in strides)
    return tensor.as_strided((), ()) if is_one_number else tensor


def _allocate_flat(
    dtypes: Sequence[torch.dtype], shapes: Sequence[Sequence[int]], device: torch.device
) -> tuple[Tensor, list[Tensor]]:
    """Return one buffer of bytes, and a view into it for each dtype and shape."""
    byte_ranges = []
    offset = 0
    for dtype, shape in zip(dtypes, shapes, strict=True):
        num_bytes = prod(shape) * dtype.itemsize
        byte_ranges.append(slice(offset, offset + num_bytes))
        offset += round_up(num_bytes, _ALIGNMENT)
    buffer = torch.empty(offset, dtype=torch.uint8, device=device)
    views = [
        buffer[byte_range].view(dtype).view(shape)
        for byte_range, dtype, shape in zip(byte_ranges, dtypes, shapes, strict=True)
    ]
    return buffer, views
