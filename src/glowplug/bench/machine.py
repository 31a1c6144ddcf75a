"""What a measurement ran on: the GPU, its measured ceilings, and the libraries' versions."""

import os
import platform
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from glowplug._util.version import __version__
from glowplug.bench.problems import Operands
from glowplug.formats import FORMATS
from glowplug.formats.base import FP8
from glowplug.jit.runtime import Runtime, runtime_for
from glowplug.target import Target
from glowplug.tuning.timing import US_PER_SECOND, GraphTimer, Run, Timer

# The packages whose versions a report gives, where they are installed.
_PACKAGES = ("triton", "b12x", "flashinfer-python", "vllm", "transformers")
_FIRST_ARCH_WITH_FP4 = 100
_NVFP4_WEIGHTS_PER_SCALE = 16

# Far more than a GPU's L2 cache holds.
_COPY_BYTES = 2**30


@dataclass(frozen=True)
class BenchGpu:
    """A device to benchmark on, with its runtime and its timer."""

    device: torch.device
    runtime: Runtime
    timer: Timer

    @property
    def target(self) -> Target:
        return self.runtime.target


def find_bench_gpu() -> BenchGpu | None:
    """Return the current GPU, if there is one."""
    if Target.detect() is None:
        return None
    device = torch.device("cuda", torch.cuda.current_device())
    runtime = runtime_for(device)
    assert runtime is not None
    return BenchGpu(device, runtime, GraphTimer(device))


@dataclass(frozen=True)
class Ceilings:
    """The most that a card was seen to do. A result is reported as a share of one of them.

    bandwidth: the bytes that a copy reads and writes per second.
    matmul: by format, the FLOP/s of torch's own product. A format that torch lacks is missing.
    """

    bandwidth: float
    matmul: dict[str, float]


def measure_ceilings(
    bench_gpu: BenchGpu, copy_bytes: int = _COPY_BYTES, side: int = 8192
) -> Ceilings:
    """Time a copy of `copy_bytes`, and products of square matrices with `side` rows."""
    operands = Operands(bench_gpu.device)
    return Ceilings(
        bandwidth=measure_bandwidth(bench_gpu, copy_bytes),
        matmul=_measure_matmul_rates(bench_gpu, operands, side),
    )


def measure_bandwidth(bench_gpu: BenchGpu, copy_bytes: int = _COPY_BYTES) -> float:
    """Return the bytes that a copy reads and writes per second."""
    source = Operands(bench_gpu.device).normal(copy_bytes // torch.float32.itemsize)
    destination = torch.empty_like(source)
    # In a CUDA graph, `copy_` becomes a memcpy node. On an H100 that is slower than a kernel that
    # moves the same bytes.
    copies = lambda: destination.copy_(source), lambda: torch.neg(source, out=destination)
    time_us = min(bench_gpu.timer(copy).time_us for copy in copies)
    # Each byte is read once and written once.
    return 2 * copy_bytes * US_PER_SECOND / time_us


def _measure_matmul_rates(bench_gpu: BenchGpu, operands: Operands, side: int) -> dict[str, float]:
    flops = 2 * side**3
    rates = {}
    for name, product in _torch_products(operands, side, bench_gpu.target.arch).items():
        # Not every build of torch has every product.
        with suppress(RuntimeError, ValueError):
            rates[name] = flops * US_PER_SECOND / bench_gpu.timer(product).time_us
    # Formats of one width run at one rate.
    for weight_format in FORMATS.values():
        is_4_bit = weight_format.weights_per_value == 2
        timed_format = "nvfp4" if is_4_bit else "fp8_block"
        has_own_product = weight_format.quantized and weight_format.quantizes_activations
        if has_own_product and timed_format in rates:
            rates[weight_format.name] = rates[timed_format]
    return rates


def _torch_products(operands: Operands, side: int, arch: int) -> dict[str, Run]:
    """Return a product of 16-bit, of 8-bit and, if the card has one, of 4-bit matrices."""
    a = operands.normal(side, side, dtype=torch.bfloat16)
    b = operands.normal(side, side, dtype=torch.bfloat16)
    a_fp8, b_fp8 = a.to(FP8), b.to(FP8)
    one = a.new_ones((), dtype=torch.float32)
    products: dict[str, Run] = {
        "bf16": lambda: a @ b.T,
        "fp8_block": lambda: torch._scaled_mm(a_fp8, b_fp8.T, one, one, out_dtype=a.dtype),
    }
    if arch >= _FIRST_ARCH_WITH_FP4:
        # Any bits will do, so half of an FP8 matrix's bytes serve as a whole FP4 matrix.
        a_fp4 = a_fp8[: side // 2].view(torch.float4_e2m1fn_x2).view(side, -1)
        b_fp4 = b_fp8[: side // 2].view(torch.float4_e2m1fn_x2).view(side, -1)
        scales = a.new_ones(side * side // _NVFP4_WEIGHTS_PER_SCALE).to(FP8)
        products["nvfp4"] = lambda: torch._scaled_mm(
            a_fp4, b_fp4.T, scales, scales, out_dtype=a.dtype
        )
    return products


def describe_device(target: Target | None) -> dict[str, Any] | None:
    return None if target is None else asdict(target)


def describe_host() -> dict[str, Any]:
    return {"cpu": _cpu_name(), "cores": len(os.sched_getaffinity(0)), "system": platform.system()}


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
    driver = _driver_version()
    if driver is not None:
        found["driver"] = driver
    return found


def _cpu_name() -> str:
    for line in _read_if_present("/proc/cpuinfo").splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


def _driver_version() -> str | None:
    """Find the number in a line like `NVRM version: NVIDIA UNIX x86_64 Kernel Module 580.65.06`."""
    first_line = _read_if_present("/proc/driver/nvidia/version").partition("\n")[0]
    for word in first_line.split():
        if word.replace(".", "").isdecimal():
            return word
    return None


def _read_if_present(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""
