"""Join the ranks that torchrun has started, for the commands that take `--tp`."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated

import torch
import torch.distributed as dist
from typer import Option

from glowplug._util.checks import check_count, check_device, check_positive
from glowplug.parallel.ranks import RankGroup

# One rank may wait this long for another's download or compiles.
DEFAULT_TIMEOUT_SECONDS = 1800.0
_MAX_TIMEOUT_SECONDS = 7 * 24 * 3600

Timeout = Annotated[
    float, Option(help="With --tp: the seconds that a rank waits for the others before it fails.")
]


@dataclass(frozen=True)
class Launch:
    """This process among those that torchrun has started: in all, and on this machine."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1


def find_launch() -> Launch:
    """Read torchrun's environment variables. Without them, this process is the only rank."""
    # A cluster may set RANK and WORLD_SIZE for every process in a container.
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    values = [os.environ.get(name, "") for name in names]
    if not all(value.isdecimal() for value in values):
        return Launch()
    return Launch(*map(int, values))


def own_launch() -> Launch:
    """Like `find_launch`, but a program that one of torchrun's ranks has started is alone.

    Such a program, as a trainer's server, inherits the variables. But only a process that torchrun
    has started itself leads a session.
    """
    return find_launch() if os.getsid(0) == os.getpid() else Launch()


def check_tp(command: str, tp: int | None) -> None:
    """Raise unless torchrun has started `tp` ranks. `command` is as "generate MODEL"."""
    # A rank may run under a wrapper, such as a profiler.
    size = (own_launch() if tp in (None, 1) else find_launch()).size
    if tp is None:
        if size > 1:
            raise ValueError(
                f"torchrun has started {size} ranks, but --tp is not given. "
                f"Run: {_command_line(command, size)}"
            )
    elif check_count("--tp", tp) != size:
        found = f"torchrun has started {size}" if size > 1 else "this is the only one"
        raise ValueError(
            f"--tp {tp} needs {tp} {'ranks' if tp > 1 else 'rank'}, and {found}. "
            f"Run: {_command_line(command, tp)}"
        )


def _command_line(command: str, tp: int) -> str:
    return f"torchrun --nproc-per-node {tp} -m glowplug {command} --tp {tp}"


def own_device(command: str, device: str | None) -> torch.device:
    """Return the device of one of several ranks. `device` is the value of `--device`."""
    launch = find_launch()
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    chosen = check_device(device)
    if chosen.type == "cpu":
        return chosen
    if chosen.type != "cuda":
        raise ValueError(f"with --tp, --device must be cuda or cpu, got {device}")
    if chosen.index is not None and launch.local_size > 1:
        raise ValueError(
            f"--device {device} would put all {launch.local_size} ranks on one GPU. Leave it out, "
            f"and choose the GPUs with CUDA_VISIBLE_DEVICES: {_command_line(command, launch.size)}"
        )
    num_gpus = torch.cuda.device_count()
    if num_gpus == 0:
        raise ValueError(f"--device {device} needs a GPU, and torch finds none")
    if launch.local_size > num_gpus:
        raise ValueError(
            f"each rank needs a GPU of its own, but this machine has {launch.local_size} ranks, "
            f"and torch finds GPUs for {num_gpus}. Run: {_command_line(command, num_gpus)}"
        )
    if chosen.index is not None and chosen.index >= num_gpus:
        raise ValueError(f"there is no {device}")
    return torch.device("cuda", launch.local_rank if chosen.index is None else chosen.index)


@contextmanager
def joining(
    command: str, tp: int | None, device: str | None, timeout: float
) -> Iterator[RankGroup]:
    """Be one of torchrun's ranks within the block. If it raises on one rank, it raises on all.

    A rank's GPU becomes its current device. With one rank, there is no process group. `tp` must
    have passed `check_tp`.
    """
    if check_positive("--timeout", timeout) > _MAX_TIMEOUT_SECONDS:
        raise ValueError(f"--timeout must be at most {_MAX_TIMEOUT_SECONDS} seconds")
    if tp in (None, 1):
        yield RankGroup(None)
        return
    rank_device = own_device(command, device)
    on_gpu = rank_device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(rank_device)
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        timeout=timedelta(seconds=timeout),
        device_id=rank_device if on_gpu else None,
    )
    try:
        ranks = RankGroup(dist.group.WORLD)
        with ranks.reporting():
            yield ranks
            # No rank ends well unless all do.
            ranks.gather(None)
    except BaseException:
        if on_gpu:
            # Destroying the group would wait for collectives that no other rank will join.
            ranks.group.abort()
        raise
    finally:
        # NCCL waits until the CUDA graphs that hold its collectives are gone.
        gc.collect()
        dist.destroy_process_group()
