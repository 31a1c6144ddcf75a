"""Values of the variants that tuning can reach from the tables, on seeded random walks."""

import random
from dataclasses import replace

import pytest
import torch

from glowplug._util.checks import MAX_COUNT
from glowplug.backends.triton.block.joined import JoinedProduct
from glowplug.backends.triton.tables import Variant
from glowplug.jit.runtime import runtime_for
from glowplug.ops import gemm, moe
from glowplug.ops.limits import Limits
from glowplug.tuning.fit import FitTrial
from glowplug.tuning.timing import Budget
from tests.backends.triton.cases import RECIPES, VALUE_TARGETS, parse
from tests.backends.triton.product_layers import Layers
from tests.backends.triton.test_gemm import linear
from tests.backends.triton.test_moe import moe as moe_layer
from tests.backends.triton.test_row_major import check_variant
from tests.simulator.errors import Unsupported
from tests.support import INTERPRETING, assert_rows_close, experts, routing, uneven, weight

pytestmark = [pytest.mark.kernel, pytest.mark.full]

every_target = pytest.mark.parametrize("target", VALUE_TARGETS)
# Each of these has one kind of activations at every token count.
every_recipe = pytest.mark.parametrize(
    "recipe", [each for each in RECIPES if each == "bf16/auto" or parse(each)[1] != "auto"]
)
WALKS = 2
STEPS_OF_A_WALK = 6


@pytest.fixture
def tuned_plans(request, device, tmp_path):
    """A function that yields plans which run every call on the variant that a walk ends at."""
    generator = random.Random(request.node.name)
    fit = FitTrial(runtime_for(device).target, tmp_path, jobs=1, budget=Budget(None))

    def walk(plan):
        for _ in range(WALKS):
            choice = generator.choice(plan.contests(Limits(max_tokens=512))).default
            for _ in range(STEPS_OF_A_WALK):
                choice = generator.choice(plan.challengers(choice) or [choice])
            tuned = plan.with_choices([replace(choice, first=1, last=MAX_COUNT)])
            # Tuning drops those that fail to compile, spill or have a hazard.
            if INTERPRETING or fit.why_unfit([tuned]) == [None]:
                # pytest shows this if the test fails.
                print(choice.settings)
                yield tuned

    return walk


def run(plan, layer, *inputs):
    try:
        return plan.run(dict(layer.named_buffers()), *(each.to(layer.device) for each in inputs))
    except Unsupported as error:
        # Some variants of one warp declare local memory, which the simulator lacks.
        pytest.skip(str(error))


@every_target
@every_recipe
def test_gemm(device, tuned_plans, recipe):
    form, activations, calibrated = parse(recipe)
    w, bias = weight(form, 136, 1024, calibrated=calibrated), torch.randn(136).bfloat16()
    layer = linear(w, device, bias, activations=activations)
    for plan in tuned_plans(layer.get_plan()):
        # A whole tile of rows, and a ragged one.
        x = uneven(plan.spans[0].variant.block_m + 3, 1024, dtype=layer.dtype)
        y = run(plan, layer, x)
        assert_rows_close(y, gemm.reference(x, w, bias, quantized=activations == "quantized"))


@every_target
@pytest.mark.parametrize("recipe", ["fp8_block/a16", "fp8_block/quantized", "nvfp4/static"])
def test_joined_gemm(device, tuned_plans, recipe):
    """Tuning times `gemm` on one wide layer, and a block gives the winner to `joined_gemm`."""
    layers = Layers.of(device, recipe, [136, 40], 512, [True, False])
    for plan in tuned_plans(layers.plans[0]):
        layers.check(JoinedProduct([plan, layers.plans[1]], layers.runtime), tokens=11)


@every_target
@every_recipe
def test_moe(device, tuned_plans, recipe):
    form, activations, calibrated = parse(recipe)
    quantized = activations == "quantized"
    weights = experts(form, 2, 256, 160, calibrated=calibrated)
    layer = moe_layer(weights, device, top_k=2, activations=activations)
    for plan in tuned_plans(layer.get_plan()):
        x, (ids, scores) = uneven(11, 256, dtype=layer.dtype), routing(11, 2, 2)
        y = run(plan, layer, x, ids, scores)
        expected = moe.reference(x, *weights, ids, scores, quantized=quantized)
        assert_rows_close(y.flatten(), expected.flatten())


@pytest.mark.parametrize("target", ["sm90", "sm120"])
@pytest.mark.parametrize("recipe", ["fp8_block/quantized", "nvfp4/static", "mxfp8/quantized"])
@pytest.mark.parametrize(("block_k", "swap"), [(128, False), (256, True)])
def test_quantized_rows_in_tiles_of_8(device, recipe, block_k, swap):
    """The tables have such tiles only for 16-bit rows, and few walks reach them."""
    variant = Variant(8, 64, warps=4, stages=2, block_k=block_k, swap=swap)
    check_variant(device, recipe, variant, k=768, tokens=11)
