"""Arguments that several commands share."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

from typer import Argument, Option

from glowplug.backends import backend_names
from glowplug.backends.triton import tables
from glowplug.cli.output import say
from glowplug.jit.runtime import Runtime
from glowplug.ops.limits import Limits
from glowplug.selection import BackendChoice, check_backend_choice
from glowplug.warmup.request import DEFAULT_TARGET, runtime_to_build_for

_BACKEND_NAMES = ", ".join(backend_names())
# More digits than a 64-bit integer has.
_TOO_MANY_DIGITS = 20

Model = Annotated[
    str, Argument(metavar="MODEL", help="A profile name, a folder, a config file or a hub id.")
]
Target = Annotated[
    str | None,
    Option(help="An architecture or card, such as sm120 or h100. Default: this GPU, else sm120."),
]
# For commands that choose a back end for each layer. Read it with `parse_backend`.
Backend = Annotated[
    str,
    Option(
        help=f"auto, a back end ({_BACKEND_NAMES}), or several in order of preference, "
        "separated by commas."
    ),
]
# For commands that test or time a back end.
SingleBackend = Annotated[str, Option(help=f"auto, or a back end ({_BACKEND_NAMES}).")]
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
JsonOutput = Annotated[str | None, Option(help="Write the JSON to this file, as results arrive.")]
MaxSeqs = Annotated[int | None, Option(help="Sequences in one call. Default: 256.")]
MaxSeqLen = Annotated[int | None, Option(help="The longest context. Default: 32768.")]
Quantize = Annotated[str | None, Option(help="The format to give an unquantized model.")]
QuantizeHead = Annotated[
    str | None, Option(help="The format to give the head, which --quantize leaves alone.")
]
Method = Annotated[
    str | None,
    Option(help="How scales are chosen: max (default), or search, for the least error."),
]
Ignore = Annotated[
    list[str] | None,
    Option(
        metavar="PATTERN",
        help="Leave the modules that match as they are, such as '*.down_proj'. May be repeated.",
    ),
]
ExpertParallel = Annotated[
    bool | None,
    Option(
        "--expert-parallel/--no-expert-parallel",
        " /--sliced-experts",
        help="Whether a rank holds some experts whole, or a slice of each. Default: a slice, "
        "unless that would be uneven or cut a block of scales.",
    ),
]
FUSE_FLAG = Option("--fuse/--no-fuse", help="Whether decoder blocks are fused. Default: they are.")
BATCH_INVARIANT_FLAG = Option(
    "--batch-invariant/--no-batch-invariant",
    help="Whether a token's logits have the same bits in any batch. Default: they need not.",
)
PDL_FLAG = Option(help="Programmatic dependent launch: auto (default), on or off.")


# Values for the fields of `models.Settings`. None keeps a profile's own value.
Settings = Mapping[str, Any]
_SETTING_FLAGS = {
    "tp": Annotated[int | None, Option(help="Tensor-parallel ranks. Default: 1.")],
    "expert_parallel": ExpertParallel,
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
    "quantize": Quantize,
    "quantize_head": QuantizeHead,
    "method": Method,
    "ignore": Ignore,
    "fuse": Annotated[bool | None, FUSE_FLAG],
    "pdl": Annotated[str | None, PDL_FLAG],
    "batch_invariant": Annotated[bool | None, BATCH_INVARIANT_FLAG],
}


def with_settings(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add a flag for each model setting to a command, which gets them as its first argument.

    Typer makes flags from a function's parameters and cannot share a group of them between
    commands. So the wrapper shows Typer the command's other parameters, and then the settings.
    """

    @wraps(command)
    def run(**arguments: Any) -> Any:
        settings = {name: arguments.pop(name) for name in _SETTING_FLAGS}
        return command(settings, **arguments)

    own_parameters = list(signature(command).parameters.values())[1:]
    setting_parameters = [
        Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in _SETTING_FLAGS.items()
    ]
    run.__signature__ = Signature(own_parameters + setting_parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {**command.__annotations__, **_SETTING_FLAGS}
    return run


def use_tables(path: str | None) -> None:
    """Make this process and its children use the variant tables at `path`, if it is given.

    The user's tables are read now, so that a bad one is refused before any work starts.
    """
    if path is not None:
        os.environ[tables.TABLES_VARIABLE] = path
    if tables.chosen_tables():
        for arch in tables.architectures():
            tables.load_table(arch)


def choose_runtime(target: str | None) -> Runtime:
    """Return the runtime for `--target`, else for this GPU, else for the default target."""
    runtime = runtime_to_build_for(target)
    if target is None and not runtime.on_gpu:
        say(f"No GPU found and no --target given, so the target is {DEFAULT_TARGET}.")
    return runtime


def with_limits(limits: Limits, **flags: int | None) -> Limits:
    """Return a model's own limits, with those that flags have set."""
    given: dict[str, Any] = {name: value for name, value in flags.items() if value is not None}
    return replace(limits, **given)


def parse_backend(text: str) -> BackendChoice:
    """Read `--backend`: "auto", one name, or an order of preference such as "mine,triton"."""
    if "," not in text:
        return check_backend_choice(text)
    names = [name.strip() for name in text.split(",")]
    return check_backend_choice(names)


def parse_counts(option: str, text: str) -> list[int]:
    """Read the value of `option`: positive integers, separated by commas or spaces."""
    counts = []
    for word in text.replace(",", " ").split():
        is_number = word.isdecimal() and len(word) < _TOO_MANY_DIGITS
        if not is_number or int(word) == 0:
            raise ValueError(f"{option} takes positive integers, such as 1,2,4; got {text!r:.60}")
        counts.append(int(word))
    return counts
