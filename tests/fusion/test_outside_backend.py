"""Layers on a back end that Glowplug does not know are left unfused, and give right results."""

import pytest
import torch
from torch import nn

import glowplug as gp
from glowplug.blocks import Fusion
from glowplug.fusion.op import fused_key, fused_linear
from tests.fusion.support import outside_backend
from tests.support import BF16, uneven, weight

K = 64


@pytest.fixture
def calls():
    torch.compiler.reset()
    with outside_backend() as calls:
        yield calls


class NormedLayers(nn.Module):
    def __init__(self, backends):
        super().__init__()
        self.norm = nn.RMSNorm(K, 1e-6, dtype=BF16).requires_grad_(False)
        self.layers = nn.ModuleList(
            gp.Linear(weight("fp8_block", 32, K), activations="quantized", backend=backend)
            for backend in backends
        )

    def forward(self, x):
        normed = self.norm(x)
        return [layer(normed) for layer in self.layers]


@pytest.mark.parametrize(
    ("requested", "selected"),
    [
        (["auto"], ("outside",)),
        (["torch", "outside"], ("torch", "outside")),
        ([["outside", "torch"]], ("outside",)),
    ],
    ids=["chosen", "beside torch", "preferred"],
)
def test_it_is_skipped_with_the_reason(calls, requested, selected):
    model, x = NormedLayers(requested), uneven(3, K).to(BF16)
    fusion = Fusion(model, backend="eager")
    gp.warm_up(model, max_tokens=4)
    calls.clear()
    found = torch.compile(model, backend=fusion, fullgraph=True)(x)
    assert calls == ["gemm"]
    torch.testing.assert_close(found, model(x), atol=0, rtol=0)
    assert fusion.report.matches == ()
    (skipped,) = fusion.report.skipped
    assert skipped.backends == selected
    assert "does not take an input that is already quantized" in skipped.reason


def test_a_list_of_our_own_back_ends_is_fused():
    torch.compiler.reset()
    model, x = NormedLayers([["triton", "torch"]]), uneven(3, K).to(BF16)
    fusion = Fusion(model, backend="eager")
    found = torch.compile(model, backend=fusion, fullgraph=True)(x)
    torch.testing.assert_close(found, model(x))
    assert fusion.report.counts["rms_norm"] == 1


def test_a_graph_that_was_fused_before_the_registration_still_runs(calls):
    model, x = NormedLayers(["auto"]), uneven(3, K).to(BF16)
    (layer,) = model.layers
    options = {"weight_offset": 0.0, "eps": 1e-6, "rounds_twice": False}
    key = fused_key("rms_norm", ["x", "weight"], options, [layer.op_key])
    found = fused_linear([x, model.norm.weight], list(layer.buffers()), key)
    assert calls == ["gemm"]
    torch.testing.assert_close(found, model(x))
