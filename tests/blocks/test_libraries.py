"""The tools on models of transformers and diffusers."""

import copy

import pytest
import torch
from torch.testing import assert_close

import glowplug as gp
from glowplug.blocks import (
    chunk_modules,
    get_blocks_attr_names,
    offload_blocks,
    regionally_compile,
    restore_blocks,
)
from tests.hf.support import padded, tiny

COMPILERS = ["counting", pytest.param("inductor", marks=pytest.mark.full)]


@pytest.mark.parametrize("compiler", COMPILERS)
def test_llama(backend, compiler):
    model, batch = tiny("llama", num_hidden_layers=3), padded(5, 3)
    expected = copy.deepcopy(model)(**batch, use_cache=False, output_hidden_states=True)
    assert get_blocks_attr_names(model) == ["model.layers"]
    regionally_compile(model, backend=backend if compiler == "counting" else compiler)
    assert_close(model(**batch, use_cache=False).logits, expected.logits, atol=1e-4, rtol=1e-4)
    assert (len(backend.graphs), backend.runs) == ((1, 3) if compiler == "counting" else (0, 0))
    # This puts hooks within the blocks, at which torch 2.11 breaks the graph.
    actual = model(**batch, use_cache=False, output_hidden_states=True)
    assert_close(dict(actual), dict(expected), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("compiler", COMPILERS)
@torch.no_grad()
def test_a_diffusion_transformer(backend, compiler):
    model = pytest.importorskip("diffusers").WanTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=12,
        in_channels=4,
        out_channels=4,
        text_dim=16,
        freq_dim=16,
        ffn_dim=32,
        num_layers=3,
        rope_max_seq_len=8,
    )
    inputs = torch.randn(2, 4, 2, 4, 4), torch.tensor([3, 700]), torch.randn(2, 5, 16)
    expected = model.eval()(*inputs)
    regionally_compile(model, backend=backend if compiler == "counting" else compiler)
    chunk_modules(offload_blocks(model, "cpu"), "")
    actual = model(*inputs)
    assert type(actual) is type(expected)
    assert_close(actual.sample, expected.sample, atol=1e-4, rtol=1e-4)
    assert (len(backend.graphs), backend.runs) == ((1, 6) if compiler == "counting" else (0, 0))


def test_an_offloaded_model_on_glowplug_generates_without_graphs(monkeypatch):
    from glowplug.hf import graphs

    recorders, replays = [], []

    class Recorder:
        supports = staticmethod(lambda device: True)

        def __init__(self, device):
            recorders.append(self)

        def __call__(self, run):
            output = run()
            return lambda: replays.append(output.copy_(run())), output

    monkeypatch.setattr(graphs, "CudaRecorder", Recorder)
    dense, batch = tiny("mixtral"), padded(4)
    model, other = (gp.hf.convert(m, quantize="mxfp8") for m in (dense, tiny("mixtral")))
    first, second = (m.generate(**batch, max_new_tokens=4) for m in (model, other))
    assert not torch.equal(first, second)
    gp.warm_up(model, cudagraph_capture_sizes=[1], max_seq_len=16)
    offload_blocks(model, "cpu")
    assert torch.equal(model.generate(**batch, max_new_tokens=4), first)
    gp.warm_up(model, cudagraph_capture_sizes=[2], max_seq_len=16)
    gp.WeightManager(model).reload(other.state_dict())
    assert torch.equal(model.generate(**batch, max_new_tokens=4), second)
    assert (len(recorders), replays) == (1, [])
    assert torch.equal(restore_blocks(model).generate(**batch, max_new_tokens=4), second)
    assert len(replays) == 3
