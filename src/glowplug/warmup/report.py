"""What a warmup did."""

from dataclasses import dataclass, field
from typing import Any

REPORT_VERSION = 1


@dataclass
class UnitReport:
    """What warmup did for one unit.

    A binary that several units share counts toward `compiled`, `cached` and `seconds` only in the
    first of them.

    Attributes:
        count: the number of layers that the unit stood for.
        binaries: the names of all that it needs.
        compiled: how many were compiled.
        cached: how many came from the cache.
        scratch_bytes: a bound on the temporary memory of one call.
        error: why it failed, if it did.
        deferred: why some binaries could not be built ahead, and so compile on the GPU.
        buckets: its build jobs other than Triton's, such as one for each bucket of call sizes.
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

    @property
    def error_text(self) -> str | None:
        """The error's type and message."""
        return None if self.error is None else f"{type(self.error).__name__}: {self.error}"

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON values."""
        return {**vars(self), "binaries": list(self.binaries), "error": self.error_text}


@dataclass
class WarmupReport:
    """What a warmup did. `str` gives a summary in one line.

    Attributes:
        target: the GPU or architecture that it built for.
        on_gpu: False if nothing was loaded on a device.
        units: a report for each unit.
        binaries: the number of distinct binaries.
        unsupported: the parts of a model that were left out, each with its reason.
        received: how many of the `cached` binaries other ranks sent.
        dry_run: nothing was built.
        other_jobs: in a dry run, by kind, the jobs whose binaries are known only once built.
    """

    target: str | None
    on_gpu: bool
    units: list[UnitReport]
    binaries: int
    seconds: float
    unsupported: dict[str, str] = field(default_factory=dict)
    received: int = 0
    dry_run: bool = False
    other_jobs: dict[str, int] = field(default_factory=dict)

    @property
    def compiled(self) -> int:
        """The number of binaries that were compiled."""
        return sum(unit.compiled for unit in self.units)

    @property
    def cached(self) -> int:
        """The number of binaries that came from the cache."""
        return sum(unit.cached for unit in self.units)

    @property
    def failed(self) -> int:
        """The number of units that failed."""
        return len([unit for unit in self.units if unit.error is not None])

    @property
    def deferred(self) -> int:
        """The number of units that will still compile on the GPU."""
        return len([unit for unit in self.units if unit.deferred is not None])

    @property
    def scratch_bytes(self) -> int:
        """A bound on temporary memory. Layers run in turn and free theirs, so it is one layer's."""
        return max((unit.scratch_bytes for unit in self.units), default=0)

    def to_dict(self) -> dict[str, Any]:
        """Return the report as JSON values, as `glowplug warmup --json` prints it."""
        unsupported = [{"name": name, "reason": why} for name, why in self.unsupported.items()]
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
            "unsupported": unsupported,
            "details": [unit.to_dict() for unit in self.units],
        }

    def __str__(self) -> str:
        what = f"{len(self.units)} units, {self.binaries} binaries for {self.target or 'no GPU'}"
        if self.dry_run:
            others = [f"and those of {count} {kind}" for kind, count in self.other_jobs.items()]
            return ", ".join([what, *others])
        counts = f"{self.compiled} compiled, {self.cached} cached, {self.failed} failed"
        return f"{what}: {counts}, in {self.seconds:.1f} s"


class WarmupError(RuntimeError):
    """Some units failed. The others finished, and `report` has them all."""

    def __init__(self, report: WarmupReport) -> None:
        failed_units = [unit for unit in report.units if unit.error is not None]
        failures = [f"{unit.name}: {unit.error_text}" for unit in failed_units]
        super().__init__(f"warmup failed for {'; '.join(failures)}")
        self.report = report

    def __reduce__(self) -> tuple[type, tuple[WarmupReport]]:
        return type(self), (self.report,)
