"""A Triton driver that compiles for a named target and drops every launch.

It lets our launchers and other people's run to the same last step with no GPU.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import count
from typing import Any

import torch

from glowplug.jit.runtime import CudaRuntime, standing_in
from glowplug.target import Target

# Triton remembers kernels by device number, so each stub takes one that no GPU has.
_device_numbers = count(64)


class StubDriver:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.number = next(_device_numbers)
        self.utils = self

    def loaded_kernels(self) -> list[Any]:
        """Return each live `CompiledKernel` that was loaded here. Triton keeps no list of them."""
        from triton.compiler import CompiledKernel

        kernels = (each for each in gc.get_objects() if type(each) is CompiledKernel)
        return [kernel for kernel in kernels if getattr(kernel, "module", None) is self]

    def get_current_target(self) -> Any:
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self.target.arch, 32)

    def get_current_device(self) -> int:
        return self.number

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_device_properties(self, device: int) -> dict[str, int]:
        return {"max_shared_mem": self.target.shared_bytes}

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        return lambda *arguments: None

    def load_binary(self, name: str, cubin: bytes, shared: int, device: int) -> tuple[Any, ...]:
        # Module, function, registers, spills, threads. With no module, every launch would reload.
        return self, None, 0, 0, 1024

    def unload_module(self, module: Any) -> None:
        pass


class _StubRuntime(CudaRuntime):
    on_gpu = False

    def _on_device(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def _device_getter(self) -> Callable[[], int]:
        return lambda: 0


@contextmanager
def stubbed_launches(target: Target) -> Iterator[StubDriver]:
    """Stub every `@triton.jit` launch, and those of layers on the CPU that are pinned to Triton."""
    from triton.runtime import driver

    stub, previous = StubDriver(target), driver._active
    driver.set_active(stub)
    try:
        with standing_in(_StubRuntime(target, torch.device("cpu", 0)), "cpu"):
            yield stub
    finally:
        # Triton would later hand their modules to the real driver to unload.
        for kernel in stub.loaded_kernels():
            kernel.module = None
        driver.set_active(previous)
