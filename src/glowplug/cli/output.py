"""Messages, tables and JSON."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from glowplug._util.text import printable


def say(message: str) -> None:
    print(printable(message), file=sys.stderr)


def print_json(data: Any) -> None:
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
        cells = (cell if isinstance(cell, list) else [cell] for cell in row)
        table.add_row(*(Text("\n".join(map(printable, lines))) for lines in cells))
    Console(width=None if sys.stdout.isatty() else 200).print(table)


def print_machine(report: Mapping[str, Any]) -> None:
    """Print the `device`, `host` and `versions` of a report."""
    device, host = report["device"], report["host"]
    gpu = "{name}, SM{arch}, {sm_count} SMs".format(**device) if device else "none"
    print(printable(f"GPU: {gpu}"))
    print(printable("Host: {cpu}, {cores} cores, {system}".format(**host)))
    print(printable(", ".join(f"{k} {v}" for k, v in report["versions"].items() if v)))
