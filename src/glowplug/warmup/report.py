"""What a warmup did."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from glowplug._util.text import printable_lines
from glowplug.tuning.report import TuningReport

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
        tuning: the measured choices in force, with the fields that the page on tuning lists. It is
            None if there are none and `tune` was not given.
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
    tuning: TuningReport | None = None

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
            "tuning": None if self.tuning is None else self.tuning.to_dict(),
        }

    def __str__(self) -> str:
        summary = self._summary()
        return summary if self.tuning is None else f"{summary}. Tuning: {self.tuning.summary()}"

    def _summary(self) -> str:
        what = f"{len(self.units)} units, {self.binaries} binaries for {self.target or 'no GPU'}"
        if self.dry_run:
            others = [f"and those of {count} {kind}" for kind, count in self.other_jobs.items()]
            return ", ".join([what, *others])
        counts = f"{self.compiled} compiled, {self.cached} cached, {self.failed} failed"
        return f"{what}: {counts}, in {self.seconds:.1f} s"


def add_earlier_rounds(report: WarmupReport, rounds: Sequence[WarmupReport]) -> None:
    """Credit the last round of a warmup with the work of the others, which it found in memory."""
    for earlier in rounds:
        report.seconds += earlier.seconds
        report.received += earlier.received
        unmatched = list(report.units)
        for old in earlier.units:
            # A unit may have another name now, if a choice has changed its plan.
            unit = next((each for each in unmatched if each.name == old.name), report.units[0])
            unmatched = [each for each in unmatched if each is not unit]
            unit.seconds += old.seconds
            unit.compiled += old.compiled
            unit.cached = max(0, unit.cached - old.compiled)


class WarmupError(RuntimeError):
    """Some units failed. The others finished, and `report` has them all."""

    def __init__(self, report: WarmupReport) -> None:
        failed_units = [unit for unit in report.units if unit.error is not None]
        failures = [f"{unit.name}: {unit.error_text}" for unit in failed_units]
        super().__init__(printable_lines(f"warmup failed for {'; '.join(failures)}"))
        self.report = report

    def __reduce__(self) -> tuple[type, tuple[WarmupReport]]:
        return type(self), (self.report,)
