"""`glowplug inspect`."""

import json

import pytest

from tests.support import VLLM, needs_vllm


def test_inspect(glowplug):
    status, out, _ = glowplug("inspect", "--target", "h100", "--json")
    binaries = json.loads(out)["binaries"]
    warmed = json.loads(glowplug("warmup", "--target", "h100", "--json")[1])
    assert status == 0
    assert {b["name"] for b in binaries} == {n for u in warmed["details"] for n in u["binaries"]}
    decode = binaries[0]
    assert decode["mma"] == ["HGMMA.64x16x16.F32.BF16"]
    assert (decode["spill_bytes"], decode["load_bytes"]) == (0, 16)
    assert 32 < decode["registers"] < 256 < decode["shared_bytes"]
    assert decode["loop"]["pipelined"]
    assert 1 < decode["loop"]["cost"] <= 5
    assert "per weight" in glowplug("inspect", "--target", "h100", "--max-tokens", 1)[1]


@needs_vllm
@pytest.mark.full
@pytest.mark.parametrize("target", ["sm90", "sm120"])
def test_attention_loops_cost_less_than_vllms(glowplug, target):
    report = json.loads(glowplug("inspect", "--target", target, "--vllm", VLLM, "--json")[1])
    ours, theirs = (
        [b["loop"]["cost"] for b in report[side] if b["loop"] and b["loop"]["per"] == "score"]
        for side in ("binaries", "vllm")
    )
    assert max(ours) < min(theirs)
