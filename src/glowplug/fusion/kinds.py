"""The kinds of fusion that compute a `Linear`'s input from rows.

A new one needs an entry here, a pattern and a kernel. The two kinds around `PagedAttention` are in
`norm_rope.py` and `attention_quant.py`, and those for several ranks in `split/`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from glowplug.backends.base import Plan
from glowplug.fusion import patterns
from glowplug.ops import GemmSpec

if TYPE_CHECKING:
    from glowplug.backends.triton.fused import FusedQuantizer


@dataclass(frozen=True, eq=False)
class Kind:
    """A computation that can be fused with the quantization of a `Linear`'s input.

    Attributes:
        match: Recognises the computation in a graph, given its last node and the layer's dtype.
        compute: The computation in plain PyTorch, for layers whose plans run no kernels.
        launcher_class: Returns the class that launches the fused kernel. It is a function so that
            Triton is imported only when it is needed.
        takes_residual: Whether the kernel can also do the addition that gives its input `x`.
    """

    match: Callable[[Node, torch.dtype], patterns.Producer | None]
    compute: Callable[..., Tensor]
    launcher_class: Callable[[], "type[FusedQuantizer]"]
    takes_residual: bool = False

    def why_not(self, spec: GemmSpec, plan: Plan) -> str | None:
        """Return why a layer with this plan cannot be fused with this kind, or None if it can."""
        reason = why_takes_no_operand(spec, plan)
        if reason is not None:
            return reason
        if plan.is_fallback:
            # `compute` has none of the kernel's limits.
            return None
        return self.launcher_class().why_not(spec)

    def quantizer(self, plan: Any, tokens: int) -> "FusedQuantizer":
        """Return the launcher that makes the operand which `plan` reads at this token count.

        Warmup asks here too, so it builds the binaries that calls launch.
        """
        return _cached_quantizer(self, plan, plan.activations_at(tokens))


def why_takes_no_operand(spec: GemmSpec, plan: Plan) -> str | None:
    """Return why a layer with this plan has no use for an input that is quantized, or None."""
    if not plan.takes_quantized_input:
        return f"the back end of {spec} does not take an input that is already quantized"
    if not any(route.activations == "quantized" for route in plan.routes):
        reason = spec.why_16_bit or "its back end does so here only if they are 'quantized'"
        return f"{spec} never quantizes its activations: {reason}"
    return None


@cache
def _cached_quantizer(kind: Kind, plan: Any, activations: Any) -> "FusedQuantizer":
    return kind.launcher_class()(plan.spec, activations)


def _rms_norm_launcher() -> "type[FusedQuantizer]":
    from glowplug.backends.triton.fused import RmsNormQuantizer

    return RmsNormQuantizer


def _silu_mul_launcher() -> "type[FusedQuantizer]":
    from glowplug.backends.triton.fused import SiluMulQuantizer

    return SiluMulQuantizer


def _rms_norm(
    x: Tensor, weight: Tensor | None = None, *, weight_offset: float, eps: float, rounds_twice: bool
) -> Tensor:
    """With `rounds_twice`, the normalized row is rounded to `x.dtype` before it is weighted."""
    row_shape = x.shape[-1:]
    if weight is None:
        return F.rms_norm(x, row_shape, None, eps).to(x.dtype)
    if not rounds_twice and weight_offset == 0 and weight.dtype == x.dtype:
        return F.rms_norm(x, row_shape, weight, eps).to(x.dtype)
    normalized = F.rms_norm(x if rounds_twice else x.float(), row_shape, None, eps)
    if weight_offset != 0:
        weight = weight.float() + weight_offset
    return (normalized * weight).to(x.dtype)


def _silu_mul(gate: Tensor, up: Tensor, *, rounds_twice: bool) -> Tensor:
    """With `rounds_twice`, `silu(gate)` is rounded to `gate.dtype` before the product."""
    activated = F.silu(gate if rounds_twice else gate.float())
    return activated.mul_(up).to(gate.dtype)


KINDS = {
    "rms_norm": Kind(
        match=patterns.match_rms_norm,
        compute=_rms_norm,
        launcher_class=_rms_norm_launcher,
        takes_residual=True,
    ),
    "silu_mul": Kind(
        match=patterns.match_silu_mul,
        compute=_silu_mul,
        launcher_class=_silu_mul_launcher,
    ),
}
