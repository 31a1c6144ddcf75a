import pytest
import torch

import glowplug as gp
from glowplug.ops.attention import reference
from tests.backends.triton.cases import VALUE_TARGETS, declared, marked, on_default_target
from tests.support import BF16, FP8, FP16, Batch, assert_rows_close, pairwise

pytestmark = pytest.mark.kernel


def attention(device, heads=4, kv_heads=2, head_dim=64, **options):
    return gp.PagedAttention(heads, kv_heads, head_dim, device=device, backend="triton", **options)


def check(layer, sequences, max_query_len=None, **options):
    batch = Batch.make(layer.spec, sequences, **options)
    longest = max_query_len or max(new for new, _ in sequences)
    out = layer(*batch.on(layer.device), max_query_len=longest)
    assert_rows_close(out, batch.expected(layer))
    return out


def check_write(layer, slots, pages=3):
    spec, device = layer.spec, layer.device
    heads, kv_heads = spec.num_heads, spec.num_kv_heads
    qkv = torch.randn(len(slots), heads + 2 * kv_heads, spec.head_dim).to(device, spec.dtype)
    _, k, v = qkv.split([heads, kv_heads, kv_heads], 1)
    both = torch.randn(pages, 2, spec.page_size, kv_heads, spec.head_dim).to(device, spec.dtype)
    expected = both.clone()
    for token, slot in enumerate(slots.tolist()):
        if 0 <= slot < pages * spec.page_size:
            page, offset = divmod(slot, spec.page_size)
            expected[page, 0, offset], expected[page, 1, offset] = k[token], v[token]
    layer.write(k, v, both[:, 0], both[:, 1], slots.to(device))
    assert torch.equal(both, expected)


# The tables choose by head size. So each size and dtype needs only one of the page sizes.
PAGE_SIZE_OF_VARIANT = {
    (64, BF16): 64,
    (64, FP16): 16,
    (96, BF16): 32,
    (96, FP16): 128,
    (128, BF16): 16,
    (128, FP16): 256,
    (256, BF16): 64,
    (256, FP16): 32,
}


@pytest.mark.parametrize(
    ("target", "head_dim", "page_size", "dtype"),
    marked(
        pairwise(VALUE_TARGETS, (64, 96, 128, 256), (16, 32, 64, 128, 256), (BF16, FP16)),
        variants=lambda _, size, page_size, dtype: page_size == PAGE_SIZE_OF_VARIANT[size, dtype],
        simulated=[("sm90", 128, 16, BF16), ("sm120", 64, 64, BF16)],
    ),
)
@pytest.mark.triton_version
def test_every_variant_matches_the_reference(device, launched, head_dim, page_size, dtype):
    layer = attention(device, 6, 2, head_dim, page_size=page_size, dtype=dtype)
    check(layer, [(1, 1), (1, 17), (1, 700)])
    check(layer, [(50, 50), (1, 600), (70, 263), (5, 15), (6, 6)])
    check(layer, [(8, 600), (1, 30), (3, 3)])
    check_write(layer, torch.tensor([0, -1, page_size + 3, 3 * page_size - 1]))
    assert set(launched) == declared(layer)


@pytest.mark.parametrize(("heads", "kv_heads"), [(2, 2), (7, 1), (32, 4), (24, 1), (71, 1)])
def test_group_sizes(device, heads, kv_heads):
    layer = attention(device, heads, kv_heads)
    check(layer, [(1, 530), (1, 64)])
    check(layer, [(2, 9), (20, 80), (1, 33)])


@pytest.mark.parametrize("length", [1, 15, 17, 63, 64, 65, 128, 129])
def test_lengths_at_tile_edges(device, length):
    layer = attention(device, page_size=16)
    check(layer, [(1, length)])
    check(layer, [(length, length)])
    check(layer, [(length, length + 64)])


@pytest.mark.parametrize("max_query_len", [1, 4, 500])
@pytest.mark.parametrize("width", [1, 40])
def test_padding_gives_zeros(device, max_query_len, width):
    sequences = [(1, 5), (1, 0), (0, 0), (1, 9), (0, 7)]
    out = check(attention(device), sequences, max_query_len, padding=40, width=width)
    assert out[[0, 2]].abs().amax(-1).all()
    assert not out[1].any()
    assert not out[3:].any()


@pytest.mark.parametrize("new", [1, 30])
def test_tokens_before_the_first_sequence_give_zeros(device, new):
    layer = attention(device)
    batch = Batch.make(layer.spec, [(new, 40)], padding=3)
    batch.cu_seqlens_q += 2
    out = layer(*batch.on(device), max_query_len=new)
    assert_rows_close(out, reference(*batch.on("cpu")))
    assert not out[:2].any()


@pytest.mark.triton_version
def test_queries_that_precede_every_key_give_zeros(device):
    out = check(attention(device), [(40, 0), (30, 10)])
    assert not out[:60].any()


def test_many_ragged_sequences(device):
    new = torch.randint(0, 100, (24,))
    new[::3] = 1
    check(attention(device), list(zip(new.tolist(), (new + 20).tolist(), strict=True)))


def test_long_decode_is_split_and_needs_no_prefill_launch(device, launched):
    check(attention(device, 4, 1), [(1, 3000)])
    assert [binary.kernel.name for binary in launched] == ["attention", "merge_splits"]


def test_other_sizes_and_a_custom_scale(device):
    check(attention(device, head_dim=80, page_size=48, scale=0.3), [(1, 600), (70, 100)])
    check(attention(device, head_dim=16, page_size=1), [(1, 70), (20, 20)])


def test_strided_inputs(device):
    layer = attention(device)
    inputs = Batch.make(layer.spec, [(1, 70), (30, 90)]).on(device)
    expected = layer(*inputs, max_query_len=30)
    q, k_cache, v_cache, *metadata = inputs
    both = torch.stack([k_cache, v_cache], 1)
    head_major = [c.transpose(1, 2).contiguous().transpose(1, 2) for c in (k_cache, v_cache)]
    shifted = [torch.cat([t, t], -1)[..., t.shape[-1] :] for t in metadata]
    spread = [t.repeat_interleave(2, -1)[..., ::2] for t in metadata]
    fused = torch.cat([q, q], 1)[:, 4:]
    unaligned = torch.cat([q[..., :1], q], -1)[..., 1:]
    for arguments in (fused, *both.unbind(1), *shifted), (unaligned, *head_major, *spread):
        assert torch.equal(layer(*arguments, max_query_len=30), expected)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_write_skips_slots_outside_the_cache(device, dtype):
    layer = attention(device, 16, 16, 96, page_size=16)
    check_write(layer, torch.tensor([9, 5, -1, 48, 47, 10**6], dtype=dtype)[1:])
    check_write(layer, torch.tensor([-1], dtype=dtype))
    check_write(layer, torch.tensor([], dtype=dtype))
    check_write(layer, torch.tensor([2**32 + 3, -(2**63), 7]))


def test_a_cache_that_kernels_cannot_address_is_refused(device):
    layer = attention(device)
    q, k_cache, v_cache, *metadata = Batch.make(layer.spec, [(1, 5)]).on(device)
    unaligned = torch.cat([v_cache, v_cache], -1)[..., 1:65]
    with pytest.raises(ValueError, match="16-byte boundaries"):
        layer(q, k_cache, unaligned, *metadata, max_query_len=1)


FEATURES = {
    "fp8": {"kv_dtype": FP8, "k_scale": 0.6, "v_scale": 3.0},
    "window": {"window": 150},
    "softcap": {"softcap": 1.5, "scale": 0.2},
    "sinks": {"sinks": torch.tensor([3.0, -1.0, -torch.inf, 8.0])},
}
FEATURES["all"] = {key: value for feature in FEATURES.values() for key, value in feature.items()}


# Each feature alone, and then all together in both dtypes.
FEATURE_VARIANTS = [
    ("fp8", 64, BF16),
    ("window", 16, BF16),
    ("softcap", 64, FP16),
    ("sinks", 64, BF16),
    ("all", 16, BF16),
    ("all", 64, FP16),
]


@pytest.mark.parametrize(
    ("target", "feature", "page_size", "dtype"),
    marked(
        pairwise(VALUE_TARGETS, FEATURES, (16, 64), (BF16, FP16), quick=on_default_target),
        variants=lambda _, *case: case in FEATURE_VARIANTS,
        simulated=[("sm120", "all", 16, BF16)],
    ),
)
@pytest.mark.triton_version
def test_features(device, feature, page_size, dtype):
    layer = attention(device, page_size=page_size, dtype=dtype, **FEATURES[feature])
    check(layer, [(1, 1), (1, 0), (1, 700)])
    check(layer, [(2, 600)], width=700 // page_size)
    check(layer, [(200, 330), (1, 600), (5, 15), (30, 10)])


@pytest.mark.parametrize(
    ("target", "head_dim"), marked(pairwise(VALUE_TARGETS, (128, 256), quick=lambda *_: False))
)
@pytest.mark.triton_version
def test_every_variant_with_an_fp8_cache(device, launched, head_dim):
    layer = attention(device, 6, 2, head_dim, **FEATURES["fp8"])
    check(layer, [(1, 17), (1, 700)])
    check(layer, [(70, 263), (1, 90), (6, 6)])
    check(layer, [(8, 600), (3, 3)])
    k, v = torch.randn(2, 1, 2, head_dim, dtype=BF16, device=device)
    caches = torch.zeros(2, 1, 64, 2, head_dim, device=device).to(FP8)
    layer.write(k, v, *caches, torch.tensor([5], device=device))
    assert_rows_close(caches[0, 0, 5].float() * 0.6, k[0].float(), 2**-4)
    assert_rows_close(caches[1, 0, 5].float() * 3.0, v[0].float(), 2**-4)
    assert set(launched) == declared(layer)


@pytest.mark.parametrize("window", [1, 2, 63, 64, 65, 600, 2**31 - 1])
def test_windows_at_tile_edges(device, window):
    layer = attention(device, 8, 1, window=window)
    check(layer, [(1, 900)])
    check(layer, [(8, 704), (2, 2)])
    check(layer, [(40, 768), (20, 10)])


@pytest.mark.parametrize(("heads", "new"), [(8, 8), (4, 5), (16, 4)])
def test_a_few_tokens_on_a_long_context_are_split(device, launched, heads, new):
    check(attention(device, heads, 1), [(new, 1500), (1, 70)])
    assert [binary.kernel.name for binary in launched] == ["attention", "merge_splits"]


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_an_fp8_cache_follows_reloaded_scales_and_saturates(device, dtype):
    layer = attention(device, dtype=dtype, kv_dtype="fp8")
    addresses = [buffer.data_ptr() for buffer in layer.buffers()]
    layer.load_state_dict(attention(device, **FEATURES["fp8"]).state_dict())
    assert addresses == [buffer.data_ptr() for buffer in layer.buffers()]
    k, v = torch.randn(2, 3, 2, 64).to(dtype)
    k[0, 0, :3] = torch.tensor([6e4, -torch.inf, torch.nan])
    caches = torch.zeros(2, 1, 64, 2, 64, device=device).to(FP8)
    layer.write(k.to(device), v.to(device), *caches, torch.tensor([5, 6, 7], device=device))
    for cache, new, scale in zip(caches, (k, v), (0.6, 3.0), strict=True):
        expected = (new.float() / torch.tensor(scale)).clamp(-448, 448).to(FP8).float()
        torch.testing.assert_close(
            cache[0, 5:8].float().cpu(), expected, rtol=0, atol=0, equal_nan=True
        )
    check(layer, [(1, 70), (3, 9)])
