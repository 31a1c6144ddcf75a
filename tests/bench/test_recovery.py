"""`check`, `bench` and the GPU test runner go on after a fault. The processes are real."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

import glowplug as gp
from glowplug.bench import machine, workers
from tests.bench import faulty_gpu
from tests.bench.faulty_gpu import (
    BAD_PEER,
    BAD_WARMUP,
    CRASH,
    HANG,
    HEALTHY,
    RACE,
    SLOW_COMPILE,
    STICKY,
    WAITS,
)
from tests.gpu_check.pool import Pool
from tests.gpu_check.record import Record
from tests.support import ROOT

ILLEGAL_ACCESS = "CUDA error: an illegal memory access was encountered"
FIRST_WORDS = {STICKY: ILLEGAL_ACCESS, CRASH: "crash: the process got signal 9", HANG: "hang: "}
# `glowplug check` with a worker on the faulty GPU.
CHECK = f"""
import signal
from glowplug import cli
from glowplug.bench import workers
signal.signal(signal.SIGINT, signal.default_int_handler)
workers.PROGRAM, workers.needs_own_process = {faulty_gpu.PROGRAM!r}, lambda device: True
cli.main()
"""
TESTS = """
import pytest, torch
from tests.bench import faulty_gpu

@pytest.mark.parametrize("n", {})
def test_gemm(n, record_property):
    record_property("outputs", torch.tensor(n))
    faulty_gpu.layer(n)(torch.ones(1, faulty_gpu.K, dtype=torch.bfloat16))
"""


@pytest.fixture(autouse=True)
def _faulty_workers(monkeypatch, tmp_path):
    monkeypatch.setattr(workers, "PROGRAM", faulty_gpu.PROGRAM)
    monkeypatch.setattr(workers, "needs_own_process", lambda device: True)
    monkeypatch.setenv("FAULTY_PIDS", str(tmp_path / "pids"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def assert_blames_the_gemm(fault, reason, variants):
    (variant,) = variants
    assert variant.startswith("gemm[")
    assert reason.startswith(FIRST_WORDS[fault])
    assert reason.endswith(f", in {variant}")


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def assert_processes_end(pids_file):
    def has_ended(pid):
        try:
            return "State:\tZ" in Path(f"/proc/{pid}/status").read_text()
        except OSError:
            return True

    wait_until(lambda: all(map(has_ended, pids_file.read_text().split())), seconds=10)


@pytest.mark.slow
def test_check_names_each_fault_and_goes_on(glowplug, monkeypatch):
    sizes = STICKY, CRASH, HANG, RACE, SLOW_COMPILE, HEALTHY, BAD_WARMUP
    monkeypatch.setenv("FAULTY_SIZES", " ".join(map(str, sizes)))
    status, out, err = glowplug("check", "--backend", "triton", "--json")
    report = json.loads(out)
    results = dict(zip(sizes, report["results"], strict=True))
    assert (status, report["passed"], report["failed"], report["stopped"]) == (1, 2, 5, None)
    for fault in STICKY, CRASH, HANG:
        assert_blames_the_gemm(fault, results[fault]["reason"], results[fault]["variants"])
    # A layer without a bias passes its output in the bias's place too.
    blame = f"other bits in bias_ptr, out_ptr of {results[RACE]['variants'][0]}"
    assert blame in results[RACE]["reason"]
    assert results[SLOW_COMPILE]["status"] == results[HEALTHY]["status"] == "passed"
    assert results[HEALTHY]["repeats"] == 2
    assert results[BAD_WARMUP]["reason"] == f"{ILLEGAL_ACCESS}, in the layer's warmup"
    assert err.count("FAILED") == 5


@pytest.mark.parametrize(
    "number", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.full)]
)
def test_a_check_that_is_stopped_keeps_its_results_and_leaves_no_process(tmp_path, number):
    output, pids = tmp_path / "check.json", tmp_path / "pids"
    command = [sys.executable, "-c", CHECK, "check", "--backend", "triton", "--output", output]
    variables = {
        "PYTHONPATH": os.pathsep.join([str(ROOT / "src"), str(ROOT)]),
        "FAULTY_SIZES": f"{HEALTHY} {WAITS}",
    }
    with subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE) as check:
        try:
            wait_until(pids.exists)
        finally:
            check.send_signal(number)
        printed = check.communicate()[0].decode()
    assert_processes_end(pids)
    report = json.loads(output.read_text())
    assert (report["passed"], len(report["results"])) == (1, 1)
    if number == signal.SIGINT:
        assert (check.returncode, report["stopped"]) == (130, "the run was interrupted")
        assert "1 passed, 0 failed" in printed
    else:
        assert "killed" in report["stopped"]


def test_a_worker_that_cannot_start_ends_the_check(glowplug, monkeypatch):
    monkeypatch.setattr(workers, "PROGRAM", "raise SystemExit(3)")
    status, out, _ = glowplug("check")
    assert status == 1
    assert "the worker process did not start: crash: the process ended with status 3" in out


@pytest.mark.parametrize(
    "faults", [[STICKY], pytest.param([CRASH, HANG], marks=pytest.mark.full)], ids=str
)
def test_bench_names_each_fault_and_goes_on(glowplug, monkeypatch, tmp_path, faults):
    bench_gpu = SimpleNamespace(device=faulty_gpu.CPU, target=gp.Target.parse("sm90"))
    monkeypatch.setattr(machine, "find_bench_gpu", lambda: bench_gpu)
    sizes, suite = [*faults, HEALTHY, BAD_PEER], tmp_path / "suite.toml"
    layers = ", ".join(f"{{ n = {n}, k = {faulty_gpu.K} }}" for n in sizes)
    suite.write_text(f'version = 1\n[[cases]]\nop = "gemm"\ntokens = [1]\nlayers = [{layers}]')
    output, saved = tmp_path / "bench.json", []

    def count_saved_results(line):
        saved.append(len(json.loads(output.read_text())["results"]))

    monkeypatch.setattr(sys.modules["glowplug.cli.bench"], "say", count_saved_results)
    monkeypatch.setattr("glowplug.bench.result_file._PAUSE_FACTOR", 0)
    status, _, _ = glowplug("bench", suite, "--backend", "triton", "--output", output)
    report = json.loads(output.read_text())
    results = dict(zip(sizes, report["results"], strict=True))
    assert (status, report["error"], report["skipped"]) == (1, None, [])
    assert saved == list(range(1, len(sizes) + 1))
    for fault in faults:
        assert_blames_the_gemm(fault, results[fault]["failure"], results[fault]["variants"])
    assert results[HEALTHY]["peers"]["second"]["ratio"] == 1
    # A peer's fault is not ours, and our time stands.
    assert (results[BAD_PEER]["failure"], results[BAD_PEER]["time_us"]) == (None, 10)
    assert results[BAD_PEER]["peers"]["first"] == {"missing": f"{ILLEGAL_ACCESS}, in first"}
    assert results[BAD_PEER]["peers"]["second"] == {"missing": "the run ended before its turn"}


@pytest.fixture
def stage(tmp_path):
    """Prepare a stage of one test for each size. Returns its record and its pool."""
    with open(tmp_path / "log", "a") as log:

        def prepare(sizes, **options):
            (tmp_path / "test_faults.py").write_text(TESTS.format(sizes))
            record = Record("values", tmp_path, log, None, time.monotonic(), limit=120)
            pool = Pool([str(tmp_path), "--rootdir", str(tmp_path)], log, repeats=2, **options)
            return record, record.add("tests", pool)

        yield prepare


@pytest.mark.parametrize(
    "faults", [[STICKY], pytest.param([CRASH, HANG], marks=pytest.mark.full)], ids=str
)
def test_the_test_runner_names_each_fault_and_goes_on(stage, tmp_path, faults):
    (tmp_path / "test_broken.py").write_text("import a_missing_module")
    (tmp_path / "test_other_broken.py").write_text("import another_missing_module")
    (tmp_path / "test_other_skipped.py").write_text("import pytest; pytest.importorskip('absent')")
    record, pool = stage([*faults, RACE, HEALTHY], is_relevant=lambda path: "other" not in path)
    pool.run(record.deadline(), record.note_test)
    assert not record.finish()
    text = (tmp_path / "values.json").read_text()
    report = json.loads(text)
    tests = report["tests"]
    broken, *lost, race = tests["failures"]
    assert (report["passed"], report["problems"]) == (False, [f"{len(faults) + 2} tests failed"])
    assert (tests["passed"], tests["not_run"], tests["binaries_not_repeated"]) == (1, 0, [])
    assert "a_missing_module" in broken["reason"]
    assert (tests["skipped"], "test_other" in text) == (0, False)
    assert "another_missing_module" in (tmp_path / "log").read_text()
    for fault, failure in zip(faults, lost, strict=True):
        assert failure["test"] == f"test_faults.py::test_gemm[{fault}]"
        assert_blames_the_gemm(fault, failure["reason"], failure["variants"])
    assert "other bits in bias_ptr, out_ptr of gemm[" in race["reason"]
    assert tests["properties"][f"test_faults.py::test_gemm[{HEALTHY}]"] == {"outputs": HEALTHY}
    assert str(tmp_path) not in text


def test_tests_that_the_time_limit_leaves_unrun_are_no_pass(stage, tmp_path, monkeypatch):
    record, pool = stage([HEALTHY, WAITS, RACE])
    # The time is up as soon as the second test is under way.
    clock = SimpleNamespace(monotonic=lambda: (tmp_path / "pids").exists(), sleep=time.sleep)
    monkeypatch.setattr("tests.gpu_check.pool.time", clock)
    pool.run(deadline=1, on_result=record.note_test)
    assert_processes_end(tmp_path / "pids")
    assert not record.finish()
    report = json.loads((tmp_path / "values.json").read_text())
    assert (report["problems"], report["tests"]["passed"]) == (["2 tests were not run"], 1)
    assert report["tests"]["unfinished"] == [f"test_faults.py::test_gemm[{WAITS}]"]
