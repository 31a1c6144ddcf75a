"""`glowplug inspect`."""

from dataclasses import replace
from typing import Annotated, Any

from typer import Option

from glowplug._util.text import printable
from glowplug.backends.units import LoadBinaries, WarmupUnit
from glowplug.cli import options
from glowplug.cli.output import print_json, print_table, say
from glowplug.models import DEFAULT_PROFILE, read_model
from glowplug.selection import check_backend_choice, select_on
from glowplug.warmup import WarmupError, WarmupRegistry

VERSION = 1


@options.with_settings
def inspect(
    settings: options.Settings,
    model: options.Model = DEFAULT_PROFILE,
    target: options.Target = None,
    backend: options.Backend = "auto",
    max_tokens: options.MaxTokens = None,
    vllm: Annotated[str | None, Option(help="Add vLLM's kernels, from its unpacked wheel.")] = None,
    cache_dir: options.CacheDir = None,
    jobs: options.Jobs = None,
    tables: options.Tables = None,
    json: options.Json = False,
) -> int:
    """Show what each binary is made of. Needs no GPU."""
    from glowplug.bench.inspection import inspect_binaries, inspect_vllm
    from glowplug.bench.peers.vllm_source import find_package

    options.use_tables(tables)
    package = None if vllm is None else find_package(vllm)
    specs = read_model(model, **settings)
    limits = specs.limits if max_tokens is None else replace(specs.limits, max_tokens=max_tokens)
    check_backend_choice(backend)
    runtime = options.choose_runtime(target)
    plans = (select_on(group.spec, runtime, backend).plan for group in specs.layers)
    loads = (plan.warmup_unit(limits).compile for plan in plans)
    # Only Triton's: b12x's binaries are not ours to take apart.
    binaries = [b for load in loads if isinstance(load, LoadBinaries) for b in load.binaries]
    unit = WarmupUnit(specs.name, None, LoadBinaries(runtime, tuple(binaries), 0))
    try:
        WarmupRegistry([unit]).run(jobs=jobs, cache_dir=cache_dir)
    except WarmupError as error:
        say(f"error: {error}")
        return 1
    ours, theirs = inspect_binaries(dict.fromkeys(binaries), runtime.target, jobs), []
    if package is not None:
        theirs = inspect_vllm([group.spec for group in specs.layers], runtime.target, package)
    for name, reason in specs.unsupported.items():
        say(f"unsupported: {name}: {reason}")
    if json:
        head = {"version": VERSION, "model": specs.name, "target": runtime.target.name}
        print_json({**head, "binaries": ours, "vllm": theirs})
    else:
        print(printable(f"{specs.name} on {runtime.target}"), end="\n\n")
        header = "binary", "registers", "spill bytes", "shared bytes", "MMA", "load bytes"
        print_table((*header, "main loop"), map(_row, ours + theirs))
    unsafe = [binary for binary in ours if binary["wgmma_hazards"]]
    for binary in unsafe:
        say(f"error: {binary['name']} can give wrong results: {binary['wgmma_hazards'][0]}")
    return 1 if unsafe else 0


def _row(binary: dict[str, Any]) -> list[object]:
    kernel, _, details = binary["name"].partition("[")
    cost, loop = [], binary["loop"]
    if loop:
        cost = [f"{loop['instructions']} instructions", f"{loop['cost']} per {loop['per']}"]
        if not loop["pipelined"]:
            cost.append("not pipelined")
        if loop["spills"]:
            cost.append("spills")
    mma = list(binary["mma"])
    if hazards := binary["wgmma_hazards"]:
        mma.append(f"UNSAFE: {len(hazards)} operands overwritten in flight")
    facts = (binary[key] for key in ("registers", "spill_bytes", "shared_bytes"))
    return [[kernel, details.removesuffix("]")], *facts, mma, binary["load_bytes"] or "", cost]
