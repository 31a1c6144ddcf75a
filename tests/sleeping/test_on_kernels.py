"""The kernels read the same packed weights after `wake`, and none is compiled late."""

import pytest
import torch

import glowplug as gp
from tests.weights.support import Checkpoint, Model, inputs

pytestmark = pytest.mark.kernel


@pytest.mark.parametrize("form", ["nvfp4", pytest.param("fp8_block", marks=pytest.mark.full)])
def test_results_are_the_same_after_wake(device, form):
    checkpoint = Checkpoint(form)
    model, arguments = Model(checkpoint, device, "triton").requires_grad_(False), inputs(device)
    gp.warm_up(model, max_tokens=4)
    late_compiles = gp.counters()["late_compiles"]
    with gp.freeze():
        expected = model(*arguments)
        for keep_weights in True, False:
            assert gp.sleep(model, keep_weights).held == ()
            gp.wake(model)
            if not keep_weights:
                gp.WeightManager(model).reload(checkpoint.tensors())
        assert torch.equal(model(*arguments), expected)
    assert gp.counters()["late_compiles"] == late_compiles
