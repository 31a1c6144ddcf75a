"""Decode steps as real CUDA graphs."""

import copy

import numpy as np
import pytest
import torch

import glowplug as gp
from tests.hf.support import FAMILIES, cache_of, error, padded, tiny

pytestmark = pytest.mark.gpu


def logits(model, batch):
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    # The same tokens whatever the logits, so that a near tie cannot split two runs.
    return torch.stack(model.generate(**batch, **options, sequence_bias=[[[5], 1e4]]).logits).cpu()


@pytest.mark.parametrize("family", FAMILIES)
def test_graphs_give_eager_results_before_and_after_a_reload(family, monkeypatch):
    model = gp.hf.convert(tiny(family).bfloat16(), quantize="fp8_channel", device="cuda")
    eager, replays, replay = copy.deepcopy(model), [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replays.append(g) or replay(g))
    gp.warm_up(model, max_tokens=64, cudagraph_capture_sizes=[1, 4], max_seq_len=1024)
    # Warmup replays graphs of its own, to check dependent launch.
    replays.clear()
    with gp.freeze():
        for lengths in (9,), (9, 2, 5), (9,):
            batch = {name: tensor.cuda() for name, tensor in padded(*lengths).items()}
            assert error(logits(model, batch), logits(eager, batch)) < 2e-2
            weights = tiny(family).state_dict()
            for each in model, eager:
                gp.WeightManager(each).reload(weights)
    assert (len(replays), len(set(replays))) == (9, 2)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_the_greedy_loop_equals_transformers_loop_on_the_same_graphs(family):
    model = gp.hf.convert(tiny(family).bfloat16(), quantize="fp8_channel", device="cuda")
    gp.warm_up(model, max_tokens=64, cudagraph_capture_sizes=[1, 4], max_seq_len=1024)
    for lengths in (9,), (9, 2, 5):
        batch = {name: tensor.cuda() for name, tensor in padded(*lengths).items()}
        free_run = model.generate(**batch, max_new_tokens=150)
        for eos_id in None, int(free_run[0, -10]):
            options = {"max_new_tokens": 150, "eos_token_id": eos_id}
            # A logits processor leaves the decoding to transformers.
            expected = model.generate(**batch, **options, logits_processor=[lambda _, x: x])
            assert torch.equal(model.generate(**batch, **options), expected)


def test_decode_steps_never_wait_for_the_gpu():
    model = gp.hf.convert(tiny("llama").bfloat16(), quantize="fp8_channel", device="cuda")
    gp.warm_up(model, max_tokens=64, cudagraph_capture_sizes=[4], max_seq_len=1024)
    tokens = torch.ones(3, 5, dtype=torch.long, device="cuda")
    cache = cache_of(model(tokens))
    torch.cuda.set_sync_debug_mode("error")
    try:
        # Enough steps for each row to need a new page.
        for _ in range(70):
            tokens = model(tokens[:, -1:], past_key_values=cache).logits.argmax(-1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert cache.get_seq_length() == 75


def test_the_host_may_run_far_ahead_of_its_uploads():
    from glowplug.hf.transfers import Download, upload_into

    values, received = np.zeros(16, np.int32), []
    destination = torch.zeros(16, dtype=torch.int32, device="cuda")
    # About half a second, for which no copy runs.
    torch.cuda._sleep(2**30)
    for index in range(200):
        values[:] = index
        upload_into(destination, values)
        received.append(Download(destination))
    assert [download.wait().tolist() for download in received] == [[i] * 16 for i in range(200)]
