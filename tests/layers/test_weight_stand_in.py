"""`Linear` as an `nn.Linear`: its `weight` describes the packed weight, and refuses all else."""

import copy
import operator
import pickle

import pytest
import torch
from torch import nn

import glowplug as gp


def make_layer(bias=None):
    weight = gp.quantize(torch.randn(32, 64), "nvfp4")
    return gp.Linear(weight, bias, dtype=torch.float32, backend="torch")


def test_the_weight_follows_the_layer():
    layer = make_layer()
    assert isinstance(layer, nn.Linear)
    assert layer.bias is None
    assert not list(layer.parameters())
    assert "weight" not in layer.state_dict()
    weight = layer.weight
    assert (weight.shape, weight.dtype, weight.device.type) == ((32, 64), torch.float32, "cpu")
    assert weight.numel() == 32 * 64
    assert "[32, 64]" in repr(weight)
    weight = copy.deepcopy(layer).to("meta", torch.float16).weight
    assert (weight.data.dtype, weight.device.type) == (torch.float16, "meta")


def test_what_needs_only_the_description_works():
    weight = make_layer().half().weight
    assert torch.equal(weight.new_ones(3), torch.ones(3, dtype=torch.float16))
    assert torch.equal(torch.zeros_like(weight), torch.zeros(32, 64, dtype=torch.float16))
    assert torch.ones(1).to(weight).dtype == torch.ones(1).type_as(weight).dtype == torch.float16
    assert not weight.requires_grad_(False).requires_grad


USES = {
    "product": lambda layer: nn.functional.linear(torch.ones(1, 64), layer.weight),
    "operator": lambda layer: layer.weight * 2,
    "merge": lambda layer: operator.iadd(layer.weight.data, torch.ones(32, 64)),
    "index": lambda layer: layer.weight[0],
    "cast": lambda layer: layer.weight.double(),
    "source of a copy": lambda layer: torch.empty(32, 64).copy_(layer.weight),
    "tolist": lambda layer: layer.weight.tolist(),
    "numpy": lambda layer: layer.weight.numpy(),
    "address": lambda layer: layer.weight.data_ptr(),
    "pickle": lambda layer: pickle.dumps(layer.weight),
    "deepcopy": lambda layer: copy.deepcopy(layer.weight),
    "new data": lambda layer: setattr(layer.weight, "data", torch.ones(32, 64)),
    "new tensor": lambda layer: setattr(layer, "weight", torch.ones(32, 64)),
    "new parameter": lambda layer: setattr(layer, "weight", nn.Parameter(torch.ones(32, 64))),
    "another's weight": lambda layer: setattr(layer, "weight", make_layer().weight),
    "training": lambda layer: setattr(layer.weight, "requires_grad", True),
    "reset": lambda layer: layer.reset_parameters(),
}


@pytest.mark.parametrize("use", USES)
def test_a_use_of_the_values_is_refused_and_changes_nothing(use):
    layer, x = make_layer(torch.randn(32)), torch.randn(3, 64)
    before = layer(x)
    with pytest.raises(RuntimeError, match=r"is packed.*unpack\(\).*WeightManager.reload"):
        USES[use](layer)
    assert torch.equal(layer(x), before)


@pytest.mark.full
def test_torch_compile_traces_the_description_and_refuses_the_values():
    layer, x = make_layer(), torch.randn(3, 64, dtype=torch.float64)

    def describe(x):
        weight = layer.weight
        return layer(x.to(weight.device, weight.dtype)) * weight.shape[0]

    assert torch.equal(torch.compile(describe, backend="eager", fullgraph=True)(x), describe(x))
    for use in "product", "cast":
        with pytest.raises(RuntimeError, match="is packed"):
            torch.compile(USES[use], backend="eager")(layer)


def test_the_bias_is_the_buffer_that_the_layer_adds():
    layer = make_layer(torch.randn(32))
    assert layer.bias is layer.get_buffer("bias")
    layer.bias = torch.ones(32)
    assert torch.equal(layer(torch.zeros(1, 64)), torch.ones(1, 32))
    with pytest.raises(ValueError, match="made without a bias"):
        make_layer().bias = torch.ones(32)


def test_a_dense_state_dict_is_refused_with_advice():
    with pytest.raises(RuntimeError, match=r"dense weight, which only WeightManager\.reload"):
        make_layer().load_state_dict({"weight": torch.ones(32, 64)}, strict=False)


def test_transformers_does_not_initialise_the_layer():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=8, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1
    )
    model = transformers.LlamaModel(config)
    bias = torch.randn(32)
    model.extra = make_layer(bias)
    model.init_weights()
    assert torch.equal(model.extra.bias, bias)
