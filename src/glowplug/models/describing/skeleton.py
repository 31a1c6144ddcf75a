"""Have transformers build a config and a model on the meta device, with its own code only."""

import copy
import threading
from collections.abc import Mapping
from typing import Any

import torch
from transformers import (
    CONFIG_MAPPING,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    PreTrainedConfig,
    PreTrainedModel,
)

from glowplug.models.describing.fetching import key_that_fetches
from glowplug.models.describing.limits import MAX_DEPTH

# While transformers builds a model, it changes torch's default dtype and patches its own classes,
# for all threads. Two builds at once would get each other's, and might never restore them.
building = threading.RLock()

# A key of a config that contains one of these is dropped. Glowplug's layers handle quantization
# themselves, and the last two would have transformers fetch and run code.
_DROPPED_KEYS = ("quantization_config", "compression_config", "auto_map", "implementation")
# Types that transformers lacks, and that are built exactly like one that it has.
_SAME_ARCHITECTURE = {"kimi_k2": "deepseek_v3"}


def find_config_class(values: Mapping[str, Any]) -> Any:
    """Return transformers' class for a `config.json`, or None if it has none."""
    model_type = _model_type(values)
    # The mapping is lazy, and its `get` finds nothing.
    if model_type not in CONFIG_MAPPING:
        return None
    return CONFIG_MAPPING[model_type]


def make_config(values: Mapping[str, Any]) -> PreTrainedConfig:
    """Parse a `config.json` that has a class. transformers raises errors of many types."""
    cleaned = _clean_config(dict(values)) | {"model_type": _model_type(values)}
    config: PreTrainedConfig = find_config_class(values).from_dict(cleaned)
    return config


def find_auto_class(config_class: type) -> Any:
    """Return the Auto class for a config: one that generates text, if there is one."""
    for auto_class in (AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForSeq2SeqLM):
        if config_class in auto_class._model_mapping:
            return auto_class
    return AutoModel


def make_model(
    config: PreTrainedConfig, dtype: torch.dtype, model_class: Any = None
) -> PreTrainedModel:
    """Build a model on the meta device, by default of the class that `find_auto_class` gives."""
    config = copy.deepcopy(config)
    model: PreTrainedModel
    with building, torch.device("meta"):
        if model_class is None:
            auto_class = find_auto_class(type(config))
            model = auto_class.from_config(config, dtype=dtype, trust_remote_code=False)
        else:
            model = model_class._from_config(config, dtype=dtype)
    return model


def _model_type(values: Mapping[str, Any]) -> str:
    model_type = str(values.get("model_type")).lower()
    if model_type in CONFIG_MAPPING:
        return model_type
    return _SAME_ARCHITECTURE.get(model_type, model_type)


def _clean_config(value: Any, depth: int = 0) -> Any:
    """Return a config's JSON without `_DROPPED_KEYS`, and with non-finite numbers decoded."""
    if not isinstance(value, list | dict):
        return value
    if depth == MAX_DEPTH:
        raise ValueError(f"the config is nested more than {MAX_DEPTH} deep")
    if isinstance(value, list):
        return [_clean_config(item, depth + 1) for item in value]
    # transformers writes infinity as `{"__float__": "Infinity"}`.
    if value.get("__float__") in ("Infinity", "-Infinity", "NaN"):
        return float(value["__float__"])
    if key := key_that_fetches(value, is_nested=depth > 0):
        raise ValueError(f"{key} names another model or file, which is never fetched")
    cleaned = {}
    for key, item in value.items():
        if not any(dropped in str(key) for dropped in _DROPPED_KEYS):
            cleaned[key] = _clean_config(item, depth + 1)
    return cleaned
