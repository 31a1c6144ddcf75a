"""`generate --tp` and `bench --tp` on two GPUs: NCCL starts, and ends despite CUDA graphs."""

import json

import pytest
import torch

from tests.cli.test_torchrun import SUITE, run_torchrun, save_model

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs 2 GPUs"),
]


def test_generate(tmp_path):
    pytest.importorskip("transformers")
    command = "generate", save_model(tmp_path, "llama"), "--prompt=word3", "--max-new-tokens=8"
    done = run_torchrun("-m", "glowplug", *command, "--tp=2", "--json", on_gpus=True)
    assert done.returncode == 0, done.stderr
    summary = json.loads(done.stdout)
    assert (summary["device"], summary["new_tokens"], summary["late_compiles"]) == ("cuda:0", 8, 0)


def test_bench(tmp_path):
    pytest.importorskip("transformers")
    suite = tmp_path / "tiny.toml"
    suite.write_text(SUITE.replace("_size = 128", "_size = 512").replace("600]", "600, 2100]"))
    done = run_torchrun("-m", "glowplug", "bench", suite, "--tp=2", "--json", on_gpus=True)
    assert done.returncode == 0, done.stderr
    assert [result["late_compiles"] for result in json.loads(done.stdout)["results"]] == [0] * 8
