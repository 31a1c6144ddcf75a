"""A tiny Flux pipeline: its images, warmup, offload and adapters."""

import inspect

import pytest
import torch

import glowplug as gp
from tests.conversion.support import assert_same, decoded, formats_of
from tests.diffusers.support import (
    NUM_BLOCK_LAYERS,
    diffusers,
    flux_inputs,
    image_of,
    load_pipeline,
    psnr,
    tiny_flux,
)
from tests.support import FORMATS

# The least PSNR against the dense image, in dB.
FP4_PSNR, FP8_PSNR = 35, 45


def config(quantize="nvfp4", **options):
    return gp.diffusers.GlowplugConfig(quantize=quantize, **{"activations": "a16"} | options)


@pytest.fixture(scope="module")
def dense_image(pipeline_folder):
    return image_of(load_pipeline(pipeline_folder))


@pytest.mark.parametrize(
    "form", [pytest.param(f, marks=[] if f == "nvfp4" else pytest.mark.full) for f in FORMATS[1:]]
)
def test_the_image_is_close_to_the_dense_one(pipeline_folder, dense_image, form):
    pipeline = load_pipeline(pipeline_folder, config(form))
    assert list(formats_of(pipeline.transformer).values()) == [form] * NUM_BLOCK_LAYERS
    found = psnr(image_of(pipeline), dense_image)

    # The control: other weights in the quantized layers, and only there.
    other = tiny_flux(seed=1).state_dict()
    wrong = {f"{path}.weight": other[f"{path}.weight"] for path in formats_of(pipeline.transformer)}
    gp.WeightManager(pipeline.transformer).reload(wrong, partial=True)
    control = psnr(image_of(pipeline), dense_image)
    print(f"{form}: {found:.1f} dB; with other weights {control:.1f} dB")
    assert found > (FP4_PSNR if "fp4" in form else FP8_PSNR)
    assert control < FP4_PSNR


def test_both_configs_take_the_same_arguments():
    classes = gp.diffusers.GlowplugConfig, gp.hf.GlowplugConfig
    ours, theirs = (set(inspect.signature(cls).parameters) for cls in classes)
    assert ours == theirs


@pytest.mark.full
@pytest.mark.parametrize("by", ["quant_backend", "quant_mapping"])
def test_text_encoders_are_quantized_too_and_the_pipeline_saves(pipeline_folder, by, tmp_path):
    options = {"quantize": "fp8_channel", "activations": "a16", "strict": True}
    if by == "quant_backend":
        arguments = {"quant_backend": "glowplug", "quant_kwargs": options}
    else:
        configs = {
            "transformer": gp.diffusers.GlowplugConfig(**options),
            "text_encoder_2": gp.hf.GlowplugConfig(**options),
        }
        arguments = {"quant_mapping": configs}
    pipeline = load_pipeline(pipeline_folder, diffusers.PipelineQuantizationConfig(**arguments))
    assert len(formats_of(pipeline.transformer)) == NUM_BLOCK_LAYERS
    assert len(formats_of(pipeline.text_encoder_2)) >= 5

    twin = load_pipeline(pipeline_folder)
    for name in "transformer", "text_encoder", "text_encoder_2", "vae":
        setattr(twin, name, decoded(getattr(twin, name), formats_of(getattr(pipeline, name))))
    assert_same(image_of(pipeline), image_of(twin))

    pipeline.save_pretrained(tmp_path)
    again = diffusers.PipelineQuantizationConfig(
        quant_backend="glowplug",
        quant_kwargs={"activations": "a16"},
        components_to_quantize=["text_encoder", "text_encoder_2"],
    )
    assert_same(image_of(load_pipeline(tmp_path, again)), image_of(pipeline))


@pytest.fixture
def cpu_as_accelerator(monkeypatch):
    """diffusers gives the device an index, and accelerate fails on "cpu:0"."""
    accelerate = pytest.importorskip("accelerate")
    cpu_offload = accelerate.cpu_offload

    def on_cpu(model, device, **options):
        return cpu_offload(model, torch.device("cpu"), **options)

    monkeypatch.setattr(accelerate, "cpu_offload", on_cpu)
    monkeypatch.setattr("diffusers.pipelines.pipeline_utils.get_device", lambda: "cpu:0")


@pytest.mark.usefixtures("cpu_as_accelerator")
@pytest.mark.full
@pytest.mark.parametrize("kind", ["blocks", "model", "sequential"])
def test_offload_changes_no_image(pipeline_folder, kind):
    pipeline = load_pipeline(pipeline_folder, config())
    expected = image_of(pipeline)
    layer = pipeline.transformer.transformer_blocks[0].attn.to_q
    with pytest.raises(ValueError, match="offload_blocks"):
        pipeline.enable_group_offload(torch.device("cpu"), offload_type="leaf_level")
    assert not hasattr(pipeline.vae, "_diffusers_hook")

    if kind == "blocks":
        gp.blocks.offload_blocks(pipeline.transformer, "cpu")
        with pytest.raises(ValueError, match="restore_blocks"):
            pipeline.enable_sequential_cpu_offload(device="cpu")
    else:
        getattr(pipeline, f"enable_{kind}_cpu_offload")(device="cpu")
        with pytest.raises(ValueError, match="accelerate decides"):
            gp.blocks.offload_blocks(pipeline.transformer, "cpu")
    assert layer.weights_on_host == (kind != "model")
    assert torch.equal(image_of(pipeline), expected)
    if kind == "sequential":
        pipeline.remove_all_hooks()
        assert not layer.weights_on_host
        assert torch.equal(image_of(pipeline), expected)


@pytest.mark.usefixtures("cpu_as_accelerator")
@pytest.mark.full
@pytest.mark.parametrize("offload", [False, True])
def test_lora_matches_the_same_adapter_on_decoded_weights(pipeline_folder, offload, tmp_path):
    pytest.importorskip("peft")
    pipeline, twin = load_pipeline(pipeline_folder, config()), load_pipeline(pipeline_folder)
    twin.transformer = decoded(twin.transformer, formats_of(pipeline.transformer))
    plain = image_of(pipeline)
    if offload:
        pipeline.enable_sequential_cpu_offload(device="cpu")
    for name in "first", "second":
        adapter = {}
        for path in "transformer_blocks.0.attn.to_q", "single_transformer_blocks.0.attn.to_v":
            adapter[f"transformer.{path}.lora_A.weight"] = torch.randn(4, 64) / 2
            adapter[f"transformer.{path}.lora_B.weight"] = torch.randn(64, 4) / 2
        for each in pipeline, twin:
            each.load_lora_weights(dict(adapter), adapter_name=name)
        image = image_of(pipeline)
        assert_same(image, image_of(twin))
        assert psnr(image, plain) < 40

    with pytest.raises(ValueError, match="has adapters"):
        pipeline.transformer.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())
    with pytest.raises(RuntimeError, match="merge"):
        pipeline.fuse_lora()
    assert torch.equal(image_of(pipeline), image)
    pipeline.unload_lora_weights()
    assert torch.equal(image_of(pipeline), plain)


@pytest.mark.full
@pytest.mark.parametrize("placement", ["resident", "blocks offloaded", "model offloaded"])
@torch.no_grad()
def test_nothing_compiles_after_a_pipeline_s_warmup(pipeline_folder, placement):
    # Each case has a format and a target of its own, whose binaries no other has loaded.
    form, target = {
        "resident": ("nvfp4", "sm121"),
        "blocks offloaded": ("fp8_block", "sm89"),
        "model offloaded": ("mxfp4", "sm86"),
    }[placement]
    options = {"dtype": torch.bfloat16}
    pipeline = load_pipeline(pipeline_folder, config(form, activations="auto"), **options)
    model = pipeline.transformer

    def step(tokens):
        return model(**flux_inputs(tokens, torch.bfloat16, "meta")).sample

    with gp.offline(target):
        if placement == "resident":
            model.to("meta")
        elif placement == "blocks offloaded":
            gp.blocks.offload_blocks(model, "meta")
        else:
            hooks = pytest.importorskip("accelerate.hooks")
            hooks.add_hook_to_module(model, hooks.CpuOffload(torch.device("meta")))
        if placement != "model offloaded":
            with gp.freeze(), pytest.raises(gp.LateCompileError):
                step(12)
        report = gp.warm_up(pipeline, max_tokens=1100)
        assert report.binaries
        with gp.freeze():
            for tokens in (*range(1, 40), 63, 64, 65, 128, 255, 256, 500, 1024):
                assert step(tokens).shape == (1, tokens, 16)
        assert model.transformer_blocks[0].attn.to_q.backend == "triton"


@pytest.mark.full
def test_another_pipeline_is_made_from_a_loaded_one(pipeline_folder):
    config = gp.diffusers.GlowplugConfig("nvfp4")
    pipeline = load_pipeline(pipeline_folder, config)
    assert torch.equal(image_of(diffusers.FluxPipeline.from_pipe(pipeline)), image_of(pipeline))
