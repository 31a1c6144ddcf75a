"""Open each kind of stored file as a user would, and return as JSON what was found in it.

The recorder keeps the release's own answers in `contents.json`. A later release must give the same
ones, so nothing is returned that it may rightly change, such as a built-in variant or a message.
"""

import hashlib
import re
import shutil
import tomllib
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import torch

import glowplug as gp
from glowplug.jit import compiler
from tests.promises.support import command_json

Json = dict[str, Any]

# Each setting's flag, with another value than `profiles/model.toml` has.
_OTHER_SETTINGS = (
    "--dtype=bfloat16 --kv-dtype=bfloat16 --page-size=32 --activations=a16 --quantize=mxfp8 "
    "--separate-projections --tp=4 --sliced-experts"
)
_TABLE_SECTIONS = ("gemm.fp8_block", "gemm.fp8_channel", "moe.fp8_block", "attention")


def _pick(entry: Json, *keys: str) -> Json:
    return {key: entry[key] for key in keys}


def read_layers(release: Path, profile: str, flags: str = "") -> list[Json]:
    explained = command_json("explain", release / "profiles" / profile, *flags.split())
    assert not explained["unsupported"]
    return [_pick(layer, "op", "names", "count", "spec") for layer in explained["layers"]]


def read_token_counts(release: Path, profile: str) -> list[int]:
    """A module that is warmed together with a profile is told the profile's token counts."""
    provider = mock.Mock(spec=["get_b12x_warmup_unit"])
    provider.get_b12x_warmup_unit.return_value = None
    module = torch.nn.Module()
    module.b12x_warmup_provider = provider
    gp.warm_up([release / "profiles" / profile, module], dry_run=True)
    _, token_counts, _ = provider.get_b12x_warmup_unit.call_args.args
    return list(token_counts)


@cache
def tune_without_compiling(release: Path, target: str) -> Json:
    """A dry run of the tuner lists a table's variants, even if no candidate compiles."""
    only = [f"--only={section}" for section in _TABLE_SECTIONS]
    with (
        TemporaryDirectory() as scratch,
        mock.patch.object(compiler, "_compile", side_effect=RuntimeError),
    ):
        return command_json(
            "tune",
            release / "profiles/for_tables.toml",
            *("--dry-run", "--rounds=1", "--jobs=1", "--budget=60", f"--target={target}", *only),
            f"--tables={release / 'tables'}",
            f"--output={scratch}/unwritten.toml",
        )


def read_table(release: Path, target: str) -> Json:
    variants = {
        result["list"]: [tomllib.loads(f"v = {variant}")["v"] for variant in result["variants"]]
        for result in tune_without_compiling(release, target)["results"]
    }
    explained = command_json(
        "explain",
        release / "profiles/for_tables.toml",
        f"--target={target}",
        f"--tables={release / 'tables' / target}.toml",
    )
    first_quantized = [
        min(r["min_tokens"] for r in layer["routes"] if r["activations"] == "quantized")
        for layer in explained["layers"]
        if layer["op"] != "attention"
    ]
    return {
        "variants": variants,
        "first quantized token count": first_quantized,
        "measured_on": _pick(explained["measured_on"], *_TABLE_SECTIONS),
    }


def read_suite_without_running(release: Path, suite: str) -> Json:
    # A suite that cannot run gave the status 0 in b914fa9, and has given 1 since.
    report = command_json("bench", release / "suites" / suite, "--budget=1e-9", statuses=(0, 1))
    assert report["error"] is None
    (skipped,) = report["skipped"]
    found = {
        "suite": skipped["suite"],
        "goals": [_pick(goal, "name", "against", "at_least", "cases") for goal in report["goals"]],
    }
    # A warmup suite has no goals, so only the message tells how many cases it has.
    if suite == "warmup.toml":
        found["cases"] = int(re.search(r"of (\d+) cases", skipped["reason"])[1])
    return found


@cache
def run_host_suites(release: Path) -> Json:
    """Run the suites that need no GPU against the stored result, in which all is far faster."""
    suites = release / "suites/launch.toml", release / "suites/reload.toml"
    return command_json("bench", *suites, "--compare", release / "result.json", statuses=(1,))


def read_host_suites(release: Path) -> list[Json]:
    keys = "id", "suite", "op", "model", "spec", "tokens", "failure"
    return [_pick(result, *keys) for result in run_host_suites(release)["results"]]


def read_result(release: Path) -> Json:
    comparison = run_host_suites(release)["comparison"]
    times = {each["id"]: each["old_us"] for each in comparison["regressions"]}
    return _pick(comparison, "baseline_machine", "compared") | {"time_us": times}


def _cache_contents(folder: Path) -> Json:
    info = command_json("cache", "info", "--cache-dir", folder)
    verified = command_json("cache", "verify", "--cache-dir", folder)
    pruned = command_json("cache", "prune", "--dry-run", "--days=100000", "--cache-dir", folder)
    binaries = (file for file in folder.rglob("*") if file.suffix in (".cubin", ".o"))
    return {
        "groups": [_pick(g, "backend", "target", "binaries", "toolchain") for g in info["groups"]],
        "entries": verified["entries"],
        "damaged": verified["damaged"],
        "to prune": pruned["removed"],
        "checksums": sorted(hashlib.sha256(file.read_bytes()).hexdigest() for file in binaries),
    }


def read_cache(release: Path) -> Json:
    with TemporaryDirectory() as scratch:
        return _cache_contents(shutil.copytree(release / "cache", Path(scratch, "cache")))


def _import_bundle(bundle: Path) -> Json:
    with TemporaryDirectory() as folder:
        imported = command_json("cache", "import", bundle, "--cache-dir", folder)
        return _pick(imported, "binaries", "added", "targets") | _cache_contents(Path(folder))


def read_bundle(release: Path) -> Json:
    return _import_bundle(release / "bundle.zip")


def read_exported_cache(release: Path) -> Json:
    with TemporaryDirectory() as scratch:
        folder = shutil.copytree(release / "cache", Path(scratch, "cache"))
        command_json("cache", "export", Path(scratch, "new.zip"), "--cache-dir", folder)
        return _import_bundle(Path(scratch, "new.zip"))


READERS: dict[str, Callable[[Path], Any]] = {
    "profile": partial(read_layers, profile="model.toml"),
    "profile under flags": partial(read_layers, profile="model.toml", flags=_OTHER_SETTINGS),
    "profile with default settings": partial(read_layers, profile="for_tables.toml"),
    "profile's token counts": partial(read_token_counts, profile="model.toml"),
    "saved misses": partial(read_layers, profile="misses.toml"),
    "saved misses under flags": partial(read_layers, profile="misses.toml", flags=_OTHER_SETTINGS),
    "saved misses' token counts": partial(read_token_counts, profile="misses.toml"),
    "table of a user": partial(read_table, target="sm121"),
    "table of the tuner": partial(read_table, target="sm120"),
    "suite for the device": partial(read_suite_without_running, suite="device.toml"),
    "suite for generation": partial(read_suite_without_running, suite="generate.toml"),
    "suite for warmup": partial(read_suite_without_running, suite="warmup.toml"),
    "suites for the host": read_host_suites,
    "benchmark result": read_result,
    "cache": read_cache,
    "cache exported again": read_exported_cache,
    "bundle": read_bundle,
}


def find_differences(path: str, old: Any, new: Any) -> list[str]:
    """Return each value of `old` that `new` lacks or has changed. Objects may gain keys."""
    if isinstance(old, dict) and isinstance(new, dict):
        differences = [f"{path}.{key} is gone" for key in old if key not in new]
        for key in old:
            if key in new:
                differences += find_differences(f"{path}.{key}", old[key], new[key])
        return differences
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        differences = []
        for index, (before, now) in enumerate(zip(old, new, strict=True)):
            differences += find_differences(f"{path}[{index}]", before, now)
        return differences
    return [] if old == new else [f"{path} was {old!r} and is {new!r}"]
