"""Read the config files of a checkpoint, from a folder or from the Hugging Face hub."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from glowplug._util.files import find_file, naming, read_mapping
from glowplug._util.messages import give_warning
from glowplug.checkpoints.producers import read_quantization
from glowplug.checkpoints.schemes import Quantization
from glowplug.checkpoints.side_files import with_side_file
from glowplug.models.config import quantization_section, read_config
from glowplug.models.shapes import ModelShapes

_CONFIG_FILE = "config.json"
# ModelOpt writes its quantization config to this file, beside `config.json`.
MODELOPT_FILE = "hf_quant_config.json"
# It may name the version of GPTQ, where `config.json` does not.
_GPTQ_FILE = "quantize_config.json"


def read_file(path: Path) -> ModelShapes:
    """Read a `config.json`, under any name, or the folder of ModelOpt's file."""
    if path.name.lower() == MODELOPT_FILE:
        shapes, _ = read_folder(path.parent.resolve().name, path.parent)
        return shapes
    name = path.absolute().parent.name if path.name.lower() == _CONFIG_FILE else path.name
    shapes, _ = read_config_file(name, path)
    return shapes


def read_folder(name: str, folder: Path) -> tuple[ModelShapes, Quantization]:
    """Read the config files of a checkpoint. `name` is what reports call the model."""
    return read_config_file(name, find_file(folder, _CONFIG_FILE) or folder / _CONFIG_FILE)


def read_config_file(name: str, path: Path) -> tuple[ModelShapes, Quantization]:
    """Read a `config.json`, and ModelOpt's file if that is beside it."""
    modelopt_path = find_file(path.parent, MODELOPT_FILE)
    if modelopt_path and not path.exists():
        raise ValueError(f"{path}: no such file; {MODELOPT_FILE} alone gives formats but no shapes")
    config = read_mapping(path)
    with naming(path):
        quantization = read_quantization(with_side_file(quantization_section(config), path.parent))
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


def commit_of(folder: Path, subfolder: str = "") -> str:
    """Return the commit that a folder of the hub's cache is of. The cache names it so."""
    return folder.parts[-1 - len(Path(subfolder).parts)]


def download_config(repo: str, *, subfolder: str = "", **hub_options: Any) -> Path:
    """Fetch only the config files, into one folder of the hub's cache. Return `config.json`.

    `hub_options` are those of `hf_hub_download`, such as `revision` and `token`.
    """
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        config = Path(hf_hub_download(repo, _CONFIG_FILE, subfolder=subfolder, **hub_options))
        hub_options["revision"] = commit_of(config.parent, subfolder)
        for name in _side_files_of(config):
            try:
                hf_hub_download(repo, name, subfolder=subfolder, **hub_options)
            except LocalEntryNotFoundError:
                if hub_options.get("local_files_only"):
                    continue
                give_warning(
                    f"the hub could not be asked whether {repo} has {name}, so it is read "
                    "without one",
                    RuntimeWarning,
                    stacklevel=4,
                )
            except EntryNotFoundError:
                pass  # Only some exports have the file.
    # The hub's errors share no base class that is stable across its releases.
    except Exception as error:
        raise ValueError(
            f"{repo} is no local path, and the hub gave no config for it ({type(error).__name__})"
        ) from error
    return config


def _side_files_of(config: Path) -> list[str]:
    """Name the files beside a config in which its exporter may have said more."""
    # A malformed file is reported when it is read.
    with suppress(ValueError):
        section = quantization_section(read_mapping(config))
        if isinstance(section, dict) and str(section.get("quant_method")).lower() == "gptq":
            return [_GPTQ_FILE]
    return [MODELOPT_FILE]
