"""The kinds of fusion. A new one needs an entry here, a pattern and a kernel."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from glowplug.backends.base import Plan
from glowplug.backends.torch.base import TorchPlan
from glowplug.fusion import patterns
from glowplug.ops import GemmSpec

if TYPE_CHECKING:
    from glowplug.backends.triton.fused import FusedQuantizer


@dataclass(frozen=True, eq=False)
class Kind:
    """match: finds the kind in a graph.

    compute: the kind in torch's operations, for layers on the torch back end.
    launcher: its class in `backends.triton.fused`, which is named so that Triton is imported late.
    takes_residual: the sum that gives its input `x` can be a part of it.
    """

    match: Callable[[Node, torch.dtype], patterns.Producer | None]
    compute: Callable[..., Tensor]
    launcher: str
    takes_residual: bool = False

    @property
    def _launcher(self) -> "type[FusedQuantizer]":
        from glowplug.backends.triton import fused

        return getattr(fused, self.launcher)

    def why_not(self, spec: GemmSpec, plan: Plan) -> str | None:
        """Return why a layer cannot take its input from this kind."""
        if all(route.activations != "quantized" for route in plan.routes):
            reason = spec.why_16_bit or "its back end does so here only if they are 'quantized'"
            return f"{spec} never quantizes its activations: {reason}"
        return None if isinstance(plan, TorchPlan) else self._launcher.why_not(spec)

    def quantizer(self, plan: Any, tokens: int) -> "FusedQuantizer":
        """Return what launches this kind for a Triton or b12x plan. Warmup asks here too."""
        return _quantizer(self, plan, plan.activations_at(tokens))


@cache
def _quantizer(kind: Kind, plan: Any, activations: Any) -> "FusedQuantizer":
    return kind._launcher(plan.spec, activations)


def _rms_norm(
    x: Tensor, weight: Tensor | None = None, *, weight_offset: float, eps: float, rounds_twice: bool
) -> Tensor:
    if weight is None or not (rounds_twice or weight_offset or weight.dtype != x.dtype):
        return F.rms_norm(x, x.shape[-1:], weight, eps).to(x.dtype)
    normed = F.rms_norm(x if rounds_twice else x.float(), x.shape[-1:], None, eps)
    return (normed * (weight.float() + weight_offset if weight_offset else weight)).to(x.dtype)


def _silu_mul(gate: Tensor, up: Tensor, *, rounds_twice: bool) -> Tensor:
    return F.silu(gate if rounds_twice else gate.float()).mul_(up).to(gate.dtype)


KINDS = {
    "rms_norm": Kind(patterns.rms_norm, _rms_norm, "RmsNormQuantizer", takes_residual=True),
    "silu_mul": Kind(patterns.silu_mul, _silu_mul, "SiluMulQuantizer"),
}
