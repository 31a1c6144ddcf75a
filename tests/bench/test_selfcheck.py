"""The check of one back end in this process, as a third party's needs it."""

import pytest
import torch

import glowplug as gp
from glowplug.backends import registry
from glowplug.backends.base import Backend, Plan, Refusal
from glowplug.backends.torch.weighted import TorchGemm
from glowplug.bench import selfcheck, workers

CPU = torch.device("cpu")
A16 = gp.GemmSpec(24, 32, format="nvfp4")
QUANTIZED = gp.GemmSpec(24, 32, format="nvfp4", activations="quantized", calibrated=True)
REFUSED = gp.AttentionSpec(3, 1, 24)
CRASHES = gp.GemmSpec(25, 32)


class OnlyGemm(Backend):
    def __init__(self, routes):
        self.routes = routes

    def plan(self, spec, runtime):
        if spec == REFUSED:
            raise Refusal("only GEMM")
        if spec == CRASHES:
            raise KeyError("oops")
        plan = TorchGemm(spec, runtime)
        plan.routes = self.routes
        return plan


@pytest.fixture(params=[(), Plan.routes], ids=["empty routes", "default routes"])
def backend(request):
    name = f"only_gemm_{len(request.param)}"
    registry.add(name, OnlyGemm(request.param))
    yield name
    registry.remove(name)


def test_a_back_end_that_takes_only_some_specs_and_lists_no_routes(backend, monkeypatch):
    specs = A16, QUANTIZED, REFUSED, CRASHES
    monkeypatch.setattr(selfcheck, "specs_to_check", lambda dtype: specs)
    # A worker process would not know the back end.
    monkeypatch.setattr(workers, "needs_own_process", lambda device: True)
    skipped, failed, *others = selfcheck.check_in_this_process(backend, CPU, torch.bfloat16)
    assert (skipped.status, skipped.reason) == ("skipped", "only GEMM")
    assert (failed.status, failed.reason) == ("failed", "KeyError: 'oops'")
    assert [(o.size, o.status) for o in others] == 2 * [(n, "passed") for n in ("1", "3", "130")]


def test_an_unknown_back_end_is_refused():
    with pytest.raises(ValueError, match="unknown backend 'auto'"):
        selfcheck.check_in_this_process("auto", CPU, torch.bfloat16)
