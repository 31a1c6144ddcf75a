"""The host time of an eager call: what a server pays for each layer outside a CUDA graph."""

import torch

from glowplug.bench.cases import Case
from glowplug.bench.host_timing import time_on_host
from glowplug.bench.kernels import our_call, run_peer
from glowplug.bench.peers.base import Call, Peer, peers_of_op
from glowplug.bench.problems import Operands, make_problem
from glowplug.bench.results import Result, reason
from glowplug.bench.watcher import watching
from glowplug.jit.runtime import runtime_for
from glowplug.jit.stub import stubbed_launches
from glowplug.target import Target
from glowplug.tuning.timing import Run


def blank_result(case: Case, stubbed: bool) -> Result:
    """Return the case's result with nothing measured yet."""
    how = "stubbed" if stubbed else "launched"
    return Result.of("launch", case, f"{case.size}, {how}")


def measure_stubbed(case: Case, target: Target, peers: list[Peer]) -> Result:
    """Time everything up to Triton's C launcher, on CPU tensors. The peers must be Triton's too."""
    result = blank_result(case, stubbed=True)
    with stubbed_launches(target):
        _measure(result, case, torch.device("cpu"), peers, wait_for_device=lambda: None)
    return result


def measure_real(case: Case, device: torch.device, peers: list[Peer]) -> Result:
    """Time real launches on a GPU."""
    result = blank_result(case, stubbed=False)
    _measure(result, case, device, peers, wait_for_device=torch.cuda.synchronize)
    return result


def _measure(
    result: Result, case: Case, device: torch.device, peers: list[Peer], wait_for_device: Run
) -> None:
    """Fill in `result`. Our layer and the peers take turns, so that noise hits them alike."""
    peer_runs: dict[str, Run] = {}

    def run_once(call: Call) -> None:
        """The first call compiles, and shows any fault before the timing starts."""
        with watching(runtime_for(device)):
            call.run()

    def add_peer(name: str, call: Call) -> None:
        run_once(call)
        peer_runs[name] = call.run

    try:
        problem = make_problem(case, Operands(device))
        ours = our_call(problem, problem.layer("triton"))
        run_once(ours)
        for peer in peers_of_op(peers, case.spec.op):
            run_peer(peer, problem, result, add_peer)
        timings = time_on_host([ours.run, *peer_runs.values()], wait_for_device)
        result.timing = timings[0]
        result.peers |= dict(zip(peer_runs, timings[1:], strict=True))
    except Exception as error:
        result.failure = reason(error)
