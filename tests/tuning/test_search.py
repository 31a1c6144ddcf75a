"""What the search finds, and in which order, on a made-up card with an injected clock."""

import itertools

import pytest

from tests.tuning.world import (
    COMPILE_SECONDS,
    DEFAULT_TILE,
    DEFAULTS,
    OTHER_SPEC,
    PLANTED,
    SPEC,
    VENDOR,
    World,
    name_of,
    planted,
)


def test_it_climbs_to_the_planted_winners(tmp_path):
    world = World(planted, noise=0.01)
    tuning = world.warm_up(tmp_path, tune=100).tuning
    assert world.kernels[SPEC] == PLANTED
    assert [(each.changed, each.measured_now) for each in tuning.choices] == [
        (True, True),
        (False, True),
        (True, True),
    ]
    speedups = [each.default_us / each.time_us for each in tuning.choices]
    assert speedups == pytest.approx([1.4, 1, 2], rel=0.03)
    assert (tuning.complete, tuning.dropped) == (True, [])
    # Tile 2 is no neighbour of the default, and nothing leads to tile 6.
    assert sorted(world.compiled) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("seed", range(5))
def test_the_default_stays_under_noise(tmp_path, seed):
    def speed(spec, kernel, tokens):
        return tokens * (1 if kernel == DEFAULT_TILE else 0.97)

    world = World(speed, noise=0.1, seed=seed)
    assert world.warm_up(tmp_path, tune=100).tuning.timed == 12
    assert world.kernels[SPEC] == DEFAULTS


@pytest.mark.parametrize(("share", "expected"), [(0.99, DEFAULTS), (0.97, [VENDOR] * 3)])
def test_a_gain_must_pass_the_floor_however_steady_it_is(tmp_path, share, expected):
    world = World(lambda spec, kernel, tokens: tokens * (share if kernel == VENDOR else 1))
    world.warm_up(tmp_path, tune=100)
    assert world.kernels[SPEC] == expected


def test_a_clock_rate_that_rises_after_the_defaults_makes_no_winner(tmp_path):
    world = World(lambda spec, kernel, tokens: tokens * (2 if len(world.timed) <= 6 else 1))
    world.warm_up(tmp_path, tune=100)
    assert world.kernels[SPEC] == DEFAULTS


def test_one_lucky_timing_makes_no_winner(tmp_path):
    vendor_timings = itertools.count()

    def speed(spec, kernel, tokens):
        is_lucky = kernel == VENDOR and next(vendor_timings) < 2
        return tokens * (0.5 if is_lucky else 1)

    world = World(speed)
    world.warm_up(tmp_path, tune=100)
    assert world.kernels[SPEC] == DEFAULTS


@pytest.mark.parametrize("budget", [0.03, 0.1, 0.25, 5, 21, 24])
def test_it_stops_within_its_budget(tmp_path, budget, monkeypatch):
    # So that compiling a tile takes as long as the search guesses before it has seen one.
    monkeypatch.setattr("tests.tuning.world.COMPILE_SECONDS", 20.0)
    world = World(planted)
    tuning = world.warm_up(tmp_path, [SPEC, OTHER_SPEC], tune=budget).tuning
    # The default's tile is built before the budget starts.
    assert world.now - 20 == pytest.approx(tuning.seconds)
    assert 0 < tuning.seconds <= budget
    assert len(world.compiled) == (2 if budget > 20 else 1)
    assert not tuning.complete


def test_it_learns_how_long_compiling_takes(tmp_path):
    world = World(planted)
    tuning = world.warm_up(tmp_path, tune=21).tuning
    assert tuning.complete
    assert 4 * COMPILE_SECONDS < tuning.seconds < 21


def test_every_contest_meets_the_other_kernel_before_any_climbing(tmp_path):
    world = World(planted)
    world.warm_up(tmp_path, [SPEC, OTHER_SPEC], tune=100)
    first_climb = next(i for i, call in enumerate(world.timed) if call[1] in (3, 5))
    met = {(spec, tokens) for spec, kernel, tokens in world.timed[:first_climb] if kernel == VENDOR}
    assert met == set(itertools.product([SPEC, OTHER_SPEC], [1, 8, 9, 64, 65, 128]))


def test_the_order_follows_the_share_of_a_step_that_could_be_saved(tmp_path):
    def speed(spec, kernel, tokens):
        """Large calls take the longest, but only `SPEC`'s decode is far from the roofline."""
        is_slow = spec == SPEC and tokens <= 8
        return spec.n * tokens * (4 if is_slow else 1)

    def first_challenged(layers, folder):
        world = World(speed)
        world.warm_up(tmp_path / folder, layers, tune=1)
        return next((spec, tokens) for spec, kernel, tokens in world.timed if kernel == VENDOR)

    assert first_challenged([OTHER_SPEC, SPEC], "equal") == (SPEC, 1)
    assert first_challenged([SPEC, *[OTHER_SPEC] * 100], "outnumbered")[0] == OTHER_SPEC


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("raises", "ZeroDivisionError: a bad tile"),
        ("runs out of memory", "OutOfMemoryError: CUDA out of memory"),
        ("does not compile", "does not compile: SyntaxError: no such tile"),
        ("is wrong", "wrong answer at size"),
        ("writes nothing", "wrong answer at size"),
        ("is wrong in a graph", "wrong answer in a CUDA graph at size"),
    ],
)
def test_a_faulty_candidate_is_dropped_although_it_is_the_fastest(tmp_path, fault, reason):
    def speed(spec, kernel, tokens):
        return 0.01 if kernel == 5 else planted(spec, kernel, tokens)

    world = World(speed, faults={5: fault})
    report = world.warm_up(tmp_path, tune=100)
    assert world.kernels[SPEC] == PLANTED
    assert [name_of(each.choice) for each in report.tuning.dropped] == [5, 5, 5]
    assert all(each.reason.startswith(reason) for each in report.tuning.dropped)
    assert f"1-8 tokens on toy (tile=5): dropped: {reason}" in str(report.tuning)
    was_timed = any(kernel == 5 for _, kernel, _ in world.timed)
    assert was_timed == (fault == "is wrong in a graph")


def test_a_default_that_is_wrong_leaves_its_layers_alone(tmp_path):
    world = World(planted, faults={DEFAULT_TILE: "is wrong"})
    tuning = world.warm_up(tmp_path, tune=100).tuning
    assert (len(tuning.dropped), tuning.choices, world.timed) == (3, [], [])


def test_a_pinned_layer_meets_only_its_own_back_end(tmp_path):
    world = World(planted)
    tuning = world.warm_up(tmp_path, tune=100, backend="toy").tuning
    assert [name_of(each.choice) for each in tuning.choices] == [2, DEFAULT_TILE, DEFAULT_TILE]
    assert VENDOR not in {kernel for _, kernel, _ in world.timed}
    # Layers that are not pinned have choices of their own.
    assert world.kernels[SPEC] == DEFAULTS
