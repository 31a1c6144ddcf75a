"""Goals, regressions and the stored form of results."""

import json
import math

import pytest

from glowplug.bench.compare import compare_with_baseline, read_baseline
from glowplug.bench.goals import Goal
from glowplug.bench.results import Report, Result
from glowplug.tuning.timing import Timing
from tests.support import ROOT

VERSION_1 = {
    "version": 1,
    "device": {"name": "card"},
    "host": {"cpu": "chip"},
    "results": [
        {"id": "device: a: 1", "time_us": 100.0, "low_us": 90.0, "high_us": 110.0},
        {"id": "device: a: 2", "time_us": 100.0, "low_us": 99.0, "high_us": 101.0},
        {"id": "device: a: 3", "time_us": None},
    ],
}
TIMED = VERSION_1["results"][0]


def exactly(time_us):
    return Timing(time_us, time_us, time_us)


def result(size, time_us, **fields):
    return Result("device", "a", str(size), timing=time_us and exactly(time_us), **fields)


@pytest.fixture
def baseline(tmp_path):
    def read(data=VERSION_1):
        (tmp_path / "old.json").write_text(json.dumps(data), encoding="utf-8-sig")
        return read_baseline(tmp_path / "old.json")

    return read


@pytest.mark.parametrize(
    ("size", "time_us", "regressed"),
    [(1, 108, False), (1, 112, True), (2, 104, False), (2, 106, True), (2, None, True)],
)
def test_a_regression_must_clear_the_margin_and_the_spread(baseline, size, time_us, regressed):
    results = [result(size, time_us), result(3, 900), result(4, 900)]
    report = Report("sm90", {"name": "card"}, {"cpu": "chip"}, {}, results=results)
    outcome = compare_with_baseline(report, baseline())
    assert (outcome.compared, len(outcome.regressions)) == (1, regressed)
    assert outcome.same_machine
    report.device = None
    assert not compare_with_baseline(report, baseline()).same_machine


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 2"),
        ({"results": None}, "Expected `array`, got `null`.*results"),
        ({"results": [3]}, r"Expected `object`, got `int`.*results\[0\]"),
        ({"results": [{"time_us": 1}]}, r"results\[0\].*missing required field `id`"),
        ({"results": [{"id": "a", "time_us": "slow"}]}, "Expected `float`, got `str`.*time_us"),
        ({"results": [TIMED | {"time_us": 0}]}, "time_us"),
        ({"results": [TIMED | {"time_us": math.nan}]}, "time_us"),
        ({"results": [TIMED | {"time_us": math.inf}]}, "time_us"),
        ({"results": [TIMED | {"low_us": 10**400}]}, "low_us"),
        ({"device": "card"}, "device"),
    ],
)
def test_a_bad_baseline_names_the_file_and_the_cause(baseline, change, message):
    with pytest.raises(ValueError, match=f"old.json.*{message}"):
        baseline(VERSION_1 | change)


def test_stored_results_still_open():
    stored = list((ROOT / "bench" / "results").glob("*.json"))
    assert stored
    assert all(read_baseline(path).timings for path in stored)


@pytest.mark.parametrize(
    ("ratios", "mean", "measured", "met"),
    [
        ([2, 8], False, 2, False),
        ([2, 8], True, 4, True),
        ([4, None], False, 4, None),
        ([2, None], False, 2, False),
        ([2, None], True, 2, None),
        ([None], False, None, None),
    ],
)
def test_a_goal_is_met_only_by_all_of_its_cases(ratios, mean, measured, met):
    results = [ratio and result(1, 10, peers={"peer": exactly(10 * ratio)}) for ratio in ratios]
    verdict = Goal("goal", "peer", at_least=3, mean=mean).judge(results)
    assert (verdict["measured"], verdict["met"]) == (pytest.approx(measured), met)


def test_comparing_nothing_is_no_pass(glowplug, tmp_path):
    (tmp_path / "old.json").write_text(json.dumps(VERSION_1))
    status, _, err = glowplug("bench", "gemm", "--compare", tmp_path / "old.json")
    assert status == 1
    assert "shares no case" in err


def test_a_goal_against_an_unknown_peer_is_refused(glowplug, tmp_path):
    suite = (ROOT / "bench" / "moe.toml").read_text().replace("vLLM Triton", "vLMM")
    (tmp_path / "suite.toml").write_text(suite)
    status, _, err = glowplug("bench", tmp_path / "suite.toml")
    assert status == 2
    assert "'vLMM'; choose from bandwidth, cuBLAS bf16" in err


def test_without_a_gpu_kernel_suites_say_why_they_did_not_run(glowplug):
    status, out, _ = glowplug("bench", "gemm", "qwen3-30b-a3b-fp8", "--json")
    report = json.loads(out)
    assert (status, report["device"], report["results"], report["goals"]) == (1, None, [], [])
    assert [each["suite"] for each in report["skipped"]] == ["gemm", "qwen3-30b-a3b-fp8"]
    assert "NVIDIA GPU" in report["skipped"][0]["reason"]


def test_without_a_gpu_the_default_run_passes_and_lists_what_it_left_out(glowplug):
    status, out, _ = glowplug("bench", "--json", "--budget", 1e-9)
    reasons = {each["suite"]: each["reason"] for each in json.loads(out)["skipped"]}
    assert status == 0
    assert "NVIDIA GPU" in reasons["gemm"]
