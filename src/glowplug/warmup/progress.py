"""Warmup's progress display, on stderr."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import count

from glowplug._util.text import printable

# Is called after each step, with the name of its unit.
ShowStep = Callable[[str], None]


def progress_bar(total: int, show: bool | None) -> AbstractContextManager[ShowStep | None]:
    """Return a context that shows `total` steps. If `show` is None, it does so on a terminal."""
    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    if show is None:
        show = on_terminal
    if not show:
        return nullcontext()
    return _live_bar(total) if on_terminal else nullcontext(_line_per_step(total))


@contextmanager
def _live_bar(total: int) -> Iterator[ShowStep]:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("compiling", total=total)
        yield lambda name: bar.update(task, advance=1, description=printable(name))


def _line_per_step(total: int) -> ShowStep:
    steps = count(1)
    return lambda name: print(f"[{next(steps)}/{total}] {printable(name)}", file=sys.stderr)
