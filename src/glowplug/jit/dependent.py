"""Programmatic dependent launch: a kernel starts while the one before it is still running.

A kernel opts in with a true constexpr `PDL`, and then waits for its inputs itself, as
`backends/triton/kernels/dependent.py` explains. That wait does nothing in an ordinary launch, so
one binary serves both ways, and `dependent_launches` chooses between them when it is launched.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from glowplug._util.checks import check_flag
from glowplug._util.launch_mode import launch_mode
from glowplug.jit.binary import Binary

if TYPE_CHECKING:
    from glowplug.jit.runtime import Runtime

_FIRST_ARCH = 90


def has_dependent_launch(runtime: "Runtime") -> bool:
    """Return the value for a kernel's `PDL`. It depends on the GPU alone, and on no setting."""
    return runtime.target.arch >= _FIRST_ARCH


def waits_for_inputs(binary: Binary) -> bool:
    """Whether `binary` may start before the kernel ahead of it has ended."""
    return bool(binary.constants.get("PDL"))


@contextmanager
def dependent_launches(enabled: bool) -> Iterator[None]:
    """Turn dependent launch on or off for this thread. A CUDA graph keeps the way it was captured.

    Kernels that do not support it, such as those of other libraries, are launched as usual.
    Outside this context, only the sum that ends split-K is a dependent launch.

    Args:
        enabled: Whether Glowplug's kernels may start before the kernel ahead of them has ended.

    Raises:
        TypeError: `enabled` is not a boolean.
    """
    check_flag("enabled", enabled)
    previous, was_chosen = launch_mode.dependent, launch_mode.is_chosen
    launch_mode.dependent, launch_mode.is_chosen = enabled, True
    try:
        yield
    finally:
        launch_mode.dependent, launch_mode.is_chosen = previous, was_chosen
        launch_mode.follows_collective &= previous
