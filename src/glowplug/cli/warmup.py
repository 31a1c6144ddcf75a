"""`glowplug warmup`."""

from typing import Annotated

from typer import Option

from glowplug.cli import options
from glowplug.cli.output import print_json, print_table, say
from glowplug.models import DEFAULT_PROFILE, read_model
from glowplug.target import Target
from glowplug.warmup import WarmupError, WarmupReport
from glowplug.warmup.api import DEFAULT_TARGET, warm_up


@options.with_settings
def warmup(
    settings: options.Settings,
    model: options.Model = DEFAULT_PROFILE,
    target: options.Target = None,
    backend: options.Backend = "auto",
    max_tokens: options.MaxTokens = None,
    capture_sizes: Annotated[str | None, Option(help="CUDA graph sizes, such as 1,2,4.")] = None,
    max_seqs: Annotated[int | None, Option(help="Sequences in one call. Default: 256.")] = None,
    max_seq_len: Annotated[int | None, Option(help="The longest context. Default: 32768.")] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="List the work, and compile nothing.")
    ] = False,
    strict: Annotated[
        bool, Option("--strict", help="Fail if something is left to the GPU.")
    ] = False,
    cache_dir: options.CacheDir = None,
    jobs: options.Jobs = None,
    tables: options.Tables = None,
    json: options.Json = False,
) -> int:
    """Build and load every binary that a model needs."""
    sizes = (
        None if capture_sizes is None else options.parse_counts("--capture-sizes", capture_sizes)
    )
    options.use_tables(tables)
    specs = read_model(model, **settings)
    try:
        report = warm_up(
            specs,
            max_tokens=max_tokens,
            cudagraph_capture_sizes=sizes,
            max_seqs=max_seqs,
            max_seq_len=max_seq_len,
            dry_run=dry_run,
            target=target,
            backend=backend,
            jobs=jobs,
            cache_dir=cache_dir,
            progress=True,
        )
    except WarmupError as error:
        report = error.report
        say(f"error: {error}")
    if not (report.on_gpu or dry_run):
        why = "" if target else f"No GPU was found, so the target is {DEFAULT_TARGET}. "
        say(f"{why}Cross-compiled only: nothing was launched.")
        _explain_b12x(report)
    if json:
        print_json({"model": specs.name, **report.to_dict()})
    elif dry_run:
        _print_plan(report)
    else:
        _print(report)
    return 1 if report.failed or (strict and report.deferred and not report.on_gpu) else 0


def _explain_b12x(report: WarmupReport) -> None:
    units = [unit for unit in report.units if unit.name.startswith("b12x ")]
    if units and report.target:
        count = Target.parse(report.target).sm_count
        say(f"b12x's binaries fit only cards with {count} SMs. Give --target the card's name.")
    if any(not unit.name.startswith("b12x gemm") for unit in units):
        say("b12x's few Triton kernels are in Triton's own cache: another machine compiles them.")
    for unit in units:
        if unit.deferred:
            say(f"{unit.name} will compile on the GPU: {unit.deferred}")


def _print(report: WarmupReport) -> None:
    print_table(
        ("unit", "layers", "binaries", "compiled", "cached", "seconds"),
        (
            (
                unit.name + (" (failed)" if unit.error else ""),
                unit.count,
                len(unit.binaries),
                unit.compiled,
                unit.cached,
                f"{unit.seconds:.1f}",
            )
            for unit in report.units
        ),
    )
    _print_totals(report)


def _print_plan(report: WarmupReport) -> None:
    rows = (
        (
            unit.name,
            unit.count,
            unit.scratch_bytes,
            [*unit.binaries, *[f"those of {unit.buckets} buckets"] * bool(unit.buckets)],
        )
        for unit in report.units
    )
    print_table(("unit", "layers", "scratch bytes", "binaries"), rows)
    _print_totals(report)


def _print_totals(report: WarmupReport) -> None:
    print(f"\n{report}")
    print(f"Scratch memory: at most {report.scratch_bytes / 2**20:.0f} MiB")
