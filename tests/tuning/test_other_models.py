"""A model that is warm stays warm, whatever choices a later warmup puts in force."""

import pytest
import torch

import glowplug as gp
from glowplug.backends.choices import choices_in_force
from glowplug.decoder.planning import select_block
from glowplug.jit.runtime import Runtime, standing_in
from glowplug.models import read_model
from glowplug.ops.limits import Limits
from glowplug.selection import select_on
from glowplug.tuning.records import write_records
from glowplug.warmup.head_start import start_building
from tests.cli.test_explain_choices import found_for
from tests.tuning.stored import RTX5090
from tests.tuning.world import DEFAULTS, OTHER_SPEC, SPEC, World, kernels_of, planted


def speed(spec, kernel, tokens):
    """Tile 3 wins above 8 tokens."""
    return tokens * (0.5 if kernel == 3 and tokens > 8 else 1)


def warm_layer(folder):
    layer = gp.Linear(gp.quantize(torch.randn(SPEC.n, SPEC.k), "bf16"))
    gp.warm_up(layer, max_tokens=128, cache_dir=folder)
    return layer


def call_frozen(layer):
    with gp.freeze():
        for tokens in 1, 128:
            layer(torch.ones(tokens, SPEC.k, dtype=torch.bfloat16))


def test_tuning_other_layers_keeps_a_plan_that_knows_what_is_warm(tmp_path):
    with World(planted).started() as world:
        layer = warm_layer(tmp_path)
        report = gp.warm_up(OTHER_SPEC, max_tokens=8, tune=1, cache_dir=tmp_path)
        call_frozen(layer)
    assert (len(world.timed) > 0, len(report.units)) == (True, 1)


def test_choices_that_a_smaller_warmup_finds_are_loaded_for_the_earlier_limits(tmp_path):
    World(speed).warm_up(tmp_path / "tuned", tune=100)
    with World(speed).started() as world:
        layer = warm_layer(tmp_path / "empty")
        report = gp.warm_up(SPEC, max_tokens=8, cache_dir=tmp_path / "tuned")
        call_frozen(layer)
    assert world.last_call == (SPEC, 3, 128)
    assert [unit.count for unit in report.units] == [1, 0]


@pytest.mark.parametrize(
    "look",
    [
        lambda: gp.warm_up(SPEC, dry_run=True),
        lambda: start_building([SPEC], torch.device("cpu"), "auto").wait(),
    ],
    ids=["a dry run", "the head start of a load"],
)
def test_what_loads_no_kernels_changes_no_choice_of_a_warm_layer(tmp_path, monkeypatch, look):
    World(speed).warm_up(tmp_path / "tuned", tune=100)
    monkeypatch.setenv("GLOWPLUG_CACHE_DIR", str(tmp_path / "tuned"))
    with World(speed).started():
        layer = warm_layer(tmp_path / "empty")
        look()
        call_frozen(layer)
        assert kernels_of(SPEC) == DEFAULTS


class Loader(Runtime):
    """Notes which binaries are loaded, and compiles none."""

    compiles = False


@pytest.mark.full
def test_an_earlier_fused_block_gets_the_kernels_of_its_new_choices(tmp_path):
    runtime, limits = Loader(RTX5090, torch.device("meta")), Limits(max_tokens=64)
    block = read_model("llama-3.1-8b", quantize="fp8_channel").blocks[0].spec
    options = {"backend": "triton", "cache_dir": tmp_path}

    def binaries():
        return set(select_block(block, runtime, "triton").plan.binaries(limits))

    with standing_in(runtime, "meta"):
        gp.warm_up(block, max_tokens=limits.max_tokens, **options)
        before = binaries()
        joined = select_block(block, runtime, "triton").plan.joined_specs[0]
        write_records(tmp_path, RTX5090, found_for(select_on(joined, runtime, "triton"), stages=2))
        # Another model has one layer as wide as the block's Q, K and V.
        gp.warm_up(joined, max_tokens=1, **options)
    assert choices_in_force(runtime)
    assert binaries() != before
    assert binaries() <= runtime._launchers.keys()
