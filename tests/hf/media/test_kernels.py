"""Multimodal models on the Triton kernels, fused and not, against transformers in float32."""

import copy

import pytest

import glowplug as gp
from tests.hf.fused.test_kernels import kernel_names
from tests.hf.media.support import generated_logits, prompt, prompt_logits, stock_model
from tests.hf.support import error

pytestmark = pytest.mark.kernel

# float16 against float32. Attention that stayed causal within images would be off by over 0.1.
TOLERANCE = 2e-2
SLOW = (pytest.mark.full, pytest.mark.not_simulated)


@pytest.mark.parametrize(
    ("case", "changes", "options"),
    [
        pytest.param("gemma4", {}, {}, marks=(pytest.mark.slow, pytest.mark.not_simulated)),
        pytest.param("gemma4", {"global_head_dim": 512}, {}, marks=pytest.mark.full),
        pytest.param("gemma4", {}, {"fuse": False}, marks=SLOW),
        pytest.param("gemma4", {}, {"batch_invariant": True}, marks=SLOW),
        pytest.param("gemma3", {}, {}, marks=SLOW),
        pytest.param("qwen3_vl", {}, {}, marks=SLOW),
        pytest.param("qwen3_vl_moe", {}, {}, marks=SLOW),
        pytest.param("qwen2_5_vl", {}, {}, marks=SLOW),
    ],
    ids=str,
)
def test_logits_match_stock(case, changes, options, device, launched):
    stock = stock_model(case, **changes)
    for name, parameter in stock.get_decoder().named_parameters():
        if case == "gemma4" and "q_norm" in name:
            # Gemma 4 does not scale its scores, and so sharp a softmax would magnify rounding.
            parameter.mul_(len(parameter) ** -0.5)
    model = gp.hf.convert(
        copy.deepcopy(stock).half(), device=device, backend="triton", page_size=16, **options
    )
    inputs = prompt(case, ("tIt", "ttt"))
    assert error(prompt_logits(model, inputs), prompt_logits(stock, inputs)) < TOLERANCE
    found, expected = (generated_logits(each, inputs, steps=3) for each in (model, stock))
    assert error(found, expected) < TOLERANCE
    assert ("write_kv" in kernel_names(launched)) == ("fuse" in options)
