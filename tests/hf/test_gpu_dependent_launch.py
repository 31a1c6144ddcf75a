"""A whole model on a GPU, with and without dependent launch."""

import copy

import pytest
import torch

import glowplug as gp
from glowplug.decoder.dependent_launch import why_unavailable
from tests.hf.support import padded, tiny

pytestmark = pytest.mark.gpu

SIZES = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}


@pytest.mark.parametrize(
    ("family", "options"), [("llama", {}), ("qwen3_moe", {"moe_intermediate_size": 128})]
)
def test_every_setting_generates_the_same_logits(monkeypatch, family, options):
    if reason := why_unavailable(torch.device("cuda", 0)):
        pytest.skip(reason)
    monkeypatch.delenv("GLOWPLUG_PDL", raising=False)
    stock = tiny(family, **SIZES, **options).to("cuda", torch.bfloat16)
    batch = {name: tensor.cuda() for name, tensor in padded(70, 3, 20).items()}
    logits, sentences = {}, {}
    for pdl in "off", "on", "auto":
        model = gp.hf.convert(copy.deepcopy(stock), quantize="fp8_block", backend="triton", pdl=pdl)
        gp.warm_up(model, max_tokens=256, max_seq_len=256, cudagraph_capture_sizes=[1, 4])
        with gp.freeze():
            output = model.generate(
                **batch, max_new_tokens=32, output_logits=True, return_dict_in_generate=True
            )
        logits[pdl] = torch.stack(output.logits)
        sentences[pdl] = model.glowplug_report.dependent_launch

    assert torch.equal(logits["on"], logits["off"])
    assert torch.equal(logits["auto"], logits["off"])
    assert sentences["on"].startswith("on")
    # The check times only a step that has dependent kernels and gives the same bits.
    assert "us with it" in sentences["auto"]
