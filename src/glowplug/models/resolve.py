"""Find and read what a MODEL argument names: a folder, a file, a built-in profile or a hub id."""

import logging
import os
import re
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from glowplug._util.files import find_file, naming, read_mapping
from glowplug.checkpoints.producers import read_quantization
from glowplug.checkpoints.schemes import Quantization
from glowplug.models.config import quantization_section, read_config
from glowplug.models.profiles import built_in_profiles, read_profile
from glowplug.models.shapes import SETTING_NAMES, ModelShapes
from glowplug.models.specs import ModelSpecs, to_specs

logger = logging.getLogger(__name__)

DEFAULT_PROFILE = "qwen3-30b-a3b-fp8"
_CONFIG_FILE = "config.json"
# ModelOpt writes its quantization config to this file, beside `config.json`.
_MODELOPT_FILE = "hf_quant_config.json"
# "owner/name", unless it ends as the name of a config or a profile does.
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.json)(?<!\.toml)", re.IGNORECASE)


class UnknownModelError(ValueError):
    """A MODEL argument names nothing."""


def read_model(model: str | os.PathLike[str], **settings: Any) -> ModelSpecs:
    """Return the specs of a model's layers, without reading its weights.

    Args:
        model: A folder with a `config.json`, a config file, a `.toml` profile, the name of a
            built-in profile, or a Hugging Face hub id. They are tried in that order.
        **settings: Fields of `Settings`. One that is None keeps the model's default.

    Raises:
        UnknownModelError: `model` is none of those.
        ValueError: The file is malformed, or a setting is unknown or does not fit the model.
    """
    for name in settings:
        if name not in SETTING_NAMES:
            known = ", ".join(SETTING_NAMES)
            raise ValueError(f"settings: unknown key {name!r:.60}; known: {known}")
    shapes = _read_shapes(model)
    logger.debug("Read the shapes of %s from %s", shapes.name, shapes.source)
    chosen = {name: value for name, value in settings.items() if value is not None}
    return to_specs(shapes, replace(shapes.settings, **chosen))


def _read_shapes(model: str | os.PathLike[str]) -> ModelShapes:
    text = os.fspath(model)
    path = Path(os.path.expanduser(text))
    # As a path, the empty string would be the current folder.
    if text and os.path.isdir(path):
        shapes, _ = read_folder(path.resolve().name, path)
        return shapes
    if os.path.isfile(path):
        return _read_file(path)
    profiles = built_in_profiles()
    if text.lower() in profiles:
        return read_profile(profiles[text.lower()])
    if isinstance(model, str) and is_hub_id(text):
        shapes, _ = _read_config_file(text, download_config(text))
        return shapes
    raise UnknownModelError(
        f"{text!r:.200} is no file, folder or built-in profile; "
        f"the profiles are {', '.join(profiles)}"
    )


def _read_file(path: Path) -> ModelShapes:
    if path.suffix.lower() == ".toml":
        return read_profile(path)
    if path.name.lower() == _MODELOPT_FILE:
        return _read_shapes(path.parent)
    name = path.absolute().parent.name if path.name.lower() == _CONFIG_FILE else path.name
    shapes, _ = _read_config_file(name, path)
    return shapes


def is_hub_id(text: str) -> bool:
    """Whether `text` looks like "owner/name", and there is no local folder named "owner"."""
    return _HUB_ID.fullmatch(text) is not None and not os.path.isdir(Path(text).parent)


def read_folder(name: str, folder: Path) -> tuple[ModelShapes, Quantization]:
    """Read the config files of a checkpoint. `name` is what reports call the model."""
    return _read_config_file(name, find_file(folder, _CONFIG_FILE) or folder / _CONFIG_FILE)


def _read_config_file(name: str, path: Path) -> tuple[ModelShapes, Quantization]:
    modelopt_path = find_file(path.parent, _MODELOPT_FILE)
    if modelopt_path and not path.exists():
        raise ValueError(
            f"{path}: no such file; {_MODELOPT_FILE} alone gives formats but no shapes"
        )
    config = read_mapping(path)
    with naming(path):
        quantization = read_quantization(quantization_section(config))
    if modelopt_path:
        quantization = _merge(preferred=_read_modelopt_file(modelopt_path), other=quantization)
    with naming(path):
        shapes = read_config(name, config, quantization)
    return replace(shapes, source=str(path)), quantization


def _read_modelopt_file(path: Path) -> Quantization:
    data = read_mapping(path)
    with naming(path):
        if "quantization" not in data and "quant_algo" not in data:
            raise ValueError("the file lacks quantization")
        return read_quantization(data)


def _merge(preferred: Quantization, other: Quantization) -> Quantization:
    """Take the weights' formats and the KV cache each from `preferred`, if it describes them."""
    weights = preferred if preferred.used() else other
    cache = preferred if preferred.fp8_cache or preferred.cache_refusal else other
    return replace(weights, fp8_cache=cache.fp8_cache, cache_refusal=cache.cache_refusal)


def download_config(repo: str) -> Path:
    """Fetch only the config files, into one folder of the hub's cache. Return `config.json`."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        config = Path(hf_hub_download(repo, _CONFIG_FILE))
        # The cache names the folder after the commit.
        commit = config.parent.name
        try:
            hf_hub_download(repo, _MODELOPT_FILE, revision=commit)
        except LocalEntryNotFoundError:
            warnings.warn(
                f"the hub could not be asked whether {repo} has {_MODELOPT_FILE}, so it is read "
                "without one",
                RuntimeWarning,
                stacklevel=4,
            )
        except EntryNotFoundError:
            pass  # Only ModelOpt's exports have the file.
    # The hub's errors share no base class that is stable across its releases.
    except Exception as error:
        raise ValueError(
            f"{repo} is no local path, and the hub gave no config for it ({type(error).__name__})"
        ) from error
    return config
