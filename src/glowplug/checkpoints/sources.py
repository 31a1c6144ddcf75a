"""Where new weights come from: a mapping, a safetensors file or a folder of them."""

import os
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from glowplug._util.files import check_table, find_file, read_mapping

_SUFFIX = ".safetensors"
_INDEX_SUFFIX = f"{_SUFFIX}.index.json"
# The index of a model with a thousand experts in each of a hundred layers stays below this.
MAX_INDEX_BYTES = 256 * 2**20


class Source(Protocol):
    """config: its quantization config, if it has one.

    in_memory: to hold on to its tensors costs nothing.
    """

    names: Sequence[str]
    config: Any
    in_memory: bool

    def read(self, names: Sequence[str], outline: bool = False) -> dict[str, Tensor]:
        """With `outline`, a matrix may hold its largest magnitude throughout."""
        ...


def open_source(source: Any, is_overwritten: Callable[[str, Tensor], bool]) -> Source:
    if isinstance(source, str | os.PathLike):
        return Files(source)
    if not hasattr(source, "keys") and isinstance(source, Iterable):
        source = _collect(source)
    if not (hasattr(source, "keys") and hasattr(source, "__getitem__")):
        raise TypeError(f"the source must be a mapping or a path, got {type(source).__name__}")
    return Tensors(source, is_overwritten)


def _collect(pairs: Iterable[Any]) -> dict[str, Any]:
    """Pairs come only once, perhaps all in one buffer, so all but parameters go to the host."""
    tensors = {}
    for pair in pairs:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise TypeError(f"the source must give (name, tensor) pairs, got {type(pair).__name__}")
        name, tensor = pair
        if name in tensors:
            raise ValueError(f"the source gives {name} twice")
        lasting = isinstance(pairs, Sequence) or type(tensor) is not Tensor or tensor.is_meta
        tensors[name] = tensor if lasting else tensor.to("cpu", copy=True)
    return tensors


class Tensors:
    """A caller's mapping, which may make each tensor only when it is asked for."""

    config = None

    def __init__(
        self, tensors: Mapping[str, Any], is_overwritten: Callable[[str, Tensor], bool]
    ) -> None:
        self.names: Sequence[str] = list(tensors.keys())
        self.in_memory = type(tensors) in (dict, OrderedDict)
        self._tensors, self._is_overwritten = tensors, is_overwritten
        self._copies: dict[str, Tensor] = {}
        for name in self.names:
            if not isinstance(name, str):
                raise TypeError(f"the source's names must be strings, got {name!r:.60}")

    def read(self, names: Sequence[str], outline: bool = False) -> dict[str, Tensor]:
        tensors = {}
        for name in names:
            tensor = self._copies[name] if name in self._copies else self._get(name)
            # A mapping that makes its tensors may make the next one in the same buffer.
            tensors[name] = tensor if self.in_memory or name == names[-1] else tensor.clone()
        return tensors

    def _get(self, name: str) -> Tensor:
        tensor = self._tensors[name]
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
        if hasattr(tensor, "full_tensor"):
            raise TypeError(f"{name} is a DTensor; give its full_tensor() or to_local()")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise TypeError(f"{name} must be an ordinary dense tensor")
        if self._is_overwritten(name, tensor):
            tensor = self._copies[name] = tensor.to("cpu", copy=True)
        return tensor


class Files:
    """Files are mapped anew for each read, so that what has been loaded leaves memory again."""

    in_memory = False

    def __init__(self, path: str | os.PathLike[str]) -> None:
        place = Path(os.path.expanduser(path))
        if not os.fspath(path) or not os.path.exists(place):
            raise ValueError(f"{os.fspath(path)!r:.200} is no file or folder")
        is_folder = os.path.isdir(place)
        self.config = _quantization_config(place if is_folder else place.parent)
        self._stamps: dict[Path, tuple[int, ...]] = {}
        self._files: dict[str, Path] = {}
        for file in _weight_files(place) if is_folder else [place]:
            if file.name.lower().endswith(_INDEX_SUFFIX):
                self._add_indexed(file)
                continue
            for name in self._names_in(file):
                if self._files.setdefault(name, file) != file:
                    raise ValueError(f"{name} is in both {self._files[name]} and {file.name}")
        self.names: Sequence[str] = list(self._files)

    def _add_indexed(self, index: Path) -> None:
        listed = read_mapping(index, MAX_INDEX_BYTES).get("weight_map")
        held: dict[str, tuple[Path, set[str]]] = {}
        for name, shard in check_table(f"{index}: weight_map", listed).items():
            if not isinstance(shard, str) or "\0" in shard or Path(shard).name != shard:
                raise ValueError(f"{index}: {shard!r:.100} is not the name of a file beside it")
            if shard not in held:
                held[shard] = index.parent / shard, set(self._names_in(index.parent / shard))
            file, names = held[shard]
            if name not in names:
                raise ValueError(f"{file} lacks {name}, which {index.name} places there")
            self._files[name] = file

    def _names_in(self, file: Path) -> list[str]:
        with self._open(file) as opened:
            return opened.keys()

    @contextmanager
    def _open(self, file: Path) -> Iterator[Any]:
        if not os.path.isfile(file):
            raise ValueError(f"{file}: no such file")
        try:
            status = file.stat()
            stamp = status.st_ino, status.st_size, status.st_mtime_ns
            if self._stamps.setdefault(file, stamp) != stamp:
                raise ValueError(f"{file} has changed while it was being read")
            with safe_open(file, "pt") as opened:
                yield opened
        except (OSError, SafetensorError) as error:
            raise ValueError(f"{file}: {_why_unreadable(file, error)}") from error

    def read(self, names: Sequence[str], outline: bool = False) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for file in dict.fromkeys(self._files[name] for name in names):
            with self._open(file) as opened:
                tensors |= {n: opened.get_tensor(n) for n in names if self._files[n] == file}
        return tensors


def _why_unreadable(file: Path, error: Exception) -> str:
    try:
        with file.open("rb") as opened:
            start = opened.read(32)
    except OSError as failure:
        return str(failure.strerror)
    if b"version https://git-lfs." in start:
        return "it is a Git LFS pointer; fetch the file with `git lfs pull`"
    if start.startswith((b"PK\x03\x04", b"\x80\x02")):
        return "it is a pickle, which is never loaded; save the weights as safetensors"
    return f"not a whole safetensors file ({error})"


def _weight_files(folder: Path) -> list[Path]:
    """Return the folder's index, else its model file, else all of its safetensors files."""
    try:
        # macOS leaves a hidden twin of each file on other file systems.
        files = sorted(file for file in folder.iterdir() if not file.name.startswith("."))
    except OSError as error:
        raise ValueError(f"{folder}: {error.strerror}") from error
    indexes = [file for file in files if file.name.lower().endswith(_INDEX_SUFFIX)]
    shards = [file for file in files if file.name.lower().endswith(_SUFFIX)]
    usual = [f for f in indexes + shards if f.name.lower().startswith(f"model{_SUFFIX}")]
    if len(usual) > 1 or (len(indexes) > 1 and not usual):
        first, second, *_ = usual or indexes
        raise ValueError(f"{folder} has both {first.name} and {second.name}; name the one to read")
    if not (found := usual or indexes or shards):
        raise ValueError(f"{folder} has no safetensors file; pickled weights are never loaded")
    return found


def _quantization_config(folder: Path) -> Any:
    if side_file := find_file(folder, "hf_quant_config.json"):
        content = read_mapping(side_file)
        section = content.get("quantization", content)
        if isinstance(section, dict) and section.get("quant_algo"):
            return content
    config = find_file(folder, "config.json")
    return read_mapping(config).get("quantization_config") if config else None
