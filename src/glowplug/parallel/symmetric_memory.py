"""All contact with torch's symmetric memory, through which GPUs read each other's buffers.

torch's pipelines wait for the other ranks in a kernel that has no timeout, and that aborting the
group does not end. So a rank must not enter one once it knows of a failure.
"""

import importlib
import platform
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from glowplug._util.environment import is_switched_off
from glowplug._util.messages import give_warning
from glowplug.errors import FallbackWarning
from glowplug.parallel.exchange import Exchange
from glowplug.parallel.thresholds import can_ask_other_ranks

_SWITCH = "GLOWPLUG_SYMMETRIC_MEMORY"
# torch's public ops take only its own products, so these private functions are used.
_FUNCTIONS = (
    "get_symm_mem_workspace",
    "_pipelined_all_gather_and_consume",
    "_pipelined_produce_and_all2all",
)
_TRIAL_BYTES = 1024
# What the ranks of each process group have decided.
_decisions: "WeakKeyDictionary[Any, bool]" = WeakKeyDictionary()


def _library() -> Any:
    return importlib.import_module("torch.distributed._symmetric_memory")


def is_usable(exchange: Exchange, device: torch.device) -> bool:
    """Whether all ranks have it. They decide that together, at the first call.

    A CUDA graph never uses it: torch frees the workspace when a later call needs a larger one.
    """
    if device.type != "cuda" or not can_ask_other_ranks(device):
        return False
    if exchange.group not in _decisions:
        cards = exchange.ranks.gather(_describe_card(exchange, device))
        _decisions[exchange.group] = are_all_peers(cards) and _try_out(exchange, device)
    return _decisions[exchange.group]


def _describe_card(exchange: Exchange, device: torch.device) -> dict[str, Any] | None:
    """Return this rank's card and those that it can read, or None if it cannot take part."""
    if is_switched_off(_SWITCH) or "cuda:nccl" not in dist.get_backend_config(exchange.group):
        return None
    try:
        if not all(hasattr(_library(), name) for name in _FUNCTIONS):
            return None
    except ImportError:
        return None
    names = [
        f"{platform.node()}/{torch.cuda.get_device_properties(index).uuid}"
        for index in range(torch.cuda.device_count())
    ]
    peers = [
        name
        for index, name in enumerate(names)
        if index != device.index and torch.cuda.can_device_access_peer(device.index, index)
    ]
    return {"name": names[device.index], "peers": peers}


def are_all_peers(cards: list[Any]) -> bool:
    """Whether each rank's card can read the memory of every other rank's."""
    if None in cards:
        return False
    return all(
        other["name"] in card["peers"] for card in cards for other in cards if other is not card
    )


def _try_out(exchange: Exchange, device: torch.device) -> bool:
    """Peer access is not all that it needs: a driver or a container may refuse to share memory."""
    failure = None
    try:
        with torch.cuda.device(device):
            _library().get_symm_mem_workspace(exchange.group.group_name, _TRIAL_BYTES)
    except RuntimeError as error:
        failure = f"{error!r:.300}"
    for rank, reason in enumerate(exchange.ranks.gather(failure)):
        if reason is not None:
            message = f"NCCL takes the place of symmetric memory, which rank {rank} lacks: {reason}"
            give_warning(message, FallbackWarning, stacklevel=2)
            return False
    return True


def all_gather_and_consume(
    exchange: Exchange, own: Tensor, gathered: Tensor, consume: Callable[[int, Tensor], None]
) -> None:
    """`own` is `[bytes]`, and `gathered: [ranks, bytes]` gets those of the other ranks."""
    exchange.ranks.health.begin_exchange()
    with torch.cuda.device(own.device):
        _library()._pipelined_all_gather_and_consume(
            own,
            lambda message, rank: consume(rank, message),
            gathered.view(-1),
            exchange.group.group_name,
            ag_out_needed=False,
        )


def produce_and_scatter(
    exchange: Exchange, produce: Callable[[int, Tensor], None], parts: Tensor
) -> None:
    """`parts: [ranks, chunk, width]` gets what each rank produces for this one."""
    exchange.ranks.health.begin_exchange()
    with torch.cuda.device(parts.device):
        _library()._pipelined_produce_and_all2all(
            produce, parts.flatten(0, 1), exchange.group.group_name
        )
