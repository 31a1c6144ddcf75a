"""`glowplug tune`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from glowplug._util.checks import check_choice, check_count
from glowplug._util.files import check_output
from glowplug._util.resources import default_jobs
from glowplug.backends.triton.tables import TABLES_VARIABLE, Table, architectures
from glowplug.cli import options, status
from glowplug.cli.output import print_json, print_table, say
from glowplug.formats import FORMATS
from glowplug.jit.runtime import Runtime
from glowplug.ops import Spec
from glowplug.ops.spec import WeightedSpec, is_batch_invariant
from glowplug.target import Target

if TYPE_CHECKING:
    from glowplug.bench.tuning.output_table import OutputTable
    from glowplug.bench.tuning.search import Tuner
    from glowplug.bench.tuning.space import Space

# Of the JSON's format.
VERSION = 1
_DEFAULT_SUITES = ("gemm", "attention", "moe")
_MAX_ROUNDS = 100
_MAX_JOBS = 1024
# The table counts reasons that begin alike as one.
_SHOWN_REASON_CHARS = 40


@options.with_settings
def tune(
    settings: options.Settings,
    name: Annotated[
        str | None,
        Argument(metavar="[SUITE or MODEL]", help="The shapes to tune on. Default: the suites'."),
    ] = None,
    output: Annotated[
        str | None, Option(help="The table to write or improve. Default: sm<arch>.toml.")
    ] = None,
    only: Annotated[
        list[str] | None, Option(help="A section, such as gemm.nvfp4 or moe. Can be repeated.")
    ] = None,
    rounds: Annotated[int, Option(help="Steps away from the present variants.")] = 2,
    budget: options.Seconds = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Only compile, and list what does not fit. Needs no GPU.")
    ] = False,
    target: options.Target = None,
    jobs: options.Jobs = None,
    tables: options.Tables = None,
    json: options.Json = False,
) -> int:
    """Time candidate variants on this GPU, and write a table of the fastest."""
    from glowplug.bench import machine
    from glowplug.bench.tuning.output_table import OutputTable
    from glowplug.bench.tuning.search import Tuner
    from glowplug.bench.tuning.trials import SpeedTrial
    from glowplug.tuning.fit import FitTrial
    from glowplug.tuning.timing import Budget

    time_budget = Budget(budget)
    check_count("rounds", rounds, maximum=_MAX_ROUNDS)
    jobs = default_jobs() if jobs is None else check_count("jobs", jobs, maximum=_MAX_JOBS)
    options.use_tables(tables)
    specs = _find_specs(name, settings)
    requested_arch = None if target is None else Target.parse(target).arch
    bench_gpu = None if dry_run else machine.find_bench_gpu()
    if bench_gpu is None and not dry_run:
        say("error: tune times kernels on an NVIDIA GPU, and torch finds none; try --dry-run")
        return status.FAILED
    runtime = options.choose_runtime(target) if bench_gpu is None else bench_gpu.runtime
    card = runtime.target
    if requested_arch is not None and requested_arch != card.arch:
        raise ValueError(f"tune runs on this {card}, which is no {target}")
    if card.arch not in architectures():
        raise ValueError(f"Triton's kernels do not run on {card}, which is SM{card.arch}")
    output_table = OutputTable(check_output(output or f"sm{card.arch}.toml"), card.arch)
    table = output_table.with_built_in_defaults()
    sections = _sections_to_tune(specs, table, runtime, only)

    versions = machine.versions()
    shapes = Path(name).name if name else "the built-in suites"
    measured_on = (
        f"{card.name}, Triton {versions.get('triton')}, {date.today()}, shapes of {shapes}"
    )
    # Hundreds of losing binaries have no place in the user's cache.
    with TemporaryDirectory(prefix="glowplug-") as folder:
        tuner = Tuner(
            table=table,
            runtime=runtime,
            fit=FitTrial(card, Path(folder), jobs, time_budget),
            speed=None if bench_gpu is None else SpeedTrial(bench_gpu),
            budget=time_budget,
        )
        # Each round goes through all sections again.
        steps = sections * rounds
        outcome = _run_steps(tuner, steps, measured_on, save_to=None if dry_run else output_table)

    results = list(outcome.results.values())
    written_path = str(output_table.path) if results and not dry_run else None
    if json:
        print_json(
            {
                "version": VERSION,
                "target": card.name,
                "device": machine.describe_device(None if dry_run else card),
                "versions": versions,
                "results": results,
                "unfinished": outcome.unfinished,
                "table": written_path,
            }
        )
    elif results:
        header = ("list", "candidates", "dropped", "speedup", "variants")
        print_table(header, [_row(result) for result in results])
    for section, why in outcome.unfinished.items():
        say(f"{section} is unfinished: {why}")
    if written_path is not None:
        say(f"Wrote {written_path}. Use it with --tables or {TABLES_VARIABLE}.")
    elif dry_run:
        say("Nothing was timed, and no table was written.")
    return status.OK if results and not outcome.any_failed else status.FAILED


def _find_specs(name: str | None, settings: options.Settings) -> list[Spec]:
    """Return the layers of a suite or MODEL, or else the built-in suites' in every format."""
    from glowplug.bench.suites import find_suite

    specs: list[Spec] = []
    for suite_name in _DEFAULT_SUITES if name is None else [name]:
        specs += [case.spec for case in find_suite(suite_name, **settings).cases]
    if any(map(is_batch_invariant, specs)):
        raise ValueError(
            "tune writes the table of ordinary layers, from which batch-invariant ones take their "
            "variants; to time those, use glowplug warmup --tune"
        )
    if name is None:
        for spec in dict.fromkeys(specs):
            if isinstance(spec, WeightedSpec):
                specs += _in_every_format(spec)
    return list(dict.fromkeys(specs))


def _in_every_format(spec: WeightedSpec) -> list[Spec]:
    return [
        replace(
            spec,
            format=weight_format.name,
            # A format for weights only has set this in the spec.
            weight_only=spec.weight_only and spec.codec.quantizes_activations,
            calibrated=weight_format.shares_global_scale,
            row_scales=False,
            mixed_scales=False,
            group_size=None,
            zero_points=False,
            act_order=False,
        )
        for weight_format in FORMATS.values()
    ]


def _sections_to_tune(
    specs: Sequence[Spec], table: Table, runtime: Runtime, only: Sequence[str] | None
) -> list[list["Space"]]:
    """Return the search spaces of each section that `--only` allows and some layer runs on."""
    from glowplug.bench.tuning.search import spaces_of
    from glowplug.bench.tuning.space import SPACES

    names = _matching_sections(table, only)
    for op in dict.fromkeys(spec.op for spec in specs):
        if op not in SPACES:
            say(f"Skipping the {op} layers: the tuner has no search space for that op.")
    sections = []
    for name in names:
        spaces = spaces_of(name, specs, table, runtime)
        if spaces:
            sections.append(spaces)
    if not sections:
        raise ValueError("nothing to tune: no layer runs on Triton with the chosen sections")
    return sections


def _matching_sections(table: Table, only: Sequence[str] | None) -> list[str]:
    """Each of `only` names a section, such as gemm.nvfp4, or an op and so all of its sections."""
    if not only:
        return list(table.sections)
    op_of_section = {name: name.partition(".")[0] for name in table.sections}
    choices = dict.fromkeys([*op_of_section.values(), *table.sections])
    wanted = {check_choice("section", name.lower(), choices) for name in only}
    return [name for name, op in op_of_section.items() if name in wanted or op in wanted]


@dataclass
class _Outcome:
    """What the steps of a run came to.

    results: each list's `Search.to_dict`, as of its last finished step.
    unfinished: by section, why it did not get all of its rounds.
    """

    results: dict["Space", dict[str, Any]] = field(default_factory=dict)
    unfinished: dict[str, str] = field(default_factory=dict)
    any_failed: bool = False


def _run_steps(
    tuner: "Tuner", steps: list[list["Space"]], measured_on: str, save_to: "OutputTable | None"
) -> _Outcome:
    """Each step is one round of one section. It is saved, so that stopping early loses only one."""
    from glowplug.tuning.fit import OutOfTime
    from glowplug.tuning.timing import OUT_OF_TIME

    outcome = _Outcome()
    for index, spaces in enumerate(steps):
        section = spaces[0].section
        if section in outcome.unfinished:
            continue
        say(f"[{index + 1}/{len(steps)}] {section}")
        try:
            searches = tuner.tune(spaces, measured_on)
        except OutOfTime:
            for later_spaces in steps[index:]:
                outcome.unfinished.setdefault(later_spaces[0].section, OUT_OF_TIME)
            break
        except RuntimeError as error:
            outcome.unfinished[section] = f"failed: {error}"
            outcome.any_failed = True
            continue
        for search in searches:
            outcome.results[search.space] = search.to_dict()
        if save_to is not None:
            save_to.save_section(section, tuner.table.sections[section])
    return outcome


def _row(result: dict[str, Any]) -> list[object]:
    reasons = Counter(each["reason"][:_SHOWN_REASON_CHARS] for each in result["dropped"])
    dropped = [f"{count}: {reason}" for reason, count in reasons.items()]
    speedup = "not timed" if result["speedup"] is None else f"{result['speedup']:.2f}x"
    return [result["list"], result["candidates"], dropped, speedup, result["variants"]]
