"""On SM120 and SM121, FP8 is multiplied by the block-scaled instruction, with scales of 1."""

import pytest
import torch

import glowplug as gp
from glowplug.backends import triton
from glowplug.backends.triton import weighted
from tests.support import BF16, experts, routing, uneven, weight

pytestmark = pytest.mark.kernel


def case(target, op, form, *marks):
    return pytest.param(target, op, form, marks=marks or pytest.mark.full)


@pytest.mark.parametrize(
    ("target", "op", "form"),
    [
        case("sm120", "gemm", "fp8_block", pytest.mark.simulated),
        case("sm120", "gemm", "fp8_channel"),
        case("sm120", "moe", "fp8_block"),
        case("sm121", "gemm", "fp8_tensor"),
        case("sm121", "moe", "fp8_channel"),
    ],
)
def test_it_gives_the_bits_of_the_plain_instruction(device, launched, monkeypatch, op, form):
    options = {"backend": "triton", "activations": "quantized"}
    inputs = [uneven(40, 256, dtype=BF16)]
    if op == "gemm":
        layer = gp.Linear(weight(form, 128, 256).to(device), **options)
    else:
        weights = [each.to(device) for each in experts(form, 2, 256, 128)]
        layer = gp.MoE(*weights, top_k=2, **options)
        inputs += routing(40, 2, 2)
    inputs = [tensor.to(device) for tensor in inputs]
    runtime = layer.get_plan().runtime
    if runtime.target.arch not in (120, 121):
        pytest.skip("needs SM120 or SM121")

    full_rate = layer(*inputs)
    assert any(binary.constants.get("UNIT_SCALES") for binary in launched)
    launched.clear()
    monkeypatch.setattr(weighted, "_HALF_RATE_FP8_ARCHS", ())
    half_rate = triton.plan(layer.spec, runtime).run(dict(layer.named_buffers()), *inputs)
    assert not any(binary.constants.get("UNIT_SCALES") for binary in launched)
    assert torch.equal(full_rate, half_rate)
