from dataclasses import replace

import pytest
import torch

import glowplug as gp
from glowplug.ops.gemm import reference
from tests.backends.triton.cases import (
    declared,
    parse,
    pipeline_cases,
    skip_if_interpreting,
    weighted_cases,
)
from tests.support import (
    BF16,
    FORMATS,
    FP16,
    assert_rows_close,
    edge_counts,
    is_quantized,
    uneven,
    weight,
)

pytestmark = pytest.mark.kernel

FP8 = torch.float8_e4m3fn
layouts = pytest.mark.parametrize("target", ["sm90", "sm120"])


def linear(w, device, bias=None, **options):
    bias = None if bias is None else bias.to(device)
    return gp.Linear(w.to(device), bias, backend="triton", **options)


def check(layer, w, x, bias=None):
    expected = reference(x, w, bias, quantized=is_quantized(layer, len(x)))
    assert_rows_close(layer(x.to(layer.device)), expected)


@pytest.mark.parametrize(
    ("target", "recipe", "dtype"),
    weighted_cases(
        simulated=[
            ("sm120", "nvfp4/quantized", BF16),
            ("sm90", "fp8_block/quantized", FP16),
            ("sm89", "mxfp4/quantized", FP16),
            ("sm121", "mxfp8/quantized", BF16),
        ]
    ),
)
@pytest.mark.triton_version
def test_every_variant_matches_the_reference(device, launched, recipe, dtype):
    form, activations, calibrated = parse(recipe)
    # No size is a whole number of tiles. Only the second layer's K is long enough to split.
    for n, k, every_edge in (200, 224, True), (24, 1312, False):
        w = weight(form, n, k, dtype=dtype, calibrated=calibrated)
        bias = torch.randn(n).to(dtype)
        layer = linear(w, device, bias, dtype=dtype, activations=activations)
        splitting = [each.min_tokens for each in layer.selection.routes if "split-K" in each.method]
        for tokens in edge_counts(layer) if every_edge else splitting:
            check(layer, w, uneven(tokens, k, dtype=dtype), bias)
    assert set(launched) == declared(layer)


@pytest.mark.parametrize(("target", "recipe"), pipeline_cases(simulated=[("sm90", "nvfp4/a16")]))
def test_pipelines_reuse_their_buffers(device, recipe):
    """K is whole tiles, as in most models, and has more steps than any variant has stages."""
    skip_if_interpreting()
    form, activations, _ = parse(recipe)
    # So many column tiles fill a small GPU, and K is not split.
    w = weight(form, 1088, 896)
    layer = linear(w, device, activations=activations)
    for route in layer.selection.routes:
        check(layer, w, uneven(route.min_tokens, 896, dtype=BF16))


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(("n", "k"), [(16, 576), (576, 2880), (2112, 576), (128, 128), (1, 32)])
def test_awkward_shapes(device, form, n, k):
    w = weight(form, n, k)
    x = uneven(3, k, dtype=BF16)
    y = linear(w, device)(x.to(device))
    assert_rows_close(y.flatten(), reference(x, w).flatten())


@layouts
@pytest.mark.parametrize("form", ["bf16", "fp8_block"])
def test_sizes_that_no_vector_load_divides(device, form):
    w, bias = weight(form, 131, 141), torch.randn(131).to(BF16)
    layer = linear(w, device, bias)
    for tokens in (1, 70):
        check(layer, w, uneven(tokens, 141, dtype=BF16), bias)
    assert layer(torch.zeros(2, 141, dtype=BF16, device=device)).is_contiguous()


@layouts
@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.triton_version
def test_every_nvfp4_code_and_scale_decodes_exactly(device, dtype):
    codes = (torch.arange(128)[None, :] + torch.arange(127)[:, None]) % 16
    scales = ((torch.arange(8)[None, :] * 17 + torch.arange(127)[:, None]) % 127).to(torch.uint8)
    packed = (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8)
    w = gp.QuantizedWeight("nvfp4", packed, scales.view(FP8), 1.0)
    y = linear(w, device, dtype=dtype)(torch.eye(128, dtype=dtype, device=device))
    assert torch.equal(y.float().cpu(), w.dequantize().T)


@layouts
@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.triton_version
def test_every_fp8_value_decodes_exactly(device, dtype):
    codes = torch.arange(256).repeat(8).reshape(16, 128)
    codes[codes % 128 == 127] = 0  # NaN
    w = gp.QuantizedWeight("fp8_block", codes.to(torch.uint8).view(FP8), torch.ones(1, 1))
    layer = linear(w, device, dtype=dtype, activations="a16")
    y = layer(torch.eye(128, dtype=dtype, device=device))
    assert torch.equal(y.float().cpu(), w.dequantize().T)


@layouts
@pytest.mark.parametrize("form", ["fp8_block", "nvfp4"])
def test_the_activation_quantizer_rounds_ties_as_the_reference_does(device, form):
    # Multiples of a quarter under a maximum of 6 or 7 land on many ties of both formats.
    x = torch.randint(-24, 25, (40, 128)).to(BF16) / 4
    x[:, ::16] = 6 if form == "nvfp4" else 7
    identity = gp.quantize(torch.eye(128), form)
    y = linear(identity, device, activations="quantized")(x.to(device))
    expected = reference(x, identity, quantized=True)
    assert not torch.equal(expected, x.float())
    torch.testing.assert_close(y.float().cpu(), expected, rtol=2**-8, atol=0)


@pytest.mark.parametrize("activations", ["a16", "quantized"])
def test_fused_parts_keep_their_global_scales(device, activations):
    ones = torch.full((16, 32), 0x22, dtype=torch.uint8), torch.ones(16, 4).to(FP8)
    parts = [gp.QuantizedWeight("nvfp4", *ones, scale) for scale in (0.5, 1.0, 5.0)]
    layer = linear(gp.QuantizedWeight.cat(parts), device, activations=activations)
    y = layer(torch.ones(1, 64, dtype=BF16, device=device))
    assert y[0].tolist() == [32] * 16 + [64] * 16 + [320] * 16


def test_value_6_block_scale_2_global_scale_a_quarter(device):
    values, scales = torch.full((16, 32), 0x77, dtype=torch.uint8), torch.full((16, 4), 2.0)
    layer = linear(gp.QuantizedWeight("nvfp4", values, scales.to(FP8), 0.25), device)
    assert layer(torch.ones(1, 64, dtype=BF16, device=device)).tolist() == [[192] * 16]


@layouts
def test_fp8_parts_that_end_inside_a_block_keep_their_scales(device):
    parts = [gp.quantize(uneven(n, 256) * size, "fp8_block") for n, size in ((72, 1), (100, 30))]
    layer = linear(gp.QuantizedWeight.cat(parts), device)
    for tokens in (2, 40):
        x = uneven(tokens, 256, dtype=BF16)
        for y, part in zip(layer(x.to(device)).split([72, 100], 1), parts, strict=True):
            assert_rows_close(y, reference(x, part, quantized=is_quantized(layer, tokens)))


@layouts
@pytest.mark.parametrize("form", ["fp8_block", "nvfp4"])
@pytest.mark.parametrize("activations", ["a16", "quantized"])
def test_zero_blocks_rows_and_scales_stay_finite(device, form, activations):
    dense, x = uneven(256, 256), uneven(4, 256, dtype=BF16)
    dense[:128, :128] = dense[200] = x[1] = x[2, :128] = 0
    w = gp.quantize(dense, form)
    w.scales[-1, -1] = 0
    check(linear(w, device, activations=activations), w, x)
    zero = gp.quantize(torch.zeros(16, 64), form)
    if form == "nvfp4":
        zero = replace(zero, global_scale=0.0, input_scale=0.0)
    y = linear(zero, device, activations=activations)(x[:, :64].to(device))
    assert torch.equal(y, torch.zeros_like(y))


@layouts
@pytest.mark.parametrize("form", ["fp8_block", "nvfp4"])
def test_a_row_depends_on_no_other_row(device, form):
    layer = linear(weight(form, 64, 512), device, activations="quantized")
    x = uneven(20, 512, dtype=BF16).to(device)
    before = layer(x)
    x[1], x[2], x[3] = torch.nan, torch.inf, 1e30
    after = layer(x)
    assert torch.equal(after[0], before[0])
    assert torch.equal(after[4:], before[4:])


@layouts
@pytest.mark.parametrize("recipe", ["fp8_block/quantized", "nvfp4/quantized", "nvfp4/static"])
def test_quantizing_does_not_hide_a_nan(device, recipe):
    form, activations, calibrated = parse(recipe)
    layer = linear(weight(form, 16, 128, calibrated=calibrated), device, activations=activations)
    x = uneven(2, 128, dtype=BF16)
    x[0, 77] = torch.nan
    assert layer(x.to(device)).isnan().all(1).tolist() == [True, False]


def test_a_memory_format_leaves_the_tiles_alone(device):
    w = weight("bf16", 200, 256)
    layer = linear(w, device).to(memory_format=torch.channels_last)
    check(layer, w, uneven(2, 256, dtype=BF16))


@pytest.mark.parametrize("activations", ["a16", "quantized"])
def test_sliced_unaligned_and_batched_inputs(device, activations):
    layer = linear(weight("fp8_block", 64, 128), device, activations=activations)
    big = torch.randn(6, 300, dtype=BF16, device=device)
    views = big[:, 8:136], big[:, 1:129], big[:, :256:2], big[:1, :128].expand(6, 128)
    for x in (*views, big[:, :256].clone()[:, 128:], big[:, :128].T.contiguous().T):
        assert torch.equal(layer(x), layer(x.contiguous()))
    x = big[:, :128].contiguous()
    assert torch.equal(layer(x.view(2, 3, 128)), layer(x).view(2, 3, 64))
    assert layer(x[0]).shape == (64,)
    assert layer(x[:0].view(2, 0, 128)).shape == (2, 0, 64)


def test_split_k_repeats_bit_for_bit(device, launched):
    layer = linear(weight("nvfp4", 128, 2048), device)
    x = uneven(5, 2048, dtype=BF16).to(device)
    first = layer(x)
    assert launched[-1].name.startswith("sum_splits")
    assert all(torch.equal(layer(x), first) for _ in range(2 if device.type == "cpu" else 200))


@layouts
@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("form", ["mxfp4", "mxfp8"])
@pytest.mark.triton_version
def test_every_mx_code_decodes_exactly_at_any_scale(device, form, dtype):
    """A row's blocks differ by up to 2**12, and the rows span the range of the dtype."""
    codes = (torch.arange(128)[None, :] + torch.arange(0, 256, 2)[:, None]) % 256
    values = torch.where(codes % 128 == 127, 0, codes).to(torch.uint8)
    values = values.view(FP8) if form == "mxfp8" else values[:, :64].contiguous()
    lowest, count = (30, 200) if dtype == BF16 else (125, 9)
    scales = lowest + torch.arange(128)[:, None] * 7 % count - torch.tensor([0, 12, 5, 1])
    w = gp.QuantizedWeight(form, values, scales.to(torch.uint8))
    layer = linear(w, device, dtype=dtype, activations="a16")
    y = layer(torch.eye(128, dtype=dtype, device=device))
    assert torch.equal(y.cpu(), w.dequantize().T.to(dtype))


@layouts
@pytest.mark.parametrize("form", ["fp8_tensor", "fp8_channel", "mxfp8", "mxfp4"])
def test_zeros_outliers_and_nan_stay_in_their_rows(device, form):
    w = weight(form, 64, 160, calibrated=form == "fp8_tensor")
    x = uneven(5, 160, dtype=BF16)
    x[0], x[1, :32], x[2, 7], x[4, 100] = 0, 0, 1e30, torch.nan
    y = linear(w, device, activations="quantized")(x.to(device))
    expected = reference(x[:4], w, quantized=True)
    size = expected.abs().amax(1, keepdim=True).clamp_min(1)
    assert_rows_close(y[:4].float().cpu() / size, expected / size)
    assert not y[4].isfinite().any()


def test_fused_fp8_parts_keep_their_own_scales(device):
    parts = [
        gp.QuantizedWeight("fp8_tensor", torch.ones(8, 64).to(FP8), None, s) for s in (0.5, 1, 5)
    ]
    y = linear(gp.QuantizedWeight.cat(parts), device)(torch.ones(1, 64, dtype=BF16, device=device))
    assert y[0, ::8].tolist() == [32, 64, 320]


@pytest.mark.parametrize("target", ["sm90"])
@pytest.mark.parametrize("form", ["mxfp4", "mxfp8"])
def test_emulation_keeps_the_largest_float16_finite(device, form):
    w = gp.quantize(torch.eye(32) / 16, form)
    x = torch.full((1, 32), 65000, dtype=FP16, device=device)
    y = linear(w, device, dtype=FP16, activations="quantized")(x)
    assert_rows_close(y, torch.full((1, 32), 4096.0))


@pytest.mark.parametrize("form", FORMATS)
def test_a_later_load_leaves_a_saved_state_dict_whole(device, form):
    layer, other = (linear(weight(form, 256, 256), device) for _ in range(2))
    x = uneven(1, 256, dtype=BF16).to(device)
    expected, saved = layer(x), layer.state_dict()
    layer.load_state_dict(other.state_dict())
    layer.load_state_dict(saved)
    assert torch.equal(layer(x), expected)
