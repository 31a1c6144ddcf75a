"""Layers of several widths in transformers' cache of keys and values."""

import copy

import pytest
import torch

import glowplug as gp
from tests.hf.batching.support import config, generation, random_prompts, worst_logprob_error
from tests.hf.media.support import stock_model

StoragePlan = pytest.importorskip("glowplug.hf.batching.storage").StoragePlan


def test_narrow_layers_share_planes_and_overlap_nowhere():
    shapes = [(4, 8), (1, 16), (4, 8), (1, 8), (1, 16)]
    specs = [gp.AttentionSpec(4, *shape, page_size=2, dtype="float32") for shape in shapes]
    plan = StoragePlan(specs)
    assert (plan.num_layers, plan.num_kv_heads, plan.head_dim) == (4, 4, 8)
    layers = plan.view_as_pages([torch.zeros(6, 4, 8) for _ in range(8)])
    tensors = [tensor for layer in layers for tensor in layer.tensors]
    assert [tensor.shape for tensor in tensors[::2]] == [(3, 2, *shape) for shape in shapes]
    values = [torch.randn(tensor.shape) for tensor in tensors]
    for tensor, value in zip(tensors, values, strict=True):
        tensor.copy_(value)
    assert all(map(torch.equal, tensors, values))


@pytest.mark.kernel
@pytest.mark.full
@pytest.mark.not_simulated
@pytest.mark.parametrize("fuse", [True, False])
def test_the_kernels_run_on_pages_that_share_a_plane(fuse, device):
    # The windowed layer is twice as wide as the other.
    stock = stock_model("gemma4", num_key_value_heads=4)
    for block in stock.get_decoder().layers:
        # Gemma 4 does not scale its scores, and so sharp a softmax would magnify rounding.
        block.self_attn.q_norm.weight.mul_(0.2)
    options = {"device": device, "backend": "triton", "page_size": 16, "fuse": fuse}
    model = gp.hf.convert(copy.deepcopy(stock).half(), **options)
    prompts = [[token % 80 + 2 for token in prompt] for prompt in random_prompts((3, 35))]
    batching = config(32, return_logprobs=True)
    results = model.generate_batch(prompts, generation(max_new_tokens=3), batching, warmup=False)
    assert worst_logprob_error(stock, prompts, results) < 0.03
