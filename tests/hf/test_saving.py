"""`save_pretrained` writes a checkpoint that Glowplug, and others, read as the same model."""

import copy
import json
import re
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

import glowplug as gp
from glowplug.checkpoints import shard_writer
from glowplug.formats import FORMATS
from tests.hf.support import CHECKPOINTS, FAMILIES, error, tiny, transformers

QUANTIZED = [name for name, codec in FORMATS.items() if codec.quantized]
ON_CPU = {"device": "cpu", "backend": "torch"}
IDS = torch.arange(2, 26).view(2, 12)
# compressed-tensors takes only whole blocks of 128.
WHOLE_BLOCKS = {"hidden_size": 128, "intermediate_size": 256, "num_key_value_heads": 4}
UP = "model.layers.0.mlp.up_proj"


def cases(values, quick):
    """Run only the `quick` ones without --full."""
    return [
        pytest.param(
            *each if isinstance(each, tuple) else [each],
            marks=[] if each in quick else [pytest.mark.full],
        )
        for each in values
    ]


def converted(family, format=None, *, changes=None, **options):
    stock = tiny(family, **changes or {})
    return gp.hf.convert(stock, quantize=format, **ON_CPU | options)


def load(folder, **options):
    return gp.hf.load(folder, **ON_CPU | {"dtype": torch.float32} | options)


def logits(model, ids=IDS):
    with torch.no_grad():
        return model(ids).logits


def stored(folder):
    tensors = {}
    for file in folder.glob("*.safetensors"):
        tensors |= load_file(file)
    return tensors


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def bits(tensor):
    return tensor.reshape(-1).view(torch.uint8)


def assert_same_model(actual, expected):
    actual_state, expected_state = actual.state_dict(), expected.state_dict()
    assert actual_state.keys() == expected_state.keys()
    for name, tensor in expected_state.items():
        assert torch.equal(bits(actual_state[name]), bits(tensor)), name
    assert torch.equal(logits(actual), logits(expected))


def set_weight(model, path, weight):
    layer = model.get_submodule(path)
    bias = layer.extras().get("bias")
    model.set_submodule(path, gp.Linear(weight, bias, dtype=layer.dtype, backend="torch"))


# The same model


@pytest.mark.parametrize(
    ("family", "format"),
    cases(
        [(family, format) for family in FAMILIES for format in QUANTIZED],
        quick=[
            ("llama", "nvfp4"),
            ("llama", "fp8_tensor"),
            ("mixtral", "fp8_block"),
            ("qwen3_moe", "mxfp8"),
            ("granitemoe", "fp8_channel"),
            ("gpt_oss", "mxfp4"),
        ],
    ),
)
def test_save_and_load_give_the_same_model(family, format, tmp_path):
    model = converted(family, format)
    state, config, expected = (
        copy.deepcopy(model.state_dict()),
        model.config.to_dict(),
        logits(model),
    )
    model.save_pretrained(tmp_path)

    assert config_of(tmp_path)["quantization_config"]["quant_method"] == "compressed-tensors"
    assert_same_model(load(tmp_path), model)
    assert model.config.to_dict() == config
    assert all(torch.equal(bits(state[name]), bits(t)) for name, t in model.state_dict().items())
    assert torch.equal(logits(model), expected)

    other = converted(family, format)
    assert gp.WeightManager(other).reload(tmp_path).graphs_valid
    assert_same_model(other, model)


@pytest.mark.parametrize("family", cases(FAMILIES, quick=["mixtral", "gpt_oss"]))
def test_an_unquantized_model_is_saved_as_transformers_saves_it(family, tmp_path):
    stock = tiny(family).bfloat16()
    stock.save_pretrained(tmp_path / "stock")
    gp.hf.load(tmp_path / "stock", **ON_CPU).save_pretrained(tmp_path / "ours")
    ours, theirs = stored(tmp_path / "ours"), stored(tmp_path / "stock")
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert config_of(tmp_path / "ours") == config_of(tmp_path / "stock")


@pytest.mark.parametrize(
    "folder", cases(CHECKPOINTS, quick=CHECKPOINTS[-2:-1]), ids=lambda p: p.name
)
def test_the_exporters_checkpoints_are_saved_without_loss(folder, tmp_path):
    model = load(folder, activations="a16")
    model.save_pretrained(tmp_path)
    assert_same_model(load(tmp_path, activations="a16"), model)
    if folder.name.startswith("ct_"):
        theirs, ours = load_file(folder / "model.safetensors"), stored(tmp_path)
        assert ours.keys() == theirs.keys()
        for name, tensor in theirs.items():
            torch.testing.assert_close(ours[name].float(), tensor.float(), rtol=2**-23, atol=0)


def test_mixed_formats_a_quantized_head_and_ignored_modules(tmp_path):
    model = converted("llama", "mxfp4", quantize_head="fp8_channel")
    set_weight(model, UP, gp.quantize(torch.randn(96, 64) / 8, "mxfp8"))
    model.model.layers[1].mlp.down_proj = torch.nn.Linear(96, 64, bias=False)
    model.save_pretrained(tmp_path)

    config = config_of(tmp_path)
    assert config["tie_word_embeddings"] is False
    assert model.config.tie_word_embeddings
    assert config["quantization_config"]["format"] == "mixed-precision"
    assert config["quantization_config"]["ignore"] == ["model.layers.1.mlp.down_proj"]
    groups = config["quantization_config"]["config_groups"].values()
    assert sorted(group["targets"] for group in groups) == [["Linear"], ["lm_head"], [UP]]
    assert torch.equal(logits(load(tmp_path)), logits(model))
    # The config alone tells each layer's format, as `glowplug warmup` needs it.
    meta = gp.hf.load(tmp_path, device="meta")
    paths = [UP, "lm_head", "model.layers.1.mlp.up_proj"]
    formats = [meta.get_submodule(path).spec.format for path in paths]
    assert formats == ["mxfp8", "fp8_channel", "mxfp4"]


@pytest.mark.parametrize("format", ["nvfp4", "fp8_tensor", "fp8_channel"])
def test_input_scales_and_kv_scales_are_kept(format, tmp_path):
    model = converted("llama", format, kv_dtype="fp8", changes={"num_hidden_layers": 1})
    set_weight(model, UP, gp.quantize(torch.randn(96, 64) / 8, format, input_scale=0.0153))
    scales = {"model.layers.0.self_attn.k_scale": torch.tensor(0.3)}
    gp.WeightManager(model).reload(scales, partial=True)
    model.save_pretrained(tmp_path)
    assert stored(tmp_path)["model.layers.0.self_attn.k_scale"].shape == (1,)
    assert_same_model(load(tmp_path), model)


@pytest.mark.full
def test_an_fp8_cache_alone_is_saved_too(tmp_path):
    model = converted("llama", kv_dtype="fp8")
    model.save_pretrained(tmp_path)
    assert_same_model(load(tmp_path), model)


def test_16_bit_activations_are_saved_as_weight_only(tmp_path):
    converted("llama", "fp8_channel", activations="a16").save_pretrained(tmp_path)
    assert load(tmp_path).get_submodule(UP).spec.weight_only


@pytest.mark.parametrize(
    ("format", "activations"),
    cases(
        [(format, each) for format in QUANTIZED for each in ("auto", "quantized", "a16")],
        quick=[("mxfp4", "auto")],
    ),
)
def test_a_loaded_model_quantizes_its_activations_as_the_saved_one(format, activations, tmp_path):
    def choices(model):
        """Return what decides a layer's activations on a GPU, at any token count."""
        specs = [each.spec for each in model.modules() if isinstance(each, gp.Linear | gp.MoE)]
        return [
            (spec.why_16_bit is None, spec.calibrated, getattr(spec, "activation_format", None))
            for spec in specs
        ]

    model = converted("mixtral", format, activations=activations)
    model.save_pretrained(tmp_path)
    loaded = load(tmp_path, activations=activations)
    assert choices(loaded) == choices(model)
    assert_same_model(loaded, model)


@pytest.mark.full
@pytest.mark.parametrize(("activations", "bits"), [("auto", None), ("quantized", 4)])
def test_mxfp4_activations_are_declared_only_if_they_are_used(activations, bits, tmp_path):
    converted("llama", "mxfp4", activations=activations).save_pretrained(tmp_path)
    (group,) = config_of(tmp_path)["quantization_config"]["config_groups"].values()
    assert (group["input_activations"] or {}).get("num_bits") == bits


@pytest.mark.parametrize(
    ("format", "method"),
    cases([("nvfp4", "search"), ("mxfp4", "search"), ("nvfp4", "max")], quick=[]),
)
def test_a_loaded_model_reloads_by_the_method_that_it_was_saved_with(format, method, tmp_path):
    converted("mixtral", format, method=method).save_pretrained(tmp_path / "old")
    tiny("mixtral").save_pretrained(tmp_path / "dense")
    model = load(tmp_path / "old")
    gp.WeightManager(model).reload(tmp_path / "dense")
    model.save_pretrained(tmp_path / "new")
    load(tmp_path / "dense", quantize=format, method=method).save_pretrained(tmp_path / "expected")
    assert contents(tmp_path / "new") == contents(tmp_path / "expected")


@pytest.mark.full
@pytest.mark.parametrize("family", ["gpt_oss", "granitemoe"])
def test_saved_experts_can_be_ignored_although_they_are_published_stacked(family, tmp_path):
    model = converted(family, "nvfp4")
    model.save_pretrained(tmp_path)
    loaded = load(tmp_path, ignore="*.experts")
    assert not any(isinstance(each, gp.MoE) for each in loaded.modules())
    assert error(logits(loaded), logits(model)) < 1e-4


def test_a_search_is_recorded(tmp_path):
    model = converted("llama", "mxfp4")
    set_weight(model, UP, gp.quantize(torch.randn(96, 64), "mxfp4", method="search"))
    model.save_pretrained(tmp_path)
    groups = config_of(tmp_path)["quantization_config"]["config_groups"].values()
    observers = {group["targets"][0]: group["weights"].get("observer") for group in groups}
    assert observers == {"Linear": None, UP: "mse"}


def test_a_saved_checkpoint_is_saved_again_with_the_same_bytes(tmp_path):
    converted("mixtral", "nvfp4").save_pretrained(tmp_path / "first")
    loaded = load(tmp_path / "first")
    loaded.save_pretrained(tmp_path / "second")
    assert contents(tmp_path / "first") == contents(tmp_path / "second")


# Names

_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
_VISION |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}


def gemma3_with_vision():
    text = tiny("gemma3_text", head_dim=16).config.to_dict()
    config = transformers.Gemma3Config(
        text_config=text, vision_config=_VISION, mm_tokens_per_image=4
    )
    return transformers.Gemma3ForConditionalGeneration(config).eval()


def nemotron():
    model = tiny(
        "nemotron_h",
        layers_block_type=["attention", "moe"],
        head_dim=16,
        n_routed_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=32,
        moe_shared_expert_intermediate_size=32,
    )
    # Its attention is not paged, and a loaded model has transformers' default.
    model.set_attn_implementation("sdpa")
    return model


MAKERS = {
    "mixtral": (lambda: tiny("mixtral"), "model.layers.1.block_sparse_moe.experts.3.w3"),
    "nemotron_h": (nemotron, "backbone.layers.1.mixer.experts.3.up_proj"),
    "gemma3": (gemma3_with_vision, "language_model.model.layers.1.mlp.up_proj"),
}


@pytest.mark.filterwarnings("ignore::glowplug.errors.UnsupportedWarning")
@pytest.mark.parametrize("family", cases(MAKERS, quick=["mixtral"]))
def test_each_module_has_the_name_that_transformers_saves_it_under(family, tmp_path):
    make, example = MAKERS[family]
    stock = make()
    stock.save_pretrained(tmp_path / "dense")
    model = gp.hf.convert(stock, quantize="fp8_channel", **ON_CPU)
    model.save_pretrained(tmp_path / "ours")

    dense, ours = stored(tmp_path / "dense"), stored(tmp_path / "ours")
    assert f"{example}.weight_scale" in ours
    assert {name for name in ours if not name.endswith("_scale")} == dense.keys()
    for name, tensor in dense.items():
        decoded = ours[name].float() * ours.get(f"{name}_scale", 1)
        assert (decoded - tensor).norm() <= 0.05 * tensor.norm(), name
    assert torch.equal(logits(load(tmp_path / "ours")), logits(model))


@pytest.mark.full
@pytest.mark.filterwarnings("ignore::glowplug.errors.UnsupportedWarning")
def test_a_prefix_that_the_checkpoint_had_is_restored(tmp_path):
    gemma3_with_vision().save_pretrained(tmp_path / "dense")
    published = {
        re.sub(r"^vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", name): tensor
        for name, tensor in stored(tmp_path / "dense").items()
    }
    save_file(published, tmp_path / "dense" / "model.safetensors")
    load(tmp_path / "dense", quantize="mxfp8").save_pretrained(tmp_path / "ours")
    ours = {name for name in stored(tmp_path / "ours") if not name.endswith("_scale")}
    assert ours == published.keys()


@pytest.mark.parametrize("format", cases([None, *QUANTIZED], quick=["nvfp4"]))
def test_from_pretrained_both_ways(format, tmp_path):
    def from_pretrained(folder, **options):
        config = gp.hf.GlowplugConfig(backend="torch", **options)
        return transformers.AutoModelForCausalLM.from_pretrained(
            folder, quantization_config=config, device_map="cpu"
        )

    tiny("mixtral").save_pretrained(tmp_path / "dense")
    model = from_pretrained(tmp_path / "dense", quantize=format, ignore="*.1.mlp.experts")
    model.save_pretrained(tmp_path / "ours")
    assert isinstance(model.config.quantization_config, gp.hf.GlowplugConfig)
    assert "glowplug" not in (tmp_path / "ours" / "config.json").read_text()
    assert_same_model(from_pretrained(tmp_path / "ours", ignore="*.1.mlp.experts"), model)


def test_the_modules_own_names_can_be_asked_for(tmp_path):
    model = converted("mixtral", "mxfp8")
    model.save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.0.mlp.experts.0.up_proj.weight" in stored(tmp_path)
    assert_same_model(load(tmp_path), model)


# Other readers


@pytest.mark.full
@pytest.mark.parametrize("format", QUANTIZED)
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_compressed_tensors_decompresses_the_weights(family, format, tmp_path):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig

    model = converted(family, format, changes=WHOLE_BLOCKS)
    model.save_pretrained(tmp_path)
    config = QuantizationConfig.model_validate(config_of(tmp_path)["quantization_config"])
    # mxfp4 experts have a group of their own, which differs only in its activations.
    scheme, *others = config.config_groups.values()
    assert all(other.weights == scheme.weights for other in others)
    compressor = BaseCompressor.get_value_from_registry(scheme.format)

    expected = {}
    for path, layer in model.named_modules():
        if isinstance(layer, gp.Linear):
            expected[path] = layer.unpack()["weight"].dequantize()
        elif isinstance(layer, gp.MoE):
            group = path.replace(".mlp.", ".block_sparse_moe.").removesuffix(".moe")
            for role, name in {"gate": "w1", "down": "w2", "up": "w3"}.items():
                for expert, weight in enumerate(layer.unpack()[role].dequantize()):
                    expected[f"{group}.{expert}.{name}"] = weight
    tensors = stored(tmp_path)
    assert len(expected) == sum(name.endswith(".weight_scale") for name in tensors)
    for path, weight in expected.items():
        own = {
            n.removeprefix(f"{path}."): t for n, t in tensors.items() if n.startswith(f"{path}.")
        }
        theirs = compressor.decompress(own, scheme)["weight"]
        # For NVFP4 it rounds both the scales and the result to bfloat16.
        torch.testing.assert_close(theirs.float(), weight, rtol=2**-7 * (format == "nvfp4"), atol=0)


@pytest.mark.full
@pytest.mark.parametrize("format", QUANTIZED)
@pytest.mark.parametrize("activations", ["a16", "auto"])
@pytest.mark.parametrize("head", [None, "fp8_channel"])
def test_stock_transformers_reads_the_same_model(format, activations, head, tmp_path):
    pytest.importorskip("compressed_tensors")
    # Small weights keep the model from amplifying the rounding of bfloat16.
    config = tiny("llama", **WHOLE_BLOCKS).config
    dense = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model = gp.hf.convert(
        dense, quantize=format, quantize_head=head, activations=activations, **ON_CPU
    )
    model.save_pretrained(tmp_path)
    stock, problems = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, output_loading_info=True
    )
    assert not any(problems.values())
    # It rounds the activations whenever the config allows, and in a way of its own.
    limit = 0.01 if activations == "a16" else 0.25 if "fp4" in format else 0.08
    assert error(logits(stock), logits(model).float()) < limit


# Scales that compressed-tensors has no shape for


def joined(format):
    """Return a `[96, 64]` weight of two parts, each with scales of its own."""
    parts = [gp.quantize(torch.randn(48, 64) * size, format) for size in (0.1, 0.3)]
    return gp.QuantizedWeight.cat(parts)


def test_fp8_with_several_tensor_scales_is_saved_by_row(tmp_path):
    model = converted("llama", "fp8_tensor")
    set_weight(model, UP, joined("fp8_tensor"))
    model.save_pretrained(tmp_path)
    loaded = load(tmp_path)
    assert loaded.get_submodule(UP).spec.format == "fp8_channel"
    assert torch.equal(logits(loaded), logits(model))


def test_row_scales_that_only_repeat_those_of_blocks_are_saved(tmp_path):
    model = converted("llama", "fp8_block")
    set_weight(model, UP, gp.quantize(torch.randn(96, 64), "fp8_block").with_row_scales())
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(load(tmp_path)), logits(model))


@pytest.mark.parametrize("format", ["nvfp4", "fp8_block"])
def test_other_scales_by_row_are_refused_and_nothing_is_written(format, tmp_path):
    model = converted("llama", format)
    model.save_pretrained(tmp_path / "old", max_shard_size="10KB")
    before = contents(tmp_path / "old")
    set_weight(model, "model.layers.1.mlp.up_proj", joined(format))
    for folder in (tmp_path / "old", tmp_path / "new" / "model"):
        with pytest.raises(ValueError, match=r"cannot save model\.layers\.1\.mlp\.up_proj: its"):
            model.save_pretrained(folder, max_shard_size="10KB")
    assert [path.name for path in tmp_path.iterdir()] == ["old"]
    assert contents(tmp_path / "old") == before


# Files and arguments


def test_shards_replace_an_earlier_checkpoint_and_leave_other_files(tmp_path):
    model = converted("llama", "mxfp4")
    model.save_pretrained(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{}")
    (tmp_path / "model.safetensors-00001-of-00001.safetensors").touch()
    (tmp_path / "Model.safetensors.index.json").touch()
    (tmp_path / "hf_quant_config.json").write_text('{"quant_algo": "FP8"}')
    model.save_pretrained(tmp_path, max_shard_size=30_000)

    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    shards = set(index["weight_map"].values())
    assert len(shards) > 1
    assert all(re.fullmatch(rf"model-\d{{5}}-of-{len(shards):05}\.safetensors", n) for n in shards)
    assert all(sum(t.nbytes for t in load_file(tmp_path / n).values()) <= 30_000 for n in shards)
    others = {"config.json", "generation_config.json", "tokenizer.json"}
    assert contents(tmp_path).keys() == shards | others | {"model.safetensors.index.json"}
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1

    loaded = load(tmp_path)
    # Its dense tensors may still be mapped from the files that it replaces.
    loaded.save_pretrained(tmp_path)
    assert contents(tmp_path).keys() == others | {"model.safetensors"}
    assert_same_model(loaded, model)
    assert_same_model(load(tmp_path), model)


def test_a_full_disk_leaves_the_earlier_checkpoint(tmp_path, monkeypatch):
    model = converted("llama", "mxfp4")
    model.save_pretrained(tmp_path)
    before = contents(tmp_path)

    def fail_at_second_shard(tensors, path, metadata):
        is_first = path.name.startswith("shard-0")
        save_file(tensors, path if is_first else tmp_path / "missing" / "file", metadata)

    monkeypatch.setattr(shard_writer, "save_file", fail_at_second_shard)
    with pytest.raises(OSError, match="cannot write the weights"):
        model.save_pretrained(tmp_path, max_shard_size="10KB")
    assert contents(tmp_path) == before


def test_transformers_arguments(tmp_path, monkeypatch):
    model = converted("llama", "mxfp4")
    model.save_pretrained(tmp_path, False)
    for arguments, message in [
        ({"max_shard_size": "big"}, "max_shard_size must be a size"),
        ({"variant": "../up"}, "variant must be a word"),
        ({"state_dict": converted("llama", "mxfp4").state_dict()}, "differs from the model's own"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.save_pretrained(tmp_path, **arguments)
    assert not contents(tmp_path)

    pushed = {}
    hub = SimpleNamespace(
        create_repo=lambda name, **_: SimpleNamespace(repo_id=name), upload_folder=pushed.update
    )
    monkeypatch.setattr("glowplug.hf.saving.HfApi", lambda token: hub)
    (tmp_path / "notes.txt").touch()
    model.save_pretrained(
        str(tmp_path), state_dict=model.state_dict(), variant="fp4", push_to_hub=True, repo_id="a/b"
    )
    assert "model.fp4.safetensors" in contents(tmp_path)
    assert (pushed["repo_id"], pushed["folder_path"]) == ("a/b", tmp_path)
    assert set(pushed["allow_patterns"]) == contents(tmp_path).keys() - {"notes.txt"}
    with pytest.raises(ValueError, match="is not a folder"):
        model.save_pretrained(tmp_path / "config.json")


@pytest.mark.full
def test_only_the_first_rank_writes(tmp_path, monkeypatch):
    model = converted("llama", "mxfp4")
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    for rank in (0, 1):
        monkeypatch.setattr(torch.distributed, "get_rank", lambda rank=rank: rank)
        model.save_pretrained(tmp_path / str(rank))
    assert [path.name for path in tmp_path.iterdir()] == ["0"]


@pytest.mark.full
def test_a_model_that_only_contains_one_of_ours_is_saved_as_a_checkpoint(tmp_path):
    outer = tiny("llama")
    gp.hf.convert(outer.model, quantize="mxfp8", **ON_CPU)
    outer.save_pretrained(tmp_path)
    assert torch.equal(logits(load(tmp_path)), logits(outer))


def test_a_model_without_weights_is_refused(tmp_path):
    tiny("llama").config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="it is on the meta device"):
        gp.hf.load(tmp_path, device="meta", quantize="mxfp4").save_pretrained(tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.full
def test_offloaded_and_compiled_blocks_are_saved_as_the_others(tmp_path):
    model = converted("llama", "nvfp4")
    model.save_pretrained(tmp_path / "plain")
    offloaded = gp.blocks.offload_blocks(copy.deepcopy(model), "cpu", pin_memory=False)
    logits(offloaded)
    offloaded.save_pretrained(tmp_path / "offloaded")
    model.model.layers[0] = torch.compile(model.model.layers[0])
    model.save_pretrained(tmp_path / "compiled")
    assert contents(tmp_path / "offloaded") == contents(tmp_path / "plain")
    assert contents(tmp_path / "compiled") == contents(tmp_path / "plain")


@pytest.mark.full
def test_modules_that_accelerate_has_offloaded_are_saved(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model = converted("llama", "nvfp4", changes={"tie_word_embeddings": False})
    model.save_pretrained(tmp_path / "plain")
    accelerate.cpu_offload(model.model.norm, torch.device("cpu"))
    accelerate.disk_offload(model.lm_head, tmp_path / "disk", torch.device("cpu"))
    assert model.lm_head.weight.is_meta
    model.save_pretrained(tmp_path / "offloaded")
    assert contents(tmp_path / "offloaded") == contents(tmp_path / "plain")


@pytest.mark.full
def test_a_model_that_was_converted_under_offload(tmp_path):
    pytest.importorskip("accelerate")
    tiny("llama").save_pretrained(tmp_path / "dense")
    load(tmp_path / "dense", quantize="mxfp4").save_pretrained(tmp_path / "expected")
    places = dict.fromkeys(["model.embed_tokens", "lm_head", "model.rotary_emb"], "cpu")
    places |= dict.fromkeys(["model.layers", "model.norm"], "disk")
    from_pretrained = transformers.AutoModelForCausalLM.from_pretrained
    offloaded = from_pretrained(tmp_path / "dense", device_map=places, offload_folder=tmp_path)
    gp.hf.convert(offloaded, quantize="mxfp4", backend="torch").save_pretrained(tmp_path / "first")
    assert contents(tmp_path / "first") == contents(tmp_path / "expected")


# Adapters


@pytest.mark.full
def test_under_peft_the_base_model_is_saved_under_its_own_names(tmp_path):
    peft = pytest.importorskip("peft")
    model = converted("llama", "mxfp4", changes={"tie_word_embeddings": False})
    model.save_pretrained(tmp_path / "before")
    config = peft.LoraConfig(
        target_modules=["q_proj", "up_proj"], modules_to_save=["lm_head"], init_lora_weights=False
    )
    adapted = peft.get_peft_model(model, config)
    with pytest.warns(UserWarning, match="without its adapters"):
        adapted.get_base_model().save_pretrained(tmp_path / "base")
    assert contents(tmp_path / "base") == contents(tmp_path / "before")

    adapted.save_pretrained(tmp_path / "adapter")
    again = peft.PeftModel.from_pretrained(load(tmp_path / "base"), tmp_path / "adapter")
    assert torch.equal(logits(again), logits(adapted))


@pytest.mark.full
def test_after_add_adapter_only_the_adapter_is_saved_as_in_transformers(tmp_path):
    peft = pytest.importorskip("peft")
    converted("llama", "mxfp4").save_pretrained(tmp_path / "base")
    model = load(tmp_path / "base")
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    assert all(".lora_" in name for name in stored(tmp_path / "adapter"))
    again = load(tmp_path / "base")
    again.load_adapter(str(tmp_path / "adapter"))
    assert torch.equal(logits(again), logits(model))
