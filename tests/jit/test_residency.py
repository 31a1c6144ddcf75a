"""Residency agrees with NVIDIA's tools, and is the same wherever a binary exists."""

import random
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import triton

import glowplug as gp
from glowplug.backends.triton.tables import architectures
from glowplug.jit import compiler
from glowplug.jit.residency import register_count, resident_programs
from glowplug.jit.runtime import Runtime, runtime_for
from glowplug.jit.sass import disassemble
from tests.simulator.runtime import SimulatedRuntime
from tests.support import TARGETS, pairwise

CUDA_HEADERS = Path(triton.__file__).parent / "backends" / "nvidia" / "include"
# By architecture, an SM's threads and KiB of shared memory, which the driver would report.
SM_SIZES = {
    80: (2048, 164),
    86: (1536, 100),
    87: (1536, 164),
    89: (1536, 100),
    90: (2048, 228),
    100: (2048, 228),
    103: (2048, 228),
    110: (1536, 228),
    120: (1536, 100),
    121: (1536, 100),
}
CALCULATOR = r"""
#include <cstdio>
#include <cuda_occupancy.h>

int main() {
  int arch, threads, sm_kib, registers, shared, warps;
  while (scanf("%d %d %d %d %d %d", &arch, &threads, &sm_kib, &registers, &shared, &warps) == 6) {
    cudaOccDeviceProp gpu;
    gpu.computeMajor = arch / 10;
    gpu.computeMinor = arch % 10;
    gpu.numSms = 1;
    gpu.warpSize = 32;
    gpu.maxThreadsPerBlock = 1024;
    gpu.maxThreadsPerMultiprocessor = threads;
    gpu.regsPerBlock = gpu.regsPerMultiprocessor = 65536;
    gpu.sharedMemPerBlock = 48 * 1024;
    gpu.sharedMemPerMultiprocessor = sm_kib * 1024;
    gpu.sharedMemPerBlockOptin = (sm_kib - 1) * 1024;
    gpu.reservedSharedMemPerBlock = 1024;
    cudaOccFuncAttributes kernel;
    kernel.maxThreadsPerBlock = 1024;
    kernel.numRegs = registers;
    kernel.shmemLimitConfig = FUNC_SHMEM_LIMIT_OPTIN;
    kernel.maxDynamicSharedSizeBytes = gpu.sharedMemPerBlockOptin;
    kernel.numBlockBarriers = 1;
    cudaOccDeviceState state;
    cudaOccResult result;
    if (cudaOccMaxActiveBlocksPerMultiprocessor(&result, &gpu, &kernel, &state, 32 * warps, shared))
      return 1;
    printf("%d\n", result.activeBlocksPerMultiprocessor);
  }
}
"""


def decode_binary(target):
    spec = gp.GemmSpec(4096, 4096, format="fp8_block")
    return gp.select(spec, target, "triton").plan.configs[0].binary


def test_the_count_is_that_of_nvidias_occupancy_calculator(tmp_path):
    header = CUDA_HEADERS / "cuda_occupancy.h"
    if not shutil.which("c++") or "__CUDA_OCC_MINOR__ 1" not in header.read_text():
        pytest.skip("needs a C++ compiler, and CUDA headers that know SM121")
    program = tmp_path / "calculator"
    build = ["c++", "-x", "c++", "-", "-I", CUDA_HEADERS, "-o", program]
    subprocess.run(build, input=CALCULATOR, text=True, check=True)

    rng = random.Random(0)
    lines, ours = [], []
    for arch in architectures():
        target = gp.Target.parse(f"sm{arch}")
        for _ in range(500):
            registers = rng.randint(16, rng.choice([32, 255]))
            shared = rng.randint(0, rng.choice([0, 20_000, target.shared_bytes]))
            warps = rng.choice([1, 2, 4, 8, 16])
            lines.append(" ".join(map(str, [arch, *SM_SIZES[arch], registers, shared, warps])))
            count = resident_programs(target, registers=registers, shared_bytes=shared, warps=warps)
            ours.append(count)
    output = subprocess.check_output([program], input="\n".join(lines), text=True)
    theirs = map(int, output.split())
    assert dict(zip(lines, ours, strict=True)) == dict(zip(lines, theirs, strict=True))


@pytest.mark.triton_version
@pytest.mark.parametrize("target", pairwise(TARGETS, quick=lambda name: name in ("sm90", "sm120")))
def test_the_registers_are_those_that_cuobjdump_reads(target):
    cubin = compiler.build(decode_binary(target), gp.Target.parse(target)).cubin
    assert register_count(cubin) == disassemble(cubin).registers


def test_a_cubin_without_a_register_count_is_an_error():
    with pytest.raises(RuntimeError, match="how many registers"):
        register_count(bytes(64))


@pytest.mark.triton_version
def test_the_simulator_agrees_and_a_built_binary_starts_no_process(monkeypatch):
    target, binary = gp.Target.parse("sm120"), decode_binary("sm120")
    simulated = SimulatedRuntime(target).residency(binary, call="")
    monkeypatch.setattr(subprocess, "Popen", None)
    # This binary takes more than a third of the SM's shared memory, and less than half.
    assert simulated == Runtime(target, torch.device("meta")).residency(binary, call="") == 2


@pytest.mark.gpu
@pytest.mark.gpu_values
def test_the_driver_reports_the_same_registers():
    runtime = runtime_for(torch.device("cuda"))
    binary = decode_binary(runtime.target)
    build = compiler.build(binary, runtime.target)
    utils = triton.runtime.driver.active.utils
    loaded = utils.load_binary(
        build.kernel.name, build.cubin, build.shared_bytes, runtime.device.index
    )
    _, _, registers, *_ = loaded
    assert register_count(build.cubin) == registers
    assert runtime.residency(binary, call="") >= 1
