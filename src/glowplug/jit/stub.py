"""A Triton driver that compiles for a named target and drops every launch.

With it, our launchers and other libraries' do all of their work on the host without a GPU, so that
their host time and their binaries can be compared.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import count
from typing import TYPE_CHECKING, Any

import torch

from glowplug.jit.instructions import WARP_SIZE
from glowplug.jit.runtime import CudaRuntime, standing_in
from glowplug.target import Target

if TYPE_CHECKING:
    from triton.backends.compiler import GPUTarget
    from triton.compiler import CompiledKernel

_MAX_THREADS_PER_BLOCK = 1024
# Triton remembers kernels by device number, so each stub takes one that no GPU has.
_device_numbers = count(start=64)


class StubDriver:
    """Implements what Triton calls on `driver.active` and on `driver.active.utils`."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._device_number = next(_device_numbers)
        self.utils = self

    def loaded_kernels(self) -> list["CompiledKernel"]:
        """Return each live `CompiledKernel` that was loaded here. Triton keeps no list of them."""
        from triton.compiler import CompiledKernel

        kernels = (each for each in gc.get_objects() if type(each) is CompiledKernel)
        return [kernel for kernel in kernels if getattr(kernel, "module", None) is self]

    def get_current_target(self) -> "GPUTarget":
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self.target.arch, WARP_SIZE)

    def get_current_device(self) -> int:
        return self._device_number

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_device_properties(self, device: int) -> dict[str, int]:
        return {"max_shared_mem": self.target.shared_bytes}

    def launcher_cls(self, source: object, metadata: object) -> Callable[..., None]:
        return lambda *arguments: None

    def load_binary(self, name: str, cubin: bytes, shared: int, device: int) -> tuple[Any, ...]:
        # The driver itself stands for the module. If that were None, every launch would load again.
        module = self
        function = None
        registers = spills = 0
        return module, function, registers, spills, _MAX_THREADS_PER_BLOCK

    def unload_module(self, module: object) -> None:
        pass


class _StubRuntime(CudaRuntime):
    """Loads and launches as on a GPU, but never selects a CUDA device."""

    on_gpu = False

    def _on_device(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def _device_getter(self) -> Callable[[], int]:
        return lambda: 0


@contextmanager
def stubbed_launches(target: Target) -> Iterator[StubDriver]:
    """Stub every `@triton.jit` launch, and those of layers on the CPU that are pinned to Triton."""
    from triton.runtime import driver

    stub = StubDriver(target)
    # `driver.active` would create the real driver, which needs a GPU.
    previous = driver._active
    driver.set_active(stub)
    try:
        with standing_in(_StubRuntime(target, torch.device("cpu", 0)), "cpu"):
            yield stub
    finally:
        # Triton would later hand their modules to the real driver to unload.
        for kernel in stub.loaded_kernels():
            kernel.module = None
        driver.set_active(previous)
