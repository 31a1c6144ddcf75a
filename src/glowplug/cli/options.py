"""Arguments that several commands share."""

import os
from collections.abc import Callable, Mapping
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

from typer import Argument, Option

from glowplug.backends.triton import tables
from glowplug.cli.output import say
from glowplug.jit.runtime import Runtime
from glowplug.warmup.api import DEFAULT_TARGET, runtime_to_build_for

Model = Annotated[
    str, Argument(metavar="MODEL", help="A profile name, a folder, a config file or a hub id.")
]
Target = Annotated[
    str | None,
    Option(help="An architecture or card, such as sm120 or h100. Default: this GPU, else sm120."),
]
Backend = Annotated[str, Option(help="auto, b12x, triton or torch.")]
MaxTokens = Annotated[int | None, Option(help="Tokens in one call. Default: 8192.")]
CacheDir = Annotated[str | None, Option(help="Default: GLOWPLUG_CACHE_DIR.")]
Dtype = Annotated[str | None, Option(help="bfloat16 (default) or float16.")]
Tables = Annotated[
    str | None,
    Option(help="Your own variant table, or a folder of them. Default: GLOWPLUG_TABLES."),
]
Vllm = Annotated[str | None, Option(help="A folder that holds vLLM's unpacked wheel.")]
Jobs = Annotated[int | None, Option(help="Compiler threads. Default: as many as fit.")]
Seconds = Annotated[float | None, Option(help="Start no new work after this many seconds.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


# The fields of `models.Settings`, and their flags. None keeps a profile's own value.
Settings = Mapping[str, Any]
_SETTINGS = {
    "tp": Annotated[int | None, Option(help="Tensor-parallel ranks. Default: 1.")],
    "expert_parallel": Annotated[
        bool | None,
        Option(
            "--expert-parallel/--sliced-experts",
            help="Whether a rank holds some experts whole, or a slice of each. Default: sliced.",
        ),
    ],
    "dtype": Dtype,
    "kv_dtype": Annotated[
        str | None,
        Option(help="The KV cache's dtype. Default: fp8 if the checkpoint says so, else --dtype."),
    ],
    "page_size": Annotated[int | None, Option(help="Tokens per KV page. Default: 64.")],
    "activations": Annotated[str | None, Option(help="auto (default), a16 or quantized.")],
    "fuse_projections": Annotated[
        bool | None,
        Option(
            "--fuse-projections/--separate-projections",
            help="Whether q/k/v and gate/up are one layer each. Default: separate.",
        ),
    ],
    "quantize": Annotated[str | None, Option(help="The format to give an unquantized model.")],
}


def with_settings(command: Callable[..., Any]) -> Callable[..., Any]:
    """Give a command a flag for each setting, and pass it them as its first argument."""

    @wraps(command)
    def run(**arguments: Any) -> Any:
        return command({name: arguments.pop(name) for name in _SETTINGS}, **arguments)

    _, *own = signature(command).parameters.values()
    flags = (
        Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in _SETTINGS.items()
    )
    # Typer reads the flags from these two.
    vars(run)["__signature__"] = Signature([*own, *flags])
    run.__annotations__ = {**command.__annotations__, **_SETTINGS}
    return run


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
