"""What a measurement ran on: the GPU, its measured ceilings, and the libraries' versions."""

import os
import platform
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib import metadata
from typing import Any

import torch

from glowplug._util.version import __version__
from glowplug.bench.problems import Operands
from glowplug.bench.timing import GraphTimer, Timer
from glowplug.formats import FORMATS
from glowplug.formats.base import FP8
from glowplug.jit.runtime import Runtime, runtime_for
from glowplug.target import Target

_PACKAGES = ("triton", "b12x", "flashinfer-python", "vllm", "transformers")


@dataclass(frozen=True)
class Rig:
    """A device that runs kernels, and the clock for it."""

    device: torch.device
    runtime: Runtime
    timer: Timer

    @property
    def target(self) -> Target:
        return self.runtime.target


def find_rig() -> Rig | None:
    """Return the current GPU, if there is one."""
    if Target.detect() is None:
        return None
    device = torch.device("cuda", torch.cuda.current_device())
    runtime = runtime_for(device)
    assert runtime is not None
    return Rig(device, runtime, GraphTimer(device))


@dataclass(frozen=True)
class Ceilings:
    """Bytes read and written per second by a copy, and torch's FLOP/s in each format it has."""

    bandwidth: float
    matmul: dict[str, float]


def measure_ceilings(rig: Rig, copy_bytes: int = 2**30, side: int = 8192) -> Ceilings:
    operands = Operands(rig.device)
    source = operands.normal(copy_bytes // 4)
    copy = torch.empty_like(source)
    bandwidth = 2e6 * copy_bytes / rig.timer(lambda: copy.copy_(source)).time_us

    a, b = (operands.normal(side, side, dtype=torch.bfloat16) for _ in "ab")
    a8, b8, one = a.to(FP8), b.to(FP8), a.new_ones((), dtype=torch.float32)
    products = {
        "bf16": lambda: a @ b.T,
        "fp8_block": lambda: torch._scaled_mm(a8, b8.T, one, one, out_dtype=a.dtype),
    }
    if rig.target.arch >= 100:
        a4, b4 = (t[: side // 2].view(torch.float4_e2m1fn_x2).view(side, -1) for t in (a8, b8))
        scales = a.new_ones(side * side // 16).to(FP8)
        products["nvfp4"] = lambda: torch._scaled_mm(a4, b4.T, scales, scales, out_dtype=a.dtype)
    rates = {}
    for name, product in products.items():
        # Where torch lacks a product, results in that format get no share of a matmul rate.
        with suppress(RuntimeError, ValueError):
            rates[name] = 2e6 * side**3 / rig.timer(product).time_us
    # Formats of one width run at one rate.
    for form in FORMATS.values():
        timed = "nvfp4" if form.weights_per_value == 2 else "fp8_block"
        if form.quantized and timed in rates:
            rates[form.name] = rates[timed]
    return Ceilings(bandwidth, rates)


def describe_device(target: Target | None) -> dict[str, Any] | None:
    return None if target is None else asdict(target)


def describe_host() -> dict[str, Any]:
    cpu = platform.machine()
    with suppress(OSError, StopIteration), open("/proc/cpuinfo", errors="replace") as lines:
        cpu = next(line for line in lines if line.startswith("model name")).partition(":")[2]
    return {"cpu": cpu.strip(), "cores": len(os.sched_getaffinity(0)), "system": platform.system()}


def versions() -> dict[str, str | None]:
    found = {
        "glowplug": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
    }
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    with suppress(OSError, StopIteration), open("/proc/driver/nvidia/version") as file:
        words = file.readline().split()
        found["driver"] = next(word for word in words if word.replace(".", "").isdecimal())
    return found
