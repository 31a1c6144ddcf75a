"""A batch-invariant layer gives a token the same bits in any batch. An ordinary layer does not."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import glowplug as gp
from glowplug.backends.triton.invariant.attention import SEGMENT_KEYS
from glowplug.errors import UnsupportedWarning
from glowplug.formats.base import FP8
from glowplug.layers.torch_ops import TorchOps
from glowplug.ops import gemm, moe
from tests.invariance import assert_same_bits, exact_tiles, have_same_bits  # noqa: F401
from tests.support import (
    BF16,
    FORMATS,
    FP16,
    Batch,
    assert_lse_close,
    assert_rows_close,
    experts,
    is_quantized,
    routing,
    uneven,
    weight,
)

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("exact_tiles")]

TARGETS = ("sm90", "sm120")
FULL, SIMULATED = pytest.mark.full, pytest.mark.simulated


def weighted_cases(quick):
    """Every format with both kinds of activations. Only the case `quick` runs without `--full`."""
    cases = [
        (target, form, activations)
        for target in TARGETS
        for form in FORMATS
        for activations in (("auto",) if form == "bf16" else ("auto", "a16"))
    ]
    return [pytest.param(*case, marks=() if case == quick else FULL) for case in cases]


def route_starts(layer):
    return [route.min_tokens for route in layer.selection.routes]


def cancelling(tokens, half):
    """Rows whose halves nearly cancel under equal weights, so that float32's rounding shows."""
    large = uneven(tokens, half)
    return torch.cat([large, -large * (1 + (torch.rand(tokens, half) < 0.002) / 64)], 1)


def linear_results(device, form, **options):
    """Return the layer, and its results for the last rows of one input at each route's start."""
    half = uneven(136, 512) / 32
    packed = gp.quantize(torch.cat([half, half], 1).to(BF16), form)
    if form == "nvfp4":
        packed = replace(packed, input_scale=torch.tensor(0.005))
    layer = gp.Linear(packed.to(device), backend="triton", **options)
    x = cancelling(max(route_starts(layer)) + 2, 512).to(BF16)
    counts = [*route_starts(layer), len(x)]
    return layer, [layer(x[-count:].to(device)) for count in counts]


@pytest.mark.parametrize(
    ("target", "form", "activations"), weighted_cases(quick=("sm120", "fp8_block", "auto"))
)
def test_linear_adds_in_one_order(device, form, activations):
    layer, (*parts, whole) = linear_results(
        device, form, activations=activations, batch_invariant=True
    )
    assert len(parts) > 1
    assert all("2 fixed splits" in route.method for route in layer.selection.routes)
    for part in parts:
        assert_same_bits(part, whole[-len(part) :])


@pytest.mark.full
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("form", ["bf16", "nvfp4"])
def test_an_ordinary_linear_does_not(device, form):
    _, (*parts, whole) = linear_results(device, form, activations="a16")
    assert not all(have_same_bits(part, whole[-len(part) :]) for part in parts)


@pytest.mark.parametrize(
    ("target", "form", "activations"), weighted_cases(quick=("sm90", "nvfp4", "a16"))
)
def test_linear_is_right(device, form, activations):
    packed, bias = weight(form, 72, 1024, calibrated=form == "nvfp4"), torch.randn(72).to(BF16)
    options = {"activations": activations, "backend": "triton", "batch_invariant": True}
    layer = gp.Linear(packed.to(device), bias.to(device), **options)
    for tokens in route_starts(layer):
        x = uneven(tokens, 1024, dtype=BF16)
        expected = gemm.reference(x, packed, bias, quantized=is_quantized(layer, tokens))
        assert_rows_close(layer(x.to(device)), expected)


@pytest.mark.parametrize(
    ("target", "form", "activations"), weighted_cases(quick=("sm90", "fp8_block", "auto"))
)
def test_moe_adds_in_one_order(device, form, activations):
    weights = experts(form, 2, 256, 128, calibrated=form == "nvfp4")
    options = {"activations": activations, "backend": "triton", "batch_invariant": True}
    layer = gp.MoE(*(each.to(device) for each in weights), top_k=3, **options)
    tokens = max(route_starts(layer)) + 1
    x, (ids, scores) = uneven(tokens, 256, dtype=BF16), routing(tokens, 2, 3)
    whole = layer(x.to(device), ids.to(device), scores.to(device))
    quantized = is_quantized(layer, tokens)
    expected = moe.reference(x, *weights, ids, scores, quantized=quantized)
    assert_rows_close(whole, expected, 0.15 if quantized else 1e-2)
    for count in route_starts(layer):
        part = layer(*(each[-count:].to(device) for each in (x, ids, scores)))
        assert_same_bits(part, whole[-count:])


ATTENTIONS = {
    "plain": {"head_dim": 64},
    "window": {"head_dim": 32, "window": 70, "page_size": 16, "sinks": True},
    "long window": {"head_dim": 128, "window": SEGMENT_KEYS + 50, "dtype": FP16},
    "fp8": {"head_dim": 128, "kv_dtype": FP8, "k_scale": 0.75, "v_scale": 1.5},
    "wide": {"head_dim": 256, "softcap": 3.0, "page_size": 24},
}


def attention_layer(name, device, **options):
    arguments = dict(ATTENTIONS[name])
    if arguments.pop("sinks", False):
        arguments["sinks"] = torch.randn(3, device=device)
    return gp.PagedAttention(3, 1, **arguments, device=device, backend="triton", **options)


def attention_results(layer, device):
    """Return a mixed batch's results for one prompt, and pairs of other calls' rows and results.

    The prompt's 40 tokens fill two tiles, and cross the start of the third segment.
    """
    length = 2 * SEGMENT_KEYS + 20
    batch = Batch.make(layer.spec, [(1, 3), (40, length), (0, 0), (2, 70)], padding=2)
    q, k_cache, v_cache, table, *metadata = batch.on(device)
    out, lse = layer(q, k_cache, v_cache, table, *metadata, return_lse=True)
    expected, expected_lse = batch.expected_with_lse(layer)
    assert_rows_close(out, expected)
    assert_lse_close(lse, expected_lse)

    others = []
    # Decode on both sides of the segments' boundary, a short chunk across it, and a long chunk.
    for first, end in (19, 20), (20, 21), (39, 40), (17, 23), (5, 30):
        rows = slice(1 + first, 1 + end)
        lengths, starts = (
            torch.tensor(values, dtype=torch.int32, device=device)
            for values in ([length - 40 + end], [0, end - first])
        )
        result = layer(q[rows], k_cache, v_cache, table[1:2], lengths, starts, return_lse=True)
        others.append((rows, result))
    return (out, lse), others


@pytest.mark.parametrize(
    ("target", "name"),
    [
        pytest.param(
            target, name, marks=SIMULATED if (target, name) == ("sm90", "window") else FULL
        )
        for target in TARGETS
        for name in ATTENTIONS
    ],
)
def test_attention_has_the_same_bits_in_decode_and_prefill(device, name, launched):
    layer = attention_layer(name, device, batch_invariant=True)
    (out, lse), others = attention_results(layer, device)
    for rows, (other_out, other_lse) in others:
        assert_same_bits(other_out, out[rows])
        assert_same_bits(other_lse, lse[rows])
    # The mixed batch folded its own segments, and decode left that to the merge.
    names = [binary.kernel.name for binary in launched]
    assert names[:3] == ["segment_attention", "segment_attention", "merge_segments"]


@pytest.mark.full
@pytest.mark.parametrize("target", TARGETS)
def test_ordinary_attention_does_not(device):
    (out, _), others = attention_results(attention_layer("plain", device), device)
    assert not all(have_same_bits(other, out[rows]) for rows, (other, _) in others)


@pytest.mark.full
@pytest.mark.may_race
@pytest.mark.parametrize("target", TARGETS)
def test_bad_metadata_stays_within_the_tensors(device):
    layer = attention_layer("window", device, batch_invariant=True)
    batch = Batch.make(layer.spec, [(1, SEGMENT_KEYS + 5), (2, SEGMENT_KEYS + 9)])
    q, k_cache, v_cache, table, *_ = batch.on(device)
    # The last says that no sequence has more than one token, though one has three.
    for lengths, starts in [
        ([2**31 - 1, -5], [-4, 9, 1]),
        ([1, 0], [0, 3, 3]),
        ([513, 9], [0, 3, 0]),
    ]:
        metadata = [
            torch.tensor(each, dtype=torch.int32, device=device) for each in (lengths, starts)
        ]
        assert layer(q, k_cache, v_cache, table, *metadata, 1).shape == q.shape


def replacing(device):
    return TorchOps(gp.PagedAttention(1, 1, 64, device=device, backend="triton")).replacing()


TORCH_CODE = {
    "linear": lambda x, w: F.linear(x, w, w[:, 0]),
    "strided linear": lambda x, w: F.linear(x[:, None].expand(-1, 3, -1)[:, 1:], w)[:, 0],
    "odd linear": lambda x, w: F.linear(x[:, :13], w[:, :13]),
    "float32 linear": lambda x, w: F.linear(x[:, :100].float(), w[:, :100].float()),
    "mean": lambda x, w: x.float().pow(2).mean(-1, keepdim=True),
    "sum": lambda x, w: x.abs().unflatten(1, (-1, 4)).sum(1),
    "softmax": lambda x, w: x[:, :7].softmax(-1),
    "layer norm": lambda x, w: F.layer_norm(x, x.shape[1:], w[0], w[1]),
    "rms norm": lambda x, w: F.rms_norm(x, x.shape[1:], w[0], eps=1e-5),
}


@pytest.mark.filterwarnings("error::glowplug.errors.UnsupportedWarning")
@pytest.mark.parametrize(
    ("target", "name"),
    [
        pytest.param(target, name, marks=() if target == "sm120" else FULL)
        for target in TARGETS
        for name in TORCH_CODE
    ],
)
def test_torch_code_runs_on_our_kernels(device, name, launched):
    code = TORCH_CODE[name]
    x, w = torch.randn(17, 1032).to(BF16), torch.randn(35, 1032).to(BF16)
    expected = code(x.float(), w.float())
    x, w = x.to(device), w.to(device)
    with replacing(device):
        whole = code(x, w)
        assert launched
        launched.clear()
        # Here torch hands over its operators before it has taken them apart.
        with torch.inference_mode():
            alone = code(x[-1:], w)
        assert launched
    assert whole.dtype == code(x, w).dtype
    assert_rows_close(whole, expected, 2e-2)
    assert_same_bits(alone, whole[-1:])


ODD_CALLS = {
    "sum of integers": lambda x: (3 * x).sum(1, dtype=torch.int32),
    "strided softmax": lambda x: x.T.softmax(1).view(-1),
    "topk of a scalar": lambda x: x[0, 0].topk(1).values,
}


@pytest.mark.filterwarnings("error::glowplug.errors.UnsupportedWarning")
@pytest.mark.parametrize("name", ODD_CALLS)
def test_replaced_operators_mean_what_torchs_do(device, name):
    x = torch.randn(3, 8, device=device)
    with replacing(device):
        found = ODD_CALLS[name](x)
    torch.testing.assert_close(found, ODD_CALLS[name](x))


REFUSED_CALLS = {
    "sum in float64": lambda x: x.sum(1, dtype=torch.float64),
    "mean in float64": lambda x: x.mean(1, dtype=torch.float64),
    "sparse product": lambda x: x.to_sparse() @ x.T,
    "index_put that adds": lambda x: x.index_put((x[:, 0].gt(0).long(),), x, accumulate=True),
}


@pytest.mark.parametrize("name", REFUSED_CALLS)
def test_what_cannot_be_replaced_is_named_and_left_to_torch(device, name):
    x = torch.randn(3, 8, device=device)
    with pytest.warns(UnsupportedWarning, match="not batch invariant"), replacing(device):
        found = REFUSED_CALLS[name](x)
    torch.testing.assert_close(found, REFUSED_CALLS[name](x))


@pytest.mark.filterwarnings("ignore::glowplug.errors.UnsupportedWarning")
@pytest.mark.parametrize(("width", "weights"), [(4, 4), (8, 1)])
def test_a_layer_norm_of_the_wrong_shape_still_raises(device, width, weights):
    x, scales = torch.randn(3, 8, device=device), torch.ones(weights, device=device)
    with pytest.raises(RuntimeError, match="normalized_shape"), replacing(device):
        F.layer_norm(x, (width,), scales)


def test_gradients_pass_through_replaced_operators(device):
    x, w = (torch.randn(3, 16, device=device, requires_grad=True) for _ in range(2))

    def loss():
        return F.linear(F.layer_norm(x, (16,)), w).softmax(-1).topk(2).values[:, 0]

    with replacing(device):
        replaced = loss()
    found = torch.autograd.grad(replaced.sum(), (x, w))
    expected = torch.autograd.grad(loss().sum(), (x, w))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
