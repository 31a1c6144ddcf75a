"""Warmup's progress display, on stderr."""

import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from glowplug._util.text import printable

# Is called after each step, with the name of its unit.
ShowStep = Callable[[str], None]
# Is called with what tuning does next, and the seconds that are left of its budget.
ShowTimeLeft = Callable[[str, float], None]
# Is called with the amount that is done, and a line of text.
_Show = Callable[[float, str], None]

# Off a terminal, tuning's thousands of steps get at most about this many lines.
_COUNTDOWN_LINES = 20


@contextmanager
def progress_bar(total: int, show: bool | None) -> Iterator[ShowStep]:
    """Show `total` steps, and the time that the rest would take at the same pace.

    If `show` is None, it does so on a terminal.
    """
    start, done = time.monotonic(), 0

    def show_step(name: str) -> None:
        nonlocal done
        done += 1
        seconds_left = (time.monotonic() - start) / done * (total - done)
        estimate = f" (about {_in_words(seconds_left)} left)" if seconds_left >= 1 else ""
        display(done, f"[{done}/{total}] {name}{estimate}")

    with _display(total, show, "compiling") as display:
        yield show_step


@contextmanager
def countdown(seconds: float, show: bool | None) -> Iterator[ShowTimeLeft]:
    """Show what is left of tuning's budget. If `show` is None, it does so on a terminal."""
    last_shown = math.inf
    interval = 0.0 if _on_terminal() else seconds / _COUNTDOWN_LINES

    def show_time_left(step: str, seconds_left: float) -> None:
        nonlocal last_shown
        if last_shown - seconds_left >= interval:
            last_shown = seconds_left
            display(seconds - seconds_left, f"[tuning, {_in_words(seconds_left)} left] {step}")

    with _display(seconds, show, "tuning") as display:
        yield show_time_left


def _in_words(seconds: float) -> str:
    minutes, rest = divmod(max(0, round(seconds)), 60)
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


def _on_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


@contextmanager
def _display(total: float, show: bool | None, title: str) -> Iterator[_Show]:
    """Yield what draws a bar on a terminal, and elsewhere prints each line."""
    if show is None:
        show = _on_terminal()
    if not show:
        yield lambda done, line: None
    elif not _on_terminal():
        yield lambda done, line: print(printable(line), file=sys.stderr)
    else:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn

        columns = BarColumn(), TextColumn("{task.description}", markup=False)
        console = Console(stderr=True)
        with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(title, total=total)
            yield lambda done, line: bar.update(task, completed=done, description=printable(line))
