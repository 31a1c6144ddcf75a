"""Find regressions against the JSON of an earlier run."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

from glowplug._util.files import check_version, read_mapping
from glowplug._util.schema import convert
from glowplug.bench.results import VERSION, Comparison, Regression, Report, Result
from glowplug.tuning.timing import Timing

# How many times slower a case must be to count as a regression. The host's clock is the noisier.
_DEVICE_MARGIN = 1.05
_HOST_MARGIN = 1.15


class _StoredRun(msgspec.Struct):
    """The fields of `Report.to_dict` that a comparison reads."""

    results: list[dict[str, Any]]
    device: dict[str, Any] | None = None
    host: dict[str, Any] | None = None


class _StoredTiming(msgspec.Struct):
    """The fields of `Result.to_dict` that a comparison reads, for a case that did not fail."""

    id: str
    time_us: Annotated[float, msgspec.Meta(gt=0, le=sys.float_info.max)]
    low_us: float
    high_us: float


@dataclass(frozen=True)
class Baseline:
    """An earlier run: the name of its machine, and its timings by the id of their case."""

    machine: str
    timings: dict[str, Timing]


def read_baseline(path: Path) -> Baseline:
    """Read the JSON of `glowplug bench`. Any other file raises `ValueError`."""
    data = read_mapping(path)
    check_version(str(path), data.get("version"), VERSION)
    run = convert(f"{path} is not the JSON of `glowplug bench`", data, _StoredRun)
    timings = {}
    for index, entry in enumerate(run.results):
        if entry.get("time_us") is not None:
            stored = convert(f"{path}: results[{index}]", entry, _StoredTiming)
            timings[stored.id] = Timing(stored.time_us, stored.low_us, stored.high_us)
    return Baseline(_machine_name(run.device, run.host), timings)


def compare_with_baseline(report: Report, baseline: Baseline) -> Comparison:
    shared = [result for result in report.results if result.id in baseline.timings]
    regressions = []
    for result in shared:
        old = baseline.timings[result.id]
        if _has_regressed(result, old):
            new_us = None if result.timing is None else result.timing.time_us
            regressions.append(Regression(result.id, old.time_us, new_us))
    return Comparison(
        baseline_machine=baseline.machine,
        same_machine=baseline.machine == _machine_name(report.device, report.host),
        compared=len(shared),
        regressions=regressions,
    )


def _has_regressed(result: Result, old: Timing) -> bool:
    """Whether a case now fails, or is slower by more than the margin and both runs' spreads."""
    new = result.timing
    if new is None:
        return True
    margin = _DEVICE_MARGIN if result.measure == "device" else _HOST_MARGIN
    return new.time_us > margin * old.time_us and new.low_us > old.high_us


def _machine_name(device: Mapping[str, Any] | None, host: Mapping[str, Any] | None) -> str:
    gpu = device.get("name", "no GPU") if device else "no GPU"
    cpu = host.get("cpu") if host else None
    return f"{gpu}, {cpu}"
