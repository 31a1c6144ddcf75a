"""The blocks that configs and profiles give, and the settings `fuse`, `quantize_head` and `pdl`."""

import json
import tomllib
from dataclasses import replace

import pytest

import glowplug as gp
from glowplug.models import Settings, read_model
from glowplug.models.profiles import built_in_profiles, write_profile
from glowplug.ops.block import BlockFeatures
from glowplug.ops.limits import Limits
from tests.models.test_models import CT, LLAMA, MIXED, MOE, PUBLISHED
from tests.support import SHARED, needs_shared

LLAMA_PROFILE = built_in_profiles()["llama-3.1-8b"].read_text()
FEATURES = "features = { norm_eps = 1e-5 }\n"


@pytest.fixture
def read(tmp_path):
    def read_either(model, **settings):
        path = tmp_path / ("a.toml" if isinstance(model, str) else "config.json")
        path.write_text(model if isinstance(model, str) else json.dumps(model))
        return read_model(path, **settings)

    return read_either


def head_of(model):
    (spec,) = [group.spec for group in model.layers if "lm_head" in group.names]
    return spec


def test_a_block_has_its_layers_as_the_settings_leave_them(read):
    (group,) = read(LLAMA, quantize="mxfp8", tp=3, fuse_projections=True, kv_dtype="fp8").blocks
    assert group.count == 3
    assert group.spec.layers == (
        gp.GemmSpec(192 + 64 + 64, 576, format="mxfp8"),
        gp.AttentionSpec(3, 1, 64, kv_dtype="fp8"),
        gp.GemmSpec(576, 192, format="mxfp8"),
        gp.GemmSpec(2 * 512, 576, format="mxfp8"),
        gp.GemmSpec(576, 512, format="mxfp8"),
    )


def test_dense_and_sparse_blocks_have_equal_features(read):
    dense, sparse = read(MOE | {"mlp_only_layers": [0]}).blocks
    assert (dense.count, dense.spec.moe, sparse.count, sparse.spec.down) == (1, None, 2, None)
    features = BlockFeatures(qk_norm=True, renormalize=False)
    assert dense.spec.features == sparse.spec.features == features


def test_without_fusing_the_layers_are_the_same(read):
    fused, unfused = read(LLAMA), read(LLAMA, fuse=False)
    assert (fused.unfused, unfused.unfused) == ({}, {"the setting fuse is off": 3})
    assert unfused == replace(fused, blocks=(), unfused=unfused.unfused)


PROPORTIONAL = {"rope_type": "proportional", "partial_rotary_factor": 0.5}


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (LLAMA | {"model_type": "olmo2"}, "blocks of olmo2 are not known to match"),
        (LLAMA | {"model_type": "ministral3"}, "blocks of ministral3 are not known to match"),
        ({"model_type": "paligemma", "text_config": LLAMA}, "multimodal"),
        (LLAMA | {"hidden_act": "relu2"}, "lack the activation relu2"),
        (LLAMA | {"hidden_act": "gelu_fast"}, "lack the activation gelu_fast"),
        (LLAMA | {"model_type": "gemma", "hidden_act": "gelu"}, "releases differ"),
        (LLAMA | {"rms_norm_eps": 0}, "rms_norm_eps must be positive"),
        (LLAMA | {"rms_norm_eps": "small"}, "rms_norm_eps must be a number"),
        (LLAMA | {"rope_scaling": 2}, "rope_scaling"),
        (LLAMA | {"partial_rotary_factor": 0.5}, "which its family lacks"),
        (
            LLAMA | {"rope_parameters": {"full_attention": {"partial_rotary_factor": 0.5}}},
            "which its family lacks",
        ),
        (LLAMA | {"model_type": "phi3", "rope_parameters": PROPORTIONAL}, "type proportional"),
        (LLAMA | {"model_type": "phi3", "partial_rotary_factor": 0.3}, "must be even"),
        (LLAMA | {"model_type": "phi3", "partial_rotary_factor": 2}, "cannot rotate 128"),
    ],
)
@pytest.mark.filterwarnings("error::glowplug.errors.UnsupportedWarning")
def test_a_block_that_may_not_match_has_a_reason_and_keeps_its_layers(read, config, reason):
    model = read(config)
    ((found, count),) = model.unfused.items()
    assert reason in found
    assert (count, model.blocks, model.unsupported) == (3, (), {})
    assert gp.warm_up(model, target="sm90", dry_run=True).binaries > 0


def test_a_block_that_lacks_a_part_is_not_fused(read):
    assert read(LLAMA | {"is_causal": False}).unfused == {
        "self_attn: attention that is not causal is not supported": 3
    }
    (reason,) = read(LLAMA, quantize="fp8_block", tp=3).unfused
    assert reason.startswith("o_proj: tp=3 leaves k=192")


def test_only_the_block_with_a_quantized_router_is_not_fused(read):
    layers = {"model.layers.1.mlp.gate": {"quant_algo": "FP8"}}
    model = read(MOE | {"quantization_config": MIXED | {"quantized_layers": layers}})
    assert model.unfused == {"the router is fp8_tensor, and must be unquantized": 1}
    assert [group.count for group in model.blocks] == [2]


def test_quantize_head_changes_only_the_head(read):
    plain, changed = (
        read(LLAMA, quantize="nvfp4"),
        read(LLAMA, quantize="nvfp4", quantize_head="MXFP8"),
    )
    assert head_of(changed) == replace(head_of(plain), format="mxfp8") != head_of(plain)
    assert (changed.layers[:-1], changed.blocks) == (plain.layers[:-1], plain.blocks)
    assert head_of(read(LLAMA_PROFILE, quantize_head="nvfp4")).format == "nvfp4"


def test_quantize_head_refuses_a_head_that_it_cannot_quantize(read):
    stored_as_nvfp4 = LLAMA | {"quantization_config": CT}
    assert read(stored_as_nvfp4, quantize_head="nvfp4") == read(stored_as_nvfp4)
    with pytest.raises(ValueError, match="lm_head: cannot quantize to mxfp8: it is already nvfp4"):
        read(stored_as_nvfp4, quantize_head="mxfp8")
    with pytest.raises(ValueError, match=r"a\.toml: cannot quantize the head: no layer is named"):
        read(LLAMA_PROFILE.replace("lm_head", "output"), quantize_head="nvfp4")


def test_fuse_quantize_head_and_pdl_are_checked():
    assert [Settings(pdl=value).pdl for value in (True, False, "ON")] == ["on", "off", "on"]
    with pytest.raises(ValueError, match="unknown pdl 1; choose from auto, on, off"):
        Settings(pdl=1)
    with pytest.raises(TypeError, match="fuse must be true or false"):
        Settings(fuse="no")
    with pytest.raises(ValueError, match="unknown format 'fp7'"):
        Settings(quantize_head="fp7")


@needs_shared
@pytest.mark.parametrize("settings", [{}, {"tp": 2, "fuse_projections": True}], ids=bool)
@pytest.mark.parametrize("profile", PUBLISHED)
def test_built_in_profiles_have_the_blocks_of_the_published_configs(profile, settings):
    published = read_model(SHARED / "configs" / PUBLISHED[profile], **settings)
    model = read_model(profile, **settings)
    assert model.blocks
    assert (model.blocks, model.tied_head) == (published.blocks, published.tied_head)


def test_version_1_gives_the_same_layers_and_no_blocks(read):
    old = read(LLAMA_PROFILE.replace("version = 2", "version = 1").replace(FEATURES, ""))
    assert (old.layers, old.unsupported) == (read(LLAMA_PROFILE).layers, {})
    assert (old.blocks, old.unfused) == ((), {"the profile states no features": 32})


def test_the_names_in_features_may_be_in_any_case(read):
    features = 'features = { norm = "RMS_Plus_One", rope = "Interleaved", act_fn = "GELU" }\n'
    (group,) = read(LLAMA_PROFILE.replace(FEATURES, features)).blocks
    expected = BlockFeatures(norm="rms_plus_one", rope="interleaved", act_fn="gelu")
    assert group.spec.features == expected


def test_a_profile_may_hold_those_settings(read):
    text = LLAMA_PROFILE + '[settings]\nfuse = false\nquantize_head = "mxfp8"\npdl = "off"\n'
    assert (read(text).blocks, head_of(read(text)).format) == ((), "mxfp8")
    assert read(text, fuse=True).blocks


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version = 2", "version = 1", "features needs version = 2"),
        ("norm_eps", "eps", r"blocks\[0\]: features: .*eps"),
        ("norm_eps = 1e-5", 'norm = "layer"', "unknown norm 'layer'"),
        ('"k_proj"', '"q_proj"', "layers must be q_proj, .* got .* q_proj, q_proj"),
        ('name = "self_attn", ', "", "layers must be .* got attention, "),
        ('fuse = "qkv_proj"', 'fuse = "other"', "layers must be .* got .* qkv_proj"),
        ("num_kv_heads = 8", "num_kv_heads = 4", r"qkv must be \[\(4096, 4096\), \(512"),
        (
            '"attention", name = "self_attn", num_heads = 32, num_kv_heads = 8, head_dim = 128',
            '"gemm", name = "self_attn", n = 8, k = 8',
            "the op of self_attn must be attention",
        ),
    ],
)
def test_a_profiles_block_must_be_unambiguous(read, old, new, message):
    text = LLAMA_PROFILE.replace(old, new, 1)
    with pytest.raises(ValueError, match=rf"a\.toml: .*{message}"):
        read(text)


def test_written_blocks_come_back_under_any_settings(read, tmp_path):
    partial_rope = LLAMA | {"model_type": "glm4"}
    models = (
        read(MOE, tp=2, expert_parallel=True),
        read(partial_rope, fuse_projections=True),
        read(MOE, tp=2),
        read(MOE | {"mlp_only_layers": [0]}, tp=2),
    )
    blocks = [model.blocks[0].spec for model in models]
    other_layer = gp.GemmSpec(8, 64)
    path = tmp_path / "written.toml"
    write_profile(path, [blocks[0].output, other_layer, *blocks], Limits())
    assert tomllib.loads(path.read_text())["version"] == 2

    settings = {"quantize": "mxfp8", "quantize_head": "nvfp4", "dtype": "fp16", "tp": 2}
    model = read_model(path, fuse_projections=True, **settings)
    assert [group.spec for group in model.blocks] == blocks
    layers = {other_layer, *(layer for block in blocks for layer in block.layers)}
    assert ({group.spec for group in model.layers}, model.unfused) == (layers, {})
