"""Which of b12x's modes an MoE spec gets, its buckets, and its layouts. This needs no b12x."""

import random
from dataclasses import replace

import pytest
import torch

import glowplug as gp
from glowplug.backends.b12x.moe import B12xMoe
from glowplug.backends.b12x.moe_details import layouts
from glowplug.jit.runtime import offline_runtime
from glowplug.ops import moe
from glowplug.ops.limits import Limits
from tests.backends.b12x.checks import as_bytes
from tests.support import experts, routing, uneven


def plan(*sizes, **fields):
    return B12xMoe(gp.MoeSpec(*sizes, **fields), offline_runtime(gp.Target.parse("sm120")))


A16 = [(1, None, "a16", "bf16")]
A8 = [(1, None, "quantized", "mxfp8")]


@pytest.mark.parametrize(
    ("fields", "layout", "routes"),
    [
        ({}, layouts.Mxfp4A8Layout, [(1, 4, "a16", "bf16"), (5, None, "quantized", "mxfp8")]),
        ({"hidden_size": 768}, layouts.Mxfp4A8Layout, A8),
        ({"act_fn": "clamped_silu"}, layouts.Mxfp4A8Layout, A8),
        ({"activations": "a16"}, layouts.Mxfp4A16Layout, A16),
        ({"weight_only": True}, layouts.Mxfp4A16Layout, A16),
        ({"act_fn": "swigluoai"}, layouts.Mxfp4A16Layout, A16),
        ({"hidden_size": 384}, layouts.Mxfp4A16Layout, A16),
        ({"intermediate_size": 192}, layouts.Mxfp4NativeLayout, A16),
    ],
    ids=str,
)
def test_mxfp4_gets_8_bit_activations_only_if_they_are_left_to_the_back_end(fields, layout, routes):
    sizes = {"num_experts": 8, "hidden_size": 512, "intermediate_size": 128, "top_k": 2}
    made = plan(**sizes | fields, format="mxfp4")
    assert made.layout == layout()
    assert [(r.min_tokens, r.max_tokens, r.activations, r.product) for r in made.routes] == routes
    says_16_bit = any("stay in 16 bits" in note for note in made.notes)
    assert says_16_bit == (routes == A16 and "activations" not in fields)


def test_the_reference_rounds_activations_to_the_format_that_it_is_given():
    inputs = uneven(9, 64), *experts("mxfp4", 3, 64, 64), *routing(9, 3, 2)
    exact = moe.reference(*inputs)

    def error(**spec_fields):
        spec = gp.MoeSpec(3, 64, 64, 2, format="mxfp4", **spec_fields)
        rounded = moe.reference(*inputs, quantized=True, activation_format=spec.activation_format)
        return (rounded - exact).norm() / exact.norm()

    assert 0.01 < error() < 0.08 < error(activations="quantized")


def test_buckets_end_where_nvfp4_tiles_grow():
    made = plan(128, 2048, 768, 8, format="nvfp4", calibrated=True)
    ends = [bucket.tokens for bucket in made.buckets(Limits(max_tokens=2000))]
    # 240, 768 and 1536 tokens are 15, 48 and 96 routes for each expert.
    assert ends == [*range(1, 9), 16, 32, 64, 128, 239, 256, 512, 767, 1024, 1535, 2048]


@pytest.mark.parametrize("seed", range(12))
def test_few_buckets_serve_every_call_and_are_warmed_from_within(seed):
    draw = random.Random(seed)
    fields = [{"format": "nvfp4", "calibrated": True}, {"format": "nvfp4"}, {"format": "mxfp4"}]
    made = plan(draw.randint(16, 512), 512, 128, draw.randint(1, 16), **fields[seed % 3])
    max_tokens = draw.randint(9, 3000)
    buckets = made.buckets(Limits(max_tokens=max_tokens))
    assert {made._bucket(tokens) for tokens in range(1, max_tokens + 1)} == set(buckets)
    # The powers of two, the other counts below 8, and four changes of kernel.
    assert len(buckets) <= max_tokens.bit_length() + 1 + 4 + 4
    for bucket in buckets:
        assert {made._bucket(tokens) for tokens in made.counts_to_warm(bucket)} == {bucket}


def with_any_scales(w):
    """Return `w` with random block scales, which include zero and the subnormal ones."""
    if w.format == "mxfp4":
        return replace(w, scales=torch.randint(255, w.scales.shape, dtype=torch.uint8))
    # Each expert has another largest scale. That of the first is zero.
    ends = torch.tensor([1, 127, 7, 60]).view(-1, 1, 1)[: len(w.scales)]
    codes = (torch.rand(w.scales.shape) * ends).to(torch.uint8)
    return replace(w, scales=codes.view(torch.float8_e4m3fn))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("form", "layout"),
    [
        ("nvfp4", layouts.Nvfp4Layout()),
        ("nvfp4", layouts.Nvfp4A16Layout()),
        ("mxfp4", layouts.Mxfp4A16Layout()),
        ("mxfp4", layouts.Mxfp4NativeLayout()),
        ("mxfp4", layouts.Mxfp4A8Layout()),
    ],
    ids=lambda value: type(value).__name__,
)
def test_layouts_round_trip_exactly_and_hold_one_copy(form, layout, seed):
    draw = random.Random(seed).randint
    is_a8 = layout == layouts.Mxfp4A8Layout()
    hidden, width = (256, 128 * draw(1, 2)) if is_a8 else (128 * draw(1, 2), 64 * draw(1, 3))
    calibrated = layout == layouts.Nvfp4Layout() or (form == "nvfp4" and seed < 2)
    made = experts(form, seed + 1, hidden, width, calibrated=calibrated)
    gate, up, down = (with_any_scales(w) for w in made)
    weights = {"gate": gate, "up": replace(up, global_scale=gate.global_scale), "down": down}
    if seed == 1 and not is_a8:
        del weights["gate"]
    given = [tensor for w in weights.values() for tensor in w.tensors().values()]
    given_bytes = [as_bytes(tensor.contiguous()).clone() for tensor in given]

    packed = layout.pack_layer(weights)
    # A layer copies the values itself, if it is to keep them.
    own = [tensor for name, tensor in packed.items() if not name.endswith("values")]
    addresses = {tensor.untyped_storage().data_ptr() for tensor in own}
    assert len(addresses - {tensor.untyped_storage().data_ptr() for tensor in given}) == len(own)
    assert all(tensor.is_contiguous() for tensor in packed.values())
    assert sum(t.nbytes for t in packed.values()) < 1.05 * sum(t.nbytes for t in given)

    # Twice, since unpacking must leave the buffers as they are.
    for _ in range(2):
        unpacked = layout.unpack_layer(packed, {role: w.shape for role, w in weights.items()})
    back = [gp.QuantizedWeight(form, **unpacked[role]).tensors() for role in weights]
    assert [list(each) for each in back] == [list(w.tensors()) for w in weights.values()]
    back_tensors = [tensor for each in back for tensor in each.values()]
    for tensor, original, expected in zip(back_tensors, given, given_bytes, strict=True):
        assert torch.equal(as_bytes(tensor.contiguous()), expected)
        assert torch.equal(as_bytes(original.contiguous()), expected)
