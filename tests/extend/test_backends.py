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
    LoadBinaries,
    Refusal,
    check_backend,
    unregister_backend,
)
from tests.extend.backends import Dense, DensePlan
from tests.support import BF16, assert_rows_close, python, weight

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


class Raises(DensePlan):
    def run(self, buffers, x):
        raise KeyError("weight_scales")


class RefusesAll(Backend):
    def plan(self, spec, runtime):
        raise Refusal("it needs a TPU")


@pytest.mark.parametrize(
    ("backend", "message"),
    [
        (Dense(DropsLastColumn), r"mine failed \d+ cases"),
        (Dense(Raises), "weight_scales"),
        (RefusesAll(), "(?s)refused every case.*it needs a TPU"),
    ],
)
def test_check_backend_fails_a_wrong_one(backend, message):
    gp.register_backend("mine", backend)
    with pytest.raises(BackendCheckError, match=message) as caught:
        check_backend("mine", device="cpu")
    assert caught.value.outcomes


PLUGINS = """[glowplug.backends]
good = tests.extend.backends:Dense
missing = no_such_module:backend
exits = exits:backend
wrong = os:sep
itself = registers_itself:backend
triton = no_such_module:backend
"""
REGISTERS_ITSELF = """
import glowplug as gp
from tests.extend.backends import Dense
gp.register_backend("itself", backend := Dense(), before="good")
"""
SELECT = """
import json, sys, glowplug as gp
assert "exits" not in sys.modules
chosen = gp.select(gp.GemmSpec(128, 128, format="fp8_block"))
dense = gp.select(gp.GemmSpec(48, 128))
print(json.dumps([chosen.backend, chosen.rejected, dense.backend]))
"""


def test_plugins_load_from_entry_points_and_a_broken_one_is_a_refusal(tmp_path):
    record = tmp_path / "plugins-1.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: plugins\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text(PLUGINS)
    (tmp_path / "exits.py").write_text("raise SystemExit('no licence')")
    (tmp_path / "registers_itself.py").write_text(REGISTERS_ITSELF)
    result = python("-c", f"import sys; sys.path.append({str(tmp_path)!r})\n{SELECT}")
    backend, rejected, dense_backend = json.loads(result.stdout)
    assert (backend, dense_backend) == ("torch", "itself")
    assert "No module named 'no_such_module'" in rejected["missing"]
    assert "SystemExit: no licence" in rejected["exits"]
    assert "must be an instance of" in rejected["wrong"]
    assert "dense needs" in rejected["good"]
    assert "Triton needs an NVIDIA GPU" in rejected["triton"]


def test_the_logger_tells_of_selection_and_warmup(caplog):
    with caplog.at_level(logging.DEBUG, logger="glowplug"):
        gp.warm_up(gp.Linear(torch.randn(24, 80)))
    logged = [(record.levelname, record.getMessage()) for record in caplog.records]
    assert any(level == "DEBUG" and "24x80 bf16 runs on torch" in text for level, text in logged)
    assert any(level == "INFO" and text.startswith("warmup: 1 units") for level, text in logged)
