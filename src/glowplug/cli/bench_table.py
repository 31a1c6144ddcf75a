"""The report of `glowplug bench` as text."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from glowplug.bench.generation import tokens_per_second
from glowplug.bench.results import Comparison, Report, Result
from glowplug.bench.split_generation import FIRST_TOKEN
from glowplug.cli.output import print_line, print_machine, print_table
from glowplug.tuning.timing import US_PER_MS, US_PER_SECOND, Timing

# The column that follows the times, by what a suite measures. `_extra_cell` fills it.
_EXTRA_COLUMNS = {
    "device": "limit",
    "reload": "extra memory",
    "generate": "tokens/s",
    FIRST_TOKEN: "prompt tokens/s",
}
_VERDICTS = {True: "yes", False: "NO", None: "unknown"}


def format_duration(time_us: float) -> str:
    if time_us >= US_PER_SECOND:
        return f"{time_us / US_PER_SECOND:.2f} s"
    if time_us >= US_PER_MS:
        return f"{time_us / US_PER_MS:.2f} ms"
    return f"{time_us:.1f} us"


def progress_line(result: Result) -> str:
    if result.timing is None:
        return f"{result.id}: failed: {result.failure}"
    return f"{result.id}: {format_duration(result.timing.time_us)}"


def print_report(report: Report) -> None:
    print_machine(report.device, report.host, report.versions)
    if report.device is None:
        print(f"Compiled for {report.target}. These are times on the host; nothing was launched.")
    elif "bandwidth" in report.device:
        _print_ceilings(report.device["bandwidth"], report.device["matmul"])

    for results in _tables(report.results):
        print()
        suite, is_first_token = results[0].suite, results[0].measure == FIRST_TOKEN
        print_line(f"{suite}: time to first token" if is_first_token else suite)
        _print_results(results)
        _print_footnotes(results)
    if report.goals:
        print()
        header = ("goal", "against", "target", "measured", "met")
        print_table(header, [_goal_row(goal) for goal in report.goals])
    if report.skipped:
        print()
        for suite, why in report.skipped.items():
            print_line(f"{suite} did not run in full: {why}")
    if report.comparison is not None:
        _print_comparison(report.comparison)


def _print_ceilings(bytes_per_second: float, flops_by_format: dict[str, float]) -> None:
    teraflops = [f"{name} {flops / 1e12:.0f}" for name, flops in flops_by_format.items()]
    print(f"Copy: {bytes_per_second / 1e9:.0f} GB/s. TFLOP/s: {', '.join(teraflops)}")


def _tables(results: Sequence[Result]) -> list[list[Result]]:
    """The times to first token come last. They are measured in between the others."""
    ordered = sorted(results, key=lambda result: result.measure == FIRST_TOKEN)
    return [list(group) for _, group in groupby(ordered, _table_key)]


def _table_key(result: Result) -> tuple[str, str, str | None]:
    """Each suite gets a table. Kernel times get one for each op, since their peers differ."""
    op = result.facts.get("op") if result.measure == "device" else None
    return result.suite, result.measure, op


def _print_results(results: Sequence[Result]) -> None:
    measure = results[0].measure
    peers = _timed_peers(results)
    header = [
        "model" if measure in ("generate", FIRST_TOKEN) else "layer",
        "size",
        "median",
        "spread",
    ]
    if measure in _EXTRA_COLUMNS:
        header.append(_EXTRA_COLUMNS[measure])
    if measure == "device":
        header.append("kernel")
    header += [f"speed vs {name}" for name in peers]
    print_table(header, [_result_row(result, peers) for result in results])


def _timed_peers(results: Sequence[Result]) -> list[str]:
    """Return the names of the peers that have a time for at least one case."""
    names = []
    for result in results:
        for name, peer in result.peers.items():
            if isinstance(peer, Timing) and name not in names:
                names.append(name)
    return names


def _result_row(result: Result, peers: Sequence[str]) -> list[str]:
    timing = result.timing
    if timing is None:
        return [result.layer, result.size, f"FAILED: {result.failure}"]
    spread = (timing.high_us - timing.low_us) / timing.time_us
    size = f"{result.size}, host only" if result.facts.get("host_only") else result.size
    row = [result.layer, size, format_duration(timing.time_us), f"{spread:.0%}"]
    if result.measure in _EXTRA_COLUMNS:
        row.append(_extra_cell(result))
    if result.measure == "device":
        row.append(result.facts["kernel"] + (", tuned" if result.facts["tuned"] else ""))
    row += [_peer_cell(result, name) for name in peers]
    return row


def _extra_cell(result: Result) -> str:
    facts = result.facts
    if result.measure == "device":
        return f"{facts['share']:.0%} of {facts['limit']}"
    if result.measure == "reload":
        return f"{facts['extra_bytes'] / facts['layer_bytes']:.2f} layers"
    if result.measure == FIRST_TOKEN:
        return f"{facts['tokens_per_second']:.0f}"
    return f"{facts['tokens_per_second']:.1f}, {facts['bandwidth_share']:.0%} of bandwidth"


def _peer_cell(result: Result, name: str) -> str:
    peer = result.peers.get(name)
    speedup = result.figure(name)
    if not speedup or not isinstance(peer, Timing):
        return "-"
    if result.measure == "generate":
        return f"{speedup:.2f}x of {tokens_per_second(peer, result.facts['batch']):.1f}"
    return f"{speedup:.2f}x"


def _print_footnotes(results: Sequence[Result]) -> None:
    """Say how each peer's work differs from ours, and why a peer lacks some times."""
    notes: list[tuple[str, str]] = []
    missing: Counter[tuple[str, str]] = Counter()
    for result in results:
        notes += result.notes.items()
        for name, peer in result.peers.items():
            if isinstance(peer, str):
                missing[name, peer] += 1
    for name, note in dict.fromkeys(notes):
        print_line(f"  {name}: {note}")
    for (name, why), count in missing.items():
        print_line(f"  {name} is missing from {count} of {len(results)}: {why}")


def _goal_row(goal: dict[str, Any]) -> list[str]:
    def show(figure: float) -> str:
        return f"{figure:.0%}" if goal["against"] == "bandwidth" else f"{figure:.2f}x"

    measured = "not measured" if goal["measured"] is None else show(goal["measured"])
    cases_measured, cases_in_all = goal["cases"]
    if 0 < cases_measured < cases_in_all:
        measured += f" in {cases_measured} of {cases_in_all} cases"
    return [goal["name"], goal["against"], show(goal["at_least"]), measured, _VERDICTS[goal["met"]]]


def _print_comparison(comparison: Comparison) -> None:
    print()
    print(f"Regressions: {len(comparison.regressions)} in {comparison.compared} shared cases")
    if not comparison.same_machine:
        print_line(f"The baseline is from another machine: {comparison.baseline_machine}")
    for regression in comparison.regressions:
        before = format_duration(regression.old_us)
        now = "a failure" if regression.new_us is None else format_duration(regression.new_us)
        print_line(f"  {regression.id}: {before} -> {now}")
