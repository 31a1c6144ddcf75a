"""Warmup's progress display, on stderr."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from glowplug._util.text import printable

Advance = Callable[[str], None]


@contextmanager
def progress_bar(total: int, show: bool | None) -> Iterator[Advance]:
    """Yield a function to call after each step. By default, show progress only on a terminal."""
    terminal = sys.stderr is not None and sys.stderr.isatty()
    if not (terminal if show is None else show):
        yield lambda name: None
    elif terminal:
        from rich.console import Console
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

        columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
        console = Console(stderr=True)
        with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task("compiling", total=total)
            yield lambda name: bar.update(task, advance=1, description=printable(name))
    else:
        steps = iter(range(1, total + 1))
        yield lambda name: print(f"[{next(steps)}/{total}] {printable(name)}", file=sys.stderr)
