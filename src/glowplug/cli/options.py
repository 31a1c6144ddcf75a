"""Arguments that several commands share."""

import os
from typing import Annotated

from typer import Argument, Option

from glowplug.backends.triton import tables
from glowplug.cli.output import say
from glowplug.jit.runtime import Runtime
from glowplug.startup import DEFAULT_TARGET, runtime_to_build_for

Model = Annotated[
    str, Argument(metavar="MODEL", help="A profile name, a folder, a config file or a hub id.")
]
Target = Annotated[
    str | None,
    Option(help="An architecture or card, such as sm120 or h100. Default: this GPU, else sm120."),
]
Backend = Annotated[str, Option(help="auto, triton or torch.")]
Tp = Annotated[int | None, Option(help="Tensor-parallel ranks. Default: 1.")]
Dtype = Annotated[str | None, Option(help="bfloat16 (default) or float16.")]
KvDtype = Annotated[str | None, Option(help="The KV cache's dtype. Default: --dtype.")]
PageSize = Annotated[int | None, Option(help="Tokens per KV page. Default: 64.")]
Activations = Annotated[str | None, Option(help="auto (default), a16 or quantized.")]
Fuse = Annotated[
    bool | None,
    Option(
        "--fuse-projections/--separate-projections",
        help="Whether q/k/v and gate/up are one layer each. Default: separate.",
    ),
]
Quantize = Annotated[str | None, Option(help="The format to give an unquantized model.")]
Tables = Annotated[
    str | None,
    Option(help="Your own variant table, or a folder of them. Default: GLOWPLUG_TABLES."),
]
Vllm = Annotated[str | None, Option(help="A folder that holds vLLM's unpacked wheel.")]
Jobs = Annotated[int | None, Option(help="Compiler threads. Default: one per core.")]
Seconds = Annotated[float | None, Option(help="Start no new work after this many seconds.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def use_tables(place: str | None) -> None:
    """Point this process and its children to `place`, and refuse a bad table at once."""
    if place is not None:
        os.environ[tables.TABLES_VARIABLE] = place
    for arch in tables.architectures() if tables.chosen_tables() else ():
        tables.load_table(arch)


def choose_runtime(target: str | None) -> Runtime:
    runtime = runtime_to_build_for(target)
    if target is None and not runtime.on_gpu:
        say(f"No GPU found and no --target given, so the target is {DEFAULT_TARGET}.")
    return runtime


def parse_counts(option: str, text: str) -> list[int]:
    words = text.replace(",", " ").split()
    if not all(word.isdecimal() and len(word) < 20 and int(word) > 0 for word in words):
        raise ValueError(f"{option} takes positive integers, such as 1,2,4; got {text!r:.60}")
    return [int(word) for word in words]
