"""Quantize a checkpoint into a new one without holding the model, for `glowplug quantize`.

It is `load` and `save_pretrained`, interleaved: each block is written and freed as soon as the load
has filled it. So the files are those that the two would give in turn.
"""

import os
import shutil
import warnings
from collections.abc import Callable
from dataclasses import asdict, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from glowplug._util.drafts import creating_folder
from glowplug.checkpoints.shard_writer import WeightFiles
from glowplug.errors import ReloadError
from glowplug.formats import get_format
from glowplug.hf.exporting import Exporter
from glowplug.hf.hub import HubOptions, find_folder
from glowplug.hf.loading import load
from glowplug.hf.saving import CONFIG_FILE
from glowplug.layers.stateful import StatefulLayer
from glowplug.layers.weighted import WeightedLayer
from glowplug.models.config_files import commit_of
from glowplug.weights.observing import observing_writes

# Is given the number of blocks that have been written, and the number of all.
Progress = Callable[[int, int], None]

# The files that belong to a model besides its config and its weights. None of them is code.
_COMPANION_FILES = (
    "tokenizer*.json",
    "tokenizer.model*",
    "*.model",
    "*.tiktoken",
    "*.spm",
    "tekken.json",
    "vocab*.json",
    "vocab.txt",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "*processor_config.json",
    "audio_tokenizer_config.json",
    "generation_config.json",
    "LICEN[CS]E*",
    "NOTICE*",
    "USE_POLICY*",
)


def quantize_checkpoint(
    model: str,
    destination: Path,
    *,
    hub: HubOptions,
    max_shard_bytes: int,
    progress: Progress,
    **load_options: Any,
) -> None:
    """Write `load(model, **load_options)` to a new folder, which appears only when it is whole.

    Raises:
        ValueError: `destination` is not empty or is within the model's folder, or the model cannot
            be loaded or saved, or none of its layers is quantized.
        OSError: A file cannot be fetched or written.
    """
    with warnings.catch_warnings():
        # `load` gives the same warnings again.
        warnings.simplefilter("ignore")
        folder, hub_id = find_folder(model, hub)
    if destination.resolve().is_relative_to(folder.resolve()):
        raise ValueError(f"cannot write {destination}: it is within the model's own folder")
    if hub_id is not None:
        # So all files are of one commit, even if the branch moves meanwhile.
        hub = replace(hub, revision=commit_of(folder, hub.subfolder))

    with creating_folder(destination, last=CONFIG_FILE) as draft:
        if hub_id is not None:
            _fetch_companions(hub_id, hub)
        streamer = _BlockStreamer(draft, max_shard_bytes, progress)
        try:
            with observing_writes(streamer.write_filled_blocks):
                loaded = load(model, backend="torch", fuse=False, **asdict(hub), **load_options)
        except ReloadError as error:
            # Its advice is about a model that stays in use.
            raise error.__cause__ or error from None
        _check_any_quantized(model, loaded)
        streamer.finish()
        _copy_companions(folder, draft)


def _check_any_quantized(name: str, model: nn.Module) -> None:
    layers = [module for module in model.modules() if isinstance(module, WeightedLayer)]
    if not any(get_format(layer.spec.format).quantized for layer in layers):
        raise ValueError(f"no layer of {name} was quantized, so nothing is written")


class _BlockStreamer:
    """Follows a load, and exports the model's blocks in order."""

    def __init__(self, folder: Path, max_shard_bytes: int, progress: Progress) -> None:
        self._folder = folder
        self._max_shard_bytes = max_shard_bytes
        self._progress = progress
        self._exporter: Exporter | None = None
        self._num_written = 0
        # For each block, the layers and tensors that it is written from.
        self._sources: list[list[StatefulLayer | Tensor]] = []
        # By the id of each of those, the last block that needs it.
        self._last_use: dict[int, int] = {}

    def write_filled_blocks(self, model: Any) -> None:
        if self._exporter is None:
            self._exporter = self._start(model)
        while self._num_written < len(self._sources):
            if not all(map(_has_values, self._sources[self._num_written])):
                break
            self._write_next_block(self._exporter)

    def finish(self) -> None:
        exporter = self._exporter
        assert exporter is not None
        # A block is left only if the load has skipped a tensor, which the error then names.
        while self._num_written < len(self._sources):
            self._write_next_block(exporter)
        exporter.finish()

    def _start(self, model: Any) -> Exporter:
        exporter = Exporter(
            model, self._folder, max_shard_bytes=self._max_shard_bytes, files=WeightFiles()
        )
        self._sources = [list(exporter.sources_of(block)) for block in exporter.blocks]
        for index, sources in enumerate(self._sources):
            self._last_use |= dict.fromkeys(map(id, sources), index)
        self._progress(0, len(self._sources))
        return exporter

    def _write_next_block(self, exporter: Exporter) -> None:
        index = self._num_written
        exporter.write_block(exporter.blocks[index])
        for source in self._sources[index]:
            if self._last_use[id(source)] == index:
                _free(source)
        self._num_written += 1
        self._progress(self._num_written, len(self._sources))


def _has_values(source: StatefulLayer | Tensor) -> bool:
    device = source.device if isinstance(source, Tensor) else source.storage_device
    return device.type != "meta"


def _free(source: StatefulLayer | Tensor) -> None:
    if isinstance(source, Tensor):
        # The load still refers to the tensor itself, so replacing it in its module would not do.
        source.data = source.new_empty(()).expand(source.shape)
    else:
        source.to("meta")


def _fetch_companions(hub_id: str, hub: HubOptions) -> None:
    from huggingface_hub import snapshot_download

    options = asdict(hub)
    subfolder = options.pop("subfolder")
    patterns = [os.path.join(subfolder, pattern) for pattern in _COMPANION_FILES]
    try:
        snapshot_download(hub_id, allow_patterns=patterns, **options)
    # The hub's errors share no base class that is stable across its releases.
    except Exception as error:
        raise OSError(
            f"the hub did not give the tokenizer's files of {hub_id} ({type(error).__name__})"
        ) from error


def _copy_companions(source: Path, destination: Path) -> None:
    for path in (*source.iterdir(), *source.glob("additional_chat_templates/*")):
        name = path.relative_to(source).as_posix()
        is_companion = any(fnmatchcase(name.lower(), each.lower()) for each in _COMPANION_FILES)
        if is_companion and path.is_file():
            (destination / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, destination / name)
