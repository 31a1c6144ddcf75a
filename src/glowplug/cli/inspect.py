"""`glowplug inspect`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Option

from glowplug.backends.units import LoadBinaries, WarmupUnit
from glowplug.cli import options, status
from glowplug.cli.output import print_json, print_line, print_table, say
from glowplug.decoder.planning import select_block
from glowplug.jit.binary import Binary
from glowplug.jit.runtime import Runtime
from glowplug.models import DEFAULT_PROFILE, ModelSpecs, read_model
from glowplug.ops.limits import Limits
from glowplug.selection import BackendChoice, select_on
from glowplug.warmup import WarmupError, WarmupRegistry

if TYPE_CHECKING:
    from glowplug.bench.inspection import BinaryFacts, LoopFacts

# Of the JSON's format.
VERSION = 1
_HEADER = ("binary", "registers", "spill bytes", "shared bytes", "MMA", "load bytes", "main loop")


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
    vllm_package = None if vllm is None else find_package(vllm)
    model_specs = read_model(model, **settings)
    specs = [group.spec for group in model_specs.layers]
    limits = options.with_limits(model_specs.limits, max_tokens=max_tokens)
    backend_choice = options.parse_backend(backend)
    runtime = options.choose_runtime(target)

    binaries = _triton_binaries(model_specs, runtime, backend_choice, limits)
    # Warmup builds them in parallel, and reports every one that fails.
    load = LoadBinaries(runtime, tuple(binaries))
    unit = WarmupUnit(model_specs.name, key=None, compile=load)
    try:
        WarmupRegistry([unit]).run(jobs=jobs, cache_dir=cache_dir)
    except WarmupError as error:
        say(f"error: {error}")
        return status.FAILED

    ours = inspect_binaries(binaries, runtime.target, jobs)
    vllms = [] if vllm_package is None else inspect_vllm(specs, runtime.target, vllm_package)
    for name, reason in model_specs.unsupported.items():
        say(f"unsupported: {name}: {reason}")
    if json:
        print_json(
            {
                "version": VERSION,
                "model": model_specs.name,
                "target": runtime.target.name,
                "binaries": [asdict(binary) for binary in ours],
                "vllm": [asdict(binary) for binary in vllms],
            }
        )
    else:
        print_line(f"{model_specs.name} on {runtime.target}")
        print()
        print_table(_HEADER, [_row(binary) for binary in ours + vllms])

    unsafe = [binary for binary in ours if binary.wgmma_hazards]
    for binary in unsafe:
        say(f"error: {binary.name} can give wrong results: {binary.wgmma_hazards[0]}")
    return status.FAILED if unsafe else status.OK


def _triton_binaries(
    model: ModelSpecs, runtime: Runtime, backend: BackendChoice, limits: Limits
) -> list[Binary]:
    """Return each Triton binary of the layers and blocks once. Other compilers' are left out."""
    binaries: list[Binary] = []
    for layers in model.layers:
        unit = select_on(layers.spec, runtime, backend).plan.warmup_unit(limits)
        if isinstance(unit.compile, LoadBinaries):
            binaries += unit.compile.binaries
    for blocks in model.blocks:
        plan = select_block(blocks.spec, runtime, backend).plan
        if plan is not None:
            binaries += plan.binaries(limits)
    return list(dict.fromkeys(binaries))


def _row(binary: "BinaryFacts") -> list[object]:
    # A name reads `kernel[details]`.
    kernel, _, details = binary.name.partition("[")
    mma = list(binary.mma)
    if binary.wgmma_hazards:
        mma.append(f"UNSAFE: {len(binary.wgmma_hazards)} operands overwritten in flight")
    return [
        [kernel, details.removesuffix("]")],
        binary.registers,
        binary.spill_bytes,
        binary.shared_bytes,
        mma,
        "" if binary.load_bytes is None else binary.load_bytes,
        [] if binary.loop is None else _loop_cell(binary.loop),
    ]


def _loop_cell(loop: "LoopFacts") -> list[str]:
    lines = [f"{loop.instructions} instructions", f"{loop.cost} per {loop.per}"]
    if not loop.pipelined:
        lines.append("not pipelined")
    if loop.spills:
        lines.append("spills")
    return lines
