"""Which attention calls go to b12x, and how tuning moves them. None of this needs b12x."""

import random
from dataclasses import replace
from itertools import combinations

import pytest

import glowplug as gp
from glowplug._util.checks import MAX_COUNT
from glowplug.backends import b12x
from glowplug.backends.b12x.attention_details.buckets import is_decode
from glowplug.backends.base import Refusal
from glowplug.backends.choices import Choice
from glowplug.jit.runtime import offline_runtime
from glowplug.ops.limits import Limits

LLAMA = gp.AttentionSpec(32, 8, 128)


def plan_for(spec=LLAMA, card="rtx5090"):
    return b12x.adapter(spec, offline_runtime(gp.Target.parse(card)))


def bucket_sizes(plan, limits=None):
    """Return the decode buckets' sequences, and the extend buckets' tokens."""
    buckets = plan.buckets(limits or Limits())
    decode = [bucket.seqs for bucket in buckets if is_decode(bucket)]
    return decode, sorted({bucket.tokens for bucket in buckets if not is_decode(bucket)})


def test_auto_builds_only_the_buckets_that_it_uses():
    assert bucket_sizes(plan_for()) == ([1, 2, 4, 8, 16], [2048, 8192])
    assert bucket_sizes(plan_for(card="dgx-spark")) == ([1, 2, 4], [2048, 8192])
    every_size = [1, 2, 4, 8, 16, 32, 64, 128, 256], [128, 512, 2048, 8192]
    assert bucket_sizes(plan_for().pin()) == every_size


def test_a_plan_with_no_bucket_builds_only_tritons_binaries():
    spec, limits = gp.AttentionSpec(6, 2, 192), Limits(max_tokens=512)
    plan = plan_for(spec)
    load = plan.warmup_unit(limits).compile
    assert load.jobs == ()
    assert set(load.binaries) == set(plan.triton_plan.binaries(limits))
    assert load.scratch_bytes == plan.triton_plan.scratch_bytes(limits)
    assert plan.routes[0].method == "decode on Triton"


def test_routes_and_notes_say_what_runs_where():
    plan = plan_for()
    assert [str(route) for route in plan.routes] == [
        "1-1: a16, decode on b12x in a CUDA graph of 1-16 sequences, otherwise on Triton",
        "2-8: a16, Triton's decode, keys split across SMs",
        "9+: a16, prefill on b12x in a batch of 513+ tokens, otherwise on Triton",
    ]
    assert "outside a CUDA graph" in plan.notes[0]
    assert "for more than 16 sequences" in plan.notes[1]
    assert "Triton" not in str(plan.pin().routes + plan.pin().notes)


def test_choices_move_buckets_and_leave_the_first_plan_alone():
    plan = plan_for()
    tuned = plan.with_choices(
        [
            Choice(2, 2, "triton", phase="decode"),
            Choice(17, 32, "b12x", phase="decode"),
            Choice(129, 512, "b12x", phase="prefill"),
            Choice(2049, 8192, "triton", phase="prefill"),
        ]
    )
    assert bucket_sizes(tuned) == ([1, 4, 8, 16, 32], [512, 2048])
    assert "of 1 or 3-32 sequences" in tuned.routes[0].method
    assert "of 129-2048 or 8193+ tokens" in tuned.routes[-1].method
    assert bucket_sizes(plan) == ([1, 2, 4, 8, 16], [2048, 8192])
    assert tuned.warmup_unit(Limits()).key != plan.warmup_unit(Limits()).key


@pytest.mark.parametrize("seed", range(8))
def test_contests_are_timed_on_calls_of_their_own_buckets(seed):
    draw = random.Random(seed).randint
    limits = Limits(draw(1, 9000), (), draw(1, 300), draw(1, 2 ** draw(5, 15)))
    plan = plan_for()
    contests = plan.contests(limits)
    for one, other in combinations([contest.default for contest in contests], 2):
        assert one.phase != other.phase or one.last < other.first

    for contest in contests:
        default = contest.default
        (size,) = contest.sizes
        assert size.seqs <= limits.max_seqs
        assert size.tokens <= size.context <= limits.max_seq_len
        assert default.first <= size.total_tokens <= min(default.last, limits.tokens)
        assert (size.tokens == 1) == default.phase.startswith("decode")
        assert plan.with_choices([default]).buckets(limits) == plan.buckets(limits)
        if default.settings:
            continue
        (challenger,) = plan.challengers(default)
        assert {default.kernel, challenger.kernel} == {"b12x", "triton"}
        moved = set(plan.with_choices([challenger]).buckets(limits)) ^ set(plan.buckets(limits))
        assert {bucket.tokens for bucket in moved} == {default.last}


def test_tritons_tiles_are_tuned_on_calls_that_triton_takes():
    plan, limits = plan_for(), Limits()
    tile_contests = [contest for contest in plan.contests(limits) if contest.default.settings]
    assert [str(contest.sizes[0]) for contest in tile_contests] == ["32x1@4096", "1x512@512"]
    for contest, phase in zip(tile_contests, ("decode", "prefill"), strict=True):
        challenger = plan.challengers(contest.default)[0]
        tritons_own = replace(challenger, phase=phase)
        expected = plan.triton_plan.with_choices([tritons_own]).binaries(limits)
        assert expected != plan.triton_plan.binaries(limits)
        for choice in challenger, tritons_own:
            tuned = plan.with_choices([choice])
            assert tuned.triton_plan.binaries(limits) == expected
            assert set(expected) <= set(tuned.warmup_unit(limits).compile.binaries)
            assert tuned.buckets(limits) == plan.buckets(limits)


@pytest.mark.parametrize(
    ("choice", "reason"),
    [
        (Choice(1, 1, "b12x"), "no phase ''"),
        (Choice(1, 1, "vendor", phase="decode"), "cannot hand attention to 'vendor'"),
        (Choice(1, 1, "b12x", (("warps", 4),), "decode"), "no settings"),
        (Choice(4, 8, "b12x", phase="decode"), "4-8 is no range"),
        (Choice(9, 4, "b12x", phase="decode"), "9-4 is no range"),
        (Choice(1, 256, "triton", phase="prefill"), "1-256 is no range"),
        (Choice(1, MAX_COUNT, "triton", (("warps", 3),), "decode"), "must be one of"),
    ],
)
def test_a_choice_that_does_not_fit_is_refused(choice, reason):
    with pytest.raises(Refusal, match=reason):
        plan_for().with_choices([choice])


def test_a_pinned_plan_has_nothing_to_choose():
    pinned = plan_for().pin()
    assert not pinned.contests(Limits())
    assert pinned.with_choices([Choice(1, 1, "b12x", phase="decode")]).triton_plan is None
    with pytest.raises(Refusal, match="pinned to b12x"):
        pinned.with_choices([Choice(1, 1, "triton", phase="decode")])
