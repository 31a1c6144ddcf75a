"""What a warmup did."""

from dataclasses import dataclass, field
from typing import Any

REPORT_VERSION = 1


@dataclass
class UnitReport:
    """One unit, which stood for `count` layers.

    `binaries` names all that it needs. A binary that several units share counts toward `compiled`,
    `cached` and `seconds` only in the first of them. `deferred` says why some of b12x's could not
    be built ahead, and so compile on the GPU that warms the unit.
    """

    name: str
    count: int = 1
    binaries: tuple[str, ...] = ()
    compiled: int = 0
    cached: int = 0
    seconds: float = 0.0
    scratch_bytes: int = 0
    error: BaseException | None = None
    deferred: str | None = None
    buckets: int = 0

    def to_dict(self) -> dict[str, Any]:
        error = None if self.error is None else f"{type(self.error).__name__}: {self.error}"
        return {**vars(self), "binaries": list(self.binaries), "error": error}


@dataclass
class WarmupReport:
    """`binaries` counts distinct ones. `on_gpu` is False if none was loaded on a device.

    `received` counts those of the `cached` that other ranks sent.
    """

    target: str | None
    on_gpu: bool
    units: list[UnitReport]
    binaries: int
    seconds: float
    unsupported: dict[str, str] = field(default_factory=dict)
    received: int = 0
    dry_run: bool = False

    @property
    def compiled(self) -> int:
        return sum(unit.compiled for unit in self.units)

    @property
    def cached(self) -> int:
        return sum(unit.cached for unit in self.units)

    @property
    def failed(self) -> int:
        return sum(unit.error is not None for unit in self.units)

    @property
    def deferred(self) -> int:
        return sum(unit.deferred is not None for unit in self.units)

    @property
    def scratch_bytes(self) -> int:
        """A bound on temporary memory. Layers run in turn and free theirs, so it is one layer's."""
        return max((unit.scratch_bytes for unit in self.units), default=0)

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": REPORT_VERSION,
            "target": self.target,
            "on_gpu": self.on_gpu,
            "units": len(self.units),
            "binaries": self.binaries,
            "compiled": self.compiled,
            "cached": self.cached,
            "received": self.received,
            "failed": self.failed,
            "deferred": self.deferred,
            "dry_run": self.dry_run,
            "seconds": round(self.seconds, 3),
            "scratch_bytes": self.scratch_bytes,
            "unsupported": [{"name": k, "reason": v} for k, v in self.unsupported.items()],
            "details": [unit.to_dict() for unit in self.units],
        }

    def __str__(self) -> str:
        what = f"{len(self.units)} units, {self.binaries} binaries for {self.target or 'no GPU'}"
        if self.dry_run:
            buckets = sum(unit.buckets for unit in self.units)
            return what + f", and those of {buckets} b12x buckets" * bool(buckets)
        counts = f"{self.compiled} compiled, {self.cached} cached, {self.failed} failed"
        return f"{what}: {counts}, in {self.seconds:.1f} s"


class WarmupError(RuntimeError):
    """Some units failed. The others finished, and `report` has them all."""

    def __init__(self, report: WarmupReport) -> None:
        failures = [
            f"{unit.name}: {type(unit.error).__name__}: {unit.error}"
            for unit in report.units
            if unit.error is not None
        ]
        super().__init__(f"warmup failed for {'; '.join(failures)}")
        self.report = report

    def __reduce__(self) -> tuple[type, tuple[WarmupReport]]:
        return type(self), (self.report,)
