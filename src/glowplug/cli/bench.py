"""`glowplug bench`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from glowplug._util.checks import check_choice
from glowplug._util.drafts import replacing
from glowplug._util.files import check_output
from glowplug.cli import options, status, torchrun
from glowplug.cli.output import print_json, say
from glowplug.selection import check_backend_choice
from glowplug.target import Target

if TYPE_CHECKING:
    from glowplug.bench.compare import Baseline
    from glowplug.bench.machine import BenchGpu
    from glowplug.bench.result_file import ResultFile
    from glowplug.bench.results import Report, Result
    from glowplug.bench.suites import Suite

_SPLIT_COMMAND = "bench generate"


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
    timeout: torchrun.Timeout = torchrun.DEFAULT_TIMEOUT_SECONDS,
    json: options.Json = False,
) -> int:
    """Time kernels, generation, launches, reloads and warmup beside other libraries."""
    from glowplug.bench import generation, machine
    from glowplug.bench.compare import read_baseline
    from glowplug.bench.peers.vllm_source import find_package
    from glowplug.bench.plot import require_matplotlib
    from glowplug.bench.result_file import ResultFile
    from glowplug.bench.runner import Runner, empty_report
    from glowplug.bench.split_generation import SplitRunner
    from glowplug.cli.bench_table import progress_line
    from glowplug.tuning.timing import Budget

    # All input is checked first, so that a typo costs no run.
    time_budget = Budget(budget)
    vllm_package = find_package(vllm)
    check_backend_choice(backend)
    options.use_tables(tables)
    suites = _find_suites(names, settings)
    runs_on_ranks = _runs_on_ranks(suites, settings["tp"])
    # Rank 0 alone reads and writes the files, which other machines may not have a place for.
    launch = torchrun.find_launch() if (settings["tp"] or 1) > 1 else torchrun.Launch()
    if runs_on_ranks and launch.rank > 0:
        output = plot = compare = None
    if plot is not None:
        require_matplotlib()
    outputs = _Outputs(
        result_file=ResultFile(None if output is None else check_output(output)),
        plot_path=None if plot is None else check_output(plot),
        baseline=None if compare is None else read_baseline(Path(os.path.expanduser(compare))),
        json=json,
    )

    if not runs_on_ranks:
        bench_gpu = machine.find_bench_gpu()
        card = _choose_card(bench_gpu, target)
        _check_goals(suites, card, vllm_package)
        runner = Runner(
            bench_gpu=bench_gpu,
            target=card,
            budget=time_budget,
            backend=backend,
            vllm_package=vllm_package,
            result_file=outputs.result_file,
            on_result=lambda result: say(progress_line(result)),
        )
        report = runner.run(suites)
        outputs.finish(report)
        # By default, suites that this machine cannot run are skipped. One that was named must run.
        impossible = [suite for suite in suites if runner.why_impossible(suite)] if names else []
        return _exit_status(report, impossible, baseline_name=compare)

    def show(result: "Result") -> None:
        if launch.rank == 0:
            outputs.result_file.update(report.to_dict)
            say(progress_line(result))

    with torchrun.joining(_SPLIT_COMMAND, settings["tp"], None, timeout) as ranks:
        # Only now is the rank's own GPU the current one.
        bench_gpu = machine.find_bench_gpu()
        if why_impossible := generation.why_cannot_run(on_gpu=bench_gpu is not None):
            raise OSError(f"{suites[0].name} cannot run: {why_impossible}")
        assert bench_gpu is not None
        report = empty_report(bench_gpu, _choose_card(bench_gpu, target), vllm_package)
        split_runner = SplitRunner(
            ranks=ranks,
            local_rank=launch.local_rank,
            bench_gpu=bench_gpu,
            budget=time_budget,
            backend=backend,
            expert_parallel=settings["expert_parallel"],
            on_result=show,
        )
        split_runner.run(suites, report)
        exit_status = status.OK
        if ranks.rank == 0:
            outputs.finish(report)
            exit_status = _exit_status(report, impossible=[], baseline_name=compare)
        return max(ranks.gather(exit_status))


@dataclass(frozen=True, kw_only=True)
class _Outputs:
    """What the flags ask to be done with a report."""

    result_file: "ResultFile"
    plot_path: Path | None
    baseline: "Baseline | None"
    json: bool

    def finish(self, report: "Report") -> None:
        from glowplug.bench.compare import compare_with_baseline
        from glowplug.bench.plot import save_plot
        from glowplug.cli.bench_table import print_report

        if self.baseline is not None:
            report.comparison = compare_with_baseline(report, self.baseline)
        # Write the files first, so that they survive a closed pipe. Print even if the disk is full.
        try:
            self.result_file.write(report.to_dict())
            if self.plot_path is not None:
                with replacing(self.plot_path) as draft:
                    save_plot(report, draft)
        finally:
            if self.json:
                print_json(report.to_dict())
            else:
                print_report(report)


def _runs_on_ranks(suites: Sequence["Suite"], tp: int | None) -> bool:
    """Whether a model is to be split. With a MODEL, `--tp` only gives one rank's shapes."""
    generates = [suite.measure == "generate" for suite in suites]
    if torchrun.own_launch().size == 1 and (tp is None or not any(generates)):
        return False
    if not all(generates):
        name = suites[generates.index(False)].name
        raise ValueError(
            f"only a generate suite runs on several ranks, and {name} is none. Run that by itself, "
            "without torchrun"
        )
    torchrun.check_tp(_SPLIT_COMMAND, tp)
    return True


def _find_suites(names: Sequence[str] | None, settings: options.Settings) -> list["Suite"]:
    from glowplug.bench.suites import built_in_suites, find_suite

    if not names and (settings["tp"] is not None or torchrun.own_launch().size > 1):
        names = ["generate"]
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
