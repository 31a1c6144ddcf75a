"""The second promise: what a release stored opens whole."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import glowplug as gp
from tests.promises import layers, readers
from tests.promises.support import (
    RELEASES,
    assert_no_breaks,
    command_json,
    each_release,
    read_json,
    recorded_cases,
)


@pytest.mark.parametrize(("release", "name", "recorded"), recorded_cases("contents.json"))
def test_a_stored_file_has_the_contents_that_its_release_read(release, name, recorded):
    assert_no_breaks(readers.find_differences(name, recorded, readers.READERS[name](release)))


@each_release
@pytest.mark.parametrize("name", ["model.toml", "misses.toml"])
def test_a_profiles_limits_act_as_the_same_arguments_do(release, name):
    profile = release / "profiles" / name
    limits = tomllib.loads(profile.read_text())["limits"]

    def work(**arguments):
        report = gp.warm_up(profile, dry_run=True, **arguments)
        return [(unit.binaries, unit.scratch_bytes) for unit in report.units]

    assert work() == work(**limits)
    assert work() != work(max_tokens=8192, max_seqs=256, max_seq_len=32768)


@each_release
def test_freeze_keeps_the_misses_that_were_saved_before(release, tmp_path):
    (tmp_path / "profiles").mkdir()
    profile = shutil.copy(release / "profiles/misses.toml", tmp_path / "profiles")
    recorded = read_json(release / "contents.json")["saved misses"]
    with gp.freeze(on_miss="warn") as frozen:
        pass
    assert frozen.save_profile(profile) == len(recorded)
    found = readers.read_layers(tmp_path, "misses.toml")
    assert_no_breaks(readers.find_differences("layers", recorded, found))


@each_release
def test_a_spec_in_stored_json_can_be_made_again(release):
    kinds = {"gemm": gp.GemmSpec, "moe": gp.MoeSpec, "attention": gp.AttentionSpec}
    stored = read_json(release / "contents.json")["profile"]
    for entry in stored + read_json(release / "result.json")["results"]:
        spec = kinds[entry["op"]](**entry["spec"])
        assert_no_breaks(readers.find_differences("spec", entry["spec"], spec.to_dict()))


@each_release
def test_warmup_rebuilds_stale_binaries_and_harms_none(release, tmp_path):
    # The stored binaries were built with another setting of Triton's, so they are stale.
    folder = shutil.copytree(release / "cache", tmp_path / "cache")
    before = command_json("cache", "verify", "--cache-dir", folder)
    profile = release / "profiles/one_gemm.toml"
    report = command_json("warmup", profile, "--target=sm90", "--cache-dir", folder)
    after = command_json("cache", "verify", "--cache-dir", folder)
    assert report["binaries"] > 0
    assert after["entries"] == before["entries"] + report["binaries"]


def assert_holds_the_stored_weights(module, output, release, name, recorded):
    """Weights and scales must have the same bits. The output shows biases, sinks and the rest."""
    assert_no_breaks(readers.find_differences(name, recorded, layers.weight_fingerprints(module)))
    assert worst_row_error(output, release, name) < 2e-2


def worst_row_error(output, release, name):
    expected = load_file(release / "outputs.safetensors")[name].float()
    error = (output.float() - expected).norm(dim=-1)
    return (error / expected.norm(dim=-1).clamp_min(1e-6)).max().item()


def load_state_dict(layer, file):
    layer.load_state_dict(load_file(file))


def assign_on_meta(layer, file):
    layer.to("meta").load_state_dict(load_file(file), assign=True)


def reload(layer, file):
    assert gp.WeightManager(layer).reload(file).graphs_valid


def load_on_meta(layer, file):
    gp.WeightManager(layer.to("meta")).load(file, "cpu")


@pytest.mark.parametrize(
    ("release", "name", "recorded"), recorded_cases("weights.json", "state_dicts/")
)
def test_a_state_dict_loads_in_every_way(release, name, recorded):
    for load in load_state_dict, assign_on_meta, reload, load_on_meta:
        # Not the recorder's seed.
        torch.manual_seed(1)
        layer = layers.LAYERS[Path(name).stem]("auto")
        assert worst_row_error(layers.call_layer(layer), release, name) > 0.1
        load(layer, release / name)
        assert_holds_the_stored_weights(layer, layers.call_layer(layer), release, name, recorded)


_LOAD_INTO_TRITON_LAYOUTS = """
import json, pathlib, sys
from glowplug.testing import use_interpreter
from tests.promises.layers import load_layer, weight_fingerprints

found = {}
for target in "sm90", "sm120":
    use_interpreter(target)
    files = map(pathlib.Path, sys.argv[1:])
    found[target] = {str(file): weight_fingerprints(load_layer(file, "triton")) for file in files}
print(json.dumps(found))
"""


def test_state_dicts_load_into_tritons_layouts():
    # With no GPU, only a process that interprets can pack weights for Triton.
    recorded = {
        str(release / name): fingerprints
        for release in RELEASES
        for name, fingerprints in read_json(release / "weights.json").items()
        if name.startswith("state_dicts/")
    }
    printed = subprocess.check_output(
        [sys.executable, "-c", _LOAD_INTO_TRITON_LAYOUTS, *recorded],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""},
    )
    expected = {"sm90": recorded, "sm120": recorded}
    assert_no_breaks(readers.find_differences("weights", expected, json.loads(printed)))


@pytest.mark.parametrize(
    ("release", "name", "recorded"), recorded_cases("weights.json", "save_pretrained/")
)
@pytest.mark.parametrize("made_by", ["convert", "load"])
def test_a_saved_model_reloads(release, name, recorded, made_by, tmp_path):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(1)
    config, family = AutoConfig.from_pretrained(release / name), Path(name).name
    if made_by == "convert":
        model = layers.make_model(family, config)
    else:
        AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
        model = gp.hf.load(tmp_path, device="cpu", activations="a16", **layers.MODELS[family][1])
    assert worst_row_error(layers.call_model(model), release, name) > 0.1
    assert gp.WeightManager(model).reload(release / name).graphs_valid
    assert_holds_the_stored_weights(model, layers.call_model(model), release, name, recorded)
