"""Host time of an eager call: what a server pays for each layer that is not in a CUDA graph."""

import torch

from glowplug.bench.cases import Case
from glowplug.bench.kernels import each_peer, our_call
from glowplug.bench.peers.base import Call, Peer
from glowplug.bench.problems import Operands, make_problem
from glowplug.bench.results import Result, reason
from glowplug.bench.timing import Run, time_on_host
from glowplug.bench.watcher import watching
from glowplug.jit.runtime import runtime_for
from glowplug.jit.stub import stubbed_launches
from glowplug.target import Target


def blank_result(case: Case, stubbed: bool) -> Result:
    return Result.of("launch", case, f"{case.size}, {'stubbed' if stubbed else 'launched'}")


def measure_stubbed(case: Case, target: Target, peers: list[Peer]) -> Result:
    """Run everything up to Triton's C launcher, on CPU tensors. The peers must be Triton's too."""
    result = blank_result(case, stubbed=True)
    with stubbed_launches(target):
        _measure(result, case, torch.device("cpu"), peers, lambda: None)
    return result


def measure_real(case: Case, device: torch.device, peers: list[Peer]) -> Result:
    result = blank_result(case, stubbed=False)
    _measure(result, case, device, peers, torch.cuda.synchronize)
    return result


def _measure(
    result: Result, case: Case, device: torch.device, peers: list[Peer], drain: Run
) -> None:
    runs: dict[str, Run] = {}

    def add(name: str, call: Call) -> None:
        with watching(runtime_for(device)):
            call.run()
        runs[name] = call.run

    try:
        problem = make_problem(case, Operands(device))
        add("", our_call(problem, problem.layer("triton")))
        each_peer(result, problem, peers, add)
        result.timing, *timings = time_on_host(list(runs.values()), drain)
        result.peers |= dict(zip(list(runs)[1:], timings, strict=True))
    except Exception as error:
        result.failure = reason(error)
