"""The fused blocks of a model that `gp.hf.load` has split, on the meta device."""

import json

import pytest

import glowplug as gp
from tests.parallel.support import fake_group
from tests.support import SHARED, needs_shared

pytest.importorskip("transformers")

from tests.hf.test_launch_counts import (
    launched,  # noqa: F401  (a fixture)
    launches_per_block,
    run_every_size,
    save_config,
)

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")


@pytest.mark.slow
def test_a_dense_block_takes_two_more_launches(tmp_path, launched):  # noqa: F811
    with gp.offline("rtx5090"):
        whole = launches_per_block("llama", tmp_path, launched)
        with fake_group(2) as group:
            split = launches_per_block("llama", tmp_path, launched, group=group)
    assert split - whole == {"sum_splits": 2}


@pytest.mark.parametrize(
    ("name", "quantize"),
    [
        pytest.param("llama", "fp8_channel", marks=pytest.mark.slow),
        pytest.param("llama", "nvfp4", marks=pytest.mark.full),
        pytest.param("qwen3-moe", "fp8_block", marks=pytest.mark.full),
    ],
)
def test_the_config_lists_all_that_a_rank_launches(name, quantize, tmp_path, launched):  # noqa: F811
    folder = save_config(tmp_path, name, num_blocks=2)
    report = gp.warm_up(folder, target="sm120", dry_run=True, quantize=quantize, tp=4)
    listed = {binary for unit in report.units for binary in unit.binaries}
    with gp.offline("rtx5090"), fake_group(4, rank=3) as group:
        model = gp.hf.load(folder, device="meta", quantize=quantize, group=group)
        run_every_size(model)
        assert len(model.glowplug_report.fused) == 2
        own_report = gp.warm_up(model, dry_run=True)
    assert {binary.name for binary in launched} <= listed
    assert {binary for unit in own_report.units for binary in unit.binaries} == listed


@needs_shared
@pytest.mark.full
def test_nothing_compiles_after_warming_llama_70b_for_4_ranks(tmp_path, monkeypatch):
    monkeypatch.setattr("glowplug.jit.compiler._builds", {})
    for file in (SHARED / "configs" / "Llama-3.1-70B-Instruct-FP8").iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    gp.warm_up(tmp_path, target="sm120", tp=4)
    # All blocks are equal, so two of them launch what eighty do.
    config = json.loads((tmp_path / "config.json").read_text()) | {"num_hidden_layers": 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    # A card that no other test has loaded binaries for.
    card = gp.Target("split", 120, 170, gp.Target.parse("sm120").shared_bytes)
    with gp.offline(card), fake_group(4, rank=1) as group, gp.freeze():
        model = gp.hf.load(tmp_path, device="meta", group=group)
        run_every_size(model)
        assert len(model.glowplug_report.fused) == 2
        for kind in "SEQUENCE_PARALLEL", "ASYNC_TP":
            monkeypatch.setenv(f"GLOWPLUG_{kind}_TOKENS", "1")
            run_every_size(model)
