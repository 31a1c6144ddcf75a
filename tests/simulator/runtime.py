"""Send Glowplug's launches on CPU tensors to the simulator."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

import torch

from glowplug.jit.binary import Binary
from glowplug.jit.compiler import TooLargeError
from glowplug.jit.dependent import waits_for_inputs
from glowplug.jit.runtime import Grid, Launcher, Runtime, standing_in
from glowplug.target import Target
from tests.simulator.compiling import Ptx, ptx_for
from tests.simulator.coverage import COVERAGE
from tests.simulator.errors import BeforeGridWait
from tests.simulator.execution import Kernel
from tests.simulator.global_memory import GlobalMemory
from tests.simulator.outputs import checking_outputs, written_flags

ARCHITECTURES = (89, 90, 120, 121)
# Takes a binary and its PTX, and returns the PTX to run instead.
Edit = Callable[[Binary, str], str]


@lru_cache(maxsize=64)
def _parsed(ptx: Ptx) -> Kernel:
    """Parsed kernels take much more memory than their text, so only the recent ones are kept."""
    return Kernel(ptx.text, ptx.shared_bytes)


class SimulatedRuntime(Runtime):
    """Loading a binary compiles it to PTX. `edit` lets a test plant a fault in that."""

    # Launches need no cubins, so warmup builds none, and only calls `load`.
    compiles = False

    def __init__(self, target: Target, edit: Edit | None = None) -> None:
        if target.arch not in ARCHITECTURES:
            known = ", ".join(f"sm{arch}" for arch in ARCHITECTURES)
            raise ValueError(f"the simulator runs {known}; {target} is not one of them")
        super().__init__(target, torch.device("cpu"))
        self._edit = edit
        self.launches = 0
        # What the last launch prefetched.
        self.prefetched: list[tuple[str, range]] = []

    @property
    def loaded(self) -> list[Binary]:
        return list(self._launchers)

    def is_ready(self, binary: Binary) -> bool:
        """As on a GPU, `freeze` reports any binary that has not been loaded here."""
        return binary in self._launchers

    def residency(self, binary: Binary, call: str) -> int:
        """PTX does not say how many registers it will take, so this builds the cubin too."""
        return self._built_residency(binary, call)

    def _make_launcher(self, binary: Binary, kernel: Any) -> Launcher:
        ptx = ptx_for(binary, self.target)
        if ptx.shared_bytes > self.target.shared_bytes:
            raise TooLargeError(
                f"{binary} needs {ptx.shared_bytes} bytes of shared memory; "
                f"{self.target} has {self.target.shared_bytes}"
            )
        if self._edit is not None:
            ptx = replace(ptx, text=self._edit(binary, ptx.text))
        if waits_for_inputs(binary) and "griddepcontrol.wait" not in ptx.text:
            raise BeforeGridWait(f"the PDL of {binary} is true, but it has no griddepcontrol.wait")
        return lambda grid, arguments: self._simulate(binary, ptx, grid, arguments)

    def _simulate(self, binary: Binary, ptx: Ptx, grid: Grid, arguments: tuple[Any, ...]) -> None:
        binary.check_arguments(grid, arguments)
        memory, values = GlobalMemory(), []
        for (name, kind), value in zip(binary.signature.items(), arguments, strict=False):
            if kind.startswith("*"):
                values.append(memory.add(name, value, written_flags(value)))
            elif kind != "constexpr":
                values.append(float(value) if kind == "fp32" else value)
        # Triton adds pointers to two scratch areas. These kernels use neither, so they are null.
        values += [0, 0]

        kernel = _parsed(ptx)
        try:
            kernel.launch(grid, values, memory)
        except Exception as error:
            error.add_note(f"in the launch of {binary} on {self.target}, with the grid {grid}")
            raise
        self.launches += 1
        self.prefetched = memory.prefetched
        if self._edit is None:
            COVERAGE.add(ptx.key, self.target.arch, binary.name, bytes(kernel.reached))


@cache
def simulator_for(target: Target) -> SimulatedRuntime:
    """Return a runtime that tests share, so that each binary is loaded once."""
    return SimulatedRuntime(target)


@contextmanager
def simulating(runtime: SimulatedRuntime) -> Iterator[SimulatedRuntime]:
    """In this block, layers on the CPU with `backend="triton"` run on `runtime`."""
    with standing_in(runtime, "cpu"), checking_outputs(runtime):
        yield runtime
