"""One rank's source, read by all of them."""

from collections.abc import Sequence
from itertools import accumulate
from math import prod

import torch
import torch.distributed as dist
from torch import Tensor

from glowplug._util.checks import dtype_name
from glowplug.checkpoints.sources import Source
from glowplug.formats.base import round_up
from glowplug.parallel.ranks import RankGroup
from glowplug.weights.stored import FLOATS

_ALIGNMENT = 16


class Broadcast:
    """The source that rank `sender` has. All ranks must read the same names in the same order."""

    in_memory = False

    def __init__(self, team: RankGroup, sender: int, source: Source | None) -> None:
        self._team, self._sender, self._source = team, sender, source
        own = None if source is None else [source.names, source.config]
        self.names, self.config = team.gather(own)[sender]

    def read(self, names: Sequence[str], outline: bool = False) -> dict[str, Tensor]:
        team, sent, header = self._team, [], None
        with team.together():
            if self._source is not None:
                tensors = self._source.read(names)
                for name in (name for name in names if tensors[name].is_meta):
                    raise ValueError(f"{name} is on the meta device, so it has no values to send")
                sent = [_outline(n, tensors[n]) if outline else tensors[n] for n in names]
                header = [
                    (dtype_name(each.dtype), each.shape, tensors[name].shape)
                    for name, each in zip(names, sent, strict=True)
                ]
        header = team.gather(header)[self._sender]
        with team.together():
            dtypes = [getattr(torch, dtype) for dtype, _, _ in header]
            sizes = [prod(h[1]) * dtype.itemsize for h, dtype in zip(header, dtypes, strict=True)]
            starts = list(accumulate((round_up(size, _ALIGNMENT) for size in sizes), initial=0))
            data = torch.empty(starts[-1], dtype=torch.uint8, device=team.device)
            views = [
                data[start : start + size].view(dtype).view(entry[1])
                for start, size, dtype, entry in zip(starts, sizes, dtypes, header, strict=False)
            ]
            for view, tensor in zip(views, sent, strict=False):
                view.copy_(tensor)
        dist.broadcast(data, dist.get_global_rank(team.group, self._sender), team.group)
        return {n: v.expand(h[2]) for n, v, h in zip(names, views, header, strict=True)}


def _outline(name: str, tensor: Tensor) -> Tensor:
    """Validation needs the scales, but of a matrix only its largest magnitude."""
    leaf = name.rpartition(".")[2]
    if tensor.ndim < 2 or not tensor.numel() or "scale" in leaf or "zero_point" in leaf:
        return tensor
    if tensor.dtype not in FLOATS:
        return tensor.new_zeros(())
    return torch.maximum(tensor.amax(), -tensor.amin())
