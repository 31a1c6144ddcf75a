"""Latent attention at DeepSeek's sizes, and in a model's real CUDA graphs."""

import copy

import pytest
import torch

import glowplug as gp
from tests.hf.latent_support import tiny_latent
from tests.hf.support import error, padded
from tests.hf.test_gpu import logits
from tests.latent import LatentBatch
from tests.support import assert_rows_close

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("heads", "kv_dtype"), [(16, None), (20, "fp8"), (128, None)])
def test_long_contexts(heads, kv_dtype):
    layer = gp.LatentAttention(heads, 512, 64, scale=0.1, kv_dtype=kv_dtype, device="cuda")
    for sequences in [(1, 5000), (1, 70), (1, 0)], [(4, 3000), (1, 1)], [(20, 900), (1, 2000)]:
        batch = LatentBatch.make(layer, sequences, padding=1)
        longest = max(new for new, _ in sequences)
        assert_rows_close(layer(*batch.on("cuda"), longest), batch.expected, 2e-2)


@pytest.mark.parametrize("family", ["deepseek_v2", "deepseek_v3"])
def test_graphs_give_stock_logits_before_and_after_a_reload(family, monkeypatch):
    # Every expert is chosen, so that rounding cannot tip the routing.
    sizes = {"num_experts_per_tok": 4, "n_group": 1}
    stock = tiny_latent(family, **sizes)
    model = gp.hf.convert(copy.deepcopy(stock).half(), device="cuda")
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replays.append(g) or replay(g))
    gp.warm_up(model, max_tokens=1024, cudagraph_capture_sizes=[1, 4], max_seq_len=1024)
    replays.clear()
    with gp.freeze():
        for lengths in (9, 2, 5), (300,):
            batch = padded(*lengths)
            on_gpu = {name: tensor.cuda() for name, tensor in batch.items()}
            assert error(logits(model, on_gpu), logits(stock, batch)) < 2e-2
            stock = tiny_latent(family, **sizes)
            gp.WeightManager(model).reload(stock.state_dict())
    assert (len(replays), len(set(replays))) == (6, 2)
