"""The tiny Flux pipeline on a real GPU, with each kind of offload."""

import pytest
import torch

import glowplug as gp
from tests.conversion.support import decoded, formats_of
from tests.diffusers.support import image_of, load_pipeline, psnr

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("placement", ["to", "device_map", "blocks", "model", "sequential"])
@pytest.mark.parametrize("form", ["fp8_channel", "nvfp4"])
def test_the_image_matches_decoded_weights_and_nothing_compiles(pipeline_folder, form, placement):
    config = gp.diffusers.GlowplugConfig(quantize=form, activations="a16", backend="triton")
    options = {"device_map": "cuda"} if placement == "device_map" else {}
    pipeline = load_pipeline(pipeline_folder, config, dtype=torch.float16, **options)
    twin = load_pipeline(pipeline_folder, dtype=torch.float16)
    twin.transformer = decoded(twin.transformer, formats_of(pipeline.transformer))
    if placement == "to":
        pipeline.to("cuda")
    elif placement == "blocks":
        gp.blocks.offload_blocks(pipeline.transformer, "cuda")
        for model in pipeline.text_encoder, pipeline.text_encoder_2, pipeline.vae:
            model.to("cuda")
    elif placement != "device_map":
        getattr(pipeline, f"enable_{placement}_cpu_offload")()
    gp.warm_up(pipeline, max_tokens=512)
    with gp.freeze():
        image = image_of(pipeline)
        assert torch.equal(image_of(pipeline), image)
    assert psnr(image, image_of(twin.to("cuda"))) > 40
