"""Loading and saving single diffusers models."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import glowplug as gp
from glowplug.errors import UnsupportedWarning
from tests.checkpoints.int4_exports import Export
from tests.conversion.support import assert_same, decoded, formats_of, in_full
from tests.diffusers.support import (
    NUM_BLOCK_LAYERS,
    Flux,
    diffusers,
    flux_inputs,
    output_of,
    tiny_flux,
)
from tests.support import FORMATS, python

WEIGHTS = "diffusion_pytorch_model.safetensors"
TO_Q = "transformer_blocks.0.attn.to_q"
some_formats = pytest.mark.parametrize(
    "form", [pytest.param(f, marks=[] if f == "nvfp4" else pytest.mark.full) for f in FORMATS]
)


def config(quantize=None, **options):
    return gp.diffusers.GlowplugConfig(quantize=quantize, activations="a16", **options)


def load(folder, quantize=None, **options):
    return Flux.from_pretrained(folder, quantization_config=config(quantize, **options))


def write(folder, tensors, quantization=None):
    tiny_flux().save_config(folder)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / WEIGHTS)
    if quantization is not None:
        content = json.loads((folder / "config.json").read_text())
        content["quantization_config"] = quantization
        (folder / "config.json").write_text(json.dumps(content))
    return folder


@some_formats
def test_a_sharded_dense_checkpoint_is_quantized_and_reloads(flux_folder, form):
    model, info = Flux.from_pretrained(
        flux_folder, quantization_config=config(form, method="search"), output_loading_info=True
    )
    assert not any(info.values())
    formats = formats_of(model)
    assert list(formats.values()) == [form] * NUM_BLOCK_LAYERS
    assert model.glowplug_report.kept["proj_out"] == "it is outside the repeated blocks"
    assert_same(output_of(model), output_of(decoded(tiny_flux(), formats, "search")))

    newer = tiny_flux(seed=1)
    assert gp.WeightManager(model).reload(newer.state_dict()).graphs_valid
    assert_same(output_of(model), output_of(decoded(newer, formats, "search")))
    gp.WeightManager(model).reload(flux_folder)
    assert_same(output_of(model), output_of(decoded(tiny_flux(), formats, "search")))


@pytest.mark.full
def test_patterns_ignore_and_strict(flux_folder):
    patterns = {"*.ff.*": "nvfp4", "*": "mxfp8"}
    with pytest.raises(ValueError, match=r"x_embedder.*multiple of 32"):
        load(flux_folder, patterns, strict=True)
    with pytest.warns(UnsupportedWarning, match="x_embedder"):
        load(flux_folder, patterns)
    formats = formats_of(load(flux_folder, patterns, ignore=["x_embedder", TO_Q], strict=True))
    assert (formats["transformer_blocks.0.ff.net.2"], formats["proj_out"]) == ("nvfp4", "mxfp8")
    assert TO_Q not in formats


def test_modules_kept_in_float32_stay_so(flux_folder, monkeypatch):
    monkeypatch.setattr(Flux, "_keep_in_fp32_modules", ["to_q"])
    model = Flux.from_pretrained(
        flux_folder, quantization_config=config("nvfp4", strict=True), dtype=torch.bfloat16
    )
    attention = model.transformer_blocks[0].attn
    assert torch.equal(attention.to_q.weight, tiny_flux().get_submodule(TO_Q).weight)
    assert attention.to_k.dtype == model.dtype == torch.bfloat16


def test_one_device_in_a_map_is_taken_and_the_disk_is_refused(flux_folder, tmp_path):
    options = {"quantization_config": config("nvfp4")}
    model = Flux.from_pretrained(flux_folder, device_map="cpu", **options)
    assert_same(output_of(model), output_of(decoded(tiny_flux(), formats_of(model))))
    with pytest.raises(ValueError, match="onto one device"):
        Flux.from_pretrained(flux_folder, device_map={"": "disk"}, **options)


@pytest.mark.full
def test_a_single_file(flux_folder, tmp_path):
    file = write(tmp_path, tiny_flux().state_dict()) / WEIGHTS
    model = Flux.from_single_file(
        str(file), config=str(flux_folder), quantization_config=config("mxfp4")
    )
    assert len(formats_of(model)) == NUM_BLOCK_LAYERS
    assert_same(output_of(model), output_of(decoded(tiny_flux(), formats_of(model))))


def export(producer):
    """Return the tensors and the config of a quantized checkpoint, and the model that it means."""
    model = tiny_flux()
    tensors = copy.deepcopy(model.state_dict())
    for path, layer in model.named_modules():
        if ".attn.to_" not in path or not isinstance(layer, nn.Linear):
            continue
        if producer == "modelopt":
            weight = gp.quantize(layer.weight, "nvfp4")
            tensors[f"{path}.weight"] = weight.values
            tensors[f"{path}.weight_scale"] = weight.scales.view(torch.float8_e4m3fn)
            tensors[f"{path}.weight_scale_2"] = weight.global_scale[0].clone()
            tensors[f"{path}.input_scale"] = torch.tensor(0.01)
            layer.weight.copy_(weight.dequantize())
        else:
            scale = layer.weight.abs().amax(1, keepdim=True) / 448
            tensors[f"{path}.weight"] = (layer.weight / scale).to(torch.float8_e4m3fn)
            tensors[f"{path}.weight_scale"] = scale
            layer.weight.copy_(tensors[f"{path}.weight"].float() * scale)
    if producer == "modelopt":
        return tensors, {"quant_method": "modelopt", "quant_algo": "NVFP4"}, model
    if producer == "no config":
        return tensors, None, model
    weights = {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return tensors, {"quant_method": "compressed-tensors", "config_groups": groups}, model


@pytest.mark.parametrize("producer", ["modelopt", *in_full("compressed-tensors", "no config")])
def test_a_quantized_checkpoint_stays_packed_and_saves(producer, tmp_path):
    tensors, quantization, meant = export(producer)
    write(tmp_path, tensors, quantization)
    model = load(tmp_path)
    form = "nvfp4" if producer == "modelopt" else "fp8_channel"
    assert list(formats_of(model).values()) == [form] * 8
    assert_same(output_of(model), output_of(meant))

    model.save_pretrained(tmp_path / "saved")
    again = Flux.from_pretrained(tmp_path / "saved")
    assert again.get_submodule(TO_Q).spec == model.get_submodule(TO_Q).spec
    for folder in tmp_path, tmp_path / "saved":
        ignoring = load(folder, ignore=TO_Q)
        assert type(ignoring.get_submodule(TO_Q)) is nn.Linear
        assert_same(output_of(ignoring), output_of(meant))
    with pytest.raises(ValueError, match=f"to mxfp4: it is already {form}"):
        load(tmp_path, "mxfp4")


def test_an_int4_checkpoint_keeps_its_groups_when_it_is_saved(tmp_path):
    export, meant = Export("gptq", 32, act_order=True), tiny_flux()
    weight = meant.get_submodule(TO_Q).weight
    stored, dense = export.module(TO_Q, *weight.shape)
    weight.copy_(dense)
    tensors = {name: t for name, t in meant.state_dict().items() if name != f"{TO_Q}.weight"}
    model = load(write(tmp_path, tensors | stored, export.config))
    assert_same(output_of(model), output_of(meant))
    model.save_pretrained(tmp_path / "saved")
    again = Flux.from_pretrained(tmp_path / "saved")
    assert again.get_submodule(TO_Q).spec.act_order
    assert_same(output_of(again), output_of(meant))


@pytest.mark.full
def test_weights_in_fp8_with_no_scales_count_as_dense(tmp_path):
    dense = tiny_flux().to(torch.float8_e4m3fn)
    model = load(write(tmp_path, dense.state_dict()), "mxfp8")
    assert_same(output_of(model), output_of(decoded(dense.float(), formats_of(model))))


@pytest.mark.parametrize(
    ("changes", "quantization", "message"),
    [
        ({f"{TO_Q}.weight": None}, None, r"lacks .*to_q\.weight"),
        ({f"{TO_Q}.bias": None}, None, r"lacks .*to_q\.bias"),
        ({f"{TO_Q}.weight": None, f"{TO_Q}.bias": None}, None, r"lacks .*to_q\.weight"),
        ({f"{TO_Q}.weight": torch.ones(32, 64)}, None, "to_q"),
        ({f"{TO_Q}.weight": torch.full((64, 64), torch.nan)}, None, "to_q holds NaN"),
        ({"transformer_blocks.0.attn.norm_q.weight_scale": torch.ones(1)}, None, "only linear"),
        ({}, {"quant_method": "bitsandbytes"}, "not supported"),
        ({}, {"quant_method": "glowplug", "version": 2}, "version 2"),
        ({}, {"quant_method": "glowplug", "version": 1, "groups": 3}, "groups"),
    ],
)
def test_a_bad_checkpoint_is_refused_by_name(changes, quantization, message, tmp_path):
    tensors = {n: t for n, t in (tiny_flux().state_dict() | changes).items() if t is not None}
    with pytest.raises(ValueError, match=message):
        load(write(tmp_path, tensors, quantization), "nvfp4")


@some_formats
@pytest.mark.parametrize("origin", [*in_full("from_pretrained"), "convert"])
def test_a_saved_model_loads_as_it_was(flux_folder, form, origin, tmp_path):
    if origin == "convert":
        model = gp.convert(tiny_flux(), {"*.attn": "mxfp8", "*blocks": form}, method="search")
    else:
        model = load(flux_folder, form, method="search")
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    again = Flux.from_pretrained(tmp_path)
    assert formats_of(again) == formats_of(model)
    assert again.get_submodule(TO_Q).weight_methods == {"weight": "search"}
    torch.testing.assert_close(again.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert_same(output_of(again), output_of(model))


def test_a_state_dict_with_no_formats_is_not_taken_for_a_checkpoint(flux_folder, tmp_path):
    load(flux_folder, "nvfp4").save_pretrained(tmp_path)
    write(tmp_path, load_file(tmp_path / WEIGHTS))
    with pytest.raises(ValueError, match="names no format"):
        load(tmp_path, "nvfp4")


@pytest.mark.full
def test_diffusers_alone_refuses_a_saved_model(flux_folder, tmp_path):
    load(flux_folder, "nvfp4").save_pretrained(tmp_path)
    code = f"import diffusers; diffusers.FluxTransformer2DModel.from_pretrained({str(tmp_path)!r})"
    assert "Unknown quantization type, got glowplug" in python("-c", code, check=False).stderr


def test_the_config_checks_its_arguments_and_survives_json():
    given = config({"*.ff": "NVFP4", "*": None}, ignore="proj_out", backend=["triton", "torch"])
    assert type(given).from_dict(json.loads(given.to_json_string())) == given != config()
    for options in {"quantize": "fp9"}, {"method": "best"}, {"ignore": [""]}:
        with pytest.raises(ValueError, match=r"fp9|best|empty"):
            config(**options)


def test_layerwise_casting_skips_our_layers_and_is_refused_with_offload(flux_folder):
    model = load(flux_folder, "nvfp4")
    twin = decoded(tiny_flux(), formats_of(model))
    model.enable_layerwise_casting(compute_dtype=torch.float32)
    twin.enable_layerwise_casting(compute_dtype=torch.float32, skip_modules_pattern=None)
    assert model.context_embedder.weight.dtype == torch.float8_e4m3fn
    for path in formats_of(model):
        twin.set_submodule(path, model.get_submodule(path))
    assert_same(output_of(model), output_of(twin))
    with pytest.raises(ValueError, match="layerwise casting"):
        gp.blocks.offload_blocks(model, "cpu")


def test_group_offload_is_refused_in_either_order(flux_folder):
    options = {"onload_device": torch.device("cpu"), "offload_type": "leaf_level"}
    with pytest.raises(ValueError, match="offload_blocks"):
        diffusers.hooks.apply_group_offloading(load(flux_folder, "nvfp4"), **options)
    dense = tiny_flux()
    dense.enable_group_offload(**options)
    with pytest.raises(ValueError, match="group offload"):
        gp.convert(dense, "nvfp4")
    with pytest.raises(ValueError, match="group offload"):
        gp.blocks.offload_blocks(dense, "cpu")


@pytest.mark.full
@pytest.mark.parametrize("tool", ["ours", "ours, offloaded", "diffusers"])
def test_regional_compile(flux_folder, tool):
    model = load(flux_folder, "nvfp4")
    expected = output_of(model)
    if tool == "diffusers":
        model.compile_repeated_blocks(backend="aot_eager", fullgraph=True)
    else:
        gp.blocks.regionally_compile(model, backend="aot_eager", fullgraph=True)
    if tool == "ours, offloaded":
        gp.blocks.offload_blocks(model, "cpu")
    assert_same(output_of(model), expected)


@pytest.mark.full
@pytest.mark.parametrize("family", ["wan", "sd3", "unet"])
@torch.no_grad()
def test_other_families(family, tmp_path):
    if family == "wan":
        dense = diffusers.WanTransformer3DModel(
            num_attention_heads=2,
            attention_head_dim=16,
            in_channels=4,
            out_channels=4,
            text_dim=32,
            freq_dim=32,
            ffn_dim=32,
            num_layers=1,
            rope_max_seq_len=32,
        )
        latents = torch.randn(1, 4, 1, 4, 4)
    elif family == "sd3":
        dense = diffusers.SD3Transformer2DModel(
            sample_size=8,
            in_channels=4,
            num_layers=2,
            attention_head_dim=16,
            num_attention_heads=2,
            caption_projection_dim=32,
            joint_attention_dim=32,
            pooled_projection_dim=32,
        )
        latents = torch.randn(1, 4, 8, 8)
    else:
        dense = diffusers.UNet2DConditionModel(
            block_out_channels=(32, 32),
            layers_per_block=1,
            down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
            cross_attention_dim=32,
        )
        latents = torch.randn(1, 4, 8, 8)
    dense.eval().save_pretrained(tmp_path)
    loaded = type(dense).from_pretrained(tmp_path, quantization_config=config("nvfp4", strict=True))
    converted = gp.convert(copy.deepcopy(dense), "nvfp4", activations="a16", strict=True)
    inputs = latents, torch.ones(1), torch.randn(1, 3, 32)
    if family == "sd3":
        inputs = latents, torch.randn(1, 3, 32), torch.randn(1, 32), torch.ones(1)
    for model in loaded, converted:
        assert len(formats_of(model)) >= 10
        assert_same(model(*inputs).sample, decoded(dense, formats_of(model))(*inputs).sample)


def test_a_loaded_model_counts_and_casts_as_a_dense_one_does(flux_folder):
    model = load(flux_folder, "nvfp4")
    assert model.num_parameters() == tiny_flux().num_parameters()
    expected = output_of(model)
    for cast in model.double, lambda: model.to(dtype=torch.float64):
        with pytest.raises(ValueError, match="float64"):
            cast()
        assert torch.equal(output_of(model), expected)
    rounded = output_of(model.to(torch.bfloat16), dtype=torch.bfloat16)
    torch.testing.assert_close(rounded.float(), expected, atol=0.1, rtol=0)


@pytest.mark.full
def test_an_adapter_is_trained_and_saved(flux_folder, tmp_path):
    peft = pytest.importorskip("peft")
    model = load(flux_folder, "nvfp4").requires_grad_(False)
    twin = decoded(tiny_flux(), formats_of(model))
    model.add_adapter(peft.LoraConfig(target_modules=["to_q", "to_v"]))
    model.enable_gradient_checkpointing()
    before = output_of(model)
    model(**flux_inputs()).sample.square().sum().backward()
    torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.05).step()
    assert not torch.allclose(output_of(model), before, atol=0.01)

    model.save_lora_adapter(tmp_path)
    twin.load_lora_adapter(tmp_path, prefix=None, weight_name="pytorch_lora_weights.safetensors")
    assert_same(output_of(model), output_of(twin))


def test_a_format_that_reaches_no_layer_warns(tmp_path):
    # A VAE has its linear layers outside the blocks that it declares.
    diffusers.AutoencoderKL(block_out_channels=(32,)).save_pretrained(tmp_path)
    with pytest.warns(UnsupportedWarning, match="no layer of AutoencoderKL is quantized"):
        diffusers.AutoencoderKL.from_pretrained(tmp_path, quantization_config=config("nvfp4"))
    patterns = config({"*.to_q": "nvfp4"})
    vae = diffusers.AutoencoderKL.from_pretrained(tmp_path, quantization_config=patterns)
    assert len(vae.glowplug_report.converted) == 2


def test_strict_still_holds_when_the_model_meets_its_gpu(tmp_path):
    tiny_flux().save_pretrained(tmp_path)
    model = load(tmp_path, "nvfp4", strict=True).to("meta")
    with pytest.raises(gp.WarmupError, match=r"strict=True, and .* slow torch back end"):
        gp.warm_up(model, target="sm90")
