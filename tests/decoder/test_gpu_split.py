"""What only two GPUs show of a split `DecoderBlock`: NCCL, symmetric memory and CUDA graphs."""

import os
from dataclasses import replace

import pytest
import torch

import glowplug as gp
from glowplug._util.graph_capture import CudaRecorder
from glowplug.parallel.exchange import Exchange
from glowplug.parallel.thresholds import set_thresholds
from tests.decoder.split_support import split_block
from tests.decoder.support import DESIGNS, Stack, make_block, oracle, quantized, random_norm
from tests.decoder.twins import WAYS
from tests.parallel.overlap_support import check_pipelines
from tests.parallel.support import on_ranks
from tests.support import assert_rows_close

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs 2 GPUs"),
]

LLAMA = DESIGNS["llama"]


def make_stack(group, design, num_seqs, max_len):
    """Return this rank's stack, and the whole blocks."""
    device = torch.device("cuda", group.rank())
    wholes = [make_block(design, "auto", device) for _ in range(2)]
    blocks = [split_block(block, Exchange.of(group)) for block in wholes]
    norm = random_norm(design.hidden, design).to(device)
    gp.warm_up(blocks, max_tokens=num_seqs * max_len, max_seqs=num_seqs, max_seq_len=max_len)
    own = replace(design, kv_heads=design.kv_heads // group.size())
    return Stack(own, blocks, norm, num_seqs, max_len), wholes


def prefill(group, design, tolerance, symmetric_memory):
    os.environ["GLOWPLUG_SYMMETRIC_MEMORY"] = symmetric_memory
    check_pipelines(Exchange.of(group), torch.device("cuda", group.rank()), (1, 7, 100_001))
    stack, wholes = make_stack(group, design, num_seqs=1, max_len=2051)
    for thresholds in WAYS.values():
        set_thresholds(group, thresholds)
        for tokens in 1, 300, 2051:
            x = torch.randn(tokens, design.hidden).to(design.dtype)
            stack.lengths = [0]
            with gp.freeze():
                (result,) = stack.step([x])
            assert_rows_close(result, oracle(design, wholes, stack.norm, x), tolerance)


@pytest.mark.parametrize("symmetric_memory", ["1", "0"])
@pytest.mark.parametrize(
    ("design", "tolerance"),
    [
        (LLAMA, 3e-2),
        (quantized(replace(LLAMA, format="fp8_channel")), 0.2),
        (replace(DESIGNS["qwen3-moe"], width=256), 3e-2),
    ],
)
def test_every_way_to_communicate_matches_the_oracle(design, tolerance, symmetric_memory):
    on_ranks(2, prefill, design, tolerance, symmetric_memory, backend="nccl")


def decode_in_a_graph(group, thresholds, dependent):
    set_thresholds(group, thresholds)
    num_seqs, length = 3, 40
    stack, wholes = make_stack(group, LLAMA, num_seqs, length)
    sequences = torch.randn(num_seqs, length, LLAMA.hidden).to(LLAMA.dtype)

    def inputs_at(position):
        return sequences[:, position].to(stack.device, copy=True), *stack.describe([1] * num_seqs)

    def tensors_of(x, batch, rotation):
        return x, batch.slots, batch.seq_lens, *rotation

    static = inputs_at(0)
    with gp.freeze(), gp.decoder.dependent_launches(dependent):
        replay, output = CudaRecorder(stack.device)(lambda: stack.run(*static))
    replay()
    results = [output.clone()]
    for position in range(1, length):
        for old, new in zip(tensors_of(*static), tensors_of(*inputs_at(position)), strict=True):
            old.copy_(new)
        replay()
        results.append(output.clone())
    for x, result in zip(sequences, torch.stack(results, 1), strict=True):
        assert_rows_close(result, oracle(LLAMA, wholes, stack.norm, x), 3e-2)


@pytest.mark.parametrize("dependent", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_a_graph_holds_the_collectives(way, dependent):
    on_ranks(2, decode_in_a_graph, WAYS[way], dependent, backend="nccl")
