"""A problem's operands in the forms that several peers take them in."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from glowplug._util.integers import ceil_div
from glowplug.backends.swizzle import swizzle
from glowplug.bench.peers.base import GemmProblem, MoeProblem, Unavailable
from glowplug.formats import QuantizedWeight, get_format


class QuantizedInput(NamedTuple):
    """A GEMM's activations in the weight's format.

    `alpha` is float32 `[1]`: the product of both operands' global scales, or 1 if they have none.
    """

    values: Tensor
    scales: Tensor
    alpha: Tensor

    def padded_to(self, multiple: int) -> "QuantizedInput":
        """Append rows of zeros until `multiple` divides the token count."""
        num_tokens = len(self.values)
        padding = 0, 0, 0, ceil_div(num_tokens, multiple) * multiple - num_tokens
        # torch cannot pad FP8 tensors.
        values = F.pad(self.values.view(torch.uint8), padding).view(self.values.dtype)
        return QuantizedInput(values, F.pad(self.scales, padding), self.alpha)


def quantized_input(problem: GemmProblem) -> QuantizedInput:
    """Quantize the activations for a weight whose format has block scales."""
    x, weight = problem.inputs.x.float(), problem.weights["weight"]
    if weight.global_scale is None:
        alpha = x.new_ones(1)
    elif weight.input_scale is None:
        raise Unavailable("it needs a calibrated input scale")
    else:
        alpha = weight.global_scale[:1] * weight.input_scale
    values, scales, _ = get_format(weight.format).encode_activations(x, weight.input_scale)
    assert scales is not None
    return QuantizedInput(values, scales, alpha)


def up_then_gate(problem: MoeProblem) -> QuantizedWeight:
    """Return the first product's weights as one matrix for each expert, with the up rows first."""
    return QuantizedWeight.cat([problem.weights["up"], problem.weights["gate"]])


class Nvfp4Experts(NamedTuple):
    """A copy of one product's weights. The last two fields are float32 `[E]` multipliers."""

    values: Tensor
    swizzled_scales: Tensor
    global_scale: Tensor
    input_scale: Tensor


def nvfp4_experts(problem: MoeProblem) -> tuple[Nvfp4Experts, Nvfp4Experts]:
    """Return the weights of both products. The first has the up rows, then the gate rows."""
    if not problem.spec.calibrated:
        raise Unavailable("it needs a calibrated input scale")
    # A copy, so that a peer that reorders its weights in place leaves the problem's alone.
    down = QuantizedWeight.cat([problem.weights["down"]])
    return _as_nvfp4_experts(up_then_gate(problem)), _as_nvfp4_experts(down)


def _as_nvfp4_experts(weight: QuantizedWeight) -> Nvfp4Experts:
    assert weight.scales is not None
    assert weight.global_scale is not None
    assert weight.input_scale is not None
    return Nvfp4Experts(
        values=weight.values,
        swizzled_scales=swizzle(weight.scales),
        # A problem's gate and up are quantized together, so an expert's rows share one scale.
        global_scale=weight.global_scale[:, 0].contiguous(),
        input_scale=weight.input_scale,
    )
