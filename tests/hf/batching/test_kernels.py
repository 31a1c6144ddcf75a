"""Continuous batching through the Triton kernels, padded as for CUDA graphs."""

import copy

import pytest

import glowplug as gp
from tests.hf.batching.support import (
    config,
    generation,
    one_by_one,
    pad_as_for_cuda_graphs,
    random_prompts,
    tokens_of,
    worst_logprob_error,
)
from tests.hf.support import tiny

pytestmark = [pytest.mark.kernel, pytest.mark.full, pytest.mark.not_simulated]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3", {"quantize": "fp8_channel"}),
        ("gemma2", {"quantize": "fp8_channel", "kv_dtype": "fp8"}),
        ("gpt_oss", {"fuse": False}),
    ],
    ids=["fused", "fp8-cache", "unfused"],
)
def test_a_batch_gives_the_tokens_of_plain_pytorch(device, launched, monkeypatch, family, options):
    # With all experts chosen, rounding cannot change the routing.
    stock = tiny(family, num_experts_per_tok=4).half()
    options = options | {"page_size": 16, "activations": "a16"}
    plain = gp.hf.convert(copy.deepcopy(stock), backend="torch", **options)
    model = gp.hf.convert(stock, device=device, backend="triton", **options)
    prompts = random_prompts((3, 35))
    padding = pad_as_for_cuda_graphs(monkeypatch)
    batching = config(32, max_blocks_per_request=None, return_logprobs=True, **padding)

    results = model.generate_batch(prompts, generation(max_new_tokens=3), batching, warmup=False)
    assert tokens_of(results) == one_by_one(plain, prompts, max_new_tokens=3)
    assert worst_logprob_error(plain, prompts, results) < (0.1 if "kv_dtype" in options else 0.02)
    kernels = {binary.kernel.name for binary in launched}
    assert "attention" in " ".join(kernels)
    assert ("rope_attention" in " ".join(kernels)) == options.get("fuse", True), kernels
