"""The fused kernels build for every target, and belong to the closed set."""

import pytest
import torch

import glowplug as gp
from glowplug.blocks import Fusion
from glowplug.fusion.attention_quant_op import attention_linear
from glowplug.fusion.kinds import KINDS
from glowplug.fusion.norm_rope_op import norm_rope, rope_options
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


def meta_attention(form, **options):
    attention = gp.PagedAttention(4, 2, 64, page_size=16, device="meta")
    return torch.nn.ModuleList([attention, meta_linear(form, **options)])


def test_the_kinds_around_attention_add_binaries_only_where_they_are_on():
    def added(**switches):
        model = meta_attention("fp8_block")
        model.append(meta_linear("fp8_block", k=128))
        before = [binaries(layer) for layer in model]
        Fusion(model, rms_norm=False, silu_mul=False, **switches)
        return [
            sorted(binary.kernel.name for binary in binaries(layer) - earlier)
            for layer, earlier in zip(model, before, strict=True)
        ]

    with gp.offline("sm120"):
        assert added() == [["norm_rope"], ["merge_quantize"], []]
        assert added(norm_rope=False, attention_quant=False) == [[], [], []]
        assert added(attention_quant=False, rotary_dim=32) == [["norm_rope"] * 2, [], []]


def sweep_attention(model, counts, rotary_dim):
    """Call both ops, with and without norms, for both widths of table, as decode and as prefill."""
    attention, layer = model

    def empty(*shape, dtype=BF16):
        return torch.empty(shape, dtype=dtype, device="meta")

    cache, weight = empty(64, 16, 2, 64), empty(64)
    owner = list(attention.buffers()), attention.op_key
    for tokens in counts:
        q, k = empty(tokens, 4, 64), empty(tokens, 2, 64)
        write = k, cache, cache, empty(tokens, dtype=torch.int64), *owner
        for width, norm in (rotary_dim, ("rms", 1e-6)), (rotary_dim // 2, None):
            weights = [None if norm is None else weight] * 2
            table, options = empty(tokens, width), rope_options(rotary_dim, norm, norm)
            norm_rope._init_fn(q, k, *weights, table, table, options, *write)
        for seqs, longest in (tokens, 1), (1, tokens):
            batch = [
                empty(*shape, dtype=torch.int32) for shape in ((seqs, 64), (seqs,), (seqs + 1,))
            ]
            attention_linear._init_fn(
                q, cache, cache, *batch, longest, *owner, list(layer.buffers()), layer.op_key
            )


@pytest.mark.parametrize(
    ("target", "form", "most"),
    [
        ("sm120", "fp8_block", 1),
        pytest.param("sm120", "nvfp4", 600, marks=pytest.mark.full),
        pytest.param("sm90", "fp8_channel", 600, marks=pytest.mark.full),
    ],
)
def test_nothing_around_attention_compiles_after_warm_up(target, form, most, launched):
    with gp.offline(target):
        model = meta_attention(form, activations="auto" if form == "nvfp4" else "quantized")
        Fusion(model, rms_norm=False, silu_mul=False)
        gp.warm_up(model, max_tokens=most)
        with gp.freeze(), triton_compiles() as events:
            sweep_attention(model, range(1, most + 1), rotary_dim=64)
            with pytest.raises(gp.LateCompileError, match="norm_rope"):
                sweep_attention(model, [1], rotary_dim=48)
    assert not events
    assert {"norm_rope", "merge_quantize"} <= {binary.kernel.name for binary in launched}
