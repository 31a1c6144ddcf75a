"""What `glowplug warmup` builds from Gemma's configs is all that the loaded models launch."""

import json

import pytest

from tests.hf.support import transformers  # noqa: F401
from tests.support import SHARED, needs_shared, python

SERVE = """
import json, sys, torch, glowplug as gp
from tests.support import triton_compiles

folder, target, argument, quantize = sys.argv[1:]

def step(model, cache, rows, count, **inputs):
    ids = torch.empty(rows, count, dtype=torch.long, device="meta")
    model(input_ids=ids, past_key_values=cache, **inputs)

with gp.offline(target), triton_compiles() as events:
    model = gp.hf.load(folder, device="meta", quantize=quantize or None)
    warmup = gp.warm_up(model, max_tokens=600)
    with gp.freeze():
        for rows, count in (1, 2), (1, 17), (1, 600), (3, 40), (33, 9):
            types = torch.zeros(rows, count, dtype=torch.long)
            types[0, :count // 2 + 1] = 1
            for inputs in {}, {argument: types}:
                cache = gp.hf.PagedCache()
                step(model, cache, rows, count, **inputs)
                step(model, cache, rows, 1)
                step(model, cache, rows, 3)
    report = model.glowplug_report
    late = sum(not hit for _, hit in events)
    print(json.dumps([warmup.compiled, late, dict(report.unsupported), len(report.fused)]))
"""


@needs_shared
@pytest.mark.full
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("target", ["sm90", "sm120"])
@pytest.mark.parametrize(
    ("name", "argument", "quantize"),
    [
        ("gemma-3-multimodal", "token_type_ids", "fp8_block"),
        ("Gemma-4-31B-IT-NVFP4", "mm_token_type_ids", ""),
    ],
)
def test_nothing_compiles_late(name, argument, quantize, target, glowplug):
    folder = SHARED / "configs" / name
    flags = ["--target", target, "--max-tokens", 600, "--json"]
    status, _, _ = glowplug(
        "warmup", folder, *flags, *(["--quantize", quantize] if quantize else [])
    )
    assert status == 0
    output = python("-c", SERVE, folder, target, argument, quantize).stdout
    compiled, late, unsupported, fused = json.loads(output)
    assert (compiled, late, unsupported) == (0, 0, {})
    config = json.loads((folder / "config.json").read_text())
    assert fused == config["text_config"]["num_hidden_layers"]
