"""Have a release write each kind of file that its users store. Only the recorder imports this.

Some files cannot be had from the public API without a GPU. The functions that write those import
the release's own private code, and may need new import paths for the next release.
"""

import json
import os
import shutil
import subprocess
import sys
import time
import warnings
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import save_file

import glowplug as gp
from tests.promises import layers
from tests.promises.support import command_json

# Profiles, tables and suites as users write them.
INPUTS = Path(__file__).with_name("inputs")


def write_misses(path: Path) -> None:
    """Call a layer of each kind with no warmup, and with more tokens than the default limit."""
    tokens = 9000
    with (
        warnings.catch_warnings(action="ignore"),
        gp.offline("sm120"),
        gp.freeze(on_miss="warn") as frozen,
    ):
        linear = layers.LAYERS["linear-nvfp4-calibrated"]("auto").to("meta")
        moe = layers.LAYERS["moe-mxfp4-biases-expert-map"]("auto").to("meta")
        attention = layers.LAYERS["attention-fp8-sinks"]("auto").to("meta")
        with torch.device("meta"):
            linear(torch.empty(tokens, 160).bfloat16())
            moe(torch.empty(4, 64).bfloat16(), torch.empty(4, 2).int(), torch.empty(4, 2))
            caches = torch.empty(2, 8, 16, 2, 16, dtype=torch.float8_e4m3fn)
            batch = torch.empty(3, 5).int(), torch.empty(3).int(), torch.empty(4).int()
            attention(torch.empty(3, 4, 16).bfloat16(), *caches, *batch, max_query_len=1)
    assert frozen.save_profile(path) == 3


def write_tuned_table(path: Path) -> None:
    """Write the user's variants again with the tuner's writer, as if it had measured them."""
    from glowplug.backends.triton.tables import Table, read_table

    sections = read_table(INPUTS / "tables/sm121.toml").sections
    measured_on = "NVIDIA GeForce RTX 5090, Triton 3.8.0, 2026-01-01, shapes of a made-up model"
    names = "gemm.fp8_block", "gemm.fp8_channel", "moe.fp8_block", "attention"
    tuned = {name: replace(sections[name], measured_on=measured_on) for name in names}
    path.write_text(Table(120, tuned).to_toml())


def write_result(folder: Path) -> None:
    """The clock runs 1000 times too slowly, so that `--compare` later reports every stored time."""
    clock = time.perf_counter

    def slow_clock() -> float:
        return clock() / 1000

    suites = folder / "suites/launch.toml", folder / "suites/reload.toml"
    with mock.patch.object(time, "perf_counter", slow_clock):
        command_json("bench", *suites, "--output", folder / "result.json")


def write_cache(folder: Path, profile: Path) -> None:
    """Build Triton's binaries for one card, and b12x's, with their receipt, for another."""
    from glowplug.jit.cache import Entry, read_record

    built = folder.with_name("built")
    # Line numbers in a binary come with the paths of its sources.
    environment = os.environ | {"TRITON_DISABLE_LINE_INFO": "1", "GLOWPLUG_B12X": "1"}
    for target, backend in ("sm90", "triton"), ("rtx5090", "b12x"):
        options = "--target", target, "--backend", backend, "--cache-dir", built, "--strict"
        command = [sys.executable, "-m", "glowplug", "warmup", profile, *options]
        subprocess.run(command, env=environment, check=True)
    for record in built.glob("v1/*/entry.json"):
        files = Entry(built, record.parent.name).read()
        for name in [name for name in files if name.endswith(".json")]:
            # Triton notes where it is installed.
            files[name] = json.dumps(json.loads(files[name]) | {"extern_libs": []}).encode()
        Entry(folder, record.parent.name).write(files, read_record(record)["about"])
    shutil.copytree(built / "b12x", folder / "b12x", ignore=shutil.ignore_patterns("*.lock"))
    shutil.rmtree(built)


def _check_that_layouts_save_alike(name: str, file: Path) -> None:
    """A state dict is the same from every back end's layout, so one file stands for all."""
    from glowplug.jit.runtime import offline_runtime, standing_in

    for target in "sm89", "sm90", "sm100", "sm120":
        with standing_in(offline_runtime(gp.Target.parse(target)), "cpu"):
            state = layers.load_layer(file, "triton").state_dict()
        again = file.with_suffix(".again")
        save_file(state, again)
        assert again.read_bytes() == file.read_bytes(), f"{name} is saved otherwise on {target}"
        again.unlink()


def write_weights(folder: Path) -> dict[str, dict[str, str]]:
    """Save layers and models, and their outputs. Return the fingerprints of their weights."""
    from transformers import AutoConfig

    fingerprints, outputs = {}, {}
    (folder / "state_dicts").mkdir()
    for name, make in layers.LAYERS.items():
        layer, key = make("torch"), f"state_dicts/{name}.safetensors"
        save_file(layer.state_dict(), folder / key)
        _check_that_layouts_save_alike(name, folder / key)
        fingerprints[key], outputs[key] = (
            layers.weight_fingerprints(layer),
            layers.call_layer(layer),
        )
    for name, (config, _) in layers.MODELS.items():
        model = layers.make_model(name, AutoConfig.for_model(**config))
        key = f"save_pretrained/{name}"
        model.save_pretrained(folder / key)
        fingerprints[key], outputs[key] = (
            layers.weight_fingerprints(model),
            layers.call_model(model),
        )
    save_file(outputs, folder / "outputs.safetensors")
    return fingerprints


def write_files(folder: Path) -> None:
    """Write everything but weights."""
    shutil.copytree(INPUTS, folder, dirs_exist_ok=True)
    write_misses(folder / "profiles/misses.toml")
    write_tuned_table(folder / "tables/sm120.toml")
    write_result(folder)
    write_cache(folder / "cache", folder / "profiles/one_gemm.toml")
    command_json("cache", "export", folder / "bundle.zip", "--cache-dir", folder / "cache")
