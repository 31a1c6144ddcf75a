"""Launch a user's own kernel, with its arguments checked."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from glowplug.jit.binary import Binary
from glowplug.jit.runtime import runtime_for

_GRID_AXES = 3


def launch(binary: Binary, grid: Sequence[int], *arguments: Any) -> None:
    """Run one variant of a kernel on the device of its tensors, on the current stream.

    A variant that warmup has not loaded is built first, which under `freeze` is a late compile.

    Args:
        binary: a variant that `Kernel.binary` has declared.
        grid: the number of programs along one, two or three axes. An empty grid runs nothing.
        *arguments: the kernel's arguments, in order, without its constexprs.

    Raises:
        TypeError: if an argument is not of the declared type.
        ValueError: if an argument breaks the declared alignment, or no kernel can run on the
            tensors' device.
    """
    if not isinstance(binary, Binary):
        raise TypeError(f"launch needs a variant from Kernel.binary, got {type(binary).__name__}")
    has_sizes = isinstance(grid, Sequence) and all(isinstance(size, int) for size in grid)
    if not has_sizes or not 1 <= len(grid) <= _GRID_AXES:
        raise TypeError(f"grid must be one, two or three sizes, got {grid!r:.60}")
    if 0 in grid:
        return
    x, y, z = (*grid, 1, 1)[:_GRID_AXES]
    binary.check_arguments((x, y, z), arguments)
    devices = {argument.device for argument in arguments if isinstance(argument, Tensor)}
    if len(devices) != 1:
        found = ", ".join(sorted(map(str, devices))) or "none"
        raise ValueError(f"{binary} needs tensors on one device, got {found}")
    device = devices.pop()
    runtime = runtime_for(device)
    if runtime is None:
        raise ValueError(
            f"{binary} cannot run on {device}: it needs an NVIDIA GPU, meta tensors inside "
            "glowplug.offline(), or glowplug.testing.use_interpreter()"
        )
    runtime.launch(binary, (x, y, z), *arguments)
