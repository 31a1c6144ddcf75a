"""`glowplug tune`."""

import os
from collections import Counter
from dataclasses import replace
from datetime import date
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from glowplug.backends.triton import tables as variant_tables
from glowplug.checks import check_choice, check_count
from glowplug.cli import options
from glowplug.cli.output import print_json, print_table, say
from glowplug.files import check_output, replacing
from glowplug.formats import FORMATS
from glowplug.ops import Spec
from glowplug.ops.spec import WeightedSpec
from glowplug.target import Target
from glowplug.warmup.scheduler import default_jobs

if TYPE_CHECKING:
    from glowplug.bench.tuning.search import Tuner
    from glowplug.bench.tuning.space import Space

VERSION = 1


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
    from glowplug.bench.timing import Budget
    from glowplug.bench.tuning.search import Tuner, spaces_of
    from glowplug.bench.tuning.trials import FitTrial, SpeedTrial

    clock = Budget(budget)
    check_count("rounds", rounds, maximum=100)
    jobs = default_jobs() if jobs is None else check_count("jobs", jobs, maximum=1024)
    options.use_tables(tables)
    specs = _specs(name, **settings)
    asked = None if target is None else Target.parse(target)
    rig = None if dry_run else machine.find_rig()
    if rig is None and not dry_run:
        say("error: tune times kernels on an NVIDIA GPU, and torch finds none; try --dry-run")
        return 1
    runtime = options.choose_runtime(target) if rig is None else rig.runtime
    card = runtime.target
    if (asked or card).arch != card.arch:
        raise ValueError(f"tune runs on this {card}, which is no {target}")
    if card.arch not in variant_tables.architectures():
        raise ValueError(f"Triton's kernels do not run on {card}, which is SM{card.arch}")
    path = check_output(output or f"sm{card.arch}.toml")
    table = _table_to_improve(path, card.arch)
    sections = [spaces_of(each, specs, table, runtime) for each in _sections(table, only)]
    if not any(sections):
        raise ValueError("nothing to tune: no layer runs on Triton with the chosen sections")

    versions = machine.versions()
    measured_on = f"{card.name}, Triton {versions.get('triton')}, {date.today()}"
    measured_on += f", shapes of {Path(name).name if name else 'the built-in suites'}"
    # Hundreds of losing binaries have no place in the user's cache.
    with TemporaryDirectory(prefix="glowplug-") as folder:
        fit = FitTrial(card, Path(folder), jobs, clock)
        tuner = Tuner(table, runtime, fit, SpeedTrial(rig) if rig else None, clock, rounds)
        results, unfinished = _run(tuner, list(filter(None, sections)), measured_on, path)
    written = str(path) if rig and results else None
    if json:
        device = machine.describe_device(card if rig else None)
        head = {"version": VERSION, "target": card.name, "device": device, "versions": versions}
        print_json({**head, "results": results, "unfinished": unfinished, "table": written})
    elif results:
        print_table(("list", "candidates", "dropped", "speedup", "variants"), map(_row, results))
    for section, why in unfinished.items():
        say(f"{section} is unchanged: {why}")
    if written:
        say(f"Wrote {written}. Use it with --tables or {variant_tables.TABLES_VARIABLE}.")
    elif dry_run:
        say("Nothing was timed, and no table was written.")
    return 0 if results and not any(why.startswith("failed") for why in unfinished.values()) else 1


def _specs(name: str | None, **settings: Any) -> list[Spec]:
    """Return the layers of a suite or MODEL, or else every suite's shapes in every format."""
    from glowplug.bench.suites import find_suite

    names = ["gemm", "attention", "moe"] if name is None else [name]
    specs = [case.spec for each in names for case in find_suite(each, **settings).cases]
    if name is None:
        specs += [
            replace(spec, format=form.name, calibrated=form.needs_calibration)
            for spec in dict.fromkeys(specs)
            if isinstance(spec, WeightedSpec)
            for form in FORMATS.values()
        ]
    return list(dict.fromkeys(specs))


def _table_to_improve(path: Path, arch: int) -> variant_tables.Table:
    """A file that exists is the starting point, so that its other sections are not lost."""
    table = variant_tables.load_table(arch)
    if path.suffix.lower() != ".toml":
        raise ValueError(f"a table's name must end in .toml, got {path}")
    if not os.path.exists(path):
        return table
    existing = variant_tables.read_table(path)
    if existing.arch != arch:
        raise ValueError(f"{path} is a table for SM{existing.arch}, not for SM{arch}")
    return replace(table, sections={**table.sections, **existing.sections})


def _sections(table: variant_tables.Table, only: list[str] | None) -> list[str]:
    known = dict.fromkeys(["gemm", "moe", *table.sections])
    wanted = tuple(check_choice("section", name.lower(), known) for name in only or known)
    return [name for name in table.sections if {name, name.partition(".")[0]} & set(wanted)]


def _run(
    tuner: "Tuner", sections: "list[list[Space]]", measured_on: str, path: Path
) -> tuple[list[dict[str, Any]], dict[str, str]]:
    """Write the table after each section, so that stopping early loses only one."""
    from glowplug.bench.tuning.trials import OutOfTime

    results: list[dict[str, Any]] = []
    unfinished = {spaces[0].section: "the time budget ran out" for spaces in sections}
    for spaces in sections:
        name = spaces[0].section
        say(f"tuning {name}")
        try:
            results += [search.to_dict() for search in tuner.tune(spaces, measured_on)]
        except OutOfTime:
            break
        except RuntimeError as error:
            unfinished[name] = f"failed: {error}"
            continue
        del unfinished[name]
        if tuner.speed is not None:
            with replacing(path) as draft:
                draft.write_text(tuner.table.to_toml(), encoding="utf-8")
    return results, unfinished


def _row(result: dict[str, Any]) -> list[object]:
    reasons = Counter(each["reason"][:40] for each in result["dropped"])
    speedup = f"{result['speedup']:.2f}x" if result["speedup"] else "not timed"
    dropped = [f"{count}: {reason}" for reason, count in reasons.items()]
    return [result["list"], result["candidates"], dropped, speedup, result["variants"]]
