"""A GEMM plan that hands ranges of token counts to other kernels, alone and in a fused block."""

import random

import pytest

import glowplug as gp
from glowplug.backends.base import Refusal
from glowplug.backends.choices import Choice
from glowplug.backends.triton.block.joined import JoinedProduct
from glowplug.backends.triton.block.products import gated_product_for, product_for
from glowplug.backends.triton.block.separate import SeparateProduct
from glowplug.backends.triton.gemm import TritonGemm
from glowplug.backends.vendor.gemm import VendorGemm
from glowplug.ops.limits import Limits
from glowplug.selection import select_on
from tests.backends.triton.test_block_product_plans import LLAMA_GATE_UP, LLAMA_QKV, Recorder

NVFP4 = gp.GemmSpec(4096, 4096, format="nvfp4", calibrated=True)
LIMITS = Limits(max_tokens=2000)


def uses_vendor(selection, tokens):
    return "scaled_mm" in selection.route_for(tokens).method


@pytest.mark.parametrize(
    ("target", "form", "expected"),
    [
        ("sm120", "nvfp4", True),
        ("sm90", "fp8_channel", True),
        ("sm120", "fp8_channel", False),
        ("sm120", "fp8_block", False),
        ("sm120", "mxfp4", False),
        ("sm90", "fp8_block", True),
        ("sm90", "nvfp4", False),
    ],
)
def test_prefill_goes_to_the_vendor_where_it_is_expected_to_win(target, form, expected):
    spec = gp.GemmSpec(4096, 4096, format=form, calibrated=form == "nvfp4")
    selection = gp.select(spec, target)
    assert selection.backend == "triton"
    assert uses_vendor(selection, 4096) == expected
    assert not uses_vendor(selection, 64)
    pinned = gp.select(spec, target, "triton")
    assert not uses_vendor(pinned, 4096)
    assert pinned.plan.layout == selection.plan.layout


def test_a_narrow_layer_needs_more_tokens_to_go_to_the_vendor():
    narrow = gp.select(gp.GemmSpec(1024, 4096, format="nvfp4", calibrated=True), "sm120")
    assert uses_vendor(gp.select(NVFP4, "sm120"), 512)
    assert not uses_vendor(narrow, 2047)
    assert uses_vendor(narrow, 2048)


def test_a_refusal_of_the_vendor_route_keeps_its_reason(monkeypatch):
    ragged = gp.select(gp.GemmSpec(4096, 4000, format="fp8_channel"), "sm120")
    assert any("it is 4000" in note for note in ragged.notes)
    assert uses_vendor(gp.select(NVFP4, "sm120"), 4096)
    monkeypatch.setenv("GLOWPLUG_VENDOR", "0")
    turned_off = gp.select(NVFP4, "sm120")
    assert not uses_vendor(turned_off, 4096)
    assert any("GLOWPLUG_VENDOR" in note for note in turned_off.notes)


def test_each_kernel_challenges_the_other_where_activations_are_quantized():
    plan = Recorder().plan(NVFP4, "auto")
    contests = plan.contests(LIMITS)
    assert {contest.default.kernel for contest in contests} == {"triton", "vendor"}
    for contest in contests:
        first_challenger = plan.challengers(contest.default)[0]
        kernels = {contest.default.kernel, first_challenger.kernel}
        assert kernels == ({"triton", "vendor"} if contest.quantized else {"triton"})
    for choice in Choice(1, 8, "vendor"), Choice(65, 128, "nobody"):
        with pytest.raises(Refusal, match="cannot run"):
            plan.with_choices([choice])


def test_any_choices_give_each_token_count_its_kernel_and_one_route():
    generator = random.Random(0)
    plan = Recorder().plan(NVFP4, "auto")
    contests = plan.contests(LIMITS)
    options = [[each.default, plan.challengers(each.default)[0]] for each in contests]
    for _ in range(10):
        choices = [generator.choice(pair) for pair in options]
        tuned = plan.with_choices(choices)
        for choice in choices:
            for tokens in choice.first, choice.last:
                is_vendor = choice.kernel == "vendor"
                assert type(tuned.plan_at(tokens)) is (VendorGemm if is_vendor else TritonGemm)
                (route,) = (
                    route
                    for route in tuned.routes
                    if route.min_tokens <= tokens <= (route.max_tokens or tokens)
                )
                assert ("scaled_mm" in route.method) == is_vendor


def test_the_unit_checks_only_the_vendors_own_ranges():
    plan = Recorder().plan(NVFP4, "auto").with_choices([Choice(65, 128, "vendor")])
    route = plan.plan_at(100)
    assert not route.takes(100)
    plan.warmup_unit(LIMITS).compile.try_out()
    taken = [tokens for tokens in (64, 65, 128, 129, 2000, 3000) if route.takes(tokens)]
    assert taken == [65, 128, 2000]


def test_a_block_joins_layers_in_decode_and_leaves_prefill_to_the_vendor():
    runtime = Recorder()

    def plans(widths):
        specs = [gp.GemmSpec(n, 4096, format="nvfp4", calibrated=True) for n in widths]
        return [select_on(spec, runtime, "auto").plan for spec in specs]

    qkv = product_for(plans(LLAMA_QKV), runtime)
    assert type(qkv.at(1)) is type(qkv.at(256)) is JoinedProduct
    assert type(qkv.at(512)) is type(qkv.at(4096)) is SeparateProduct
    assert qkv.notes == ()
    assert [spec.n for spec in qkv.joined_specs] == [sum(LLAMA_QKV)]
    # Both kernels read one form of operand, so the norm before them needs no further binary.
    assert qkv.activations_at(4096) is qkv.activations_at(256)
    assert gated_product_for(plans(LLAMA_GATE_UP), "silu", runtime).covers(1)


def test_a_small_win_of_the_vendor_does_not_part_a_joined_product():
    runtime = Recorder()
    plan = runtime.plan(NVFP4, "auto").with_choices([Choice(65, 128, "vendor")])
    assert type(product_for([plan, plan], runtime).at(100)) is JoinedProduct
    assert type(product_for([plan], runtime).at(100)) is SeparateProduct
