"""What multimodal decoders need of the attention kernels: a lookahead, and heads of 512."""

import pytest
import torch

import glowplug as gp
from tests.backends.triton.cases import VALUE_TARGETS, declared, marked
from tests.backends.triton.test_attention import attention, check, check_write
from tests.layers.test_lookahead import expected_with_images, lookahead_of
from tests.support import BF16, FP8, FP16, Batch, assert_rows_close, pairwise

pytestmark = pytest.mark.kernel

# Each sequence's (new tokens, length), and its images as (first, end) among its new tokens.
SEQUENCES = [(90, 90), (1, 40), (6, 150), (70, 135)]
IMAGES = [[(0, 3), (3, 70), (89, 90)], [], [(2, 6)], [(62, 66)]]


def check_images(layer, sequences=SEQUENCES, images=IMAGES):
    batch = Batch.make(layer.spec, sequences, padding=2)
    lookahead = lookahead_of(sequences, images, padding=2).to(layer.device)
    longest = max(new for new, _ in sequences)
    out = layer(*batch.on(layer.device), max_query_len=longest, lookahead=lookahead)
    assert_rows_close(out, expected_with_images(layer, batch, images))


@pytest.mark.parametrize(
    ("target", "head_dim", "window", "kv_dtype"),
    marked(
        pairwise(VALUE_TARGETS, (64, 128, 256), (None, 20, 100), (BF16, FP8)),
        variants=lambda _, head_dim, window, kv_dtype: window == 20,
        simulated=[("sm90", 64, 20, BF16)],
    ),
)
def test_tokens_of_an_image_see_each_other(device, head_dim, window, kv_dtype):
    options = {"window": window, "kv_dtype": kv_dtype, "page_size": 16}
    check_images(attention(device, 2, 1, head_dim, bidirectional=True, **options))


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_a_wrong_lookahead_stays_within_its_sequence(device, launched, batch_invariant):
    layer = attention(device, 2, 1, bidirectional=True, batch_invariant=batch_invariant)
    batch = Batch.make(layer.spec, [(5, 9), (4, 4)])
    lookahead = torch.tensor([2**31 - 1] * 5 + [-7] * 4, dtype=torch.int32, device=device)
    out = layer(*batch.on(device), lookahead=lookahead)
    assert_rows_close(out, expected_with_images(layer, batch, [[(0, 5)], []]))
    assert set(launched) <= declared(layer)


@pytest.mark.slow
def test_a_batch_invariant_image_has_the_same_bits_in_any_batch(device):
    layer = attention(device, 2, 1, window=100, bidirectional=True, batch_invariant=True)
    # The image crosses the end of the first segment of keys.
    sequences, images = [(20, 520), (9, 30)], [[(5, 18)], []]
    check_images(layer, sequences, images)
    q, k, v, table, lengths, starts = Batch.make(layer.spec, sequences).on(device)
    lookahead = lookahead_of(sequences, images).to(device)
    both = layer(q, k, v, table, lengths, starts, lookahead=lookahead)
    first = layer(q[:20], k, v, table[:1], lengths[:1], starts[:2], lookahead=lookahead[:20])
    second = layer(q[20:], k, v, table[1:], lengths[1:], starts[1:] - 20)
    assert torch.equal(both, torch.cat([first, second]))


@pytest.mark.parametrize(
    ("target", "head_dim", "kv_dtype", "dtype"),
    marked(
        pairwise(VALUE_TARGETS, (512, 320), (None, FP8), (BF16, FP16)),
        variants=lambda _, head_dim, kv_dtype, dtype: (head_dim, dtype) == (512, BF16),
    ),
)
def test_the_widest_heads(device, launched, head_dim, kv_dtype, dtype):
    layer = attention(device, 8, 1, head_dim, kv_dtype=kv_dtype, dtype=dtype, bidirectional=True)
    check(layer, [(1, 17), (1, 130)], width=9)
    check(layer, [(3, 33), (1, 1)])
    check(layer, [(9, 41), (1, 16)])
    check_images(layer, [(7, 35)], [[(1, 6)]])
    if kv_dtype is None:
        check_write(layer, torch.tensor([0, -1, 67]))
        assert set(launched) == declared(layer)


@pytest.mark.full
def test_the_widest_heads_are_batch_invariant(device):
    layer = attention(device, 8, 1, 512, batch_invariant=True)
    check(layer, [(1, 530), (2, 17)])
    check(layer, [(9, 41)])


def test_wider_heads_are_refused():
    with pytest.raises(gp.errors.NoBackendError, match="at most 512"):
        gp.select(gp.AttentionSpec(2, 1, 520), "sm90", "triton")
