"""Watch a runtime's launches, so that a fault or a race is blamed on the right variant."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from glowplug.bench import faults, races
from glowplug.jit.binary import Binary
from glowplug.jit.runtime import Grid, Launcher, Runtime


class LaunchWatcher:
    """Waits for each launch to finish, except during graph capture.

    repeats: the first launch of a binary on each grid is repeated this often, to look for a race.
    first_only: wait only for each binary's first launch, and leave the others asynchronous.
    launched, repeated: the names of those binaries, in order.
    """

    def __init__(self, repeats: int = 0, first_only: bool = False) -> None:
        self._repeats = repeats
        self._first_only = first_only
        self._repeated_grids: set[tuple[Binary, Grid]] = set()
        self._unwaited: set[Binary] = set()
        self.launched: list[str] = []
        self.repeated: list[str] = []

    def __call__(
        self, binary: Binary, launcher: Launcher, grid: Grid, arguments: tuple[Any, ...]
    ) -> None:
        is_first = binary.name not in self.launched
        if is_first:
            self.launched.append(binary.name)
        if (is_first or not self._first_only) and faults.can_synchronize():
            with faults.running(binary.name, [binary.name]):
                self._launch_or_repeat(binary, launcher, grid, arguments)
            return
        if binary not in self._unwaited:
            self._unwaited.add(binary)
            faults.note_unwaited(binary.name)
        launcher(grid, arguments)

    def _launch_or_repeat(
        self, binary: Binary, launcher: Launcher, grid: Grid, arguments: tuple[Any, ...]
    ) -> None:
        named = zip(binary.signature, arguments, strict=False)
        tensors = {name: value for name, value in named if isinstance(value, Tensor)}
        is_new = (binary, grid) not in self._repeated_grids
        if not (self._repeats and is_new and races.can_repeat(tensors)):
            launcher(grid, arguments)
            return
        self._repeated_grids.add((binary, grid))
        if binary.name not in self.repeated:
            self.repeated.append(binary.name)
        launch = partial(launcher, grid, arguments)
        races.require_same_bits(binary.name, launch, tensors, self._repeats)


@contextmanager
def watching(
    runtime: Runtime | None, repeats: int = 0, first_only: bool = False
) -> Iterator[LaunchWatcher]:
    """Send the block's launches on `runtime` through a new `LaunchWatcher`."""
    watcher = LaunchWatcher(repeats, first_only)
    if runtime is None:
        yield watcher
        return
    outer, runtime.watcher = runtime.watcher, watcher
    try:
        yield watcher
    finally:
        runtime.watcher = outer
