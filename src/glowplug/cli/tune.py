"""`glowplug tune`."""

import os
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from datetime import date
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from glowplug._util.checks import check_choice, check_count
from glowplug._util.files import check_output, replacing
from glowplug._util.resources import default_jobs
from glowplug.backends.triton import tables as variant_tables
from glowplug.cli import options
from glowplug.cli.output import print_json, print_table, say
from glowplug.formats import FORMATS
from glowplug.ops import Spec
from glowplug.ops.spec import WeightedSpec
from glowplug.target import Target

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
    own = _own_sections(path, card.arch)
    table = variant_tables.completed(own, str(path))
    sections = [spaces_of(each, specs, table, runtime) for each in _sections(table, only)]
    if not any(sections):
        raise ValueError("nothing to tune: no layer runs on Triton with the chosen sections")

    versions = machine.versions()
    measured_on = f"{card.name}, Triton {versions.get('triton')}, {date.today()}"
    measured_on += f", shapes of {Path(name).name if name else 'the built-in suites'}"
    # Hundreds of losing binaries have no place in the user's cache.
    with TemporaryDirectory(prefix="glowplug-") as folder:
        fit = FitTrial(card, Path(folder), jobs, clock)
        tuner = Tuner(table, runtime, fit, SpeedTrial(rig) if rig else None, clock)

        def save(name: str) -> None:
            nonlocal own
            own = own.with_section(name, tuner.table.sections[name])
            if rig is not None:
                with replacing(path) as draft:
                    draft.write_text(own.to_toml(), encoding="utf-8")

        results, unfinished = _run(tuner, list(filter(None, sections)) * rounds, measured_on, save)
    written = str(path) if rig and results else None
    if json:
        device = machine.describe_device(card if rig else None)
        head = {"version": VERSION, "target": card.name, "device": device, "versions": versions}
        print_json({**head, "results": results, "unfinished": unfinished, "table": written})
    elif results:
        print_table(("list", "candidates", "dropped", "speedup", "variants"), map(_row, results))
    for section, why in unfinished.items():
        say(f"{section} is unfinished: {why}")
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
            replace(
                spec,
                format=form.name,
                calibrated=form.shares_global_scale,
                row_scales=False,
                mixed_scales=False,
            )
            for spec in dict.fromkeys(specs)
            if isinstance(spec, WeightedSpec)
            for form in FORMATS.values()
        ]
    return list(dict.fromkeys(specs))


def _own_sections(path: Path, arch: int) -> variant_tables.Table:
    """Return what the output keeps: its present sections, and the user's that are in force."""
    if path.suffix.lower() != ".toml":
        raise ValueError(f"a table's name must end in .toml, got {path}")
    built_in, in_force = variant_tables.built_in_table(arch), variant_tables.load_table(arch)
    own = {name: s for name, s in in_force.sections.items() if s != built_in.sections[name]}
    if os.path.exists(path):
        existing = variant_tables.read_table(path)
        if existing.arch != arch:
            raise ValueError(f"{path} is a table for SM{existing.arch}, not for SM{arch}")
        own |= existing.sections
    elif in_force is not built_in:
        folder = Path(os.path.expanduser(variant_tables.chosen_tables())).resolve()
        if folder == path.resolve().parent:
            raise ValueError(f"{folder} already has a table for SM{arch}; name that as --output")
    return variant_tables.Table(arch, own)


def _sections(table: variant_tables.Table, only: list[str] | None) -> list[str]:
    known = dict.fromkeys(["gemm", "moe", *table.sections])
    wanted = tuple(check_choice("section", name.lower(), known) for name in only or known)
    return [name for name in table.sections if {name, name.partition(".")[0]} & set(wanted)]


def _run(
    tuner: "Tuner", steps: "list[list[Space]]", measured_on: str, save: Callable[[str], None]
) -> tuple[list[dict[str, Any]], dict[str, str]]:
    """Each step is one round of one section. It is saved, so that stopping early loses only one."""
    from glowplug.bench.tuning.trials import OutOfTime

    results: dict[Space, dict[str, Any]] = {}
    unfinished: dict[str, str] = {}
    for index, spaces in enumerate(steps):
        name = spaces[0].section
        if name in unfinished:
            continue
        say(f"[{index + 1}/{len(steps)}] {name}")
        try:
            results |= {each.space: each.to_dict() for each in tuner.tune(spaces, measured_on)}
        except OutOfTime:
            left = {later[0].section: "the time budget ran out" for later in steps[index:]}
            unfinished = left | unfinished
        except RuntimeError as error:
            unfinished[name] = f"failed: {error}"
        else:
            save(name)
    return list(results.values()), unfinished


def _row(result: dict[str, Any]) -> list[object]:
    reasons = Counter(each["reason"][:40] for each in result["dropped"])
    speedup = f"{result['speedup']:.2f}x" if result["speedup"] else "not timed"
    dropped = [f"{count}: {reason}" for reason, count in reasons.items()]
    return [result["list"], result["candidates"], dropped, speedup, result["variants"]]
