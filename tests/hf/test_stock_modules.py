"""Modules that stay transformers' own: ignored ones, and those that no layer can replace."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import glowplug as gp
from glowplug.errors import UnsupportedWarning
from tests.hf.support import CHECKPOINTS, error, tiny, transformers
from tests.support import FORMATS
from tests.weights.support import export

hf = pytest.importorskip("glowplug.hf")

IDS = torch.arange(2, 14)[None]
EXACT = {"device": "cpu", "dtype": torch.float32, "activations": "a16"}
FP8_CONFIG = {
    "quant_method": "compressed-tensors",
    "config_groups": {
        "group_0": {
            "targets": ["re:.*_proj$"],
            "weights": {"num_bits": 8, "type": "float", "strategy": "channel"},
        }
    },
}
MAMBA = {
    "layers_block_type": ["mamba", "attention"],
    "mamba_num_heads": 4,
    "mamba_head_dim": 16,
    "ssm_state_size": 16,
    "n_groups": 2,
    "chunk_size": 8,
    "head_dim": 16,
    "use_mamba_kernels": False,
}


def store_quantized(model, folder, pattern, form="fp8_channel"):
    """Write a checkpoint with the matching weights packed. Return stock's model of its values."""
    model.save_pretrained(folder)
    file = folder / "model.safetensors"
    dense = {name: tensor.clone() for name, tensor in load_file(file).items()}
    packed = dict(dense)
    for name, tensor in dense.items():
        if name.endswith(".weight") and tensor.ndim == 2 and re.search(pattern, name):
            weight = gp.quantize(tensor, form)
            packed |= export(name.removesuffix(".weight"), weight)
            dense[name] = weight.dequantize()
    save_file(dense, file, {"format": "pt"})
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager"
    ).requires_grad_(False)
    file.unlink()
    save_file(packed, file, {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": FP8_CONFIG}))
    return reference


def assert_same(model, reference):
    assert error(model(IDS).logits, reference(IDS).logits) < 1e-4


def test_ignored_layers_and_experts_are_kept_on_purpose(tmp_path):
    reference = tiny("mixtral")
    reference.save_pretrained(tmp_path)
    ignore = ["*.experts", "*_proj", "lm_head"]
    options = {"quantize": "nvfp4", "quantize_head": "nvfp4", "strict": True}
    model = hf.load(tmp_path, ignore=ignore, **options, **EXACT)
    report = model.glowplug_report
    assert report.converted == ["model.layers.0.self_attn", "model.layers.1.self_attn"]
    assert report.kept["model.layers.1.mlp.experts"] == "it matches the ignore pattern '*.experts'"
    assert_same(model, reference)


@pytest.mark.parametrize(("pattern", "num_paged"), [("model.layers.0", 2), ("*.self_attn", 0)])
def test_attention_is_paged_unless_all_of_it_is_ignored(pattern, num_paged, tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    model = hf.load(tmp_path, quantize="fp8_channel", ignore=[pattern], **EXACT)
    assert sum(isinstance(each, gp.PagedAttention) for each in model.modules()) == num_paged
    assert type(model.model.layers[0].self_attn.q_proj) is nn.Linear
    assert type(model.model.layers[1].mlp.up_proj) is gp.Linear
    assert not model.glowplug_report.unsupported
    assert model.generate(IDS, max_new_tokens=2).shape == (1, 14)


def test_only_a_pattern_that_matches_no_module_warns_and_only_once(tmp_path):
    tiny("llama").config.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="matches no") as caught:
        hf.load(tmp_path, device="meta", ignore=["*.embed_tokens", "down\x1b_proj"])
    messages = [str(each.message) for each in caught]
    assert messages == [r"the ignore pattern 'down\x1b_proj' matches no module"]


@pytest.mark.parametrize(
    ("form", "pattern", "is_tied"),
    [
        ("nvfp4", "embed", True),
        ("fp8_channel", "embed|lm_head", False),
        *(
            pytest.param(form, "embed", True, marks=pytest.mark.full)
            for form in FORMATS
            if form not in ("bf16", "nvfp4")
        ),
    ],
)
def test_a_quantized_table_loads_and_reloads(tmp_path, form, pattern, is_tied):
    for version in "ab":
        model = tiny("llama", tie_word_embeddings=is_tied)
        reference = store_quantized(model, tmp_path / version, pattern, form)
    model = hf.load(tmp_path / "a", strict=True, **EXACT)
    assert "dequantized" in model.glowplug_report.kept["model.embed_tokens"]
    assert gp.WeightManager(model).reload(tmp_path / "b").graphs_valid
    assert_same(model, reference)


@pytest.mark.parametrize("pattern", ["embed", "lm_head", "embed|lm_head"])
@pytest.mark.parametrize("ignore", [pytest.param([], marks=pytest.mark.full), ["lm_head"]])
def test_a_head_with_values_of_its_own_is_untied(tmp_path, pattern, ignore):
    model = tiny("llama", tie_word_embeddings=False)
    reference = store_quantized(model, tmp_path, pattern)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    model = hf.load(tmp_path, ignore=ignore, **EXACT)
    model.tie_weights(recompute_mapping=False)
    assert_same(model, reference)


@pytest.mark.full
def test_a_quantized_head_that_is_stored_alone_fills_its_tied_table(tmp_path):
    reference = store_quantized(tiny("llama"), tmp_path, "embed", "nvfp4")
    file = tmp_path / "model.safetensors"
    tensors = {
        name.replace("model.embed_tokens", "lm_head"): t for name, t in load_file(file).items()
    }
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, file)
    model = hf.load(tmp_path, strict=True, **EXACT)
    assert "dequantized" in model.glowplug_report.kept["model.embed_tokens"]
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert gp.WeightManager(model).reload(tmp_path).graphs_valid
    assert_same(model, reference)


def test_a_tied_head_is_quantized_from_a_quantized_table(tmp_path):
    reference = store_quantized(tiny("llama"), tmp_path, "embed", "nvfp4")
    model = hf.load(tmp_path, quantize_head="fp8_channel", **EXACT)
    head = gp.quantize(reference.lm_head.weight, "fp8_channel").dequantize()
    reference.lm_head.weight = nn.Parameter(head, requires_grad=False)
    assert model.lm_head.spec.format == "fp8_channel"
    assert_same(model, reference)


@pytest.mark.parametrize(
    ("family", "changes", "pattern", "path"),
    [
        ("mixtral", {}, r"\.gate\.", "model.layers.0.mlp.gate"),
        ("gpt2", {}, r"\.c_", "transformer.h.0.attn.c_proj"),
        pytest.param(
            "nemotron_h", MAMBA, "_proj", "model.layers.0.mixer.out_proj", marks=pytest.mark.full
        ),
    ],
)
def test_what_no_layer_can_replace_is_dequantized_and_reported(
    tmp_path, family, changes, pattern, path
):
    reference = store_quantized(tiny(family, **changes), tmp_path, pattern)
    with pytest.warns(UnsupportedWarning):
        model = hf.load(tmp_path, **EXACT)
    assert "dequantized" in model.glowplug_report.unsupported[path]
    assert_same(model, reference)
    with pytest.raises(ValueError, match="dequantized"):
        hf.load(tmp_path, strict=True, **EXACT)


def test_falcon_s_own_linear_class_is_replaced(tmp_path):
    reference = store_quantized(tiny("falcon"), tmp_path, "query_key_value|dense")
    with pytest.warns(UnsupportedWarning, match="self_attention"):
        model = hf.load(tmp_path, **EXACT)
    assert len(model.glowplug_report.converted) == 8
    assert_same(model, reference)


def test_ignored_modules_that_are_stored_quantized_are_dequantized(tmp_path):
    reference = store_quantized(tiny("mixtral"), tmp_path, r"_proj|\.w\d")
    model = hf.load(tmp_path, ignore=["*.0.mlp", "*.o_proj"], strict=True, **EXACT)
    assert "dequantized" in model.glowplug_report.kept["model.layers.0.mlp.experts"]
    assert type(model.model.layers[1].self_attn.o_proj) is nn.Linear
    assert model.model.layers[1].mlp.experts.moe.spec.format == "fp8_channel"
    assert_same(model, reference)


@pytest.mark.full
@pytest.mark.parametrize("folder", CHECKPOINTS, ids=lambda folder: folder.name)
def test_a_real_export_gives_the_same_logits_with_every_module_ignored(folder):
    model = hf.load(folder, ignore=["*"], **EXACT)
    assert model.glowplug_report.converted == []
    assert_same(model, hf.load(folder, kv_dtype=torch.float32, **EXACT))


@pytest.mark.full
def test_gpt_oss_s_packed_experts_can_be_ignored(tmp_path):
    reference = tiny("gpt_oss")
    reference.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        weight = gp.quantize(tensors.pop(name).mT, "mxfp4")
        tensors[f"{name}_blocks"] = weight.values.unflatten(-1, (-1, 16)).contiguous()
        tensors[f"{name}_scales"] = weight.scales.view(torch.uint8).contiguous()
        reference.get_parameter(name).copy_(weight.dequantize().mT)
    (tmp_path / "model.safetensors").unlink()
    save_file(tensors, tmp_path / "model.safetensors")
    assert_same(hf.load(tmp_path, ignore=["*.experts"], strict=True, **EXACT), reference)
