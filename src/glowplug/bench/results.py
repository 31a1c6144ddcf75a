"""What a benchmark run measured, and its JSON form. `docs/benchmarking.md` lists the keys."""

from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from typing import Any

from glowplug._util.text import describe_error, one_line
from glowplug.backends.choices import VENDOR
from glowplug.bench.cases import Case
from glowplug.bench.peers.base import Unavailable
from glowplug.tuning.timing import Timing

# Of the JSON's format.
VERSION = 1
# What a result says of a peer until that has been timed.
NOT_REACHED = "the run ended before its turn"
# The peer that a case gets if its layer hands the call to the vendor route.
OWN_KERNEL = "Glowplug's Triton"


def reason(error: BaseException) -> str:
    """Return one short line for any library's exception."""
    return one_line(str(error)) if isinstance(error, Unavailable) else describe_error(error)


@dataclass
class Result:
    """The time of one case, beside the times of its peers: other libraries doing the same work.

    measure: what the case's suite measures, such as "device" or "launch".
    timing: None if the case failed, and then `failure` says why.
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
        """Return a result for `case` that has no times yet."""
        return cls(measure, case.layer, size or case.size, facts=case.to_dict())

    @property
    def id(self) -> str:
        """The name by which `--compare` finds this case in another run."""
        return f"{self.measure}: {self.layer}: {self.size}"

    def figure(self, against: str) -> float | None:
        """Return the speedup over a peer, or for "bandwidth" the share of the card's bandwidth."""
        if against == "bandwidth":
            return self.facts.get("bandwidth_share")
        peer = self.peers.get(against)
        if self.timing is None or not isinstance(peer, Timing):
            return None
        return peer.time_us / self.timing.time_us

    def own_figure(self, against: str) -> float | None:
        """As `figure`, but of Glowplug's own kernel where the vendor's has run the case."""
        figure = self.figure(against)
        if figure is None or self.facts.get("kernel") != VENDOR:
            return figure
        vendors_speedup = self.figure(OWN_KERNEL)
        return None if vendors_speedup is None else figure / vendors_speedup

    def to_dict(self) -> dict[str, Any]:
        timing = {"time_us": None} if self.timing is None else asdict(self.timing)
        return {
            "id": self.id,
            "suite": self.suite,
            "layer": self.layer,
            "size": self.size,
            **timing,
            "failure": self.failure,
            **self.facts,
            "peers": {name: self._peer_to_dict(name) for name in self.peers},
        }

    def _peer_to_dict(self, name: str) -> dict[str, Any]:
        peer = self.peers[name]
        if isinstance(peer, str):
            return {"missing": peer}
        return {**asdict(peer), "ratio": self.figure(name), "note": self.notes.get(name)}


@dataclass(frozen=True)
class Regression:
    """A case that has become slower. `new_us` is None if it now fails."""

    id: str
    old_us: float
    new_us: float | None


@dataclass(frozen=True)
class Comparison:
    """A run against an earlier one. `compared` counts the cases that both have."""

    baseline_machine: str
    same_machine: bool
    compared: int
    regressions: list[Regression]


def utc_timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


@dataclass
class Report:
    """A whole run of `glowplug bench`.

    skipped: by suite, what of it was not run, and why.
    error: why the run ended early, unless that was the time budget or Ctrl-C.
    """

    target: str
    device: dict[str, Any] | None
    host: dict[str, Any]
    versions: dict[str, str | None]
    date: str = field(default_factory=utc_timestamp)
    results: list[Result] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    goals: list[dict[str, Any]] = field(default_factory=list)
    comparison: Comparison | None = None
    error: str | None = None

    @property
    def failed(self) -> bool:
        """Whether the run, or any case of it, failed."""
        return self.error is not None or any(each.failure is not None for each in self.results)

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "target": self.target,
            "device": self.device,
            "host": self.host,
            "versions": self.versions,
            "date": self.date,
            "results": [result.to_dict() for result in self.results],
            "skipped": [{"suite": suite, "reason": why} for suite, why in self.skipped.items()],
            "goals": self.goals,
            "comparison": None if self.comparison is None else asdict(self.comparison),
            "error": self.error,
        }
