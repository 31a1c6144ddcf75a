"""The products on weights that lie by rows. Most other tests have a ragged K, and so use tiles."""

from dataclasses import replace

import pytest
import torch

import glowplug as gp
from glowplug.backends import triton as triton_backend
from glowplug.backends.row_layout import RowMajorLayout
from glowplug.backends.triton.block.products import gated_product_for, product_for
from glowplug.backends.triton.tables import Variant, load_table
from glowplug.jit.runtime import runtime_for
from glowplug.ops.gemm import reference
from tests.backends.triton.cases import VALUE_TARGETS, declared, marked, parse
from tests.backends.triton.product_layers import Layers
from tests.backends.triton.test_gemm import check, linear
from tests.support import BF16, FP16, assert_rows_close, edge_counts, pairwise, uneven, weight

pytestmark = pytest.mark.kernel

RECIPES = (
    "fp8_block/auto",
    "fp8_block/quantized",
    "fp8_tensor/calibrated",
    "fp8_channel/quantized",
    "nvfp4/calibrated",
    "nvfp4/quantized",
    "mxfp8/auto",
    "mxfp4/quantized",
)
QUICK = ("sm120", "nvfp4/calibrated", BF16)
# Every target, recipe and dtype. A test skips those whose weights lie in tiles.
CASES = pairwise(
    VALUE_TARGETS, RECIPES, (BF16, FP16), quick=lambda *case: case == QUICK or case[0] == "gpu"
)


def skip_unless_by_rows(plan):
    if not isinstance(plan.layout, RowMajorLayout):
        pytest.skip("only our kernels take this format here")


@pytest.mark.parametrize(("target", "recipe", "dtype"), marked(CASES, simulated=[QUICK]))
@pytest.mark.triton_version
def test_every_variant_matches_the_reference(device, launched, recipe, dtype):
    form, activations, calibrated = parse(recipe)
    # The second panel is ragged, and K is long enough to split.
    w = weight(form, 200, 640, dtype=dtype, calibrated=calibrated)
    bias = torch.randn(200).to(dtype)
    layer = linear(w, device, bias, dtype=dtype, activations=activations)
    skip_unless_by_rows(layer.get_plan())
    for tokens in edge_counts(layer):
        check(layer, w, uneven(tokens, 640, dtype=dtype), bias)
    assert set(launched) == declared(layer)


@pytest.mark.parametrize(("target", "recipe", "dtype"), marked(CASES))
def test_joined_and_gated_products(device, recipe, dtype):
    layers = Layers.of(device, recipe, [136, 64, 40], 256, [True, False, False], dtype)
    skip_unless_by_rows(layers.plans[0])
    for tokens in 3, 40:
        layers.check(product_for(layers.plans, layers.runtime), tokens)
    if not layers.plans[0].spec.always_quantizes:
        # Up starts in the middle of a panel.
        stacked = Layers.of(device, recipe, [384], 256, [True], dtype)
        stacked.check_gated(gated_product_for(stacked.plans, "silu", stacked.runtime), "silu", 2)


@pytest.mark.parametrize("target", ["sm90"])
def test_scales_for_each_row_follow_the_height_of_each_layer(device):
    def joined(*heights):
        parts = [gp.quantize(uneven(n, 256) * 9**i, "fp8_block") for i, n in enumerate(heights)]
        return gp.QuantizedWeight.cat(parts)

    layers = Layers(device, [joined(72, 88), joined(8, 32)], [False, False])
    skip_unless_by_rows(layers.plans[0])
    layers.check(product_for(layers.plans, layers.runtime), 2)
    stacked = Layers(device, [joined(64, 64, 128)], [False])
    stacked.check_gated(gated_product_for(stacked.plans, "silu", stacked.runtime), "silu", 2)


@pytest.mark.parametrize("form", ["nvfp4", "fp8_tensor"])
def test_our_kernel_runs_on_the_buffers_of_b12x(device, form):
    w = weight(form, 72, 128, calibrated=True)
    plan = linear(w, device, activations="quantized").get_plan()
    skip_unless_by_rows(plan)
    layout = RowMajorLayout(form, plan.layout.wgmma_order, one_scale=True)
    x = uneven(3, 128, dtype=BF16)
    y = plan.run(layout.pack_layer({"weight": w.to(device)}), x.to(device))
    assert_rows_close(y, reference(x, w, quantized=True))


def check_variant(device, recipe, variant, k, tokens):
    """Run one variant in place of the table's, and return the constexprs of its binary."""
    form, activations, calibrated = parse(recipe)
    w = weight(form, 160, k, calibrated=calibrated)
    layer = linear(w, device, activations=activations)
    runtime = runtime_for(device)
    table = replace(load_table(runtime.target.arch), by_tokens=(variant,))
    plan = triton_backend.plan(layer.spec, runtime, table)
    x = uneven(tokens, k, dtype=BF16)
    y = plan.run(dict(layer.named_buffers()), x.to(device))
    assert_rows_close(y, reference(x, w, quantized=activations == "quantized"))
    return plan.configs[0].binary.constants


@pytest.mark.parametrize(
    ("target", "recipe"),
    pairwise(
        VALUE_TARGETS,
        (
            "bf16/auto",
            "fp8_block/a16",
            "fp8_block/quantized",
            "nvfp4/a16",
            "nvfp4/quantized",
            "mxfp4/a16",
            "mxfp8/a16",
            "mxfp8/quantized",
        ),
        quick=lambda *case: case in [("sm120", "mxfp8/quantized"), ("sm90", "fp8_block/a16")],
    ),
)
@pytest.mark.parametrize(("k", "block_k"), [(768, 256), (384, 128)])
def test_a_step_takes_two_tiles_if_that_divides_k(device, recipe, k, block_k):
    variant = Variant(16, 128, warps=4, stages=2, block_k=256, swap=True, split_k=True)
    assert check_variant(device, recipe, variant, k, tokens=3)["BLOCK_K"] == block_k


@pytest.mark.parametrize(
    ("recipe", "block_n", "block_k"),
    [
        ("nvfp4/quantized", 32, 64),
        pytest.param("nvfp4/a16", 16, 64, marks=pytest.mark.full),
        pytest.param("mxfp4/quantized", 16, 128, marks=pytest.mark.full),
        pytest.param("mxfp8/a16", 32, 128, marks=pytest.mark.full),
        pytest.param("fp8_block/quantized", 32, 64, marks=pytest.mark.full),
    ],
)
def test_a_program_may_take_part_of_a_tile_of_scales(device, recipe, block_n, block_k):
    variant = Variant(64, block_n, warps=4, stages=2, block_k=block_k, swap=True)
    # The last tokens are in a second panel of the activations' scales.
    check_variant(device, recipe, variant, k=256, tokens=130)
