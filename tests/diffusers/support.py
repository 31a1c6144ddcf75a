"""A tiny random Flux pipeline."""

import pytest
import torch

from tests.hf.support import transformers

diffusers = pytest.importorskip("diffusers")
pytest.importorskip("glowplug.diffusers")

Flux = diffusers.FluxTransformer2DModel
WIDTH = 64
# Of the model that `tiny_flux` makes.
NUM_BLOCK_LAYERS = 20
_WORDS = ["<pad>", "<unknown>", "a", "red", "cat"]


def tiny_flux(seed=0):
    torch.manual_seed(seed)
    model = Flux(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=32,
        num_attention_heads=2,
        joint_attention_dim=WIDTH,
        pooled_projection_dim=WIDTH,
        axes_dims_rope=(8, 12, 12),
    )
    # With torch's initial values, the blocks would hardly change the output.
    for name, parameter in model.eval().requires_grad_(False).named_parameters():
        if "blocks." in name and parameter.ndim == 2:
            parameter.mul_(3)
    return model


def flux_inputs(tokens=12, dtype=torch.float32, device="cpu"):
    sizes = {
        "hidden_states": (1, tokens, 16),
        "encoder_hidden_states": (1, 5, WIDTH),
        "pooled_projections": (1, WIDTH),
        "timestep": (1,),
        "img_ids": (tokens, 3),
        "txt_ids": (5, 3),
    }
    generator = torch.Generator().manual_seed(0)
    return {
        name: torch.rand(size, generator=generator).to(device, dtype)
        for name, size in sizes.items()
    }


@torch.no_grad()
def output_of(model, **options):
    return model(**flux_inputs(**options)).sample


def _tokenizer():
    import tokenizers

    token_ids = {word: index for index, word in enumerate(_WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(token_ids, unk_token="<unknown>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", model_max_length=8
    )


def tiny_pipeline():
    transformer = tiny_flux()
    clip = transformers.CLIPTextConfig(
        vocab_size=len(_WORDS),
        hidden_size=WIDTH,
        intermediate_size=WIDTH,
        num_hidden_layers=1,
        num_attention_heads=2,
        bos_token_id=0,
        eos_token_id=2,
    )
    t5 = transformers.T5Config(
        vocab_size=len(_WORDS), d_model=WIDTH, d_kv=32, d_ff=WIDTH, num_layers=1, num_heads=2
    )
    vae = diffusers.AutoencoderKL(
        block_out_channels=(32,),
        latent_channels=4,
        norm_num_groups=8,
        shift_factor=0.0,
        scaling_factor=1.0,
    )
    pipeline = diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=vae.eval(),
        text_encoder=transformers.CLIPTextModel(clip).eval(),
        tokenizer=_tokenizer(),
        text_encoder_2=transformers.T5EncoderModel(t5).eval(),
        tokenizer_2=_tokenizer(),
        transformer=transformer,
    )
    return pipeline


def load_pipeline(folder, config=None, **options):
    """`config` is for the transformer alone, unless it is one for a pipeline."""
    if config is not None and not isinstance(config, diffusers.PipelineQuantizationConfig):
        config = diffusers.PipelineQuantizationConfig(quant_mapping={"transformer": config})
    return diffusers.FluxPipeline.from_pretrained(folder, quantization_config=config, **options)


def image_of(pipeline, size=16):
    """Return `[3, size, size]`, with values from 0 to 1."""
    pipeline.set_progress_bar_config(disable=True)
    images = pipeline(
        "a red cat",
        height=size,
        width=size,
        num_inference_steps=4,
        max_sequence_length=8,
        generator=torch.Generator().manual_seed(0),
        output_type="pt",
    ).images
    return images[0].float().cpu()


def psnr(image, reference):
    """Return the peak signal-to-noise ratio in dB."""
    return float(-10 * (image - reference).square().mean().log10())
