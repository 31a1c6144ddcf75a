"""Have transformers build a folder's config and model, without running the folder's code."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from glowplug._util.files import find_file, read_mapping
from glowplug.models.describing.skeleton import find_config_class, make_config, make_model


def read_model_config(folder: Path) -> PreTrainedConfig:
    path = find_file(folder, "config.json") or folder / "config.json"
    values = read_mapping(path)
    if find_config_class(values) is None:
        raise ValueError(
            f"{path}: transformers has no model of type "
            f"{str(values.get('model_type')).lower():.60}, and a folder's own code is never run"
        )
    with _errors_name(path):
        return make_config(values)


def read_generation_config(folder: Path) -> GenerationConfig | None:
    path = find_file(folder, "generation_config.json")
    if path is None:
        return None
    values = read_mapping(path)
    with _errors_name(path):
        return GenerationConfig.from_dict(values)


def build_skeleton(folder: Path, config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    """Build the model on the meta device."""
    with _errors_name(folder / "config.json"):
        return make_model(config, dtype)


@contextmanager
def _errors_name(path: Path) -> Iterator[None]:
    """Turn any of the many errors that transformers raises for a bad file into a `ValueError`."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"{path}: transformers cannot use it: {error!s:.300}") from error
