"""`glowplug bench`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from glowplug._util.checks import check_choice
from glowplug._util.drafts import replacing
from glowplug._util.files import check_output
from glowplug.cli import options, status
from glowplug.cli.output import print_json, say
from glowplug.selection import check_backend_choice
from glowplug.target import Target

if TYPE_CHECKING:
    from glowplug.bench.machine import BenchGpu
    from glowplug.bench.results import Report
    from glowplug.bench.suites import Suite


@options.with_settings
def bench(
    settings: options.Settings,
    names: Annotated[
        list[str] | None,
        Argument(
            metavar="[SUITE or MODEL]...",
            help="gemm, attention, moe, generate, launch, reload, warmup, a suite file or a "
            "MODEL. Default: all.",
        ),
    ] = None,
    output: options.JsonOutput = None,
    plot: Annotated[str | None, Option(help="Write a PNG plot to this file.")] = None,
    compare: Annotated[str | None, Option(help="Flag regressions against this JSON.")] = None,
    budget: options.Seconds = None,
    vllm: options.Vllm = None,
    target: options.Target = None,
    backend: options.SingleBackend = "auto",
    tables: options.Tables = None,
    json: options.Json = False,
) -> int:
    """Time kernels, generation, launches, reloads and warmup beside other libraries."""
    from glowplug.bench import machine
    from glowplug.bench.compare import compare_with_baseline, read_baseline
    from glowplug.bench.peers.vllm_source import find_package
    from glowplug.bench.plot import require_matplotlib, save_plot
    from glowplug.bench.result_file import ResultFile
    from glowplug.bench.runner import Runner
    from glowplug.cli.bench_table import print_report, progress_line
    from glowplug.tuning.timing import Budget

    # All input is checked first, so that a typo costs no run.
    time_budget = Budget(budget)
    vllm_package = find_package(vllm)
    check_backend_choice(backend)
    options.use_tables(tables)
    result_file = ResultFile(None if output is None else check_output(output))
    plot_path = None
    if plot is not None:
        plot_path = check_output(plot)
        require_matplotlib()
    baseline = None if compare is None else read_baseline(Path(os.path.expanduser(compare)))
    suites = _find_suites(names, settings)
    bench_gpu = machine.find_bench_gpu()
    card = _choose_card(bench_gpu, target)
    _check_goals(suites, card, vllm_package)

    runner = Runner(
        bench_gpu=bench_gpu,
        target=card,
        budget=time_budget,
        backend=backend,
        vllm_package=vllm_package,
        result_file=result_file,
        on_result=lambda result: say(progress_line(result)),
    )
    report = runner.run(suites)
    if baseline is not None:
        report.comparison = compare_with_baseline(report, baseline)

    # Write the files first, so that they survive a closed pipe. Print even if the disk is full.
    try:
        result_file.write(report.to_dict())
        if plot_path is not None:
            with replacing(plot_path) as draft:
                save_plot(report, draft)
    finally:
        if json:
            print_json(report.to_dict())
        else:
            print_report(report)

    # By default the suites that this machine cannot run are skipped. One that was named must run.
    impossible = [suite for suite in suites if runner.why_impossible(suite)] if names else []
    return _exit_status(report, impossible, baseline_name=compare)


def _find_suites(names: Sequence[str] | None, settings: options.Settings) -> list["Suite"]:
    from glowplug.bench.suites import built_in_suites, find_suite

    distinct_names = dict.fromkeys(names or built_in_suites())
    return [find_suite(name, **settings) for name in distinct_names]


def _choose_card(bench_gpu: "BenchGpu | None", target: str | None) -> Target:
    """Return this machine's GPU. Without one, `--target` says what to compile for."""
    if bench_gpu is None:
        return options.choose_runtime(target).target
    if target and Target.parse(target).arch != bench_gpu.target.arch:
        raise ValueError(f"bench runs on this {bench_gpu.target}, which is no {target}")
    return bench_gpu.target


def _check_goals(suites: Sequence["Suite"], card: Target, vllm_package: Path | None) -> None:
    """Refuse a goal that is set against an unknown peer, since it could never be measured."""
    from glowplug.bench import generation
    from glowplug.bench.peers import all_peers

    peer_names = [peer.name for peer in all_peers(card, vllm_package)]
    kernel_choices = dict.fromkeys(["bandwidth", *peer_names])
    generation_choices = dict.fromkeys(["bandwidth", *generation.PEERS])
    for suite in suites:
        choices = generation_choices if suite.measure == "generate" else kernel_choices
        for goal in suite.goals:
            check_choice("`against` of a goal", goal.against, choices)


def _exit_status(report: "Report", impossible: Sequence["Suite"], baseline_name: str | None) -> int:
    for suite in impossible:
        say(f"error: {suite.name} cannot run: {report.skipped[suite.name]}")
    if report.comparison is not None:
        if report.comparison.compared == 0:
            say(f"error: nothing was compared: {baseline_name} shares no case with this run")
            return status.FAILED
        if report.comparison.regressions:
            return status.FAILED
    return status.FAILED if report.failed or impossible else status.OK
