"""`return_lse=True` on the layer. The kernels' own paths are in `backends/triton/`."""

import math

import pytest
import torch

import glowplug as gp
from tests.layers.calls import check_every_place, check_overlaps, layer_and_inputs
from tests.support import BF16, Batch, assert_lse_close, assert_rows_close

SINKS = torch.tensor([3.0, -1.0, -torch.inf, 8.0])
FEATURES = {"kv_dtype": "fp8", "k_scale": 0.6, "window": 20, "softcap": 1.5, "sinks": SINKS}


def test_the_reference_on_scores_that_are_known():
    layer = gp.PagedAttention(1, 1, 1, page_size=2, scale=0.5, softcap=2.0, sinks=torch.ones(1))
    keys = torch.tensor([1.0, 3.0], dtype=BF16).view(1, 2, 1, 1)
    q = torch.full((4, 1, 1), 2.0, dtype=BF16)
    table, lengths, starts = (torch.tensor(each).int() for each in ([[0]], [2], [0, 3]))
    batch = Batch(q, keys, keys, table, lengths, starts)
    # The sink, and then the keys. The first token precedes both keys, and the last is padding.
    terms = [math.e, math.exp(2 * math.tanh(1 / 2)), math.exp(2 * math.tanh(3 / 2))]
    expected = torch.tensor([*(math.log(sum(terms[:n])) for n in (1, 2, 3)), -math.inf])[:, None]
    torch.testing.assert_close(batch.expected_with_lse(layer)[1], expected)


@pytest.mark.parametrize("features", [{}, FEATURES], ids=["plain", "features"])
def test_the_torch_back_end_matches_the_reference(features):
    layer = gp.PagedAttention(4, 2, 16, page_size=16, **features)
    batch = Batch.make(layer.spec, [(1, 70), (1, 0), (0, 4), (9, 5), (30, 40)], padding=3)
    batch.cu_seqlens_q += 1
    out, lse = layer(*batch.on("cpu"), return_lse=True)
    assert torch.equal(out, layer(*batch.on("cpu")))
    assert_lse_close(lse, batch.expected_with_lse(layer)[1])


@pytest.mark.parametrize("sinks", [None, SINKS], ids=["plain", "sinks"])
@pytest.mark.parametrize("tokens", [0, 2])
def test_a_call_with_no_pages_still_counts_the_sinks(sinks, tokens):
    layer = gp.PagedAttention(4, 2, 16, sinks=sinks)
    batch = Batch.make(layer.spec, [(tokens, 0)], padding=tokens)
    batch.cu_seqlens_q += tokens // 2
    batch.page_table = batch.page_table[:, :0]
    for given in None, torch.ones_like(batch.q):
        out, lse = layer(*batch.on("cpu"), out=given, return_lse=True)
        assert out.shape == batch.q.shape
        assert not out.any()
        assert_lse_close(lse, batch.expected_with_lse(layer)[1])


def check_merging(device, cut, **options):
    """Attend to the first `cut` pages and to the rest, with the sinks in the first part only."""
    options |= {"page_size": 16, "softcap": 3.0, "device": device}
    with_sinks = gp.PagedAttention(4, 2, 64, sinks=SINKS, **options)
    without_sinks = gp.PagedAttention(4, 2, 64, **options)
    batch = Batch.make(with_sinks.spec, [(1, 600), (1, 50)])
    q, k_cache, v_cache, table, lengths, starts = batch.on(device)
    first_lengths = lengths.clamp_max(16 * cut)
    parts = (
        (with_sinks, table[:, :cut], first_lengths),
        (without_sinks, table[:, cut:], lengths - first_lengths),
    )
    (a, a_lse), (b, b_lse) = (
        layer(q, k_cache, v_cache, pages, part_lengths, starts, 1, return_lse=True)
        for layer, pages, part_lengths in parts
    )
    lse = torch.logaddexp(a_lse, b_lse)
    merged = a * (a_lse - lse).exp()[..., None] + b * (b_lse - lse).exp()[..., None]
    expected, expected_lse = batch.expected_with_lse(with_sinks)
    assert_rows_close(merged, expected)
    assert_lse_close(lse, expected_lse)


@pytest.mark.parametrize("cut", [0, 2, 20])
def test_results_over_disjoint_keys_merge_into_the_whole(cut):
    check_merging("cpu", cut)


def test_with_out():
    layer, inputs = layer_and_inputs("attention")
    _, expected_lse = layer(*inputs, return_lse=True)

    def call(*arguments, **options):
        out, lse = layer(*arguments, **options, return_lse=True)
        assert torch.equal(lse, expected_lse)
        return out

    check_every_place(call, inputs)
    check_overlaps(call, inputs)


@pytest.mark.parametrize(
    ("compile", "with_out"),
    [
        (False, False),
        (False, True),
        (True, False),
        pytest.param(True, True, marks=pytest.mark.full),
    ],
)
def test_backward_raises_through_either_result(compile, with_out):
    layer, inputs = layer_and_inputs("attention")
    expected = layer(*inputs, return_lse=True)
    torch.compiler.reset()
    call = torch.compile(layer, backend="aot_eager", fullgraph=True) if compile else layer
    inputs[0].requires_grad_()
    for index in range(2):
        out = torch.empty_like(expected[0]) if with_out else None
        results = call(*inputs, out=out, return_lse=True)
        torch.testing.assert_close(results, expected, rtol=0, atol=0)
        with pytest.raises(RuntimeError, match="no backward pass"):
            results[index].sum().backward()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"return_lse": 1}, "return_lse must be true or false, got 1"),
        ({"return_lse": True, "max_query_len": 0}, "max_query_len must be between 1"),
    ],
)
def test_bad_options_are_refused(options, message):
    layer, inputs = layer_and_inputs("attention")
    with pytest.raises((TypeError, ValueError), match=message):
        layer(*inputs, **options)
