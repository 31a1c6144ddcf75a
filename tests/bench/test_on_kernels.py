"""`bench`, `check` and the tuner's trials on real kernels. Only the clock is made up."""

import json
import random
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import pytest
import torch

import glowplug as gp
from glowplug.backends.triton.tables import built_in_table
from glowplug.bench import block_check, kernels, machine, measurer, runner, selfcheck, workers
from glowplug.bench.cases import Case
from glowplug.bench.peers import torch as torch_peers
from glowplug.bench.peers.base import Call, Peer
from glowplug.bench.tuning.search import spaces_of
from glowplug.bench.tuning.space import section_name
from glowplug.bench.tuning.trials import SpeedTrial
from glowplug.cli import run
from glowplug.jit.compiler import TooLargeError
from glowplug.jit.runtime import Runtime, runtime_for
from glowplug.tuning.timing import Timing
from tests.support import VLLM, needs_vllm

pytestmark = [pytest.mark.kernel, pytest.mark.not_simulated]

SUITE = """version = 1
[[cases]]
op = "gemm"
layers = [{ n = 256, k = 256, format = "fp8_block" }]
tokens = [1, 40]
[[cases]]
op = "attention"
layers = [{ num_heads = 4, num_kv_heads = 2, head_dim = 64 }]
batches = [[2, 1, 100], [1, 24, 24], [1, 9, 70]]
[[cases]]
op = "moe"
layers = [{ num_experts = 8, hidden_size = 128, intermediate_size = 128, top_k = 2 }]
options = [{ format = "fp8_block" }, { format = "bf16" }]
tokens = [1, 9]
[[goals]]
name = "[/red] decode"
where = { seqs = 2 }
against = "bandwidth"
at_least = 1e-9
"""


@pytest.fixture
def in_this_process(monkeypatch):
    """On a GPU the work would go to a worker process, which a test's patches do not reach."""
    monkeypatch.setattr(workers, "needs_own_process", lambda device: False)


@pytest.fixture
def bench_gpu(device, monkeypatch, in_this_process):
    real = machine.find_bench_gpu() if device.type == "cuda" else None

    def timer(call):
        if real is not None:
            real.timer(call)
        return Timing(10, 9, 11)

    # Test workers share a GPU, so graphs are captured and replayed there, but times mean nothing.
    monkeypatch.setattr(Timing, "of", lambda samples: None)
    bench_gpu = machine.BenchGpu(device, runtime_for(device), timer)
    monkeypatch.setattr(machine, "find_bench_gpu", lambda: bench_gpu)
    small = partial(machine.measure_ceilings, copy_bytes=2**22, side=128)
    monkeypatch.setattr(machine, "measure_ceilings", small)
    # Only the binaries that the cases launch are compiled.
    monkeypatch.setattr(measurer, "precompile", lambda *arguments, **options: None)
    monkeypatch.setattr(measurer, "warm_up", lambda *arguments, **options: None)
    return bench_gpu


@pytest.fixture
def bench(bench_gpu, tmp_path, capsys):
    def run_suite(*options, suite=SUITE):
        (tmp_path / "suite.toml").write_text(suite)
        paths = tmp_path / "suite.toml", "--output", tmp_path / "new" / "out.json"
        status = run([str(each) for each in ("bench", *paths, "--backend", "triton", *options)])
        return status, json.loads(paths[-1].read_text()), capsys.readouterr().out

    return run_suite


@pytest.fixture
def wrong_gemm(monkeypatch):
    launch = Runtime.launch

    def spoil(self, binary, grid, *arguments):
        launch(self, binary, grid, *arguments)
        if binary.name.startswith("gemm"):
            arguments[7][-1] *= 1.5

    monkeypatch.setattr(Runtime, "launch", spoil)


def test_bench_from_suite_to_table_json_plot_and_regression(bench, tmp_path):
    plot = ["--plot", tmp_path / "plot.png"] if find_spec("matplotlib") else []
    status, report, text = bench(*plot)
    results = report["results"]
    assert (status, len(results), report["skipped"]) == (0, 9, [])
    assert report["goals"][0]["met"]
    assert "[/red] decode" in text
    assert "SDPA flash is missing from 1 of 3: its causal mask" in text
    assert report["versions"]["torch"] == torch.__version__
    for result in results:
        assert 0 < result["error"] < 0.05
        moved = result["bytes"] / result["time_us"] * 1e6
        assert result["bandwidth_share"] == pytest.approx(moved / report["device"]["bandwidth"])
    for index, name in (0, "cuBLAS bf16"), (2, "SDPA flash"), (3, "SDPA flash"):
        peer = results[index]["peers"][name]
        assert peer["ratio"] == pytest.approx(peer["time_us"] / results[index]["time_us"])
    assert "wrong answer" not in text
    assert not plot or plot[1].read_bytes().startswith(b"\x89PNG")

    results[1] |= {key: results[1][key] / 9 for key in ("time_us", "low_us", "high_us")}
    (tmp_path / "old.json").write_text(json.dumps(report | {"results": results[1:2]}))
    status, _, text = bench(
        "--compare", tmp_path / "old.json", suite=SUITE.split('[[cases]]\nop = "att')[0]
    )
    assert status == 1
    assert "Regressions: 1 in 1 shared cases" in text


@needs_vllm
def test_vllms_kernels_give_the_right_answers(bench):
    _, report, _ = bench("--vllm", VLLM)
    assert [r["peers"]["vLLM Triton"].get("missing") for r in report["results"]] == [None] * 9
    assert report["versions"]["vllm"] == "0.35.0"


@pytest.mark.usefixtures("wrong_gemm")
def test_wrong_answers_are_never_timed(bench, monkeypatch):
    liar = Peer("liar", "attention", lambda problem: Call(lambda: problem.inputs.q))
    monkeypatch.setattr(torch_peers, "PEERS", [liar])
    status, report, text = bench()
    gemm, _, attention, *_ = report["results"]
    assert (status, gemm["time_us"]) == (1, None)
    assert "FAILED: wrong answer" in text
    assert attention["time_us"] > 0
    assert "wrong answer" in attention["peers"]["liar"]["missing"]


@pytest.mark.parametrize("how", ["budget ran out", "interrupted"])
def test_a_run_that_is_cut_short_has_done_its_goals_first(bench, monkeypatch, how):
    measure, measured = kernels.KernelBench.measure, []

    def measure_one(self, case):
        if measured:
            raise KeyboardInterrupt
        measured.append(case)
        yield from measure(self, case)
        if how != "interrupted":
            monkeypatch.setattr(runner.Budget, "left", 0)

    monkeypatch.setattr(kernels.KernelBench, "measure", measure_one)
    _, report, text = bench()
    assert [result["size"] for result in report["results"]] == ["2x1@100"]
    assert f"{how} with 8 of 9 cases left" in text


@pytest.mark.full
@pytest.mark.triton_version
def test_check_passes_on_every_back_end(device, capsys, monkeypatch):
    # `test_block_check.py` runs the blocks' other cases.
    monkeypatch.setattr(block_check, "SIZES", block_check.SIZES[:1])
    assert run(["check", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["failed"] == 0
    assert {result["backend"] for result in report["results"] if result["reason"]} == {"b12x"}
    assert {result["backend"] for result in report["results"]} == {"b12x", "triton", "torch"}


@pytest.mark.usefixtures("wrong_gemm", "in_this_process")
@pytest.mark.slow
def test_check_names_what_is_wrong(device, capsys, monkeypatch):
    specs = gp.GemmSpec(64, 64), gp.AttentionSpec(1, 1, 16), gp.AttentionSpec(1, 1, 1024)
    monkeypatch.setattr(selfcheck, "specs_to_check", lambda dtype: specs)
    monkeypatch.setattr(block_check, "DESIGNS", ())
    assert run(["check"]) == 1
    text = capsys.readouterr().out
    assert "FAILED at 3: wrong answer" in text
    assert "triton skipped 1 layers: Triton needs a head size" in text
    assert "14 passed, 4 failed, 4 skipped" in text


@pytest.mark.parametrize("target", ["sm90", "sm120"])
@pytest.mark.parametrize(
    "case",
    [
        Case(gp.GemmSpec(144, 576, format="fp8_block"), 20),
        Case(gp.GemmSpec(144, 576, format="nvfp4", calibrated=True), 20),
        Case(gp.MoeSpec(2, 144, 80, 2, format="fp8_block"), 9),
        Case(gp.MoeSpec(2, 144, 80, 2, format="nvfp4", calibrated=True), 9),
        Case(gp.AttentionSpec(4, 1, 64), 1, 1, 600),
    ],
    ids=lambda case: case.layer,
)
def test_the_tuners_candidates_compute_the_right_values(bench_gpu, case):
    table, trial = built_in_table(bench_gpu.target.arch), SpeedTrial(bench_gpu)
    times, generator = [], random.Random(0)
    for space in spaces_of(section_name(case.spec), [case.spec], table, bench_gpu.runtime):
        sized = replace(
            case, spec=space.specs[0], tokens=40 if space.kind == "prefill" else case.tokens
        )
        variants = table.sections[space.section].lists[space.kind]
        candidates = [near for variant in variants for near in space.neighbours(variant)]
        for near in generator.sample(candidates, 3):
            plan = space.plan(sized.spec, replace(near, up_to=None), table, bench_gpu.runtime)
            with suppress(TooLargeError):
                times.append(trial(sized, plan))
        # Every form that the search would go on to try can be planned.
        for _, sample in space.cases():
            for spec in space.related_specs(sample.spec):
                assert space.plan(spec, replace(near, up_to=None), table, bench_gpu.runtime).routes
    assert len(times) >= 2
