"""`glowplug check`."""

import time
from collections import Counter
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import torch

from glowplug.checks import check_dtype
from glowplug.cli import options
from glowplug.cli.output import print_json, print_machine, print_table
from glowplug.jit import compiler
from glowplug.selection import check_backend
from glowplug.target import Target
from glowplug.text import printable

if TYPE_CHECKING:
    from glowplug.bench.selfcheck import Outcome

VERSION = 1


def check(
    backend: options.Backend = "auto",
    dtype: options.Dtype = None,
    tables: options.Tables = None,
    json: options.Json = False,
) -> int:
    """Compare every usable back end with the reference on this machine."""
    from glowplug.bench import machine
    from glowplug.bench.selfcheck import self_check

    start, gpu = time.perf_counter(), Target.detect()
    precision = check_dtype("dtype", dtype or "bfloat16")
    check_backend(backend)
    options.use_tables(tables)
    if compiler.interpreting():
        from glowplug.testing import use_interpreter

        use_interpreter(gpu or "sm120")
        gpu = None
    device = torch.device("cuda", torch.cuda.current_device()) if gpu else torch.device("cpu")
    outcomes = list(self_check(device, precision, backend, progress=True))
    counts = Counter(outcome.status for outcome in outcomes)
    report: dict[str, Any] = {
        "version": VERSION,
        "device": machine.describe_device(gpu),
        "host": machine.describe_host(),
        "versions": machine.versions(),
        "interpreted": compiler.interpreting(),
        **{status: counts[status] for status in ("passed", "failed", "skipped")},
        "seconds": round(time.perf_counter() - start, 1),
    }
    if json:
        print_json({**report, "results": [asdict(outcome) for outcome in outcomes]})
    else:
        print_machine(report)
        if report["interpreted"]:
            print("Triton's kernels ran in its interpreter.")
        _print(outcomes)
        print(
            "\n{passed} passed, {failed} failed, {skipped} skipped in {seconds} s".format(**report)
        )
    # A run in which nothing could be checked is no pass.
    return 0 if counts["passed"] and not counts["failed"] else 1


def _print(outcomes: "list[Outcome]") -> None:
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
