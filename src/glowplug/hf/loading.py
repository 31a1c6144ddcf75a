"""`load`: from a checkpoint to a transformers model that never holds dense weights."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, GenerationConfig, PreTrainedModel

from glowplug._util.files import find_file, read_mapping
from glowplug.checkpoints.sources import Files
from glowplug.checkpoints.tensors import FIELD_OF_SUFFIX
from glowplug.errors import UnknownNamesError
from glowplug.hf.conversion import check_backends, check_cache_tokens, convert, find_device, finish
from glowplug.hf.hub import download_weights, find_folder
from glowplug.hf.layers import Planner
from glowplug.hf.names import Renamer
from glowplug.models.resolve import read_folder
from glowplug.models.specs import to_specs
from glowplug.selection import check_backend_choice
from glowplug.warmup.api import head_starts, start_building
from glowplug.weights import WeightManager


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
    check_backend_choice(backend)
    check_cache_tokens(cache_tokens)
    folder, repo = find_folder(model)
    shapes, quantization = read_folder(repo or folder.name, folder)
    given = {"dtype": dtype, "kv_dtype": kv_dtype, "quantize": quantize, "page_size": page_size}
    chosen: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    settings = replace(shapes.settings, activations=activations, **chosen)
    specs = to_specs(shapes, settings)
    for scheme in quantization.used():
        if scheme.refusal:
            raise ValueError(f"{repo or folder}: {scheme.refusal}")
    has_weights = place.type != "meta"
    head_start = (
        start_building((g.spec for g in specs.layers), place, backend) if has_weights else None
    )
    try:
        config = _config(folder)
        network = _skeleton(folder, config, settings.dtype, place)
        if repo and has_weights:
            download_weights(repo, folder)
        stored = _quantized_modules(network, folder) if has_weights else set()
        planner = Planner(network, shapes, settings, backend, stored, as_configured=not has_weights)
        swaps = planner.swaps()
        check_backends(swaps, [place] * len(swaps), backend)
        for swap in swaps:
            swap.apply(network)
        try:
            if has_weights:
                WeightManager(network, rename=Renamer.of(network)).load(folder, place)
        except UnknownNamesError as error:
            if stored or (network := _stock(folder, _config(folder), settings.dtype)) is None:
                kept = "".join(
                    f"; {path} is not supported: {why}"
                    for path, why in [*planner.report.unsupported.items()][:1]
                )
                raise ValueError(f"{repo or folder}: {error}{kept}") from error
            network = convert(
                network, quantize=quantize, device=place, kv_dtype=settings.kv_dtype,
                backend=backend, activations=activations, page_size=page_size,
                cache_tokens=cache_tokens,
            )  # fmt: skip
        else:
            if path := find_file(folder, "generation_config.json"):
                network.generation_config = _built(
                    path, GenerationConfig.from_dict, read_mapping(path)
                )
            finish(network, planner.report, cache_tokens)
    except BaseException:
        if head_start is not None:
            head_start.cancel()
        raise
    if head_start is not None:
        head_starts[network] = head_start
    network.name_or_path = network.config.name_or_path = repo or os.fspath(folder)
    return network


def _stock(folder: Path, config: Any, dtype: torch.dtype) -> Any:
    """Have transformers read a dense checkpoint whose names only it knows. None if it cannot."""
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder, config=config, dtype=dtype, use_safetensors=True, trust_remote_code=False,
            output_loading_info=True,
        )  # fmt: skip
    except Exception:
        return None
    model, faults = loaded
    return None if any(faults.values()) else model


def _built(path: Path, make: Any, *arguments: Any, **named: Any) -> Any:
    """transformers raises errors of many kinds for a bad file."""
    try:
        return make(*arguments, **named)
    except Exception as error:
        raise ValueError(f"{path}: transformers cannot use it: {error!s:.300}") from error


def _config(folder: Path) -> Any:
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
    return _built(
        path, CONFIG_MAPPING[kind].from_dict, _cleaned(values, dropped) | {"model_type": kind}
    )


def _skeleton(folder: Path, config: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """Build the model with its parameters on the meta device, and its computed buffers in place."""
    with torch.device("meta"):
        model = _built(
            folder / "config.json",
            AutoModelForCausalLM.from_config,
            config,
            dtype=dtype,
            trust_remote_code=False,
        )
    for module in model.modules():
        for name in module._non_persistent_buffers_set:
            if (buffer := module._buffers.get(name)) is not None:
                module._buffers[name] = torch.zeros_like(buffer, device=device)
    model.initialize_weights()
    model.tie_weights()
    return model


def _cleaned(value: Any, dropped: tuple[str, ...], depth: int = 6) -> Any:
    """Leave out keys that hold any of `dropped`, and read transformers' spelling of infinity."""
    if isinstance(value, list) and depth:
        return [_cleaned(each, dropped, depth - 1) for each in value]
    if not (isinstance(value, dict) and depth):
        return value
    if value.get("__float__") in ("Infinity", "-Infinity", "NaN"):
        return float(value["__float__"])
    kept = (key for key in value if not any(part in key for part in dropped))
    return {key: _cleaned(value[key], dropped, depth - 1) for key in kept}


def _quantized_modules(model: Any, folder: Path) -> set[str]:
    rename = Renamer.of(model)
    split = [(rename(name) or "").rpartition(".") for name in Files(folder).names]
    if any(leaf == "glowplug_version" for *_, leaf in split):
        raise ValueError(
            f"{folder} holds a state dict of Glowplug's, which names no formats; load the original "
            "checkpoint, and give this folder to WeightManager.reload"
        )
    return {path for path, _, leaf in split if FIELD_OF_SUFFIX.get(f".{leaf}") == "scales"}
