"""The table of published configs in docs/models.md is true."""

import re
from pathlib import Path

import pytest
import torch

import glowplug as gp
from glowplug.decoder.planning import select_block
from glowplug.jit.runtime import Runtime, offline_runtime
from glowplug.models import read_model
from glowplug.ops.limits import Limits
from glowplug.selection import select_on
from tests.support import SHARED, needs_shared

pytestmark = needs_shared

FOLDERS = sorted(path for path in (SHARED / "configs").glob("*") if path.is_dir())
MUST_BE_IN_FULL = [
    "DeepSeek-V3",
    "Llama-2-7B-AWQ",
    "Qwen3-Next-80B-A3B-Thinking",
    "Qwen3.6-35B-A3B-NVFP4",
    "gemma-3-multimodal",
    "Gemma-4-31B-IT-NVFP4",
]
KINDS_OF_ATTENTION = {"attention": "paged", "latent_attention": "MLA", "delta_net": "DeltaNet"}
IN_FULL = "In full"
TARGETS = [gp.Target.parse(name) for name in ("sm90", "sm100", "sm120")]


def documented_rows():
    page = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
    section = page.partition("\n## Published models\n")[2].partition("\n## ")[0]
    lines = [line for line in section.splitlines() if line.startswith("| `")]
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]
    return {name.strip("`"): cells for name, *cells in rows}


def fused_blocks(model, runtime):
    return [g for g in model.blocks if select_block(g.spec, runtime, "triton").plan is not None]


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_each_row(folder):
    rows = documented_rows()
    assert rows.keys() == {each.name for each in FOLDERS}
    formats, attention, fused, coverage = rows[folder.name]
    if not (folder / "config.json").exists():
        assert "no `config.json`" in coverage
        return
    model = read_model(folder)
    specs = [group.spec for group in model.layers]
    quantized = {getattr(spec, "format", "bf16") for spec in specs} - {"bf16"}
    assert set(re.findall(r"`(\w+)`", formats)) == (quantized or {"bf16"})
    kinds = [word for op, word in KINDS_OF_ATTENTION.items() if op in {spec.op for spec in specs}]
    assert attention == (", ".join(kinds) or "transformers'")
    assert set(re.findall(r"`(\w+)`", coverage)) == model.unsupported.keys()
    assert (coverage == IN_FULL) == (not model.unsupported)
    assert coverage == IN_FULL or folder.name not in MUST_BE_IN_FULL
    for target in TARGETS:
        runtime = offline_runtime(target)
        for spec in specs:
            # Plain torch is the fast path only for a dense product.
            is_dense = spec.op == "gemm" and spec.format == "bf16"
            assert is_dense or not select_on(spec, runtime, "auto").plan.is_fallback, spec
        is_fused = not model.unfused and fused_blocks(model, runtime) == list(model.blocks)
        assert fused == ("Yes" if is_fused else "No")


@pytest.mark.full
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", MUST_BE_IN_FULL)
def test_the_loaded_model_launches_only_what_its_config_warms(name, monkeypatch):
    pytest.importorskip("transformers", reason="needs the dev extra")
    folder, limits, runtime = SHARED / "configs" / name, Limits(), offline_runtime(TARGETS[0])
    specs = read_model(folder)
    selections = [select_on(group.spec, runtime, "auto") for group in specs.layers]
    selections += [select_block(group.spec, runtime, "auto") for group in specs.blocks]
    units = filter(None, (selection.warmup_unit(limits) for selection in selections))
    warmed = {binary for unit in units for binary in getattr(unit.compile, "binaries", ())}

    launched = set()
    monkeypatch.setattr(Runtime, "launch", lambda _, binary, *__: launched.add(binary))
    with gp.offline(TARGETS[0]), torch.no_grad():
        model = gp.hf.load(folder, device="meta", strict=True)
        assert len(model.glowplug_report.fused) == sum(group.count for group in specs.blocks)
        for rows, prompt in (1, 300), (5, 7):
            cache = gp.hf.PagedCache()
            for tokens in prompt, 40, 1:
                input_ids = torch.zeros(rows, tokens, dtype=torch.long, device="meta")
                model(input_ids=input_ids, past_key_values=cache)
    assert len(launched) > 3
    assert not [binary.name for binary in launched - warmed]
