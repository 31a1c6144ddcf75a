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
    "fp8_tensor": ("fp8_tensor", 200, 256, True, {}),
    "mxfp8": ("mxfp8", 200, 384, False, {}),
    "mxfp4": ("mxfp4", 200, 256, False, {"activations": "quantized"}),
}
# Format, whether there are input scales, and the options of both the layer and the reference.
MOES = {
    "nvfp4": ("nvfp4", True, {}),
    "nvfp4-a16": ("nvfp4", False, {}),
    "mxfp4": ("mxfp4", False, {"act_fn": "swigluoai", "swiglu_limit": 0.5}),
    "relu2": ("nvfp4", True, {"act_fn": "relu2", "expert_map": torch.arange(-1, 8).flip(0)}),
}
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
EXPERTS, HIDDEN, WIDTH, TOP_K = 8, 256, 192, 4


def linear(name, backend="b12x"):
    """Return the layer, its weight and its bias."""
    form, n, k, calibrated, options = LINEARS[name]
    w, bias = weight(form, n, k, calibrated=calibrated), torch.randn(n).bfloat16()
    return gp.Linear(w, bias, backend=backend, **options), w, bias


def moe(name, backend="b12x"):
    """Every expert has its own scales, and gate and up differ in all but their global one."""
    sizes = 2 ** torch.rand(EXPERTS, 1, 1)
    form, calibrated, options = MOES[name]
    gate, up = gp.quantize([uneven(EXPERTS, WIDTH, HIDDEN) * sizes / 32 for _ in "gu"], form)
    weights = [gate, up, gp.quantize(uneven(EXPERTS, HIDDEN, WIDTH) / sizes / 16, form)]
    if calibrated:
        weights = [replace(w, input_scale=(1 + torch.rand(EXPERTS)) * 16 / 2688) for w in weights]
    if name == "relu2":
        weights[0] = None
    return gp.MoE(*weights, top_k=TOP_K, backend=backend, **options), weights


def attention(backend="b12x", heads=8, kv_heads=2, head_dim=128, **options):
    return gp.PagedAttention(heads, kv_heads, head_dim, device="cuda:0", backend=backend, **options)
