import json
import random
import time
from collections import Counter

import pytest
import torch

import glowplug as gp
from glowplug.models import read_model
from glowplug.models.families import FAMILIES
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
MIXED = {
    "quant_algo": "MIXED_PRECISION",
    "kv_cache_quant_algo": "FP8",
    "quantized_layers": {
        "model.layers.0.mlp.experts": {"quant_algo": "FP8"},
        "model.layers.1.mlp.experts": {"quant_algo": "W4A16_NVFP4", "group_size": 16},
        "model.layers.2.self_attn.o_proj": {"quant_algo": "MXFP8"},
        "lm_head": {"quant_algo": "NVFP4"},
    },
}
SHARED_EXPERTS = MOE | {"model_type": "glm4_moe", "first_k_dense_replace": 0}
PROFILE = 'version = 1\n[[blocks]]\ncount = 2\nlayers = [{ op = "gemm", n = 32, k = 64 }]\n'
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
PUBLISHED = {
    "gemma-2-9b": "gemma-2-9b",
    "gpt-oss-20b": "gpt-oss-20b",
    "llama-3.1-8b": "Meta-Llama-3.1-8B",
    "llama-3.1-70b-fp8": "Llama-3.1-70B-Instruct-FP8",
    "qwen3-30b-a3b-fp8": "Qwen3-30B-A3B-FP8",
    "qwen3-30b-a3b-nvfp4": "Qwen3-30B-A3B-NVFP4",
    "qwen3-32b-fp8": "Qwen3-32B-FP8",
}


@pytest.fixture
def read(tmp_path):
    def read_config(config, **settings):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return read_model(tmp_path, **settings)

    return read_config


def targeting(*targets, **more):
    return CT | {"config_groups": {"g": FP4_GROUP | {"targets": targets}}, **more}


def summary(model):
    return {str(group.spec): group.count for group in model.layers}


def by_name(model):
    return {name: group.spec for group in model.layers for name in group.names}


def formats(model):
    """How many layers of each op are in each quantized format."""
    found = Counter()
    for group in model.layers:
        if getattr(group.spec, "format", "bf16") != "bf16":
            found[f"{group.spec.op} {group.spec.format}"] += group.count
    return found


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
    assert by_name(more)["experts"].global_experts == 4
    sliced = read(MOE | {"quantization_config": FP8}, tp=4, expert_parallel=False)
    assert "cuts fp8_block's blocks" in sliced.unsupported["experts"]


@pytest.mark.parametrize(
    ("quantization", "plain"),
    [
        (FP8 | {"modules_to_not_convert": ["down_proj", "gate"]}, 3),
        (FP8 | {"modules_to_not_convert": ["model.layers.*.self_attn"]}, 12),
        (FP8 | {"ignored_layers": ["model.layers.1"]}, 7),
        ({"quant_algo": "NVFP4", "ignore": ["model.layers.0.self_attn*", "lm_head"]}, 4),
        (FP8 | {"modules_to_not_convert": ["*.mlp.up_proj", "model.layers.[01].mlp.gate"]}, 3),
        (FP8 | {"ignored_layers": ["re:.*lm_head", "proj"]}, 0),
        (FP8 | {"modules_to_not_convert": ["self_attn", "layers.0.mlp", "model.norm"]}, 0),
        (FP8 | {"modules_to_not_convert": [".*self_attn", "mlp.up_proj"]}, 15),
        ({"quant_algo": "FP8", "exclude_modules": ["*lm_head", "model.layers.?.mlp"]}, 9),
        ({"quant_algo": "FP8", "exclude_modules": ["lm_head", "model.layers.0.mlp.gate"]}, 0),
        (CT | {"ignore": ["re:(?!.*mlp)", "re:mlp"]}, 12),
        (CT | {"ignore": ["re:(.*)*x", "re:(.|.)*(.*)+!", "lm_head"]}, 0),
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
        ({"model_type": "python"}, "model", "python is not known"),
        ({"quantization_config": {"quant_method": "awq"}}, "q_proj", "awq"),
        ({"quantization_config": FP8 | {"weight_block_size": [64, 64]}}, "experts", "128x128"),
        ({"quantization_config": {"bits": 4}}, "o_proj", "lacks quant_method"),
        ({"quantization_config": {"quant_algo": "W4A8_AWQ"}}, "o_proj", "W4A8_AWQ"),
        ({"quantization_config": CT | {"transform_config": {"r": 1}}}, "router", "rotated"),
        ({"quantization_config": CT | {"kv_cache_scheme": {"num_bits": 4}}}, "kv_cache", "4-bit"),
        ({"quantization_config": CT | {"ignore": ["re:.*experts.1"]}}, "experts", "same format"),
        ({"layer_types": ["full_attention"] * 2 + ["new"]}, "self_attn", "in 1 of the 3 blocks"),
        ({"is_causal": False}, "self_attn", "not causal"),
        ({"hidden_act": "mish"}, "experts", "mish"),
        ({"per_layer_config": {"1": {"skip": ["mlp"]}}}, "block", "skip"),
        ({"architectures": ["Qwen3MoeForSequenceClassification"]}, "head", "language model"),
        ({"architectures": ["Qwen3MoeForCausalLMEagle3"]}, "model", "ForCausalLMEagle3 is not"),
        ({"architectures": ["Eagle3Qwen3MoeForCausalLM"]}, "model", "Eagle3Qwen3MoeFor"),
        ({"architectures": ["Qwen3MoeBidirectionalModel"]}, "model", "BidirectionalModel is not"),
        ({"draft_vocab_size": 100}, "model", "draft model"),
        ({"quantization": {"group_size": 64, "bits": 4}}, "o_proj", "mlx is not supported"),
        ({"quantization": "int4"}, "experts", "int4 is not supported"),
        ({"quantization_config": targeting("re:decoder.h")}, "quantization", "model.layers.0."),
        ({"quantization_config": targeting("Conv1D")}, "quantization", "none of the modules"),
    ],
)
def test_what_is_not_covered_is_listed(read, change, name, reason):
    assert reason in read(MOE | change).unsupported[name]


@pytest.mark.filterwarnings("error::glowplug.errors.UnsupportedWarning")
def test_towers_and_extra_prediction_blocks_are_not_missing(read, glowplug, tmp_path):
    model = read(MOE | {"audio_config": {"depth": 1}, "num_nextn_predict_layers": 1})
    assert (model.unsupported, list(model.kept)) == ({}, ["audio", "mtp"])
    gp.warm_up(model, target="sm90", dry_run=True)
    assert "kept: audio: " in glowplug("explain", tmp_path)[1]
    result = json.loads(glowplug("explain", tmp_path, "--json")[1])
    assert [entry["name"] for entry in result["kept"]] == ["audio", "mtp"]


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        ({"hidden_size": None}, {}, "lacks hidden_size"),
        ({"hidden_size": "big"}, {}, "hidden_size must be an integer, got 'big'"),
        ({"num_hidden_layers": 10**9}, {}, "between 1 and 1024"),
        ({"num_key_value_heads": 2}, {}, "multiple of num_kv_heads"),
        ({"model_type": None}, {}, "no model_type"),
        ({"hidden_size": 10**9}, {}, "hidden_size must be between 1 and 4194304"),
        (MOE | {"num_local_experts": 10**5}, {}, "limit of 65536 experts"),
        (MOE | {"num_experts_per_tok": 5}, {}, "5 experts, of only 4"),
        ({"model_type": "gemma2", "layer_types": ["full_attention"]}, {}, "fewer than"),
        ({"model_type": "gemma2", "query_pre_attn_scalar": 10**400}, {}, "too large"),
        ({"quantization_config": CT | {"ignore": ["re:(x"]}}, {}, "cannot use the pattern"),
        ({"quantization_config": {"quant_method": "modelopt"}}, {}, "lacks quant_algo"),
        ({"quantization_config": FP8}, {"quantize": "nvfp4"}, "already fp8_block"),
        ({}, {"tp": 2}, "tp=2"),
    ],
)
def test_bad_configs_name_the_cause(read, change, settings, message):
    with pytest.raises(ValueError, match=f"config.json: .*{message}"):
        read(LLAMA | change, **settings)


def test_any_value_anywhere_gives_specs_or_a_value_error(read):
    generator = random.Random(0)
    junk = [None, -1, 0, 3, 1.5, True, "", "x", [], [1], [[]], {}, {"a": 1}, 10**30]
    outcomes = set()
    for _ in range(800):
        config = MOE | {"model_type": generator.choice(list(FAMILIES)), "layer_types": None}
        config |= {"quantization_config": generator.choice([CT, FP8, MIXED]), "sliding_window": 9}
        config = json.loads(
            json.dumps(config if generator.random() < 0.5 else {"text_config": config})
        )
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
        ("a.json", "", "not valid JSON"),
        ("a.json", LFS_POINTER, "Git LFS pointer"),
        ("a.toml", LFS_POINTER, "Git LFS pointer"),
        ("a.toml", PROFILE[:-9], "not valid TOML"),
        ("a.toml", PROFILE.replace("32", "2000000000"), "n is above the limit"),
        ("a.toml", PROFILE.replace("64", '64, format = "fp7"'), "unknown format 'fp7'"),
        ("a.json", "[]", "expected a JSON object"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.json", " " * (2**24 + 1), "larger than the limit of 16 MiB"),
        (
            "a.toml",
            PROFILE.replace("version = 1", "version = 3"),
            "version 3; this release reads 1 and 2",
        ),
        ("a.toml", PROFILE.replace("n = 32", "m = 32"), "unknown field `m`"),
        ("a.toml", PROFILE.replace("n = 32,", ""), "gemm: .*missing required field `n`"),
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


def test_letter_case_does_not_matter(read, tmp_path):
    shouted = MOE | {"model_type": "Qwen3_MoE", "hidden_act": "SiLU"}
    weights = {"type": "FLOAT", "num_bits": 4, "group_size": 16, "strategy": "Tensor_Group"}
    group = FP4_GROUP | {"weights": weights}
    for clean, other in (
        (FP8, FP8 | {"quant_method": "FP8"}),
        ({"quant_algo": "NVFP4"}, {"quant_algo": "nvfp4"}),
        (CT, {"quant_method": "Compressed-Tensors", "config_groups": {"g": group}}),
    ):
        expected = read(MOE | {"quantization_config": clean}).layers
        assert read(shouted | {"quantization_config": other}).layers == expected
    layer = '"GEMM", format = "NVFP4", shard = "N"'
    settings = '[settings]\nquantize = "NvFp4"\nactivations = "A16"\ntp = 2'
    (tmp_path / "a.toml").write_text(PROFILE.replace('"gemm"', layer) + settings)
    (group,) = read_model(tmp_path / "a.toml").layers
    assert group.spec == gp.GemmSpec(16, 64, format="nvfp4", activations="a16")


def test_mixed_precision_from_the_side_file(read, tmp_path):
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": MIXED}))
    model = read(MOE | {"quantization_config": {"quant_algo": "NVFP4"}})
    assert formats(model) == dict.fromkeys(
        ("moe fp8_tensor", "moe nvfp4", "gemm mxfp8", "gemm nvfp4"), 1
    )
    experts = [group.spec for group in model.layers if group.spec.op == "moe"]
    assert [(s.calibrated, s.mixed_scales, s.weight_only) for s in experts] == [
        (True, True, False),
        (False, False, True),
        (False, False, False),
    ]
    assert by_name(model)["self_attn"].kv_dtype == torch.float8_e4m3fn
    assert by_name(read(MOE, kv_dtype="bf16"))["self_attn"].kv_dtype == torch.bfloat16


@pytest.mark.parametrize("text", ["{}", '{"quantization": {}}', '{"quant', LFS_POINTER])
def test_a_bad_side_file_is_named(read, tmp_path, text):
    (tmp_path / "hf_quant_config.json").write_text(text)
    with pytest.raises(ValueError, match=r"hf_quant_config\.json: "):
        read(LLAMA)


def test_a_name_outranks_a_regex_and_that_a_class(read):
    def group(target, **weights):
        return {"targets": [target], "weights": {"type": "float", "num_bits": 8, **weights}}

    groups = {
        "class": group("Linear", strategy="channel"),
        "regex": group("re:.*mlp", strategy="group", group_size=32),
        "name": group("model.layers.0.mlp.up_proj", strategy="block", block_structure="128x128"),
    }
    model = read(LLAMA | {"quantization_config": CT | {"config_groups": groups}})
    assert formats(model) == {"gemm fp8_channel": 13, "gemm mxfp8": 8, "gemm fp8_block": 1}


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("llama", "LLaMAForCausalLM"),
        ("llama", "FSDPLlamaForCausalLM"),
        ("qwen2_5_vl", "Qwen2_5_VLForConditionalGeneration"),
        ("gemma3_text", "Gemma3TextModel"),
        ("ministral", "MistralForCausalLM"),
    ],
)
def test_a_familys_own_classes_are_read_in_any_wrapper(read, kind, name):
    text = LLAMA | {"model_type": kind, "architectures": [name]}
    assert read(text).unsupported == {}
    assert read({"architectures": ["InternVLChatModel"], "llm_config": text}).unsupported == {}


ROOTS = [
    "language_model.model",
    "model.language_model",
    "model",
    "language_model",
    "model.text_model",
    "thinker.model",
]
BESIDE = [
    f"{parent}.layers.{index}.mlp.up_proj"
    for parent in ("model.vision_model.encoder", "audio_tower", "mtp", "talker.model")
    for index in range(3)
]


@pytest.mark.parametrize("root", ROOTS)
def test_a_wrapped_decoder_goes_by_the_names_that_its_export_uses(read, root):
    def quantized(quantization):
        config = {"model_type": "llava", "text_config": LLAMA, "quantization_config": quantization}
        return formats(read(config))["gemm nvfp4"]

    escaped = root.replace(".", r"\.")
    assert quantized(CT | {"ignore": [*BESIDE, f"{root}.layers.0.mlp.up_proj", "lm_head"]}) == 20
    assert quantized(CT | {"ignore": [*BESIDE, "re:.*lm_head"]}) == 21
    for start in "", "^", ".*", "(?!.*vision)":
        assert quantized(targeting(rf"re:{start}{escaped}\.layers\.\d+\.mlp")) == 9
    for head in "lm_head", "language_model.lm_head", "thinker.lm_head":
        skipped = [head, *(f"{root}.layers.{index}.self_attn*" for index in range(3))]
        assert quantized({"quant_algo": "NVFP4", "exclude_modules": skipped}) == 9


@pytest.mark.parametrize(
    "ignored", ["re:.*shared_experts.gate_up_proj", "mtp.layers.0.mlp.experts.gate_up_proj"]
)
def test_other_modules_names_do_not_rename_the_experts(read, ignored):
    quantization = targeting(r"re:.*mlp\.experts\.\d+\.(gate|up|down)_proj", ignore=[ignored])
    assert formats(read(SHARED_EXPERTS | {"quantization_config": quantization})) == {"moe nvfp4": 3}


@pytest.mark.parametrize(
    ("kind", "name"),
    [("qwen3_moe", "Qwen3MoeExperts"), ("granitemoe", "GraniteMoeParallelExperts")],
)
def test_classes_as_targets_and_in_the_ignore_list(read, kind, name):
    def quantized(*targets, ignore):
        quantization = targeting(*targets, ignore=["lm_head", *ignore])
        return formats(read(MOE | {"model_type": kind, "quantization_config": quantization}))

    assert quantized(name, ignore=[]) == {"moe nvfp4": 3}
    assert quantized("Linear", ignore=[name]) == {"gemm nvfp4": 12}
    assert quantized("re:.*", name, ignore=["Linear"]) == {"moe nvfp4": 3}


def test_expert_dtype_beside_the_quantization_config(read):
    model = read(MOE | {"expert_dtype": "fp4", "quantization_config": FP8})
    assert formats(model) == {"moe mxfp4": 3, "gemm fp8_block": 12}


@pytest.mark.parametrize(
    ("ignored", "quantized"),
    [
        ("re:.*gate", 3),
        ("re:.*layers.0.block_sparse_moe", 2),
        ("model.layers.0.mlp.experts", 2),
        (r"re:.*\.[01]\.mlp\.experts\.(gate_up|down)_proj|.*experts.gate_up_proj_bias", 1),
    ],
)
def test_mixtrals_experts_by_their_old_and_new_names(read, ignored, quantized):
    config = MOE | {"model_type": "mixtral", "quantization_config": CT | {"ignore": [ignored]}}
    assert formats(read(config))["moe nvfp4"] == quantized


def test_fused_fp8_tensors_have_mixed_scales_unless_stored_joined(read):
    static = {"quantization_config": {"quant_method": "fp8", "activation_scheme": "static"}}
    spec = gp.GemmSpec(960, 576, format="fp8_tensor", calibrated=True)
    assert by_name(read(LLAMA | static | {"model_type": "phi3"}))["qkv_proj"] == spec
    assert by_name(read(LLAMA | static, fuse_projections=True))["qkv_proj"].mixed_scales


def test_ranks_beyond_the_kv_heads_hold_copies(read):
    sizes = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64}
    for family in "llama", "phi3":
        specs = by_name(read(LLAMA | sizes | {"model_type": family}, tp=4, fuse_projections=True))
        assert (specs["qkv_proj"].n, specs["gate_up_proj"].n) == ((2 + 1 + 1) * 64, 768)
        assert specs["self_attn"] == gp.AttentionSpec(2, 1, 64)


def test_nemotrons_ungated_experts(read):
    sizes = {"moe_shared_expert_intermediate_size": 64, "hybrid_override_pattern": "E*"}
    quantization = {"quant_algo": "FP8", "ignore": ["backbone.layers.1.mixer*", "lm_head"]}
    model = read(MOE | sizes | {"model_type": "nemotron_h", "quantization_config": quantization})
    assert formats(model) == {"moe fp8_tensor": 1, "gemm fp8_tensor": 2}
    experts = gp.MoeSpec(4, 512, 256, 2, "relu2", format="fp8_tensor", calibrated=True)
    assert by_name(model)["experts"] == experts


def test_expert_parallelism_keeps_experts_whole(read):
    experts = by_name(read(MOE, tp=2, expert_parallel=True))["experts"]
    assert experts == gp.MoeSpec(2, 512, 256, 2, global_experts=4)


@pytest.mark.parametrize("root", ["model.language_model", "*"])
def test_many_experts_and_many_patterns_are_read_quickly(read, root):
    parts = "linear_attn", "self_attn", "mlp.shared_expert"
    skipped = [f"{root}.layers.{i}.{part}*" for i in range(120) for part in parts]
    large = MOE | {"num_hidden_layers": 120, "num_local_experts": 512}
    quantization = {"quant_algo": "NVFP4", "ignore": skipped}
    start = time.process_time()
    model = read({"text_config": large, "quantization_config": quantization})
    assert formats(model) == {"moe nvfp4": 120, "gemm nvfp4": 1}
    assert time.process_time() - start < 10


def test_every_built_in_profile_reads_whole():
    assert built_in_profiles().keys() == PUBLISHED.keys()
    for name in PUBLISHED:
        model = read_model(name)
        assert ("lm_head" in by_name(model), model.unsupported) == (True, {})


@needs_shared
@pytest.mark.parametrize("settings", [{}, {"tp": 2, "fuse_projections": True}, {"tp": 8}])
@pytest.mark.parametrize("profile", PUBLISHED)
def test_built_in_profiles_equal_the_published_configs(profile, settings):
    published = read_model(SHARED / "configs" / PUBLISHED[profile], **settings)
    model = read_model(profile, **settings)
    assert (set(model.layers), model.unsupported) == (set(published.layers), published.unsupported)


MLP = {"gate_proj", "up_proj", "down_proj"}
EXPECTED = {
    "DeepSeek-V3": ({"gemm fp8_block": 61 * 7, "moe fp8_block": 58}, set()),
    "DeepSeek-V4-Flash-NVFP4-FP8": (
        {"gemm fp8_block": 43 * 4, "gemm nvfp4": 43 * 3, "moe nvfp4": 43},
        {"self_attn", "compressor", "o_a_proj", "hyper_connections"},
    ),
    "Gemma-4-31B-IT-NVFP4": ({"gemm nvfp4": 60 * 3}, set()),
    "Llama-2-7B-AWQ": ({"gemm int4": 32 * 7}, set()),
    "Llama-3.1-70B-Instruct-FP8": ({"gemm fp8_tensor": 80 * 7}, set()),
    "Llama-3.1-8B-Instruct-FP8-dynamic": ({"gemm fp8_channel": 32 * 7}, set()),
    "Qwen3-30B-A3B-FP8": ({"gemm fp8_block": 48 * 4, "moe fp8_block": 48}, set()),
    "Qwen3-30B-A3B-NVFP4": ({"gemm nvfp4": 48 * 4, "moe nvfp4": 48}, set()),
    "Qwen3-32B-FP8": ({"gemm fp8_block": 64 * 7}, set()),
    "Qwen3.6-35B-A3B-NVFP4": (
        {"gemm fp8_tensor": 30 * 3 + 10 * 4, "gemm nvfp4": 40 * 3 + 1, "moe nvfp4": 40},
        set(),
    ),
    "gpt-oss-20b": ({"moe mxfp4": 24}, set()),
}


@needs_shared
@pytest.mark.parametrize("folder", sorted((SHARED / "configs").glob("*/")), ids=lambda p: p.name)
def test_explain_on_published_configs(glowplug, folder):
    status, out, err = glowplug("explain", folder, "--target", "sm120", "--json")
    if not (folder / "config.json").exists():
        assert (status, out) == (2, "")
        assert "config.json: no such file; hf_quant_config.json alone" in err
        return
    result, model = json.loads(out), read_model(folder)
    left_out = {entry["name"] for entry in result["unsupported"]}
    assert (formats(model), left_out) == EXPECTED.get(folder.name, ({}, set()))
    assert [layer["spec"] for layer in result["layers"]] == [g.spec.to_dict() for g in model.layers]
    assert all(layer["backend"] for layer in result["layers"])
    caches = {layer["spec"].get("kv_dtype") for layer in result["layers"]}
    assert ("float8_e4m3fn" in caches) == (folder / "hf_quant_config.json").exists()
