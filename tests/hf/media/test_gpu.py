"""Decode after a prompt with images, as real CUDA graphs."""

import copy

import pytest
import torch

import glowplug as gp
from tests.hf.media.support import (
    CASES,
    UNFUSED,
    generated_logits,
    on_device_of,
    prompt,
    prompt_logits,
    stock_model,
)
from tests.hf.support import error

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("case", CASES)
def test_graphs_match_stock_and_nothing_compiles(case, monkeypatch):
    stock = stock_model(case, **({"global_head_dim": 512} if case == "gemma4" else {}))
    for name, parameter in stock.get_decoder().named_parameters():
        if case.startswith("gemma4") and "q_norm" in name:
            # Gemma 4 does not scale its scores, and so sharp a softmax would magnify rounding.
            parameter.mul_(len(parameter) ** -0.5)
    model = gp.hf.convert(copy.deepcopy(stock).half(), device="cuda", cache_tokens=4096)
    gp.warm_up(model, max_tokens=64, cudagraph_capture_sizes=[4], max_seq_len=1024)
    assert len(model.glowplug_report.fused) == (0 if case in UNFUSED else 2)
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replays.append(g) or replay(g))
    inputs = prompt(case)
    # Rounding may send a token to another expert.
    tolerance = 0.1 if "moe" in case else 2e-2
    with gp.freeze():
        assert error(prompt_logits(model, inputs), prompt_logits(stock, inputs)) < tolerance
        assert error(generated_logits(model, inputs), generated_logits(stock, inputs)) < tolerance
        assert len(replays) == 7
        # A logits processor leaves the decoding to transformers' loop.
        inputs = on_device_of(model, inputs) | {"max_new_tokens": 20}
        expected = model.generate(**inputs, logits_processor=[lambda _, logits: logits])
        assert torch.equal(model.generate(**inputs), expected)
