"""Messages, tables and JSON. Text goes through `printable`, since it may come from any file."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from glowplug._util.text import printable

# The width of a table that goes to a file or a pipe. On a terminal, it is the terminal's.
_PIPED_TABLE_WIDTH = 200


def say(message: str) -> None:
    """Print a line of progress or an error to stderr."""
    print(printable(message), file=sys.stderr)


def print_line(text: str) -> None:
    """Print a line of a report to stdout."""
    print(printable(text))


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print columns of plain text. A cell that is a list takes a line for each item."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in header:
        table.add_column(name, overflow="fold")
    for row in rows:
        # In a `Text`, rich does not take square brackets for markup.
        table.add_row(*(Text(_cell_text(cell)) for cell in row))
    width = None if sys.stdout.isatty() else _PIPED_TABLE_WIDTH
    Console(width=width).print(table)


def _cell_text(cell: object) -> str:
    lines = cell if isinstance(cell, list) else [cell]
    return "\n".join(printable(line) for line in lines)


def print_machine(
    device: Mapping[str, Any] | None, host: Mapping[str, Any], versions: Mapping[str, str | None]
) -> None:
    """Print what a report was measured on, as `bench/machine.py` describes it."""
    if device:
        print_line(f"GPU: {device['name']}, SM{device['arch']}, {device['sm_count']} SMs")
    else:
        print_line("GPU: none")
    print_line(f"Host: {host['cpu']}, {host['cores']} cores, {host['system']}")
    known = [f"{name} {version}" for name, version in versions.items() if version]
    print_line(", ".join(known))
