import pytest
import torch
import torch.nn.functional as F

import glowplug as gp
from glowplug.ops.moe import reference
from tests.backends.triton.cases import (
    VALUE_TARGETS,
    declared,
    marked,
    on_default_target,
    parse,
    pipeline_cases,
    skip_if_interpreting,
    weighted_cases,
)
from tests.support import (
    BF16,
    FORMATS,
    FP16,
    assert_rows_close,
    experts,
    is_quantized,
    pairwise,
    routing,
    uneven,
)

pytestmark = pytest.mark.kernel

ACT_FNS = ("silu", "gelu", "gelu_tanh", "relu2", "swigluoai", "clamped_silu")


def moe(weights, device, top_k=2, **options):
    options = {k: v.to(device) if isinstance(v, torch.Tensor) else v for k, v in options.items()}
    return gp.MoE(*(w and w.to(device) for w in weights), top_k=top_k, backend="triton", **options)


def check(layer, weights, ids, scores, **options):
    x = uneven(len(ids), layer.spec.hidden_size, dtype=layer.dtype)
    quantized = is_quantized(layer, len(x))
    y = layer(*(tensor.to(layer.device) for tensor in (x, ids, scores)))
    expected = reference(x, *weights, ids, scores, quantized=quantized, **options)
    # One hidden value that rounds the other way moves its row by a step of the 4- or 8-bit format.
    # Hopper's FP8 products keep only about 14 bits, so there more of them do.
    has_short_sums = quantized and y.is_cuda and gp.Target.detect().arch == 90
    assert_rows_close(y.flatten(), expected.flatten(), 3e-2 if has_short_sums else 1e-2)
    assert_rows_close(y, expected, 0.15 if quantized else 1e-2)
    return y


@pytest.mark.parametrize(
    ("target", "recipe", "dtype"),
    weighted_cases(
        simulated=[("sm120", "nvfp4/static", BF16), ("sm90", "fp8_block/quantized", BF16)]
    ),
)
@pytest.mark.triton_version
def test_every_variant_matches_the_reference(device, launched, recipe, dtype):
    form, activations, calibrated = parse(recipe)
    weights = experts(form, 2, 160, 160, dtype=dtype, calibrated=calibrated)
    layer = moe(weights, device, top_k=6, dtype=dtype, activations=activations)
    # The first count of each route. Among them, routes fall short of tiles and run over.
    for tokens in {route.min_tokens for route in layer.selection.routes}:
        check(layer, weights, *routing(tokens + (tokens == 1), 2, 6))
    assert set(launched) == declared(layer)


@pytest.mark.triton_version
@pytest.mark.parametrize(
    ("target", "form", "dtype"),
    marked(
        pairwise(
            VALUE_TARGETS,
            ("fp8_block", "fp8_channel", "nvfp4", "mxfp4"),
            (BF16, FP16),
            quick=lambda target, form, dtype: (
                target in ("sm90", "gpu") and form in ("fp8_block", "nvfp4") and dtype == BF16
            ),
        ),
        simulated=[("sm90", "nvfp4", BF16)],
    ),
)
def test_the_narrow_tiles_of_a_few_tokens(device, form, dtype):
    """The first variant takes one route for each expert. Here they all go to one, over a tile."""
    weights = experts(form, 9, 160, 32, dtype=dtype)
    layer = moe(weights, device, top_k=1, dtype=dtype, activations="a16")
    check(layer, weights, torch.full((9, 1), 7, dtype=torch.int32), torch.rand(9, 1) + 0.1)


@pytest.mark.full
@pytest.mark.variants
@pytest.mark.parametrize("target", ["sm90", "sm120"])
@pytest.mark.parametrize("form", ["fp8_block", "nvfp4"])
def test_narrow_pipelines_reuse_their_buffers(device, form):
    skip_if_interpreting()
    weights = experts(form, 1, 768, 768)
    layer = moe(weights, device, top_k=1, activations="a16")
    assert "8-token tiles" in layer.selection.routes[0].method
    check(layer, weights, torch.zeros(1, 1, dtype=torch.int32), torch.ones(1, 1))


@pytest.mark.parametrize(("target", "recipe"), pipeline_cases(simulated=[]))
def test_pipelines_reuse_their_buffers(device, recipe):
    """Both products have whole tiles along K, and more steps than any variant has stages."""
    skip_if_interpreting()
    form, activations, _ = parse(recipe)
    weights = experts(form, 1, 768, 768)
    layer = moe(weights, device, top_k=2, activations=activations)
    for tokens in {route.min_tokens for route in layer.selection.routes}:
        ids = torch.zeros(tokens, 2, dtype=torch.int32)
        check(layer, weights, ids, torch.rand(tokens, 2) + 0.1)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize(("tokens", "sorts"), [(1, False), (32, False), (33, True)])
def test_few_routes_skip_the_sort(device, launched, tokens, sorts, dtype):
    weights = experts("fp8_block", 16, 64, 32)
    check(moe(weights, device, top_k=4), weights, *routing(tokens, 16, 4, dtype))
    assert launched[0].name.startswith("sort_routes") == sorts
    assert len(launched) == 3 + sorts


@pytest.mark.parametrize(
    ("tokens", "expert"),
    pairwise((1, 2, 3, 8, 9, 260), (0, 7), quick=lambda *case: case != (260, 0)),
)
def test_all_tokens_on_one_expert(device, tokens, expert):
    weights = experts("nvfp4", 8, 64, 32)
    ids = torch.full((tokens, 16), expert)
    check(moe(weights, device, top_k=16), weights, ids, torch.rand(tokens, 16))


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("activations", ["a16", "quantized"])
@pytest.mark.parametrize("repeats", [1, 22])
def test_ids_that_name_no_expert_add_nothing(device, form, activations, repeats):
    weights = experts(form, 2, 64, 32, calibrated=form == "nvfp4")
    layer = moe(weights, device, activations=activations)
    ids = torch.tensor([[0, -1], [-1, -1], [2, 2**32]], device=device).repeat(repeats, 1)
    scores = torch.where(ids == 0, 0.7, torch.nan)
    kept = ids.clone(), scores.clone()
    y = check(layer, weights, ids.cpu(), scores.cpu())
    assert y[0].any()
    assert not y[1:3].any()
    x = torch.ones(len(ids), 64, dtype=BF16, device=device)
    layer(x, ids, scores)
    torch.testing.assert_close((ids, scores), kept, rtol=0, atol=0, equal_nan=True)
    assert (x == 1).all()


@pytest.mark.parametrize("form", FORMATS[1:])
def test_an_all_zero_expert(device, form):
    dense = torch.randn(3, 2, 64, 64) / 8
    dense[:, 1] = 0
    weights = [gp.quantize(part, form) for part in dense]
    layer = moe(weights, device, activations="quantized")
    assert not check(layer, weights, torch.tensor([[0, 1], [1, 1]]), torch.ones(2, 2))[1].any()


def test_fp8_experts_with_a_scale_per_row(device):
    gate, up, down = experts("fp8_block", 2, 64, 48)
    weights = [gp.QuantizedWeight.cat([gate, up]), gp.QuantizedWeight.cat([up, gate])]
    weights.append(experts("fp8_block", 2, 64, 96)[2])
    assert weights[0].row_scales
    assert not down.row_scales
    for tokens in (3, 40):
        check(moe(weights, device), weights, *routing(tokens, 2, 2))


def test_strided_inputs_and_repeat_runs_give_the_same_bits(device):
    layer = moe(experts("fp8_block", 4, 64, 32), device)
    x, ids, scores = (t.to(device) for t in (uneven(90, 64, dtype=BF16), *routing(90, 4, 2)))
    expected = layer(x, ids, scores)
    views = [torch.cat([t[:, :1], t], 1)[:, 1:] for t in (x, ids.long(), scores)]
    for _ in range(2 if device.type == "cpu" else 200):
        assert torch.equal(layer(*views), expected)
    assert layer(x[:0], ids[:0], scores[:0]).shape == (0, 64)


@pytest.mark.parametrize(
    ("target", "act_fn", "recipe"),
    marked(
        pairwise(VALUE_TARGETS, ACT_FNS, ("mxfp4/auto", "fp8_block/auto"), quick=on_default_target),
        # The epilogue is the same for every format. gpt-oss has this activation in MXFP4.
        variants=lambda _, act_fn, recipe: (act_fn == "swigluoai") == (recipe == "mxfp4/auto"),
    ),
)
def test_activations_and_biases(device, act_fn, recipe):
    weights = experts(parse(recipe)[0], 3, 96, 160)
    options = {"act_fn": act_fn, "swiglu_limit": 1.5}
    for role, w in zip(("gate", "up", "down"), weights, strict=True):
        options[f"{role}_bias"] = torch.randn(w.shape[:2]).bfloat16()
    if act_fn == "relu2":
        weights[0] = options["gate_bias"] = None
    for tokens in 3, 70:
        check(moe(weights, device, **options), weights, *routing(tokens, 3, 2), **options)


@pytest.mark.parametrize("act_fn", ["gelu", "gelu_tanh"])
def test_the_two_gelus_are_told_apart(device, act_fn):
    identity = torch.eye(64, dtype=torch.float16)[None]
    layer = moe(
        [None, *(gp.quantize(identity, "bf16"),) * 2], device, 1, act_fn=act_fn, dtype=torch.float16
    )
    x, route = torch.linspace(-4, -2, 64).half()[None], torch.zeros(1, 1, device=device)
    expected = F.gelu(x.float(), approximate="tanh" if act_fn == "gelu_tanh" else "none")
    assert_rows_close(layer(x.to(device), route.int(), route + 1), expected, 2e-3)


@pytest.mark.parametrize(
    ("form", "activations", "tokens"), pairwise(FORMATS, ("a16", "quantized"), (1, 40))
)
def test_float16_need_hold_only_the_result(device, form, activations, tokens):
    """The activation is 512 * 512. The routes give 81920 and -77824, which float16 cannot hold."""
    identity = torch.eye(64, dtype=FP16)[None]
    weights = [gp.quantize(identity * size, form) for size in (512, 512, 1 / 64)]
    x, ids = torch.ones(tokens, 64, dtype=FP16), torch.zeros(tokens, 2, dtype=torch.int32)
    scores = torch.tensor([20.0, -19.0]).repeat(tokens, 1)
    expected = torch.full((tokens, 64), 4096.0)
    for backend in "triton", "torch":
        options = {"top_k": 2, "dtype": FP16, "activations": activations, "backend": backend}
        layer = gp.MoE(*(w.to(device) for w in weights), **options)
        assert_rows_close(layer(x.to(device), ids.to(device), scores.to(device)), expected)
    quantized = activations == "quantized" and form != "bf16"
    assert_rows_close(reference(x, *weights, ids, scores, quantized=quantized), expected)


@pytest.mark.parametrize(
    "size", [2.0**-12, 1.0, pytest.param(2.0**12, marks=pytest.mark.simulated)]
)
def test_float16_experts_keep_their_precision_at_any_size(device, size):
    gate, up, down = (w.dequantize() for w in experts("bf16", 2, 64, 1100, dtype=FP16))
    dense = gate, up * size, down / size**0.5
    weights = [gp.quantize(part.half(), "bf16") for part in dense]
    x, (ids, scores) = uneven(3, 64, dtype=FP16), routing(3, 2, 2)
    y = moe(weights, device, dtype=FP16)(x.to(device), ids.to(device), scores.to(device))
    assert_rows_close(y, reference(x, *weights, ids, scores), 1e-3)


@pytest.mark.parametrize(
    ("target", "tokens"),
    marked(
        pairwise(VALUE_TARGETS, (3, 70), quick=on_default_target),
        variants=lambda _, tokens: tokens == 3,
        simulated=[("sm120", 3)],
    ),
)
def test_ranks_with_expert_maps_add_up_to_the_whole(device, tokens):
    weights = experts("fp8_tensor", 5, 64, 32)
    x, (ids, scores) = uneven(tokens, 64, dtype=BF16), routing(tokens, 5, 2, torch.int64)
    ids[0] = torch.tensor([5, 2**32])
    total = 0
    for held, expert_map in ([4, 0], [1, -1, -1, -1, 0]), ([1, 2, 3], [-1, 0, 1, 2, -1]):
        local = [w[torch.tensor(held)] for w in weights]
        layer = moe(local, device, expert_map=expert_map, activations="a16")
        total += layer(*(tensor.to(device) for tensor in (x, ids, scores))).float()
    assert_rows_close(total, reference(x, *weights, ids, scores))
