"""One rank's source, read by all ranks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from glowplug.checkpoints.gathering import may_stand_in_for
from glowplug.checkpoints.sources import SOURCE_FLOATS, Source
from glowplug.parallel.collectives import broadcast_tensors
from glowplug.parallel.ranks import RankGroup


class BroadcastSource:
    """The source that rank `sender` has. All ranks must read the same names in the same order.

    `source` is None on the other ranks.
    """

    in_memory = False

    def __init__(self, ranks: RankGroup, sender: int, source: Source | None) -> None:
        self._ranks = ranks
        self._sender = sender
        self._source = source
        contents = None if source is None else [source.names, source.config]
        self.names, self.config = ranks.gather(contents)[sender]

    def read(self, names: Sequence[str], for_validation: bool = False) -> dict[str, Tensor]:
        to_send: list[Tensor] = []
        with self._ranks.together():
            if self._source is not None:
                tensors = self._source.read(names)
                for name in names:
                    tensor = tensors[name]
                    if tensor.is_meta:
                        raise ValueError(
                            f"{name} is on the meta device, so it has no values to send"
                        )
                    to_send.append(_stand_in_for(name, tensor) if for_validation else tensor)
        received = broadcast_tensors(self._ranks, to_send, self._sender)
        return dict(zip(names, received, strict=True))


def _stand_in_for(name: str, tensor: Tensor) -> Tensor:
    """Of a matrix, validation needs only one number, which is cheap to send."""
    if not may_stand_in_for(name, tensor):
        return tensor
    if tensor.dtype not in SOURCE_FLOATS:
        return tensor.new_zeros(()).expand(tensor.shape)
    return torch.maximum(tensor.amax(), -tensor.amin()).expand(tensor.shape)
