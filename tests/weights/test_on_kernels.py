import random
from functools import partial

import pytest
import torch

import glowplug as gp
from tests.support import ALL_FORMATS
from tests.weights.support import Checkpoint, Model, check_reload_rows, differing, inputs, stream

pytestmark = pytest.mark.kernel


@pytest.mark.parametrize("target", ["sm90", "sm120"])
@pytest.mark.parametrize("form", ALL_FORMATS)
@pytest.mark.slow
def test_the_rows_of_the_list_of_faults(device, form, target):
    model, fresh = check_reload_rows(partial(Model, device=device, backend="triton"), form)
    if target == "sm120":
        arguments = inputs(device)
        assert torch.equal(model(*arguments), fresh(*arguments))


@pytest.mark.parametrize("form", ALL_FORMATS)
def test_a_state_dict_goes_through_another_back_end(device, form):
    source, between, last = (
        Model(Checkpoint(form), device, b) for b in ("torch", "triton", "torch")
    )
    between.load_state_dict(source.state_dict())
    last.load_state_dict(between.state_dict())
    arguments = inputs(device)
    assert torch.equal(last(*arguments), source(*arguments))


@pytest.mark.parametrize("form", ["fp8_tensor", pytest.param("nvfp4", marks=pytest.mark.full)])
def test_a_dense_stream_refills_a_model_that_has_slept(device, launched, form):
    old = Checkpoint(form)
    new = Checkpoint(form, scales_like=old)
    model = Model(old, device, "triton").requires_grad_(False)
    gp.sleep(model, keep_weights=False)
    gp.wake(model)
    stream(gp.WeightManager(model), new.dense, random.Random(0))
    # One launch for each of q, k and v, and for each of the experts' matrices.
    assert [binary.kernel.name for binary in launched] == ["quantize_weight"] * 9
    assert not differing(model, Model(new, device, "triton"))
