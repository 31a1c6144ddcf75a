"""Registering a back end, choosing among several, and checking one."""

import copy
import json
import logging

import pytest
import torch

import glowplug as gp
from glowplug.backends import backend_names
from glowplug.errors import NoBackendError, TrialError
from glowplug.extend import (
    Backend,
    BackendCheckError,
    Layout,
    LoadBinaries,
    Plan,
    Refusal,
    Route,
    check_backend,
    unregister_backend,
)
from tests.extend.backends import Dense, DensePlan
from tests.support import BF16, assert_rows_close, weight

DENSE = gp.GemmSpec(48, 128)
FP8 = gp.GemmSpec(128, 128, format="fp8_block")


def dense_layer(**options):
    """Return a layer, an input, and the right output."""
    values, x = torch.randn(48, 128, dtype=BF16), torch.randn(5, 128, dtype=BF16)
    return gp.Linear(values, **options), x, x.float() @ values.float().T


@pytest.mark.parametrize(
    ("before", "order"),
    [
        (None, ("b12x", "triton", "mine", "torch")),
        ("triton", ("b12x", "mine", "triton", "torch")),
        ("b12x", ("mine", "b12x", "triton", "torch")),
    ],
)
def test_a_back_end_takes_its_place_in_the_order(before, order):
    gp.register_backend("mine", Dense(), before=before)
    assert backend_names() == order
    chosen = gp.select(DENSE)
    assert (chosen.backend, *chosen.rejected) == ("mine", *order[: order.index("mine")])
    assert "dense needs an unquantized GEMM" in gp.select(FP8).rejected["mine"]


@pytest.mark.parametrize(
    ("name", "backend", "before", "message"),
    [
        ("triton", Dense(), None, "already registered"),
        ("auto", Dense(), None, 'not "auto"'),
        ("a,b", Dense(), None, "letters, digits"),
        (7, Dense(), None, "must be a string"),
        ("mine", Dense, None, "must be an instance of glowplug.extend.Backend"),
        ("mine", Dense(), "cuda", "before 'cuda'; choose from b12x, triton, torch"),
    ],
)
def test_a_bad_registration_changes_nothing(name, backend, before, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gp.register_backend(name, backend, before=before)
    assert backend_names() == ("b12x", "triton", "torch")


def test_a_list_is_an_order_of_preference_and_one_name_is_a_pin():
    gp.register_backend("mine", Dense())
    assert gp.select(DENSE, backend=["torch", "mine"]).backend == "torch"
    chosen = gp.select(FP8, "sm120", backend=["mine", "triton"])
    assert (chosen.backend, list(chosen.rejected)) == ("triton", ["mine"])
    for choice, tried in ("mine", ["mine"]), (["mine"], ["mine"]), (["triton", "mine"], None):
        with pytest.raises(NoBackendError) as caught:
            gp.select(FP8, backend=choice)
        assert list(caught.value.rejected) == (tried or choice)


@pytest.mark.parametrize(
    "choice", [[], ["auto", "torch"], ["torch", "cuda"], {"torch"}, [["torch"]]]
)
def test_a_bad_list_is_refused(choice):
    with pytest.raises(ValueError, match="backend"):
        gp.Linear(torch.randn(8, 16), backend=choice)


def test_its_layers_compile_copy_save_and_reload():
    gp.register_backend("mine", Dense())
    layer, x, expected = dense_layer(backend=["mine", "torch"])
    assert (layer.backend, layer.weight_values.shape) == ("mine", (128, 48))
    compiled = torch.compile(layer, backend="eager", fullgraph=True)
    on_torch = gp.Linear(torch.zeros(48, 128, dtype=BF16), backend="torch")
    on_torch.load_state_dict(layer.state_dict())
    for each in layer, compiled, copy.deepcopy(layer), on_torch:
        assert_rows_close(each(x), expected)

    address, new = layer.weight_values.data_ptr(), torch.randn(48, 128, dtype=BF16)
    gp.WeightManager(torch.nn.ModuleDict({"proj": layer})).reload({"proj.weight": new})
    assert layer.weight_values.data_ptr() == address
    assert_rows_close(layer(x), x.float() @ new.float().T)
    assert gp.warm_up(layer).failed == 0


def test_existing_layers_follow_the_registry():
    layer, x, expected = dense_layer()
    other = gp.Linear(weight("fp8_block", 128, 128))
    address = other.weight_values.data_ptr()
    gp.register_backend("mine", Dense())
    pinned = dense_layer(backend="mine")[0]
    assert (layer.backend, other.backend) == ("mine", "torch")
    assert other.weight_values.data_ptr() == address
    assert_rows_close(layer(x), expected)

    unregister_backend("mine")
    assert layer.backend == "torch"
    assert_rows_close(layer(x), expected)
    with pytest.raises(NoBackendError, match="mine is not registered"):
        pinned(x)


class Rolled(Layout):
    def __init__(self, shift):
        self.shift = shift

    def pack(self, weight):
        return {"values": weight.values.roll(self.shift, 0)}

    def unpack(self, packed, shape):
        return {"values": packed["values"].roll(-self.shift, 0)}


class RolledPlan(Plan):
    layout = Rolled(1)

    def run(self, buffers, x):
        values = buffers["weight_values"].roll(-self.layout.shift, 0)
        return torch.nn.functional.linear(x, values, buffers.get("bias"))


def with_layout(layout):
    return Dense(type("WithLayout", (RolledPlan,), {"layout": layout}))


def test_a_layer_is_repacked_between_layouts_of_one_class():
    assert Rolled(1) == Rolled(1) != Rolled(2)
    gp.register_backend("one", with_layout(Rolled(1)))
    layer, x, expected = dense_layer()
    gp.register_backend("two", with_layout(Rolled(2)), before="one")
    assert layer.backend == "two"
    assert_rows_close(layer(x), expected)


def test_plans_are_shared_only_while_the_planning_key_stays(monkeypatch):
    backend = Dense()
    gp.register_backend("mine", backend)
    first = gp.select(DENSE).plan
    assert gp.select(DENSE).plan is first

    monkeypatch.setattr(backend, "planning_key", lambda: "other-settings.toml")
    second = gp.select(DENSE).plan
    assert second is not first
    assert gp.select(DENSE).plan is second


def test_a_library_that_is_missing_at_planning_is_a_refusal():
    gp.register_backend("mine", Dense(lambda spec, runtime: __import__("no_such_library")))
    assert "No module named 'no_such_library'" in gp.select(DENSE).rejected["mine"]


def test_a_back_end_that_fails_its_trial_gives_way_to_the_next_in_the_list():
    def fail():
        raise TrialError("its kernel gave NaN")

    class Unsound(DensePlan):
        def warmup_unit(self, limits, buffers=None):
            return gp.WarmupUnit("unsound", 1, LoadBinaries(self.runtime, (), try_out=fail))

    gp.register_backend("unsound", Dense(Unsound))
    gp.register_backend("mine", Dense())
    with pytest.warns(gp.FallbackWarning, match="runs on mine, since its kernel gave NaN"):
        gp.warm_up(DENSE, backend=["unsound", "mine"], target="sm90")
    with pytest.raises(gp.WarmupError, match="gave NaN"):
        gp.warm_up(DENSE, backend="unsound", target="sm120")


def test_a_back_end_that_fails_on_an_existing_layer_is_not_registered():
    layer, x, expected = dense_layer()
    with pytest.raises(TypeError, match="mine must return a Plan or raise Refusal"):
        gp.register_backend("mine", Dense(lambda spec, runtime: None))
    assert (backend_names(), layer.backend) == (("b12x", "triton", "torch"), "torch")
    assert_rows_close(layer(x), expected)


def test_check_backend_passes_a_right_back_end_without_registering_it():
    layer = dense_layer()[0]
    outcomes = check_backend(Dense(), device="cpu")
    assert {outcome.status for outcome in outcomes} == {"passed", "skipped"}
    assert (backend_names(), layer.backend) == (("b12x", "triton", "torch"), "torch")


class DropsLastColumn(DensePlan):
    def run(self, buffers, x):
        return super().run(buffers, x).index_fill(1, torch.tensor([self.spec.n - 1]), 0)


class IgnoresBias(DensePlan):
    def run(self, buffers, x):
        return super().run({"weight_values": buffers["weight_values"]}, x)


class NeedsBias(DensePlan):
    def run(self, buffers, x):
        return (x.float() @ buffers["weight_values"].float() + buffers["bias"]).to(x.dtype)


class Raises(DensePlan):
    def run(self, buffers, x):
        raise KeyError("weight_scales")


class NeverUnpacks(Rolled):
    unpack = Layout.unpack


class RenamesFields(Rolled):
    def pack(self, weight):
        return {"tiles": weight.values}


class StartsLate(DensePlan):
    routes = (Route(8, None, "a16", "large batches"),)


class RefusesAll(Backend):
    def plan(self, spec, runtime):
        raise Refusal("it needs a TPU")


@pytest.mark.parametrize(
    ("backend", "message"),
    [
        (Dense(DropsLastColumn), r"mine failed \d+ cases"),
        (Dense(IgnoresBias), "wrong answer with bias"),
        (Dense(NeedsBias), "KeyError: 'bias'"),
        (Dense(Raises), "weight_scales"),
        (with_layout(NeverUnpacks(1)), "unpack does not give back the weight"),
        (with_layout(RenamesFields(1)), "RenamesFields.pack must keep the names"),
        (Dense(StartsLate), "must start at 1 token"),
        (Dense(Plan), "has no run method"),
        (RefusesAll(), "(?s)refused every case.*it needs a TPU"),
    ],
)
def test_check_backend_fails_a_wrong_one(backend, message):
    gp.register_backend("mine", backend)
    with pytest.raises(BackendCheckError, match=message) as caught:
        check_backend("mine", device="cpu")
    assert caught.value.outcomes


def test_the_warmup_command_takes_an_order_of_preference(glowplug):
    gp.register_backend("mine", Dense())
    arguments = "llama-3.1-8b", "--backend", "mine,torch", "--json"
    units = json.loads(glowplug("warmup", *arguments)[1])["details"]
    assert {unit["name"].split()[0] for unit in units} == {"DensePlan", "torch"}


def test_the_logger_tells_of_selection_and_warmup(caplog):
    with caplog.at_level(logging.DEBUG, logger="glowplug"):
        gp.warm_up(gp.Linear(torch.randn(24, 80)))
    logged = [(record.levelname, record.getMessage()) for record in caplog.records]
    assert any(level == "DEBUG" and "24x80 bf16 runs on torch" in text for level, text in logged)
    assert any(level == "INFO" and text.startswith("warmup: 1 units") for level, text in logged)
