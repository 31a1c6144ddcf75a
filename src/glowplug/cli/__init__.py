"""The `glowplug` command. Data goes to stdout; progress and messages go to stderr.

Each subcommand has a file of its own. They import `glowplug.bench` and transformers only when they
run, so that the other commands start quickly.
"""

import os
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer
from torch.distributed import DistError

from glowplug._util.version import __version__
from glowplug.cli import cache, status
from glowplug.cli.bench import bench
from glowplug.cli.check import check
from glowplug.cli.explain import explain
from glowplug.cli.generate import generate
from glowplug.cli.inspect import inspect
from glowplug.cli.messages import say_error, say_warning
from glowplug.cli.output import say
from glowplug.cli.quantize import quantize
from glowplug.cli.serve import serve
from glowplug.cli.tune import tune
from glowplug.cli.warmup import warmup
from glowplug.errors import RankError
from glowplug.jit.isolation import abandon_compiles

app = typer.Typer(
    help="Compile, check, time and tune a model's GPU kernels ahead of serving.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (warmup, explain, inspect, check, bench, tune, quantize, generate, serve):
    app.command()(command)
app.add_typer(cache.app, name="cache")


def _print_version_and_exit(requested: bool) -> None:
    if requested:
        print(f"glowplug {__version__}")
        raise typer.Exit


@app.callback()
def _global_flags(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version.", callback=_print_version_and_exit, is_eager=True
        ),
    ] = False,
) -> None:
    """Declare the flags that come before a subcommand."""


def _show_warning(message: Warning | str, *location: object, **keywords: object) -> None:
    """Print a warning without the file and line, which mean nothing to a command's user."""
    say_warning(message)


def run(arguments: Sequence[str]) -> int:
    """Run a command line in this process, and return its exit status. See `status.py`."""
    if not arguments:
        arguments = ["--help"]
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            returned = app(list(arguments), "glowplug", standalone_mode=False)
    except (TypeError, ValueError) as error:
        say_error(error)
        return status.BAD_INPUT
    except (OSError, RankError, DistError) as error:
        say_error(error)
        return status.FAILED
    except Exception as error:
        # Usage errors come from Click, or from the private copy of it in newer Typers.
        if not hasattr(error, "format_message"):
            raise
        say_error(error.format_message())
        return status.BAD_INPUT
    return status.OK if returned is None else returned


def main() -> NoReturn:
    """Run the process's command line, and exit."""
    try:
        exit_status = run(sys.argv[1:])
    except KeyboardInterrupt:
        exit_status = status.INTERRUPTED
    if exit_status == status.INTERRUPTED:
        # A normal exit would wait for running compiles, which cannot be stopped and may take
        # seconds more. The finished ones are already in the cache.
        say("Interrupted.")
        sys.stdout.flush()
        abandon_compiles()
        os._exit(exit_status)
    sys.exit(exit_status)
