import json

import pytest
import torch

from glowplug.bench.reload import peak_extra_bytes

SUITE = """
version = 1
measure = "reload"
defaults = { options = [{ format = "nvfp4" }], counts = [1, 10] }
cases = [
  { op = "gemm", layers = [{ n = 256, k = 1024 }] },
  { op = "moe", layers = [
    { num_experts = 2, hidden_size = 256, intermediate_size = 128, top_k = 1 },
  ] },
]
"""


def test_the_memory_gauge_sees_temporaries():
    def run():
        for _ in range(3):
            torch.zeros(1000, dtype=torch.uint8).clone()

    assert peak_extra_bytes(run, torch.device("cpu")) == 2000


def test_extra_memory_does_not_grow_with_the_layers(glowplug, tmp_path, monkeypatch):
    monkeypatch.setattr("glowplug.bench.reload._MAX_SAMPLES", 1)
    (tmp_path / "suite.toml").write_text(SUITE)
    status, out, _ = glowplug("bench", tmp_path / "suite.toml", "--json")
    assert status == 0
    results = json.loads(out)["results"]
    assert len(results) == 12
    for one, ten in ((results[i], results[i + 3]) for i in (0, 1, 2, 6, 7, 8)):
        size = one["layer_bytes"]
        is_packed_apart = one["repacks"] and "dense" not in one["id"]
        assert one["extra_bytes"] < (5 if is_packed_apart else 0.2) * size
        assert ten["extra_bytes"] == pytest.approx(one["extra_bytes"], abs=0.05 * size)
        assert one["host_only"] == ("dense" in one["id"])
        assert one["peers"]["copy_"]["ratio"] > 0
