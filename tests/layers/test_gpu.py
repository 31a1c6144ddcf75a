"""`out=` and `return_lse=` under CUDA graphs, on a real GPU."""

import pytest
import torch

import glowplug as gp
from tests.layers.calls import KINDS, UNTOUCHED, layer_and_inputs, places_in_a_buffer

pytestmark = pytest.mark.gpu


def capture(layer, inputs, **options):
    graph = torch.cuda.CUDAGraph()
    with gp.freeze(), torch.cuda.graph(graph):
        result = layer(*inputs, **options)
    return graph, result


def warm_layer_and_inputs(kind, tokens):
    layer, inputs = layer_and_inputs(kind, tokens, "cuda", backend="triton")
    gp.warm_up(layer, max_tokens=tokens)
    return layer, inputs


@pytest.mark.parametrize("tokens", [1, 300])
@pytest.mark.parametrize("kind", KINDS)
def test_a_graph_writes_to_the_view_that_it_was_captured_with(kind, tokens):
    layer, inputs = warm_layer_and_inputs(kind, tokens)
    for name, buffer, out in places_in_a_buffer(inputs[0]):
        graph, _ = capture(layer, inputs, out=out)
        inputs[0].normal_()
        graph.replay()
        assert torch.equal(out, layer(*inputs)), name
        assert (buffer != UNTOUCHED).sum() == out.numel(), name


@pytest.mark.parametrize("tokens", [1, 300])
@pytest.mark.parametrize("kind", KINDS)
def test_a_graph_may_write_over_its_input(kind, tokens):
    layer, inputs = warm_layer_and_inputs(kind, tokens)
    graph, _ = capture(layer, inputs, out=inputs[0])
    inputs[0].normal_()
    expected = layer(*inputs)
    graph.replay()
    assert torch.equal(inputs[0], expected)


@pytest.mark.parametrize("tokens", [1, 5, 300])
def test_a_graph_gives_the_lse_of_new_lengths(tokens):
    layer, inputs = warm_layer_and_inputs("attention", tokens)
    graph, results = capture(layer, inputs, return_lse=True)
    seq_lens = inputs[4]
    for length in (520, 40, 0):
        seq_lens.fill_(length)
        graph.replay()
        torch.testing.assert_close(results, layer(*inputs, return_lse=True), rtol=0, atol=0)
