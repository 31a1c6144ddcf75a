"""Modules that stay transformers' own, and changes to a loaded model, under real CUDA graphs."""

import pytest
import torch

import glowplug as gp
from tests.hf.support import error, tiny
from tests.hf.test_gpu import logits
from tests.hf.test_stock_modules import IDS, store_quantized

pytestmark = pytest.mark.gpu


def warm(model):
    gp.warm_up(model, max_tokens=16, cudagraph_capture_sizes=[1], max_seq_len=64)
    return model


def test_dequantized_modules_reload_under_graphs(tmp_path):
    for version in "ab":
        reference = store_quantized(tiny("llama"), tmp_path / version, "embed|_proj")
    model = warm(gp.hf.load(tmp_path / "a", activations="a16", ignore=["*.0.mlp"], strict=True))
    with gp.freeze():
        assert gp.WeightManager(model).reload(tmp_path / "b").graphs_valid
        actual = logits(model, {"input_ids": IDS.cuda()})
    assert error(actual, logits(reference, {"input_ids": IDS})) < 5e-2


def test_a_graph_does_not_hide_a_changed_config():
    model = warm(gp.hf.convert(tiny("llama").bfloat16(), quantize="fp8_channel", device="cuda"))
    token = IDS[:, :1].cuda()
    model(token)
    model.config.is_causal = False
    with pytest.raises(ValueError, match="is_causal"):
        model(token)


def test_to_empty_onto_the_gpu_and_a_reload_give_the_whole_model(tmp_path):
    tiny("qwen3").save_pretrained(tmp_path)
    options = {"quantize": "fp8_channel", "kv_dtype": "fp8"}
    model = gp.hf.load(tmp_path, device="meta", **options).to_empty(device="cuda")
    gp.WeightManager(model).reload(tmp_path)
    assert torch.equal(model(IDS.cuda()).logits, gp.hf.load(tmp_path, **options)(IDS.cuda()).logits)
