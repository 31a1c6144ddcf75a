"""What `Fusion` has matched, as data."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from glowplug.fusion.kinds import KINDS

# Released programs compare counts with a dict of the kinds in `KINDS`, so these are unlisted at 0.
_LATER_KINDS = ("norm_rope", "attention_quant", "all_reduce_norm", "sequence_parallel", "async_tp")


@dataclass(frozen=True)
class Match:
    """One place in a model that a kind of fusion has matched.

    Attributes:
        kind: The name of the argument of `Fusion` that turns it on, such as `"rms_norm"`.
        layers: The layers' paths from the compiled module.
        backends: Each layer's back end. On `torch`, PyTorch's operations stand in for the kernel.
        residual: Whether the addition before the norm is part of the kernel too.
        reason: Why the place was left unfused, or None if it was fused.
        head_norms: For `norm_rope`, those of "q" and "k" whose norm is part of the kernel too.
    """

    kind: str
    layers: tuple[str, ...]
    backends: tuple[str, ...] = ()
    residual: bool = False
    reason: str | None = None
    head_norms: tuple[str, ...] = ()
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
        """The number of fused places of each kind.

        Those other than `rms_norm` and `silu_mul` are listed only once they have matched, and read
        as 0 before that.
        """
        return _count_by_kind(self.matches)

    @property
    def triton_counts(self) -> dict[str, int]:
        """The same as `counts`, for only those that run as a Triton kernel."""
        return _count_by_kind([match for match in self.matches if not match._uses_fallback])

    def to_dict(self) -> dict[str, Any]:
        """Return the fields and both counts, in a form that `json.dumps` takes."""
        fields = asdict(self, dict_factory=_without_private_fields)
        return {"counts": dict(self.counts), "triton_counts": dict(self.triton_counts), **fields}


class _Counts(dict[str, int]):
    """Reads as 0 for a kind that is not listed."""

    def __missing__(self, kind: str) -> int:
        if kind in _LATER_KINDS:
            return 0
        raise KeyError(kind)


def _count_by_kind(matches: Sequence[Match]) -> dict[str, int]:
    kinds = [match.kind for match in matches]
    listed = [*KINDS, *(kind for kind in _LATER_KINDS if kind in kinds)]
    return _Counts({kind: kinds.count(kind) for kind in listed})


def _without_private_fields(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: value for name, value in fields if not name.startswith("_")}
