"""A checkpoint of random weights in a temporary folder, which the ranks of a machine share."""

import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from torch import Tensor

from glowplug.bench.cases import Workload
from glowplug.bench.generation import random_model
from glowplug.checkpoints.shard_writer import ShardWriter, WeightFiles
from glowplug.parallel.ranks import RankGroup

_SHARD_BYTES = 2**31
# transformers' usual `initializer_range`.
_WEIGHT_STD = 0.02


@contextmanager
def random_checkpoint(workload: Workload, ranks: RankGroup, local_rank: int) -> Iterator[Path]:
    """Yield the folder. The first rank of each machine writes it, with the same values."""
    with ExitStack() as stack:
        folder = None
        with ranks.together():
            if local_rank == 0:
                # torchrun ends a rank by SIGTERM, which would leave gigabytes behind.
                handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
                stack.callback(signal.signal, signal.SIGTERM, handler)
                folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="glowplug-bench-"))
                _write(workload, Path(folder))
        yield Path(ranks.gather(folder)[ranks.rank - local_rank])


def _write(workload: Workload, folder: Path) -> None:
    """Write a shard at a time, since the model may fit neither one GPU nor the host."""
    model = random_model(workload, torch.device("meta"))
    model.config.save_pretrained(folder)
    writer = ShardWriter(folder, _SHARD_BYTES, WeightFiles())
    generator = torch.Generator().manual_seed(0)
    # A tied weight is listed once.
    tensors = dict(model.named_parameters())
    stored_names = model.state_dict().keys()
    tensors |= {name: each for name, each in model.named_buffers() if name in stored_names}
    for name, tensor in tensors.items():
        writer.add({name: _random_values(name, tensor, generator)})
    writer.finish()


def _random_values(name: str, like: Tensor, generator: torch.Generator) -> Tensor:
    values = torch.zeros_like(like, device="cpu")
    if name.endswith("bias") or not like.is_floating_point():
        return values
    is_norm = like.ndim == 1
    return values.fill_(1) if is_norm else values.normal_(std=_WEIGHT_STD, generator=generator)
