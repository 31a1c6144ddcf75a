"""The JSON that commands and reports give, described by the paths and types of its fields."""

import json
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import glowplug as gp
from tests.promises import objects, readers
from tests.promises.support import command_json

# The keys of these objects are data, such as the names of installed packages, and not fields.
_MAPS = ("loads", "measured_on", "peers", "reasons", "rejected", "toolchain", "versions")
_TYPES = {
    dict: "object",
    list: "list",
    str: "text",
    bool: "boolean",
    int: "number",
    float: "number",
}


def describe_fields(data: Any) -> dict[str, str | None]:
    """Return the type of each field by its path, such as `layers[].spec.n`. None is for null."""
    types: dict[str, str | None] = {}
    for path, value in _walk("", json.loads(json.dumps(data))):
        types[path] = types.get(path) or _TYPES.get(type(value))
    return {path.removeprefix("."): kind for path, kind in types.items() if path}


def _walk(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    yield path, value
    if isinstance(value, list):
        for item in value:
            yield from _walk(f"{path}[]", item)
    elif isinstance(value, dict):
        is_map = path.rpartition(".")[2] in _MAPS
        for key, item in value.items():
            yield from _walk(f"{path}.{'*' if is_map else key}", item)


def find_breaks(old: dict[str, str | None], new: dict[str, str | None]) -> list[str]:
    """Return each field that is gone or has another type. One that was null may have any."""
    breaks = []
    for path, kind in old.items():
        if path not in new:
            breaks.append(f"{path} is gone")
        elif kind is not None and new[path] != kind:
            breaks.append(f"{path} was {kind} and is {new[path] or 'null'}")
    return breaks


def _config_with_unsupported_part(scratch: Path) -> Path:
    """Chunked attention is what Glowplug does not cover."""
    decoder = {
        "model_type": "mistral",
        "vocab_size": 256,
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "layer_types": ["full_attention", "chunked_attention"],
    }
    config = {"model_type": "llava", "text_config": decoder, "vision_config": {"hidden_size": 64}}
    (scratch / "config.json").write_text(json.dumps(config))
    return scratch / "config.json"


def _explain(release: Path, scratch: Path) -> Any:
    return command_json("explain", release / "profiles/model.toml")


def _explain_config(release: Path, scratch: Path) -> Any:
    return command_json("explain", _config_with_unsupported_part(scratch))


def _warmup(release: Path, scratch: Path) -> Any:
    return command_json("warmup", release / "profiles/one_gemm.toml")


def _warmup_dry_run(release: Path, scratch: Path) -> Any:
    return command_json("warmup", _config_with_unsupported_part(scratch), "--dry-run")


def _inspect(release: Path, scratch: Path) -> Any:
    return command_json("inspect", release / "profiles/one_gemm.toml")


def _bench_skipped(release: Path, scratch: Path) -> Any:
    return command_json("bench", release / "suites/device.toml", statuses=(0, 1))


def _generate(release: Path, scratch: Path) -> Any:
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    objects.dense_llama().save_pretrained(scratch)
    words = Tokenizer(models.WordLevel({f"word{i}": i for i in range(16)}, unk_token="word0"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(scratch)
    return command_json("generate", scratch, "--prompt=word3", "--max-new-tokens=2")


def _cache_command(*words: str) -> Callable[[Path, Path], Any]:
    def run(release: Path, scratch: Path) -> Any:
        folder = shutil.copytree(release / "cache", scratch / "cache")
        arguments = [word.format(release=release, scratch=scratch) for word in words]
        return command_json("cache", *arguments, "--cache-dir", folder)

    return run


# By name, a function of a recording's folder and an empty one that returns the JSON.
OUTPUTS: dict[str, Callable[[Path, Path], Any]] = {
    "warmup": _warmup,
    "warmup --dry-run": _warmup_dry_run,
    "explain PROFILE": _explain,
    "explain CONFIG": _explain_config,
    "inspect": _inspect,
    # On a CPU this checks the torch back end, and lists the others as skipped.
    "check": lambda *_: command_json("check"),
    "bench": lambda release, _: readers.run_host_suites(release),
    "bench, skipped": _bench_skipped,
    "tune --dry-run": lambda release, _: readers.tune_without_compiling(release, "sm120"),
    "generate": _generate,
    "cache info": _cache_command("info"),
    "cache verify": _cache_command("verify"),
    "cache export": _cache_command("export", "{scratch}/new.zip"),
    "cache import": _cache_command("import", "{release}/bundle.zip"),
    "cache prune": _cache_command("prune", "--days=0"),
    "counters()": lambda *_: gp.counters(),
    "warm_up().to_dict()": lambda *_: objects.warmup_report().to_dict(),
    "warm_up().units[0].to_dict()": lambda *_: objects.warmup_report().units[0].to_dict(),
    "Fusion.report.to_dict()": lambda *_: objects.fusion_report().to_dict(),
    "GemmSpec.to_dict()": lambda *_: gp.GemmSpec(128, 128).to_dict(),
    "MoeSpec.to_dict()": lambda *_: gp.MoeSpec(4, 128, 128, 2).to_dict(),
    "AttentionSpec.to_dict()": lambda *_: gp.AttentionSpec(4, 2, 64).to_dict(),
}
