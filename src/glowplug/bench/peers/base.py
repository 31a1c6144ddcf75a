"""What a peer provides: for a problem, a call that is ready to be timed."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from glowplug.backends.b12x.layout import swizzle
from glowplug.bench.problems import GemmProblem, MoeProblem, Problem
from glowplug.formats import QuantizedWeight, get_format
from glowplug.target import Target

PREQUANTIZED = "activations quantized beforehand"
PLANNED = "planned beforehand"
# A quantizer that orders its arithmetic differently breaks the ties of 16-bit inputs the other
# way, and the second quantizer spreads that. b12x's CPU references are up to 0.14 from ours.
NVFP4_MOE_TOLERANCE = 0.2


class Unavailable(Exception):
    """A peer cannot run a problem. The message says why."""


@dataclass(frozen=True)
class Call:
    """Only `run` is timed.

    finish: brings the result of `run` to the shape that a layer returns.
    quantized: the activations are rounded to the weights' format.
    tolerance: the relative error allowed, if not the problem's own.
    note: how the timed work differs from a layer's.
    """

    run: Callable[[], Tensor]
    finish: Callable[[Tensor], Tensor] = lambda output: output
    quantized: bool = False
    tolerance: float | None = None
    note: str | None = None


@dataclass(frozen=True)
class Peer:
    """`prepare` takes a problem of `op` and may raise anything; that becomes the reason."""

    name: str
    op: str
    prepare: Callable[[Any], Call]


def need_format(weight: QuantizedWeight, *formats: str) -> None:
    if weight.format not in formats:
        raise Unavailable(f"it has no kernel for {weight.format} here")
    if weight.row_scales:
        raise Unavailable("it takes no scale per row")


def need_arch(problem: Problem, archs: Collection[int], what: str = "it") -> int:
    target = Target.detect(problem.device)
    if target is None or target.arch not in archs:
        found = "no NVIDIA GPU" if target is None else f"SM{target.arch}"
        wanted = " or ".join(f"SM{arch}" for arch in archs)
        raise Unavailable(f"{what} needs {wanted}; {problem.device} is {found}")
    return target.arch


def need_multiples(problem: Problem, **multiples: int) -> None:
    for name, multiple in multiples.items():
        if (size := getattr(problem.spec, name)) % multiple:
            raise Unavailable(f"it needs {name} to be a multiple of {multiple}, got {size}")


def need_bf16(problem: Problem) -> None:
    if problem.spec.dtype != torch.bfloat16:
        raise Unavailable("it takes only bfloat16 activations here")


class Nvfp4Experts(NamedTuple):
    """A copy of one product's weights. The last two fields are float32 `[E]` multipliers."""

    values: Tensor
    swizzled_scales: Tensor
    global_scale: Tensor
    input_scale: Tensor


def nvfp4_experts(problem: MoeProblem) -> list[Nvfp4Experts]:
    """Return both products' weights. The first has the up rows, then the gate rows."""
    if not problem.spec.calibrated:
        raise Unavailable("it needs a calibrated input scale")
    products = []
    for parts in ([problem.up, problem.gate], [problem.down]):
        w = QuantizedWeight.cat(parts)
        assert w.scales is not None
        assert w.global_scale is not None
        assert w.input_scale is not None
        # A problem's gate and up are quantized together, so an expert's rows share one scale.
        global_scale = w.global_scale[:, 0].contiguous()
        products.append(Nvfp4Experts(w.values, swizzle(w.scales), global_scale, w.input_scale))
    return products


def quantized_input(problem: GemmProblem) -> tuple[Tensor, Tensor, Tensor]:
    """Return the activations' values and block scales, and float32 `[1]` of all global scales."""
    x, weight = problem.x.float(), problem.weight
    form, alpha = get_format(weight.format), x.new_ones(1)
    if weight.global_scale is not None:
        if weight.input_scale is None:
            raise Unavailable("it needs a calibrated input scale")
        alpha = weight.global_scale[:1] * weight.input_scale
    values, scales, _ = form.encode_activations(x, weight.input_scale)
    assert scales is not None
    return values, scales, alpha
