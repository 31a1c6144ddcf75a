"""A reload across ranks. They exchange JSON and bytes, never pickles."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from math import prod
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from glowplug.checks import dtype_name
from glowplug.formats.base import round_up
from glowplug.weights.sources import Source
from glowplug.weights.stored import FLOATS

_ALIGNMENT = 16
_KINDS: dict[str, type[Exception]] = {"TypeError": TypeError, "ValueError": ValueError}


class Team:
    """The ranks of a process group. Without one, it is this process alone."""

    def __init__(self, group: Any) -> None:
        self.group = group
        self.rank = 0 if group is None else dist.get_rank(group)
        self.size = 1 if group is None else dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError("this process is not a member of the group")

    @property
    def device(self) -> torch.device:
        if "nccl" in dist.get_backend(self.group):
            return torch.device("cuda", torch.cuda.current_device())
        return torch.device("cpu")

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's value."""
        if self.size == 1:
            return [value]
        data = b"" if value is None else json.dumps(value).encode()
        sizes = [int(size) for size in self._all_gather(torch.tensor([len(data)], device="cpu"))]
        if not any(sizes):
            return [None] * self.size
        own = torch.frombuffer(bytearray(data.ljust(max(sizes))), dtype=torch.uint8)
        texts = (tensor.cpu().numpy().tobytes() for tensor in self._all_gather(own))
        return [json.loads(text) if size else None for text, size in zip(texts, sizes, strict=True)]

    def _all_gather(self, tensor: Tensor) -> list[Tensor]:
        tensor = tensor.to(self.device)
        gathered = [torch.empty_like(tensor) for _ in range(self.size)]
        dist.all_gather(gathered, tensor, self.group)
        return gathered

    @contextmanager
    def together(self) -> Iterator[None]:
        """Raise on every rank if the block, which must not communicate, raises on any."""
        try:
            yield
        except BaseException as error:
            kind = next((k.__name__ for k in _KINDS.values() if isinstance(error, k)), "")
            self.gather([kind, str(error) if kind else repr(error)])
            raise
        for rank, failure in enumerate(self.gather(None)):
            if failure is not None:
                raise _KINDS.get(failure[0], RuntimeError)(f"rank {rank}: {failure[1]}")


class Broadcast:
    """The source that rank `sender` has. All ranks must read the same names in the same order."""

    in_memory = False

    def __init__(self, team: Team, sender: int, source: Source | None) -> None:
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
