"""Fused blocks are warmed from a config, a spec or a profile of misses."""

import json
import tomllib

import pytest

import glowplug as gp
from glowplug.decoder import Residual
from glowplug.decoder.planning import select_block
from glowplug.errors import LateCompileWarning
from glowplug.jit import compiler
from glowplug.jit.guard import record_late_call
from glowplug.jit.runtime import offline_runtime
from glowplug.models import meta_modules, read_model
from glowplug.ops.limits import Limits

MODEL = "qwen3-30b-a3b-fp8"


def planned(model, **options):
    """Return the names of the units, and of all their binaries."""
    report = gp.warm_up(model, target="sm120", backend="triton", dry_run=True, **options)
    return [unit.name for unit in report.units], {b for unit in report.units for b in unit.binaries}


def fused_binaries(block, limits):
    plan = select_block(block, offline_runtime(gp.Target.parse("sm120")), "triton").plan
    return {binary.name for binary in plan.binaries(limits)}


def test_a_model_gets_its_fused_kernels_after_those_of_its_layers():
    (group,) = read_model(MODEL).blocks
    layer_units, layer_binaries = planned(MODEL, fuse=False)
    units, binaries = planned(MODEL)
    assert units == [*layer_units, f"fused {group.spec}"]
    assert binaries == layer_binaries | fused_binaries(group.spec, Limits()) != layer_binaries
    assert planned(MODEL, pdl="on") == planned(MODEL, pdl="off") == (units, binaries)


def test_a_blocks_spec_stands_for_its_layers_too():
    block = read_model(MODEL).blocks[0].spec
    _, layer_binaries = planned(block.layers)
    assert planned(block)[1] == layer_binaries | fused_binaries(block, Limits())


def test_a_block_that_its_back_end_refuses_has_no_unit():
    report = gp.warm_up(MODEL, target="sm120", backend="torch", dry_run=True)
    assert not any(unit.name.startswith("fused") for unit in report.units)


def test_saved_misses_keep_blocks_beside_layers(tmp_path):
    path = tmp_path / "misses.toml"
    block, layer = read_model(MODEL).blocks[0].spec, gp.GemmSpec(64, 128, format="nvfp4")

    def save(spec, max_tokens):
        with gp.freeze(on_miss="warn") as frozen:
            record_late_call(spec, Limits(max_tokens))
        return frozen.save_profile(path), tomllib.loads(path.read_text())["version"]

    # The block has five distinct layers, since k and v are equal.
    assert [save(layer, 1), save(block, 40), save(layer, 2)] == [(1, 1), (6, 2), (6, 2)]
    assert planned(path, tp=2)[1] == planned([block, layer], max_tokens=40)[1]


@pytest.mark.full
def test_a_block_that_compiled_late_is_warm_at_the_next_start(tmp_path, monkeypatch):
    config = {"model_type": "llama", "hidden_size": 64, "intermediate_size": 64, "vocab_size": 8}
    config |= {"num_attention_heads": 1, "num_hidden_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    spec = read_model(tmp_path, quantize="fp8_channel").blocks[0].spec
    path = tmp_path / "misses.toml"

    def start(name, on_miss):
        # A new target has a new runtime, which has loaded nothing.
        monkeypatch.setattr(compiler, "_builds", {})
        with gp.offline(gp.Target(name, 120, 170, 101376)):
            block = meta_modules.make_block(spec, "triton")
            if path.exists():
                gp.warm_up(path, backend="triton")
            with gp.freeze(on_miss) as frozen:
                residual = Residual(meta_modules.empty(1, 64, dtype=spec.dtype))
                inputs = meta_modules.decode_batch(spec.attention, 100)
                block.finish(block(residual, *inputs, meta_modules.decode_rotation(spec)))
        frozen.save_profile(path)
        return frozen.misses

    with pytest.warns(LateCompileWarning):
        assert start("first start of a block", "warn")
    assert [group.spec for group in read_model(path).blocks] == [spec]
    assert start("second start of a block", "raise") == []
