"""What only a GPU shows of a `DecoderBlock`: CUDA graphs, and Inductor."""

import pytest
import torch

import glowplug as gp
from glowplug._util.graph_capture import CudaRecorder
from tests.decoder.support import DESIGNS, Stack, make_block, oracle, random_norm
from tests.support import assert_rows_close

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda", 0)


def make_stack(name, num_seqs, max_len):
    design = DESIGNS[name]
    blocks = [make_block(design, "triton", CUDA) for _ in range(2)]
    return Stack(design, blocks, random_norm(design.hidden, design).to(CUDA), num_seqs, max_len)


@pytest.mark.parametrize("name", ["llama", "qwen3-moe", "gemma3"])
@pytest.mark.parametrize("num_seqs", [1, 3])
def test_one_graph_decodes_at_every_length(name, num_seqs):
    """From the first token on, so the keys cross pages and take more and more splits."""
    length = 600
    stack = make_stack(name, num_seqs, length)
    design = stack.design
    sequences = torch.randn(num_seqs, length, design.hidden).to(design.dtype)
    gp.warm_up(stack.blocks, max_tokens=num_seqs, max_seqs=num_seqs, max_seq_len=length)

    def inputs_at(position):
        return sequences[:, position].to(CUDA, copy=True), *stack.describe([1] * num_seqs)

    def tensors_of(x, batch, rotation):
        return x, batch.slots, batch.seq_lens, *rotation

    static = inputs_at(0)
    with gp.freeze():
        replay, output = CudaRecorder(CUDA)(lambda: stack.run(*static))
    replay()
    results = [output.clone()]
    for position in range(1, length):
        for old, new in zip(tensors_of(*static), tensors_of(*inputs_at(position)), strict=True):
            old.copy_(new)
        replay()
        results.append(output.clone())
    for x, result in zip(sequences, torch.stack(results, 1), strict=True):
        assert_rows_close(result, oracle(design, stack.blocks, stack.norm, x), 3e-2)


@pytest.mark.parametrize("name", ["llama", "qwen3-moe"])
def test_it_compiles_to_one_graph(name):
    stack = make_stack(name, num_seqs=1, max_len=16)
    x = torch.randn(5, stack.design.hidden).to(stack.design.dtype)
    torch.compiler.reset()
    result = torch.compile(stack.run, fullgraph=True)(x.to(CUDA), *stack.describe([5]))
    assert_rows_close(result, oracle(stack.design, stack.blocks, stack.norm, x), 3e-2)
