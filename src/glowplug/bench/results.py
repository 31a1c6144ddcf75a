"""What a benchmark run measured, and its JSON form. `docs/benchmarking.md` lists the keys."""

from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from typing import Any

from glowplug.bench.cases import Case
from glowplug.bench.peers.base import Unavailable
from glowplug.bench.timing import Timing

VERSION = 1
_MAX_REASON = 300
# What a result says of a peer until that has been timed.
NOT_REACHED = "the run ended before its turn"


def reason(error: BaseException) -> str:
    """Return one short line for any library's exception."""
    text = " ".join(str(error).split())
    if not isinstance(error, Unavailable):
        text = f"{type(error).__name__}: {text}"
    return text if len(text) <= _MAX_REASON else text[: _MAX_REASON - 3] + "..."


@dataclass
class Result:
    """One case, with its suite's `measure`. Without `timing`, see `failure`.

    peers: by name, a timing or the reason for none.
    notes: by peer, how its timed work differs from ours.
    facts: whatever else describes the case, such as its spec and its share of a ceiling.
    """

    measure: str
    layer: str
    size: str
    suite: str = ""
    timing: Timing | None = None
    failure: str | None = None
    peers: dict[str, Timing | str] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, measure: str, case: Case, size: str | None = None) -> "Result":
        return cls(measure, case.layer, size or case.size, facts=case.to_dict())

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> "Result":
        """Undo `asdict`, which is how a result leaves a worker process."""
        timing = None if fields["timing"] is None else Timing(**fields["timing"])
        peers = {name: cls.peer_from_fields(peer) for name, peer in fields["peers"].items()}
        return replace(cls(**fields), timing=timing, peers=peers)

    @staticmethod
    def peer_from_fields(peer: dict[str, float] | str) -> Timing | str:
        return peer if isinstance(peer, str) else Timing(**peer)

    @property
    def id(self) -> str:
        return f"{self.measure}: {self.layer}: {self.size}"

    def figure(self, against: str) -> float | None:
        """Return how many times faster than a peer this is, or its share of "bandwidth"."""
        if against == "bandwidth":
            return self.facts.get("bandwidth_share")
        peer = self.peers.get(against)
        return (
            peer.time_us / self.timing.time_us if self.timing and isinstance(peer, Timing) else None
        )

    def to_dict(self) -> dict[str, Any]:
        peers = {
            name: {"missing": peer}
            if isinstance(peer, str)
            else {**asdict(peer), "ratio": self.figure(name), "note": self.notes.get(name)}
            for name, peer in self.peers.items()
        }
        names = {"id": self.id, "suite": self.suite, "layer": self.layer, "size": self.size}
        timing = asdict(self.timing) if self.timing else {"time_us": None}
        return {**names, **timing, "failure": self.failure, **self.facts, "peers": peers}


@dataclass
class Report:
    """`skipped` maps a suite to what of it was not run, and why."""

    target: str
    device: dict[str, Any] | None
    host: dict[str, Any]
    versions: dict[str, str | None]
    date: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    results: list[Result] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    goals: list[dict[str, Any]] = field(default_factory=list)
    comparison: dict[str, Any] | None = None
    error: str | None = None

    @property
    def failed(self) -> int:
        return bool(self.error) + sum(result.failure is not None for result in self.results)

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            **vars(self),
            "results": [result.to_dict() for result in self.results],
            "skipped": [{"suite": suite, "reason": why} for suite, why in self.skipped.items()],
        }
