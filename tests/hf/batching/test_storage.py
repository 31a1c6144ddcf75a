"""Layers of several widths in transformers' cache of keys and values."""

import pytest
import torch

import glowplug as gp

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
