"""Warmup units for users' own Triton kernels."""

from collections.abc import Iterable, Iterator

import torch

from glowplug.backends.units import LoadBinaries, WarmupUnit
from glowplug.jit.binary import Binary, Kernel
from glowplug.jit.runtime import Runtime, runtime_for
from glowplug.parallel.ranks import devices_of

# The attribute in which a module lists the kernels, or single variants, that it launches.
ATTRIBUTE = "glowplug_kernels"


def kernel_unit(kernel: Kernel | Binary, runtime: Runtime) -> WarmupUnit:
    """Return the unit that loads one variant, or all declared variants of a kernel."""
    binaries = kernel.binaries if isinstance(kernel, Kernel) else (kernel,)
    if not binaries:
        raise ValueError(f"{kernel.name} has no variants; declare them with Kernel.binary")
    return WarmupUnit(f"kernel {kernel.name}", (runtime, binaries), LoadBinaries(runtime, binaries))


def kernels_of(module: torch.nn.Module) -> Iterator[Kernel | Binary]:
    """Yield what the module itself lists, leaving out its submodules."""
    listed = getattr(module, ATTRIBUTE, ())
    for kernel in listed if isinstance(listed, Iterable) else [listed]:
        if not isinstance(kernel, Kernel | Binary):
            raise TypeError(f"{ATTRIBUTE} must list kernels or variants, got {kernel!r:.60}")
        yield kernel


def device_of(module: torch.nn.Module, model: torch.nn.Module) -> torch.device:
    """Return where the module runs: with its own tensors, else with the model's.

    Where they are on several devices, the CPU counts last. If there are none, the result is the
    interpreter's CPU or else the meta device, which stands for the warmup's target.
    """
    for owner in module, model:
        devices = list(dict.fromkeys(devices_of(owner)))
        if devices:
            return next((device for device in devices if device.type != "cpu"), devices[0])
    cpu = torch.device("cpu")
    return cpu if runtime_for(cpu) is not None else torch.device("meta")


def has_meta_kernels(model: torch.nn.Module) -> bool:
    """Whether any submodule lists kernels and has no real device."""
    return any(
        hasattr(module, ATTRIBUTE) and device_of(module, model).type == "meta"
        for module in model.modules()
    )
