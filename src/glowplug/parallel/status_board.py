"""What ranks tell each other through their group's store, which works when collectives fail."""

import json
import uuid
from dataclasses import asdict, dataclass, field
from datetime import timedelta
from typing import Any

import torch.distributed as dist

_CONNECT_TIMEOUT = timedelta(seconds=3)


@dataclass
class Status:
    """What a rank tells the others.

    Attributes:
        beat: Rises with each write.
        exchanges: How many collectives it has begun.
        is_watching: It will write again, and so still needs the store.
        is_busy: It is watching since it is within a call, or ahead of another rank.
        failures: Its latest exceptions. Each is `exchanges` at that time, how many exceptions it
            has had at that value, and a message.
        verdict: Why the group cannot be used any more, as a message and the ranks to blame.
    """

    beat: int = 0
    exchanges: int = 0
    is_watching: bool = False
    is_busy: bool = False
    failures: list[tuple[int, int, str]] = field(default_factory=list)
    verdict: tuple[str, list[int]] | None = None


class StatusBoard:
    """One rank's access to the statuses of all.

    Args:
        store: The group's.
        name: Tells the keys of this board from those of others in the store.

    Attributes:
        is_lost: The store no longer answers. That alone is no error: its host may have finished.
    """

    def __init__(self, store: Any, name: str, *, rank: int, size: int) -> None:
        self.is_lost = False
        self._rank = rank
        self._unseen = set(range(size)) - {rank}
        self._seen: list[int] = []
        # A TCP store's server ends with the store that began it, whatever other connections it has.
        self._groups_store = store
        try:
            connection = own_connection(store)
            # A store may outlive a group, and still have the verdict on an earlier one.
            generation = connection.add(f"{name}/generation/{rank}", 1)
            self._store = dist.PrefixStore(f"{name}/{generation}", connection)
        except RuntimeError:
            self.is_lost = True

    def read(self) -> dict[int, Status]:
        """Return the status of each other rank that has written one."""
        if self.is_lost:
            return {}
        try:
            # To read a key that is not there would block.
            self._seen += [rank for rank in self._unseen if self._store.check([str(rank)])]
            self._unseen.difference_update(self._seen)
            texts = self._store.multi_get([str(rank) for rank in self._seen]) if self._seen else []
            statuses = [Status(**json.loads(text)) for text in texts]
        except (RuntimeError, json.JSONDecodeError):
            # The store of torch's fake group gives back no text.
            self.is_lost = True
            return {}
        return dict(zip(self._seen, statuses, strict=True))

    def write(self, own: Status) -> None:
        if self.is_lost:
            return
        own.beat += 1
        try:
            self._store.set(str(self._rank), json.dumps(asdict(own)))
        except RuntimeError:
            self.is_lost = True


def own_connection(store: Any) -> Any:
    """Return keys that the ranks share, for a thread of ours.

    While one thread waits on a TCP store, as in `new_group`, no other can use its connection.
    """
    server: Any = store
    while isinstance(server, dist.PrefixStore):
        server = server.underlying_store
    if not isinstance(server, dist.TCPStore):
        return store
    # torch does not tell the group's prefix, so the first rank to get here chooses another.
    prefix = store.compare_set("glowplug/prefix", "", uuid.uuid4().hex).decode()
    try:
        # If the server has just died, `clone` would retry for the whole of the group's timeout.
        connection = dist.TCPStore(server.host, server.port, timeout=_CONNECT_TIMEOUT)
        connection.set_timeout(store.timeout)
    except dist.DistError:
        connection = server
    return dist.PrefixStore(prefix, connection)
