"""`load`: from a checkpoint to a transformers model that never holds dense weights."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, GenerationConfig, PreTrainedModel

from glowplug.files import find_file, read_mapping
from glowplug.formats.checkpoint import FIELD_OF_SUFFIX
from glowplug.hf.conversion import check_backends, check_cache_tokens, find_device, finish
from glowplug.hf.hub import download_weights, find_folder
from glowplug.hf.layers import Planner
from glowplug.hf.names import Renamer
from glowplug.models.resolve import read_folder
from glowplug.models.specs import to_specs
from glowplug.selection import check_backend
from glowplug.weights import WeightManager
from glowplug.weights.sources import Files


def load(
    model: str | os.PathLike[str],
    *,
    quantize: str | None = None,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | str = torch.bfloat16,
    kv_dtype: torch.dtype | str | None = None,
    backend: str = "auto",
    activations: str = "auto",
    page_size: int = 64,
    cache_tokens: int | None = None,
) -> PreTrainedModel:
    """Load a causal language model from a folder or the hub, with its layers on Glowplug.

    quantize: the format for an unquantized checkpoint.
    device: by default the GPU, if there is one. On "meta", only the config is read.
    kv_dtype: by default FP8 if the checkpoint says so, else `dtype`.
    cache_tokens: a fixed size for the KV cache of all sequences. By default it grows as needed.

    The model's `glowplug_report` lists the modules that were left as they are.
    """
    place = find_device(device)
    check_backend(backend)
    check_cache_tokens(cache_tokens)
    folder, repo = find_folder(model)
    shapes, quantization = read_folder(repo or folder.name, folder)
    given = {"dtype": dtype, "kv_dtype": kv_dtype, "quantize": quantize, "page_size": page_size}
    chosen: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    settings = replace(shapes.settings, activations=activations, **chosen)
    # It refuses what `glowplug warmup` would, such as to quantize again.
    to_specs(shapes, settings)
    for scheme in quantization.used():
        if scheme.refusal:
            raise ValueError(f"{repo or folder}: {scheme.refusal}")
    network = _skeleton(folder, settings.dtype, place)
    has_weights = place.type != "meta"
    if repo and has_weights:
        download_weights(repo, folder)
    stored = _quantized_modules(network, folder) if has_weights else set()
    planner = Planner(network, shapes, settings, backend, stored, as_configured=not has_weights)
    swaps = planner.swaps()
    check_backends(swaps, [place] * len(swaps), backend)
    for swap in swaps:
        swap.apply(network)
    if path := find_file(folder, "generation_config.json"):
        network.generation_config = _built(path, GenerationConfig.from_dict, read_mapping(path))
    finish(network, planner.report, cache_tokens)
    if has_weights:
        WeightManager(network).load(folder, place)
    network.name_or_path = network.config.name_or_path = repo or os.fspath(folder)
    return network


def _built(path: Path, make: Any, *arguments: Any, **named: Any) -> Any:
    """transformers raises errors of many kinds for a bad file."""
    try:
        return make(*arguments, **named)
    except Exception as error:
        raise ValueError(f"{path}: transformers cannot use it: {error!s:.300}") from error


def _skeleton(folder: Path, dtype: torch.dtype, device: torch.device) -> Any:
    """Build the model with its parameters on the meta device, and its computed buffers in place."""
    path = find_file(folder, "config.json") or folder / "config.json"
    values = read_mapping(path)
    kind = str(values.get("model_type")).lower()
    if kind not in CONFIG_MAPPING:
        raise ValueError(
            f"{path}: transformers has no model of type {kind:.60}, "
            "and a folder's own code is never run"
        )
    # The layers hold the formats. The others would have transformers fetch and run code.
    dropped = ("quantization_config", "compression_config", "auto_map", "implementation")
    config = _built(
        path, CONFIG_MAPPING[kind].from_dict, _without(values, dropped) | {"model_type": kind}
    )
    with torch.device("meta"):
        model = _built(
            path, AutoModelForCausalLM.from_config, config, dtype=dtype, trust_remote_code=False
        )
    for module in model.modules():
        for name in module._non_persistent_buffers_set:
            if (buffer := module._buffers.get(name)) is not None:
                module._buffers[name] = torch.zeros_like(buffer, device=device)
    model.initialize_weights()
    model.tie_weights()
    return model


def _without(values: dict[str, Any], parts: tuple[str, ...], depth: int = 4) -> dict[str, Any]:
    return {
        key: _without(value, parts, depth - 1) if isinstance(value, dict) and depth else value
        for key, value in values.items()
        if not any(part in key for part in parts)
    }


def _quantized_modules(model: Any, folder: Path) -> set[str]:
    rename = Renamer.of(model)
    split = ((rename(name) or "").rpartition(".") for name in Files(folder).names)
    return {path for path, _, leaf in split if FIELD_OF_SUFFIX.get(f".{leaf}") == "scales"}
