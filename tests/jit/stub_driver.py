"""Launch through Triton's real CUDA driver code into `libcuda.c`, and check what arrives.

It is a program because the stub must be on the library path from the start.
"""

import contextlib
import ctypes
import itertools
import re
import struct

import torch
from triton import knobs
from triton.backends.nvidia.driver import CudaDriver
from triton.runtime import driver

import glowplug as gp
from glowplug._util.launch_mode import end_chain_at_collective
from glowplug.jit import compiler, runtime
from glowplug.jit.dependent import dependent_launches, launch_mode
from glowplug.jit.isolation import load_with_host_code
from glowplug.warmup import api
from tests.jit.dependent_kernels import run_scale, scale_binary
from tests.samples import Block, block_inputs

STREAM = 0xBEEF
PACKING = {"u64": "q", "u32": "i", "f32": "f"}
# CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, and the size of a CUlaunchAttribute.
DEPENDENT_LAUNCH, ATTRIBUTE_BYTES = 6, 72


def pretend_gpu(target):
    """Make CPU tensors go to a `CudaRuntime`."""
    torch.cuda.device = lambda index: contextlib.nullcontext()
    torch.cuda.current_device = torch._C._cuda_getDevice = lambda: 0
    load_with_host_code(lambda: driver.set_active(CudaDriver()))
    cuda = driver.active
    cuda.get_current_device = lambda: 0
    cuda.get_current_stream = lambda index: STREAM
    cuda.get_device_capability = lambda index: divmod(target.arch, 10)
    gpu = runtime.CudaRuntime(target, torch.device("cuda", 0))
    runtime.set_cpu_runtime(gpu)
    api.default_runtime = lambda: gpu
    return gpu


def attributes_of(config):
    """Return the first word of each attribute in a CUlaunchConfig, by the attribute's id."""
    address, count = struct.unpack("QI", ctypes.string_at(config + 40, 12))
    starts = (address + index * ATTRIBUTE_BYTES for index in range(count))
    return dict(struct.unpack("I4xi", ctypes.string_at(start, 12)) for start in starts)


def check_dependent_launch(gpu, attributes):
    """The attribute is passed exactly when the switch is on and the binary waits."""
    x = torch.zeros(8)
    for waits, enabled in itertools.product([True, False], [False, True, False]):
        count_before = launch_mode.dependent_count
        with dependent_launches(enabled):
            run_scale(gpu, scale_binary(pdl=waits), x, x)
        assert attributes.pop() == ({DEPENDENT_LAUNCH: 1} if waits and enabled else {})
        assert launch_mode.dependent_count - count_before == (waits and enabled)
    with dependent_launches(True):
        end_chain_at_collective()
        for expected in {}, {DEPENDENT_LAUNCH: 1}:
            run_scale(gpu, scale_binary(pdl=True), x, x)
            assert attributes.pop() == expected


def main():
    library, target = ctypes.CDLL("libcuda.so.1"), gp.Target.parse("sm90")
    gpu, pending, checked = pretend_gpu(target), [], set()
    attributes = []

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_uint64, ctypes.POINTER(ctypes.c_void_p))
    def on_launch(config, function, parameters):
        kinds = pending.pop()
        sizes = struct.unpack("7I4xQ", ctypes.string_at(config, 40))
        raw = (ctypes.string_at(parameters[i], struct.calcsize(k)) for i, k in enumerate(kinds))
        attributes.append(attributes_of(config))
        pending.append((sizes, list(raw)))

    def launch(binary, grid, *arguments):
        build = compiler.build(binary, target)
        # The compiler's own list of parameters, which ends in two pointers to scratch memory.
        declared = re.findall(r"\.param \.(\w+) .*_param_\d+", build.kernel.asm["ptx"])
        kinds = [PACKING[kind] for kind in declared]
        values = [a.data_ptr() if torch.is_tensor(a) else a for a in arguments if a is not None]
        pending.append(kinds)
        runtime.Runtime.launch(gpu, binary, grid, *arguments)
        sizes, raw = pending.pop()
        assert sizes == (*grid, 32 * binary.warps, 1, 1, build.shared_bytes, STREAM), binary
        assert raw == [struct.pack(*pair) for pair in zip(kinds, [*values, 0, 0], strict=True)]
        checked.add(binary)

    ctypes.c_void_p.in_dll(library, "on_launch").value = ctypes.cast(
        on_launch, ctypes.c_void_p
    ).value
    loaded = ctypes.c_int.in_dll(library, "modules_loaded")
    gpu.launch = launch
    block = Block(backend="triton")
    # Warming a twin on the meta device is enough, and launches nothing.
    report = gp.warm_up(Block(device="meta"), target="h200", max_tokens=100)
    assert report.on_gpu
    assert gp.warm_up(block, max_tokens=100).compiled == 0
    assert not checked
    assert loaded.value == report.binaries == report.compiled
    for waits in True, False:
        gpu.load(scale_binary(pdl=waits))
    with gp.freeze():
        for sequences in ([(1, 900)], [(7, 900)], [(20, 20), (1, 5)], [(100, 100)]):
            block(*block_inputs(sequences))
        gp.WeightManager(block).reload({"linear.weight": torch.randn(512, 512)}, partial=True)
        assert not any(attributes)
        check_dependent_launch(gpu, attributes)
        profiled = []
        knobs.runtime.launch_enter_hook.add(lambda event: profiled.append(event.get()["name"]))
        block(*block_inputs([(1, 9)]))
        # Launches take another path under a profiler.
        check_dependent_launch(gpu, attributes)
    # Each binary was loaded once, whichever way it was launched.
    assert loaded.value == report.binaries + 2 == len(checked)
    assert profiled[:3] == ["gemm", "write_kv", "attention"]


if __name__ == "__main__":
    main()
