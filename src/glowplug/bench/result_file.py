"""A JSON report that is rewritten as results arrive, so that a killed run keeps them."""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from glowplug._util.drafts import replacing

# A write that takes longer than this is followed by a pause of `_PAUSE_FACTOR` times its length,
# so that a long report does not slow its run down.
_QUICK_SECONDS = 0.05
_PAUSE_FACTOR = 20


class ResultFile:
    """The file at `path`, which always holds a whole report. With no path, nothing is written."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._paused_until = 0.0

    def write(self, report: dict[str, Any]) -> None:
        """Replace the file now. This raises `OSError` if it cannot."""
        if self._path is not None:
            with replacing(self._path) as draft:
                draft.write_text(json.dumps(report, indent=1) + "\n")

    def update(self, report_so_far: Callable[[], dict[str, Any]]) -> None:
        """Replace the file, unless writes are slow and the last one was recent."""
        start = time.monotonic()
        if self._path is None or start < self._paused_until:
            return
        # A full disk must not end the run. The final `write` reports it.
        with suppress(OSError):
            self.write(report_so_far())
        seconds = time.monotonic() - start
        if seconds > _QUICK_SECONDS:
            self._paused_until = start + _PAUSE_FACTOR * seconds
