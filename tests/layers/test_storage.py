"""Layers that `weights/` has never heard of reload through the layer storage contract."""

import logging

import pytest
import torch
from torch import nn

import glowplug as gp
from glowplug.layers.stateful import StatefulLayer
from glowplug.layers.storage import LayerStorage, Part, StagedUpdate, StorageDescription
from glowplug.layers.weight_checks import spec_fields_of
from glowplug.layers.weighted import WeightedLayer
from tests.support import BF16, uneven, weight
from tests.weights.support import addresses, contents, differing, export
from tests.weights.test_reload import Failing


class Reversed(nn.Module, LayerStorage):
    """Implements the contract from scratch. It keeps its checkpoint's `table` in reverse."""

    packed_names = ("packed",)

    def __init__(self, table):
        super().__init__()
        self.register_buffer("packed", table.flip(0))

    def describe_weights(self, path, fused):
        return StorageDescription(tensors={f"{path}.table": Part("table")})

    def stage_weights(self, path, modules, options):
        return ReversedUpdate(self, path, modules, options)

    def export_weights(self):
        return {"table": self.packed.flip(0)}

    def back_up_weights(self):
        old = self.packed.clone()
        return lambda: self.packed.copy_(old)


class ReversedUpdate(StagedUpdate):
    def __init__(self, layer, path, modules, options):
        super().__init__(layer.packed.device, options)
        self.layer = layer
        if given := modules.get(Part("table")):
            self.table = options.shard.take(given.prefix, given.tensor, layer.packed.shape)
        else:
            self.missing.append(f"{path}.table")

    def commit(self):
        self.layer.packed.copy_(self.table.flip(0))


class Dense(StatefulLayer):
    """Has only what `StatefulLayer` gives it. The GEMM plan reads buffers of these names."""

    def __init__(self, values, bias):
        super().__init__(gp.GemmSpec(*values.shape, dtype=values.dtype), "auto", values.device)
        self.load_tensors({"weight_values": values, "bias": bias}, values.device, assign=True)

    def check_tensors(self, tensors):
        bias = tensors.get("bias")
        if bias is not None and not bias.is_meta and bias.isnan().any():
            raise ValueError("bias must not hold NaN")
        return dict(tensors)

    def forward(self, x):
        return self.run(x)


class Projection(WeightedLayer):
    """Has only what `WeightedLayer` gives it."""

    def __init__(self, weights):
        n, k = next(iter(weights.values())).shape
        super().__init__(gp.GemmSpec(n, k, **spec_fields_of(weights)), "auto", weights, {})

    def forward(self, x):
        return self.run(x)


def make_model(table, values, bias, quantized):
    layers = {
        "reversed": Reversed(table),
        "dense": Dense(values, bias),
        "projection": Projection({"weight": quantized}),
    }
    return nn.ModuleDict(layers)


def draw():
    """Return a model, and a checkpoint of it."""
    table, values, bias = torch.randn(4), torch.randn(8, 32), torch.randn(8)
    quantized = weight("nvfp4", 8, 32)
    source = {"reversed.table": table, "dense.weight_values": values, "dense.bias": bias}
    return make_model(table, values, bias, quantized), source | export("projection", quantized)


def test_new_layers_reload_in_place(caplog):
    model, _ = draw()
    fresh, source = draw()
    before = addresses(model)
    with caplog.at_level(logging.INFO, "glowplug"):
        report = gp.WeightManager(model).reload(source)
    assert (report.reused, report.replaced) == (3, 0)
    assert "Reloaded the weights of ModuleDict, version 1: 3 reused" in caplog.text
    assert addresses(model) == before
    assert not differing(model, fresh)
    assert torch.equal(model.reversed.export_weights()["table"], source["reversed.table"])

    x = uneven(3, 32)
    expected = x @ source["dense.weight_values"].T + source["dense.bias"]
    torch.testing.assert_close(model.dense(x), expected)
    linear = gp.Linear(fresh.projection.unpack()["weight"])
    assert torch.equal(model.projection(x.to(BF16)), linear(x.to(BF16)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reversed.table": None}, "lacks 'reversed.table'"),
        ({"reversed.table": torch.ones(5)}, r"reversed.table must be \[4\]"),
        ({"dense.bias": None}, "lacks 'dense.bias'"),
        ({"dense.bias": torch.full((8,), torch.nan)}, "dense.bias: bias must not hold NaN"),
        ({"dense.bias": torch.ones(8, dtype=torch.int32)}, "dense.bias must be of a float dtype"),
        ({"dense.glowplug_version": torch.tensor(2)}, "glowplug_version must be 1"),
        ({"projection.bias": torch.ones(8)}, "has a bias, and the layer has none"),
    ],
)
def test_a_source_that_a_new_layer_refuses_changes_nothing(change, message):
    model, _ = draw()
    before = contents(model)
    source = {name: t for name, t in (draw()[1] | change).items() if t is not None}
    with pytest.raises((TypeError, ValueError), match=message):
        gp.WeightManager(model).reload(source)
    assert not differing(model, before)


def test_new_layers_are_restored_or_disabled_after_a_failure():
    model, _ = draw()
    before, manager = contents(model), gp.WeightManager(model)
    with pytest.raises(gp.ReloadError, match="old weights were restored"):
        manager.reload(Failing(draw()[1], "projection.weight", OSError()), backup=True)
    assert not differing(model, before)
    with pytest.raises(gp.ReloadError):
        manager.reload(Failing(draw()[1], "projection.weight", OSError()))
    with pytest.raises(gp.ReloadError, match="until a full reload succeeds"):
        model.dense(uneven(1, 32))
    manager.reload(draw()[1])
    assert model.dense(uneven(1, 32)).isfinite().all()


def test_a_stateful_layer_takes_a_subset_a_shard_and_its_state_dict():
    values, bias = torch.randn(8, 32), torch.randn(16)
    layer = Dense(values, torch.zeros(8))
    gp.WeightManager(layer, shard=(1, 2)).reload({"bias": bias}, partial=True)
    assert not differing(layer, Dense(values, bias[8:]))

    on_meta = Dense(values.to("meta"), bias[8:].to("meta"))
    gp.WeightManager(on_meta).load(layer.state_dict(), "cpu")
    assert not differing(on_meta, layer)


def test_each_role_of_a_weighted_layer_is_a_module_of_its_own():
    def make(first, second):
        return Projection({"a": gp.quantize(first, "mxfp4"), "b": gp.quantize(second, "mxfp4")})

    layer, new = make(uneven(8, 32), uneven(4, 64)), (uneven(8, 32), uneven(4, 64))
    with pytest.raises(ValueError, match=r"lacks 'b\.weight'"):
        gp.WeightManager(layer).reload({"a.weight": new[0]})
    gp.WeightManager(layer).reload({"a.weight": new[0], "b.weight": new[1]})
    assert not differing(layer, make(*new))

    other = make(uneven(8, 32), uneven(4, 64))
    gp.WeightManager(layer).reload(other.state_dict())
    assert not differing(layer, other)


def test_run_leaves_a_backward_pass_that_raises():
    y = Dense(torch.randn(8, 32), torch.zeros(8))(torch.randn(2, 32, requires_grad=True))
    with pytest.raises(RuntimeError, match="no backward pass"):
        y.sum().backward()
