"""A loaded model that is changed behind Glowplug's back is right, or says what is wrong."""

import copy
import weakref
from dataclasses import replace

import pytest
import torch
from torch import nn

import glowplug as gp
from glowplug._util.graph_capture import garbage_collection_paused
from tests.hf.support import error, tiny
from tests.weights.support import export

hf = pytest.importorskip("glowplug.hf")

IDS = torch.arange(2, 14)[None]


@pytest.mark.parametrize(
    ("family", "owner", "name", "value"),
    [
        ("llama", "config", "is_causal", False),
        ("mixtral", "config", "sliding_window", None),
        ("qwen3", "config", "layer_types", ["full_attention"] * 2),
        ("gemma3_text", "config", "use_bidirectional_attention", True),
        ("gemma2", "layers.1.self_attn", "attn_logit_softcapping", None),
        ("llama", "layers.0.self_attn", "is_causal", False),
    ],
)
def test_a_setting_that_the_kernels_are_built_for_is_refused(family, owner, name, value):
    model = hf.convert(tiny(family))
    expected = model(IDS).logits
    target = model.config if owner == "config" else model.model.get_submodule(owner)
    original = getattr(target, name, True)
    setattr(target, name, value)
    for each in (model, copy.deepcopy(model)):
        with pytest.raises(ValueError, match=f"{owner}.{name} is .* built for"):
            each.generate(IDS, max_new_tokens=2)
    setattr(target, name, original)
    assert torch.equal(model(IDS).logits, expected)


def test_a_list_that_is_changed_in_place_is_refused_and_an_unread_field_is_not():
    model = hf.convert(tiny("qwen3"))
    model.config.attention_chunk_size = 2
    model(IDS)
    model.config.layer_types[1] = "full_attention"
    with pytest.raises(ValueError, match="layer_types"):
        model(IDS)


def emptied(model):
    """`to_empty` may hand back memory that still holds the right values, so fill it."""
    torch.use_deterministic_algorithms(True)
    try:
        model.to_empty(device="cpu")
    finally:
        torch.use_deterministic_algorithms(False)
    return model


@pytest.mark.parametrize(
    ("family", "start"),
    [
        ("llama", "meta"),
        ("gemma3_text", "meta"),
        ("gpt_oss", "meta"),
        ("gemma2", "moved to meta"),
        ("qwen3", "cpu"),
    ],
)
def test_to_empty_and_a_reload_give_the_whole_model(family, start, tmp_path):
    reference = tiny(family)
    reference.save_pretrained(tmp_path)
    model = hf.load(tmp_path, device="meta" if start == "meta" else "cpu", dtype=torch.float32)
    if start == "moved to meta":
        model.to("meta")
    model = emptied(copy.deepcopy(model))
    model.tie_weights()
    gp.WeightManager(model).reload(tmp_path)
    assert error(model(IDS).logits, reference(IDS).logits) < 1e-4


def test_the_scales_of_an_fp8_cache_are_not_garbage_after_to_empty(tmp_path):
    tiny("mixtral").save_pretrained(tmp_path)
    options = {"dtype": torch.float32, "quantize": "nvfp4", "kv_dtype": "fp8"}
    model = emptied(hf.load(tmp_path, device="meta", **options))
    gp.WeightManager(model).reload(tmp_path)
    assert torch.equal(model(IDS).logits, hf.load(tmp_path, device="cpu", **options)(IDS).logits)


def test_calibrated_input_scales_are_kept_or_asked_for_after_to_empty():
    dense = torch.randn(16, 32)
    weight = replace(gp.quantize(dense, "fp8_tensor"), input_scale=torch.tensor(0.25))
    layer = emptied(gp.Linear(weight))
    gp.WeightManager(layer).reload({"weight": dense})
    assert layer.unpack()["weight"].input_scale == 0.25

    manager = gp.WeightManager(emptied(layer.to("meta")))
    with pytest.raises(ValueError, match="to_empty has left the layer without"):
        manager.reload({"weight": dense})
    manager.reload({name[1:]: tensor for name, tensor in export("", weight).items()})
    assert layer.unpack()["weight"].input_scale == 0.25


def test_a_buffer_that_nothing_computes_is_never_garbage():
    model = tiny("llama")
    model.model.norm.register_buffer("mine", torch.ones(3), persistent=False)
    model = hf.convert(model.to("meta"))
    with pytest.warns(RuntimeWarning, match="mine stays on the meta device"):
        emptied(model)
    assert model.model.norm.mine.is_meta


def test_a_table_with_a_computed_buffer_is_freed_with_its_model():
    model = hf.convert(tiny("gemma3_text"))
    assert isinstance(model.model.embed_tokens, nn.Embedding)
    table = weakref.ref(model.model.embed_tokens)
    with garbage_collection_paused():
        del model
        assert table() is None
