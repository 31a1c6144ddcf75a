"""A worker process whose GPU is the interpreter, with faults planted in some GEMMs.

The number of a layer's outputs chooses its fault. As on a GPU, a launch that goes wrong returns at
once, and the fault shows at the next wait.
"""

import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import torch

import glowplug as gp
from glowplug.bench import block_check, faults, machine, measurer, races, selfcheck, worker_main
from glowplug.bench.peers import torch as torch_peers
from glowplug.bench.peers.base import Call, Peer
from glowplug.jit.runtime import runtime_for
from glowplug.tuning.timing import Timing

PROGRAM = f"from {__name__} import main; main()"
HEALTHY, STICKY, CRASH, HANG, RACE, SLOW_COMPILE, BAD_PEER, BAD_WARMUP, WAITS = range(16, 160, 16)
K = 32
CPU = torch.device("cpu")


class FaultyGpu:
    def __init__(self):
        self.state = None
        self.launches = 0

    def synchronize(self):
        if self.state == STICKY:
            raise RuntimeError("CUDA error: an illegal memory access was encountered\nSome advice")
        if self.state == HANG:
            time.sleep(600)

    def launch(self, launcher, binary, grid, arguments):
        launcher(grid, arguments)
        named = dict(zip(binary.signature, arguments, strict=False))
        fault, self.launches = named["n"], self.launches + 1
        if fault in (STICKY, HANG):
            self.state = fault
        elif fault == CRASH:
            os.kill(os.getpid(), signal.SIGKILL)
        elif fault == RACE:
            # The last bit of one value, which no tolerance would notice.
            named["out_ptr"].view(torch.int16)[0, 0] ^= self.launches % 2
        elif fault == WAITS:
            wait_with_a_child()

    def warm_up(self, specs, **options):
        """Stands for b12x's trials, whose kernels are no launches of ours."""
        if specs[0].n == BAD_WARMUP:
            self.state = STICKY
        elif specs[0].n == SLOW_COMPILE:
            time.sleep(2 * (faults.STILL_SECONDS + faults.HANG_SECONDS))

    def peer(self, problem):
        if problem.spec.n == BAD_PEER:
            self.state = STICKY
        return Call(lambda: problem.inputs.x.float() @ problem.weights["weight"].dequantize().T)


def wait_with_a_child():
    """Tell the test that this process and a child of it are running, and wait to be ended."""
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    draft = Path(os.environ["FAULTY_PIDS"] + ".draft")
    draft.write_text(f"{os.getpid()} {child.pid}")
    draft.rename(os.environ["FAULTY_PIDS"])
    child.wait()


def layer(n):
    return gp.Linear(gp.quantize(torch.randn(n, K).bfloat16(), "bf16"), backend="triton")


def main():
    os.environ["TRITON_INTERPRET"] = "1"
    from glowplug.testing import use_interpreter

    use_interpreter("sm90")
    gpu, runtime = FaultyGpu(), runtime_for(CPU)
    make_launcher = runtime._make_launcher
    runtime._make_launcher = lambda binary, kernel: partial(
        gpu.launch, make_launcher(binary, kernel), binary
    )
    runtime.on_gpu = True
    gp.jit.runtime.default_runtime = lambda: runtime
    faults.synchronize, faults.STILL_SECONDS, faults.HANG_SECONDS = gpu.synchronize, 0.2, 0.3
    races.REPEATS = 2

    sizes = map(int, os.environ.get("FAULTY_SIZES", "").split())
    specs = [gp.GemmSpec(n, K) for n in sizes]
    selfcheck.specs_to_check = lambda dtype: specs
    block_check.DESIGNS = ()
    selfcheck._cases = lambda selection: [selfcheck.Case(selection.spec, 1)]
    selfcheck.warm_up = measurer.warm_up = gpu.warm_up

    machine.find_bench_gpu = lambda: machine.BenchGpu(CPU, runtime, lambda run: Timing(10, 9, 11))
    machine.measure_ceilings = lambda bench_gpu: machine.Ceilings(1e12, {})
    torch_peers.PEERS = [Peer("first", "gemm", gpu.peer), Peer("second", "gemm", gpu.peer)]
    worker_main.main()
