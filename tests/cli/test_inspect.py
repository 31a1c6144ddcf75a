"""`glowplug inspect`."""

import json

import pytest

from tests.support import VLLM, needs_vllm


@pytest.mark.slow
def test_inspect(glowplug):
    status, out, _ = glowplug("inspect", "--target", "h100", "--json")
    binaries = json.loads(out)["binaries"]
    warmed = json.loads(glowplug("warmup", "--target", "h100", "--json")[1])
    assert status == 0
    assert {b["name"] for b in binaries} == {n for u in warmed["details"] for n in u["binaries"]}
    decode = binaries[0]
    assert decode["mma"] == ["HMMA.16816.F32.BF16"]
    assert (decode["spill_bytes"], decode["load_bytes"]) == (0, 16)
    assert 32 < decode["registers"] < 256 < decode["shared_bytes"]
    assert decode["loop"]["pipelined"]
    assert 1 < decode["loop"]["cost"] <= 5.5
    assert "per weight" in glowplug("inspect", "--target", "h100", "--max-tokens", 1)[1]


@pytest.mark.full
@pytest.mark.parametrize("target", ["sm120", "sm121"])
def test_every_product_of_fp8_by_fp8_has_the_block_scaled_instruction(glowplug, target):
    _, out, _ = glowplug("inspect", "qwen3-30b-a3b-fp8", "--target", target, "--json")
    binaries = json.loads(out)["binaries"]
    fp8 = {each["name"]: each["mma"] for each in binaries if "E4M3" in "".join(each["mma"])}
    assert {name.partition("[")[0] for name in fp8} == {"gemm", "joined_gemm", "expert_gemm"}
    assert all(opcode.startswith("QMMA.SF.") for mma in fp8.values() for opcode in mma)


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
