"""The verdicts of `make gpu-check`. `test_recovery.py` has its processes."""

import importlib
import json
import os
import re
import subprocess
import sys
import tomllib
from types import SimpleNamespace

import pytest

from glowplug.target import Target
from tests.gpu_check import __main__ as gpu_check
from tests.gpu_check import commands, dependencies, stages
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


def test_a_missing_dependency_is_named_with_the_command_that_gets_it():
    # With -S, Python finds nothing that is installed.
    command = [sys.executable, "-S", "-m", "tests.gpu_check", "out"]
    done = subprocess.run(command, cwd=ROOT, env={}, capture_output=True, text=True)
    assert done.returncode == 1
    to_download, to_install = done.stderr.splitlines()
    assert "needs msgspec and tomlkit" in to_download
    assert to_download.endswith(f"make gpu-check-deps PYTHON_VERSION=3.{sys.version_info.minor}")
    assert re.search("pip install .*torch", to_install)


def test_a_download_for_another_python_is_named(tmp_path, monkeypatch):
    (tmp_path / "mismatched.py").write_text("import its_compiled_part")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(dependencies, "DOWNLOADED", ["mismatched"])
    with pytest.raises(SystemExit, match=r"cannot import mismatched.*make gpu-check-deps"):
        dependencies.exit_if_unusable()


def test_every_dependency_is_checked():
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    modules = {re.match(r"[\w-]+", each)[0].replace("-", "_") for each in requirements}
    assert modules <= {*dependencies.DOWNLOADED, *dependencies.INSTALLED}


def test_every_path_that_the_stages_name_exists():
    patterns = list(stages.FILE_ORDER)
    for tests in stages.VALUES_TESTS, stages.TIMER_TESTS, stages.END_TO_END_TESTS:
        patterns += tests.files
    assert [pattern for pattern in patterns if not any(ROOT.glob(pattern))] == []
    file, function = stages.CHECK_TEST.split("::")
    module = importlib.import_module(file.removesuffix(".py").replace("/", "."))
    assert hasattr(module, function)


def test_the_stages_name_the_files_of_their_tests(request):
    """This sees the tests of this session, so it tells most in a run of the whole suite."""
    files = set()
    for item in request.session.items:
        path = item.nodeid.partition("::")[0]
        if item.get_closest_marker("kernel") or item.get_closest_marker("gpu_values"):
            files.add((path, stages.VALUES_TESTS))
        elif item.get_closest_marker("gpu_timer"):
            files.add((path, stages.TIMER_TESTS))
        elif item.get_closest_marker("gpu"):
            files.add((path, stages.END_TO_END_TESTS))
    assert [path for path, tests in files if not tests.may_be_in(path)] == []


def test_a_stage_answers_for_its_own_files_and_their_folders():
    assert stages.TIMER_TESTS.may_be_in("tests/bench/test_gpu_timer.py")
    assert stages.TIMER_TESTS.may_be_in("tests/bench")
    assert not stages.TIMER_TESTS.may_be_in("tests/bench/test_timing.py")
    assert not stages.TIMER_TESTS.may_be_in("tests/hf")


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
