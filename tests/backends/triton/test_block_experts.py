"""A fused block's experts, against torch's routing and the float32 reference of MoE."""

import pytest
import torch

import glowplug as gp
from glowplug.backends.triton.block.experts import BlockExperts
from glowplug.jit.runtime import offline_runtime, runtime_for
from glowplug.ops.block import BlockFeatures, Router
from glowplug.ops.limits import Limits
from glowplug.ops.moe import reference
from tests.backends.triton.cases import RECIPES, VALUE_TARGETS, marked, parse
from tests.support import BF16, FP16, assert_rows_close, experts, is_quantized, pairwise, uneven

HIDDEN, WIDTH, EXPERTS, TOP_K = 160, 64, 4, 3


def block_experts(plan, where, renormalize=True):
    runtime = (
        offline_runtime(gp.Target.parse(where)) if isinstance(where, str) else runtime_for(where)
    )
    return BlockExperts(plan, BlockFeatures(renormalize=renormalize), runtime)


def check(layer, weights, tokens, renormalize=True, expert_map=None):
    """Return the parts, after comparing their sum with the reference."""
    device, dtype = layer.device, layer.dtype
    launcher = block_experts(layer.selection.plan, device, renormalize)
    x = uneven(tokens, HIDDEN, dtype=dtype)
    # Each logit is one value of the row, so that no rounding decides between two experts.
    num_experts = EXPERTS if expert_map is None else len(expert_map)
    x[:, :num_experts] = torch.rand(tokens, num_experts).argsort() / 2
    router = Router(torch.eye(num_experts, HIDDEN, dtype=dtype, device=device), None)

    rows, buffers = x.to(device), dict(layer.named_buffers())
    activations = launcher.activations_at(tokens)
    assert activations in launcher.activations_within(Limits(tokens))
    scales = launcher.input_scales([buffers], tokens)
    operands = [activations.prepare(rows, scale) for scale in scales or [None]]
    parts = launcher.run(buffers, router, rows, operands)

    scores, ids = x[:, :num_experts].float().softmax(-1).topk(TOP_K)
    if renormalize:
        scores /= scores.sum(-1, keepdim=True)
    quantized = is_quantized(layer, tokens)
    expected = reference(x, *weights, ids, scores, quantized=quantized, expert_map=expert_map)
    total = parts.float().sum(0)
    assert_rows_close(total.flatten(), expected.flatten())
    assert_rows_close(total, expected, 0.15 if quantized else 1e-2)
    assert parts.dtype in (dtype, torch.float32)
    assert (len(parts) == 1) == bool(launcher.notes)
    return parts


def moe(weights, device, backend="triton", **options):
    return gp.MoE(*(each.to(device) for each in weights), top_k=TOP_K, backend=backend, **options)


QUICK_RECIPES = ("bf16/auto", "fp8_block/quantized", "nvfp4/calibrated", "mxfp4/auto")


@pytest.mark.kernel
@pytest.mark.triton_version
@pytest.mark.parametrize(
    ("target", "recipe", "dtype"),
    marked(
        pairwise(
            VALUE_TARGETS,
            RECIPES,
            (BF16, FP16),
            quick=lambda target, recipe, _: target in ("sm120", "gpu") and recipe in QUICK_RECIPES,
        ),
        variants=lambda *_: False,
    ),
)
def test_the_parts_add_up_to_the_reference(device, launched, recipe, dtype):
    form, activations, calibrated = parse(recipe)
    weights = experts(form, EXPERTS, HIDDEN, WIDTH, dtype=dtype, calibrated=calibrated)
    layer = moe(weights, device, dtype=dtype, activations=activations)
    routes = layer.selection.routes
    first_quantized = [route.min_tokens for route in routes if route.activations == "quantized"]
    is_summed = dtype == FP16 and form != "bf16"
    for tokens in {2, routes[1].min_tokens, *first_quantized[:1]}:
        launched.clear()
        parts = check(layer, weights, tokens)
        assert parts.shape == (1 if is_summed else TOP_K, tokens, HIDDEN)
        assert any(binary.kernel.name == "sum_routes" for binary in launched) == is_summed
        plan, limits = layer.selection.plan, Limits(tokens)
        declared = {*plan.binaries(limits), *block_experts(plan, device).binaries(limits)}
        assert set(launched) <= declared


@pytest.mark.kernel
def test_decode_takes_three_launches(device, launched):
    weights = experts("fp8_block", EXPERTS, HIDDEN, WIDTH)
    check(moe(weights, device), weights, 1, renormalize=False)
    names = [binary.kernel.name for binary in launched]
    assert names == ["route_tokens", "expert_gemm", "expert_gemm"]


@pytest.mark.kernel
def test_with_an_expert_map_the_routes_are_summed(device):
    weights = experts("nvfp4", EXPERTS, HIDDEN, WIDTH)
    expert_map = torch.tensor([2, -1, 0, 3, -1, 1], dtype=torch.int32)
    layer = moe(weights, device, expert_map=expert_map.to(device))
    assert len(check(layer, weights, 5, expert_map=expert_map)) == 1
    assert "another rank" in block_experts(layer.selection.plan, device).notes[0]


@pytest.mark.kernel
@pytest.mark.parametrize("activations", ["a16", "quantized"])
def test_another_back_end_runs_its_own_plan(device, launched, activations):
    weights = experts("nvfp4", EXPERTS, HIDDEN, WIDTH, calibrated=True)
    layer = moe(weights, device, backend="torch", activations=activations)
    assert len(check(layer, weights, 5)) == 1
    assert [binary.kernel.name for binary in launched] == ["route_tokens"]


def test_equal_forms_of_the_input_are_one_object():
    spec = gp.MoeSpec(128, 2048, 768, 8, format="nvfp4", calibrated=True)
    launcher = block_experts(gp.select(spec, "sm120", "triton").plan, "sm120")
    forms = launcher.activations_within(Limits(8192))
    assert [form.quantizer for form in forms] == [None, "nvfp4"]
    assert {launcher.activations_at(tokens) for tokens in range(1, 8193)} == set(forms)
    assert (launcher.input_spec.k, launcher.input_spec.calibrated) == (2048, True)
    assert len(launcher.binaries(Limits(8192))) == 1
