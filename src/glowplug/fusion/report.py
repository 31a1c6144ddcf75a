"""What `Fusion` has matched, as data."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from glowplug.fusion.kinds import KINDS


@dataclass(frozen=True)
class Match:
    """One place in a model where a kind of fusion computes the input of `Linear` layers.

    Attributes:
        kind: `"rms_norm"` or `"silu_mul"`.
        layers: The layers' paths from the compiled module.
        backends: Each layer's back end. On `torch`, PyTorch's operations stand in for the kernel.
        residual: Whether the addition before the norm is part of the kernel too.
        reason: Why the place was left unfused, or None if it was fused.
    """

    kind: str
    layers: tuple[str, ...]
    backends: tuple[str, ...] = ()
    residual: bool = False
    reason: str | None = None
    # Whether one of the layers runs on plain PyTorch.
    _uses_fallback: bool = field(default=False, repr=False, compare=False)


@dataclass(frozen=True)
class FusionReport:
    """What a `Fusion` has found in the graphs that it has compiled.

    A place in a graph counts once, however often it is compiled and however many blocks run it.

    Attributes:
        matches: The places that were fused.
        skipped: The places that matched but were left unfused, each with its `reason`.
        graphs: How many graphs have been compiled.
    """

    matches: tuple[Match, ...]
    skipped: tuple[Match, ...]
    graphs: int

    @property
    def counts(self) -> dict[str, int]:
        """The number of fused places of each kind."""
        return _count_by_kind(self.matches)

    @property
    def triton_counts(self) -> dict[str, int]:
        """The same as `counts`, for only those that run as a Triton kernel."""
        return _count_by_kind([match for match in self.matches if not match._uses_fallback])

    def to_dict(self) -> dict[str, Any]:
        """Return the fields and both counts, in a form that `json.dumps` takes."""
        fields = asdict(self, dict_factory=_without_private_fields)
        return {"counts": self.counts, "triton_counts": self.triton_counts, **fields}


def _count_by_kind(matches: Sequence[Match]) -> dict[str, int]:
    kinds = [match.kind for match in matches]
    return {kind: kinds.count(kind) for kind in KINDS}


def _without_private_fields(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: value for name, value in fields if not name.startswith("_")}
