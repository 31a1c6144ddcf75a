"""`out=` and `return_lse=` on a third party's plans, and how `check_backend` tests them."""

import pytest
import torch

import glowplug as gp
from glowplug.backends.torch.attention import TorchAttention
from glowplug.backends.torch.weighted import TorchMoe
from glowplug.extend import Backend, BackendCheckError, Plan, Refusal, check_backend
from glowplug.ops import OPS
from tests.extend.backends import Dense, DensePlan
from tests.layers.calls import check_every_place, check_overlaps, layer_and_inputs

SPECS = {"attention": gp.AttentionSpec(2, 1, 16, sinks=True), "moe": gp.MoeSpec(2, 16, 16, 1)}


class OneOp(Backend):
    def __init__(self, op, plan_class):
        self.op, self.plan_class = op, plan_class

    def plan(self, spec, runtime):
        if spec.op != self.op:
            raise Refusal(f"it runs only {self.op}")
        return self.plan_class(spec, runtime)


class PlainAttention(Plan):
    """Has only the two methods that every attention plan needs."""

    def run(self, *arguments):
        return TorchAttention(self.spec, None).run(*arguments)

    def write(self, *arguments):
        TorchAttention(self.spec, None).write(*arguments)


class ReliesOnTheContract(DensePlan):
    def run_into(self, out, buffers, x):
        assert out.is_contiguous()
        assert out.data_ptr() % 16 == 0
        # This would spoil an input that shared its memory.
        out.zero_()
        out += self.run(buffers, x)


class SkipsLastRow(DensePlan):
    def run_into(self, out, buffers, x):
        out[:-1] = self.run(buffers, x)[:-1]


class OverwritesTooEarly(TorchMoe):
    def run_into(self, out, buffers, *inputs):
        out.zero_()
        out += self.run(buffers, *inputs)


class LseInBase2(TorchAttention):
    def run_with_lse(self, buffers, *inputs, out=None):
        out, lse = super().run_with_lse(buffers, *inputs, out=out)
        return out, lse / torch.tensor(2.0).log()


class TransposedLse(TorchAttention):
    def run_with_lse(self, buffers, *inputs, out=None):
        out, lse = super().run_with_lse(buffers, *inputs, out=out)
        return out, lse.T


class IgnoresOut(TorchAttention):
    def run_with_lse(self, buffers, *inputs, out=None):
        return super().run_with_lse(buffers, *inputs)


@pytest.fixture
def small_specs(monkeypatch):
    for op, spec in SPECS.items():
        monkeypatch.setattr(OPS[op], "specs_to_check", lambda dtype, spec=spec: [spec])


@pytest.mark.parametrize(
    ("kind", "backend"),
    [
        ("linear", Dense()),
        ("linear", Dense(ReliesOnTheContract)),
        ("attention", OneOp("attention", PlainAttention)),
    ],
)
def test_any_plan_takes_any_out(kind, backend):
    gp.register_backend("mine", backend)
    layer, inputs = layer_and_inputs(kind, form="bf16", backend="mine")
    check_every_place(layer, inputs)
    check_overlaps(layer, inputs)


def test_a_plan_without_an_lse_says_so_and_still_passes_the_check(small_specs):
    gp.register_backend("mine", OneOp("attention", PlainAttention))
    layer, inputs = layer_and_inputs("attention", backend="mine")
    with pytest.raises(ValueError, match="needs a plan with run_with_lse; PlainAttention has none"):
        layer(*inputs, return_lse=True)
    assert "passed" in {outcome.status for outcome in check_backend("mine", device="cpu")}


@pytest.mark.parametrize(
    ("backend", "message"),
    [
        (Dense(SkipsLastRow), "wrong answer with out="),
        (OneOp("moe", OverwritesTooEarly), "wrong answer with the first input as out="),
        (OneOp("attention", LseInBase2), "wrong log-sum-exp with return_lse=True"),
        (OneOp("attention", TransposedLse), r"the log-sum-exp must be float32 \[3, 2\]"),
        (OneOp("attention", IgnoresOut), "wrong answer with return_lse=True"),
    ],
)
def test_check_backend_fails_a_wrong_one(small_specs, backend, message):
    with pytest.raises(BackendCheckError, match=message):
        check_backend(backend, device="cpu")
