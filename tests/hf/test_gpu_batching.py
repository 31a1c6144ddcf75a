"""Continuous batching on a GPU, with transformers' CUDA graphs."""

import copy

import pytest
import torch

import glowplug as gp
from tests.hf.batching.support import config, generation, random_prompts, worst_logprob_error
from tests.hf.support import tiny

pytestmark = pytest.mark.gpu
NEW_TOKENS = 40


def models(family, **options):
    """Return a model on the GPU, and the same in plain PyTorch on the CPU."""
    # With all experts chosen, rounding cannot change the routing.
    stock = tiny(family, num_experts_per_tok=4).half()
    options |= {"quantize": "fp8_channel", "activations": "a16", "page_size": 16}
    plain = gp.hf.convert(copy.deepcopy(stock), device="cpu", backend="torch", **options)
    return gp.hf.convert(stock, device="cuda", **options), plain


@pytest.fixture
def replays(monkeypatch):
    found, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: found.append(1) or replay(g))
    return found


@pytest.mark.parametrize(
    ("family", "is_async", "options"),
    [
        ("llama", True, {}),
        ("llama", False, {"fuse": False}),
        ("qwen3_moe", True, {"pdl": "on"}),
        ("gemma2", True, {"kv_dtype": "fp8"}),
        ("gpt_oss", False, {}),
    ],
)
def test_graphs_under_freeze_give_the_right_tokens(family, is_async, options, replays):
    model, plain = models(family, **options)
    prompts, greedy = random_prompts((1, 15, 33, 70)), generation(max_new_tokens=NEW_TOKENS)
    batching = config(
        32,
        max_batch_tokens=48,
        max_blocks_per_request=None,
        max_requests_per_batch=8,
        use_async_batching=is_async,
        return_logprobs=True,
    )
    # This warms the model up.
    model.init_continuous_batching(greedy, batching)
    replays.clear()
    with gp.freeze():
        results = model.generate_batch(prompts, greedy, batching)
    assert len(replays) >= NEW_TOKENS - 1
    assert {len(result.generated_tokens) for result in results.values()} == {NEW_TOKENS}
    assert worst_logprob_error(plain, prompts, results) < (0.2 if "kv_dtype" in options else 0.05)


def test_default_sizes_beside_the_graphs_of_generate(replays):
    model, plain = models("llama")
    gp.warm_up(model, cudagraph_capture_sizes=[1], max_seq_len=1024)
    prompts, greedy = random_prompts(), generation(max_new_tokens=NEW_TOKENS)
    ids = torch.tensor(prompts[-1:], device="cuda")
    batching = config(256, num_blocks=None, max_batch_tokens=None, max_blocks_per_request=None)
    batching.return_logprobs = True
    with gp.freeze():
        before = model.generate(ids, greedy)
        results = model.generate_batch(prompts, greedy, batching)
        replays.clear()
        assert torch.equal(model.generate(ids, greedy), before)
    assert len(replays) >= NEW_TOKENS - 1
    assert worst_logprob_error(plain, prompts, results) < 0.05


def test_the_server_answers_with_graphs_and_no_late_compile(tmp_path):
    from tests.hf.serving import support

    stock, tokenizer = support.save_tiny_chat_model(tmp_path)
    flags = "--dtype", "float16", "--max-seqs", "4", "--max-tokens", "64"
    with support.serving(tmp_path, tmp_path / "log", *flags) as served:
        pieces = support.streamed_answer(served.client(), served.model, "w5 w6 w7", max_tokens=9)
        served.process.terminate()
        assert served.wait_until_gone() == 0
        assert "late compile" not in served.log
        assert "Failed to warm up" not in served.log
    ids = torch.tensor([[5, 6, 7, *tokenizer("".join(pieces))["input_ids"]]])
    logits = stock(ids).logits[0, 2:-1]
    assert len(logits) == 9
    # Each token is the best one, or as good as tied with it.
    assert (logits.amax(-1) - logits[range(9), ids[0, 3:]]).max() < 0.05
