"""Batch invariance on a card: its tensor cores, its CUDA graphs and sizes that a CPU cannot run."""

import pytest
import torch

import glowplug as gp
from tests.hf.invariance.support import logits_by_way, ways_that_differ
from tests.hf.support import SIZES, transformers

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.filterwarnings("error::glowplug.errors.UnsupportedWarning"),
]

_WIDE = {"hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 128}
MODELS = {
    "qwen3": {"intermediate_size": 4096, "vocab_size": 8192},
    "qwen3_moe": {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 768},
}
# The sequence has three segments of keys. The batch takes the tallest tiles in prefill.
LENGTH, OTHERS = 1100, (1500, *[40] * 38)


def logits_on_the_card(model_type, **options):
    config = transformers.AutoConfig.for_model(model_type, **SIZES | _WIDE | MODELS[model_type])
    with torch.device("cuda"):
        stock = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model = gp.hf.convert(stock, **options)
    gp.warm_up(model, max_tokens=8192, max_seq_len=2048, cudagraph_capture_sizes=[1, 48])
    with gp.freeze(), torch.no_grad():
        return logits_by_way(model, LENGTH, OTHERS, steps=4)


@pytest.mark.parametrize("model_type", MODELS)
@pytest.mark.parametrize(
    ("quantize", "fuse"), [(None, True), ("fp8_block", True), ("nvfp4", True), ("fp8_block", False)]
)
def test_logits_have_the_same_bits_in_any_batch(model_type, quantize, fuse):
    if quantize is not None and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("Triton needs SM89 or newer to read FP8")
    by_way = logits_on_the_card(model_type, quantize=quantize, fuse=fuse, batch_invariant=True)
    assert ways_that_differ(by_way) == []


@pytest.mark.parametrize("model_type", MODELS)
def test_without_the_flag_they_differ(model_type):
    assert ways_that_differ(logits_on_the_card(model_type))
