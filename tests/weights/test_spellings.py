"""The other names and shapes that exporters give scales, and experts with no input scale."""

import warnings

import pytest
import torch
from torch import nn

import glowplug as gp
from tests.checkpoints.exports import (
    FORMATS,
    as_compressed_tensors,
    assert_decodes_to,
    named,
    random_export,
    write_folder,
)

E, N, K = 3, 32, 64
SHAPES = {"gate": (N, K), "up": (N, K), "down": (K, N)}
CONFIGS = {"fp8_tensor": {"quant_algo": "FP8"}, "nvfp4": {"quant_algo": "NVFP4"}}


def empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def empty_experts(**options):
    return gp.MoE(*(empty(E, *shape) for shape in SHAPES.values()), top_k=1, **options)


def load(path, layer, source, **options):
    return gp.WeightManager(nn.ModuleDict({path: layer}), **options).load(source, "cpu")


@pytest.mark.parametrize(
    ("form", "usual", "other"),
    [
        ("fp8_tensor", "input_scale", "act_scale"),
        ("fp8_tensor", "input_scale", "activation_scale"),
        ("fp8_tensor", "input_scale", "qscale_act"),
        ("fp8_tensor", "weight_scale", "qscale_weight"),
        ("fp8_tensor", "weight_scale", "weight_scale_inv"),
        ("nvfp4", "input_scale", "input_scale_2"),
    ],
)
@pytest.mark.parametrize("shape", [(), (1,), (1, 1)])
def test_other_names_and_shapes(form, usual, other, shape, tmp_path):
    tensors, expected = random_export(form, N, K)
    input_scale, layer = tensors["input_scale"], gp.Linear(empty(N, K))
    tensors[other] = tensors.pop(usual).reshape(shape)
    tensors["weight_zero_point"] = torch.zeros(N, 1, dtype=torch.int8)
    tensors["input_zero_point"] = torch.zeros(1).to(torch.float8_e4m3fn)
    folder = write_folder(tmp_path, named("w", tensors), CONFIGS[form])
    assert load("w", layer, folder).ignored == ()
    for weight in (
        layer.unpack()["weight"],
        gp.QuantizedWeight.from_checkpoint(named("w", tensors), "w", CONFIGS[form]),
    ):
        assert_decodes_to(weight, expected)
        assert weight.input_scale == input_scale


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("input_zero_point", "zero points"),
        ("input_rotation", "rotated inputs"),
        ("input_quantizer._pre_quant_scale", "smoothed inputs"),
    ],
)
def test_a_tensor_that_would_change_the_result_is_refused(name, message):
    tensors = random_export("fp8_tensor", N, K)[0] | {name: torch.ones(1)}
    with pytest.raises(ValueError, match=f"w.{name}: .*{message}"):
        load("w", gp.Linear(empty(N, K)), named("w", tensors))


def attention(kv_dtype="fp8"):
    paged = gp.PagedAttention(2, 1, 64, kv_dtype=kv_dtype, device="cpu")
    return nn.ModuleDict({"self_attn": nn.ModuleDict({"paged": paged})}), paged


@pytest.mark.parametrize(
    "spelling",
    [
        "?_scale",
        "?_proj.?_scale",
        "?_proj.output_scale",
        "qkv_proj.?_scale",
        "qkqkv_proj.?_scale",
        "attn.?_scale",
        "attn._?_scale",
        "_?_scale",
        "?_cache.scale",
        "?_fake_quantizer.qscale_act",
    ],
)
def test_the_scales_of_a_kv_cache(spelling):
    k, v = 1 + torch.rand(()), (2 + torch.rand(1)).bfloat16()
    tensors = named("self_attn", {spelling.replace("?", "k"): k, spelling.replace("?", "v"): v})
    model, paged = attention()
    assert gp.WeightManager(model).reload(tensors).ignored == ()
    assert (paged.k_scale.item(), paged.v_scale.item()) == (k.item(), v.item())
    for other in (attention("bfloat16")[0], nn.Module()):
        assert set(gp.WeightManager(other).reload(tensors).ignored) == set(tensors)


@pytest.mark.parametrize(
    ("scales", "partial", "expected"),
    [
        ({"kv_scale": 2.0}, False, (2, 2)),
        ({"attn.kv_scale": 2.0}, False, (2, 2)),
        ({"kv_fake_quantizer.qscale_act": 2.0}, False, (2, 2)),
        ({"k_scale": 2.0}, False, (2, 2)),
        ({"k_scale": 2.0}, True, (2, 1)),
        ({"v_scale": 3.0, "kv_scale": 2.0}, False, (2, 3)),
        ({"kv_scale": 2.0, "v_scale": 3.0}, False, (2, 3)),
    ],
)
def test_one_scale_for_keys_and_values(scales, partial, expected):
    model, paged = attention()
    tensors = {name: torch.tensor(scale) for name, scale in scales.items()}
    gp.WeightManager(model).reload(named("self_attn", tensors), partial=partial)
    assert (paged.k_scale, paged.v_scale) == expected


def test_scales_that_nothing_here_needs_are_skipped_and_listed():
    unused = """q_scale attn.q_scale q.scale prob_scale attn.prob_scale prob_output_scale
    q_proj.output_scale q_proj.output_zero_point q_fake_quantizer.qscale_act k_zero_point
    q_proj.input_scale_ub q_proj.weight_quantizer._double_scale q_proj.input_quantizer._amax"""
    extras = named("self_attn", dict.fromkeys(unused.split(), torch.ones(1)))
    tensors, expected = random_export("fp8_channel", N, K)
    model, _ = attention()
    model.self_attn["q_proj"] = gp.Linear(empty(N, K))
    report = gp.WeightManager(model).load(named("self_attn.q_proj", tensors) | extras, "cpu")
    assert report.ignored == tuple(extras)
    assert_decodes_to(model.self_attn.q_proj.unpack()["weight"], expected)


def joined(exports, interleave=False):
    """Put the parts of a fused matrix together. Scales of a whole part go side by side."""
    tensors = {}
    for name, first in exports[0].items():
        parts = [export[name] for export in exports]
        if interleave and first.ndim:
            tensors[name] = torch.stack(parts, 1).flatten(0, 1)
        else:
            tensors[name] = torch.cat(parts) if first.ndim else torch.stack(parts)
    return tensors


@pytest.mark.parametrize("form", CONFIGS)
@pytest.mark.parametrize(("path", "sizes"), [("qkv_proj", (64, 16, 16)), ("gate_up_proj", (N, N))])
@pytest.mark.parametrize("shard", [(0, 1), (1, 2)])
def test_a_fused_matrix_with_a_scale_for_each_part(form, path, sizes, shard):
    exports, values = zip(*(random_export(form, size, K) for size in sizes), strict=True)
    index, count = shard
    parts = [gp.QuantizedWeight("bf16", empty(size // count, K)) for size in sizes]
    layer = gp.Linear(gp.QuantizedWeight.cat(parts))
    load(path, layer, named(path, joined(exports)), shard=shard)
    weight = layer.unpack()["weight"]
    assert_decodes_to(weight, torch.cat([part.chunk(count)[index] for part in values]))
    assert weight.input_scale == max(export["input_scale"] for export in exports)


def test_parts_of_unknown_sizes_need_equal_scales():
    tensors, expected = random_export("fp8_tensor", 96, K)
    tensors["weight_scale"] = tensors["weight_scale"].repeat(3)
    layer = gp.Linear(empty(96, K))
    load("qkv_proj", layer, named("qkv_proj", tensors))
    assert_decodes_to(layer.unpack()["weight"], expected)
    tensors["weight_scale"][1] *= 2
    with pytest.raises(ValueError, match="a scale for each of its 3 parts"):
        load("qkv_proj", gp.Linear(empty(96, K)), named("qkv_proj", tensors))


def random_experts(form):
    """Return each expert's tensors, and the stacked values, by role."""
    made = {role: [random_export(form, *s) for _ in range(E)] for role, s in SHAPES.items()}
    exports = {role: [tensors for tensors, _ in experts] for role, experts in made.items()}
    return exports, {role: torch.stack([v for _, v in experts]) for role, experts in made.items()}


def stacked(exports):
    return {name: torch.stack([export[name] for export in exports]) for name in exports[0]}


@pytest.mark.parametrize("form", [form for form in FORMATS if form != "fp8_block"])
@pytest.mark.parametrize("naming", ["each", "dotted", "flat", "vllm", "interleaved"])
def test_experts_with_gate_and_up_in_one_matrix(form, naming):
    exports, expected = random_experts(form)
    pairs = zip(exports["gate"], exports["up"], strict=True)
    fused = [joined(pair, interleave=naming == "interleaved") for pair in pairs]
    tensors = {}
    for long, short, experts in (("gate_up", "w13", fused), ("down", "w2", exports["down"])):
        if naming == "each":
            for expert, export in enumerate(experts):
                tensors |= named(f"{expert}.{long}_proj", export)
            continue
        for name, tensor in stacked(experts).items():
            flat = f"{long}_proj_{name}".removesuffix("_weight")
            names = {"flat": flat, "vllm": f"{short}_{name}"}
            tensors[names.get(naming, f"{long}_proj.{name}")] = tensor

    layer = empty_experts(act_fn="swigluoai") if naming == "interleaved" else empty_experts()
    load("experts", layer, named("experts", tensors))
    for role, weight in layer.unpack().items():
        assert_decodes_to(weight, expected[role])
        torch.testing.assert_close(weight.input_scale, stacked(exports[role]).get("input_scale"))


def test_block_fp8_experts_as_transformers_holds_them():
    made = {
        n: [random_export("fp8_block", rows, 128) for _ in range(E)]
        for n, rows in (("gate_up_proj", 256), ("down_proj", 128))
    }
    tensors = {}
    for name, experts in made.items():
        stack = stacked([export for export, _ in experts])
        tensors |= {name: stack["weight"], f"{name}_scale_inv": stack["weight_scale"]}
    layer = gp.MoE(*(empty(E, 128, 128) for _ in SHAPES), top_k=1)
    load("experts", layer, named("experts", tensors))
    gate_up, down = (torch.stack([values for _, values in experts]) for experts in made.values())
    for role, expected in zip(SHAPES, (*gate_up.chunk(2, 1), down), strict=True):
        assert_decodes_to(layer.unpack()[role], expected)


@pytest.mark.parametrize("unset", [None, 0.0, torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("producer", ["fp8_tensor", "nvfp4", "compressed-tensors"])
@pytest.mark.parametrize("idle", [[0], [1, 2]])
def test_an_idle_expert_takes_the_largest_input_scale_of_the_others(
    unset, producer, idle, tmp_path
):
    form = producer if producer in CONFIGS else "nvfp4"
    exports, expected = random_experts(form)
    tensors = {}
    for role, experts in exports.items():
        for expert, export in enumerate(experts):
            stored = dict(export) if producer in CONFIGS else as_compressed_tensors(export)
            (name,) = (name for name in stored if name.startswith("input"))
            if expert in idle and unset is None:
                del stored[name]
            elif expert in idle:
                stored[name] = torch.full_like(stored[name], unset)
            tensors |= named(f"experts.{expert}.{role}_proj", stored)

    layer = empty_experts()
    with warnings.catch_warnings(action="error"):
        load("experts", layer, write_folder(tmp_path, tensors, CONFIGS.get(producer)))
        # The expert must not keep a scale from earlier weights.
        layer.down_input_scale.fill_(100)
        gp.WeightManager(nn.ModuleDict({"experts": layer})).reload(tensors)
    for role, weight in layer.unpack().items():
        scales = stacked(exports[role])["input_scale"]
        scales[idle] = max(scales[expert].item() for expert in range(E) if expert not in idle)
        torch.testing.assert_close(weight.input_scale, scales)
        assert_decodes_to(weight, expected[role])


@pytest.mark.parametrize("unset", [None, 0.0, torch.nan])
def test_an_idle_expert_of_plain_linear_layers_is_not_calibrated(unset, tmp_path):
    tensors, expected = random_export("nvfp4", N, K)
    del tensors["input_scale"]
    if unset is not None:
        tensors["input_scale"] = torch.tensor(unset)
    layer = gp.Linear(empty(N, K))
    experts = nn.ModuleList([nn.ModuleDict({"up_proj": layer})])
    folder = write_folder(tmp_path, named("experts.0.up_proj", tensors), CONFIGS["nvfp4"])
    with pytest.warns(RuntimeWarning, match="not calibrated"):
        load("experts", experts, folder)
    assert not layer.spec.calibrated
    assert_decodes_to(layer.unpack()["weight"], expected)


def test_a_partial_reload_of_some_experts_keeps_the_scales_that_it_lacks():
    exports, _ = random_experts("nvfp4")
    tensors = {}
    for role, experts in exports.items():
        for expert, export in enumerate(experts):
            tensors |= named(f"{expert}.{role}_proj", export)
    layer = empty_experts()
    gp.WeightManager(layer).load(tensors, "cpu")
    before = layer.down_input_scale.clone()
    some = {n: t for n, t in tensors.items() if n.startswith(("0.down", "1.down"))}
    del some["0.down_proj.input_scale"]
    some["1.down_proj.input_scale"] = torch.tensor(9.0)
    gp.WeightManager(layer).reload(some, partial=True)
    assert layer.down_input_scale.tolist() == [before[0], 9, before[2]]


def test_nan_in_the_input_scale_of_any_other_layer_is_still_refused():
    tensors = random_export("nvfp4", N, K)[0] | {"input_scale": torch.tensor(torch.nan)}
    with pytest.raises(ValueError, match=r"w\.input_scale: scales must be finite"):
        load("w", gp.Linear(empty(N, K)), named("w", tensors))
