"""INT4 weights on the kernels: in `Linear`, in `MoE` and in the fused block."""

import json
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from safetensors import safe_open

import glowplug as gp
from glowplug.backends.triton.gemm import TritonGemm
from glowplug.backends.triton.tables import Variant
from tests.backends.triton.cases import VALUE_TARGETS, declared, marked, skip_if_interpreting
from tests.backends.triton.int4_weights import KINDS, Kind, int4_experts, int4_weight
from tests.decoder import support as blocks
from tests.invariance import assert_same_bits, exact_tiles  # noqa: F401
from tests.support import (
    BF16,
    FP16,
    SHARED,
    assert_rows_close,
    edge_counts,
    needs_shared,
    pairwise,
    routing,
    uneven,
)

pytestmark = pytest.mark.kernel

FULL = pytest.mark.full
layouts = pytest.mark.parametrize("target", ["sm90", "sm120"])


def cases(quick, simulated):
    """Every target, kind and dtype. Only the cases in `quick` run without `--full`."""
    quick = [*quick, *(("gpu", *rest) for _, *rest in quick)]
    every = pairwise(VALUE_TARGETS, KINDS, (BF16, FP16), quick=lambda *case: case in quick)
    return marked(every, variants=lambda _, kind, __: kind == "g128-zeros", simulated=simulated)


def linear(weight, device, bias=None, **options):
    bias = None if bias is None else bias.to(device)
    return gp.Linear(weight.to(device), bias, backend="triton", **options)


def moe(weights, device, **options):
    return gp.MoE(*(each and each.to(device) for each in weights), backend="triton", **options)


def check_moe(layer, dense, ids, scores, activate=lambda gate, up: F.silu(gate) * up):
    gate, up, down = dense
    x = uneven(len(ids), up.shape[-1], dtype=layer.dtype)
    hidden = activate(x.float() @ gate.mT, x.float() @ up.mT)
    by_expert = hidden @ down.mT
    routed = by_expert[ids.clamp_min(0).long(), torch.arange(len(ids))[:, None]]
    expected = (routed * (scores * (ids >= 0))[..., None]).sum(1)
    assert_rows_close(layer(*(each.to(layer.device) for each in (x, ids, scores))), expected)


@pytest.mark.triton_version
@pytest.mark.parametrize(
    ("target", "kind", "dtype"),
    cases(
        quick=[
            ("sm90", "g128-zeros", BF16),
            ("sm90", "g64-act-order", FP16),
            ("sm120", "g32-zeros", BF16),
            ("sm120", "rows-zeros", FP16),
        ],
        simulated=[("sm90", "g32-zeros-act-order", BF16)],
    ),
)
def test_every_variant_of_linear(device, launched, kind, dtype):
    # Only the second layer's K is whole steps, and long enough to split.
    for n, k, every_edge in (200, 224, True), (24, 1280, False):
        weight, dense = int4_weight(KINDS[kind], n, k)
        bias = torch.randn(n).to(dtype)
        layer = linear(weight, device, bias, dtype=dtype)
        splitting = [each.min_tokens for each in layer.selection.routes if "split-K" in each.method]
        for tokens in edge_counts(layer) if every_edge else splitting[:1]:
            x = uneven(tokens, k, dtype=dtype)
            assert_rows_close(layer(x.to(device)), x.float() @ dense.T + bias)
        if every_edge:
            assert set(launched) == declared(layer)
    assert launched[-1].kernel.name == "sum_splits"


@pytest.mark.triton_version
@pytest.mark.parametrize(
    ("target", "kind", "dtype"),
    cases(
        quick=[("sm90", "g128-zeros", FP16), ("sm120", "g32-zeros-act-order", BF16)],
        simulated=[],
    ),
)
def test_every_variant_of_moe(device, launched, kind, dtype):
    weights, dense = int4_experts(KINDS[kind], 2, 160, 160)
    layer = moe(weights, device, top_k=6, dtype=dtype)
    for tokens in {route.min_tokens for route in layer.selection.routes}:
        check_moe(layer, dense, *routing(tokens + (tokens == 1), 2, 6))
    assert set(launched) == declared(layer)


@pytest.mark.parametrize(
    ("target", "kind", "dtype"), cases(quick=[("sm120", "g64-act-order", BF16)], simulated=[])
)
def test_the_narrow_tiles_of_a_few_routes(device, kind, dtype):
    weights, dense = int4_experts(KINDS[kind], 9, 160, 32)
    layer = moe(weights, device, top_k=1, dtype=dtype)
    check_moe(layer, dense, torch.full((9, 1), 7), torch.rand(9, 1) + 0.1)


def test_ungated_experts_with_act_order(device):
    (_, *weights), dense = int4_experts(KINDS["g64-act-order"], 3, 128, 96)
    layer = moe([None, *weights], device, top_k=2, act_fn="relu2")
    check_moe(layer, dense, *routing(5, 3, 2), activate=lambda _, up: up.relu() ** 2)


def test_clamped_silu(device):
    weights, dense = int4_experts(Kind(), 3, 128, 128)
    layer = moe(weights, device, top_k=2, act_fn="clamped_silu", swiglu_limit=0.25)

    def clamped(gate, up):
        return F.silu(gate.clamp(max=0.25)) * up.clamp(-0.25, 0.25)

    check_moe(layer, dense, *routing(5, 3, 2), activate=clamped)


@FULL
@pytest.mark.variants
@pytest.mark.parametrize("target", VALUE_TARGETS)
@pytest.mark.parametrize("kind", ["g128-zeros", "g32-zeros-act-order"])
def test_pipelines_reuse_their_buffers(device, kind):
    """K is whole steps, as in most models, and has more of them than any variant has stages."""
    skip_if_interpreting()
    # So many column tiles fill a small GPU, and K is not split.
    weight, dense = int4_weight(KINDS[kind], 1088, 896)
    layer = linear(weight, device)
    for route in layer.selection.routes:
        x = uneven(route.min_tokens, 896, dtype=BF16)
        assert_rows_close(layer(x.to(device)), x.float() @ dense.T)
    weights, dense = int4_experts(KINDS[kind], 1, 768, 768)
    layer = moe(weights, device, top_k=1)
    for tokens in {route.min_tokens for route in layer.selection.routes}:
        check_moe(layer, dense, torch.zeros(tokens, 1).int(), torch.rand(tokens, 1) + 0.1)


@pytest.mark.simulated
@pytest.mark.parametrize("target", ["sm90"])
def test_a_tuned_tile_that_is_too_narrow_for_wgmma_and_takes_long_steps(device):
    weight, dense = int4_weight(KINDS["g32-zeros"], 72, 1024)
    layer = linear(weight, device)
    usual = layer.get_plan()
    variant = Variant(16, 32, warps=2, stages=2, block_k=256, swap=True, split_k=True)
    plan = TritonGemm(usual.spec, usual.runtime, replace(usual.table, by_tokens=(variant,)))
    x = uneven(3, 1024, dtype=BF16)
    assert_rows_close(plan.run(dict(layer.named_buffers()), x.to(device)), x.float() @ dense.T)


@layouts
@pytest.mark.triton_version
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_a_weight_is_its_exact_value_rounded_once(device, dtype):
    """Scales have the activations' dtype, as in most files. In float16, many are subnormal."""
    scales = (2 ** (-24 * torch.rand(128, 4))).to(dtype).float()
    scales[0], scales[1, 0] = 0, 0
    weight, dense = int4_weight(KINDS["g32-zeros"], 128, 128, scales=scales)
    y = linear(weight, device, dtype=dtype)(torch.eye(128, dtype=dtype, device=device))
    assert torch.equal(y.cpu(), dense.T.to(dtype))


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_scales_below_the_range_of_float16_keep_their_digits(device, dtype):
    scales = 2 ** (-27 - 4 * torch.rand(64, 2))
    weight, dense = int4_weight(KINDS["g128-zeros"], 64, 256, scales=scales)
    x = (uneven(3, 256) * 2**11).to(dtype)
    assert_rows_close(linear(weight, device, dtype=dtype)(x.to(device)), x.float() @ dense.T)


@needs_shared
@pytest.mark.parametrize(("target", "dtype"), [("sm90", BF16), ("sm120", FP16)])
@pytest.mark.parametrize("path", sorted(SHARED.glob("more/golden/*int4*")), ids=lambda p: p.stem)
def test_the_files_of_other_libraries(device, path, dtype):
    with safe_open(path, "pt") as file:
        notes, names = file.metadata(), file.keys()
        tensors = {name: file.get_tensor(name) for name in names}
    config = json.loads(notes["quantization_config"])
    weight = gp.QuantizedWeight.from_checkpoint(tensors, notes["prefix"], config)
    x = torch.randn(3, weight.shape[1]).to(dtype)
    y = linear(weight, device, dtype=dtype)(x.to(device))
    assert_rows_close(y, x.float() @ tensors["dequantized"].T)


@pytest.mark.slow
@pytest.mark.usefixtures("exact_tiles")
@pytest.mark.parametrize("target", ["sm90", pytest.param("sm120", marks=FULL)])
@pytest.mark.parametrize("kind", [pytest.param("g128", marks=FULL), "g32-zeros-act-order"])
def test_batch_invariance(device, kind):
    weight, _ = int4_weight(KINDS[kind], 72, 1024)
    weights, _ = int4_experts(KINDS[kind], 2, 256, 128)
    for layer in (
        linear(weight, device, batch_invariant=True),
        moe(weights, device, top_k=3, batch_invariant=True),
    ):
        counts = [route.min_tokens for route in layer.selection.routes]
        tokens = counts[-1] + 1
        inputs = [uneven(tokens, 1024, dtype=BF16)]
        if isinstance(layer, gp.MoE):
            inputs = [uneven(tokens, 256, dtype=BF16), *routing(tokens, 2, 3)]
        whole = layer(*(each.to(device) for each in inputs))
        for count in counts[:-1]:
            part = layer(*(each[-count:].to(device) for each in inputs))
            assert_same_bits(part, whole[-count:])


DENSE = blocks.Design(format="int4")
# Each design and kind, with the kernels of a decode step's products, in order.
BLOCKS = {
    "dense": (DENSE, "g128-zeros", "joined_gemm gemm gated_gemm gemm"),
    "act-order": (
        replace(DENSE, dtype=FP16),
        "g64-act-order",
        "permute_columns joined_gemm permute_columns gemm "
        "permute_columns joined_gemm permute_columns gemm",
    ),
    "act-order, joined layers": (
        replace(DENSE, joined=True, bias=True),
        "g32-zeros-act-order",
        "permute_columns gemm permute_columns gemm permute_columns gated_gemm permute_columns gemm",
    ),
    "experts": (
        replace(DENSE, experts=4, width=128),
        "rows-zeros",
        "joined_gemm gemm expert_gemm expert_gemm",
    ),
    "act-order experts": (
        replace(DENSE, experts=4, width=128),
        "g64-act-order",
        "permute_columns joined_gemm permute_columns gemm "
        "permute_columns expert_gemm permute_columns expert_gemm",
    ),
}


@pytest.mark.parametrize("target", ["sm90", pytest.param("sm120", marks=FULL)])
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name in ("dense", "act-order") else FULL) for name in BLOCKS],
)
@pytest.mark.slow
def test_the_fused_block(device, launched, monkeypatch, name):
    design, kind, kernels = BLOCKS[name]
    kind = KINDS[kind]
    monkeypatch.setattr(blocks, "weight", lambda _, *shape, **__: int4_weight(kind, *shape)[0])
    monkeypatch.setattr(blocks, "experts", lambda _, *sizes, **__: int4_experts(kind, *sizes)[0])
    block = blocks.make_block(design, "triton", device)
    assert block.why_unfused() is None
    steps = [(35, 3), (1, 1)]
    sequences = blocks.random_sequences(design, steps)
    results = blocks.run_in_steps(design, [block], None, sequences, steps)
    for x, result in zip(sequences, results, strict=True):
        assert_rows_close(result - x, blocks.oracle(design, [block], None, x) - x, 3e-2)
    names = [binary.kernel.name for binary in launched]
    products = [name for name in names if "gemm" in name or name == "permute_columns"]
    assert " ".join(products).endswith(kernels)
    assert "sum_splits" not in names
