"""`PagedAttention` with a lookahead, on the torch back end."""

import pytest
import torch
import torch.nn.functional as F

import glowplug as gp
from glowplug.ops.attention import reference
from tests.support import Batch, assert_rows_close


def lookahead_of(sequences, images, padding=0):
    """`images` holds, for each sequence, (first, end) among its new tokens."""
    counts = []
    for (new, _), spans in zip(sequences, images, strict=True):
        own = [0] * new
        for first, end in spans:
            own[first:end] = reversed(range(end - first))
        counts += own
    return torch.tensor(counts + [0] * padding, dtype=torch.int32)


def expected_with_images(layer, batch, images):
    """torch's attention, under a dense mask that has a square for each image."""
    spec, out = layer.spec, torch.zeros(batch.q.shape)
    starts = batch.cu_seqlens_q.tolist()
    for seq, length in enumerate(batch.seq_lens.tolist()):
        rows = slice(starts[seq], starts[seq + 1])
        cached = length - (rows.stop - rows.start)
        mask = torch.ones(length, length, dtype=torch.bool).tril()
        for first, end in images[seq]:
            mask[cached + first : cached + end, cached + first : cached + end] = True
        mask = mask.triu(1 - (spec.window or length))[cached:]
        keys = mask.any(0).nonzero()[:, 0]
        where = batch.page_table[seq, keys // spec.page_size], keys % spec.page_size
        k, v = (cache.float()[where].transpose(0, 1) for cache in (batch.k_cache, batch.v_cache))
        q = batch.q[rows].float().transpose(0, 1)
        attended = F.scaled_dot_product_attention(q, k, v, mask[:, keys], enable_gqa=True)
        out[rows] = attended.transpose(0, 1)
    return out


SEQUENCES = [(12, 12), (1, 20), (9, 40)]
IMAGES = [[(0, 2), (2, 11)], [], [(5, 9)]]


def layer_and_inputs(**options):
    layer = gp.PagedAttention(4, 2, 16, page_size=8, dtype=torch.float32, **options)
    return layer, Batch.make(layer.spec, SEQUENCES, padding=1), lookahead_of(SEQUENCES, IMAGES, 1)


@pytest.mark.parametrize("window", [None, 4])
def test_tokens_of_an_image_see_each_other(window):
    layer, batch, lookahead = layer_and_inputs(window=window, bidirectional=True)
    inputs, expected = batch.on("cpu"), expected_with_images(layer, batch, IMAGES)
    assert_rows_close(layer(*inputs, lookahead=lookahead), expected, 1e-5)
    assert_rows_close(reference(*inputs, window=window, lookahead=lookahead), expected, 1e-5)
    out = torch.empty_like(batch.q)
    assert layer(*inputs, lookahead=lookahead, out=out) is out
    assert_rows_close(out, expected, 1e-5)
    assert_rows_close(layer(*inputs), expected_with_images(layer, batch, [[], [], []]), 1e-5)


@pytest.mark.slow
def test_a_lookahead_under_torch_compile():
    layer, batch, lookahead = layer_and_inputs(bidirectional=True)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    out = compiled(*batch.on("cpu"), lookahead=lookahead)
    assert_rows_close(out, expected_with_images(layer, batch, IMAGES), 1e-5)


def test_a_bad_lookahead_is_refused():
    causal, batch, lookahead = layer_and_inputs()
    with pytest.raises(ValueError, match="bidirectional=True"):
        causal(*batch.on("cpu"), lookahead=lookahead)
    layer, *_ = layer_and_inputs(bidirectional=True)
    with pytest.raises(ValueError, match="lookahead"):
        layer(*batch.on("cpu"), lookahead=lookahead[1:])
    with pytest.raises(TypeError, match="lookahead"):
        layer(*batch.on("cpu"), lookahead=lookahead.long())
    with pytest.raises(ValueError, match="return_lse"):
        layer(*batch.on("cpu"), lookahead=lookahead, return_lse=True)


def test_only_a_bidirectional_spec_stores_that_field():
    assert "bidirectional" not in gp.AttentionSpec(4, 2, 16).to_dict()
    spec = gp.AttentionSpec(4, 2, 16, bidirectional=True)
    assert gp.AttentionSpec(**spec.to_dict()) == spec
