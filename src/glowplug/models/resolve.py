"""Find what a MODEL argument names: a folder, a file, a built-in profile or a hub id."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from glowplug._util.files import check_table, find_file, read_mapping
from glowplug.checkpoints.producers import read_quantization
from glowplug.checkpoints.schemes import Quantization
from glowplug.models.config import quantization_section, read_config
from glowplug.models.profiles import built_in_profiles, read_profile
from glowplug.models.shapes import ModelShapes, Settings
from glowplug.models.specs import ModelSpecs, to_specs

DEFAULT_PROFILE = "qwen3-30b-a3b-fp8"
_CONFIG, _SIDE_FILE = "config.json", "hf_quant_config.json"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.json)(?<!\.toml)", re.IGNORECASE)


class UnknownModelError(ValueError):
    """A MODEL argument names nothing."""


def read_model(model: str | os.PathLike[str], **settings: Any) -> ModelSpecs:
    """Return a model's specs. `settings` are fields of `Settings`; None keeps the default."""
    check_table("settings", settings, [each.name for each in fields(Settings)])
    shapes = _find(model)
    chosen = {name: value for name, value in settings.items() if value is not None}
    return to_specs(shapes, replace(shapes.settings, **chosen))


def _find(model: str | os.PathLike[str]) -> ModelShapes:
    text = os.fspath(model)
    path, profiles = Path(os.path.expanduser(text)), built_in_profiles()
    if text and os.path.isdir(path):
        return read_folder(path.resolve().name, path)[0]
    if os.path.isfile(path):
        if path.suffix.lower() == ".toml":
            return read_profile(path)
        if path.name.lower() == _SIDE_FILE:
            return _find(path.parent)
        named_by = path.absolute().parent if path.name.lower() == _CONFIG else path
        return _from_config(named_by.name, path)[0]
    if text.lower() in profiles:
        return read_profile(profiles[text.lower()])
    if isinstance(model, str) and is_hub_id(text):
        return _from_config(text, download_config(text))[0]
    raise UnknownModelError(
        f"{text!r:.200} is no file, folder or built-in profile; "
        f"the profiles are {', '.join(profiles)}"
    )


def is_hub_id(text: str) -> bool:
    return bool(_HUB_ID.fullmatch(text)) and not os.path.isdir(Path(text).parent)


def read_folder(name: str, folder: Path) -> tuple[ModelShapes, Quantization]:
    return _from_config(name, find_file(folder, _CONFIG) or folder / _CONFIG)


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from error


def _from_config(name: str, path: Path) -> tuple[ModelShapes, Quantization]:
    side_path = find_file(path.parent, _SIDE_FILE)
    if side_path and not path.exists():
        raise ValueError(f"{path}: no such file; {_SIDE_FILE} alone gives formats but no shapes")
    config = read_mapping(path)
    with _naming(path):
        quantization = read_quantization(quantization_section(config))
    if side_path:
        side_file = read_mapping(side_path)
        with _naming(side_path):
            if side_file.keys().isdisjoint(("quantization", "quant_algo")):
                raise ValueError("the file lacks quantization")
            exact = read_quantization(side_file)
        # Where both files describe the weights, this one is the more exact.
        cache = exact if exact.fp8_cache or exact.cache_refusal else quantization
        quantization = replace(
            exact if exact.used() else quantization,
            fp8_cache=cache.fp8_cache,
            cache_refusal=cache.cache_refusal,
        )
    with _naming(path):
        return replace(read_config(name, config, quantization), source=str(path)), quantization


def download_config(repo: str) -> Path:
    """Fetch only the config files, which land in one folder of the hub's cache."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        config = Path(hf_hub_download(repo, _CONFIG))
        try:
            # Of the same commit, which names the folder.
            hf_hub_download(repo, _SIDE_FILE, revision=config.parent.name)
        except LocalEntryNotFoundError:
            warnings.warn(
                f"the hub could not be asked whether {repo} has {_SIDE_FILE}, so it is read "
                "without one",
                RuntimeWarning,
                stacklevel=4,
            )
        except EntryNotFoundError:
            pass
    # The hub's errors share no base class that is stable across its releases.
    except Exception as error:
        raise ValueError(
            f"{repo} is no local path, and the hub gave no config for it ({type(error).__name__})"
        ) from error
    return config
