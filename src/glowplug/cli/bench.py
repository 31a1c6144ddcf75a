"""`glowplug bench`."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from glowplug._util.checks import check_choice
from glowplug._util.files import check_output, replacing
from glowplug.cli import options
from glowplug.cli.output import print_json, say
from glowplug.selection import check_backend_choice
from glowplug.target import Target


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
    output: Annotated[
        str | None, Option(help="Write the JSON to this file, as results arrive.")
    ] = None,
    plot: Annotated[str | None, Option(help="Write a PNG plot to this file.")] = None,
    compare: Annotated[str | None, Option(help="Flag regressions against this JSON.")] = None,
    budget: options.Seconds = None,
    vllm: options.Vllm = None,
    target: options.Target = None,
    backend: options.Backend = "auto",
    tables: options.Tables = None,
    json: options.Json = False,
) -> int:
    """Time kernels, generation, launches, reloads and warmup beside other libraries."""
    from glowplug.bench import compare as comparing
    from glowplug.bench import generation, machine, suites
    from glowplug.bench.peers import all_peers
    from glowplug.bench.peers.vllm_source import find_package
    from glowplug.bench.plot import require_matplotlib, save_plot
    from glowplug.bench.result_file import ResultFile
    from glowplug.bench.runner import Runner
    from glowplug.bench.timing import Budget
    from glowplug.cli.bench_table import one_line, print_report

    # All input is checked first, so that a typo costs no run.
    clock, package = Budget(budget), find_package(vllm)
    check_backend_choice(backend)
    options.use_tables(tables)
    json_path, png_path = (None if name is None else check_output(name) for name in (output, plot))
    if png_path is not None:
        require_matplotlib()
    old = None if compare is None else comparing.read_baseline(Path(os.path.expanduser(compare)))
    chosen = [
        suites.find_suite(name, **settings)
        for name in dict.fromkeys(names or suites.built_in_suites())
    ]
    rig = machine.find_rig()
    if rig is None:
        card = options.choose_runtime(target).target
    elif Target.parse(target or rig.target).arch == rig.target.arch:
        card = rig.target
    else:
        raise ValueError(f"bench runs on this {rig.target}, which is no {target}")

    ceilings_and_peers = dict.fromkeys(["bandwidth", *(p.name for p in all_peers(card, package))])
    for suite in chosen:
        rivals = generation.PEERS if suite.measure == "generate" else ceilings_and_peers
        for goal in suite.goals:
            check_choice("`against` of a goal", goal.against, rivals)

    file = ResultFile(json_path)
    runner = Runner(
        rig,
        card,
        clock,
        backend,
        package,
        on_result=lambda result: say(one_line(result)),
        on_progress=lambda report_so_far: file.update(lambda: report_so_far().to_dict()),
    )
    report = runner.run(chosen)
    if old is not None:
        report.comparison = comparing.compare(report, old)
    # Files first: a closed pipe must not cost the results. Nor must a full disk.
    try:
        file.write(report.to_dict())
        if png_path is not None:
            with replacing(png_path) as draft:
                save_plot(report, draft)
    finally:
        if json:
            print_json(report.to_dict())
        else:
            print_report(report)
    # The default is every suite that this machine can run, but a suite that was named must run.
    impossible = [suite for suite in chosen if names and runner.obstacle(suite)]
    for suite in impossible:
        say(f"error: {suite.name} cannot run: {report.skipped[suite.name]}")
    comparison = report.comparison
    if comparison is not None and not comparison["compared"]:
        say(f"error: nothing was compared: {compare} shares no case with this run")
        return 1
    regressed = comparison is not None and comparison["regressions"]
    return 1 if report.failed or regressed or impossible else 0
