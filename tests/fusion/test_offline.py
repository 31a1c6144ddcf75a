"""The fused kernels build for every target, and belong to the closed set."""

import pytest
import torch

import glowplug as gp
from glowplug.blocks import Fusion
from glowplug.fusion.kinds import KINDS
from glowplug.fusion.op import fused_key, fused_linear
from glowplug.ops.limits import Limits
from tests.backends.triton.cases import parse
from tests.backends.triton.test_fused import OPTIONS, RECIPES
from tests.backends.triton.test_machine_code import faults, machine_code
from tests.support import BF16, FP16, TARGETS, pairwise, triton_compiles

pytestmark = pytest.mark.triton_version

QUICK = {
    ("sm90", "mxfp8/quantized", "silu_mul", FP16),
    ("sm120", "nvfp4/static", "rms_norm", BF16),
}


def check(target, kind, spec):
    plan = gp.select(spec, target, "triton").plan
    binary = KINDS[kind].quantizer(plan, 1).binary
    assert not list(faults(binary, target))
    build, code = machine_code(binary, target)
    assert code.spill_bytes == 0
    # Each input is read once, 16 bytes at a time: x, the residual and the weight in either type.
    chunks = binary.constants["CHUNKS"]
    assert code.load_bytes.pop(16) == chunks * (5 if kind == "rms_norm" else 2)
    assert {size: n for size, n in code.load_bytes.items() if size != 16} in ({}, {4: 3})
    # Scales and partial sums pass through shared memory, but no row does.
    assert build.shared_bytes <= binary.constants["BLOCK"] // 4


def spec_for(recipe, k, dtype):
    form, activations, calibrated = parse(recipe)
    return gp.GemmSpec(
        4096, k, format=form, activations=activations, calibrated=calibrated, dtype=dtype
    )


@pytest.mark.parametrize(
    ("target", "recipe", "kind", "dtype"),
    pairwise(
        TARGETS, (*RECIPES, "fp8_block/auto"), KINDS, (BF16, FP16), quick=lambda *c: c in QUICK
    ),
)
def test_machine_code(target, recipe, kind, dtype):
    check(target, kind, spec_for(recipe, 4096, dtype))


@pytest.mark.full
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "recipe", ["fp8_block/quantized", "fp8_channel/quantized", "nvfp4/quantized", "nvfp4/static"]
)
@pytest.mark.parametrize("target", TARGETS)
def test_the_widest_rows_stay_in_registers(target, recipe, kind):
    wide = kind == "silu_mul" and recipe != "nvfp4/quantized"
    check(target, kind, spec_for(recipe, 28672 if wide else 16384, BF16))


def test_wider_rows_are_refused():
    spec = spec_for("fp8_channel/quantized", 28680, BF16)
    reason = KINDS["silu_mul"].why_not(spec, gp.select(spec, "sm90").plan)
    assert reason == "the kernel holds rows of up to 28672 values; these have 28680"


def meta_linear(form, k=256, **options):
    scale = torch.empty((), device="meta") if form == "nvfp4" else None
    dense = torch.empty(128, k, dtype=BF16, device="meta")
    return gp.Linear(gp.quantize(dense, form, input_scale=scale), **options)


def binaries(layer):
    return set(layer.b12x_warmup_provider.get_unit_within(layer, Limits()).compile.binaries)


def test_only_layers_that_are_set_up_and_can_quantize_get_more_binaries():
    with gp.offline("sm120"):
        layer, twin = meta_linear("fp8_block"), meta_linear("fp8_block")
        weight_only = meta_linear("fp8_block", activations="a16")
        before = binaries(layer), binaries(weight_only)
        Fusion(twin, rms_norm=False, silu_mul=False)
        Fusion(weight_only)
        Fusion(layer, silu_mul=False)
        assert (binaries(twin), binaries(weight_only)) == before
        assert len(binaries(layer) - before[0]) == 2
        Fusion(layer, rms_norm=False)
        assert len(binaries(layer) - before[0]) == 4


def sweep(layer, counts):
    buffers = list(layer.buffers())
    for kind, names in ("rms_norm", ["x", "residual"]), ("silu_mul", ["gate", "up"]):
        key = fused_key(kind, names, OPTIONS[kind], [layer.op_key])
        for tokens in counts:
            x = torch.empty(tokens, layer.in_features, dtype=BF16, device="meta")
            # On meta tensors the op itself would only work out shapes.
            fused_linear._init_fn([x, x], buffers, key)


@pytest.mark.parametrize(
    ("target", "form", "most"),
    pairwise(
        ("sm90", "sm120"),
        ("fp8_block", "fp8_channel", "nvfp4"),
        (20, 8192),
        quick=lambda *case: case == ("sm120", "fp8_block", 20),
    ),
)
def test_no_token_count_compiles_after_warm_up(target, form, most):
    with gp.offline(target):
        layer = meta_linear(form, activations="quantized" if target == "sm90" else "auto")
        Fusion(layer)
        gp.warm_up(layer, max_tokens=most)
        with gp.freeze(), triton_compiles() as events:
            sweep(layer, range(1, most + 1))
            with pytest.raises(gp.LateCompileError, match="rms_norm_quantize"):
                sweep(meta_linear(form, k=3072, activations="quantized"), [1])
    assert not events
