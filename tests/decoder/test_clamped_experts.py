"""Experts with the clamped SiLU keep their limit inside a block, fused or not."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import glowplug as gp
from glowplug.decoder import DecoderBlock
from tests.decoder import support
from tests.support import assert_rows_close, experts

LIMIT = 0.5
DESIGN = replace(support.DESIGNS["qwen3-moe"], hidden=128, heads=2, kv_heads=1)


def clamped_experts(design, block, x):
    gate, up, down = (each.dequantize().cpu() for each in block.moe.unpack().values())
    logits = F.linear(x, block.router.weight.float().cpu(), block.router.bias.float().cpu())
    best, ids = logits.topk(2)
    hidden = F.silu((x @ gate.mT).clamp(max=LIMIT)) * (x @ up.mT).clamp(-LIMIT, LIMIT)
    routed = (hidden @ down.mT)[ids, torch.arange(len(x))[:, None]]
    return (routed * best.softmax(1)[..., None]).sum(1)


def check_block(monkeypatch, backend, device):
    weights = experts(DESIGN.format, DESIGN.experts, DESIGN.hidden, DESIGN.width)
    modules = support.modules_of(DESIGN, backend, device)
    modules["moe"] = gp.MoE(
        *(each.to(device) for each in weights),
        top_k=2,
        act_fn="clamped_silu",
        swiglu_limit=LIMIT,
        activations="a16",
        backend=backend,
    )
    block = DecoderBlock(DESIGN.features, **modules)
    steps = [(3,), (1,)]
    (x,) = support.random_sequences(DESIGN, steps)
    (result,) = support.run_in_steps(DESIGN, [block], None, [x], steps)
    without_limit = support.oracle(DESIGN, [block], None, x)
    monkeypatch.setattr(support, "_experts", clamped_experts)
    expected = support.oracle(DESIGN, [block], None, x)
    assert (without_limit - expected).norm() > 0.1 * expected.norm()
    assert_rows_close(result, expected, 2e-2)
    return block


@pytest.mark.kernel
def test_on_the_fused_kernels(monkeypatch, device):
    assert check_block(monkeypatch, "triton", device).why_unfused() is None


def test_in_plain_torch(monkeypatch):
    check_block(monkeypatch, "torch", "cpu")
