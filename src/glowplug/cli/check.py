"""`glowplug check`."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import torch
from typer import Option

from glowplug._util.checks import check_choice, check_dtype
from glowplug._util.files import check_output
from glowplug.cli import options, status
from glowplug.cli.output import print_json, print_line, print_machine, print_table, say
from glowplug.jit import compiler
from glowplug.ops import OPS
from glowplug.selection import check_backend_choice
from glowplug.target import Target

if TYPE_CHECKING:
    from glowplug.bench.selfcheck import Outcome

# Of the JSON's format.
VERSION = 1
# The values of `stopped` in a report that lacks some cases.
_UNFINISHED = "the run was killed, or is still going"
_INTERRUPTED = "the run was interrupted"


def check(
    backend: options.SingleBackend = "auto",
    dtype: options.Dtype = None,
    tables: options.Tables = None,
    json: options.Json = False,
    output: options.JsonOutput = None,
    op: Annotated[str | None, Option(help=f"Only this op ({', '.join(OPS)}, block).")] = None,
) -> int:
    """Compare every usable back end with the reference on this machine."""
    from glowplug.bench.block_check import BLOCK_OP
    from glowplug.bench.result_file import ResultFile
    from glowplug.bench.selfcheck import self_check
    from glowplug.bench.workers import WorkerError

    start = time.perf_counter()
    torch_dtype = check_dtype("dtype", dtype or "bfloat16")
    check_backend_choice(backend)
    if op is not None:
        check_choice("op", op, [*OPS, BLOCK_OP])
    options.use_tables(tables)
    result_file = ResultFile(None if output is None else check_output(output))
    device, gpu = _set_up_device()

    report = _Report(gpu, start)
    try:
        for outcome in self_check(device, torch_dtype, backend, progress=True, op=op):
            report.outcomes.append(outcome)
            result_file.update(report.to_dict)
            if outcome.status != "skipped":
                say(_progress_line(outcome))
        report.stopped = None
    except KeyboardInterrupt:
        report.stopped = _INTERRUPTED
    except WorkerError as error:
        report.stopped = str(error)

    summary = report.to_dict()
    try:
        result_file.write(summary)
    finally:
        if json:
            print_json(summary)
        else:
            _print_report(summary, report.outcomes)

    if report.stopped == _INTERRUPTED:
        return status.INTERRUPTED
    # A run in which nothing could be checked is no pass.
    if report.stopped or summary["failed"] or not summary["passed"]:
        return status.FAILED
    return status.OK


def _set_up_device() -> tuple[torch.device, Target | None]:
    """Return the device to check on, and its GPU, which is None if the device is the CPU.

    Under `TRITON_INTERPRET=1` this also turns the interpreter on. That runs on the CPU, with the
    variants of this machine's GPU if it has one.
    """
    gpu = Target.detect()
    if compiler.interpreting():
        from glowplug.testing import use_interpreter

        use_interpreter(gpu or "sm120")
        return torch.device("cpu"), None
    if gpu is None:
        return torch.device("cpu"), None
    return torch.device("cuda", torch.cuda.current_device()), gpu


class _Report:
    """The outcomes so far. `stopped` says why cases are missing, and is None once all have run."""

    def __init__(self, gpu: Target | None, start: float) -> None:
        from glowplug.bench import machine

        self.outcomes: list[Outcome] = []
        self.stopped: str | None = _UNFINISHED
        self._start = start
        self._header = {
            "version": VERSION,
            "device": machine.describe_device(gpu),
            "host": machine.describe_host(),
            "versions": machine.versions(),
            "interpreted": compiler.interpreting(),
        }

    def to_dict(self) -> dict[str, Any]:
        counts = Counter(outcome.status for outcome in self.outcomes)
        return {
            **self._header,
            "passed": counts["passed"],
            "failed": counts["failed"],
            "skipped": counts["skipped"],
            "seconds": round(time.perf_counter() - self._start, 1),
            "stopped": self.stopped,
            "results": [asdict(outcome) for outcome in self.outcomes],
        }


def _progress_line(outcome: "Outcome") -> str:
    verdict = "ok" if outcome.reason is None else f"FAILED: {outcome.reason}"
    return f"{outcome.backend}: {outcome.layer}: {outcome.size}: {verdict}"


def _print_report(summary: dict[str, Any], outcomes: Sequence["Outcome"]) -> None:
    print_machine(summary["device"], summary["host"], summary["versions"])
    if summary["interpreted"]:
        print("Triton's kernels ran in its interpreter.")
    print()
    _print_checked([outcome for outcome in outcomes if outcome.status != "skipped"])
    _print_skipped([outcome for outcome in outcomes if outcome.status == "skipped"])
    print()
    print("{passed} passed, {failed} failed, {skipped} skipped in {seconds} s".format(**summary))
    if summary["stopped"]:
        print_line(f"The other cases were not run: {summary['stopped']}")


def _print_checked(outcomes: Sequence["Outcome"]) -> None:
    """Print a row for each layer on each back end."""
    groups: dict[tuple[str, str], list[Outcome]] = {}
    for outcome in outcomes:
        groups.setdefault((outcome.backend, outcome.layer), []).append(outcome)
    rows = []
    for (backend, layer), group in groups.items():
        sizes = " ".join(outcome.size for outcome in group)
        errors = [outcome.error for outcome in group if outcome.error is not None]
        worst_error = f"{max(errors):.1e}" if errors else ""
        failures = [f"FAILED at {each.size}: {each.reason}" for each in group if each.reason]
        rows.append([backend, layer, sizes, worst_error, failures or "ok"])
    if rows:
        print_table(("back end", "layer", "sizes", "worst error", "result"), rows)


def _print_skipped(outcomes: Sequence["Outcome"]) -> None:
    counts = Counter((outcome.backend, outcome.reason) for outcome in outcomes)
    for (backend, reason), count in counts.items():
        print_line(f"{backend} skipped {count} layers: {reason}")
