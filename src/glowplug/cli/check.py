"""`glowplug check`."""

import time
from collections import Counter
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import torch
from typer import Option

from glowplug._util.checks import check_dtype
from glowplug._util.files import check_output
from glowplug._util.text import printable
from glowplug.cli import options
from glowplug.cli.output import print_json, print_machine, print_table, say
from glowplug.jit import compiler
from glowplug.selection import check_backend_choice
from glowplug.target import Target

if TYPE_CHECKING:
    from glowplug.bench.selfcheck import Outcome

VERSION = 1
# The shell's exit status for Ctrl-C.
_INTERRUPTED = 130


def check(
    backend: options.Backend = "auto",
    dtype: options.Dtype = None,
    tables: options.Tables = None,
    json: options.Json = False,
    output: Annotated[
        str | None, Option(help="Write the JSON to this file, as results arrive.")
    ] = None,
) -> int:
    """Compare every usable back end with the reference on this machine."""
    from glowplug.bench import machine
    from glowplug.bench.result_file import ResultFile
    from glowplug.bench.selfcheck import self_check
    from glowplug.bench.workers import WorkerError

    start, gpu = time.perf_counter(), Target.detect()
    precision = check_dtype("dtype", dtype or "bfloat16")
    check_backend_choice(backend)
    options.use_tables(tables)
    file = ResultFile(None if output is None else check_output(output))
    if compiler.interpreting():
        from glowplug.testing import use_interpreter

        use_interpreter(gpu or "sm120")
        gpu = None
    device = torch.device("cuda", torch.cuda.current_device()) if gpu else torch.device("cpu")
    header = {
        "version": VERSION,
        "device": machine.describe_device(gpu),
        "host": machine.describe_host(),
        "versions": machine.versions(),
        "interpreted": compiler.interpreting(),
    }
    outcomes: list[Outcome] = []

    def report_so_far(stopped: str | None = "the run was killed, or is still going") -> dict:
        counts = Counter(outcome.status for outcome in outcomes)
        return {
            **header,
            **{status: counts[status] for status in ("passed", "failed", "skipped")},
            "seconds": round(time.perf_counter() - start, 1),
            "stopped": stopped,
            "results": [asdict(outcome) for outcome in outcomes],
        }

    stopped, interrupted = None, False
    try:
        for outcome in self_check(device, precision, backend, progress=True):
            outcomes.append(outcome)
            file.update(report_so_far)
            if outcome.status != "skipped":
                say(_one_line(outcome))
    except KeyboardInterrupt:
        stopped, interrupted = "the run was interrupted", True
    except WorkerError as error:
        stopped = str(error)
    report = report_so_far(stopped)
    try:
        file.write(report)
    finally:
        if json:
            print_json(report)
        else:
            _print_report(report, outcomes)
    if interrupted:
        return _INTERRUPTED
    # A run in which nothing could be checked is no pass.
    return 0 if report["passed"] and not report["failed"] and not stopped else 1


def _one_line(outcome: "Outcome") -> str:
    verdict = "ok" if outcome.reason is None else f"FAILED: {outcome.reason}"
    return f"{outcome.backend}: {outcome.layer}: {outcome.size}: {verdict}"


def _print_report(report: dict[str, Any], outcomes: "list[Outcome]") -> None:
    print_machine(report)
    if report["interpreted"]:
        print("Triton's kernels ran in its interpreter.")
    _print_outcomes(outcomes)
    print("\n{passed} passed, {failed} failed, {skipped} skipped in {seconds} s".format(**report))
    if report["stopped"]:
        print(printable(f"The other cases were not run: {report['stopped']}"))


def _print_outcomes(outcomes: "list[Outcome]") -> None:
    layers: dict[tuple[str, str], list[Outcome]] = {}
    for outcome in outcomes:
        if outcome.status != "skipped":
            layers.setdefault((outcome.backend, outcome.layer), []).append(outcome)
    rows = []
    for names, group in layers.items():
        errors = [outcome.error for outcome in group if outcome.error is not None]
        failures = [f"FAILED at {each.size}: {each.reason}" for each in group if each.reason]
        sizes = " ".join(outcome.size for outcome in group)
        rows.append((*names, sizes, f"{max(errors):.1e}" if errors else "", failures or "ok"))
    print()
    if rows:
        print_table(("back end", "layer", "sizes", "worst error", "result"), rows)
    skipped = Counter((o.backend, o.reason) for o in outcomes if o.status == "skipped")
    for (backend, reason), count in skipped.items():
        print(printable(f"{backend} skipped {count} layers: {reason}"))
