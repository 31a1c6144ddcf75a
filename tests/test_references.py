"""The references against torch's own operators, and the torch back end against the references."""

import pytest
import torch
import torch.nn.functional as F

import glowplug as gp
from glowplug.ops import attention, gemm, moe
from tests.support import FORMATS, Batch, assert_rows_close, experts, routing, uneven, weight

F32 = torch.float32
modes = pytest.mark.parametrize(
    ("form", "activations", "calibrated"),
    [(form, mode, False) for form in FORMATS for mode in ("auto", "quantized")]
    + [("nvfp4", "quantized", True)],
)


def test_attention_reference_is_sdpa_with_the_mask_at_the_end():
    batch = Batch.make(gp.AttentionSpec(6, 2, 16, page_size=4, dtype=F32), [(2, 3), (5, 11)])
    k, v = (c[batch.page_table[1]].flatten(0, 1)[:11] for c in (batch.k_cache, batch.v_cache))
    heads_first = (tensor.transpose(0, 1) for tensor in (batch.q[2:], k, v))
    mask = torch.ones(5, 11, dtype=torch.bool).tril(6)
    expected = F.scaled_dot_product_attention(*heads_first, mask, enable_gqa=True)
    torch.testing.assert_close(attention.reference(*batch.on("cpu"))[2:], expected.transpose(0, 1))


def test_moe_reference_is_a_plain_loop():
    weights = experts("nvfp4", 3, 32, 16)
    gate, up, down = (w.dequantize() for w in weights)
    x, ids, scores = uneven(3, 32), torch.tensor([[0, 2], [1, 1], [-1, 2]]), torch.rand(3, 2)
    expected = torch.zeros(3, 32)
    for token, choice in (ids >= 0).nonzero().tolist():
        e, row = ids[token, choice], x[token]
        expected[token] += scores[token, choice] * (
            down[e] @ (F.silu(gate[e] @ row) * (up[e] @ row))
        )
    torch.testing.assert_close(moe.reference(x, *weights, ids, scores), expected)


@modes
def test_torch_linear(form, activations, calibrated):
    w, bias, x = weight(form, 130, 144, calibrated=calibrated), torch.randn(130), uneven(5, 144)
    y = gp.Linear(w, bias, dtype=F32, activations=activations)(x)
    assert_rows_close(y, gemm.reference(x, w, bias, quantized=activations == "quantized"), 1e-5)
    exact = form == "bf16" or activations == "auto"
    assert torch.allclose(y, x @ w.dequantize().T + bias, atol=1e-4) == exact


@modes
@pytest.mark.parametrize("tokens", [3, 30])
def test_torch_moe(form, activations, calibrated, tokens):
    weights = experts(form, 8, 48, 32, calibrated=calibrated)
    x, (ids, scores) = uneven(tokens, 48), routing(tokens, 8, 2)
    ids[0], scores[0], x[0] = torch.tensor([-1, 8]), torch.nan, torch.nan
    y = gp.MoE(*weights, top_k=2, dtype=F32, activations=activations)(x, ids, scores)
    expected = moe.reference(x, *weights, ids, scores, quantized=activations == "quantized")
    assert_rows_close(y, expected, 1e-4)


@pytest.mark.parametrize("kv_dtype", [F32, torch.bfloat16])
def test_torch_attention(kv_dtype):
    layer = gp.PagedAttention(6, 2, 20, page_size=8, dtype=F32, kv_dtype=kv_dtype, scale=0.4)
    sequences = [(1, 1), (1, 15), (0, 0), (1, 0), (17, 17), (5, 30), (4, 2)]
    inputs = Batch.make(layer.spec, sequences, padding=2).on("cpu")
    assert_rows_close(
        layer(*inputs, max_query_len=17), attention.reference(*inputs, scale=0.4), 1e-5
    )


@pytest.mark.parametrize("slots", [[-1, 0, 99, 5], [-1, -1, 8, -1], [7, 3, 2, 1]])
def test_torch_write(slots):
    k, v, k_cache, v_cache = *torch.randn(2, 4, 1, 8), *torch.randn(2, 2, 4, 1, 8)
    expected = k_cache.clone(), v_cache.clone()
    for token, slot in enumerate(slots):
        if 0 <= slot < 8:
            expected[0][divmod(slot, 4)], expected[1][divmod(slot, 4)] = k[token], v[token]
    layer = gp.PagedAttention(1, 1, 8, page_size=4, dtype=F32)
    layer.write(k, v, k_cache, v_cache, torch.tensor(slots))
    torch.testing.assert_close((k_cache, v_cache), expected, rtol=0, atol=0)
