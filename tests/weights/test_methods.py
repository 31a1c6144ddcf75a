"""A layer quantizes dense reloads by the method of the weight that it was built from."""

import copy

import pytest
import torch
from torch import nn

import glowplug as gp
from glowplug.formats.quantizer import empty_weight
from tests.formats.test_formats import same_bits
from tests.support import BF16, pairwise, uneven

SEARCHED = ["nvfp4", "mxfp4", "fp8_channel", "fp8_block"]


def searched(dense, form):
    return gp.quantize(dense, form, method="search")


def holds(layer, expected, role="weight"):
    weight = layer.unpack()[role]
    return weight.method == expected.method and same_bits(weight.tensors(), expected.tensors())


def after_loading_a_state_dict(layer, assign):
    by_max = gp.Linear(gp.quantize(uneven(24, 256), layer.spec.format))
    assert by_max.state_dict().keys() == layer.state_dict().keys()
    layer.load_state_dict(by_max.state_dict(), assign=assign)
    return layer


def after_a_quantized_reload(layer):
    by_max = gp.Linear(gp.quantize(uneven(24, 256), layer.spec.format))
    gp.WeightManager(layer).reload(by_max.state_dict())
    return layer


HISTORIES = {
    "new": lambda layer: layer,
    "cast": lambda layer: layer.to(torch.float16),
    "copied": copy.deepcopy,
    "rebuilt": lambda layer: gp.Linear(layer.unpack()["weight"]),
    "state": lambda layer: after_loading_a_state_dict(layer, assign=False),
    "assigned": lambda layer: after_loading_a_state_dict(layer, assign=True),
    "reloaded": after_a_quantized_reload,
}


@pytest.mark.parametrize(("form", "history"), pairwise(SEARCHED, HISTORIES))
def test_a_dense_reload_searches(form, history):
    layer = HISTORIES[history](gp.Linear(searched(uneven(24, 256), form)))
    dense = uneven(24, 256, dtype=BF16)
    assert gp.WeightManager(layer).reload({"weight": dense}).graphs_valid
    assert holds(layer, searched(dense, form))


@pytest.mark.parametrize("form", SEARCHED)
def test_each_layer_has_its_own_method_from_its_first_load(form):
    meta = torch.device("meta")
    model = nn.ModuleDict(
        {
            method: gp.Linear(empty_weight(form, (24, 256), BF16, meta, method=method))
            for method in ("max", "search")
        }
    )
    dense = uneven(24, 256)
    gp.WeightManager(model).load({f"{method}.weight": dense for method in model}, "cpu")
    for method, layer in model.items():
        assert holds(layer, gp.quantize(dense, form, method=method))


@pytest.mark.parametrize(("form", "dim"), pairwise(SEARCHED, [0, 1]))
def test_a_rank_searches_its_shard(form, dim):
    dense = uneven(256, 256)
    layer = gp.Linear(searched(dense.chunk(2, dim)[0], form))
    gp.WeightManager(layer, shard=(1, 2)).reload({"weight": dense})
    whole, second = searched(dense, form), slice(128, None)
    share = whole.columns(second) if dim else whole.rows(second)
    assert holds(layer, share.map(lambda t: t.clone(memory_format=torch.contiguous_format)))


@pytest.mark.parametrize("form", SEARCHED)
def test_the_parts_of_a_fused_layer(form):
    def joined(parts):
        return gp.QuantizedWeight.cat(searched(parts, form))

    old, new = ([uneven(24, 64), 3 * uneven(24, 64)] for _ in range(2))
    model = nn.ModuleDict({"gate_up_proj": gp.Linear(joined(old))})
    gp.WeightManager(model).reload({"gate_proj.weight": new[0], "up_proj.weight": new[1]})
    assert holds(model["gate_up_proj"], joined(new))


@pytest.mark.parametrize("form", SEARCHED)
def test_experts_keep_the_method_of_each_role(form):
    def quantized(gate, up, down):
        return *searched([gate, up], form), gp.quantize(down, form)

    old, new = ([uneven(2, 32, 64), uneven(2, 32, 64), uneven(2, 64, 32)] for _ in range(2))
    layer = gp.MoE(*quantized(*old), top_k=1)
    roles = "gate", "up", "down"
    source = {
        f"experts.{expert}.{role}_proj.weight": dense[expert]
        for role, dense in zip(roles, new, strict=True)
        for expert in range(2)
    }
    gp.WeightManager(nn.ModuleDict({"experts": layer})).reload(source)
    for role, expected in zip(roles, quantized(*new), strict=True):
        assert holds(layer, expected, role)
