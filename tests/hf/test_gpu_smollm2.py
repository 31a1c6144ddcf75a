"""A whole model of SmolLM2-135M's shapes, with random weights, under `freeze` and CUDA graphs."""

import copy

import pytest
import torch

import glowplug as gp
from glowplug.layers.base import Layer
from tests.hf.support import transformers
from tests.support import BF16, triton_compiles

pytestmark = pytest.mark.gpu

SHAPES = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
}
PROMPT_TOKENS, NEW_TOKENS = 70, 8
# The error of a row of logits, relative to its size. It comes from rounding in 30 layers.
TOLERANCE = 0.05


def random_model():
    # With no end token, generation runs to its full length.
    config = transformers.AutoConfig.for_model("llama", **SHAPES, eos_token_id=None)
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=BF16).eval()


def with_rounded_weights(stock, form):
    """Return stock transformers in float32, with the weights that quantizing to `form` leaves."""
    for module in stock.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.data = gp.quantize(module.weight.data, form).dequantize()
    return stock.float()


@pytest.mark.parametrize("form", ["nvfp4", "fp8_block"])
@torch.no_grad()
def test_it_generates_from_graphs_with_no_late_compile(form, monkeypatch, record_property):
    stock = random_model()
    model = gp.hf.convert(copy.deepcopy(stock), quantize=form, backend="triton", activations="a16")
    reference = with_rounded_weights(stock, form)
    # Seven projections and the attention of each block.
    assert sum(isinstance(module, Layer) for module in model.modules()) >= 8 * 30

    replayed, replay = [], torch.cuda.CUDAGraph.replay

    def counted_replay(graph):
        replayed.append(graph)
        replay(graph)

    # Before the warmup, which keeps the bound `replay` of each graph that it captures.
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", counted_replay)
    gp.warm_up(model, max_tokens=256, cudagraph_capture_sizes=[1, 4], max_seq_len=1024)
    # Warmup replays graphs of its own, to check dependent launch.
    replayed.clear()
    worst_error = 0.0
    # Three rows are padded to the graph for four.
    for batch in 1, 3:
        prompts = torch.randint(SHAPES["vocab_size"], (batch, PROMPT_TOKENS), device="cuda")
        with triton_compiles() as compiles, gp.freeze() as frozen:
            output = model.generate(
                prompts,
                attention_mask=torch.ones_like(prompts),
                max_new_tokens=NEW_TOKENS,
                do_sample=False,
                output_logits=True,
                return_dict_in_generate=True,
            )
        assert (compiles, frozen.misses) == ([], [])
        # One pass over the generated tokens, with no cache, no graph and none of our kernels.
        expected = reference(output.sequences[:, :-1], use_cache=False).logits[:, -NEW_TOKENS:]
        found = torch.stack(output.logits, dim=1)
        assert found.isfinite().all()
        errors = (found - expected).norm(dim=-1) / expected.norm(dim=-1)
        worst_error = max(worst_error, errors.max().item())

    record_property("worst_logit_error", worst_error)
    record_property("graph_replays", len(replayed))
    assert worst_error < TOLERANCE
    # The first new token comes from the prefill, and each other one from a graph.
    assert (len(replayed), len(set(replayed))) == (2 * (NEW_TOKENS - 1), 2)
