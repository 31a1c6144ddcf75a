"""The two trials of a candidate variant: does it fit the card, and how fast is it."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from torch import Tensor

from glowplug.backends.triton.base import TritonPlan
from glowplug.bench.cases import Case
from glowplug.bench.kernels import check_answer
from glowplug.bench.machine import BenchGpu
from glowplug.bench.peers.base import Call
from glowplug.bench.problems import Operands, Problem, make_problem
from glowplug.bench.results import reason
from glowplug.bench.timing import Budget
from glowplug.jit import compiler
from glowplug.jit.binary import Binary
from glowplug.jit.sass import disassemble
from glowplug.ops.limits import Limits
from glowplug.target import Target

MAX_SPILL_BYTES = 128
_ANY_SIZE = Limits(max_tokens=2**30)


class OutOfTime(Exception):
    """The time budget ran out in the middle of a round."""


class FitTrial:
    """Compiles candidates in parallel into `folder`, and reads their machine code."""

    def __init__(self, target: Target, folder: Path, jobs: int, budget: Budget) -> None:
        self._target = target
        self._folder = folder
        self._jobs = jobs
        self._budget = budget
        # For each binary that has been examined: why it is unfit, or None.
        self._verdicts: dict[Binary, str | None] = {}

    def why_unfit(self, plans: Iterable[TritonPlan]) -> list[str | None]:
        """Return, for each plan, why it is not fit to run, or None."""
        binaries_of_each = [plan.binaries(_ANY_SIZE) for plan in plans]
        self._examine_all(binary for binaries in binaries_of_each for binary in binaries)
        return [self._first_objection(binaries) for binaries in binaries_of_each]

    def _examine_all(self, binaries: Iterable[Binary]) -> None:
        new = [binary for binary in dict.fromkeys(binaries) if binary not in self._verdicts]
        pool = ThreadPoolExecutor(self._jobs, thread_name_prefix="glowplug-compile")
        try:
            for binary, verdict in zip(new, pool.map(self._examine, new), strict=True):
                self._verdicts[binary] = verdict
        finally:
            # After Ctrl-C or `OutOfTime`, do not wait for the compiles that have not begun.
            pool.shutdown(cancel_futures=True)

    def _first_objection(self, binaries: Iterable[Binary]) -> str | None:
        for binary in binaries:
            if self._verdicts[binary] is not None:
                return self._verdicts[binary]
        return None

    def _examine(self, binary: Binary) -> str | None:
        if self._budget.spent:
            raise OutOfTime
        try:
            code = disassemble(compiler.build(binary, self._target, self._folder).cubin)
        except compiler.TooLargeError:
            return "needs too much shared memory"
        except Exception as error:
            return f"does not compile: {reason(error)}"
        if code.hazards:
            return "overwrites an operand of a running wgmma"
        if code.loop_spills or code.spill_bytes > MAX_SPILL_BYTES:
            return "spills"
        multiplies_matrices = "BLOCK_M" in binary.constants
        if multiplies_matrices and not code.mma:
            return "uses no tensor cores"
        return None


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
