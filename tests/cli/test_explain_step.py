"""What `glowplug explain` says of blocks, a step and memory, and the flags that change those."""

import json

import pytest
import torch

NVFP4 = "explain", "llama-3.1-8b", "--quantize", "nvfp4", "--target", "sm120"


def test_a_fused_model_shows_its_launches(glowplug):
    result = json.loads(glowplug(*NVFP4, "--json")[1])
    (block,) = result["blocks"]
    assert (block["fused"], block["count"], result["unfused"]) == (True, 32, [])
    assert block["launches"] == len(block["kernels"]) <= 9
    # The final norm and the head follow the blocks.
    assert result["step"]["launches_at_least"] == 32 * block["launches"] + 2
    text = glowplug(*NVFP4)[1]
    assert f"launches: at least {result['step']['launches_at_least']}" in text
    assert block["kernels"][-1] in text


def test_an_unfused_block_has_its_reason(glowplug):
    result = json.loads(glowplug(*NVFP4, "--no-fuse", "--json")[1])
    assert result["blocks"] == []
    assert result["unfused"] == [{"count": 32, "reason": "the setting fuse is off"}]
    assert "the setting fuse is off" in glowplug(*NVFP4, "--no-fuse")[1]

    (block,) = json.loads(glowplug(*NVFP4, "--backend", "torch", "--json")[1])["blocks"]
    assert (block["fused"], block["launches"]) == (False, None)
    assert block["reason"].startswith("torch: ")


def test_flags_set_the_context_the_limits_and_the_head(glowplug):
    flags = "--context=100", "--max-seqs=2", "--max-seq-len=640", "--quantize-head=fp8_channel"
    result = json.loads(glowplug(*NVFP4, *flags, "--pdl=off", "--json")[1])
    per_token, head = 2 * 32 * 8 * 128 * 2, 128256 * (4096 + 4)
    assert result["step"]["bytes"]["kv_cache"] == 100 * per_token
    assert result["memory"]["kv_at_limits"] == 2 * 640 * per_token
    assert result["memory"]["head"] == result["step"]["bytes"]["head"] == head
    assert "KV cache 12.50 MiB" in glowplug(*NVFP4, *flags)[1]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("explain llama-3.1-8b --context 0", "--context must be between"),
        ("explain llama-3.1-8b --max-seqs 0", "max_seqs must be between"),
        ("warmup llama-3.1-8b --pdl maybe", "unknown pdl 'maybe'"),
        ("inspect llama-3.1-8b --quantize-head fp7", "unknown format 'fp7'"),
        ("generate . --prompt a --pdl maybe", "unknown --pdl 'maybe'"),
    ],
)
def test_a_bad_flag_is_named(glowplug, command, message):
    status, out, err = glowplug(*command.split())
    assert (status, out) == (2, "")
    assert message in err


def test_generate_hands_its_settings_to_load(glowplug, tmp_path, monkeypatch):
    pytest.importorskip("transformers", reason="needs the dev extra")
    given = []

    def fail_to_load(model, **options):
        given.append((options["fuse"], options["quantize_head"], options["pdl"]))
        raise ValueError("no weights")

    monkeypatch.setattr("glowplug.hf.text.load_tokenizer", lambda model: None)
    monkeypatch.setattr("glowplug.hf.text.encode", lambda *_: torch.zeros(1, 1))
    monkeypatch.setattr("glowplug.hf.load", fail_to_load)
    for flags in (), ("--no-fuse", "--quantize-head=nvfp4", "--pdl=off"):
        assert "no weights" in glowplug("generate", tmp_path, "--prompt=a", *flags)[2]
    assert given == [(True, None, "auto"), (False, "nvfp4", "off")]
