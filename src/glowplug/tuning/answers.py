"""Compare the result of a sample's call with the op's reference."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from glowplug.ops import OPS
from glowplug.ops.samples import Sample

# Rows are independent, so the float32 reference, which is slow and large, is run on only so many.
_CHECKED_ROWS = 64


class Answer:
    """Some rows of the right result for a sample. It keeps none of the sample's tensors."""

    def __init__(self, sample: Sample[Any], quantized: bool, device: torch.device) -> None:
        self._num_rows = sample.size.total_tokens
        self._device = device
        self._expected = OPS[sample.spec.op].reference(sample, self._rows, quantized)

    def error(self, output: Tensor) -> float:
        """Return the relative error of the worst checked row.

        It is infinite if the output has the wrong shape, or a NaN or an infinity in any row.
        """
        full_shape = self._num_rows, *self._expected.shape[1:]
        if output.shape != full_shape or not output.isfinite().all():
            return torch.inf
        difference = output[self._rows].float() - self._expected
        return (_row_norms(difference) / _row_norms(self._expected)).max().item()

    @cached_property
    def _rows(self) -> Tensor:
        """The rows to check: evenly spread, and with the first and the last."""
        count = min(self._num_rows, _CHECKED_ROWS)
        spread = torch.linspace(0, self._num_rows - 1, count, dtype=torch.float64)
        return spread.round().long().to(self._device)


def why_wrong(error: float, allowed: float) -> str | None:
    """Return the words for a relative error that is too large, or None if it is allowed."""
    # Written so that an error of NaN fails too.
    if error <= allowed:
        return None
    return f"relative error {error:.3g}, where {allowed} is allowed"


def _row_norms(rows: Tensor) -> Tensor:
    return rows.reshape(len(rows), -1).norm(dim=1)
