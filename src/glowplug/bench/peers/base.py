"""What a peer provides: for a problem, a call that is ready to be timed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from glowplug.bench.problems import GemmProblem
from glowplug.formats import QuantizedWeight, get_format

PREQUANTIZED = "activations quantized beforehand"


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


def swizzled(scales: Tensor) -> Tensor:
    """Lay out byte scales `[..., rows, columns]` in the 128 x 4 tiles of NVIDIA's libraries."""
    rows, columns = scales.shape[-2:]
    padded = F.pad(scales.view(torch.uint8), (0, -columns % 4, 0, -rows % 128))
    tiles = padded.view(-1, 4, 32, padded.shape[-1] // 4, 4).transpose(1, 3)
    return tiles.reshape(padded.shape).view(scales.dtype)
