"""Reloading a model that PEFT has wrapped, and from one."""

import copy

import pytest
import torch
from torch import nn

import glowplug as gp
from glowplug.weights.wrappers import unwrapped_modules
from tests.weights.support import addresses


def dense_model():
    layers = {"embed": nn.Embedding(8, 32), "proj": nn.Linear(32, 32), "head": nn.Linear(32, 8)}
    return nn.ModuleDict({"block": nn.ModuleDict(layers)})


def adapted(model, whole=True):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        r=2, target_modules=["proj", "embed"], modules_to_save=["head"], init_lora_weights=False
    )
    wrapper = peft.get_peft_model(model, config)
    return wrapper if whole else wrapper.get_base_model()


def adapter_values(model):
    named = model.named_parameters()
    return {n: t.clone() for n, t in named if "lora_" in n or "modules_to_save" in n}


def assert_equal(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("whole", [True, False])
def test_wrapped_layers_keep_their_names_and_adapters_stay(whole):
    model, new = adapted(dense_model(), whole), dense_model()
    proj = model.block.proj
    proj.base_layer = gp.Linear(gp.quantize(proj.weight.data, "fp8_channel"), proj.bias.data)
    adapters, places = adapter_values(model), addresses(model)

    assert gp.WeightManager(model).reload(new.state_dict()).graphs_valid
    expected = gp.quantize(new.block.proj.weight.data, "fp8_channel").dequantize()
    assert_equal(proj.base_layer.unpack()["weight"].dequantize(), expected)
    assert_equal(model.block.embed.base_layer.weight, new.block.embed.weight)
    assert_equal(model.block.head.original_module.weight, new.block.head.weight)
    assert len(adapters) == 6
    assert_equal(adapter_values(model), adapters)
    assert addresses(model) == places

    incomplete = {n: t for n, t in new.state_dict().items() if n != "block.proj.weight"}
    with pytest.raises(ValueError, match=r"lacks 'block\.proj\.weight';"):
        gp.WeightManager(model).reload(incomplete)


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize("whole_trainer", [True, False])
def test_a_trainer_with_adapters_gives_them_too(whole, whole_trainer):
    model, trainer = adapted(dense_model(), whole), adapted(dense_model(), whole_trainer)
    gp.WeightManager(model).reload(trainer.state_dict())
    assert_equal(list(model.parameters()), list(trainer.parameters()))


def test_adapters_of_a_source_are_never_dropped_in_silence():
    model, trainer = dense_model(), adapted(dense_model())
    with pytest.raises(ValueError, match=r"no place for .*lora_"):
        gp.WeightManager(model).reload(trainer.state_dict())
    gp.WeightManager(model, ignore=["*.lora_*", "*.modules_to_save.*"]).reload(trainer.state_dict())
    assert_equal(model.block.proj.weight, trainer.block.proj.base_layer.weight)


def test_a_model_may_have_modules_of_its_own_with_the_names_that_peft_uses():
    model = nn.Linear(4, 4)
    model.base_layer = nn.Linear(4, 4)
    model.base_model = nn.ModuleDict({"model": nn.Linear(4, 4)})
    new = copy.deepcopy(model)
    for parameter in new.parameters():
        parameter.data.normal_()
    gp.WeightManager(model).reload(new.state_dict())
    assert_equal(model.state_dict(), new.state_dict())


def test_the_paths_are_those_from_before_the_wrapping():
    model = dense_model()
    before = dict(model.named_modules())
    found = list(unwrapped_modules(wrapper := adapted(model)))
    assert {each.path: each.module for each in found if not each.is_adapter} == before
    actual = list(wrapper.named_modules(remove_duplicate=False))
    assert [(each.actual_path, each.module) for each in found] == actual


@pytest.mark.full
@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize("source", ["folder", "state dict", "trainer"])
def test_a_transformers_model_with_adapters(family, source, tmp_path):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 32, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "tie_word_embeddings": True}
    config = transformers.AutoConfig.for_model(family, **sizes)
    for name in ("old", "new"):
        dense = transformers.AutoModelForCausalLM.from_config(config)
        dense.save_pretrained(tmp_path / name)

    def with_adapter(model):
        targets = ["q_proj", "o_proj"]
        torch.manual_seed(0)
        return peft.get_peft_model(
            model, peft.LoraConfig(target_modules=targets, init_lora_weights=False)
        )

    options = {"quantize": "nvfp4", "device": "cpu", "dtype": torch.float32}
    model, expected = (with_adapter(gp.hf.load(tmp_path / n, **options)) for n in ("old", "new"))
    if source == "trainer":
        dense = with_adapter(dense)
    weights = tmp_path / "new" if source == "folder" else dense.state_dict()
    report = gp.WeightManager(model).reload(weights)
    assert (report.graphs_valid, report.ignored) == (True, ())
    with torch.no_grad():
        ids = torch.arange(8)[None]
        assert_equal(model(ids).logits, expected(ids).logits)
