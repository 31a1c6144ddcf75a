import json
import random

import pytest

import glowplug as gp
from glowplug.models import read_model
from glowplug.models.profiles import built_in_profiles
from tests.support import SHARED, needs_shared

LLAMA = {
    "model_type": "llama",
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "num_hidden_layers": 3,
    "vocab_size": 1001,
}
MOE = LLAMA | {
    "model_type": "qwen3_moe",
    "hidden_size": 512,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 256,
}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
FP4_GROUP = {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 4, "group_size": 16}}
CT = {"quant_method": "compressed-tensors", "config_groups": {"g": FP4_GROUP}}
PROFILE = 'version = 1\n[[blocks]]\ncount = 2\nlayers = [{ op = "gemm", n = 32, k = 64 }]\n'


@pytest.fixture
def read(tmp_path):
    def read_config(config, **settings):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return read_model(tmp_path, **settings)

    return read_config


def summary(model):
    return {str(group.spec): group.count for group in model.layers}


def test_a_dense_model(read):
    assert summary(read(LLAMA)) == {
        "gemm 576x576 bf16": 6,
        "gemm 192x576 bf16": 6,
        "attention 9/3x64": 3,
        "gemm 1536x576 bf16": 6,
        "gemm 576x1536 bf16": 3,
        "gemm 1001x576 bf16": 1,
    }


def test_fused_and_quantized(read):
    model = read(LLAMA, fuse_projections=True, quantize="fp8_block", dtype="fp16", page_size=16)
    specs = {group.names[0]: group.spec for group in model.layers}
    half = {"dtype": "float16"}
    assert specs["qkv_proj"] == gp.GemmSpec(960, 576, format="fp8_block", row_scales=True, **half)
    assert specs["gate_up_proj"] == gp.GemmSpec(3072, 576, format="fp8_block", **half)
    assert specs["self_attn"] == gp.AttentionSpec(9, 3, 64, page_size=16, **half)
    assert specs["lm_head"].format == "bf16"


def test_a_sharded_moe_model_with_one_dense_layer(read):
    model = read(MOE | {"mlp_only_layers": [0], "quantization_config": FP8}, tp=2)
    assert summary(model) == {
        "gemm 512x512 fp8_block": 6,
        "gemm 128x512 fp8_block": 6,
        "attention 4/1x128": 3,
        "gemm 768x512 fp8_block": 2,
        "gemm 512x768 fp8_block": 1,
        "gemm 4x512 bf16": 2,
        "moe 4x128x512 top-2 fp8_block": 2,
        "gemm 501x512 bf16": 1,
    }
    more = read(MOE | {"quantization_config": FP8}, tp=4)
    assert summary(more)["gemm 128x512 fp8_block"] == 6
    assert "cuts fp8_block's blocks" in more.unsupported["experts"]


@pytest.mark.parametrize(
    ("quantization", "plain"),
    [
        (FP8 | {"modules_to_not_convert": ["down_proj", "gate"]}, 3),
        (FP8 | {"modules_to_not_convert": ["model.layers.*.self_attn"]}, 12),
        (FP8 | {"ignored_layers": ["model.layers.1"]}, 7),
        ({"quant_algo": "NVFP4", "ignore": ["model.layers.0.self_attn*", "lm_head"]}, 4),
        (CT | {"ignore": ["re:.*[qk]_proj$", "lm_head", "model.layers.0.mlp"]}, 6),
    ],
)
def test_each_producers_ignore_list(read, quantization, plain):
    model = read(LLAMA | {"quantization_config": quantization})
    counts = [g.count for g in model.layers if getattr(g.spec, "format", None) == "bf16"]
    assert sum(counts) == plain + 1


@pytest.mark.parametrize(
    ("change", "name", "reason"),
    [
        ({"model_type": "mamba"}, "model", "mamba is not known"),
        ({"quantization_config": {"quant_method": "awq"}}, "q_proj", "awq"),
        ({"quantization_config": {"quant_method": "fp8"}}, "experts", "blocks of 128x128"),
        ({"quantization_config": CT | {"kv_cache_scheme": {"num_bits": 8}}}, "kv_cache", "KV"),
        ({"quantization_config": CT | {"ignore": ["re:.*experts.1"]}}, "experts", "same format"),
        ({"use_sliding_window": True, "sliding_window": 8}, "self_attn", "sliding"),
        ({"hidden_act": "gelu"}, "experts", "gelu"),
    ],
)
def test_what_is_not_covered_is_listed(read, change, name, reason):
    assert reason in read(MOE | change).unsupported[name]


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        ({"hidden_size": None}, {}, "lacks hidden_size"),
        ({"hidden_size": "big"}, {}, "hidden_size must be an integer, got 'big'"),
        ({"num_hidden_layers": 10**9}, {}, "between 1 and 1024"),
        ({"num_key_value_heads": 2}, {}, "multiple of num_kv_heads"),
        ({"model_type": None}, {}, "no model_type"),
        ({"quantization_config": CT | {"ignore": ["re:(.*)*x"]}}, {}, "repeats a repetition"),
        ({"quantization_config": FP8}, {"quantize": "nvfp4"}, "already fp8_block"),
        ({}, {"tp": 2}, "tp=2"),
    ],
)
def test_bad_configs_name_the_cause(read, change, settings, message):
    with pytest.raises(ValueError, match=message):
        read(LLAMA | change, **settings)


def test_any_value_anywhere_gives_specs_or_a_value_error(read):
    generator = random.Random(0)
    junk = [None, -1, 0, 3, 1.5, True, "", "x", [], [1], [[]], {}, {"a": 1}, 10**30]
    outcomes = set()
    for _ in range(400):
        config = json.loads(json.dumps(MOE | {"quantization_config": generator.choice([CT, FP8])}))
        table = config
        while (
            isinstance(table[key := generator.choice(list(table))], dict)
            and generator.random() < 0.9
        ):
            table = table[key]
        table[key] = generator.choice(junk)
        try:
            outcomes.add(bool(read(config).layers))
        except ValueError:
            outcomes.add("refused")
    assert {True, "refused"} <= outcomes


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(read, tmp_path, encoding):
    (tmp_path / "win").mkdir()
    text = json.dumps(LLAMA, indent=1)
    (tmp_path / "win/Config.JSON").write_text(text, encoding=encoding, newline="\r\n")
    assert read_model(tmp_path / "win").layers == read(LLAMA).layers
    (tmp_path / "mine.TOML").write_text(PROFILE, encoding=encoding, newline="\r\n")
    assert summary(read_model(tmp_path / "mine.TOML")) == {"gemm 32x64 bf16": 2}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", "{", "not valid JSON"),
        ("a.json", "[]", "expected a JSON object"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.json", " " * (2**24 + 1), "larger than the limit of 16 MiB"),
        (
            "a.toml",
            PROFILE.replace("version = 1", "version = 2"),
            "version 2; this release reads 1",
        ),
        ("a.toml", PROFILE.replace("n = 32", "m = 32"), "unknown key 'm'"),
        ("a.toml", PROFILE.replace("n = 32,", ""), "gemm lacks n"),
        ("a.toml", PROFILE + "[limits]\nmax_tokens = 0", "max_tokens must be between"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_files_name_the_file_and_the_cause(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read_model(tmp_path / name)


def test_arguments_override_a_profiles_settings(tmp_path):
    path = tmp_path / "a.toml"
    path.write_text(PROFILE + '[settings]\nquantize = "nvfp4"\n[limits]\nmax_tokens = 9')
    assert read_model(path).layers[0].spec.format == "nvfp4"
    assert read_model(path, quantize="bf16").layers[0].spec.format == "bf16"
    assert read_model(path).limits.max_tokens == 9


@needs_shared
@pytest.mark.parametrize("settings", [{}, {"tp": 2, "fuse_projections": True}, {"tp": 8}])
def test_built_in_profiles_equal_the_published_configs(settings):
    configs = {"qwen3-30b-a3b-fp8": "Qwen3-30B-A3B-FP8", "llama-3.1-8b": "Meta-Llama-3.1-8B"}
    assert configs.keys() == built_in_profiles().keys()
    for profile, config in configs.items():
        published = read_model(SHARED / "configs" / config, **settings)
        assert read_model(profile, **settings).layers == published.layers


@needs_shared
@pytest.mark.parametrize(
    ("folder", "form", "calibrated"),
    [
        ("configs/Qwen3-30B-A3B-NVFP4", "nvfp4", True),
        ("configs/Qwen3-32B-FP8", "fp8_block", False),
        ("checkpoints/ct_nvfp4_qwen3moe", "nvfp4", True),
        ("checkpoints/ct_fp8_block_qwen3moe", "fp8_block", False),
        ("checkpoints/modelopt_nvfp4_llama", "nvfp4", True),
    ],
)
def test_formats_of_real_exports(folder, form, calibrated):
    for group in read_model(SHARED / folder).layers:
        if group.spec.op != "attention":
            plain = group.names[0] in ("router", "lm_head")
            expected = ("bf16", False) if plain else (form, calibrated)
            assert (group.spec.format, group.spec.calibrated) == expected
