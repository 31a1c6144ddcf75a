"""`tune` as a part of warmup: its arguments, its records, later starts, ranks and the report."""

import json
import math
import warnings
from dataclasses import replace
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import glowplug as gp
from glowplug.backends.units import AfterKernels
from glowplug.cli import run
from glowplug.errors import DeviceFaultError
from glowplug.warmup.head_start import start_building
from tests.cache.starts import Start
from tests.tuning.world import (
    CARD,
    DEFAULT_TILE,
    DEFAULTS,
    OTHER_SPEC,
    PLANTED,
    SPEC,
    VENDOR,
    World,
    kernels_of,
    name_of,
    planted,
)


def one_start(folder, **options):
    world = World(planted)
    report = world.warm_up(folder, **options)
    now = [each.measured_now for each in report.tuning.choices]
    return [len(world.timed), world.compiled, world.kernels[SPEC], now]


def test_a_second_process_times_and_compiles_nothing(tmp_path):
    timed, _, kernels, _ = one_start(tmp_path, tune=100)
    assert (timed > 0, kernels) == (True, PLANTED)
    assert Start(one_start, tmp_path, tune=100).result() == [0, [], PLANTED, [False] * 3]
    assert one_start(tmp_path) == [0, [], PLANTED, [False] * 3]
    # The search was complete, so more time is of no use.
    assert one_start(tmp_path, tune=1000)[:2] == [0, []]


def test_only_the_winners_reach_the_cache(tmp_path):
    World(planted).warm_up(tmp_path, tune=100)
    records = (tmp_path / "toy-v1").glob("*/*.json")
    assert sorted(json.loads(path.read_text())["about"]["name"] for path in records) == [
        "tile 2",
        "tile 4",
    ]


def test_a_larger_budget_goes_on_and_an_equal_one_does_not(tmp_path):
    only_vendor = [DEFAULT_TILE, DEFAULT_TILE, VENDOR]
    assert one_start(tmp_path, tune=1)[2] == only_vendor
    assert one_start(tmp_path, tune=1)[:3] == [0, [], only_vendor]
    assert one_start(tmp_path, tune=0.5)[:3] == [0, [], only_vendor]
    assert one_start(tmp_path, tune=100)[2:] == [PLANTED, [True] * 3]


def test_a_budget_too_small_to_reach_a_layer_is_not_spent_again(tmp_path):
    for expected_timings in 2, 0:
        world = World(planted)
        world.warm_up(tmp_path, [SPEC, OTHER_SPEC], tune=0.015)
        assert len(world.timed) == expected_timings


def test_a_short_search_with_larger_limits_keeps_the_earlier_winners(tmp_path):
    World(planted).warm_up(tmp_path, tune=100)
    assert one_start(tmp_path, tune=0.025, max_tokens=256)[2] == PLANTED


def test_larger_limits_time_only_the_new_sizes(tmp_path):
    assert one_start(tmp_path, tune=100, max_tokens=32)[2] == [2, DEFAULT_TILE, DEFAULT_TILE]
    world = World(planted)
    tuning = world.warm_up(tmp_path, tune=100).tuning
    assert world.kernels[SPEC] == PLANTED
    assert {tokens for _, _, tokens in world.timed} == {9, 64, 65, 128}
    assert [each.measured_now for each in tuning.choices] == [False, True, True]
    assert one_start(tmp_path, tune=100, max_tokens=32)[0] == 0


def test_layers_are_tuned_in_place_and_other_units_run_once_afterwards(tmp_path):
    seen = []
    units = [
        gp.WarmupUnit("graphs", 1, AfterKernels(lambda: seen.append(kernels_of(SPEC)))),
        gp.WarmupUnit("sampler", 2, lambda: seen.append(kernels_of(SPEC))),
    ]
    with World(planted).started() as world:
        layer = gp.Linear(gp.quantize(torch.randn(SPEC.n, SPEC.k), "bf16"))
        weight, random_state = layer.weight_values, torch.get_rng_state()
        values = weight.clone()
        gp.warm_up([layer, *units], max_tokens=128, tune=100, cache_dir=tmp_path)
        assert torch.equal(torch.get_rng_state(), random_state)
        with gp.freeze():
            layer(torch.ones(3, SPEC.k, dtype=torch.bfloat16))
    assert world.last_call == (SPEC, 2, 3)
    assert layer.weight_values is weight
    assert torch.equal(weight, values)
    assert seen == [PLANTED, PLANTED]


def test_only_the_choices_of_its_own_layers_are_put_in_force(tmp_path):
    World(planted).warm_up(tmp_path, [SPEC, OTHER_SPEC], tune=100)
    world = World(planted)
    world.warm_up(tmp_path, OTHER_SPEC)
    assert world.kernels == {SPEC: DEFAULTS, OTHER_SPEC: PLANTED}


def test_the_head_start_of_a_load_builds_for_the_stored_choices(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOWPLUG_CACHE_DIR", str(tmp_path))
    World(planted).warm_up(tmp_path, tune=100)
    with World(planted).started():
        report = start_building([SPEC], torch.device("cpu"), "auto").wait()
    assert sorted(report.units[0].binaries) == ["tile 2", "tile 4"]


def test_a_fault_stops_it_and_the_next_start_avoids_the_candidate(tmp_path):
    with pytest.raises(DeviceFaultError, match=r"gemm 16x32 bf16, .* \(tile=1\): .*illegal"):
        World(planted, faults={1: "faults"}).warm_up(tmp_path, tune=100)
    world = World(planted, faults={1: "faults"})
    world.warm_up(tmp_path, tune=1000)
    assert (world.timed, world.kernels[SPEC]) == ([], PLANTED)


def test_winners_that_cannot_be_warmed_are_given_up(tmp_path):
    world = World(planted, faults={2: "fails beside others"})
    with pytest.warns(RuntimeWarning, match="new choices are dropped.*out of shared memory"):
        report = world.warm_up(tmp_path, tune=100)
    assert (report.failed, report.tuning.choices, world.kernels[SPEC]) == (0, [], DEFAULTS)
    assert one_start(tmp_path, tune=100) == [0, [], DEFAULTS, []]


def test_a_kernel_that_is_withdrawn_loses_only_its_own_wins(tmp_path):
    def speed(spec, kernel, tokens):
        """The vendor's kernel wins the range that is tried first. Tile 3 wins the others."""
        if tokens <= 8:
            return tokens * (1 if kernel == VENDOR else 10)
        return tokens * (0.5 if kernel == 3 else 1)

    world = World(speed, faults={VENDOR: "fails its trial from 9 tokens"})
    with pytest.warns(RuntimeWarning, match="measured choices .* are ignored"):
        world.warm_up(tmp_path, tune=100)
    assert world.kernels[SPEC] == [DEFAULT_TILE, 3, 3]
    assert one_start(tmp_path)[2] == [DEFAULT_TILE, 3, 3]


def test_a_start_without_a_winners_kernel_keeps_the_other_choices(tmp_path):
    World(planted).warm_up(tmp_path, tune=100)
    world = World(planted)
    world.vendor_withdrawn = True
    with pytest.warns(RuntimeWarning, match="the vendor's kernel failed"):
        world.warm_up(tmp_path, tune=100)
    assert (world.timed, world.kernels[SPEC]) == ([], [2, DEFAULT_TILE, DEFAULT_TILE])
    assert one_start(tmp_path)[2] == PLANTED


def test_a_default_that_fails_its_warmup_is_not_tuned(tmp_path):
    ran = []
    world = World(planted, faults={DEFAULT_TILE: "does not compile"})
    with pytest.raises(gp.WarmupError, match="no such tile") as caught:
        world.warm_up(tmp_path, [SPEC, gp.WarmupUnit("mine", 1, lambda: ran.append(1))], tune=9)
    assert (world.timed, ran, caught.value.report.failed) == ([], [1], 1)


@pytest.mark.parametrize(
    ("tune", "error"),
    [
        (-1, ValueError),
        (math.nan, ValueError),
        (math.inf, ValueError),
        (True, TypeError),
        (False, TypeError),
        ("30", TypeError),
    ],
)
@pytest.mark.parametrize("function", [gp.warm_up, gp.start_warm_up])
def test_a_bad_budget_is_refused(function, tune, error):
    with pytest.raises(error, match="tune must be"):
        function([], tune=tune)


def test_a_budget_of_zero_and_a_dry_run_time_nothing(tmp_path):
    world = World(planted)
    assert world.warm_up(tmp_path, tune=0).tuning is None
    assert world.warm_up(tmp_path, tune=100, dry_run=True).tuning.choices == []
    assert world.timed == []


def test_with_no_gpu_it_warns():
    layer = gp.Linear(gp.quantize(torch.randn(16, 32), "bf16"))
    with pytest.warns(RuntimeWarning, match="tune=30 is ignored, since it needs the GPU"):
        report = gp.warm_up(layer, tune=30)
    assert "tune was ignored" in str(report)
    assert not report.tuning.complete


def in_background(**options):
    return gp.start_warm_up(SPEC, **options).wait()


def frozen(**options):
    with gp.freeze():
        return gp.warm_up(SPEC, **options)


def offline(**options):
    with gp.offline(CARD):
        return gp.warm_up(SPEC, **options)


@pytest.mark.parametrize(
    ("warm", "cause"),
    [(in_background, "background"), (frozen, "freeze"), (offline, "needs the GPU")],
)
def test_where_nothing_can_be_timed_the_stored_choices_still_count(tmp_path, warm, cause):
    World(planted).warm_up(tmp_path, tune=1)
    options = {"max_tokens": 128, "cache_dir": tmp_path}
    with World(planted).started() as world:
        with warnings.catch_warnings(action="error"):
            warm(tune=1, **options)
        with pytest.warns(RuntimeWarning, match=f"tune=100 is ignored, since .*{cause}"):
            tuning = warm(tune=100, **options).tuning
    assert world.timed == []
    assert cause in tuning.not_timed
    assert name_of(tuning.choices[-1].choice) == VENDOR


def test_the_report(tmp_path):
    report = World(planted, faults={5: "raises"}).warm_up(tmp_path, tune=100)
    # The default's tile was compiled by the warmup itself, and the winner's was there by its end.
    assert (report.binaries, report.compiled, report.cached) == (2, 1, 1)
    assert "3 choices measured now and 0 earlier, 2 changed; 11 candidates timed" in str(report)
    assert str(report.tuning).splitlines()[:3] == [
        "gemm 16x32 bf16, 1-8 tokens on toy (tile=2): 2.8 us, was 4.0 us, measured now",
        "gemm 16x32 bf16, 9-64 tokens on toy (tile=4): 24.0 us, the default, measured now",
        "gemm 16x32 bf16, 65+ tokens on vendor: 45.6 us, was 91.2 us, measured now",
    ]
    tuning = json.loads(json.dumps(report.to_dict()))["tuning"]
    assert tuning["choices"][0]["choice"]["settings"] == {"tile": 2}
    assert tuning["dropped"][0]["reason"] == "ZeroDivisionError: a bad tile"


def test_the_command_shows_the_time_left_and_the_changes(tmp_path, capsys):
    profile = tmp_path / "model.toml"
    profile.write_text('version = 2\n[[blocks]]\nlayers = [{ op = "gemm", n = 16, k = 32 }]\n')
    arguments = ["warmup", str(profile), "--max-tokens", "128", "--cache-dir", str(tmp_path)]
    card = gp.Target.parse("rtx5080")
    with World(planted, card=card).started():
        assert run([*arguments, "--tune", "100", "--jobs", "1"]) == 0
        out, err = capsys.readouterr()
        assert run([*arguments, "--tune", "-1"]) == 2
    assert "[tuning, 1 min 40 s left] timing gemm 16x32 bf16" in err
    assert "[tuning, 1 min 34 s left]" in err
    assert "65+ tokens on vendor: 45.6 us, was 91.2 us" in out
    with World(planted, card=card).started(), gp.offline(card):
        assert run([*arguments, "--tune", "100", "--strict"]) == 0
        assert run([*arguments, "--tune", "100", "--strict", "--max-tokens", "256"]) == 1


def as_rank(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=200), 2, rank)

    def speed(spec, kernel, tokens):
        """Left to itself, each rank would choose another tile."""
        return tokens * (0.5 if kernel == (3, 5)[rank] else 1)

    def start(cache, card=CARD, **options):
        world = World(speed, card=card)
        world.warm_up(folder / cache, [SPEC, OTHER_SPEC], group=dist.group.WORLD, **options)
        timed = sorted({spec.n for spec, _, _ in world.timed})
        return [timed, [kernels[0] for kernels in world.kernels.values()]]

    outcomes = [start(str(rank), tune=100), start("empty" if rank == 0 else "1", tune=100)]
    outcomes.append(start(f"unequal {rank}", replace(CARD, sm_count=8 + rank), tune=100))
    with pytest.raises(ValueError, match="same tune"):
        start(str(rank), tune=100 * rank)
    return outcomes


def test_two_ranks_split_the_layers_and_agree(tmp_path):
    environment = {"GLOWPLUG_B12X": "0", "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [Start(as_rank, rank, tmp_path, environment=environment) for rank in range(2)]
    first, with_one_cache, unequal = zip(*(rank.result() for rank in ranks), strict=True)
    assert first == ([[16], [3, 5]], [[32], [3, 5]])
    assert with_one_cache == ([[], [3, 5]], [[], [3, 5]])
    assert unequal == ([[16, 32], [3, 3]], [[16, 32], [5, 5]])
