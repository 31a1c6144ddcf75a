"""`from_pretrained` onto a GPU."""

import pytest
import torch

import glowplug as gp
from tests.hf.support import error, tiny, transformers

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_model_goes_to_the_gpu_and_gives_the_cpus_logits(family, tmp_path):
    tiny(family).bfloat16().save_pretrained(tmp_path)
    options = {"quantize": "fp8_channel", "activations": "a16"}
    config = gp.hf.GlowplugConfig(**options, strict=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
    assert all(tensor.is_cuda for tensor in (*model.parameters(), *model.buffers()))

    ids = torch.randint(2, 96, (2, 9))
    expected = gp.hf.load(tmp_path, device="cpu", **options)(ids).logits.float()
    gp.warm_up(model, max_tokens=32, max_seq_len=256)
    with gp.freeze():
        # Routing may differ at a near tie.
        assert error(model(ids.cuda()).logits, expected) < 0.1
        assert model.generate(ids.cuda(), max_new_tokens=3).shape == (2, 12)
