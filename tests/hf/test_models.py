"""Loaded and converted models against stock transformers."""

import copy
import json
import re
import weakref
from collections import Counter
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import glowplug as gp
from glowplug._util.graph_capture import garbage_collection_paused
from glowplug.errors import UnsupportedWarning
from glowplug.layers.base import Layer
from glowplug.models import read_model
from tests.hf.support import CHECKPOINTS, FAMILIES, error, padded, tiny, transformers
from tests.support import FORMATS, SHARED, needs_shared
from tests.weights.support import differing, export

EXACT = {"dtype": torch.float32, "device": "cpu"}
checkpoints = pytest.mark.parametrize("folder", CHECKPOINTS, ids=lambda folder: folder.name)
pytestmark = pytest.mark.filterwarnings("error::glowplug.errors.UnsupportedWarning")


def assert_alike(model, stock):
    batch = padded(19, 1, 8)
    kept = batch["attention_mask"].bool()
    assert error(model(**batch).logits[kept], stock(**batch).logits[kept]) < 1e-4
    options = {"max_new_tokens": 6, "do_sample": False}
    assert torch.equal(model.generate(**batch, **options), stock.generate(**batch, **options))


def layers_of(model):
    return [module for module in model.modules() if isinstance(module, Layer)]


@checkpoints
def test_a_quantized_checkpoint_gives_its_stored_logits(folder):
    model = gp.hf.load(folder, activations="a16", kv_dtype=torch.float32, **EXACT)
    expected = load_file(folder / "expected.safetensors")
    assert error(model(expected["input_ids"]).logits, expected["logits"]) < 1e-3
    assert "bf16" not in {getattr(layer.spec, "format", None) for layer in layers_of(model)}


@needs_shared
def test_a_checkpoints_fp8_cache_and_its_scales_are_the_default():
    folder = SHARED / "checkpoints" / "modelopt_fp8_kv_llama"
    model, expected = gp.hf.load(folder, **EXACT), load_file(folder / "expected.safetensors")
    stored = load_file(folder / "model.safetensors")["model.layers.1.self_attn.v_proj.v_scale"]
    assert model.model.layers[1].self_attn.paged.v_scale == stored
    assert 1e-3 < error(model(expected["input_ids"]).logits, expected["logits"]) < 0.1


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_stock_when_loaded_and_when_converted(family, tmp_path):
    stock = tiny(family)
    stock.save_pretrained(tmp_path, max_shard_size="100KB")
    twin = copy.deepcopy(stock)
    for module in twin.modules():
        if "config" in vars(module):
            module.config = stock.config
    for model in gp.hf.load(tmp_path, page_size=4, **EXACT), gp.hf.convert(twin):
        assert type(model) is type(stock)
        kinds = Counter(type(layer).__name__ for layer in layers_of(model))
        moe = "moe" in family or family in ("mixtral", "gpt_oss")
        assert kinds == Counter(PagedAttention=2, Linear=8 if moe else 14, MoE=2 * moe)
        assert list(model.glowplug_report.kept) == ["lm_head"]
        assert_alike(model, stock)


OTHERS = [
    "mistral",
    "qwen2",
    "qwen2_moe",
    "gemma",
    "gemma3_text",
    "granite",
    "phi3",
    "olmo2",
    "olmo3",
    "olmoe",
    "cohere",
    "cohere2",
    "smollm3",
    "glm4",
    "granitemoeshared",
]


@pytest.mark.parametrize("family", OTHERS)
def test_other_families_whose_configs_are_known(family):
    sizes = {"head_dim": 16, "num_hidden_layers": 4, "shared_intermediate_size": 32}
    if family in ("mistral", "gemma3_text", "phi3", "olmo3", "cohere2"):
        sizes["sliding_window"] = 5
    if family in ("qwen2_moe", "olmoe"):
        sizes |= {"num_experts": 8, "moe_intermediate_size": 32}
    stock = tiny(family, **sizes, shared_expert_intermediate_size=32)
    assert_alike(gp.hf.convert(copy.deepcopy(stock)), stock)


@pytest.mark.full
def test_deepseek_v4s_experts_are_clamped_as_in_stock():
    sizes = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    sizes |= {"q_lora_rank": 24, "head_dim": 64, "o_groups": 2, "o_lora_rank": 20}
    if "deepseek_v4" not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers has no DeepSeek-V4")
    stock = tiny("deepseek_v4", **sizes, swiglu_limit=0.5)
    with pytest.warns(UnsupportedWarning):
        model = gp.hf.convert(copy.deepcopy(stock))
    ours, theirs = (each.model.layers[0].mlp.experts for each in (model, stock))
    (layer,) = layers_of(ours)
    assert (layer.spec.act_fn, layer.spec.swiglu_limit) == ("clamped_silu", 0.5)
    inputs = torch.randn(5, 64), torch.randint(4, (5, 2)), torch.rand(5, 2)
    assert error(ours(*inputs), theirs(*inputs)) < 1e-4


def test_what_cannot_be_taken_stays_and_is_reported(tmp_path):
    stock = tiny("diffllama")
    stock.save_pretrained(tmp_path)
    with pytest.warns(UnsupportedWarning, match="self_attn and 1 more .attention is not paged"):
        model = gp.hf.load(tmp_path, **EXACT)
    assert len(layers_of(model)) == 14
    assert_alike(model, stock)
    with pytest.warns(UnsupportedWarning, match="down_proj and 1 more .nvfp4 needs K"):
        model = gp.hf.convert(tiny("llama", intermediate_size=40), quantize="nvfp4")
    assert type(model.model.layers[0].mlp.down_proj) is torch.nn.Linear
    stock = tiny("mixtral", hidden_act="tanh")
    with pytest.warns(UnsupportedWarning, match="experts and 1 more .*activation tanh"):
        assert_alike(gp.hf.convert(copy.deepcopy(stock)), stock)


@pytest.mark.parametrize("form", FORMATS[1:])
def test_quantizing_equals_stock_on_the_rounded_weights(form, tmp_path):
    stock = tiny("mixtral")
    stock.save_pretrained(tmp_path)
    model = gp.hf.load(tmp_path, quantize=form, activations="a16", **EXACT)
    assert not differing(model, gp.hf.convert(copy.deepcopy(stock), quantize=form))
    for name, parameter in stock.named_parameters():
        if "proj" in name:
            parts = gp.quantize(list(parameter.chunk(1 + ("gate_up" in name), -2)), form)
            parameter.copy_(torch.cat([part.dequantize() for part in parts], -2))
    assert_alike(model, stock)


@pytest.mark.parametrize("family", ["llama", "granitemoe", "gpt_oss"])
def test_a_reload_between_generations_gives_a_fresh_load(family, tmp_path):
    trainer, batch = tiny(family), padded(5, 3)
    trainer.save_pretrained(tmp_path / "new")
    fresh = gp.hf.load(tmp_path / "new", quantize="nvfp4", **EXACT)
    fresh.save_pretrained(tmp_path / "packed")
    expected = fresh.generate(**batch, max_new_tokens=5)
    for source in (
        tmp_path / "new",
        trainer.state_dict(),
        trainer.named_parameters(),
        tmp_path / "packed",
    ):
        model = gp.hf.convert(tiny(family), quantize="nvfp4")
        gp.warm_up(model)
        with gp.freeze():
            assert not torch.equal(model.generate(**batch, max_new_tokens=5), expected)
            assert gp.WeightManager(model).reload(source).graphs_valid
            assert torch.equal(model.generate(**batch, max_new_tokens=5), expected)
        assert not differing(model, fresh)


def specs_in(model, folder, **settings):
    """Count the model's specs, and the config's without the layers that stay on cuBLAS."""
    configured = Counter()
    for group in read_model(folder, **settings).layers:
        if getattr(group.spec, "format", "") != "bf16":
            configured[group.spec] += group.count
    found = (layer.spec for layer in layers_of(model))
    return Counter(spec for spec in found if getattr(spec, "format", "") != "bf16"), configured


@checkpoints
def test_a_loaded_model_has_the_specs_of_its_config(folder):
    for device in "cpu", "meta":
        found, configured = specs_in(gp.hf.load(folder, device=device), folder)
        assert found == configured


@pytest.mark.parametrize("family", FAMILIES)
def test_a_quantized_model_has_the_specs_of_its_config(family, tmp_path):
    tiny(family, swiglu_limit=7.0).save_pretrained(tmp_path)
    model = gp.hf.load(tmp_path, quantize="mxfp8", device="cpu")
    found, configured = specs_in(model, tmp_path, quantize="mxfp8")
    assert found == configured


def resident_bytes(key):
    return 1024 * int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def test_loading_takes_little_more_than_the_packed_size(tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 16}
    with torch.device("meta"):
        shapes = tiny("llama", **sizes)
    shapes.config.save_pretrained(tmp_path)
    tensors = {}
    for name, parameter in shapes.named_parameters():
        if name.endswith("proj.weight"):
            ones = gp.quantize(parameter, "nvfp4").map(lambda t: torch.ones_like(t, device="cpu"))
            tensors |= export(name.removesuffix(".weight"), ones)
        else:
            tensors[name] = torch.ones(parameter.shape, dtype=torch.bfloat16)
    save_file(tensors, tmp_path / "model.safetensors")
    packed = sum(tensor.nbytes for tensor in tensors.values())
    gp.hf.load(tmp_path, device="meta")
    # This resets the high-water mark.
    Path("/proc/self/clear_refs").write_text("5")
    before = resident_bytes("VmRSS")
    model = gp.hf.load(tmp_path, device="cpu")
    assert resident_bytes("VmHWM") - before < 1.2 * packed
    assert model.model.layers[-1].mlp.up_proj.spec.format == "nvfp4"


def test_a_model_can_be_copied_cast_and_freed():
    stock = tiny("qwen3")
    model = gp.hf.convert(copy.deepcopy(stock))
    model(**padded(3))
    twin, gone = copy.deepcopy(model), weakref.ref(model.model)
    with garbage_collection_paused():
        del model
        assert gone() is None
    assert_alike(twin, stock)
    batch = padded(4, 4)
    assert error(twin.half()(**batch).logits, stock(**batch).logits) < 1e-2


def edit(folder, **changes):
    values = json.loads((folder / "config.json").read_bytes()) | changes
    text = json.dumps(values, indent=1).replace("\n", "\r\n")
    (folder / "config.json").write_text(text, encoding="utf-8-sig")


def test_a_folders_own_code_is_never_run_and_a_bom_does_no_harm(tmp_path):
    stock = tiny("llama")
    stock.save_pretrained(tmp_path)
    (tmp_path / "own.py").write_text("raise SystemExit")
    own = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit(tmp_path, auto_map=own, attn_implementation="someone/kernel", model_type="LLaMA")
    assert_alike(gp.hf.load(tmp_path, **EXACT), stock)
    edit(tmp_path, model_type="own")
    with pytest.raises(ValueError, match="own code is never run"):
        gp.hf.load(tmp_path)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"num_hidden_layers": 3}, {}, "lacks 'model.layers.2"),
        ({"intermediate_size": 32}, {}, r"gate_proj must be \[32, 64\]"),
        ({"num_hidden_layers": 10**9}, {}, "num_hidden_layers must be between"),
        ({"hidden_act": "nothing"}, {}, "config.json: transformers cannot use it"),
        ({"quantization_config": {"quant_method": "awq"}}, {}, "(?i)awq"),
        (
            {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}},
            {"quantize": "nvfp4"},
            "already fp8_block",
        ),
        ({}, {"quantize": "int3"}, "unknown format"),
        ({}, {"device": "cuda:99"}, "there is no cuda:99"),
        ({}, {"backend": "b12x", "device": "cpu"}, "b12x"),
        ({}, {"cache_tokens": 0}, "cache_tokens must be"),
    ],
)
def test_a_bad_load_names_the_cause(changes, options, message, tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    edit(tmp_path, **changes)
    with pytest.raises(ValueError, match=message):
        gp.hf.load(tmp_path, **options)


def test_a_block_that_the_config_leaves_out_is_skipped_and_reported(tmp_path, caplog):
    stock = tiny("llama")
    stock.save_pretrained(tmp_path)
    edit(tmp_path, num_hidden_layers=1)
    model = gp.hf.load(tmp_path, **EXACT)
    spare = [name for name in stock.state_dict() if name.startswith("model.layers.1.")]
    assert sorted(model.glowplug_report.unused) == sorted(spare)
    assert "does not use 13 of the checkpoint's tensors, such as model.layers.1." in caplog.text


def test_a_refused_conversion_changes_nothing():
    model = tiny("llama")
    model.model.layers[0].mlp.up_proj.weight[0, 0] = torch.nan
    for options, message in (
        ({"quantize": "nvfp4"}, "up_proj.weight holds NaN"),
        ({"backend": "triton"}, "Triton"),
    ):
        with pytest.raises(ValueError, match=message):
            gp.hf.convert(model, **options)
    assert not layers_of(model)
    assert model.config._attn_implementation == "eager"
    with pytest.raises(ValueError, match="already"):
        gp.hf.convert(gp.hf.convert(model))
    assert isinstance(model, transformers.LlamaForCausalLM)


@pytest.mark.parametrize(
    ("family", "sizes", "reason"),
    [
        ("phimoe", {"num_local_experts": 4}, "attention is not paged"),
        ("gpt2", {}, "Conv1D is no layer"),
        ("opt", {"ffn_dim": 96, "word_embed_proj_dim": 64}, "takes more from the cache"),
        (
            "jamba",
            {
                "attn_layer_offset": 1,
                "attn_layer_period": 2,
                "num_experts": 2,
                "use_mamba_kernels": False,
            },
            "reads its weight",
        ),
        (
            "mamba2",
            {"num_heads": 8, "head_dim": 16, "n_groups": 1, "chunk_size": 8, "state_size": 8},
            "no module of attention",
        ),
    ],
)
def test_unknown_families_load_and_say_what_stays(family, sizes, reason, tmp_path):
    stock, ids = tiny(family, **sizes), torch.randint(96, (2, 5))
    stock.save_pretrained(tmp_path)
    with pytest.warns(UnsupportedWarning):
        model = gp.hf.load(tmp_path, **EXACT)
    assert any(reason in why for why in model.glowplug_report.unsupported.values())
    assert error(model(ids).logits, stock(ids).logits) < 1e-4


def test_the_text_decoder_of_a_multimodal_checkpoint(tmp_path):
    stock = tiny("qwen3")
    stock.config.save_pretrained(tmp_path)
    tensors = {
        n.replace("model.", "model.language_model."): t for n, t in stock.state_dict().items()
    }
    save_file(tensors | {"model.visual.proj.weight": torch.ones(1)}, tmp_path / "model.safetensors")
    assert_alike(gp.hf.load(tmp_path, **EXACT), stock)


def test_a_saved_state_dict_is_not_mistaken_for_a_checkpoint(tmp_path):
    model = gp.hf.convert(tiny("llama", tie_word_embeddings=False), quantize="mxfp4")
    model.config.save_pretrained(tmp_path)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="give this folder to WeightManager"):
        gp.hf.load(tmp_path)


def test_loading_and_converting_are_logged(tmp_path, caplog):
    stock = tiny("llama")
    stock.save_pretrained(tmp_path)
    with caplog.at_level("INFO", logger="glowplug.hf"):
        gp.hf.load(tmp_path, **EXACT)
        gp.hf.convert(stock)
    loaded, converted = (r.message for r in caplog.records if r.name.startswith("glowplug.hf"))
    assert loaded.startswith(f"Loaded {tmp_path} on cpu")
    assert converted.startswith("Converted LlamaForCausalLM")
    assert "16 modules on Glowplug, 1 left as they are" in converted


def test_the_warning_for_an_unsupported_module_points_at_the_caller(tmp_path):
    stock = tiny("diffllama")
    stock.save_pretrained(tmp_path)
    with pytest.warns(UnsupportedWarning) as loading:
        gp.hf.load(tmp_path, **EXACT)
    with pytest.warns(UnsupportedWarning) as converting:
        gp.hf.convert(stock)
    for caught in loading, converting:
        assert caught.pop(UnsupportedWarning).filename == __file__


def test_a_list_of_back_ends_is_an_order_of_preference(tmp_path):
    stock = tiny("mixtral")
    stock.save_pretrained(tmp_path)
    # Triton refuses these layers on the CPU, so as a pin it would raise.
    order = ["triton", "torch"]
    loaded = gp.hf.load(tmp_path, backend=order, **EXACT)
    for model in loaded, gp.hf.convert(copy.deepcopy(stock), backend=order):
        choices = {(layer.requested_backend, layer.backend) for layer in layers_of(model)}
        assert choices == {(("triton", "torch"), "torch")}
        assert_alike(model, stock)
