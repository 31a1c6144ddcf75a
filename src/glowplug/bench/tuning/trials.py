"""The two trials of a candidate: does it fit, and how fast is it."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from glowplug.backends.triton.base import TritonPlan
from glowplug.bench.cases import Case
from glowplug.bench.kernels import check_answer
from glowplug.bench.machine import Rig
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
_ANY_SIZE = Limits(2**30)


class OutOfTime(Exception):
    pass


class FitTrial:
    """Compiles candidates in parallel into `folder`, and reads their machine code."""

    def __init__(self, target: Target, folder: Path, jobs: int, budget: Budget) -> None:
        self._target = target
        self._folder = folder
        self._jobs = jobs
        self._budget = budget
        self._faults: dict[Binary, str | None] = {}

    def faults(self, plans: Iterable[TritonPlan]) -> list[str | None]:
        """Return, for each plan, why it is not fit to run, or None."""
        needs = [plan.binaries(_ANY_SIZE) for plan in plans]
        new = list(dict.fromkeys(b for some in needs for b in some if b not in self._faults))
        pool = ThreadPoolExecutor(self._jobs, thread_name_prefix="glowplug-compile")
        try:
            self._faults.update(zip(new, pool.map(self._fault, new), strict=True))
        finally:
            pool.shutdown(cancel_futures=True)
        return [next(filter(None, map(self._faults.get, some)), None) for some in needs]

    def _fault(self, binary: Binary) -> str | None:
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
        return None if code.mma or "BLOCK_M" not in binary.constants else "uses no tensor cores"


class SpeedTrial:
    """Times a plan on a case, in microseconds, and raises if its answer is wrong."""

    def __init__(self, rig: Rig) -> None:
        self._timer = rig.timer
        self._operands = Operands(rig.device)
        self._problem: Problem | None = None
        self._buffers: dict[str, Any] = {}

    def __call__(self, case: Case, plan: TritonPlan) -> float:
        if self._problem is None or self._problem.case != case:
            self._problem = None
            problem = make_problem(case, self._operands)
            # No variant changes the layout, so one packing serves them all.
            self._problem, self._buffers = problem, dict(problem.layer("triton").named_buffers())
        run = partial(plan.run, self._buffers, *self._problem.inputs)
        check_answer(self._problem, Call(run, quantized=plan.routes[0].activations == "quantized"))
        return self._timer(run).time_us
