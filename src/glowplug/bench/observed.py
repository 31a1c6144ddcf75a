"""Find out whose kernel ran a layer's call. That may differ from the layer's back end."""

from typing import Any

from torch import Tensor

from glowplug.backends import get_backend
from glowplug.backends.choices import TRITON, VENDOR
from glowplug.backends.compiled import CompiledBackend
from glowplug.backends.mixed import MixedGemm
from glowplug.bench.peers.base import Call
from glowplug.jit.binary import Binary
from glowplug.jit.runtime import Grid, Launcher, Runtime
from glowplug.selection import Selection


class ObservedCall:
    """Makes a layer's call, and remembers its last run.

    After a timing, that is the run in the CUDA graph, which may use another kernel than an eager
    one does.

    Attributes:
        output: The result of the last run.
    """

    output: Tensor

    def __init__(self, call: Call, runtime: Runtime | None) -> None:
        self._call = call
        self._runtime = runtime
        self._launched: list[Binary] = []

    def __call__(self) -> Tensor:
        if self._runtime is None:
            self.output = self._call.run()
            return self.output
        outer_watcher = self._runtime.watcher

        def note(binary: Binary, launcher: Launcher, grid: Grid, values: tuple[Any, ...]) -> None:
            self._launched.append(binary)
            if outer_watcher is None:
                launcher(grid, values)
            else:
                outer_watcher(binary, launcher, grid, values)

        self._launched.clear()
        self._runtime.watcher = note
        try:
            self.output = self._call.run()
        finally:
            self._runtime.watcher = outer_watcher
        return self.output

    def kernel(self, selection: Selection, tokens: int) -> str:
        """Return whose kernel did the matrix products of the last run."""
        if not isinstance(get_backend(selection.backend), CompiledBackend):
            # Only our own back ends hand calls to other kernels.
            return selection.backend
        if any("BLOCK_M" in binary.constants for binary in self._launched):
            return TRITON
        shares = selection.plan.shares if isinstance(selection.plan, MixedGemm) else ()
        if any(each.kernel == VENDOR and each.first <= tokens <= each.last for each in shares):
            return VENDOR
        return selection.backend
