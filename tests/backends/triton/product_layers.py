"""Linear layers for the tests of a fused block's products, and their reference results."""

import torch
import torch.nn.functional as F

import glowplug as gp
from glowplug.backends.triton.base import is_aligned
from glowplug.jit.runtime import runtime_for
from glowplug.ops.gemm import reference
from tests.backends.triton.cases import parse
from tests.support import BF16, assert_rows_close, is_quantized, uneven, weight

ACT_FNS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
}


class Layers:
    """Linear layers that read the same rows, with what the reference needs to know of each."""

    def __init__(self, device, weights, has_bias, backends=None, dtype=BF16, activations="auto"):
        self.device, self.dtype, self.weights = device, dtype, weights
        self.biases = [
            torch.randn(w.shape[0]).to(dtype) if wanted else None
            for w, wanted in zip(weights, has_bias, strict=True)
        ]
        self.modules = [
            gp.Linear(
                w.to(device),
                None if bias is None else bias.to(device),
                dtype=dtype,
                backend=backend,
                activations=activations,
            )
            for w, bias, backend in zip(
                weights, self.biases, backends or ["triton"] * len(weights), strict=True
            )
        ]
        self.plans = [module.get_plan() for module in self.modules]
        self.buffers = [dict(module.named_buffers()) for module in self.modules]
        self.runtime = runtime_for(device)

    @classmethod
    def of(cls, device, recipe, widths, k, has_bias, dtype=BF16):
        form, activations, calibrated = parse(recipe)
        weights = [weight(form, n, k, dtype=dtype, calibrated=calibrated) for n in widths]
        return cls(device, weights, has_bias, dtype=dtype, activations=activations)

    def rows(self, tokens):
        return uneven(tokens, self.weights[0].shape[1], dtype=self.dtype)

    def expected(self, x):
        return [
            reference(x, w, bias, quantized=is_quantized(module, len(x)))
            for module, w, bias in zip(self.modules, self.weights, self.biases, strict=True)
        ]

    def run(self, product, x):
        """Quantize as the kernel before the product would, and return the product's parts."""
        activations = product.activations_at(len(x))
        scales = product.input_scales(self.buffers, len(x)) or [None]
        operands = [activations.prepare(x.to(self.device), scale) for scale in scales]
        return product.run(self.buffers, operands)

    def check(self, product, tokens):
        x = self.rows(tokens)
        results = self.run(product, x)
        for parts, expected in zip(results, self.expected(x), strict=True):
            assert is_aligned(parts)
            assert parts.dtype == (self.dtype if len(parts) == 1 else torch.float32)
            assert_rows_close(parts.float().sum(0), expected)
        return results

    def check_gated(self, product, act_fn, tokens):
        x = self.rows(tokens)
        gate, up = torch.cat(self.expected(x), 1).chunk(2, 1)
        y = product.run(self.buffers, x.to(self.device))
        assert y.dtype == self.dtype
        assert_rows_close(y, ACT_FNS[act_fn](gate) * up)
