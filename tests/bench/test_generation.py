"""The generate suite, with the CPU in the GPU's place and a tiny shape."""

import json
import re
import subprocess
import sys
from dataclasses import asdict
from types import SimpleNamespace

import pytest
import torch

import glowplug as gp
from glowplug.bench import generation
from glowplug.bench.generation import COMPILED, EAGER, FASTER, WITH_PDL, WITHOUT_PDL
from glowplug.bench.suites import find_suite
from glowplug.models import Settings, read_model
from glowplug.parallel.thresholds import Thresholds
from glowplug.tuning.timing import Timing
from tests.hf.support import transformers
from tests.hf.test_generation import replays  # noqa: F401
from tests.support import ROOT, SHARED, needs_shared

BANDWIDTH = 1e9
TINY = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "prompt_tokens": 9,
    "new_tokens": 3,
}


@pytest.fixture
def suite(tmp_path):
    """The built-in suite, shrunk."""
    text = (ROOT / "bench" / "generate.toml").read_text()
    for key, value in TINY.items():
        text = re.sub(rf"(?m)^{key} = \d+", f"{key} = {value}", text)
    (tmp_path / "tiny.toml").write_text(text)
    return tmp_path / "tiny.toml"


@pytest.fixture
def bench(glowplug, suite, monkeypatch):
    bench_gpu = SimpleNamespace(device=torch.device("cpu"), target=gp.Target.parse("h100"))
    monkeypatch.setattr("glowplug.bench.machine.find_bench_gpu", lambda: bench_gpu)
    monkeypatch.setattr("glowplug.bench.machine.measure_bandwidth", lambda _: BANDWIDTH)
    monkeypatch.setattr(generation, "gc", SimpleNamespace(collect=lambda: None))

    def run(*options):
        status, out, _ = glowplug("bench", suite, "--output", suite.with_suffix(".json"), *options)
        return status, json.loads(suite.with_suffix(".json").read_text()), out

    return run


def compiled_peer(monkeypatch, outcome):
    def run_child(*_):
        if isinstance(outcome, BaseException):
            raise outcome
        return asdict(Timing.of([outcome]))

    monkeypatch.setattr(generation, "run_child", run_child)


@needs_shared
def test_the_suite_holds_the_published_shape(tmp_path):
    cases = find_suite("generate").generations
    assert [(case.format, case.workload.batch) for case in cases] == [
        ("nvfp4", 1),
        ("fp8_block", 1),
        ("int4", 1),
    ]
    (tmp_path / "config.json").write_text(json.dumps(cases[0].workload.config))
    ours, published = map(read_model, (tmp_path, SHARED / "configs" / "Meta-Llama-3.1-8B"))
    assert ours.layers == published.layers


@pytest.mark.full
def test_the_full_shape_converts_whole_and_runs_on_triton():
    for case in find_suite("generate").generations:
        model = generation.random_model(case.workload, torch.device("meta"))
        assert (model.num_parameters(), model.dtype) == (8_030_261_248, torch.bfloat16)
        report = gp.hf.convert(model, quantize=case.format).glowplug_report
        assert (len(report.converted), report.unsupported) == (32 * 8, {})
        specs = {module.spec for module in model.modules() if hasattr(module, "spec")}
        for selection in (gp.select(spec, "sm90") for spec in specs):
            assert selection.backend == "triton"
            if selection.spec.op == "gemm":
                assert selection.route_for(7).activations == "a16"


@pytest.mark.parametrize(("compiled_us", "faster"), [(1, COMPILED), (1e9, EAGER)])
def test_the_goal_is_judged_against_the_faster_peer(bench, monkeypatch, compiled_us, faster):
    compiled_peer(monkeypatch, compiled_us)
    status, report, out = bench()
    assert (status, report["skipped"]) == (0, [])
    assert [result["format"] for result in report["results"]] == ["nvfp4", "fp8_block", "int4"]
    for result in report["results"]:
        assert result["tokens_per_second"] == pytest.approx(1e6 / result["time_us"])
        assert result["peers"][FASTER]["time_us"] == result["peers"][faster]["time_us"]
        assert (result["late_compiles"], result["error"] < 0.02) == (0, True)
        assert f"{result['tokens_per_second']:.1f}" in out
        assert "it needs an NVIDIA GPU" in result["peers"][WITH_PDL]["missing"]
    for result, goal in zip(report["results"][:2], report["goals"][:2], strict=True):
        assert goal["measured"] == result["peers"][faster]["ratio"]
        assert (goal["at_least"], goal["met"]) == (2, goal["measured"] >= 2)
    for result, goal in zip(report["results"][:2], report["goals"][2:], strict=True):
        share = result["step_bytes"] / (result["time_us"] / 1e6) / BANDWIDTH
        assert (goal["at_least"], goal["measured"]) == (0.7, pytest.approx(share))


def test_a_step_of_the_published_shape_reads_its_weights_once():
    cases = find_suite("generate").generations
    nvfp4, fp8, int4 = (generation._bytes_per_step(c, Settings(quantize=c.format)) for c in cases)
    head = 128256 * 4096
    blocks = 8_030_261_248 - 2 * head
    assert nvfp4 == pytest.approx(blocks * (1 / 2 + 1 / 16) + 2 * head, rel=0.01)
    assert fp8 == pytest.approx(blocks + 2 * head, rel=0.01)
    assert int4 == pytest.approx(blocks * (1 / 2 + 4 / 128) + 2 * head, rel=0.01)


def test_each_format_is_timed_with_and_without_dependent_launch(bench, monkeypatch):
    modes, convert = [], gp.hf.convert

    def note_mode(model, **options):
        modes.append((options["quantize"], options["pdl"]))
        return convert(model, **options)

    compiled_peer(monkeypatch, 1)
    monkeypatch.setattr(gp.hf, "convert", note_mode)
    monkeypatch.setattr(generation, "why_unavailable", lambda device: None)
    monkeypatch.setattr(generation, "_time_steps", lambda *_, **__: Timing.of([len(modes)]))
    _, report, out = bench()
    for result in report["results"]:
        for name, mode in (WITH_PDL, "on"), (WITHOUT_PDL, "off"):
            assert modes[int(result["peers"][name]["time_us"]) - 1] == (result["format"], mode)
            assert f'{name}: Glowplug with pdl="{mode}"' in out


def test_tp_1_needs_no_torchrun_and_adds_the_time_to_first_token(bench, suite):
    changed = 'formats = ["nvfp4"]\nfirst_token_prompts = [5, 40]'
    suite.write_text(re.sub(r"formats = .*", changed, suite.read_text().split("[[goals]]")[0]))
    status, report, out = bench("--tp=1")
    assert (status, report["skipped"]) == (0, [])
    assert [(result["id"], result["ranks"]) for result in report["results"]] == [
        ("generate: Llama-3.1-8B nvfp4: batch 1, 9+3, tp 1", 1),
        ("first token: Llama-3.1-8B nvfp4: batch 1, 5+1, tp 1", 1),
        ("first token: Llama-3.1-8B nvfp4: batch 1, 40+1, tp 1", 1),
    ]
    assert "time to first token" in out
    skipped = bench("--tp=1", "--budget=1e-9")[1]["skipped"]
    assert "budget ran out with 1 of 1" in skipped[0]["reason"]


def test_the_longer_prompts_reach_the_thresholds_of_a_split_model():
    thresholds, prompts = Thresholds(), find_suite("generate").generations[0].first_token_prompts
    ways = [(thresholds.splits_tokens(each), thresholds.overlaps(each)) for each in prompts]
    assert ways == [(False, False), (True, False), (True, True)]


def test_every_decode_step_replays_the_graph_that_warmup_captured(suite, replays):  # noqa: F811
    cases = find_suite(str(suite)).generations
    result = generation.measure_generation(cases[0], torch.device("cpu"), "auto", BANDWIDTH)
    assert result.failure is None
    assert replays == ["capture"] + [1] * (3 + 4 * (4 + TINY["new_tokens"]))


def test_the_rate_leaves_out_prefill_first_steps_and_the_first_run(suite, monkeypatch):
    workload = find_suite(str(suite)).generations[0].workload
    model = generation.random_model(workload, torch.device("cpu"))
    state = SimpleNamespace(now=0, runs=0, steps=0)

    def tick(module, arguments):
        prefill = arguments[0].shape[1] > 1
        state.runs, state.steps = state.runs + prefill, 0 if prefill else state.steps + 1
        state.now += 100 if state.runs == 1 or state.steps <= 4 else 0.002

    model.get_input_embeddings().register_forward_pre_hook(tick)
    monkeypatch.setattr(generation, "time", SimpleNamespace(perf_counter=lambda: state.now))
    timing = generation._time_steps(model, workload)
    assert timing == Timing(2000, 2000, 2000)
    assert generation.tokens_per_second(timing, batch=3) == 1500


def test_the_compiled_peer_traces_its_decode_step_once(suite, monkeypatch, capsys):
    graphs = []

    def backend(graph, inputs, **_):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(transformers.CompileConfig, "to_dict", lambda _: {"backend": backend})
    workload = find_suite(str(suite)).generations[0].workload
    generation.time_compiled(json.dumps({"workload": asdict(workload), "device": "cpu"}))
    assert Timing(**json.loads(capsys.readouterr().out)).time_us > 0
    assert len(graphs) == 1


@pytest.mark.full
def test_a_whole_run_with_the_real_compiler_and_no_network(bench, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    status, report, _ = bench()
    assert status == 0
    assert "time_us" in report["results"][0]["peers"][COMPILED], report["results"][0]["peers"]
    assert report["goals"][0]["met"] is not None


@pytest.mark.parametrize(
    ("outcome", "why"),
    [
        (subprocess.TimeoutExpired("python", 1), "the time budget ran out"),
        (RuntimeError("no compiler"), "RuntimeError: no compiler"),
        (KeyboardInterrupt(), "the run ended before its turn"),
    ],
)
def test_without_both_peers_the_times_are_kept_and_the_goal_open(bench, monkeypatch, outcome, why):
    compiled_peer(monkeypatch, outcome)
    status, report, out = bench()
    peers = report["results"][0]["peers"]
    assert (status, report["goals"][0]["met"], peers[COMPILED]) == (0, None, {"missing": why})
    assert peers[EAGER]["ratio"] > 0
    assert why in out


def test_a_model_that_decodes_wrongly_is_not_timed(bench, monkeypatch):
    forward = gp.PagedAttention.forward

    def faulty(self, q, *arguments):
        return forward(self, q, *arguments) * (1 if len(q) > 1 else -4)

    monkeypatch.setattr(gp.PagedAttention, "forward", faulty)
    status, report, _ = bench()
    assert (status, report["results"][0]["time_us"]) == (1, None)
    assert "decode steps are off by" in report["results"][0]["failure"]


def test_it_says_why_it_does_not_run_without_a_gpu(glowplug):
    status, out, _ = glowplug("bench", "generate")
    assert status == 1
    assert "generate did not run in full: it times decoding on an NVIDIA GPU" in out
    assert "not measured" in out


def test_it_says_why_it_does_not_run_without_time_or_transformers(bench, monkeypatch):
    assert "budget ran out with 3 of 3" in bench("--budget", "1e-9")[1]["skipped"][0]["reason"]
    monkeypatch.delitem(sys.modules, "glowplug.hf")
    monkeypatch.setitem(sys.modules, "transformers", None)
    status, report, _ = bench()
    assert (status, report["results"]) == (1, [])
    assert "pip install 'glowplug[hf]'" in report["skipped"][0]["reason"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"fp8_block"', '"int3"', "unknown format 'int3'"),
        ('"fp8_block"', '"nvfp4"', "two cases have the same"),
        ("new_tokens = 3", "new_tokens = 0", "new_tokens must be between 1"),
        ("new_tokens = 3", "steps = 3", "unknown field `steps`"),
        ('model_type = "llama"', "", "config lacks model_type"),
        ("hidden_size = 64", 'hidden_size = "x"', "hidden_size"),
        ("rms_norm_eps = 1e-5", 'attn_implementation = "x"', "may not set implementation"),
        ('"faster transformers"', '"vllm"', "choose from bandwidth, transformers eager"),
    ],
)
def test_a_bad_suite_is_refused(glowplug, suite, old, new, message):
    suite.write_text(suite.read_text().replace(old, new))
    status, _, err = glowplug("bench", suite)
    assert status == 2
    assert message in err
