"""Find out which rank has died or failed, so that the others neither hang nor have to guess.

A collective cannot tell that: it only breaks or times out. So while a rank is exchanging, a thread
writes its `_Status` to the group's store a few times a second, and reads those of the others.
"""

import atexit
import json
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any
from weakref import WeakSet

import torch.distributed as dist

from glowplug._util.text import printable
from glowplug.errors import RankError

BEAT_SECONDS = 0.25
# Once a collective has broken, a rank that misses this many beats counts as dead.
_MISSED_BEATS = 8
# Without such an error it takes this much of the group's timeout. At the timeout itself, NCCL's
# watchdog would end the process.
_PART_OF_TIMEOUT = 0.9
_MAX_MESSAGE_LENGTH = 2000
_FAILURES_KEPT = 4

_monitors: "WeakSet[HealthMonitor]" = WeakSet()


@dataclass
class _Status:
    """What a rank tells the others.

    Attributes:
        beat: Rises with each write.
        exchanges: How many collectives it has begun.
        failures: Its latest exceptions, each as `exchanges` at that time and a message.
        verdict: Why the group cannot be used any more, as a message and the ranks to blame.
    """

    beat: int = 0
    exchanges: int = 0
    failures: list[tuple[int, str]] = field(default_factory=list)
    verdict: tuple[str, list[int]] | None = None


@dataclass
class _Peer:
    """Another rank, as last seen. Silence counts in our own beats, in case we were paused too."""

    status: _Status = field(default_factory=_Status)
    missed_beats: int = 0


class HealthMonitor:
    """Watches the other ranks of one group. After its verdict, every exchange raises `RankError`.

    An exception that all ranks raise at the same point, as for a bad argument, leaves them in step,
    and does no harm. One that only some raise is fatal as soon as another rank goes on.

    Args:
        store: The group's.
        name: Tells the keys of this monitor from those of others in the store.
        timeout_seconds: The group's.
        abort: Ends the collectives that are waiting on the device.
    """

    def __init__(
        self,
        store: Any,
        name: str,
        *,
        rank: int,
        size: int,
        timeout_seconds: float,
        abort: Callable[[], None],
    ) -> None:
        self._rank = rank
        self._timeout_seconds = timeout_seconds
        self._patience_beats = max(_MISSED_BEATS, _PART_OF_TIMEOUT * timeout_seconds / BEAT_SECONDS)
        self._abort = abort
        self._own = _Status()
        self._peers = {other: _Peer() for other in range(size) if other != rank}
        self._has_lost_store = False
        try:
            # A store may outlive a group, and still have the verdict on an earlier one.
            generation = store.add(f"{name}/generation/{rank}", 1)
            self._store = dist.PrefixStore(f"{name}/{generation}", store)
        except RuntimeError:
            self._has_lost_store = True
        # The values of `exchanges` at which this rank has raised.
        self._failed_at: set[int] = set()
        self._open_calls = 0
        self._poll_lock = threading.Lock()
        self._thread_lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._stop = threading.Event()
        _monitors.add(self)

    def check(self) -> None:
        """Raise `RankError` if there is a verdict."""
        if self._own.verdict is not None:
            raise RankError(*self._own.verdict)

    def begin_exchange(self) -> None:
        """Call this before each collective, and before each replay of a graph that has some."""
        if self._own.exchanges in self._failed_at:
            self._wait_until_all_have_failed()
        self.check()
        self._own.exchanges += 1
        self._ensure_thread()

    @contextmanager
    def in_call(self) -> Iterator[None]:
        """Keep beating during the block, even if it makes no exchange for a long time."""
        with self._thread_lock:
            self._open_calls += 1
        try:
            self._ensure_thread()
            yield
        finally:
            with self._thread_lock:
                self._open_calls -= 1

    def report(self, error: BaseException) -> None:
        """Tell the others that this rank has left a call by an exception."""
        own = self._own
        if own.exchanges not in self._failed_at:
            self._failed_at.add(own.exchanges)
            message = printable(f"{type(error).__name__}: {error}"[:_MAX_MESSAGE_LENGTH])
            own.failures = [*own.failures, (own.exchanges, message)][-_FAILURES_KEPT:]
            self._poll()

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Turn the error of a collective into a `RankError`, if another rank is its cause."""
        try:
            yield
        except RankError:
            raise
        except RuntimeError as error:
            self._find_cause()
            if self._own.verdict is None:
                raise
            raise RankError(*self._own.verdict) from error

    def _find_cause(self) -> None:
        self._poll()
        beats_before = {rank: peer.status.beat for rank, peer in self._peers.items()}
        silent = list(self._peers)
        for _ in range(_MISSED_BEATS):
            is_long_silent = all(self._peers[rank].missed_beats > _MISSED_BEATS for rank in silent)
            if self._own.verdict is not None or is_long_silent:
                break
            time.sleep(BEAT_SECONDS)
            self._poll()
            silent = [
                rank for rank in silent if self._peers[rank].status.beat == beats_before[rank]
            ]
        if silent:
            self._blame_silent(silent)
        elif behind := self._ranks_behind():
            self._decide(f"{_names(behind)} did not join an exchange in time", behind)
        self._poll()

    def stop(self) -> None:
        """End the thread for good, after a last write."""
        self._stop.set()
        thread = self._thread
        if thread is not None:
            thread.join(_MISSED_BEATS * BEAT_SECONDS)

    # The thread

    def _ensure_thread(self) -> None:
        with self._thread_lock:
            if self._thread is None and not self._stop.is_set():
                self._thread = threading.Thread(
                    target=self._watch, name="glowplug-health", daemon=True
                )
                self._thread.start()

    def _watch(self) -> None:
        """Beat until all ranks have caught up and nothing is going on."""
        for peer in self._peers.values():
            peer.missed_beats = 0
        exchanges, stalled_beats = self._own.exchanges, 0
        while True:
            is_stopping = self._stop.wait(BEAT_SECONDS)
            stalled_beats = stalled_beats + 1 if self._own.exchanges == exchanges else 0
            exchanges = self._own.exchanges
            self._poll(counts_beats=True)
            if stalled_beats > self._patience_beats:
                self._give_up_on_silent_ranks()
            with self._thread_lock:
                is_active = self._open_calls > 0 or self._own.exchanges != exchanges
                awaits_others = not self._has_lost_store and bool(self._ranks_behind())
                is_over = is_stopping or self._own.verdict is not None
                if is_over or not (is_active or awaits_others):
                    self._thread = None
                    return

    def _give_up_on_silent_ranks(self) -> None:
        """NCCL does not notice a rank that has died, and no timeout covers a CUDA graph."""
        silent = [
            rank
            for rank in self._ranks_behind()
            if self._has_lost_store or self._peers[rank].missed_beats > self._patience_beats
        ]
        if silent:
            self._blame_silent(silent)
            self._poll()

    # The store

    def _poll(self, *, counts_beats: bool = False) -> None:
        """Read the others' status, look for a verdict in it, and write our own."""
        with self._poll_lock:
            if self._has_lost_store:
                return
            try:
                self._read_peers(counts_beats)
                self._judge_peers()
                self._own.beat += 1
                self._store.set(str(self._rank), json.dumps(asdict(self._own)))
            except (RuntimeError, json.JSONDecodeError):
                # That is no error yet: the store's host may have finished first. And the store of
                # torch's fake group gives back no text.
                self._has_lost_store = True

    def _read_peers(self, counts_beats: bool) -> None:
        # To read a key that is not there would block.
        ranks = [
            rank
            for rank, peer in self._peers.items()
            if peer.status.beat > 0 or self._store.check([str(rank)])
        ]
        texts = self._store.multi_get([str(rank) for rank in ranks]) if ranks else []
        statuses = {
            rank: _Status(**json.loads(text)) for rank, text in zip(ranks, texts, strict=True)
        }
        for rank, peer in self._peers.items():
            status = statuses.get(rank, peer.status)
            if status.beat != peer.status.beat:
                peer.status, peer.missed_beats = status, 0
            elif counts_beats:
                peer.missed_beats += 1

    # Verdicts

    def _judge_peers(self) -> None:
        for rank, peer in self._peers.items():
            if peer.status.verdict is not None:
                self._decide(*peer.status.verdict)
            for exchanges, message in peer.status.failures:
                if exchanges < self._own.exchanges and exchanges not in self._failed_at:
                    self._decide(f"rank {rank} failed with {message}", [rank])

    def _wait_until_all_have_failed(self) -> None:
        """After an exception, our next collective must not be paired with one of the old call."""
        exchanges = self._own.exchanges
        deadline = time.monotonic() + self._timeout_seconds
        while self._own.verdict is None:
            self._poll()
            others = [
                rank
                for rank, peer in self._peers.items()
                if all(failed_at != exchanges for failed_at, _ in peer.status.failures)
            ]
            if not others or self._has_lost_store:
                return
            if time.monotonic() > deadline:
                _, message = self._own.failures[-1]
                self._decide(f"rank {self._rank} failed with {message}", [self._rank])
            time.sleep(BEAT_SECONDS / 10)

    def _ranks_behind(self) -> list[int]:
        begun = self._own.exchanges
        return [rank for rank, peer in self._peers.items() if peer.status.exchanges < begun]

    def _blame_silent(self, ranks: list[int]) -> None:
        if self._has_lost_store and len(self._peers) > 1:
            self._decide("rank 0, or the launcher, has died: the group's store is gone", [0])
        else:
            self._decide(f"{_names(ranks)} died, or did not make the same call in time", ranks)

    def _decide(self, message: str, ranks: list[int]) -> None:
        """The first verdict stands. Later failures only follow from it."""
        if self._own.verdict is None:
            self._own.verdict = message, ranks
            self._abort()


def _names(ranks: Sequence[int]) -> str:
    return " and ".join(f"rank {rank}" for rank in ranks)


@atexit.register
def _stop_all() -> None:
    """A daemon thread that is within torch's code would crash the exit."""
    for monitor in list(_monitors):
        monitor.stop()
