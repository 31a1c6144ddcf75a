"""Warmup from an int4 checkpoint's config names every binary that the loaded model launches."""

import pytest
import torch

import glowplug as gp
from glowplug.jit.runtime import standing_in
from tests.backends.triton.test_block_product_plans import Recorder
from tests.checkpoints.int4_exports import EXPORTS, Export
from tests.hf.test_int4 import ACT_ORDER, exported

MAX_TOKENS = 600


@pytest.mark.parametrize(
    ("family", "export"),
    [
        pytest.param(family, export, marks=[] if quick else pytest.mark.full)
        for family in ("llama", "qwen3_moe", "phi3")
        for export in (*EXPORTS, Export("gptq", 96, act_order=True))
        for quick in [(family, export) == ("qwen3_moe", ACT_ORDER)]
    ],
    ids=str,
)
def test_the_config_names_every_binary(family, export, tmp_path):
    exported(tmp_path, family, export)
    options = {"target": "sm90", "max_tokens": MAX_TOKENS, "dtype": torch.float16}
    report = gp.warm_up(tmp_path, dry_run=True, **options)
    planned = {name for unit in report.units for name in unit.binaries}

    model, runtime = gp.hf.load(tmp_path, device="cpu", dtype=torch.float16), Recorder("sm90")
    with standing_in(runtime, "meta"):
        model.to("meta")
        for prompt in 2, 17, 33, 65, 130, MAX_TOKENS:
            cache = gp.hf.PagedCache()
            for count in prompt, 1:
                model(torch.empty(1, count, dtype=torch.long, device="meta"), None, None, cache)
    launched = [binary for binary, _ in runtime.launches]
    assert any(binary.constants.get("FORMAT") == "int4" for binary in launched)
    assert {binary.name for binary in launched} <= planned
