"""The fused kernels: against a float32 oracle, and bit for bit against the plain quantizers."""

import pytest
import torch
import torch.nn.functional as F

import glowplug as gp
from glowplug.backends.triton.activations import Activations, quantizer
from glowplug.backends.triton.base import aligned
from glowplug.backends.triton.fused import RmsNormQuantizer, SiluMulQuantizer
from glowplug.fusion.op import fused_key, fused_linear
from glowplug.jit.runtime import runtime_for
from glowplug.ops.gemm import reference
from tests.backends.triton.cases import VALUE_TARGETS, marked, parse
from tests.support import (
    BF16,
    FP16,
    assert_rows_close,
    is_quantized,
    pairwise,
    uneven,
    weight,
)

pytestmark = pytest.mark.kernel

RECIPES = (
    *(f"{form}/quantized" for form in ("fp8_block", "fp8_tensor", "fp8_channel")),
    *(f"{form}/quantized" for form in ("mxfp8", "mxfp4", "nvfp4")),
    *(f"{form}/static" for form in ("fp8_tensor", "fp8_channel", "nvfp4")),
)
KINDS = ("rms_norm", "silu_mul")
OPTIONS = {
    "rms_norm": {"weight_offset": 0.0, "eps": 1e-5, "rounds_twice": False},
    "silu_mul": {"rounds_twice": False},
}


def inputs_of(kind, tokens, k, dtype):
    """Rows of a wider tensor, as the halves of a joint gate and up projection are."""
    first, second = uneven(tokens, 2 * k, dtype=dtype).chunk(2, -1)
    if kind == "silu_mul":
        return {"gate": first, "up": second}
    return {"x": first, "residual": second, "weight": (torch.rand(k) + 0.5).to(dtype)}


def oracle(inputs, weight_offset=0.0, eps=0.0, rounds_twice=False):
    """In float32, but for the sum, which is a result of its own."""
    if "gate" in inputs:
        gate = inputs["gate"].float()
        y, factor = gate / (1 + (-gate).exp()), inputs["up"].float()
    else:
        x = (inputs["x"] + inputs.get("residual", 0)).float()
        y = x / (x.square().mean(-1, keepdim=True) + eps).sqrt()
        factor = inputs["weight"].float() + weight_offset if "weight" in inputs else 1
    return (y.to(next(iter(inputs.values())).dtype).float() if rounds_twice else y) * factor


def fused(kind, layers, inputs, **options):
    key = fused_key(kind, inputs, OPTIONS[kind] | options, [layer.op_key for layer in layers])
    buffers = [buffer for layer in layers for buffer in layer.buffers()]
    return fused_linear([t.to(layers[0].device) for t in inputs.values()], buffers, key)


def run(kind, spec, activations, inputs, scales=(), **options):
    launcher = {"rms_norm": RmsNormQuantizer, "silu_mul": SiluMulQuantizer}[kind](spec, activations)
    moved = {name: t.to(activations.runtime.device) for name, t in inputs.items()}
    return launcher.run(scales, **moved, **OPTIONS[kind] | options)


def unquantized(kind, inputs, device, **options):
    first = next(iter(inputs.values()))
    spec = gp.GemmSpec(8, first.shape[1], format="fp8_block", dtype=first.dtype)
    operands, total = run(kind, spec, Activations(spec, runtime_for(device)), inputs, **options)
    return operands[0][0][:, : spec.k], total


def names(launched):
    return [binary.kernel.name for binary in launched if "sum_splits" not in binary.name]


@pytest.mark.parametrize(
    ("kind", "dtype", "k"),
    pairwise(
        KINDS,
        (BF16, FP16),
        (8, 141, 256, 264, 1016, 1032, 2048, 2056, 4096, 4104, 16384),
        quick=lambda _, __, k: k in (141, 2056),
    ),
)
def test_rows_are_the_oracles_rounded_once(device, kind, dtype, k):
    inputs = inputs_of(kind, 2, k, dtype)
    y, total = unquantized(kind, inputs, device)
    expected = oracle(inputs, **OPTIONS[kind])
    torch.testing.assert_close(y.float().cpu(), expected, rtol=torch.finfo(dtype).eps, atol=1e-7)
    assert (y.cpu() != expected.to(dtype)).float().mean() < 0.01
    if kind == "rms_norm":
        assert torch.equal(total.cpu(), inputs["x"] + inputs["residual"])


@pytest.mark.parametrize(
    ("weight_dtype", "offset", "twice", "adds"),
    pairwise((None, BF16, torch.float32), (0.0, 1.0), (False, True), (False, True)),
)
def test_forms_of_the_norm(device, weight_dtype, offset, twice, adds):
    inputs = inputs_of("rms_norm", 2, 1100, BF16)
    inputs["weight"] = torch.randn(1100, dtype=weight_dtype)
    if weight_dtype is None:
        del inputs["weight"]
    if not adds:
        del inputs["residual"]
    options = {"weight_offset": offset, "eps": 0.5, "rounds_twice": twice}
    y, total = unquantized("rms_norm", inputs, device, **options)
    assert (y.cpu() != oracle(inputs, **options).to(BF16)).float().mean() < 0.01
    assert (total is not None) == adds


def test_silu_is_eagers_at_the_ends_of_its_range(device):
    gate = torch.tensor([[-3e38, -200, -20, -1e-3, 0, 1.5, 200, 3e38]], dtype=BF16)
    inputs = {"gate": gate, "up": torch.full_like(gate, 0.7)}
    y, _ = unquantized("silu_mul", inputs, device, rounds_twice=True)
    assert torch.equal(y.cpu(), F.silu(gate) * inputs["up"])


LAYOUTS = {
    "tiled": {},
    "wgmma": {"wgmma_order": True},
    "b12x": {"plain": True},
    "emulated": {"native": False},
}
QUICK = {
    ("fp8_block/quantized", "wgmma", "rms_norm", BF16),
    ("fp8_block/quantized", "b12x", "silu_mul", FP16),
    ("fp8_channel/quantized", "tiled", "silu_mul", BF16),
    ("fp8_tensor/static", "wgmma", "rms_norm", FP16),
    ("mxfp8/quantized", "b12x", "rms_norm", BF16),
    ("mxfp4/quantized", "tiled", "silu_mul", FP16),
    ("mxfp4/quantized", "emulated", "rms_norm", BF16),
    ("nvfp4/quantized", "emulated", "silu_mul", BF16),
    ("nvfp4/static", "tiled", "rms_norm", BF16),
    ("nvfp4/static", "b12x", "silu_mul", FP16),
}


def quantizer_for(spec, device, layout):
    # FP8 is never emulated.
    settings = {} if (layout, spec.format[:3]) == ("emulated", "fp8") else LAYOUTS[layout]
    return quantizer(spec, runtime_for(device), **settings)


def assert_same_operand(operand, expected_operand, layout):
    for found, expected in zip(operand, expected_operand, strict=True):
        assert (found is None) == (expected is None)
        if expected is not None:
            assert layout != "b12x" or found.ndim == 1 or found.shape == expected.shape
            found, expected = (t.view(-1).view(torch.uint8) for t in (found, expected))
            assert torch.equal(found[: len(expected)], expected)


@pytest.mark.parametrize(
    ("recipe", "layout", "kind", "dtype"),
    pairwise(RECIPES, LAYOUTS, KINDS, (BF16, FP16), quick=lambda *case: case in QUICK),
)
def test_operands_are_those_of_the_plain_quantizers(device, recipe, layout, kind, dtype):
    form, _, static = parse(recipe)
    # K ends inside a tile, a chunk and a second part.
    spec = gp.GemmSpec(8, 2208, format=form, dtype=dtype, calibrated=static)
    plain = quantizer_for(spec, device, layout)
    inputs = inputs_of(kind, 3, spec.k, dtype)
    for name in {"x", "residual", "up"} & set(inputs):
        inputs[name][1] = 0
    # The smallest scale clips.
    scales = [torch.tensor(s, device=device) for s in (1e-4, 0.02, 0.5) if static]
    operands, _ = run(kind, spec, plain, inputs, scales)
    rows = aligned(unquantized(kind, inputs, device)[0])
    for operand, scale in zip(operands, scales or [None], strict=True):
        assert_same_operand(operand, plain.prepare(rows, scale), layout)


@pytest.mark.parametrize(
    ("target", "recipe", "kind", "dtype"),
    marked(
        pairwise(
            VALUE_TARGETS,
            RECIPES,
            KINDS,
            (BF16, FP16),
            quick=lambda target, _, kind, dtype: (
                target in ("sm120", "gpu") and (kind, dtype) == ("rms_norm", BF16)
            ),
        ),
        simulated=[
            ("sm120", "nvfp4/quantized", "rms_norm", BF16),
            ("sm90", "fp8_block/quantized", "silu_mul", FP16),
        ],
    ),
)
@pytest.mark.triton_version
def test_one_launch_feeds_every_layer(device, launched, recipe, kind, dtype):
    form, activations, static = parse(recipe)
    weights = [weight(form, n, 160, dtype=dtype, calibrated=static) for n in (40, 24)]
    options = {"dtype": dtype, "backend": "triton", "activations": activations}
    layers = [gp.Linear(w.to(device), **options) for w in weights]
    inputs = inputs_of(kind, 3, 160, dtype)
    x = oracle(inputs, **OPTIONS[kind]).to(dtype)
    for y, w in zip(fused(kind, layers, inputs), weights, strict=False):
        assert_rows_close(y, reference(x, w, quantized=True))
    assert names(launched) == [f"{kind}_quantize", "gemm", "gemm"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("tokens", [0, 1, 16, 17])
def test_one_launch_on_both_sides_of_the_switch_to_quantizing(device, launched, kind, tokens):
    w, bias = weight("fp8_block", 24, 141), torch.randn(24).to(BF16)
    layer = gp.Linear(w.to(device), bias.to(device), backend="triton")
    inputs = inputs_of(kind, tokens, 141, BF16)
    y = fused(kind, [layer], inputs)[0]
    assert y.shape == (tokens, 24)
    assert names(launched) == ([f"{kind}_quantize", "gemm"] if tokens else [])
    if tokens:
        x = oracle(inputs, **OPTIONS[kind]).to(BF16)
        assert_rows_close(y, reference(x, w, bias, quantized=is_quantized(layer, tokens)))


def test_unlike_layers_take_a_launch_per_form_and_three_scales(device, launched):
    weights = [weight("nvfp4", 16, 128, calibrated=True) for _ in range(5)]
    weights[1] = weights[0]
    weights += [weight("mxfp8", 16, 128), weight("fp8_block", 16, 128)]
    layers = [
        gp.Linear(w.to(device), backend=backend, activations="quantized")
        for w, backend in zip(weights, ["triton"] * 6 + ["torch"], strict=True)
    ]
    layers[1].weight_input_scale = layers[0].weight_input_scale
    inputs = inputs_of("rms_norm", 2, 128, BF16)
    *outputs, total = fused("rms_norm", layers, inputs)
    assert torch.equal(total.cpu(), inputs["x"] + inputs["residual"])
    x = oracle(inputs, eps=1e-5).to(BF16)
    for y, w in zip(outputs, weights, strict=True):
        assert_rows_close(y, reference(x, w, quantized=True))
    norm = "rms_norm_quantize"
    assert names(launched) == [norm, *["gemm"] * 4, norm, "gemm", norm, "gemm"]


@pytest.mark.parametrize(
    ("recipe", "kind"), pairwise(RECIPES, KINDS, quick=lambda r, _: r == "nvfp4/static")
)
def test_nan_stays_in_its_row(device, recipe, kind):
    form, activations, static = parse(recipe)
    w = weight(form, 16, 128, calibrated=static).to(device)
    layer = gp.Linear(w, backend="triton", activations=activations)
    inputs = inputs_of(kind, 3, 128, BF16)
    clean = fused(kind, [layer], inputs)[0]
    next(iter(inputs.values()))[1, 5] = torch.nan
    y = fused(kind, [layer], inputs)[0]
    assert torch.equal(y[::2], clean[::2])
    assert not y[1].isfinite().any()
