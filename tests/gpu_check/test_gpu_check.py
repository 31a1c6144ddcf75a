"""The verdicts of `make gpu-check`. `test_recovery.py` has its processes."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from glowplug.target import Target
from tests.gpu_check import __main__ as gpu_check
from tests.gpu_check import commands, stages
from tests.gpu_check.record import without_paths
from tests.support import ROOT

GOAL = {"name": "decode", "measured": 0.5, "at_least": 2, "met": False, "not_run": 0}
TIMED = {"id": "a", "suite": "gemm", "failure": None}
BENCH = {"results": [TIMED], "goals": [GOAL], "skipped": [], "error": None}


def test_no_gpu_is_no_pass(tmp_path):
    done = subprocess.run(
        ["sh", ROOT / "scripts" / "gpu-check", "out", "speed"],
        cwd=tmp_path,
        env=os.environ | {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, list(tmp_path.iterdir())) == (1, [])
    assert "needs an NVIDIA GPU" in done.stderr


def test_all_stages_run_after_one_has_failed(tmp_path, monkeypatch):
    def broken(record, scratch):
        raise OSError("no space")

    def healthy(record, scratch):
        record.add("tests", SimpleNamespace(summary=lambda: {"passed": 1}, problems=list))

    monkeypatch.setattr(Target, "detect", lambda: Target.parse("h100"))
    monkeypatch.setattr(
        stages, "STAGES", {"values": broken, "speed": healthy, "end-to-end": healthy}
    )
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.chdir(tmp_path)
    assert gpu_check.main(["out"]) == 1
    reports = {path.stem: json.loads(path.read_text()) for path in tmp_path.glob("out/*.json")}
    verdicts = {name: report["passed"] for name, report in reports.items()}
    assert verdicts == {"values": False, "speed": True, "end-to-end": True}
    assert gpu_check.main([str(tmp_path / "out"), "speed"]) == 0


@pytest.mark.parametrize(
    ("change", "status", "problem"),
    [
        ({}, 0, None),
        ({}, 1, "its exit status is 1"),
        ({"results": []}, 0, "no case of gemm was timed"),
        ({"results": [TIMED, TIMED | {"failure": "hang"}]}, 1, "1 cases failed"),
        ({"goals": [GOAL | {"not_run": 3}]}, 0, "3 cases of the goal 'decode' did not run"),
    ],
)
def test_a_benchmark_may_miss_a_goal_but_not_skip_it(
    tmp_path, monkeypatch, change, status, problem
):
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: SimpleNamespace(returncode=status))
    bench = commands.BenchCommand(["gemm"], [], tmp_path / "bench.json", log=None)
    assert bench.problems() == ["glowplug bench: it reported nothing"]
    (tmp_path / "bench.json").write_text(json.dumps(BENCH | change))
    assert bench.problems() == ([f"glowplug bench: {problem}"] if problem else [])


def test_results_name_no_folder_of_the_machine():
    kept = "tests/backends/triton/test_gemm.py::test[gpu-bf16/auto] gemm[bf16/u8/fp32] 32/8x128"
    report = without_paths({"reason": f"File '/home/me/.venv/torch/nn.py' in {kept}"})
    assert report == {"reason": f"File 'nn.py' in {kept}"}
