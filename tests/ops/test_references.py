"""The references against torch's own operators, and the torch back end against the references."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import glowplug as gp
from glowplug.ops import attention, gemm, moe
from tests.support import FORMATS, FP8, Batch, assert_rows_close, experts, routing, uneven, weight

F32 = torch.float32
modes = pytest.mark.parametrize(
    ("form", "activations", "calibrated"),
    [(form, mode, False) for form in FORMATS for mode in ("auto", "quantized")]
    + [(form, "quantized", True) for form in ("nvfp4", "fp8_tensor")],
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
    w, bias, x = weight(form, 130, 160, calibrated=calibrated), torch.randn(130), uneven(5, 160)
    y = gp.Linear(w, bias, dtype=F32, activations=activations)(x)
    assert_rows_close(y, gemm.reference(x, w, bias, quantized=activations == "quantized"), 1e-5)
    exact = form == "bf16" or activations == "auto"
    assert torch.allclose(y, x @ w.dequantize().T + bias, atol=1e-4) == exact


@modes
@pytest.mark.parametrize("tokens", [3, 30])
def test_torch_moe(form, activations, calibrated, tokens):
    weights = experts(form, 8, 96, 32, calibrated=calibrated)
    x, (ids, scores) = uneven(tokens, 96), routing(tokens, 8, 2)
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


def test_attention_reference_with_every_feature_is_a_plain_loop():
    spec = gp.AttentionSpec(2, 1, 8, page_size=4, dtype=F32, kv_dtype=FP8)
    batch, sinks = Batch.make(spec, [(6, 11)]), torch.tensor([0.5, -2.0])
    k, v = (
        c[batch.page_table[0]].flatten(0, 1)[:11, 0].float() for c in (batch.k_cache, batch.v_cache)
    )
    out = attention.reference(
        *batch.on("cpu"), 0.3, window=4, softcap=2.0, sinks=sinks, k_scale=0.5, v_scale=3.0
    )
    for token, head in itertools.product(range(6), range(2)):
        keys = range(token + 5 - 3, token + 6)
        weights = [
            math.exp(2 * math.tanh(0.3 * batch.q[token, head] @ k[i] * 0.5 / 2)) for i in keys
        ]
        total = sum(weight * v[i] * 3 for weight, i in zip(weights, keys, strict=True))
        torch.testing.assert_close(out[token, head], total / (sum(weights) + sinks[head].exp()))


def test_torch_attention_with_every_feature():
    options = {"kv_dtype": "fp8", "k_scale": 0.5, "v_scale": torch.tensor([3.0]).bfloat16()}
    options |= {"window": 9, "softcap": 2, "sinks": torch.tensor([1, -torch.inf, 0, 4.0])}
    layer = gp.PagedAttention(4, 2, 16, page_size=4, dtype=F32, **options)
    batch = Batch.make(layer.spec, [(1, 40), (1, 0), (17, 17), (5, 30), (4, 2)], padding=2)
    assert_rows_close(layer(*batch.on("cpu")), batch.expected(layer), 1e-5)
    new = torch.tensor([1.5, -3000.0]).repeat(1, 2, 8)
    layer.write(new, new, batch.k_cache, batch.v_cache, torch.tensor([0]))
    stored = [cache[0, 0, 0, :2].tolist() for cache in (batch.k_cache, batch.v_cache)]
    assert stored == [[3, -448], [0.5, -448]]


@pytest.mark.parametrize(
    ("act_fn", "formula"),
    [
        ("gelu", lambda g, u: g * (1 + math.erf(g / 2**0.5)) / 2 * u),
        (
            "gelu_pytorch_tanh",
            lambda g, u: g * (1 + math.tanh((2 / math.pi) ** 0.5 * (g + 0.044715 * g**3))) / 2 * u,
        ),
        ("relu2", lambda g, u: max(u, 0) ** 2),
        ("clamped_silu", lambda g, u: min(max(u, -7), 7) * min(g, 7) / (1 + math.exp(-min(g, 7)))),
        (
            "swigluoai",
            lambda g, u: (min(max(u, -7), 7) + 1) * min(g, 7) / (1 + math.exp(-1.702 * min(g, 7))),
        ),
    ],
)
@pytest.mark.parametrize("tokens", [1, 9])
def test_moe_activations_biases_and_maps_by_their_formulas(act_fn, formula, tokens):
    gate, up, down = (gp.quantize(torch.tensor([[[0.0]], [[w]]]), "bf16") for w in (2.0, -3.0, 0.5))
    biases = {f"{role}_bias": torch.tensor([[9], [b]]) for role, b in (("up", 1.0), ("down", 0.25))}
    gate = None if act_fn == "relu2" else gate
    options = {"act_fn": act_fn, "expert_map": torch.tensor([-1, 0, 1]), **biases}
    x = torch.linspace(-1.3, 5, tokens)[:, None]
    routes = torch.tensor([[2, 0]]).repeat(tokens, 1), torch.full((tokens, 2), 0.75)
    expected = torch.tensor(
        [[0.75 * (0.5 * formula(2 * v, 1 - 3 * v) + 0.25)] for (v,) in x.tolist()]
    )
    torch.testing.assert_close(moe.reference(x, gate, up, down, *routes, **options), expected)
    layer = gp.MoE(gate, up, down, top_k=2, dtype=F32, **options)
    torch.testing.assert_close(layer(x, *routes), expected)
