"""What fusion has found, as data."""

from dataclasses import asdict, dataclass
from typing import Any

from glowplug.fusion.kinds import KINDS


@dataclass(frozen=True)
class Match:
    """One place in a graph where a kind feeds `layers`, which are paths from the compiled module.

    backends: each layer's. On `torch`, torch's own operations stand in for the kernel.
    residual: the addition before it is a part of the kernel too.
    reason: why it was left unfused, if it was.
    """

    kind: str
    layers: tuple[str, ...]
    backends: tuple[str, ...] = ()
    residual: bool = False
    reason: str | None = None


@dataclass(frozen=True)
class FusionReport:
    """A place in a graph counts once, however often it is compiled and whichever blocks run it.

    graphs: how many graphs have been compiled.
    """

    matches: tuple[Match, ...]
    skipped: tuple[Match, ...]
    graphs: int

    @property
    def counts(self) -> dict[str, int]:
        """The number of matches of each kind."""
        return {kind: sum(match.kind == kind for match in self.matches) for kind in KINDS}

    @property
    def triton_counts(self) -> dict[str, int]:
        """The same, for only those that run as a Triton kernel."""
        kinds = [match.kind for match in self.matches if "torch" not in match.backends]
        return {kind: kinds.count(kind) for kind in KINDS}

    def to_dict(self) -> dict[str, Any]:
        return {"counts": self.counts, "triton_counts": self.triton_counts, **asdict(self)}
