"""Find regressions against the JSON of an earlier run."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from glowplug._util.checks import check_positive
from glowplug._util.files import check_table, check_version, read_mapping
from glowplug.bench.results import VERSION, Report
from glowplug.bench.timing import Timing

# A result must be this much slower, and clear of both runs' spreads. A host's clock is noisier.
_MARGINS = {"device": 1.05, "generate": 1.15, "reload": 1.15, "launch": 1.15, "warmup": 1.15}


@dataclass(frozen=True)
class Baseline:
    machine: str
    timings: dict[str, Timing]


def _machine(data: dict[str, Any]) -> str:
    device, host = (check_table(key, data.get(key) or {}) for key in ("device", "host"))
    return f"{device.get('name', 'no GPU')}, {host.get('cpu')}"


def read_baseline(path: Path) -> Baseline:
    data = read_mapping(path)
    check_version(str(path), data.get("version"), VERSION)
    try:
        if not isinstance(data.get("results"), list):
            raise ValueError("it is not the JSON of `glowplug bench`: it has no list of results")
        timings = {}
        for entry in data["results"]:
            if check_table("a result", entry).get("time_us") is not None:
                check_positive("time_us", entry["time_us"])
                timings[str(entry["id"])] = Timing(*(float(entry[f.name]) for f in fields(Timing)))
        return Baseline(_machine(data), timings)
    except KeyError as error:
        raise ValueError(f"{path}: a result lacks {error}") from error
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"{path}: {error}") from error


def compare(report: Report, baseline: Baseline) -> dict[str, Any]:
    """A case that the baseline timed and that now fails counts as a regression too."""
    shared = [result for result in report.results if result.id in baseline.timings]
    regressions = []
    for result in shared:
        old, new = baseline.timings[result.id], result.timing
        margin = _MARGINS[result.measure]
        if new is None or (new.time_us > margin * old.time_us and new.low_us > old.high_us):
            regressions.append(
                {"id": result.id, "old_us": old.time_us, "new_us": new and new.time_us}
            )
    return {
        "baseline_machine": baseline.machine,
        "same_machine": baseline.machine == _machine(vars(report)),
        "compared": len(shared),
        "regressions": regressions,
    }
