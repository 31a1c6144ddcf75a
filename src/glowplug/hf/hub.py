"""From a folder or a hub id to a folder that holds a model's config and weights."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from glowplug._util.files import check_table, read_mapping
from glowplug.checkpoints.sources import MAX_INDEX_BYTES
from glowplug.models.resolve import download_config, is_hub_id

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"


def find_folder(model: str | os.PathLike[str]) -> tuple[Path, str | None]:
    """Return the folder, and the hub id if only the config has been fetched to it so far."""
    if not isinstance(model, str | os.PathLike):
        raise TypeError(
            f"model must be a folder or a hub id, got {type(model).__name__}; "
            "convert() takes a model in memory"
        )
    path = Path(os.path.expanduser(model))
    if os.fspath(model) and os.path.isdir(path):
        return path, None
    if os.path.isfile(path) and path.name.lower() == "config.json":
        return path.parent, None
    if isinstance(model, str) and not os.path.exists(path) and is_hub_id(model):
        return download_config(model).parent, model
    raise ValueError(f"{os.fspath(model)!r:.200} is no model folder or hub id")


def download_weights(repo: str, folder: Path) -> None:
    """Fetch the safetensors files and no others, from the commit that names `folder`."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    def fetch(name: str) -> bool:
        try:
            hf_hub_download(repo, name, revision=folder.name)
        except EntryNotFoundError:
            return False
        # The hub's errors share no base class that is stable across its releases.
        except Exception as error:
            raise OSError(
                f"the hub did not give {name} of {repo} ({type(error).__name__})"
            ) from error
        return True

    fetch("generation_config.json")
    if fetch(_WEIGHTS):
        return
    if not fetch(_INDEX):
        raise ValueError(f"found no safetensors weights of {repo}; pickled ones are never loaded")
    shards = check_table(
        "weight_map", read_mapping(folder / _INDEX, MAX_INDEX_BYTES).get("weight_map")
    )
    # Reading the folder refuses any other name.
    names = {name for name in shards.values() if isinstance(name, str) and Path(name).name == name}
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(fetch, sorted(names)))
