"""Configs with several formats, Quark's, and those that declare rotations."""

import copy
import random

import pytest
import torch
from torch import nn

import glowplug as gp
from glowplug.checkpoints.producers import read_quantization
from tests.checkpoints.exports import (
    FORMATS,
    as_compressed_tensors,
    assert_decodes_to,
    named,
    random_export,
    write_folder,
)

read = gp.QuantizedWeight.from_checkpoint
N, K = 136, 160

CT_WEIGHTS = {
    "fp8_tensor": {"num_bits": 8, "strategy": "tensor"},
    "fp8_channel": {"num_bits": 8, "strategy": "channel"},
    "fp8_block": {"num_bits": 8, "strategy": "block", "block_structure": [128, 128]},
    "mxfp8": {"num_bits": 8, "strategy": "group", "group_size": 32},
    "mxfp4": {"num_bits": 4, "strategy": "group", "group_size": 32},
    "nvfp4": {"num_bits": 4, "strategy": "tensor_group", "group_size": 16},
}
MODELOPT_ALGORITHMS = dict(
    zip(
        FORMATS,
        ["FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_BLOCK_SCALES", "MXFP8", "MXFP4", "NVFP4"],
        strict=True,
    )
)
QUARK_FP8 = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": False}
QUARK_MX = {"qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
QUARK_WEIGHTS = {
    "fp8_tensor": QUARK_FP8,
    "fp8_channel": QUARK_FP8 | {"qscheme": "per_channel"},
    "fp8_block": QUARK_FP8 | {"qscheme": "per_block", "block_size": [128, 128]},
    "mxfp8": QUARK_MX | {"dtype": "fp8_e4m3"},
    "mxfp4": QUARK_MX | {"dtype": "fp4"},
    "nvfp4": [{"dtype": "fp4", "qscheme": "per_group", "group_size": 16}, QUARK_FP8],
}
CALIBRATED = ("fp8_tensor", "nvfp4")


def ct_group(form, targets):
    weights = CT_WEIGHTS[form] | {"type": "float"}
    inputs = weights | {"dynamic": form not in CALIBRATED}
    return {"targets": targets, "weights": weights, "input_activations": inputs}


def ct_config(groups, **more):
    tables = {f"group_{i}": ct_group(*group) for i, group in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "config_groups": tables, **more}


def quark_module(form):
    weight = QUARK_WEIGHTS[form]
    inputs = weight if form in CALIBRATED else weight | {"is_dynamic": True}
    return {"weight": weight, "input_tensors": inputs, "output_tensors": None}


def quark_config(form="fp8_tensor", **more):
    return {"quant_method": "quark", "global_quant_config": quark_module(form), **more}


MIXED_CONFIGS = {
    "names": ct_config((form, [f"m.{form}"]) for form in FORMATS),
    "regexes": ct_config(
        [("nvfp4", ["Linear"]), *((form, [f"re:.*{form}$"]) for form in FORMATS[:-1])]
    ),
    # Only the tensors show which group a module is in.
    "other names": ct_config(
        [("nvfp4", ["Linear"]), *((form, [f"old.{form}"]) for form in FORMATS[:-1])]
    ),
    "modelopt": {
        "quant_algo": "MIXED_PRECISION",
        "quantized_layers": {f"m.{f}": {"quant_algo": a} for f, a in MODELOPT_ALGORITHMS.items()},
    },
    "quark": quark_config(
        "nvfp4",
        layer_quant_config={f"*{form}": quark_module(form) for form in FORMATS[:-1]},
        exclude=["*.dense"],
    ),
}


@pytest.mark.parametrize("kind", MIXED_CONFIGS)
def test_every_format_in_one_checkpoint(kind, tmp_path):
    config, dense = MIXED_CONFIGS[kind], torch.randn(N, K).bfloat16()
    exports = {form: random_export(form, N, K) for form in FORMATS}
    tensors = {"m.dense.weight": dense}
    for form, (stored, _) in exports.items():
        stored = as_compressed_tensors(stored) if "config_groups" in config else dict(stored)
        if kind == "quark" and form == "nvfp4":
            stored["input_scale_2"] = stored.pop("input_scale")
        tensors |= named(f"m.{form}", stored)

    layers = {name: gp.Linear(dense.to("meta")) for name in (*FORMATS, "dense")}
    model = nn.ModuleDict({"m": nn.ModuleDict(layers)})
    gp.WeightManager(model).load(write_folder(tmp_path, tensors, config), "cpu")
    assert_decodes_to(layers["dense"].unpack()["weight"], dense.double())
    for form, (stored, expected) in exports.items():
        weight = layers[form].unpack()["weight"]
        assert weight.format == form
        assert_decodes_to(weight, expected)
        torch.testing.assert_close(weight.input_scale, stored.get("input_scale"))


@pytest.mark.parametrize("form", FORMATS)
def test_quarks_config_alone_gives_the_scheme(form):
    quantization = read_quantization(quark_config(form, exclude=["lm_head", "re:.*gate$"]))
    scheme, *ignored = quantization.schemes(["a.up", "lm_head", "a.gate"])
    assert (scheme.format, scheme.calibrated) == (form, form in CALIBRATED)
    assert not scheme.weight_only
    assert [each.format for each in ignored] == ["bf16", "bf16"]
    assert not quantization.fp8_cache


@pytest.mark.parametrize("dtype", ["fp8_e4m3", "int8"])
def test_quarks_kv_cache(dtype):
    keys = quark_module("fp8_tensor") | {"output_tensors": QUARK_FP8 | {"dtype": dtype}}
    quantization = read_quantization(quark_config(layer_quant_config={"*k_proj": keys}))
    assert quantization.fp8_cache == (dtype == "fp8_e4m3")
    assert ("8-bit int" in str(quantization.cache_refusal)) == (dtype == "int8")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"global_quant_config": {"weight": QUARK_FP8 | {"dtype": "fp8_e5m2"}}}, "fp8_e5m2"),
        ({"global_quant_config": {"weight": QUARK_MX | {"dtype": "fp6_e2m3"}}}, "fp6_e2m3"),
        ({"global_quant_config": {"weight": QUARK_MX | {"dtype": "uint4"}}}, "4-bit int"),
        ({"global_quant_config": {"weight": [QUARK_FP8, QUARK_FP8]}}, "in 2 stages"),
        ({"algo_config": [{"name": "rotation", "online_r1_rotation": True}]}, "rotated"),
    ],
)
def test_what_quark_writes_and_glowplug_cannot_run(change, message):
    with pytest.raises(ValueError, match=message):
        read(named("w", random_export("fp8_tensor", 8, 32)[0]), "w", quark_config() | change)


def test_a_format_that_no_group_has_is_refused():
    config = ct_config([("nvfp4", ["Linear"]), ("fp8_block", ["other"])])
    with pytest.raises(ValueError, match=r"w\.weight: nvfp4 needs"):
        read(named("w", random_export("mxfp8", N, K)[0]), "w", config)


def test_groups_rank_as_in_compressed_tensors():
    match = pytest.importorskip("compressed_tensors.utils.match")
    generator, layer = random.Random(0), nn.Linear(1, 1)
    names = [f"layers.{i}.{name}" for i in (1, 2, 12) for name in ("q_proj", "up_proj")]
    pool = [*names[:3], "Linear", "re:.*q_proj", "re:layers.1", r"re:.*2\.", r"re:layers\.12\..*"]
    for _ in range(100):
        groups = [(form, generator.sample(pool, 2)) for form in generator.sample(FORMATS, 3)]
        form_of_target = {target: form for form, targets in groups for target in targets}
        matches = [match.match_targets(name, layer, form_of_target) for name in names]
        expected = [form_of_target[found[0]] if found else "bf16" for found in matches]
        schemes = read_quantization(ct_config(groups)).schemes(names)
        assert [scheme.format for scheme in schemes] == expected


def test_modelopts_groups_may_say_that_only_weights_are_quantized():
    tensors = named("w", random_export("nvfp4", 8, 32)[0])
    group = ct_group("nvfp4", ["Linear"])
    for inputs in (group["input_activations"], None):
        groups = {"g": group | {"input_activations": inputs}}
        weight = read(tensors, "w", {"quant_algo": "NVFP4", "config_groups": groups})
        assert weight.weight_only == (inputs is None)


@pytest.mark.parametrize("option", [{"store_dtype": "mxfp4"}, {"expert_dtype": "fp4"}])
def test_block_fp8_with_mxfp4_experts(option):
    config = {"quant_method": "fp8", "weight_block_size": [128, 128], **option}
    for prefix, form in (("mlp.experts.0.w1", "mxfp4"), ("mlp.shared.w1", "fp8_block")):
        tensors, expected = random_export(form, N, K)
        assert_decodes_to(read(named(prefix, tensors), prefix, config), expected)


def rotated(*groups, **options):
    transforms = {
        f"R{i}": {"apply": [{"location": each, "targets": ["w"]} for each in locations], **options}
        for i, locations in enumerate(groups)
    }
    return ct_config([("fp8_channel", ["Linear"])], transform_config={"config_groups": transforms})


@pytest.mark.parametrize(
    "config", [rotated(), rotated(["weight_input", "weight_output"], ["WEIGHT_OUTPUT"])]
)
def test_a_rotation_that_the_weights_hold_needs_nothing(config):
    tensors, expected = random_export("fp8_channel", 8, 32)
    assert_decodes_to(read(named("w", tensors), "w", config), expected)


@pytest.mark.parametrize(
    "config",
    [
        *(
            rotated(["weight_output"], ["weight_input", location])
            for location in ("input", "output", "k_cache", "q_attn", "elsewhere", None)
        ),
        rotated(["weight_input"], requires_grad=True),
    ],
)
def test_a_rotation_that_needs_work_at_run_time_is_refused(config):
    for tensors in (random_export("fp8_channel", 8, 32)[0], {"weight": torch.ones(8, 32)}):
        with pytest.raises(ValueError, match="rotated weights that need work at run time"):
            read(named("w", tensors), "w", config)


def test_a_damaged_config_is_read_or_gives_a_value_error():
    generator, refused = random.Random(0), 0
    configs = [MIXED_CONFIGS["quark"], rotated(["weight_input"])]
    for _ in range(400):
        config = table = copy.deepcopy(generator.choice(configs))
        while True:
            key = generator.choice(list(table) if isinstance(table, dict) else range(len(table)))
            if not isinstance(table[key], dict | list) or generator.random() < 0.3:
                break
            table = table[key]
        table[key] = generator.choice([None, 1, "x", [], [1], [[]], {}, {"x": {}}, True])
        try:
            assert len(read_quantization(config).schemes(["m.mxfp4", "w"])) == 2
        except ValueError:
            refused += 1
    assert 20 < refused < 380
