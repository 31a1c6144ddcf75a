"""Find a model's files in a local folder, or download them from the Hugging Face hub."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from glowplug._util.files import read_mapping
from glowplug._util.schema import convert
from glowplug.checkpoints.sources import MAX_INDEX_BYTES
from glowplug.models.config_files import download_config
from glowplug.models.resolve import is_hub_id

_WEIGHTS_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
_PARALLEL_DOWNLOADS = 4


def find_folder(model: str | os.PathLike[str]) -> tuple[Path, str | None]:
    """Return the model's folder, and its hub id if it comes from the hub.

    Of a model on the hub, only the config is fetched. `download_weights` fetches the rest.
    """
    if not isinstance(model, str | os.PathLike):
        raise TypeError(
            f"model must be a folder or a hub id, got {type(model).__name__}; "
            "convert() takes a model in memory"
        )
    path = Path(os.path.expanduser(model))
    # `Path("")` is the working directory, which an empty string should not mean.
    if os.fspath(model) != "" and os.path.isdir(path):
        return path, None
    if os.path.isfile(path) and path.name.lower() == "config.json":
        return path.parent, None
    if isinstance(model, str) and not os.path.exists(path) and is_hub_id(model):
        return download_config(model).parent, model
    raise ValueError(f"{os.fspath(model)!r:.200} is no model folder or hub id")


def download_weights(hub_id: str, folder: Path) -> None:
    """Fetch the safetensors files and the generation config to the folder of `find_folder`."""
    # The hub's cache names a folder for its commit, so the weights match the config.
    download = partial(_download_if_present, hub_id, commit=folder.name)
    download("generation_config.json")
    if download(_WEIGHTS_FILE):
        return
    if not download(_INDEX_FILE):
        raise ValueError(f"found no safetensors weights of {hub_id}; pickled ones are never loaded")

    index = read_mapping(folder / _INDEX_FILE, MAX_INDEX_BYTES)
    weight_map = convert(f"weight_map in {_INDEX_FILE}", index.get("weight_map"), dict[str, object])
    shard_names = set()
    for name in weight_map.values():
        # Anything but a plain file name is refused later, when the folder is read.
        if isinstance(name, str) and Path(name).name == name:
            shard_names.add(name)
    with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as executor:
        list(executor.map(download, sorted(shard_names)))


def _download_if_present(hub_id: str, file_name: str, *, commit: str) -> bool:
    """Fetch one file to the hub's cache. Return False if the repository has no such file."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        hf_hub_download(hub_id, file_name, revision=commit)
    except EntryNotFoundError:
        return False
    # The hub's errors share no base class that is stable across its releases.
    except Exception as error:
        raise OSError(
            f"the hub did not give {file_name} of {hub_id} ({type(error).__name__})"
        ) from error
    return True
