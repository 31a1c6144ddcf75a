"""One warmup's options, and its progress."""

import os
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from pathlib import Path

from glowplug._util.checks import check_count
from glowplug.cache.folders import cache_folder
from glowplug.jit.guard import is_frozen
from glowplug.parallel.ranks import RankGroup
from glowplug.warmup.progress import ShowStep, progress_bar

_MAX_JOBS = 1024


class Run:
    """`jobs`, `cache_dir` and `progress` are the arguments of `warm_up`.

    Attributes:
        builds_only: it fills the cache, but loads nothing and runs no unit.
        in_background: it runs on a thread of its own, while the caller may use the GPU.
        model_is_split: the units that run the model make collectives.
        frozen: it was begun under `freeze`, so whatever it builds is a late compile.
        steps_done, total_steps: a step is a build job or a unit.
    """

    def __init__(
        self,
        *,
        jobs: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        progress: bool | None = None,
        ranks: RankGroup | None = None,
        builds_only: bool = False,
        in_background: bool = False,
        model_is_split: bool = False,
    ) -> None:
        self.jobs = None if jobs is None else check_count("jobs", jobs, maximum=_MAX_JOBS)
        self.folder: Path = cache_folder(cache_dir)
        self.ranks = ranks or RankGroup(None)
        self.builds_only = builds_only
        self.in_background = in_background
        self.model_is_split = model_is_split
        self.frozen = is_frozen()
        self.cancelled = threading.Event()
        self.steps_done = 0
        self.total_steps = 0
        self.progress = progress
        self._show_step: ShowStep | None = None

    @contextmanager
    def showing_progress(self, steps: int) -> Iterator[None]:
        """Expect `steps` more steps, and show them if that was asked for."""
        self.total_steps += steps
        with progress_bar(steps, self.progress) as show_step:
            self._show_step = show_step
            try:
                yield
            finally:
                self._show_step = None

    def finish_step(self, name: str) -> None:
        self.steps_done += 1
        if self._show_step is not None:
            self._show_step(name)

    def check_cancelled(self) -> None:
        if self.cancelled.is_set():
            raise CancelledError("the warmup was cancelled")
