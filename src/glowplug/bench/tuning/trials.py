"""The trial of a candidate variant's speed. `glowplug.tuning.fit` has that of its fit."""

from functools import partial

from torch import Tensor

from glowplug.backends.triton.base import TritonPlan
from glowplug.bench.cases import Case
from glowplug.bench.kernels import check_answer
from glowplug.bench.machine import BenchGpu
from glowplug.bench.peers.base import Call
from glowplug.bench.problems import Operands, Problem, make_problem


class SpeedTrial:
    """Times a plan on a case, in microseconds, and raises if its answer is wrong."""

    def __init__(self, bench_gpu: BenchGpu) -> None:
        self._timer = bench_gpu.timer
        self._operands = Operands(bench_gpu.device)
        # The last case's inputs and packed weights. No variant changes the layout of a weight, so
        # all candidates share them.
        self._problem: Problem | None = None
        self._buffers: dict[str, Tensor] = {}

    def __call__(self, case: Case, plan: TritonPlan) -> float:
        problem = self._prepare(case)
        run = partial(plan.run, self._buffers, *problem.inputs)
        quantizes_activations = plan.routes[0].activations == "quantized"
        check_answer(problem, Call(run, quantized=quantizes_activations))
        return self._timer(run).time_us

    def _prepare(self, case: Case) -> Problem:
        if self._problem is None or self._problem.case != case:
            # Free the last case's inputs before making the next.
            self._problem = None
            problem = make_problem(case, self._operands)
            self._buffers = dict(problem.layer("triton").named_buffers())
            self._problem = problem
        return self._problem
