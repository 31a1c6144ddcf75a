"""Find a model's files in a local folder, or in the cache of the Hugging Face hub."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from glowplug._util.checks import check_flag
from glowplug._util.files import read_mapping
from glowplug._util.schema import convert
from glowplug.checkpoints.sources import MAX_INDEX_BYTES, FileSource
from glowplug.models.config_files import commit_of, download_config
from glowplug.models.resolve import is_hub_id

_WEIGHTS_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
_PARALLEL_DOWNLOADS = 4


@dataclass(frozen=True, kw_only=True, repr=False)
class HubOptions:
    """The arguments of `load` that go to `hf_hub_download`."""

    revision: str | None = None
    subfolder: str = ""
    cache_dir: str | os.PathLike[str] | None = None
    token: str | bool | None = None
    local_files_only: bool = False
    force_download: bool = False

    def __post_init__(self) -> None:
        check_flag("local_files_only", self.local_files_only)
        check_flag("force_download", self.force_download)
        if not isinstance(self.revision, str | None):
            raise TypeError(f"revision must be a string, got {type(self.revision).__name__}")
        subfolder = Path(self.subfolder or "")
        if subfolder.is_absolute() or ".." in subfolder.parts:
            raise ValueError(f"subfolder must be within the model, got {self.subfolder!r:.200}")
        object.__setattr__(self, "subfolder", "/".join(subfolder.parts))


def find_folder(
    model: str | os.PathLike[str], options: HubOptions | None = None
) -> tuple[Path, str | None]:
    """Return the model's folder, and its hub id if it comes from the hub.

    Of a model on the hub, only the config is fetched. `open_weights` fetches the rest.
    """
    options = options or HubOptions()
    if not isinstance(model, str | os.PathLike):
        raise TypeError(
            f"model must be a folder or a hub id, got {type(model).__name__}; "
            "convert() takes a model in memory"
        )
    path = Path(os.path.expanduser(model))
    # `Path("")` is the working directory, which an empty string should not mean.
    if os.fspath(model) != "" and os.path.isdir(path):
        return path / options.subfolder, None
    if os.path.isfile(path) and path.name.lower() == "config.json":
        return path.parent, None
    if isinstance(model, str) and not os.path.exists(path) and is_hub_id(model):
        return download_config(model, **asdict(options)).parent, model
    raise ValueError(f"{os.fspath(model)!r:.200} is no model folder or hub id")


def open_weights(folder: Path, hub_id: str | None, options: HubOptions, config: Any) -> FileSource:
    """Open the files that transformers would read. Fetch them, and the generation config, first.

    Args:
        folder: As `find_folder` has returned it.
        hub_id: Likewise.
        options: As `find_folder` has got them.
        config: The model's config, which may name its files.
    """
    if hub_id is not None:
        # So the weights match the config, even if the branch moves meanwhile.
        options = replace(options, revision=commit_of(folder, options.subfolder))
    has_file = partial(_fetch, folder, hub_id, options)
    has_file("generation_config.json")

    named_file = getattr(config, "transformers_weights", None)
    candidates = [_WEIGHTS_FILE, _INDEX_FILE]
    if named_file is not None:
        candidates = [_check_file_name("transformers_weights in config.json", named_file)]
    found = next(filter(has_file, candidates), None)
    if found is None and hub_id is None and named_file is None:
        # Unlike transformers, this finds safetensors files of any name.
        return FileSource(folder)
    if found is None:
        raise ValueError(
            f"found no safetensors weights of {hub_id or folder}; pickled ones are never loaded"
        )

    names = _read_shard_names(folder / found) if found.endswith(".json") else [found]
    with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as executor:
        list(executor.map(has_file, names))
    names += filter(has_file, getattr(type(config), "extra_files", ()))
    return FileSource([folder / name for name in names])


def _read_shard_names(index_path: Path) -> list[str]:
    index = read_mapping(index_path, MAX_INDEX_BYTES)
    where = f"weight_map in {index_path}"
    weight_map = convert(where, index.get("weight_map"), dict[str, str])
    return [_check_file_name(where, name) for name in sorted(set(weight_map.values()))]


def _check_file_name(where: str, name: object) -> str:
    if not isinstance(name, str) or "\0" in name or Path(name).name != name:
        raise ValueError(f"{where}: {name!r:.100} is not the name of a file beside it")
    return name


def _fetch(folder: Path, hub_id: str | None, options: HubOptions, file_name: str) -> bool:
    """Bring a file of the hub into `folder`. Return whether the model has such a file."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    if hub_id is None:
        return os.path.isfile(folder / file_name)
    try:
        hf_hub_download(hub_id, file_name, **asdict(options))
    except EntryNotFoundError:
        return False
    # The hub's errors share no base class that is stable across its releases.
    except Exception as error:
        raise OSError(
            f"the hub did not give {file_name} of {hub_id} ({type(error).__name__})"
        ) from error
    return True
