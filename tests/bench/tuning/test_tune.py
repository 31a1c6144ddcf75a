"""`glowplug tune` with real compiles, on a card whose timings are made up."""

import json
import math

import pytest

import glowplug as gp
from glowplug.backends.triton import neighbours
from glowplug.backends.triton.tables import CHOICES, read_table
from glowplug.bench import machine
from glowplug.bench.tuning import space, trials
from glowplug.jit.runtime import offline_runtime

SUITE = 'version = 1\n[[cases]]\nop = "gemm"\nlayers = [{ n = 256, k = 512 }]\ntokens = [1]\n'
START = """version = 1
arch = 120
[gemm.bf16]
a16 = [{ block_m = 16, block_n = 64, warps = 4, stages = 4, swap = true }]
[moe.bf16]
measured_on = "an earlier run"
a16 = [{ block_m = 16, block_n = 16, warps = 4, stages = 2 }]
"""


@pytest.fixture
def tune(glowplug, tmp_path, monkeypatch):
    runtime = offline_runtime(gp.Target("Some card", 120, 170, 101376))
    monkeypatch.setattr(
        machine, "find_bench_gpu", lambda: machine.BenchGpu(runtime.device, runtime, None)
    )
    monkeypatch.setitem(space._SIZES, "gemm", (1, 16, 256))
    keys = ("block_m", "block_n", "stages")
    monkeypatch.setattr(neighbours, "CHOICES", {"gemm": {k: CHOICES["gemm"][k] for k in keys}})
    (tmp_path / "suite.toml").write_text(SUITE)
    (tmp_path / "out.toml").write_text(START)

    def run(speed, *options):
        def trial(self, case, plan):
            return speed(case.tokens, plan.spans[0].variant)

        monkeypatch.setattr(trials.SpeedTrial, "__call__", trial)
        paths = tmp_path / "suite.toml", "--output", tmp_path / "out.toml"
        status, out, _ = glowplug("tune", *paths, "--rounds", 1, "--json", *options)
        return status, json.loads(out or "null"), read_table(tmp_path / "out.toml")

    return run


def test_the_fastest_variants_that_fit_and_are_right_are_written(tune):
    def speed(tokens, variant):
        assert variant.block_n < 128, "it does not fit, so it must not be launched"
        if variant.stages == 3 and tokens == 256:
            raise RuntimeError("wrong answer")
        return math.ceil(tokens / variant.block_m) * (8 + variant.block_m) * variant.stages

    status, report, table = tune(speed)
    (result,) = report["results"]
    section = table.sections["gemm.bf16"]
    assert status == 0
    assert [(v.up_to, v.block_m, v.stages) for v in section.lists["a16"]] == [
        (1, 8, 4),
        (16, 16, 4),
        (None, 32, 4),
    ]
    assert result["speedup"] == pytest.approx((1.5 * 1.2) ** (1 / 3))
    reasons = {each["reason"] for each in result["dropped"]}
    assert reasons == {"needs too much shared memory", "RuntimeError: wrong answer"}
    assert section.measured_on.startswith("Some card, Triton 3.")
    assert table.sections["moe.bf16"].measured_on == "an earlier run"
    assert list(table.sections) == ["gemm.bf16", "moe.bf16"]
    assert table.measured


@pytest.mark.full
def test_a_round_that_is_cut_short_leaves_the_one_before(tune):
    def speed(tokens, variant):
        if variant.stages == 2:
            raise KeyboardInterrupt
        return variant.stages

    status, _, table = tune(speed, "--rounds", 2)
    assert status == 130
    assert [variant.stages for variant in table.sections["gemm.bf16"].lists["a16"]] == [3]


def test_a_folder_of_tables_gets_no_second_one_for_a_card(glowplug, tmp_path):
    (tmp_path / "mine.toml").write_text(START)
    paths = "--tables", tmp_path, "--output", tmp_path / "new.toml"
    status, _, err = glowplug("tune", "--dry-run", "--target", "sm120", *paths)
    assert status == 2
    assert "already has a table for SM120" in err


def test_a_section_that_fails_or_runs_out_of_time_is_left_as_it_was(tune, tmp_path):
    status, report, _ = tune(lambda tokens, variant: 1 / 0)
    assert (status, report["table"]) == (1, None)
    assert "ZeroDivisionError" in report["unfinished"]["gemm.bf16"]
    status, report, _ = tune(lambda tokens, variant: 1, "--budget", 1e-6)
    assert (status, report["unfinished"]) == (1, {"gemm.bf16": "the time budget ran out"})
    assert (tmp_path / "out.toml").read_text() == START


def test_a_dry_run_compiles_and_writes_nothing(tune, tmp_path):
    status, report, _ = tune(None, "--dry-run", "--target", "rtx5090")
    (result,) = report["results"]
    assert (status, report["device"], result["speedup"]) == (0, None, None)
    assert 0 < len(result["dropped"]) < result["candidates"]
    assert (tmp_path / "out.toml").read_text() == START


def test_with_no_gpu_it_says_so(glowplug):
    status, _, err = glowplug("tune")
    assert status == 1
    assert "try --dry-run" in err
