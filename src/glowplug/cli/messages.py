"""Errors and warnings. Under torchrun, a machine shows them once and not for each of its ranks."""

import hashlib
import os
import re
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist

from glowplug.cli.output import say
from glowplug.cli.torchrun import own_launch

_STORE_TIMEOUT = timedelta(seconds=10)


def say_error(error: object) -> None:
    """Print the error that ends the command. Of several ranks, the first to fail does that."""
    launch, message = own_launch(), str(error)
    # What another rank has caused names that rank already.
    if launch.size > 1 and not re.match(r"rank \d+\b", message):
        message = f"rank {launch.rank}: {message}"
    _say_once("error", f"error: {message}")


def say_warning(warning: object) -> None:
    message = f"warning: {warning}"
    _say_once(hashlib.sha256(ascii(message).encode()).hexdigest(), message)


def _say_once(key: str, message: str) -> None:
    """Print unless another rank has, for this key. Return only once one of them has printed.

    torchrun ends all ranks as soon as one has failed. So if only rank 0 were to print, it might not
    get to. The ranks use torchrun's own store, since they may have no working process group.
    """
    is_said = False
    with suppress(RuntimeError):
        store = _store_of_torchrun()
        if store is not None:
            if store.add(key, 1) == 1:
                say(message)
                is_said = True
                store.set(f"{key}/said", "")
            store.wait([f"{key}/said"])
            return
    if not is_said:
        say(message)


def _store_of_torchrun() -> "dist.Store | None":
    """Return the keys of this machine and this attempt, if several ranks share them."""
    if own_launch().local_size == 1 or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return None
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    attempt, machine = os.environ.get("TORCHELASTIC_RESTART_COUNT"), os.environ.get("GROUP_RANK")
    store = dist.TCPStore(address, port, is_master=False, timeout=_STORE_TIMEOUT)
    return dist.PrefixStore(f"glowplug/messages/{attempt}/{machine}", store)
