"""The `glowplug` command. Data goes to stdout; progress and messages go to stderr."""

import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import typer

from glowplug.cli import cache
from glowplug.cli.bench import bench
from glowplug.cli.check import check
from glowplug.cli.explain import explain
from glowplug.cli.generate import generate
from glowplug.cli.inspect import inspect
from glowplug.cli.output import say
from glowplug.cli.tune import tune
from glowplug.cli.warmup import warmup
from glowplug.jit.isolation import abandon_compiles

app = typer.Typer(
    help="Compile, check, time and tune a model's GPU kernels ahead of serving.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (warmup, explain, inspect, check, bench, tune, generate):
    app.command()(command)
app.add_typer(cache.app, name="cache")

_INTERRUPTED = 130


def run(arguments: Sequence[str]) -> int:
    """Return the exit status: 0, 1 for a failed job, or 2 for bad input."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
            return app(list(arguments) or ["--help"], "glowplug", standalone_mode=False) or 0
    except (TypeError, ValueError) as error:
        say(f"error: {error}")
        return 2
    except OSError as error:
        say(f"error: {error}")
        return 1
    except Exception as error:
        # Usage errors come from Click, or from the private copy of it in newer Typers.
        if not hasattr(error, "format_message"):
            raise
        say(f"error: {error.format_message()}")
        return 2


def main() -> NoReturn:
    try:
        status = run(sys.argv[1:])
    except KeyboardInterrupt:
        status = _INTERRUPTED
    if status == _INTERRUPTED:
        # A compile cannot be stopped, and may take seconds more. The finished ones are stored.
        say("Interrupted.")
        sys.stdout.flush()
        abandon_compiles()
        os._exit(status)
    sys.exit(status)
