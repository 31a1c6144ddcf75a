"""What Triton's plans offer to tuning at warmup, and how they follow its choices."""

import random
from dataclasses import replace
from itertools import pairwise

import pytest

import glowplug as gp
from glowplug.backends.base import Refusal
from glowplug.backends.choices import Subject
from glowplug.backends.triton.block.joined import JoinedProduct
from glowplug.backends.triton.block.products import gated_product_for, product_for
from glowplug.ops.limits import Limits
from glowplug.selection import select_on, use_choices
from tests.backends.triton.test_block_product_plans import LLAMA_QKV, Recorder

LIMITS = Limits(max_tokens=3000)
GEMM = gp.GemmSpec(1024, 4096, format="nvfp4")
MX_GEMM = gp.GemmSpec(1024, 4096, format="mxfp8")
MOE = gp.MoeSpec(128, 2048, 768, 8, format="fp8_block")
ATTENTION = gp.AttentionSpec(32, 8, 128)


def variant_in_use(plan, tokens):
    return next(
        span.variant
        for span, last in zip(plan.spans, plan.last_tokens, strict=True)
        if tokens <= last
    )


def is_quantized(plan, tokens):
    route = [route for route in plan.routes if route.min_tokens <= tokens][-1]
    return route.activations == "quantized"


def with_setting(choice, **changes):
    return replace(choice, settings=tuple(sorted((dict(choice.settings) | changes).items())))


@pytest.mark.parametrize("target", ["sm90", "sm120"])
@pytest.mark.parametrize("spec", [GEMM, MOE], ids=str)
def test_contests_cover_the_limits_and_describe_the_default(target, spec):
    plan = Recorder(target).plan(spec)
    contests = plan.contests(LIMITS)
    defaults = [contest.default for contest in contests]
    assert defaults[0].first == 1
    assert defaults[-1].first <= LIMITS.tokens <= defaults[-1].last
    assert all(before.last + 1 == after.first for before, after in pairwise(defaults))
    for contest in contests:
        first, last = contest.default.first, contest.default.last
        assert all(first <= size.tokens <= min(last, LIMITS.tokens) for size in contest.sizes)
        assert contest.quantized == is_quantized(plan, first) == is_quantized(plan, last)
    # Winners are kept, so a later warmup with other limits must find the same ranges.
    assert [each.default for each in plan.contests(Limits(100000))][: len(defaults)] == defaults
    same = plan.with_choices(defaults)
    assert same.routes == plan.routes
    assert set(same.binaries(LIMITS)) == set(plan.binaries(LIMITS))


@pytest.mark.parametrize("spec", [GEMM, MOE], ids=str)
def test_choices_change_their_own_ranges_and_nothing_else(spec):
    generator = random.Random(0)
    plan = Recorder().plan(spec)
    defaults = [contest.default for contest in plan.contests(LIMITS)]
    for _ in range(3):
        chosen = {
            default: generator.choice(plan.challengers(default))
            for default in generator.sample(defaults, 3)
        }
        tuned = plan.with_choices(list(chosen.values()))
        assert tuned.layout == plan.layout
        for default in defaults:
            settings = dict(chosen.get(default, default).settings)
            for tokens in default.first, default.last:
                variant = variant_in_use(tuned, tokens)
                for key, value in settings.items():
                    owner = variant.down if key.startswith("down.") else variant
                    assert getattr(owner, key.removeprefix("down.")) == value
                assert is_quantized(tuned, tokens) == is_quantized(plan, tokens)


def test_attention_has_a_contest_for_each_phase():
    plan = Recorder().plan(ATTENTION)
    decode, prefill = (contest.default for contest in plan.contests(LIMITS))
    assert (decode.phase, prefill.phase) == ("decode", "prefill")
    assert [each.default for each in plan.contests(Limits(max_tokens=1))] == [decode]
    assert plan.with_choices([decode, prefill]).binaries(LIMITS) == plan.binaries(LIMITS)
    tuned = plan.with_choices([with_setting(decode, warps=8)])
    assert (plan.decode_binary.warps, tuned.decode_binary.warps) == (4, 8)
    for default in decode, prefill:
        challengers = plan.challengers(default)
        assert challengers
        assert default not in challengers


@pytest.mark.parametrize(
    ("spec", "spoil", "message"),
    [
        (GEMM, lambda choice: with_setting(choice, block_n=48), "block_n must be one of"),
        (GEMM, lambda choice: with_setting(choice, colour=1), "no key 'colour'"),
        (GEMM, lambda choice: replace(choice, settings=()), "must be one of"),
        (GEMM, lambda choice: replace(choice, kernel="vendor"), "cannot hand gemm to 'vendor'"),
        (MX_GEMM, lambda choice: with_setting(choice, block_k=64), "block_k of at least 128"),
        (MOE, lambda choice: with_setting(choice, **{"down.block_m": 128}), "block_"),
        (ATTENTION, lambda choice: replace(choice, phase="later"), "no phase 'later'"),
    ],
)
def test_a_choice_that_does_not_fit_is_refused_and_ignored(spec, spoil, message):
    runtime = Recorder()
    default = runtime.plan(spec)
    choice = spoil(default.contests(LIMITS)[0].default)
    with pytest.raises(Refusal, match=message):
        default.with_choices([choice])
    use_choices(runtime, {Subject.of(spec, "triton", pinned=True): (choice,)})
    with pytest.warns(RuntimeWarning, match="are ignored"):
        selection = select_on(spec, runtime, "triton")
    assert selection.measured == ()
    assert selection.routes == default.routes


def tune_decode(runtime, spec, **changes):
    selection = select_on(spec, runtime, "triton")
    choice = with_setting(selection.plan.contests(LIMITS)[0].default, **changes)
    assert use_choices(runtime, {selection.subject: (choice,)})
    assert not use_choices(runtime, {selection.subject: (choice,)})
    assert select_on(spec, runtime, "triton").measured == (choice,)


def test_layers_with_different_choices_are_still_joined_and_follow_the_joined_spec():
    runtime = Recorder()
    plans, buffers = runtime.layers(LLAMA_QKV)
    (joined_spec,) = product_for(plans, runtime).joined_specs
    assert joined_spec.n == sum(LLAMA_QKV)
    tune_decode(runtime, plans[0].spec, stages=2)
    tune_decode(runtime, joined_spec, stages=6)

    tuned = [runtime.plan(plan.spec) for plan in plans]
    product = product_for(tuned, runtime)
    assert isinstance(product, JoinedProduct)
    runtime.run(product, buffers, tokens=1)
    assert runtime.launches[0][0].stages == 6
    runtime.run(product_for(tuned[:1], runtime), buffers[:1], tokens=1)
    assert runtime.launches[0][0].stages == 2


def test_a_tall_tile_for_gate_alone_leaves_the_gated_product_in_place():
    runtime = Recorder()
    spec = gp.GemmSpec(14336, 4096, format="nvfp4")
    tune_decode(runtime, spec, block_m=64)
    assert gated_product_for([runtime.plan(spec)] * 2, "silu", runtime).covers(1)


def test_a_choice_for_one_device_reaches_no_other():
    tuned, other = Recorder(), Recorder()
    tune_decode(tuned, GEMM, stages=2)
    assert select_on(GEMM, other, "triton").measured == ()


def test_a_default_that_is_tall_for_its_range_still_has_challengers():
    plan = Recorder("sm100").plan(replace(GEMM, activations="quantized"))
    default = plan.contests(LIMITS)[0].default
    assert dict(default.settings)["block_m"] > 4 * default.last
    assert plan.challengers(default)
