"""One warmup's options, and what others may see of it while it runs."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from pathlib import Path

from glowplug._util.checks import check_count
from glowplug.cache.entries import cache_folder
from glowplug.jit.guard import is_frozen
from glowplug.parallel.ranks import RankGroup


@dataclass
class Run:
    """jobs: None for as many as there is room for.

    frozen: it was begun under `freeze`, so what it builds is late.
    builds_only: it fills the cache, and runs no unit.
    done, total: its steps.
    """

    jobs: int | None
    folder: Path
    progress: bool | None
    frozen: bool
    team: RankGroup
    builds_only: bool = False
    cancelled: threading.Event = field(default_factory=threading.Event)
    done: int = 0
    total: int = 0
    show: Callable[[str], None] = lambda name: None

    @classmethod
    def of(
        cls,
        jobs: int | None,
        cache_dir: str | os.PathLike[str] | None,
        progress: bool | None,
        team: RankGroup,
    ) -> "Run":
        if jobs is not None:
            check_count("jobs", jobs, maximum=1024)
        return cls(jobs, cache_folder(cache_dir), progress, is_frozen(), team)

    def advance(self, name: str) -> None:
        self.done += 1
        self.show(name)

    def check_cancelled(self) -> None:
        if self.cancelled.is_set():
            raise CancelledError("the warmup was cancelled")
