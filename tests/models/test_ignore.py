"""The settings `ignore` and `method`, in configs, profiles, flags and keywords."""

import json

import pytest

import glowplug as gp
from glowplug.models import Settings, read_model
from glowplug.models.memory import step_bytes
from glowplug.models.profiles import built_in_profiles

LLAMA = {
    "model_type": "llama",
    "vocab_size": 96,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
MIXTRAL = LLAMA | {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
PROFILE = """
version = {version}
[settings]
{settings}
[[blocks]]
count = 2
layers = [
  {{ op = "gemm", name = "up_proj", n = 256, k = 128 }},
  {{ op = "gemm", name = "down_proj", n = 128, k = 256 {more} }},
]
"""


@pytest.fixture
def config(tmp_path):
    def write(values):
        (tmp_path / "config.json").write_text(json.dumps(values))
        return tmp_path

    return write


@pytest.fixture
def profile(tmp_path):
    def write(settings="", version=2, more=""):
        path = tmp_path / "model.toml"
        path.write_text(PROFILE.format(version=version, settings=settings, more=more))
        return path

    return write


def counts(groups):
    return {group.names: group.count for group in groups}


def test_an_ignored_layer_has_no_spec_and_unfuses_only_its_block(config):
    model = read_model(config(LLAMA), quantize="nvfp4", ignore=["*.1.mlp.down_proj"])
    assert counts(model.layers)["down_proj",] == 2
    assert [(group.spec, group.count) for group in model.ignored] == [(gp.GemmSpec(128, 192), 1)]
    assert [group.count for group in model.blocks] == [2]
    assert model.unfused == {"down_proj: the setting ignore names it": 1}
    assert not model.unsupported


def test_ignored_weights_count_as_dense(config):
    quantized = read_model(config(LLAMA), quantize="fp8_channel")
    mixed = read_model(config(LLAMA), quantize="fp8_channel", ignore="*.0.mlp.down_proj")
    layer_bytes = [step_bytes(model, 1).weights - model.norm_bytes for model in (quantized, mixed)]
    assert layer_bytes[1] - layer_bytes[0] == 128 * 192 * 2 - (128 * 192 + 128 * 4)


def test_attention_stays_paged_unless_all_of_it_is_named(config):
    one = read_model(config(LLAMA), ignore=["model.layers.0"])
    every = read_model(config(LLAMA), ignore=["*.self_attn"])
    assert counts(one.layers)["self_attn",] == 3
    assert ("self_attn",) not in counts(every.layers)
    assert (len(one.blocks), every.blocks) == (1, ())


def test_patterns_see_transformers_names_and_routers_change_nothing(config):
    plain = read_model(config(MIXTRAL), quantize="mxfp4")
    assert read_model(config(MIXTRAL), quantize="mxfp4", ignore=["*.mlp.gate"]) == plain
    model = read_model(config(MIXTRAL), quantize="mxfp4", ignore=["*.2.mlp.experts"])
    assert counts(model.ignored) == {("experts",): 1}
    with pytest.warns(UserWarning, match=r"'\*\.block_sparse_moe' matches none"):
        assert read_model(config(MIXTRAL), quantize="mxfp4", ignore=["*.block_sparse_moe"]) == plain


def test_an_ignored_head_is_not_quantized(config):
    model = read_model(config(LLAMA), quantize_head="nvfp4", ignore=["lm_head"])
    assert model == read_model(config(LLAMA))


def test_a_layer_that_is_stored_quantized_counts_as_dense_if_it_is_ignored(config):
    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": "dynamic"}
    folder = config(LLAMA | {"quantization_config": fp8})
    model = read_model(folder, ignore=["*.mlp"])
    assert model.ignored == read_model(config(LLAMA), ignore=["*.mlp"]).ignored != ()


def test_an_ignored_router_is_dense_so_its_block_can_be_fused(config):
    weights = {"num_bits": 8, "type": "float", "strategy": "channel"}
    targets = ["Linear", *(f"model.layers.{index}.mlp.gate" for index in range(3))]
    groups = {"all": {"targets": targets, "weights": weights}}
    stored = {"quant_method": "compressed-tensors", "config_groups": groups}
    folder = config(MIXTRAL | {"quantization_config": stored})
    assert not read_model(folder).blocks
    assert [group.count for group in read_model(folder, ignore=["*.gate"]).blocks] == [3]


def test_a_wrapped_decoders_layer_is_ignored_only_wherever_it_may_be(config):
    folder = config({"model_type": "llava", "text_config": LLAMA})
    assert not read_model(folder, ignore=["model.language_model.layers.0"]).ignored
    assert counts(read_model(folder, ignore=["*.0.mlp.down_proj"]).ignored) == {("down_proj",): 1}


@pytest.mark.parametrize("version", [1, 2])
def test_a_profile_takes_both_settings_and_flags_replace_them(profile, version):
    path = profile('quantize = "nvfp4"\nmethod = "Search"\nignore = ["*.down_proj"]', version)
    assert counts(read_model(path).ignored) == {("down_proj",): 2}
    assert counts(read_model(path, ignore=["up_proj"]).ignored) == {("up_proj",): 2}
    assert read_model(path, ignore=[]).ignored == ()


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"settings": 'method = "best"'}, "unknown method 'best'"),
        ({"settings": "ignore = [3]"}, "ignore must hold strings"),
        ({"settings": 'ignore = [""]'}, "empty pattern"),
        ({"settings": f"ignore = {['x'] * 1025}"}, "limit of 1024 patterns"),
        ({"more": ', settings = { ignore = ["*"] }'}, "ignore belongs in the model's"),
    ],
)
def test_a_bad_setting_in_a_profile_is_named(profile, parts, message):
    with pytest.raises(ValueError, match=f"model.toml.*{message}"):
        read_model(profile(**parts))


def test_the_method_is_checked_and_changes_no_binary(profile):
    assert Settings(method="SEARCH").method == "search"
    options = {"quantize": "nvfp4", "target": "sm90", "dry_run": True, "max_tokens": 4}
    reports = [gp.warm_up(profile(), method=method, **options) for method in ("max", "search")]
    by_max, by_search = ([unit.binaries for unit in report.units] for report in reports)
    assert by_max == by_search != []
    with pytest.raises(ValueError, match="unknown method 'gptq'"):
        gp.warm_up(profile(), method="gptq", **options)
    with pytest.raises(ValueError, match="ignore names all of its layers"):
        gp.warm_up(profile(), ignore="*", **options)


def test_the_flags(glowplug, config):
    flags = "--quantize", "nvfp4", "--method", "search", "--target", "sm90", "--no-fuse"
    patterns = "--ignore", "*.0.mlp", "--ignore", "*.o_proj"
    status, out, _ = glowplug("explain", config(LLAMA), *flags, *patterns, "--json")
    ignored = {tuple(group["names"]): group["count"] for group in json.loads(out)["ignored"]}
    assert status == 0
    assert ignored == {("o_proj",): 3, ("gate_proj", "up_proj"): 2, ("down_proj",): 1}

    status, _, errors = glowplug("warmup", config(LLAMA), "--method", "best")
    assert (status, "unknown method 'best'" in errors) == (2, True)


def test_a_built_in_profile_takes_patterns_for_the_ends_of_paths():
    model = read_model(built_in_profiles()["llama-3.1-8b"], ignore=["*.down_proj"])
    assert (counts(model.ignored), model.blocks) == ({("down_proj",): 32}, ())
