"""A fused block runs b12x's layers one by one, on operands that our own kernels have quantized."""

import pytest
import torch

from glowplug.backends.triton.block.products import product_for
from glowplug.ops.limits import Limits
from tests.backends.triton.product_layers import Layers
from tests.support import weight

pytestmark = [pytest.mark.dry_run_values, pytest.mark.usefixtures("record")]


def make_product(form, backends):
    weights = [weight(form, n, 256, calibrated=form == "nvfp4") for n in (256, 128)]
    layers = Layers(torch.device("cpu"), weights, (True, False), backends)
    return layers, product_for(layers.plans, layers.plans[0].runtime)


@pytest.mark.parametrize(("form", "num_scales"), [("nvfp4", 2), ("fp8_block", 0)])
def test_layers_on_b12x_take_its_form_of_operand(form, num_scales):
    layers, product = make_product(form, ("b12x", "b12x"))
    assert "runs on B12xGemm" in product.notes[0]
    assert product.activations_at(9).plain
    assert len(product.input_scales(layers.buffers, 9)) == num_scales
    assert product.scratch_bytes(Limits(9)) > 0
    for tokens in (8, 9):
        layers.check(product, tokens)


@pytest.mark.parametrize(
    ("form", "quantizers"), [("fp8_block", [None]), ("nvfp4", [None, "nvfp4"])]
)
def test_layers_on_b12x_and_triton_share_an_operand_only_in_one_form(form, quantizers):
    layers, product = make_product(form, ("b12x", "triton"))
    assert [each.quantizer for each in product.activations_within(Limits())] == quantizers
    layers.check(product, 17)
