"""The kinds for a split model on two GPUs, with NCCL, under Inductor and CUDA graphs."""

import os

import pytest
import torch

import glowplug as gp
from glowplug.parallel.exchange import Exchange
from tests.fusion.split_engine import Llama, check_call, compile_on_rank, llama_inputs, split_counts
from tests.parallel.support import on_ranks

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs 2 GPUs"),
]


def run_and_replay(group, recipe, symmetric_memory):
    os.environ["GLOWPLUG_SYMMETRIC_MEMORY"] = symmetric_memory
    device = torch.device("cuda", group.rank())
    exchange = Exchange.of(group)
    model = Llama(exchange, 2, recipe).to(device)
    fusion, compiled = compile_on_rank(group, model, "inductor", {"emulate_precision_casts": True})
    gp.warm_up(model, max_tokens=301)
    compiled(*llama_inputs(9, device))
    assert split_counts(fusion.report.triton_counts) == (5, 5, 5)

    for tokens in 3, 4, 7, 8, 301:
        inputs = llama_inputs(tokens, device)
        with gp.freeze():
            expected = model(*inputs).cpu()
            # A value that rounds the other way moves its row by a step of the format.
            check_call(exchange, compiled, expected, inputs, 0.15)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            output = compiled(*inputs)
        graph.replay()
        assert torch.equal(output, compiled(*inputs))


@pytest.mark.parametrize("symmetric_memory", ["on", "off"])
@pytest.mark.parametrize("recipe", ["fp8_block/quantized", "fp8_channel/static", "fp8_block/a16"])
def test_split_blocks_run_frozen_and_replay(recipe, symmetric_memory):
    on_ranks(2, run_and_replay, recipe, symmetric_memory, backend="nccl")
