"""Small layers, one for each path through the adapters."""

from dataclasses import replace

import torch

import glowplug as gp
from tests.support import FP16, uneven, weight

# Format, N, K, whether there is an input scale, and the layer's options.
LINEARS = {
    "fp8": ("fp8_block", 256, 384, False, {}),
    "nvfp4": ("nvfp4", 200, 256, True, {}),
    "nvfp4-fp16": ("nvfp4", 200, 256, True, {"dtype": FP16}),
    "nvfp4-a16": ("nvfp4", 200, 160, False, {}),
}
MOES = {"nvfp4": True, "nvfp4-a16": False}
EXPERTS, HIDDEN, WIDTH, TOP_K = 8, 256, 192, 4


def linear(name, backend="b12x"):
    """Return the layer, its weight and its bias."""
    form, n, k, calibrated, options = LINEARS[name]
    w, bias = weight(form, n, k, calibrated=calibrated), torch.randn(n).bfloat16()
    return gp.Linear(w, bias, backend=backend, **options), w, bias


def moe(name, backend="b12x"):
    """Every expert has its own scales, and gate and up differ in all but their global one."""
    sizes = 2 ** torch.rand(EXPERTS, 1, 1)
    gate, up = gp.quantize([uneven(EXPERTS, WIDTH, HIDDEN) * sizes / 32 for _ in "gu"], "nvfp4")
    weights = [gate, up, gp.quantize(uneven(EXPERTS, HIDDEN, WIDTH) / sizes / 16, "nvfp4")]
    if MOES[name]:
        weights = [replace(w, input_scale=(1 + torch.rand(EXPERTS)) * 16 / 2688) for w in weights]
    return gp.MoE(*weights, top_k=TOP_K, backend=backend), weights


def attention(backend="b12x", heads=8, kv_heads=2, head_dim=128, **options):
    return gp.PagedAttention(heads, kv_heads, head_dim, device="cuda:0", backend=backend, **options)
