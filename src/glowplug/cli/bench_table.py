"""A benchmark run as text."""

from collections import Counter
from itertools import groupby
from typing import Any

from glowplug._util.text import printable
from glowplug.bench.generation import tokens_per_second
from glowplug.bench.results import Report, Result
from glowplug.bench.timing import Timing
from glowplug.cli.output import print_machine, print_table


def duration(time_us: float) -> str:
    if time_us >= 1e6:
        return f"{time_us / 1e6:.2f} s"
    return f"{time_us / 1e3:.2f} ms" if time_us >= 1e3 else f"{time_us:.1f} us"


def one_line(result: Result) -> str:
    outcome = duration(result.timing.time_us) if result.timing else f"failed: {result.failure}"
    return f"{result.id}: {outcome}"


def print_report(report: Report) -> None:
    print_machine(vars(report))
    if report.device is None:
        print(f"Compiled for {report.target}. These are times on the host; nothing was launched.")
    elif "bandwidth" in report.device:
        rates = (f"{form} {rate / 1e12:.0f}" for form, rate in report.device["matmul"].items())
        print(f"Copy: {report.device['bandwidth'] / 1e9:.0f} GB/s. TFLOP/s: {', '.join(rates)}")
    for (suite, _), group in groupby(report.results, _table_of):
        print("\n" + printable(suite))
        _print_results(list(group))
    if report.goals:
        print()
        print_table(("goal", "against", "target", "measured", "met"), map(_goal_row, report.goals))
    if report.skipped:
        print()
    for suite, why in report.skipped.items():
        print(printable(f"{suite} did not run in full: {why}"))
    if report.comparison is not None:
        _print_comparison(report.comparison)


def _table_of(result: Result) -> tuple[str, str | None]:
    """Each op has its own peers, and so its own table."""
    return result.suite, result.facts.get("op") if result.measure == "device" else None


def _print_results(results: list[Result]) -> None:
    timed = (n for r in results for n, peer in r.peers.items() if isinstance(peer, Timing))
    peers, on_device = list(dict.fromkeys(timed)), results[0].measure == "device"
    reloads, rows = results[0].measure == "reload", []
    generates = results[0].measure == "generate"
    for result in results:
        timing, facts = result.timing, result.facts
        if timing is None:
            rows.append([result.layer, result.size, f"FAILED: {result.failure}"])
            continue
        spread = (timing.high_us - timing.low_us) / timing.time_us
        row = [result.layer, result.size, duration(timing.time_us), f"{spread:.0%}"]
        if on_device:
            row.append(f"{facts['share']:.0%} of {facts['limit']}")
        if reloads:
            row.append(f"{facts['extra_bytes'] / facts['layer_bytes']:.2f} layers")
        if generates:
            row.append(f"{facts['tokens_per_second']:.1f}")
        rows.append(row + [_peer_cell(result, name) for name in peers])
    header = ["model" if generates else "layer", "size", "median", "spread"]
    header += ["limit"] * on_device + ["extra memory"] * reloads + ["tokens/s"] * generates
    print_table(header + [f"speed vs {name}" for name in peers], rows)
    for name, note in dict.fromkeys(pair for result in results for pair in result.notes.items()):
        print(printable(f"  {name}: {note}"))
    missing = Counter(pair for r in results for pair in r.peers.items() if isinstance(pair[1], str))
    for (name, why), count in missing.items():
        print(printable(f"  {name} is missing from {count} of {len(results)}: {why}"))


def _peer_cell(result: Result, name: str) -> str:
    peer, ratio = result.peers.get(name), result.figure(name)
    if not ratio or not isinstance(peer, Timing):
        return "-"
    if result.measure == "generate":
        return f"{ratio:.2f}x of {tokens_per_second(peer, result.facts['batch']):.1f}"
    return f"{ratio:.2f}x"


def _goal_row(goal: dict[str, Any]) -> list[str]:
    show = "{:.0%}".format if goal["against"] == "bandwidth" else "{:.2f}x".format
    measured = "not measured" if goal["measured"] is None else show(goal["measured"])
    if 0 < goal["cases"][0] < goal["cases"][1]:
        measured += " in {} of {} cases".format(*goal["cases"])
    verdict = {True: "yes", False: "NO", None: "unknown"}[goal["met"]]
    return [goal["name"], goal["against"], show(goal["at_least"]), measured, verdict]


def _print_comparison(comparison: dict[str, Any]) -> None:
    regressions = comparison["regressions"]
    print(f"\nRegressions: {len(regressions)} in {comparison['compared']} shared cases")
    if not comparison["same_machine"]:
        print(printable(f"The baseline is from another machine: {comparison['baseline_machine']}"))
    for each in regressions:
        now = duration(each["new_us"]) if each["new_us"] else "a failure"
        print(printable(f"  {each['id']}: {duration(each['old_us'])} -> {now}"))
