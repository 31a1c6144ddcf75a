"""Gated DeltaNet in real CUDA graphs."""

import copy

import pytest
import torch

import glowplug as gp
from tests.delta_net import check_call, layer_of, ragged_call
from tests.hf.hybrid_support import hybrid
from tests.hf.support import error, padded
from tests.hf.test_gpu import logits

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_a_long_ragged_batch_at_the_published_size(backend):
    spec = gp.DeltaNetSpec(2, 4, 128, 128)
    call = ragged_call(spec, [1, 700, 1, 8, 64, 1], after=3)
    # Among thousands of heads, some results are near cancellations.
    check_call(layer_of(spec, "cuda", backend), call, tolerance=4e-2)


@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5_text"])
def test_graphs_give_eager_results_before_and_after_a_reload(family, monkeypatch):
    model = gp.hf.convert(hybrid(family).half(), device="cuda")
    eager, replays, replay = copy.deepcopy(model), [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replays.append(g) or replay(g))
    gp.warm_up(model, max_tokens=256, cudagraph_capture_sizes=[1, 4], max_seq_len=1024)
    assert model.model.layers[0].linear_attn.recurrent.backend == "triton"
    # Warmup replays graphs of its own, to check dependent launch.
    replays.clear()
    with gp.freeze():
        for lengths in (9,), (70, 2, 5), (9,):
            batch = {name: tensor.cuda() for name, tensor in padded(*lengths).items()}
            assert error(logits(model, batch), logits(eager, batch)) < 2e-2
            weights = hybrid(family).state_dict()
            for each in model, eager:
                gp.WeightManager(each).reload(weights)
    assert len(replays) == 9


def test_decode_graphs_match_stock():
    stock, batch = hybrid(), padded(70, 2, 5)
    model = gp.hf.convert(copy.deepcopy(stock).half(), device="cuda")
    gp.warm_up(model, max_tokens=256, cudagraph_capture_sizes=[4], max_seq_len=1024)
    on_gpu = {name: tensor.cuda() for name, tensor in batch.items()}
    assert error(logits(model, on_gpu), logits(stock, batch)) < 2e-2
