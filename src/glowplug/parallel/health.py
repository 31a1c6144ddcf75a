"""Find out which rank has died or failed, so that the others neither hang nor have to guess.

A collective cannot tell that: it only breaks or times out. So while a rank is exchanging, a thread
writes its `Status` to the group's store a few times a second, and reads those of the others.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from glowplug._util.text import printable
from glowplug.errors import RankError
from glowplug.parallel.status_board import Status, StatusBoard

BEAT_SECONDS = 0.25
# Between two looks at the store, while the caller waits for the answer.
_QUICK_POLL_SECONDS = 0.01
# Once a collective has broken, a rank that misses this many beats counts as dead.
_MISSED_BEATS = 8
# Without such an error it takes this much of the group's timeout. At the timeout itself, NCCL's
# watchdog would end the process.
_PART_OF_TIMEOUT = 0.9
_MAX_MESSAGE_LENGTH = 2000
_FAILURES_KEPT = 4


@dataclass
class _Peer:
    """Another rank, as last seen. Silence counts in our own beats, in case we were paused too."""

    status: Status = field(default_factory=Status)
    missed_beats: int = 0

    def times_failed_at(self, exchanges: int) -> int:
        return max((times for at, times, _ in self.status.failures if at == exchanges), default=0)


class HealthMonitor:
    """Watches the other ranks of one group. After its verdict, every exchange raises `RankError`.

    An exception that all ranks raise at the same point, as for a bad argument, leaves them in step,
    and does no harm. One that only some raise is fatal as soon as another rank goes on.

    Call `stop` before the process exits: a daemon thread within torch's code would crash the exit.

    Args:
        store: The group's.
        name: Tells the keys of this monitor from those of others in the store.
        timeout_seconds: Returns the group's timeout, which its owner may change.
        abort: Ends the collectives that are waiting on the device.
    """

    def __init__(
        self,
        store: Any,
        name: str,
        *,
        rank: int,
        size: int,
        timeout_seconds: Callable[[], float],
        abort: Callable[[], None],
    ) -> None:
        self._rank = rank
        self._timeout_seconds = timeout_seconds
        self._abort = abort
        self._board = StatusBoard(store, name, rank=rank, size=size)
        self._own = Status()
        self._peers = {other: _Peer() for other in range(size) if other != rank}
        # How many calls this rank has left by an exception, by the value of `exchanges` then.
        self._times_failed: Counter[int] = Counter()
        # One exception may pass through several calls, each of which reports it.
        self._has_reported = False
        self._open_calls = 0
        self._poll_lock = threading.Lock()
        self._thread_lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._stop = threading.Event()

    def check(self) -> None:
        """Raise `RankError` if there is a verdict."""
        if self._own.verdict is not None:
            raise RankError(*self._own.verdict)

    def begin_exchange(self) -> None:
        """Call this before each collective, and before each replay of a graph that has some."""
        if self._own.exchanges in self._times_failed:
            self._wait_until_all_have_failed()
        self.check()
        self._own.exchanges += 1
        self._has_reported = False
        self._ensure_thread()

    def cancel_exchange(self) -> None:
        """Call this if the collective could not start: the others must see this rank as behind."""
        self._own.exchanges -= 1

    @contextmanager
    def in_call(self) -> Iterator[None]:
        """Keep beating during the block, even if it makes no exchange for a long time."""
        self._has_reported = False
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
        if self._has_reported:
            return
        self._has_reported = True
        own = self._own
        self._times_failed[own.exchanges] += 1
        message = printable(f"{type(error).__name__}: {error}"[:_MAX_MESSAGE_LENGTH])
        failure = own.exchanges, self._times_failed[own.exchanges], message
        own.failures = [*own.failures, failure][-_FAILURES_KEPT:]
        self._poll()

    def raise_cause(self, error: RuntimeError) -> None:
        """Raise `RankError` if another rank is the cause of a collective's error."""
        with self.in_call():
            self._find_cause()
        if self._own.verdict is not None:
            raise RankError(*self._own.verdict) from error

    def stop(self) -> None:
        """End the thread for good, and wait a moment for it to sign off."""
        self._stop.set()
        thread = self._thread
        # The garbage collector may call this on any thread.
        if thread is not None and thread is not threading.current_thread():
            thread.join(2 * _MISSED_BEATS * BEAT_SECONDS)

    # The thread

    def _ensure_thread(self) -> None:
        with self._thread_lock:
            if self._thread is None and not self._is_over():
                self._thread = threading.Thread(
                    target=self._watch, name="glowplug-health", daemon=True
                )
                self._thread.start()

    def _is_over(self) -> bool:
        return self._stop.is_set() or self._own.verdict is not None

    def _watch(self) -> None:
        """Beat until all ranks have caught up and nothing is going on."""
        for peer in self._peers.values():
            peer.missed_beats = 0
        exchanges, stalled_beats = self._own.exchanges, 0
        while not (self._stop.wait(BEAT_SECONDS) or self._is_over()):
            has_exchanged = self._own.exchanges != exchanges
            stalled_beats = 0 if has_exchanged else stalled_beats + 1
            exchanges = self._own.exchanges
            self._own.is_watching = True
            self._poll(counts_beats=True)
            self._give_up_on_silent_ranks(stalled_beats)
            if has_exchanged or self._open_calls > 0 or self._awaits_others():
                continue
            self._own.is_watching = False
            self._poll()
            with self._thread_lock:
                if self._open_calls == 0 and self._own.exchanges == exchanges:
                    self._thread = None
                    return
        self._sign_off()

    def _awaits_others(self) -> bool:
        if self._board.is_lost:
            return False
        is_any_busy = any(peer.status.is_busy for peer in self._peers.values())
        return is_any_busy or bool(self._ranks_behind()) or self._is_store_needed()

    def _is_store_needed(self) -> bool:
        """Rank 0 may host the store. If that ends while a rank reads it, torch prints an error."""
        if self._rank != 0 or self._board.is_lost:
            return False
        blamed = [] if self._own.verdict is None else self._own.verdict[1]
        watching = [rank for rank, peer in self._peers.items() if peer.status.is_watching]
        return any(rank not in blamed for rank in watching + self._ranks_behind())

    def _sign_off(self) -> None:
        """Write the last status. Rank 0 gives the others a moment to read it and do the same."""
        self._own.is_watching = False
        self._poll()
        deadline = time.monotonic() + _MISSED_BEATS * BEAT_SECONDS
        while self._is_store_needed() and time.monotonic() < deadline:
            time.sleep(_QUICK_POLL_SECONDS)
            self._poll()

    def _poll(self, *, counts_beats: bool = False) -> None:
        """Read the others' status, look for a verdict in it, and write our own."""
        with self._poll_lock:
            statuses = self._board.read()
            for rank, peer in self._peers.items():
                status = statuses.get(rank, peer.status)
                if status.beat != peer.status.beat:
                    peer.status, peer.missed_beats = status, 0
                elif counts_beats:
                    peer.missed_beats += 1
            self._judge_peers()
            own = self._own
            own.is_busy = own.is_watching and (self._open_calls > 0 or bool(self._ranks_behind()))
            self._board.write(own)

    # Verdicts

    def _judge_peers(self) -> None:
        for rank, peer in self._peers.items():
            if peer.status.verdict is not None:
                self._decide(*peer.status.verdict)
            for exchanges, times, message in peer.status.failures:
                if exchanges < self._own.exchanges and self._times_failed[exchanges] < times:
                    self._decide(f"rank {rank} failed with {message}", [rank])

    def _give_up_on_silent_ranks(self, stalled_beats: int) -> None:
        """NCCL does not notice a rank that has died, and no timeout covers a CUDA graph."""
        patience = max(_MISSED_BEATS, _PART_OF_TIMEOUT * self._timeout_seconds() / BEAT_SECONDS)
        if stalled_beats <= patience:
            return
        # A rank that died while it waited for this one is not behind.
        behind = self._ranks_behind()
        silent = [
            rank
            for rank, peer in self._peers.items()
            if (rank in behind or peer.status.is_busy) and peer.missed_beats > patience
        ]
        if silent:
            self._blame_silent(silent)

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

    def _wait_until_all_have_failed(self) -> None:
        """After an exception, our next collective must not be paired with one of the old call."""
        exchanges, times, message = self._own.failures[-1]
        deadline = time.monotonic() + self._timeout_seconds()
        while self._own.verdict is None:
            self._poll()
            peers = self._peers.values()
            if self._board.is_lost or all(p.times_failed_at(exchanges) >= times for p in peers):
                return
            if time.monotonic() > deadline:
                self._decide(f"rank {self._rank} failed with {message}", [self._rank])
            time.sleep(_QUICK_POLL_SECONDS)

    def _ranks_behind(self) -> list[int]:
        begun = self._own.exchanges
        return [rank for rank, peer in self._peers.items() if peer.status.exchanges < begun]

    def _blame_silent(self, ranks: list[int]) -> None:
        if self._board.is_lost and len(self._peers) > 1:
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
