"""The benchmark suites that need no GPU."""

import json

import pytest

from tests.support import VLLM, needs_vllm

WARMUP = 'version = 1\nmeasure = "warmup"\n[[cases]]\nmodel = {}\n'
PROFILE = """version = 1
limits = { max_tokens = 1 }
blocks = [{ layers = [{ op = "gemm", n = 128, k = 128, format = "fp8_block" }] }]
"""


@needs_vllm
@pytest.mark.full
def test_an_eager_linear_takes_under_half_the_host_time_of_vllms_launcher(glowplug):
    status, out, _ = glowplug("bench", "launch", "--vllm", VLLM, "--json")
    report = json.loads(out)
    assert (status, len(report["results"])) == (0, 4)
    assert [(goal["at_least"], goal["met"]) for goal in report["goals"]] == [(2, True)]


@pytest.mark.full
@pytest.mark.parametrize(
    "peer", [(), pytest.param(("--vllm", VLLM), marks=needs_vllm)], ids=["alone", "vllm"]
)
def test_the_warmup_suite_and_its_budget(glowplug, tmp_path, peer):
    (tmp_path / "tiny.toml").write_text(PROFILE)
    (tmp_path / "suite.toml").write_text(WARMUP.format(json.dumps(str(tmp_path / "tiny.toml"))))
    status, out, _ = glowplug("bench", tmp_path / "suite.toml", "--json", *peer)
    cold, cached = json.loads(out)["results"]
    assert status == 0
    assert (cold["compiled"], cached["compiled"], cached["cached"]) == (2, 0, 2)
    assert ("ratio" in cold["peers"]["vLLM Triton"]) == bool(peer)
    report = json.loads(glowplug("bench", "warmup", "--json", "--budget", 0.5)[1])
    assert report["results"] == []
    assert report["skipped"][0]["reason"] == "the time budget ran out with 7 of 7 cases left"
