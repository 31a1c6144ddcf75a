"""The values of a fused block's products. `test_block_product_plans.py` has the host's side."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import glowplug as gp
from glowplug.backends.triton.block.products import gated_product_for, product_for
from glowplug.jit.dependent import dependent_launches
from glowplug.ops.block import Branch, Norm, Residual
from glowplug.ops.limits import Limits
from tests.backends.triton.cases import (
    RECIPES,
    VALUE_TARGETS,
    marked,
    parse,
    pipeline_cases,
    skip_if_interpreting,
)
from tests.backends.triton.product_layers import ACT_FNS, Layers
from tests.support import (
    BF16,
    FORMATS,
    FP16,
    INTERPRETING,
    assert_rows_close,
    edge_counts,
    pairwise,
    uneven,
    weight,
)

pytestmark = pytest.mark.kernel

QUICK_VARIANTS = [("sm120", "nvfp4/calibrated", BF16)]


@pytest.mark.parametrize(
    ("target", "recipe", "dtype"),
    marked(
        pairwise(
            VALUE_TARGETS,
            RECIPES,
            (BF16, FP16),
            quick=lambda *case: case in QUICK_VARIANTS or case[0] == "gpu",
        )
    ),
)
@pytest.mark.triton_version
def test_every_joined_variant_matches_the_reference(device, launched, recipe, dtype):
    # No size is a whole number of tiles, and K is long enough to split.
    layers = Layers.of(device, recipe, (136, 24, 72), 1312, (True, False, True), dtype)
    product = product_for(layers.plans, layers.runtime)
    joined_spec = replace(layers.plans[0].spec, n=232)
    routes = gp.select(joined_spec, layers.runtime.target, "triton").routes
    for route in routes:
        layers.check(product, route.min_tokens)
    layers.check(product, routes[0].max_tokens)
    products = [binary for binary in launched if "gemm" in binary.name]
    assert len(products) == len(routes) + 1
    assert set(products) == set(product.binaries(Limits(2**30)))


@pytest.mark.simulated
def test_one_binary_joins_two_or_three_layers_split_or_not(device, launched):
    counts = set()
    cases = [
        ((136, 24, 72), 1024, (False, True, False)),
        ((72, 136), 1024, (True, True)),
        ((8, 8), 128, (False, False)),
    ]
    for widths, k, has_bias in cases:
        layers = Layers.of(device, "fp8_block/a16", widths, k, has_bias)
        results = layers.check(product_for(layers.plans, layers.runtime), 3)
        counts.add(len(results[0]))
    assert counts == {1, 2}
    assert len(launched) == len(cases)
    assert len(set(launched)) == 1


def check_with_norm(layers, residual, kind):
    """Return the number of parts, after finishing the norm in torch."""
    hidden, pending = residual
    k = hidden.shape[1]
    norm_weight = torch.randn(k).to(BF16)
    product = product_for(layers.plans, layers.runtime)
    assert product.takes_norm(layers.buffers, residual)
    norm = Norm(norm_weight.to(layers.device), kind, 0.01)
    stream, results, (squares, width, eps) = product.run_with_norm(layers.buffers, residual, norm)

    if pending is not None:
        hidden = hidden + sum(pending.parts.float()).to(BF16) * pending.scale
    assert torch.equal(stream, hidden)
    x = hidden.float().cpu()
    torch.testing.assert_close(squares.sum(1).cpu(), x.square().sum(1))
    gain = norm_weight.float() + (kind == "rms_plus_one")
    rows = torch.nn.functional.rms_norm(x, (k,), gain, norm.eps).to(BF16)
    factors = (squares.sum(1, keepdim=True) / width + eps).rsqrt()
    for parts, expected in zip(results, layers.expected(rows), strict=True):
        assert_rows_close(parts.float().sum(0) * factors, expected)
    return len(results[0])


@pytest.mark.triton_version
@pytest.mark.parametrize(
    ("target", "form"),
    marked(
        pairwise(
            VALUE_TARGETS, FORMATS, quick=lambda t, form: t in ("sm120", "gpu") and form == "nvfp4"
        ),
        simulated=[("sm120", "nvfp4")],
    ),
)
def test_the_product_starts_the_norm_before_it(device, launched, form):
    def random(*shape, dtype=BF16):
        return torch.randn(shape).to(device, dtype)

    # K is ragged, and its ranges are unequal. There are more parts than one round takes.
    k = 1312
    layers = Layers.of(device, f"{form}/a16", (56, 8, 24), k, [False] * 3)
    hidden = (300 * random(2, 2 * k))[:, k:]
    branch = Branch(100 * random(9, 2, k, dtype=torch.float32), scale=0.25)
    assert check_with_norm(layers, Residual(hidden, branch), "rms") in (2, 3)
    check_with_norm(layers, Residual(random(1, k), Branch(random(3, 1, k))), "rms_plus_one")
    layers = Layers.of(device, f"{form}/a16", (72, 64), 160, [False] * 2)
    assert check_with_norm(layers, Residual(random(2, 160) / 16), "rms_float32") == 1
    assert len(launched) == 3


@pytest.mark.full
@pytest.mark.variants
def test_a_range_of_k_may_be_longer_than_the_norm_takes_at_a_time(device):
    layers = Layers.of(device, "fp8_block/a16", (72, 64), 8832, [False] * 2)
    hidden, *parts = torch.randn(3, 2, 8832).to(device, BF16)
    check_with_norm(layers, Residual(hidden, Branch(torch.stack(parts))), "rms")


@pytest.mark.parametrize("recipe", ["nvfp4/static", "fp8_tensor/calibrated"])
@pytest.mark.parametrize("count", [2, pytest.param(3, marks=pytest.mark.full)])
def test_each_layer_reads_the_operand_of_its_own_input_scale(device, recipe, count):
    form, _, _ = parse(recipe)
    weights = [weight(form, 16, 128, calibrated=True) for _ in range(count)]
    # Each smaller scale clips more of the input.
    weights = [replace(w, input_scale=w.input_scale / 8**i) for i, w in enumerate(weights)]
    layers = Layers(device, weights, [False] * count, activations="quantized")
    layers.check(product_for(layers.plans, layers.runtime), 5)


@pytest.mark.parametrize(("target", "recipe"), pipeline_cases(simulated=[]))
def test_pipelines_reuse_their_buffers(device, recipe):
    """K is whole tiles, and has more steps than any variant has stages."""
    skip_if_interpreting()
    layers = Layers.of(device, recipe, (576, 576), 896, (False, False))
    layers.check(product_for(layers.plans, layers.runtime), 2)
    gated = gated_product_for(layers.plans, "silu", layers.runtime)
    if gated is not None and gated.covers(2):
        layers.check_gated(gated, "silu", 2)


@pytest.mark.parametrize("has_bias", [False, True])
def test_a_single_layer_leaves_its_parts_unsummed(device, launched, has_bias):
    layers = Layers.of(device, "fp8_block/auto", [72], 1056, [has_bias])
    product = product_for(layers.plans, layers.runtime)
    counts = [len(layers.check(product, tokens)[0]) for tokens in (1, 17)]
    assert counts == [2, 2]
    assert not any("sum_splits" in binary.name for binary in launched)
    assert set(launched) <= set(layers.plans[0].binaries(Limits(17)))


def test_a_single_layer_that_is_not_split_gives_what_the_layer_gives(device):
    layers = Layers.of(device, "nvfp4/a16", [72], 128, [True])
    x = layers.rows(3)
    (parts,) = layers.run(product_for(layers.plans, layers.runtime), x)
    assert torch.equal(parts, layers.modules[0](x.to(device))[None])


def test_parts_with_unequal_global_scales_still_join(device, launched):
    mixed = gp.QuantizedWeight.cat([gp.quantize(uneven(8, 64) * s, "nvfp4") for s in (1, 30)])
    layers = Layers(device, [mixed, weight("nvfp4", 24, 64)], (False, False))
    assert [plan.spec.mixed_scales for plan in layers.plans] == [True, False]
    layers.check(product_for(layers.plans, layers.runtime), 2)
    assert len(launched) == 1


def test_layers_of_other_formats_and_back_ends_run_one_by_one(device):
    weights = [weight(form, 24, 128) for form in ("fp8_block", "bf16", "nvfp4")]
    layers = Layers(device, weights, (True, True, False), ("triton", "torch", "triton"))
    product = product_for(layers.plans, layers.runtime)
    for tokens in (1, 40):
        assert product.activations_at(tokens).quantizer is None
        layers.check(product, tokens)


def test_layers_that_run_one_by_one_share_a_quantizer_where_they_can(device, launched):
    forms = "fp8_tensor", "fp8_channel"
    weights = [weight(form, 24, 128) for form in forms]
    layers = Layers(device, weights, (True, False), activations="quantized")
    product = product_for(layers.plans, layers.runtime)
    layers.check(product, 3)
    assert [binary.kernel.name for binary in launched] == ["quantize_rows", "gemm", "gemm"]


def test_a_row_depends_on_no_other_row(device):
    layers = Layers.of(device, "nvfp4/a16", (64, 64), 128, (True, True))
    joined = product_for(layers.plans, layers.runtime)
    gated = gated_product_for(layers.plans, "silu", layers.runtime)

    def first_rows(x):
        parts = layers.run(joined, x)
        return torch.cat([parts[0][0, 0], parts[1][0, 0], gated.run(layers.buffers, x)[0]])

    x = layers.rows(3).to(device)
    before = first_rows(x)
    x[1], x[2] = torch.nan, torch.inf
    assert torch.equal(first_rows(x), before)


@pytest.fixture
def prefetched(device, monkeypatch):
    """Return a function that tells which bytes of a tensor the kernels have prefetched so far."""
    if not INTERPRETING:
        pytest.skip("only the interpreter shows the prefetches")
    from glowplug.testing import dependent

    ranges = []

    def record(address, size):
        check_range(address, size)
        ranges.append((address, size))

    def record_lines(addresses):
        # The kernels count on no more than half of a cache line.
        for address in addresses.flatten().tolist():
            record(address, 64)

    check_range = dependent.bounds.check_range
    monkeypatch.setattr(dependent, "check_lines", record_lines)
    monkeypatch.setattr(dependent, "bounds", SimpleNamespace(check_range=record))

    def bytes_of(tensor):
        mask = torch.zeros(tensor.nbytes, dtype=torch.bool)
        for address, size in ranges:
            offset = address - tensor.data_ptr()
            if 0 <= offset < len(mask):
                mask[offset : offset + size] = True
        return mask

    return bytes_of


@pytest.mark.parametrize(
    ("target", "form"),
    [
        *(("sm90", form) for form in [*FORMATS, "int4", "fp8_block by row"]),
        # Each of these has the other layout here.
        *(("sm120", form) for form in ["nvfp4", "mxfp8", "fp8_block by row"]),
    ],
)
def test_the_prefetch_follows_the_layout_of_each_format(device, prefetched, form):
    """K has fewer steps than the pipeline has stages, so the prefetches cover every buffer."""
    if form != "fp8_block by row":
        w = weight(form, 256, 384)
    else:
        w = gp.QuantizedWeight.cat([weight("fp8_block", n, 384) for n in (72, 184)])
    layers = Layers(device, [w], [False])
    layers.check(product_for(layers.plans, layers.runtime), 1)
    for name, tensor in layers.buffers[0].items():
        if name.startswith("weight"):
            whole_units = tensor.nbytes // 16 * 16
            assert prefetched(tensor)[:whole_units].all(), name


def test_an_ordinary_launch_prefetches_only_the_row_scales(device, prefetched):
    layers = Layers.of(device, "nvfp4/a16", [128], 256, [False])
    with dependent_launches(False):
        layers.check(product_for(layers.plans, layers.runtime), 1)
    assert prefetched(layers.buffers[0]["weight_global_scale"]).all()
    assert not prefetched(layers.buffers[0]["weight_values"]).any()


@pytest.mark.parametrize(("dtype", "by_rows"), [(BF16, True), (FP16, False)], ids=str)
def test_only_the_first_steps_of_gate_and_up_are_prefetched(device, prefetched, dtype, by_rows):
    layers = Layers.of(device, "nvfp4/a16", [256], 768, [False], dtype)
    product = gated_product_for(layers.plans, "silu", layers.runtime)
    layers.check_gated(product, "silu", 1)
    stages = product.binaries(Limits(1))[0].stages
    # Six steps of each of 256 rows, or six tiles of each of two panels.
    tiles = prefetched(layers.buffers[0]["weight_values"]).view(256 if by_rows else 2, 6, -1)
    assert tiles[:, :stages].all()
    assert stages < 6
    assert not tiles[:, stages:].any()


QUICK_GATED = [
    ("sm120", "nvfp4", BF16, "silu"),
    ("sm90", "fp8_block", FP16, "gelu_tanh"),
    ("sm120", "mxfp4", BF16, "gelu"),
]


@pytest.mark.parametrize(
    ("target", "form", "dtype", "act_fn"),
    marked(
        pairwise(
            VALUE_TARGETS,
            FORMATS,
            (BF16, FP16),
            ACT_FNS,
            quick=lambda *case: case in QUICK_GATED or case[0] == "gpu",
        ),
        variants=lambda *case: case[-1] == "silu",
        simulated=QUICK_GATED[:1],
    ),
)
@pytest.mark.triton_version
def test_every_gated_variant_matches_the_reference(device, launched, form, dtype, act_fn):
    layers = Layers.of(device, f"{form}/auto", (136, 136), 160, (True, True), dtype)
    product = gated_product_for(layers.plans, act_fn, layers.runtime)
    counts = [tokens for tokens in edge_counts(layers.modules[0]) if product.covers(tokens)]
    for tokens in counts:
        layers.check_gated(product, act_fn, tokens)
    assert len(launched) == len(counts) > 1
    assert set(launched) == set(product.binaries(Limits()))


@pytest.mark.parametrize("has_bias", [(False, False), (True, False), (False, True)])
def test_gate_and_up_need_not_both_have_a_bias(device, has_bias):
    layers = Layers.of(device, "fp8_block/a16", (72, 72), 128, has_bias)
    layers.check_gated(gated_product_for(layers.plans, "silu", layers.runtime), "silu", 2)


@pytest.mark.parametrize(
    ("target", "form", "width"),
    pairwise(
        VALUE_TARGETS,
        FORMATS,
        (64, 128, 192),
        quick=lambda target, form, _: target in ("sm120", "gpu") and form in ("fp8_block", "nvfp4"),
    ),
)
def test_one_layer_may_store_gate_above_up(device, form, width):
    layers = Layers.of(device, f"{form}/auto", [2 * width], 160, [True])
    layers.check_gated(gated_product_for(layers.plans, "silu", layers.runtime), "silu", 3)


@pytest.mark.parametrize("act_fn", ACT_FNS)
def test_the_gated_product_rounds_as_separate_ops_do(device, act_fn):
    """With identity weights both products are exact, so the activation shows bit for bit."""
    eye = gp.quantize(torch.eye(64, dtype=BF16), "bf16")
    layers = Layers(device, [eye, eye], (True, True))
    x = (2 * layers.rows(16)).to(device)
    y = gated_product_for(layers.plans, act_fn, layers.runtime).run(layers.buffers, x)
    gate, up = (x + bias.to(device) for bias in layers.biases)
    expected = ACT_FNS[act_fn](gate) * up
    # Far below zero, the functions lose their last bits to cancellation.
    is_equal = (y == expected)[gate > -3]
    assert is_equal.float().mean() > 0.99
