"""`glowplug warmup`."""

from typing import Annotated

from typer import Option

from glowplug.backends.registry import registered
from glowplug.cli import options, status
from glowplug.cli.output import print_json, print_table, say
from glowplug.errors import DeviceFaultError
from glowplug.models import DEFAULT_PROFILE, read_model
from glowplug.target import Target
from glowplug.tuning.report import TuningReport
from glowplug.warmup import WarmupError, WarmupReport
from glowplug.warmup.api import warm_up
from glowplug.warmup.request import DEFAULT_TARGET


@options.with_settings
def warmup(
    settings: options.Settings,
    model: options.Model = DEFAULT_PROFILE,
    target: options.Target = None,
    backend: options.Backend = "auto",
    max_tokens: options.MaxTokens = None,
    capture_sizes: Annotated[str | None, Option(help="CUDA graph sizes, such as 1,2,4.")] = None,
    max_seqs: options.MaxSeqs = None,
    max_seq_len: options.MaxSeqLen = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="List the work, and compile nothing.")
    ] = False,
    strict: Annotated[
        bool, Option("--strict", help="Fail if something is left to the GPU.")
    ] = False,
    tune: Annotated[
        float | None,
        Option(metavar="SECONDS", help="Time other kernels on this GPU, and keep the fastest."),
    ] = None,
    cache_dir: options.CacheDir = None,
    jobs: options.Jobs = None,
    tables: options.Tables = None,
    json: options.Json = False,
) -> int:
    """Build and load every binary that a model needs."""
    sizes = None
    if capture_sizes is not None:
        sizes = options.parse_counts("--capture-sizes", capture_sizes)
    backend_choice = options.parse_backend(backend)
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
            tune=tune,
            target=target,
            backend=backend_choice,
            jobs=jobs,
            cache_dir=cache_dir,
            progress=True,
        )
    except WarmupError as error:
        report = error.report
        say(f"error: {error}")
    except DeviceFaultError as error:
        say(f"error: {error}")
        return status.FAILED
    if not (report.on_gpu or dry_run):
        _explain_cross_compile(report, had_target=bool(target))
    if json:
        print_json({"model": specs.name, **report.to_dict()})
    elif dry_run:
        _print_dry_run(report)
    else:
        _print_results(report)
    left_to_gpu = report.deferred > 0 and not report.on_gpu
    if report.tuning is not None and report.tuning.not_timed is not None:
        left_to_gpu = True
    return 1 if report.failed or (strict and left_to_gpu) else 0


def _explain_cross_compile(report: WarmupReport, had_target: bool) -> None:
    why = "" if had_target else f"No GPU was found, so the target is {DEFAULT_TARGET}. "
    say(f"{why}Cross-compiled only: nothing was launched.")
    if report.target is not None:
        unit_names = [unit.name for unit in report.units]
        for backend in registered().values():
            for note in backend.cross_compile_notes(unit_names, Target.parse(report.target)):
                say(note)
    for unit in report.units:
        if unit.deferred:
            say(f"{unit.name} will compile on the GPU: {unit.deferred}")


def _print_results(report: WarmupReport) -> None:
    rows = []
    for unit in report.units:
        name = f"{unit.name} (failed)" if unit.error else unit.name
        counts = unit.count, len(unit.binaries), unit.compiled, unit.cached
        rows.append((name, *counts, f"{unit.seconds:.1f}"))
    print_table(("unit", "layers", "binaries", "compiled", "cached", "seconds"), rows)
    if report.tuning is not None:
        _print_tuning(report.tuning)
    _print_totals(report)


def _print_tuning(tuning: TuningReport) -> None:
    """List the changes and the dropped candidates. The JSON also has the defaults that won."""
    lines = [*(choice for choice in tuning.choices if choice.changed), *tuning.dropped]
    if lines:
        print("", *lines, sep="\n")


def _print_dry_run(report: WarmupReport) -> None:
    rows = []
    for unit in report.units:
        binaries = list(unit.binaries)
        if unit.buckets:
            binaries.append(f"those of {unit.buckets} buckets")
        rows.append((unit.name, unit.count, unit.scratch_bytes, binaries))
    print_table(("unit", "layers", "scratch bytes", "binaries"), rows)
    _print_totals(report)


def _print_totals(report: WarmupReport) -> None:
    print(f"\n{report}")
    print(f"Scratch memory: at most {report.scratch_bytes / 2**20:.0f} MiB")
