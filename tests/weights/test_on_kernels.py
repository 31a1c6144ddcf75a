from functools import partial

import pytest
import torch

from tests.support import FORMATS
from tests.weights.support import Checkpoint, Model, check_reload_rows, inputs

pytestmark = pytest.mark.kernel


@pytest.mark.parametrize("target", ["sm90", "sm120"])
@pytest.mark.parametrize("form", FORMATS)
def test_the_rows_of_the_list_of_faults(device, form, target):
    model, fresh = check_reload_rows(partial(Model, device=device, backend="triton"), form)
    if target == "sm120":
        arguments = inputs(device)
        assert torch.equal(model(*arguments), fresh(*arguments))


@pytest.mark.parametrize("form", FORMATS)
def test_a_state_dict_goes_through_another_back_end(device, form):
    source, between, last = (
        Model(Checkpoint(form), device, b) for b in ("torch", "triton", "torch")
    )
    between.load_state_dict(source.state_dict())
    last.load_state_dict(between.state_dict())
    arguments = inputs(device)
    assert torch.equal(last(*arguments), source(*arguments))
