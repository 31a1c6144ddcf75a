"""The gradients of `Linear` and `MoE`, with weights in the layouts of the GPU's back ends."""

import pytest
import torch

from tests.layers.test_gradients import check_linear, check_moe
from tests.support import BF16, FORMATS

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("form", FORMATS)
def test_every_format(form):
    check_linear(form, BF16, "cuda")
    check_moe(form, BF16, "cuda")


def test_compiled():
    torch.compiler.reset()
    for check in check_linear, check_moe:
        check("nvfp4", BF16, "cuda", wrap=lambda layer: torch.compile(layer, fullgraph=True))
