"""Each family on the fused kernels, against the same model with its blocks unfused."""

import pytest
import torch

import glowplug as gp
from tests.hf.fused.support import BLOCKS, CASES, fused_and_unfused, prefill_and_decode, stock_model
from tests.hf.support import error
from tests.support import assert_rows_close

pytestmark = pytest.mark.kernel

# `tests/hf/test_kernels.py` adds Llama, Qwen3-MoE and gpt-oss.
QUICK = ("gemma3", "phi3")
SLOW = (pytest.mark.full, pytest.mark.not_simulated)
# With 16-bit activations in float16, the two differ by little more than the order of their sums.
TOLERANCE = 1e-2


def convert(stock, device, **options):
    return fused_and_unfused(stock, device=device, backend="triton", page_size=16, **options)


def kernel_names(launched):
    names = {binary.kernel.name for binary in launched}
    launched.clear()
    return names


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=() if case in QUICK else SLOW) for case in CASES]
)
def test_a_family_gives_its_unfused_logits(case, device, launched):
    model, unfused = convert(stock_model(case).half(), device)
    assert model.glowplug_report.fused == BLOCKS

    found = prefill_and_decode(model)
    names = kernel_names(launched)
    assert names >= {"add_norm", "norm_rope", "rope_attention"}
    assert "write_kv" not in names
    expected = prefill_and_decode(unfused)
    assert "add_norm" not in kernel_names(launched)
    assert_rows_close(found, expected, TOLERANCE)


@pytest.mark.full
@pytest.mark.parametrize(
    ("case", "quantize", "activations"),
    [
        ("llama", "nvfp4", "a16"),
        ("gpt_oss", "mxfp4", "a16"),
        ("qwen3_moe", "fp8_block", "quantized"),
        ("phi3", "fp8_channel", "quantized"),
    ],
)
def test_a_quantized_model_is_as_close_to_stock_as_unfused(case, quantize, activations, device):
    stock = stock_model(case)
    exact = prefill_and_decode(stock)
    options = {"quantize": quantize, "activations": activations, "kv_dtype": "fp8"}
    model, unfused = convert(stock.bfloat16(), device, **options)
    assert model.glowplug_report.fused == BLOCKS
    found, expected = prefill_and_decode(model), prefill_and_decode(unfused)
    quantization_error = error(expected, exact)
    assert error(found, exact) < 1.2 * quantization_error
    assert error(found, expected) < quantization_error


@pytest.mark.full
def test_a_hooked_block_runs_between_fused_ones(device, launched):
    model, unfused = convert(stock_model("granite", num_hidden_layers=3).half(), device)
    for each in model, unfused:
        each.model.layers[1].mlp.register_forward_hook(lambda module, inputs, output: output + 1)
    found = prefill_and_decode(model, steps=1)
    # One for the prompts and one for the decode step, both of the hooked block.
    assert [binary.kernel.name for binary in launched].count("write_kv") == 2
    assert_rows_close(found, prefill_and_decode(unfused, steps=1), TOLERANCE)


@pytest.mark.full
def test_a_reload_reaches_the_kernels(device):
    model, _ = convert(stock_model("qwen3_moe").half(), device, quantize="fp8_channel")
    before = prefill_and_decode(model, steps=1)
    other = stock_model("qwen3_moe").half()
    gp.WeightManager(model).reload(other.state_dict())
    after = prefill_and_decode(model, steps=1)
    assert model.glowplug_report.fused == BLOCKS
    fresh, _ = convert(other, device, quantize="fp8_channel")
    assert torch.equal(after, prefill_and_decode(fresh, steps=1))
    assert error(after, before) > 0.1
