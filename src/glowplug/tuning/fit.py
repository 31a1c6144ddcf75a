"""Compile candidates in parallel, and find those that do not fit the card."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from glowplug._util.text import describe_error
from glowplug.backends.base import Plan
from glowplug.jit import compiler
from glowplug.jit.binary import Binary
from glowplug.jit.sass import disassemble
from glowplug.ops.limits import Limits
from glowplug.target import Target
from glowplug.tuning.timing import Budget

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

    def why_unfit(self, plans: Iterable[Plan]) -> list[str | None]:
        """Return, for each plan, why it is not fit to run, or None."""
        binaries_of_each = [plan.binaries(_ANY_SIZE) for plan in plans]
        self.examine(binary for binaries in binaries_of_each for binary in binaries)
        return [self.first_objection(binaries) for binaries in binaries_of_each]

    def examine(self, binaries: Iterable[Binary]) -> None:
        """Compile the new ones. Raise `OutOfTime` if the budget ends before all have begun."""
        new = [binary for binary in dict.fromkeys(binaries) if binary not in self._verdicts]
        pool = ThreadPoolExecutor(self._jobs, thread_name_prefix="glowplug-compile")
        try:
            for binary, verdict in zip(new, pool.map(self._examine, new), strict=True):
                self._verdicts[binary] = verdict
        finally:
            # After Ctrl-C or `OutOfTime`, do not wait for the compiles that have not begun.
            pool.shutdown(cancel_futures=True)

    def has_examined(self, binary: Binary) -> bool:
        return binary in self._verdicts

    def first_objection(self, binaries: Iterable[Binary]) -> str | None:
        """Return why one of these examined binaries is unfit, or None."""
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
            return f"does not compile: {describe_error(error)}"
        if code.hazards:
            return "overwrites an operand of a running wgmma"
        if code.loop_spills or code.spill_bytes > MAX_SPILL_BYTES:
            return "spills"
        multiplies_matrices = "BLOCK_M" in binary.constants
        if multiplies_matrices and not code.mma:
            return "uses no tensor cores"
        return None
