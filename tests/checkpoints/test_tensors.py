import json
import random
from dataclasses import replace

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import glowplug as gp
from glowplug.checkpoints import tensors as checkpoint
from glowplug.checkpoints.producers import read_quantization
from glowplug.models import read_model
from glowplug.ops import gemm, moe
from tests.support import ROOT, SHARED, needs_shared

read = gp.QuantizedWeight.from_checkpoint
FP8 = torch.float8_e4m3fn
DATA = ROOT / "tests" / "data"
GOLDEN = {path.stem: path for at in (SHARED / "golden", DATA) for path in at.glob("*.safetensors")}
LINEARS = sorted(name for name in GOLDEN if not name.startswith(("gptoss", "torchao")))
EXPORTS = sorted((SHARED / "checkpoints").glob("*/"))
MODELOPT = {"quantization": {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": []}}
FP4 = {"type": "float", "num_bits": 4, "group_size": 16, "strategy": "tensor_group"}
BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def compressed(weights=FP4, inputs=FP4 | {"dynamic": "local"}, **more):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"g": group}, **more}


def golden(name):
    with safe_open(GOLDEN[name], "pt") as file:
        notes = file.metadata()
    config = json.loads(notes.get("quantization_config", "null"))
    return load_file(GOLDEN[name]), notes.get("prefix"), config


def nvfp4(producer, code, block_scale, global_scale, prefix="w"):
    """A 16x64 weight with one code and one block scale throughout, and its config."""
    names = {
        "modelopt": ("weight", "weight_scale", "weight_scale_2", "input_scale"),
        "ct": ("weight_packed", "weight_scale", "weight_global_scale", "input_global_scale"),
    }[producer]
    shape = [1] if producer == "ct" else []
    tensors = (
        torch.full((16, 32), code * 17, dtype=torch.uint8),
        torch.full((16, 4), block_scale).to(FP8),
        torch.full(shape, global_scale),
        torch.full(shape, 8.0),
    )
    named = {f"{prefix}.{name}": tensor for name, tensor in zip(names, tensors, strict=True)}
    return named, compressed() if producer == "ct" else MODELOPT


def fp8(scale, n=136, k=144):
    return {"w.weight": torch.ones(n, k).to(FP8), "w.weight_scale_inv": scale}


@pytest.mark.parametrize("with_config", [True, False])
@pytest.mark.parametrize("name", LINEARS)
def test_golden_files_decode_exactly(name, with_config):
    tensors, prefix, config = golden(name)
    weight = read(tensors, prefix, config if with_config else None)
    assert weight.format == name.partition("_")[2].removesuffix("_ue8m0")
    assert torch.equal(weight.dequantize(), tensors["dequantized"])
    assert weight.weight_only == (with_config and name == "modelopt_fp8_block")
    assert (weight.input_scale is not None) == name.endswith(("nvfp4", "fp8_tensor"))
    on_meta = read({key: tensor.to("meta") for key, tensor in tensors.items()}, prefix, config)
    assert (on_meta.format, on_meta.shape) == (weight.format, weight.shape)


@needs_shared
@pytest.mark.parametrize("form", ["mxfp4", "mxfp8"])
def test_torchaos_tensors_need_no_conversion(form):
    tensors, _, _ = golden(f"torchao_{form}")
    weight = gp.QuantizedWeight(form, tensors["qdata"], tensors["scale"])
    assert torch.equal(weight.dequantize(), tensors["dequantized"])


@pytest.mark.parametrize("config", [None, {"quant_method": "mxfp4"}])
def test_the_gpt_oss_block(config):
    tensors, prefix, _ = golden("gptoss_mxfp4")
    names = "gate_up_proj", "down_proj"
    both, down = weights = [read(tensors, f"{prefix}.experts.{name}", config) for name in names]
    for name, weight in zip(names, weights, strict=True):
        assert torch.equal(weight.dequantize(), tensors[f"dequantized.{name}"])
        assert weight.weight_only
    bias, down_bias = (tensors[f"{prefix}.experts.{name}_bias"] for name in names)
    y = moe.reference(
        tensors["input"],
        both.rows(slice(0, None, 2)),
        both.rows(slice(1, None, 2)),
        down,
        tensors["topk_ids"],
        tensors["topk_weights"],
        act_fn="swigluoai",
        gate_bias=bias[:, 0::2],
        up_bias=bias[:, 1::2],
        down_bias=down_bias,
    )
    torch.testing.assert_close(y, tensors["output"], rtol=1e-4, atol=1e-3)
    assert read(tensors, f"{prefix}.router", config).format == "bf16"


def test_unquantized_gpt_oss_experts_are_transposed():
    stored = torch.randn(2, 8, 6).bfloat16()
    weight = read({"e.up": stored, "e.up_bias": torch.zeros(2, 6)}, "e.up", None)
    assert torch.equal(weight.dequantize(), stored.float().transpose(1, 2))
    with pytest.raises(ValueError, match=r"e\.up: .*\[E, N, K\]"):
        read({"e.up": stored}, "e.up", None)


@pytest.mark.parametrize(
    ("producer", "global_scale", "input_scale"), [("modelopt", 0.25, 8.0), ("ct", 4.0, 0.125)]
)
def test_one_producer_multiplies_and_the_other_divides(producer, global_scale, input_scale):
    tensors, config = nvfp4(producer, 7, 2.0, global_scale)
    weight = read(tensors, "w", config)
    assert gemm.reference(torch.ones(1, 64), weight).tolist() == [[192.0] * 16]
    assert weight.input_scale == input_scale


@pytest.mark.parametrize("producer", ["modelopt", "ct", "fp8"])
def test_fused_parts_keep_their_own_scales(producer):
    parts = []
    for scale in 0.5, 1.0, 5.0:
        tensors, config = fp8(torch.tensor(scale), 16, 64), {"quant_method": "fp8"}
        if producer != "fp8":
            tensors, config = nvfp4(producer, 2, 1.0, 1 / scale if producer == "ct" else scale)
        parts.append(read(tensors, "w", config))
    y = gemm.reference(torch.ones(1, 64), gp.QuantizedWeight.cat(parts))
    assert y.tolist() == [[32.0] * 16 + [64.0] * 16 + [320.0] * 16]


@pytest.mark.parametrize(("block_scale", "global_scale"), [(0.0, 1.0), (1.0, 0.0)])
def test_a_stored_scale_of_zero_gives_zeros(block_scale, global_scale):
    weight = read(nvfp4("modelopt", 7, block_scale, global_scale)[0], "w", MODELOPT)
    assert not gemm.reference(torch.ones(1, 64), weight, quantized=True).any()


def test_a_divisor_is_met_within_the_rounding_of_its_reciprocal():
    tensors, config = nvfp4("ct", 5, 1.0, 1.0)
    tensors["w.weight_scale"] = torch.randint(1, 127, (16, 4), dtype=torch.uint8).view(FP8)
    for divisor in torch.rand(50) * 1e4:
        weight = read(tensors | {"w.weight_global_scale": divisor[None]}, "w", config)
        exact = 3 * tensors["w.weight_scale"].double().repeat_interleave(16, 1) / divisor.double()
        torch.testing.assert_close(weight.dequantize().double(), exact, rtol=2e-7, atol=0)


@pytest.mark.parametrize(
    ("producer", "config"),
    [
        ("ct", compressed(inputs=None)),
        ("ct", compressed(inputs={"type": "float", "num_bits": 8})),
        ("modelopt", {"quant_algo": "w4a16_nvfp4"}),
        (
            "modelopt",
            {
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {
                    "m.experts": {"quant_algo": "W4A16_NVFP4"},
                    "m.other": {"quant_algo": "NVFP4"},
                },
            },
        ),
    ],
)
def test_weights_only_drops_the_input_scale(producer, config):
    prefix = "m.experts.3.up_proj"
    weight = read(nvfp4(producer, 7, 1.0, 1.0, prefix)[0], prefix, config)
    assert (weight.format, weight.weight_only, weight.input_scale) == ("nvfp4", True, None)


def test_a_missing_input_scale_warns():
    tensors, config = nvfp4("modelopt", 7, 1.0, 1.0)
    del tensors["w.input_scale"]
    with pytest.warns(RuntimeWarning, match="not calibrated"):
        assert read(tensors, "w", config).input_scale is None


UNREACHED = [
    ("modelopt", "input_scale", 0.0),
    ("ct", "input_global_scale", 0.0),
    ("ct", "input_global_scale", torch.inf),
]


@pytest.mark.parametrize(("producer", "name", "stored"), UNREACHED)
def test_an_input_scale_of_zero_is_no_calibration(producer, name, stored):
    tensors, config = nvfp4(producer, 7, 1.0, 1.0)
    tensors[f"w.{name}"].fill_(stored)
    with pytest.warns(RuntimeWarning, match=f"w.{name}: .*not calibrated") as caught:
        weight = read(tensors, "w", config)
    assert (weight.input_scale, caught[0].filename) == (None, __file__)
    y = gemm.reference(torch.ones(1, 64), weight, quantized=True)
    torch.testing.assert_close(y, torch.full((1, 16), 384.0))


@pytest.mark.parametrize(("producer", "name", "stored"), UNREACHED)
def test_an_expert_that_calibration_never_reached_takes_the_largest_scale(producer, name, stored):
    prefix = "mlp.experts.3.up_proj"
    tensors, config = nvfp4(producer, 7, 1.0, 1.0, prefix)
    tensors[f"{prefix}.{name}"].fill_(0.5)
    reached = read(tensors, prefix, config)
    tensors[f"{prefix}.{name}"] = torch.full_like(tensors[f"{prefix}.{name}"], stored)
    unreached = read(tensors, prefix, config)
    square = gp.quantize(torch.ones(2, 64, 64), "nvfp4")
    both = replace(square, input_scale=gp.QuantizedWeight.stack([reached, unreached]).input_scale)
    layer = gp.MoE(None, both, both, top_k=1)
    assert layer.down_input_scale.tolist() == [reached.input_scale.item()] * 2
    with pytest.warns(RuntimeWarning, match="not calibrated"):
        assert not gp.Linear(unreached).spec.calibrated


@pytest.mark.parametrize("config", [None, BLOCKS, BLOCKS | {"expert_dtype": "fp4"}])
def test_deepseek_v4s_own_names(config):
    def twos(*shape):
        return torch.full(shape, 2.0).to(torch.float8_e8m0fnu)

    tensors = {
        "attn.wq_a.weight": torch.ones(256, 128).to(FP8),
        "attn.wq_a.scale": twos(2, 1),
        "ffn.experts.0.w1.weight": torch.full((256, 64), 0x22, dtype=torch.int8),
        "ffn.experts.0.w1.scale": twos(256, 4),
        "router.weight": torch.full((256, 128), 2.0),
        "router.scale": torch.full((128,), 3.0),
    }
    forms = {"attn.wq_a": "fp8_block", "ffn.experts.0.w1": "mxfp4", "router": "bf16"}
    for prefix, form in forms.items():
        weight = read(tensors, prefix, config)
        assert weight.format == form
        assert torch.equal(weight.dequantize(), torch.full((256, 128), 2.0))


def test_a_config_is_parsed_once_until_it_changes(monkeypatch):
    calls = []
    monkeypatch.setattr(
        checkpoint, "read_quantization", lambda c: calls.append(c) or read_quantization(c)
    )
    tensors, _ = nvfp4("modelopt", 7, 1.0, 1.0, "once")
    layers = {"o*": {"quant_algo": "NVFP4"}, "on*": {"quant_algo": "W4A16_NVFP4"}}
    config = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    assert [read(tensors, "once", config).weight_only for _ in range(3)] == [False] * 3
    assert len(calls) == 1
    # The first wildcard wins, so this changes a mapping that still compares equal.
    layers["o*"] = layers.pop("o*")
    assert read(tensors, "once", config).weight_only
    layers["on*"]["quant_algo"] = "NVFP4"
    assert not read(tensors, "once", config).weight_only


def test_a_config_may_be_parsed_already():
    tensors, _ = nvfp4("modelopt", 7, 1.0, 1.0)
    assert read(tensors, "w", read_quantization({"quant_algo": "W4A16_NVFP4"})).weight_only


@pytest.mark.parametrize("config", [MODELOPT, BLOCKS, compressed(), {"quant_method": "awq"}, None])
def test_an_unquantized_layer_that_the_config_does_not_list(config):
    dense = torch.randn(4, 8).bfloat16()
    weight = read({"w.weight": dense}, "w", config)
    assert (weight.format, weight.values.data_ptr()) == ("bf16", dense.data_ptr())


@pytest.mark.parametrize(
    ("scale", "form"),
    [
        (torch.full((3, 1, 1), 2.0), "fp8_tensor"),
        (torch.full((3, 136, 1), 2.0), "fp8_channel"),
        (torch.full((3, 2, 2), 2.0), "fp8_block"),
        (torch.full((3, 136, 5), 128, dtype=torch.uint8), "mxfp8"),
    ],
)
def test_stacked_experts(scale, form):
    weight = read({"w.weight": torch.ones(3, 136, 160).to(FP8), "w.weight_scale": scale}, "w")
    assert weight.format == form
    assert torch.equal(weight.dequantize(), torch.full((3, 136, 160), 2.0))


def changed(producer, **changes):
    tensors, _ = nvfp4(producer, 7, 1.0, 1.0)
    tensors |= {f"w.{name}": tensor for name, tensor in changes.items()}
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        ({}, None, "lacks w.weight"),
        (changed("modelopt", weight_scale=None), MODELOPT, "lacks w.weight_scale "),
        (changed("modelopt", weight_scale_2=None), None, "lacks w.weight_scale_2"),
        (changed("ct", weight_global_scale=None), compressed(), "lacks w.weight_global_scale"),
        (changed("ct", weight_global_scale=torch.zeros(1)), None, "global_scale: .*above zero"),
        (changed("ct", weight_scale=torch.ones(16, 4)), None, "w.weight_scale: .*got float32"),
        (changed("ct", weight_scale=torch.ones(4, 16).to(FP8)), None, r"\[16, 4\].*got \[4, 16\]"),
        (changed("ct", weight_zero_point=torch.ones(1)), None, "w.weight_zero_point: zero points"),
        (changed("ct"), compressed(FP4 | {"type": "int"}), "w.weight_packed: 4-bit int"),
        (changed("ct"), compressed(transform_config={"r": {}}), "w.weight_packed: rotated"),
        ({"w.weight": torch.ones(2, 2)}, compressed(transform_config={"r": {}}), "rotated"),
        (changed("ct"), BLOCKS, "w.weight_packed: fp8_block needs float8_e4m3fn, got uint8"),
        (changed("modelopt", input_scale=torch.ones(2)), None, r"w.input_scale: .*got \[2\]"),
        (changed("modelopt", weight_scale_2=-torch.ones(())), None, "scale_2: .*not negative"),
        (changed("modelopt", pre_quant_scale=torch.ones(64)), None, "w.pre_quant_scale: .*AWQ"),
        (changed("modelopt"), {"quant_algo": "NVFP4", "group_size": 32}, "w.weight: .*of 16"),
        (changed("modelopt"), {"quant_algo": "NVFP4", "ignore": 3}, "w: ignore: Expected `arr"),
        ({"w.qweight": torch.ones(2, 2).int()}, {"quant_method": "gptq"}, "w.qweight: .*GPTQ"),
        ({"w.weight": torch.ones(2, 2).to(FP8)}, BLOCKS, "lacks .*w.weight_scale_inv"),
        ({"w.weight": torch.ones(2)}, None, r"w.weight: must be \[N, K\]"),
        (fp8(torch.ones(3, 3)), None, r"scale_inv: .*\[2, 2\] \(blocks of 128x128\), got \[3, 3\]"),
        (fp8(torch.full((2, 2), torch.nan)), BLOCKS, "w.weight_scale_inv: scales must be finite"),
        # On 136x144, blocks of 96 give the same grid as blocks of 128.
        (fp8(torch.ones(2, 2)), BLOCKS | {"weight_block_size": [96, 96]}, "w.weight: .*96, 96"),
        (
            fp8(torch.ones(2, 2)),
            BLOCKS | {"weight_block_size": [96, 96], "ignored_layers": ["w"]},
            "w.weight: .*96, 96",
        ),
    ],
)
def test_errors_name_the_tensor_and_the_cause(tensors, config, message):
    with pytest.raises(ValueError, match=message):
        read(tensors, "w", config)


def test_damaged_tensors_give_a_value_error_or_the_same_weight():
    generator, refused = random.Random(0), 0
    damages = (
        lambda t: t.reshape(-1),
        lambda t: t[None, None],
        lambda t: t.reshape(-1)[:0],
        lambda t: t.repeat(*[2] * max(t.ndim, 1)),
        lambda t: torch.zeros(t.shape, dtype=torch.int32),
        lambda t: None,
    )
    files = [golden(name) for name in LINEARS]
    for _ in range(300):
        tensors, prefix, config = generator.choice(files)
        key = generator.choice([key for key in tensors if key.startswith(f"{prefix}.weight")])
        damaged = tensors | {key: generator.choice(damages)(tensors[key])}
        if key.endswith(("weight", "packed")) and damaged[key] is not None:
            damaged[key] = damaged[key].reshape(-1)
        try:
            weight = read({k: t for k, t in damaged.items() if t is not None}, prefix, config)
        except ValueError as error:
            refused += prefix in str(error)
        else:
            assert torch.equal(weight.dequantize(), tensors["dequantized"])
    assert refused > 200


@needs_shared
@pytest.mark.parametrize("folder", EXPORTS, ids=lambda folder: folder.name)
def test_an_exports_tensors_give_the_specs_that_its_config_promises(folder):
    tensors = load_file(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    groups = read_model(folder).layers
    promised = {name: group.spec for group in groups for name in group.names}
    prefixes = {key.rpartition(".")[0] for key in tensors if "_proj.weight" in key}
    for prefix in prefixes | {"lm_head"}:
        weight = read(tensors, prefix, config)
        found = {"format": weight.format, "weight_only": weight.weight_only}
        found["calibrated"] = weight.input_scale is not None
        if ".experts." in prefix:
            assert promised["experts"] == replace(promised["experts"], **found)
        else:
            assert promised[prefix.rpartition(".")[2]] == gp.GemmSpec(*weight.shape, **found)
    assert len(prefixes) >= 14
