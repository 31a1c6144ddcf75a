"""Whole models whose checkpoints use the less usual spellings, against their decoded weights."""

import json

import pytest
import torch

import glowplug as gp
from tests.checkpoints.exports import as_compressed_tensors, named, random_export, write_folder
from tests.checkpoints.test_configs import QUARK_FP8, ct_config, quark_config, quark_module

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.full

SIZES = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 32, "vocab_size": 32}
SIZES |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
SIZES |= {"num_local_experts": 2, "num_experts_per_tok": 1, "pad_token_id": 0, "eos_token_id": 1}
ATTENTION = "model.layers.0.self_attn"
QUARK_KEYS = quark_module("fp8_tensor") | {"output_tensors": QUARK_FP8}


def renamed(**names):
    return lambda tensors: {names.get(name, name): tensor for name, tensor in tensors.items()}


# The formats of attention and of the rest, how tensors are named, the KV scales, and the config.
CASES = {
    "first fp8": (
        ("fp8_tensor", "fp8_tensor"),
        renamed(input_scale="act_scale"),
        {"kv_scale": 2.0},
        {"quant_method": "fp8", "activation_scheme": "static"},
    ),
    "mistral": (
        ("fp8_tensor", "fp8_tensor"),
        renamed(input_scale="qscale_act", weight_scale="qscale_weight"),
        {"k_fake_quantizer.qscale_act": 2.0, "v_fake_quantizer.qscale_act": 3.0},
        {"quant_method": "fp8", "activation_scheme": "static"},
    ),
    "fbgemm": (
        ("fp8_channel", "fp8_channel"),
        lambda tensors: tensors | {"input_scale_ub": torch.tensor([1200.0])},
        {"attn.k_scale": 2.0, "attn.v_scale": 3.0, "attn.q_scale": 4.0},
        {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0},
    ),
    "quark": (
        ("fp8_tensor", "mxfp4"),
        renamed(),
        {"k_proj.output_scale": 2.0, "v_proj.output_scale": 3.0, "prob_output_scale": 4.0},
        quark_config(
            "mxfp4",
            layer_quant_config={"*k_proj": QUARK_KEYS, "*self_attn*": quark_module("fp8_tensor")},
            exclude=["lm_head", "*.gate"],
        ),
    ),
    "two groups": (
        ("fp8_channel", "nvfp4"),
        as_compressed_tensors,
        {"k_cache.scale": 2.0, "v_cache.scale": 3.0, "q.scale": 4.0},
        ct_config([("fp8_channel", ["Linear"]), ("nvfp4", [r"re:.*\.mlp\..*proj"])]),
    ),
}


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize("case", CASES)
def test_a_model_gives_the_logits_of_its_decoded_weights(case, family, tmp_path):
    from safetensors.torch import load_file, save_file

    (attention_format, other_format), spell, kv_scales, section = CASES[case]
    auto, config = (
        transformers.AutoModelForCausalLM,
        transformers.AutoConfig.for_model(family, **SIZES),
    )
    auto.from_config(config).save_pretrained(tmp_path)
    dense = load_file(tmp_path / "model.safetensors")
    tensors = named(ATTENTION, {name: torch.tensor(scale) for name, scale in kv_scales.items()})
    for name, tensor in dense.items():
        if "_proj." not in name and ".experts." not in name:
            tensors[name] = tensor
            continue
        form = attention_format if ATTENTION in name else other_format
        stored, values = random_export(form, *tensor.shape)
        dense[name] = values.float()
        if ".experts.1." in name and case != "two groups":
            stored.pop("input_scale", None)
        tensors |= named(name.removesuffix(".weight"), spell(stored))
    (decoded := tmp_path / "decoded").mkdir()
    save_file(dense, decoded / "model.safetensors", {"format": "pt"})
    config.save_pretrained(decoded)
    (folder := tmp_path / "quantized").mkdir()
    write_folder(folder, tensors, section)
    values = json.loads((tmp_path / "config.json").read_text()) | {"quantization_config": section}
    (folder / "config.json").write_text(json.dumps(values))

    ids, options = torch.randint(32, (2, 5)), {"dtype": torch.float32, "activations": "a16"}
    with torch.no_grad():
        logits = gp.hf.load(folder, device="cpu", kv_dtype="float32", **options)(ids).logits
        torch.testing.assert_close(
            logits, auto.from_pretrained(decoded)(ids).logits, atol=1e-4, rtol=1e-4
        )

    ours = gp.hf.GlowplugConfig(kv_dtype="fp8")
    model = auto.from_pretrained(folder, quantization_config=ours, device_map="cpu")
    attention = model.get_submodule(ATTENTION)
    assert (attention.paged.k_scale, attention.paged.v_scale) == (
        2,
        2 if "kv_scale" in kv_scales else 3,
    )
    assert attention.q_proj.spec.format == attention_format
    assert attention.q_proj.spec.calibrated == (attention_format == "fp8_tensor")
    assert not model.glowplug_report.unused
