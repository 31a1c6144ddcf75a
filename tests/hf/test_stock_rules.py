"""Checkpoints that stock transformers takes by one of its rules load and reload on Glowplug."""

import json
import re

import pytest
import torch
from safetensors.torch import save_file

import glowplug as gp
from glowplug.errors import UnknownNamesError, UnsupportedWarning
from tests.hf.exports import exported, small_model, stock_load, write, write_fp8
from tests.hf.support import error, tiny, transformers
from tests.hf.test_from_pretrained import from_pretrained
from tests.hf.test_models import EXACT, layers_of
from tests.weights.support import differing, export

pytestmark = pytest.mark.filterwarnings("ignore::glowplug.errors.UnsupportedWarning")
full = pytest.mark.full

IDS = torch.arange(3, 21).view(2, 9)
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def load(folder, **options):
    return gp.hf.load(folder, activations="a16", **EXACT | options)


def assert_same_logits(model, stock):
    assert error(model(IDS)[0], stock(IDS)[0]) < 1e-4


def assert_loads_and_reloads(folder, stock):
    model = load(folder)
    assert_same_logits(model, stock)
    for parameter in model.parameters():
        parameter.zero_()
    assert gp.WeightManager(model).reload(folder).graphs_valid
    assert_same_logits(model, stock)
    return model


def renamed(tensors, pattern, replacement):
    result = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
    assert result.keys() != tensors.keys()
    return result


def formats_in(model):
    return {layer.spec.format for layer in layers_of(model) if hasattr(layer.spec, "format")}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """The tensors and the config of a model whose head is tied."""
    return exported(tiny("llama"), tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize("stored", ["head", "both equal", "both different"])
def test_a_tied_weight_may_be_stored_under_either_name_or_differ(stored, llama, tmp_path):
    tensors, config = dict(llama[0]), llama[1]
    tensors[HEAD] = tensors[EMBEDDING] + (stored == "both different") * torch.randn(96, 64)
    if stored == "head":
        del tensors[EMBEDDING]
    packed, decoded = write_fp8(tmp_path, tensors, config, "_proj")
    model = assert_loads_and_reloads(packed, stock_load(decoded))
    is_tied = model.lm_head.weight is model.model.embed_tokens.weight
    assert is_tied == (stored != "both different")


@full
def test_the_base_models_prefix_is_added_or_dropped(llama, tmp_path):
    tensors, config = llama
    packed, decoded = write_fp8(
        tmp_path / "bare", renamed(tensors, r"^model\.", ""), config, "_proj"
    )
    assert_loads_and_reloads(packed, stock_load(decoded))
    packed, decoded = write_fp8(tmp_path, tensors, config, "_proj")
    model = from_pretrained(packed, auto="AutoModel")
    assert formats_in(model) == {"fp8_channel"}
    assert_same_logits(model, stock_load(decoded, "AutoModel"))


@full
def test_the_users_key_mapping_holds_for_scales_and_reloads(llama, tmp_path):
    tensors, config = llama
    packed, decoded = write_fp8(tmp_path, renamed(tensors, r"\.mlp\.", ".ffn."), config, "_proj")
    options = {"key_mapping": {r"\.ffn\.": ".mlp."}}
    model = from_pretrained(packed, **options)
    gp.WeightManager(model).reload(packed)
    assert_same_logits(model, stock_load(decoded, **options))


def test_extra_tensors_are_skipped_then_and_in_reloads(llama, tmp_path):
    tensors, config = llama
    extra = {
        "model.layers.0.mlp.up_proj.bias": torch.ones(96),
        "mtp.0.fc_proj.weight": torch.randn(64, 64),
        "value_head.summary": torch.ones(3),
    }
    packed, decoded = write_fp8(tmp_path, tensors | extra, config, "_proj")
    model = assert_loads_and_reloads(packed, stock_load(decoded))
    assert set(model.glowplug_report.unused) == {*extra, "mtp.0.fc_proj.weight_scale"}
    with pytest.raises(UnknownNamesError, match="misspelt"):
        gp.WeightManager(model).reload({"model.misspelt": torch.ones(1)}, partial=True)


@full
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_scales_that_were_left_beside_dense_weights_are_skipped(family, tmp_path):
    stock = tiny(family)
    tensors, config = exported(stock, tmp_path)
    modules = [
        name.removesuffix(".weight") for name in tensors if re.search(r"(o_proj|w1)\.w", name)
    ]
    leaves = "weight_scale_inv", "input_scale"
    stray = {f"{module}.{leaf}": torch.full((1, 1), 3.0) for module in modules for leaf in leaves}
    stray["model.norm.scale"] = torch.full((64,), 3.0)
    folder = write(tmp_path / "stray", tensors | stray, config)
    assert set(assert_loads_and_reloads(folder, stock).glowplug_report.unused) == stray.keys()
    assert_same_logits(load(folder, ignore="*"), stock)

    # Here they may not have been applied yet.
    section = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    with pytest.raises(ValueError, match="needs float8_e4m3fn, got float32"):
        load(
            write(tmp_path / "unclear", tensors | stray, config | {"quantization_config": section})
        )


def test_an_unknown_tensor_of_a_quantized_weight_is_not_skipped(llama, tmp_path):
    tensors, config = llama
    offset = {"model.layers.0.mlp.up_proj.weight_offset": torch.ones(96)}
    packed, _ = write_fp8(tmp_path, tensors | offset, config, "_proj")
    with pytest.raises(ValueError, match=r"no place for .*weight_offset"):
        load(packed)


@pytest.mark.parametrize("name", [EMBEDDING, "model.layers.1.mlp.up_proj.weight"])
def test_a_missing_weight_is_an_error(name, llama, tmp_path):
    tensors, config = llama
    write(tmp_path, {key: tensor for key, tensor in tensors.items() if key != name}, config)
    for loader in load, from_pretrained:
        with pytest.raises(ValueError, match=f"lacks '{name.removesuffix('.weight')}"):
            loader(tmp_path)


@full
def test_a_weight_that_may_be_missing_is_computed_unless_it_would_be_random(monkeypatch, tmp_path):
    stock = tiny("llama")
    stock.model.norm.weight.fill_(1)
    tensors, config = exported(stock, tmp_path)
    patterns = [r"model\.norm\.weight", "embed_tokens"]
    monkeypatch.setattr(type(stock), "_keys_to_ignore_on_load_missing", patterns)
    del tensors["model.norm.weight"]
    assert_loads_and_reloads(write(tmp_path, tensors, config), stock)
    del tensors[EMBEDDING]
    with pytest.raises(ValueError, match=f"lacks '{EMBEDDING}"):
        load(write(tmp_path, tensors, config))


@full
def test_leftover_files_are_not_read(tmp_path):
    stock = tiny("llama")
    stock.save_pretrained(tmp_path, max_shard_size="100KB")
    stale = {name: tensor + 1 for name, tensor in stock.state_dict().items()}
    for name in "consolidated.safetensors", "model-00001-of-00009.safetensors":
        save_file(stale, tmp_path / name)
    assert_same_logits(load(tmp_path), stock)
    # With a whole file beside it, the index is the leftover.
    del stale[HEAD]
    save_file(stale, tmp_path / "model.safetensors", {"format": "pt"})
    for loader in load, from_pretrained:
        assert_same_logits(loader(tmp_path), stock_load(tmp_path))


def test_an_index_cannot_name_a_file_elsewhere(llama, tmp_path):
    write(tmp_path, *llama)
    folder = write(tmp_path / "inner", *llama)
    (folder / "model.safetensors").unlink()
    index = {"weight_map": dict.fromkeys(llama[0], "../model.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(ValueError, match="not the name of a file beside it"):
        load(folder)


@full
def test_no_weight_stays_mapped_to_the_file(llama, tmp_path):
    model = from_pretrained(write(tmp_path, *llama))
    before = model(IDS).logits
    with (tmp_path / "model.safetensors").open("r+b") as file:
        file.write(bytes((tmp_path / "model.safetensors").stat().st_size))
    assert torch.equal(model(IDS).logits, before)


@full
def test_modules_that_transformers_keeps_in_float32_stay_so(tmp_path):
    small_model("t5", "AutoModelForSeq2SeqLM").save_pretrained(tmp_path)
    model = gp.hf.load(tmp_path, device="cpu", dtype="fp16", quantize="mxfp8")
    stock = stock_load(tmp_path, "AutoModelForSeq2SeqLM", dtype=torch.float16)
    path = "decoder.block.0.layer.2.DenseReluDense.wo"
    assert "float32" in model.glowplug_report.kept[path]
    assert torch.equal(model.get_submodule(path).weight, stock.get_submodule(path).weight)
    assert model.get_submodule(path).weight.dtype == torch.float32


@full
@pytest.mark.parametrize("model_type", ["minimax_m2", "deepseek_v3", "lfm2_moe"])
def test_a_routing_bias_is_not_rounded(model_type, tmp_path):
    tensors, config = exported(small_model(model_type), tmp_path)
    bias = 7 + 0.05 * torch.randn(4)
    tensors |= {name: bias for name in tensors if name.endswith(("correction_bias", "expert_bias"))}
    model = gp.hf.load(write(tmp_path, tensors, config), device="cpu")
    found = [t for name, t in model.state_dict().items() if re.search(r"(n|t)_bias$", name)]
    assert found
    assert all(torch.equal(each, bias) for each in found)
    assert model(IDS).logits.dtype == torch.bfloat16


@full
def test_a_vision_tower_under_its_published_names(tmp_path):
    tensors, config = exported(small_model("gemma3"), tmp_path)
    old = r"^vision_tower\.(vision_model\.)?"
    tensors = {re.sub(old, "vision_tower.vision_model.", n): t for n, t in tensors.items()}
    packed, decoded = write_fp8(tmp_path, tensors, config, r"language_model.*_proj\.")
    model, stock = load(packed), stock_load(decoded)
    assert not differing(model.model.vision_tower, stock.model.vision_tower)
    assert_loads_and_reloads(packed, stock)


@full
@pytest.mark.parametrize("model_type", ["qwen3_vl", "mistral3"])
def test_load_finds_the_class_of_a_multimodal_model(model_type, tmp_path):
    auto = "AutoModelForImageTextToText"
    tensors, config = exported(small_model(model_type, auto), tmp_path)
    packed, decoded = write_fp8(tmp_path, tensors, config, r"language_model.*_proj\.")
    assert formats_in(assert_loads_and_reloads(packed, stock_load(decoded, auto))) == {
        "fp8_channel"
    }


@full
def test_experts_that_an_export_keeps_one_module_deeper(tmp_path):
    tensors, config = exported(tiny("qwen3_moe"), tmp_path)
    _, decoded = write_fp8(tmp_path / "usual", tensors, config, "_proj")
    deeper = renamed(tensors, r"\.experts\.", ".moe.experts.")
    packed, _ = write_fp8(tmp_path, deeper, config, "_proj")
    assert formats_in(assert_loads_and_reloads(packed, stock_load(decoded))) == {"fp8_channel"}


def test_experts_that_stay_transformers_own_are_stacked(tmp_path):
    stock = tiny("mixtral", hidden_act="tanh")
    tensors, config = exported(stock, tmp_path)
    assert_loads_and_reloads(tmp_path, stock)
    packed, decoded = write_fp8(tmp_path, tensors, config, "experts")
    with pytest.warns(UnsupportedWarning, match="experts"):
        assert_loads_and_reloads(packed, stock_load(decoded))


@full
def test_a_weight_that_transformers_splits_stays_quantized(tmp_path):
    if "nomic_bert" not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers has no Nomic BERT")
    tensors, config = exported(small_model("nomic_bert", "AutoModel"), tmp_path)
    packed, decoded = write_fp8(tmp_path, tensors, config, "Wqkv")
    model = assert_loads_and_reloads(packed, stock_load(decoded, "AutoModel"))
    formats = {path: each.spec.format for path, each in model.named_modules() if "k_proj" in path}
    assert set(formats.values()) == {"fp8_channel"}


@full
@pytest.mark.parametrize("form", ["nvfp4", "fp8_block"])
def test_a_split_weight_keeps_its_format_if_its_scales_can_follow(form, tmp_path):
    tensors, config = exported(small_model("nomic_bert", "AutoModel"), tmp_path)
    packed, decoded = dict(tensors), dict(tensors)
    for name in [name for name in tensors if name.endswith("Wqkv.weight")]:
        weight = gp.quantize(packed.pop(name), form)
        packed |= export(name.removesuffix(".weight"), weight)
        decoded[name] = weight.dequantize()
    stock = stock_load(write(tmp_path / "decoded", decoded, config), "AutoModel")
    model = assert_loads_and_reloads(write(tmp_path / "packed", packed, config), stock)
    reasons = " ".join(model.glowplug_report.unsupported.values())
    # A block of 128 rows spans more than one of q, k and v here.
    assert ("dequantized" in reasons) == (form == "fp8_block")
    assert ("nvfp4" in formats_in(model)) == (form == "nvfp4")


@full
def test_norms_kept_in_float32_do_not_cost_a_gpu_its_fused_blocks(tmp_path):
    sizes = {"head_dim": 64, "hidden_size": 128, "intermediate_size": 128, "swiglu_limit": 7.0}
    tiny("gpt_oss", **sizes).save_pretrained(tmp_path)
    assert gp.hf.load(tmp_path, device="cpu", dtype="fp16").model.norm.weight.dtype == torch.float32
    with gp.offline("sm90"):
        model = gp.hf.load(tmp_path, device="meta", dtype="fp16", quantize="mxfp4")
        assert len(model.glowplug_report.fused) == 2
