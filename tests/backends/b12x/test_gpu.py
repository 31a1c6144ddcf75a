"""b12x's kernels on a real SM120 or SM121: values, CUDA graphs and reloads."""

import pytest
import torch

import glowplug as gp
from glowplug.backends.b12x import probe
from tests.backends.b12x import layers
from tests.support import Batch, assert_rows_close, routing, uneven

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _needs_b12x(_b12x_turned_on):
    if reason := probe(gp.Target.detect()).reason:
        pytest.skip(reason)


def replays_what_is_loaded(make, inputs):
    """Warmup has compared the values with the references. This adds graphs and reloads."""
    layer, other = make().cuda(), make().cuda()
    gp.warm_up(layer, max_tokens=16, max_seqs=2, max_seq_len=1024)
    inputs = [each.cuda() if isinstance(each, torch.Tensor) else each for each in inputs]
    graph = torch.cuda.CUDAGraph()
    with gp.freeze():
        with torch.cuda.graph(graph):
            output = layer(*inputs)
        layer.load_state_dict(other.state_dict())
        graph.replay()
        assert_rows_close(output, other(*inputs).float(), 3e-2)


@pytest.mark.parametrize("tokens", [1, 11])
@pytest.mark.parametrize("name", ["fp8", "nvfp4", "mxfp8"])
def test_gemm(name, tokens):
    x = uneven(tokens, layers.LINEARS[name][2], dtype=torch.bfloat16)
    replays_what_is_loaded(lambda: layers.linear(name)[0], [x])


@pytest.mark.parametrize("tokens", [1, 11, 16])
@pytest.mark.parametrize("name", layers.MOES | layers.MORE_MOES)
def test_moe(name, tokens):
    x = uneven(tokens, (layers.MOES | layers.MORE_MOES)[name].hidden, dtype=torch.bfloat16)
    routes = routing(tokens, layers.EXPERTS, layers.TOP_K)
    replays_what_is_loaded(lambda: layers.moe(name)[0], [x, *routes])


@pytest.mark.parametrize("new", [1, 9])
def test_attention(new):
    def make():
        return layers.attention(kv_dtype="fp8", v_scale=1 + torch.rand(()))

    batch = Batch.make(make().spec, [(new, 700), (1, 17)])
    replays_what_is_loaded(make, [*batch.on("cpu"), new])


@pytest.mark.parametrize("backend", ["auto", "b12x"])
@pytest.mark.parametrize("new", [1, 600])
def test_attention_in_a_graph_follows_new_lengths_and_gives_the_log_sum_exp(backend, new):
    layer = layers.attention(backend, sinks=torch.linspace(-2, 5, 8))
    gp.warm_up(layer, max_tokens=1024, max_seqs=2, max_seq_len=8192)
    assert layer.backend == "b12x"
    batch = Batch.make(layer.spec, [(new, 8000), (1, 17)])
    expected, expected_lse = batch.expected_with_lse(layer)
    q, k_cache, v_cache, page_table, seq_lens, cu_seqlens_q = batch.on("cuda")
    lengths = seq_lens.clamp(max=new)
    graph = torch.cuda.CUDAGraph()
    with gp.freeze(), torch.cuda.graph(graph):
        out, lse = layer(
            q, k_cache, v_cache, page_table, lengths, cu_seqlens_q, new, return_lse=True
        )
    lengths.copy_(seq_lens)
    graph.replay()
    assert_rows_close(out, expected, 3e-2)
    torch.testing.assert_close(lse.cpu(), expected_lse, atol=0.05, rtol=0)
