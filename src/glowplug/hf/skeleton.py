"""Have transformers build a folder's config and model, without running the folder's code."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import (
    CONFIG_MAPPING,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
)

from glowplug._util.files import find_file, read_mapping

# A key of a config that contains one of these is dropped. Glowplug's layers handle quantization
# themselves, and the last two would have transformers fetch and run code.
_DROPPED_KEYS = ("quantization_config", "compression_config", "auto_map", "implementation")
# Deeper than any model's config nests. It bounds the recursion for a malformed file.
_MAX_CONFIG_DEPTH = 6


def read_model_config(folder: Path) -> PreTrainedConfig:
    path = find_file(folder, "config.json") or folder / "config.json"
    values = read_mapping(path)
    model_type = str(values.get("model_type")).lower()
    if model_type not in CONFIG_MAPPING:
        raise ValueError(
            f"{path}: transformers has no model of type {model_type:.60}, "
            "and a folder's own code is never run"
        )
    config_class = CONFIG_MAPPING[model_type]
    values = _clean_config(values) | {"model_type": model_type}
    with _errors_name(path):
        return config_class.from_dict(values)


def read_generation_config(folder: Path) -> GenerationConfig | None:
    path = find_file(folder, "generation_config.json")
    if path is None:
        return None
    values = read_mapping(path)
    with _errors_name(path):
        return GenerationConfig.from_dict(values)


def find_auto_class(config: PreTrainedConfig) -> Any:
    """Return the Auto class for a config: one that generates text, if there is one."""
    for auto_class in (AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForSeq2SeqLM):
        if type(config) in auto_class._model_mapping:
            return auto_class
    return AutoModel


def build_skeleton(folder: Path, config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    """Build the model on the meta device."""
    auto_class = find_auto_class(config)
    with torch.device("meta"), _errors_name(folder / "config.json"):
        model: PreTrainedModel = auto_class.from_config(
            copy.deepcopy(config), dtype=dtype, trust_remote_code=False
        )
    return model


@contextmanager
def _errors_name(path: Path) -> Iterator[None]:
    """Turn any of the many errors that transformers raises for a bad file into a `ValueError`."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"{path}: transformers cannot use it: {error!s:.300}") from error


def _clean_config(value: Any, depth: int = 0) -> Any:
    """Return a config's JSON without `_DROPPED_KEYS`, and with non-finite numbers decoded."""
    if depth == _MAX_CONFIG_DEPTH:
        return value
    if isinstance(value, list):
        return [_clean_config(item, depth + 1) for item in value]
    if not isinstance(value, dict):
        return value
    # transformers writes infinity as `{"__float__": "Infinity"}`.
    if value.get("__float__") in ("Infinity", "-Infinity", "NaN"):
        return float(value["__float__"])
    cleaned = {}
    for key, item in value.items():
        if not any(dropped in key for dropped in _DROPPED_KEYS):
            cleaned[key] = _clean_config(item, depth + 1)
    return cleaned
