"""Small layers, one for each path through b12x's plans."""

from dataclasses import replace
from typing import NamedTuple

import pytest
import torch

import glowplug as gp
from tests.support import BF16, FP16, uneven, weight

HIDDEN = 256
WIDTH = 192


class LinearCase(NamedTuple):
    format: str
    n: int
    k: int
    # Whether the weight has an input scale.
    calibrated: bool = False
    dtype: torch.dtype = BF16
    activations: str = "auto"


class MoeCase(NamedTuple):
    format: str
    # Whether the weights have input scales.
    calibrated: bool
    # Keyword arguments of the layer.
    options: dict
    gated: bool = True
    hidden: int = HIDDEN
    width: int = WIDTH


LINEARS = {
    "fp8": LinearCase("fp8_block", n=256, k=384),
    "nvfp4": LinearCase("nvfp4", n=200, k=256, calibrated=True),
    "nvfp4-fp16": LinearCase("nvfp4", n=200, k=256, calibrated=True, dtype=FP16),
    "nvfp4-a16": LinearCase("nvfp4", n=200, k=160),
    "fp8_tensor": LinearCase("fp8_tensor", n=200, k=256, calibrated=True),
    "mxfp8": LinearCase("mxfp8", n=200, k=384),
    "mxfp4": LinearCase("mxfp4", n=200, k=256, activations="quantized"),
}

EXPERTS = 8
TOP_K = 4
# The local experts in reverse order, then one that is on another rank.
_EXPERT_MAP = torch.arange(-1, EXPERTS).flip(0)
# The largest FP4 value times the largest block scale.
_NVFP4_MAX = 6 * 448
MOES = {
    "nvfp4": MoeCase("nvfp4", calibrated=True, options={}),
    "nvfp4-a16": MoeCase("nvfp4", calibrated=False, options={}),
    "mxfp4": MoeCase(
        "mxfp4", calibrated=False, options={"act_fn": "swigluoai", "swiglu_limit": 0.5}
    ),
    "relu2": MoeCase(
        "nvfp4",
        calibrated=True,
        options={"act_fn": "relu2", "expert_map": _EXPERT_MAP},
        gated=False,
    ),
}
_CLAMPED = {"act_fn": "clamped_silu", "swiglu_limit": 2.0}
# Each of these compiles kernels of its own, so most of their tests run only with `--full`.
MORE_MOES = {
    "nvfp4-clamped": MoeCase("nvfp4", calibrated=True, options=_CLAMPED, width=128),
    "relu2-a16": MoeCase("nvfp4", calibrated=False, options={"act_fn": "relu2"}, gated=False),
    "mxfp4-packed": MoeCase(
        "mxfp4", calibrated=False, options={"activations": "a16", **_CLAMPED}, width=128
    ),
    "mxfp4-a8": MoeCase("mxfp4", calibrated=False, options={}, hidden=512, width=128),
    "mxfp4-a8-clamped": MoeCase("mxfp4", calibrated=False, options=_CLAMPED, hidden=512, width=128),
}
MOE_PARAMS = [*MOES, *(pytest.param(name, marks=pytest.mark.full) for name in MORE_MOES)]

# Keyword arguments of `attention`.
ATTENTIONS = {
    "plain": {},
    "features": {
        "kv_dtype": "fp8",
        "k_scale": 0.6,
        "v_scale": 3.0,
        "window": 100,
        "sinks": torch.linspace(-2, 5, 8),
    },
}


def linear(name, backend="b12x"):
    """Return the layer, its weight and its bias."""
    case = LINEARS[name]
    w = weight(case.format, case.n, case.k, calibrated=case.calibrated)
    bias = torch.randn(case.n).bfloat16()
    layer = gp.Linear(w, bias, backend=backend, dtype=case.dtype, activations=case.activations)
    return layer, w, bias


def moe(name, backend="b12x"):
    """Return the layer, and its gate, up and down weights.

    Every expert has its own scales. Gate and up differ in everything but their global scale.
    """
    case = (MOES | MORE_MOES)[name]
    magnitudes = 2 ** torch.rand(EXPERTS, 1, 1)
    dense_gate = uneven(EXPERTS, case.width, case.hidden) * magnitudes / 32
    dense_up = uneven(EXPERTS, case.width, case.hidden) * magnitudes / 32
    dense_down = uneven(EXPERTS, case.hidden, case.width) / magnitudes / 16
    gate, up = gp.quantize([dense_gate, dense_up], case.format)
    down = gp.quantize(dense_down, case.format)
    if case.calibrated:
        gate, up, down = _calibrate(gate), _calibrate(up), _calibrate(down)
    weights = [gate if case.gated else None, up, down]
    return gp.MoE(*weights, top_k=TOP_K, backend=backend, **case.options), weights


def _calibrate(w):
    largest_inputs = (1 + torch.rand(EXPERTS)) * 16
    return replace(w, input_scale=largest_inputs / _NVFP4_MAX)


def attention(backend="b12x", heads=8, kv_heads=2, head_dim=128, **options):
    return gp.PagedAttention(heads, kv_heads, head_dim, device="cuda:0", backend=backend, **options)
