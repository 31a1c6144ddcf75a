"""`gp.convert` and `gp.hf.convert` on models that PEFT has wrapped, or accelerate has offloaded."""

import copy
import sys
import textwrap
import weakref
from functools import partial

import pytest
import torch
from torch import nn

import glowplug as gp
from glowplug.errors import UnsupportedWarning
from tests.conversion.support import Block, Model, assert_same, decoded, formats_of, in_full, inputs
from tests.hf.support import padded, tiny
from tests.support import python

pytestmark = pytest.mark.filterwarnings("error:.*matches no module")

FORM = "fp8_channel"


def convert_any(model, **options):
    options.setdefault("ignore", "lm_head")
    return gp.convert(model, FORM, activations="a16", **options)


def convert_hf(model, **options):
    return gp.hf.convert(model, quantize=FORM, activations="a16", **options)


converters = pytest.mark.parametrize("convert", [convert_any, convert_hf])


def run(program):
    python("-c", textwrap.dedent(program))


def rounded(model):
    """Return a dense copy with the weights that a conversion gives its projections."""
    return decoded(model, {p: FORM for p, _ in model.named_modules() if p.endswith("_proj")})


def adapted(**options):
    peft = pytest.importorskip("peft")
    options.setdefault("target_modules", ["q_proj", "v_proj", "down_proj"])
    config = peft.LoraConfig(r=32, init_lora_weights=False, **options)
    return peft.get_peft_model(tiny("llama"), config).eval()


@converters
@pytest.mark.parametrize("part", ["wrapper", *in_full("base model")])
@torch.no_grad()
def test_lora_adapters_stay_dense_and_give_the_same_outputs(convert, part):
    model, batch = adapted(), padded(6, 6)
    twin = rounded(model)
    wrapper = model.get_base_model().model.layers[0].self_attn.q_proj
    dense_weight = weakref.ref(wrapper.base_layer.weight)
    given = model if part == "wrapper" else model.get_base_model()
    assert convert(given, strict=True) is given
    assert dense_weight() is None
    assert len(formats_of(model)) == 14
    assert type(wrapper.base_layer) is gp.Linear
    assert type(wrapper.lora_A["default"]) is nn.Linear
    assert wrapper.lora_A["default"].weight.requires_grad

    with_adapter = model(**batch).logits
    assert_same(with_adapter, twin(**batch).logits)
    tokens = [each.generate(**batch, max_new_tokens=3, do_sample=False) for each in (model, twin)]
    assert torch.equal(*tokens)
    with model.disable_adapter(), twin.disable_adapter():
        assert_same(model(**batch).logits, twin(**batch).logits)
        assert not torch.allclose(model(**batch).logits, with_adapter, atol=0.01)


@converters
@torch.no_grad()
def test_an_adapter_that_needs_the_weight_keeps_it(convert):
    model, batch = adapted(use_dora=True, target_modules=["q_proj"]), padded(6)
    dense, modules = copy.deepcopy(model), list(model.modules())
    with pytest.raises(ValueError, match="no plain LoRA"):
        convert(model, strict=True)
    assert list(model.modules()) == modules
    with pytest.warns(UnsupportedWarning, match="no plain LoRA"):
        convert(model)
    assert len(formats_of(model)) == 12
    assert_same(model(**batch).logits, decoded(dense, formats_of(model))(**batch).logits)


@converters
def test_a_refusal_puts_the_adapters_back(convert):
    model = adapted()
    model.get_base_model().model.layers[1].mlp.down_proj.base_layer.weight[0, 0] = torch.inf
    modules = list(model.named_modules())
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.down_proj\.weight holds NaN"):
        convert(model)
    assert list(model.named_modules()) == modules


def offload(model, how, folder):
    accelerate = pytest.importorskip("accelerate")
    cpu = torch.device("cpu")
    if how == "host":
        accelerate.cpu_offload(model, cpu)
    elif how == "whole blocks":
        accelerate.cpu_offload(model, cpu, preload_module_classes=["LlamaDecoderLayer"])
    elif how == "disk":
        accelerate.disk_offload(model, folder, cpu, offload_buffers=True)
    else:
        names = "embed_tokens", "layers.0", "norm", "rotary_emb"
        device_map = {f"model.{name}": "cpu" for name in names} | {"lm_head": "cpu"}
        accelerate.dispatch_model(
            model, device_map | {"model.layers.1": "disk"}, offload_dir=folder
        )


@converters
@pytest.mark.parametrize("how", ["host", *in_full("whole blocks", "disk", "one block")])
@torch.no_grad()
def test_an_offloaded_model_gives_the_same_outputs_and_stays_offloaded(convert, how, tmp_path):
    model, batch = tiny("llama"), padded(6, 6)
    twin = rounded(model)
    offload(model, how, tmp_path)
    with pytest.raises(ValueError, match="device must be None"):
        convert(model, device="cpu")
    convert(model)
    assert len(formats_of(model)) == 14
    assert model.model.layers[1].mlp.up_proj.weights_on_host
    assert model.model.layers[0].mlp.up_proj.weights_on_host == (how != "one block")
    assert_same(model(**batch).logits, twin(**batch).logits)
    tokens = [each.generate(**batch, max_new_tokens=3, do_sample=False) for each in (model, twin)]
    assert torch.equal(*tokens)

    pytest.importorskip("accelerate").hooks.remove_hook_from_module(model, recurse=True)
    assert not model.model.layers[1].mlp.up_proj.weights_on_host
    assert_same(model(**batch).logits, twin(**batch).logits)


@pytest.mark.full
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
@torch.no_grad()
def test_offloaded_experts_and_sinks(family, tmp_path):
    model, batch = tiny(family), padded(6, 6)
    expected = convert_hf(copy.deepcopy(model))(**batch).logits
    offload(model, "host", tmp_path)
    convert_hf(model)
    assert model.model.layers[0].mlp.experts.moe.weights_on_host
    assert_same(model(**batch).logits, expected)


@converters
def test_offloaded_dense_weights_are_freed_and_the_user_s_dict_is_left_alone(convert):
    accelerate = pytest.importorskip("accelerate")
    model, name = tiny("llama"), "model.layers.0.mlp.up_proj.weight"
    state = model.state_dict()
    accelerate.cpu_offload(model, torch.device("cpu"), state_dict=state)
    convert(model)
    weight = weakref.ref(state.pop(name))
    assert weight() is None


def test_an_offloaded_layer_is_packed_for_the_device_that_it_runs_on():
    accelerate = pytest.importorskip("accelerate")
    from glowplug.conversion.offload_hook import offload_layer

    layer = gp.Linear(gp.quantize(torch.randn(128, 128), "nvfp4"))
    with gp.offline("sm90"):
        offload_layer(layer, torch.device("meta"))
        assert layer.backend == "triton"
        with pytest.raises(ValueError, match="x must"):
            layer(torch.zeros(2, 64, dtype=torch.bfloat16))
        assert all(buffer.is_cpu for buffer in layer.buffers())
    accelerate.hooks.remove_hook_from_module(layer)
    assert (layer.backend, layer.device.type) == ("torch", "cpu")


def test_hf_convert_takes_ignore_method_strict_and_keeps_hooks():
    model, calls = tiny("llama"), []
    up = model.model.layers[0].mlp.up_proj
    expected = gp.quantize(up.weight, "nvfp4", method="search").dequantize()
    up.register_forward_hook(lambda *_: calls.append(1))
    gp.hf.convert(model, quantize="nvfp4", method="search", ignore="*.down_proj", strict=True)
    assert {layer.strict for layer in model.modules() if isinstance(layer, gp.Linear)} == {True}
    mlp = model.model.layers[0].mlp
    assert type(mlp.down_proj) is nn.Linear
    assert torch.equal(mlp.up_proj.unpack()["weight"].dequantize(), expected)
    model(**padded(3))
    assert calls == [1]

    odd = tiny("llama", intermediate_size=40)
    with pytest.raises(ValueError, match="down_proj"):
        gp.hf.convert(odd, quantize="nvfp4", strict=True)
    assert not formats_of(odd)


@pytest.mark.full
@pytest.mark.parametrize("part", ["model", "blocks"])
def test_a_transformers_model_saves_without_an_import_of_ours(part, tmp_path):
    dense = tiny("llama")
    dense.save_pretrained(tmp_path / "dense")
    target = "model" if part == "model" else "model.model.layers"
    run(
        f"""
        import glowplug as gp, transformers
        model = transformers.AutoModelForCausalLM.from_pretrained({str(tmp_path / "dense")!r})
        gp.convert({target}, {FORM!r}, activations="a16")
        model.save_pretrained({str(tmp_path / "packed")!r})
        """
    )
    loaded, batch = gp.hf.load(tmp_path / "packed", dtype="float32", device="cpu"), padded(6, 6)
    assert list(formats_of(loaded).values()) == [FORM] * 14
    assert_same(loaded(**batch).logits, rounded(dense)(**batch).logits)


def test_a_library_that_could_not_read_the_model_back_does_not_save_it(tmp_path, monkeypatch):
    class Published(Model, pytest.importorskip("huggingface_hub").PyTorchModelHubMixin):
        pass

    # As with a version of transformers that it does not support.
    monkeypatch.setitem(sys.modules, "glowplug.hf", None)
    for model in gp.convert(Published(), FORM), convert_any(tiny("llama")):
        with pytest.raises(ValueError, match="save its state_dict"):
            model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("through", ["peft", "transformers"])
def test_an_adapter_is_saved_alone(through, tmp_path):
    model = convert_any(adapted() if through == "peft" else tiny("llama"))
    if through == "transformers":
        model.add_adapter(pytest.importorskip("peft").LoraConfig(target_modules=["q_proj"]))
    model.save_pretrained(tmp_path)
    assert [file.name for file in tmp_path.glob("*.safetensors")] == ["adapter_model.safetensors"]


def test_num_parameters_is_the_dense_model_s():
    dense = tiny("qwen2")
    model = convert_any(copy.deepcopy(dense))
    assert model.num_parameters() == dense.num_parameters()
    assert model.model.num_parameters() == dense.model.num_parameters()


def test_a_model_with_no_parameter_left_takes_an_adapter():
    peft = pytest.importorskip("peft")
    dense = Block().mlp
    models = gp.convert(copy.deepcopy(dense), FORM), decoded(dense, {"0": FORM, "2": FORM})
    x, results = inputs(), []
    for model in models:
        torch.manual_seed(0)
        peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"], init_lora_weights=False))
        assert not hasattr(model, "hf_device_map")
        model(x).square().sum().backward()
        results.append((model(x), model[0].lora_A["default"].weight.grad))
    assert_same(*results)


@pytest.mark.full
@pytest.mark.parametrize("first", ["peft", "glowplug"])
def test_a_packed_head_that_peft_would_not_train_warns(first):
    pytest.importorskip("peft")
    run(
        f"""
        import sys, {first}, glowplug as gp, pytest
        from torch import nn
        model = gp.convert(nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 2)), {FORM!r})

        class Unrelated(nn.Module):
            inject_adapter = None

        Unrelated().model = nn.Identity()
        assert ("peft" in sys.modules) == {first == "peft"}

        import peft
        config = peft.LoraConfig(target_modules=["0"], modules_to_save=["1"])
        with pytest.warns(gp.errors.UnsupportedWarning, match="modules_to_save includes 1"):
            peft.get_peft_model(model, config)
        """
    )


def test_layers_follow_a_later_move_by_accelerate():
    accelerate = pytest.importorskip("accelerate")
    model, meta = gp.convert(Model().bfloat16(), "nvfp4"), torch.device("meta")
    with gp.offline("sm90"):
        accelerate.dispatch_model(model, {"": "meta"}, force_hooks=True)
        assert (model.head.device, model.blocks[0].attn.backend) == (meta, "triton")
        assert model(inputs().to(meta, torch.bfloat16)).is_meta


@pytest.mark.parametrize("how", ["host", "buffers", "disk"])
def test_a_later_offload_leaves_packed_weights_alone_and_says_so(how, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model, x, cpu = gp.convert(Model(), "nvfp4"), inputs(), torch.device("cpu")
    expected = model(x)
    offload = partial(accelerate.disk_offload, offload_dir=tmp_path)
    offload = offload if how == "disk" else accelerate.cpu_offload
    with pytest.warns(UnsupportedWarning, match="cannot offload packed weights"):
        offload(model, execution_device=cpu, offload_buffers=how != "host")
    assert torch.equal(model(x), expected)
    buffers = list(model.buffers())
    assert all(buffer.is_cpu for buffer in buffers)
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    assert all(old is new for old, new in zip(buffers, model.buffers(), strict=True))
    assert torch.equal(model(x), expected)
