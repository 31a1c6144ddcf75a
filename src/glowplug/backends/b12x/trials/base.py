"""What all trials share: repeatable random inputs, and the comparison with the reference."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from glowplug._util.integers import ceil_div
from glowplug.backends.b12x.base import B12xPlan, Bucket
from glowplug.backends.b12x.trials import graphs
from glowplug.errors import TrialError

Result = TypeVar("Result")

# Only this many rows at each end of a result are compared, which keeps the reference cheap.
_COMPARED_ROWS = 16
# A large tensor repeats this many random values. It is a prime, so rows do not repeat with them.
_MAX_RANDOM_VALUES = 262_147
# Keeps the relative error of an all-zero row finite.
_MIN_ROW_NORM = 1e-6


class RandomTensors:
    """Draws tensors on the host from a fixed seed, so that every machine runs the same trial."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device = device
        self._dtype = dtype
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        count = min(math.prod(shape), _MAX_RANDOM_VALUES)
        values = torch.randn(count, generator=self._generator, device="cpu", dtype=torch.float32)
        return _repeat_to_fill(values.to(self._device, self._dtype), shape)

    def integers(self, low: int, high: int, shape: tuple[int, ...]) -> Tensor:
        """Return int64 values from `low` up to, but not including, `high`."""
        values = torch.randint(low, high, shape, generator=self._generator, device="cpu")
        return values.to(self._device)

    def bytes(self, low: int, high: int, shape: tuple[int, ...]) -> Tensor:
        """Like `integers`, but uint8, and fast for tensors as large as a weight."""
        count = min(math.prod(shape), _MAX_RANDOM_VALUES)
        values = self.integers(low, high, (count,)).to(torch.uint8)
        return _repeat_to_fill(values, shape)


def _repeat_to_fill(values: Tensor, shape: tuple[int, ...]) -> Tensor:
    size = math.prod(shape)
    return values.repeat(ceil_div(size, len(values)))[:size].view(shape)


class Trial(ABC):
    """The inputs and expected results for trial runs of one plan.

    `checks` is False where kernels do not execute, as in a compile worker. Then a run only makes
    b12x compile: large tensors are left unwritten, and nothing is compared.
    """

    def __init__(self, plan: B12xPlan[Any], checks: bool) -> None:
        self.checks = checks
        self.device = plan.runtime.device
        self._tolerance = plan.tolerance
        self._random = RandomTensors(self.device, plan.spec.dtype)

    @abstractmethod
    def run(self, bucket: Bucket) -> None:
        """Try a call that uses `bucket`. Raise `TrialError` if its result is wrong."""

    def _run_and_replay(
        self,
        call: Callable[[], Result],
        compare: Callable[[Result], None],
        change_inputs: Callable[[], None],
    ) -> None:
        """Check `call` twice: run directly, and replayed from a CUDA graph on changed inputs.

        The second check finds work that a graph leaves out, and values that it has fixed.

        Args:
            call: Runs the plan. It must not read a device value on the host.
            compare: Raises `TrialError` unless a result is right for the present inputs.
            change_inputs: Overwrites the inputs in place.
        """
        if not self.checks:
            call()
            return
        compare(call())
        replayed = graphs.capture_and_replay(call, change_inputs)
        try:
            compare(replayed)
        except TrialError as error:
            raise TrialError(f"in a CUDA graph, {error}") from None

    def _rows_to_compare(self, num_rows: int) -> Tensor:
        """Return the indices of the first few rows and the last few, each only once."""
        rows = torch.arange(num_rows, device=self.device)
        first, rest = rows[:_COMPARED_ROWS], rows[_COMPARED_ROWS:]
        return torch.cat([first, rest[-_COMPARED_ROWS:]])

    def _compare(self, bucket: Bucket, out: Tensor, expected: Tensor) -> None:
        """Raise `TrialError` if the relative error of any row is above the plan's tolerance."""
        out = out.float().flatten(1)
        expected = expected.flatten(1)
        row_errors = (out - expected).norm(dim=1) / expected.norm(dim=1).clamp_min(_MIN_ROW_NORM)
        error = row_errors.max().item()
        if math.isnan(error) or error > self._tolerance:
            raise TrialError(
                f"for {bucket} it is off by {error:.2g} from the reference, "
                f"where {self._tolerance} is allowed"
            )
