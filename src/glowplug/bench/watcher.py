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
    """Makes a runtime's launches, and waits for each to finish, except during graph capture.

    repeats: the first launch of a binary on each grid is repeated this often, to look for a race.
    first_only: wait only for each binary's first launch, and leave the others asynchronous.
    launched: the names of the binaries that were launched, in order.
    repeated: the names of those that were also repeated.
    """

    def __init__(self, repeats: int = 0, first_only: bool = False) -> None:
        self._repeats = repeats
        self._first_only = first_only
        self._repeated_grids: set[tuple[Binary, Grid]] = set()
        self._launched_async: set[Binary] = set()
        self.launched: list[str] = []
        self.repeated: list[str] = []

    def __call__(
        self, binary: Binary, launcher: Launcher, grid: Grid, arguments: tuple[Any, ...]
    ) -> None:
        is_first_launch = binary.name not in self.launched
        if is_first_launch:
            self.launched.append(binary.name)

        should_wait = is_first_launch or not self._first_only
        if should_wait and faults.can_synchronize():
            with faults.running(binary.name, variants=[binary.name]):
                self._launch_or_repeat(binary, launcher, grid, arguments)
        else:
            if binary not in self._launched_async:
                self._launched_async.add(binary)
                faults.note_async_launch(binary.name)
            launcher(grid, arguments)

    def _launch_or_repeat(
        self, binary: Binary, launcher: Launcher, grid: Grid, arguments: tuple[Any, ...]
    ) -> None:
        named_arguments = zip(binary.signature, arguments, strict=False)
        tensors = {name: value for name, value in named_arguments if isinstance(value, Tensor)}
        is_new_grid = (binary, grid) not in self._repeated_grids
        should_repeat = self._repeats > 0 and is_new_grid and races.can_repeat(tensors)
        if not should_repeat:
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
    """Send the block's launches on `runtime` through a new `LaunchWatcher`.

    With no runtime there are no launches, and the watcher stays empty.
    """
    watcher = LaunchWatcher(repeats, first_only)
    if runtime is None:
        yield watcher
        return
    outer_watcher = runtime.watcher
    runtime.watcher = watcher
    try:
        yield watcher
    finally:
        runtime.watcher = outer_watcher
