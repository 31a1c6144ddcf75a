"""The products and sums that a batch-invariant model would otherwise leave to torch.

They are those of its norms, its routers and the linear layers that keep their dense weights. This
is no `Op`: it has no sizes, so there is nothing to sample or to time.
"""

from dataclasses import dataclass
from typing import ClassVar, Protocol

from torch import Tensor

from glowplug.ops.base import Buffers
from glowplug.ops.spec import Spec


@dataclass(frozen=True)
class TorchOpsSpec(Spec):
    """Describes them for a model of one `dtype`."""

    op = "torch_ops"
    batch_invariant: ClassVar[bool] = True

    def __str__(self) -> str:
        return "torch ops batch-invariant"


class TorchOpsPlan(Protocol):
    """Neither method takes an empty tensor."""

    def run(self, buffers: Buffers, x: Tensor, weight: Tensor, bias: Tensor | None, /) -> Tensor:
        """x: [rows, k]; weight: [n, k]; bias: [n] -> [rows, n]. All have one dtype.

        Raises:
            Refusal: That is neither float32 nor the spec's.
        """
        ...

    def sum_rows(self, x: Tensor, /) -> Tensor:
        """x: float32 [rows, width] -> float32 [rows]."""
        ...
